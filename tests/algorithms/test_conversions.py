"""From the env's observations and actions to the policy's, and back."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import Toy, small

import sb3_shapefix as sf
from sb3_shapefix.repros.toys import box, pixels

MIXED = spaces.Dict(pick=spaces.Discrete(4, start=2), speed=box(1, low=0, high=2))


@pytest.mark.parametrize("name", ["PPO", "A2C", "DQN", "MaskablePPO"])
@pytest.mark.parametrize("start", [0, 5])
def test_one_discrete_action_is_a_numpy_integer(name, start):
    model = small(name, Toy(None, spaces.Discrete(3, start=start)))
    assert {type(model.predict(np.zeros(3), deterministic=flag)[0]) for flag in (False, True)} == {np.int64}


def test_frozen_lake_takes_the_action():
    env = gym.make("FrozenLake-v1")
    assert env.step(small("DQN", "FrozenLake-v1").predict(env.reset(seed=0)[0])[0])[0] in (0, 1, 4)


def test_a_box_without_axes_stays_an_array():
    assert type(small("PPO", Toy(None, box())).predict(np.zeros(3))[0]) is np.ndarray


def test_actions_by_hand():
    model = small("PPO", Toy(None, MIXED))
    assert model.encode_action({"pick": 5, "speed": [1.5]}).tolist() == [0.5, 3]
    assert model.decode_action([0.5, 3]) == {"pick": 5, "speed": [1.5]}
    batch = model.decode_action(th.tensor([[-1.0, 0], [7, 1]], requires_grad=True))
    assert batch.tolist() == [{"pick": 2, "speed": [0]}, {"pick": 3, "speed": [2]}]
    assert model.encode_action(batch).tolist() == [[-1, 0], [1, 1]]


@pytest.mark.parametrize(
    ("name", "space"),
    [
        ("PPO", box(1, low=0, high=10, dtype=np.int64)),
        ("PPO", spaces.MultiBinary(3)),
        ("SAC", box(2, 2)),
        ("DQN", spaces.Discrete(3)),
        ("DQN", spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Discrete(2)])),
    ],
)
def test_the_policy_between_the_conversions_is_predict(name, space):
    env = Toy(spaces.Tuple([pixels(4, 5, 3), spaces.Discrete(3)]), space)
    model, observations = small(name, env), [env.reset(seed=seed)[0] for seed in range(3)]
    for given in observations[0], observations:
        chosen = model.policy.predict(model.encode_observation(given), deterministic=True)[0]
        action = model.decode_action(chosen)
        np.testing.assert_allclose(
            *map(model.encode_action, [action, model.predict(given, deterministic=True)[0]]), atol=1e-6
        )
        assert model.encode_action(action).shape == chosen.shape
        np.testing.assert_equal(model.decode_action(model.encode_action(action)), action)


@pytest.mark.parametrize(
    ("method", "value", "message"),
    [
        ("encode_observation", [1, 2], r"observation with shape \(2,\)"),
        ("encode_action", {"pick": 0, "speed": [1]}, r"action\['pick'\] with 0.* allows 2 to 5"),
        ("encode_action", [{"pick": 2, "speed": [99]}] * 2, r"99.* in action\['speed'\], which is outside"),
        ("decode_action", [0, 4], "allows 0 to 3"),
        ("decode_action", [np.nan, 0], "NaN"),
        ("decode_action", [0, 1, 2], r"shape \(3,\)"),
    ],
)
def test_bad_values_are_named(method, value, message):
    with pytest.raises(sf.InputError, match=rf"^{method}\(\) got .*{message}"):
        getattr(small("PPO", Toy(None, MIXED)), method)(value)
