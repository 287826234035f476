"""Build the NumPy kernel of a policy, but only if every part of it is one that the kernel reproduces."""

from typing import Any

import torch as th
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common import distributions
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor
from torch import nn

from sb3_shapefix.kernel import features, heads
from sb3_shapefix.kernel.actor_critic import Kernel
from sb3_shapefix.kernel.dense import ACTIVATIONS, Dense, Mlp, Weight
from sb3_shapefix.kernel.lstm import Lstm, LstmLayer
from sb3_shapefix.networks.extractors import FittedCombinedExtractor
from sb3_shapefix.networks.mixed import MixedDistribution
from sb3_shapefix.networks.sequences import is_plain
from sb3_shapefix.overrides import hook_tables, uses_default_methods

_CALL = ("__call__", "forward")
_POLICY = (*_CALL, "evaluate_actions", "predict_values", "extract_features", "_get_action_dist_from_latent")
_PREDICT = ("predict", "_predict", "get_distribution", "obs_to_tensor", "set_training_mode", "train")
_DISTRIBUTION = ("proba_distribution", "get_actions", "sample", "mode", "log_prob", "entropy")


class _Unlisted(Exception):
    """A part of the policy is not on the list."""


def _require(condition: Any) -> None:
    if not condition:
        raise _Unlisted


def _stock_class(policy: Any) -> type:
    return RecurrentActorCriticPolicy if isinstance(policy, RecurrentActorCriticPolicy) else ActorCriticPolicy


def _features(policy: Any, extractor: Any) -> features.Features:
    space, keys = policy.observation_space, None
    if uses_default_methods(extractor, CombinedExtractor, *_CALL):
        keys, layers = list(extractor.extractors), list(extractor.extractors.values())
    elif uses_default_methods(extractor, FittedCombinedExtractor, *_CALL):
        keys, layers = list(extractor.keys), list(extractor.extractors)
    else:
        _require(uses_default_methods(extractor, FlattenExtractor, *_CALL))
        layers = [extractor.flatten]
    _require(
        all(
            uses_default_methods(layer, nn.Flatten, *_CALL) and (layer.start_dim, layer.end_dim) == (1, -1)
            for layer in layers
        )
    )
    _require(isinstance(space, spaces.Dict) == (keys is not None))
    if keys is None:
        return features.flatten(space, policy.normalize_images)
    return features.combine(space, keys, policy.normalize_images)


class _Builder:
    """Translates one policy part by part, and lists the parameters that it meets."""

    def __init__(self) -> None:
        self.weights: list[Weight] = []

    def weight(self, module: nn.Module, name: str) -> Weight:
        parameter: Any = module._parameters.get(name)
        _require(type(parameter) is nn.Parameter and parameter.is_cpu and parameter.dtype == th.float32)
        _require(parameter.layout == th.strided and parameter.is_contiguous())
        self.weights.append(Weight(parameter))
        return self.weights[-1]

    def mlp(self, *parts: Any) -> Mlp:
        layers: list[Dense] = []
        for part in parts:
            for module in part if uses_default_methods(part, nn.Sequential, *_CALL) else [part]:
                if uses_default_methods(module, nn.Linear, *_CALL):
                    layers.append(Dense(self.weight(module, "weight"), self.weight(module, "bias"), None))
                else:
                    kinds = [kind for kind in ACTIVATIONS if uses_default_methods(module, kind, *_CALL)]
                    _require(kinds and layers and not layers[-1].activation)
                    layers[-1].activation = ACTIVATIONS[kinds[0]]
        return Mlp(layers)

    def lstm(self, module: Any) -> Lstm:
        _require(is_plain(module) and uses_default_methods(module, nn.LSTM, *_CALL))
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        depths = range(module.num_layers)
        return [LstmLayer(*(self.weight(module, f"{name}_l{depth}") for name in names)) for depth in depths]

    def head(self, policy: Any) -> heads.Head:
        distribution = policy.action_dist

        def is_a(stock: type, *methods: str) -> bool:
            return uses_default_methods(distribution, stock, *_DISTRIBUTION, *methods)

        if is_a(distributions.CategoricalDistribution):
            return heads.Categorical()
        if is_a(distributions.MultiCategoricalDistribution):
            return heads.Joint([(heads.Categorical(), int(size), 1) for size in distribution.action_dims])
        if is_a(distributions.BernoulliDistribution):
            return heads.Bernoulli()
        if is_a(MixedDistribution):
            n_continuous = distribution.n_continuous
            gaussian = (heads.Gaussian(self.weight(policy, "log_std")), n_continuous, n_continuous)
            return heads.Joint([gaussian, *((heads.Categorical(), int(size), 1) for size in distribution.nvec)])
        log_std = self.weight(policy, "log_std")
        if is_a(distributions.DiagGaussianDistribution):
            _require(log_std.data.shape == (distribution.action_dim,))
            return heads.Gaussian(log_std)
        _require(is_a(distributions.StateDependentNoiseDistribution, "get_std", "get_noise") and distribution.full_std)
        _require(not (distribution.use_expln or distribution.learn_features or distribution.bijector))
        return heads.StateDependentGaussian(log_std, distribution)

    def kernel(self, policy: Any) -> Kernel:
        _require(uses_default_methods(policy, _stock_class(policy), *_POLICY) and not any(hook_tables(policy)))
        # Upstream reaches the next `extract_features` through `super()`, where a mixin could stand.
        _require(super(ActorCriticPolicy, policy).extract_features.__func__ is BaseModel.extract_features)  # type: ignore[misc]
        extractor, mlp_extractor = policy.features_extractor, policy.mlp_extractor
        flatten = _features(policy, extractor)
        for other in {policy.pi_features_extractor, policy.vf_features_extractor} - {extractor}:
            _features(policy, other)
            _require(type(other) is type(extractor) and repr(other) == repr(extractor))
        _require(uses_default_methods(mlp_extractor, MlpExtractor, *_CALL, "forward_actor", "forward_critic"))
        _require(uses_default_methods(policy.action_net, nn.Linear))  # gSDE reads the input of the actor's last layer.

        lstm_actor = lstm_critic = None
        shared_lstm, critic = False, [mlp_extractor.value_net, policy.value_net]
        if isinstance(policy, RecurrentActorCriticPolicy):
            _require(uses_default_methods(policy, RecurrentActorCriticPolicy, "_process_sequence"))
            lstm_actor = self.lstm(policy.lstm_actor)
            if policy.lstm_critic is not None:
                lstm_critic = self.lstm(policy.lstm_critic)
                _require([layer.size for layer in lstm_critic] == [layer.size for layer in lstm_actor])
            elif not (shared_lstm := policy.shared_lstm):
                critic.insert(0, policy.critic)
        actor = self.mlp(mlp_extractor.policy_net, policy.action_net)
        return Kernel(
            flatten, actor, self.mlp(*critic), self.head(policy), lstm_actor, lstm_critic, shared_lstm, self.weights
        )


def build_kernel(policy: Any) -> Kernel | None:
    """Return the kernel of ``policy`` as it is now, or None if only its own torch code can be trusted."""
    try:
        return _Builder().kernel(policy)
    except _Unlisted:
        return None


def predicts_as_upstream(policy: Any) -> bool:
    """Whether ``policy`` overrides nothing that only ``predict`` goes through."""
    return uses_default_methods(policy, _stock_class(policy), *_PREDICT)
