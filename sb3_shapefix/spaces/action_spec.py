"""How the columns of a policy's action map to the leaves of an action space. NumPy and torch code both read this."""

import math
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_shapefix.spaces.tree import Leaf, Path, categories
from sb3_shapefix.spaces.values import FLOAT32_MAX


def bounded_entries(box: spaces.Box) -> np.ndarray:
    """The entries with real bounds, not infinity or the largest float standing in for it."""
    return box.bounded_below & box.bounded_above & (np.abs(np.array([box.low, box.high], float)) < 1e30).all(axis=0)


class BoxScaling(NamedTuple):
    """For each entry of each Box, in float64: ``value = clip(round_if_whole(action * radius + centre), low, high)``."""

    centre: np.ndarray
    radius: np.ndarray
    low: np.ndarray
    high: np.ndarray
    whole: np.ndarray | None  # which entries are integers, if any is
    scaled: np.ndarray  # which entries span -1..1 for the policy

    @classmethod
    def of(cls, boxes: list[spaces.Box], rescale: bool) -> "BoxScaling":
        def table(box: spaces.Box) -> np.ndarray:
            whole = box.dtype.kind != "f"
            # Past 2**53 a float cannot tell neighbouring integers apart, and might round out of the space.
            limit = 2.0**53 if whole else min(float(np.finfo(box.dtype.name).max), FLOAT32_MAX)
            low, high = np.array([box.low, box.high], float).clip(-limit, limit)
            return np.stack(np.broadcast_arrays(low, high, whole, bounded_entries(box) & rescale)).reshape(4, -1)

        low, high, whole, scaled = np.hstack([table(box) for box in boxes])
        # Half a unit beyond each end gives every integer an equal share.
        centre, radius = np.where(scaled, (high + low) / 2, 0), np.where(scaled, (high - low + whole) / 2, 1)
        return cls(centre, radius, low, high, whole > 0 if whole.any() else None, scaled > 0)

    def decode(self, actions: np.ndarray) -> np.ndarray:
        values = actions[:, : len(self.low)] * self.radius + self.centre
        if self.whole is not None:
            np.rint(values, out=values, where=self.whole)
        return np.minimum(np.maximum(values, self.low), self.high)

    def encode(self, values: np.ndarray) -> np.ndarray:
        return (values.clip(self.low, self.high) - self.centre) / np.where(self.radius > 0, self.radius, 1)


class ActionPart(NamedTuple):
    """One leaf, and its columns among the Boxes' entries or among the discrete ones. A scalar has a single index."""

    path: Path
    is_box: bool
    columns: slice | int
    dtype: np.dtype
    shape: tuple[int, ...]


class ActionSpec(NamedTuple):
    """A policy's action is a row of ``[continuous..., indices...]``, or one number that combines the indices."""

    parts: tuple[ActionPart, ...]
    scaling: BoxScaling | None  # None without a Box
    starts: np.ndarray  # the first value of each discrete entry
    counts: np.ndarray  # its number of values
    strides: np.ndarray | None  # if the indices are combined, they are ``action // strides % counts``

    @classmethod
    def of(cls, leaves: list[Leaf], combine: bool, rescale: bool) -> "ActionSpec":
        parts, used = [], {True: 0, False: 0}
        for path, space in leaves:
            is_box, size = isinstance(space, spaces.Box), math.prod(space.shape)
            columns = slice(used[is_box], used[is_box] + size) if space.shape else used[is_box]
            parts.append(ActionPart(path, is_box, columns, space.dtype, space.shape))
            used[is_box] += size
        boxes = [space for _, space in leaves if isinstance(space, spaces.Box)]
        discrete = [categories(space) for _, space in leaves if not isinstance(space, spaces.Box)]
        starts, counts = np.hstack([np.zeros((2, 0), np.int64), *discrete])
        combined = not boxes and (combine or len(counts) == 1)
        strides = np.append(np.cumprod(counts[:0:-1])[::-1], 1) if combined else None  # the last counts fastest
        return cls(tuple(parts), BoxScaling.of(boxes, rescale) if boxes else None, starts, counts, strides)

    def decode(self, actions: np.ndarray) -> list[np.ndarray]:
        """From ``(n, width)`` to one array of ``(n, *shape)`` for each leaf."""
        parts, scaling, starts, counts, strides = self
        continuous = indices = actions
        if scaling is not None:
            continuous, indices = scaling.decode(actions), actions[:, len(scaling.low) :]
        elif strides is not None:
            indices = actions // strides % counts
        discrete = indices.astype(np.int64, copy=False) + starts if len(starts) else indices
        values = []
        for _, is_box, columns, dtype, shape in parts:
            value = (continuous if is_box else discrete)[:, columns].astype(dtype, copy=False)
            values.append(value.reshape((len(value), *shape)) if len(shape) > 1 else value)
        return values

    def encode(self, values: list[np.ndarray], count: int) -> np.ndarray:
        """The inverse of :meth:`decode`, for ``count`` actions."""
        continuous = np.zeros((count, len(self.scaling.low) if self.scaling else 0))
        indices = np.zeros((count, len(self.starts)), np.int64)
        for part, value in zip(self.parts, values, strict=True):
            table = continuous if part.is_box else indices
            table[:, part.columns] = value.reshape(count, -1) if part.shape else value.reshape(count)
        indices -= self.starts
        if self.scaling:
            return np.hstack([self.scaling.encode(continuous), indices])
        return indices if self.strides is None else indices @ self.strides
