"""Writing one step of every env into a buffer, as the env returned it."""

from collections.abc import Hashable, Sequence

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, unwrap_vec_wrapper

from sb3_shapefix.envs.preprocessing import per_key
from sb3_shapefix.overrides import uses_default_methods
from sb3_shapefix.replay.sampling import STANDARD_BUFFERS, means_and_stds
from sb3_shapefix.replay.sparse import is_one_hot
from sb3_shapefix.replay.tables import has_standard_tables
from sb3_shapefix.type_aliases import Info, Observation


def copied(observation: Observation) -> Observation:
    if isinstance(observation, dict):
        return {key: array.copy() for key, array in observation.items()}
    return observation.copy()


def add(
    buffer: ReplayBuffer,
    obs: Observation,
    next_obs: Observation,
    action: np.ndarray,
    reward: np.ndarray,
    done: np.ndarray,
    infos: Sequence[Info],
) -> None:
    """Do what ``buffer.add`` does. A buffer with its own ``add`` gets a ``next_obs`` that it may keep or change."""
    kind = DictReplayBuffer if isinstance(obs, dict) else ReplayBuffer
    if type(buffer) not in STANDARD_BUFFERS or not uses_default_methods(buffer, kind, "add"):
        if not getattr(buffer, "handle_timeout_termination", True) and has_standard_tables(buffer):
            buffer.timeouts[buffer.pos] = 0  # upstream never writes here then, so an old cut would stay
        buffer.add(obs, copied(next_obs), action, reward, done, infos)  # type: ignore[arg-type]
        return
    row, after = buffer.pos, (buffer.pos + 1) % buffer.buffer_size
    if isinstance(obs, dict) or isinstance(next_obs, dict):
        for key, table in buffer.observations.items():  # type: ignore[attr-defined]
            _write(table, row, obs[key])
            _write(buffer.next_observations[key], row, next_obs[key])
    else:
        _write(buffer.observations, row, obs)
        if buffer.optimize_memory_usage:
            _write(buffer.observations, after, next_obs)
        else:
            _write(buffer.next_observations, row, next_obs)
    buffer.actions[row] = action.reshape(buffer.n_envs, -1)
    buffer.rewards[row] = reward
    buffer.dones[row] = done
    buffer.timeouts[row] = 0
    if buffer.handle_timeout_termination:
        for env, info in enumerate(infos):
            if info.get("TimeLimit.truncated"):
                buffer.timeouts[row, env] = 1
    buffer.pos = after
    if not after:
        buffer.full = True


def _write(table: np.ndarray, row: int, batch: np.ndarray) -> None:
    table[row] = batch[:, None] if batch.ndim == 1 == table.shape[-1] else batch  # a Discrete is stored as a column


def with_terminal_observations(
    obs: Observation, new_obs: Observation, dones: np.ndarray, infos: Sequence[Info], normalizer: VecNormalize | None
) -> Observation:
    """
    The outcome of a step: a copy of ``new_obs`` in which each env that was reset has its last observation back.

    :param obs: What the step started from. Like ``new_obs``, it is not normalised
    """
    outcome = copied(new_obs)
    for env in np.flatnonzero(dones).tolist():
        if (terminal := infos[env].get("terminal_observation")) is None:
            continue
        parts = per_key(terminal) if normalizer is None else _unnormalized(normalizer, env, terminal, obs)
        for key, batch in per_key(outcome).items():
            batch[env] = parts[key]
    return outcome


def _unnormalized(normalizer: VecNormalize, env: int, terminal: Observation, obs: Observation) -> dict:
    """Scaling back alone loses what VecNormalize has clipped, and leaves a whole number just short of itself."""
    parts = dict(per_key(normalizer.unnormalize_obs(terminal)))
    for key, (mean, std) in means_and_stds(normalizer).items():
        shown, before, limit = per_key(terminal)[key], per_key(obs)[key][env], np.float32(normalizer.clip_obs)
        clipped, is_whole = np.abs(shown) >= limit, before.dtype.kind != "f"
        if clipped.any() or is_one_hot(key):
            original = _original_terminal(normalizer, env, key, before)
            if original is not None and np.allclose(((original - mean) / std).clip(-limit, limit), shown):
                parts[key] = original
                continue
            is_whole |= is_one_hot(key) and np.isin(before, (0, 1)).all()
        if is_whole:  # a clipped one lies further out
            outwards = np.where(shown > 0, np.ceil(parts[key]), np.floor(parts[key]))
            parts[key] = np.where(clipped, outwards, np.rint(parts[key]))
    return parts


def _original_terminal(normalizer: VecNormalize, env: int, key: Hashable, before: np.ndarray) -> np.ndarray | None:
    """The terminal observation that our VecEnvs and upstream's DummyVecEnv still hold, if it has the right shape."""
    infos = getattr(normalizer.unwrapped, "buf_infos", None)
    frame = per_key(infos[env].get("terminal_observation")).get(key) if infos else None
    if frame is None or np.ndim(frame) != before.ndim:
        return None
    stack = unwrap_vec_wrapper(normalizer, VecFrameStack)
    if stack is not None and key is None:  # in a Dict, VecFrameStack has put the whole stack in its place
        axis = stack.stacked_obs.repeat_axis
        older = np.delete(before, np.s_[: frame.shape[axis]], axis)
        if np.delete(older.shape, axis).tolist() == np.delete(frame.shape, axis).tolist():
            frame = np.concatenate([older, frame], axis)
    return frame if np.shape(frame) == before.shape else None
