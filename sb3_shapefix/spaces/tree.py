"""Spaces as trees: Dict and Tuple are the branches, and every other space is a leaf."""

import copy
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_shapefix.errors import UnsupportedSpaceError

MAX_DEPTH = 32
MAX_NODES = 10_000
MAX_ENCODED_SIZE = 10_000_000

Path = tuple[Hashable, ...]
FIXED_SIZE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
ONE_OF: Any = getattr(spaces, "OneOf", ())  # Gymnasium has it from 1.0 on


class Leaf(NamedTuple):
    path: Path
    space: Any


def path_name(root: str, path: Path) -> str:
    """
    >>> path_name("observation", ("arm", 0))
    "observation['arm'][0]"
    """
    return root + "".join(f"[{key!r}]" for key in path)


def is_branch(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict | spaces.Tuple)


def holds_strings(space: spaces.Space) -> bool:
    """Whether ``space`` is a Text, or a custom space of strings such as MiniGrid's mission."""
    if isinstance(space, (*FIXED_SIZE, spaces.Dict, spaces.Tuple, spaces.Sequence, spaces.Graph, ONE_OF)):
        return False
    if (dtype := getattr(space, "dtype", None)) is not None and np.dtype(dtype).kind != "O":
        return np.dtype(dtype).kind == "U"
    try:
        return isinstance(copy.deepcopy(space).sample(), str)
    except (NotImplementedError, AttributeError):
        return False


def is_varying(space: spaces.Space) -> bool:
    """Whether ``space`` is a leaf whose values vary in size."""
    return isinstance(space, (spaces.Sequence, spaces.Graph, ONE_OF)) or holds_strings(space)


def _sort_key(key: Hashable) -> tuple[int, int | np.integer | str]:
    """Integers in order, then strings, then whatever else is a key."""
    return (0, key) if isinstance(key, int | np.integer) else (1, key) if isinstance(key, str) else (2, repr(key))


