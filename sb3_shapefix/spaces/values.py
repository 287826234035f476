"""Checking one value against one fixed-size space: it is repaired, or the error says what is wrong."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from operator import contains
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from gymnasium import spaces

from sb3_shapefix.spaces.tree import ONE_OF, categories, holds_strings

FLOAT32_MAX = float(np.finfo(np.float32).max)
_SHORT = 64
_INTEGER = (int, np.integer)


class InvalidValue(Exception):
    """A value does not fit. The text continues a sentence such as "MyEnv.reset() returned"."""


def all_within(array: np.ndarray, limit: float = FLOAT32_MAX) -> bool:
    """Whether no entry is NaN or larger than ``limit`` in magnitude."""
    # For a few entries Python is several times quicker than a NumPy reduction.
    if array.size <= _SHORT and math.hypot(*array.ravel().tolist()) <= limit:
        return True
    return float(np.abs(array).max(initial=0)) <= limit


def short_repr(value: object) -> str:
    text = " ".join(repr(value).split())
    return text if len(text) <= 60 else text[:57] + "..."


def is_listed(value: object) -> TypeGuard[Sequence]:
    """Whether ``value`` holds items in an order, as a list, an array and a tensor do."""
    return isinstance(value, (tuple, list, deque, range)) or getattr(value, "ndim", 0) > 0


def as_numbers(value: object) -> np.ndarray | None:
    """A new array of the real numbers in ``value``, or None if it is anything else."""
    try:
        array = np.array(value)
        if array.dtype.kind == "O":
            array = np.array(array.tolist())
        if array.dtype.kind == "O":  # such as Decimal, Fraction, and integers beyond 64 bits
            array = np.array([*map(float, array.ravel())]).reshape(array.shape)
    except (ValueError, TypeError, OverflowError):
        return None
    return array if array.dtype.kind in "biuf" else None


def _cast_numbers(value: object) -> np.ndarray | None:
    """What else NumPy casts to floats without loss in upstream's buffers: numerals, times, and real complex numbers."""
    try:
        array = np.array(value)
        array = np.array(array.tolist()) if array.dtype.kind == "O" else array
        if array.dtype.kind == "c":
            return None if array.imag.any() else array.real
        return array.astype(np.float64) if array.dtype.kind in "USmM" and not (array != array).any() else None
    except (ValueError, TypeError):
        return None


def _could_hold(space: spaces.Space, info: object) -> bool:
    if isinstance(space, spaces.Sequence) and space.stack:
        return _could_hold(space.feature_space, info)
    return isinstance(space, spaces.Dict) or (isinstance(info, str) and holds_strings(space))


def _has_outer_form(value: object, space: spaces.Space) -> bool:
    """Whether ``value`` has the form of a member of ``space``, and a pair that begins with it cannot be one."""
    if isinstance(space, spaces.Dict):
        return isinstance(value, Mapping)
    if isinstance(space, spaces.Tuple):
        return len(space) != 2 and is_listed(value) and len(value) == len(space)
    return (array := as_numbers(value)) is not None and array.shape == space.shape


def is_reset_pair(value: object, space: spaces.Space) -> bool:
    """Whether ``value`` is ``(observation, info)``. An observation that ends in a dict or a text is not."""
    if not (isinstance(value, tuple | list) and len(value) == 2):
        return False
    if not (value[1] is None or isinstance(value[1], Mapping | str)):
        return _has_outer_form(value[0], space)  # upstream never looks at this info, so it may be anything
    if isinstance(space, ONE_OF) or (isinstance(space, spaces.Sequence) and not space.stack):
        return isinstance(value[0], tuple | list) or np.ndim(value[0]) > 0
    if isinstance(space, spaces.Tuple) and len(space) == 2 and _could_hold(space[1], value[1]):
        return is_reset_pair(value[0], space[0])
    # `(0.5, None)` is a faulty observation, unless the space is a single number.
    return isinstance(value[1], Mapping) or not np.isscalar(value[0]) or space.shape in ((), (1,))


def _only_reshaped(given: tuple[int, ...], declared: tuple[int, ...]) -> bool:
    """One shape is the other made flat, or with axes of length 1. Nothing else has a single reading."""
    long_given, long_declared = ([n for n in shape if n != 1] for shape in (given, declared))
    flat = len(given) == 1 or len(declared) == 1
    return long_given == long_declared or (flat and math.prod(given) == math.prod(declared))


class Source(NamedTuple):
    """What an error calls a value and its space, and how its remedy addresses whoever gave the value."""

    name: str
    declared: str
    verb: str


