"""Every algorithm on every kind of space that it takes, through its whole life."""

import copy
import io
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import ALL, ANY, CONTINUOUS, DISCRETE, Toy, plain_actions, small, weights
from stable_baselines3.common import vec_env
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN

import sb3_shapefix as sf
from sb3_shapefix.networks.extractors import FittedCNN
from sb3_shapefix.networks.mixed import MixedDistribution
from sb3_shapefix.repros.toys import box

pytestmark = pytest.mark.filterwarnings("ignore:.*(Casting input x|not wrapped with|neither state)")

IMAGE = box(7, 9, 3, low=0, high=255, dtype=np.uint8)
NESTED = spaces.Dict(
    {
        "arm.q": spaces.Dict(angle=box(2, 2, dtype=np.float64), grip=spaces.Discrete(3, start=-1)),
        "values": spaces.Tuple([spaces.MultiBinary([2, 2]), box(), box(2, low=0, high=9, dtype=np.int16)]),
        3: spaces.MultiDiscrete([[2, 3], [3, 2]], start=[[1, 1], [0, -4]]),
    }
)
OBSERVATIONS = {
    "box": box(2, 3),
    "scalar": box(),
    "start": spaces.Discrete(4, start=3),
    "multidiscrete": spaces.MultiDiscrete([2, 3]),
    "tuple": spaces.Tuple([spaces.Discrete(3), spaces.Dict(eye=IMAGE)]),
    "keys": spaces.Dict({"arm.q": box(2), "values": spaces.Discrete(2), 7: IMAGE}),
    "nested": NESTED,
}
BOXES = {
    "matrix": box(2, 2, dtype=np.float64),
    "scalar": box(),
    "integers": box(2, low=-3, high=7, dtype=np.int32),
    "constant": spaces.Box(np.float32([0, 2]), np.float32([1, 2])),
    "box-tree": spaces.Dict(a=box(2, dtype=np.float16), b=spaces.Tuple([box(), box(1, 2, low=4, high=9)])),
}
CHOICES = {
    "start": spaces.Discrete(3, start=5),
    "multidiscrete": spaces.MultiDiscrete([2, 3], dtype=np.int32),
    "multibinary": spaces.MultiBinary(3),
    "bit-grid": spaces.MultiBinary([2, 2]),
    "choice-tree": spaces.Tuple([spaces.Discrete(2), spaces.Dict(a=spaces.MultiDiscrete([[2, 3]], start=[[1, -1]]))]),
}
MIXED = spaces.Dict(choices=CHOICES["choice-tree"], boxes=BOXES["box-tree"], bits=spaces.MultiBinary(2))
EVERYTHING = {**BOXES, **CHOICES, "mixed": MIXED, "unbounded": box(2, low=-np.inf, high=np.inf)}
ACTIONS = {
    **dict.fromkeys(ANY, EVERYTHING),
    **dict.fromkeys(CONTINUOUS, BOXES),
    **dict.fromkeys(DISCRETE, CHOICES),
}


def hardest_actions(name):
    return MIXED if name in ANY else BOXES["box-tree"] if name in CONTINUOUS else CHOICES["choice-tree"]


def evaluate(name, model, env):
    function = sf.evaluate_maskable_policy if name == "MaskablePPO" else sf.evaluate_policy
    return function(model, env, n_eval_episodes=2, return_episode_rewards=True)


def live(name, make_env, make_venv):
    """The env asserts that each action is in its space."""
    env, venv = make_env(), make_venv()
    model = small(name, venv).learn(16)
    file = io.BytesIO()
    model.save(file)
    loaded = getattr(sf, name).load(file, device="cpu")

    observation, _ = env.reset(seed=1)
    action, _ = loaded.predict(observation, deterministic=True)
    np.testing.assert_equal(action, model.predict(observation, deterministic=True)[0])
    env.step(action)
    native_batch = gym.vector.utils.create_empty_array(env.observation_space, 3)
    native_batch = gym.vector.utils.concatenate(env.observation_space, [observation] * 3, native_batch)
    actions, _ = loaded.predict(native_batch)
    assert len(actions) == 3
    for action in actions:
        env.step(action)
    venv.step(loaded.predict(venv.reset())[0])
    assert evaluate(name, loaded, env)[1] == [5, 5]

    loaded.set_env(venv)
    loaded.learn(16, reset_num_timesteps=False)
    assert loaded.num_timesteps == 32
    assert np.isfinite(weights(loaded)).all() and (weights(loaded) != weights(model)).any()
    assert loaded.get_env().action_space == loaded.native_action_space == env.action_space


@pytest.mark.parametrize("kind", OBSERVATIONS)
@pytest.mark.parametrize("name", ALL)
def test_observation_spaces(name, kind):
    make = partial(Toy, OBSERVATIONS[kind], plain_actions(name))
    live(name, make, lambda: sf.make_vec_env(make, 2))


