"""``make_vec_env``, on the VecEnvs of this package."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from stable_baselines3.common import env_util, vec_env

from sb3_shapefix.envs.adapt import adapt
from sb3_shapefix.envs.dummy import DummyVecEnv
from sb3_shapefix.envs.subproc import SubprocVecEnv
from sb3_shapefix.signatures import like

_OURS = {None: DummyVecEnv, vec_env.DummyVecEnv: DummyVecEnv, vec_env.SubprocVecEnv: SubprocVecEnv}


def _make_adapted(env_fn: Callable[[], gym.Env]) -> gym.Env:
    return adapt(env_fn())


def _vectorise(vec_env_cls: Any, env_fns: list[Callable[[], gym.Env]], **kwargs: Any) -> vec_env.VecEnv:
    vec_env_cls = _OURS.get(vec_env_cls, vec_env_cls)
    if vec_env_cls not in _OURS.values():
        env_fns = [partial(_make_adapted, env_fn) for env_fn in env_fns]
    return vec_env_cls(env_fns, **kwargs)


@like(env_util.make_vec_env)
def make_vec_env(*args: Any, **kwargs: Any) -> vec_env.VecEnv:
    call = inspect.signature(env_util.make_vec_env).bind(*args, **kwargs).arguments
    call["vec_env_cls"] = partial(_vectorise, call.get("vec_env_cls"))
    return env_util.make_vec_env(**call)
