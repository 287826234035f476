"""The optimizer step of every algorithm, with gradient clipping and the one guard against NaN."""

import math
from collections.abc import Iterable, Sequence
from operator import attrgetter, is_

import numpy as np
import torch as th
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from sb3_shapefix.kernel.dense import Weight
from sb3_shapefix.kernel.fingerprint import Fingerprint
from sb3_shapefix.kernel.finite import NonFinite
from sb3_shapefix.kernel.translate import Translator
from sb3_shapefix.overrides import uses_default_methods
from sb3_shapefix.training.packing import is_dense, joined, pack, split_like
from sb3_shapefix.training.update_rules import Tensors, UpdateRule, rule_of

# NumPy's BLAS would start threads of its own for a longer vector.
_SHORT_VECTOR = 10_000
_grad_of = attrgetter("grad")


def _clip_factor(norm: float, max_norm: float | None) -> float:
    """What to scale a gradient with this norm by. Every gradient passes this guard before it is applied."""
    if not math.isfinite(norm):
        raise NonFinite("the gradient's norm")
    return 1.0 if max_norm is None else min(max_norm / (norm + 1e-6), 1.0)


def _hook_tables(optimizer: Optimizer) -> list[dict]:
    own: list[dict] = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    return [*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks]


def parameters_of(optimizer: Optimizer) -> Tensors:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class TorchOptimizer:
    """
    Steps any optimizer with the gradients in ``parameter.grad``. Make a new one for each call of ``train``.

    :param parameters: Those whose gradients count in the norm; by default, the optimizer's
    """

    def __init__(self, optimizer: Optimizer, parameters: Iterable[th.Tensor] | None = None) -> None:
        self.optimizer, self._own_step = optimizer, optimizer.step
        self._parameters = parameters_of(optimizer) if parameters is None else list(parameters)
        self._is_default = uses_default_methods(optimizer, type(optimizer), "step") and not any(_hook_tables(optimizer))

    def step(self, max_grad_norm: float | None = None) -> None:
        """:raises NonFinite: Before anything has changed"""
        if grads := [grad for parameter in self._parameters if (grad := parameter.grad) is not None]:
            norms = th._foreach_norm([grad.coalesce().values() if grad.is_sparse else grad for grad in grads])
            if (factor := _clip_factor(float(th.linalg.vector_norm(th.stack(norms))), max_grad_norm)) < 1:
                th._foreach_mul_(grads, factor)
        self._apply_gradients()

    def _apply_gradients(self) -> None:
        optimizer, rule = self.optimizer, rule_of(self.optimizer)
        groups = [(group, [p for p in group["params"] if p.grad is not None]) for group in optimizer.param_groups]
        dense = all(is_dense(p) and is_dense(p.grad) for _, parameters in groups for p in parameters)
        if not (rule and dense and self._is_default):
            self._own_step()
            return
        for group, parameters in groups:
            if parameters:
                steps, *moments = rule.state_of(optimizer, parameters)
                th._foreach_add_(steps, 1)
                rule.apply(group, parameters, [parameter.grad for parameter in parameters], steps, *moments)


class _PackedState:
    """An optimizer's state for some parameters, moved into one vector for each name."""

    def __init__(self, optimizer: Optimizer, rule: UpdateRule, parameters: Tensors) -> None:
        state = rule.state_of(optimizer, parameters)
        self.steps, *moments = map(pack, state)
        self.tensors = [[th.from_numpy(vector)] for vector in (self.steps[:1], *moments)]
        self.fingerprint = Fingerprint()
        self.fingerprint.watch_item(vars(optimizer), "state")
        self.fingerprint.watch_size(optimizer.state)
        for parameter in parameters:
            self.fingerprint.watch_item(optimizer.state, parameter)
            for name in rule.state:
                self.fingerprint.watch_memory(optimizer.state[parameter], name)


class KernelOptimizer(TorchOptimizer):
    """
    Gives ``weights`` their ``grad`` arrays, in one vector, and steps ``optimizer`` with what a kernel writes there.

    It lasts as long as the translator's fingerprint holds.

    :raises Unsupported: If autograd and ``optimizer.step`` would do more than give each weight its plain update
    """

    def __init__(self, translator: Translator, optimizer: Optimizer, weights: Sequence[Weight]) -> None:
        _require_plain_training(translator, optimizer, weights)
        by_parameter = {weight.parameter: weight for weight in weights}
        super().__init__(optimizer, [parameter for parameter in parameters_of(optimizer) if parameter in by_parameter])
        self._grad = np.zeros(sum(weight.data.size for weight in weights), np.float32)
        for parameter, grad in zip(self._parameters, split_like(self._grad, self._parameters), strict=True):
            by_parameter[parameter].grad = grad
        self._grad_tensor = th.from_numpy(self._grad)
        # The loss does not reach the optimizer's other parameters, so autograd would leave them no gradient.
        self._grads: dict[th.Tensor, th.Tensor | None] = dict.fromkeys(parameters_of(optimizer))
        self._grads.update({weight.parameter: th.from_numpy(weight.grad) for weight in weights})
        self._vector = joined(self._parameters) if len(optimizer.param_groups) == 1 else None
        self._state: _PackedState | None = None
        self._rule: UpdateRule | None = None

    def prepare(self) -> None:
        """Call this at the start of each ``train``, as the optimizer's settings and state may have been replaced."""
        parameters, optimizer = self._parameters, self.optimizer
        if not all(map(is_, map(_grad_of, self._grads), self._grads.values())):
            for parameter, grad in self._grads.items():
                parameter.grad = grad
        self._rule = None if self._vector is None else rule_of(optimizer)
        if self._rule:
            if self._state is None or not self._state.fingerprint.holds():
                self._state = _PackedState(optimizer, self._rule, parameters)
            if len(set(self._state.steps.tolist())) > 1:  # Some have been frozen for a while.
                self._rule = None

    def step(self, max_grad_norm: float | None = None) -> None:
        """:raises NonFinite: Before anything has changed"""
        grad = self._grad if len(self._grad) <= _SHORT_VECTOR else self._grad_tensor
        if (factor := _clip_factor(math.sqrt(grad.dot(grad)), max_grad_norm)) < 1:  # type: ignore[arg-type]
            grad *= factor
        if self._rule and self._state:
            self._state.steps += 1
            self._rule.apply(self.optimizer.param_groups[0], [self._vector], [self._grad_tensor], *self._state.tensors)
        else:
            self._apply_gradients()


def _require_plain_training(translator: Translator, optimizer: Optimizer, weights: Sequence[Weight]) -> None:
    translator.require_default(optimizer, type(optimizer), "step", "zero_grad")
    for hooks in _hook_tables(optimizer):
        translator.require_empty(hooks, f"a step hook on {type(optimizer).__name__}")
    for container in optimizer.param_groups, *(group["params"] for group in optimizer.param_groups):
        translator.fingerprint.watch_size(container)
    remaining = set(parameters_of(optimizer))
    for weight in weights:
        parameter = weight.parameter
        translator.fingerprint.watch_training_flags(parameter)
        translator.require(parameter.requires_grad, f"the frozen {weight.name}")
        hooked = parameter._backward_hooks or parameter._post_accumulate_grad_hooks
        translator.require(not hooked, f"a gradient hook on {weight.name}")
        translator.require(parameter in remaining, f"{weight.name}, which is tied or missing from the optimizer")
        remaining.remove(parameter)
