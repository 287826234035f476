"""When the relabeller is held against stored steps, and which ones it is shown."""

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_shapefix.her.episode_index import EpisodeIndex
from sb3_shapefix.her.normalization import cover_goals
from sb3_shapefix.her.relabel import Relabeller
from sb3_shapefix.her.transitions import gather, has_info, read_transitions

_MAX_CANDIDATES = 50_000  # the newest transitions, which an audit chooses from
_N_CHOSEN = 64  # transitions of each of three kinds that it hands to the env
_SAMPLES_BETWEEN = 64


def _spread(items: np.ndarray, count: int) -> np.ndarray:
    return items if len(items) <= count else items[np.arange(count) * len(items) // count]


def _most_informative(buffer: HerReplayBuffer, slots: np.ndarray) -> np.ndarray:
    """Some of all kinds, some that ended an episode, and those with the best rewards."""
    if len(slots) <= 3 * _N_CHOSEN:
        return slots
    best = slots[np.argpartition(buffer.rewards.take(slots), -_N_CHOSEN)[-_N_CHOSEN:]]
    ends = slots[buffer.dones.take(slots) > buffer.timeouts.take(slots)]
    return np.unique(np.concatenate((_spread(slots, _N_CHOSEN), _spread(ends, _N_CHOSEN), best)))


class Auditor:
    """
    Shows new steps to the relabeller, at a cost that does not grow with the buffer.

    :param n_new: How many of the newest rows it has yet to see
    """

    def __init__(self, n_new: int) -> None:
        self.n_new, self._n_seen, self.samples_left = n_new, 0, 0

    def is_due(self) -> bool:
        """Called for each sample."""
        self.samples_left -= 1
        return not self._n_seen or (self.n_new > 0 and (self.samples_left < 0 or 4 * self.n_new >= self._n_seen))

    def run(
        self, buffer: HerReplayBuffer, index: EpisodeIndex, relabeller: Relabeller, normalizer: VecNormalize | None
    ) -> None:
        from_this_env = self.n_new > 0  # else the rows only serve as example goals
        n_rows = min(self.n_new or buffer.size(), buffer.size())
        self.n_new, self._n_seen, self.samples_left = 0, self._n_seen + n_rows, _SAMPLES_BETWEEN
        stop, count = buffer.pos * buffer.n_envs, n_rows * buffer.n_envs
        slots = np.arange(stop - min(count, _MAX_CANDIDATES), stop) % buffer.dones.size
        if normalizer is not None:
            some, pipeline = _spread(slots, 4 * _N_CHOSEN), relabeller.pipeline
            achieved = [gather(buffer.next_observations[key], some) for key in relabeller.achieved_keys]
            goals = pipeline.as_desired(achieved, index.elapsed(some) + 1)
            cover_goals(normalizer, dict(zip(relabeller.desired_keys, goals, strict=True)), count)
        steps = read_transitions(buffer, _most_informative(buffer, slots))
        if steps.infos is not None:
            steps = read_transitions(buffer, steps.slots[has_info(steps.infos)])
        if len(steps.slots):
            relabeller.audit(steps, from_this_env)
