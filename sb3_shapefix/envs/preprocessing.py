"""
What the wrappers of a VecEnv do to observations: normalising, stacking frames and transposing images.

A checkpoint records it as plain data. :class:`Preprocessor` carries a record out with no env, and
:mod:`sb3_shapefix.envs.restore` applies one to another VecEnv.
"""

from collections.abc import Hashable, Iterator
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple, TypeAlias, TypedDict, TypeVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack, VecNormalize, VecTransposeImage

from sb3_shapefix.errors import InputError
from sb3_shapefix.overrides import uses_default_methods
from sb3_shapefix.type_aliases import Observation

T = TypeVar("T")
#: A value for each key of a Dict observation. The key None stands for an observation that is not a Dict.
PerKey: TypeAlias = dict[Hashable, T]
Shape: TypeAlias = tuple[int, ...]
#: The last stack of frames, under the position of its step in :attr:`Preprocessor.steps`
Frames: TypeAlias = dict[int, np.ndarray]


class Moments(TypedDict):
    """The fields of a ``RunningMeanStd``."""

    mean: np.ndarray
    var: np.ndarray
    count: float


class _Subclass(TypedDict, total=False):
    subclass: str  # the name of a user's class that has a formula of its own for observations


class NormalizeRecord(_Subclass):
    wrapper: Literal["VecNormalize"]
    training: bool
    norm_reward: bool
    clip_obs: float
    clip_reward: float
    gamma: float
    epsilon: float
    observations: PerKey[Moments]  # empty with norm_obs=False
    returns: Moments


class StackRecord(TypedDict):
    wrapper: Literal["VecFrameStack"]
    n_stack: int
    frame_shapes: PerKey[Shape]
    channels_first: PerKey[bool]


class TransposeRecord(TypedDict):
    wrapper: Literal["VecTransposeImage"]
    image_shapes: PerKey[Shape]  # channels last


class CustomRecord(TypedDict):
    """A wrapper that may change observations in a way that cannot be recorded."""

    wrapper: Literal["custom"]
    name: str
    changes_space: bool


WrapperRecord: TypeAlias = NormalizeRecord | StackRecord | TransposeRecord | CustomRecord


class Preprocessing(TypedDict):
    """Holds only builtins, arrays and a space, so that upstream can unpickle it."""

    observation_space: spaces.Space  # below the first of the wrappers
    wrappers: list[WrapperRecord]  # the innermost first


def per_key(value: T | dict[str, T]) -> PerKey[T]:
    """See an observation, or anything that is kept for each of its keys, as a dict. A dict is not copied."""
    return value if isinstance(value, dict) else {None: value}  # type: ignore[return-value]


def parts_of(space: spaces.Space) -> PerKey[spaces.Space]:
    return per_key(space.spaces if isinstance(space, spaces.Dict) else space)


def shapes_of(space: spaces.Space) -> PerKey[Shape]:
    return {key: part.shape or () for key, part in parts_of(space).items()}


def wrappers_of(venv: VecEnv) -> list[VecEnvWrapper]:
    """The layers of ``venv``, the innermost first."""
    return [*wrappers_of(venv.venv), venv] if isinstance(venv, VecEnvWrapper) else []


def _moments(statistics: RunningMeanStd) -> Moments:
    return Moments(mean=np.array(statistics.mean), var=np.array(statistics.var), count=float(statistics.count))


def observation_statistics(layer: VecNormalize | None) -> PerKey[RunningMeanStd]:
    """Those of the keys that ``layer`` normalises."""
    if layer is None or not layer.norm_obs:
        return {}
    statistics = layer.obs_rms
    if isinstance(statistics, dict):
        return {key: statistics[key] for key in layer.norm_obs_keys or ()}
    return {None: statistics}


def uses_default_formula(layer: VecNormalize) -> bool:
    return uses_default_methods(layer, VecNormalize, "normalize_obs", "_normalize_obs")


def record_normalizer(layer: VecNormalize) -> NormalizeRecord:
    record = NormalizeRecord(
        wrapper="VecNormalize",
        training=bool(layer.training),
        norm_reward=bool(layer.norm_reward),
        clip_obs=float(layer.clip_obs),
        clip_reward=float(layer.clip_reward),
        gamma=float(layer.gamma),
        epsilon=float(layer.epsilon),
        observations={key: _moments(statistics) for key, statistics in observation_statistics(layer).items()},
        returns=_moments(layer.ret_rms),
    )
    if layer.norm_obs and not uses_default_formula(layer):
        record["subclass"] = type(layer).__name__
    return record


def record_wrapper(layer: VecEnvWrapper) -> WrapperRecord | None:
    """Return None for a layer that leaves observations as they are, or only checks and encodes them."""
    below = layer.venv.observation_space
    if isinstance(layer, VecNormalize):
        return record_normalizer(layer)
    if isinstance(layer, VecFrameStack):
        stack = layer.stacked_obs
        stacks = per_key(stack.sub_stacked_observations if isinstance(below, spaces.Dict) else stack)
        first = {key: bool(part.channels_first) for key, part in stacks.items()}
        return StackRecord(
            wrapper="VecFrameStack", n_stack=int(stack.n_stack), frame_shapes=shapes_of(below), channels_first=first
        )
    if isinstance(layer, VecTransposeImage) and not layer.skip:
        shapes = shapes_of(below)
        keys = layer.image_space_keys if isinstance(below, spaces.Dict) else shapes
        return TransposeRecord(wrapper="VecTransposeImage", image_shapes={key: shapes[key] for key in keys})
    package = type(layer).__module__.partition(".")[0]
    if package == "sb3_shapefix" or not isinstance(layer.venv, VecEnv):  # the latter adapts another kind of vector env
        return None
    changes_space = layer.observation_space is not below and layer.observation_space != below
    if package == "stable_baselines3" and not changes_space:
        return None
    return CustomRecord(wrapper="custom", name=type(layer).__name__, changes_space=changes_space)


