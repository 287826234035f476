"""The two ends of ``predict``: from whatever is passed to what the policy takes, and on to the env's action."""

import math
import warnings
from collections.abc import Mapping
from functools import cached_property
from operator import le

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv

from sb3_shapefix.algorithms.adoption import AdoptionMixin
from sb3_shapefix.envs.preprocessing import Preprocessor, normalizes, per_key, record_preprocessing, stacks_frames
from sb3_shapefix.errors import InputError, ShapefixWarning
from sb3_shapefix.spaces.actions import ActionCodec
from sb3_shapefix.spaces.reader import Reader
from sb3_shapefix.spaces.tree import Assembler
from sb3_shapefix.spaces.values import InvalidValue, is_reset_pair
from sb3_shapefix.type_aliases import Observation

#: An observation, and its batch axes: ``()`` or ``(n,)``
Reading = tuple[Observation, tuple[int, ...]]


class PredictInput:
    """
    Takes one observation or a batch, as the VecEnv returned it or in the env's own nested form.

    The nested form cannot have passed a VecNormalize, so it is normalised here.
    """

    def __init__(self, model: AdoptionMixin) -> None:
        space, codec, record = model.observation_space, model._observation_codec, model.preprocessing
        self._env: VecEnv | None = model.env
        self._record, self._normalizes = record, normalizes(record)
        wrappers = record["wrappers"] if record else []
        self._n_frames = math.prod(each["n_stack"] for each in wrappers if each["wrapper"] == "VecFrameStack")
        self._reader = Reader(space, "Pass", True, model._layout["stacked"] or stacks_frames(record), is_image_space)
        self._assemble = Assembler(space)
        self._should_warn = self._normalizes and (model.env is None or model._given_no_normalizer)
        # The usual call, with one array of this shape, needs nothing but a check of its values.
        self._shape, self._usual_shape = space.shape, None if self._should_warn else space.shape
        self._read_array = self._reader.leaves[0].read
        self._outer, self._codec = space, None
        # If the keys differ, a wrapper has reworked the encoding, and only its output fits.
        if codec is not None and isinstance(space, spaces.Dict) and set(space.spaces) == set(codec.keys):
            self._codec, self._native_reader, self._outer = codec, Reader(codec.native, "Pass"), codec.native
            self._keys = set(codec.keys)
            self._encoded_only = self._keys - {leaf.path[0] for leaf in codec.leaves if leaf.path}
            self._sees_encoding = codec.space == space  # it does unless images are transposed, or frames stacked

    def read(self, observation: object) -> Reading:
        try:
            if type(observation) is np.ndarray and observation.shape == self._usual_shape:
                return np.asarray(self._read_array(observation)), ()
            observation = self._unwrap(observation)
            if self._codec is not None and not self._is_encoded(observation):
                return self._read_native(observation)
            reading = self._read_as_policy_input(observation)
        except InvalidValue as invalid:
            raise InputError(f"predict() got {invalid}") from None
        if self._should_warn and (not reading[1] or self._is_from_below_normalizer(reading[0])):
            self._should_warn, self._usual_shape = False, self._shape
            warnings.warn(
                "This model was trained under VecNormalize, and predict() takes this observation as normalised "
                "already. If it comes straight from an env, use Agent(model).act(observation), which normalises it, or "
                "step model.get_env(), which has the VecNormalize.",
                ShapefixWarning,
                stacklevel=3,
            )
        return reading

    def encode(self, observation: object) -> Observation:
        """As :meth:`read`, but for an observation that is known to come straight from the env."""
        try:
            observation = self._unwrap(observation)
            if self._codec is not None and not self._is_encoded(observation):
                return self._read_native(observation)[0]
            if self._codec is None and self._normalizes and self._record is not None:
                below = self._record["observation_space"]
                values = Reader(below, "Pass").read_one_or_batch(observation)[0]
                observation = self._preprocess(Assembler(below)(values))
            return self._read_as_policy_input(observation)[0]
        except InvalidValue as invalid:
            raise InputError(f"encode_observation() got {invalid}") from None

    def _is_from_below_normalizer(self, batch: Observation) -> bool:
        """Whether ``batch`` is what the innermost VecEnv last returned. Only a DummyVecEnv keeps that."""
        last = {} if self._env is None else getattr(self._env.unwrapped, "buf_obs", {})
        return all(np.array_equal(array, last.get(key, ())) for key, array in per_key(batch).items())

    def _read_as_policy_input(self, observation: object) -> Reading:
        values, batch_shape = self._reader.read_one_or_batch(observation)
        return self._assemble([*map(np.asarray, values)]), batch_shape

    def _read_native(self, observation: object) -> Reading:
        assert self._codec is not None
        values, batch_shape = self._native_reader.read_one_or_batch(observation)
        if batch_shape and isinstance(self._outer, spaces.Tuple) and not _has_tuple_rows(observation):
            raise InvalidValue(
                "a table whose rows could be envs or parts of the Tuple. Pass a tuple with one batched array for each "
                "part, or a list of tuples."
            )
        encoded = self._preprocess(self._codec.encode(values))
        return (encoded, batch_shape) if self._sees_encoding else self._read_as_policy_input(encoded)

    def _preprocess(self, observation: Observation) -> Observation:
        if self._n_frames > 1:
            raise InvalidValue(
                f"a single frame, but the model takes a stack of {self._n_frames}. Pass what the VecFrameStack "
                "returns, or use Agent(model).act(observation), which stacks them."
            )
        if not self._normalizes:
            return observation
        # The statistics of an env move on with every step.
        preprocess = self._saved_preprocessor if self._env is None else Preprocessor(record_preprocessing(self._env))
        return preprocess(observation)[0]

    @cached_property
    def _saved_preprocessor(self) -> Preprocessor:
        return Preprocessor(self._record)

    def _is_encoded(self, observation: object) -> bool:
        first = observation[0] if isinstance(observation, list) and observation else observation
        return isinstance(first, dict) and (first.keys() == self._keys or not self._encoded_only.isdisjoint(first))

    def _unwrap(self, value: object) -> object:
        """Take the observation out of what ``reset`` returned, and the rows out of an object array."""
        space = self._outer
        if isinstance(value, np.ndarray) and value.dtype.kind == "O":
            return value.tolist()
        if not isinstance(value, tuple):
            return value
        if is_reset_pair(value, space) and isinstance(value[1], Mapping):
            return value[0]
        last = value[-1] if len(value) in (4, 5) else None
        infos = last if isinstance(last, list | tuple) and last else [last]
        own_length = isinstance(space, spaces.Tuple) and len(space) == len(value)
        # These may end in a dict themselves.
        ends_in_branch = (own_length and space[-1].shape is None) or isinstance(space, spaces.Sequence)  # type: ignore[index]
        if isinstance(infos[0], Mapping) and not ends_in_branch:
            raise InvalidValue("a tuple that looks like the whole result of step(). Pass only its first value.")
        return value


