"""A OneOf action as a policy takes it: a Discrete that selects the branch, beside an action for every branch."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_shapefix.spaces.action_spec import ActionSpec
from sb3_shapefix.spaces.tree import ONE_OF, Path, children, walk_leaves

#: The ``(selector's column, branch)`` of every OneOf above one column of an action
Conditions = tuple[tuple[int, int], ...]


def has_one_of(space: spaces.Space) -> bool:
    return any(isinstance(part, ONE_OF) for _, part in walk_leaves(space))


def expand(space: Any) -> spaces.Space:
    """Replace each OneOf by ``Tuple(Discrete(n_branches), Tuple(branches))``."""
    if not has_one_of(space):
        return space
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, expand(part)) for key, part in space.items()])
    parts = spaces.Tuple(map(expand, space.spaces))
    return spaces.Tuple([spaces.Discrete(len(parts)), parts]) if isinstance(space, ONE_OF) else parts


def keep_chosen(space: Any, action: Any) -> object:
    """Turn a member of ``expand(space)`` into a member of ``space``."""
    if isinstance(space, ONE_OF):
        branch, actions = action
        return branch, keep_chosen(space.spaces[branch], actions[branch])
    if isinstance(space, spaces.Dict):
        return {key: keep_chosen(part, action[key]) for key, part in space.items()}
    return tuple(map(keep_chosen, space.spaces, action)) if isinstance(space, spaces.Tuple) else action


def expand_values(space: spaces.Space, values: Sequence[Any] | None) -> Iterator[np.ndarray]:
    """From what a Reader gives for one action to the leaves of ``expand(space)``. The other branches get fillers."""
    for index, (_, part) in enumerate(walk_leaves(space)):
        value = None if values is None else values[index]
        if isinstance(part, ONE_OF):
            yield np.array(0 if value is None else value.branch)
            for number, branch in enumerate(part.spaces):
                yield from expand_values(branch, value.leaves if value and value.branch == number else None)
        else:
            yield np.full(part.shape, getattr(part, "start", 0)) if value is None else value


def conditions(space: spaces.Space, spec: ActionSpec) -> tuple[Conditions, ...]:
    """For each column of the policy's action, the choices under which it reaches the env."""
    n_continuous = len(spec.scaling.low) if spec.scaling else 0
    columns = np.split(np.arange(n_continuous + len(spec.counts)), [n_continuous])
    columns_of = {part.path: np.ravel(columns[not part.is_box][part.columns]).tolist() for part in spec.parts}

    def visit(node: Any, path: Path, above: Conditions) -> Iterator[tuple[int, Conditions]]:
        if isinstance(node, ONE_OF):
            (selector,) = columns_of[(*path, 0)]
            yield selector, above
            for number, branch in enumerate(node.spaces):
                yield from visit(branch, (*path, 1, number), (*above, (selector, number)))
        elif (parts := children(node)) is None:
            yield from ((column, above) for column in columns_of[path])
        else:
            for key, part in parts:
                yield from visit(part, (*path, key), above)

    return tuple(above for _, above in sorted(visit(space, (), ())))
