"""Trace NaN or infinity back to the earliest place that shows it."""

from collections.abc import Iterator, Mapping

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_shapefix.errors import DivergenceError
from sb3_shapefix.kernel.finite import POLICY_OUTPUT, NonFinite

_FROM_DATA = "Check the env, its wrappers, and any callback that edits the buffer."
_FROM_TRAINING = "Lower the learning rate, or scale the observations and rewards, for instance with VecNormalize."
_FROM_WEIGHTS = "Load an earlier checkpoint."

#: Arrays, tensors, numbers or dicts of them, under the names that an error would give them
Suspects = Mapping[str, object]


def is_non_finite(error: Exception) -> bool:
    """Whether ``error`` is ours, or torch's refusal to make a distribution. Ask only of the policy's own errors."""
    return isinstance(error, NonFinite) or str(error).startswith("Expected parameter ")


def _suspects(model: BaseAlgorithm, inputs: Suspects, results: Suspects) -> Iterator[tuple[str, object, str]]:
    for name, value in inputs.items():
        if isinstance(value, dict):
            yield from ((f"{name}[{key!r}]", part, _FROM_DATA) for key, part in value.items())
        else:
            yield name, value, _FROM_DATA
    parameters = dict(model.policy.named_parameters())
    yield from ((f"the parameter {name}", value, _FROM_WEIGHTS) for name, value in parameters.items())
    yield from ((name, value, _FROM_TRAINING) for name, value in results.items())
    yield from ((f"the gradient of {name}", value.grad, _FROM_TRAINING) for name, value in parameters.items())


def diverged(model: BaseAlgorithm, call: str, error: Exception, inputs: Suspects, results: Suspects) -> DivergenceError:
    """
    Make the error for the first non-finite value among ``inputs``, the parameters, ``results`` and the gradients.

    :param call: The method that failed
    :param error: One for which :func:`is_non_finite` holds
    """
    source, remedy = str(error) if isinstance(error, NonFinite) else POLICY_OUTPUT, _FROM_TRAINING
    for name, value, advice in _suspects(model, inputs, results):
        tensor = None if value is None else th.as_tensor(value, device="cpu")
        if tensor is not None and not tensor.to_dense().isfinite().all():
            source, remedy = name, advice
            break
    return DivergenceError(
        f"{type(model).__name__}.{call}() found NaN or infinity in {source} at timestep {model.num_timesteps}. "
        f"No update was made from it. {remedy}"
    )
