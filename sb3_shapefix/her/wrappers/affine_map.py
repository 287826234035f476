"""A goal as one row of numbers, and a map between two such rows that is fitted to a function."""

from collections.abc import Callable

import numpy as np
from gymnasium import spaces

from sb3_shapefix.her.wrappers.transforms import Goals, GoalSpace, Transform, cast
from sb3_shapefix.spaces.tree import categories

_UNBOUNDED = 1e6


class NotInvertible(Exception):
    """A wrapper's goals cannot be traced back. The message continues a sentence that begins with its name."""


def _probe_range(space: spaces.Space) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each value of a leaf: two legal values to probe with, and its number of categories (0 in a Box)."""
    if not isinstance(space, spaces.Box):
        start, count = categories(space)
        return start, start + (count > 1), count
    low: np.ndarray = space.low.ravel().astype(np.float64)
    high: np.ndarray = space.high.ravel().astype(np.float64)
    low = np.where(low < -_UNBOUNDED, np.minimum(high, 2) - 4, low)
    high = np.where(high > _UNBOUNDED, np.maximum(low, -2) + 4, high)
    return low, high, np.zeros(len(low), np.int64)


class Columns:
    """The leaves of one goal, side by space."""

    def __init__(self, space: GoalSpace) -> None:
        self.leaves, self.shapes = space.leaves, space.shapes
        ranges = [_probe_range(leaf.space) for leaf in space.leaves]
        low, high, self.n_categories = map(np.concatenate, zip(*ranges, strict=True))
        self.low, self.high = low.astype(np.float64), high.astype(np.float64)
        self._edges = np.cumsum([0] + [len(low) for low, _, _ in ranges]).tolist()
        floats = [leaf.space.dtype for leaf in space.leaves if leaf.space.dtype.kind == "f"]
        self.epsilon = max(float(np.finfo(dtype).eps) for dtype in [np.float32, *floats])

    def join(self, goals: Goals) -> np.ndarray:
        flat = [array.reshape(len(array), -1) for array in goals]
        return flat[0] if len(flat) == 1 else np.concatenate(flat, axis=1)

    def split(self, rows: np.ndarray) -> Goals:
        return [
            cast(rows[:, start:stop], leaf.space.dtype).reshape(len(rows), *leaf.space.shape)
            for leaf, start, stop in zip(self.leaves, self._edges, self._edges[1:], strict=False)
        ]

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        share = rng.random(len(self.low))
        offset = np.where(self.n_categories > 0, np.floor(share * self.n_categories), share * (self.high - self.low))
        return self.join(self.split((self.low + offset)[None]))[0].astype(np.float64)


class AffineMap(Transform):
    """
    Each outer column is a constant, an inner column times a scale plus an offset, or one bit of a one-hot code.

    :param response: The function to fit, from an inner row to an outer row
    """

    def __init__(self, inner: Columns, outer: Columns, response: Callable[[np.ndarray], np.ndarray]) -> None:
        self._inner, self._outer = inner, outer
        at_low, at_high = response(inner.low), response(inner.high)
        # Probe k raises the inner columns whose index has bit k set, so each outer column spells out its source.
        index, source = np.arange(len(inner.low)), np.zeros(len(at_low), np.int64)
        for bit in range(int(index[-1]).bit_length()):
            source |= (response(np.where(index >> bit & 1, inner.high, inner.low)) != at_low).astype(np.int64) << bit
        self._source = source = np.minimum(source, index[-1])
        low, high, varies = inner.low[source], inner.high[source], at_low != at_high
        self._noise = noise = 2 * outer.epsilon * np.maximum(np.abs(at_low), np.abs(at_high))
        copied = varies & (np.abs(at_low - low) <= noise) & (np.abs(at_high - high) <= noise)
        self._scale = np.where(copied, 1, (at_high - at_low) / np.where(high > low, high - low, 1))
        self._offset = np.where(copied, 0, at_low - self._scale * low)
        self._copies = bool(copied.all())

        self._one_hot = {}  # inner column -> its block of outer columns
        for column in np.flatnonzero(inner.n_categories > 2):
            pair = np.flatnonzero(varies & (source == column))
            if len(pair) == 2 and pair[1] == pair[0] + 1 and (*at_low[pair], *at_high[pair]) == (1, 0, 0, 1):
                self._one_hot[column] = slice(pair[0], pair[0] + inner.n_categories[column])

        self._reader = np.zeros(len(index), np.int64)  # for each inner column, an outer one that shows it
        self._reader[source[varies]] = np.flatnonzero(varies)
        self._fixed = np.setdiff1d(index, source[varies])
        if (inner.low != inner.high)[self._fixed].any():
            raise NotInvertible("drops or merges values of a goal")
        self.identity = self._copies and inner.shapes == outer.shapes and np.array_equal(source, index)

    def same_as(self, other: "AffineMap") -> bool:
        arrays = ("_source", "_scale", "_offset")
        return self._outer.shapes == other._outer.shapes and all(
            np.array_equal(getattr(self, name), getattr(other, name)) for name in arrays
        )

    def verify(self, inner_row: np.ndarray, outer_row: np.ndarray) -> None:
        tolerance = 8 * (self._noise + self._outer.epsilon * np.abs(outer_row))
        if not (np.abs(self._forward(inner_row[None])[0] - outer_row) <= tolerance).all():
            raise NotInvertible("does more to a goal than to reorder, rescale or one-hot encode its values")

    def _forward(self, inner: np.ndarray) -> np.ndarray:
        outer = inner.take(self._source, axis=1)
        if self._copies:
            return outer
        outer = outer * self._scale + self._offset
        for column, block in self._one_hot.items():
            outer[:, block] = inner[:, column, None] == self._inner.low[column] + np.arange(block.stop - block.start)
        return outer

    def apply(self, goals: Goals, elapsed: np.ndarray) -> Goals:
        return self._outer.split(self._forward(self._inner.join(goals)))

    def undo(self, goals: Goals) -> Goals:
        outer, reader = self._outer.join(goals), self._reader
        inner = outer.take(reader, axis=1)
        if not self._copies or len(self._fixed):
            scale = np.where(self._scale == 0, 1, self._scale)[reader]
            inner = (inner - self._offset[reader]) / scale
            # Rescaling blurs the last bit, and a reward on a grid may test for an exact distance.
            whole = np.rint(inner)
            blur = (self._noise[reader] / np.abs(scale) + self._outer.epsilon * np.abs(inner)) * (scale != 1)
            inner = np.where(np.abs(inner - whole) <= blur, whole, inner)
            inner[:, self._fixed] = self._inner.low[self._fixed]
            for column, block in self._one_hot.items():
                inner[:, column] = self._inner.low[column] + outer[:, block].argmax(axis=1)
        return self._inner.split(inner)
