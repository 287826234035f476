"""
Telling the padded parts of an encoded observation from its keys and shapes alone, as extractors and wrappers must.

Masks and tokens end in an axis of length 1. VecFrameStack stacks along it, so it tells the number of frames.
"""

import re
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from gymnasium import spaces

MASK, TOKENS, LINKS = ":mask", ":tokens", ":links"
_STRUCTURE_KEY = re.compile(rf"((^|/)(items|nodes|edges|#\d+){MASK}|(^|/)edges{LINKS}|{TOKENS})$")


def integer_dtype(high: int) -> type[np.integer]:
    return np.uint8 if high < 255 else np.int32  # bytes up to 255 could pass for an image


def integer_box(high: int, shape: tuple[int, ...]) -> spaces.Box:
    return spaces.Box(0, high, shape, integer_dtype(high))


def structure_keys(space: spaces.Space, suffixes: str | tuple[str, ...] = (MASK, TOKENS, LINKS)) -> list[str]:
    """The keys of the masks, tokens and links in ``space``: whole numbers that must not be normalised."""

    def is_structure(key: Hashable, part: Any) -> bool:
        if not (isinstance(key, str) and key.endswith(suffixes) and _STRUCTURE_KEY.search(key)):
            return False
        integers = isinstance(part, spaces.Box) and part.dtype.kind in "iu" and len(part.shape) > 1
        return integers and part == integer_box(part.high.max(initial=1), part.shape)

    return [key for key, part in space.items() if is_structure(key, part)] if isinstance(space, spaces.Dict) else []


def enclosing_masks(key: Hashable, masks: Iterable[str]) -> list[str]:
    """
    The masks of the lists that ``key`` lies in, outermost first. A mask lies in its own list.

    >>> enclosing_masks("orders/items/kind:onehot", ["orders/items:mask", "trucks/items:mask"])
    ['orders/items:mask']
    """
    path = str(key).partition(":")[0] + "/"
    return sorted((mask for mask in masks if path.startswith(mask.removesuffix(MASK) + "/")), key=len)
