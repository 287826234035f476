"""Between Gymnasium's batches, which are trees with a column in each leaf, and one value for each env."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from sb3_shapefix.type_aliases import Info


def _map_columns(function: Callable[..., object], space: spaces.Space, *batches: Any) -> Any:
    """Apply ``function`` leaf by leaf. It gets arrays, or lists where the leaf has no fixed shape."""
    if isinstance(space, spaces.Dict):
        return {key: _map_columns(function, part, *(batch[key] for batch in batches)) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_map_columns(function, *parts) for parts in zip(space.spaces, *batches, strict=True))
    fixed_shape = isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
    return function(*map(np.asarray if fixed_shape else list, batches))


def copy_batch(space: spaces.Space, batch: object) -> object:
    return _map_columns(deepcopy, space, batch)


def get_row(space: spaces.Space, batch: object, index: int) -> object:
    return _map_columns(lambda column: column[index], space, batch)


def replace_rows(space: spaces.Space, batch: object, source: object, rows: np.ndarray) -> object:
    """A new batch that has the rows of ``source`` where ``rows`` is True."""

    def replace(column: np.ndarray | list, new: np.ndarray | list) -> object:
        if isinstance(column, list):
            return [pair[chosen] for chosen, *pair in zip(rows.tolist(), column, new, strict=True)]
        return np.where(rows.reshape(-1, *[1] * (column.ndim - 1)), new, column)

    return _map_columns(replace, space, batch, source)


def equal_rows(space: spaces.Space, first: object, second: object, rows: np.ndarray) -> bool:
    """Whether two batches agree where ``rows`` is True, in the leaves of fixed shape."""
    verdicts = []

    def compare(one: np.ndarray | list, other: np.ndarray) -> None:
        verdicts.append(isinstance(one, list) or np.array_equal(one[rows], other[rows], equal_nan=True))

    _map_columns(compare, space, first, second)
    return all(verdicts)


def batch_actions(space: spaces.Space, actions: np.ndarray) -> Any:
    """A VecEnv takes Dict and Tuple actions as an object array, and Gymnasium as a tree of columns."""
    if isinstance(actions, np.ndarray) and actions.dtype.kind != "O":
        return actions
    return concatenate(space, actions, create_empty_array(space, len(actions)))  # type: ignore[arg-type]


def split_infos(infos: Mapping | Sequence[Info], count: int) -> list[Info]:
    """A new info for each env. Gymnasium puts a column under each key, and under ``_key`` the envs that have it."""
    if not isinstance(infos, Mapping):
        return deepcopy(list(infos))
    rows: list[Info] = [{} for _ in range(count)]
    for key, column in infos.items():
        if isinstance(key, str) and key.startswith("_") and key[1:] in infos:
            continue
        column = split_infos(column, count) if isinstance(column, Mapping) else deepcopy(column)
        shape = (len(column),) if isinstance(column, list | tuple) else getattr(column, "shape", ())
        per_env = shape[:1] == (count,)
        for index in np.flatnonzero(infos[f"_{key}"]).tolist() if f"_{key}" in infos else range(count):
            rows[index][key] = column[index] if per_env else column
    return rows
