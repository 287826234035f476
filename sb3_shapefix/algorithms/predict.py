"""Reading whatever is passed to ``predict`` into exactly what the policy expects."""

from collections.abc import Mapping

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_shapefix.algorithms.adoption import SpaceMetadata
from sb3_shapefix.errors import InputError
from sb3_shapefix.spaces.observations import ObservationCodec
from sb3_shapefix.spaces.reader import Reader
from sb3_shapefix.spaces.tree import Assembler
from sb3_shapefix.spaces.values import InvalidValue, is_reset_pair
from sb3_shapefix.type_aliases import Observation


class PredictInput:
    """
    Takes one observation or a batch, native or encoded.

    :param space: The space that the policy sees
    :param layout: What else is known about the env that the model was made for
    """

    def __init__(self, space: spaces.Space, layout: SpaceMetadata) -> None:
        native, fractions = layout["observation_space"], layout["fractions"]
        self._reader = Reader(space, "Pass", fractions, layout["stacked"], is_image_space)
        self._assemble = Assembler(space)
        self._array_shape, self._outer, self._codec = space.shape, space, None
        if native is not None and isinstance(space, spaces.Dict):
            codec = ObservationCodec(native)
            self._keys = set(space.spaces)
            if self._keys == set(codec.keys):  # else a wrapper has reworked the encoding, and only its output fits
                self._codec, self._native_reader, self._outer = codec, Reader(native, "Pass", fractions), native
                self._encoded_only = self._keys - {leaf.path[0] for leaf in codec.leaves if leaf.path}
                self._sees_encoding = codec.space == space  # it does unless images are transposed, or frames stacked

    def read(self, observation: object) -> tuple[Observation, tuple[int, ...]]:
        """Return the observation, and its batch axes: ``()`` or ``(n,)``."""
        try:
            if isinstance(observation, tuple):
                observation = self._out_of_tuple(observation)
            if type(observation) is np.ndarray:
                if observation.dtype.kind == "O":
                    observation = list(observation)
                elif observation.shape == self._array_shape:  # the usual call
                    return np.asarray(self._reader.leaves[0].read(observation)), ()
            if self._codec is not None and not self._is_encoded(observation):
                values, batch_shape = self._native_reader.read_one_or_batch(observation)
                first = observation[0] if isinstance(observation, list) and observation else observation
                if batch_shape and isinstance(self._outer, spaces.Tuple) and not isinstance(first, tuple):
                    raise InvalidValue(
                        "a table whose rows could be envs or parts of the Tuple. Pass a tuple with one batched array "
                        "for each part, or a list of tuples."
                    )
                observation = encoded = self._codec.encode(values)
                if self._sees_encoding:
                    return encoded, batch_shape
            values, batch_shape = self._reader.read_one_or_batch(observation)
        except InvalidValue as invalid:
            raise InputError(f"predict() got {invalid}") from None
        return self._assemble([*map(np.asarray, values)]), batch_shape

    def _is_encoded(self, observation: object) -> bool:
        first = observation[0] if isinstance(observation, list) and observation else observation
        return isinstance(first, dict) and (first.keys() == self._keys or not self._encoded_only.isdisjoint(first))

    def _out_of_tuple(self, value: tuple[object, ...]) -> object:
        space = self._outer
        if is_reset_pair(value, space) and isinstance(value[1], Mapping):
            return value[0]
        last = value[-1] if len(value) in (4, 5) else None
        infos = last if isinstance(last, list | tuple) and last else [last]
        own_length = isinstance(space, spaces.Tuple) and len(space) == len(value)
        if isinstance(infos[0], Mapping) and not (own_length and isinstance(space[-1], spaces.Dict | spaces.Tuple)):  # type: ignore[index]
            raise InvalidValue("a tuple that looks like the whole result of step(). Pass only its first value.")
        return value
