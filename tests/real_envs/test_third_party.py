"""Published envs that upstream refuses or mishandles, each used as its authors ship it."""

import gymnasium as gym
import highway_env
import minigrid
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from minigrid.wrappers import ImgObsWrapper
from popgym.envs import AutoencodeEasy, CountRecallEasy

import sb3_shapefix as ours
from sb3_shapefix.repros.scenario import OURS
from sb3_shapefix.repros.toys import small

gym.register_envs(highway_env)
gym.register_envs(minigrid)


class Strict(gym.Wrapper):
    def step(self, action):
        assert self.action_space.contains(action), action
        return super().step(action)


def blackjack():
    return gym.make("Blackjack-v1")


def two_cars():
    config = {
        "controlled_vehicles": 2,
        "vehicles_count": 3,
        "duration": 6,
        "observation": {"type": "MultiAgentObservation", "observation_config": {"type": "Kinematics"}},
        "action": {"type": "MultiAgentAction", "action_config": {"type": "DiscreteMetaAction"}},
    }
    return gym.make("highway-fast-v0", config=config)


def grid():
    return gym.make("MiniGrid-Empty-5x5-v0")


def grid_without_mission():
    return gym.wrappers.FilterObservation(grid(), ["image", "direction"])


def grid_image():
    return ImgObsWrapper(grid())


CASES = [
    (blackjack, "PPO", "Mlp"),
    (blackjack, "DQN", "Mlp"),
    (blackjack, "QRDQN", "MultiInput"),
    (two_cars, "PPO", "MultiInput"),
    (two_cars, "TRPO", "MultiInput"),
    (two_cars, "DQN", "MultiInput"),
    (grid, "PPO", "MultiInput"),
    (grid, "DQN", "MultiInput"),
    (grid_without_mission, "A2C", "MultiInput"),
    (grid_without_mission, "RecurrentPPO", "MultiInput"),
    (grid_image, "PPO", "Cnn"),
    (grid_image, "DQN", "Cnn"),
    (AutoencodeEasy, "RecurrentPPO", "Mlp"),
    (CountRecallEasy, "RecurrentPPO", "Mlp"),
]


@pytest.mark.parametrize(("make", "name", "policy"), CASES)
def test_trains_saves_and_plays(make, name, policy, tmp_path):
    model = small(OURS, name, ours.make_vec_env(lambda: Strict(make()), 2), policy)
    before = model.policy.parameters_to_vector()
    after = model.learn(32).policy.parameters_to_vector()
    assert np.isfinite(after).all() and (after != before).any()

    model.save(tmp_path / "model")
    loaded = getattr(ours, name).load(tmp_path / "model")
    env = Strict(make())
    observation, _ = env.reset(seed=0)
    action, _ = loaded.predict(observation, deterministic=True)
    np.testing.assert_equal(action, model.predict(observation, deterministic=True)[0])
    env.step(action)
    assert np.isfinite(ours.evaluate_policy(loaded, env, n_eval_episodes=1, warn=False)).all()


@pytest.mark.parametrize("make", dict.fromkeys(make for make, _, _ in CASES))
def test_check_env_finds_no_fault(make, capsys):
    ours.check_env(make(), episodes=1)
    assert "PPO" in capsys.readouterr().out


def test_blackjack_is_learnt():
    """Random play scores about -0.39, always sticking -0.18, and the best strategy -0.04."""
    env = ours.make_vec_env(blackjack, 8)
    model = ours.PPO("MlpPolicy", env, n_steps=128, batch_size=256, learning_rate=1e-3, seed=0).learn(30_000)
    assert ours.evaluate_policy(model, env, n_eval_episodes=5000)[0] > -0.12


@pytest.mark.parametrize("vec_env_cls", [ours.SubprocVecEnv, sb3.common.vec_env.SubprocVecEnv], ids=["ours", "theirs"])
def test_integer_rewards_of_taxi_keep_the_bootstrap(vec_env_cls):
    taxi = max(id for id in gym.registry if id.startswith("Taxi-"))
    env = vec_env_cls([lambda: gym.make(taxi, max_episode_steps=8)])
    try:
        model = small(OURS, "PPO", env, gamma=1.0)
        th.nn.init.zeros_(model.policy.value_net.weight)
        th.nn.init.constant_(model.policy.value_net.bias, 0.25)
        assert model.learn(8).rollout_buffer.rewards[-1, 0] in (-1 + 0.25, -10 + 0.25)
    finally:
        env.close()
