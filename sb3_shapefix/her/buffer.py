"""The replay buffer that relabels goals, rewards and ends."""

import warnings
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer as UpstreamBuffer
from stable_baselines3.common.buffers import DictReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize
from stable_baselines3.her.goal_selection_strategy import KEY_TO_GOAL_STRATEGY, GoalSelectionStrategy

from sb3_shapefix.errors import CheckpointError, HindsightError, ShapefixWarning
from sb3_shapefix.her import serialization, storage
from sb3_shapefix.her.audit import Auditor
from sb3_shapefix.her.episode_index import EpisodeIndex
from sb3_shapefix.her.goal_function import GoalCallable, NeedsInfo
from sb3_shapefix.her.normalization import restore_terminal
from sb3_shapefix.her.relabel import Relabeller
from sb3_shapefix.her.transitions import Arrays, concatenate, gather, has_info, read_transitions, to_samples
from sb3_shapefix.her.wrappers.pipeline import REWARD, TERMINATED
from sb3_shapefix.type_aliases import Info

_STEPS_DO_NOT_JOIN = (
    "add() was given 100 steps that the next one does not continue, and each became an episode of its own, with no "
    "later goals to relabel with. Pass each step's next_obs, unchanged, as the next obs."
)


class HerReplayBuffer(UpstreamBuffer):
    """
    Hindsight experience replay whose every transition is one that the env could have produced for that goal.

    :param buffer_size: How many transitions to hold, over all envs
    :param observation_space: The observation space of ``env``
    :param action_space: The action space
    :param env: The training env. It may be given later, with :meth:`set_env`
    :param device: Where sampled tensors go
    :param n_envs: How many envs step at once
    :param optimize_memory_usage: Not supported, as upstream
    :param handle_timeout_termination: Whether values are bootstrapped at a time limit
    :param n_sampled_goal: How many relabelled transitions are sampled for each real one
    :param goal_selection_strategy: Where in its episode a transition's new goal was achieved: ``"future"`` (at
        that step or later), ``"final"`` or ``"episode"``
    :param copy_info_dict: Whether to keep infos even if no function is seen to read them
    :param compute_reward: A ``function(achieved_goal, desired_goal, info)`` to use in place of the env's method.
        It gets goals as the wrapped env returns them (one frame of a stack), and gives the final reward
    :param compute_terminated: The same for whether the episode ends there
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space,
        env: VecEnv | None,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        compute_reward: GoalCallable | None = None,
        compute_terminated: GoalCallable | None = None,
    ) -> None:
        strategy = goal_selection_strategy
        strategy = KEY_TO_GOAL_STRATEGY.get(strategy.lower(), strategy) if isinstance(strategy, str) else strategy
        if not isinstance(strategy, GoalSelectionStrategy):
            raise HindsightError(
                f"goal_selection_strategy is {goal_selection_strategy!r}. Use one of {list(KEY_TO_GOAL_STRATEGY)}."
            )
        if n_sampled_goal < 0:
            raise HindsightError(f"n_sampled_goal is {n_sampled_goal}. Use 0 for no relabelling, or more.")
        if not isinstance(observation_space, spaces.Dict):
            raise HindsightError(
                f"HerReplayBuffer needs a Dict observation with 'achieved_goal' and 'desired_goal', but the "
                f"observation space is {observation_space}. Do not flatten the whole observation."
            )
        # Upstream's own constructor is passed over, as it makes a dict for every slot.
        options = optimize_memory_usage, handle_timeout_termination
        DictReplayBuffer.__init__(self, buffer_size, observation_space, action_space, device, n_envs, *options)
        self.goal_selection_strategy, self.copy_info_dict = strategy, copy_info_dict
        self.n_sampled_goal, self.her_ratio = n_sampled_goal, 1 - 1 / (n_sampled_goal + 1)
        self._functions: dict[str, GoalCallable] = {}
        self._ends_on_success, self._n_lone_steps = False, 0
        self.reset()
        self._attach(env)
        self.use_functions(compute_reward, compute_terminated)

    def reset(self) -> None:
        super().reset()
        self.ep_start, self.ep_length = np.zeros((2, self.buffer_size, self.n_envs), np.int64)
        self._current_ep_start = np.zeros(self.n_envs, np.int64)
        self._index = EpisodeIndex(self.ep_start, self.ep_length, self._current_ep_start)
        self.infos = np.empty((0, self.n_envs), object)

    def _attach(self, env: VecEnv | None) -> None:
        had_env = vars(self).get("env") is not None  # what that one produced says nothing about the new one
        if had_env:
            self.end_episodes()
        self.env, self._auditor = env, Auditor(0 if had_env else self.size())
        self._relabeller: Relabeller | None = None

    @property
    def relabeller(self) -> Relabeller:
        """Made on first use, as wrappers may not work before the env's first reset."""
        if self._relabeller is None:
            if self.env is None:
                raise HindsightError("This HerReplayBuffer has no env to relabel with. Call set_env() first.")
            self._relabeller = Relabeller(self.env, self._functions, self.copy_info_dict, self._ends_on_success)
        return self._relabeller

    def use_functions(
        self, compute_reward: GoalCallable | None = None, compute_terminated: GoalCallable | None = None
    ) -> None:
        """Replace those of the constructor's two functions that are given."""
        given = {REWARD: compute_reward, TERMINATED: compute_terminated}
        self._functions = {**self._functions, **{name: call for name, call in given.items() if call is not None}}
        self._relabeller = None

    def set_env(self, env: VecEnv) -> None:
        """Relabel with ``env`` from now on."""
        if env.num_envs != self.n_envs:
            raise CheckpointError(
                f"This replay buffer holds the episodes of {self.n_envs} env(s), but the model has {env.num_envs}. "
                f"Load it into a model with n_envs={self.n_envs}."
            )
        shapes = [
            {key: part.shape for key, part in getattr(space, "spaces", {}).items()}
            for space in (self.observation_space, env.observation_space)
        ]
        if shapes[0] != shapes[1]:
            raise CheckpointError(
                f"This replay buffer holds observations with the shapes {shapes[0]}, but the env has {shapes[1]}. "
                "Use an env with the spaces and wrappers that filled the buffer."
            )
        self._attach(env)

    def __getstate__(self) -> serialization.State:
        return serialization.pack(vars(self))

    def __setstate__(self, state: serialization.State) -> None:
        vars(self).update(serialization.unpack(state), env=None)
        self._index = EpisodeIndex(self.ep_start, self.ep_length, self._current_ep_start)
        self._attach(None)

    def add(  # type: ignore[override]
        self, obs: Arrays, next_obs: Arrays, action: np.ndarray, reward: np.ndarray, done: np.ndarray, infos: list[Info]
    ) -> None:
        row, after = self.pos, (self.pos + 1) % self.buffer_size
        open_starts = self._current_ep_start.tolist()
        if after in open_starts:
            self._refuse_overflow(obs, after)
            open_starts = self._current_ep_start.tolist()
        for tables, values in (self.observations, obs), (self.next_observations, next_obs):
            for key, table in tables.items():
                value = np.asarray(values[key])
                table[row] = value[:, None] if value.ndim == 1 == table.shape[-1] else value  # a Discrete is a column
        if (n_starting := open_starts.count(row)) < self.n_envs:
            self._truncate_where_reset(self.observations, row, self._index.open_envs(row) if n_starting else None)
        self.actions[row] = action.reshape(self.n_envs, self.action_dim)
        self.rewards[row], self.dones[row], self.timeouts[row] = reward, done, False
        self._index.extend(row)
        if self.copy_info_dict:
            storage.keep_infos(self, row, infos)
        self.pos, self.full = after, self.full or after == 0
        for env in self.dones[row].nonzero()[0].tolist():
            self._finish_episode(row, env, infos[env])
        self._auditor.n_new += 1
        if not (self._relabeller and self._relabeller.tried_out) and self.env is not None and self.her_ratio > 0:
            step = read_transitions(self, np.array([row * self.n_envs]))
            self.relabeller.try_out(step._replace(infos=np.array(infos[:1], object)))
            if self.relabeller.reads_info:
                self.copy_info_dict = True
                storage.keep_infos(self, row, infos)

    def _finish_episode(self, row: int, env: int, info: Info) -> None:
        self.timeouts[row, env] = self.handle_timeout_termination and bool(info.get("TimeLimit.truncated"))
        # When a callback stops `learn`, upstream drops that step and resumes from the observation before it. If the
        # step ended an episode, only the length that Monitor gives for the next one shows it.
        length = info["episode"].get("l") if isinstance(info.get("episode"), dict) else None
        if isinstance(length, int | np.integer) and 0 < length < self._index.open_lengths(self.pos)[env]:
            seam = (self.pos - int(length)) % self.buffer_size
            storage.repeat_previous_row(self, seam, env)
            self._truncate(env, (seam + 1) % self.buffer_size)
        self._index.close(env, self.pos)
        if self.env is not None and (normalizer := unwrap_vec_normalize(self.env)):
            restore_terminal(self, normalizer, row, env, info)
        if self._relabeller and self._relabeller.ends.would_learn_from(self.rewards.item(row, env)):
            self._auditor.samples_left = 0

    def _refuse_overflow(self, obs: Arrays, after: int) -> None:
        """Raise, before anything is written, unless the episode that would fill the ring has just been reset."""
        rows = {key: np.asarray(obs[key], a.dtype).reshape(1, *a.shape[1:]) for key, a in self.observations.items()}
        self._truncate_where_reset(rows, 0, self._index.open_envs(self.pos))
        if after in self._current_ep_start:
            raise HindsightError(
                f"An episode has reached {self.buffer_size} steps, which is all that buffer_size="
                f"{self.buffer_size * self.n_envs} holds for each of {self.n_envs} env(s), and hindsight needs whole "
                "episodes. Raise buffer_size, or shorten episodes with gymnasium.wrappers.TimeLimit."
            )

    def _truncate(self, env: int, stop: int) -> None:
        """End the open episode of ``env`` before row ``stop`` as a time limit would, so that it is bootstrapped."""
        self.dones[stop - 1, env] = self.timeouts[stop - 1, env] = True
        self._index.close(env, stop)

    def _truncate_where_reset(self, tables: Arrays, row: int, envs: np.ndarray | None) -> None:
        for env in storage.envs_that_were_reset(self, tables, row, envs):
            if self._index.open_lengths(self.pos)[env] == 1:
                self._n_lone_steps += 1
                if self._n_lone_steps == 100:
                    warnings.warn(_STEPS_DO_NOT_JOIN, ShapefixWarning, stacklevel=3)
            self._truncate(env, self.pos)

    def end_episodes(self) -> bool:
        """Truncate all open episodes, because the envs are about to be reset. Return whether there were any."""
        open_envs = self._index.open_envs(self.pos).tolist()
        for env in open_envs:
            self._truncate(env, self.pos)
        return bool(open_envs)

    def truncate_last_trajectory(self) -> None:
        """End the open episodes as a time limit would, with a warning if there are any."""
        if self.end_episodes():
            warnings.warn(
                "The last trajectory in the replay buffer will be truncated. If the env is still in the episode "
                "that it was in when the buffer was saved, load it with truncate_last_traj=False.",
                ShapefixWarning,
                stacklevel=2,
            )

    @property
    def can_sample(self) -> bool:
        """Whether a finished episode is stored."""
        return self._index.n_finished(self.pos, self.size()) > 0

    def audit(self, normalizer: VecNormalize | None = None) -> None:
        """Check the relabelling against the steps that were added since the last audit, and learn from them."""
        try:
            self._auditor.run(self, self._index, self.relabeller, normalizer)
        except NeedsInfo:
            self.copy_info_dict = True
        self._ends_on_success = self.relabeller.ends.ends_on_success

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> DictReplayBufferSamples:  # type: ignore[override]
        """
        Draw transitions of finished episodes: real ones first, then relabelled ones.

        :param env: Normalises the observations and rewards
        """
        slots = self._index.draw(batch_size, self.pos, self.size())
        share = self.her_ratio * batch_size
        # Rounding down would never relabel a batch of one.
        n_real = batch_size - (int(share) or int(np.random.random() < share))
        if self.her_ratio > 0 and self._auditor.is_due():
            self.audit(env)
        hooks = (type(self)._get_real_samples, type(self)._get_virtual_samples)
        if hooks == (HerReplayBuffer._get_real_samples, HerReplayBuffer._get_virtual_samples):
            return self._samples_at(slots, n_real, env)
        rows, envs = np.divmod(slots, self.n_envs)
        real = self._get_real_samples(rows[:n_real], envs[:n_real], env)
        return concatenate(real, self._get_virtual_samples(rows[n_real:], envs[n_real:], env))

    def _get_real_samples(
        self, batch_indices: np.ndarray, env_indices: np.ndarray, env: VecNormalize | None = None
    ) -> DictReplayBufferSamples:
        return self._samples_at(batch_indices * self.n_envs + env_indices, len(batch_indices), env)

    def _get_virtual_samples(
        self, batch_indices: np.ndarray, env_indices: np.ndarray, env: VecNormalize | None = None
    ) -> DictReplayBufferSamples:
        return self._samples_at(batch_indices * self.n_envs + env_indices, 0, env)

    def _samples_at(self, slots: np.ndarray, n_real: int, env: VecNormalize | None) -> DictReplayBufferSamples:
        batch = read_transitions(self, slots)
        # A row from before infos were kept stays real.
        rows = slice(n_real, None) if batch.infos is None else n_real + has_info(batch.infos[n_real:]).nonzero()[0]
        if len(chosen := slots[rows]):
            sampled = self._sample_goals(*np.divmod(chosen, self.n_envs))
            keys = self.relabeller.achieved_keys
            outcomes = [sampled[key] for key in keys] if isinstance(sampled, dict) else [sampled]
            try:
                self.relabeller.relabel(batch, rows, outcomes, self._index.elapsed(chosen))
            except NeedsInfo:
                self.copy_info_dict = True
        return to_samples(self, batch, env)

    def _sample_goals(self, batch_indices: np.ndarray, env_indices: np.ndarray) -> Any:
        """Stored achieved goals from the same episodes: an array, or a dict by key if a goal has several."""
        slots = batch_indices * self.n_envs + env_indices
        sources = self._index.draw_goals(slots, self.goal_selection_strategy, self.pos)
        goals = {key: gather(self.next_observations[key], sources) for key in self.relabeller.achieved_keys}
        return goals if len(goals) > 1 else goals.popitem()[1]
