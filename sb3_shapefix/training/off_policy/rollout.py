"""The loop that fills a replay buffer."""

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_shapefix.overrides import is_library_function
from sb3_shapefix.training.callback_views import is_users
from sb3_shapefix.training.off_policy.exploration import ExplorationMixin


class OffPolicyRolloutMixin(ExplorationMixin):
    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """
        Step the env until the next update is due, and store each step. Callbacks find upstream's ``self.locals``.

        :param env: The training environment
        :param callback: Called at every step, and at the start and the end of the rollout
        :param train_freq: How many steps or episodes to collect
        :param replay_buffer: The buffer to add to
        :param action_noise: Added to continuous actions
        :param learning_starts: The number of timesteps for which actions are random
        :param log_interval: The number of episodes between two dumps of the log
        """
        frequency, by_episode = train_freq.frequency, train_freq.unit is TrainFrequencyUnit.EPISODE
        if frequency <= 0 or (by_episode and env.num_envs > 1) or not is_library_function(super().collect_rollouts):
            # Upstream refuses these settings in its own words, and a further base class may have its own loop.
            arguments = env, callback, train_freq, replay_buffer, action_noise, learning_starts, log_interval
            return super().collect_rollouts(*arguments)
        if self.policy.training:  # Visiting every module would take longer than a small network's step.
            self.policy.set_training_mode(False)
        if self.use_sde:
            self.actor.reset_noise(env.num_envs)  # type: ignore[operator]
        callback.on_rollout_start()

        num_collected_steps = num_collected_episodes = 0
        continue_training, observed = True, is_users(callback)
        while (num_collected_episodes if by_episode else num_collected_steps) < frequency:
            if self.use_sde and self.sde_sample_freq > 0 and num_collected_steps % self.sde_sample_freq == 0:
                self.actor.reset_noise(env.num_envs)  # type: ignore[operator]
            actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
            new_obs, rewards, dones, infos = env.step(actions)
            self.num_timesteps += env.num_envs
            num_collected_steps += 1
            if observed:
                self._show_distribution()
                callback.update_locals(locals())
            if not (continue_training := bool(callback.on_step())):
                break

            self._update_info_buffer(infos, dones)
            self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)  # type: ignore[arg-type]
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._on_step()
            for idx, done in enumerate(np.asarray(dones).tolist()):
                if done:
                    num_collected_episodes += 1
                    self._end_episode(action_noise, idx if env.num_envs > 1 else None, log_interval)
        else:
            callback.on_rollout_end()
        return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, continue_training)

    def _show_distribution(self) -> None:
        if actor := self._actor_cache.last:
            actor.show_distribution()

    def _end_episode(self, action_noise: ActionNoise | None, index: int | None, log_interval: int | None) -> None:
        """:param index: That of the env, if there are several"""
        self._episode_num += 1
        if action_noise is not None:
            action_noise.reset(**({} if index is None else {"indices": [index]}))
        if log_interval is not None and self._episode_num % log_interval == 0:
            self.dump_logs()
