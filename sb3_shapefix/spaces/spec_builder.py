"""Making the specs of an observation space, given the user's bounds and within the limit on the encoded size."""

import math
from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from sb3_shapefix.errors import InputError, UnsupportedSpaceError
from sb3_shapefix.spaces.observation_spec import GraphSpec, LeafSpec, ListSpec, OneOfSpec, Spec, TextSpec, key_of
from sb3_shapefix.spaces.padded_keys import MASK, TOKENS
from sb3_shapefix.spaces.tree import MAX_ENCODED_SIZE, ONE_OF, Path, categories, is_varying, path_name, walk_leaves

#: One bound for every Sequence and Graph, or one for each by its path
MaxLength: TypeAlias = int | Mapping[Any, int] | None

#: The bytes that a custom space of strings may hold, unless ``max_length`` says otherwise
DEFAULT_STRING_LENGTH = 256


class SpecBuilder:
    """Its ``specs`` hold one spec for each leaf of ``space``. It raises before anything large is allocated."""

    def __init__(self, space: spaces.Space, max_length: MaxLength) -> None:
        self._by_path = dict(max_length) if isinstance(max_length, Mapping) else {}
        self._common = None if isinstance(max_length, Mapping) else max_length
        for bound in self._by_path.values() if self._common is None else [self._common]:
            if isinstance(bound, bool) or not isinstance(bound, int | np.integer) or bound < 1:
                raise InputError(
                    f"AdaptEnv() got max_length={max_length!r}. Pass a whole number of 1 or more, or a dict of them."
                )
        self._paths: list[str] = []  # of the parts that take a bound
        self._unbounded: list[Path] = []
        self._size = 0
        self.specs = self._tree(space, (), 1)
        if unknown := [path for path in self._by_path if not str(path).endswith((MASK, TOKENS))]:
            raise InputError(
                f"AdaptEnv() got a max_length for {unknown}, but the parts of observation_space that take "
                f"one are {self._paths}. Use those paths."
            )
        if self._unbounded:
            names = " and ".join(path_name("observation_space", path) for path in self._unbounded)
            by_path = {key_of(path): 12 for path in self._unbounded}
            other_form = "" if self._unbounded == [()] else f", or by path, AdaptEnv(env, max_length={by_path})"
            raise UnsupportedSpaceError(
                f"{names} can hold any number of items, but a network needs a bound. Give the most that can occur: "
                f"AdaptEnv(env, max_length=12){other_form}."
            )

    def _bound(self, path: Path, key: str, default: int | None) -> int:
        """:param key: The encoded key of the part's mask or tokens, under which a model remembers the bound"""
        self._paths.append(key_of(path))
        spellings = key, key_of(path), path, "/".join(map(str, path)), path[0] if len(path) == 1 else path
        for name in spellings:
            if name in self._by_path:
                return int(self._by_path.pop(name))
        if default is None:
            self._unbounded.append(path)
        return int(default or 1)

    def _reserve(self, path: Path, size: int) -> None:
        self._size += size
        if self._size > MAX_ENCODED_SIZE:
            raise UnsupportedSpaceError(
                f"{path_name('observation_space', path)} takes {size:,} numbers once it is one-hot or padded, but the "
                f"limit on the encoded size of an observation is {MAX_ENCODED_SIZE:,} in all. Split a large Discrete "
                "into a MultiDiscrete, make it a Box, or lower max_length (for a Graph, that of its edges too)."
            )

    def _tree(self, space: spaces.Space | None, path: Path, copies: int) -> tuple[Spec, ...]:
        """:param copies: How many times the lists above repeat ``space``"""
        return () if space is None else tuple(self._leaf(part, at, copies) for at, part in walk_leaves(space, path))

    def _leaf(self, space: Any, path: Path, copies: int) -> Spec:
        if isinstance(space, spaces.Sequence):
            length = self._bound(path, key_of((*path, "items")) + MASK, self._common)
            return self._list(space, path, "items", space.feature_space, length, copies)
        if isinstance(space, spaces.Graph):
            n_nodes = self._bound(path, key_of((*path, "nodes")) + MASK, self._common)
            n_edges = self._bound((*path, "edges"), key_of((*path, "edges")) + MASK, n_nodes**2)
            nodes = self._list(space, path, "nodes", space.node_space, n_nodes, copies)
            return GraphSpec(path, space, nodes, self._list(space, path, "edges", space.edge_space, n_edges, copies))
        if isinstance(space, ONE_OF):
            branches = (self._list(space, path, index, part, 1, copies) for index, part in enumerate(space.spaces))
            return OneOfSpec(path, space, tuple(branches))
        if is_varying(space):
            if isinstance(space, spaces.Text):
                length = max(space.max_length, 1)
            else:
                length = self._bound(path, key_of(path) + TOKENS, max(DEFAULT_STRING_LENGTH, self._common or 0))
            self._reserve(path, copies * length)
            return TextSpec.of(path, space, length)
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            self._reserve(path, copies * sum(categories(space)[1].tolist()))
        elif copies > 1:  # else it takes no more room than it does in the env
            self._reserve(path, copies * math.prod(space.shape))
        return LeafSpec.of(path, space)

    def _list(
        self, space: spaces.Space, path: Path, part: Hashable, item: spaces.Space | None, length: int, copies: int
    ) -> ListSpec:
        self._reserve(path, copies * length)
        return ListSpec.of(path, part, space, length, self._tree(item, (*path, part), copies * length))
