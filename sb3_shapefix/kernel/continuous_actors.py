"""The actors of TD3, SAC, TQC and CrossQ in NumPy. Their actions span -1..1."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from sb3_contrib.crossq import policies as crossq
from sb3_contrib.tqc import policies as tqc
from stable_baselines3.common.distributions import (
    SquashedDiagGaussianDistribution,
    StateDependentNoiseDistribution,
    TanhBijector,
)
from stable_baselines3.sac import policies as sac
from stable_baselines3.td3 import policies as td3

from sb3_shapefix.kernel.dense import ONE
from sb3_shapefix.kernel.finite import finite
from sb3_shapefix.kernel.heads import LOG_SQRT_2PI
from sb3_shapefix.kernel.noise import draw, state_dependent_noise
from sb3_shapefix.kernel.products import matmul, sum_rows
from sb3_shapefix.kernel.q_networks import Network
from sb3_shapefix.kernel.translate import Translator
from sb3_shapefix.type_aliases import Observation

_ALMOST_ONE = ONE - np.finfo(np.float32).eps
_DISTRIBUTION = ("proba_distribution", "actions_from_params", "log_prob_from_params", "sample", "mode", "log_prob")

#: Takes the gradients of the first rows' actions and of each of their log-probabilities, and writes the weights'
Backward = Callable[[np.ndarray, float], None]


class DeterministicActor(Network):
    def __init__(self, translator: Translator, module: td3.Actor) -> None:
        super().__init__(translator, module, td3.Actor, "_predict")
        self.mlp = translator.mlp(module.mu)

    def act(self, observation: Observation, deterministic: bool) -> np.ndarray:
        return finite(self.mlp.forward(self.features(observation))[-1])


class GaussianActor(Network, ABC):
    """What the two stochastic actors share: a trunk, and a mean that is squashed by tanh once noise is added."""

    #: The arguments that ``action_dist.proba_distribution`` would have got for the last random action
    last_distribution: tuple[np.ndarray, ...] = ()

    def __init__(self, translator: Translator, module: sac.Actor) -> None:
        self._library: Any = next((library for library in (tqc, crossq) if isinstance(module, library.Actor)), sac)
        methods = "_predict", "get_action_dist_params", "action_log_prob"
        super().__init__(translator, module, self._library.Actor, *methods)
        self.action_dist: Any = module.action_dist
        self._trunk, self._mean = translator.mlp(module.latent_pi), translator.mlp(module.mu)

    def act(self, observation: Observation, deterministic: bool) -> np.ndarray:
        latent = self._trunk.forward(self.features(observation))[-1]
        mean = self._mean.forward(latent)[-1]
        return np.tanh(finite(mean if deterministic else mean + self._exploration_noise(mean, latent)))

    @abstractmethod
    def _exploration_noise(self, mean: np.ndarray, latent: np.ndarray) -> np.ndarray:
        """Draw it, and set ``last_distribution``."""

    @abstractmethod
    def sample(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray, Backward]:
        """
        Draw actions for an update. Return them, their log-probabilities as a column, and the way back.

        :param features: Those of a batch's observations, then those of its next observations, which get no gradient
        """

    def _backward(self, trunk: list, mean: list, d_mean: np.ndarray, d_latent: np.ndarray) -> None:
        """:param d_latent: What reaches the trunk's output through the noise"""
        d_latent += self._mean.backward(_first_half(mean), d_mean, to_input=True)
        self._trunk.backward(_first_half(trunk), d_latent, to_input=False)


def _first_half(trace: list[np.ndarray]) -> list[np.ndarray]:
    half = len(trace[0]) // 2
    return [array[:half] for array in trace]


def _squash(sample: np.ndarray) -> np.ndarray:
    """With torch's tanh. Near -1 and 1 a log-probability depends on its last bit, which NumPy's rounds otherwise."""
    return th.from_numpy(finite(sample)).tanh_().numpy()


def _log_prob(z: np.ndarray, log_std: np.ndarray, slope: np.ndarray) -> np.ndarray:
    """:param slope: That of the tanh, plus the distribution's epsilon"""
    return (sum_rows((-0.5 * z * z - log_std - np.log(slope)).T) - z.shape[1] * float(LOG_SQRT_2PI))[:, None]


