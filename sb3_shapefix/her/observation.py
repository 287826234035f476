"""Relabelling the parts of an observation that are computed from the desired goal, such as ``goal - position``."""

from collections.abc import Callable, Mapping

import numpy as np

from sb3_shapefix.errors import HindsightError
from sb3_shapefix.her.slopes import find_slopes
from sb3_shapefix.her.transitions import Rows
from sb3_shapefix.her.wrappers.transforms import cast
from sb3_shapefix.type_aliases import Arrays

OBSERVATION = "compute_observation"

#: ``function(observation, desired_goal)`` returns the keys that change with the goal
ObservationCallable = Callable[..., Mapping]

_MAX_COLUMNS, _MAX_VECTOR_COLUMNS = 512, 4096  # of one key. No goal is looked for in a larger one, such as an image.


def _side_by_side(arrays: Arrays, keys: list[str]) -> np.ndarray:
    return np.concatenate([arrays[key].reshape(len(arrays[key]), -1) for key in keys], axis=1, dtype=np.float64)


def _is_searched(rows: np.ndarray) -> bool:
    return 0 < rows[0].size <= (_MAX_VECTOR_COLUMNS if rows.ndim == 2 else _MAX_COLUMNS)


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
        goal_keys = {*self._achieved_keys, *self._desired_keys}
        keys = [key for key, rows in observations.items() if key not in goal_keys and _is_searched(rows)]
        is_complete = True
        if keys and all(0 < observations[key][0].size <= _MAX_COLUMNS for key in goal_keys):
            others, achieved, desired = (
                _side_by_side(observations, some) for some in (keys, self._achieved_keys, self._desired_keys)
            )
            others = np.nan_to_num(others, posinf=0, neginf=0)
            found, is_complete = find_slopes(others, achieved, desired, episodes, is_first)
            by_key = np.split(found, np.cumsum([observations[key][0].size for key in keys])[:-1], axis=1)
            self.slopes = {key: part for key, part in zip(keys, by_key, strict=True) if part.any()}
        if self._wrapper and is_complete and not self.slopes:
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
