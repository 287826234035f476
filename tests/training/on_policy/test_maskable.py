"""Masks with an LSTM and with mixed actions, and actions with a OneOf."""

import copy
import io
import math
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.buffers import RolloutBuffer
from torch import nn
from twins import OURS, UPSTREAM, assert_same, box, learn, make, outcome

from sb3_shapefix import InputError, MaskableRecurrentPolicy, MaskableRecurrentPPO, make_vec_env
from sb3_shapefix.networks.mixed import MixedDistribution

MASKABLE = ["MaskablePPO", "MaskableRecurrentPPO"]
MIXED = spaces.Tuple([spaces.Discrete(3), box(2), spaces.MultiDiscrete([2, 4])])
SETTINGS = {
    "discrete": {},
    "multi-discrete": {"act": spaces.MultiDiscrete([2, 4])},
    "multi-binary": {"act": spaces.MultiBinary(3)},
    "mixed, with a Dict": {"act": MIXED, "obs": spaces.Dict(a=box(2), b=spaces.Discrete(3))},
}
OBS = np.array([0.1, -0.7, 0.4], np.float32)


def on_torch(model):
    model.policy.action_net.register_forward_hook(lambda *args: None)
    return model


def assert_both_backends_agree(algorithm, **settings):
    fast = learn(make(algorithm, **settings))
    expected = outcome(fast)
    plain = learn(on_torch(make(algorithm, **settings)))
    assert_same(outcome(plain), expected)
    assert (fast.backend.updates, plain.backend.updates) == ("kernel", "torch")


@pytest.mark.parametrize("case", SETTINGS)
def test_with_everything_allowed_it_is_recurrent_ppo(case):
    expected = outcome(learn(make(OURS["RecurrentPPO"], **SETTINGS[case])))
    model = learn(make(MaskableRecurrentPPO, allowed=1, **SETTINGS[case]))
    assert_same(outcome(model), expected)
    assert model.backend.updates == "kernel"


def test_without_masking_it_is_recurrent_ppo():
    expected = outcome(learn(make(UPSTREAM["RecurrentPPO"])))
    assert_same(outcome(learn(make(MaskableRecurrentPPO), use_masking=False)), expected)


def test_with_everything_allowed_mixed_actions_are_ppo_s():
    expected = outcome(learn(make(OURS["PPO"], act=MIXED, net={"log_std_init": -1})))
    assert_same(outcome(learn(make(OURS["MaskablePPO"], act=MIXED, allowed=1, net={"log_std_init": -1}))), expected)


@pytest.mark.parametrize("name", MASKABLE)
@pytest.mark.parametrize("case", SETTINGS)
def test_the_kernel_masks_as_autograd_does(name, case):
    assert_both_backends_agree(OURS[name], **SETTINGS[case])


@pytest.mark.parametrize("name", MASKABLE)
@pytest.mark.parametrize("prepare", [lambda model: model, on_torch], ids=["kernel", "torch"])
def test_predict_keeps_to_the_mask_after_a_reload(name, prepare):
    file = io.BytesIO()
    learn(make(OURS[name], act=spaces.Tuple([spaces.Discrete(3), box(2), spaces.MultiBinary(1)])), 1).save(file)
    model, state = prepare(OURS[name].load(io.BytesIO(file.getvalue()), device="cpu")), None
    for step in range(12):
        mask = np.arange(3) == step % 3, [step % 2 == 0, step % 2 == 1]
        (choice, _, bit), state = model.predict(OBS, state, deterministic=step < 6, action_masks=mask)
        assert (choice, bit) == (step % 3, step % 2)


def test_bits_keep_to_the_mask():
    model = make(MaskableRecurrentPPO, act=spaces.MultiBinary(3))
    masks = np.tile([True, False, False, True, True, True], (50, 1))
    for predictor in model, model.policy:
        actions = predictor.predict(np.tile(OBS, (50, 1)), action_masks=masks)[0]
        assert [set(column) for column in actions.T] == [{0}, {1}, {0, 1}]


def test_a_custom_policy_and_buffer_get_padded_masks():
    class Policy(MaskableRecurrentPolicy):
        def evaluate_actions(self, obs, actions, lstm_states, episode_starts, action_masks):
            assert len(action_masks) == len(obs)
            return super().evaluate_actions(obs, actions, lstm_states, episode_starts, action_masks)

    expected = outcome(learn(make(MaskableRecurrentPPO)))
    model = make(MaskableRecurrentPPO, policy=Policy)
    buffer = model.rollout_buffer
    buffer.get = lambda batch_size: type(buffer).get(buffer, batch_size)
    assert_same(outcome(learn(model)), expected)


def test_a_policy_without_masks_is_refused():
    with pytest.raises(InputError, match="subclass of MaskableRecurrentPolicy"):
        make(MaskableRecurrentPPO, policy=RecurrentActorCriticPolicy)


