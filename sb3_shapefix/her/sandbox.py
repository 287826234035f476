"""Calling an env's methods on made-up goals without changing the env."""

import copy
import enum
from collections import deque
from functools import cache
from types import FunctionType, MethodType
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

_MAX_COPIED_ITEMS = 10_000  # anything larger is a table to look things up in, or a log
_MAX_VISITED_ITEMS = 100
_IMMUTABLE = frozenset({bool, int, float, str, type(None), np.float32, np.float64, np.int64})
# An object with one of these is used as a value, which a stand-in could not pass for.
_OPERATORS = ("__call__", "__getitem__", "__iter__", "__len__", "__array__", "__float__", "__mul__", "__enter__")


@cache
def _is_used_through_attributes(kind: type) -> bool:
    """True for an env, a task or a maze."""
    return issubclass(kind, gym.Env) or not (
        kind.__module__ == "builtins"
        or issubclass(kind, type | enum.Enum | np.generic | VecEnv)
        or any(name in vars(base) for base in kind.__mro__ for name in _OPERATORS)
    )


class Sandbox:
    """
    Makes stand-ins and copies of objects, each at most once.

    :param copy_compiled: Whether to copy an object of compiled code, such as MuJoCo's model. That can take long, but
        compiled functions refuse a stand-in.
    """

    def __init__(self, copy_compiled: bool = True) -> None:
        self._copy_compiled = copy_compiled
        #: By the id of an original: the original, which keeps that id in use, and what takes its place
        self._replacements: dict[int, tuple[object, object]] = {}

    def isolate(self, value: Any) -> Any:
        """Something that reads as ``value`` does. What is done to it, or to its parts, leaves ``value`` as it is."""
        if type(value) in _IMMUTABLE:
            return value
        if type(value) is MethodType:  # a cache would take each stand-in for a new object, and keep it
            cached = hasattr(value.__func__, "cache_info")
            return value if cached else MethodType(value.__func__, self.isolate(value.__self__))
        if id(value) not in self._replacements:
            self._replacements[id(value)] = value, value  # for a container that holds itself
            self._replacements[id(value)] = value, self._replace(value)
        return self._replacements[id(value)][1]

    def _replace(self, value: object) -> object:
        kind: type = type(value)
        if isinstance(value, np.random.Generator | np.random.RandomState):
            return copy.deepcopy(value)
        if isinstance(value, np.ndarray):
            return value.copy() if value.size <= _MAX_COPIED_ITEMS else value
        if isinstance(value, dict | list | set | deque):
            return self._copy_container(value) if len(value) <= _MAX_COPIED_ITEMS else value
        if not _is_used_through_attributes(kind):
            return value
        if kind.__new__ is object.__new__ or isinstance(value, gym.Env):
            return _StandIn(value, self)
        if not hasattr(kind, "__copy__"):
            return value
        return copy.copy(value) if self._copy_compiled else _StandIn(value, self)

    def _copy_container(self, container: dict | list | set | deque) -> object:
        result = copy.copy(container)
        if isinstance(result, dict | list) and len(result) <= _MAX_VISITED_ITEMS:
            for key, item in [*(result.items() if isinstance(result, dict) else enumerate(result))]:
                result[key] = self.isolate(item)
        return result


class _StandIn:
    """Takes the place of ``self`` in an object's methods. It isolates each attribute when that is first used."""

    def __init__(self, original: object, sandbox: Sandbox) -> None:
        self.__original, self.__sandbox = original, sandbox

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes ``isinstance`` and ``super()`` work."""
        return type(self.__original)

    def __eq__(self, other: object) -> bool:
        return self.__original == (other.__original if type(other) is _StandIn else other)

    def __hash__(self) -> int:
        return hash(self.__original)

    def __bool__(self) -> bool:
        return bool(self.__original)

    def __getattr__(self, name: str) -> Any:
        descriptor = getattr(type(self.__original), name, None)
        if isinstance(descriptor, property) and isinstance(descriptor.fget, FunctionType):
            return descriptor.fget(self)
        value = vars(self)[name] = self.__sandbox.isolate(getattr(self.__original, name))
        return value
