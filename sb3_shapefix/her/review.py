"""When the relabeller is made, and which stored steps it is shown."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_shapefix.errors import HindsightError
from sb3_shapefix.her.episodes import EpisodeStore, gather
from sb3_shapefix.her.functions import GoalCallable, NeedsInfo
from sb3_shapefix.her.normalization import cover_goals
from sb3_shapefix.her.relabel import Relabeller
from sb3_shapefix.her.stages import ACHIEVED, DESIRED

_LOOKED_AT = 50_000  # the newest rows that a review chooses from
_CHOSEN = 64  # rows of each of three kinds that it hands to the env
_SAMPLES_BETWEEN = 32  # keeps the cost of reviews small when episodes are short


def _spread(items: np.ndarray, count: int) -> np.ndarray:
    return items if len(items) <= count else items[np.arange(count) * len(items) // count]


class ReviewedStore(EpisodeStore):
    """Shows newly finished episodes to the relabeller, at a cost that does not grow with the buffer."""

    _TRANSIENT = ("env", "_relabeller", "_fresh", "_n_reviewed", "_samples_left")

    _functions: dict[str, GoalCallable]
    _ends_on_success: bool
    _relabeller: Relabeller | None

    def _attach(self, env: VecEnv | None) -> None:
        # What another env produced says nothing about this one.
        foreign = getattr(self, "env", None) is not None
        if foreign:
            self.end_episodes()
        self.env, self._relabeller = env, None
        self._fresh = np.zeros(self.n_envs, np.int64) if foreign else self._finished_counts()
        self._n_reviewed = self._samples_left = 0

    @property
    def relabeller(self) -> Relabeller:
        """Made on first use, as wrappers may not work before the env's first reset."""
        if self._relabeller is None:
            if self.env is None:
                raise HindsightError("This HerReplayBuffer has no env to relabel with. Call set_env() first.")
            self._relabeller = Relabeller(self.env, self._functions, self.copy_info_dict, self._ends_on_success)
        return self._relabeller

    def _read(self, slots: np.ndarray) -> tuple[dict, dict, np.ndarray, np.ndarray]:
        """Observations, next observations, rewards, and ends other than time limits."""
        obs = {key: gather(array, slots) for key, array in self.observations.items()}
        next_obs = {key: gather(array, slots) for key, array in self.next_observations.items()}
        dones = self.dones.take(slots)
        (ends,) = dones.astype(bool).nonzero()
        dones[ends] -= self.timeouts.take(slots[ends])  # only there, as each look-up is a cache miss
        return obs, next_obs, self.rewards.take(slots), dones

    def _elapsed(self, rows: np.ndarray, envs: np.ndarray) -> np.ndarray:
        return (rows - self.ep_start[rows, envs]) % self.buffer_size

    def _note_step(self, row: int, ended: list[int], infos: Any) -> None:
        """Called after ``row`` is stored."""
        if self._relabeller is None or not self._relabeller.tried_out:
            if self.env is not None and self.her_ratio > 0:
                obs, next_obs, _, _ = self._read(np.array([row * self.n_envs]))
                self.relabeller.try_out(self.relabeller.pairs(obs, next_obs, np.array(infos[:1], object)))
                if self.relabeller.reads_info:
                    self.copy_info_dict = True
                    self._keep_infos(row, infos)
        elif ended and self._samples_left and self._relabeller.ends.undecided:
            success = self._relabeller.ends.success_reward
            if success is not None and success in self.rewards[row].tolist():
                self._samples_left = 0  # the first real success may change every end

    def _review_if_due(self, normalizer: VecNormalize | None) -> None:
        self._samples_left = max(self._samples_left - 1, 0)
        n_fresh = sum(self._fresh.tolist())
        if not self._n_reviewed or (n_fresh and (not self._samples_left or 4 * n_fresh >= self._n_reviewed)):
            self.review(normalizer)

    def review(self, normalizer: VecNormalize | None = None) -> None:
        """Check the relabelling against the episodes that have ended since the last review, and learn from them."""
        telling = bool(self._fresh.any())  # else the rows are another env's, and only serve as example goals
        finished = self._finished_counts()
        counts = np.minimum(self._fresh if telling else finished, finished)
        total = int(counts.sum())
        counts = np.minimum(counts, max(_LOOKED_AT // self.n_envs, 1))
        rows, envs = self._locate(np.arange(counts.sum()), counts)
        if normalizer is not None:
            self._cover(normalizer, _spread(rows, 4 * _CHOSEN), _spread(envs, 4 * _CHOSEN), total)
        try:
            self._show(rows * self.n_envs + envs, telling)
        except NeedsInfo:
            self.copy_info_dict = True
        self._fresh[:] = 0
        self._n_reviewed += total
        self._samples_left = _SAMPLES_BETWEEN

    def _cover(self, normalizer: VecNormalize, rows: np.ndarray, envs: np.ndarray, count: int) -> None:
        relabeller = self.relabeller
        stored = {key: self.next_observations[key][rows, envs] for key in relabeller.keys[ACHIEVED]}
        goals = relabeller.layout.as_desired(relabeller.read(ACHIEVED, stored), self._elapsed(rows, envs) + 1)[-1]
        cover_goals(normalizer, dict(zip(relabeller.keys[DESIRED], goals, strict=True)), count)

    def _show(self, slots: np.ndarray, telling: bool) -> None:
        relabeller, infos = self.relabeller, None
        if len(slots) > 3 * _CHOSEN:  # rare rows tell the most: ends, and the best rewards
            best = slots[np.argpartition(self.rewards.take(slots), -_CHOSEN)[-_CHOSEN:]]
            ends = slots[self.dones.take(slots) > self.timeouts.take(slots)]
            slots = np.unique(np.concatenate((_spread(slots, _CHOSEN), _spread(ends, _CHOSEN), best)))
        if self.copy_info_dict:
            slots = slots[np.not_equal(self._infos_at(slots), None)]  # type: ignore[call-overload]
            infos = self._infos_at(slots)
        if len(slots) == 0:
            return
        obs, next_obs, rewards, dones = self._read(slots)
        real = relabeller.pairs(obs, next_obs, infos)
        # If the goal changed during a step, it is not known which one the reward was for.
        evidence = np.full(len(slots), telling)
        for before, after in zip(real.desired[0], relabeller.read(DESIRED, next_obs)[0], strict=True):
            same = np.abs(before - after.astype(np.float64)) <= 1e-5 * (1 + np.abs(before))
            evidence &= same.reshape(len(slots), -1).all(axis=1)
        relabeller.review(real, rewards, dones > 0, evidence)
        self._ends_on_success = relabeller.ends.ends_on_success
