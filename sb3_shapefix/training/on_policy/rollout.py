"""The rollouts of every on-policy algorithm."""

from copy import deepcopy
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_shapefix.errors import EnvContractError, InputError
from sb3_shapefix.kernel.finite import NonFinite
from sb3_shapefix.kernel.translate_actor_critic import translate_actor_critic
from sb3_shapefix.networks.inputs import PolicyInputs
from sb3_shapefix.overrides import is_library_function, runs_library_code
from sb3_shapefix.training.backend import KernelMixin
from sb3_shapefix.training.callback_views import is_users
from sb3_shapefix.training.divergence import diverged, is_non_finite
from sb3_shapefix.training.on_policy.actors import BatchingActor, KernelActor, TorchActor, within_bounds
from sb3_shapefix.training.on_policy.buffers import MASKABLE_BUFFERS, RECURRENT_BUFFERS
from sb3_shapefix.training.on_policy.gae import compute_returns_and_advantage
from sb3_shapefix.type_aliases import Observation


class RolloutMixin(KernelMixin, OnPolicyAlgorithm):
    """Collects upstream's rollouts, number for number. A recurrent buffer brings LSTM states."""

    _maskable: ClassVar[bool] = False
    _last_obs: Observation
    _last_lstm_states: Any

    def _actor(self, previous: TorchActor | None, buffer: RolloutBuffer, observed: bool) -> TorchActor:
        """The actor for the policy as it is now."""
        kernel = self._actor_cache.get(self.policy, translate_actor_critic)
        if previous and previous.kernel is kernel and previous.policy is self.policy:
            return previous
        settings = self.policy, buffer, self._maskable
        if kernel is None:
            return TorchActor(*settings)
        watched = observed or not runs_library_code(buffer, "add")
        return (KernelActor if watched else BatchingActor)(*settings, kernel)

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        use_masking: bool = True,
    ) -> bool:
        """Fill ``rollout_buffer``, or return False if ``callback`` stops it. Callbacks find upstream's local names."""
        maskable = self._maskable
        if not is_library_function(super().collect_rollouts):  # A user's class stands between ours and upstream's.
            return super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps, *[use_masking] * maskable)
        assert self._last_obs is not None and self._last_episode_starts is not None, "learn() resets the env first"
        if maskable and not isinstance(rollout_buffer, MASKABLE_BUFFERS):
            raise InputError(
                f"{type(self).__name__} got a {type(rollout_buffer).__name__}, which stores no action masks. Subclass "
                "the buffer that it makes by default."
            )
        use_masking = use_masking and maskable
        if use_masking and not is_masking_supported(env):
            raise EnvContractError(
                "Environment does not support action masking: it has no action_masks() method. Add one, or wrap the "
                "env in ActionMasker, or call learn() with use_masking=False."
            )
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        if self.use_sde:
            self.policy.reset_noise(env.num_envs)
        callback.on_rollout_start()

        state = deepcopy(self._last_lstm_states) if isinstance(rollout_buffer, RECURRENT_BUFFERS) else None
        discrete = isinstance(self.action_space, spaces.Discrete)
        observed = is_users(callback)
        actor, n_steps = self._actor(None, rollout_buffer, observed), 0
        while n_steps < n_rollout_steps:
            if self.use_sde and self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0:
                self.policy.reset_noise(env.num_envs)
            action_masks = get_action_masks(env).reshape(env.num_envs, -1) if use_masking else None
            inputs = PolicyInputs(self._last_obs, state, self._last_episode_starts, action_masks)
            try:
                obs_tensor, actions, values, log_probs, state = step = actor.act(inputs)
            except (NonFinite, ValueError) as error:
                if not is_non_finite(error):
                    raise
                raise diverged(self, "collect_rollouts", error, {"the observation": inputs.obs}, {}) from error
            if observed and state is not None:  # For callbacks, which must not find these names under PPO
                lstm_states = state
                episode_starts = th.as_tensor(self._last_episode_starts.astype(np.float32), device=self.device)
            clipped_actions = within_bounds(self.policy, actions)

            new_obs, rewards, dones, infos = env.step(clipped_actions)
            self.num_timesteps += env.num_envs
            if observed:
                callback.update_locals(locals())
            if not callback.on_step():
                return False
            if observed:  # The callback may have changed anything.
                actor = self._actor(actor, rollout_buffer, observed)
                inputs = PolicyInputs(self._last_obs, None, self._last_episode_starts, action_masks)
            self._update_info_buffer(infos, dones)
            n_steps += 1

            # A time limit is not the task's end: the reward stands in for what would have followed.
            for idx, done in enumerate(dones.tolist()):
                if (
                    done
                    and infos[idx].get("TimeLimit.truncated")
                    and infos[idx].get("terminal_observation") is not None
                ):
                    terminal_obs = self.policy.obs_to_tensor(infos[idx]["terminal_observation"])[0]
                    terminal_lstm_state = state and tuple(part[:, idx : idx + 1].contiguous() for part in state.vf)
                    both = [terminal_lstm_state] * 2 if terminal_lstm_state else None
                    terminal_value = actor.predict_values(PolicyInputs(terminal_obs, both, np.zeros(1)))[0]
                    rewards[idx] += self.gamma * np.float32(terminal_value.item())

            if discrete:
                actions = actions.reshape(-1, 1)
            if state is not None:
                inputs, self._last_lstm_states = inputs._replace(state=self._last_lstm_states), state
            actor.store(inputs, actions, rewards, step)
            self._last_obs, self._last_episode_starts = new_obs, dones  # type: ignore[assignment]

        actor.finish()
        values = actor.predict_values(PolicyInputs(self._last_obs, state, dones))
        compute_returns_and_advantage(rollout_buffer, values, dones)
        if state is None and not maskable:  # sb3-contrib's callbacks keep the locals of the last step.
            callback.update_locals(locals())
        callback.on_rollout_end()
        return True
