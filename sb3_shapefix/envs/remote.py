"""Running a function beside an env, in whichever process that env lives."""

import gc
import pickle
import traceback
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import cloudpickle
import gymnasium as gym
from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from sb3_shapefix.envs.api import layers

#: ``run(function, *args)`` returns ``function(env, *args)``
Runner: TypeAlias = Callable[..., Any]
Reply = TypeVar("Reply")


class WorkerTraceback(Exception):
    """Where in the worker process the error below was raised."""


class Failure:
    """A worker's reply in place of the one that an exception prevented."""

    def __init__(self, error: Exception) -> None:
        self._trace = traceback.format_exc()
        try:
            self._error = cloudpickle.dumps(error)
            pickle.loads(self._error)
        except Exception:  # not every exception survives pickling, but its message must
            self._error = pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))

    @staticmethod
    def check(reply: "Reply | Failure") -> Reply:
        """Return ``reply``, or raise the exception that it stands for."""
        if isinstance(reply, Failure):
            raise pickle.loads(reply._error) from WorkerTraceback(f"\n{reply._trace}")
        return reply


class EnvDelegate:
    """
    An attribute of an env that runs functions on it, when ``env_method`` calls it.

    Errors come back as values, since a worker of upstream's dies of any exception.
    """

    ATTRIBUTE = "run_with_env"

    def __init__(self, env: gym.Env | None = None) -> None:
        self._env = env

    def __call__(self, function: Callable[..., Reply], *args: Any) -> Reply | Failure:
        if self._env is None:  # it came by `set_attr`, which does not tell it where it is
            envs = (candidate for candidate in gc.get_objects() if issubclass(type(candidate), gym.Env))
            holders = [env for env in envs if any(vars(layer).get(self.ATTRIBUTE) is self for layer in layers(env))]
            self._env = max(holders, key=lambda env: len([*layers(env)]))
        try:
            return function(self._env, *args)
        except Exception as error:
            return Failure(error)


class RunsBesideEnvs(vec_env.VecEnv):
    """A VecEnv that has its own way to its envs."""

    #: Whether its observations are those of the envs that it runs functions on
    shows_its_envs: bool

    @abstractmethod
    def run_beside_envs(self, function: Callable[..., Reply], *args: Any, indices: VecEnvIndices = None) -> list[Reply]:
        """Return ``function(env, *args)`` for each env."""


class _RewardOnlyEnv(gym.Env):
    """Stands in for the envs of a VecEnv of another kind, of which only ``env_method`` is known."""

    def __init__(self, venv: vec_env.VecEnv) -> None:
        self.observation_space, self._venv = venv.observation_space, venv

    def compute_reward(self, *args: Any) -> object:
        return self._venv.env_method("compute_reward", *args, indices=[0])[0]


def runner(venv: vec_env.VecEnv) -> Runner:
    """Run functions beside the first env. They must be picklable, as must their arguments and results."""
    base = [layer for layer in layers(venv) if isinstance(layer, vec_env.VecEnv)][-1]
    if isinstance(base, vec_env.DummyVecEnv):
        return lambda function, *args: function(base._get_target_envs(0)[0], *args)
    if isinstance(base, RunsBesideEnvs) and base.shows_its_envs:
        return lambda *call: base.run_beside_envs(*call, indices=0)[0]
    if not isinstance(base, vec_env.SubprocVecEnv):
        return lambda function, *args: function(_RewardOnlyEnv(base), *args)
    if not base.has_attr(EnvDelegate.ATTRIBUTE):
        base.set_attr(EnvDelegate.ATTRIBUTE, EnvDelegate())
    return lambda *call: Failure.check(base.env_method(EnvDelegate.ATTRIBUTE, *call, indices=[0])[0])
