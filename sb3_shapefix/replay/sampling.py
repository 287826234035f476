"""Upstream's samples from upstream's buffers, bit for bit, in a fraction of the time."""

from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_shapefix.envs.preprocessing import PerKey, observation_statistics, per_key, uses_default_formula
from sb3_shapefix.overrides import uses_default_methods
from sb3_shapefix.replay.n_step import NStepSettings, n_step_returns, windows
from sb3_shapefix.replay.tables import gather
from sb3_shapefix.type_aliases import Observation


class NStepDictReplayBuffer(DictReplayBuffer, NStepSettings):
    """Upstream's DictReplayBuffer, with the returns of its NStepReplayBuffer."""

    def _get_samples(  # type: ignore[override]
        self, batch_inds: np.ndarray, env: VecNormalize | None = None
    ) -> DictReplayBufferSamples:
        return DictReplayBufferSamples._make(
            {key: self.to_torch(array, copy=False) for key, array in field.items()}
            if isinstance(field, dict)
            else self.to_torch(field, copy=False)
            for field in _read(self, batch_inds, env)
        )


STANDARD_BUFFERS = (NStepDictReplayBuffer, DictReplayBuffer, NStepReplayBuffer, ReplayBuffer)
N_STEP_BUFFERS = (NStepSettings, NStepReplayBuffer)
# NumPy is slower to broadcast a row of up to this many numbers than to repeat it.
_SHORT_ROW = 64


def sample(
    buffer: ReplayBuffer, batch_size: int, vec_normalize: VecNormalize | None = None
) -> ReplayBufferSamples | DictReplayBufferSamples:
    """
    Do what ``buffer.sample`` does, with the same calls to NumPy's random generator.

    The fields are new NumPy arrays, unless the buffer has its own way to sample: then they are its tensors.
    """
    kind = type(buffer)
    if kind not in STANDARD_BUFFERS or not uses_default_methods(buffer, kind, "sample", "_get_samples"):
        return buffer.sample(batch_size, env=vec_normalize)
    if buffer.optimize_memory_usage and buffer.full:  # the observation in row `pos` is already overwritten
        rows = (np.random.randint(1, buffer.buffer_size, size=batch_size) + buffer.pos) % buffer.buffer_size
    else:
        rows = np.random.randint(0, buffer.size(), size=batch_size)
    fields = _read(buffer, rows, vec_normalize)
    return DictReplayBufferSamples(*fields) if isinstance(fields[0], dict) else ReplayBufferSamples(*fields)


def _read(buffer: ReplayBuffer, rows: np.ndarray, normalizer: VecNormalize | None) -> tuple[Any, ...]:
    """Draw an env for each row, and return the fields of a sample."""
    n_envs, discounts = buffer.n_envs, None
    # Choosing among one env takes no random number.
    slots = last = rows if n_envs == 1 else rows * n_envs + np.random.randint(0, n_envs, size=len(rows))
    if isinstance(buffer, N_STEP_BUFFERS):
        window, ends = windows(buffer, slots, buffer.n_steps)
        rewards = _normalize_rewards(buffer.rewards.take(window), normalizer)
        rewards, discounts, columns = n_step_returns(rewards, ends, buffer.gamma)
        last = (slots + columns * n_envs) % buffer.dones.size
    else:
        rewards = _normalize_rewards(buffer.rewards.take(slots)[:, None], normalizer)
    observations = _gather_observations(buffer.observations, slots)
    if buffer.optimize_memory_usage:
        next_observations = _gather_observations(buffer.observations, (last + n_envs) % buffer.dones.size)
    else:
        next_observations = _gather_observations(buffer.next_observations, last)
    if normalizer is not None:
        observations, next_observations = normalize(normalizer, observations, next_observations)
    dones = (buffer.dones.take(last) * (1 - buffer.timeouts.take(last)))[:, None]
    return observations, gather(buffer.actions, slots), next_observations, dones, rewards, discounts


def _gather_observations(tables: Observation, slots: np.ndarray) -> Observation:
    if isinstance(tables, dict):
        return {key: gather(table, slots) for key, table in tables.items()}
    return gather(tables, slots)


def normalize(normalizer: VecNormalize, *batches: Observation) -> list[Observation]:
    """``normalize_obs`` for ``batches`` of one size, without its copies: what is not normalised is passed on."""
    if not uses_default_formula(normalizer):
        return [normalizer.normalize_obs(batch) for batch in batches]
    results: list[dict] = [per_key(batch).copy() for batch in batches]
    for key, (mean, std) in means_and_stds(normalizer).items():
        if mean.size <= _SHORT_ROW:
            mean, std = (row[None].repeat(len(results[0][key]), 0) for row in (mean, std))
        for result in results:
            scaled = result[key] - mean
            scaled /= std
            result[key] = _clipped(scaled, normalizer.clip_obs)
    return [result.get(None, result) for result in results]


def _normalize_rewards(rewards: np.ndarray, normalizer: VecNormalize | None) -> np.ndarray:
    if normalizer is None:
        return rewards
    if not (normalizer.norm_reward and uses_default_methods(normalizer, VecNormalize, "normalize_reward")):
        return normalizer.normalize_reward(rewards).astype(np.float32)
    return _clipped(rewards / np.sqrt(normalizer.ret_rms.var + normalizer.epsilon), normalizer.clip_reward)


def _clipped(values: np.ndarray, limit: float) -> np.ndarray:
    """As float32. Rounding before clipping gives the same numbers, and halves the work."""
    values = values.astype(np.float32)
    return values.clip(np.float32(-limit), np.float32(limit), out=values)


def means_and_stds(normalizer: VecNormalize) -> PerKey[tuple[np.ndarray, np.ndarray]]:
    statistics, epsilon = observation_statistics(normalizer), normalizer.epsilon
    return {key: (moments.mean, np.sqrt(moments.var + epsilon)) for key, moments in statistics.items()}
