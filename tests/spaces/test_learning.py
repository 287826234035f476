"""The right part of the observation drives the right part of the action."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from helpers import Toy, small

import sb3_shapefix as sf
from sb3_shapefix.repros.toys import box

CUES = spaces.Dict(left=spaces.Tuple([spaces.Discrete(3, start=1), box(1)]), right=spaces.Dict(cue=spaces.Discrete(2)))
ON_POLICY = {"n_steps": 64, "batch_size": 128, "n_epochs": 5, "learning_rate": 5e-3, "gamma": 0.0}
OFF_POLICY = {"learning_starts": 200, "buffer_size": 9999, "batch_size": 64, "train_freq": 1, "gamma": 0.0}
NETWORK = {"net_arch": [32]}


def mean_score(model, env, **kwargs):
    scores = []
    for seed in range(60):
        observation, _ = env.reset(seed=seed)
        action, _ = model.predict(observation, episode_start=np.ones(1, bool), deterministic=True, **kwargs)
        scores.append(env.step(action)[1])
    return np.mean(scores)


@pytest.mark.parametrize("name", ["PPO", "RecurrentPPO"])
def test_each_cell_learns_its_own_target(name):
    target = np.array([[0.6, -0.6], [0.2, -0.2]])
    make = partial(Toy, box(1), box(2, 2, low=-3, high=3), reward=lambda _, action: -np.square(action - target).sum())
    model = small(name, sf.make_vec_env(make, 4), **ON_POLICY).learn(6000)
    np.testing.assert_allclose(model.predict(np.zeros(1), deterministic=True)[0], target, atol=0.15)


def discrete_errors(observation, action):
    gear, (switch,) = action["gear"], action["panel"]
    return int(gear != observation["left"][0] + 4) + int(switch[0] != observation["right"]["cue"])


def throttle_error(observation, action):
    return abs(action["throttle"][0] - (15 + 4 * observation["left"][1][0])) / 4


GEARS = {"gear": spaces.Discrete(3, start=5), "panel": spaces.Tuple([spaces.MultiBinary(1)])}
THROTTLE = {"throttle": box(1, low=10, high=20)}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("PPO", ON_POLICY),
        ("RecurrentPPO", ON_POLICY),
        ("A2C", {"learning_rate": 5e-3, "gamma": 0.0, "normalize_advantage": True}),
        ("TRPO", {"n_steps": 64, "batch_size": 256, "gamma": 0.0, "cg_max_steps": 10, "target_kl": 0.05}),
    ],
)
def test_mixed_actions(name, settings):
    def reward(observation, action):
        return -discrete_errors(observation, action) - throttle_error(observation, action)

    make = partial(Toy, CUES, spaces.Dict({**GEARS, **THROTTLE}), length=1000, reward=reward)
    model = small(name, sf.make_vec_env(make, 4), policy_kwargs=NETWORK, **settings).learn(8000)
    assert mean_score(model, make()) > -0.15  # the best constant action scores -1.67


def test_box_tree():
    def reward(observation, action):
        return -throttle_error(observation, action) - abs(action["notch"] - observation["left"][0])

    actions = spaces.Dict({**THROTTLE, "notch": box(low=1, high=3, dtype=np.int64)})
    make = partial(Toy, CUES, actions, reward=reward)
    model = small(
        "SAC", sf.make_vec_env(make, 4), policy_kwargs=NETWORK, learning_rate=1e-2, ent_coef=0.02, **OFF_POLICY
    )
    assert mean_score(model.learn(3000), make()) > -0.2  # the best constant action scores -1.17


def test_discrete_tree():
    make = partial(Toy, CUES, spaces.Dict(GEARS), reward=lambda *step: -discrete_errors(*step))
    model = small("DQN", sf.make_vec_env(make, 4), policy_kwargs=NETWORK, learning_rate=1e-2, **OFF_POLICY)
    assert mean_score(model.learn(1600), make()) == 0


@pytest.mark.parametrize("flat", [False, True])
def test_masked_actions_are_never_taken(flat):
    class Masked(Toy):
        def action_masks(self):
            gears = np.arange(3) != self.shown["left"][0] % 3  # never the right gear
            return np.append(gears, [1, 1]) if flat else {"panel": ([[1, 1]],), "gear": gears}

        def step(self, action):
            assert action["gear"] - 5 != self.shown["left"][0] % 3
            return super().step(action)

    make = partial(Masked, CUES, spaces.Dict(GEARS), reward=lambda *step: -discrete_errors(*step))
    model = small("MaskablePPO", sf.make_vec_env(make, 4), policy_kwargs=NETWORK, **ON_POLICY)
    env = make()
    for seed in range(30):
        observation, _ = env.reset(seed=seed)
        env.step(model.predict(observation, action_masks=env.action_masks())[0])
    assert sf.evaluate_maskable_policy(model.learn(2000), env, warn=False) == (0, 0)
