"""The gradient steps of DQN and QRDQN."""

import numpy as np
from sb3_contrib import QRDQN
from stable_baselines3 import DQN

from sb3_shapefix.kernel.dense import ONE
from sb3_shapefix.kernel.q_networks import QNetwork
from sb3_shapefix.kernel.translate import Translator
from sb3_shapefix.training.losses.quantile_huber import quantile_huber
from sb3_shapefix.training.off_policy.learner import OffPolicyLearner, Transitions
from sb3_shapefix.type_aliases import Figures

_MINUS_ONE = -ONE


class DqnLearner(OffPolicyLearner[DQN | QRDQN]):
    """Moves the value of the action taken towards the reward plus the target network's best next value."""

    def __init__(self, translator: Translator, model: DQN | QRDQN) -> None:
        super().__init__(translator, model)
        name = "quantile_net" if isinstance(model, QRDQN) else "q_net"
        self.network, self.target = self._network(QNetwork, name), self._network(QNetwork, f"{name}_target")
        translator.fingerprint.watch_item(vars(model.policy), "optimizer")
        self.optimizer = self._optimizer(model.policy.optimizer, self.network.weights)

    def loss(self, values: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        """The mean Huber loss and its gradient. Both arrays are ``(n_rows, n_quantiles)``."""
        error = values - targets
        slope = np.minimum(np.maximum(error, _MINUS_ONE), ONE)
        return float(np.vdot(slope, error) - 0.5 * np.vdot(slope, slope)) / len(error), slope / len(error)

    def update(self, model: DQN | QRDQN, batch: Transitions, gradient_step: int) -> Figures:
        rows = np.arange(len(batch.actions))
        shape = len(rows), self.network.n_quantiles, -1
        next_values = self.target.mlp.forward(batch.next_features)[-1]
        best = next_values.reshape(shape)[rows, :, self.target.greedy(next_values)]

        trace, taken = self.network.mlp.forward(batch.features), np.s_[rows, :, batch.actions[:, 0].astype(np.intp)]
        loss, d_taken = self.loss(trace[-1].reshape(shape)[taken], batch.rewards + batch.discounts * best)
        d_values = np.zeros(trace[-1].shape, np.float32)
        d_values.reshape(shape)[taken] = d_taken
        self.network.mlp.backward(trace, d_values, to_input=False)
        self.optimizer.step(model.max_grad_norm)
        return {"loss": loss}


class QrdqnLearner(DqnLearner):
    """The same, for the quantiles of the return."""

    def loss(self, values: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        loss, grad = quantile_huber(values[None], np.sort(targets))
        return loss / targets.size, grad[0] / targets.size