@pytest.mark.parametrize(("name", "kind"), [(name, kind) for name in ALL for kind in ACTIONS[name]])
def test_action_spaces(name, kind):
    make = partial(Toy, box(3), ACTIONS[name][kind])
    live(name, make, lambda: sf.make_vec_env(make, 2))


@pytest.mark.parametrize("name", ALL)
def test_upstream_vec_env(name):
    make = partial(Toy, spaces.Tuple([spaces.Discrete(3, start=1), box(2)]), hardest_actions(name))
    live(name, make, lambda: vec_env.DummyVecEnv([make, make]))


@pytest.mark.parametrize(("method", "names"), [("fork", ALL), ("spawn", ["PPO"]), (None, ["MaskablePPO"])])
def test_subprocesses(method, names):
    for name in names:
        make = partial(Toy, NESTED, hardest_actions(name))
        venv = sf.make_vec_env(make, 2, vec_env_cls=sf.SubprocVecEnv, vec_env_kwargs={"start_method": method})
        live(name, make, lambda: venv)  # noqa: B023
        venv.close()


@pytest.mark.parametrize("name", ALL)
def test_vec_wrappers_and_callbacks(name, tmp_path):
    def stack(normalize=vec_env.VecNormalize):
        venv = sf.make_vec_env(partial(Toy, NESTED, hardest_actions(name)), 2)
        if hasattr(getattr(sf, name), "save_replay_buffer"):
            return normalize(vec_env.VecFrameStack(venv, 2))
        return vec_env.VecFrameStack(normalize(venv), 2)

    callback = sf.MaskableEvalCallback if name == "MaskablePPO" else sf.EvalCallback
    evaluation = callback(stack(), eval_freq=8, n_eval_episodes=2, verbose=0)
    saving = CheckpointCallback(8, tmp_path, save_replay_buffer=True, save_vecnormalize=True)
    small(name, stack()).learn(16, callback=[evaluation, saving])
    assert evaluation.last_mean_reward == 0

    venv = stack(partial(vec_env.VecNormalize.load, tmp_path / "rl_model_vecnormalize_16_steps.pkl"))
    loaded = getattr(sf, name).load(tmp_path / "rl_model_16_steps", venv)
    if hasattr(loaded, "replay_buffer"):
        loaded.load_replay_buffer(tmp_path / "rl_model_replay_buffer_16_steps")
    assert loaded.learn(16, reset_num_timesteps=False).num_timesteps == 32
    assert (venv.reset()["values/#2"] % 1).any(), "normalised integers keep their fractions in the stack"


def test_a_stack_that_the_replay_buffer_would_miss_is_refused():
    venv = vec_env.VecFrameStack(vec_env.VecNormalize(sf.make_vec_env(partial(Toy, box(1)))), 2)
    with pytest.raises(sf.InputError, match=r"Use VecNormalize\(VecFrameStack"):
        small("DQN", venv).learn(4)


def test_adapt_env_serves_upstream_vec_envs():
    make = partial(Toy, NESTED, MIXED)
    live("PPO", make, lambda: vec_env.DummyVecEnv([lambda: Monitor(sf.AdaptEnv(make()))]))


def test_encoding_above_vec_normalize_is_refused():
    venv = vec_env.VecNormalize(vec_env.DummyVecEnv([partial(Toy, box())]))
    with pytest.raises(sf.UnsupportedSpaceError, match=r"sb3_shapefix\.make_vec_env"):
        small("SAC", venv)


@pytest.mark.parametrize(
    ("name", "space", "message"),
    [
        ("SAC", MIXED, r"only Box actions, but action_space\['bits'\].* one of PPO, .*MaskableRecurrentPPO\.$"),
        ("DQN", box(1), "only discrete actions.*TRPO, SAC, TD3, DDPG, TQC"),
        ("MaskablePPO", box(1), "masks discrete actions"),
        ("TD3", spaces.Discrete(2), "MaskableRecurrentPPO, DQN, QRDQN"),
        ("TQC", box(1, high=np.inf), "finite lower and upper bound"),
        ("PPO", spaces.Dict(say=spaces.Text(3)), r"action_space\['say'\] is a Text"),
    ],
)
def test_other_pairings_are_refused(name, space, message):
    with pytest.raises(sf.UnsupportedSpaceError, match=message):
        small(name, Toy(None, space))


def test_gsde():
    with pytest.raises(sf.UnsupportedSpaceError, match="gSDE"):
        small("PPO", Toy(None, MIXED), use_sde=True)
    assert small("PPO", Toy(None, BOXES["box-tree"]), use_sde=True).learn(8).num_timesteps == 8


