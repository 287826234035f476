"""Each of upstream's options gives upstream's numbers, through the kernel and through autograd."""

import numpy as np
import pytest
import sb3_contrib
import torch as th
from gymnasium import spaces
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn
from twins import NAMES, OTHERS, OURS, assert_same, box, learn, make, match, outcome

from sb3_shapefix.kernel import products, unroll
from sb3_shapefix.kernel.translate import Translator
from sb3_shapefix.training import optimizers

IMAGE = spaces.Box(0, 255, (1, 36, 36), np.uint8)

BOTH_WAYS = {
    "discrete": {},
    "one env": {"n_envs": 1},
    "box": {"act": box(2)},
    "multi-discrete": {"act": spaces.MultiDiscrete([2, 4, 3])},
    "gsde": {"act": box(2), "use_sde": True, "sde_sample_freq": 4},
    "discrete observations": {"obs": spaces.Discrete(5)},
    "dict": {"obs": spaces.Dict(z=box(2, 2), a=spaces.Discrete(3), m=spaces.MultiBinary(2))},
    "value clipping": {"clip_range_vf": 0.01},
    "no entropy bonus": {"ent_coef": 0.0, "act": box(2)},
    "a short last minibatch": {"batch_size": 10},
    "two extractors": {"net": {"share_features_extractor": False}},
    "weight decay": {"net": {"optimizer_kwargs": {"weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 1e-5}}},
}
KERNEL = {
    "many categories": {"act": spaces.Discrete(40)},
    "gsde in one env": {"act": box(2), "use_sde": True, "n_envs": 1},
    "float64": {"obs": spaces.Box(-1, 1, (3,), np.float64)},
    "flattened image": {"obs": spaces.Box(0, 255, (1, 4, 4), np.uint8)},
    "schedules": {"learning_rate": lambda left: 3e-3 * left, "clip_range": lambda left: 0.01 + 0.02 * left},
    "raw advantages": {"normalize_advantage": False},
    "no gradient clipping": {"max_grad_norm": 1e9},
    "other coefficients": {"gamma": 0.9, "gae_lambda": 0.7, "vf_coef": 0.1},
    "relu": {"net": {"activation_fn": nn.ReLU, "net_arch": {"pi": [7], "vf": [5, 4, 3]}}},
    "elu": {"net": {"activation_fn": nn.ELU}, "act": box(2), "use_sde": True},
    "adamw": {"net": {"optimizer_class": th.optim.AdamW, "optimizer_kwargs": {"eps": 1e-5}}},
    "no hidden layer": {"net": {"net_arch": []}},
    "long episodes": {"ends": 0.0},
    "one-step episodes": {"ends": 1.0},
    "amsgrad": {"net": {"optimizer_kwargs": {"amsgrad": True, "eps": 1e-5}}},
    "sgd": {"net": {"optimizer_class": th.optim.SGD, "optimizer_kwargs": {"momentum": 0.9}}},
    "another library's optimizer": {"net": {"optimizer_class": RMSpropTFLike}},
}
AUTOGRAD = {
    "softplus": {"net": {"activation_fn": nn.Softplus}},
    "gsde variants": {"act": box(2), "use_sde": True, "net": {"full_std": False, "use_expln": True}},
    "no closed-form entropy": {"act": box(2), "use_sde": True, "net": {"squash_output": True, "log_std_init": -2}},
    "cnn": {"obs": IMAGE, "policy": "Cnn", "learning_rate": 1e-5},
    "dict with an image": {"obs": spaces.Dict(image=IMAGE, vector=box(2)), "learning_rate": 1e-5},
}
PPO_ONLY = {  # RecurrentPPO crashes on these, in some release
    "multi-binary": {"act": spaces.MultiBinary(3)},
    "matrix actions": {"act": box(2, 2)},
    "multi-discrete observations": {"obs": spaces.MultiDiscrete([2, 3])},
    "a minibatch of one": {"batch_size": 35},
}
LSTMS = {
    "shared": {"shared_lstm": True, "enable_critic_lstm": False},
    "none for the critic": {"enable_critic_lstm": False},
    "two layers": {"n_lstm_layers": 2},
    "no biases": {"lstm_kwargs": {"bias": False}},
    "dropout": {"n_lstm_layers": 2, "lstm_kwargs": {"dropout": 0.3}},
}

OTHER_OPTIONS = {
    "A2C": {
        "gsde": BOTH_WAYS["gsde"],
        "normalized advantages": {"normalize_advantage": True, "act": box(2)},
        "adam": {"use_rms_prop": False, "net": {"optimizer_kwargs": {"eps": 1e-4}}},
        "rmsprop settings": {"rms_prop_eps": 1e-3, "learning_rate": lambda left: 3e-3 * left, "max_grad_norm": 1e9},
    },
    "TRPO": {
        "gsde": BOTH_WAYS["gsde"],
        "box": {"act": box(2), "normalize_advantage": False, "batch_size": 10},
        "sub-sampling": {"sub_sampling_factor": 2},
        "backtracking": {"target_kl": 0.3, "cg_damping": 1e-2, "line_search_shrinking_factor": 0.5},
        "no step found": {"line_search_max_iter": 0},
    },
    "MaskablePPO": {
        "many categories": {"act": spaces.Discrete(40), "clip_range_vf": 0.01},
        "mostly forbidden": {"act": spaces.Discrete(30), "allowed": 0.03},
        "no masking": {"script": lambda model: learn(model, use_masking=False)},
    },
}
for options in OTHER_OPTIONS.values():
    options |= {case: (BOTH_WAYS | PPO_ONLY)[case] for case in ("discrete", "multi-discrete", "multi-binary", "dict")}

pytestmark = pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")


@pytest.fixture(params=["kernel", "torch"])
def either_way(request, monkeypatch):
    """The backend that a policy within the kernel gets."""
    if request.param == "torch":
        monkeypatch.setattr(Translator, "features", lambda translator, *args: translator.require(False, "this test"))
    return request.param


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("case", BOTH_WAYS)
def test_options(name, case, either_way):
    assert match(name, **BOTH_WAYS[case]).backend.updates == either_way


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("case", KERNEL)
def test_options_in_the_kernel(name, case):
    assert match(name, **KERNEL[case]).backend.updates == "kernel"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("case", AUTOGRAD)
def test_options_beyond_the_kernel(name, case):
    assert match(name, **AUTOGRAD[case]).backend.updates == "torch"


@pytest.mark.parametrize("case", PPO_ONLY)
def test_ppo_options(case, either_way):
    assert match("PPO", **PPO_ONLY[case]).backend.updates == either_way


@pytest.mark.parametrize(("name", "case"), [(name, case) for name in OTHERS for case in OTHER_OPTIONS[name]])
def test_options_of_the_other_algorithms(name, case, either_way):
    assert match(name, **OTHER_OPTIONS[name][case]).backend.updates == either_way


@pytest.mark.parametrize("name", OTHERS)
def test_a_shared_extractor_with_weights(name):
    class Extractor(FlattenExtractor):
        def __init__(self, observation_space):
            super().__init__(observation_space)
            self.flatten = nn.Linear(3, 3)

    assert match(name, net={"features_extractor_class": Extractor}).backend.updates == "torch"


@pytest.mark.parametrize("name", NAMES + OTHERS)
@pytest.mark.parametrize("callback", [None, lambda *scopes: True], ids=["unwatched", "watched"])
def test_a_rollout_longer_than_the_critic_s_batches(name, callback):
    assert match(name, lambda model: learn(model, callback=callback), n_steps=48).backend.updates == "kernel"


@pytest.mark.parametrize("case", LSTMS)
def test_lstm_options(case, either_way):
    covered = "lstm_kwargs" not in LSTMS[case]
    assert match("RecurrentPPO", net=LSTMS[case]).backend.updates == (either_way if covered else "torch")


@pytest.mark.parametrize("name", NAMES)
def test_target_kl(name, either_way, capsys):
    # RecurrentPPO 2.7 counts the epochs that it skipped.
    ignore = ["train/n_updates"] if sb3_contrib.__version__.startswith("2.7") else []
    model = match(name, target_kl=2e-4, n_epochs=6, verbose=1, ignore=ignore)
    stops = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Early stopping")]
    assert stops and stops[: len(stops) // 2] == stops[len(stops) // 2 :]
    assert model._n_updates < 2 * 6 and model.backend.updates == either_way


@pytest.mark.parametrize("name", NAMES)
def test_the_routes_of_wide_networks(name, monkeypatch):
    monkeypatch.setattr(products, "ONE_THREAD", 0)
    monkeypatch.setattr(optimizers, "_SHORT_VECTOR", 0)
    monkeypatch.setattr(unroll, "ONE_THREAD", 0)
    assert match(name, act=box(2)).backend.updates == "kernel"


@pytest.mark.parametrize("onednn", [True, False])
@pytest.mark.parametrize(("n_envs", "n_steps", "ends"), [(2, 64, 0.05), (32, 4, 0.2), (3, 43, 0.1)])
def test_the_routes_of_a_default_lstm(n_envs, n_steps, ends, onednn, monkeypatch):
    monkeypatch.setattr(th.backends.mkldnn, "enabled", onednn)
    settings = {"n_envs": n_envs, "n_steps": n_steps, "batch_size": None, "ends": ends, "learning_rate": 3e-4}
    model = match("RecurrentPPO", lambda model: learn(model, 1), policy_kwargs=None, **settings)
    assert model.backend.updates == "kernel"


@pytest.mark.parametrize("name", NAMES)
def test_default_networks(name):
    match(name, lambda model: learn(model, 3), policy_kwargs=None, learning_rate=3e-4, batch_size=36, n_epochs=3)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "settings",
    [
        {"act": spaces.Tuple([spaces.Discrete(3), box(2), spaces.MultiDiscrete([2, 4])])},
        {"obs": spaces.Dict({"arm.q": box(2), "values": spaces.MultiDiscrete([2, 3])})},
        {"obs": spaces.MultiDiscrete([2, 3]), "act": spaces.MultiBinary(3)},
    ],
    ids=["mixed actions", "awkward keys", "multi-discrete and multi-binary"],
)
def test_the_kernel_agrees_with_autograd_where_upstream_cannot_go(name, settings):
    fast = learn(make(OURS[name], **settings))
    expected = outcome(fast)
    plain = make(OURS[name], **settings)
    plain.policy.register_forward_hook(lambda *args: None)
    assert (fast.backend, plain.backend) == (("kernel", None), ("torch", "a forward hook on the policy"))
    assert_same(outcome(learn(plain)), expected)


@pytest.mark.skipif(not th.cuda.is_available(), reason="needs CUDA")
@pytest.mark.filterwarnings("ignore:You are trying to run")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("case", ["discrete", "gsde", "dict"])
def test_cuda(name, case):
    with th.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert match(name, device="cuda", **BOTH_WAYS[case]).policy.device.type == "cuda"
