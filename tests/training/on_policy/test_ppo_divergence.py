"""NaN and infinity are named, and reach neither the weights nor the optimizer."""

import copy

import numpy as np
import pytest
import torch as th
from torch import nn
from twins import NAMES, OURS, box, learn, make

from sb3_shapefix.errors import DivergenceError

pytestmark = [
    pytest.mark.parametrize("name", NAMES),
    pytest.mark.parametrize("net", [{}, {"activation_fn": nn.Softsign}], ids=["kernel", "autograd"]),
]


def assert_refused(model, message):
    before = copy.deepcopy([model.policy.state_dict(), model.policy.optimizer.state_dict()["state"]])
    with pytest.raises(DivergenceError, match=rf"PPO.train\(\) .* in {message}.* at timestep 36"):
        model.train()
    after = [model.policy.state_dict(), model.policy.optimizer.state_dict()["state"]]
    th.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("observations", np.nan, "the rollout's observations"),
        ("advantages", np.inf, "the rollout's advantages"),
        ("returns", 1e30, "the value_loss"),
        ("log_probs", -1e3, "the policy_gradient_loss"),
    ],
)
def test_a_loss(name, net, field, value, message):
    model = learn(make(OURS[name], net=net), 1)
    getattr(model.rollout_buffer, field)[:] = value
    assert_refused(model, message)


def test_a_gradient_under_a_finite_loss(name, net):
    model = learn(make(OURS[name], net=net), 1)
    # Dead units hide a huge weight from the forward pass, but not from the backward one.
    layer = model.policy.mlp_extractor.value_net[2]
    layer.weight.data[:], layer.bias.data[:], model.policy.value_net.weight.data[:] = 0, 0, 3e38
    model.rollout_buffer.returns[:] = 1e3
    assert_refused(model, "the gradient of ")


@pytest.mark.parametrize("torch_checks", [True, False])
def test_a_weight(name, net, torch_checks, monkeypatch):
    monkeypatch.setattr(th.distributions.Distribution, "_validate_args", torch_checks)
    model = learn(make(OURS[name], act=box(2), net=net), 1)
    model.policy.action_net.bias.data[0] = np.nan
    assert_refused(model, "the parameter action_net.bias")
    with pytest.raises(DivergenceError, match=r"collect_rollouts\(\) .* action_net.bias"):
        learn(model, 1)
    with pytest.raises(DivergenceError, match=r"predict\(\) .* action_net.bias"):
        model.predict(np.zeros(3, np.float32))


def test_numpy_set_to_raise_does_not_trip_on_underflow(name, net):
    model = make(OURS[name], net=net)
    model.policy.action_net.bias.data[0] = -200
    with np.errstate(all="raise"):
        learn(model, 1)
        assert np.geterr()["under"] == "raise"
    assert model.rollout_buffer.actions.all()
