"""The kernel follows whatever users do around it, and ``model.backend`` says when it has stepped aside."""

import copy
import io

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn
from twins import NAMES, OTHERS, OURS, UPSTREAM, Noise, assert_same, box, learn, make, match, outcome

from sb3_shapefix.errors import DivergenceError

ALL = NAMES + OTHERS
OBS = np.array([0.1, -0.7, 0.4], np.float32)


def extractor(make_layer):
    """Settings for a policy whose features come from ``make_layer()``."""

    class Extractor(FlattenExtractor):
        def __init__(self, observation_space):
            super().__init__(observation_space)
            self.flatten = make_layer()

    return {"features_extractor_class": Extractor}


@pytest.mark.parametrize("name", ALL)
def test_the_backend_names_the_part_at_fault_once(name, capsys):
    model = make(OURS[name], verbose=1)
    assert model.backend == ("kernel", None)
    with model.policy.action_net.register_forward_hook(lambda *args: None):
        assert learn(learn(model, 1), 1).backend == ("torch", "a forward hook on action_net")
    assert capsys.readouterr().out.count("a forward hook on action_net") == 1
    assert model.backend == ("kernel", None)


@pytest.mark.parametrize("name", ALL)
def test_the_kernel_leaves_the_modules_alone(name, monkeypatch):
    model, calls = make(OURS[name]), []
    monkeypatch.setattr(th.nn.functional, "linear", lambda x, w, b: calls.append(len(w)) or x @ w.T + b)
    learn(model, 1).predict(OBS)
    assert 1 not in calls if name == "TRPO" else not calls  # TRPO's natural gradient needs autograd; its critic not.


@pytest.mark.parametrize("name", NAMES)
def test_memory_that_a_callback_moves_at_a_time_limit(name):
    def move(scope, _):
        if scope["infos"][0]["TimeLimit.truncated"]:
            policy = scope["self"].policy.share_memory()
            policy.value_net.bias.data += 1  # A view of the old memory would miss this.
        return True

    model = match(name, lambda model: learn(model, 1, callback=move), ends=0.8, net={"net_arch": [512]}, n_epochs=1)
    assert model.policy.value_net.weight.is_shared() and model.backend.updates == "kernel"


@pytest.mark.parametrize("name", ["PPO", "RecurrentPPO", "A2C"])
@pytest.mark.parametrize("change", ["class", "flag"])
def test_a_change_after_the_first_prediction(name, change, monkeypatch):
    model = make(OURS[name], obs=spaces.Box(0, 255, (1, 2, 2), np.uint8), act=box(2))
    image = np.full((1, 2, 2), 200, np.uint8)
    before = model.predict(image, None, np.ones(1, bool), True)[0]
    if change == "class":
        monkeypatch.setattr(FlattenExtractor, "forward", lambda self, observations: -observations.flatten(1))
    else:
        model.policy.normalize_images = False
    after = model.predict(image, None, np.ones(1, bool), True)[0]
    np.testing.assert_allclose(after, model.policy.predict(image, deterministic=True)[0], atol=1e-6)
    assert np.abs(after - before).max() > 1e-5


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", ["PPO", "RecurrentPPO", "A2C"])
def test_a_scripted_encoder(name):
    model = match(name, net=extractor(lambda: th.jit.script(nn.Sequential(nn.Linear(3, 3), nn.Tanh()))))
    assert model.backend.updates == "torch"
    assert model.action_space.contains(model.predict(OBS)[0])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("PPO", {}),
        ("RecurrentPPO", {"act": box(2)}),
        ("A2C", {"act": spaces.MultiDiscrete([2, 3])}),
        ("PPO", {"act": box(2), "use_sde": True, "sde_sample_freq": 2}),
        ("MaskablePPO", {}),
    ],
)
def test_a_callback_finds_the_distribution_of_its_step(name, settings):
    seen = []

    def look(scope, _):
        if scope["n_steps"] % 3:
            distribution = scope["self"].policy.action_dist
            seen.append((type(distribution.distribution), distribution.entropy(), copy.copy(distribution).mode()))
        return True

    assert match(name, lambda model: learn(model, callback=look), **settings).backend.updates == "kernel"
    for theirs, ours in zip(seen[:16], seen[16:], strict=True):
        assert ours[0] is theirs[0]
        th.testing.assert_close(ours[1:], theirs[1:])


