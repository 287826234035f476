"""Checks on the rest of a step: the reward and the two end flags."""

from decimal import Decimal
from numbers import Real

import numpy as np

from sb3_shapefix.spaces.values import FLOAT32_MAX, InvalidValue, all_within, as_numbers, short_repr

# Built once: these two are tested on every step.
_NUMBER = (float, int, np.floating, np.integer)
_FLAG = (bool, np.bool_)


def _one_each(value: object, name: str, wanted: str, count: int) -> np.ndarray:
    if type(value) is np.ndarray and value.shape == (count,) and value.dtype.kind in "biuf":
        return value
    # A tuple is never taken for its content: it is a stray comma, or two results in one.
    array = (
        None if isinstance(value, tuple) else as_numbers(float(value) if isinstance(value, Real | Decimal) else value)
    )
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
    array = _one_each(value, name, "True or False", count)
    if array.dtype.kind == "b":
        return array
    if not ((array == 0) | (array == 1)).all():
        raise InvalidValue(
            f"{short_repr(value)} as {name}, but that must be True or False. Check the order of step's results."
        )
    return array.astype(bool)


def read_reward(value: object) -> float:
    if isinstance(value, _NUMBER) and abs(number := float(value)) <= FLOAT32_MAX:
        return number
    return float(read_rewards(value, 1)[0])


def read_flag(value: object, name: str) -> bool:
    return bool(value if isinstance(value, _FLAG) else read_flags(value, name, 1)[0])
