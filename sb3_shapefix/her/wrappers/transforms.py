"""What one wrapper does to one of the two goals, in both directions."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike, DTypeLike

from sb3_shapefix.spaces.observations import ObservationCodec
from sb3_shapefix.spaces.tree import Leaf

#: A batch of goals: one ``(batch, *leaf shape)`` array for each leaf of their space
Goals = list[np.ndarray]


class GoalSpace(NamedTuple):
    """
    The form that a goal has between two wrappers.

    :param leaves: Its parts, with their paths in the whole observation
    :param tree: The space that nests those parts
    """

    leaves: list[Leaf]
    tree: spaces.Space

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [leaf.space.shape for leaf in self.leaves]

    @property
    def keys(self) -> list:
        """For each leaf, the key of the observation that it lies under."""
        return [leaf.path[0] for leaf in self.leaves]


class GoalSpaces(NamedTuple):
    achieved: GoalSpace
    desired: GoalSpace


def cast(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """A copy in ``dtype``. Whole numbers that went through floats come back rounded, not cut."""
    if array.dtype.kind == "f" and np.dtype(dtype).kind != "f":
        array = np.rint(array)
    return array.astype(dtype)


class Transform(ABC):
    #: Whether the wrapper rounds goals or adds noise to them, so that they come back slightly off
    approximate = False
    #: Whether it clips goals, and :meth:`is_clipped` is worth calling
    clips = False

    def is_clipped(self, goals: Goals) -> np.ndarray:
        """Which of the goals above the wrapper lie where it clips, so that they cannot be had back."""
        return np.zeros(len(goals[0]), bool)

    @abstractmethod
    def undo(self, goals: Goals) -> Goals:
        """The goals below the wrapper."""

    @abstractmethod
    def apply(self, goals: Goals, elapsed: np.ndarray) -> Goals:
        """What the wrapper shows for goals that have been the same for the ``elapsed`` steps since the reset."""


class Encoding(Transform):
    """This package's own encoding of nested and categorical observations."""

    def __init__(self, inner: GoalSpace) -> None:
        self._codec = ObservationCodec(spaces.Tuple(leaf.space for leaf in inner.leaves))

    def undo(self, goals: Goals) -> Goals:
        return [self._codec.decode_leaf(index, array) for index, array in enumerate(goals)]

    def apply(self, goals: Goals, elapsed: np.ndarray) -> Goals:
        return list(self._codec.encode(goals).values())


class Transposition(Transform):
    """Images with their channels moved to the front. ``is_image`` says which leaves those are."""

    def __init__(self, is_image: list[bool]) -> None:
        self.is_image = is_image

    def _transpose(self, goals: Goals, axes: tuple[int, ...]) -> Goals:
        return [array.transpose(axes) if image else array for array, image in zip(goals, self.is_image, strict=True)]

    def undo(self, goals: Goals) -> Goals:
        return self._transpose(goals, (0, 2, 3, 1))

    def apply(self, goals: Goals, elapsed: np.ndarray) -> Goals:
        return self._transpose(goals, (0, 3, 1, 2))


class Stacking(Transform):
    """
    The last ``size`` frames, oldest first.

    :param axes: For each leaf, before which of its axes the frames are counted
    :param padding: For each leaf, what frames from before the reset hold; None if they repeat the first
    """

    def __init__(
        self, inner: GoalSpace, outer: GoalSpace, size: int, axes: list[int], padding: list[ArrayLike] | None
    ) -> None:
        self._frame_shapes, self._stack_shapes = inner.shapes, outer.shapes
        self._size, self._axes, self._padding = size, axes, padding

    def undo(self, goals: Goals) -> Goals:
        newest = []
        for array, shape, axis in zip(goals, self._frame_shapes, self._axes, strict=True):
            frames = array.reshape(len(array), *shape[:axis], self._size, *shape[axis:])
            newest.append(np.moveaxis(frames, axis + 1, 0)[-1])
        return newest

    def apply(self, goals: Goals, elapsed: np.ndarray) -> Goals:
        stacks = []
        for index, (array, axis) in enumerate(zip(goals, self._axes, strict=True)):
            frames = np.repeat(np.expand_dims(array, axis + 1), self._size, axis + 1)
            if self._padding is not None:
                before_reset = np.arange(self._size - 1, -1, -1) > elapsed[:, None]  # (batch, size)
                np.moveaxis(frames, axis + 1, 1)[before_reset] = self._padding[index]
            stacks.append(frames.reshape(len(array), *self._stack_shapes[index]))
        return stacks


class Effect(NamedTuple):
    """
    What one wrapper does to both goals.

    :param symmetric: Whether an achieved goal above the wrapper can serve as a desired one as it is
    """

    achieved: Transform
    desired: Transform
    symmetric: bool
