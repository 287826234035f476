"""Keeping NaN out of the weights, for the algorithms whose loops are upstream's."""

import contextlib
import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import recursive_getattr

from sb3_shapefix.ppo.divergence import POLICY_OUTPUT, diverged, is_non_finite_output


def _parameters(optimizer: th.optim.Optimizer) -> list[th.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Guarded(BaseAlgorithm):
    """Checks each gradient just before its optimizer would apply it."""

    if not TYPE_CHECKING:  # the arguments differ between on-policy and off-policy algorithms

        def collect_rollouts(self, *args: Any, **kwargs: Any) -> Any:
            try:
                return super().collect_rollouts(*args, **kwargs)
            except ValueError as error:
                if is_non_finite_output(error):
                    raise diverged(self, "collect_rollouts", {}, {}, POLICY_OUTPUT) from error
                raise

        def train(self, *args: Any, **kwargs: Any) -> None:
            with self._checking_gradients(), self._lone_rows_unnormalized():
                super().train(*args, **kwargs)

    @contextlib.contextmanager
    def _checking_gradients(self) -> Iterator[None]:
        hooks, storage = [], []
        for name in self._get_torch_save_params()[0]:
            if isinstance(optimizer := recursive_getattr(self, name), th.optim.Optimizer):
                hooks.append(optimizer.register_step_pre_hook(partial(self._check_gradients, name)))
                storage += [(parameter, parameter.data) for parameter in _parameters(optimizer)]
        try:
            yield
        except ValueError as error:
            if not is_non_finite_output(error):
                raise
            # A line search, as TRPO has, goes round the optimizer and swaps in trial weights.
            for parameter, data in storage:
                parameter.data = data
            raise diverged(self, "train", {}, {}, POLICY_OUTPUT) from error
        finally:
            for hook in hooks:
                hook.remove()

    def _check_gradients(self, name: str, optimizer: th.optim.Optimizer, *_: Any) -> None:
        grads = [parameter.grad for parameter in _parameters(optimizer) if parameter.grad is not None]
        if grads and not math.isfinite(th.stack([grad.sum() for grad in grads]).sum().item()):
            raise diverged(self, "train", {}, {}, f"the gradient of the loss for {name}")

    @contextlib.contextmanager
    def _lone_rows_unnormalized(self: Any) -> Iterator[None]:
        """The advantage of a minibatch of one has no standard deviation. Leave it as it is, as upstream's PPO does."""
        if not getattr(self, "normalize_advantage", False):
            yield
            return
        get = self.rollout_buffer.get

        def minibatches(*args: Any, **kwargs: Any) -> Iterator[Any]:
            for minibatch in get(*args, **kwargs):
                self.normalize_advantage = len(minibatch.advantages) > 1
                yield minibatch

        self.rollout_buffer.get = minibatches
        try:
            yield
        finally:
            del self.rollout_buffer.get
            self.normalize_advantage = True
