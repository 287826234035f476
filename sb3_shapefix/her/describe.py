"""Try hindsight replay on one env, and say how it would relabel."""

import copy
import warnings
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_shapefix.envs.adapt import AdaptEnv
from sb3_shapefix.envs.api import layers
from sb3_shapefix.envs.dummy import DummyVecEnv
from sb3_shapefix.errors import ShapefixError, ShapefixWarning
from sb3_shapefix.her.buffer import HerReplayBuffer
from sb3_shapefix.her.observation import GoalColumns
from sb3_shapefix.her.relabel import Relabeller
from sb3_shapefix.her.wrappers.trace import has_goals

_EPISODES = 20
_STEPS = 600


def is_goal_env(env: gym.Env) -> bool:
    """Whether the observations of ``env``, before any encoding, have an achieved and a desired goal."""
    adapted = next((layer for layer in layers(env) if isinstance(layer, AdaptEnv)), None)
    return has_goals(env.observation_space) or (adapted is not None and has_goals(adapted.native_observation_space))


def _play(venv: VecEnv, buffer: HerReplayBuffer, seed: int) -> None:
    actions = copy.deepcopy(venv.action_space)
    actions.seed(seed)
    venv.seed(seed)
    obs: Any = venv.reset()
    action, episodes = np.empty(1, object), 0
    while episodes < _EPISODES and buffer.pos < _STEPS:
        action[0] = actions.sample()
        after, reward, done, infos = venv.step(action)
        outcome = {key: part[None] for key, part in infos[0]["terminal_observation"].items()} if done[0] else after
        buffer.add(obs, cast(dict, outcome), np.zeros(1), reward, done, infos)
        obs, episodes = after, episodes + int(done[0])
    buffer.end_episodes()


def _lines(relabeller: Relabeller, env: gym.Env) -> list[str]:
    reward, ends = relabeller.reward, relabeller.termination
    undone = [wrapping.name for wrapping in reward.pipeline.wrappings]
    lines = [
        f"goals: {' '.join(str(reward.pipeline.inner.achieved.tree).split())}"
        + (f", traced back through {', '.join(reversed(undone))}" if undone else ""),
        f"rewards: compute_reward, called {reward.style.value}",
    ]
    if wrappers := [type(layer).__name__ for layer in layers(env) if isinstance(layer, gym.RewardWrapper)]:
        lines[-1] += f", then {', '.join(reversed(wrappers))}"
    lines.append(f"infos: {'kept, as they are read' if relabeller.reads_info else 'not read, so not kept'}")
    if isinstance(relabeller.observation, GoalColumns):
        for key, slopes in relabeller.observation.slopes.items():
            lines.append(f"observation[{key!r}]: columns {np.flatnonzero(slopes.any(axis=0)).tolist()} follow the goal")
    if ends.reach is not None:
        place = f"within {ends.reach:.4g} of" if ends.reach else "equal to"
        rule = f"where the reward is {place} that of a reached goal, as real episodes show; other ends stay"
    elif ends.function_ends:
        rule = "by compute_terminated; other ends stay"
    elif ends.is_known:
        rule = "as they were, as episodes go on at a reached goal"
    else:
        rule = "as they were, until a real episode ends at its goal"
    return [*lines, f"ends: {rule}"]


def describe_relabelling(env: gym.Env, seed: int) -> tuple[list[str], list[str]]:
    """
    Run a few random episodes of a goal env.

    :param seed: Seeds the env and the actions
    :return: Lines that say how rewards and ends will be relabelled, and the faults found
    """
    venv = DummyVecEnv([lambda: env])
    lines, faults = [], []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ShapefixWarning)
        try:
            buffer = HerReplayBuffer(
                _STEPS + 2, cast(spaces.Dict, venv.observation_space), spaces.Discrete(1), venv, "cpu"
            )
            _play(venv, buffer, seed)
            buffer.audit()
            lines = _lines(buffer.relabeller, env)
        except ShapefixError as error:
            faults.append(str(error))
    return lines, faults + [str(warning.message) for warning in caught if warning.category is ShapefixWarning]
