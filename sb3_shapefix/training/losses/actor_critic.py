"""The losses of the on-policy algorithms and their gradients, whatever network is behind them."""

import math
from dataclasses import dataclass

import numpy as np

from sb3_shapefix.kernel.actor_critic import Evaluation
from sb3_shapefix.training.on_policy.minibatches import Minibatch
from sb3_shapefix.type_aliases import Figures

#: Of the figure ``loss``, for the values, the log-probabilities and the mean entropy
Gradients = tuple[np.ndarray, np.ndarray, float]

_total = np.add.reduce


class ValueLoss:
    """The critic's squared error alone, as TRPO minimises it."""

    def stops(self, figures: Figures) -> bool:
        """Whether the update should end before a step on the minibatch with these figures."""
        return False

    def value_term(self, batch: Minibatch, values: np.ndarray, weight: float) -> tuple[float, np.ndarray]:
        """The squared error, and the gradient of ``weight`` times it."""
        error = values - batch.returns
        return float(error.dot(error)) / len(error), error * (2 * weight / len(error))

    def __call__(self, batch: Minibatch, evaluation: Evaluation) -> tuple[Figures, Gradients]:
        loss, d_values = self.value_term(batch, evaluation.values, 1.0)
        return {"loss": loss}, (d_values, evaluation.log_prob, 0.0)


@dataclass
class A2cLoss(ValueLoss):
    """The policy gradient, the critic's squared error and an entropy bonus."""

    normalize_advantage: bool
    ent_coef: float
    vf_coef: float

    def policy_term(
        self, batch: Minibatch, log_prob: np.ndarray, advantages: np.ndarray
    ) -> tuple[float, np.ndarray, Figures]:
        """The policy's loss, its gradient, and the figures to log."""
        loss = -float(advantages.dot(log_prob)) / len(log_prob)
        return loss, advantages * (-1 / len(log_prob)), {"policy_loss": loss}

    def __call__(self, batch: Minibatch, evaluation: Evaluation) -> tuple[Figures, Gradients]:
        values, log_prob, entropy, _ = evaluation
        n_rows, advantages = len(values), batch.advantages
        if self.normalize_advantage and n_rows > 1:  # A single row has no standard deviation.
            advantages = advantages - float(_total(advantages)) / n_rows
            advantages /= math.sqrt(float(advantages.dot(advantages)) / (n_rows - 1)) + 1e-8
        policy_loss, d_log_prob, figures = self.policy_term(batch, log_prob, advantages)
        value_loss, d_values = self.value_term(batch, values, self.vf_coef)
        if entropy is None:
            entropy = -float(_total(log_prob)) / n_rows
            d_log_prob += self.ent_coef / n_rows
        loss = policy_loss - self.ent_coef * entropy + self.vf_coef * value_loss
        figures.update(value_loss=value_loss, entropy_loss=-entropy, loss=loss)
        return figures, (d_values, d_log_prob, -self.ent_coef)


@dataclass
class PpoLoss(A2cLoss):
    """The clipped objective, with the schedules resolved for one call of ``train``."""

    target_kl: float | None
    clip_range: float
    clip_range_vf: float | None = None

    def stops(self, figures: Figures) -> bool:
        return self.target_kl is not None and figures["approx_kl"] > 1.5 * self.target_kl

    def policy_term(
        self, batch: Minibatch, log_prob: np.ndarray, advantages: np.ndarray
    ) -> tuple[float, np.ndarray, Figures]:
        n_rows, log_ratio = len(log_prob), log_prob - batch.old_log_prob
        ratio = np.exp(log_ratio)
        bounded = np.minimum(np.maximum(ratio, 1 - self.clip_range), 1 + self.clip_range)
        unclipped = advantages * ratio
        surrogate = np.minimum(unclipped, advantages * bounded)
        d_log_prob = surrogate * (-1 / n_rows)
        d_log_prob[surrogate != unclipped] = 0
        loss = -float(_total(surrogate)) / n_rows
        approx_kl, clipped = float(_total(ratio - 1 - log_ratio)) / n_rows, np.count_nonzero(bounded != ratio) / n_rows
        return loss, d_log_prob, {"policy_gradient_loss": loss, "approx_kl": approx_kl, "clip_fraction": clipped}

    def value_term(self, batch: Minibatch, values: np.ndarray, weight: float) -> tuple[float, np.ndarray]:
        if self.clip_range_vf is None:
            return super().value_term(batch, values, weight)
        change = values - batch.old_values
        allowed = np.minimum(np.maximum(change, -self.clip_range_vf), self.clip_range_vf)
        loss, d_values = super().value_term(batch, batch.old_values + allowed, weight)
        return loss, d_values * (allowed == change)
