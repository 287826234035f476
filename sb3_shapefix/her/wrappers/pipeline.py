"""The way of a goal from the env's ``compute_reward``, through every wrapper, into the buffer."""

from typing import NamedTuple

import numpy as np

from sb3_shapefix.her.wrappers.affine_map import AffineMap
from sb3_shapefix.her.wrappers.transforms import Effect, Goals, GoalSpaces


class Wrapping(NamedTuple):
    """A wrapper that changes goals, and the goals below it."""

    name: str
    effect: Effect
    inner: GoalSpaces


def _reshaped(goals: Goals, shapes: list[tuple[int, ...]]) -> Goals:
    return [array.reshape(len(array), *shape) for array, shape in zip(goals, shapes, strict=True)]


class GoalPipeline:
    """
    The wrappers that lie between some goals and the buffer.

    :param wrappings: Innermost first
    :param stored: The goals above them all
    """

    def __init__(self, wrappings: list[Wrapping], stored: GoalSpaces) -> None:
        self.wrappings, self.stored = wrappings, stored
        self.inner = wrappings[0].inner if wrappings else stored
        #: Whether a stored achieved goal can be stored as a desired one as it is
        self.symmetric = all(wrapping.effect.symmetric for wrapping in wrappings)
        transforms = [part for _, effect, _ in wrappings for part in (effect.achieved, effect.desired)]
        self.approximate = any(transform.approximate for transform in transforms)
        #: The name of a wrapper that clips goals, if there is one
        self.clipper = next((name for name, (a, b, _), _ in wrappings if a.clips or b.clips), None)
        self._achieved_shapes, self._desired_shapes = stored.achieved.shapes, stored.desired.shapes
        self._has_scalars = () in self._achieved_shapes + self._desired_shapes  # a Discrete is stored as a column

    def above(self, count: int) -> "GoalPipeline":
        """The pipeline without its ``count`` innermost wrappers."""
        return GoalPipeline(self.wrappings[count:], self.stored)

    def above_users_wrappers(self) -> "GoalPipeline":
        """The pipeline of the libraries' wrappers that lie on top: stacking, transposition and encoding."""
        probed = [n for n, wrapping in enumerate(self.wrappings, 1) if isinstance(wrapping.effect.desired, AffineMap)]
        return self.above(max(probed, default=0))

    def undo_achieved(self, stored: Goals) -> Goals:
        goals = _reshaped(stored, self._achieved_shapes) if self._has_scalars else stored
        for wrapping in reversed(self.wrappings):
            goals = wrapping.effect.achieved.undo(goals)
        return goals

    def undo_desired(self, stored: Goals) -> Goals:
        goals = _reshaped(stored, self._desired_shapes) if self._has_scalars else stored
        for wrapping in reversed(self.wrappings):
            goals = wrapping.effect.desired.undo(goals)
        return goals

    def is_clipped(self, achieved: Goals, desired: Goals) -> np.ndarray:
        """For each stored pair, whether a wrapper has clipped one of its goals."""
        achieved, desired = _reshaped(achieved, self._achieved_shapes), _reshaped(desired, self._desired_shapes)
        clipped = np.zeros(len(achieved[0]), bool)
        for _, effect, _ in reversed(self.wrappings):
            clipped |= effect.achieved.is_clipped(achieved) | effect.desired.is_clipped(desired)
            achieved, desired = effect.achieved.undo(achieved), effect.desired.undo(desired)
        return clipped

    def apply_desired(self, goals: Goals, elapsed: np.ndarray) -> Goals:
        """Innermost goals, as they would be stored if they had been desired for ``elapsed`` steps."""
        for wrapping in self.wrappings:
            goals = wrapping.effect.desired.apply(goals, elapsed)
        return _reshaped(goals, [shape or (1,) for shape in self._desired_shapes])

    def as_desired(self, stored: Goals, elapsed: np.ndarray) -> Goals:
        """Stored achieved goals, as they would be stored if they had been desired for ``elapsed`` steps."""
        if self.symmetric:
            return stored
        if self.wrappings[0].effect.symmetric:  # a round trip through it would only blur the last bit
            return self.above(1).as_desired(stored, elapsed)
        return self.apply_desired(self.undo_achieved(stored), elapsed)
