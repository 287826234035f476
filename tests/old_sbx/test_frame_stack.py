"""The fault behind the ``sbx-17`` repro. It was in SBX alone, so showing it takes an SBX from before its fix."""

import gymnasium as gym
import numpy as np
import pytest
import sbx
import stable_baselines3 as sb3
from gymnasium import spaces


class Menu(gym.Env):
    """Looks its reward up in a list, which takes a scalar action."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self):
        self.shapes = set()

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.shapes.add(np.shape(action))
        return np.zeros(1, np.float32), [0.0, 0.5, 1.0][action], False, False, {}


def train(library, env):
    library.PPO("MlpPolicy", gym.wrappers.FrameStack(env, 4), n_steps=8, batch_size=8, n_epochs=1, seed=0).learn(8)


def test_old_sbx_sends_one_action_per_frame():
    env = Menu()
    with pytest.raises(TypeError, match="scalar"):
        train(sbx, env)
    assert env.shapes == {(4,)}


def test_stable_baselines3_of_the_same_time_sends_a_scalar():
    env = Menu()
    train(sb3, env)
    assert env.shapes == {()}