def test_a_buffer_without_masks_is_refused():
    with pytest.raises(InputError, match="RolloutBuffer, which stores no action masks"):
        learn(make(OURS["MaskablePPO"], rollout_buffer_class=RolloutBuffer))


@pytest.mark.parametrize("name", MASKABLE)
@pytest.mark.parametrize("act", [spaces.MultiBinary(2), MIXED], ids=["bits", "mixed"])
def test_a_policy_on_its_own_keeps_its_head(name, act, tmp_path):
    net = {"log_std_init": -1} if act is MIXED else {}
    policy = learn(make(OURS[name], act=act, net=net), 1, callback=lambda *scopes: True).policy
    policy.save(tmp_path / "policy")
    masks = np.array([0, 1, 1, 0] if act is not MIXED else [0, 0, 1, 1, 0, 0, 1, 0, 0], bool)
    for twin in (
        type(policy).load(tmp_path / "policy", "cpu"),
        pickle.loads(pickle.dumps(policy)),
        copy.deepcopy(policy),
    ):
        np.testing.assert_array_equal(twin.parameters_to_vector(), policy.parameters_to_vector())
        assert twin.predict(OBS, action_masks=masks)[0][-2:].tolist() == ([0, 1] if act is MIXED else [1, 0])


class Cue(gym.Env):
    """Shows a cue once. Two steps later it pays for the cue's door and a push to its side. One other door is locked."""

    observation_space = box(2)
    action_space = spaces.Dict(door=spaces.Discrete(4), push=box(1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue, self.locked = 0, self.np_random.integers(2), self.np_random.integers(2, 4)
        return np.array([2 * self.cue - 1, 0], np.float32), {}

    def action_masks(self):
        return {"door": np.arange(4) != self.locked}

    def step(self, action):
        assert action["door"] != self.locked
        self.t += 1
        score = float(action["door"] == self.cue) + float(action["push"][0] * (2 * self.cue - 1) > 0)
        return np.array([0, self.t / 3], np.float32), score * (self.t == 3), self.t == 3, False, {}


def test_it_learns_a_remembered_cue_with_no_illegal_move():
    net = {"lstm_hidden_size": 16, "net_arch": [16], "activation_fn": nn.ReLU}
    settings = {"n_steps": 12, "batch_size": 192, "n_epochs": 4, "learning_rate": 1e-2, "policy_kwargs": net}
    model = MaskableRecurrentPPO("MlpLstmPolicy", make_vec_env(Cue, 16, seed=0), seed=0, device="cpu", **settings)
    model.learn(6000)
    env = Cue()
    for seed in range(10):
        obs, state = env.reset(seed=seed)[0], None
        for _ in range(3):
            action, state = model.predict(obs, state, deterministic=True, action_masks=env.action_masks())
            obs, reward = env.step(action)[:2]
        assert reward == 2


def test_a_column_under_a_one_of_counts_only_in_its_branch():
    # Columns: a number in branch 0, the selector, and a coin in branch 1
    def distribution(mean, selector, coin):
        out = th.cat([th.tensor([mean]), th.tensor([*selector, *coin]).log()])[None]
        return MixedDistribution(1, [2, 2], [[(1, 0)], [], [(1, 1)]]).proba_distribution(out, th.zeros(1))

    p, q = distribution(0.0, [0.25, 0.75], [0.5, 0.5]), distribution(2.0, [0.25, 0.75], [0.2, 0.8])
    peak = -0.5 * math.log(2 * math.pi)
    assert p.log_prob(th.tensor([[1.0, 0, 1]])).item() == pytest.approx(math.log(0.25) + peak - 0.5)
    assert p.log_prob(th.tensor([[1.0, 1, 1]])).item() == pytest.approx(math.log(0.75 * 0.5))
    selector = -0.25 * math.log(0.25) - 0.75 * math.log(0.75)
    assert p.entropy().item() == pytest.approx(selector + 0.25 * (0.5 - peak) + 0.75 * math.log(2))
    kl = th.distributions.kl_divergence(p.distribution, q.distribution).item()
    assert kl == pytest.approx(0.25 * 2 + 0.75 * math.log(0.5 / 0.4))


@pytest.mark.skipif(not hasattr(spaces, "OneOf"), reason="needs Gymnasium 1.0")
@pytest.mark.parametrize("name", ["PPO", "TRPO", *MASKABLE])
@pytest.mark.parametrize("leaf", [box(2), spaces.Discrete(2)], ids=["with a Box", "all discrete"])
def test_the_kernel_agrees_with_autograd_on_a_one_of(name, leaf):
    act = spaces.Tuple([spaces.OneOf([leaf, spaces.OneOf([spaces.Discrete(3), leaf])]), spaces.Discrete(2)])
    assert_both_backends_agree(OURS[name], act=act, allowed=0.95, **({} if name == "TRPO" else {"ent_coef": 0.5}))
