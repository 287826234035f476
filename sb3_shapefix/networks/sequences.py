"""Run a recurrent policy's own torch code over a minibatch of sequences, with one LSTM call instead of one a step."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch as th
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from torch import nn

from sb3_shapefix.overrides import hook_tables, uses_default_methods
from sb3_shapefix.type_aliases import LstmState


class Sequences(NamedTuple):
    """
    How the rows of a minibatch form sequences, which lie end to end.

    :param lengths: ``(n_sequences,)``
    :param episode_starts: ``(n_sequences,)``, 1 where the first row starts an episode; no other row does
    :param pi: The actor's state before each first row
    :param vf: The critic's
    """

    lengths: np.ndarray
    episode_starts: np.ndarray
    pi: LstmState
    vf: LstmState


def is_plain(lstm: nn.Module) -> bool:
    """Whether one call over a sequence equals one call for each step, random numbers included."""
    return uses_default_methods(lstm, nn.LSTM, "forward") and not any(
        (lstm.dropout and lstm.num_layers != 1, lstm.bidirectional, lstm.batch_first, lstm.proj_size)
    )


class _Padding:
    """Spreads rows over upstream's layout: ``(n_sequences * max_length, ...)``, with zeros after each sequence."""

    def __init__(self, lengths: np.ndarray, device: th.device) -> None:
        real = np.arange(lengths.max()) < lengths[:, None]
        self.size = real.size
        self.rows = th.as_tensor(np.flatnonzero(real), device=device)

    def pad(self, rows: Any) -> Any:
        if isinstance(rows, dict):
            return {key: self.pad(value) for key, value in rows.items()}
        padded = rows.new_zeros((self.size, *rows.shape[1:]))
        padded[self.rows] = rows
        return padded


def _step(features: th.Tensor, lstm_states: Any, lstm: nn.LSTM) -> tuple[th.Tensor, Any]:
    """One step of ``lstm``. On a CPU the module would first repack its weights, which takes longer than the step."""
    states = []
    for hidden, cell, weights in zip(*lstm_states, lstm.all_weights, strict=True):
        states.append(th.lstm_cell(features, (hidden, cell), *weights))
        features = states[-1][0]
    return features, tuple(map(th.stack, zip(*states, strict=True)))


@cache
def _stand_in_class(policy_class: Any) -> type:
    class StandIn(policy_class):
        __slots__ = ("_padding",)

        def _process_sequence(
            self, features: th.Tensor, lstm_states: Any, episode_starts: th.Tensor, lstm: nn.LSTM
        ) -> tuple[th.Tensor, Any]:
            if self._padding:
                features, episode_starts = self._padding.pad(features), self._padding.pad(episode_starts)
            process = super()._process_sequence
            if process is RecurrentActorCriticPolicy._process_sequence and is_plain(lstm):
                starts = episode_starts.reshape(lstm_states[0].shape[1], -1)
                if not starts[:, 1:].any():
                    # With the states zeroed beforehand, upstream sees no reason to loop over the steps.
                    lstm_states = tuple(state * (1.0 - starts[:, :1]) for state in lstm_states)
                    episode_starts = th.zeros_like(episode_starts)
                    if starts.shape[1] == 1 and features.is_cpu and not any(hook_tables(lstm)):
                        return _step(features.reshape(len(starts), -1), lstm_states, lstm)
            output, lstm_states = process(features, lstm_states, episode_starts, lstm)
            return output.index_select(0, self._padding.rows) if self._padding else output, lstm_states

        def _predict(self, *args: Any, **kwargs: Any) -> tuple[th.Tensor, Any]:
            # Before 2.8, upstream clips flat actions against N-D bounds.
            actions, lstm_states = super()._predict(*args, **kwargs)
            return actions.reshape(-1, *self.action_space.shape), lstm_states

    return StandIn


def stand_in(policy: Any, padding: _Padding | None = None) -> Any:
    """A second handle on ``policy``: the same attributes, with two methods improved. The policy is not changed."""
    policy = getattr(policy, "_orig_mod", policy)  # torch.compile wraps it, and compiles only `forward`.
    handle: Any = object.__new__(_stand_in_class(policy.__class__))
    object.__setattr__(handle, "__dict__", vars(policy))
    object.__setattr__(handle, "_padding", padding)
    return handle


def evaluate_sequences(
    policy: Any, observations: Any, actions: th.Tensor, sequences: Sequences
) -> tuple[th.Tensor, th.Tensor, th.Tensor | None]:
    """``policy.evaluate_actions`` on rows without padding: return their values, log-probabilities and entropies."""
    device, lengths = actions.device, sequences.lengths
    padding = _Padding(lengths, device)
    starts = np.zeros(len(actions), np.float32)
    starts[lengths.cumsum() - lengths] = sequences.episode_starts
    episode_starts = th.as_tensor(starts, device=device)
    pi, vf = (tuple(th.as_tensor(part, device=device).contiguous() for part in state) for state in sequences[2:])

    handle = stand_in(policy, padding)
    if uses_default_methods(handle, RecurrentActorCriticPolicy, "evaluate_actions") and "_process_sequence" not in vars(
        handle
    ):
        return handle.evaluate_actions(observations, actions, RNNStates(pi, vf), episode_starts)

    # A user's own `evaluate_actions` may rely on upstream's padded layout.
    values, log_prob, entropy = stand_in(policy).evaluate_actions(
        padding.pad(observations), padding.pad(actions), RNNStates(pi, vf), padding.pad(episode_starts)
    )
    return values.flatten()[padding.rows], log_prob[padding.rows], None if entropy is None else entropy[padding.rows]
