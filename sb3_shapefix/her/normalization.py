"""The two things that VecNormalize gets wrong for goals: terminal observations, and the statistics of desired goals."""

import math
from collections.abc import Iterator

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_shapefix.envs.preprocessing import observation_statistics
from sb3_shapefix.type_aliases import Info

_MAX_COMPARED_AS_LIST = 100


def restore_terminal(buffer: DictReplayBuffer, normalizer: VecNormalize, row: int, env: int, info: Info) -> None:
    """
    Upstream stores a terminal observation that was normalised, clipped and scaled back, so a reached goal is
    slightly off, a whole number can lose 1, and an outlier is lost. Put back what the env returned.

    A value is replaced only by one that is all but equal to it, or that normalises to what VecNormalize showed.
    """
    shown = info.get("terminal_observation")
    if shown is None:
        return
    live_infos = getattr(normalizer.unwrapped, "buf_infos", None)  # ours and a DummyVecEnv still have the original
    originals = live_infos[env].get("terminal_observation") if live_infos else None
    statistics: dict = observation_statistics(normalizer)
    for key, rms in statistics.items():
        stored = buffer.next_observations[key][row, env]
        original = originals.get(key) if isinstance(originals, dict) else None
        if not isinstance(original, np.ndarray) or original.shape != stored.shape:
            original = None
        elif _all_but_equal(stored, original):
            stored[...] = original
            continue
        if original is None and stored.dtype.kind == "f" and "_goal" not in str(key):
            continue  # its last bit does not matter
        mean, std, clip = rms.mean, np.sqrt(rms.var + normalizer.epsilon), normalizer.clip_obs
        normalized = None if original is None else ((original - mean) / std).clip(-clip, clip).astype(np.float32)
        if normalized is not None and (normalized == shown[key]).all():
            stored[...] = original
            continue
        for guess in _likely_values(shown[key] * std + mean, buffer, key, (row, env)):
            np.copyto(stored, guess, "unsafe", where=((guess - mean) / std).astype(np.float32) == shown[key])


def _all_but_equal(stored: np.ndarray, original: np.ndarray) -> bool:
    """The usual case, in a tenth of the time that NumPy takes for a short vector."""
    if stored.ndim != 1 or len(stored) > _MAX_COMPARED_AS_LIST:
        return False
    values = original.tolist()
    return math.dist(stored.tolist(), values) <= 1e-6 * (1 + math.hypot(*values))


def _likely_values(
    estimate: np.ndarray, buffer: DictReplayBuffer, key: str, place: tuple[int, int]
) -> Iterator[np.ndarray]:
    """The values for which the last bit matters: a whole number, the goal, and no change."""
    yield np.rint(estimate)
    goal = key.replace("achieved_goal", "desired_goal", 1) if isinstance(key, str) else key
    if goal != key and goal in buffer.observations and buffer.observations[goal].shape[2:] == estimate.shape:
        yield buffer.observations[goal][place]
    yield buffer.observations[key][place]


def cover_goals(normalizer: VecNormalize, goals: dict[str, np.ndarray], count: int) -> None:
    """
    Let the statistics of the desired goal include the goals that relabelling puts there.

    :param goals: A sample of such goals, by stored key
    :param count: How many steps they stand for
    """
    if normalizer.training:
        for key, rms in observation_statistics(normalizer).items():
            if key in goals:
                rms.update_from_moments(goals[key].mean(0, np.float64), goals[key].var(0, np.float64), count)
