"""A goal as one row of numbers, and a map between two such rows that is fitted to a function."""

import math
from collections.abc import Callable

import numpy as np
from gymnasium import spaces

from sb3_shapefix.her.wrappers.transforms import Goals, GoalSpace, Transform, cast
from sb3_shapefix.spaces.tree import categories

Response = Callable[[np.ndarray], np.ndarray]

_UNBOUNDED = 1e6
_NEAR = 2  # the likely range of an unbounded value
#: How far such a value is probed for clipping. The later ones are for wrappers that are affine only near 0.
REACHES = (1e4, 1e3, 100, 30, 10, 3)
_N_BISECTIONS = 32


class NotInvertible(Exception):
    """A wrapper's goals cannot be traced back. The message continues a sentence that begins with its name."""


def _probe_range(space: spaces.Space, reach: float) -> tuple[np.ndarray, np.ndarray]:
    """Two legal values for each entry of a leaf. Those of a Box are its bounds, or else about ``reach`` from 0."""
    if not isinstance(space, spaces.Box):
        start, count = categories(space)
        return start, start + (count > 1)
    low: np.ndarray = space.low.ravel().astype(np.float64)
    high: np.ndarray = space.high.ravel().astype(np.float64)
    low = np.where(low < -_UNBOUNDED, np.minimum(high, reach) - 2 * reach, low)
    return low, np.where(high > _UNBOUNDED, np.maximum(low, -reach) + 2 * reach, high)


class Columns:
    """
    The leaves of one goal, side by side.

    :param reach: How far from 0 ``far_low`` and ``far_high`` lie where a Box has no bounds
    """

    def __init__(self, space: GoalSpace, reach: float = REACHES[0]) -> None:
        self.leaves, self.shapes = space.leaves, space.shapes
        parts = [leaf.space for leaf in space.leaves]
        sizes = [math.prod(shape) for shape in self.shapes]
        self._edges = np.cumsum([0, *sizes]).tolist()
        near, far, farthest = (
            np.hstack([_probe_range(part, size) for part in parts]).astype(np.float64)
            for size in (_NEAR, reach, REACHES[0])
        )
        (self.low, self.high), (self.far_low, self.far_high) = near, far
        #: The columns that ``reach`` keeps from being probed as far as usual
        self.is_cut_short = (far != farthest).any(axis=0)
        #: 0 for the columns of a Box
        self.n_categories = np.zeros(sum(sizes), np.int64)
        for part, start, size in zip(parts, self._edges, sizes, strict=False):
            if not isinstance(part, spaces.Box):
                self.n_categories[start : start + size] = categories(part)[1]
        floats = [part.dtype for part in parts if part.dtype.kind == "f"]
        self.epsilon = max(float(np.finfo(dtype).eps) for dtype in [np.float32, *floats])

    def join(self, goals: Goals) -> np.ndarray:
        flat = [array.reshape(len(array), -1) for array in goals]
        return flat[0] if len(flat) == 1 else np.concatenate(flat, axis=1)

    def split(self, rows: np.ndarray) -> Goals:
        return [
            cast(rows[:, start:stop], leaf.space.dtype).reshape(len(rows), *leaf.space.shape)
            for leaf, start, stop in zip(self.leaves, self._edges, self._edges[1:], strict=False)
        ]

    def representable(self, row: np.ndarray) -> np.ndarray:
        """``row`` as the dtypes of the leaves can hold it."""
        return self.join(self.split(row[None]))[0].astype(np.float64)

    def draw(self, rng: np.random.Generator, low: np.ndarray, high: np.ndarray, zoom: float = 1) -> np.ndarray:
        """:param zoom: Shrinks the range of each Box towards its value nearest to 0"""
        share, centre = rng.random(len(low)), np.clip(0, low, high)
        in_box = centre + zoom * (low + share * (high - low) - centre)
        return self.representable(np.where(self.n_categories > 0, low + np.floor(share * self.n_categories), in_box))


def _sources(inner: Columns, response: Response, at_low: np.ndarray, at_high: np.ndarray) -> np.ndarray:
    """Probe k raises the inner columns whose index has bit k set, so each outer column spells out its source."""
    index, source = np.arange(len(inner.low)), np.zeros(len(at_low), np.int64)
    for bit in range(int(index[-1]).bit_length()):
        shown = response(np.where(index >> bit & 1, inner.far_high, inner.far_low))
        source |= (np.abs(shown - at_high) < np.abs(shown - at_low)).astype(np.int64) << bit
    return np.minimum(source, index[-1])


