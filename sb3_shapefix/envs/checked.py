"""Checking what an env returns, and saying which call of which env was at fault."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor

from sb3_shapefix.envs.api import STEP_RESULT, GymnasiumApi, StepResult
from sb3_shapefix.errors import EnvContractError
from sb3_shapefix.spaces.masks import MaskReader
from sb3_shapefix.spaces.scalars import read_reward
from sb3_shapefix.spaces.values import FLOAT32_MAX, InvalidValue
from sb3_shapefix.type_aliases import Info

_LIBRARIES = ("gymnasium.", "stable_baselines3.", "sb3_contrib.")
_UNPACKING_FOUR = "not enough values to unpack (expected 5, got 4)"


def _unchanged(observation: object) -> object:
    return observation


def _is_library_code(env: gym.Env) -> bool:
    """Whether the env's calling convention is a library's. A user's wrapper may be written for the old one."""
    return all(str(getattr(method, "__module__", "")).startswith(_LIBRARIES) for method in (env.reset, env.step))


def _translators(env: gym.Env) -> Iterator[tuple[gym.Wrapper, gym.Env, GymnasiumApi]]:
    """Each library wrapper that would trip over a mistake before we see it, its env, and a translator for that."""
    while isinstance(env, gym.Wrapper) and not isinstance(env.env, GymnasiumApi):
        monitor = isinstance(env, Monitor)
        if _is_library_code(env) and (monitor or not _is_library_code(env.env)):
            yield env, env.env, GymnasiumApi(env.env, plain_scalars=monitor)
        env = env.env


class CheckedEnv(GymnasiumApi):
    """
    Raises :class:`EnvContractError` for whatever cannot be repaired.

    Translators are in place only during its own ``reset`` and ``step``, so the caller's wrappers stay as they were.

    :param read: What each observation is passed through. It may raise :class:`InvalidValue`.
    """

    def __init__(self, env: gym.Env, read: Callable[[object], object] | None = None) -> None:
        self._read_observation = read or _unchanged
        self._translators = list(_translators(env))
        self._steps = 0
        super().__init__(env)

    @cached_property
    def mask_reader(self) -> MaskReader:
        return MaskReader(self.action_space)

    def all_api_repairs(self) -> set[str]:
        return self.api_repairs.union(*(translator.api_repairs for *_, translator in self._translators))

    def reset(self, **kwargs: Any) -> tuple[object, Info]:
        vars(self)["_steps"] = 0
        for wrapper, inner, translator in (translators := self._translators):
            wrapper.env = translator if wrapper.env is inner else wrapper.env
        try:
            observation, info = super().reset(**kwargs)
            return self._read_observation(observation), info
        except InvalidValue as invalid:
            raise self.contract_error("reset()", invalid) from None
        finally:
            for wrapper, inner, translator in translators:
                wrapper.env = inner if wrapper.env is translator else wrapper.env

    def step(self, action: object, read: bool = True) -> StepResult:
        """:param read: If False, the caller sees to the observation, with :meth:`read_step_observation`"""
        # This is the hot path, so it calls few helpers, and uses `__dict__` to get past the forwarding of attributes.
        own = self.__dict__
        number = own["_steps"] = own["_steps"] + 1
        for wrapper, inner, translator in (translators := own["_translators"]):
            wrapper.env = translator if wrapper.env is inner else wrapper.env
        try:
            result: tuple = own["env"].step(action)
            if type(result) is not tuple or len(result) != 5 or type(result[4]) is not dict:
                result = self._five_values(result)
            observation, reward, terminated, truncated, info = result
            if type(reward) is not float or not -FLOAT32_MAX <= reward <= FLOAT32_MAX:
                reward = read_reward(reward)
            if terminated is not False or truncated is not False:
                terminated, truncated = self._two_flags(terminated, truncated)
            if number == 1:
                own["_translators"] = [entry for entry in translators if entry[2].needed]
            return own["_read_observation"](observation) if read else observation, reward, terminated, truncated, info
        except InvalidValue as invalid:
            raise self._step_error(invalid) from None
        except ValueError as error:
            if str(error) != _UNPACKING_FOUR or not isinstance(self.env, gym.Wrapper):
                raise
            four = f"four values, but a wrapper needs five. Return {STEP_RESULT}."
            raise self.contract_error("step()", four) from error
        finally:
            for wrapper, inner, translator in translators:
                wrapper.env = inner if wrapper.env is translator else wrapper.env

    def read_step_observation(self, observation: object) -> Any:
        try:
            return self._read_observation(observation)
        except InvalidValue as invalid:
            raise self._step_error(invalid) from None

    def _step_error(self, invalid: InvalidValue) -> EnvContractError:
        return self.contract_error("step()", f"{invalid} This was step {self._steps} of the episode.")

    def read_action_mask(self, source: object) -> np.ndarray:
        """Check the env's mask and make it flat. ``source`` is its ``action_masks``: a method, or the mask itself."""
        try:
            return self.mask_reader.read(source() if callable(source) else source)[0]
        except InvalidValue as invalid:
            raise self.contract_error("action_masks()", invalid) from None

    def contract_error(self, call: str, problem: InvalidValue | str) -> EnvContractError:
        changed = self.env.observation_space is not self.unwrapped.observation_space
        through = ", through its wrappers," if changed else ""
        return EnvContractError(f"{type(self.unwrapped).__name__}.{call}{through} returned {problem}")
