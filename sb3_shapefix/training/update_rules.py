"""The update rules of torch's Adam, AdamW and RMSprop, without the cost of ``optimizer.step``."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch as th
from torch.optim import Optimizer

Tensors = list[th.Tensor]
Group = dict[str, Any]


class UpdateRule(NamedTuple):
    """
    :param apply: Takes a parameter group's settings, the parameters, their gradients, and a list for each of ``state``
    :param state: The names under which the optimizer keeps its tensors, with the number of steps first
    :param variants: The settings that change the rule
    """

    apply: Callable[..., None]
    state: tuple[str, ...]
    variants: tuple[str, ...]

    def state_of(self, optimizer: Optimizer, parameters: Tensors) -> list[Tensors]:
        """The tensors of ``parameters`` for each name in ``state``. They start at zero, as in the optimizer."""
        states = [optimizer.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state["step"] = parameter.new_zeros(())
                state.update({name: th.zeros_like(parameter) for name in self.state[1:]})
        return [[state[name] for state in states] for name in self.state]


def _adam(fused: Callable[..., None]) -> UpdateRule:
    def apply(group: Group, weights: Tensors, grads: Tensors, steps: Tensors, *moments: Tensors) -> None:
        beta1, beta2 = map(float, group["betas"])
        settings = {"lr": float(group["lr"]), "weight_decay": group["weight_decay"], "eps": group["eps"]}
        fused(weights, grads, *moments, [], steps, beta1=beta1, beta2=beta2, amsgrad=False, maximize=False, **settings)

    return UpdateRule(apply, ("step", "exp_avg", "exp_avg_sq"), ("amsgrad", "fused"))


def _rmsprop(group: Group, weights: Tensors, grads: Tensors, steps: Tensors, square_avgs: Tensors) -> None:
    for weight, grad, square_avg in zip(weights, grads, square_avgs, strict=True):
        square_avg.lerp_(grad.square(), 1 - group["alpha"])
        weight.data.addcdiv_(grad, square_avg.sqrt().add_(group["eps"]), value=-float(group["lr"]))


_ADAM, _ADAMW = _adam(th._fused_adam_), _adam(th._fused_adamw_)
_RULES = {
    th.optim.Adam: _ADAM._replace(variants=(*_ADAM.variants, "decoupled_weight_decay")),
    th.optim.AdamW: _ADAMW,
    th.optim.RMSprop: UpdateRule(_rmsprop, ("step", "square_avg"), ("momentum", "centered", "weight_decay")),
}


def rule_of(optimizer: Optimizer) -> UpdateRule | None:
    """The rule that ``optimizer`` follows with its present settings, if it is one of those here."""
    if (rule := _RULES.get(type(optimizer))) is None:
        return None
    variants = (*rule.variants, "maximize", "capturable", "differentiable")
    return None if any(any(map(group.get, variants)) for group in optimizer.param_groups) else rule
