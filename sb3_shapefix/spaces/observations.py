"""Observations as upstream can take them: untouched where it already can, else one flat Dict of Boxes."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_shapefix.spaces.tree import Assembler, Leaf, categories, leaves
from sb3_shapefix.spaces.values import Reader


def _upstream_takes(space: Any) -> bool:
    """Whether upstream handles ``space`` as a leaf."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return False
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return len(space.shape) > 0
    start, count = categories(space)
    if isinstance(space, spaces.MultiDiscrete) and count.sum() > np.iinfo(space.nvec.dtype).max:
        return False  # upstream adds up the sizes in that dtype
    return not start.any() and len(space.shape) == isinstance(space, spaces.MultiDiscrete)


def _escape(key: Hashable) -> str:
    text = re.sub(r"[%/.:#]", lambda match: f"%{ord(match[0]):02X}", str(key))
    return text if isinstance(key, str) else f"#{text}"


class _LeafCodec:
    """A Box keeps its values and dtype, a MultiBinary becomes floats, and a category becomes a one-hot vector."""

    def __init__(self, leaf: Leaf) -> None:
        self.native = native = leaf.space
        self._offsets = None
        self.key = "/".join(map(_escape, leaf.path))
        if isinstance(native, spaces.Box) and native.shape:
            self.space = native
            return
        if isinstance(native, spaces.Box):
            self.space = spaces.Box(native.low.reshape(1), native.high.reshape(1), dtype=native.dtype.type)
        elif isinstance(native, spaces.MultiBinary):
            self.space = spaces.Box(0, 1, native.shape or (1,), np.float32)
        else:
            self._start, count = categories(native)
            self._offsets = np.cumsum(count) - count
            self._shift = self._offsets - self._start
            self._size, self._first = int(count.sum()), int(self._start[0])
            self.space = spaces.Box(0, 1, (self._size,), np.float32)
        # The suffix makes the encoded keys differ from the native ones, which is how `predict` tells them apart.
        self.key += ":float" if self._offsets is None else ":onehot"

    def encode(self, value: Any) -> np.ndarray:
        if self._offsets is not None and not value.ndim:  # one Discrete, on every step of each env
            hot = np.zeros(self._size, np.float32)
            hot[int(value) - self._first] = 1
            return hot
        batch_shape = value.shape[: value.ndim - len(self.native.shape)]
        if self._offsets is None:
            return value.astype(self.space.dtype).reshape(batch_shape + self.space.shape)
        hot = np.zeros(batch_shape + self.space.shape, np.float32)
        if batch_shape:
            np.put_along_axis(hot, value.reshape(*batch_shape, -1).astype(np.int64) + self._shift, 1, axis=-1)
        else:
            hot[value.ravel().astype(np.int64) + self._shift] = 1
        return hot

    def decode(self, array: np.ndarray) -> Any:
        batch_shape = array.shape[: array.ndim - len(self.space.shape)]
        if self._offsets is not None:
            blocks = np.split(array, self._offsets[1:], axis=-1)
            array = np.stack([block.argmax(axis=-1) for block in blocks], axis=-1) + self._start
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

    def __init__(self, native: spaces.Space) -> None:
        self.native = native
        self.leaves = leaves(native)
        self._assemble = Assembler(native)
        if isinstance(native, spaces.Dict):
            self.identity = all(isinstance(key, str | int) and _upstream_takes(part) for key, part in native.items())
        else:
            self.identity = _upstream_takes(native)
        self._codecs = [] if self.identity else [_LeafCodec(leaf) for leaf in self.leaves]
        self._changing = [codec for codec in self._codecs if codec.space is not codec.native]
        self.keys: list[Any] = [codec.key for codec in self._codecs]
        self.space: spaces.Space = native
        if self.identity:
            self.keys = [leaf.path[0] if leaf.path else None for leaf in self.leaves]
        else:
            self.space = spaces.Dict({codec.key: codec.space for codec in self._codecs})

    def reader(self, allow_float_values: bool = False) -> Callable[..., Any]:
        """Make the function that checks and encodes what an env returned. It takes what :meth:`Reader.read` does."""
        reader = Reader(self.native, allow_float_values=allow_float_values)
        return reader.leaves[0].read if self.keys == [None] else partial(self._read, reader)

    def _read(self, reader: Reader, value: Any, batch_shape: tuple[int, ...] = ()) -> Any:
        return self.encode(reader.read(value, batch_shape))

    def encode(self, values: Sequence[Any]) -> Any:
        """:param values: One NumPy value per leaf, as a Reader gives them, with or without batch axes"""
        if self.identity:
            return self._assemble(values)
        encoded = dict(zip(self.keys, values, strict=True))
        for codec in self._changing:
            encoded[codec.key] = codec.encode(encoded[codec.key])
        return encoded

    def decode_leaf(self, index: int, array: np.ndarray) -> Any:
        return array if self.identity else self._codecs[index].decode(array)

    def decode(self, observation: Mapping[str, np.ndarray]) -> Any:
        if self.identity:
            return observation
        return self._assemble([codec.decode(observation[codec.key]) for codec in self._codecs])
