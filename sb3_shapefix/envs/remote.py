"""Run a function next to the first env of a VecEnv, in whichever process that is."""

import gc
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
from stable_baselines3.common import vec_env

from sb3_shapefix.envs.api import GymnasiumApi
from sb3_shapefix.envs.dummy import DummyVecEnv
from sb3_shapefix.envs.subproc import SubprocVecEnv
from sb3_shapefix.errors import HindsightError

Runner = Callable[..., Any]  # run(function, *args) returns function(env, *args)

_ATTRIBUTE = "run_for_hindsight"


def layers(env: Any) -> Iterator[Any]:
    """A gym env's or a VecEnv's wrappers, outermost first, and then what they wrap."""
    yield env
    kind, below = (gym.Wrapper, "env") if isinstance(env, gym.Env) else (vec_env.VecEnvWrapper, "venv")
    while isinstance(env, kind):
        env = getattr(env, below)
        yield env


class _Resident:
    """
    Lives on an env in a worker of upstream's SubprocVecEnv, where ``set_attr`` puts it and ``env_method`` calls it.

    That worker dies of any exception and of any reply that cannot be pickled, the env included. So the work goes
    to the env, and errors come back as values.
    """

    _env: gym.Env | None = None

    def __reduce__(self) -> tuple[type, tuple]:
        return _Resident, ()

    def _find_env(self) -> gym.Env:
        # No call of a VecEnv passes the env to anything, so look for the one that holds this object.
        envs = [candidate for candidate in gc.get_objects() if issubclass(type(candidate), gym.Env)]
        holder = next(env for env in envs if vars(env).get(_ATTRIBUTE) is self)
        # Our own wrappers hand attributes down, so they may be above the holder.
        while above := [env for env in envs if isinstance(env, GymnasiumApi) and env.env is holder]:
            holder = above[0]
        return holder

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            if self._env is None:
                self._env = self._find_env()
            return function(self._env, *args)
        except Exception:
            return HindsightError(f"Relabelling failed in the first env's process.\n{traceback.format_exc()}")


class _Facade(gym.Env):
    """Stands in for the envs of a VecEnv of another kind, of which only ``env_method`` is known."""

    def __init__(self, venv: vec_env.VecEnv) -> None:
        self.observation_space, self._venv = venv.observation_space, venv

    def compute_reward(self, *args: Any) -> Any:
        return self._venv.env_method("compute_reward", *args, indices=[0])[0]


def runner(venv: vec_env.VecEnv) -> Runner:
    """The functions that the result takes must be picklable, as must their arguments and results."""
    *_, base = layers(venv)
    if isinstance(base, DummyVecEnv | SubprocVecEnv):
        return lambda *call: base.env_method("run_with_env", *call, indices=[0])[0]
    if isinstance(base, vec_env.DummyVecEnv):
        return lambda function, *args: function(base.envs[0], *args)
    if not isinstance(base, vec_env.SubprocVecEnv):
        facade = _Facade(venv=base)
        return lambda function, *args: function(facade, *args)

    def run(*call: Any) -> Any:
        (result,) = base.env_method(_ATTRIBUTE, *call, indices=[0])
        if isinstance(result, HindsightError):
            raise result
        return result

    base.set_attr(_ATTRIBUTE, _Resident(), indices=[0])
    return run
