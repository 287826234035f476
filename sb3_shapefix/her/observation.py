"""Relabelling the parts of an observation that are computed from the desired goal, such as ``goal - position``."""

from collections.abc import Callable, Mapping

import numpy as np

from sb3_shapefix.errors import HindsightError
from sb3_shapefix.her.storage import Arrays
from sb3_shapefix.her.transitions import Rows
from sb3_shapefix.her.wrappers.transforms import cast

OBSERVATION = "compute_observation"

#: ``function(observation, desired_goal)`` returns the keys that change with the goal
ObservationCallable = Callable[..., Mapping]

MAX_COLUMNS = 512  # of one key. A larger one is an image, in which no goal is looked for.
_SPARE_EPISODES = 6  # beyond those that any column could be fitted to
_EXACT = 1e-3  # the share of a column's variation that may be left unexplained


def _side_by_side(arrays: Arrays, keys: list[str]) -> np.ndarray:
    return np.concatenate([arrays[key].reshape(len(arrays[key]), -1) for key in keys], axis=1, dtype=np.float64)


class _Basis:
    """The columns that are known not to follow the goal, made orthonormal."""

    def __init__(self, n_rows: int) -> None:
        self._vectors = np.full((n_rows, 1), n_rows**-0.5)

    def residual(self, columns: np.ndarray) -> np.ndarray:
        return columns - self._vectors @ (self._vectors.T @ columns)

    def explains(self, column: np.ndarray) -> bool:
        return bool(np.abs(self.residual(column)).max() <= 1e-5 * np.abs(column).max())

    def add(self, column: np.ndarray) -> None:
        if not self.explains(column):
            residual = self.residual(self.residual(column))
            self._vectors = np.column_stack((self._vectors, residual / np.linalg.norm(residual)))


