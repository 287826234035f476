"""Action masks in the flat form that MaskablePPO takes: one flag per choice, leaf after leaf."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_shapefix.spaces.tree import categories, leaves, path_name, pick
from sb3_shapefix.spaces.values import InvalidValue, as_numbers, short_repr

_REMEDY = "Give one flag per choice, which is two for each bit of a MultiBinary."


def _pieces(mask: Any) -> list[np.ndarray]:
    """The arrays in ``mask``. There are several if its rows differ in length, as they can for a MultiDiscrete."""
    array = as_numbers(mask)
    if array is None and isinstance(mask, tuple | list | np.ndarray):
        return [piece for row in mask for piece in _pieces(row)]
    # Logits of 0 and -inf would be read the wrong way round.
    if array is None or (array.dtype.kind != "b" and not (array >= 0).all()):
        raise InvalidValue(f"{short_repr(mask)} in an action mask, but a mask holds True and False. {_REMEDY}")
    return [array]


def _flags(mask: Any, name: str, choices: np.ndarray, count: int) -> np.ndarray:
    """:param choices: How many there are for each entry that the mask covers"""
    pieces, size = _pieces(mask), int(choices.sum())
    flags = np.concatenate(pieces, axis=None).astype(bool)
    if flags.size != count * size:
        raise InvalidValue(f"an action mask of {flags.size} flags, but {name} needs {count * size}. {_REMEDY}")
    lengths = [piece.size for piece in pieces]
    if len(pieces) > 1 and not np.isin(np.cumsum(lengths), np.tile(choices, count).cumsum()).all():
        raise InvalidValue(f"an action mask with rows of {lengths} flags, but {name} has {choices.tolist()}. {_REMEDY}")
    if count > 1 and pieces[0].ndim > 1 and len(pieces) == 1 and len(pieces[0]) != count:
        raise InvalidValue(f"action masks of shape {pieces[0].shape} for {count} observations. Give one row for each.")
    return flags.reshape(count, size)


class MaskReader:
    """Reads masks that are flat already, or shaped like the actions of ``space``."""

    def __init__(self, space: spaces.Space) -> None:
        self._choices = {path: categories(part)[1] for path, part in leaves(space, "action_space")}
        self._all_choices = np.concatenate(list(self._choices.values()))
        self._size = int(self._all_choices.sum())
        self._tuple = isinstance(space, spaces.Tuple)

    def read(self, mask: Any, count: int = 1) -> np.ndarray:
        """Return shape ``(count, choices)``. A batch is a sequence of masks, or one tree of batched leaves."""
        if type(mask) is np.ndarray and mask.dtype == bool and mask.shape == (self._size,) and count == 1:
            return mask[None].copy()
        one_per_env = isinstance(mask, list | np.ndarray) and len(mask) == count
        if one_per_env and isinstance(mask[0], Mapping | tuple):
            return np.concatenate([self.read(row) for row in mask])
        if isinstance(mask, Mapping) or (self._tuple and isinstance(mask, tuple | list) and self._is_tree(mask, count)):
            return np.hstack([self._leaf(mask, path, count) for path in self._choices])
        return _flags(mask, "action_space", self._all_choices, count)

    def _is_tree(self, mask: Any, count: int) -> bool:
        return not np.isscalar(mask[0]) and (isinstance(mask, tuple) or count == 1 != len(mask))

    def _leaf(self, mask: Any, path: Any, count: int) -> np.ndarray:
        name = path_name("action_space", path)
        try:
            part = pick(mask, path)
        except (KeyError, IndexError, TypeError):
            raise InvalidValue(f"an action mask with nothing for {name}. {_REMEDY}") from None
        return _flags(part, name, self._choices[path], count)
