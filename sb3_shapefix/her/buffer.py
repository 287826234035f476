"""The replay buffer that relabels goals, rewards and ends."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize
from stable_baselines3.her.goal_selection_strategy import KEY_TO_GOAL_STRATEGY, GoalSelectionStrategy

from sb3_shapefix.errors import CheckpointError, HindsightError
from sb3_shapefix.her import serialization
from sb3_shapefix.her.audit import Auditor, Findings
from sb3_shapefix.her.episode_index import EpisodeIndex
from sb3_shapefix.her.goal_function import GoalCallable, NeedsInfo
from sb3_shapefix.her.normalization import restore_terminal
from sb3_shapefix.her.observation import ObservationCallable
from sb3_shapefix.her.relabel import FUNCTION_NAMES, Relabeller
from sb3_shapefix.her.storage import EpisodeStorage, infos_at
from sb3_shapefix.her.transitions import (
    Rows,
    Transitions,
    concatenate,
    read_transitions,
    sum_windows,
    to_samples,
    window_slots,
)
from sb3_shapefix.her.wrappers.transforms import Goals
from sb3_shapefix.replay.episodes import cut_at_jumps
from sb3_shapefix.replay.n_step import NStepSettings
from sb3_shapefix.replay.regroup import regroup
from sb3_shapefix.replay.tables import gather
from sb3_shapefix.type_aliases import Arrays, Info


class HerReplayBuffer(EpisodeStorage, NStepSettings):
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
    :param compute_observation: A ``function(observation, desired_goal)`` that returns, as a dict, those other keys of
        a stored observation that change with the goal
    :param n_steps: How many steps' rewards a sample sums. The algorithms of this package pass their own
    :param gamma: The discount for that sum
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
        compute_observation: ObservationCallable | None = None,
        n_steps: int = 1,
        gamma: float = 0.99,
    ) -> None:
        strategy = goal_selection_strategy
        strategy = KEY_TO_GOAL_STRATEGY.get(strategy.lower(), strategy) if isinstance(strategy, str) else strategy
        if not isinstance(strategy, GoalSelectionStrategy):
            raise HindsightError(
                f"goal_selection_strategy is {goal_selection_strategy!r}. Use one of {list(KEY_TO_GOAL_STRATEGY)}."
            )
        if n_sampled_goal < 0:
            raise HindsightError(f"n_sampled_goal is {n_sampled_goal}. Use 0 for no relabelling, or more.")
        if n_steps < 1:
            raise HindsightError(f"n_steps is {n_steps}. Use 1 for one-step returns, or more.")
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
        self.n_steps, self.gamma, self.env = n_steps, gamma, env
        self._functions: dict[str, Callable] = {}
        self.reset()
        self.use_functions(compute_reward, compute_terminated, compute_observation)

    def reset(self) -> None:
        super().reset()
        self._start_afresh(Findings())

    def _start_afresh(self, earlier: Findings) -> None:
        """Forget how to relabel. The stored steps count as another env's from now on."""
        self._auditor = Auditor(earlier)
        self._relabeller: Relabeller | None = None

    @property
    def relabeller(self) -> Relabeller:
        """Made on first use, as wrappers may not work before the env's first reset."""
        if self._relabeller is None:
            if self.env is None:
                raise HindsightError("This HerReplayBuffer has no env to relabel with. Call set_env() first.")
            self._relabeller = Relabeller(self.env, self._functions, self.copy_info_dict)
        return self._relabeller

    def use_functions(
        self,
        compute_reward: GoalCallable | None = None,
        compute_terminated: GoalCallable | None = None,
        compute_observation: ObservationCallable | None = None,
    ) -> None:
        """Replace those of the constructor's three functions that are given."""
        given = zip(FUNCTION_NAMES, (compute_reward, compute_terminated, compute_observation), strict=True)
        self._functions = self._functions | {name: function for name, function in given if function is not None}
        self._start_afresh(self._auditor.lasting_findings())

    def set_env(self, env: VecEnv) -> None:
        """Follow the rewards and ends of ``env`` from now on, and deal the episodes out to its number of envs."""
        stored, given = (
            {key: part.shape for key, part in getattr(space, "spaces", {}).items()}
            for space in (self.observation_space, env.observation_space)
        )
        if stored != given:
            raise CheckpointError(
                f"This replay buffer holds observations with the shapes {stored}, but the env has {given}. "
                "Use an env with the spaces and wrappers that filled the buffer."
            )
        if self.env is not None:
            self.end_episodes()
        if env.num_envs != self.n_envs:
            infos, self.infos = self.infos, np.empty((0, env.num_envs), object)
            sources = regroup(self, env.num_envs)
            if infos.size:
                self.infos = infos_at(infos, sources)
            self._rebuild_index()
        self.env = env
        self._start_afresh(self._auditor.lasting_findings())

    def __getstate__(self) -> serialization.State:
        return serialization.pack(vars(self), vars(self._auditor.lasting_findings()))

    def __setstate__(self, state: serialization.State) -> None:
        attributes, findings = serialization.unpack(state)
        vars(self).update(attributes, env=None)
        if "format" in state:
            self._use_index(EpisodeIndex(self.ep_start, self.ep_length, self._current_ep_start))
            self.index.mark_open_rows(self.pos)
        else:  # upstream leaves resets unmarked, and forgets the rest of an episode that it starts to overwrite
            cut_at_jumps(self, self.size())
            self._rebuild_index()
        self._start_afresh(Findings(**findings))

    def add(  # type: ignore[override]
        self, obs: Arrays, next_obs: Arrays, action: np.ndarray, reward: np.ndarray, done: np.ndarray, infos: list[Info]
    ) -> None:
        row, relabeller = self.pos, self._relabeller
        for env in self._write(obs, next_obs, action, reward, done, infos):
            if self.env is not None and (normalizer := unwrap_vec_normalize(self.env)):
                restore_terminal(self, normalizer, row, env, infos[env])
            if relabeller and not relabeller.termination.is_known and not self.timeouts.item(row, env):
                self._auditor.note_termination(self.rewards.item(row, env), self.successes.item(row, env))
        self._auditor.n_new += 1
        if not (relabeller and relabeller.tried_out) and self.env is not None and self.her_ratio > 0:
            step = read_transitions(self, np.array([row * self.n_envs]))._replace(infos=np.array(infos[:1], object))
            self.relabeller.try_out(self.relabeller.real_pairs(step))
            if self.relabeller.reads_info:
                self.copy_info_dict = True
                self._keep_infos(row, infos)

    def audit(self, normalizer: VecNormalize | None = None) -> None:
        """Check the relabelling against the steps that were added since the last audit, and learn from them."""
        with contextlib.suppress(NeedsInfo):  # infos are kept from now on
            self._auditor.run(self, self.relabeller, normalizer)
        self.copy_info_dict |= self.relabeller.reads_info

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> DictReplayBufferSamples:  # type: ignore[override]
        """
        Draw transitions: real ones first, then relabelled ones.

        :param env: Normalises the observations and rewards
        """
        slots = self.index.draw(batch_size, self.pos, self.size())
        share = self.her_ratio * batch_size
        # Rounding down would never relabel a batch of one.
        n_real = batch_size - (int(share) or int(np.random.random() < share))
        hooks = (type(self)._get_real_samples, type(self)._get_virtual_samples)
        if hooks == (HerReplayBuffer._get_real_samples, HerReplayBuffer._get_virtual_samples):
            return self._samples_at(slots, n_real, env)
        rows, envs = np.divmod(slots, self.n_envs)
        virtual = self._get_virtual_samples(rows[n_real:], envs[n_real:], env)
        return concatenate(self._get_real_samples(rows[:n_real], envs[:n_real], env), virtual)

    def _get_real_samples(
        self, batch_indices: np.ndarray, env_indices: np.ndarray, env: VecNormalize | None = None
    ) -> DictReplayBufferSamples:
        return self._samples_at(batch_indices * self.n_envs + env_indices, len(batch_indices), env)

    def _get_virtual_samples(
        self, batch_indices: np.ndarray, env_indices: np.ndarray, env: VecNormalize | None = None
    ) -> DictReplayBufferSamples:
        return self._samples_at(batch_indices * self.n_envs + env_indices, 0, env)

    def _samples_at(self, slots: np.ndarray, n_real: int, env: VecNormalize | None) -> DictReplayBufferSamples:
        """Gather the steps, relabel all but the first ``n_real`` windows, sum each window, and make tensors."""
        n_steps, auditor, discounts = self.n_steps, self._auditor, None
        if n_real < len(slots) and auditor.is_due():  # a subclass that relabels by itself never gets here
            self.audit(env)
        steps, ends = (slots, None) if n_steps == 1 else window_slots(self, slots, n_steps)
        n_own = auditor.n_seen + auditor.n_new
        differ = auditor.inherited_differ and n_own < self.size()
        batch = read_transitions(self, steps, self.index.ages(steps, self.pos) >= n_own if differ else None)
        try:
            can_relabel = n_real < len(slots) and self.relabeller.observation.is_ready
            relabelled = self._relabel(batch, slots[n_real:]) if can_relabel else slice(0)
            if batch.inherited is not None:
                batch.inherited[relabelled] = False
                self.relabeller.rescore(batch, batch.inherited)
        except NeedsInfo:
            self.copy_info_dict = True
        if env is not None:
            batch.rewards[:] = self._normalize_reward(batch.rewards, env)
        if ends is not None:
            batch, discounts = sum_windows(batch, ends, self.gamma)
        return to_samples(self, batch, discounts, env)

    def _relabel(self, batch: Transitions, first_slots: np.ndarray) -> Rows:
        """Give new goals to the last windows of ``batch``, which begin at ``first_slots``. Return their rows."""
        relabeller, n_steps = self.relabeller, self.n_steps
        if type(self)._sample_goals is HerReplayBuffer._sample_goals:
            goals = self._draw_goals(first_slots)
        else:
            sampled = self._sample_goals(*np.divmod(first_slots, self.n_envs))
            goals = [sampled[key] for key in relabeller.achieved_keys] if isinstance(sampled, dict) else [sampled]
        if n_steps > 1:
            goals = [array.repeat(n_steps, axis=0) for array in goals]
        rows, next_goals = slice(-len(goals[0]), None), goals
        if not (pipeline := relabeller.pipeline).symmetric:
            elapsed = self.index.elapsed(batch.slots[rows])
            goals, next_goals = pipeline.as_desired(goals, elapsed), pipeline.as_desired(goals, elapsed + 1)
        return relabeller.relabel(batch, rows, goals, next_goals, n_steps)

    def _draw_goals(self, slots: np.ndarray) -> Goals:
        sources = self.index.draw_goals(slots, self.goal_selection_strategy, self.pos)
        return [gather(self.next_observations[key], sources) for key in self.relabeller.achieved_keys]

    def _sample_goals(self, batch_indices: np.ndarray, env_indices: np.ndarray) -> Any:
        """Stored achieved goals from the same episodes: an array, or a dict by key if a goal has several."""
        goals = self._draw_goals(batch_indices * self.n_envs + env_indices)
        return goals[0] if len(goals) == 1 else dict(zip(self.relabeller.achieved_keys, goals, strict=True))
