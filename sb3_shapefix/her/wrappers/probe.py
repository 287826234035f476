"""Find out what a user's ObservationWrapper does to goals, by showing it made-up observations."""

import contextlib
import copy
import enum
import random
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th

from sb3_shapefix.her.sandbox import Sandbox
from sb3_shapefix.her.wrappers.affine_map import REACHES, AffineMap, Columns, NotInvertible
from sb3_shapefix.her.wrappers.transforms import Effect, GoalSpaces
from sb3_shapefix.spaces.tree import Path, pick

_N_CHECKS = 16


class GoalUse(enum.IntEnum):
    """How a wrapper uses the desired goal in other parts of the observation."""

    NONE = 0
    AFFINE = 1
    OTHER = 2


@contextlib.contextmanager
def _global_streams_kept() -> Iterator[None]:
    states = random.getstate(), np.random.get_state(), th.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        th.set_rng_state(states[2])


def _replaced(value: Any, path: Path, part: np.ndarray) -> object:
    if not path:
        return part
    if isinstance(value, dict):
        return {**value, path[0]: _replaced(value[path[0]], path[1:], part)}
    return tuple(_replaced(item, path[1:], part) if index == path[0] else item for index, item in enumerate(value))


def _with_goal(observation: object, columns: Columns, row: np.ndarray) -> object:
    for leaf, array in zip(columns.leaves, columns.split(row[None]), strict=True):
        observation = _replaced(observation, leaf.path, array[0])
    return observation


def _goal_in(observation: dict, columns: Columns) -> np.ndarray:
    parts = [np.asarray(pick(observation, leaf.path), leaf.space.dtype).ravel() for leaf in columns.leaves]
    return np.concatenate(parts).astype(np.float64)


def _numbers_in(value: object) -> list[float]:
    if isinstance(value, dict | tuple):
        return [x for part in (value.values() if isinstance(value, dict) else value) for x in _numbers_in(part)]
    array = np.ravel(value)  # type: ignore[call-overload]
    return array.tolist() if array.dtype.kind in "biuf" else []


class _Probe:
    """Shows observations with chosen goals to a stand-in for ``wrapper``."""

    def __init__(self, wrapper: gym.Wrapper, inner: GoalSpaces, outer: GoalSpaces, reach: float) -> None:
        self._wrapper, self._goal_keys = Sandbox().isolate(wrapper), outer.desired.keys
        self._space = copy.deepcopy(wrapper.env.observation_space)
        self._space.seed(0)
        self._rng, self._template = np.random.default_rng(0), self._space.sample()
        self._achieved, self._desired = (Columns(goal, reach) for goal in inner)
        self._achieved_out, self._desired_out = map(Columns, outer)

    def _show(self, achieved_row: np.ndarray, desired_row: np.ndarray, rest: object = None) -> dict:
        observation = _with_goal(copy.deepcopy(rest or self._template), self._achieved, achieved_row)
        return self._wrapper.observation(_with_goal(observation, self._desired, desired_row))

    def run(self) -> tuple[Effect | None, GoalUse]:
        return self._effect(), self._goal_use()

    def _effect(self) -> Effect | None:
        achieved, desired, show = self._achieved, self._desired, self._show
        achieved_out, desired_out = self._achieved_out, self._desired_out
        achieved_map = AffineMap(achieved, achieved_out, lambda row: _goal_in(show(row, desired.low), achieved_out))
        desired_map = AffineMap(desired, desired_out, lambda row: _goal_in(show(achieved.low, row), desired_out))
        for zoom in [1, 1e-3] * _N_CHECKS:  # only values near 0 are stored precisely enough to show slight noise
            achieved_row = achieved.draw(self._rng, achieved_map.low, achieved_map.high, zoom)
            desired_row = desired.draw(self._rng, desired_map.low, desired_map.high, zoom)
            shown = show(achieved_row, desired_row, self._space.sample())
            achieved_map.verify(achieved_row, _goal_in(shown, achieved_out))
            desired_map.verify(desired_row, _goal_in(shown, desired_out))
        if achieved_map.is_identity and desired_map.is_identity:
            return None
        return Effect(achieved_map, desired_map, achieved_map.same_as(desired_map))

    def _goal_use(self) -> GoalUse:
        achieved, desired = self._achieved, self._desired

        def other_parts(achieved_row: np.ndarray, desired_row: np.ndarray, rest: object = None) -> np.ndarray:
            shown = self._show(achieved_row, desired_row, rest)
            return np.array(_numbers_in({key: part for key, part in shown.items() if key not in self._goal_keys}))

        goals = [desired.low, desired.high, desired.draw(self._rng, desired.low, desired.high)]
        # The repeats tell a part that follows the goal from one that is random or counts calls.
        repeats = np.array([[other_parts(achieved.low, row) for row in goals] for _ in range(_N_CHECKS)])
        first, second, third = repeats[0]
        follows = (repeats == repeats[0]).all(axis=(0, 1)) & ((second != first) | (third != first))
        if not follows.any():
            return GoalUse.NONE
        # An affine function changes by the same amount wherever the goal makes the same move.
        start = desired.representable((goals[2] + desired.low) / 2)
        elsewhere, rest = achieved.draw(self._rng, achieved.low, achieved.high), self._space.sample()
        stop = start + (desired.high - desired.low) / 2
        step = other_parts(elsewhere, stop, rest) - other_parts(elsewhere, start, rest)
        expected = (second - first)[follows] / 2
        is_affine = expected.all() and np.allclose(step[follows], expected, rtol=1e-3, atol=0)
        return GoalUse.AFFINE if is_affine else GoalUse.OTHER


def probe(wrapper: gym.Wrapper, inner: GoalSpaces, outer: GoalSpaces) -> tuple[Effect | None, GoalUse]:
    """
    Work out ``wrapper.observation``, and check the result on random observations.

    :return: What it does to the goals, or None if nothing, and what else it does with the desired one
    :raises NotInvertible: If goals cannot be had back from what it returns
    """
    with _global_streams_kept():
        for reach in REACHES[:-1]:
            with contextlib.suppress(NotInvertible):
                return _Probe(wrapper, inner, outer, reach).run()
        return _Probe(wrapper, inner, outer, REACHES[-1]).run()