def record_preprocessing(venv: VecEnv) -> Preprocessing:
    """Take a snapshot of the wrappers of ``venv``, with their settings and statistics."""
    recorded = [(layer, record) for layer in wrappers_of(venv) if (record := record_wrapper(layer))]
    below = recorded[0][0].venv if recorded else venv
    return Preprocessing(observation_space=below.observation_space, wrappers=[record for _, record in recorded])


def preprocessing_of(model: object) -> Preprocessing | None:
    """The record of a model's env, or else of its checkpoint. A model of upstream's has only the first."""
    env = model.env if isinstance(model, BaseAlgorithm) else None
    return getattr(model, "preprocessing", None) if env is None else record_preprocessing(env)


def normalizes(preprocessing: Preprocessing | None) -> bool:
    """Whether observations are normalised."""
    return preprocessing is not None and any(record.get("observations") for record in preprocessing["wrappers"])


def stacks_frames(preprocessing: Preprocessing | None) -> bool:
    return preprocessing is not None and any("n_stack" in record for record in preprocessing["wrappers"])


class Normalize(NamedTuple):
    """The vectors of a Dict are joined and normalised as one, which takes a fraction of the calls."""

    parts: PerKey[tuple]  # where each key lies along the last axis
    mean: np.ndarray
    std: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, record: NormalizeRecord, keys: list[Hashable]) -> "Normalize":
        moments = [record["observations"][key] for key in keys]
        mean, var = (np.concatenate([each[name] for each in moments], -1) for name in ("mean", "var"))
        ends = pairwise([0, *accumulate(each["mean"].shape[-1] for each in moments)])
        parts = {key: (..., slice(*end)) for key, end in zip(keys, ends, strict=True)}
        high = np.full_like(mean, record["clip_obs"])
        return cls(parts, mean, np.sqrt(var + record["epsilon"]), -high, high)


class Stack(NamedTuple):
    key: Hashable
    n_stack: int
    axis: int  # from the end, so that a batch axis makes no difference
    newer: tuple  # the index of all frames but the oldest


class Transpose(NamedTuple):
    """Puts an image's channels first."""

    key: Hashable


def _steps(record: WrapperRecord) -> Iterator[Normalize | Stack | Transpose]:
    if record["wrapper"] == "VecNormalize":
        if "subclass" in record:
            raise InputError(
                f"The model was trained under {record['subclass']}, which has its own way to normalise, so it cannot "
                "take an observation straight from an env. Call model.predict() on that wrapper's output."
            )
        vectors = [key for key, moments in record["observations"].items() if moments["mean"].ndim == 1]
        others = [[key] for key in record["observations"] if key not in vectors]
        yield from (Normalize.of(record, keys) for keys in (vectors, *others) if keys)
    elif record["wrapper"] == "VecFrameStack":
        for key, shape in record["frame_shapes"].items():
            axis = -len(shape) if record["channels_first"][key] else -1
            yield Stack(key, record["n_stack"], axis, (..., slice(shape[axis], None), *[slice(None)] * (-axis - 1)))
    elif record["wrapper"] == "VecTransposeImage":
        yield from map(Transpose, record["image_shapes"])


class Preprocessor:
    """Does to an encoded observation, or to a batch, what the recorded wrappers did, with the same arithmetic."""

    def __init__(self, preprocessing: Preprocessing | None) -> None:
        records = preprocessing["wrappers"] if preprocessing else []
        self.steps = [step for record in records for step in _steps(record)]

    def __call__(self, observation: Observation, frames: Frames | None = None) -> tuple[Observation, Frames]:
        """
        :param frames: What the last call returned, or None at the start of an episode
        :return: What the policy sees, and the frames for the next call
        """
        arrays: dict = observation.copy() if isinstance(observation, dict) else {None: observation}
        stacks = {}
        for position, step in enumerate(self.steps):
            if isinstance(step, Stack):
                key, n_stack, axis, newer = step
                last = frames[position] if frames else np.zeros_like(arrays[key]).repeat(n_stack, axis)
                arrays[key] = stacks[position] = np.concatenate((last[newer], arrays[key]), axis)
            elif isinstance(step, Normalize):
                parts, mean, std, low, high = step
                values = [*map(arrays.__getitem__, parts)]
                scaled = ((np.concatenate(values, -1) if len(values) > 1 else values[0]) - mean) / std
                normalized = np.minimum(np.maximum(scaled, low), high).astype(np.float32)
                for key, part in parts.items():
                    arrays[key] = normalized[part]
            else:
                arrays[step.key] = np.moveaxis(arrays[step.key], -1, -3)
        return arrays.get(None, arrays), stacks