def _solve(inputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least-squares weights, and what they leave of the targets."""
    weights = np.linalg.lstsq(inputs, targets, rcond=1e-5)[0]
    return weights, targets - inputs @ weights


def _split_by_goal(episodes: np.ndarray, desired: np.ndarray) -> np.ndarray:
    """Number the episodes from 0. One that changes its goal, by more than noise, counts as several."""
    summary = desired @ np.random.default_rng(0).random(desired.shape[1])
    bins = np.rint(50 * summary / (np.ptp(summary) or 1))
    return np.unique(np.column_stack((episodes, bins)), axis=0, return_inverse=True)[1].ravel()


def _affine_slopes(
    others: np.ndarray, achieved: np.ndarray, desired: np.ndarray, episodes: np.ndarray, is_first: np.ndarray
) -> np.ndarray | None:
    """
    Find the columns that are an exact affine function of the desired goal and of columns that do not follow it.

    :param episodes: Numbers the episodes of the rows from 0
    :param is_first: Which rows begin an episode
    :return: The slopes, ``(goal columns, other columns)``, or None if the episodes are too few to tell
    """
    if episodes.max() < _SPARE_EPISODES:
        return None
    # `position + offset == goal` does not say which of the two follows the goal. The first steps do: no policy has
    # acted yet, so the position is unrelated to the goal. The column that is most related to it is tried last.
    start, goal = (part[is_first] - part[is_first].mean(axis=0) for part in (others, desired))
    norms = np.outer(np.linalg.norm(goal, axis=0), np.linalg.norm(start, axis=0)) + 1e-12
    order = np.abs(goal.T @ start / norms).max(axis=0).argsort(kind="stable")
    # Whatever is constant in each episode fits the goals of a few episodes. These decoys must not.
    decoys = np.random.default_rng(0).normal(size=(episodes.max() + 1, _SPARE_EPISODES))[episodes]
    basis, slopes = _Basis(len(others)), np.zeros((desired.shape[1], others.shape[1]))
    for column in achieved.T:
        basis.add(column)
    for index in order:
        if basis.explains(column := others[:, index]):
            continue
        inputs, target = basis.residual(desired - desired[0]), basis.residual(column)
        slope, rest = _solve(inputs, target)
        if np.linalg.norm(rest) > _EXACT * np.linalg.norm(target):
            basis.add(column)
        elif np.linalg.matrix_rank(_solve(inputs, basis.residual(decoys))[1], tol=1e-3) < _SPARE_EPISODES:
            return None
        else:  # whole slopes make a copy of the goal an exact one
            is_whole = np.abs(slope - np.rint(slope)) * desired.std(axis=0) <= _EXACT / 10 * column.std()
            slopes[:, index] = np.where(is_whole, np.rint(slope), slope)
    return slopes


def _offset_slopes(others: np.ndarray, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    """Find the multiples of ``desired - achieved``. That needs no variety of goals, so it covers a fixed goal too."""
    if achieved.shape != desired.shape:
        return np.zeros((desired.shape[1], others.shape[1]))
    offsets = desired - achieved
    products, squares = offsets.T @ others, np.square(offsets).sum(axis=0)[:, None] + 1e-30
    parallel = np.square(products) > (1 - 1e-9) * squares * np.square(others).sum(axis=0)
    # Any column is a multiple of an offset that hardly varies.
    levels = np.sort(np.rint(100 * offsets / np.sqrt(squares.T / len(offsets))), axis=0)
    varies = np.count_nonzero(np.diff(levels, axis=0), axis=0) >= 2
    # With a fixed goal at a round number, the same column could be the distance to a wall.
    parallel &= (varies & ((np.ptp(desired, axis=0) > 0) | (desired[0] != np.rint(desired[0]))))[:, None]
    return np.where(parallel & (parallel.cumsum(axis=0) == 1), (products / squares).astype(np.float32), 0)


class GoalColumns:
    """
    Relabels the columns of other keys that stored episodes show to be exactly affine in the desired goal.

    :param wrapper: The name of a wrapper that is known to make such columns
    """

    def __init__(self, achieved_keys: list[str], desired_keys: list[str], wrapper: str | None) -> None:
        self._achieved_keys, self._desired_keys, self._wrapper = achieved_keys, desired_keys, wrapper
        #: For each key with such columns, ``(goal columns, its columns)``
        self.slopes: Arrays = {}

    @property
    def is_ready(self) -> bool:
        """False while there are known to be such columns, and the episodes are too few to find them."""
        return not self._wrapper or bool(self.slopes)

    def learn(self, observations: Arrays, episodes: np.ndarray, is_first: np.ndarray) -> None:
        """:param episodes: For each row, a number that it shares with the rows of its episode"""
        small = [key for key, array in observations.items() if 0 < array[0].size <= MAX_COLUMNS]
        goal_keys = {*self._achieved_keys, *self._desired_keys}
        keys = [key for key in small if key not in goal_keys]
        slopes: np.ndarray | None = np.zeros(0)
        if keys and goal_keys.issubset(small):
            parts = [_side_by_side(observations, some) for some in (keys, self._achieved_keys, self._desired_keys)]
            others, achieved, desired = np.nan_to_num(parts[0], posinf=0, neginf=0), parts[1], parts[2]
            slopes = _affine_slopes(others, achieved, desired, _split_by_goal(episodes, desired), is_first)
            found = _offset_slopes(others, achieved, desired)
            if slopes is not None:
                found = np.where(slopes.any(axis=0), slopes, found)
            by_key = np.split(found, np.cumsum([observations[key][0].size for key in keys])[:-1], axis=1)
            self.slopes = {key: part for key, part in zip(keys, by_key, strict=True) if part.any()}
        if self._wrapper and slopes is not None and not self.slopes:
            raise mixing_error(self._wrapper)

    def relabel(self, observations: Arrays, rows: Rows, goals: Arrays) -> None:
        """Change the other keys of some ``rows``, which still hold their old goals."""
        if self.slopes:
            old = {key: observations[key][rows] for key in goals}
            move = _side_by_side(goals, self._desired_keys) - _side_by_side(old, self._desired_keys)
            for key, slopes in self.slopes.items():
                before = observations[key][rows]
                observations[key][rows] = cast(before + (move @ slopes).reshape(before.shape), before.dtype)


class ObservationFunction:
    """The user's ``compute_observation``. It is given a batch if that has been seen to agree with single calls."""

    is_ready = True

    def __init__(self, function: ObservationCallable, desired_keys: list[str]) -> None:
        self._function, self._desired_keys, self._batched = function, desired_keys, False

    def _call(self, observations: Arrays, goals: Arrays) -> Mapping:
        copies = [{key: array.copy() for key, array in part.items()} for part in (observations, goals)]
        return self._function(copies[0], copies[1] if len(goals) > 1 else copies[1].popitem()[1])

    def _compute(self, observations: Arrays, goals: Arrays, batched: bool) -> Arrays:
        if batched:
            changed = self._call(observations, goals)
        else:
            rows = range(len(goals[self._desired_keys[0]]))
            singles = [self._call(*(_row(part, row) for part in (observations, goals))) for row in rows]
            changed = {key: [single[key] for single in singles] for key in singles[0]}
        return {
            key: cast(np.reshape(changed[key], array.shape), array.dtype)
            for key, array in observations.items()
            if key in changed and key not in goals
        }

    def learn(self, observations: Arrays, episodes: np.ndarray, is_first: np.ndarray) -> None:
        """Check it on real observations, and try it on a batch."""
        goals = {key: observations[key] for key in self._desired_keys}
        other_goals = {key: array[::-1] for key, array in goals.items()}
        try:
            same, moved = (self._compute(observations, some, batched=False) for some in (goals, other_goals))
        except Exception as error:
            raise HindsightError(
                f"The given {OBSERVATION}(observation, desired_goal) failed with {error!r}. Make it return a dict "
                f"with the new values of some of the keys {list(observations)}, in their shapes."
            ) from error
        if not same or not _all_close(same, observations):
            raise HindsightError(
                f"The given {OBSERVATION}(observation, desired_goal) does not return a stored observation when it gets "
                f"that observation's own goal. Make it compute some of the keys {list(observations)} as the env does."
            )
        try:
            self._batched = _all_close(moved, self._compute(observations, other_goals, batched=True))
        except Exception:  # it need not take a batch
            self._batched = False

    def relabel(self, observations: Arrays, rows: Rows, goals: Arrays) -> None:
        chosen = {key: array[rows] for key, array in observations.items()}
        for key, array in self._compute(chosen, goals, self._batched).items():
            observations[key][rows] = array


def _row(arrays: Arrays, row: int) -> Arrays:
    return {key: array[row] for key, array in arrays.items()}


def _all_close(computed: Arrays, expected: Arrays) -> bool:
    return all(np.allclose(array, expected[key], rtol=1e-3, atol=1e-4) for key, array in computed.items())


def mixing_error(wrapper: str) -> HindsightError:
    return HindsightError(
        f"{wrapper} mixes the desired goal into other parts of the observation, which would still show the old goal "
        f"after relabelling. Pass replay_buffer_kwargs=dict({OBSERVATION}=function), where function(observation, "
        "desired_goal) returns those parts for another goal, or compute them in a features extractor."
    )
