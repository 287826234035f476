"""Where the stored episodes begin and end, and which rows and goals can be drawn from them."""

import numpy as np
from stable_baselines3.her.goal_selection_strategy import GoalSelectionStrategy

from sb3_shapefix.errors import HindsightError


class EmptyBufferError(HindsightError, RuntimeError):
    """Also a RuntimeError, which is what upstream raises."""


class EpisodeIndex:
    """
    Each env's column is a ring: its finished episodes, oldest first, and then the open one. An old episode goes row
    by row as it is overwritten. Methods take the buffer's ``pos``, the next row to write, and its filled ``size``.

    :param starts: For each row and env, the first row of its episode
    :param lengths: The length of that episode, or 0 while it is open
    :param open_starts: For each env, the first row of its open episode
    """

    def __init__(self, starts: np.ndarray, lengths: np.ndarray, open_starts: np.ndarray) -> None:
        self.starts, self.lengths, self.open_starts = starts, lengths, open_starts
        self.n_rows, self.n_envs = starts.shape

    @classmethod
    def of(cls, dones: np.ndarray, pos: int, size: int) -> "EpisodeIndex":
        """The index of the episodes that ``dones`` ends."""
        n_rows, n_envs = dones.shape
        starts, lengths = np.zeros((2, n_rows, n_envs), np.int64)
        open_starts = np.zeros(n_envs, np.int64)
        rows = np.arange(pos - size, pos + 1) % n_rows  # oldest first, and then the next to be written
        for env in range(n_envs):
            edges = np.append(0, np.flatnonzero(dones[rows[:-1], env]) + 1)
            counts = np.diff(edges, append=size)  # the last is that of the open episode
            starts[rows[:-1], env] = np.repeat(rows[edges], counts)
            lengths[rows[: edges[-1]], env] = np.repeat(counts[:-1], counts[:-1])
            open_starts[env] = rows[edges[-1]]
        return cls(starts, lengths, open_starts)

    def open_length(self, env: int, pos: int) -> int:
        return (pos - self.open_starts.item(env)) % self.n_rows

    def open_envs(self, pos: int) -> np.ndarray:
        return (self.open_starts != pos).nonzero()[0]

    def mark_open_rows(self, pos: int) -> None:
        """Give the rows of open episodes their start, which files of format 1 lack."""
        for env, start in enumerate(self.open_starts.tolist()):
            self.starts[(start + np.arange(self.open_length(env, pos))) % self.n_rows, env] = start

    def close(self, env: int, stop: int) -> None:
        """End the open episode of ``env`` before row ``stop``."""
        start = self.open_starts.item(env)
        for rows in [slice(start, stop)] if start < stop else [slice(start, None), slice(stop)]:
            self.starts[rows, env], self.lengths[rows, env] = start, (stop - start) % self.n_rows
        self.open_starts[env] = stop

    def _rows(self, slots: np.ndarray) -> np.ndarray:
        return slots if self.n_envs == 1 else slots // self.n_envs

    def ages(self, slots: np.ndarray, pos: int) -> np.ndarray:
        """How many rows were written after each slot."""
        return (pos - 1 - self._rows(slots)) % self.n_rows

    def elapsed(self, slots: np.ndarray) -> np.ndarray:
        """How many steps of its episode came before each slot."""
        return (self._rows(slots) - self.starts.take(slots)) % self.n_rows

    def draw(self, count: int, pos: int, size: int) -> np.ndarray:
        """
        Slots, uniform over the transitions of finished episodes.

        Open episodes count too while they hold most of the transitions, as they may never end.
        """
        if size == 0:
            raise EmptyBufferError("The replay buffer is empty. Add a step before sampling, or call learn().")
        open_lengths = [(pos - start) % self.n_rows for start in self.open_starts.tolist()]
        total = size * self.n_envs - sum(open_lengths)
        if 2 * total < size * self.n_envs:
            return np.random.randint(size * self.n_envs, size=count)
        ranks = (np.random.random(count) * total).astype(np.int64)
        if self.n_envs == 1:
            first = self.open_starts.item() - total
            return ranks if first == 0 else (ranks + first) % self.n_rows
        stops = np.subtract(size, open_lengths).cumsum()  # the transitions are numbered env by env
        envs = stops.searchsorted(ranks, side="right")
        return (ranks + (self.open_starts - stops)[envs]) % self.n_rows * self.n_envs + envs

    def draw_goals(self, slots: np.ndarray, strategy: GoalSelectionStrategy, pos: int) -> np.ndarray:
        """For each slot, one of the same episode whose outcome is to be its goal."""
        elapsed, lengths = self.elapsed(slots), self.lengths.take(slots)
        if np.count_nonzero(lengths) < len(lengths):  # an open episode reaches up to the newest row
            lengths = np.where(lengths, lengths, (pos - self.starts.take(slots)) % self.n_rows)
        ahead = lengths - elapsed  # this step and those after it
        if strategy is GoalSelectionStrategy.FINAL:
            shift = ahead - 1
        elif strategy is GoalSelectionStrategy.FUTURE:
            shift = (np.random.random(len(slots)) * ahead).astype(np.int64)
        else:  # the start of the oldest episode may have been overwritten
            behind = np.minimum(elapsed, (self._rows(slots) - pos) % self.n_rows)
            shift = (np.random.random(len(slots)) * (behind + ahead)).astype(np.int64) - behind
        return (slots + (shift if self.n_envs == 1 else shift * self.n_envs)) % self.starts.size
