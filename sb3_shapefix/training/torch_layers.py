"""Faster convolutions and dense layers on a CPU, for the updates that run on torch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch as th
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN
from torch import nn

from sb3_shapefix.kernel.products import onednn_linear, suits_onednn
from sb3_shapefix.networks.extractors import FittedCNN
from sb3_shapefix.overrides import hook_tables, is_library_function, overriding, runs_library_code, uses_default_methods

_LAYERS = (nn.Conv2d, nn.ReLU, nn.Flatten)
# With fewer weights than this, a layer does not repay the cost of a Python function in autograd.
_WIDE_LAYER = 2**16


def _takes_any_layout(layers: nn.Module) -> bool:
    """A user's layer or hook might call ``view``, which needs the usual layout."""
    return (
        uses_default_methods(layers, nn.Sequential, "forward")
        and not any(hook_tables(layers))
        and all(any(uses_default_methods(layer, kind, "forward") for kind in _LAYERS) for layer in layers.children())
        and isinstance([*layers.children()][-1], nn.Flatten)
    )


def _channels_last(images: th.Tensor) -> th.Tensor:
    return images.contiguous(memory_format=th.channels_last) if images.is_cpu and images.ndim == 4 else images


def _has_only_default_cnns(network: BaseModel) -> bool:
    """Whether its observations reach nothing but a NatureCNN, so that they can change layout while they are bytes."""
    extractors = [child for child in network.children() if isinstance(child, BaseFeaturesExtractor)]
    return (
        runs_library_code(network, "extract_features")
        and bool(extractors)
        and all(uses_default_methods(each, NatureCNN, "forward") for each in extractors)
        and all(_takes_any_layout(each.get_submodule("cnn")) and not any(hook_tables(each)) for each in extractors)
    )


def _extract_features(network: BaseModel, images: th.Tensor, *args: Any, **kwargs: Any) -> object:
    return type(network).extract_features(network, _channels_last(images), *args, **kwargs)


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
    if plain and not th.is_autocast_enabled("cpu") and suits_onednn(len(x), layer.weight.detach().numpy()):
        return _OnednnProduct.apply(x, layer.weight) + layer.bias
    return nn.Linear.forward(layer, x)


def _library_modules(module: nn.Module) -> Iterator[nn.Module]:
    """``module`` and those below it, down to the first that is a user's or is compiled."""
    if is_library_function(module.forward) and not hasattr(module, "_orig_mod"):
        yield module
        for child in module.children():
            yield from _library_modules(child)


@contextmanager
def fast_layers(policy: nn.Module) -> Iterator[None]:
    """
    Within this block, the default CNNs in ``policy`` get ``channels_last`` images, and large dense layers get oneDNN.

    The weights keep their layout. A user's code might not expect either, so all that is below it is left alone.
    """
    with ExitStack() as undo:
        modules = set(_library_modules(policy))
        for network in [each for each in modules if isinstance(each, BaseModel) and _has_only_default_cnns(each)]:
            undo.enter_context(overriding(network, "extract_features", partial(_extract_features, network)))
        for module in modules:
            if type(module) in (NatureCNN, FittedCNN) and _takes_any_layout(cnn := module.get_submodule("cnn")):
                undo.enter_context(cnn.register_forward_pre_hook(lambda _, inputs: _channels_last(inputs[0])))
            elif type(module) is nn.Linear and module.in_features * module.out_features >= _WIDE_LAYER:
                undo.enter_context(overriding(module, "forward", partial(_linear, module)))
        yield
