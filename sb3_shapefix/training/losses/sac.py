"""The gradient steps of SAC and TQC."""

import numpy as np
from sb3_contrib import TQC
from stable_baselines3 import SAC

from sb3_shapefix.kernel.continuous_actors import gaussian_actor
from sb3_shapefix.kernel.dense import Weight
from sb3_shapefix.kernel.q_networks import Critics
from sb3_shapefix.kernel.translate import Translator
from sb3_shapefix.training.losses.quantile_huber import quantile_huber
from sb3_shapefix.training.off_policy.learner import OffPolicyLearner, Polyak, Transitions
from sb3_shapefix.training.packing import is_dense
from sb3_shapefix.type_aliases import Figures


class SacLearner(OffPolicyLearner[SAC | TQC]):
    """Updates the entropy coefficient, the critics and the actor, in that order. The lowest critic counts."""

    default_batch_size = 64

    def __init__(self, translator: Translator, model: SAC | TQC) -> None:
        super().__init__(translator, model)
        self.actor = self._network(gaussian_actor, "actor")
        self.critics, self.critic_targets = (self._network(Critics, name) for name in ("critic", "critic_target"))
        self.actor_optimizer = self._optimizer(model.actor.optimizer, self.actor.weights)
        self.critic_optimizer = self._optimizer(model.critic.optimizer, self.critics.weights)
        self.target, self.log_ent_coef = Polyak(self.critics, self.critic_targets), None
        optimizer, log_ent_coef = self._attribute("ent_coef_optimizer"), self._attribute("log_ent_coef")
        if optimizer is not None:
            translator.require(log_ent_coef is not None and is_dense(log_ent_coef), "the type of log_ent_coef")
            translator.fingerprint.watch_memory(vars(model), "log_ent_coef")
            self.log_ent_coef = Weight(log_ent_coef, "log_ent_coef")
            self.ent_coef_optimizer = self._optimizer(optimizer, [self.log_ent_coef])

    def next_values(self, model: SAC | TQC, values: np.ndarray) -> np.ndarray:
        """From the target critics' ``(n_critics, n_rows, n_quantiles)`` to ``(n_rows, n_targets)``."""
        return values.min(0)

    def critic_loss(self, values: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        """The loss and its gradient."""
        error = values - targets
        return 0.5 * float(np.vdot(error, error)) / len(targets), error / len(targets)

    def value_shares(self, values: np.ndarray) -> np.ndarray:
        """What each of the critics' outputs counts for in its row's value."""
        return (values.argmin(0) == np.arange(len(values))[:, None, None]).astype(np.float32)

    def update(self, model: SAC | TQC, batch: Transitions, gradient_step: int) -> Figures:
        n = len(batch.actions)
        actions, log_probs, actor_backward = self.actor.sample(np.concatenate([batch.features, batch.next_features]))
        log_prob = float(log_probs[:n].sum()) / n
        figures = self._update_ent_coef(model, log_prob)
        ent_coef = figures["ent_coef"]

        next_values = self.next_values(model, self.critic_targets.forward(batch.next_features, actions[n:])[0])
        targets = batch.rewards + batch.discounts * (next_values - ent_coef * log_probs[n:])
        values, traces = self.critics.forward(batch.features, batch.actions)
        figures["critic_loss"], d_values = self.critic_loss(values, targets)
        self.critics.backward(traces, d_values)
        self.critic_optimizer.step()

        values, traces = self.critics.forward(batch.features, actions[:n])
        d_values = self.value_shares(values) * (-1 / n)
        figures["actor_loss"] = ent_coef * log_prob + float((d_values * values).sum())
        actor_backward(self.critics.action_gradient(traces, d_values), ent_coef / n)
        self.actor_optimizer.step()
        if gradient_step % model.target_update_interval == 0:
            self.target.update(model.tau)
        return figures

    def _update_ent_coef(self, model: SAC | TQC, log_prob: float) -> Figures:
        """The figures hold the coefficient from before the step, which the other two losses use."""
        if self.log_ent_coef is None:
            return {"ent_coef": model.ent_coef_tensor.item()}
        log_ent_coef, surplus = self.log_ent_coef.data, -(log_prob + float(model.target_entropy))
        figures = {"ent_coef": np.exp(log_ent_coef).item(), "ent_coef_loss": log_ent_coef.item() * surplus}
        self.log_ent_coef.grad.fill(surplus)
        self.ent_coef_optimizer.step()
        return figures


class TqcLearner(SacLearner):
    """The critics give quantiles. Targets leave the highest out, and the actor follows the mean of all."""

    def next_values(self, model: SAC | TQC, values: np.ndarray) -> np.ndarray:
        assert isinstance(model, TQC)
        pooled = np.sort(np.concatenate(values, axis=1))
        return pooled[:, : pooled.shape[1] - model.top_quantiles_to_drop_per_net * len(values)]

    def critic_loss(self, values: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        loss, grad = quantile_huber(values, targets)
        n_pairs = values.size * targets.shape[1]
        return loss / n_pairs, grad / n_pairs

    def value_shares(self, values: np.ndarray) -> np.ndarray:
        return np.full_like(values, 1 / (values.shape[0] * values.shape[2]))
