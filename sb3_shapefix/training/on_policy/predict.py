"""``predict`` for every on-policy algorithm, on observations that are in the policy's form already."""

from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_shapefix.kernel.finite import NonFinite, finite
from sb3_shapefix.kernel.translate_actor_critic import PREDICT_METHODS, translate_actor_critic
from sb3_shapefix.networks.inputs import PolicyInputs
from sb3_shapefix.networks.sequences import stand_in, unwrapped
from sb3_shapefix.overrides import is_library_function, runs_library_code
from sb3_shapefix.training.backend import KernelMixin
from sb3_shapefix.training.divergence import diverged, is_non_finite
from sb3_shapefix.training.on_policy import lstm_state
from sb3_shapefix.training.on_policy.actors import within_bounds
from sb3_shapefix.type_aliases import Observation

Prediction = tuple[np.ndarray, tuple[np.ndarray, ...] | None]


def _batch_shape(observation: Observation, space: spaces.Space) -> tuple[int, ...]:
    if isinstance(observation, dict):
        key = next(iter(observation))
        observation, space = observation[key], space[key]  # type: ignore[index]
    return observation.shape[: observation.ndim - len(space.shape or ())]


class PredictMixin(KernelMixin, OnPolicyAlgorithm):
    """Predicts in the kernel where it can, and checks the state of a recurrent policy."""

    _stateless_calls = 0

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_stateless_calls"]

    def _count_stateless(self, stateless: bool) -> None:
        """Warn once, at the second call in a row that drops the state."""
        if self._stateless_calls < 2:
            self._stateless_calls = self._stateless_calls + 1 if stateless else 0
            if self._stateless_calls == 2:
                lstm_state.warn_of_forgetting()

    if not TYPE_CHECKING:  # Only a maskable algorithm's public `predict` takes `action_masks`.

        def predict(self, *args: Any, **kwargs: Any) -> Prediction:
            # A user's class may stand between ours and upstream's.
            return (self._predict_encoded if is_library_function(super().predict) else super().predict)(*args, **kwargs)

    def _predict_encoded(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> Prediction:
        masks = {} if action_masks is None else {"action_masks": action_masks}
        policy, kernel = unwrapped(self.policy), self._actor_cache.get(self.policy, translate_actor_critic)
        batch_shape = _batch_shape(observation, policy.observation_space)
        if isinstance(policy, RecurrentActorCriticPolicy):
            stateless = state is None
            default = kernel.default_predict if kernel else runs_library_code(policy, *PREDICT_METHODS)
            if shape := policy.lstm_hidden_state_shape if default else lstm_state.shape_of(state):
                n_envs = batch_shape[0] if batch_shape else 1
                state = lstm_state.checked_state(state, (shape[0], n_envs, shape[2]))
                episode_start = lstm_state.checked_episode_start(episode_start, n_envs)
            self._count_stateless(stateless and not np.all(episode_start))
        try:
            if kernel is None or not kernel.default_predict:
                actions, state = stand_in(policy).predict(observation, state, episode_start, deterministic, **masks)
                return finite(actions), state
            if policy.training:
                policy.set_training_mode(False)
            inputs = PolicyInputs(observation, (state or (),), episode_start, action_masks)
            decision = kernel.decide(inputs, deterministic)
        except (NonFinite, ValueError) as error:
            if not is_non_finite(error):
                raise
            raise diverged(self, "predict", error, {"the observation": observation}, {}) from error
        actions = decision.actions.reshape(batch_shape + (policy.action_space.shape or ()))
        return within_bounds(policy, actions), decision.state or state
