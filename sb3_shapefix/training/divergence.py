"""Trace NaN or infinity back to the earliest place that shows it."""

from collections.abc import Iterator
from typing import Any

import torch as th

from sb3_shapefix.errors import DivergenceError
from sb3_shapefix.kernel.actor_critic import NonFiniteOutput

POLICY_OUTPUT = "the policy's action distribution"
_FROM_DATA = "Check the env, its wrappers, and any callback that edits the rollout buffer."
_FROM_TRAINING = "Lower the learning rate, or scale the observations and rewards, for instance with VecNormalize."
_FROM_WEIGHTS = "Load an earlier checkpoint."


def is_non_finite_output(error: Exception) -> bool:
    """Whether ``error`` is the kernel's, or torch's, refusal to make a distribution out of NaN."""
    return isinstance(error, NonFiniteOutput) or str(error).startswith("Expected parameter ")


def _suspects(model: Any, inputs: dict[str, Any], results: dict[str, Any]) -> Iterator[tuple[str, Any, str]]:
    for name, value in inputs.items():
        if isinstance(value, dict):
            yield from ((f"{name}[{key!r}]", part, _FROM_DATA) for key, part in value.items())
        else:
            yield name, value, _FROM_DATA
    parameters = dict(model.policy.named_parameters())
    yield from ((f"the parameter {name}", value, _FROM_WEIGHTS) for name, value in parameters.items())
    yield from ((name, value, _FROM_TRAINING) for name, value in results.items())


def diverged(model: Any, call: str, inputs: dict[str, Any], results: dict[str, Any], last: str) -> DivergenceError:
    """
    Make the error for the first non-finite value among ``inputs``, the policy's parameters and ``results``.

    :param call: The method that failed
    :param last: What to name if they are all finite
    """
    source, remedy = last, _FROM_TRAINING
    for name, value, advice in _suspects(model, inputs, results):
        if value is not None and not th.as_tensor(value).isfinite().all():
            source, remedy = name, advice
            break
    return DivergenceError(
        f"{type(model).__name__}.{call}() found NaN or infinity in {source} at timestep {model.num_timesteps}. "
        f"No update was made from it. {remedy}"
    )
