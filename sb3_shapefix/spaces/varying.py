"""Checking values of varying size: strings, sequences, graphs and the choice of a OneOf."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_shapefix.spaces.tree import ONE_OF
from sb3_shapefix.spaces.values import InvalidValue, Source, as_numbers, is_listed, short_repr

if TYPE_CHECKING:
    from sb3_shapefix.spaces.reader import Reader


def stack_rows(rows: Sequence[Sequence[object]]) -> list[Any]:
    """From one value per leaf for each row to one column per leaf: an array, or a list if sizes vary."""
    columns = zip(*rows, strict=True)
    return [np.array(column) if isinstance(column[0], np.ndarray | np.number) else list(column) for column in columns]


class Items(NamedTuple):
    """The checked items of a list, as one column for each leaf of an item."""

    length: int
    columns: list[Any]

    @classmethod
    def of(cls, rows: Sequence[Sequence[object]]) -> "Items":
        return cls(len(rows), stack_rows(rows))


class GraphValue(NamedTuple):
    nodes: Items
    edges: Items
    links: np.ndarray  # (n_edges, 2)


class Chosen(NamedTuple):
    """The branch of a OneOf, and one value for each of its leaves."""

    branch: int
    leaves: list[Any]


class VaryingReader(ABC):
    """What LeafReader is for a leaf of fixed size. A batch is a sequence of values, and is read into a list."""

    shape = None

    def __init__(self, space: Any, source: Source, reader: "type[Reader]") -> None:
        self.name, self._declared, self._verb = source
        self._space = space
        self._parts = [
            reader(part, self._verb, root=name, declared=declared) for part, name, declared in self._inner_spaces()
        ]

    def _inner_spaces(self) -> list[tuple[spaces.Space, str, str]]:
        """The spaces inside this one, with what errors call their values and them."""
        return []

    @property
    def repairs(self) -> set[tuple[str, object]]:
        return {repair for part in self._parts for leaf in part.leaves for repair in leaf.repairs}

    @abstractmethod
    def is_single(self, value: object) -> bool:
        """Whether ``value`` has exactly the form of one member of the space."""

    @abstractmethod
    def _read_one(self, value: object) -> object: ...

    def read(self, value: object, batch_shape: tuple[int, ...] = ()) -> object:
        if not batch_shape:
            return self._read_one(value)
        if not is_listed(value) or len(value) != batch_shape[0]:
            raise self._wrong(value, f"list of {batch_shape[0]} values, one for each row of the batch")
        return [self._read_one(row) for row in value]

    def _wrong(self, value: object, wanted: str) -> InvalidValue:
        kind = type(self._space).__name__
        return InvalidValue(
            f"{short_repr(value)} as {self.name}, but {self._declared} is a {kind}. {self._verb} a {wanted}."
        )


class StringReader(VaryingReader):
    def is_single(self, value: object) -> bool:
        return isinstance(value, str)

    def _read_one(self, value: object) -> str:
        text = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
        if not isinstance(text, str):
            raise self._wrong(value, "str")
        if isinstance(space := self._space, spaces.Text):
            if len(text) > space.max_length:
                raise InvalidValue(
                    f"{self.name} with {len(text)} characters, but {self._declared} has max_length={space.max_length}. "
                    "Nothing is cut off: shorten it, or declare a longer Text."
                )
            if unknown := set(text) - space.character_set:
                raise InvalidValue(
                    f"{self.name} with the characters {''.join(sorted(unknown))!r}, but the charset of "
                    f"{self._declared} lacks them. Declare Text({space.max_length}, charset=...) with all of them."
                )
        return text


def _stacked_length(reader: "Reader", value: object) -> int | None:
    """The number of items in a tree of batched leaves, or None if ``value`` is none."""
    try:
        lengths = {len(part) if is_listed(part) else None for _, part in reader.split(value)}
    except InvalidValue:
        return None
    return lengths.pop() if len(lengths) == 1 else None


def _read_items(reader: "Reader", value: object, stacked: bool, name: str) -> Items | None:
    """Read items that come one by one or as a tree of batched leaves. None means that ``value`` is neither."""
    as_batch = (stacked and not isinstance(value, list)) or (type(value) is np.ndarray and not reader.is_tree)
    if as_batch and (length := _stacked_length(reader, value)) is not None:
        return Items(length, reader.read(value, (length,)) if length else [])
    if not is_listed(value):
        return None
    rows = []
    for index, item in enumerate(value):
        try:
            rows.append(reader.read(item))
        except InvalidValue as invalid:
            raise InvalidValue(str(invalid).replace(f"{name}[i]", f"{name}[{index}]")) from None
    return Items.of(rows)


class SequenceReader(VaryingReader):
    def _inner_spaces(self) -> list[tuple[spaces.Space, str, str]]:
        return [(self._space.feature_space, f"{self.name}[i]", f"{self._declared}.feature_space")]

    def is_single(self, value: object) -> bool:
        (item,) = self._parts
        if self._space.stack and _stacked_length(item, value) is not None:
            return all(leaf.is_single(row) for leaf, part in item.split(value) for row in part)
        return is_listed(value) and all(map(item.is_single, value))

    def _read_one(self, value: object) -> Items:
        items = _read_items(self._parts[0], value, self._space.stack, self.name)
        if items is None:
            raise self._wrong(value, "batch with one row for each item" if self._space.stack else "tuple of items")
        return items


class GraphReader(VaryingReader):
    def _inner_spaces(self) -> list[tuple[spaces.Space, str, str]]:
        parts = {"node": self._space.node_space, "edge": self._space.edge_space}
        return [
            (part, f"{self.name}.{kind}s[i]", f"{self._declared}.{kind}_space")
            for kind, part in parts.items()
            if part is not None
        ]

    def is_single(self, value: object) -> bool:
        return isinstance(value, spaces.GraphInstance)

    def _read_one(self, value: object) -> GraphValue:
        if not (isinstance(value, tuple | list) and len(value) == 3):
            raise self._wrong(value, "GraphInstance(nodes, edges, edge_links)")
        nodes = self._items(0, value[0], "nodes")
        links = self._links(value[2], nodes.length)
        if len(self._parts) == 1:
            if value[1] is not None and np.size(value[1]):
                raise self._wrong(value, "graph with edges=None, or declare an edge_space")
            return GraphValue(nodes, Items(len(links), []), links)
        edges = self._items(1, value[1], "edges")
        if edges.length != len(links):
            raise InvalidValue(
                f"{self.name} with {edges.length} edges and {len(links)} edge_links, but each edge of {self._declared} "
                f"links two nodes. {self._verb} one row of each for every edge."
            )
        return GraphValue(nodes, edges, links)

    def _items(self, part: int, value: object, field: str) -> Items:
        items = Items(0, []) if value is None else _read_items(self._parts[part], value, True, f"{self.name}.{field}")
        if items is None:
            raise self._wrong(value, f"graph whose {field} have one row each")
        return items

    def _links(self, value: object, n_nodes: int) -> np.ndarray:
        links = as_numbers(() if value is None else value)
        if links is not None and not links.size:
            return np.zeros((0, 2), np.int64)
        if links is None or links.shape[1:] != (2,) or not ((links >= 0) & (links < n_nodes) & (links % 1 == 0)).all():
            raise InvalidValue(
                f"{short_repr(value)} as {self.name}.edge_links, but that graph has {n_nodes} nodes. {self._verb} an "
                "array of shape (n_edges, 2) that holds the indices of nodes."
            )
        return links


class OneOfReader(VaryingReader):
    def _inner_spaces(self) -> list[tuple[spaces.Space, str, str]]:
        return [(part, f"{self.name}[1]", f"{self._declared}[{i}]") for i, part in enumerate(self._space.spaces)]

    def _split(self, value: object) -> tuple[int, object] | None:
        """The branch and its value, which is still unchecked."""
        if not (isinstance(value, tuple | list) and len(value) == 2):
            return None
        index = as_numbers(value[0])
        valid = index is not None and not index.ndim and index in range(len(self._parts))
        return (int(value[0]), value[1]) if valid else None

    def is_single(self, value: object) -> bool:
        pair = self._split(value)
        return pair is not None and self._parts[pair[0]].is_single(pair[1])

    def _read_one(self, value: object) -> Chosen:
        if (pair := self._split(value)) is None:
            raise self._wrong(value, f"tuple of the index of a branch, 0 to {len(self._parts) - 1}, and its value")
        return Chosen(pair[0], self._parts[pair[0]].read(pair[1]))


def varying_reader(space: spaces.Space, source: Source, reader: "type[Reader]") -> VaryingReader:
    """:param reader: Reads the spaces inside ``space``"""
    if isinstance(space, spaces.Sequence):
        return SequenceReader(space, source, reader)
    if isinstance(space, spaces.Graph):
        return GraphReader(space, source, reader)
    return (OneOfReader if isinstance(space, ONE_OF) else StringReader)(space, source, reader)
