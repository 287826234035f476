"""Observations as upstream can take them: untouched where it already can, else one flat Dict of Boxes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_shapefix.spaces.observation_spec import LeafSpec, encode_leaves
from sb3_shapefix.spaces.padded_keys import MASK, TOKENS, structure_keys
from sb3_shapefix.spaces.reader import Reader
from sb3_shapefix.spaces.spec_builder import MaxLength, SpecBuilder
from sb3_shapefix.spaces.tree import Assembler, is_plain_category, leaves
from sb3_shapefix.type_aliases import Observation


def _upstream_takes(space: spaces.Space) -> bool:
    """Whether upstream handles ``space`` as a leaf."""
    return is_plain_category(space) or (isinstance(space, spaces.Box | spaces.MultiBinary) and len(space.shape) > 0)


def needs_encoding(space: spaces.Space) -> bool:
    if isinstance(space, spaces.Dict):
        return not all(isinstance(key, str | int) and _upstream_takes(part) for key, part in space.items())
    return not _upstream_takes(space)


def max_lengths(native: spaces.Space, encoded: spaces.Space) -> dict[str, int]:
    """The ``max_length`` with which ``native`` became ``encoded``, whose frames may have been stacked since."""
    keys = structure_keys(encoded, (MASK, TOKENS)) if needs_encoding(native) else []
    return {key: encoded[key].shape[-2] for key in keys}  # type: ignore[index]


class ObservationCodec:
    """
    Translates between an env's observations and those that its model sees, without loss.

    >>> codec = ObservationCodec(spaces.Dict(arm=spaces.Dict(q=spaces.Box(-1, 1, (2,)), grip=spaces.Discrete(2))))
    >>> codec.keys
    ['arm/grip:onehot', 'arm/q']

    :param native: The env's own space
    :param max_length: The most items in a Sequence or nodes in a Graph: one number, or a dict by path
    """

    def __init__(self, native: spaces.Space, max_length: MaxLength = None) -> None:
        self.native, self.leaves, self.identity = native, leaves(native), not needs_encoding(native)
        self.specs = () if self.identity else SpecBuilder(native, max_length).specs
        boxes = {key: box for spec in self.specs for key, box in spec.spaces.items()}
        self.space = native if self.identity else spaces.Dict(dict(boxes))
        self.keys: list[Any] = list(boxes) or [(*path, None)[0] for path, _ in self.leaves]
        fixed = [spec for spec in self.specs if isinstance(spec, LeafSpec)]
        self._changing = [(spec.key, spec.encode) for spec in fixed if spec.encoded is not spec.native]
        self._padded = len(fixed) < len(self.specs)
        self._assemble = Assembler(native)

    def reader(self, allow_float_values: bool = False) -> Callable[..., Observation]:
        """Make the function that checks and encodes what an env returned. It takes what :meth:`Reader.read` does."""
        reader = Reader(self.native, allow_float_values=allow_float_values)
        return reader.leaves[0].read if self.keys == [None] else partial(self._read, reader)

    def _read(self, reader: Reader, value: object, batch_shape: tuple[int, ...] = ()) -> Observation:
        return self.encode(reader.read(value, batch_shape))

    def encode(self, values: Sequence[Any]) -> Any:
        """:param values: One value per leaf, as a Reader gives them, with or without batch axes"""
        if self.identity:
            return self._assemble(values)
        if self._padded:
            return encode_leaves(self.specs, values)
        encoded = dict(zip(self.keys, values, strict=True))
        for key, encode in self._changing:
            encoded[key] = encode(encoded[key])
        return encoded

    def decode_leaf(self, index: int, array: np.ndarray) -> np.ndarray:
        """The inverse of the encoding, for a leaf of fixed size."""
        spec = None if self.identity else self.specs[index]
        return spec.decode(array) if isinstance(spec, LeafSpec) else array
