"""Mending what goes wrong above a VecNormalize: integers lose their fractions, and images their transposition."""

import warnings
from typing import cast

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
    is_vecenv_wrapped,
    unwrap_vec_wrapper,
)

from sb3_shapefix.envs.frozen import normalizers_of
from sb3_shapefix.envs.preprocessing import observation_statistics
from sb3_shapefix.errors import ShapefixWarning
from sb3_shapefix.type_aliases import Observation


def warn_if_normalized_twice(venv: VecEnv) -> None:
    """Two VecNormalize may share the work, such as one for observations and one for rewards."""
    layers = normalizers_of(venv)
    keys = [key for layer in layers for key in observation_statistics(layer)]
    if len(keys) > len(set(keys)):
        warnings.warn(
            f"The env has {len(layers)} VecNormalize wrappers, so observations are normalised twice. Keep one. The env "
            "of a loaded model has it already, if the checkpoint holds statistics.",
            ShapefixWarning,
            stacklevel=1,
        )


def _as_floats(array: np.ndarray, filled: int | None = None) -> np.ndarray:
    if array.dtype.kind == "f":
        return array
    floats = np.zeros(array.shape, np.result_type(array.dtype, np.float32))
    floats[:filled] = array[:filled]  # the rest of a replay buffer takes no memory until it is written
    return floats


def with_floats(arrays: Observation, normalizer: VecNormalize | None, filled: int | None = None) -> Observation:
    """Convert those of an array or a dict of arrays that ``normalizer`` covers."""
    keys = observation_statistics(normalizer)
    if isinstance(arrays, dict):
        return {key: _as_floats(array, filled) if key in keys else array for key, array in arrays.items()}
    return _as_floats(arrays, filled) if keys else arrays


def float_space(space: spaces.Space, normalizer: VecNormalize | None) -> spaces.Space:
    """``space``, with floats for each integer Box that ``normalizer`` covers."""
    keys = observation_statistics(normalizer)

    def convert(key: str | None, part: spaces.Space) -> spaces.Space:
        return spaces.Box(-np.inf, np.inf, part.shape) if key in keys and np.dtype(part.dtype).kind != "f" else part

    if keys and isinstance(space, spaces.Dict):
        return spaces.Dict([(key, convert(key, part)) for key, part in space.spaces.items()])
    return convert(None, space)


def stack_floats(venv: VecEnv) -> VecNormalize | None:
    """Make each VecFrameStack above a VecNormalize hold floats. Return that VecNormalize, if there is one."""
    if not isinstance(venv, VecEnvWrapper):
        return None
    normalizer = venv if isinstance(venv, VecNormalize) else stack_floats(venv.venv)
    if isinstance(venv, VecFrameStack):
        stacks = getattr(venv.stacked_obs, "sub_stacked_observations", {None: venv.stacked_obs})
        for key in stacks.keys() & observation_statistics(normalizer).keys():
            stacks[key].stacked_obs = _as_floats(stacks[key].stacked_obs)
    return normalizer


class TransposedOriginals:
    """A VecNormalize as a replay buffer needs it when a VecTransposeImage lies above: with images channels first."""

    normalizer: VecNormalize
    _transposer: VecTransposeImage

    def __init__(self, normalizer: VecNormalize, transposer: VecTransposeImage) -> None:
        vars(self).update(normalizer=normalizer, _transposer=transposer)

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self).get("normalizer"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.normalizer, name, value)

    def get_original_obs(self) -> Observation:
        return self._transposer.transpose_observations(self.normalizer.get_original_obs())


def with_transposed_originals(normalizer: VecNormalize | None, venv: VecEnv) -> VecNormalize | None:
    """Only images that are not normalised stay images, so nothing else about ``normalizer`` needs to change."""
    transposer = unwrap_vec_wrapper(venv, VecTransposeImage)
    if normalizer is None or transposer is None or not is_vecenv_wrapped(transposer, VecNormalize):
        return normalizer
    return cast(VecNormalize, TransposedOriginals(normalizer, transposer))
