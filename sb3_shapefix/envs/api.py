"""The calling convention of an env: what ``reset`` and ``step`` take, and how many values they return."""

import inspect
from collections.abc import Iterator
from typing import Any, TypeAlias, TypeVar

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from sb3_shapefix.spaces.scalars import read_flag, read_reward
from sb3_shapefix.spaces.values import InvalidValue, is_reset_pair, short_repr
from sb3_shapefix.type_aliases import Info

StepResult: TypeAlias = tuple[object, float, bool, bool, Info]
Layer = TypeVar("Layer", gym.Env, VecEnv)

STEP_RESULT = "(observation, reward, terminated, truncated, info)"


def layers(env: Layer) -> Iterator[Layer]:
    """A gym env's or a VecEnv's wrappers, outermost first, and then what they wrap."""
    yield env
    name = "env" if isinstance(env, gym.Env) else "venv"
    if isinstance(env, gym.Wrapper | VecEnvWrapper) and hasattr(env, name):
        yield from layers(getattr(env, name))


def find_attribute(env: gym.Env, name: str) -> Any:
    """The attribute of the outermost layer that has it, or None."""
    try:
        return env.get_wrapper_attr(name)
    except AttributeError:
        return None


class GymnasiumApi(gym.Wrapper):
    """
    Speaks Gymnasium's API for an env that may speak old gym's.

    Attributes are read from and written to the env below, so code that holds this wrapper does not notice it.

    :param float_rewards: Whether to make each reward a float
    """

    def __init__(self, env: gym.Env, float_rewards: bool = False) -> None:
        super().__init__(env)
        parameters = inspect.signature(self._resetting_layer().reset).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        self._unknown_keywords = set() if takes_any else {"seed", "options"} - parameters.keys()
        self._float_rewards = float_rewards
        self.api_repairs: set[str] = set()
        if "seed" in self._unknown_keywords:
            self.api_repairs.add("reset() takes no seed: np_random is seeded, and seed() is called if there is one")
        self._forwarding = True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "env" not in vars(self):
            raise AttributeError(name)
        return getattr(self.env, name)

    def __setattr__(self, name: str, value: object) -> None:
        if "_forwarding" in vars(self) and name != "env":
            setattr(self.env, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        return self.env.spec

    @property
    def needed(self) -> bool:
        """Whether the env has so far needed this wrapper, or may at any step."""
        return bool(self._float_rewards or self._unknown_keywords or self.api_repairs)

    def _resetting_layer(self) -> gym.Env:
        """The first layer whose ``reset`` does more than call the next one with both keywords."""
        return next(env for env in layers(self.env) if getattr(env.reset, "__func__", None) is not gym.Wrapper.reset)

    def reset(self, **kwargs: Any) -> tuple[object, Info]:
        result = self._old_reset(**kwargs) if self._unknown_keywords else self.env.reset(**kwargs)
        if is_reset_pair(result, self.env.observation_space):
            return result[0], result[1] or {}
        self.api_repairs.add("reset() returns no info: an empty one is added")
        return result, {}

    def _old_reset(self, **kwargs: Any) -> tuple:
        if "seed" in self._unknown_keywords and (seed := kwargs.pop("seed", None)) is not None:
            gym.Env.reset(self.unwrapped, seed=seed)
            if callable(set_seed := getattr(self.unwrapped, "seed", None)):
                set_seed(seed)
        # Options that were given are passed on, so that Python names them and they are not silently lost.
        if "options" in self._unknown_keywords and not kwargs.get("options"):
            kwargs.pop("options", None)
        return self._resetting_layer().reset(**kwargs)

    def step(self, action: object) -> tuple:
        result: tuple = self.env.step(action)
        if type(result) is not tuple or len(result) != 5 or type(result[4]) is not dict:
            result = self._five_values(result)
        if type(result[1]) is not float and self._float_rewards:
            return result[0], read_reward(result[1]), *result[2:]
        return result

    def _five_values(self, result: object) -> tuple:
        if not isinstance(result, tuple | list) or len(result) not in (4, 5):
            raise InvalidValue(f"{short_repr(result)}, but five values are needed. Return {STEP_RESULT}.")
        *values, info = result
        if info is None:
            self.api_repairs.add("step() returns None as info: an empty one is used")
            info = {}
        if not isinstance(info, dict):
            raise InvalidValue(f"{short_repr(info)} as info, but that must be a dict. Return {STEP_RESULT}.")
        if len(values) == 3:
            self.api_repairs.add("step() returns four values: done and TimeLimit.truncated are read as in old gym")
            done, out_of_time = read_flag(values.pop(), "done"), bool(info.get("TimeLimit.truncated"))
            values += [done and not out_of_time, done and out_of_time]
        return *values, info
