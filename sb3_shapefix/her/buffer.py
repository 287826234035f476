"""The replay buffer that relabels goals, rewards and ends."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize
from stable_baselines3.her.goal_selection_strategy import KEY_TO_GOAL_STRATEGY, GoalSelectionStrategy

from sb3_shapefix.errors import CheckpointError, HindsightError
from sb3_shapefix.her import state
from sb3_shapefix.her.episodes import gather
from sb3_shapefix.her.functions import GoalCallable, NeedsInfo, Pairs
from sb3_shapefix.her.layout import REWARD, TERMINATED
from sb3_shapefix.her.normalization import restore_terminal
from sb3_shapefix.her.review import ReviewedStore
from sb3_shapefix.her.stages import ACHIEVED

_CPU = th.device("cpu")


class HerReplayBuffer(ReviewedStore):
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
        strategy: Any = goal_selection_strategy
        strategy = KEY_TO_GOAL_STRATEGY.get(strategy.lower()) if isinstance(strategy, str) else strategy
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
        DictReplayBuffer.__init__(
            self,
            buffer_size,
            observation_space,
            action_space,
            device,
            n_envs,
            optimize_memory_usage,
            handle_timeout_termination,
        )
        self.goal_selection_strategy, self.copy_info_dict = strategy, copy_info_dict
        self.n_sampled_goal, self.her_ratio = n_sampled_goal, 1 - 1 / (n_sampled_goal + 1)
        self._functions, self._ends_on_success = {}, False
        self._clear_index()
        self._attach(env)
        self.use_functions(compute_reward, compute_terminated)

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

    def __getstate__(self) -> dict[str, Any]:
        return state.pack({name: value for name, value in vars(self).items() if name not in self._TRANSIENT})

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        vars(self).update(state.unpack(pickled), env=None)
        self._attach(None)

    def add(  # type: ignore[override]
        self,
        obs: dict[str, np.ndarray],
        next_obs: dict[str, np.ndarray],
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        row = self.pos
        ended = self._store(obs, next_obs, action, reward, done, infos)
        if ended and self.env is not None and (normalizer := unwrap_vec_normalize(self.env)):
            for env in ended:
                before, after = (
                    {key: array[row, env] for key, array in table.items()}
                    for table in (self.observations, self.next_observations)
                )
                restore_terminal(normalizer, env, infos[env], before, after)
        self._note_step(row, ended, infos)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> DictReplayBufferSamples:  # type: ignore[override]
        """
        Draw transitions of finished episodes: real ones first, then relabelled ones.

        :param env: Normalises the observations and rewards
        """
        rows, envs = self._draw(batch_size)
        share = self.her_ratio * batch_size
        # Rounding down would never relabel a batch of one.
        n_real = batch_size - (int(share) or int(np.random.random() < share))
        if self.her_ratio > 0:
            self._review_if_due(env)
        hooks = (type(self)._get_real_samples, type(self)._get_virtual_samples)
        if hooks == (HerReplayBuffer._get_real_samples, HerReplayBuffer._get_virtual_samples):
            return self._transitions(rows, envs, n_real, env)
        real = self._get_real_samples(rows[:n_real], envs[:n_real], env)
        virtual = self._get_virtual_samples(rows[n_real:], envs[n_real:], env)
        return DictReplayBufferSamples(*map(_concatenate, real, virtual))

    def to_torch(self, array: np.ndarray, copy: bool = True) -> th.Tensor:
        return super().to_torch(array, copy) if copy or self.device != _CPU else th.from_numpy(array)

    def _get_real_samples(
        self, batch_indices: np.ndarray, env_indices: np.ndarray, env: VecNormalize | None = None
    ) -> DictReplayBufferSamples:
        return self._transitions(batch_indices, env_indices, len(batch_indices), env)

    def _get_virtual_samples(
        self, batch_indices: np.ndarray, env_indices: np.ndarray, env: VecNormalize | None = None
    ) -> DictReplayBufferSamples:
        return self._transitions(batch_indices, env_indices, 0, env)

    def _transitions(
        self, rows: np.ndarray, envs: np.ndarray, n_real: int, env: VecNormalize | None
    ) -> DictReplayBufferSamples:
        slots = rows * self.n_envs + envs
        obs, next_obs, rewards, dones = batch = self._read(slots)
        chosen: Any = slice(n_real, None)
        infos = None
        if self.copy_info_dict:  # a row from before infos were kept stays real
            infos = self._infos_at(slots)
            chosen = n_real + np.not_equal(infos[chosen], None).nonzero()[0]  # type: ignore[call-overload]
            infos = infos[chosen]
        if len(rows[chosen]):
            try:
                self._relabel(batch, chosen, rows[chosen], envs[chosen], infos)
            except NeedsInfo:
                self.copy_info_dict = True
        obs, next_obs = (
            {key: self.to_torch(array, copy=False) for key, array in self._normalize_obs(part, env).items()}  # type: ignore[union-attr]
            for part in (obs, next_obs)
        )
        return DictReplayBufferSamples(
            observations=obs,
            actions=self.to_torch(gather(self.actions, slots), copy=False),
            next_observations=next_obs,
            dones=self.to_torch(dones[:, None], copy=False),
            rewards=self.to_torch(self._normalize_reward(rewards[:, None], env), copy=False),
        )

    def _relabel(self, batch: Any, chosen: Any, rows: np.ndarray, envs: np.ndarray, infos: np.ndarray | None) -> None:
        """Give the ``chosen`` transitions of ``batch`` new goals, in place."""
        obs, next_obs, rewards, dones = batch
        relabeller = self.relabeller
        achieved_keys, desired_keys = relabeller.keys
        sampled: Any = self._sample_goals(rows, envs)
        goals = relabeller.read(ACHIEVED, sampled if isinstance(sampled, dict) else {achieved_keys[0]: sampled})
        achieved = relabeller.read(ACHIEVED, {key: next_obs[key][chosen] for key in achieved_keys})
        pursued = {key: obs[key][chosen] for key in desired_keys}
        next_goals = goals
        if not relabeller.layout.symmetric:
            elapsed = self._elapsed(rows, envs)
            goals, next_goals = [relabeller.layout.as_desired(goals, steps) for steps in (elapsed, elapsed + 1)]
        rewards[chosen], dones[chosen] = relabeller.relabel(Pairs(achieved, goals, infos), pursued, dones[chosen])
        for key, now, then in zip(desired_keys, goals[-1], next_goals[-1], strict=True):
            shape = pursued[key].shape
            obs[key][chosen], next_obs[key][chosen] = now.reshape(shape), then.reshape(shape)

    def _sample_goals(self, batch_indices: np.ndarray, env_indices: np.ndarray) -> Any:
        """Stored achieved goals from the same episodes: an array, or a dict by key if a goal has several."""
        slots = batch_indices * self.n_envs + env_indices
        elapsed = (batch_indices - self.ep_start.take(slots)) % self.buffer_size
        ahead = self.ep_length.take(slots) - elapsed  # this step and those after it
        if self.goal_selection_strategy is GoalSelectionStrategy.FINAL:
            shift = ahead - 1
        elif self.goal_selection_strategy is GoalSelectionStrategy.FUTURE:
            shift = (np.random.random(len(slots)) * ahead).astype(np.int64)
        else:  # the start of the oldest episode may have been overwritten
            behind = np.minimum(elapsed, (batch_indices - self.pos) % self.buffer_size) if self.full else elapsed
            shift = (np.random.random(len(slots)) * (behind + ahead)).astype(np.int64) - behind
        slots = (slots + shift * self.n_envs) % self.ep_start.size
        goals = {key: gather(self.next_observations[key], slots) for key in self.relabeller.keys[ACHIEVED]}
        return goals if len(goals) > 1 else goals.popitem()[1]


def _concatenate(first: Any, second: Any) -> Any:
    if isinstance(first, dict):
        return {key: th.cat((first[key], second[key])) for key in first}
    return None if first is None else th.cat((first, second))
