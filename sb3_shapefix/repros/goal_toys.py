"""The goal env, wrappers and small models that the hindsight scenarios share."""

from collections.abc import Callable
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
import stable_baselines3
from gymnasium import spaces
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, GymEnv

from sb3_shapefix.repros.scenario import Library
from sb3_shapefix.repros.toys import box
from sb3_shapefix.type_aliases import Info

KEYS = ("achieved_goal", "desired_goal")

Goal: TypeAlias = Any  # each subclass of Walk has its own form
Reward: TypeAlias = float | np.ndarray
Step: TypeAlias = tuple[dict, float, bool, bool, Info]


class Walk(gym.Env):
    """
    A walk on a grid, with reward 0 on the goal's cell and -1 elsewhere. Subclasses show a cell in other forms.

    :param length: Steps until the time limit
    :param ends: Whether reaching the goal ends the episode
    :param size: Cells along each side
    """

    def __init__(self, length: int = 6, ends: bool = False, size: int = 6) -> None:
        self.length, self.ends, self.size = length, ends, size
        self.episodes = 0
        self.action_space = box(2)
        parts = {key: self.goal_space() for key in KEYS}
        self.observation_space = spaces.Dict({"observation": box(2, low=-np.inf, high=np.inf), **parts})

    def goal_space(self) -> spaces.Space:
        return box(2, low=0, high=self.size - 1)

    def show(self, cell: np.ndarray) -> Goal:
        return cell.astype(np.float32)

    def compute_reward(self, achieved_goal: Goal, desired_goal: Goal, info: object) -> Reward:
        return -1.0 * (np.linalg.norm(achieved_goal - desired_goal, axis=-1) > 0.5)

    def _observe(self) -> dict:
        goals = {"achieved_goal": self.show(self.cell), "desired_goal": self.show(self.goal)}
        return {"observation": self.cell.astype(np.float32), **goals}

    def _info(self) -> Info:
        return {"is_success": bool((self.cell == self.goal).all())}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, Info]:
        super().reset(seed=seed)
        self.t, self.episodes = 0, self.episodes + 1
        self.cell, self.goal = self.np_random.integers(self.size, size=(2, 2))
        self.goal = (options or {}).get("goal", self.goal)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> Step:
        self.t += 1
        self.cell = np.clip(self.cell + np.rint(1.49 * action).astype(np.int64), 0, self.size - 1)
        observation, info = self._observe(), self._info()
        reward = float(self.compute_reward(observation["achieved_goal"], observation["desired_goal"], info))
        return observation, reward, self.ends and info["is_success"], self.t >= self.length, info


class NestedWalk(Walk):
    """Goals are nested, and ``compute_reward`` takes one pair at a time."""

    def goal_space(self) -> spaces.Space:
        axis = box(1, low=0, high=self.size - 1)
        return spaces.Dict(east=axis, north=spaces.Dict(far=axis))

    def show(self, cell: np.ndarray) -> Goal:
        return {"east": cell[:1].astype(np.float32), "north": {"far": cell[1:].astype(np.float32)}}

    def compute_reward(self, achieved_goal: Goal, desired_goal: Goal, info: object) -> Reward:
        same_north = achieved_goal["north"]["far"].item() == desired_goal["north"]["far"].item()
        return 0.0 if same_north and achieved_goal["east"].item() == desired_goal["east"].item() else -1.0


class ImageWalk(Walk):
    """A goal is a picture with a red dot, channels last."""

    def goal_space(self) -> spaces.Space:
        return box(36, 36, 3, low=0, high=255, dtype=np.uint8)

    def show(self, cell: np.ndarray) -> Goal:
        image = np.zeros((36, 36, 3), np.uint8)
        image[cell[0], cell[1], 0] = 255
        return image

    def compute_reward(self, achieved_goal: Goal, desired_goal: Goal, info: object) -> Reward:
        return -1.0 * (achieved_goal[..., 0] != desired_goal[..., 0]).any(axis=(-1, -2))


