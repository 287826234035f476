"""MiniGrid, whose mission is a custom space of strings, as ``gym.make`` returns it."""

import gymnasium as gym
import minigrid
import pytest
import torch as th

import sb3_shapefix as sf
from sb3_shapefix.repros.scenario import OURS
from sb3_shapefix.repros.toys import small

gym.register_envs(minigrid)


@pytest.mark.parametrize(
    ("name", "env_id"),
    [("RecurrentPPO", "MiniGrid-Fetch-5x5-N2-v0"), ("DQN", "MiniGrid-GoToDoor-5x5-v0"), ("A2C", "BabyAI-BossLevel-v0")],
)
def test_it_trains_saves_and_reads_its_mission(name, env_id, tmp_path):
    env = gym.make(env_id)
    model = small(OURS, name, env)
    embeddings = [module.weight for module in model.policy.modules() if isinstance(module, th.nn.Embedding)]
    before = embeddings[0].detach().clone()
    model.learn(64).save(tmp_path / "model")
    assert not th.equal(embeddings[0], before)
    loaded, (observation, _) = type(model).load(tmp_path / "model", gym.make(env_id)), env.reset(seed=0)
    assert loaded.predict(observation, deterministic=True)[0] == model.predict(observation, deterministic=True)[0]


def test_ppo_finds_the_goal():
    venv = sf.make_vec_env("MiniGrid-Empty-5x5-v0", 8, seed=0)
    model = sf.PPO("MultiInputPolicy", venv, n_steps=64, n_epochs=4, learning_rate=1e-3, seed=0).learn(8000)
    assert sf.evaluate_policy(model, venv, deterministic=False)[0] > 0.8
