"""The two layers above a VecEnv: one checks and encodes what comes up, one decodes the actions that go down."""

import itertools
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_shapefix.envs.adapt import CheckedVecEnv
from sb3_shapefix.envs.api import find_attribute, layers
from sb3_shapefix.envs.batches import batch_actions
from sb3_shapefix.envs.remote import runner
from sb3_shapefix.envs.vector import is_vector_env
from sb3_shapefix.errors import EnvContractError, UnsupportedSpaceError
from sb3_shapefix.spaces.actions import ActionCodec
from sb3_shapefix.spaces.masks import MaskReader
from sb3_shapefix.spaces.observations import ObservationCodec, max_lengths, needs_encoding
from sb3_shapefix.spaces.scalars import read_flags, read_rewards
from sb3_shapefix.spaces.spec_builder import MaxLength
from sb3_shapefix.spaces.values import InvalidValue
from sb3_shapefix.type_aliases import Info

# What these return needs no check if what they were given has had one.
_SAFE_WRAPPERS = (vec_env.VecNormalize, vec_env.VecFrameStack, vec_env.VecTransposeImage, vec_env.VecMonitor)


def first_env_attr(venv: VecEnv, name: str) -> object:
    """The first env's attribute, or None. A batched VecEnv may have no single envs to ask, and fail in any way."""
    try:
        return venv.get_attr(name, 0)[0] if venv.has_attr(name) else None
    except (AttributeError, TypeError, LookupError, NotImplementedError):
        return None


def _has_mask_array(env: gym.Env) -> bool:
    source = find_attribute(env, "action_masks")
    return source is not None and not callable(source)


class AdaptVecEnv(VecEnvWrapper):
    """What AdaptEnv does, as far as it can be done from above a VecEnv that is not ours."""

    def __init__(self, venv: VecEnv, max_length: MaxLength = None) -> None:
        codec = ObservationCodec(venv.observation_space, max_length if needs_encoding(venv.observation_space) else None)
        normalized = vec_env.is_vecenv_wrapped(venv, vec_env.VecNormalize)
        if normalized and not codec.identity:
            raise UnsupportedSpaceError(
                f"Observations from {venv.observation_space} must be encoded below VecNormalize, but this VecEnv "
                "does not do that. Build it with sb3_shapefix.make_vec_env, or wrap each env in AdaptEnv."
            )
        super().__init__(venv, observation_space=codec.space)
        self._read = codec.reader(allow_float_values=normalized)
        # SuperSuit's VecEnv hands its actions to a Gymnasium vector env as they are.
        self._batch_actions = is_vector_env([*layers(venv)][-1])
        self._steps = 0

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list:
        # The constructor of each wrapper asks for this, and a batched VecEnv may not answer.
        if attr_name == "render_mode" and first_env_attr(self.venv, attr_name) is None:
            return [getattr(self.venv, "render_mode", None) for _ in self._get_indices(indices)]
        return self.venv.get_attr(attr_name, indices)

    def read_reset(self, observations: object) -> VecEnvObs:
        try:
            return self._read(observations, (self.num_envs,))
        except InvalidValue as invalid:
            raise EnvContractError(f"{type(self.venv).__name__}.reset() returned {invalid}") from None

    def reset(self) -> VecEnvObs:
        return self.read_reset(self.venv.reset())

    def step(self, actions: np.ndarray) -> VecEnvStepReturn:
        return self._read_step(self.venv.step(self._for_env(actions)))

    def step_async(self, actions: np.ndarray) -> None:
        self.venv.step_async(self._for_env(actions))

    def _for_env(self, actions: np.ndarray) -> np.ndarray:
        return batch_actions(self.action_space, actions) if self._batch_actions else actions

    def step_wait(self) -> VecEnvStepReturn:
        return self._read_step(self.venv.step_wait())

    def _read_step(self, step: VecEnvStepReturn) -> VecEnvStepReturn:
        observations, rewards, dones, infos = step
        self._steps += 1
        count = self.num_envs
        try:
            observations = self._read(observations, (count,))
            rewards, dones = read_rewards(rewards, count), read_flags(dones, "done", count)
            for info in itertools.compress(infos, dones.tolist()):
                self._read_terminal(info)
        except InvalidValue as invalid:
            source = type(self.venv).__name__
            raise EnvContractError(f"{source}.step() returned {invalid} This was its step {self._steps}.") from None
        return observations, rewards, dones, infos

    def _read_terminal(self, info: Info) -> None:
        try:
            if info.get("terminal_observation") is not None:
                info["terminal_observation"] = self._read(info["terminal_observation"])
        except InvalidValue as invalid:
            # After a true end its value is never used, and many VecEnvWrappers do not bother to convert it.
            if info.get("TimeLimit.truncated") or self.observation_space is not self.venv.observation_space:
                raise InvalidValue(f"in info['terminal_observation'] {invalid}") from None

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list:
        if method_name != "action_masks":
            return self.venv.env_method(method_name, *args, indices=indices, **kwargs)
        if self._mask_is_array:
            masks = self.venv.get_attr(method_name, indices)
        else:
            masks = self.venv.env_method(method_name, *args, indices=indices, **kwargs)
        try:
            return [self._mask_reader.read(mask)[0] for mask in masks]
        except InvalidValue as invalid:
            raise EnvContractError(f"action_masks() returned {invalid}") from None

    @cached_property
    def _mask_reader(self) -> MaskReader:
        return MaskReader(self.action_space)

    @cached_property
    def _mask_is_array(self) -> bool:
        """This is asked beside the env, as a worker of upstream's would die of calling an array."""
        return runner(self.venv)(_has_mask_array)