class LeafReader:
    """Turns what came for one leaf into a new array of the leaf's shape and dtype. See ``Reader`` for the options."""

    def __init__(self, space: Any, source: Source, allow_float_values: bool, image: bool, stacked: bool) -> None:
        self.name, self._declared, self._verb = source
        self.shape: tuple[int, ...] = space.shape
        self.repairs: set[tuple[str, object]] = set()
        self._image, self._stacked, self._dtype = image, stacked, np.dtype(space.dtype.type)
        self._allow_float_values = allow_float_values and isinstance(space, spaces.Box)
        self._floats = self._dtype.kind == "f"
        self._limit = min(float(np.finfo(self._dtype).max), FLOAT32_MAX) if self._floats else FLOAT32_MAX
        self._last_dtype = self._dtype  # or, for floats, the one that was last converted
        self._short_shape = self.shape if len(self.shape) == 1 and self.shape[0] <= _SHORT else None
        self._range = self._allowed = self._choices = None
        if not isinstance(space, spaces.Box):
            start, count = categories(space)
            self._range = start.reshape(self.shape), (start + count - 1).reshape(self.shape)
            self._allowed = [*map(range, start[:_SHORT], (start + count)[:_SHORT])]
            if isinstance(space, spaces.Discrete):
                self._choices = self._allowed[0]

    def read(self, value: Any, batch_shape: tuple[int, ...] = ()) -> Any:
        """:param batch_shape: The batch axes in front of the leaf's own"""
        is_array = type(value) is np.ndarray
        if is_array and value.dtype is self._last_dtype and value.shape == self._short_shape and not batch_shape:
            # Most observations are short vectors that fit, and plain Python checks those quickest.
            if self._allowed is None:
                if math.hypot(*value.tolist()) <= self._limit:
                    return value.astype(self._dtype)
            elif all(map(contains, self._allowed, value.tolist())):
                return value.copy()
        if is_array and value.dtype.kind in "biuf":
            array = value.copy("K")
        elif self._choices and not batch_shape and isinstance(value, _INTEGER) and int(value) in self._choices:
            return self._dtype.type(value)
        else:
            array = self.numbers(value)
        if array.shape != batch_shape + self.shape:
            array = self._reshape(array, batch_shape)
        if not self._floats:
            return self._as_integers(array)
        self._require_finite(array)
        if array.dtype is not self._dtype and array.dtype != self._dtype:
            self.repairs.add(("converted from", array.dtype))
            self._last_dtype = array.dtype
            return array.astype(self._dtype)
        return array

    def numbers(self, value: object) -> np.ndarray:
        array = as_numbers(value)
        if array is None and (array := _cast_numbers(value)) is None:
            raise InvalidValue(
                f"{short_repr(value)} as {self.name}, but {self._declared} holds numbers of shape {self.shape}. "
                f"{self._verb} an array of that shape."
            )
        if not isinstance(value, np.ndarray | np.generic):
            self.repairs.add(("converted from", type(value).__name__))
        return array

    def is_single(self, value: object) -> bool:
        """Whether ``value`` has exactly the form of one member of the space."""
        array = as_numbers(value)
        return array is not None and array.shape == self.shape

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Whether one observation of this shape can be read."""
        return self._reshapes(shape) or self._channels_last(shape)

    def _reshapes(self, shape: tuple[int, ...]) -> bool:
        return _only_reshaped(shape, self.shape) and not (self._stacked and len(shape) > 1)

    def _channels_last(self, shape: tuple[int, ...]) -> bool:
        return self._image and shape == (*self.shape[1:], self.shape[0])

    def _reshape(self, array: np.ndarray, batch_shape: tuple[int, ...]) -> np.ndarray:
        given = array.shape[len(batch_shape) :]
        if array.shape[: len(batch_shape)] != batch_shape:
            raise InvalidValue(
                f"{self.name} with shape {array.shape}, but a batch of {batch_shape[0]} from {self._declared} has "
                f"shape {batch_shape + self.shape}. {self._verb} one row per env in every part."
            )
        if self._channels_last(given):
            return np.moveaxis(array, -1, -3)
        if not self._reshapes(given):
            size = math.prod(self.shape)
            resize = f"{self._verb} {size} value{'s' * (size != 1)}"
            fix = f"{'Put its axes in that order' if math.prod(given) == size else resize}, or declare shape={given}"
            if self._stacked:
                fix = "Give the env the VecFrameStack it was trained with, if any"
            raise InvalidValue(f"{self.name} with shape {given}, but {self._declared} has shape {self.shape}. {fix}.")
        self.repairs.add(("reshaped from", given))
        return array.reshape(batch_shape + self.shape)

    def _as_integers(self, array: np.ndarray) -> np.ndarray:
        if array.dtype.kind == "f":
            self._require_finite(array)
            if self._allow_float_values:
                return array
        if self._range is not None:
            first, last = self._range
            outside = (array < first) | (array > last)
            if outside.any():
                low, high = (np.broadcast_to(end, array.shape)[outside][0] for end in self._range)
                raise self._error_at(
                    array, outside, f"allows {low} to {high}. {self._verb} one of those, or widen the space"
                )
        if array.dtype != self._dtype:
            with np.errstate(invalid="ignore"):
                cast = array.astype(self._dtype)
            if (cast != array).any():
                remedy = f"{self._verb} whole numbers in its range, or declare a Box with dtype=np.float32"
                raise self._error_at(array, cast != array, f"has dtype {self._dtype}, which cannot hold that. {remedy}")
            self.repairs.add(("converted from", array.dtype))
            array = cast
        return array[()] if self._choices else array

    def _require_finite(self, array: np.ndarray) -> None:
        if not all_within(array, self._limit):
            bad = ~(np.abs(array.astype(np.float64)) <= self._limit)
            remedy = "Look for a division by zero, an overflow or missing data where that value is made"
            raise self._error_at(array, bad, f"holds finite numbers up to {self._limit:.3g}. {remedy}")

    def _error_at(self, array: np.ndarray, bad: np.ndarray, rule: str) -> InvalidValue:
        index = tuple(np.argwhere(bad)[0].tolist())
        value = str(array[index]).replace("nan", "NaN")
        where = f" at index {list(index)}" if index else ""
        return InvalidValue(f"{self.name} with {value}{where}, but {self._declared} {rule}.")
