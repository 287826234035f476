"""The two ways from a minibatch to new weights: autograd on any policy, or the NumPy kernel on a stock one."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_shapefix.kernel.actor_critic import Evaluation
from sb3_shapefix.kernel.translate import build_kernel
from sb3_shapefix.networks.sequences import evaluate_sequences
from sb3_shapefix.training import optimizers
from sb3_shapefix.training.on_policy.minibatches import Minibatch

# Beyond this many activations in one layer, torch's threads gain more than its dispatch costs.
_ACTIVATION_LIMIT = 2**19


class AutogradLearner:
    """Runs the policy's own modules and optimizer, on any device."""

    def __init__(self, policy: Any, max_grad_norm: float) -> None:
        self.policy, self.max_grad_norm = policy, max_grad_norm
        self.device, self.parameters = policy.device, list(policy.parameters())
        self.plain_adam = optimizers.is_plain(policy.optimizer)

    def evaluate(self, batch: Minibatch) -> Evaluation:
        if isinstance(batch.observations, dict):
            observations: Any = {key: self._tensor(value) for key, value in batch.observations.items()}
        else:
            observations = self._tensor(batch.observations)
        actions = self._tensor(batch.actions)
        if isinstance(self.policy.action_space, spaces.Discrete):
            actions = actions.long().flatten()
        if batch.sequences is None:
            values, log_prob, entropy = self.policy.evaluate_actions(observations, actions)
        else:
            values, log_prob, entropy = evaluate_sequences(self.policy, observations, actions, batch.sequences)

        # One vector, so that a GPU is waited for once.
        outputs = th.cat([values.flatten(), log_prob.flatten(), *([] if entropy is None else [entropy.mean()[None]])])

        def backward(d_values: np.ndarray, d_log_prob: np.ndarray, d_entropy: float) -> None:
            self.policy.optimizer.zero_grad()
            outputs.backward(
                self._tensor(np.concatenate([d_values, d_log_prob, [d_entropy]])[: len(outputs)], outputs.dtype)
            )

        numbers, n_rows = outputs.numpy(force=True), len(actions)
        return numbers[:n_rows], numbers[n_rows : 2 * n_rows], None if entropy is None else float(numbers[-1]), backward

    def _tensor(self, array: Any, dtype: th.dtype | None = None) -> th.Tensor:
        return th.as_tensor(array, dtype=dtype, device=self.device)

    def clip_gradient(self) -> bool:
        """Limit the gradient's norm. If that is not finite, return False and leave the gradient as evidence."""
        grads = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norm = float(th.linalg.vector_norm(th.stack(th._foreach_norm(grads)))) if grads else 0.0
        if math.isfinite(norm) and (scale := self._scale(norm)) < 1:
            th._foreach_mul_(grads, scale)
        return math.isfinite(norm)

    def _scale(self, norm: float) -> float:
        return self.max_grad_norm / (norm + 1e-6)

    def step(self) -> None:
        if self.plain_adam:
            optimizers.fused_step(self.policy.optimizer)
        else:
            self.policy.optimizer.step()


class KernelLearner(AutogradLearner):
    """
    Writes gradients in closed form, into one vector of which each ``parameter.grad`` is a view.

    :param parameters: Those that the kernel trains
    :param cleanup: Gives joined tensors their own memory back when training ends
    """

    def __init__(self, policy: Any, max_grad_norm: float, parameters: list[th.Tensor], cleanup: ExitStack) -> None:
        super().__init__(policy, max_grad_norm)
        optimizer = policy.optimizer
        optimizer.zero_grad()
        self.grad = np.zeros(sum(parameter.numel() for parameter in parameters), np.float32)
        for parameter, grad in zip(parameters, optimizers.views(th.from_numpy(self.grad), parameters), strict=True):
            parameter.grad = grad
        self.joined = (
            optimizers.JoinedAdam(optimizer, parameters, cleanup)
            if optimizers.JoinedAdam.fits(optimizer, parameters)
            else None
        )
        self.kernel: Any = build_kernel(policy)  # Anew, on the memory that the weights and gradients have now

    def evaluate(self, batch: Minibatch) -> Evaluation:
        return self.kernel.evaluate(batch.observations, batch.actions, batch.sequences)

    def clip_gradient(self) -> bool:
        grad: Any = self.grad if self.joined else th.from_numpy(self.grad)  # Torch's threads pay on a long vector.
        norm = math.sqrt(grad.dot(grad))
        if math.isfinite(norm) and (scale := self._scale(norm)) < 1:
            grad *= scale
        return math.isfinite(norm)

    def step(self) -> None:
        if self.joined:
            self.joined.step(self.grad)
        else:
            super().step()


def _can_train(policy: Any, parameters: list[th.Tensor], n_rows: int) -> bool:
    """Whether autograd would do nothing but give each of ``parameters``, and no other, its plain gradient."""
    optimizer, own = policy.optimizer, set(parameters)
    if not optimizers.is_stock(optimizer):
        return False
    optimized = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    return (
        len(own) == len(parameters)  # No weight is used twice.
        and own <= optimized
        and all(other.grad is None for other in set(policy.parameters()) - optimized)
        and all(p.requires_grad and not p._backward_hooks and not p._post_accumulate_grad_hooks for p in parameters)
        and n_rows * max(map(len, parameters)) <= _ACTIVATION_LIMIT
    )


@contextmanager
def learner_for(policy: Any, max_grad_norm: float, n_rows: int) -> Iterator[AutogradLearner]:
    """The fastest learner that is exact for ``policy`` as it is now, for minibatches of ``n_rows``."""
    kernel = build_kernel(policy)
    parameters = [weight.parameter for weight in kernel.weights] if kernel else []
    with ExitStack() as cleanup:
        if kernel and _can_train(policy, parameters, n_rows):
            yield KernelLearner(policy, max_grad_norm, parameters, cleanup)
        else:
            yield AutogradLearner(policy, max_grad_norm)