def test_a_policy_can_change_after_a_watched_rollout():
    policy = learn(make(OURS["PPO"], act=box(2)), 1, callback=lambda *scopes: True).policy.double()
    assert policy.action_dist.mode().shape == (3, 2)


def test_ppo_loads_a_recurrent_checkpoint():
    file, runs = io.BytesIO(), []
    make(UPSTREAM["RecurrentPPO"], act=box(2)).save(file)
    for algorithm in UPSTREAM["PPO"], OURS["PPO"]:
        model = algorithm.load(io.BytesIO(file.getvalue()), device="cpu")
        runs.append(model.predict(OBS, model.predict(OBS)[1], deterministic=True))
    th.testing.assert_close(runs[1], runs[0])


class Cast(nn.Module):
    def forward(self, x):
        return x.double()


class Rotation(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(th.full((3,), 1 + 1j))

    def forward(self, x):
        return (x * self.factor * self.factor).imag


@pytest.mark.skipif(th.__version__ < "2.5", reason="upstream's loss cannot mix dtypes under this torch")
@pytest.mark.parametrize("name", ["PPO", "A2C", "MaskablePPO"])
def test_float64_as_the_default(name):
    th.set_default_dtype(th.float64)
    try:
        assert match(name, net=extractor(Cast)).policy.value_net.weight.dtype == th.float64
    finally:
        th.set_default_dtype(th.float32)


@pytest.mark.parametrize("name", ["PPO", "A2C"])
def test_a_complex_parameter(name):
    assert (match(name, net=extractor(Rotation)).policy.features_extractor.flatten.factor != 1 + 1j).all()


@pytest.mark.parametrize("name", ["PPO", "RecurrentPPO", "A2C", "MaskablePPO"])
@pytest.mark.parametrize("activation", [nn.Tanh, nn.Softplus])
def test_another_default_device(name, activation):
    expected = outcome(learn(make(OURS[name], net={"activation_fn": activation})))
    model = make(OURS[name], net={"activation_fn": activation})
    with th.device("meta"):
        learn(model)
    assert_same(outcome(model), expected)


@pytest.mark.parametrize("name", ALL)
def test_an_error_of_the_env_is_not_taken_for_divergence(name, monkeypatch):
    monkeypatch.setattr(Noise, "step", lambda self, action: th.distributions.Normal(0.0, -1.0, validate_args=True))
    with pytest.raises(ValueError, match="Expected parameter scale") as caught:
        learn(make(OURS[name]))
    assert not isinstance(caught.value, DivergenceError)


@pytest.mark.parametrize("activation", [nn.Tanh, nn.Softplus])
def test_masked_probabilities_that_do_not_quite_sum_to_one(activation):
    model = make(OURS["MaskablePPO"], act=spaces.Discrete(5000), net={"activation_fn": activation})
    model.policy.action_net.bias.data[0] = 17  # Each of the others is then lost in a float32 sum.
    before = model.policy.parameters_to_vector()
    assert (learn(model, 1).policy.parameters_to_vector() != before).any()


@pytest.mark.parametrize("name", ["PPO", "TRPO", "MaskablePPO"])
def test_a_class_between_ours_and_upstream_s_is_not_skipped(name):
    calls = set()

    def record(method):
        return lambda *args, **kwargs: calls.add(method) or getattr(UPSTREAM[name], method)(*args, **kwargs)

    methods = {method: record(method) for method in ("train", "collect_rollouts", "predict")}
    model = learn(make(type("Both", (OURS[name], type("Theirs", (UPSTREAM[name],), methods)), {})), 1)
    model.predict(OBS)
    assert calls == set(methods) and model.backend.updates == "torch"


@pytest.mark.parametrize("name", OTHERS)
def test_nan_in_a_rollout_is_named_and_changes_nothing(name):
    model = learn(make(OURS[name]), 1)
    before = model.policy.parameters_to_vector()
    model.rollout_buffer.advantages[:] = np.nan
    with pytest.raises(DivergenceError, match=rf"{name}.train\(\) .* the rollout's advantages"):
        model.train()
    np.testing.assert_array_equal(model.policy.parameters_to_vector(), before)


def test_an_env_that_overwrites_its_action(monkeypatch):
    step = Noise.step
    monkeypatch.setattr(Noise, "step", lambda self, action: action.fill(0) or step(self, action))
    assert not match("PPO", act=spaces.MultiDiscrete([2, 3])).rollout_buffer.actions.any()
