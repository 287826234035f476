"""Find out what a user's ObservationWrapper does to goals, by showing a copy of it made-up observations."""

import contextlib
import copy
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th

from sb3_shapefix.errors import HindsightError
from sb3_shapefix.her.columns import ColumnMap, Columns
from sb3_shapefix.her.stages import ACHIEVED, DESIRED, Goals, Level, Stage
from sb3_shapefix.spaces.tree import Path, pick

_CHECKS = 16
_BOOKKEEPING = {"env", "_observation_space", "_action_space", "_metadata", "_cached_spec", "_saved_kwargs"}


@contextlib.contextmanager
def twin_of(wrapper: Any) -> Iterator[Any]:
    """A copy of ``wrapper`` over the same env. Its state is its own, and the env's random stream is put back."""
    twin = object.__new__(type(wrapper))
    shared = {id(wrapper): twin, id(wrapper.env): wrapper.env, id(wrapper.unwrapped): wrapper.unwrapped}
    for name, value in vars(wrapper).items():
        if isinstance(value, list | dict | set | deque) and len(value) > 1000:
            value = copy.copy(value)  # a long record: it is appended to, and a deep copy would take ages
        elif not (value is None or name in _BOOKKEEPING):
            with contextlib.suppress(Exception):  # a lock or a file cannot be copied, and is shared
                value = copy.deepcopy(value, shared)
        vars(twin)[name] = value
    bits: Any = getattr(getattr(wrapper.unwrapped, "_np_random", None), "bit_generator", None)
    state = bits and bits.state
    try:
        yield twin
    finally:
        if state:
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


class Rearrangement(Stage):
    """A wrapper that reorders, reshapes, rescales or one-hot encodes the values of each goal."""

    stock = False

    def __init__(self, inner: Level, outer: Level, maps: list[ColumnMap]) -> None:
        super().__init__(inner, outer)
        self._maps = maps
        self.symmetric = maps[ACHIEVED].same_as(maps[DESIRED])

    def down(self, role: int, goals: Goals) -> Goals:
        return self._maps[role].backward(goals)

    def up(self, goals: Goals, elapsed: np.ndarray) -> Goals:
        return self._maps[DESIRED].forward(goals)


def _replaced(value: Any, path: Path, part: Any) -> Any:
    if not path:
        return part
    if isinstance(value, dict):
        return {**value, path[0]: _replaced(value[path[0]], path[1:], part)}
    return tuple(_replaced(item, path[1:], part) if index == path[0] else item for index, item in enumerate(value))


def probe(wrapper: Any, inner: Level, outer: Level) -> Stage | None:
    """
    Work out ``wrapper.observation``, and check the result on random observations.

    :return: None if it leaves the goals as they are
    :raises Opaque: If goals cannot be had back from what it returns
    """
    space = copy.deepcopy(wrapper.env.observation_space)
    space.seed(0)
    rng = np.random.default_rng(0)
    below, above = [Columns(side) for side in inner], [Columns(side) for side in outer]
    with _global_streams_kept(), twin_of(wrapper) as twin:

        def show(rest: Any, rows: list[np.ndarray]) -> Any:
            observation = copy.deepcopy(rest)
            for columns, row in zip(below, rows, strict=True):
                for leaf, array in zip(columns.leaves, columns.split(row[None]), strict=True):
                    observation = _replaced(observation, leaf.path, array[0])
            return twin.observation(observation)

        def read(role: int, shown: Any) -> np.ndarray:
            parts = [np.asarray(pick(shown, leaf.path), leaf.space.dtype) for leaf in above[role].leaves]
            return np.concatenate([part.ravel() for part in parts]).astype(np.float64)

        def response(role: int) -> Callable[[np.ndarray], np.ndarray]:
            return lambda row: read(role, show(rest, [row if side == role else lows[side] for side in (0, 1)]))

        def others(desired: np.ndarray) -> bytes:
            shown, roots = show(rest, [lows[ACHIEVED], desired]), {leaf.path[0] for leaf in outer[DESIRED].leaves}
            return pickle.dumps([part for key, part in shown.items() if key not in roots])

        rest, lows = space.sample(), [columns.low for columns in below]
        maps = [ColumnMap(below[role], above[role], response(role)) for role in (ACHIEVED, DESIRED)]
        for _ in range(_CHECKS):
            rows = [columns.draw(rng) for columns in below]
            shown = show(space.sample(), rows)
            for role in (ACHIEVED, DESIRED):
                maps[role].verify(rows[role], read(role, shown))
        # The third call tells a part that follows the goal from one that is random or counts calls.
        first, moved, again = (others(row) for row in (lows[DESIRED], below[DESIRED].draw(rng), lows[DESIRED]))
        if first == again and (moved != first or others(below[DESIRED].high) != first):
            raise HindsightError(  # no function of the user's could put that right
                f"{type(wrapper).__name__} mixes the desired goal into other parts of the observation, which would "
                "still show the old goal after relabelling. Compute those in a features extractor instead."
            )
    return None if all(columns.identity for columns in maps) else Rearrangement(inner, outer, maps)


def can_be_probed(layer: Any) -> bool:
    return isinstance(layer, gym.Wrapper) and callable(getattr(type(layer), "observation", None))
