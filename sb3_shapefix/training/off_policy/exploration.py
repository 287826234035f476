"""How an off-policy algorithm chooses actions: its policy's own, random ones, and noise on top."""

import math
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.crossq.policies import CrossQPolicy
from sb3_contrib.qrdqn.policies import QRDQNPolicy, QuantileNetwork
from sb3_contrib.tqc.policies import TQCPolicy
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.dqn.policies import QNetwork as UpstreamQNetwork
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy

from sb3_shapefix.errors import InputError, ShapefixWarning
from sb3_shapefix.kernel.continuous_actors import DeterministicActor, GaussianActor, gaussian_actor
from sb3_shapefix.kernel.finite import NonFinite, finite
from sb3_shapefix.kernel.q_networks import QNetwork
from sb3_shapefix.kernel.translate import KernelCache, Translator
from sb3_shapefix.overrides import is_library_function, uses_default_methods
from sb3_shapefix.training.callback_views import DeferredDistribution
from sb3_shapefix.training.divergence import diverged, is_non_finite
from sb3_shapefix.type_aliases import Observation

State = tuple[np.ndarray, ...] | None

_PREDICT = ("predict", "_predict", "obs_to_tensor", "set_training_mode")
# For each class of policy: the network that acts, and its translation
_ACTORS: dict[type, tuple[str, Callable[[Translator, Any], GaussianActor | DeterministicActor | QNetwork]]] = {
    SACPolicy: ("actor", gaussian_actor),
    TQCPolicy: ("actor", gaussian_actor),
    CrossQPolicy: ("actor", gaussian_actor),
    TD3Policy: ("actor", DeterministicActor),
    DQNPolicy: ("q_net", QNetwork),
    QRDQNPolicy: ("quantile_net", QNetwork),
}


class KernelPolicy:
    """``policy.predict`` in the kernel."""

    def __init__(self, translator: Translator) -> None:
        policy: Any = translator.policy
        translator.only_acts = True
        base = next((base for base in _ACTORS if isinstance(policy, base)), SACPolicy)
        translator.require_default(policy, base, *_PREDICT, "unscale_action")
        name, translate = _ACTORS[base]
        self.network, self._bounds = translate(translator, getattr(policy, name)), None
        if isinstance(space := policy.action_space, spaces.Box):
            translator.fingerprint.watch_item(vars(policy), "_squash_output")
            translator.require(policy.squash_output, "a policy without squash_output")
            radius = (space.high - space.low).reshape(1, -1) / 2
            self._bounds = space.low.reshape(1, -1) + radius, radius, space.shape
        self._distribution: DeferredDistribution | None = None

    def show_distribution(self) -> None:
        """Let a callback find the distribution of the last action in ``actor.action_dist``."""
        actor = self.network
        if isinstance(actor, GaussianActor) and (arrays := actor.last_distribution):
            actor.last_distribution = ()
            self._distribution = self._distribution or DeferredDistribution(actor.action_dist)
            self._distribution.defer(lambda: actor.action_dist.proba_distribution(*map(th.from_numpy, arrays)))

    @np.errstate(all="ignore")  # The result is checked instead.
    def act(self, observation: Observation, deterministic: bool) -> np.ndarray:
        """A batch of actions, for one observation too."""
        actions = self.network.act(observation, deterministic)
        if self._bounds is None:
            return actions
        centre, radius, shape = self._bounds
        actions = actions * radius + centre
        return actions if len(shape) == 1 else actions.reshape(-1, *shape)


def _greedy_on_torch(policy: BasePolicy, observation: Observation) -> np.ndarray | None:
    """The best actions of a value-based policy, or None for any other. Upstream's would take NaN for the best."""
    for base, network_class in (DQNPolicy, UpstreamQNetwork), (QRDQNPolicy, QuantileNetwork):
        if uses_default_methods(policy, base, *_PREDICT):
            network = policy.get_submodule(_ACTORS[base][0])
            if uses_default_methods(network, network_class, "_predict"):
                policy.set_training_mode(False)
                with th.no_grad():
                    values = network(policy.obs_to_tensor(observation)[0])
                values = (values.mean(1) if base is QRDQNPolicy else values).numpy(force=True)
                finite(values.max(1))  # A network may rule the other actions out with minus infinity.
                return values.argmax(1)
    return None


