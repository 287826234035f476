"""The storage of a hindsight buffer: where episodes begin and end, and which rows can be sampled."""

import warnings
from typing import Any

import numpy as np
from stable_baselines3 import HerReplayBuffer as UpstreamBuffer

from sb3_shapefix.errors import HindsightError, ShapefixWarning


class NoEpisodeError(HindsightError, RuntimeError):
    """Also a RuntimeError, which is what upstream raises."""


def gather(array: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """``array[rows, envs]`` for ``slots = rows * n_envs + envs``, several times faster."""
    return array.reshape((-1, *array.shape[2:])).take(slots, 0)


class EpisodeStore(UpstreamBuffer):
    """
    Each env's column is a ring: its finished episodes, oldest first, and then the open one. So the rows that can
    be sampled are known from two numbers per env. An old episode goes row by row as it is overwritten.
    """

    _n_lone_steps = 0

    def _clear_index(self) -> None:
        shape = (self.buffer_size, self.n_envs)
        self.ep_start, self.ep_length = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        self._current_ep_start = np.full(self.n_envs, self.pos, np.int64)
        #: Grows as infos are kept. A row without one holds None.
        self.infos = np.empty((0, self.n_envs), object)
        #: For each env, how many of its newest finished rows no one has looked at yet.
        self._fresh = np.zeros(self.n_envs, np.int64)

    def reset(self) -> None:
        super().reset()
        self._clear_index()

    def _open_lengths(self) -> np.ndarray:
        return (self.pos - self._current_ep_start) % self.buffer_size

    def _open_envs(self) -> np.ndarray:
        return (self._current_ep_start != self.pos).nonzero()[0]

    def _finished_counts(self) -> np.ndarray:
        size, pos, ring = self.size(), self.pos, self.buffer_size
        if self.n_envs == 1:  # NumPy is slow on one number
            return np.array([size - (pos - self._current_ep_start.item()) % ring])
        return size - self._open_lengths()

    @property
    def can_sample(self) -> bool:
        """Whether a finished episode is stored."""
        return any(self._finished_counts().tolist())

    def _store(self, obs: dict, next_obs: dict, action: Any, reward: Any, done: Any, infos: Any) -> list[int]:
        """Write one step of every env, and return the envs whose episode it ends."""
        pos, after = self.pos, (self.pos + 1) % self.buffer_size
        starts = self._current_ep_start.tolist()
        if after in starts:
            self._refuse_overflow(obs, after)
        for tables, values in (self.observations, obs), (self.next_observations, next_obs):
            for key, table in tables.items():
                value = np.asarray(values[key])
                table[pos] = value[:, None] if value.ndim == 1 == table.shape[-1] else value  # a Discrete is a column
        if (n_starting := starts.count(pos)) < self.n_envs:
            self._cut_where_reset(self.observations, pos, self._open_envs() if n_starting else None)
        self.actions[pos] = action.reshape(self.n_envs, self.action_dim)
        self.rewards[pos], self.dones[pos] = reward, done
        if self.full:
            self.timeouts[pos] = self.ep_length[pos] = 0
        if self.copy_info_dict:
            self._keep_infos(pos, infos)
        self.pos, self.full = after, self.full or after == 0
        ended = self.dones[pos].nonzero()[0].tolist()
        for env in ended:
            if self.handle_timeout_termination and infos[env].get("TimeLimit.truncated"):
                self.timeouts[pos, env] = True
            self._split_if_merged(env, infos[env].get("episode"))
            self._close(env, after)
        return ended

    def _refuse_overflow(self, obs: dict, after: int) -> None:
        """Raise, before anything is written, unless the episode that would fill the ring has just been reset."""
        rows = {key: np.asarray(obs[key], a.dtype).reshape(1, *a.shape[1:]) for key, a in self.observations.items()}
        self._cut_where_reset(rows, 0, self._open_envs())
        if after in self._current_ep_start:
            raise HindsightError(
                f"An episode has reached {self.buffer_size} steps, which is all that buffer_size="
                f"{self.buffer_size * self.n_envs} holds for each of {self.n_envs} env(s), and hindsight needs whole "
                "episodes. Raise buffer_size, or shorten episodes with gymnasium.wrappers.TimeLimit."
            )

    def _keep_infos(self, row: int, infos: Any) -> None:
        if row >= len(self.infos):
            grown = np.empty((min(2 * row + 1, self.buffer_size), self.n_envs), object)
            grown[: len(self.infos)] = self.infos
            self.infos = grown
        self.infos[row] = infos

    def _infos_at(self, slots: np.ndarray) -> np.ndarray:
        infos = np.empty(len(slots), object)
        kept = slots < self.infos.size
        infos[kept] = self.infos.take(slots[kept])
        return infos

    def _close(self, env: int, stop: int) -> None:
        """End the open episode of ``env`` before row ``stop``."""
        start = int(self._current_ep_start[env])
        length = (stop - start) % self.buffer_size
        for rows in [slice(start, stop)] if start < stop else [slice(start, None), slice(stop)]:
            self.ep_start[rows, env], self.ep_length[rows, env] = start, length
        self._current_ep_start[env] = stop
        self._fresh[env] += length

    def _cut(self, env: int, stop: int) -> None:
        """End it as a time limit would, so that its last value is still bootstrapped."""
        self.dones[stop - 1, env] = self.timeouts[stop - 1, env] = True
        self._close(env, stop)

    def _cut_where_reset(self, tables: dict[str, np.ndarray], row: int, envs: np.ndarray | None) -> None:
        """
        An observation that is not the last step's outcome means that the env was reset, as a new ``learn`` does.

        :param tables: Hold the new observations in ``row``
        :param envs: Those with an open episode, or None for all
        """
        for key, table in self.next_observations.items():
            new, last = tables[key][row], table[self.pos - 1]
            if envs is not None:
                new, last = new.take(envs, axis=0), last.take(envs, axis=0)
            # As bytes, with one copy: that is fast, and a NaN equals itself there.
            if not last.tobytes().startswith(new):
                for index, env in enumerate(range(self.n_envs) if envs is None else envs):
                    if new[index].tobytes() != last[index].tobytes():
                        self._cut_at_jump(env)

    def _cut_at_jump(self, env: int) -> None:
        length = self._open_lengths()[env]
        if length > 0:
            self._cut(env, self.pos)
        self._n_lone_steps += int(length == 1)
        if length == 1 and self._n_lone_steps == 100:
            warnings.warn(
                "add() was given 100 steps that the next one does not continue, and each became an episode of its own, "
                "with no later goals to relabel with. Pass each step's next_obs, unchanged, as the next obs.",
                ShapefixWarning,
                stacklevel=5,
            )

    def _split_if_merged(self, env: int, monitored: Any) -> None:
        """
        When a callback stops ``learn``, upstream drops that step and resumes from the observation before it. If
        the step ended an episode, only the length that Monitor gives for the next one shows it.
        """
        length = monitored.get("l") if isinstance(monitored, dict) else None
        if (
            not isinstance(length, int | np.integer)
            or not 0 < length < (self.pos - self._current_ep_start[env]) % self.buffer_size
        ):
            return
        # This row leads from one episode into the other. The ring has no holes, so it repeats the row before.
        row = (self.pos - length) % self.buffer_size
        for array in [*self.observations.values(), *self.next_observations.values(), self.actions, self.rewards]:
            array[row, env] = array[row - 1, env]
        if row < len(self.infos):
            self.infos[row, env] = self.infos[row - 1, env]
        self._cut(env, (row + 1) % self.buffer_size)

    def end_episodes(self) -> bool:
        """Cut all open episodes, because the envs are about to be reset. Return whether there were any."""
        open_envs = self._open_envs()
        for env in open_envs.tolist():
            self._cut(env, self.pos)
        return len(open_envs) > 0

    def truncate_last_trajectory(self) -> None:
        """End the open episodes as a time limit would, with a warning if there are any."""
        if self.end_episodes():
            warnings.warn(
                "The last trajectory in the replay buffer will be truncated. If the env is still in the episode "
                "that it was in when the buffer was saved, load it with truncate_last_traj=False.",
                ShapefixWarning,
                stacklevel=2,
            )

    def _locate(self, ranks: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows and envs of some of the newest ``counts[env]`` finished rows of each env, numbered env by env."""
        stops = counts.cumsum()
        envs = stops.searchsorted(ranks, side="right")
        return (ranks + (self._current_ep_start - stops)[envs]) % self.buffer_size, envs

    def _draw(self, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
        """Rows and envs, uniform over the transitions of finished episodes."""
        counts = self._finished_counts()
        total = sum(counts.tolist())
        if total == 0:
            raise NoEpisodeError(
                "Unable to sample before the end of the first episode. The algorithms of sb3_shapefix wait for it; "
                "with others, set learning_starts above the length of an episode times the number of envs."
            )
        ranks = (np.random.random(batch_size) * total).astype(np.int64)
        if self.n_envs > 1:
            return self._locate(ranks, counts)
        ranks += self._current_ep_start.item() - total
        return ranks % self.buffer_size, np.zeros(batch_size, np.int64)