def checked(venv: VecEnv) -> VecEnv:
    """``venv``, or a layer above it, such that all that comes out has been checked."""
    source = next(layer for layer in layers(venv) if type(layer) not in _SAFE_WRAPPERS)
    return venv if isinstance(source, CheckedVecEnv | AdaptVecEnv) else AdaptVecEnv(venv)


def native_observation_space(venv: VecEnv) -> spaces.Space | None:
    """The env's own observation space if it is encoded somewhere in or below ``venv``, else None."""
    native = _space_below_encoding(venv)
    if not isinstance(native, spaces.Space) or not needs_encoding(native):
        return None
    try:
        ObservationCodec(native, max_lengths(native, venv.observation_space))
    except UnsupportedSpaceError:  # a wrapper has dropped a list, and its bound with it
        return None
    return native


def _space_below_encoding(venv: VecEnv) -> object:
    for layer in layers(venv):
        if isinstance(layer, AdaptVecEnv) and needs_encoding(layer.venv.observation_space):
            return layer.venv.observation_space
    return first_env_attr(venv, "native_observation_space") if isinstance(venv.observation_space, spaces.Dict) else None


class RolloutView(VecEnvWrapper):
    """
    The env as a policy sees it. Only training holds one, so every other env takes native actions.

    :param venv: The env, which all attributes are read from and written to
    :param actions: Decodes the policy's actions
    """

    def __init__(self, venv: VecEnv, actions: ActionCodec) -> None:
        source = checked(venv)
        own = {"num_envs": venv.num_envs, "observation_space": venv.observation_space, "action_space": actions.space}
        vars(self).update(own, venv=venv, action_codec=actions, checked_env=source, env_method=source.env_method)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "venv" not in vars(self):
            raise AttributeError(name)
        return getattr(self.venv, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.venv, name, value)

    def __reduce__(self) -> tuple:
        return RolloutView, (self.venv, self.action_codec)  # no VecEnvWrapper can be copied, so not the checking one

    def read_reset(self, observations: VecEnvObs) -> VecEnvObs:
        """Check what ``venv.reset()`` returned, if that has not been done."""
        return observations if self.checked_env is self.venv else self.checked_env.read_reset(observations)

    def reset(self) -> VecEnvObs:
        return self.checked_env.reset()

    def step(self, actions: np.ndarray) -> VecEnvStepReturn:
        return self.checked_env.step(self.action_codec.decode(actions, self.num_envs))

    def step_async(self, actions: np.ndarray) -> None:
        self.checked_env.step_async(self.action_codec.decode(actions, self.num_envs))

    def step_wait(self) -> VecEnvStepReturn:
        return self.checked_env.step_wait()
