"""PPO's clipped objective and its gradient, whatever network is behind it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sb3_shapefix.training.on_policy.minibatches import Minibatch


class Losses(NamedTuple):
    """The figures of one minibatch, under the names that they are logged by."""

    loss: float
    policy_gradient_loss: float
    value_loss: float
    entropy_loss: float
    approx_kl: float
    clip_fraction: float


@dataclass(frozen=True)
class Objective:
    """The settings of one call of ``train``, with its schedules resolved."""

    clip_range: float
    clip_range_vf: float | None
    normalize_advantage: bool
    ent_coef: float
    vf_coef: float

    def __call__(
        self, batch: Minibatch, values: np.ndarray, log_prob: np.ndarray, entropy: float | None
    ) -> tuple[Losses, tuple[np.ndarray, np.ndarray, float]]:
        """
        :param values: ``(n_rows,)``
        :param log_prob: ``(n_rows,)``
        :param entropy: The mean entropy, or None to estimate it from ``log_prob``
        :return: The losses, and the gradients of their total for ``values``, ``log_prob`` and ``entropy``
        """
        n_rows, total = len(values), np.add.reduce
        advantages = batch.advantages
        if self.normalize_advantage and n_rows > 1:
            advantages = advantages - float(total(advantages)) / n_rows
            advantages /= math.sqrt(float(advantages.dot(advantages)) / (n_rows - 1)) + 1e-8

        log_ratio = log_prob - batch.old_log_prob
        ratio = np.exp(log_ratio)
        bounded = np.minimum(np.maximum(ratio, 1 - self.clip_range), 1 + self.clip_range)
        unclipped = advantages * ratio
        surrogate = np.minimum(unclipped, advantages * bounded)
        d_log_prob = surrogate * (-1 / n_rows)
        d_log_prob[surrogate != unclipped] = 0

        if self.clip_range_vf is None:
            error = values - batch.returns
            d_values = error * (2 * self.vf_coef / n_rows)
        else:
            change = values - batch.old_values
            allowed = np.minimum(np.maximum(change, -self.clip_range_vf), self.clip_range_vf)
            error = batch.old_values + allowed - batch.returns
            d_values = error * (2 * self.vf_coef / n_rows) * (allowed == change)

        if entropy is None:
            entropy = -float(total(log_prob)) / n_rows
            d_log_prob += self.ent_coef / n_rows

        policy_loss, value_loss = -float(total(surrogate)) / n_rows, float(error.dot(error)) / n_rows
        losses = Losses(
            policy_loss - self.ent_coef * entropy + self.vf_coef * value_loss,
            policy_loss,
            value_loss,
            -entropy,
            float(total(ratio - 1 - log_ratio)) / n_rows,
            np.count_nonzero(bounded != ratio) / n_rows,
        )
        return losses, (d_values, d_log_prob, -self.ent_coef)
