"""The two things that VecNormalize gets wrong for goals: terminal observations, and the statistics of desired goals."""

from collections.abc import Iterator

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from sb3_shapefix.type_aliases import Info


def _statistics(normalizer: VecNormalize) -> dict[str, RunningMeanStd]:
    return normalizer.obs_rms if normalizer.norm_obs and isinstance(normalizer.obs_rms, dict) else {}


def restore_terminal(buffer: DictReplayBuffer, normalizer: VecNormalize, row: int, env: int, info: Info) -> None:
    """
    Upstream stores a terminal observation that was normalised, clipped and scaled back, so a reached goal is
    slightly off, a whole number can lose 1, and an outlier is lost. Put back what the env returned.

    A value is replaced only by one that normalises to exactly what VecNormalize showed.
    """
    shown = info.get("terminal_observation")
    if shown is None:
        return
    before = {key: table[row, env] for key, table in buffer.observations.items()}
    after = {key: table[row, env] for key, table in buffer.next_observations.items()}
    live_infos = getattr(normalizer.unwrapped, "buf_infos", None)  # ours and a DummyVecEnv still have the original
    original = live_infos[env].get("terminal_observation") if live_infos else None
    clip = normalizer.clip_obs
    for key, rms in _statistics(normalizer).items():
        mean, std, target = rms.mean, np.sqrt(rms.var + normalizer.epsilon), shown[key]
        if isinstance(original, dict) and np.shape(original.get(key, 0)) == mean.shape == after[key].shape:
            normalised = np.minimum(np.maximum((original[key] - mean) / std, -clip), clip)
            if normalised.astype(np.float32).tobytes() == target.tobytes():
                after[key][...] = original[key]
                continue
        for guess in _likely_values(target * std + mean, before, key):
            np.copyto(after[key], guess, "unsafe", where=((guess - mean) / std).astype(np.float32) == target)


def _likely_values(estimate: np.ndarray, before: dict[str, np.ndarray], key: str) -> Iterator[np.ndarray]:
    """The values for which the last bit matters: a whole number, the goal, and no change."""
    yield np.rint(estimate)
    goal = key.replace("achieved_goal", "desired_goal", 1) if isinstance(key, str) else key
    if goal != key and goal in before and before[goal].shape == estimate.shape:
        yield before[goal]
    yield before[key]


def cover_goals(normalizer: VecNormalize, goals: dict[str, np.ndarray], count: int) -> None:
    """
    Let the statistics of the desired goal include the goals that relabelling puts there.

    :param goals: A sample of such goals, by stored key
    :param count: How many steps they stand for
    """
    if normalizer.training:
        for key, rms in _statistics(normalizer).items():
            if key in goals:
                rms.update_from_moments(goals[key].mean(0, np.float64), goals[key].var(0, np.float64), count)