class NumberedWalk(Walk):
    """A goal is the number of a cell."""

    def goal_space(self) -> spaces.Space:
        return spaces.Discrete(self.size**2)

    def show(self, cell: np.ndarray) -> Goal:
        return cell[0] * self.size + cell[1]

    def compute_reward(self, achieved_goal: Goal, desired_goal: Goal, info: object) -> Reward:
        cells = [np.stack(np.divmod(goal, self.size), axis=-1) for goal in (achieved_goal, desired_goal)]
        return -1.0 * (np.abs(cells[0] - cells[1]).sum(axis=1 if np.ndim(achieved_goal) else 0) > 0)


class RoomWalk(Walk):
    """Episode n plays in a room that is 10 n cells away, so a goal shows which episode it is from."""

    def goal_space(self) -> spaces.Space:
        return box(2, low=0, high=np.inf)

    def show(self, cell: np.ndarray) -> Goal:
        return (cell + 10 * self.episodes).astype(np.float32)


class PitWalk(Walk):
    """
    The first row is a pit, which ends the episode and costs 5 more. No goal lies there.

    :param in_info: Whether ``compute_reward`` reads the crash from ``info``. Otherwise only ``step`` adds the cost.
    """

    def __init__(self, in_info: bool, ends: bool = False, size: int = 4) -> None:
        super().__init__(ends=ends, size=size)
        self.in_info = in_info

    def _info(self) -> Info:
        return {"crashed": bool(self.cell[0] == 0), **super()._info()}

    def compute_reward(self, achieved_goal: Goal, desired_goal: Goal, info: Any) -> Reward:
        reward = super().compute_reward(achieved_goal, desired_goal, info)
        if not self.in_info:
            return reward
        return reward - 5 * (info["crashed"] if isinstance(info, dict) else np.array([i["crashed"] for i in info]))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, Info]:
        super().reset(seed=seed, options=options)
        self.goal = np.maximum(self.goal, (1, 0))
        return self._observe(), {}

    def step(self, action: np.ndarray) -> Step:
        observation, reward, terminated, truncated, info = super().step(action)
        crashed = info["crashed"]
        return observation, reward - 5 * (crashed and not self.in_info), terminated or crashed, truncated, info


class DenseWalk(Walk):
    """The reward is minus the number of cells to the goal."""

    def compute_reward(self, achieved_goal: Goal, desired_goal: Goal, info: object) -> Reward:
        return -np.abs(achieved_goal - desired_goal).sum(axis=-1)


class OffsetWalk(Walk):
    """The observation is the way to the goal."""

    def _observe(self) -> dict:
        return {**super()._observe(), "observation": (self.goal - self.cell).astype(np.float32)}


class MapGoals(gym.ObservationWrapper):
    """Applies ``change`` to both goals, whose space is then ``space``."""

    def __init__(self, env: gym.Env, change: Callable[[Goal], Goal], space: spaces.Space) -> None:
        super().__init__(env)
        self.change = change
        inner: Any = env.observation_space
        self.observation_space = spaces.Dict({**inner.spaces, **dict.fromkeys(KEYS, space)})

    def observation(self, observation: dict) -> dict:
        return {**observation, **{key: self.change(observation[key]) for key in KEYS}}


def flattened(env: NestedWalk) -> gym.Env:
    """A user's own flattening, in an order that is not Gymnasium's."""
    space = box(2, low=0, high=env.size - 1)
    return MapGoals(env, lambda goal: np.concatenate([goal["north"]["far"], goal["east"]]), space)


def learner(library: Library, env: GymEnv, algorithm: type = stable_baselines3.SAC, **settings: Any) -> Any:
    """A small model with the buffer of ``library``. By default it is upstream's SAC, and only collects."""
    defaults = {"learning_starts": 10_000, "buffer_size": 1000, "batch_size": 8, "policy_kwargs": {"net_arch": [8]}}
    settings = {**defaults, "seed": 0, "device": "cpu", **settings}
    return algorithm("MultiInputPolicy", env, replay_buffer_class=library.HerReplayBuffer, **settings)


def reached(batch: DictReplayBufferSamples, newest: slice = slice(None)) -> np.ndarray:
    """For each row, whether the outcome equals the goal, in the columns ``newest`` of every key of the goals."""
    same = [
        (array == batch.observations[key.replace(*KEYS)]).flatten(1)[:, newest].all(dim=1).numpy()
        for key, array in batch.next_observations.items()
        if key.startswith(KEYS[0])
    ]
    return np.all(same, axis=0)
