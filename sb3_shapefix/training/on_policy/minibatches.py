"""Upstream's minibatches, in upstream's order, as arrays without padding."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from sb3_contrib.common.recurrent.buffers import RecurrentDictRolloutBuffer, RecurrentRolloutBuffer
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from sb3_shapefix.networks.sequences import Sequences
from sb3_shapefix.overrides import uses_default_methods

_STOCK_BUFFERS = (RolloutBuffer, DictRolloutBuffer, RecurrentRolloutBuffer, RecurrentDictRolloutBuffer)


class Minibatch(NamedTuple):
    """Observations stay tensors if a custom buffer made them. Actions are float32, ``(n_rows, n_columns)``."""

    observations: Any
    actions: np.ndarray
    old_values: np.ndarray
    old_log_prob: np.ndarray
    advantages: np.ndarray
    returns: np.ndarray
    sequences: Sequences | None


class _Gatherer:
    """Takes a stock buffer's place in its own ``get``, which then shuffles as ever and leaves the gathering to us."""

    def __init__(self, buffer: RolloutBuffer) -> None:
        self.__dict__ = vars(buffer)

    swap_and_flatten = staticmethod(RolloutBuffer.swap_and_flatten)

    def _get_samples(self: Any, rows: np.ndarray, env_change: np.ndarray | None = None) -> Minibatch:
        sequences = None
        if env_change is not None:
            episode_starts = self.episode_starts.take(rows)
            begins = np.logical_or(episode_starts, env_change.take(rows))
            begins[0] = True
            first = np.flatnonzero(begins)
            states = (self.hidden_states_pi, self.cell_states_pi, self.hidden_states_vf, self.cell_states_vf)
            # (n_rows, n_layers, hidden_size) -> (n_layers, n_sequences, hidden_size)
            h_pi, c_pi, h_vf, c_vf = (state[rows[first]].swapaxes(0, 1) for state in states)
            sequences = Sequences(np.diff(first, append=len(rows)), episode_starts[first], (h_pi, c_pi), (h_vf, c_vf))
        observations = self.observations
        return Minibatch(
            {key: value.take(rows, 0) for key, value in observations.items()}
            if isinstance(observations, dict)
            else observations.take(rows, 0),
            self.actions.take(rows, 0).astype(np.float32, copy=False),
            self.values.take(rows),
            self.log_probs.take(rows),
            self.advantages.take(rows),
            self.returns.take(rows),
            sequences,
        )


def _from_samples(samples: Any) -> Minibatch:
    """Convert what a custom buffer yields, and drop its padding."""
    real, sequences = slice(None), None
    if hasattr(samples, "lstm_states"):
        real = samples.mask > 1e-8
        pi, vf = ((hidden.numpy(force=True), cell.numpy(force=True)) for hidden, cell in samples.lstm_states)
        n_sequences = pi[0].shape[1]
        lengths = real.reshape(n_sequences, -1).sum(dim=1).numpy(force=True)
        sequences = Sequences(lengths, samples.episode_starts.reshape(n_sequences, -1)[:, 0].numpy(force=True), pi, vf)
    observations = samples.observations
    actions, old_values, old_log_prob, advantages, returns = (
        getattr(samples, name)[real].float().numpy(force=True) for name in Minibatch._fields[1:6]
    )
    return Minibatch(
        {key: value[real] for key, value in observations.items()}
        if isinstance(observations, dict)
        else observations[real],
        actions.reshape(len(actions), -1),
        old_values,
        old_log_prob,
        advantages,
        returns,
        sequences,
    )


def minibatches(buffer: RolloutBuffer, batch_size: int | None) -> Iterator[Minibatch]:
    """One epoch over ``buffer``."""
    for stock in _STOCK_BUFFERS:
        if uses_default_methods(buffer, stock, "get", "_get_samples", "to_torch", "swap_and_flatten"):
            return stock.get(_Gatherer(buffer), batch_size)  # type: ignore[arg-type, return-value]
    return map(_from_samples, buffer.get(batch_size))
