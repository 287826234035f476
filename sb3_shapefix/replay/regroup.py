"""Dealing whole episodes out to the columns of a buffer, which has one for each env."""

import copy
import heapq
import itertools
from enum import Enum
from numbers import Number

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_shapefix.replay.sampling import STANDARD_BUFFERS
from sb3_shapefix.replay.sparse import SparseTable
from sb3_shapefix.replay.tables import Table, has_standard_tables, newest_slots

#: An episode of up to this many steps is never split between envs.
MAX_WHOLE_LENGTH = 1000


def arrange(ends: np.ndarray, n_envs: int) -> tuple[np.ndarray, np.ndarray]:
    """
    Deal episodes out to ``n_envs`` columns of one height, as a buffer needs them.

    A column that falls short begins with repeats of the last steps of episodes, which are valid episodes themselves.

    :param ends: For each step of the episodes laid end to end, whether it is the last of its episode
    :return: The index of the step for each row and column, and ``ends`` with the ends added that split long episodes
    """
    total, ends = len(ends), ends.copy()
    longest = max(-(-total // n_envs), MAX_WHOLE_LENGTH)
    for start, stop in _spans(ends):
        if stop - start > longest:
            ends[start + longest - 1 : stop : longest] = True
    spans = _spans(ends)
    heights, owners = [(0, column) for column in range(n_envs)], []
    for start, stop in spans:
        height, column = heights[0]
        heapq.heapreplace(heights, (height + stop - start, column))
        owners.append(column)
    owner_of_step = np.repeat(owners, [stop - start for start, stop in spans])
    columns, (tallest, _) = [], max(heights)
    for column in range(n_envs):
        own, stop = np.flatnonzero(owner_of_step == column), spans[-1 - column % len(spans)][1]
        columns.append(np.append(np.arange(stop - tallest + len(own), stop) % total, own))
    return np.stack(columns, axis=1), ends


def _spans(ends: np.ndarray) -> list[tuple[int, int]]:
    return list(itertools.pairwise([0, *(np.flatnonzero(ends) + 1).tolist()]))


def _is_table(value: object, buffer: ReplayBuffer) -> bool:
    if isinstance(value, dict):
        return bool(value) and all(_is_table(part, buffer) for part in value.values())
    return isinstance(value, np.ndarray | SparseTable) and value.shape[:2] == (buffer.buffer_size, buffer.n_envs)


def can_regroup(buffer: ReplayBuffer) -> bool:
    """Whether all that a user's class adds is tables and settings. An index into the tables could not be moved."""
    standard = ("observation_space", "action_space", "obs_shape", "device")
    return type(buffer) in STANDARD_BUFFERS or (
        has_standard_tables(buffer)
        and all(
            name in standard or value is None or isinstance(value, Number | str | Enum) or _is_table(value, buffer)
            for name, value in vars(buffer).items()
        )
    )


def regroup(buffer: ReplayBuffer, n_envs: int) -> np.ndarray:
    """
    Rewrite all tables of ``buffer`` for ``n_envs`` envs. No transition is lost: the buffer grows if it must.

    :return: The old slot of each transition, ``(rows, n_envs)``
    """
    slots = newest_slots(buffer, buffer.size() - (buffer.optimize_memory_usage and buffer.full))
    ends = np.logical_or(buffer.dones.take(slots), buffer.timeouts.take(slots))
    ends[-1:] = True
    # Episodes are put in the order in which they ended, so that the oldest are still overwritten first.
    end_slots = np.where(ends, np.arange(ends.size).reshape(ends.shape), ends.size)
    order = np.minimum.accumulate(end_slots[::-1])[::-1].argsort(axis=None, kind="stable")
    sources, ends = slots.take(order), ends.take(order)
    steps, ends = arrange(ends, n_envs) if ends.size else (np.zeros((0, n_envs), int), ends)
    sources, height = sources[steps], len(steps)
    n_rows = max(buffer.buffer_size * buffer.n_envs // n_envs, height + buffer.optimize_memory_usage, 1)
    tables = {name: _moved(value, sources, n_rows) for name, value in vars(buffer).items() if _is_table(value, buffer)}
    vars(buffer).update(tables, n_envs=n_envs, buffer_size=n_rows, pos=height % n_rows, full=height == n_rows)
    cuts = np.flatnonzero(ends[steps] & (buffer.dones[:height] == 0))
    buffer.dones.put(cuts, 1)
    buffer.timeouts.put(cuts, not buffer.optimize_memory_usage)
    return sources


def _moved(table: Table | dict, sources: np.ndarray, n_rows: int) -> Table | dict:
    if isinstance(table, dict):
        return {key: _moved(part, sources, n_rows) for key, part in table.items()}
    if isinstance(table, SparseTable):
        sparse = copy.copy(table)
        sparse.positions, sparse.values = (
            _moved_array(part, sources, n_rows) for part in (table.positions, table.values)
        )
        return sparse
    return _moved_array(table, sources, n_rows)


def _moved_array(table: np.ndarray, sources: np.ndarray, n_rows: int) -> np.ndarray:
    moved = np.zeros((n_rows, sources.shape[1], *table.shape[2:]), table.dtype)
    # With `out` and this mode NumPy makes no copy on the way, which would be as large as the table.
    table.reshape(len(table) * table.shape[1], *table.shape[2:]).take(sources, 0, moved[: len(sources)], "wrap")
    return moved
