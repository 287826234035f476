"""Products of float32 matrices. The route depends on the sizes and the CPU and never on timing, so a seed repeats."""

from functools import lru_cache

import numpy as np
import torch as th

# NumPy's BLAS starts threads of its own a little above this many multiply-adds. They would fight torch's for the
# cores and ignore `torch.set_num_threads`, so NumPy never gets more at a time.
ONE_THREAD = 400_000
# Up to here, NumPy on a few blocks of rows is quicker than torch's threads.
_BLOCKS = 2_500_000
# With AVX-512, oneDNN is as fast as `torch.mm` on Intel, and twice as fast on AMD, where MKL leaves it unused.
_HAS_ONEDNN = th.backends.mkldnn.is_available() and th.backends.cpu.get_cpu_capability() == "AVX512"


def has_onednn() -> bool:
    return _HAS_ONEDNN and bool(th.backends.mkldnn.enabled)


def suits_onednn(n_rows: int, right: np.ndarray) -> bool:
    """Whether a product is large enough to pay for oneDNN's setup, and oneDNN is switched on."""
    return n_rows * right.size > _BLOCKS and min(n_rows, *right.shape) >= 8 and has_onednn()


def onednn_linear(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None, relu: bool = False) -> np.ndarray:
    """``x @ weight.T + bias``, and then a ReLU if asked, in one pass."""
    if not weight.flags.forc:  # On a matrix with gaps, oneDNN takes a path that is a thousand times slower.
        weight = weight.copy("K")
    tensors = th.from_numpy(x), th.from_numpy(weight), None if bias is None else th.from_numpy(bias)
    return th.ops.mkldnn._linear_pointwise.default(*tensors, "relu" if relu else "none", [], "").numpy()


def matmul(left: np.ndarray, right: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """``left @ right``, written to ``out`` if that is given."""
    n_rows, size = len(left), right.size
    if n_rows * size < ONE_THREAD:
        # `dot` is the quicker call, but copies a matrix that has gaps between its rows.
        return left.dot(right, out) if left.flags.forc else np.matmul(left, right, out)
    if suits_onednn(n_rows, right):
        product = onednn_linear(left, right.T)
        if out is None:
            return product
        out[:] = product
        return out
    if out is None:
        out = np.empty((n_rows, right.shape[1]), np.float32)
    if 1 < n_rows <= 16 and n_rows * size <= _BLOCKS and right.flags.f_contiguous and 16 * left.size < ONE_THREAD:
        # A few envs' rows times a wide layer: the transposed problem has many rows to cut into blocks.
        _multiply_in_blocks(right.T, left.T, transposed := np.empty(out.shape[::-1], np.float32))
        out[:] = transposed.T
    elif n_rows * size <= _BLOCKS and n_rows >= 64 and 16 * size < ONE_THREAD:
        _multiply_in_blocks(left, np.ascontiguousarray(right), out)
    elif left.strides[0] < left.strides[1] and right.shape[1] <= 32:
        # On a transposed matrix times a narrow one, torch is several times slower than on the transposed problem.
        out[:] = th.mm(th.from_numpy(right.T), th.from_numpy(left.T)).numpy().T
    else:
        th.mm(th.from_numpy(left), th.from_numpy(right), out=th.from_numpy(out))
    return out


def _multiply_in_blocks(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    block = 1 << (ONE_THREAD // right.size).bit_length() - 1  # the most rows, as a power of two
    whole = len(left) // block * block
    np.matmul(left[:whole].reshape(-1, block, len(right)), right, out[:whole].reshape(-1, block, right.shape[1]))
    if whole < len(left):
        np.matmul(left[whole:], right, out[whole:])


@lru_cache(maxsize=16)
def _ones(size: int) -> np.ndarray:
    return np.ones(size, np.float32)


def sum_rows(matrix: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """``matrix.sum(axis=0)``, three times as fast on a small matrix."""
    if matrix.size < ONE_THREAD:
        ones = _ones(len(matrix))
        return ones.dot(matrix, out) if matrix.flags.forc else np.matmul(ones, matrix, out)
    return matrix.sum(axis=0, out=out)
