"""Storing each step of an off-policy algorithm, and noticing where the stream of steps breaks."""

from typing import TYPE_CHECKING, Any

import numpy as np
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_shapefix.algorithms.base import BaseMixin
from sb3_shapefix.algorithms.normalized import with_floats
from sb3_shapefix.envs.preprocessing import per_key
from sb3_shapefix.overrides import uses_default_methods
from sb3_shapefix.replay.episodes import cut_at_jumps, end_episodes
from sb3_shapefix.replay.sampling import NStepDictReplayBuffer
from sb3_shapefix.replay.storing import add, copied, with_terminal_observations
from sb3_shapefix.type_aliases import Info, Observation

_UPSTREAM_STORE = OffPolicyAlgorithm._store_transition


def _reset_count(env: VecEnv | None) -> int:
    """Only the VecEnvs of this package count their resets."""
    return getattr(env, "reset_count", 0)


class StoringMixin(BaseMixin, OffPolicyAlgorithm):
    """Stores no transition that the env did not make, and ends the stored episodes wherever the env leaves them."""

    #: Where the model left its env, at the last stored step or the start of ``learn``: the innermost VecEnv, its
    #: number of resets, the observation and ``num_timesteps``
    _env_position: tuple[VecEnv | None, int, Observation | None, int] = (None, 0, None, 0)
    #: The n-step buffer that was last written to, and the row after that write
    _buffer_position: tuple[ReplayBuffer | None, int] = (None, 0)
    #: Whether the next step starts new episodes in the buffer, as it does after loading one
    _must_end_episodes = False

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_env_position", "_buffer_position", "_must_end_episodes"]

    if not TYPE_CHECKING:  # the arguments differ between algorithms

        def learn(self, *args: Any, **kwargs: Any) -> object:
            try:
                return super().learn(*args, **kwargs)
            except BaseException:
                self._last_obs = None  # the env may be in the middle of a step
                raise

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[int, BaseCallback]:
        last_env, reset_count, last_obs, num_timesteps = self._env_position
        env = self.env and self.env.unwrapped
        unchanged = env is last_env and self._last_obs is last_obs
        # A callback that stops `learn` does so after the env's step, and before that step is stored.
        if unchanged and (self.num_timesteps == num_timesteps + self.n_envs or _reset_count(env) != reset_count):
            self._last_obs = None
        restarts = reset_num_timesteps or self._last_obs is None or (last_env is not None and not unchanged)
        if restarts and self.replay_buffer is not None:
            end_episodes(self.replay_buffer)
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        self._env_position = env, _reset_count(env), self._last_obs, self.num_timesteps
        return result

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Observation,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[Info],
    ) -> None:
        env, reset_count, last_obs, _ = self._env_position
        same_obs, was_reset = self._last_obs is last_obs, _reset_count(env) != reset_count
        if self._must_end_episodes or (was_reset and not same_obs):
            end_episodes(replay_buffer)
            self._must_end_episodes = False
        # After a reset that the model was not told of, this step began or ended somewhere else than it thinks.
        lost = was_reset and same_obs
        if not lost or self._is_intact_ending(new_obs, dones):
            self._store_step(replay_buffer, buffer_action, new_obs, reward, dones, infos)
            if hasattr(replay_buffer, "n_steps"):
                self._cut_unless_continued(replay_buffer, same_obs)
        if lost:
            self._restart_episodes(replay_buffer)
        if was_reset:
            reset_count = _reset_count(env)
        self._env_position = env, reset_count, self._last_obs, self.num_timesteps

    def _is_intact_ending(self, new_obs: Observation, dones: np.ndarray) -> bool:
        """Whether a step ended all episodes, and a reset since then has left what VecNormalize knows of it."""
        if (normalizer := self._vec_normalize_env) is None or not dones.all():
            return bool(dones.all())
        current = per_key(normalizer.normalize_obs(normalizer.get_original_obs()))
        return all(np.array_equal(array, current[key]) for key, array in per_key(new_obs).items())

    def _store_step(
        self,
        buffer: ReplayBuffer,
        action: np.ndarray,
        new_obs: Observation,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[Info],
    ) -> None:
        """Upstream's ``_store_transition``, with copies only where they are needed."""
        normalizer, inherited = self._vec_normalize_env, super()._store_transition
        if getattr(inherited, "__func__", None) is not _UPSTREAM_STORE:  # a user's class lies behind ours
            if normalizer is not None:  # upstream scales a terminal observation back inside a copy of this array
                normalizer.old_obs = with_floats(normalizer.old_obs, normalizer)
                vars(buffer)["next_observations"] = with_floats(buffer.next_observations, normalizer, buffer.size())
            return inherited(buffer, action, new_obs, reward, dones, infos)
        original = new_obs
        if normalizer is None:
            self._last_original_obs = self._last_obs
        elif uses_default_methods(normalizer, VecNormalize, "get_original_obs"):
            original, reward = copied(normalizer.old_obs), normalizer.get_original_reward()
        else:
            original, reward = normalizer.get_original_obs(), normalizer.get_original_reward()
        obs, outcome = self._last_original_obs, original
        assert obs is not None
        if any(dones.tolist()):
            outcome = with_terminal_observations(obs, original, dones, infos, normalizer)
        add(buffer, obs, outcome, action, reward, dones, infos)
        self._last_obs = new_obs
        if normalizer is not None:
            self._last_original_obs = original

    def _cut_unless_continued(self, buffer: ReplayBuffer, same_obs: bool) -> None:
        """Keep n-step windows out of rows that the user has added, and from crossing a replaced observation."""
        last_buffer, last_pos = self._buffer_position
        n_added = (buffer.pos - last_pos) % buffer.buffer_size if last_buffer is buffer else buffer.buffer_size
        if (n_added != 1 or not same_obs) and isinstance(buffer, NStepReplayBuffer | NStepDictReplayBuffer):
            cut_at_jumps(buffer, n_added + 1)
        self._buffer_position = buffer, buffer.pos

    def _restart_episodes(self, buffer: ReplayBuffer) -> None:
        assert self.env is not None
        end_episodes(buffer)
        self._last_obs = self._view_of(self.env).reset()  # type: ignore[assignment]
        if self._vec_normalize_env is not None:
            self._last_original_obs = self._vec_normalize_env.get_original_obs()
