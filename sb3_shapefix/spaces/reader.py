"""Checking a value against a tree of spaces, leaf by leaf."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_shapefix.spaces.tree import FIXED_SIZE, Path, children, path_name, walk_leaves
from sb3_shapefix.spaces.values import InvalidValue, LeafReader, Source, is_listed, short_repr
from sb3_shapefix.spaces.varying import stack_rows, varying_reader


class _Branch(NamedTuple):
    is_dict: bool
    path: Path
    parts: "dict[Hashable, _Branch | None]"  # None for a leaf


def _branch(space: spaces.Space, path: Path = ()) -> _Branch | None:
    if (parts := children(space)) is None:
        return None
    return _Branch(isinstance(space, spaces.Dict), path, {key: _branch(part, (*path, key)) for key, part in parts})


def _read_any_leaf(leaf: LeafReader, value: object, batch_shape: tuple[int, ...]) -> object:
    return leaf.read(value, batch_shape)


class Reader:
    """
    Reads values of ``space`` into one per leaf, a new array if its size is fixed, or raises :class:`InvalidValue`.

    :param verb: How a remedy addresses the source, ``Return`` or ``Pass``
    :param allow_float_values: Let integer Boxes hold floats, as they do above a VecNormalize
    :param stacked: Whether ``space`` may be a frame stack. A batch of single frames can then look like one stack in
        another shape, so only flat values are reshaped
    :param is_image: Picks the channel-first leaves that may also come channel-last
    :param root: What errors call the value
    :param declared: What they call its space, if not ``root + "_space"``
    """

    def __init__(
        self,
        space: spaces.Space,
        verb: str = "Return",
        allow_float_values: bool = False,
        stacked: bool = False,
        is_image: Callable[[spaces.Space], bool] = lambda space: False,
        root: str = "observation",
        declared: str = "",
    ) -> None:
        self._verb, self._names, self._tree = verb, (root, declared or f"{root}_space"), _branch(space)

        def reader_of(path: Path, part: spaces.Space) -> Any:
            if isinstance(part, FIXED_SIZE):
                return LeafReader(part, self._source(path), allow_float_values, is_image(part), stacked)
            return varying_reader(part, self._source(path), Reader)

        self.leaves = [reader_of(*leaf) for leaf in walk_leaves(space)]
        self.is_tree = self._tree is not None
        self._fixed = all(isinstance(leaf, LeafReader) for leaf in self.leaves)
        self._read_leaf: Callable = LeafReader.read if self._fixed else _read_any_leaf

    def _source(self, path: Path) -> Source:
        return Source(path_name(self._names[0], path), path_name(self._names[1], path), self._verb)

    def read(self, value: object, batch_shape: tuple[int, ...] = ()) -> list[Any]:
        """:param batch_shape: ``(n,)`` for a batch of n"""
        if self._tree is None:
            return [self.leaves[0].read(value, batch_shape)]
        return [*map(self._read_leaf, self.leaves, self._split(value, self._tree, []), repeat(batch_shape))]

    def split(self, value: object) -> Iterable[tuple[LeafReader, Any]]:
        """Pair each leaf's reader with its part of ``value``, which is still unchecked."""
        return zip(self.leaves, [value] if self._tree is None else self._split(value, self._tree, []), strict=True)

    def read_one_or_batch(self, value: Any) -> tuple[list[Any], tuple[int, ...]]:
        """Also return the batch axes, ``()`` or ``(n,)``. A batch is a tree of batched leaves, or a list of trees."""
        if self._tree is None and type(value) is np.ndarray and value.shape == self.leaves[0].shape:
            return [self.leaves[0].read(value)], ()
        is_list = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim == 1)
        if (
            is_list
            and self._tree
            and len(value)
            and isinstance(value[0], tuple | Mapping)
            and not self.is_single(value)
        ):
            return stack_rows([*map(self.read, value)]), (len(value),)
        if not self._fixed:
            batch_shape = self._varying_batch_shape(value)
            return self.read(value, batch_shape), batch_shape
        pairs = [(leaf, part if type(part) is np.ndarray else leaf.numbers(part)) for leaf, part in self.split(value)]
        batch_shape = self._batch_shape(pairs)
        return [leaf.read(array, batch_shape) for leaf, array in pairs], batch_shape

    def is_single(self, value: object) -> bool:
        """Whether ``value`` has exactly the form of one member of the space."""
        try:
            return all(leaf.is_single(part) for leaf, part in self.split(value))
        except InvalidValue:
            return False

    def _varying_batch_shape(self, value: object) -> tuple[int, ...]:
        """In a batch, some part is a sequence of single members, and no part can only be a single member."""
        batch_shape: tuple[int, ...] = ()
        for leaf, part in self.split(value):
            if is_listed(part) and len(part) and all(map(leaf.is_single, part)):
                batch_shape = batch_shape or (len(part),)
            elif leaf.is_single(part):
                return ()
        return () if not batch_shape or self.is_single(value) else batch_shape

    @staticmethod
    def _batch_shape(pairs: list[tuple[LeafReader, np.ndarray]]) -> tuple[int, ...]:
        # A leaf that has its exact shape decides. Only then do shapes that need a repair get a say.
        batch_shape = None
        for leaf, array in pairs:
            if array.shape == leaf.shape:
                return ()
            if batch_shape is None and array.shape[1:] == leaf.shape:
                batch_shape = array.shape[:1]
        if batch_shape is not None:
            return batch_shape
        leaf, array = pairs[0]
        rows_fit = array.ndim > 1 and leaf.fits(array.shape[1:])
        return array.shape[:1] if rows_fit and (array.ndim > len(leaf.shape) or not leaf.fits(array.shape)) else ()

    def _split(self, value: Any, branch: _Branch, found: list[object]) -> list[object]:
        is_dict, _, parts = branch
        if is_dict:
            fits = (type(value) is dict or isinstance(value, Mapping)) and parts.keys() <= value.keys()
        else:
            fits = (type(value) is tuple or is_listed(value)) and len(value) == len(parts)
        if not fits:
            raise self._wrong_branch(value, branch)
        for key, part in parts.items():
            if part is None:
                found.append(value[key])
            else:
                self._split(value[key], part, found)
        return found

    def _wrong_branch(self, value: object, branch: _Branch) -> InvalidValue:
        (name, declared, verb), keys = self._source(branch.path), list(branch.parts)
        if branch.is_dict and isinstance(value, Mapping):
            missing = next(key for key in keys if key not in value)
            return InvalidValue(
                f"{name} with the keys {short_repr(list(value))}, so {name}[{missing!r}] is missing, but {declared} "
                "declares it. Add that key, or take it out of the space."
            )
        wanted = f"dict with the keys {short_repr(keys)}" if branch.is_dict else f"tuple of {len(keys)} values"
        kind = "Dict" if branch.is_dict else "Tuple"
        return InvalidValue(f"{short_repr(value)} as {name}, but {declared} is a {kind}. {verb} a {wanted}.")
