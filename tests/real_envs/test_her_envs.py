"""Hindsight replay on third-party envs. Needs gymnasium-robotics and highway-env."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import VecNormalize

from sb3_shapefix import SAC, AdaptEnv, SubprocVecEnv, make_vec_env
from sb3_shapefix.errors import ShapefixWarning
from sb3_shapefix.her.describe import describe_relabelling
from sb3_shapefix.repros.goal_toys import learner
from sb3_shapefix.repros.scenario import OURS

pytest.importorskip("gymnasium_robotics")

pytestmark = pytest.mark.filterwarnings("error::sb3_shapefix.errors.ShapefixWarning")


def gaps(batch, key=""):
    """The distance between outcome and goal in each row."""
    return (batch.next_observations[f"achieved_goal{key}"] - batch.observations[f"desired_goal{key}"]).norm(dim=1)


def kitchen():
    return gym.make(
        "gymnasium_robotics:FrankaKitchen-v1", tasks_to_complete=["microwave", "kettle"], max_episode_steps=20
    )


@pytest.mark.parametrize("in_workers", [False, True])
def test_kitchen_trains_with_no_wrapper(in_workers):
    env = SubprocVecEnv([kitchen] * 2) if in_workers else kitchen()
    model = learner(OURS, env, SAC, learning_starts=10).learn(60)
    batch = model.replay_buffer.sample(200)
    env.close()
    assert model._n_updates > 0
    expected = (gaps(batch, "/microwave") < 0.3).float() + (gaps(batch, "/kettle") < 0.3).float()
    np.testing.assert_array_equal(batch.rewards[:, 0], expected)
    assert set(expected.tolist()) >= {0, 2}


def test_fetch_reach_under_vec_normalize():
    model = learner(OURS, VecNormalize(make_vec_env("FetchReach-v4", 2)), SAC, learning_starts=50).learn(220)
    batch = model.replay_buffer.sample(500)
    np.testing.assert_array_equal(batch.rewards[:, 0], -(gaps(batch) > 0.05).float())
    assert not batch.dones.any()


@pytest.mark.parametrize("reward_type", ["sparse", "dense"])
@pytest.mark.parametrize("continuing", [False, True])
def test_point_maze_ends_at_the_new_goal_if_it_is_episodic(continuing, reward_type):
    env = gym.make("PointMaze_UMaze-v3", continuing_task=continuing, reset_target=True, reward_type=reward_type)
    buffer = learner(OURS, env).learn(900).replay_buffer
    for _ in range(3):
        batch = buffer.sample(500)
        np.testing.assert_array_equal(batch.dones[:, 0], (gaps(batch) <= 0.45) & (not continuing))


def test_parking_is_told_about_its_crash_penalty():
    pytest.importorskip("highway_env")
    with pytest.warns(ShapefixWarning, match="disagree") as caught:
        learner(OURS, gym.make("parking-v0"), SAC, learning_starts=100, train_freq=50).learn(600)
    assert sum(warning.category is ShapefixWarning for warning in caught) == 1


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("FrankaKitchen-v1", {"max_episode_steps": 5}, "called one pair at a time"),
        ("FetchReach-v4", {}, "called once per batch"),
        ("PointMaze_UMaze-v3", {"continuing_task": False}, "ends: by compute_terminated"),
    ],
)
def test_descriptions(name, settings, words):
    lines, faults = describe_relabelling(AdaptEnv(gym.make(name, **settings)), seed=0)
    assert words in "\n".join(lines)
    assert not faults
