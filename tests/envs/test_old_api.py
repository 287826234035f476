"""Envs and wrappers that speak old gym's API, wholly or in part."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import Toy, small
from stable_baselines3.common.monitor import Monitor

import sb3_shapefix as sf
from sb3_shapefix.repros.toys import OldApi, box

forked = partial(sf.SubprocVecEnv, start_method="fork")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda make: make(),
        lambda make: Monitor(make()),
        lambda make: gym.wrappers.TimeLimit(make(), 99),
        sf.make_vec_env,
        lambda make: sf.make_vec_env(make, vec_env_cls=forked),
    ],
)
def test_old_api(wrap):
    class Ending(OldApi):
        def step(self, action):
            observation, reward, done, info = super().step(action)
            return (observation, reward, True, {}) if len(self.actions) == 7 else (observation, reward, done, info)

    buffer = small("DQN", wrap(Ending)).learn(8).replay_buffer
    assert buffer.dones[:8, 0].tolist() == [0, 0, 0, 0, 1, 0, 1, 0]
    assert buffer.timeouts[:8, 0].tolist() == [0, 0, 0, 0, 1, 0, 0, 0]


def test_half_of_the_old_api_under_wrappers():
    class Half(Toy):
        def reset(self, **kwargs):
            return super().reset(**kwargs)[0]

        def step(self, action):
            return *super().step(action)[:3], {}

    class Tenfold(gym.ObservationWrapper):
        def observation(self, observation):
            return 10 * observation

    class Unpacking(gym.Wrapper):
        def step(self, action):
            observation, reward, terminated, truncated, info = self.env.step(action)
            return observation, reward, terminated, truncated, info

    env = gym.wrappers.TimeLimit(Tenfold(half := Half(box(2), observe=lambda step: np.array([1, 9]))), 3)
    assert (small("DQN", env).learn(8).replay_buffer.observations[:8] == [10, 90]).all()
    assert env.env.env is half
    with pytest.raises(sf.EnvContractError, match=r"Half\.step\(\) returned four values, but a wrapper"):
        small("PPO", Unpacking(Half())).learn(8)


def test_a_users_wrappers_around_the_old_api_are_left_to_work():
    class OldWrapper(gym.Wrapper):
        def step(self, action):
            observation, reward, done, info = self.env.step(action)
            return observation, reward + 1, done, info

    class Bridge(gym.Wrapper):
        def reset(self, seed=None, options=None):
            return self.env.reset(), {}

        def step(self, action):
            observation, reward, done, info = self.env.step(action)
            return observation, reward + 1, False, done, info

    for wrapper in OldWrapper, Bridge:
        assert (small("DQN", wrapper(OldApi())).learn(8).replay_buffer.rewards[:8] == 1).all()


def test_the_old_api_is_seeded():
    class Noisy(OldApi):
        def _next(self):
            return self.np_random.random(3)

    assert len({sf.make_vec_env(Noisy, seed=seed).reset()[0, 0] for seed in (1, 1, 2)}) == 2


@pytest.mark.parametrize("info", [None, "", {}])
def test_any_info_that_upstream_ignores_in_reset(info):
    class Terse(Toy):
        def reset(self, **kwargs):
            return super().reset(**kwargs)[0], info

    for space in box(2), box(), spaces.Discrete(2), spaces.Dict(a=box(1)), spaces.Tuple([box(1), box(1)]):
        env = sf.AdaptEnv(Terse(space))
        assert env.observation_space.contains(env.reset()[0])
