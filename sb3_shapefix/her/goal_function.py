"""Call ``compute_reward`` or ``compute_terminated`` on many pairs, in the fastest way that gives the same result."""

import contextlib
import enum
import math
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from sb3_shapefix.envs.api import GymnasiumApi
from sb3_shapefix.envs.remote import Runner
from sb3_shapefix.errors import HindsightError
from sb3_shapefix.her.sandbox import STAND_IN_CHOICES, Sandbox
from sb3_shapefix.her.wrappers.affine_map import Columns
from sb3_shapefix.her.wrappers.pipeline import GoalPipeline
from sb3_shapefix.her.wrappers.trace import REWARD
from sb3_shapefix.her.wrappers.transforms import Goals, cast
from sb3_shapefix.spaces.tree import Assembler, children

#: ``function(achieved_goal, desired_goal, info)``, for one pair or for a batch
GoalCallable = Callable[..., object]


class Pairs(NamedTuple):
    """Achieved and desired goals as the buffer stores them, and their infos if those are kept."""

    achieved: Goals
    desired: Goals
    infos: np.ndarray | None

    @property
    def size(self) -> int:
        return len(self.achieved[0])

    def take(self, rows: np.ndarray | slice) -> "Pairs":
        infos = None if self.infos is None else self.infos[rows]
        return Pairs([array[rows] for array in self.achieved], [array[rows] for array in self.desired], infos)


def join_pairs(first: Pairs, second: Pairs) -> Pairs:
    return Pairs(
        [np.concatenate((array, second.achieved[index])) for index, array in enumerate(first.achieved)],
        [np.concatenate((array, second.desired[index])) for index, array in enumerate(first.desired)],
        None if first.infos is None or second.infos is None else np.concatenate((first.infos, second.infos)),
    )


class NeedsInfo(Exception):
    """A function reads ``info``, and these rows have none."""


class Style(enum.Enum):
    PAIR = "one pair at a time"
    BATCH_OF_ONE = "one pair at a time, each as a batch of one"
    BATCH = "once per batch"
    COLUMN = "once per batch, with scalar goals as a column"


class _WatchedInfo(dict):
    """An empty ``info`` that notes whether it was read."""

    read = False

    @staticmethod
    def _noting(name: str) -> Callable:
        def method(self: "_WatchedInfo", *args: Any) -> object:
            self.read = True
            return getattr(dict, name)(self, *args)

        return method

    __getitem__, __contains__ = _noting("__getitem__"), _noting("__contains__")
    __iter__, __len__ = _noting("__iter__"), _noting("__len__")
    __eq__, __ne__ = _noting("__eq__"), _noting("__ne__")
    get, pop, setdefault, copy = _noting("get"), _noting("pop"), _noting("setdefault"), _noting("copy")
    keys, values, items = _noting("keys"), _noting("values"), _noting("items")


class _Answer(NamedTuple):
    values: np.ndarray | None
    read_info: bool
    failure: str = ""


def _evaluate(
    function: GoalCallable, style: Style, nest: Assembler | None, achieved: Goals, desired: Goals, infos: Any
) -> _Answer:
    watched = _WatchedInfo()
    if not achieved:  # it is to be watched in all three places
        achieved = desired = [np.array([watched], object)]
    count = len(achieved[0])
    infos = [watched] * count if infos is None else np.array([*map(dict, infos)], object)  # copies
    if style is Style.COLUMN:
        achieved, desired = ([a[:, None] if a.ndim == 1 else a for a in side] for side in (achieved, desired))
    elif style is Style.BATCH_OF_ONE:
        achieved, desired = ([array[:, None] for array in side] for side in (achieved, desired))
        infos = [[info] for info in infos]
    try:
        if style is Style.BATCH or style is Style.COLUMN:
            result = (
                function(nest(achieved), nest(desired), infos) if nest else function(achieved[0], desired[0], infos)
            )
        else:
            rows = (map(nest, zip(*side, strict=True)) if nest else side[0] for side in (achieved, desired))
            result = [*map(function, *rows, infos)]
        values = _numbers(result, count)
    except Exception:
        return _Answer(None, watched.read, traceback.format_exc(limit=-3))
    return _Answer(values, watched.read)


def _numbers(result: Any, count: int) -> np.ndarray:
    try:
        values = np.array(result, np.float64)
    except ValueError:  # some rows gave a number, and others an array of one
        values = np.concatenate([np.ravel(value) for value in result]).astype(np.float64)
    if values.size != count or not math.isfinite(values.sum()):
        raise ValueError(f"one finite number per pair is needed, but {count} pairs gave {values}")
    return values.reshape(count)


def _apply_reward_wrapper(wrapper: gym.RewardWrapper, rewards: np.ndarray) -> np.ndarray:
    values, positions = np.unique(rewards, return_inverse=True)
    reward = Sandbox().isolate(wrapper).reward

    def singly(some: np.ndarray) -> np.ndarray:
        return _numbers([*map(reward, some)], len(some))

    if len(values) > 16:
        checked = np.linspace(0, len(values) - 1, 8).astype(np.int64)
        with contextlib.suppress(Exception):  # it need not take an array
            at_once = _numbers(reward(values.copy()), len(values))
            if np.array_equal(at_once[checked], singly(values[checked])):
                return at_once[positions]
    return singly(values)[positions]


def _evaluate_isolated(method: GoalCallable, *args: Any) -> _Answer:
    fastest, *slower = STAND_IN_CHOICES
    answer = _evaluate(Sandbox(fastest).isolate(method), *args)
    for stand_in_for in slower:
        if answer.values is None:  # the method may have refused a stand-in
            with contextlib.suppress(Exception):  # not every env can be copied
                answer = _evaluate(Sandbox(stand_in_for).isolate(method), *args)
    return answer


