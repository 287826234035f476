"""What each leaf of an observation space is encoded as. NumPy and torch code both read these specs."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, Space, Text
from stable_baselines3.common.preprocessing import is_image_space

from sb3_shapefix.spaces.padded_keys import LINKS, MASK, TOKENS, integer_box, integer_dtype
from sb3_shapefix.spaces.tree import Path, categories, path_name
from sb3_shapefix.spaces.values import InvalidValue
from sb3_shapefix.spaces.varying import Chosen, GraphValue, Items
from sb3_shapefix.type_aliases import Arrays

_LARGEST_UTF8_BYTE = 0xF4


def key_of(path: Path) -> str:
    """
    >>> key_of(("arm.left", 0))
    'arm%2Eleft/#0'
    """
    return "/".join(map(_escape, path))


def _escape(key: Hashable) -> str:
    text = re.sub(r"[%/.:#]", lambda match: f"%{ord(match[0]):02X}", str(key))
    return text if isinstance(key, str) else f"#{text}"


def _too_long(path: Path, length: int, unit: str, max_length: int, bound_path: str) -> InvalidValue:
    enough = {bound_path: length} if bound_path else length
    return InvalidValue(
        f"{path_name('observation', path)} with {length} {unit}, but its max_length is {max_length}. Nothing is cut "
        f"off: shorten it, or train with AdaptEnv(env, max_length={enough}) or more."
    )


@dataclass(frozen=True, eq=False)
class LeafSpec:
    """A Box keeps its values and dtype, a MultiBinary becomes floats, and a category becomes a one-hot vector."""

    path: Path
    key: str
    native: Any
    encoded: Box
    starts: np.ndarray | None = None  # for categories, the first value of each entry
    offsets: np.ndarray | None = None  # and where its one-hot block begins

    @classmethod
    def of(cls, path: Path, native: Space) -> "LeafSpec":
        # A suffix makes the encoded keys differ from the native ones, which is how `predict` tells them apart.
        key = key_of(path)
        if isinstance(native, Box) and native.shape:
            return cls(path, key, native, native)
        if isinstance(native, Box):
            vector = Box(native.low.reshape(1), native.high.reshape(1), dtype=native.dtype.type)
            return cls(path, f"{key}:float", native, vector)
        if isinstance(native, MultiBinary):
            return cls(path, f"{key}:float", native, Box(0, 1, native.shape or (1,)))
        starts, counts = categories(native)
        return cls(path, f"{key}:onehot", native, Box(0, 1, (int(counts.sum()),)), starts, counts.cumsum() - counts)

    @property
    def spaces(self) -> dict[str, Box]:
        return {self.key: self.encoded}

    @cached_property
    def _table(self) -> tuple[tuple[int, ...], int, Any, int]:
        """What ``encode`` needs on every step: the encoded shape, the rank, and what is added to each value."""
        shifts = None if self.starts is None or self.offsets is None else self.offsets - self.starts
        return self.encoded.shape, len(self.native.shape), shifts, 0 if shifts is None else int(shifts[0])

    def encode(self, value: np.ndarray) -> np.ndarray:
        shape, rank, shifts, first_shift = self._table
        if shifts is not None and not value.ndim:
            hot = np.zeros(shape, np.float32)
            hot[int(value) + first_shift] = 1
            return hot
        batch_shape = value.shape[: value.ndim - rank]
        if shifts is None:
            has_fractions = value.dtype.kind == "f" and self.encoded.dtype.kind != "f"  # as `predict` allows
            return (value if has_fractions else value.astype(self.encoded.dtype)).reshape(batch_shape + shape)
        hot = np.zeros(batch_shape + shape, np.float32)
        if batch_shape:
            np.put_along_axis(hot, value.reshape(*batch_shape, len(shifts)).astype(np.int64) + shifts, 1, axis=-1)
        else:
            hot[value.ravel().astype(np.int64) + shifts] = 1
        return hot

    def decode(self, array: np.ndarray) -> np.ndarray:
        batch_shape = array.shape[: array.ndim - len(self.encoded.shape)]
        if self.offsets is not None:
            blocks = np.split(array, self.offsets[1:], axis=-1)
            array = np.stack([block.argmax(axis=-1) for block in blocks], axis=-1) + self.starts
        elif self.native.dtype.kind != "f" and array.dtype.kind == "f":
            array = np.rint(array)
        value = array.astype(self.native.dtype).reshape(batch_shape + self.native.shape)
        return value[()] if isinstance(self.native, Discrete) else value


class TextSpec(NamedTuple):
    """A string becomes tokens that count from 1, and then zeros. They stand for characters, or else for UTF-8 bytes."""

    path: Path
    key: str
    native: Space
    max_length: int
    tokens: dict[str, int] | None  # by character, for a Text

    @classmethod
    def of(cls, path: Path, native: Space, max_length: int) -> "TextSpec":
        characters = sorted(native.character_set) if isinstance(native, Text) else []
        tokens = {character: token for token, character in enumerate(characters, 1)}
        return cls(path, key_of(path) + TOKENS, native, max_length, tokens or None)

    @property
    def spaces(self) -> dict[str, Box]:
        return {self.key: integer_box(self._last_token, (self.max_length, 1))}

    @property
    def _last_token(self) -> int:
        return len(self.tokens) if self.tokens else _LARGEST_UTF8_BYTE + 1

    def encode(self, text: str) -> Arrays:
        if self.tokens:
            tokens: np.ndarray = np.fromiter(map(self.tokens.__getitem__, text), np.int32, len(text))
        else:
            tokens = np.frombuffer(text.encode(errors="surrogatepass"), np.uint8) + 1
        if len(tokens) > self.max_length:
            raise _too_long(self.path, len(tokens), "bytes", self.max_length, key_of(self.path))
        return {self.key: _padded(tokens[:, None], self.max_length, integer_dtype(self._last_token))}


def _padded(rows: np.ndarray, length: int, dtype: np.dtype | type) -> np.ndarray:
    padded = np.zeros((length, *rows.shape[1:]), dtype)
    padded[: len(rows)] = rows
    return padded


def _padded_box(item: Box, length: int) -> Box:
    shape = (length, *item.shape)
    low, high = (np.broadcast_to(bound, shape) for bound in (np.minimum(item.low, 0), np.maximum(item.high, 0)))
    box = Box(low.astype(item.dtype), high.astype(item.dtype), dtype=item.dtype.type)
    # Upstream would transpose and scale a list of byte matrices, as if it were one image.
    return Box(0, 255, shape, np.int16) if is_image_space(box) else box


class ListSpec(NamedTuple):
    """Each array of an item gets a first axis of ``max_length`` rows, and a mask says which of them are items."""

    path: Path
    key: str  # what the keys of the items and of the mask begin with
    native: Space
    max_length: int
    items: "tuple[Spec, ...]"  # one for each leaf of an item
    spaces: dict[str, Box]

    @classmethod
    def of(cls, path: Path, part: Hashable, native: Space, max_length: int, items: "tuple[Spec, ...]") -> "ListSpec":
        key = key_of((*path, part))
        boxes = {name: _padded_box(box, max_length) for spec in items for name, box in spec.spaces.items()}
        return cls(path, key, native, max_length, items, {**boxes, key + MASK: integer_box(1, (max_length, 1))})

    def encode(self, value: Items) -> Arrays:
        if value.length > self.max_length:
            owner, _, unit = self.key.rpartition("/")
            raise _too_long(self.path, value.length, unit, self.max_length, self.key if unit == "edges" else owner)
        arrays = {key: np.zeros(box.shape, box.dtype) for key, box in self.spaces.items()}
        if value.length:
            arrays[self.key + MASK][: value.length] = 1
            for key, rows in encode_leaves(self.items, value.columns).items():
                arrays[key][: value.length] = rows
        return arrays


class GraphSpec(NamedTuple):
    """A list of nodes and a list of edges. Each edge also holds the rows of the two nodes that it links."""

    path: Path
    native: Space
    nodes: ListSpec
    edges: ListSpec

    @property
    def spaces(self) -> dict[str, Box]:
        links = integer_box(self.nodes.max_length, (self.edges.max_length, 2))
        return {**self.nodes.spaces, **self.edges.spaces, self.edges.key + LINKS: links}

    def encode(self, graph: GraphValue) -> Arrays:
        arrays = {**self.nodes.encode(graph.nodes), **self.edges.encode(graph.edges)}
        arrays[self.edges.key + LINKS] = _padded(
            graph.links, self.edges.max_length, integer_dtype(self.nodes.max_length)
        )
        return arrays


class OneOfSpec(NamedTuple):
    """Each branch is a list, of one item if it is the chosen one and else of none."""

    path: Path
    native: Space
    branches: tuple[ListSpec, ...]

    @property
    def spaces(self) -> dict[str, Box]:
        return {key: box for branch in self.branches for key, box in branch.spaces.items()}

    def encode(self, value: Chosen) -> Arrays:
        arrays: Arrays = {}
        for index, branch in enumerate(self.branches):
            arrays.update(branch.encode(Items.of([value.leaves] if index == value.branch else [])))
        return arrays


Spec: TypeAlias = LeafSpec | TextSpec | ListSpec | GraphSpec | OneOfSpec


def encode_leaves(specs: Sequence[Spec], values: Sequence[Any]) -> Arrays:
    """:param values: One for each spec, as a Reader gives them. A batch of values of varying size is a list."""
    arrays: Arrays = {}
    for spec, value in zip(specs, values, strict=True):
        if isinstance(spec, LeafSpec):
            arrays[spec.key] = value if spec.encoded is spec.native else spec.encode(value)
        elif isinstance(value, list):
            rows = [spec.encode(row) for row in value]
            arrays.update({key: np.stack([row[key] for row in rows]) for key in rows[0]})
        else:
            arrays.update(spec.encode(value))
    return arrays
