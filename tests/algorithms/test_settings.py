"""Settings that are assigned take effect, and those that are passed stay the caller's."""

import copy
import io

import pytest
from helpers import Toy, plain_actions, small, weights
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.torch_layers import FlattenExtractor

import sb3_shapefix as sf
from sb3_shapefix.repros.toys import box


def model_of(name, **settings):
    return small(name, Toy(None, plain_actions(name), reward=lambda observation, _: observation.sum()), **settings)


@pytest.mark.parametrize("name", ["PPO", "A2C", "DQN", "SAC"])
def test_the_learning_rate(name):
    def stop_learning(*_):
        model.learning_rate = 0
        return True

    def trained(callback=None):
        before = copy.deepcopy(model.policy.optimizer if name != "SAC" else model.actor.optimizer).param_groups[0]
        model.learn(16, callback)
        after = (model.policy.optimizer if name != "SAC" else model.actor.optimizer).param_groups[0]
        return any((old != new).any() for old, new in zip(before["params"], after["params"], strict=True))

    model = model_of(name)
    assert trained() and not trained(ConvertCallback(stop_learning))
    model.learning_rate = lambda progress: 0.01
    assert trained()
    model.lr_schedule = lambda progress: 0
    assert not trained()


@pytest.mark.parametrize(
    ("name", "fixed", "changed"),
    [
        ("PPO", {}, {"gamma": 0.5, "gae_lambda": 0.2}),
        ("PPO", {}, {"clip_range": 1e-4, "clip_range_vf": 1e-4}),
        ("DQN", {"n_steps": 3}, {"gamma": 0.1, "train_freq": 3}),
        ("DQN", {}, {"exploration_initial_eps": 0.9, "exploration_final_eps": 0.6, "exploration_fraction": 0.9}),
        ("SAC", {}, {"ent_coef": 5.0}),
        ("TQC", {"ent_coef": 0.1}, {"ent_coef": 5.0}),
    ],
)
def test_assigning_is_as_good_as_passing(name, fixed, changed):
    expected = weights(model_of(name, **{**fixed, **changed}).learn(32))
    model = model_of(name, **fixed)
    for setting, value in changed.items():
        setattr(model, setting, value)
    model.save(file := io.BytesIO())
    assert weights(model.learn(32)) == pytest.approx(expected, abs=1e-6)
    assert weights(type(model).load(file, model_of(name).env).learn(32)) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("name", ["SAC", "TQC", "CrossQ"])
def test_a_learnt_entropy_coefficient_can_be_fixed_midway(name):
    model = model_of(name).learn(16)
    model.ent_coef = 5
    assert model.learn(16).logger.name_to_value["train/ent_coef"] == 5


def test_a_setting_that_cannot_take_effect_is_refused():
    model = model_of("SAC", ent_coef=0.1)
    with pytest.raises(sf.InputError, match="fixed ent_coef"):
        model.ent_coef = "auto"
    assert model.ent_coef == 0.1 and not hasattr(model, "gae_lambda")


def test_the_callers_dicts_stay_as_they_were():
    given = {"net_arch": [8], "normalize_images": False, "features_extractor_kwargs": {"features_dim": 4}}
    for_buffer, before = {}, copy.deepcopy(given)
    sf.SAC("CnnPolicy", Toy(box(1, 36, 36), box(1)), policy_kwargs=given, buffer_size=9)
    sf.DQN("CnnPolicy", Toy(box(1, 36, 36)), 1, 9, policy_kwargs=given, n_steps=2, replay_buffer_kwargs=for_buffer)
    sf.A2C("CnnPolicy", Toy(box(1, 36, 36)), policy_kwargs=given).save(file := io.BytesIO())
    sf.A2C.load(file, custom_objects={"policy_kwargs": given})
    assert given == before and for_buffer == {}


def test_objects_inside_those_dicts_stay_shared():
    class Logging(FlattenExtractor):
        def __init__(self, space, log):
            super().__init__(space)
            log.append(space)

    settings = {"features_extractor_class": Logging, "features_extractor_kwargs": {"log": (log := [])}}
    small("PPO", Toy(), policy_kwargs=settings)
    assert log == [box(3)]


@pytest.mark.parametrize("name", ["A2C", "SAC", "DDPG", "QRDQN"])
def test_load_takes_the_policy_kwargs_that_made_the_model(name):
    given = {"net_arch": [8]}
    model = getattr(sf, name)("MlpPolicy", Toy(None, plain_actions(name)), policy_kwargs=given)
    model.save(file := io.BytesIO())
    assert type(model).load(file, policy_kwargs=given).policy_kwargs == model.policy_kwargs != given
    with pytest.raises(ValueError, match="do not equal the stored"):
        type(model).load(file, policy_kwargs={})


@pytest.mark.parametrize("saved", ["auto", 0.1])
@pytest.mark.parametrize("change", [{"ent_coef": 5}, {"custom_objects": {"ent_coef": 5}}])
def test_load_replaces_the_entropy_coefficient(saved, change):
    model_of("SAC", ent_coef=saved).save(file := io.BytesIO())
    model = sf.SAC.load(file, model_of("SAC").env, **change)
    assert model.learn(16).logger.name_to_value["train/ent_coef"] == 5
