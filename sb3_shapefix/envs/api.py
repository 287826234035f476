"""The calling convention of an env: what ``reset`` and ``step`` take, and how many values they return."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from sb3_shapefix.spaces.scalars import FLAG, read_flag, read_reward
from sb3_shapefix.spaces.values import InvalidValue, is_reset_pair, short_repr
from sb3_shapefix.type_aliases import Info

StepResult: TypeAlias = tuple[object, float, bool, bool, Info]
Layer = TypeVar("Layer", gym.Env, VecEnv, gym.vector.VectorEnv)

STEP_RESULT = "(observation, reward, terminated, truncated, info)"
# Gymnasium 0.29 has another name for the base of its vector wrappers.
_WRAPPERS = gym.Wrapper, VecEnvWrapper, vars(gym.vector).get("VectorWrapper") or vars(gym.vector)["VectorEnvWrapper"]
_MISSING = object()


def layers(env: Layer) -> Iterator[Layer]:
    """The wrappers of an env, a VecEnv or a Gymnasium vector env, outermost first, and then what they wrap."""
    yield env
    name = "venv" if isinstance(env, VecEnv) else "env"
    if isinstance(env, _WRAPPERS) and hasattr(env, name):
        yield from layers(getattr(env, name))


def attribute_owner(env: Layer, name: str) -> Layer | None:
    """The outermost layer that has the attribute itself, and does not just pass it on."""
    for layer in layers(env):
        inherited = getattr(type(layer), name, _MISSING)
        read_only = isinstance(inherited, property) and inherited.fset is None
        passed_on = read_only and inherited is getattr(gym.Wrapper, name, None)
        if name in vars(layer) or (inherited is not _MISSING and not passed_on):
            return layer
    return None


def set_attribute(env: gym.Env, name: str, value: object) -> None:
    """Set it on the layer that has it, or on the outermost one if it is new."""
    owner = attribute_owner(env, name)
    setattr(env if owner is None else owner, name, value)


def find_attribute(env: gym.Env, name: str) -> Any:
    """The attribute as a VecEnv would get it, or None."""
    try:
        return env.get_wrapper_attr(name)
    except AttributeError:
        return None


def _unknown_keywords(reset: Callable[..., object]) -> set[str]:
    try:
        parameters = inspect.signature(reset).parameters
    except ValueError:  # a function from a C extension does not tell
        return set()
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return set() if takes_any else {"seed", "options"} - parameters.keys()


class GymnasiumApi(gym.Wrapper):
    """
    Speaks Gymnasium's API for an env that may speak old gym's.

    Attributes are read from and written to the env below, so code that holds this wrapper does not notice it.

    :param plain_scalars: Whether to make each reward a float and each end flag a bool
    """

    def __init__(self, env: gym.Env, plain_scalars: bool = False) -> None:
        super().__init__(env)
        self._unknown_keywords = _unknown_keywords(self._resetting_layer().reset)
        self._plain_scalars = plain_scalars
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
            self._set_below(name, value)
        else:
            super().__setattr__(name, value)

    def _set_below(self, name: str, value: object) -> None:
        setattr(self.env, name, value)

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        return self.env.spec

    @property
    def needed(self) -> bool:
        """Whether the env has so far needed this wrapper, or may at any step."""
        return bool(self._plain_scalars or self._unknown_keywords or self.api_repairs)

    def _resetting_layer(self) -> gym.Env:
        """The first layer whose ``reset`` does more than call the next one with both keywords."""
        return next(env for env in layers(self.env) if getattr(env.reset, "__func__", None) is not gym.Wrapper.reset)

    def reset(self, **kwargs: Any) -> tuple[object, Info]:
        result = self._old_reset(**kwargs) if self._unknown_keywords else self.env.reset(**kwargs)
        if is_reset_pair(result, self.env.observation_space):
            return result[0], result[1] if isinstance(result[1], dict) else {}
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
        if (type(result[1]) is not float or result[2] is not False or result[3] is not False) and self._plain_scalars:
            observation, reward, terminated, truncated, info = result
            return observation, read_reward(reward), *self._two_flags(terminated, truncated), info
        return result

    def _two_flags(self, terminated: object, truncated: object) -> tuple[bool, bool]:
        if isinstance(terminated, FLAG) and isinstance(truncated, FLAG):
            return bool(terminated), bool(truncated)
        self.api_repairs.add("step() returns an end flag that is no bool: its truth value is used")
        return read_flag(terminated, "terminated"), read_flag(truncated, "truncated")

    def _five_values(self, result: object) -> tuple:
        if not isinstance(result, tuple | list) or len(result) not in (4, 5):
            raise InvalidValue(f"{short_repr(result)}, but five values are needed. Return {STEP_RESULT}.")
        *values, info = result
        if info is None:
            self.api_repairs.add("step() returns None as info: an empty one is used")
            info = {}
        if not isinstance(info, Mapping):
            raise InvalidValue(f"{short_repr(info)} as info, but that must be a dict. Return {STEP_RESULT}.")
        if len(values) == 3:
            self.api_repairs.add("step() returns four values: done and TimeLimit.truncated are read as in old gym")
            done, out_of_time = read_flag(values.pop(), "done"), bool(info.get("TimeLimit.truncated"))
            values += [done and not out_of_time, done and out_of_time]
        return *values, info
