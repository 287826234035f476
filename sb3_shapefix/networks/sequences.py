"""Run a recurrent policy's own torch code over a minibatch of sequences, with one LSTM call instead of one a step."""

from functools import cache
from typing import Any

import numpy as np
import torch as th
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.policies import BasePolicy
from torch import nn

from sb3_shapefix.networks.inputs import PolicyInputs, as_tensors
from sb3_shapefix.overrides import hook_tables, runs_library_code, uses_default_methods

Tensors = tuple[th.Tensor, ...]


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

    def pad(self, rows: Any, fill: int = 0) -> Any:
        if isinstance(rows, dict):
            return {key: self.pad(value, fill) for key, value in rows.items()}
        padded = rows.new_full((self.size, *rows.shape[1:]), fill)
        padded[self.rows] = rows
        return padded


def _step(features: th.Tensor, lstm_states: Tensors, lstm: nn.LSTM) -> tuple[th.Tensor, Tensors]:
    """One step of ``lstm``. On a CPU the module would first repack its weights, which takes longer than the step."""
    states = []
    for hidden, cell, weights in zip(*lstm_states, lstm.all_weights, strict=True):
        states.append(th.lstm_cell(features, (hidden, cell), *weights))
        features = states[-1][0]
    return features, tuple(map(th.stack, zip(*states, strict=True)))


@cache
def _stand_in_class(policy_class: type) -> type:
    if "_predict_options" in vars(policy_class):
        return policy_class

    class StandIn(policy_class):
        __slots__ = ("_padding", "_predict_options")

        def _process_sequence(
            self, features: th.Tensor, lstm_states: Tensors, episode_starts: th.Tensor, lstm: nn.LSTM
        ) -> tuple[th.Tensor, Tensors]:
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

        def _predict(self, *args: Any, **kwargs: Any) -> tuple[th.Tensor, Tensors]:
            # Before 2.8, upstream clips flat actions against N-D bounds.
            actions, lstm_states = super()._predict(*args, **kwargs, **self._predict_options)
            return actions.reshape(-1, *self.action_space.shape), lstm_states

    return StandIn


def unwrapped(policy: BasePolicy) -> BasePolicy:
    """The policy behind the wrapper of ``torch.compile``, which compiles only ``forward``."""
    return vars(policy)["_modules"].get("_orig_mod", policy)


def stand_in(policy: BasePolicy, padding: _Padding | None = None, **predict_options: object) -> BasePolicy:
    """
    A second handle on a recurrent ``policy``: the same attributes, with two methods improved.

    :param predict_options: Further arguments for ``_predict``
    """
    policy = unwrapped(policy)
    if not isinstance(policy, RecurrentActorCriticPolicy):
        return policy
    handle: BasePolicy = object.__new__(_stand_in_class(type(policy)))
    object.__setattr__(handle, "__dict__", vars(policy))
    object.__setattr__(handle, "_padding", padding)
    object.__setattr__(handle, "_predict_options", predict_options)
    return handle


def evaluate_actions(
    policy: Any, inputs: PolicyInputs, actions: th.Tensor
) -> tuple[th.Tensor, th.Tensor, th.Tensor | None]:
    """``policy.evaluate_actions`` on rows without padding: return their values, log-probabilities and entropies."""
    device, lengths = actions.device, inputs.lengths
    obs = as_tensors(inputs.obs, device)
    masks = {} if inputs.masks is None else {"action_masks": th.as_tensor(inputs.masks, device=device)}
    if inputs.state is None or lengths is None:
        return policy.evaluate_actions(obs, actions, **masks)

    starts = np.zeros(len(actions), np.float32)
    starts[lengths.cumsum() - lengths] = inputs.episode_starts
    episode_starts, padding = th.as_tensor(starts, device=device), _Padding(lengths, device)
    state = RNNStates(*(tuple(th.as_tensor(part, device=device).contiguous() for part in s) for s in inputs.state))
    if runs_library_code(unwrapped(policy), "evaluate_actions") and "_process_sequence" not in vars(policy):
        policy = stand_in(policy, padding)
        return policy.evaluate_actions(obs, actions, state, episode_starts, **masks)

    # A user's own `evaluate_actions` may rely on upstream's padded layout.
    policy, pad, real = stand_in(policy), padding.pad, padding.rows
    values, log_prob, entropy = policy.evaluate_actions(
        pad(obs), pad(actions), state, pad(episode_starts), **pad(masks, 1)
    )
    return values.flatten()[real], log_prob[real], None if entropy is None else entropy[real]
