"""The gradient step of TD3, and of DDPG, which is TD3 with other settings."""

import numpy as np
from stable_baselines3 import TD3

from sb3_shapefix.kernel.continuous_actors import DeterministicActor
from sb3_shapefix.kernel.noise import draw
from sb3_shapefix.kernel.q_networks import Critics
from sb3_shapefix.kernel.translate import Translator
from sb3_shapefix.training.off_policy.learner import OffPolicyLearner, Polyak, Transitions
from sb3_shapefix.type_aliases import Figures


def _clip(array: np.ndarray, limit: float) -> np.ndarray:
    return np.minimum(np.maximum(array, -limit), limit)


class Td3Learner(OffPolicyLearner[TD3]):
    def __init__(self, translator: Translator, model: TD3) -> None:
        super().__init__(translator, model)
        self.actor, self.actor_target = (self._network(DeterministicActor, name) for name in ("actor", "actor_target"))
        self.critics, self.critic_targets = (self._network(Critics, name) for name in ("critic", "critic_target"))
        self.actor_optimizer = self._optimizer(model.actor.optimizer, self.actor.weights)
        self.critic_optimizer = self._optimizer(model.critic.optimizer, self.critics.weights)
        self.targets = Polyak(self.critics, self.critic_targets), Polyak(self.actor, self.actor_target)

    def update(self, model: TD3, batch: Transitions, gradient_step: int) -> Figures:
        n_rows = len(batch.actions)
        noise = draw(lambda tensor: tensor.normal_(0, model.target_policy_noise), batch.actions.shape)
        next_actions = self.actor_target.mlp.forward(batch.next_features)[-1] + _clip(noise, model.target_noise_clip)
        next_values, _ = self.critic_targets.forward(batch.next_features, _clip(next_actions, 1.0))

        values, traces = self.critics.forward(batch.features, batch.actions)
        error = values - (batch.rewards + batch.discounts * next_values.min(0))
        figures = {"critic_loss": float(np.vdot(error, error)) / n_rows}
        self.critics.backward(traces, error * (2 / n_rows))
        self.critic_optimizer.step()

        if model._n_updates % model.policy_delay == 0:
            trace = self.actor.mlp.forward(batch.features)
            values, traces = self.critics.forward(batch.features, trace[-1], count=1)
            figures["actor_loss"] = -float(values.sum()) / n_rows
            d_actions = self.critics.action_gradient(traces, np.full_like(values, -1 / n_rows))
            self.actor.mlp.backward(trace, d_actions, to_input=False)
            self.actor_optimizer.step()
            for target in self.targets:
                target.update(model.tau)
        return figures
