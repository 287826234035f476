"""The signal for NaN or infinity, which the training loops trace back to its source."""

import math

import numpy as np


class NonFinite(ArithmeticError):
    """The text names the value that is not finite."""


POLICY_OUTPUT = "the policy's action distribution"


def finite(output: np.ndarray) -> np.ndarray:
    """Return the policy's ``output``, unless it holds NaN or infinity."""
    if not math.isfinite(np.vdot(output, output)) and not np.isfinite(output).all():
        raise NonFinite(POLICY_OUTPUT)
    return output
