"""
Reading a buffer's tables: its arrays of shape ``(rows, envs, ...)``.

A slot names one transition with one number, ``row * n_envs + env``.
"""

from typing import TypeAlias

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_shapefix.replay.sparse import SparseTable

Table: TypeAlias = np.ndarray | SparseTable


def gather(table: Table, slots: np.ndarray) -> np.ndarray:
    """``table[rows, envs]``, several times faster."""
    if isinstance(table, np.ndarray) and table.flags.c_contiguous:
        return table.reshape(len(table) * table.shape[1], *table.shape[2:]).take(slots, 0)
    return table[divmod(slots, table.shape[1])]


def has_standard_tables(buffer: ReplayBuffer) -> bool:
    """False for a user's class that keeps its transitions in a form of its own."""
    tables = getattr(buffer, "dones", None), getattr(buffer, "timeouts", None)
    return all(isinstance(table, np.ndarray) and table.shape == (buffer.buffer_size, buffer.n_envs) for table in tables)


def newest_slots(buffer: ReplayBuffer, n_rows: int) -> np.ndarray:
    """``(n_rows, n_envs)``, oldest first."""
    rows = np.arange(buffer.pos - n_rows, buffer.pos) % buffer.buffer_size
    return rows[:, None] * buffer.n_envs + np.arange(buffer.n_envs)
