"""Making a VecEnv from an env, or from a function that makes envs."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from stable_baselines3.common import env_util, vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.type_aliases import GymEnv

from sb3_shapefix.envs.adapt import VecEnvMember, single_env
from sb3_shapefix.envs.dummy import DummyVecEnv
from sb3_shapefix.envs.subproc import SubprocVecEnv
from sb3_shapefix.envs.vec_wrappers import AdaptVecEnv
from sb3_shapefix.signatures import like
from sb3_shapefix.spaces.observations import needs_encoding

_OURS: dict[object, type] = {vec_env.DummyVecEnv: DummyVecEnv, vec_env.SubprocVecEnv: SubprocVecEnv}


def as_vec_env(env: GymEnv, monitor: bool = True) -> vec_env.VecEnv:
    """
    Return ``env`` as a VecEnv whose observations a policy can take.

    :param monitor: Whether to record episode statistics, if ``env`` is no VecEnv and does not record them itself
    """
    if isinstance(env, vec_env.VecEnv):
        return AdaptVecEnv(env) if needs_encoding(env.observation_space) else env
    single = single_env(env)
    return DummyVecEnv([lambda: Monitor(single) if monitor and not env_util.is_wrapped(single, Monitor) else single])


def _vectorise(
    vec_env_cls: Callable[..., vec_env.VecEnv] | None, env_fns: list[Callable[[], gym.Env]], **kwargs: Any
) -> vec_env.VecEnv:
    vec_env_cls = _OURS.get(vec_env_cls) or vec_env_cls or DummyVecEnv
    if vec_env_cls not in _OURS.values():
        env_fns = [partial(lambda make: VecEnvMember(make()), env_fn) for env_fn in env_fns]
    return vec_env_cls(env_fns, **kwargs)


@like(env_util.make_vec_env)
def make_vec_env(*args: Any, **kwargs: Any) -> vec_env.VecEnv:
    call = inspect.signature(env_util.make_vec_env).bind(*args, **kwargs).arguments
    call["vec_env_cls"] = partial(_vectorise, call.get("vec_env_cls"))
    return env_util.make_vec_env(**call)
