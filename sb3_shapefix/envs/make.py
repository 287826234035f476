"""Making a VecEnv from an env, or from a function that makes envs."""

import inspect
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import gymnasium as gym
from stable_baselines3.common import env_util, vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.type_aliases import GymEnv

from sb3_shapefix.envs.adapt import AdaptEnv, VecEnvMember, single_env
from sb3_shapefix.envs.api import layers
from sb3_shapefix.envs.dummy import DummyVecEnv
from sb3_shapefix.envs.subproc import SubprocVecEnv
from sb3_shapefix.envs.vec_wrappers import AdaptVecEnv
from sb3_shapefix.envs.vector import GymnasiumVecEnv, is_vector_env
from sb3_shapefix.errors import UnsupportedSpaceError
from sb3_shapefix.signatures import like
from sb3_shapefix.spaces.observations import needs_encoding
from sb3_shapefix.spaces.spec_builder import MaxLength

_OURS: dict[object, type] = {vec_env.DummyVecEnv: DummyVecEnv, vec_env.SubprocVecEnv: SubprocVecEnv}


def _refuse_wrapped_vector_env(venv: vec_env.VecEnv) -> None:
    """Upstream's wrappers take a Gymnasium vector env without complaint, but cannot step it."""
    for wrapper, inner in pairwise(layers(venv)):
        if is_vector_env(inner) and type(wrapper).__module__.startswith("stable_baselines3."):
            name = type(wrapper).__name__
            raise UnsupportedSpaceError(
                f"{name} wraps a VecEnv, but it was given a Gymnasium vector env. Convert that first: "
                f"{name}(sb3_shapefix.as_vec_env(env))."
            )


def as_vec_env(
    env: GymEnv | gym.vector.VectorEnv, monitor: bool = True, max_length: MaxLength = None
) -> vec_env.VecEnv:
    """
    Return ``env`` as a VecEnv whose observations a policy can take, ready for wrappers such as VecNormalize.

    :param env: A single env, a Gymnasium vector env, or a VecEnv
    :param monitor: Whether a single env that has no Monitor gets one
    :param max_length: As for :class:`AdaptEnv`. It applies only to observations that are not encoded yet.
    """
    if is_vector_env(env):
        return AdaptVecEnv(GymnasiumVecEnv(env), max_length)
    if isinstance(env, vec_env.VecEnv):
        _refuse_wrapped_vector_env(env)
        return AdaptVecEnv(env, max_length) if needs_encoding(env.observation_space) else env
    single = single_env(env)
    if monitor and not env_util.is_wrapped(single, Monitor):
        single = Monitor(single)
    if max_length and needs_encoding(single.observation_space):
        single = AdaptEnv(single, max_length)
    return DummyVecEnv([lambda: single])


def _vectorise(
    vec_env_cls: Callable[..., vec_env.VecEnv] | None, env_fns: list[Callable[[], gym.Env]], **kwargs: Any
) -> vec_env.VecEnv:
    vec_env_cls = _OURS.get(vec_env_cls) or vec_env_cls or DummyVecEnv
    if vec_env_cls not in _OURS.values():
        env_fns = [partial(lambda make: VecEnvMember(make()), env_fn) for env_fn in env_fns]
    return vec_env_cls(env_fns, **kwargs)


def _on_our_vec_envs(make: Callable[..., vec_env.VecEnv], *args: Any, **kwargs: Any) -> vec_env.VecEnv:
    call = inspect.signature(make).bind(*args, **kwargs).arguments
    call["vec_env_cls"] = partial(_vectorise, call.get("vec_env_cls"))
    return make(**call)


@like(env_util.make_vec_env)
def make_vec_env(*args: Any, **kwargs: Any) -> vec_env.VecEnv:
    return _on_our_vec_envs(env_util.make_vec_env, *args, **kwargs)


@like(env_util.make_atari_env)
def make_atari_env(*args: Any, **kwargs: Any) -> vec_env.VecEnv:
    return _on_our_vec_envs(env_util.make_atari_env, *args, **kwargs)
