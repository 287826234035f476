"""Observations as upstream can take them: untouched where it already can, else one flat Dict of Boxes."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_shapefix.spaces.reader import Reader
from sb3_shapefix.spaces.tree import Assembler, Path, categories, is_plain_category, leaves
from sb3_shapefix.type_aliases import Observation


def _upstream_takes(space: spaces.Space) -> bool:
    """Whether upstream handles ``space`` as a leaf."""
    return is_plain_category(space) or (isinstance(space, spaces.Box | spaces.MultiBinary) and len(space.shape) > 0)


def needs_encoding(space: spaces.Space) -> bool:
    if isinstance(space, spaces.Dict):
        return not all(isinstance(key, str | int) and _upstream_takes(part) for key, part in space.items())
    return not _upstream_takes(space)


def max_lengths(native: spaces.Space, encoded: spaces.Space) -> dict[str, int]:
    """The ``max_length`` with which ``native`` became ``encoded``. Fixed-size spaces need none."""
    return {}


def _escape(key: Hashable) -> str:
    text = re.sub(r"[%/.:#]", lambda match: f"%{ord(match[0]):02X}", str(key))
    return text if isinstance(key, str) else f"#{text}"


class LeafSpec(NamedTuple):
    """A Box keeps its values and dtype, a MultiBinary becomes floats, and a category becomes a one-hot vector."""

    path: Path
    key: str
    native: Any
    encoded: spaces.Box
    starts: np.ndarray | None = None  # for categories, the first value of each entry
    offsets: np.ndarray | None = None  # and where its one-hot block begins

    @classmethod
    def of(cls, path: Path, native: spaces.Space) -> "LeafSpec":
        # A suffix makes the encoded keys differ from the native ones, which is how `predict` tells them apart.
        key = "/".join(map(_escape, path))
        if isinstance(native, spaces.Box) and native.shape:
            return cls(path, key, native, native)
        if isinstance(native, spaces.Box):
            vector = spaces.Box(native.low.reshape(1), native.high.reshape(1), dtype=native.dtype.type)
            return cls(path, f"{key}:float", native, vector)
        if isinstance(native, spaces.MultiBinary):
            return cls(path, f"{key}:float", native, spaces.Box(0, 1, native.shape or (1,)))
        starts, counts = categories(native)
        return cls(
            path, f"{key}:onehot", native, spaces.Box(0, 1, (int(counts.sum()),)), starts, counts.cumsum() - counts
        )

    def encode(self, value: np.ndarray) -> np.ndarray:
        _, _, native, encoded, starts, offsets = self
        if starts is not None and not value.ndim:  # one Discrete, on every step of each env
            hot = np.zeros(encoded.shape, np.float32)
            hot[int(value) - starts.item()] = 1
            return hot
        batch_shape = value.shape[: value.ndim - len(native.shape)]
        if starts is None:
            return value.astype(encoded.dtype).reshape(batch_shape + encoded.shape)
        hot = np.zeros(batch_shape + encoded.shape, np.float32)
        columns = value.reshape(*batch_shape, len(starts)).astype(np.int64) + (offsets - starts)
        if batch_shape:
            np.put_along_axis(hot, columns, 1, axis=-1)
        else:
            hot[columns] = 1
        return hot

    def decode(self, array: np.ndarray) -> np.ndarray:
        batch_shape = array.shape[: array.ndim - len(self.encoded.shape)]
        if self.offsets is not None:
            blocks = np.split(array, self.offsets[1:], axis=-1)
            array = np.stack([block.argmax(axis=-1) for block in blocks], axis=-1) + self.starts
        elif self.native.dtype.kind != "f" and array.dtype.kind == "f":
            array = np.rint(array)
        value = array.astype(self.native.dtype).reshape(batch_shape + self.native.shape)
        return value[()] if isinstance(self.native, spaces.Discrete) else value


class ObservationCodec:
    """
    Translates between an env's observations and those that its model sees, without loss.

    >>> codec = ObservationCodec(spaces.Dict(arm=spaces.Dict(q=spaces.Box(-1, 1, (2,)), grip=spaces.Discrete(2))))
    >>> codec.keys
    ['arm/grip:onehot', 'arm/q']

    :param native: The env's own space
    """

    def __init__(self, native: spaces.Space, max_length: int | Mapping | None = None) -> None:
        self.native, self.leaves, self.identity = native, leaves(native), not needs_encoding(native)
        self.specs = () if self.identity else tuple(LeafSpec.of(*leaf) for leaf in self.leaves)
        self.space = native if self.identity else spaces.Dict({spec.key: spec.encoded for spec in self.specs})
        self.keys: list[Any] = [spec.key for spec in self.specs] or [(*path, None)[0] for path, _ in self.leaves]
        self._changing = [(spec.key, spec.encode) for spec in self.specs if spec.encoded is not spec.native]
        self._assemble = Assembler(native)

    def reader(self, allow_float_values: bool = False) -> Callable[..., Observation]:
        """Make the function that checks and encodes what an env returned. It takes what :meth:`Reader.read` does."""
        reader = Reader(self.native, allow_float_values=allow_float_values)
        return reader.leaves[0].read if self.keys == [None] else partial(self._read, reader)

    def _read(self, reader: Reader, value: object, batch_shape: tuple[int, ...] = ()) -> Observation:
        return self.encode(reader.read(value, batch_shape))

    def encode(self, values: Sequence[np.ndarray]) -> Any:
        """:param values: One NumPy value per leaf, as a Reader gives them, with or without batch axes"""
        if self.identity:
            return self._assemble(values)
        encoded = dict(zip(self.keys, values, strict=True))
        for key, encode in self._changing:
            encoded[key] = encode(encoded[key])
        return encoded

    def decode_leaf(self, index: int, array: np.ndarray) -> np.ndarray:
        return array if self.identity else self.specs[index].decode(array)

    def decode(self, observation: Mapping[str, np.ndarray]) -> object:
        return (
            observation
            if self.identity
            else self._assemble([spec.decode(observation[spec.key]) for spec in self.specs])
        )
