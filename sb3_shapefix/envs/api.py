"""The calling convention of an env: what ``reset`` and ``step`` take, and how many values they return."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor

from sb3_shapefix.errors import EnvContractError
from sb3_shapefix.spaces.scalars import read_flag, read_reward
from sb3_shapefix.spaces.values import FLOAT32_MAX, Misfit, brief, is_reset_pair

_STEP_RESULT = "(observation, reward, terminated, truncated, info)"
_LIBRARIES = ("gymnasium.", "stable_baselines3.", "sb3_contrib.")
_UNPACKING_FOUR = "not enough values to unpack (expected 5, got 4)"


def _resetter(env: gym.Env) -> gym.Env:
    """The first layer whose ``reset`` does more than call the next one with both keywords."""
    while isinstance(env, gym.Wrapper) and getattr(env.reset, "__func__", None) is gym.Wrapper.reset:
        env = env.env
    return env


def _reset_keywords(env: gym.Env) -> set[str]:
    parameters = inspect.signature(_resetter(env).reset).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name for name in ("seed", "options") if takes_any or name in parameters}


class GymnasiumApi(gym.Wrapper):
    """
    Speaks Gymnasium's API for an env that may speak old gym's, and checks rewards and end flags.

    Attributes are read from and written to the env below, so code that holds this wrapper does not notice it.

    :param read: What each observation is passed through
    """

    def __init__(self, env: gym.Env, read: Callable[[Any], Any] | None = None) -> None:
        super().__init__(env)
        self._read_observation = read
        self._unknown_keywords = {"seed", "options"} - _reset_keywords(env)
        self._step_numbers = itertools.count(1)
        self.api_repairs: set[str] = set()
        self._own_attributes = frozenset(vars(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "env" not in vars(self):
            raise AttributeError(name)
        return getattr(self.env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_own_attributes" in vars(self) and name not in self._own_attributes:
            setattr(self.env, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._step_numbers = itertools.count(1)
        result: Any = self._old_reset(kwargs) if self._unknown_keywords else self.env.reset(**kwargs)
        if not is_reset_pair(result, self.env.observation_space):
            self.api_repairs.add("reset() returns no info: an empty one is added")
            result = result, {}
        try:
            return result[0] if self._read_observation is None else self._read_observation(result[0]), result[1] or {}
        except Misfit as misfit:
            raise self.contract_error("reset()", misfit) from None

    def _old_reset(self, kwargs: dict[str, Any]) -> Any:
        if "seed" in self._unknown_keywords and kwargs.get("seed") is not None:
            self.api_repairs.add("reset() takes no seed: np_random is seeded, and seed() is called if there is one")
            gym.Env.reset(self.unwrapped, seed=kwargs["seed"])
            if callable(seed := getattr(self.unwrapped, "seed", None)):
                seed(kwargs["seed"])
        # Options that were given are passed on, so that Python names them and they are not silently lost.
        unused = {"seed"} if kwargs.get("options") else {"seed", "options"}
        known = {name: value for name, value in kwargs.items() if name not in unused & self._unknown_keywords}
        return _resetter(self.env).reset(**known)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        number = next(self._step_numbers)
        try:
            result: Any = self.env.step(action)
            if type(result) is not tuple or len(result) != 5 or type(result[4]) is not dict:
                result = self._five_values(result)
            observation, reward, terminated, truncated, info = result
            if type(reward) is not float or not -FLOAT32_MAX <= reward <= FLOAT32_MAX:
                reward = read_reward(reward)
            if terminated is not False or truncated is not False:
                terminated, truncated = read_flag(terminated, "terminated"), read_flag(truncated, "truncated")
            return (
                observation if self._read_observation is None else self._read_observation(observation),
                reward,
                terminated,
                truncated,
                info,
            )
        except Misfit as misfit:
            raise self.contract_error("step()", misfit, f" This was step {number} of the episode.") from None
        except ValueError as error:
            if str(error) != _UNPACKING_FOUR or not isinstance(self.env, gym.Wrapper):
                raise
            remedy = f"Return {_STEP_RESULT}, or put sb3_shapefix.AdaptEnv directly on the env."
            raise EnvContractError(
                f"{type(self.unwrapped).__name__}.step() returned four values, but a wrapper needs five. {remedy}"
            ) from error

    def _five_values(self, result: Any) -> tuple[Any, ...]:
        if not isinstance(result, tuple | list) or len(result) not in (4, 5):
            raise Misfit(f"{brief(result)}, but five values are needed. Return {_STEP_RESULT}.")
        *values, info = result
        info = {} if info is None else info
        if not isinstance(info, dict):
            raise Misfit(f"{brief(info)} as info, but that must be a dict. Return {_STEP_RESULT}.")
        if len(values) == 3:
            self.api_repairs.add("step() returns four values: done and TimeLimit.truncated are read as in old gym")
            done, out_of_time = read_flag(values.pop(), "done"), bool(info.get("TimeLimit.truncated"))
            values += [done and not out_of_time, done and out_of_time]
        return *values, info

    def contract_error(self, call: str, misfit: Misfit, when: str = "") -> EnvContractError:
        changed = self.env.observation_space is not self.unwrapped.observation_space
        through = ", through its wrappers," if changed else ""
        return EnvContractError(f"{type(self.unwrapped).__name__}.{call}{through} returned {misfit}{when}")


def shield_wrappers(env: gym.Env) -> None:
    """Put a :class:`GymnasiumApi` below those wrappers of ``env`` that would trip over a mistake before we see it."""
    while isinstance(env, gym.Wrapper) and not isinstance(env.env, GymnasiumApi):
        inner = env.env
        # A wrapper of the user's may be written for the old API, or be their own bridge to the new one.
        stock = all(method.__module__.startswith(_LIBRARIES) for method in (type(env).reset, type(env).step))
        if stock and (isinstance(env, Monitor) or "seed" not in _reset_keywords(inner)):
            env.env = GymnasiumApi(inner)
        env = inner
