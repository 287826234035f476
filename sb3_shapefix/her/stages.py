"""What one wrapper does to goals, in both directions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_shapefix.spaces.observations import ObservationCodec
from sb3_shapefix.spaces.tree import Leaf

GOAL_KEYS = ("achieved_goal", "desired_goal")
ACHIEVED, DESIRED = 0, 1

Goals = list[np.ndarray]  # one (batch, *leaf shape) array per leaf


class Side(NamedTuple):
    """
    One of the two goals, as seen between two wrappers.

    :param leaves: Its parts, with their paths in the whole observation
    :param tree: The space that nests those parts
    """

    leaves: list[Leaf]
    tree: spaces.Space

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [leaf.space.shape for leaf in self.leaves]


Level = tuple[Side, Side]  # indexed by ACHIEVED and DESIRED


def cast(array: np.ndarray, dtype: Any) -> np.ndarray:
    """A copy in ``dtype``. Whole numbers that went through floats come back rounded, not cut."""
    if array.dtype.kind == "f" and np.dtype(dtype).kind != "f":
        array = np.rint(array)
    return array.astype(dtype)


class Stage(ABC):
    """
    A wrapper that changes goals.

    :param inner: The goals below it
    :param outer: The goals above it
    """

    #: Whether it treats both goals alike, so that an achieved goal above it can serve as a desired one as it is.
    symmetric = True
    #: Whether it belongs to a library. A function that the user passes sees goals below such stages.
    stock = True

    def __init__(self, inner: Level, outer: Level) -> None:
        self.inner, self.outer = inner, outer

    @abstractmethod
    def down(self, role: int, goals: Goals) -> Goals:
        """Undo the wrapper, for goals in the role ``ACHIEVED`` or ``DESIRED``."""

    @abstractmethod
    def up(self, goals: Goals, elapsed: np.ndarray) -> Goals:
        """What the wrapper shows for these desired goals, ``elapsed`` steps after the reset."""


class Encoding(Stage):
    """This package's own encoding of nested and categorical observations."""

    def __init__(self, inner: Level, outer: Level) -> None:
        super().__init__(inner, outer)
        self._codecs = [ObservationCodec(spaces.Tuple(leaf.space for leaf in side.leaves)) for side in inner]
        self.symmetric = self._codecs[ACHIEVED].native == self._codecs[DESIRED].native

    def down(self, role: int, goals: Goals) -> Goals:
        return [self._codecs[role].decode_leaf(index, array) for index, array in enumerate(goals)]

    def up(self, goals: Goals, elapsed: np.ndarray) -> Goals:
        return list(self._codecs[DESIRED].encode(goals).values())


class Transposition(Stage):
    """Images with their channels moved to the front. ``keys`` are those of the images."""

    def __init__(self, inner: Level, outer: Level, keys: Sequence[Any]) -> None:
        super().__init__(inner, outer)
        self._moved = [[leaf.path[0] in keys for leaf in side.leaves] for side in inner]
        self.symmetric = self._moved[ACHIEVED] == self._moved[DESIRED]

    def _transpose(self, role: int, goals: Goals, axes: tuple[int, ...]) -> Goals:
        return [
            array.transpose(axes) if moved else array for array, moved in zip(goals, self._moved[role], strict=True)
        ]

    def down(self, role: int, goals: Goals) -> Goals:
        return self._transpose(role, goals, (0, 2, 3, 1))

    def up(self, goals: Goals, elapsed: np.ndarray) -> Goals:
        return self._transpose(DESIRED, goals, (0, 3, 1, 2))


class Stacking(Stage):
    """
    The last ``size`` frames, oldest first.

    :param axes: For each goal and leaf, before which of the leaf's axes the frames are counted
    :param padding: For each desired leaf, what frames from before the reset hold; None if they repeat the first
    """

    symmetric = False

    def __init__(self, inner: Level, outer: Level, size: int, axes: list[list[int]], padding: list | None) -> None:
        super().__init__(inner, outer)
        self._size, self._axes, self._padding = size, axes, padding

    def down(self, role: int, goals: Goals) -> Goals:
        newest = []
        for array, shape, axis in zip(goals, self.inner[role].shapes, self._axes[role], strict=True):
            frames = array.reshape(len(array), *shape[:axis], self._size, *shape[axis:])
            newest.append(frames[(slice(None),) * (axis + 1) + (-1,)])
        return newest

    def up(self, goals: Goals, elapsed: np.ndarray) -> Goals:
        stacks = []
        for index, (array, axis) in enumerate(zip(goals, self._axes[DESIRED], strict=True)):
            frames = np.repeat(np.expand_dims(array, axis + 1), self._size, axis + 1)
            if self._padding is not None:
                before_reset = np.arange(self._size - 1, -1, -1) > elapsed[:, None]  # (batch, size)
                np.moveaxis(frames, axis + 1, 1)[before_reset] = self._padding[index]
            stacks.append(frames.reshape(len(array), *self.outer[DESIRED].shapes[index]))
        return stacks
