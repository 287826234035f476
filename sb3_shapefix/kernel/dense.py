"""The layers of a fully connected network, forward and back, on the memory of torch's parameters."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import torch as th
from torch import nn

from sb3_shapefix.kernel.products import ONE_THREAD, matmul, onednn_linear, suits_onednn, sum_rows

# A 0-d array costs a ufunc less than a Python number does.
ZERO, ONE = np.zeros((), np.float32), np.ones((), np.float32)
# From this many numbers on, torch's threads are quicker at an elementwise pass.
_LARGE = 2**16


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


class Layer(Protocol):
    def forward(self, x: np.ndarray) -> np.ndarray:
        """Map ``(n_rows, width)`` to the output. An activation may overwrite ``x``."""

    def backward(self, x: np.ndarray, y: np.ndarray, grad: np.ndarray, to_input: bool, to_weights: bool) -> np.ndarray:
        """From the gradient of the output ``y``, which it may overwrite, to that of ``x`` and of the weights."""


@lru_cache(maxsize=32)
def _zeros(shape: tuple[int, ...]) -> np.ndarray:
    """``np.maximum`` is four times as fast with these as with one zero."""
    return np.zeros(shape, np.float32)


class Dense:
    """An ``nn.Linear``, and the ReLU that follows it if ``relu`` is set."""

    relu = False

    def __init__(self, weight: Weight, bias: Weight | None) -> None:
        self.weight, self.bias = weight, bias
        # A bias with a batch axis spares a single row NumPy's broadcasting.
        self._matrix, self._offset = weight.data.T, ZERO if bias is None else bias.data[None]
        self._few_rows = ONE_THREAD // weight.data.size

    def forward(self, x: np.ndarray) -> np.ndarray:
        if len(x) < self._few_rows:
            y = x.dot(self._matrix)
        elif suits_onednn(len(x), self._matrix):
            return onednn_linear(x, self.weight.data, None if self.bias is None else self.bias.data, self.relu)
        else:
            y = matmul(x, self._matrix)
        y += self._offset
        return np.maximum(y, _zeros(y.shape), out=y) if self.relu else y

    def backward(self, x: np.ndarray, y: np.ndarray, grad: np.ndarray, to_input: bool, to_weights: bool) -> np.ndarray:
        if self.relu and y.size >= _LARGE:
            tensor = th.from_numpy(grad)
            aten.threshold_backward.grad_input(tensor, th.from_numpy(y), 0, grad_input=tensor)
        elif self.relu:
            grad *= y > ZERO
        if to_weights:
            matmul(grad.T, x, self.weight.grad)
            if self.bias:
                sum_rows(grad, self.bias.grad)
        return matmul(grad, self.weight.data) if to_input else grad


class Tanh:
    def forward(self, x: np.ndarray) -> np.ndarray:
        return np.tanh(x, x)

    def backward(self, x: np.ndarray, y: np.ndarray, grad: np.ndarray, to_input: bool, to_weights: bool) -> np.ndarray:
        slope = y * y
        grad *= np.subtract(ONE, slope, slope)
        return grad


class TorchActivation:
    """
    An activation that torch computes in one call each way.

    :param derivative: From the gradient of the output, and the input, to the gradient of the input
    """

    def __init__(self, function: Callable[[th.Tensor], th.Tensor], derivative: Callable[..., th.Tensor]) -> None:
        self._function, self._derivative = function, derivative

    def forward(self, x: np.ndarray) -> np.ndarray:
        return self._function(th.from_numpy(x)).numpy()

    def backward(self, x: np.ndarray, y: np.ndarray, grad: np.ndarray, to_input: bool, to_weights: bool) -> np.ndarray:
        return self._derivative(th.from_numpy(grad), th.from_numpy(x)).numpy()


def _with_settings(function: Callable[..., th.Tensor], derivative: Callable[..., th.Tensor], *settings: Any) -> Layer:
    return TorchActivation(lambda x: function(x, *settings), lambda grad, x: derivative(grad, x, *settings))


#: For each class of activation, how to make the layer from a module
ACTIVATIONS: dict[type[nn.Module], Callable[[Any], Layer]] = {
    nn.Tanh: lambda module: Tanh(),
    nn.ReLU: lambda module: _with_settings(lambda x, _: x.relu(), aten.threshold_backward.default, 0),
    nn.SiLU: lambda module: _with_settings(aten.silu.default, aten.silu_backward.default),
    nn.Hardtanh: lambda module: _with_settings(
        aten.hardtanh.default, aten.hardtanh_backward.default, module.min_val, module.max_val
    ),
    nn.LeakyReLU: lambda module: TorchActivation(
        lambda x: aten.leaky_relu.default(x, module.negative_slope),
        lambda grad, x: aten.leaky_relu_backward.default(grad, x, module.negative_slope, False),
    ),
    nn.ELU: lambda module: TorchActivation(
        lambda x: aten.elu.default(x, module.alpha),
        lambda grad, x: aten.elu_backward.default(grad, module.alpha, 1, 1, False, x),
    ),
    nn.GELU: lambda module: TorchActivation(
        lambda x: aten.gelu.default(x, approximate=module.approximate),
        lambda grad, x: aten.gelu_backward.default(grad, x, approximate=module.approximate),
    ),
}


class LayerNorm:
    """An ``nn.LayerNorm``, with a weight and a bias or with neither."""

    def __init__(self, eps: float, *weights: Weight) -> None:
        self._eps, self._weights = eps, weights
        self._tensors = [th.from_numpy(weight.data) for weight in weights] or [None, None]

    def _normalize(self, x: np.ndarray) -> tuple[th.Tensor, ...]:
        return th.native_layer_norm(th.from_numpy(x), x.shape[1:], *self._tensors, self._eps)  # type: ignore[call-arg, arg-type]

    def forward(self, x: np.ndarray) -> np.ndarray:
        return self._normalize(x)[0].numpy()

    def backward(self, x: np.ndarray, y: np.ndarray, grad: np.ndarray, to_input: bool, to_weights: bool) -> np.ndarray:
        weights = self._weights if to_weights else ()
        statistics, wanted = self._normalize(x)[1:], [True, bool(weights), bool(weights)]
        d_input, *d_weights = aten.native_layer_norm_backward.default(
            th.from_numpy(grad), th.from_numpy(x), x.shape[1:], *statistics, *self._tensors, wanted
        )
        for weight, d_weight in zip(weights, d_weights, strict=False):
            weight.grad[:] = d_weight.numpy()
        return d_input.numpy()


class Mlp:
    """A chain of layers."""

    def __init__(self, layers: list[Layer]) -> None:
        self.layers = layers

    def forward(self, x: np.ndarray) -> list[np.ndarray]:
        """Return the trace: the input and every layer's output, each of shape ``(n_rows, width)``."""
        trace = [x]
        for layer in self.layers:
            x = layer.forward(x)
            trace.append(x)
        return trace

    def backward(
        self, trace: list[np.ndarray], grad: np.ndarray, to_input: bool, to_weights: bool = True
    ) -> np.ndarray:
        """
        Pass the gradient of the last output back. It may be overwritten.

        :param to_input: Whether to go on to the input, and return its gradient
        :param to_weights: Whether to write the gradient of every weight
        """
        for depth in range(len(self.layers) - 1, -1, -1):
            grad = self.layers[depth].backward(trace[depth], trace[depth + 1], grad, to_input or depth > 0, to_weights)
        return grad
