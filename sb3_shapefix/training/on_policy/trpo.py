"""TRPO's update: a natural gradient step for the actor, on torch, and then epochs of regression for the critic."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.utils import conjugate_gradient_solver
from stable_baselines3.common.distributions import kl_divergence

from sb3_shapefix.kernel.actor_critic import ActorCritic, Evaluation
from sb3_shapefix.kernel.finite import NonFinite
from sb3_shapefix.kernel.translate import Translator
from sb3_shapefix.networks.inputs import PolicyInputs, as_tensors
from sb3_shapefix.training.divergence import is_non_finite
from sb3_shapefix.training.losses.actor_critic import ValueLoss
from sb3_shapefix.training.on_policy.learners import Learner
from sb3_shapefix.training.on_policy.minibatches import Minibatch, minibatches
from sb3_shapefix.training.on_policy.update import OnPolicyMixin
from sb3_shapefix.training.optimizers import KernelOptimizer, TorchOptimizer
from sb3_shapefix.type_aliases import Figures


class TrpoUpdateMixin(OnPolicyMixin):
    """It goes before upstream's TRPO, whose settings, gradients and Hessian products it uses."""

    cg_max_steps: int
    line_search_shrinking_factor: float
    line_search_max_iter: int
    n_critic_updates: int
    sub_sampling_factor: int
    target_kl: float
    _compute_actor_grad: Callable[..., Any]
    hessian_vector_product: Callable[..., th.Tensor]

    def _learner_from(self, kernel: ActorCritic, translator: Translator) -> Learner:
        critic = {*self.policy.mlp_extractor.value_net.parameters(), *self.policy.value_net.parameters()}
        weights = [weight for weight in translator.weights if weight.parameter in critic]

        def evaluate(inputs: PolicyInputs, actions: np.ndarray) -> Evaluation:
            trace = kernel.critic.forward(kernel.features(inputs.obs))

            def backward(grad: np.ndarray, *_: object) -> None:
                kernel.critic.backward(trace, grad[:, None], to_input=False)

            return Evaluation(trace[-1][:, 0], np.empty(0), None, backward)

        return Learner(evaluate, KernelOptimizer(translator, self.policy.optimizer, weights))

    def _autograd_critic(self, actor_parameters: list[th.Tensor]) -> Learner:
        def evaluate(inputs: PolicyInputs, actions: np.ndarray) -> Evaluation:
            values = self.policy.predict_values(as_tensors(inputs.obs, self.device)).flatten()

            def backward(grad: np.ndarray, *_: object) -> None:
                self.policy.optimizer.zero_grad()
                values.backward(values.new_tensor(grad))
                for parameter in actor_parameters:  # A shared features extractor belongs to the actor.
                    parameter.grad = None

            return Evaluation(values.numpy(force=True), np.empty(0), None, backward)

        return Learner(evaluate, TorchOptimizer(self.policy.optimizer))

    def _update(self) -> Figures:
        steps = []
        for batch in minibatches(self.rollout_buffer, None):
            try:
                actor_parameters, *figures = self._natural_step(batch)
            except (NonFinite, ValueError) as error:
                if not is_non_finite(error):
                    raise
                raise self._diverged(error, batch, {}) from error
            steps.append(figures)
        learner, loss = self._prepared_learner() or self._autograd_critic(actor_parameters), ValueLoss()
        value_losses = [
            self._step(learner, loss, batch, None)["loss"]
            for _ in range(self.n_critic_updates)
            for batch in minibatches(self.rollout_buffer, self.batch_size)
        ]
        self._n_updates += 1
        names = "policy_objective", "kl_divergence_loss", "is_line_search_success"
        return {**dict(zip(names, np.mean(steps, axis=0), strict=True)), "value_loss": float(np.mean(value_losses))}

    def _natural_step(self, batch: Minibatch) -> tuple[list[th.Tensor], float, float, bool]:
        """Return the actor's parameters, the new objective and KL divergence, and whether a step was found."""
        policy, rows = self.policy, slice(None, None, max(self.sub_sampling_factor, 1))
        obs = as_tensors(batch.inputs.obs, self.device)
        obs = {key: value[rows] for key, value in obs.items()} if isinstance(obs, dict) else obs[rows]
        columns = batch.actions, batch.old_log_prob, batch.advantages
        actions, old_log_prob, advantages = (th.as_tensor(column[rows], device=self.device) for column in columns)
        if isinstance(self.action_space, spaces.Discrete):
            actions = actions.long().flatten()
        if self.normalize_advantage and len(advantages) > 1:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        with th.no_grad():
            before = copy.copy(policy.get_distribution(obs))

        def objective_and_kl() -> tuple[th.Tensor, th.Tensor]:
            now = policy.get_distribution(obs)
            return (advantages * (now.log_prob(actions) - old_log_prob).exp()).mean(), kl_divergence(now, before).mean()

        objective, kl = objective_and_kl()
        policy.optimizer.zero_grad()
        parameters, gradient, kl_gradient, _ = self._compute_actor_grad(kl, objective)
        curvature = partial(self.hessian_vector_product, parameters, kl_gradient)
        direction = conjugate_gradient_solver(curvature, gradient, max_iter=self.cg_max_steps)
        length = np.sqrt(np.divide(2 * self.target_kl, float(direction @ curvature(direction, retain_graph=False))))
        if not math.isfinite(length):
            raise NonFinite("the natural gradient")

        with th.no_grad():
            sizes, origin = [parameter.numel() for parameter in parameters], th.cat([p.flatten() for p in parameters])

            def move_to(vector: th.Tensor) -> None:
                for parameter, part in zip(parameters, vector.split(sizes), strict=True):
                    parameter.copy_(part.view_as(parameter))

            found = False
            try:
                for attempt in range(self.line_search_max_iter):
                    move_to(origin + length * self.line_search_shrinking_factor**attempt * direction)
                    new_objective, kl = objective_and_kl()
                    if found := bool(kl < self.target_kl and new_objective > objective):
                        return parameters, new_objective.item(), kl.item(), True
            finally:
                if not found:
                    move_to(origin)
        return parameters, objective.item(), 0.0, False
