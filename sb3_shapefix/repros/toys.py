"""The toy env and the small models that scenarios share."""

import copy
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_shapefix.repros.scenario import Library, Wrong


def box(*shape: int, low: float = -1, high: float = 1, dtype: type = np.float32) -> spaces.Box:
    return spaces.Box(low, high, shape, dtype)


def pixels(*shape: int) -> spaces.Box:
    return box(*shape, low=0, high=255, dtype=np.uint8)


class Toy(gym.Env):
    """
    Shows random observations until a time limit, and insists that each action is in its space.

    :param reward: Called with the observation that was acted on and the action
    :param observe: Called with the step number; replaces the random observations
    """

    def __init__(
        self,
        observation_space: spaces.Space | None = None,
        action_space: spaces.Space | None = None,
        length: int = 5,
        reward: Callable[[Any, Any], Any] = lambda observation, action: 0.0,
        observe: Callable[[int], Any] | None = None,
    ) -> None:
        self.observation_space = box(3) if observation_space is None else copy.deepcopy(observation_space)
        self.action_space = spaces.Discrete(2) if action_space is None else copy.deepcopy(action_space)
        self.length, self.score, self.observe = length, reward, observe
        self.actions: list[Any] = []

    def _next(self) -> Any:
        self.shown = self.observe(self.t) if self.observe else self.observation_space.sample()
        return self.shown

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Any:
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.t = 0
        return self._next(), {}

    def step(self, action: Any) -> Any:
        if not self.action_space.contains(action):
            raise Wrong(f"the env got {action!r}, which is not in {self.action_space}")
        self.actions.append(copy.deepcopy(action))
        reward = self.score(self.shown, action)
        self.t += 1
        return self._next(), reward, False, self.t >= self.length, {}


class OldApi(Toy):
    """The same in old gym's API: no seed or info in ``reset``, and one ``done`` from ``step``."""

    def reset(self) -> Any:  # type: ignore[override]
        return super().reset()[0]

    def step(self, action: Any) -> Any:
        observation, reward, _, done, _ = super().step(action)
        return observation, reward, done, {"TimeLimit.truncated": done}


def small(library: Library, name: str, env: Any, policy: str = "Mlp", **overrides: Any) -> Any:
    """Make algorithm ``name`` with settings under which 16 steps include an update."""
    settings: dict[str, Any] = {"seed": 0, "device": "cpu"}
    network: dict[str, Any] = {"net_arch": [8]}
    if name == "A2C":
        settings.update(n_steps=8)
    elif name == "TRPO":
        settings.update(n_steps=8, batch_size=8, n_critic_updates=1, cg_max_steps=2)
    elif name.endswith("PPO"):
        settings.update(n_steps=8, batch_size=8, n_epochs=1)
    elif name == "ARS":
        settings.update(n_delta=2, zero_policy=False)
    else:
        settings.update(learning_starts=8, batch_size=8, buffer_size=200, train_freq=4)
    if name.endswith("RecurrentPPO"):
        policy += "Lstm"
        network.update(lstm_hidden_size=8)
    network.update(overrides.pop("policy_kwargs", {}))
    return getattr(library, name)(f"{policy}Policy", env, policy_kwargs=network, **{**settings, **overrides})
