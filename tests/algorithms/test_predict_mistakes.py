"""What ``predict`` repairs and refuses in an observation."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from helpers import ALL, Toy, plain_actions, small
from stable_baselines3.common import vec_env

import sb3_shapefix as sf
from sb3_shapefix.repros.toys import box

pytestmark = pytest.mark.filterwarnings("ignore:.*(not wrapped with|neither state)")


def test_a_forgotten_frame_stack_is_not_read_as_one_observation():
    model = small("PPO", vec_env.VecFrameStack(sf.make_vec_env(Toy, 4), 4))
    with pytest.raises(sf.InputError, match=r"shape \(4, 3\).*VecFrameStack"):
        model.predict(sf.make_vec_env(Toy, 4).reset())


def test_a_bare_policy_with_translated_actions_is_not_evaluated():
    env = Toy(None, box(1, low=0, high=100, dtype=np.int64))
    with pytest.raises(sf.InputError, match="Pass the model"):
        sf.evaluate_policy(small("SAC", env).policy, env)
    assert sf.evaluate_policy(small("PPO", Toy()).policy, Toy()) == (0, 0)


@pytest.mark.parametrize("name", ALL)
def test_predict(name):
    env = Toy(spaces.Dict(a=box(2, 3), b=spaces.Discrete(3)), plain_actions(name))
    predict = partial(small(name, env).predict, deterministic=True)
    observation, info = env.reset(seed=0)
    action = predict(observation)[0]
    for same in (observation, info), {"a": observation["a"].ravel().tolist(), "b": int(observation["b"])}:
        np.testing.assert_array_equal(predict(same)[0], action)
    np.testing.assert_allclose(predict([observation, observation])[0], [action, action], atol=1e-6)
    for bad, message in [
        (env.step(action), "whole result of step"),
        (None, "None as observation"),
        ({"a": observation["a"]}, r"observation\['b'\] is missing"),
        ({**observation, "a": observation["a"].T}, r"observation\['a'\] with shape \(3, 2\)"),
        ({**observation, "a": observation["a"] * np.nan}, r"observation\['a'\] with NaN"),
        ({**observation, "b": 3}, "allows 0 to 2"),
        ({"a": np.zeros((4, 2, 3)), "b": np.zeros(3)}, r"observation\['b'\] with shape \(3,\), but a batch of 4"),
    ]:
        with pytest.raises(sf.InputError, match=rf"^predict\(\) got .*{message}"):
            predict(bad)


@pytest.mark.parametrize(
    ("declared", "given", "batch_shape"),
    [
        ((1, 6), (6,), ()),
        ((1, 6), (4, 6), (4,)),
        ((6,), (2, 3), ()),
        ((6,), (1, 6), (1,)),
        ((2, 3), (4, 6), (4,)),
        ((6,), (4, 2, 3), (4,)),
    ],
)
def test_predict_tells_a_batch_from_a_repair(declared, given, batch_shape):
    assert small("PPO", Toy(box(*declared))).predict(np.zeros(given))[0].shape == batch_shape


def test_predict_never_guesses_at_a_batch():
    with pytest.raises(sf.InputError, match=r"shape \(5,\), but"):
        small("PPO", Toy(box(1))).predict(np.zeros(5))
    predict = partial(small("PPO", Toy(spaces.Tuple([spaces.Discrete(3)] * 2), box(1))).predict, deterministic=True)
    singly = [predict((0, 1))[0], predict([2, 2])[0]]
    for batch in [(0, 1), (2, 2)], ([0, 2], [1, 2]):
        np.testing.assert_allclose(predict(batch)[0], singly, atol=1e-7)
    with pytest.raises(sf.InputError, match="rows could be envs or parts"):
        predict(np.array([[0, 1], [2, 2]]))


@pytest.mark.parametrize("wrapper", [vec_env.VecNormalize, vec_env.VecMonitor])
def test_predict_takes_fractions_for_an_integer_box_as_upstream_does(wrapper):
    model = small("PPO", wrapper(sf.make_vec_env(partial(Toy, box(1, dtype=np.int64)))))
    seen = []
    model.policy.features_extractor.register_forward_hook(lambda _, inputs, output: seen.append(output.item()))
    model.predict([0.5])
    assert seen == [0.5]


def test_predict_keeps_a_tuple_that_looks_like_a_reset_pair():
    env = Toy(spaces.Tuple([box(2), spaces.Dict(a=box(1))]), box(1))
    predict = partial(small("PPO", env).predict, deterministic=True)
    observation, info = env.reset(seed=0)
    assert predict(observation)[0] == predict((observation, info))[0] != predict((observation[0], {"a": [9]}))[0]
