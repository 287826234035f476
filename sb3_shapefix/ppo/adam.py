"""Step a stock ``torch.optim.Adam`` with torch's fused CPU routine, and leave its state as it would have itself."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch as th
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_VARIANTS = ("amsgrad", "maximize", "capturable", "differentiable", "fused", "decoupled_weight_decay")
STATE = ("exp_avg", "exp_avg_sq", "step")


def is_stock(optimizer: Any) -> bool:
    """Whether ``optimizer`` is one of torch's own, and no code of the user's runs when it steps."""
    return (
        type(optimizer).__module__.startswith("torch.optim.")
        and not {"step", "zero_grad"} & vars(optimizer).keys()
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and not (_global_optimizer_pre_hooks or _global_optimizer_post_hooks)
    )


def is_fusable(optimizer: Any) -> bool:
    """Whether :func:`fused_step` does what ``optimizer.step`` does."""
    return (
        type(optimizer) is th.optim.Adam
        and is_stock(optimizer)
        and not any(group.get(variant) for group in optimizer.param_groups for variant in _VARIANTS)
    )


def is_dense(tensor: th.Tensor) -> bool:
    """The fused routine walks through raw memory."""
    return tensor.is_cpu and tensor.dtype == th.float32 and tensor.layout == th.strided and tensor.is_contiguous()


def state_of(optimizer: Any, parameters: Sequence[th.Tensor]) -> list[list[th.Tensor]]:
    """For each name in ``STATE``, the tensors of ``parameters``. Like Adam, make them when they are first needed."""
    states = [optimizer.state[parameter] for parameter in parameters]
    for parameter, state in zip(parameters, states, strict=True):
        if not state:
            state.update(step=th.tensor(0.0), exp_avg=th.zeros_like(parameter), exp_avg_sq=th.zeros_like(parameter))
    return [[state[name] for state in states] for name in STATE]


def apply(group: dict[str, Any], parameters: list, grads: list, exp_avgs: list, exp_avg_sqs: list, steps: list) -> None:
    """One update with the settings of ``group``. ``steps`` must already count it."""
    beta1, beta2 = group["betas"]
    th._fused_adam_(
        parameters,
        grads,
        exp_avgs,
        exp_avg_sqs,
        [],
        steps,
        lr=float(group["lr"]),
        beta1=float(beta1),
        beta2=float(beta2),
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=False,
        maximize=False,
    )


def fused_step(optimizer: Any) -> None:
    """``optimizer.step()``, for a fusable optimizer."""
    groups = [(group, [p for p in group["params"] if p.grad is not None]) for group in optimizer.param_groups]
    if not all(is_dense(p) and is_dense(p.grad) for _, parameters in groups for p in parameters):
        optimizer.step()
        return
    for group, parameters in groups:
        if parameters:
            exp_avgs, exp_avg_sqs, steps = state_of(optimizer, parameters)
            th._foreach_add_(steps, 1)
            apply(group, parameters, [p.grad for p in parameters], exp_avgs, exp_avg_sqs, steps)


def views(vector: th.Tensor, tensors: Sequence[th.Tensor]) -> list[th.Tensor]:
    """Cut ``vector`` into the shapes of ``tensors``."""
    parts = vector.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


@contextmanager
def joined(tensors: Sequence[th.Tensor]) -> Iterator[th.Tensor]:
    """Keep ``tensors`` in one vector during the block, then give each its own memory back, with the new values."""
    homes = [tensor.data for tensor in tensors]
    vector = th.cat([home.reshape(-1) for home in homes])
    parts = views(vector, tensors)
    try:
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.data = part
        yield vector
    finally:
        for tensor, home, part in zip(tensors, homes, parts, strict=True):
            tensor.data = home.copy_(part)