def _evaluate_method(env: Any, name: str, depth: int, *args: Any) -> _Answer:
    wrappers = []
    while depth:
        depth -= not isinstance(env, GymnasiumApi)  # ours are not counted, as a VecEnv adds one of its own
        if name == REWARD and isinstance(env, gym.RewardWrapper):
            wrappers.append(env)
        env = env.env
    answer = _evaluate_isolated(getattr(env, name), *args)
    while wrappers and answer.values is not None:
        answer = answer._replace(values=_apply_reward_wrapper(wrappers.pop(), answer.values))
    return answer


class GoalFunction:
    """
    A function of ``(achieved_goal, desired_goal, info)``. It is called pair by pair until :meth:`check_batching` has
    seen a batched call agree.

    :param name: ``compute_reward`` or ``compute_terminated``
    :param pipeline: The wrappers between the goals that it takes and the buffer
    :param source: A function of the user's, or what reaches the env's method and how many wrappers lie above that
    """

    def __init__(self, name: str, pipeline: GoalPipeline, source: GoalCallable | tuple[Runner, int]) -> None:
        self.name, self.pipeline, self.explicit = name, pipeline, callable(source)
        self.reads_info = False
        if callable(source):
            is_of_env = isinstance(getattr(source, "__self__", None), gym.Env)
            self._call = partial(_evaluate_isolated if is_of_env else _evaluate, source)
        else:
            run, depth = source
            self._call = partial(run, _evaluate_method, name, depth)
        self._space = space = pipeline.inner.achieved
        self._nest = None if children(space.tree) is None else Assembler(space.tree)
        self._achieved_dtypes, self._desired_dtypes = (
            [leaf.space.dtype for leaf in goal.leaves] for goal in pipeline.inner
        )
        self._single = [Style.PAIR, Style.BATCH_OF_ONE]
        self._candidates = [Style.BATCH, Style.COLUMN] if () in space.shapes else [Style.BATCH]
        self.batched: Style | None = None

    @property
    def style(self) -> Style:
        return self.batched or self._single[0]

    def _ask(self, style: Style, pairs: Pairs) -> _Answer:
        if self.reads_info and pairs.infos is None:
            raise NeedsInfo
        # Copies, as the function may write into its arguments.
        achieved = [*map(cast, self.pipeline.undo_achieved(pairs.achieved), self._achieved_dtypes)]
        desired = [*map(cast, self.pipeline.undo_desired(pairs.desired), self._desired_dtypes)]
        answer = self._call(style, self._nest, achieved, desired, pairs.infos if self.reads_info else None)
        if answer.read_info:
            self.reads_info = True
            return self._ask(style, pairs)
        return answer

    def _singly(self, pairs: Pairs) -> np.ndarray:
        failures = []
        for style in self._single:
            answer = self._ask(style, pairs)
            if answer.values is not None:
                self._single = [style]
                return answer.values
            failures.append(answer.failure)
        owner = "The given" if self.explicit else "The env's"
        raise HindsightError(
            f"{owner} {self.name}(achieved_goal, desired_goal, info) failed on goals from {self._space.tree}. "
            f"Make it return one number for one such pair, or pass a function that does as "
            f"replay_buffer_kwargs=dict({self.name}=...).\n{failures[0]}"
        )

    def __call__(self, pairs: Pairs) -> np.ndarray:
        """:return: One float64 per pair"""
        values = self._ask(self.batched, pairs).values if self.batched else None
        return self._singly(pairs) if values is None else values

    def ignores_its_arguments(self) -> bool:
        """Whether it answers without looking at them, as ``return False`` does. It then answers the same for all."""
        answer = self._call(Style.PAIR, None, [], [], None)
        return answer.values is not None and not answer.read_info

    def _far_goals(self, count: int) -> Goals:
        """The lowest corner of the goal space ``count`` times, and then the highest."""
        columns = Columns(self.pipeline.inner.desired)
        rows = np.repeat([columns.far_low, columns.far_high], count, axis=0)
        return self.pipeline.apply_desired(columns.split(rows), np.zeros(2 * count, np.int64))

    def _on_made_up(self, pairs: Pairs) -> np.ndarray:
        """NaN if it cannot take them, which shows that it looks at its goals."""
        try:
            with np.errstate(all="ignore"):
                return self(pairs)
        except HindsightError:
            return np.full(pairs.size, np.nan)

    def depends_on_goal(self, pairs: Pairs, values: np.ndarray) -> np.ndarray:
        """For each pair, whether a goal in a far corner of the space would change its value."""
        others = self._on_made_up(join_pairs(pairs, pairs)._replace(desired=self._far_goals(pairs.size)))
        return ~np.isclose(others.reshape(2, -1), values, rtol=1e-6, atol=0).all(axis=0)

    def depends_on_goal_far_away(self, pairs: Pairs) -> bool:
        """Whether the goal would count if the outcomes of ``pairs`` lay in those corners."""
        if not self.pipeline.symmetric:
            return False
        corners = self._far_goals(pairs.size)
        moved = join_pairs(pairs, pairs)._replace(achieved=corners, desired=corners)
        return bool(self.depends_on_goal(moved, self._on_made_up(moved)).any())

    def check_batching(self, pairs: Pairs) -> np.ndarray:
        """Call it pair by pair, and decide anew whether a batched call can stand in for that."""
        expected = self._singly(pairs)
        if np.ptp(expected) > 0:  # with one result for all rows, a call that mixes them up would agree too
            self.batched = None
            while self._candidates and not self.batched:
                values = self._ask(self._candidates[0], pairs).values
                if values is not None and np.allclose(values, expected, rtol=1e-5, atol=1e-6 * np.ptp(expected)):
                    self.batched = self._candidates[0]
                else:
                    del self._candidates[0]
        return expected
