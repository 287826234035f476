"""Each layer and each route of a product gives torch's numbers."""

import numpy as np
import pytest
import torch as th
from torch import nn

from sb3_shapefix.kernel import products
from sb3_shapefix.kernel.translate import Translator, Unsupported

BETWEEN = {
    "tanh": [nn.Tanh()],
    "relu": [nn.ReLU(inplace=True)],
    "elu": [nn.ELU(0.7)],
    "gelu": [nn.GELU()],
    "approximate gelu": [nn.GELU("tanh")],
    "silu": [nn.SiLU()],
    "leaky relu": [nn.LeakyReLU(0.2)],
    "relu6": [nn.ReLU6()],
    "layer norm, then relu": [nn.Sequential(nn.LayerNorm(6), nn.ReLU())],
    "no bias": [nn.Linear(6, 6, bias=False), nn.ReLU()],
    "tanh, then a bare layer norm": [nn.Tanh(), nn.LayerNorm(6, 0.1, elementwise_affine=False)],
}


@pytest.mark.parametrize("case", BETWEEN)
def test_layers(case):
    th.manual_seed(0)
    network = nn.Sequential(nn.Linear(3, 6), *BETWEEN[case], nn.Linear(6, 2))
    for parameter in network.parameters():
        nn.init.normal_(parameter, std=2)
    translator = Translator(network)
    mlp = translator.mlp(network)
    for weight in translator.weights:
        weight.grad = np.zeros_like(weight.data)
    x, grad = th.randn(9, 3, requires_grad=True), th.randn(9, 2)
    (expected := network(x)).backward(grad)

    trace = mlp.forward(x.detach().numpy())
    found = [trace[-1], mlp.backward(trace, grad.numpy(), True), *(weight.grad for weight in translator.weights)]
    wanted = [expected.detach(), x.grad, *(parameter.grad for parameter in network.parameters())]
    th.testing.assert_close([*map(th.from_numpy, found)], wanted, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("layers", "reason"),
    [
        ([nn.Tanh()], "the activation 0, which follows no linear layer"),
        ([nn.Linear(1, 1), nn.ReLU(), nn.Tanh()], "the activation 2"),
        ([nn.Linear(1, 1), nn.Dropout()], "the Dropout at 1"),
        ([nn.Linear(1, 1).double()], "the dtype torch.float64 of 0.weight"),
    ],
)
def test_other_layers_are_named(layers, reason):
    network = nn.Sequential(*layers)
    with pytest.raises(Unsupported, match=reason):
        Translator(network).mlp(network)


@pytest.mark.parametrize(
    "sizes", [(5, 4, 3), (300, 64, 64), (40, 64, 400), (300, 700, 4), (200, 130, 120), (4, 250, 1030)]
)
@pytest.mark.parametrize("order", ["CC", "CF", "FC"])
@pytest.mark.parametrize("onednn", [False, th.backends.mkldnn.is_available()])
def test_products(sizes, order, onednn, monkeypatch):
    monkeypatch.setattr(products, "_HAS_ONEDNN", onednn)
    rng = np.random.default_rng(0)
    left = np.asarray(rng.integers(-3, 4, sizes[:2]), np.float32, order[0])
    right = np.asarray(rng.integers(-3, 4, sizes[1:]), np.float32, order[1])
    out = np.empty(sizes[::2], np.float32)
    products.matmul(left, right, out)
    np.testing.assert_array_equal([out, products.matmul(left, right)], [left @ right] * 2)


@pytest.mark.skipif(not th.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_gets_no_matrix_with_gaps(monkeypatch):
    seen, product = [], th.ops.mkldnn._linear_pointwise.default
    monkeypatch.setattr(th.ops.mkldnn._linear_pointwise, "default", lambda *args: seen.append(args) or product(*args))
    x, weight = np.ones((2, 3), np.float32), np.arange(20, dtype=np.float32).reshape(4, 5)[:, 2:]
    np.testing.assert_array_equal(products.onednn_linear(x, weight), x @ weight.T)
    assert seen[0][1].is_contiguous()
