"""Keeping NaN out of the weights, for the algorithms whose loops are upstream's."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import recursive_getattr

from sb3_shapefix.kernel.finite import NonFinite
from sb3_shapefix.training.divergence import diverged, is_non_finite

_SQUARE_OVERFLOWS = 1.8e19


def _parameters(optimizer: th.optim.Optimizer) -> list[th.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _gradient_check(model: BaseAlgorithm, name: str) -> Any:
    found, one = th.zeros(1, device=model.device), th.ones(1, device=model.device)

    def check(optimizer: th.optim.Optimizer, *_: Any) -> None:
        grads = [grad for parameter in _parameters(optimizer) if (grad := parameter.grad) is not None]
        if dense := [grad for grad in grads if not grad.is_sparse]:
            # GradScaler's routine, with a scale of 1: one call, and five times quicker than any reduction.
            th._amp_foreach_non_finite_check_and_unscale_(dense, found, one)
            # A squared error overflows long before its gradient does. That shows in the last layer's bias.
            if found.item() or abs(dense[-1].sum().item()) > _SQUARE_OVERFLOWS:
                raise diverged(model, "train", NonFinite(f"the gradient of the loss for {name}"), {}, {})

    return check


class Guarded(BaseAlgorithm):
    """During ``learn``, checks each gradient just before its optimizer would apply it."""

    if not TYPE_CHECKING:  # the arguments differ between algorithms

        def learn(self, *args: Any, **kwargs: Any) -> Any:
            with self._checking_gradients():
                return super().learn(*args, **kwargs)

    @contextlib.contextmanager
    def _checking_gradients(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for name in self._get_torch_save_params()[0]:
                if isinstance(optimizer := recursive_getattr(self, name), th.optim.Optimizer):
                    hooks.enter_context(optimizer.register_step_pre_hook(_gradient_check(self, name)))
            try:
                yield
            except ValueError as error:
                if not is_non_finite(error):
                    raise
                raise diverged(self, "learn", error, {}, {}) from error
