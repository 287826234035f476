"""Checks on the rest of a step: the reward and the two end flags."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_shapefix.spaces.values import FLOAT32_MAX, InvalidValue, all_within, as_numbers, short_repr

# Built once: these two are tested on every step.
_NUMBER = (float, int, np.floating, np.integer)
FLAG = (bool, np.bool_)


def _one_each(value: object, name: str, wanted: str, count: int) -> np.ndarray:
    if type(value) is np.ndarray and value.shape == (count,) and value.dtype.kind in "biuf":
        return value
    # One env's tuple is never taken for its content: it is a stray comma, or two results in one.
    array = None if isinstance(value, tuple) and count == 1 else as_numbers(value)
    if array is None or array.size != count:
        each = "" if count == 1 else f" for each of the {count} envs"
        raise InvalidValue(
            f"{short_repr(value)} as {name}, but that must be {wanted}{each}. Return just that, in no tuple."
        )
    return array.reshape(count)


def read_rewards(value: object, count: int) -> np.ndarray:
    """One finite float for each of ``count`` envs."""
    array = _one_each(value, "reward", "one number", count)
    if not all_within(array):
        bad = next(reward for reward in array.tolist() if not abs(reward) <= FLOAT32_MAX)
        raise InvalidValue(
            f"a reward of {str(bad).replace('nan', 'NaN')}, but rewards must be finite in float32. "
            "Look for a division by zero, an overflow or missing data where it is computed."
        )
    return array if array.dtype.kind == "f" else array.astype(np.float32)


def read_flags(value: object, name: str, count: int) -> np.ndarray:
    """One bool for each of ``count`` envs."""
    return _one_each(value, name, "True or False", count).astype(bool, copy=False)


def read_reward(value: Any) -> float:
    if not isinstance(value, _NUMBER) and not isinstance(value, np.ndarray):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            value = float(value)  # as upstream does, with a Decimal or a tensor
    if isinstance(value, _NUMBER) and abs(number := float(value)) <= FLOAT32_MAX:
        return number
    return float(read_rewards(value, 1)[0])


def read_flag(value: Any, name: str) -> bool:
    """Its truth value, as upstream reads it, unless it holds flags: ``(False, False)`` and ``[False]`` are truthy."""
    if isinstance(value, FLAG):
        return bool(value)
    parts = list(value.values()) if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ()
    holds_flags = bool(parts) and all(isinstance(part, FLAG + _NUMBER) and part in (0, 1) for part in parts)
    if holds_flags or math.prod(getattr(value, "shape", ())) > 1:
        return bool(read_flags(value, name, 1)[0])
    return getattr(value, "size", 1) != 0 and bool(value)
