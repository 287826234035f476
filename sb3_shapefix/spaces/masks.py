"""Action masks in the flat form that MaskablePPO takes: one flag per choice, leaf after leaf."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_shapefix.spaces.tree import categories, leaves, path_name, pick
from sb3_shapefix.spaces.values import Misfit, as_numbers, brief


def _flags(mask: Any) -> np.ndarray:
    """All numbers in ``mask``, in order. The rows may differ in length, as they do for a MultiDiscrete."""
    array = as_numbers(mask)
    if array is not None:
        return array.ravel().astype(bool)
    if isinstance(mask, tuple | list | np.ndarray):
        return np.concatenate([_flags(row) for row in mask])
    raise Misfit(f"{brief(mask)} in an action mask, but a mask holds True and False. Give one flag per choice.")


class MaskReader:
    """Reads masks that are flat already, or shaped like the actions of ``space``."""

    def __init__(self, space: spaces.Space) -> None:
        self._sizes = {path: int(categories(part)[1].sum()) for path, part in leaves(space, "action_space")}
        self._size = sum(self._sizes.values())
        self._tuple = isinstance(space, spaces.Tuple)

    def read(self, mask: Any, count: int = 1) -> np.ndarray:
        """Return shape ``(count, choices)``. A batch is a sequence of masks, or one tree of batched leaves."""
        one_per_env = isinstance(mask, list | np.ndarray) and len(mask) == count
        if one_per_env and isinstance(mask[0], Mapping | tuple):
            return np.concatenate([self.read(row) for row in mask])
        if isinstance(mask, Mapping) or (self._tuple and isinstance(mask, tuple | list) and self._is_tree(mask, count)):
            return np.hstack([self._leaf(mask, path, count) for path in self._sizes])
        return self._shaped(_flags(mask), "action_space", self._size, count)

    def _is_tree(self, mask: Any, count: int) -> bool:
        return not np.isscalar(mask[0]) and (isinstance(mask, tuple) or count == 1 != len(mask))

    def _leaf(self, mask: Any, path: Any, count: int) -> np.ndarray:
        name = path_name("action_space", path)
        try:
            part = pick(mask, path)
        except (KeyError, IndexError, TypeError):
            raise Misfit(f"an action mask with nothing for {name}. Give one flag per choice of every part.") from None
        return self._shaped(_flags(part), name, self._sizes[path], count)

    @staticmethod
    def _shaped(flags: np.ndarray, name: str, size: int, count: int) -> np.ndarray:
        if flags.size != count * size:
            raise Misfit(
                f"an action mask of {flags.size} flags, but {name} needs {count * size}. "
                "Give one flag per choice, which is two for each bit of a MultiBinary."
            )
        return flags.reshape(count, size)
