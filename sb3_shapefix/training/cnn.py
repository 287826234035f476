"""Faster training of the default CNN extractors on a CPU, under autograd."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn

from sb3_shapefix.kernel.products import onednn_linear, suits_onednn
from sb3_shapefix.networks.extractors import FittedCNN
from sb3_shapefix.overrides import hook_tables, uses_default_methods

_LAYERS = (nn.Conv2d, nn.ReLU, nn.Flatten)


def _takes_any_layout(layers: nn.Module) -> bool:
    """A user's layer or hook might call ``view``, which needs the usual layout."""
    return (
        uses_default_methods(layers, nn.Sequential, "forward")
        and not any(hook_tables(layers))
        and all(any(uses_default_methods(layer, kind, "forward") for kind in _LAYERS) for layer in layers.children())
        and isinstance([*layers.children()][-1], nn.Flatten)
    )


def _channels_last(layers: nn.Module, inputs: tuple[th.Tensor]) -> th.Tensor | None:
    images = inputs[0]
    return images.contiguous(memory_format=th.channels_last) if images.is_cpu and images.ndim == 4 else None


class _OnednnProduct(th.autograd.Function):
    """``x @ weight.T``. Its backward pass is made of itself, so that TRPO can differentiate it again."""

    @staticmethod
    def forward(ctx: Any, x: th.Tensor, weight: th.Tensor) -> th.Tensor:
        ctx.save_for_backward(x, weight)
        return th.from_numpy(onednn_linear(x.detach().numpy(), weight.detach().numpy()))

    @staticmethod
    def backward(ctx: Any, grad: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        x, weight = ctx.saved_tensors
        return _OnednnProduct.apply(grad, weight.T), _OnednnProduct.apply(grad.T, x.T)


def _linear(layer: nn.Linear, x: th.Tensor) -> th.Tensor:
    plain = x.is_cpu and x.ndim == 2 and x.dtype == layer.weight.dtype == th.float32 and layer.bias is not None
    if plain and suits_onednn(len(x), layer.weight.detach().numpy()):
        return _OnednnProduct.apply(x, layer.weight) + layer.bias
    return nn.Linear.forward(layer, x)


@contextmanager
def fast_cnns(policy: nn.Module) -> Iterator[None]:
    """
    Within this block, the default CNNs in ``policy`` get ``channels_last`` images, and oneDNN for their dense layer.

    The weights keep their layout, and a custom extractor is left alone.
    """
    with ExitStack() as undo:
        for extractor in policy.modules():
            if type(extractor) in (NatureCNN, FittedCNN) and _takes_any_layout(cnn := extractor.get_submodule("cnn")):
                undo.enter_context(cnn.register_forward_pre_hook(_channels_last))
                for layer in extractor.modules():
                    if isinstance(layer, nn.Linear) and uses_default_methods(layer, nn.Linear, "forward"):
                        vars(layer)["forward"] = partial(_linear, layer)
                        undo.callback(vars(layer).pop, "forward")
        yield
