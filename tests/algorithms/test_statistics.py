"""A checkpoint carries its VecNormalize statistics and its frame stack, and the model puts them to use."""

import io
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import Toy, plain_actions, small
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import sb3_shapefix as sf
from sb3_shapefix.repros.scenario import UPSTREAM
from sb3_shapefix.repros.toys import box, pixels

FLAT = box(3, low=10, high=20)
NESTED = spaces.Dict(arm=spaces.Tuple([FLAT, spaces.Discrete(3, start=1)]))


def venv(space=FLAT, actions=None, n_envs=2):
    return sf.make_vec_env(partial(Toy, space, box(2) if actions is None else actions), n_envs, seed=0)


def trained(env, name="PPO"):
    model = small(name, env).learn(16)
    model.save(file := io.BytesIO())
    return model, file


def act(model, observation):
    return model.predict(observation, deterministic=True)[0]


def same_statistics(one, other):
    np.testing.assert_equal(*([vars(each.obs_rms), vars(each.ret_rms)] for each in (one, other)))


@pytest.mark.parametrize("name", ["PPO", "DQN"])
@pytest.mark.parametrize("through", ["load", "set_env", "a second save"])
def test_a_bare_env_gets_the_wrappers_and_training_goes_on(name, through):
    make = partial(venv, FLAT, plain_actions(name))
    model, file = trained(original := VecNormalize(VecFrameStack(make(), 2), clip_obs=3, gamma=0.5), name)
    if through == "a second save":
        type(model).load(file).save(file := io.BytesIO())
    if through == "set_env":
        model.set_env(make())
    else:
        model = type(model).load(file, make())
    restored = model.get_vec_normalize_env()
    assert restored is not original and (restored.clip_obs, restored.gamma) == (3, 0.5)
    same_statistics(restored, original)
    assert model.learn(16).get_vec_normalize_env().obs_rms.count == pytest.approx(2 * original.obs_rms.count, abs=0.01)


def test_a_fresh_normalizer_is_filled_and_one_with_statistics_is_left_alone(tmp_path):
    _, file = trained(original := VecNormalize(venv()))
    fresh = VecNormalize(venv())
    assert sf.PPO.load(file, fresh).get_vec_normalize_env() is fresh
    same_statistics(fresh, original)
    original.step(np.zeros((2, 2), np.float32))
    original.save(tmp_path / "later")
    same_statistics(sf.PPO.load(file, VecNormalize.load(tmp_path / "later", venv())).env, original)


def test_the_statistics_can_be_left_out():
    _, file = trained(VecNormalize(venv()))
    assert sf.PPO.load(file, venv(), custom_objects={"preprocessing": None}).get_vec_normalize_env() is None


def test_two_normalizers_are_named():
    with pytest.raises(sf.InputError, match="2 VecNormalize"):
        sf.PPO.load(trained(VecNormalize(venv()))[1], VecNormalize(VecNormalize(venv())))


def test_a_second_normalizer_on_the_one_that_load_added_is_named():
    model = sf.PPO.load(trained(VecNormalize(venv()))[1], venv())
    with pytest.raises(sf.InputError, match="2 VecNormalize"):
        sf.evaluate_policy(model, VecNormalize(model.get_env()))
    with pytest.warns(sf.ShapefixWarning, match="normalised twice"):
        small("PPO", VecNormalize(model.get_env()))
    with warnings.catch_warnings():
        warnings.simplefilter("error", sf.ShapefixWarning)
        small("PPO", VecNormalize(VecNormalize(venv(), norm_obs=False), norm_reward=False))


def test_a_normalizer_that_is_added_above_gymnasiums_is_named():
    with pytest.warns(sf.ShapefixWarning, match="NormalizeObservation"):
        sf.evaluate_policy(trained(VecNormalize(venv()))[0], gym.wrappers.NormalizeObservation(Toy(FLAT, box(2))), 1)


def test_a_subclass_that_normalises_otherwise_is_not_imitated():
    class Squashing(VecNormalize):
        def _normalize_obs(self, observation, statistics):
            return np.tanh(observation - statistics.mean)

    _, file = trained(original := Squashing(venv()))
    with pytest.raises(sf.InputError, match="Squashing"):
        sf.Agent.load(file)
    with pytest.warns(sf.ShapefixWarning, match="Squashing"):
        sf.PPO.load(file, venv())
    same_statistics(sf.PPO.load(file, Squashing(venv())).env, original)


def test_a_normalizer_that_was_only_reset_is_still_fresh():
    _, file = trained(original := VecNormalize(venv()))
    fresh = VecNormalize(venv())
    fresh.reset(), fresh.reset()
    same_statistics(sf.PPO.load(file, fresh).env, original)


@pytest.mark.parametrize("space", [FLAT, NESTED])
def test_a_batch_from_below_the_normalizer_that_load_added_is_named(space):
    model = sf.PPO.load(trained(VecNormalize(venv(space)))[1], bare := venv(space))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        act(model, model.get_env().reset())
    with pytest.warns(sf.ShapefixWarning, match="get_env"):
        act(model, bare.reset())


def test_statistics_are_dropped_once_upstream_has_trained_on():
    theirs = UPSTREAM.PPO.load(trained(VecNormalize(venv()))[1], venv())
    theirs.save(copied := io.BytesIO())
    theirs.learn(16).save(resumed := io.BytesIO())
    assert sf.PPO.load(copied, venv()).get_vec_normalize_env() is not None
    assert sf.PPO.load(resumed, venv()).get_vec_normalize_env() is None


