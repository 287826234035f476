"""Fully connected layers in NumPy, forward and back, on the memory of torch's parameters."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch as th
from torch import nn

# NumPy's BLAS starts threads of its own a little above this many multiply-adds. They would fight torch's
# for the cores and ignore `torch.set_num_threads`, so larger products go to torch.
_ONE_THREAD = 400_000

# A 0-d array costs a ufunc less than a Python number does.
ZERO, ONE = np.zeros((), np.float32), np.ones((), np.float32)


def matmul(left: np.ndarray, right: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Multiply two float32 matrices, with whichever of NumPy and torch suits their size."""
    if len(left) * right.size < _ONE_THREAD:
        # `dot` is the quicker call, but copies a matrix that has gaps between its rows.
        return left.dot(right, out) if left.flags.forc else np.matmul(left, right, out)
    if out is None:
        out = np.empty((len(left), right.shape[1]), np.float32)
    if left.strides[0] < left.strides[1] and right.shape[1] <= 32:
        # On a transposed matrix times a narrow one, torch is several times slower than on the transposed problem.
        out[:] = th.mm(th.from_numpy(right.T), th.from_numpy(left.T)).numpy().T
    else:
        th.mm(th.from_numpy(left), th.from_numpy(right), out=th.from_numpy(out))
    return out


def interleaved(matrices: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Make a function from ``(n_rows * n_matrices, width)`` that multiplies row ``i`` by matrix ``i % n_matrices``."""
    tensor, shape = th.from_numpy(matrices), (-1, *matrices.shape[:2])
    most_rows = len(matrices) * _ONE_THREAD / matrices[0].size

    def multiply(rows: np.ndarray) -> np.ndarray:
        left = rows.reshape(shape).swapaxes(0, 1)
        product = left @ matrices if len(rows) < most_rows else th.bmm(th.from_numpy(left), tensor).numpy()
        return product.swapaxes(0, 1).reshape(len(rows), -1)

    return multiply


@lru_cache(maxsize=16)
def _ones(size: int) -> np.ndarray:
    return np.ones(size, np.float32)


def sum_rows(matrix: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """``matrix.sum(axis=0)``, three times as fast on a small matrix."""
    if matrix.size < _ONE_THREAD:
        ones = _ones(len(matrix))
        return ones.dot(matrix, out) if matrix.flags.forc else np.matmul(ones, matrix, out)
    return matrix.sum(axis=0, out=out)


class Weight:
    """A parameter, and an array that shares its memory."""

    #: Where a backward pass writes. A KernelOptimizer provides it.
    grad: np.ndarray

    def __init__(self, parameter: th.Tensor, name: str) -> None:
        self.parameter, self.name, self.data = parameter, name, parameter.detach().numpy()


class Activation(NamedTuple):
    """An activation that works in place, and its slope as a function of its output."""

    apply: Callable[[np.ndarray], np.ndarray]
    slope: Callable[[np.ndarray], np.ndarray]


ACTIVATIONS: dict[type[nn.Module], Activation] = {
    nn.Tanh: Activation(lambda x: np.tanh(x, x), lambda y: ONE - y * y),
    nn.ReLU: Activation(lambda x: np.maximum(x, ZERO, out=x), lambda y: y > ZERO),
}


class Dense:
    """One ``nn.Linear``, and the activation that follows it, if any."""

    def __init__(self, weight: Weight, bias: Weight, activation: Activation | None) -> None:
        self.weight, self.bias, self.activation = weight, bias, activation
        # A bias with a batch axis spares a single row NumPy's broadcasting.
        self.matrix, self.offset = weight.data.T, bias.data[None]


class Mlp:
    """A chain of dense layers."""

    def __init__(self, layers: list[Dense]) -> None:
        self.layers = layers

    def forward(self, x: np.ndarray) -> list[np.ndarray]:
        """Return the input and every layer's output, each of shape ``(n_rows, width)``."""
        trace = [x]
        for layer in self.layers:
            x = matmul(x, layer.matrix)
            x += layer.offset
            if layer.activation:
                layer.activation.apply(x)
            trace.append(x)
        return trace

    def backward(self, trace: list[np.ndarray], grad: np.ndarray, to_input: bool) -> np.ndarray:
        """
        Write the gradient of every weight.

        :param trace: What :meth:`forward` returned
        :param grad: The gradient of the last output; it may be overwritten
        :param to_input: Whether to go on to the input
        :return: The gradient of the input, if ``to_input``
        """
        for depth in reversed(range(len(self.layers))):
            layer = self.layers[depth]
            if layer.activation:
                grad *= layer.activation.slope(trace[depth + 1])
            matmul(grad.T, trace[depth], layer.weight.grad)
            sum_rows(grad, layer.bias.grad)
            if depth or to_input:
                grad = matmul(grad, layer.weight.data)
        return grad