class DiagonalGaussianActor(GaussianActor):
    """The default, in which a second head gives the standard deviation."""

    def __init__(self, translator: Translator, module: sac.Actor) -> None:
        super().__init__(translator, module)
        translator.require_default(module.action_dist, SquashedDiagGaussianDistribution, *_DISTRIBUTION)
        self._log_std, self._epsilon = translator.mlp(module.get_submodule("log_std")), module.action_dist.epsilon

    def _clamp(self, log_std: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(log_std, self._library.LOG_STD_MIN), self._library.LOG_STD_MAX)

    def _exploration_noise(self, mean: np.ndarray, latent: np.ndarray) -> np.ndarray:
        log_std = self._clamp(self._log_std.forward(latent)[-1])
        self.last_distribution = mean, log_std
        return np.exp(log_std) * draw(th.Tensor.normal_, mean.shape)

    def sample(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray, Backward]:
        trunk, n = self._trunk.forward(features), len(features) // 2
        mean, raw_log_std = self._mean.forward(trunk[-1]), self._log_std.forward(trunk[-1])
        log_std = self._clamp(raw_log_std[-1])
        z = np.concatenate([draw(th.Tensor.normal_, (n, log_std.shape[1])) for _ in range(2)])
        noise = np.exp(log_std) * z
        actions = _squash(mean[-1] + noise)
        slope = ONE - actions * actions
        padded_slope = slope + self._epsilon

        def backward(d_actions: np.ndarray, d_log_prob: float) -> None:
            d_sample = (d_actions + 2 * d_log_prob * actions[:n] / padded_slope[:n]) * slope[:n]
            d_log_std = (d_sample * noise[:n] - d_log_prob) * (log_std[:n] == raw_log_std[-1][:n])
            self._backward(trunk, mean, d_sample, self._log_std.backward(_first_half(raw_log_std), d_log_std, True))

        return actions, _log_prob(z, log_std, padded_slope), backward


class StateDependentActor(GaussianActor):
    """gSDE: the noise is the trunk's output times a matrix, which the actor's own ``reset_noise`` draws."""

    def __init__(self, translator: Translator, module: sac.Actor) -> None:
        super().__init__(translator, module)
        distribution: StateDependentNoiseDistribution = module.action_dist
        methods = (*_DISTRIBUTION, "get_std", "get_noise", "sample_weights")
        translator.require_default(distribution, StateDependentNoiseDistribution, *methods)
        translator.require_default(distribution.bijector, TanhBijector, "forward", "inverse", "log_prob_correction")
        translator.require_default(module, self._library.Actor, "reset_noise")
        translator.require(distribution.full_std and distribution.learn_features, "gSDE with full_std=False")
        translator.require(not distribution.use_expln, "gSDE with use_expln=True")
        self._log_std, self._distribution = translator.weight(module, "log_std"), vars(distribution)
        self._reset_noise = module.reset_noise

    def _exploration_noise(self, mean: np.ndarray, latent: np.ndarray) -> np.ndarray:
        self.last_distribution = mean, self._log_std.data.copy(), latent
        return state_dependent_noise(latent, self._distribution)

    def sample(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray, Backward]:
        self._reset_noise()
        trunk, n = self._trunk.forward(features), len(features) // 2
        latent, matrix = trunk[-1], self._distribution["exploration_mat"].detach().numpy()
        mean, variances = self._mean.forward(latent), np.exp(2 * self._log_std.data)
        std = np.sqrt(matmul(latent * latent, variances) + self._distribution["epsilon"])
        actions = _squash(mean[-1] + matmul(latent, matrix))
        # Upstream recovers the sample from the action, which it first keeps away from -1 and 1.
        inside = np.minimum(np.maximum(actions, -_ALMOST_ONE), _ALMOST_ONE)
        z = (np.arctanh(inside) - mean[-1]) / std
        slope = ONE - inside * inside
        padded_slope = slope + self._distribution["epsilon"]

        def backward(d_actions: np.ndarray, d_log_prob: float) -> None:
            pull = d_log_prob * z[:n] / std[:n]
            d_recovered = 2 * d_log_prob * inside[:n] * slope[:n] / padded_slope[:n] - pull
            d_sample = d_actions * (ONE - actions[:n] ** 2) + d_recovered * (inside[:n] == actions[:n])
            d_variance = (pull * z[:n] - d_log_prob / std[:n]) / std[:n]  # twice over, as each use has a square
            self._log_std.grad[:] = matmul(latent[:n].T, d_sample) * matrix
            self._log_std.grad += matmul((latent[:n] ** 2).T, d_variance) * variances
            d_latent = matmul(d_sample, matrix.T) + latent[:n] * matmul(d_variance, variances.T)
            self._backward(trunk, mean, d_sample + pull, d_latent)

        return actions, _log_prob(z, np.log(std), padded_slope), backward


def gaussian_actor(translator: Translator, module: sac.Actor) -> GaussianActor:
    return (StateDependentActor if getattr(module, "use_sde", False) else DiagonalGaussianActor)(translator, module)
