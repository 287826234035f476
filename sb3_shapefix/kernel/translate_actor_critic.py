"""Build the kernel of an actor-critic policy, if it reproduces every part of that policy."""

from typing import cast

from sb3_contrib.common.maskable import distributions as maskable
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common import distributions
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

from sb3_shapefix.kernel import heads
from sb3_shapefix.kernel.actor_critic import ActorCritic
from sb3_shapefix.kernel.lstm import Lstm, LstmLayer
from sb3_shapefix.kernel.one_of import OneOf
from sb3_shapefix.kernel.translate import Translator, Unsupported
from sb3_shapefix.networks import masking
from sb3_shapefix.networks.maskable_policies import MaskableMixedPolicy, MaskableRecurrentPolicy
from sb3_shapefix.networks.mixed import MixedDistribution
from sb3_shapefix.networks.sequences import is_plain
from sb3_shapefix.overrides import runs_library_code

#: What only ``predict`` goes through
PREDICT_METHODS = ("predict", "_predict", "get_distribution", "obs_to_tensor", "set_training_mode", "train")
_POLICY_METHODS = ("evaluate_actions", "predict_values", "extract_features", "_get_action_dist_from_latent")
_DISTRIBUTION_METHODS = ("proba_distribution", "get_actions", "sample", "mode", "log_prob", "entropy")
_POLICIES = (MaskableRecurrentPolicy, RecurrentActorCriticPolicy, MaskableMixedPolicy, MaskableActorCriticPolicy)


def _lstm(translator: Translator, module: nn.LSTM) -> Lstm:
    translator.require_default(module, nn.LSTM)
    translator.require(is_plain(module) and module.bias, f"the lstm_kwargs of {translator.name(module)}")
    names, depths = ("weight_ih", "weight_hh", "bias_ih", "bias_hh"), range(module.num_layers)
    return [LstmLayer(*(translator.weight(module, f"{name}_l{depth}") for name in names)) for depth in depths]


def _head(translator: Translator, policy: ActorCriticPolicy) -> heads.Head:
    distribution = policy.action_dist
    masked = isinstance(distribution, masking.Masking | maskable.MaskableDistribution)
    categorical = heads.MaskedCategorical() if masked else heads.Categorical()

    def require(*methods: str) -> None:
        methods += (*_DISTRIBUTION_METHODS, *["apply_masking"] * masked)
        translator.require_default(distribution, distribution.__class__, *methods)
        translator.require(runs_library_code(distribution, *methods), "a custom method on action_dist")

    match distribution:
        case distributions.SquashedDiagGaussianDistribution():
            pass  # It would match its base class below.
        case distributions.CategoricalDistribution() | maskable.MaskableCategoricalDistribution():
            require()
            return categorical
        case distributions.MultiCategoricalDistribution() | maskable.MaskableMultiCategoricalDistribution():
            require()
            return heads.Joint([(categorical, int(count), 1) for count in distribution.action_dims])
        case distributions.BernoulliDistribution():
            require()
            return heads.Bernoulli()
        case MixedDistribution(n_continuous=width, nvec=counts):
            require()
            log_std = translator.weight(policy, "log_std")
            if distribution.conditions:
                return OneOf(log_std, categorical, counts, distribution.conditions)
            return heads.Joint(
                [(heads.Gaussian(log_std), width, width), *((categorical, count, 1) for count in counts)]
            )
        case distributions.DiagGaussianDistribution(action_dim=width):
            require()
            log_std = translator.weight(policy, "log_std")
            translator.require(log_std.data.shape == (width,), "the shape of log_std")
            return heads.Gaussian(log_std)
        case distributions.StateDependentNoiseDistribution():
            require("get_std", "get_noise")
            varied = distribution.use_expln or distribution.learn_features or distribution.bijector
            translator.require(distribution.full_std and not varied, "gSDE's full_std, use_expln or squash_output")
            return heads.StateDependentGaussian(translator.weight(policy, "log_std"), distribution)
    raise Unsupported(f"the {type(distribution).__name__} at action_dist")


def translate_actor_critic(translator: Translator) -> ActorCritic:
    """:raises Unsupported: If only the policy's own torch code can be trusted"""
    policy = cast(ActorCriticPolicy, translator.policy)
    base = next((base for base in _POLICIES if isinstance(policy, base)), ActorCriticPolicy)
    translator.require_default(policy, base, *_POLICY_METHODS)
    # Some of these reach the next class's through `super()`, where a mixin could stand.
    translator.fingerprint.watch_method(BaseModel, "extract_features")
    translator.require(runs_library_code(policy, "forward", *_POLICY_METHODS), "a custom method on the policy")
    for name in PREDICT_METHODS:
        translator.fingerprint.watch_method(type(policy), name)

    extractor, mlp_extractor = policy.features_extractor, policy.mlp_extractor
    features = translator.features(policy, extractor)
    for other in {policy.pi_features_extractor, policy.vf_features_extractor} - {extractor}:
        translator.features(policy, other)
        translator.require(repr(other) == repr(extractor), "features extractors that differ")
    translator.require_default(mlp_extractor, MlpExtractor, "forward_actor", "forward_critic")
    translator.require_default(policy.action_net, nn.Linear)  # gSDE reads the input of the actor's last layer.

    lstms, shared_lstm = [], False
    critic: list[nn.Module] = [mlp_extractor.value_net, policy.value_net]
    if isinstance(policy, RecurrentActorCriticPolicy):
        translator.require_default(policy, base, "_process_sequence")
        lstms = [_lstm(translator, lstm) for lstm in (policy.lstm_actor, policy.lstm_critic) if lstm is not None]
        translator.require(len({tuple(layer.size for layer in lstm) for lstm in lstms}) == 1, "LSTMs of two sizes")
        shared_lstm = len(lstms) == 1 and policy.shared_lstm
        if len(lstms) == 1 and not shared_lstm:
            critic.insert(0, cast(nn.Module, policy.critic))
    actor, head = translator.mlp(mlp_extractor.policy_net, policy.action_net), _head(translator, policy)
    default_predict = runs_library_code(policy, *PREDICT_METHODS)
    return ActorCritic(features, actor, translator.mlp(*critic), head, lstms, shared_lstm, default_predict)