def test_joint_distribution_by_hand():
    def joint(mean, chance):
        outputs = th.tensor([[mean, np.log(chance), np.log(1 - chance)]], dtype=th.float32)
        return MixedDistribution(1, [2]).proba_distribution(outputs, th.tensor([np.log(2.0)]).float())

    p, q = joint(1.0, 0.25), joint(3.0, 0.5)
    gaussian = -0.5 * np.log(2 * np.pi * 4)
    assert p.mode().tolist() == [[1, 1]]
    assert p.log_prob(th.tensor([[3.0, 0.0]])).item() == pytest.approx(gaussian - 0.5 + np.log(0.25))
    assert p.entropy().item() == pytest.approx(0.5 - gaussian - 0.25 * np.log(0.25) - 0.75 * np.log(0.75))
    kl = th.distributions.kl_divergence(p.distribution, q.distribution).item()
    assert kl == pytest.approx(0.5 + 0.25 * np.log(0.5) + 0.75 * np.log(1.5))


@pytest.mark.parametrize("name", ["PPO", "RecurrentPPO", "SAC", "DQN", "MaskablePPO"])
def test_policies_can_be_saved_pickled_and_copied(name, tmp_path):
    policy = small(name, Toy(OBSERVATIONS["keys"], hardest_actions(name))).policy
    policy.save(tmp_path / "policy")
    for twin in (
        type(policy).load(tmp_path / "policy", "cpu"),
        pickle.loads(pickle.dumps(policy)),
        copy.deepcopy(policy),
    ):
        np.testing.assert_array_equal(twin.parameters_to_vector(), policy.parameters_to_vector())


@pytest.mark.parametrize("name", ["PPO", "RecurrentPPO", "SAC", "DQN", "MaskablePPO"])
@pytest.mark.parametrize("shape", [(5,), (9, 70), (3, 35, 35), (40, 40, 3), (7, 1, 5), (2, 3, 8, 8), (2, 8, 8, 1)])
def test_cnn_on_any_array(name, shape):
    model = small(name, Toy(box(*shape), plain_actions(name)), "Cnn").learn(12)
    assert model.policy.features_extractor_class is FittedCNN
    assert np.isfinite(weights(model)).all()


def test_nature_cnn_stays_where_upstream_used_it():
    assert (
        small("PPO", Toy(box(36, 36, 1, low=0, high=255, dtype=np.uint8)), "Cnn").policy.features_extractor_class
        is NatureCNN
    )


@pytest.mark.parametrize("shape", [(8, 8), (3, 8, 8), (2, 8, 8, 3)])
def test_bytes_are_scaled_once(shape):
    model, seen = small("PPO", Toy(box(*shape, low=0, high=255, dtype=np.uint8)), "Cnn"), []
    model.policy.features_extractor.cnn.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model.predict(np.full(shape, 255, np.uint8))
    assert seen[0].shape[-2:] == (8, 8) and seen[0].max() == pytest.approx(1)


def test_a_custom_extractor_keeps_awkward_keys():
    class Pick(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 2)

        def forward(self, observations):
            return observations["arm.q"]

    class Policy(ActorCriticPolicy):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, features_extractor_class=Pick, **kwargs)

    model = sf.PPO(Policy, Toy(OBSERVATIONS["keys"]), n_steps=8, batch_size=8).learn(8)
    assert type(model.policy) is Policy and type(model.policy.features_extractor) is Pick


@pytest.mark.parametrize("noise", [NormalActionNoise, OrnsteinUhlenbeckActionNoise])
@pytest.mark.parametrize("n_envs", [1, 2])
@pytest.mark.parametrize("shape", [(6,), (2, 3)])
def test_noise_reaches_each_entry(noise, n_envs, shape):
    venv = sf.make_vec_env(partial(Toy, None, box(2, 3)), n_envs)
    mean = np.array([1, -1, -1, -1, 1, 1]).reshape(shape)
    small("TD3", venv, action_noise=noise(1e4 * mean, np.zeros(shape))).learn(4)
    assert venv.get_attr("actions")[-1][0].tolist() == [[1, -1, -1], [-1, 1, 1]]


def test_one_noise_for_a_whole_vector_runs_as_upstream_with_a_warning():
    with pytest.warns(sf.ShapefixWarning, match=r"move together. Give it shape \(2,\)"):
        small("TD3", env := Toy(None, box(2)), action_noise=NormalActionNoise(np.full(1, 9), np.zeros(1))).learn(1)
    assert env.actions[0].tolist() == [1, 1]


@pytest.mark.parametrize("shape", [(), (1,), (3,), (3, 2)])
def test_other_noise_is_refused(shape):
    with pytest.raises(sf.InputError, match=r"sigma of shape \(6,\)"):
        noise = OrnsteinUhlenbeckActionNoise(np.zeros(shape), np.ones(shape))
        small("TD3", Toy(None, box(2, 3)), action_noise=noise).learn(4)