def children(space: spaces.Space) -> list[tuple[Hashable, spaces.Space]] | None:
    """The keys and subspaces of a branch, or None for a leaf. Sorted, as equal Dicts can iterate differently."""
    if isinstance(space, spaces.Dict):
        return sorted(space.spaces.items(), key=lambda item: _sort_key(item[0]))
    return list(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def leaves(space: spaces.Space, root: str = "observation_space") -> list[Leaf]:
    """
    List the leaves of ``space``, in the one order that all codecs use.

    :param root: What to call the space if it has to be refused
    """
    for_actions, unsupported = root == "action_space", []
    for count, (name, depth, part) in enumerate(_all_parts(space, root)):
        if depth > MAX_DEPTH or count > MAX_NODES:
            raise UnsupportedSpaceError(
                f"{root} is nested over {MAX_DEPTH} levels deep or has over {MAX_NODES:,} parts. "
                "Merge parts of one kind into a single Box or MultiDiscrete."
            )
        if not (is_branch(part) or isinstance(part, (*FIXED_SIZE, ONE_OF)) or (not for_actions and is_varying(part))):
            unsupported.append(f"{name} is a {type(part).__name__}")
    if unsupported:
        kinds = "and OneOf" if for_actions else "OneOf, Sequence, Graph, Text and other spaces of strings"
        raise UnsupportedSpaceError(
            f"{', and '.join(unsupported)}, but the parts of {root} can be Box, Discrete, MultiDiscrete, MultiBinary, "
            f"Dict, Tuple, {kinds}. Write a gymnasium.{'Action' if for_actions else 'Observation'}Wrapper that sets "
            f"self.{root} to a space of those, and converts each value."
        )
    found = list(walk_leaves(space))
    if all(isinstance(part, FIXED_SIZE) and 0 in (part.shape or ()) for _, part in found):
        raise UnsupportedSpaceError(f"{root} holds no values. Give it a Box or Discrete part.")
    return found


def _all_parts(space: Any, name: str, depth: int = 0) -> Iterator[tuple[str, int, spaces.Space]]:
    """The name, depth and space of every node, those inside a Sequence, a Graph and a OneOf included."""
    yield name, depth, space
    parts = list(enumerate(space.spaces)) if isinstance(space, ONE_OF) else children(space)
    for key, part in parts or ():
        yield from _all_parts(part, path_name(name, (key,)), depth + 1)
    if isinstance(space, spaces.Sequence | spaces.Graph):
        for attribute in ("feature_space", "node_space", "edge_space"):
            if (part := getattr(space, attribute, None)) is not None:
                yield from _all_parts(part, f"{name}.{attribute}", depth + 1)


def walk(space: spaces.Space, path: Path = ()) -> Iterator[Leaf]:
    """Yield every node, each branch before its parts."""
    yield Leaf(path, space)
    for key, child in children(space) or ():
        yield from walk(child, (*path, key))


def walk_leaves(space: spaces.Space, path: Path = ()) -> Iterator[Leaf]:
    """As :func:`leaves`, for a space that has been checked."""
    return (node for node in walk(space, path) if not is_branch(node.space))


def pick(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


class Assembler:
    """Nests one value per leaf as ``space`` does. Made once, it is cheap to call on every step."""

    def __init__(self, space: spaces.Space, positions: Iterator[int] | None = None) -> None:
        positions = positions or itertools.count()
        self._named = isinstance(space, spaces.Dict)
        self._leaf = not is_branch(space)
        self._parts: dict[Hashable, Callable] = {
            key: Assembler(child, positions) if is_branch(child) else itemgetter(next(positions))
            for key, child in children(space) or ()
        }
        if isinstance(space, spaces.Dict):
            self._parts = {key: self._parts[key] for key in space.spaces}

    def __call__(self, values: Sequence[object]) -> Any:
        if self._leaf:
            return values[0]
        if self._named:
            return {key: part(values) for key, part in self._parts.items()}
        return tuple([part(values) for part in self._parts.values()])

    def rows(self, columns: Sequence[Iterable]) -> Iterable:
        """Nest a whole batch, given as one column per leaf."""
        if self._leaf:
            return columns[0]
        parts = [part.rows(columns) if isinstance(part, Assembler) else part(columns) for part in self._parts.values()]
        rows = zip(*parts, strict=False) if parts else itertools.repeat(())
        return map(dict, map(zip, itertools.repeat(self._parts), rows)) if self._named else rows


def categories(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The first value and the number of values of each entry of a discrete leaf, both flat."""
    if isinstance(space, spaces.MultiBinary):
        start, count = np.zeros(space.shape), np.full(space.shape, 2)
    else:
        start, count = space.start, space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(start).astype(np.int64), np.ravel(count).astype(np.int64)


def is_plain_category(space: spaces.Space) -> bool:
    """Whether ``space`` is a Discrete or MultiDiscrete that upstream handles: flat, and counted from 0."""
    if isinstance(space, spaces.MultiDiscrete):  # upstream adds up its sizes in their own dtype
        return space.nvec.ndim == 1 and not space.start.any() and space.nvec.sum() <= np.iinfo(space.nvec.dtype).max
    return isinstance(space, spaces.Discrete) and bool(space.start == 0)


def first_difference(root: str, expected: spaces.Space, given: spaces.Space) -> str | None:
    """Say where two spaces part, or return None if they are equal."""
    for (name, _, ours), (_, _, theirs) in zip(_all_parts(expected, root), _all_parts(given, root), strict=True):
        if _outline(ours) != _outline(theirs):
            return f"{name} is {_outline(theirs)}, but the model was made for {_outline(ours)}"
    return None


def _outline(space: Any) -> str | spaces.Space:
    """What must be equal in a node, apart from the spaces inside it."""
    if isinstance(space, spaces.Dict):
        return f"a Dict with the keys {[key for key, _ in children(space) or ()]}"
    if isinstance(space, (spaces.Tuple, ONE_OF)):
        return f"a {'Tuple' if isinstance(space, spaces.Tuple) else 'OneOf'} of {len(space.spaces)}"
    if isinstance(space, spaces.Sequence):
        return f"a Sequence with stack={space.stack}"
    if isinstance(space, spaces.Graph):
        return f"a Graph {'without' if space.edge_space is None else 'with'} an edge_space"
    # Custom spaces of strings are all encoded alike, and few of them can be compared.
    return "a space of strings" if holds_strings(space) and not isinstance(space, spaces.Text) else space
