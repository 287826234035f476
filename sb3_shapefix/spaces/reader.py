"""Checking a value against a tree of spaces, leaf by leaf."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_shapefix.spaces.tree import Path, children, leaves, path_name
from sb3_shapefix.spaces.values import InvalidValue, LeafReader, Source, short_repr


class _Branch(NamedTuple):
    is_dict: bool
    path: Path
    parts: "dict[Hashable, _Branch | None]"  # None for a leaf


def _branch(space: spaces.Space, path: Path = ()) -> _Branch | None:
    if (parts := children(space)) is None:
        return None
    return _Branch(isinstance(space, spaces.Dict), path, {key: _branch(part, (*path, key)) for key, part in parts})


class Reader:
    """
    Reads values of ``space`` into one new array per leaf, or raises :class:`InvalidValue`.

    :param verb: How a remedy addresses the source, ``Return`` or ``Pass``
    :param allow_float_values: Let integer Boxes hold floats, as they do above a VecNormalize
    :param stacked: Whether ``space`` may be a frame stack. A batch of single frames can then look like one stack in
        another shape, so only flat values are reshaped
    :param is_image: Picks the channel-first leaves that may also come channel-last
    :param root: What errors call the value
    """

    def __init__(
        self,
        space: spaces.Space,
        verb: str = "Return",
        allow_float_values: bool = False,
        stacked: bool = False,
        is_image: Callable[[spaces.Space], bool] = lambda space: False,
        root: str = "observation",
    ) -> None:
        self._verb, self._root, self._tree = verb, root, _branch(space)
        self.leaves = [
            LeafReader(part, self._source(path), allow_float_values, is_image(part), stacked)
            for path, part in leaves(space, f"{root}_space")
        ]

    def _source(self, path: Path) -> Source:
        return Source(path_name(self._root, path), path_name(f"{self._root}_space", path), self._verb)

    def read(self, value: object, batch_shape: tuple[int, ...] = ()) -> list[np.ndarray]:
        """:param batch_shape: ``(n,)`` for a batch of n"""
        if self._tree is None:
            return [self.leaves[0].read(value, batch_shape)]
        return [*map(LeafReader.read, self.leaves, self._split(value, self._tree, []), repeat(batch_shape))]

    def split(self, value: object) -> Iterable[tuple[LeafReader, object]]:
        """Pair each leaf's reader with its part of ``value``, which is still unchecked."""
        return zip(self.leaves, [value] if self._tree is None else self._split(value, self._tree, []), strict=True)

    def read_one_or_batch(self, value: Any) -> tuple[list[np.ndarray], tuple[int, ...]]:
        """Also return the batch axes, ``()`` or ``(n,)``. A batch is a tree of batched leaves, or a list of trees."""
        if self._tree is None and type(value) is np.ndarray and value.shape == self.leaves[0].shape:
            return [self.leaves[0].read(value)], ()
        is_list = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim == 1)
        if is_list and self._tree and len(value) and isinstance(value[0], tuple | Mapping):
            return [*map(np.stack, zip(*map(self.read, value), strict=True))], (len(value),)
        pairs = [(leaf, part if type(part) is np.ndarray else leaf.numbers(part)) for leaf, part in self.split(value)]
        batch_shape = self._batch_shape(pairs)
        return [leaf.read(array, batch_shape) for leaf, array in pairs], batch_shape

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
            sized = isinstance(value, (tuple, list)) or (isinstance(value, np.ndarray) and value.ndim > 0)
            fits = sized and len(value) == len(parts)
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