class AffineMap(Transform):
    """
    Each outer column is a constant, one bit of a one-hot code, or an inner column times a scale plus an offset,
    which may then be clipped, rounded or slightly noisy.

    :param response: The function to fit, from an inner row to an outer row
    """

    def __init__(self, inner: Columns, outer: Columns, response: Response) -> None:
        self._inner, self._outer, self._blur = inner, outer, np.zeros(len(outer.low))
        at_low, at_high = response(inner.far_low), response(inner.far_high)
        self._source = source = _sources(inner, response, at_low, at_high)
        varies = (at_low != at_high) & (inner.low != inner.high)[source]
        self._tolerance = 2e-3 * np.minimum(np.abs(at_high - at_low), 0.5)

        self._reader = np.zeros(len(inner.low), np.int64)  # for each inner column, an outer one that shows it
        self._reader[source[varies]] = np.flatnonzero(varies)
        self._fixed = np.setdiff1d(np.arange(len(inner.low)), source[varies])
        if (inner.low != inner.high)[self._fixed].any():
            raise NotInvertible("drops or merges values of a goal")

        self._one_hot = {}  # inner column -> its block of outer columns
        for column in np.flatnonzero(inner.n_categories > 2):
            pair = np.flatnonzero(varies & (source == column))
            if len(pair) == 2 and pair[1] == pair[0] + 1 and (*at_low[pair], *at_high[pair]) == (1, 0, 0, 1):
                self._one_hot[column] = slice(pair[0], pair[0] + inner.n_categories[column])

        self._floor, self._ceiling = np.full((2, len(source)), [[-np.inf], [np.inf]])
        self._fit_line(response, inner.far_low, inner.far_high, inner.low)
        #: Where :meth:`verify` is most likely to find an error
        self.low, self.high = inner.low, inner.high
        between = inner.representable(0.7 * inner.far_low + 0.3 * inner.far_high)
        if (bent := varies & (self._excess_error(between, response(between)) > self._tolerance)).any():
            self._fit_clipping(response, at_low, at_high, bent)
        if (untried := varies & inner.is_cut_short[source]).any():  # what lies beyond counts as clipped
            margin = self._tolerance * [[-4], [4]]
            limits = np.where(untried, np.sort([at_low, at_high], axis=0) + margin, [[-np.inf], [np.inf]])
            self._floor, self._ceiling = np.maximum(self._floor, limits[0]), np.minimum(self._ceiling, limits[1])
        self.clips = bool(np.isfinite([self._floor, self._ceiling]).any())
        self._keeps_columns = inner.shapes == outer.shapes and np.array_equal(source, np.arange(len(source)))

    def _fit_line(self, response: Response, low: np.ndarray, high: np.ndarray, anchor: np.ndarray) -> None:
        """Take the scale from ``low`` and ``high``, and the offset from ``anchor``, where it is more precise."""
        shown = np.array([response(row) for row in (low, high, anchor)])
        low, high, anchor = given = np.array([low, high, anchor])[:, self._source]
        copied = (np.abs(shown - given) <= self._tolerance + 2 * self._outer.epsilon * np.abs(given)).all(axis=0)
        self._scale = np.where(copied, 1, (shown[1] - shown[0]) / np.where(high > low, high - low, np.inf))
        self._offset = np.where(copied, 0, shown[2] - self._scale * anchor)
        self._rounding = 2 * self._outer.epsilon * np.maximum(np.abs(shown[2]), np.abs(self._offset))
        self._copies = bool(copied.all())

    def _fit_clipping(self, response: Response, at_low: np.ndarray, at_high: np.ndarray, bent: np.ndarray) -> None:
        """Fit the ``bent`` columns between the points where they have gone a fifth and four fifths of their way."""
        inner, reader = self._inner, self._reader

        def crossing(share: float) -> np.ndarray:
            low, high = inner.far_low, inner.far_high
            for _ in range(_N_BISECTIONS):
                middle = (low + high) / 2
                beyond = (np.abs(response(middle) - at_low) >= share * np.abs(at_high - at_low))[reader]
                low, high = np.where(beyond, low, middle), np.where(beyond, middle, high)
            return inner.representable(high)

        narrowed = np.isin(np.arange(len(reader)), self._source[bent])
        low, high = np.where(narrowed, crossing(0.2), inner.low), np.where(narrowed, crossing(0.8), inner.high)
        self._fit_line(response, low, high, low)
        self.low = np.maximum(low - narrowed * (high - low), inner.far_low)
        self.high = np.minimum(high + narrowed * (high - low), inner.far_high)
        for row, shown in (inner.far_low, at_low), (inner.far_high, at_high):
            unclipped = row[self._source] * self._scale + self._offset
            self._floor = np.where(bent & (unclipped < shown - self._tolerance), shown, self._floor)
            self._ceiling = np.where(bent & (unclipped > shown + self._tolerance), shown, self._ceiling)

    def _float_error(self, outer: np.ndarray) -> np.ndarray:
        """A copied value is at most cast. A rescaled one has been through some arithmetic."""
        last_bit = self._outer.epsilon * np.abs(outer)
        return np.where((self._scale == 1) & (self._offset == 0), last_bit, 8 * (last_bit + self._rounding))

    def _excess_error(self, inner_row: np.ndarray, outer_row: np.ndarray) -> np.ndarray:
        """How far the map is off, beyond what floats explain."""
        error = np.abs(self._forward(inner_row[None])[0] - outer_row)
        return np.where(error > self._float_error(outer_row), error, 0)

    def verify(self, inner_row: np.ndarray, outer_row: np.ndarray) -> None:
        """Hold the map against one more response, and note how much rounding or noise that shows."""
        error = self._excess_error(inner_row, outer_row)
        if not (np.isfinite(outer_row) & (error <= self._tolerance)).all():
            raise NotInvertible("does more to a goal than to reorder, rescale, clip or one-hot encode its values")
        self._blur = np.maximum(self._blur, np.minimum(8 * error, self._tolerance))
        self.approximate = bool(self._blur.any())

    @property
    def is_identity(self) -> bool:
        return self._copies and self._keeps_columns and not (self.clips or self.approximate)

    def same_as(self, other: "AffineMap") -> bool:
        if self._outer.shapes != other._outer.shapes or not np.array_equal(self._source, other._source):
            return False
        margin = (self._blur + other._blur)[None]
        rows = np.array([self.low, self.high, other.low, other.high])
        return bool((np.abs(self._forward(rows) - other._forward(rows)) <= margin).all())

    def _forward(self, inner: np.ndarray) -> np.ndarray:
        outer = inner.take(self._source, axis=1)
        if not self._copies:
            outer = outer * self._scale + self._offset
        for column, block in self._one_hot.items():
            outer[:, block] = inner[:, column, None] == self._inner.low[column] + np.arange(block.stop - block.start)
        return outer.clip(self._floor, self._ceiling) if self.clips else outer

    def apply(self, goals: Goals, elapsed: np.ndarray) -> Goals:
        return self._outer.split(self._forward(self._inner.join(goals)))

    def is_clipped(self, goals: Goals) -> np.ndarray:
        outer = self._outer.join(goals)
        return ((outer <= self._floor + self._blur) | (outer >= self._ceiling - self._blur)).any(axis=1)

    def undo(self, goals: Goals) -> Goals:
        outer, reader = self._outer.join(goals), self._reader
        inner = outer.take(reader, axis=1)
        if not self._copies or self.approximate or len(self._fixed):
            scale = np.where(self._scale == 0, 1, self._scale)[reader]
            inner = (inner - self._offset[reader]) / scale
            # Rescaling and noise blur the last digits, and a reward on a grid may test for an exact distance.
            whole, margin = np.rint(inner), (self._float_error(outer) + self._blur)[:, reader] / np.abs(scale)
            inner = np.where(np.abs(inner - whole) <= margin, whole, inner)
            inner[:, self._fixed] = self._inner.low[self._fixed]
            for column, block in self._one_hot.items():
                inner[:, column] = self._inner.low[column] + outer[:, block].argmax(axis=1)
        return self._inner.split(inner)
