"""Find out what a user's ObservationWrapper does to goals, by showing a copy of it made-up observations."""

import contextlib
import copy
import pickle
import random
from collections import deque
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th

from sb3_shapefix.errors import HindsightError
from sb3_shapefix.her.wrappers.affine_map import AffineMap, Columns
from sb3_shapefix.her.wrappers.transforms import Effect, GoalSpaces
from sb3_shapefix.spaces.tree import Path, pick

_N_CHECKS = 16
_BOOKKEEPING = {"env", "_observation_space", "_action_space", "_metadata", "_cached_spec", "_saved_kwargs"}


@contextlib.contextmanager
def copy_of(wrapper: gym.Wrapper) -> Iterator[Any]:
    """A copy of ``wrapper`` over the same env. Its state is its own, and the env's random stream is put back."""
    duplicate = object.__new__(type(wrapper))
    shared = {id(wrapper): duplicate, id(wrapper.env): wrapper.env, id(wrapper.unwrapped): wrapper.unwrapped}
    for name, value in vars(wrapper).items():
        if isinstance(value, list | dict | set | deque) and len(value) > 1000:
            value = copy.copy(value)  # a long record: it is appended to, and a deep copy would take ages
        elif not (value is None or name in _BOOKKEEPING):
            with contextlib.suppress(Exception):  # a lock or a file cannot be copied, and is shared
                value = copy.deepcopy(value, shared)
        vars(duplicate)[name] = value
    bits = getattr(getattr(wrapper.unwrapped, "_np_random", None), "bit_generator", None)
    state = None if bits is None else bits.state
    try:
        yield duplicate
    finally:
        if bits is not None:
            bits.state = state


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


def probe(wrapper: gym.Wrapper, inner: GoalSpaces, outer: GoalSpaces) -> Effect | None:
    """
    Work out ``wrapper.observation``, and check the result on random observations.

    :return: None if it leaves the goals as they are
    :raises NotInvertible: If goals cannot be had back from what it returns
    """
    space = copy.deepcopy(wrapper.env.observation_space)
    space.seed(0)
    rng, template = np.random.default_rng(0), space.sample()
    achieved, desired, achieved_out, desired_out = map(Columns, (*inner, *outer))
    with _global_streams_kept(), copy_of(wrapper) as duplicate:

        def show(achieved_row: np.ndarray, desired_row: np.ndarray, rest: object = template) -> dict:
            observation = _with_goal(copy.deepcopy(rest), achieved, achieved_row)
            return duplicate.observation(_with_goal(observation, desired, desired_row))

        def other_parts(desired_row: np.ndarray) -> bytes:
            shown = show(achieved.low, desired_row)
            return pickle.dumps([part for key, part in shown.items() if key not in outer.desired.keys])

        achieved_map = AffineMap(achieved, achieved_out, lambda row: _goal_in(show(row, desired.low), achieved_out))
        desired_map = AffineMap(desired, desired_out, lambda row: _goal_in(show(achieved.low, row), desired_out))
        for _ in range(_N_CHECKS):
            achieved_row, desired_row = achieved.draw(rng), desired.draw(rng)
            shown = show(achieved_row, desired_row, space.sample())
            achieved_map.verify(achieved_row, _goal_in(shown, achieved_out))
            desired_map.verify(desired_row, _goal_in(shown, desired_out))
        # The third call tells a part that follows the goal from one that is random or counts calls.
        first, moved, again = map(other_parts, (desired.low, desired.draw(rng), desired.low))
        if first == again and (moved != first or other_parts(desired.high) != first):
            raise HindsightError(  # no function of the user's could put that right
                f"{type(wrapper).__name__} mixes the desired goal into other parts of the observation, which would "
                "still show the old goal after relabelling. Compute those in a features extractor instead."
            )
    if achieved_map.identity and desired_map.identity:
        return None
    return Effect(achieved_map, desired_map, achieved_map.same_as(desired_map))
