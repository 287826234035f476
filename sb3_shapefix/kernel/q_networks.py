"""The action-value networks of the off-policy algorithms, in NumPy."""

import numpy as np
from sb3_contrib.qrdqn.policies import QuantileNetwork
from sb3_contrib.tqc.policies import Critic as QuantileCritic
from stable_baselines3.common.policies import BaseModel, ContinuousCritic
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.dqn.policies import QNetwork as UpstreamQNetwork

from sb3_shapefix.kernel.dense import Dense, Weight
from sb3_shapefix.kernel.finite import finite
from sb3_shapefix.kernel.products import sum_rows
from sb3_shapefix.kernel.translate import Translator
from sb3_shapefix.type_aliases import Observation


class Network:
    """One of a policy's networks. Subclasses translate their layers after this constructor."""

    #: Set by the learner that trains the network
    weights: list[Weight]

    def __init__(self, translator: Translator, module: BaseModel, base: type, *methods: str) -> None:
        translator.require_default(module, base, "extract_features", *methods)
        translator.require(module.features_extractor, f"{translator.name(module)}, which has no extractor")
        self.module, self.features = module, translator.features(module, module.get_submodule("features_extractor"))
        #: Networks with the same description compute the same features
        self.features_description = repr(module.features_extractor), module.normalize_images


class QNetwork(Network):
    """The network of DQN, or that of QRDQN, which has ``n_quantiles`` values for each action."""

    def __init__(self, translator: Translator, module: BaseModel) -> None:
        base = QuantileNetwork if isinstance(module, QuantileNetwork) else UpstreamQNetwork
        super().__init__(translator, module, base, "_predict")
        self.n_quantiles = module.n_quantiles if isinstance(module, QuantileNetwork) else 1
        self.mlp = translator.mlp(module.get_submodule("quantile_net" if base is QuantileNetwork else "q_net"))

    def greedy(self, out: np.ndarray) -> np.ndarray:
        """The best action for each row of the network's output."""
        if self.n_quantiles > 1:
            # (n_rows, n_quantiles * n_actions) -> (n_rows, n_actions)
            by_quantile = out.reshape(len(out), self.n_quantiles, -1)
            out = sum_rows(by_quantile[0])[None] if len(out) == 1 else np.einsum("rqa->ra", by_quantile)
        return out.argmax(1)

    def act(self, observation: Observation, deterministic: bool) -> np.ndarray:
        return self.greedy(finite(self.mlp.forward(self.features(observation))[-1]))


class Critics(Network):
    """The critics of SAC, TD3 or TQC. Each maps features and an action to one value, or to its quantiles."""

    def __init__(self, translator: Translator, module: ContinuousCritic) -> None:
        if isinstance(module, QuantileCritic):
            super().__init__(translator, module, QuantileCritic)
        else:
            super().__init__(translator, module, ContinuousCritic, "q1_forward")
        translator.fingerprint.watch_size(module.q_networks)
        for index in range(len(module.q_networks)):
            translator.fingerprint.watch_item(module.q_networks, index)
        self.mlps = [translator.mlp(q_network) for q_network in module.q_networks]
        self._n_action_columns = get_action_dim(module.action_space)
        for mlp in self.mlps:
            if isinstance(first := mlp.layers[0], Dense):
                first.differentiated_columns = first.weight.data[:, -self._n_action_columns :]

    def forward(self, features: np.ndarray, actions: np.ndarray, count: int | None = None) -> tuple[np.ndarray, list]:
        """
        Return the values, of shape ``(n_critics, n_rows, n_quantiles)``, and each critic's trace.

        :param count: How many critics to run; by default, all
        """
        inputs = np.concatenate([features, actions], axis=1)
        traces = [mlp.forward(inputs) for mlp in self.mlps[:count]]
        return np.array([trace[-1] for trace in traces]), traces

    def backward(self, traces: list, d_values: np.ndarray) -> None:
        """Write the gradients of the weights."""
        for mlp, trace, grad in zip(self.mlps, traces, d_values, strict=True):
            mlp.backward(trace, grad, to_input=False)

    def action_gradient(self, traces: list, d_values: np.ndarray) -> np.ndarray:
        """The gradient of the actions, which are the last columns of the input."""
        d_actions = np.zeros((d_values.shape[1], self._n_action_columns), np.float32)
        for mlp, trace, grad in zip(self.mlps, traces, d_values, strict=False):
            d_actions += mlp.backward(trace, grad, to_input=True, to_weights=False)[:, -self._n_action_columns :]
        return d_actions