@pytest.mark.filterwarnings("error")
def test_the_nested_form_is_normalised_and_what_the_vec_env_returned_is_not():
    model, file = trained(env := VecNormalize(venv(NESTED)))
    loaded = sf.PPO.load(file)
    env.training = False
    for each in model, loaded, model:
        returned, native = env.reset(), env.get_attr("shown")
        np.testing.assert_array_equal(act(each, native), expected := act(each, returned))
        np.testing.assert_allclose(act(each, native[1]), expected[1], atol=1e-7)
        np.testing.assert_equal(each.encode_observation(native), dict(returned))
        if each is loaded:  # the live model follows its env
            env.obs_rms["arm/#0"].mean += 1


@pytest.mark.parametrize("env", [None, Toy(FLAT, box(2))], ids=["no env", "a bare env"])
def test_one_warning_where_it_cannot_be_told(env):
    model, file = trained(VecNormalize(venv()))
    loaded, observation = sf.PPO.load(file, env), np.ones(3, np.float32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        act(loaded, observation[None]), act(sf.PPO.load(file, VecNormalize(venv())), observation)
        expected = act(model, observation)
        assert not caught
        np.testing.assert_array_equal([act(loaded, observation) for _ in range(2)], [expected] * 2)
    assert [(each.category, "Agent(model)" in str(each.message)) for each in caught] == [(sf.ShapefixWarning, True)]


def test_a_single_nested_frame_is_no_stack():
    _, file = trained(VecNormalize(VecFrameStack(venv(NESTED), 2)))
    with pytest.raises(sf.InputError, match=r"stack of 2.*Agent"):
        sf.PPO.load(file).predict(NESTED.sample())


def test_encode_observation_normalises_a_flat_one():
    model, _ = trained(env := VecNormalize(venv()))
    observation = FLAT.sample()
    np.testing.assert_array_equal(model.encode_observation(observation), env.normalize_obs(observation))


@pytest.mark.parametrize("name", ["SAC", "DQN"])
@pytest.mark.parametrize("keyed", [False, True])
def test_a_replay_buffer_gets_transposed_images_under_vec_normalize(name, keyed):
    def observe(step):
        image = (np.arange(60).reshape(4, 5, 3) + step).astype(np.uint8)
        return {"eye": image, "q": np.float32([step])} if keyed else image

    space = spaces.Dict(eye=pixels(4, 5, 3), q=box(1)) if keyed else pixels(4, 5, 3)
    env = sf.make_vec_env(partial(Toy, space, plain_actions(name), observe=observe))
    env = VecNormalize(env, norm_obs=keyed, norm_obs_keys=["q"] if keyed else None)
    model = small(name, env, "Cnn").learn(12)
    buffer, first = model.replay_buffer, np.arange(60).reshape(4, 5, 3).transpose(2, 0, 1)
    for table, steps in (buffer.observations, [0, 1, 2, 3, 4, 0]), (buffer.next_observations, [1, 2, 3, 4, 5, 1]):
        np.testing.assert_array_equal((table["eye"] if keyed else table)[:6, 0], [first + step for step in steps])
    assert model.get_vec_normalize_env() is env


ORDERS = spaces.Sequence(spaces.Dict(size=box(1, low=10, high=20)))


def orders_env():
    return Toy(ORDERS, box(2), observe=lambda step: tuple({"size": np.float32([10 + i])} for i in range(step)))


def bounded_venv(max_length=6):
    return sf.make_vec_env(lambda: sf.AdaptEnv(orders_env(), max_length=max_length))


def test_the_bound_of_a_list_survives_with_the_statistics():
    model, file = trained(original := VecNormalize(bounded_venv()))
    four = orders_env().observe(4)
    for loaded in sf.PPO.load(file), sf.PPO.load(file, orders_env()):
        np.testing.assert_array_equal(act(loaded, four), act(model, four))
        np.testing.assert_allclose(act(loaded, [four, ()]), [act(model, four), act(model, ())], atol=1e-7)
        with pytest.raises(sf.InputError, match="max_length"):
            loaded.predict(orders_env().observe(7))
        loaded.set_env(orders_env())
        assert loaded.learn(8).get_vec_normalize_env().norm_obs_keys == original.norm_obs_keys == ["items/size"]
        assert loaded.get_vec_normalize_env().obs_rms["items/size"].mean.min() > 10, "padding is not counted"
    with pytest.raises(sf.SpaceMismatchError):
        sf.PPO.load(file, bounded_venv(7))


def test_upstreams_eval_callback_leaves_the_padding_mask_alone():
    callback = UPSTREAM.EvalCallback(eval_env := VecNormalize(bounded_venv()), eval_freq=8, verbose=0)
    small("PPO", VecNormalize(bounded_venv())).learn(8, [callback])
    assert not eval_env.reset()["items:mask"].any()


def test_a_gymnasium_vector_env_gets_the_statistics():
    def make():
        return gym.vector.SyncVectorEnv([partial(Toy, NESTED, box(2))] * 2)

    model, file = trained(original := VecNormalize(sf.as_vec_env(make())))
    model.set_env(make())
    for each in model, sf.PPO.load(file, make()):
        assert each.get_vec_normalize_env().obs_rms["arm/#0"].count == original.obs_rms["arm/#0"].count
        assert each.learn(16).num_timesteps == 16


def test_a_model_keeps_the_statistics_when_its_env_is_taken_away():
    model, _ = trained(VecNormalize(venv(NESTED)))
    expected = act(model, observation := NESTED.sample())
    model.env = None
    np.testing.assert_array_equal(act(model, observation), expected)
