"""The wrapper that checks everything an env returns, and encodes its observations."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import unwrap_wrapper
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.patch_gym import _patch_env

from sb3_shapefix.envs.checked import CheckedEnv
from sb3_shapefix.envs.remote import EnvDelegate
from sb3_shapefix.errors import SpaceMismatchError, UnsupportedSpaceError
from sb3_shapefix.spaces.observations import ObservationCodec
from sb3_shapefix.spaces.tree import leaves


def single_env(env: object) -> gym.Env:
    """Return ``env`` as a Gymnasium env, or say why it is none."""
    if isinstance(getattr(env, "unwrapped", env), gym.vector.VectorEnv):
        raise UnsupportedSpaceError(
            f"{type(env).__name__} is a Gymnasium VectorEnv, but Stable-Baselines3 has its own way to run several "
            "envs. Use sb3_shapefix.make_vec_env(env_id, n_envs=...) instead."
        )
    if isinstance(env, VecEnv | str | type):
        raise UnsupportedSpaceError(
            f"A single env is needed here, but this is {env!r}. Pass what gymnasium.make or your env's class returns."
        )
    return _patch_env(env)


class AdaptEnv(CheckedEnv):
    """
    Check what ``env`` returns, repair what has one reading, and encode observations that upstream cannot take.

    Actions stay the env's own. The algorithms and VecEnvs of this package add the wrapper themselves; it is for
    tools that build their own VecEnv.

    :param env: Any env with fixed-size spaces
    """

    def __init__(self, env: gym.Env) -> None:
        env = single_env(env)
        # What is set after the base's __init__ goes to the env below.
        codec, inner = ObservationCodec(env.observation_space), unwrap_wrapper(env, AdaptEnv)
        self.native_observation_space: spaces.Space = getattr(inner, "native_observation_space", env.observation_space)
        super().__init__(env, codec.reader())
        vars(self)["_observation_space"] = codec.space

    @property
    def action_masks(self) -> Callable[[], np.ndarray]:
        """The env's ``action_masks``, made flat. A property, so that it exists only if the env has one."""
        method = self.env.get_wrapper_attr("action_masks")
        return self.read_action_mask if self.mask_reader.choices and callable(method) else method


class VecEnvMember(AdaptEnv):
    """The AdaptEnv that a VecEnv adds. ``get_attr`` and ``env_method`` reach the caller's env through it."""

    def get_wrapper_attr(self, name: str) -> Any:
        if name == EnvDelegate.ATTRIBUTE:
            return EnvDelegate(self)
        own = name in ("action_masks", "native_observation_space")
        return getattr(self, name) if own else self.env.get_wrapper_attr(name)


def require_alike(envs: Sequence[tuple[spaces.Space, spaces.Space]]) -> None:
    """A VecEnv goes by its first env's observation and action space. Bounds may differ, but not shapes or offsets."""

    def outline(space: spaces.Space) -> list[tuple]:
        return [
            (path, part.shape, np.ravel(getattr(part, "start", 0)).any() and str(part.start))
            for path, part in leaves(space)
        ]

    for index, pair in enumerate(envs[1:], 1):
        for name, first, other in zip(("observation_space", "action_space"), envs[0], pair, strict=True):
            if outline(first) != outline(other):
                raise SpaceMismatchError(
                    f"Env {index} has the {name} {other}, but env 0 has {first}. Give all envs of a VecEnv the same."
                )