class ExplorationMixin(OffPolicyAlgorithm):
    """Works in the spaces that the networks see."""

    _actor_cache: KernelCache[KernelPolicy]
    #: Whether the algorithm takes a random action with the probability ``exploration_rate``
    _epsilon_greedy: ClassVar[bool] = False
    exploration_rate: float

    if TYPE_CHECKING:

        @property
        def native_action_space(self) -> spaces.Space: ...

    def predict(
        self,
        observation: Observation,
        state: State = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, State]:
        """Upstream's ``predict``, but the actions may keep a batch axis of length 1."""
        policy = self.policy
        try:
            if not is_library_function(super().predict):  # A further base class has its own.
                return super().predict(observation, state, episode_start, deterministic)
            if not deterministic and self._epsilon_greedy and np.random.rand() < self.exploration_rate:
                column = next(iter(observation.values())) if isinstance(observation, dict) else observation
                return self._random_actions(len(column) if policy.is_vectorized_observation(observation) else 1), state
            if actor := self._actor_cache.get(policy, KernelPolicy):
                return actor.act(observation, deterministic), state
            if (greedy := _greedy_on_torch(policy, observation)) is not None:
                return greedy, state
            actions, state = policy.predict(observation, state, episode_start, deterministic)
            return finite(actions), state
        except (NonFinite, ValueError) as error:
            if not is_non_finite(error):
                raise
            raise diverged(self, "predict", error, {"the observation": observation}, {}) from error

    def _random_actions(self, count: int) -> np.ndarray:
        return np.array([self.action_space.sample() for _ in range(count)])

    def _policy_actions(self, observation: Observation) -> np.ndarray:
        """What the model explores with, for a batch from the env."""
        return ExplorationMixin.predict(self, observation)[0]

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the actions for the env, and for the replay buffer, where continuous ones span -1..1."""
        if not is_library_function(super()._sample_action):
            return super()._sample_action(learning_starts, action_noise, n_envs)
        if self.num_timesteps < learning_starts and not (self.use_sde and self.use_sde_at_warmup):
            actions = self._random_actions(n_envs)
        else:
            assert self._last_obs is not None, "learn() resets the env first"
            actions = self._policy_actions(self._last_obs)
        if not isinstance(self.action_space, spaces.Box):
            return actions, actions
        scaled = self.policy.scale_action(actions)
        if action_noise is not None:
            scaled = np.minimum(np.maximum(scaled + self._shaped_noise(action_noise, n_envs), -1), 1)
        return self.policy.unscale_action(scaled), scaled

    def _shaped_noise(self, action_noise: ActionNoise, n_envs: int) -> np.ndarray:
        noise, shape = np.asarray(action_noise()), self.action_space.shape or ()
        given, flat = noise.shape[1:] if n_envs > 1 else noise.shape, (math.prod(shape),)
        native = self.native_action_space
        full = native.shape if isinstance(native, spaces.Box) else flat
        if noise.size == n_envs and len(full) == 1 < flat[0] and isinstance(native, spaces.Box):
            # Upstream's own tests do this, so it goes on working, with the same numbers.
            advice = f"action_noise gives one number, so all entries of an action move together. Give it shape {flat}."
            warnings.warn(advice, ShapefixWarning, stacklevel=1)
            return noise.reshape(n_envs, 1)
        if noise.size != n_envs * flat[0] or (flat != (1,) and given not in (flat, full, (1, *flat), (1, *full))):
            raise InputError(
                f"action_noise() returned shape {given}, but an action has shape {full}. Give the noise a mean and a "
                f"sigma of shape {flat}, so that each entry is explored on its own."
            )
        return noise.reshape(n_envs, *shape)
