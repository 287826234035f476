"""The wrapper that checks everything an env returns, and encodes its observations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import unwrap_wrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices
from stable_baselines3.common.vec_env.patch_gym import _patch_env

from sb3_shapefix.envs.api import set_attribute
from sb3_shapefix.envs.checked import CheckedEnv
from sb3_shapefix.envs.remote import EnvDelegate
from sb3_shapefix.envs.vector import is_vector_env
from sb3_shapefix.errors import SpaceMismatchError, UnsupportedSpaceError
from sb3_shapefix.spaces.observations import ObservationCodec
from sb3_shapefix.spaces.spec_builder import MaxLength
from sb3_shapefix.spaces.tree import walk_leaves

#: The name under which a VecEnv's member offers its mask as a method, even if the env has it as an array
MASK_METHOD = "flat_action_masks"


def single_env(env: object) -> gym.Env:
    """Return ``env`` as a Gymnasium env, or say why it is none."""
    if is_vector_env(env):
        raise UnsupportedSpaceError(
            f"A single env is needed here, but {type(env).__name__} is a Gymnasium VectorEnv. Pass it straight to the "
            "algorithm, or to sb3_shapefix.as_vec_env."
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

    :param env: Any env
    :param max_length: The most items in a Sequence or nodes in a Graph, or a dict of such bounds by path
    """

    def __init__(self, env: gym.Env, max_length: MaxLength = None) -> None:
        env = single_env(env)
        # What is set after the base's __init__ goes to the env below.
        codec, inner = ObservationCodec(env.observation_space, max_length), unwrap_wrapper(env, AdaptEnv)
        self.native_observation_space: spaces.Space = getattr(inner, "native_observation_space", env.observation_space)
        checked_below = isinstance(env.env if isinstance(env, Monitor) else env, AdaptEnv)
        super().__init__(env, None if checked_below else codec.reader())
        vars(self)["_observation_space"] = codec.space

    @property
    def action_masks(self) -> Callable[[], np.ndarray]:
        """The env's ``action_masks``, made flat. A property, so that it exists only if the env has one."""
        source = self.env.get_wrapper_attr("action_masks")
        return partial(self.read_action_mask, source) if self.mask_reader.choices else source


class VecEnvMember(AdaptEnv):
    """The AdaptEnv that a VecEnv adds. ``get_attr``, ``set_attr`` and ``env_method`` reach the env through it."""

    def get_wrapper_attr(self, name: str) -> Any:
        if name == MASK_METHOD:
            return self.action_masks
        if name == EnvDelegate.ATTRIBUTE:
            return EnvDelegate(self)
        if name == "native_observation_space":
            return self.native_observation_space
        found = self.env.get_wrapper_attr(name)
        return self.action_masks if name == "action_masks" and callable(found) else found

    def _set_below(self, name: str, value: object) -> None:
        set_attribute(self.env, name, value)


class CheckedVecEnv(VecEnv):
    """What the VecEnvs share whose envs are each a :class:`VecEnvMember`."""

    #: How often ``reset`` has been called. A model notices by it that someone else has reset its env.
    reset_count = 0

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list:
        name = MASK_METHOD if method_name == "action_masks" else method_name
        return super().env_method(name, *method_args, indices=indices, **method_kwargs)  # type: ignore[safe-super]


def require_alike(envs: Sequence[tuple[spaces.Space, spaces.Space]]) -> None:
    """A VecEnv goes by its first env's observation and action space. Bounds may differ, but not shapes or starts."""

    def outline(space: spaces.Space) -> list[tuple]:
        return [(path, part.shape, np.ravel(getattr(part, "start", 0)).tolist()) for path, part in walk_leaves(space)]

    for index, pair in enumerate(envs[1:], 1):
        for name, first, other in zip(("observation_space", "action_space"), envs[0], pair, strict=True):
            if outline(first) != outline(other):
                raise SpaceMismatchError(
                    f"Env {index} has the {name} {other}, but env 0 has {first}. Give all envs of a VecEnv the same."
                )
