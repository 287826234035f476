"""The default CNNs train in another memory layout, with the same gradients. Other extractors are left alone."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn
from twins import OURS, learn, make

from sb3_shapefix.networks.extractors import FittedCNN
from sb3_shapefix.training.torch_layers import fast_layers

IMAGE = spaces.Box(0, 255, (3, 52, 52), np.uint8)


@pytest.fixture
def layouts(monkeypatch):
    """For each convolution that has run, whether its input was ``channels_last``."""
    seen, convolve = [], th.nn.functional.conv2d
    monkeypatch.setattr(
        th.nn.functional, "conv2d", lambda x, *args: seen.append(x.stride(1) == 1) or convolve(x, *args)
    )
    return seen


@pytest.mark.parametrize("kind", [NatureCNN, FittedCNN])
def test_first_and_second_derivatives_stay_the_same(kind, layouts):
    th.manual_seed(0)
    extractor, images = kind(IMAGE), th.rand(12, *IMAGE.shape)
    weights, names = list(extractor.parameters()), [set(vars(module)) for module in extractor.modules()]

    def derivatives():
        first = th.autograd.grad(extractor(images).square().mean(), weights, create_graph=True)
        return first, th.autograd.grad(sum(grad.square().sum() for grad in first), weights)

    with fast_layers(extractor):
        found = derivatives()
    th.testing.assert_close(found, derivatives(), atol=1e-6, rtol=1e-3)
    assert layouts[-6:] == [True] * 3 + [False] * 3
    assert [set(vars(module)) for module in extractor.modules()] == names


class View(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)


class Custom(NatureCNN):
    def forward(self, x):
        return self.linear(View()(self.cnn[:-1](x)))


@pytest.mark.parametrize("change", [None, "class", "layer", "hook"])
def test_only_a_default_extractor_is_changed(change, layouts):
    net = {"features_extractor_class": Custom} if change == "class" else {}
    model = make(OURS["PPO"], obs=IMAGE, policy="Cnn", net=net, n_steps=4, n_epochs=1)
    if change == "layer":
        model.policy.features_extractor.cnn[-1] = View()
    if change == "hook":  # It sees the usual layout, which changes only below it.
        model.policy.features_extractor.register_forward_pre_hook(lambda _, inputs: View()(inputs[0]).view_as(*inputs))
    learn(model, 1)
    assert any(layouts) == (change in (None, "hook"))
