"""Where the stored episodes begin and end, and which rows and goals can be drawn from them."""

import numpy as np
from stable_baselines3.her.goal_selection_strategy import GoalSelectionStrategy

from sb3_shapefix.errors import HindsightError


class NoEpisodeError(HindsightError, RuntimeError):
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

    def open_lengths(self, pos: int) -> np.ndarray:
        return (pos - self.open_starts) % self.n_rows

    def open_envs(self, pos: int) -> np.ndarray:
        return (self.open_starts != pos).nonzero()[0]

    def n_finished(self, pos: int, size: int) -> int:
        """How many transitions belong to finished episodes."""
        return size * self.n_envs - sum([(pos - start) % self.n_rows for start in self.open_starts.tolist()])

    def extend(self, row: int) -> None:
        """Add ``row`` to the open episodes."""
        self.starts[row], self.lengths[row] = self.open_starts, 0

    def close(self, env: int, stop: int) -> None:
        """End the open episode of ``env`` before row ``stop``."""
        start = self.open_starts.item(env)
        for rows in [slice(start, stop)] if start < stop else [slice(start, None), slice(stop)]:
            self.starts[rows, env], self.lengths[rows, env] = start, (stop - start) % self.n_rows
        self.open_starts[env] = stop

    def elapsed(self, slots: np.ndarray) -> np.ndarray:
        """How many steps of its episode came before each slot."""
        return (slots // self.n_envs - self.starts.take(slots)) % self.n_rows

    def draw(self, count: int, pos: int, size: int) -> np.ndarray:
        """Slots, uniform over the transitions of finished episodes."""
        total = self.n_finished(pos, size)
        if total == 0:
            raise NoEpisodeError(
                "Unable to sample before the end of the first episode. The algorithms of sb3_shapefix wait for it; "
                "with others, set learning_starts above the length of an episode times the number of envs."
            )
        ranks = (np.random.random(count) * total).astype(np.int64)
        if self.n_envs == 1:
            return (ranks + (self.open_starts.item() - total)) % self.n_rows
        stops = (size - self.open_lengths(pos)).cumsum()  # the transitions are numbered env by env
        envs = stops.searchsorted(ranks, side="right")
        return (ranks + (self.open_starts - stops)[envs]) % self.n_rows * self.n_envs + envs

    def draw_goals(self, slots: np.ndarray, strategy: GoalSelectionStrategy, pos: int) -> np.ndarray:
        """For each slot, one of the same episode whose outcome is to be its goal."""
        elapsed = self.elapsed(slots)
        ahead = self.lengths.take(slots) - elapsed  # this step and those after it
        if strategy is GoalSelectionStrategy.FINAL:
            shift = ahead - 1
        elif strategy is GoalSelectionStrategy.FUTURE:
            shift = (np.random.random(len(slots)) * ahead).astype(np.int64)
        else:  # the start of the oldest episode may have been overwritten
            behind = np.minimum(elapsed, (slots // self.n_envs - pos) % self.n_rows)
            shift = (np.random.random(len(slots)) * (behind + ahead)).astype(np.int64) - behind
        return (slots + shift * self.n_envs) % self.starts.size
