"""The layers of a fully connected network, forward and back, on the memory of torch's parameters."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import torch as th
from sb3_contrib.common.torch_layers import BatchRenorm1d
from torch import nn

from sb3_shapefix.kernel.products import ONE_THREAD, has_onednn, matmul, onednn_linear, suits_onednn, sum_rows

# A 0-d array costs a ufunc less than a Python number does.
ZERO, ONE = np.zeros((), np.float32), np.ones((), np.float32)
# From this many numbers on, torch's threads are quicker at an elementwise pass.
_LARGE = 2**16
# From this many rows on, BLAS gains more from a contiguous matrix than the copy costs.
_BATCH = 32

aten = th.ops.aten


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
        #: The weight's columns for those inputs whose gradient is wanted
        self.differentiated_columns = weight.data
        # The bias gets a batch axis, as NumPy is quicker to repeat it than to broadcast it.
        self._matrix, self._offset = weight.data.T, ZERO if bias is None else bias.data[None]
        self._few_rows = min(ONE_THREAD // weight.data.size, _LARGE // len(weight.data))

    def forward(self, x: np.ndarray) -> np.ndarray:
        n_rows = len(x)
        if n_rows < self._few_rows:
            y = x.dot(self._matrix if n_rows < _BATCH else np.ascontiguousarray(self._matrix))
        elif suits_onednn(n_rows, self._matrix) or (n_rows * len(self.weight.data) >= _LARGE and has_onednn()):
            return onednn_linear(x, self.weight.data, None if self.bias is None else self.bias.data, self.relu)
        else:
            y = matmul(x, self._matrix)
        if n_rows == 1:  # NumPy is slow to work in place on a single number.
            y = y + self._offset
        elif self.bias:
            y += self._offset if y.size >= _LARGE else self._offset.repeat(n_rows, 0)
        return np.maximum(y, _zeros(y.shape), out=y) if self.relu else y

    def backward(self, x: np.ndarray, y: np.ndarray, grad: np.ndarray, to_input: bool, to_weights: bool) -> np.ndarray:
        if self.relu and y.size >= _LARGE:
            tensor = th.from_numpy(grad)
            aten.threshold_backward.grad_input(tensor, th.from_numpy(y), 0, grad_input=tensor)
        elif self.relu:
            grad *= (y > ZERO).astype(np.float32)
        if to_weights:
            matmul(grad.T, x, self.weight.grad)
            if self.bias:
                sum_rows(grad, self.bias.grad)
        return matmul(grad, self.differentiated_columns) if to_input else grad


class Tanh:
    def forward(self, x: np.ndarray) -> np.ndarray:
        return np.tanh(x) if len(x) == 1 else np.tanh(x, x)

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
        self._tensors: list[Any] = [th.from_numpy(weight.data) for weight in weights] or [None, None]

    def _normalize(self, x: np.ndarray) -> tuple[th.Tensor, ...]:
        return th.native_layer_norm(th.from_numpy(x), x.shape[1:], *self._tensors, self._eps)  # type: ignore[call-arg]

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


class RunningNorm:
    """CrossQ's ``BatchRenorm1d`` in evaluation mode. Only a network that acts has one."""

    def __init__(self, module: BatchRenorm1d, *weights: Weight) -> None:
        self._mean, self._var = (module.get_buffer(name).numpy()[None] for name in ("ra_mean", "ra_var"))
        self._eps, self._affine = np.array(module.eps, np.float32), [weight.data[None] for weight in weights]

    def forward(self, x: np.ndarray) -> np.ndarray:
        y = (x - self._mean) / np.sqrt(self._var + self._eps)
        return y * self._affine[0] + self._affine[1] if self._affine else y

    def backward(self, x: np.ndarray, y: np.ndarray, grad: np.ndarray, to_input: bool, to_weights: bool) -> np.ndarray:
        raise TypeError("In an update, BatchRenorm uses the statistics of the batch.")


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
