"""Lay tensors end to end in memory, so that one call can update them all."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import torch as th
from numpy.lib.stride_tricks import as_strided


def split_like(vector: np.ndarray, tensors: Sequence[th.Tensor]) -> list[np.ndarray]:
    """Cut ``vector`` into views with the shapes of ``tensors``."""
    parts = np.split(vector, np.cumsum([tensor.numel() for tensor in tensors])[:-1])
    return [part.reshape(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def is_dense(tensor: th.Tensor) -> bool:
    """Whether ``tensor`` is one block of float32 in main memory."""
    return tensor.is_cpu and tensor.dtype == th.float32 and tensor.layout == th.strided and tensor.is_contiguous()


def movable(tensors: Iterable[th.Tensor]) -> list[th.Tensor]:
    """The dense ones among ``tensors`` that share their memory with no other, and with no other process."""
    addresses = {tensor: tensor.untyped_storage().data_ptr() for tensor in tensors if is_dense(tensor)}
    n_users = Counter(addresses.values())
    return [tensor for tensor, address in addresses.items() if n_users[address] == 1 and not tensor.is_shared()]


def pack(tensors: Sequence[th.Tensor]) -> np.ndarray:
    """Move dense ``tensors`` into one vector. Each keeps a storage object of its own, so each is saved as before."""
    vector = th.cat([tensor.detach().flatten() for tensor in tensors]).numpy()
    for tensor, part in zip(tensors, split_like(vector, tensors), strict=True):
        tensor.data = th.from_numpy(part)
    return vector


def joined(tensors: Iterable[th.Tensor]) -> th.Tensor | None:
    """A vector over dense ``tensors`` if they still lie end to end. It is valid for as long as they stay there."""
    first, *rest = tensors
    size = first.numel()
    for tensor in rest:
        if tensor.data_ptr() != first.data_ptr() + size * first.element_size():
            return None
        size += tensor.numel()
    return th.from_numpy(as_strided(first.detach().numpy(), (size,), (first.element_size(),)))
