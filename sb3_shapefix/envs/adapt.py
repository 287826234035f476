"""The wrapper that checks everything an env returns, and encodes its observations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3.common.env_util import unwrap_wrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.patch_gym import _patch_env

from sb3_shapefix.envs.api import GymnasiumApi, shield_wrappers
from sb3_shapefix.errors import UnsupportedSpaceError
from sb3_shapefix.spaces.masks import MaskReader
from sb3_shapefix.spaces.observations import ObservationCodec
from sb3_shapefix.spaces.tree import leaves
from sb3_shapefix.spaces.values import Misfit


def single_env(env: Any) -> gym.Env:
    """Return ``env`` as a Gymnasium env, or say why it is none."""
    if isinstance(getattr(env, "unwrapped", env), gym.vector.VectorEnv):
        raise UnsupportedSpaceError(
            f"{type(env).__name__} is a Gymnasium VectorEnv, but Stable-Baselines3 has its own way to run several "
            "envs. Use sb3_shapefix.make_vec_env(env_id, n_envs=...) instead."
        )
    return _patch_env(env)


class AdaptEnv(GymnasiumApi):
    """
    Check what ``env`` returns, repair what has one reading, and encode observations that upstream cannot take.

    Actions stay the env's own. The algorithms and VecEnvs of this package add the wrapper themselves; it is for
    tools that build their own VecEnv.

    :param env: Any env with fixed-size spaces
    """

    def __init__(self, env: gym.Env) -> None:
        env = single_env(env)
        shield_wrappers(env)
        # Set first: what is set after GymnasiumApi.__init__ goes to the env below.
        self.codec = ObservationCodec(env.observation_space)
        discrete = not any(isinstance(leaf.space, spaces.Box) for leaf in leaves(env.action_space, "action_space"))
        self._mask_reader = MaskReader(env.action_space) if discrete else None
        inner = unwrap_wrapper(env, AdaptEnv)
        self.native_observation_space: spaces.Space = (
            inner.native_observation_space if isinstance(inner, AdaptEnv) else env.observation_space
        )
        super().__init__(env, self.codec.reader())
        self._observation_space = self.codec.space

    def run_with_env(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call ``function(self, *args)``. Through ``env_method``, that runs where the env lives."""
        return function(self, *args)

    @property
    def action_masks(self) -> Callable[..., Any]:
        """The env's ``action_masks``, made flat. A property, so that it exists only if the env has one."""
        method = self.env.get_wrapper_attr("action_masks")
        return partial(self._flat_mask, self._mask_reader, method) if self._mask_reader and callable(method) else method

    def _flat_mask(self, reader: MaskReader, method: Callable[[], Any]) -> Any:
        try:
            return reader.read(method())[0]
        except Misfit as misfit:
            raise self.contract_error("action_masks()", misfit) from None


def adapt(env: gym.Env) -> gym.Env:
    """Wrap ``env`` in :class:`AdaptEnv`, unless that would only repeat the checks of one that it has."""
    return env if isinstance(env.env if isinstance(env, Monitor) else env, AdaptEnv) else AdaptEnv(env)
