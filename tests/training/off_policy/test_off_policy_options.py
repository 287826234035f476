"""Each option of the off-policy algorithms gives upstream's numbers, on the path that ``backend`` names."""

import io

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from off_policy_twins import ACTOR_CRITIC, NAMES, VALUE_BASED, learn, make, match, outcome
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from torch import nn
from twins import assert_same, box

from sb3_shapefix.repros.scenario import OURS, UPSTREAM

SHARED = {
    "defaults": {},
    "three envs": {"n_envs": 3, "gradient_steps": -1, "train_freq": 1, "learning_rate": 3e-4},
    "episodes": {"train_freq": (1, "episode"), "gradient_steps": 3},
    "dict": {"obs": spaces.Dict(z=box(2, 2), a=spaces.Discrete(3), m=spaces.MultiBinary(2)), "n_envs": 2},
    "normalised three-step returns": {"normalize": True, "n_steps": 3},
    "coefficients": {"gamma": 0.5, "tau": 0.3, "learning_rate": lambda left: 2e-3 * left, "batch_size": 1},
    "no hidden layer": {"net": {"net_arch": []}, "obs": spaces.Discrete(4)},
    "adamw": {"net": {"optimizer_class": th.optim.AdamW, "activation_fn": nn.GELU}},
    "rmsprop": {"net": {"optimizer_class": th.optim.RMSprop, "activation_fn": nn.Tanh}, "learning_rate": 1e-4},
    "another optimizer": {"net": {"optimizer_class": RMSpropTFLike, "activation_fn": nn.ELU}},
}
ACTOR_CRITIC_ONLY = {
    "three critics": {"net": {"n_critics": 3, "net_arch": {"pi": [5], "qf": [7, 4, 3]}}},
    "shared extractor": {"net": {"share_features_extractor": True}, "act": spaces.Box(-1, 1, (1,), np.float64)},
    "noise": {"action_noise": NormalActionNoise(np.zeros(2), np.ones(2)), "n_envs": 2},
    "correlated noise": {"action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2))},
}
STOCHASTIC = {
    "fixed entropy coefficient": {"ent_coef": 0.3},
    "entropy target": {"ent_coef": "auto_0.1", "target_entropy": 2},
    "rare target updates": {"target_update_interval": 2, "gradient_steps": 3},
    "gsde": {"use_sde": True, "sde_sample_freq": 1, "net": {"log_std_init": -1}},
    "gsde from the start": {"use_sde": True, "use_sde_at_warmup": True, "n_envs": 2, "net": {"clip_mean": 0.2}},
}
KERNEL = [
    *((name, case, settings) for name in NAMES for case, settings in SHARED.items()),
    *((name, case, settings) for name in ACTOR_CRITIC for case, settings in ACTOR_CRITIC_ONLY.items()),
    *((name, case, settings) for name in ("SAC", "TQC") for case, settings in STOCHASTIC.items()),
    *((name, "clipped gradient", {"max_grad_norm": 0.01}) for name in VALUE_BASED),
    ("TD3", "smoothing", {"policy_delay": 3, "target_policy_noise": 2.0, "target_noise_clip": 1.5}),
    ("TQC", "no quantile dropped", {"top_quantiles_to_drop_per_net": 0}),
    ("DQN", "less memory", {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": 0}}),
]
IMAGES = {"obs": spaces.Box(0, 255, (2, 36, 36), np.uint8), "policy": "CnnPolicy", "learning_rate": 1e-6}
TORCH = [
    *((name, "Softplus", {"net": {"activation_fn": nn.Softplus}}) for name in NAMES),
    ("SAC", "use_expln", {"use_sde": True, "net": {"use_expln": True}}),
    ("DQN", "NatureCNN", IMAGES),
    ("CrossQ", "CrossQ", {"learning_rate": 1e-6}),
]


@pytest.mark.parametrize(("name", "case", "settings"), KERNEL, ids=[f"{name}-{case}" for name, case, _ in KERNEL])
def test_in_the_kernel(name, case, settings):
    match(name, **settings)


@pytest.mark.parametrize(("name", "part", "settings"), TORCH, ids=[f"{name}-{part}" for name, part, _ in TORCH])
def test_on_torch(name, part, settings):
    assert part in match(name, backend="torch", **settings).backend.reason


@pytest.mark.parametrize("name", ["SAC", "TD3", "QRDQN"])
@pytest.mark.parametrize(("onednn", "backend"), [(True, "kernel"), (False, "kernel"), (True, "torch")])
def test_wide_networks(name, onednn, backend, monkeypatch):
    monkeypatch.setattr(th.backends.mkldnn, "enabled", onednn)
    # Adam's default epsilon would blow the rounding of a gradient near zero up to a whole step.
    net = {"net_arch": [256, 260], "optimizer_kwargs": {"eps": 1e-4}}
    net["activation_fn"] = nn.ReLU if backend == "kernel" else nn.Softplus
    match(name, lambda model: learn(model, 12), backend, net=net, batch_size=260, learning_rate=3e-4)


@pytest.mark.parametrize("name", ["SAC", "TQC"])
def test_saturated_actions(name):
    def script(model):
        nn.init.constant_(model.actor.mu.bias, 6)
        return learn(model)

    match(name, script)


@pytest.mark.parametrize(("name", "module"), [("SAC", "stable_baselines3.sac"), ("TQC", "sb3_contrib.tqc")])
def test_a_clamped_standard_deviation(name, module, monkeypatch):
    monkeypatch.setattr(f"{module}.policies.LOG_STD_MAX", 0.0)
    match(name)


@pytest.mark.parametrize("name", NAMES)
def test_checkpoints_resume_both_ways(name):
    outcomes = []
    for first, second in (UPSTREAM, UPSTREAM), (OURS, UPSTREAM), (UPSTREAM, OURS):
        file = io.BytesIO()
        learn(make(first, name), 12).save(file)
        file.seek(0)
        model = getattr(second, name).load(file, make(UPSTREAM, name).env, device="cpu")
        outcomes.append(outcome(learn(model, 10, reset_num_timesteps=False)))
    assert_same(outcomes[1], outcomes[0])
    assert_same(outcomes[2], outcomes[0])


@pytest.mark.parametrize("name", [*NAMES, "CrossQ"])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Softplus])
def test_predict(name, activation):
    runs = []
    for library in UPSTREAM, OURS:
        model = make(library, name, n_envs=3, net={"activation_fn": activation})
        model.exploration_rate = 0.5
        for tensor in model.policy.state_dict().values():
            if tensor.ndim == 1:  # biases, and CrossQ's statistics
                tensor.add_(0.2)
        batch = model.env.reset()
        calls = [(observation, flag) for observation in (batch, batch[0]) for flag in (True, False, False, False)]
        runs.append([model.predict(observation, deterministic=flag)[0] for observation, flag in calls])
    assert (model._actor_cache.reason is None) == (activation is nn.ReLU)
    for theirs, ours in zip(*runs, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.skipif(not th.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("name", NAMES)
def test_cuda(name):
    assert "cuda" in match(name, backend="torch", device="cuda").backend.reason
