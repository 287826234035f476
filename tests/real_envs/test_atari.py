"""Atari games through ``make_atari_env``. Needs ale-py and OpenCV."""

import ale_py
import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_shapefix.repros.scenario import OURS, UPSTREAM

gym.register_envs(ale_py)


def test_pong_trains_to_upstreams_weights():
    def weights(library):
        env = VecFrameStack(library.make_atari_env("PongNoFrameskip-v4", 2, seed=0), 4)
        model = library.PPO("CnnPolicy", env, n_steps=16, batch_size=32, n_epochs=2, seed=0).learn(32)
        return model.policy.parameters_to_vector()

    np.testing.assert_allclose(weights(OURS), weights(UPSTREAM), atol=1e-4)  # a CNN amplifies rounding
