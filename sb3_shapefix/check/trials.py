"""Random episodes, which note an env's faults and the repairs that it needs."""

import contextlib
from collections.abc import Iterator

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_shapefix.envs.api import find_attribute
from sb3_shapefix.envs.checked import CheckedEnv
from sb3_shapefix.envs.random_actions import RandomActions
from sb3_shapefix.errors import EnvContractError
from sb3_shapefix.spaces.masks import MaskReader
from sb3_shapefix.spaces.observations import ObservationCodec
from sb3_shapefix.spaces.reader import Reader
from sb3_shapefix.spaces.tree import path_name
from sb3_shapefix.spaces.values import InvalidValue

MAX_EPISODE_STEPS = 500


class Trial:
    """Unlike training, a trial goes on after a fault, in order to find the others."""

    def __init__(self, action_space: spaces.Space, seed: int) -> None:
        self.faults: dict[object, str] = {}  # the first of each place
        self.steps = self.ends = 0
        self._masks, self._actions, self._seed = MaskReader(action_space), RandomActions(action_space, seed), seed
        self.masked = False

    def repairs(self) -> set[str]:
        return set()

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except EnvContractError as error:
            self.faults.setdefault(str(error).partition(" This was")[0], str(error))
        except Exception as error:
            self.faults.setdefault(type(error), f"The env raised {type(error).__name__}: {error}")

    def _allowed_actions(self, masks: np.ndarray) -> np.ndarray:
        """:param masks: One flat mask for each env"""
        entries = [(path, index) for path, counts in self._masks.choices.items() for index in range(len(counts))]
        starts = np.cumsum(self._masks.counts) - self._masks.counts
        for column in np.flatnonzero(~np.logical_or.reduceat(masks, starts, axis=1).all(axis=0)):
            path, index = entries[column]
            name = path_name("action_space", path)
            if len(self._masks.choices[path]) > 1:
                name = f"entry {index} of {name}"
            self.faults.setdefault(
                path,
                f"action_masks() allowed no choice for {name} in an episode that had not ended, so a forbidden one "
                "would be taken at random. Always allow one, such as a choice that does nothing, or end the episode.",
            )
        return self._actions.sample(len(masks), masks)


class SingleTrial(Trial):
    """Reads each part of an observation by itself, so that one fault does not hide the next."""

    def __init__(self, env: gym.Env, codec: ObservationCodec, seed: int) -> None:
        super().__init__(env.action_space, seed)
        self._env, self._codec, self._reader = CheckedEnv(env), codec, Reader(codec.native)
        self._outside: set[str] = set()

    def run(self, episodes: int, render: bool) -> None:
        for episode in range(episodes):
            with self._noting_errors():
                self._read("reset()", self._env.reset(seed=self._seed + episode)[0])
                for _ in range(MAX_EPISODE_STEPS):
                    observation, _, terminated, truncated, _ = self._env.step(self._next_action())
                    self._read("step()", observation)
                    self.steps += 1
                    if terminated or truncated:
                        self.ends += 1
                        break
                if render:
                    self._env.render()

    def _next_action(self) -> object:
        source = find_attribute(self._env.env, "action_masks")
        self.masked = source is not None and bool(self._masks.choices)
        if not self.masked:
            return self._actions.sample(1)[0]
        return self._allowed_actions(self._env.read_action_mask(source)[None])[0]

    @contextlib.contextmanager
    def _noting_invalid(self, call: str, place: str = "") -> Iterator[None]:
        try:
            yield
        except InvalidValue as invalid:
            self.faults.setdefault((call, place), str(self._env.contract_error(call, invalid)))

    def _read(self, call: str, observation: object) -> None:
        values = []
        with self._noting_invalid(call):
            for (reader, part), (_, space) in zip(self._reader.split(observation), self._codec.leaves, strict=True):
                with self._noting_invalid(call, reader.name):
                    values.append(value := reader.read(part))
                    if isinstance(space, spaces.Box) and np.any((value < space.low) | (value > space.high)):
                        self._outside.add(reader.name)
            if len(values) == len(self._codec.leaves):
                self._codec.encode(values)  # which refuses what is longer than max_length

    def repairs(self) -> set[str]:
        found = {f"{leaf.name} is {what} {source}" for leaf in self._reader.leaves for what, source in leaf.repairs}
        outside = {f"{name} leaves its bounds, and is passed on unchanged" for name in self._outside}
        return found | outside | self._env.all_api_repairs()


class VectorTrial(Trial):
    """Runs a checked VecEnv as training does."""

    def __init__(self, venv: VecEnv, seed: int) -> None:
        super().__init__(venv.action_space, seed)
        self._venv = venv

    def run(self, episodes: int, render: bool) -> None:
        count = self._venv.num_envs
        with self._noting_errors():
            self._venv.seed(self._seed)
            self._venv.reset()
            self.masked = self._venv.has_attr("action_masks") and bool(self._masks.choices)
            while self.ends < episodes * count and self.steps < episodes * count * MAX_EPISODE_STEPS:
                masks = np.stack(self._venv.env_method("action_masks")) if self.masked else None
                actions = self._actions.sample(count) if masks is None else self._allowed_actions(masks)
                self.ends += int(self._venv.step(actions)[2].sum())
                self.steps += count
            if render:
                self._venv.render()
