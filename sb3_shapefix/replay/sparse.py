"""Storing wide one-hot observations as the positions of their ones."""

import math
from collections.abc import Hashable

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer

from sb3_shapefix.errors import CheckpointError

FORMAT_VERSION = 1
#: Up to this many entries, a plain array is quicker and small enough.
MAX_DENSE_SIZE = 32


def is_one_hot(key: Hashable) -> bool:
    return isinstance(key, str) and key.endswith(":onehot")


class SparseTable:
    """
    Stands in for an array of shape ``(rows, envs, ...)``, and holds only the nonzero entries of each observation.

    Any values are kept exactly, so stacked frames and wrappers that edit a one-hot key need nothing special.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.version = FORMAT_VERSION
        self.item_shape = shape[2:]
        # (rows, envs, most nonzero entries so far). Positions count from 1, and 0 marks an unused entry.
        self.positions = np.zeros((*shape[:2], 1), np.min_scalar_type(math.prod(self.item_shape)))
        self.values = np.zeros(self.positions.shape, dtype)

    def __setstate__(self, state: dict) -> None:
        if state["version"] != FORMAT_VERSION:
            raise CheckpointError("This replay buffer was saved by a later release. Upgrade sb3-shapefix to load it.")
        vars(self).update(state)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape[:2] + self.item_shape

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def nbytes(self) -> int:
        return self.positions.nbytes + self.values.nbytes

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: object) -> np.ndarray:
        """Index rows and envs as in an array, and get a dense copy."""
        parts = index if isinstance(index, tuple) else (index,)
        positions, values = self.positions[parts[:2]], self.values[parts[:2]]
        batch_shape, size = values.shape[:-1], math.prod(self.item_shape)
        dense = np.zeros(batch_shape + self.item_shape, self.dtype)
        used = np.flatnonzero(positions)
        dense.put(used // positions.shape[-1] * size + positions.take(used) - 1, values.take(used))
        return dense[(slice(None),) * len(batch_shape) + parts[2:]]

    def __setitem__(self, index: int | tuple[int, int], dense: np.ndarray) -> None:
        """Write one row, or one env's part of it."""
        row, envs = (index[0], [index[1]]) if isinstance(index, tuple) else (index, range(self.values.shape[1]))
        self.positions[index] = self.values[index] = 0
        for env, item in zip(envs, np.asarray(dense).reshape(len(envs), -1), strict=True):
            nonzero = (item != 0).nonzero()[0]
            if len(nonzero) > self.values.shape[2]:
                self.positions, self.values = (
                    _widened(self.positions, len(nonzero)),
                    _widened(self.values, len(nonzero)),
                )
            self.positions[row, env, : len(nonzero)] = nonzero + 1
            self.values[row, env, : len(nonzero)] = item[nonzero]


def _widened(array: np.ndarray, width: int) -> np.ndarray:
    wider = np.zeros((*array.shape[:2], width), array.dtype)
    used = array.any(axis=2)  # the rest takes no memory until it is written
    wider[used, : array.shape[2]] = array[used]
    return wider


def _sparse_keys(space: spaces.Dict) -> list[str]:
    return [key for key, part in space.items() if is_one_hot(key) and math.prod(part.shape or ()) > MAX_DENSE_SIZE]


def narrowed(space: spaces.Dict) -> spaces.Dict:
    """The space to construct a buffer with before :func:`store_sparsely`, so that it allocates no wide arrays."""
    keys = _sparse_keys(space)
    return spaces.Dict([(key, spaces.Box(0, 1) if key in keys else part) for key, part in space.items()])


def store_sparsely(buffer: DictReplayBuffer, space: spaces.Dict) -> None:
    """Turn an empty buffer for ``narrowed(space)`` into one for ``space``."""
    buffer.observation_space = space
    for key in _sparse_keys(space):
        buffer.obs_shape[key] = shape = space[key].shape or ()
        for tables in buffer.observations, buffer.next_observations:
            table = SparseTable((buffer.buffer_size, buffer.n_envs, *shape), np.dtype(space[key].dtype))
            tables[key] = table  # type: ignore[assignment]
