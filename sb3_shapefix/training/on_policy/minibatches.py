"""Upstream's minibatches, in upstream's order, as arrays without padding."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_shapefix.networks.inputs import PolicyInputs
from sb3_shapefix.overrides import runs_library_code
from sb3_shapefix.training.on_policy.buffers import RECURRENT_BUFFERS


class Minibatch(NamedTuple):
    """Observations stay tensors if a custom buffer made them. Actions are float32, ``(n_rows, n_columns)``."""

    inputs: PolicyInputs
    actions: np.ndarray
    old_values: np.ndarray
    old_log_prob: np.ndarray
    advantages: np.ndarray
    returns: np.ndarray


def _gather(buffer: Any, masked: bool, rows: np.ndarray, env_change: np.ndarray | None = None) -> Minibatch:
    obs = buffer.observations
    obs = {key: value.take(rows, 0) for key, value in obs.items()} if isinstance(obs, dict) else obs.take(rows, 0)
    masks = buffer.action_masks.take(rows, 0) if masked else None
    inputs = PolicyInputs(obs, masks=masks)
    if env_change is not None:
        episode_starts = buffer.episode_starts.take(rows)
        begins = np.logical_or(episode_starts, env_change.take(rows))
        begins[0] = True
        first = np.flatnonzero(begins)
        pi, vf = (buffer.hidden_states_pi, buffer.cell_states_pi), (buffer.hidden_states_vf, buffer.cell_states_vf)
        # (n_rows, n_layers, hidden_size) -> (n_layers, n_sequences, hidden_size)
        state = [[part[rows[first]].swapaxes(0, 1) for part in side] for side in (pi, vf)]
        inputs = PolicyInputs(obs, state, episode_starts[first], masks, np.diff(first, append=len(rows)))
    columns = (column.take(rows) for column in (buffer.values, buffer.log_probs, buffer.advantages, buffer.returns))
    return Minibatch(inputs, buffer.actions.take(rows, 0).astype(np.float32, copy=False), *columns)


@cache
def _gathering_class(buffer_class: type, masked: bool) -> type:
    """Its ``get`` shuffles as ever, and leaves the gathering to us."""
    return type(
        buffer_class.__name__, (buffer_class,), {"_get_samples": lambda self, *rows: _gather(self, masked, *rows)}
    )


def _from_samples(buffer: RolloutBuffer, masked: bool, samples: Any) -> Minibatch:
    """Convert what a custom buffer yields, and drop its padding."""
    real = samples.mask > 1e-8 if isinstance(buffer, RECURRENT_BUFFERS) else slice(None)
    obs = samples.observations
    obs = {key: value[real] for key, value in obs.items()} if isinstance(obs, dict) else obs[real]
    masks = samples.action_masks[real].numpy(force=True) if masked else None
    inputs = PolicyInputs(obs, masks=masks)
    if not isinstance(real, slice):
        state = [[part.numpy(force=True) for part in side] for side in samples.lstm_states]
        starts, flags = (
            row.reshape(state[0][0].shape[1], -1).numpy(force=True) for row in (samples.episode_starts, real)
        )
        inputs = PolicyInputs(obs, state, starts[:, 0], masks, flags.sum(axis=1))
    actions, *columns = (getattr(samples, name)[real].float().numpy(force=True) for name in Minibatch._fields[1:])
    return Minibatch(inputs, actions.reshape(len(actions), -1), *columns)


def minibatches(buffer: RolloutBuffer, batch_size: int | None, masked: bool = False) -> Iterator[Minibatch]:
    """One epoch over ``buffer``, with its action masks if ``masked``."""
    if not runs_library_code(buffer, "get", "_get_samples", "to_torch", "swap_and_flatten"):
        return (_from_samples(buffer, masked, samples) for samples in buffer.get(batch_size))
    handle: Any = object.__new__(_gathering_class(type(buffer), masked))
    handle.__dict__ = vars(buffer)
    return handle.get(batch_size)
