"""Whole models on spaces of varying size, and on odd ones."""

import io

import numpy as np
import pytest
import sb3_contrib
import torch as th
from gymnasium import spaces
from helpers import (
    ALL,
    Phrases,
    Toy,
    boxes,
    discretes,
    plain_actions,
    sample_within,
    small,
    trees,
    varying,
    varying_env,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.torch_layers import CombinedExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import sb3_shapefix as sf
from sb3_shapefix.repros.toys import box, pixels
from sb3_shapefix.spaces.tree import ONE_OF

EVERY_KIND = spaces.Dict(
    orders=spaces.Sequence(spaces.Dict(kind=spaces.Discrete(3, start=1), tags=spaces.Sequence(spaces.Text(3)))),
    prices=spaces.Sequence(box(2), stack=True),
    roads=spaces.Graph(box(1), spaces.Discrete(2)),
    mission=Phrases(),
    **({"event": ONE_OF([box(1), spaces.Discrete(2)])} if ONE_OF else {}),
)
ON_POLICY = ["PPO", "RecurrentPPO", "A2C", "TRPO", "MaskablePPO", "MaskableRecurrentPPO"]


def learn_save_load_predict(name, space, action_space):
    env = varying_env(space, action_space)
    model, file = small(name, sf.AdaptEnv(env, max_length=3)).learn(16), io.BytesIO()
    model.save(file)
    loaded = type(model).load(file)
    observations = [sample_within(space, np.random.default_rng(seed)) for seed in range(3)]
    batch, _ = model.predict(observations, deterministic=True)
    for observation, expected in zip(observations, batch, strict=True):
        action, _ = loaded.predict(observation, episode_start=np.ones(1, bool), deterministic=True)
        assert action_space.contains(action)
        np.testing.assert_allclose(*(spaces.flatten(action_space, one) for one in (action, expected)), atol=1e-4)
    loaded.set_env(env)  # which takes the bounds from the model
    assert loaded.learn(8).num_timesteps >= 8


@pytest.mark.parametrize("name", dict.fromkeys([*ALL, "MaskableRecurrentPPO", "CrossQ", "ARS"]))
def test_every_algorithm_takes_every_kind_of_observation(name):
    learn_save_load_predict(name, EVERY_KIND, plain_actions(name))


@settings(max_examples=settings().max_examples // 5)
@given(varying | trees(varying | discretes), st.sampled_from(["PPO", "DQN"]))
def test_any_observation_of_varying_size(space, name):
    learn_save_load_predict(name, space, plain_actions(name))


@pytest.mark.skipif(not ONE_OF, reason="needs Gymnasium 1.0")
@pytest.mark.parametrize("name", ON_POLICY)
@settings(max_examples=settings().max_examples // 25)
@given(branches=st.lists(boxes() | trees(discretes), min_size=2, max_size=3), nested=st.booleans())
def test_any_one_of_action(name, branches, nested):
    action_space = spaces.Dict(move=ONE_OF(branches), aim=box(1)) if nested else ONE_OF(branches)
    learn_save_load_predict(name, box(2), action_space)


def test_a_list_of_four_dicts_is_not_taken_for_the_result_of_step():
    space = spaces.Sequence(spaces.Dict(price=box(1)))
    model = small("PPO", sf.AdaptEnv(varying_env(space), max_length=5))
    for length in range(6):
        assert model.predict(({"price": [0.5]},) * length)[0] in (0, 1)
    with pytest.raises(sf.InputError, match="with 6 items, but its max_length is 5"):
        model.predict(({"price": [0.5]},) * 6)


def test_a_missing_bound_and_a_longer_value_are_named():
    space = spaces.Dict(orders=spaces.Sequence(box(1)))
    with pytest.raises(sf.UnsupportedSpaceError, match=r"\['orders'\].*AdaptEnv\(env, max_length=12\)"):
        small("PPO", varying_env(space))
    with pytest.raises(sf.EnvContractError, match=r"observation\['orders'\] with \d items, but its max_length is 2"):
        small("PPO", sf.AdaptEnv(varying_env(space, max_length=9), max_length=2)).learn(8)


def test_frames_may_be_stacked_above_the_normaliser():
    venv = VecFrameStack(VecNormalize(sf.make_vec_env(lambda: varying_env(spaces.Text(30)), 2)), 2)
    model, observation = small("PPO", venv).learn(16), venv.reset()
    assert observation[":tokens"].max() > 10 and model.predict(observation)[0].shape == (2,)


@pytest.mark.parametrize("name", ["PPO", "RecurrentPPO", "DQN", "SAC"])
@pytest.mark.parametrize("beside", [box(2), spaces.Sequence(spaces.Tuple([box(0), box(1)]))])
def test_a_box_of_size_0_in_a_dict(name, beside):
    learn_save_load_predict(name, spaces.Dict(nothing=box(0), speed=beside), plain_actions(name))


@pytest.mark.parametrize("space", [pixels(3, 36, 36), box(4, low=0, high=9, dtype=np.int64)])
def test_predict_reads_fractions_as_the_policy_does(space):
    model = small("PPO", Toy(space, box(2)))
    observation = np.full(space.shape, 2.75)
    expected, _ = model.policy.predict(observation, deterministic=True)
    np.testing.assert_allclose(model.predict(observation, deterministic=True)[0], expected, rtol=1e-3)


def test_a_recurrent_policy_has_upstreams_weights_for_a_dict_with_a_multidiscrete(monkeypatch, tmp_path):
    # Upstream gives nn.LSTM a NumPy integer here, which only older versions of torch take.
    monkeypatch.setattr(CombinedExtractor, "features_dim", property(lambda self: int(self._features_dim)))
    env = Toy(spaces.Dict(image=pixels(1, 36, 36), lamps=spaces.MultiDiscrete([2, 3])))
    options = {"n_steps": 8, "batch_size": 8, "policy_kwargs": {"lstm_hidden_size": 4}}
    sb3_contrib.RecurrentPPO("MultiInputLstmPolicy", env, seed=1, **options).save(tmp_path / "theirs")
    theirs = sb3_contrib.RecurrentPPO.load(tmp_path / "theirs").policy.state_dict()
    with monkeypatch.context() as patch:
        patch.setattr(CombinedExtractor, "features_dim", property(lambda self: self._features_dim))
        ours = sf.RecurrentPPO.load(tmp_path / "theirs")
    th.testing.assert_close(ours.policy.state_dict(), theirs)
    ours.save(tmp_path / "ours")
    th.testing.assert_close(sb3_contrib.RecurrentPPO.load(tmp_path / "ours").policy.state_dict(), theirs)