def _has_tuple_rows(batch: object) -> bool:
    """Whether a batch of Tuple observations shows which of its axes is the Tuple's."""
    return isinstance(batch, tuple) or (isinstance(batch, list) and isinstance(batch[0], tuple))


class PredictOutput:
    """Decodes a batch of actions, or one. Like ``sample()``, it gives a NumPy integer for one Discrete."""

    def __init__(self, codec: ActionCodec) -> None:
        self._codec, space = codec, codec.native
        # One action that fits its space as it is, the usual case, is quicker to check without NumPy.
        self._discrete = codec.identity and isinstance(space, spaces.Discrete)
        short = codec.identity and isinstance(space, spaces.Box) and len(space.shape) == 1 and space.shape[0] <= 32
        self._bounds = (space.low.tolist(), space.high.tolist()) if short else None
        self._dtype = space.dtype

    def decode(self, actions: np.ndarray, batch_shape: tuple[int, ...]) -> object:
        codec = self._codec
        if batch_shape:
            return codec.decode(actions, batch_shape[0])
        if self._discrete and actions.dtype is self._dtype:
            return actions.flat[0]
        if self._bounds and actions.dtype is self._dtype:
            action, (low, high) = actions.flatten(), self._bounds
            values = action.tolist()
            if len(values) == len(low) and all(map(le, low, values)) and all(map(le, values, high)):
                return action
        actions = codec.decode(actions, 1)
        return actions[0, ...] if codec.continuous and actions.dtype.kind != "O" else actions[0]
