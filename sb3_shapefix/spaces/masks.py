"""Action masks in the flat form that a policy takes: one flag per choice, discrete leaf after discrete leaf."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_shapefix.spaces.one_of import expand
from sb3_shapefix.spaces.tree import Path, categories, children, is_branch, leaves, path_name, walk, walk_leaves
from sb3_shapefix.spaces.values import InvalidValue, as_numbers, is_listed, short_repr

_REMEDY = "Give one flag per choice, which is two for each bit of a MultiBinary."


def _pieces(mask: object) -> list[np.ndarray]:
    """The arrays in ``mask``. There are several if its rows differ in length, as they can for a MultiDiscrete."""
    array = as_numbers(mask)
    if array is None and is_listed(mask):
        return [piece for row in mask for piece in _pieces(row)]
    # Logits of 0 and -inf would be read the wrong way round.
    if array is None or (array.dtype.kind != "b" and not (array >= 0).all()):
        raise InvalidValue(f"{short_repr(mask)} in an action mask, but a mask holds True and False. {_REMEDY}")
    return [array]


def _flags(mask: object, name: str, choices: np.ndarray, count: int) -> np.ndarray:
    """:param choices: How many there are for each entry that the mask covers"""
    pieces, size = _pieces(mask), sum(choices.tolist())
    flags = np.concatenate(pieces, axis=None).astype(bool)
    if flags.size != count * size:
        raise InvalidValue(f"an action mask of {flags.size} flags, but {name} needs {count * size}. {_REMEDY}")
    lengths = [piece.size for piece in pieces]
    if len(pieces) > 1 and not np.isin(np.cumsum(lengths), np.tile(choices, count).cumsum()).all():
        raise InvalidValue(f"an action mask with rows of {lengths} flags, but {name} has {choices.tolist()}. {_REMEDY}")
    if count > 1 and pieces[0].ndim > 1 and len(pieces) == 1 and len(pieces[0]) != count:
        raise InvalidValue(f"action masks of shape {pieces[0].shape} for {count} observations. Give one row for each.")
    return flags.reshape(count, size)


def _has_choices(space: spaces.Space) -> bool:
    return not all(is_branch(part) or isinstance(part, spaces.Box) for _, part in walk(space))


def _outline(space: spaces.Space) -> str:
    """What a shaped mask looks like, such as ``{'move': [3 flags], 'aim': [4 flags]}``."""
    if isinstance(space, spaces.Dict):
        return "{" + ", ".join(f"{key!r}: {_outline(part)}" for key, part in space.items() if _has_choices(part)) + "}"
    if isinstance(space, spaces.Tuple):
        return "(" + " ".join(f"{_outline(part)}," for part in space if _has_choices(part)) + ")"
    return f"[{categories(space)[1].sum()} flags]"


def _declared_order(space: spaces.Space, path: Path = ()) -> Iterator[Path]:
    """The paths of all nodes, with the keys of each Dict in the order in which it iterates."""
    yield path
    for key, part in space.items() if isinstance(space, spaces.Dict) else children(space) or ():
        yield from _declared_order(part, (*path, key))


class _Node(NamedTuple):
    """What reading a shaped mask needs to know about one part of the space."""

    name: str
    has_choices: bool
    is_tuple: bool
    keys: list[Hashable] | None  # None for a leaf

    @classmethod
    def of(cls, path: Path, space: spaces.Space) -> "_Node":
        keys = [key for key, _ in children(space) or ()] if is_branch(space) else None
        return cls(path_name("action_space", path), _has_choices(space), isinstance(space, spaces.Tuple), keys)


class SortedMask(np.ndarray):
    """A flat mask that a MaskReader made, so its order is known. Stacking, indexing and pickling keep the class."""

    __array_priority__ = 1.0


class MaskReader:
    """Reads masks that are flat already, or shaped like the actions of ``space`` without their Boxes."""

    def __init__(self, space: spaces.Space) -> None:
        leaves(space, "action_space")  # refuses what no algorithm takes
        space = expand(space)
        #: The number of choices for each entry of each discrete leaf, by path, in the order of the flat mask
        self.choices = {path: categories(part)[1] for path, part in walk_leaves(space) if _has_choices(part)}
        self.counts = np.concatenate([np.zeros(0, np.int64), *self.choices.values()])
        self._nodes = {path: _Node.of(path, part) for path, part in walk(space)}
        self._space, self._size = space, int(self.counts.sum())
        self._unsorted = [path for path in _declared_order(space) if path in self.choices] != list(self.choices)

    def read(self, mask: object, count: int = 1) -> np.ndarray:
        """Return shape ``(count, choices)``. A batch is a sequence of masks, or one tree of batched leaves."""
        if self._unsorted:
            return self._read_any(mask, count).view(SortedMask)
        if type(mask) is np.ndarray and mask.dtype == bool and mask.shape == (self._size,) and count == 1:
            return mask[None].copy()
        return self._read_any(mask, count)

    def _read_any(self, mask: Any, count: int) -> np.ndarray:
        one_per_env = is_listed(mask) and not isinstance(mask, tuple) and len(mask) == count
        if one_per_env and isinstance(mask[0], Mapping | tuple):
            return np.concatenate([self._read_any(row, 1) for row in mask])
        nested = isinstance(mask, tuple | list) and len(mask) > 0 and not np.isscalar(mask[0])
        one_per_part = nested and (isinstance(mask, tuple) or (count == 1 and len(mask) > 1))
        if isinstance(mask, Mapping) or (one_per_part and isinstance(self._space, spaces.Tuple)):
            return np.concatenate(list(self._read_parts(mask, (), count)), axis=1)
        flags = _flags(mask, "action_space", self.counts, count)
        if self._unsorted and not isinstance(mask[0] if isinstance(mask, list | tuple) else mask, SortedMask):
            raise InvalidValue(
                "a flat action mask, but the keys of a Dict in action_space are not in sorted order, so the flags "
                f"could follow either order. Give the mask the shape of the action: {_outline(self._space)}."
            )
        return flags

    def _read_parts(self, mask: object, path: Path, count: int) -> Iterator[np.ndarray]:
        name, has_choices, is_tuple, keys = self._nodes[path]
        if mask is None:
            if has_choices:
                raise InvalidValue(f"an action mask with nothing for {name}. {_REMEDY}")
        elif keys is None:
            if not has_choices:
                raise InvalidValue(f"an action mask with flags for {name}, which is continuous. Leave that part out.")
            yield _flags(mask, name, self.choices[path], count)
        else:
            if is_tuple and is_listed(mask):
                # A Box is left out, or None holds its place.
                masked = [key for key in keys if self._nodes[(*path, key)].has_choices]
                mask = dict(zip(masked, mask, strict=True) if len(mask) == len(masked) else enumerate(mask))
            parts = mask if isinstance(mask, Mapping) else {}
            for key in keys:
                yield from self._read_parts(parts.get(key), (*path, key), count)
