"""Step a stock ``torch.optim.Adam`` faster than it does, and leave its state as it would have itself."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch as th
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_VARIANTS = ("amsgrad", "maximize", "capturable", "differentiable", "fused", "decoupled_weight_decay")
_STATE = ("exp_avg", "exp_avg_sq", "step")
# Up to about this many weights, the cost of a step is in the calls and not in the arithmetic.
_JOIN_LIMIT = 2**16


def is_stock(optimizer: Any) -> bool:
    """Whether ``optimizer`` is one of torch's own, and no code of the user's runs when it steps."""
    return (
        type(optimizer).__module__.startswith("torch.optim.")
        and not {"step", "zero_grad"} & vars(optimizer).keys()
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and not (_global_optimizer_pre_hooks or _global_optimizer_post_hooks)
    )


def is_plain(optimizer: Any) -> bool:
    """Whether ``optimizer`` is torch's Adam, with none of the options that change its rule."""
    return (
        type(optimizer) is th.optim.Adam
        and is_stock(optimizer)
        and not any(group.get(variant) for group in optimizer.param_groups for variant in _VARIANTS)
    )


def _is_dense(tensor: th.Tensor) -> bool:
    """The fused routine walks through raw memory."""
    return tensor.is_cpu and tensor.dtype == th.float32 and tensor.layout == th.strided and tensor.is_contiguous()


def _state_of(optimizer: Any, parameters: Sequence[th.Tensor]) -> list[list[th.Tensor]]:
    """For each name in ``_STATE``, the tensors of ``parameters``. Like Adam, make them when they are first needed."""
    states = [optimizer.state[parameter] for parameter in parameters]
    for parameter, state in zip(parameters, states, strict=True):
        if not state:
            state.update(step=th.tensor(0.0), exp_avg=th.zeros_like(parameter), exp_avg_sq=th.zeros_like(parameter))
    return [[state[name] for state in states] for name in _STATE]


def fused_step(optimizer: Any) -> None:
    """``optimizer.step()`` for a plain Adam, by torch's fused routine where that applies."""
    groups = [(group, [p for p in group["params"] if p.grad is not None]) for group in optimizer.param_groups]
    if not all(_is_dense(p) and _is_dense(p.grad) for _, parameters in groups for p in parameters):
        optimizer.step()
        return
    for group, parameters in groups:
        if not parameters:
            continue
        exp_avgs, exp_avg_sqs, steps = _state_of(optimizer, parameters)
        th._foreach_add_(steps, 1)
        th._fused_adam_(
            parameters,
            [parameter.grad for parameter in parameters],
            exp_avgs,
            exp_avg_sqs,
            [],
            steps,
            lr=float(group["lr"]),
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
        )


def views(vector: th.Tensor, tensors: Sequence[th.Tensor]) -> list[th.Tensor]:
    """Cut ``vector`` into the shapes of ``tensors``."""
    parts = vector.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


@contextmanager
def _joined(tensors: Sequence[th.Tensor]) -> Iterator[np.ndarray]:
    """Keep ``tensors`` in one vector during the block, then give each its own memory back, with the new values."""
    homes = [tensor.data for tensor in tensors]
    vector = np.concatenate([home.numpy() for home in homes], axis=None)
    parts = views(th.from_numpy(vector), tensors)
    try:
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.data = part
        yield vector
    finally:
        for tensor, home, part in zip(tensors, homes, parts, strict=True):
            tensor.data = home.copy_(part)


class JoinedAdam:
    """
    Steps a small network as one NumPy vector. Torch's routine would wake its threads for every minibatch, and wait
    milliseconds for them whenever the other cores are busy.

    :param cleanup: Gives the parameters and the optimizer's state their own memory back
    """

    def __init__(self, optimizer: Any, parameters: Sequence[th.Tensor], cleanup: ExitStack) -> None:
        self.optimizer, self.parameters, self.cleanup = optimizer, parameters, cleanup
        self.weights = cleanup.enter_context(_joined(parameters))

    @staticmethod
    def fits(optimizer: Any, parameters: Sequence[th.Tensor]) -> bool:
        """Whether ``parameters`` are few, and share their settings and their number of steps so far."""
        return (
            is_plain(optimizer)
            and len(optimizer.param_groups) == 1
            and sum(parameter.numel() for parameter in parameters) <= _JOIN_LIMIT
            and len({float(optimizer.state.get(parameter, {}).get("step", 0)) for parameter in parameters}) == 1
        )

    @cached_property
    def _state(self) -> list[np.ndarray]:
        return [self.cleanup.enter_context(_joined(tensors)) for tensors in _state_of(self.optimizer, self.parameters)]

    def step(self, grad: np.ndarray) -> None:
        group = self.optimizer.param_groups[0]
        beta1, beta2 = map(float, group["betas"])
        exp_avg, exp_avg_sq, steps = self._state
        steps += 1
        if group["weight_decay"]:
            grad = grad + group["weight_decay"] * self.weights
        work = grad - exp_avg
        work *= 1 - beta1
        exp_avg += work
        np.square(grad, work)
        work *= 1 - beta2
        exp_avg_sq *= beta2
        exp_avg_sq += work

        # Both bias corrections are folded into the two scalars.
        step = steps.item(0)
        correction = math.sqrt(1 - beta2**step)
        np.sqrt(exp_avg_sq, work)
        work += group["eps"] * correction
        np.divide(exp_avg, work, work)
        work *= float(group["lr"]) * correction / (1 - beta1**step)
        self.weights -= work
