"""Calling an env's methods on made-up goals without changing the env."""

import contextlib
import copy
import enum
import random
from collections import deque
from functools import cache, partial
from types import FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv

#: The classes whose objects get stand-ins, from the fastest choice to the one under which any method works
STAND_IN_CHOICES: tuple[tuple[type, ...], ...] = ((object,), (gym.Env,), ())

_MAX_COPIED_ITEMS = 10_000  # anything larger is a table to look things up in, or a log
_MAX_VISITED_ITEMS = 100
_IMMUTABLE = frozenset({bool, int, float, str, type(None), np.float32, np.float64, np.int64})
_NOT_INSTANTIABLE = 1 << 7  # CPython's flag on a class whose objects only compiled code makes, such as locks and ufuncs
_OPERATORS = ("__call__", "__getitem__", "__contains__", "__iter__", "__len__", "__array__", "__float__", "__mul__")


@cache
def _is_shared(kind: type) -> bool:
    """True for constants, networks, and compiled objects that cannot be copied."""
    has_operators, has_finaliser = _has_operators(kind), hasattr(kind, "__del__")
    if issubclass(kind, type | enum.Enum | np.generic | th.nn.Module | VecEnv) or kind.__module__ == "builtins":
        return True
    return (has_operators or not hasattr(kind, "__copy__")) if _is_compiled(kind) else (has_operators and has_finaliser)


def _is_compiled(kind: type) -> bool:
    has_own_constructor = kind.__new__ is not object.__new__ or bool(kind.__flags__ & _NOT_INSTANTIABLE)
    return has_own_constructor and not issubclass(kind, gym.Env | SimpleNamespace)


@cache
def _has_operators(kind: type) -> bool:
    """Whether it is used as a value, which a stand-in could not pass for."""
    return not issubclass(kind, gym.Env) and any(name in vars(base) for base in kind.__mro__ for name in _OPERATORS)


class Sandbox:
    """
    Makes stand-ins and copies of objects, each at most once.

    A stand-in copies only the attributes that are used, so it is fast, but code that needs the real class refuses it.

    :param stand_in_for: The classes whose objects get stand-ins. Other objects are copied with all their parts.
    """

    def __init__(self, stand_in_for: tuple[type, ...] = (gym.Env,)) -> None:
        self._stand_in_for = stand_in_for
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
        if isinstance(value, np.ndarray):
            return value.copy() if value.size <= _MAX_COPIED_ITEMS else value
        if isinstance(value, dict | list | set | deque | tuple):
            return self._copy_container(value) if len(value) <= _MAX_COPIED_ITEMS else value
        if not _is_shared(kind):
            # A copy with a finaliser would close what the original still uses.
            if (isinstance(value, self._stand_in_for) and not _has_operators(kind)) or hasattr(kind, "__del__"):
                return _StandIn(value, self)
            return copy.copy(value) if _is_compiled(kind) else self._copy_object(value)
        if isinstance(value, np.random.Generator | np.random.RandomState) or kind is random.Random:
            return copy.deepcopy(value)
        if isinstance(value, th.Tensor) and value.numel() <= _MAX_COPIED_ITEMS:
            return value.clone()
        if type(value) is partial:
            return partial(self.isolate(value.func), *self.isolate(value.args), **self.isolate(value.keywords))
        return value

    def _copy_container(self, container: dict | list | set | deque | tuple) -> object:
        if len(container) > _MAX_VISITED_ITEMS:
            return copy.copy(container)
        if type(container) in (list, set, tuple):
            return type(container)(map(self.isolate, container))
        result = copy.copy(container)
        if isinstance(container, dict) and isinstance(result, dict):
            for key, item in container.items():
                result[self.isolate(key)] = self.isolate(item)
        return result

    def _copy_object(self, original: object) -> object:
        """Not with ``copy.copy``, which builds a whole new env if that is an ``EzPickle``."""
        kind: type = type(original)
        result: object = (SimpleNamespace if isinstance(original, SimpleNamespace) else object).__new__(kind)
        self._replacements[id(original)] = original, result  # its parts may refer back to it
        for name, part in getattr(original, "__dict__", {}).items():
            vars(result)[name] = self.isolate(part)
        for slot in (slot for base in kind.__mro__ for slot in vars(base).values()):
            if isinstance(slot, MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # it is empty or read-only
                    slot.__set__(result, self.isolate(slot.__get__(original)))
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
