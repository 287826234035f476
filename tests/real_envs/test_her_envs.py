"""Hindsight replay on third-party envs. Needs gymnasium-robotics, highway-env and panda-gym."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import VecNormalize

from sb3_shapefix import SAC, AdaptEnv, SubprocVecEnv, make_vec_env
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


def test_relabelled_crashes_in_parking_carry_the_penalty():
    pytest.importorskip("highway_env")
    env = gym.make("parking-v0")
    batch = learner(OURS, env).learn(600).replay_buffer.sample(5000)
    goals = batch.next_observations["achieved_goal"].numpy(), batch.observations["desired_goal"].numpy()
    crashed = batch.dones[:, 0].numpy()
    assert crashed[1000:].sum() > 10
    np.testing.assert_allclose(batch.rewards[:, 0], env.unwrapped.compute_reward(*goals, {}) - 5 * crashed, atol=1e-4)


def test_old_steps_of_panda_reach_follow_its_dense_form():
    model = learner(OURS, gym.make("panda_gym:PandaReach-v3"), SAC).learn(300)
    assert set(model.replay_buffer.sample(500).rewards[:, 0].tolist()) == {-1, 0}
    model.set_env(gym.make("PandaReachDense-v3"))
    batch = model.replay_buffer.sample(500)
    np.testing.assert_allclose(batch.rewards[:, 0], -gaps(batch), atol=1e-5)


def test_the_live_goal_of_ant_maze_never_moves():
    env = gym.make("AntMaze_UMaze-v3", max_episode_steps=30)
    maze, model = env.unwrapped, learner(OURS, env).learn(45)

    def state():
        return maze.goal.tolist(), maze.ant_env.model.site_pos.tolist(), maze.np_random.bit_generator.state

    before = state()
    for _ in range(3):
        assert (gaps(model.replay_buffer.sample(100)) <= 0.45).any()
    assert state() == before


def test_a_reward_may_call_mujoco_and_leaves_the_simulation_alone():
    import mujoco

    class Simulating(gym.Wrapper):
        def compute_reward(self, achieved_goal, desired_goal, info):
            mujoco.mj_step(self.unwrapped.model, self.unwrapped.data)
            return self.unwrapped.compute_reward(achieved_goal, desired_goal, info)

    env = Simulating(gym.make("FetchReach-v4"))
    buffer = learner(OURS, env).learn(60).replay_buffer
    time, batch = env.unwrapped.data.time, buffer.sample(50)
    np.testing.assert_array_equal(batch.rewards[:, 0], -(gaps(batch) > 0.05).float())
    assert env.unwrapped.data.time == time


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("FetchReach-v4", {}),
        ("FetchPush-v4", {}),
        ("PointMaze_UMaze-v3", {}),
        ("FrankaKitchen-v1", {"tasks_to_complete": ["microwave", "kettle"]}),
    ],
)
def test_no_column_is_taken_for_a_copy_of_the_goal(name, settings):
    model = learner(OURS, gym.make(name, max_episode_steps=5, **settings), SAC)
    for _ in range(40):
        model.learn(5, reset_num_timesteps=False).replay_buffer.sample(8)
        assert not model.replay_buffer.relabeller.observation.slopes


def test_the_way_from_the_gripper_to_the_goal_is_relabelled():
    class WithOffset(gym.ObservationWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.observation_space = gym.spaces.Dict({**env.observation_space, "way": gym.spaces.Box(-9, 9, (3,))})

        def observation(self, observation):
            return {**observation, "way": np.float32(observation["desired_goal"] - observation["observation"][:3])}

    batch = learner(OURS, WithOffset(gym.make("FetchReach-v4"))).learn(100).replay_buffer.sample(200)
    shown = batch.observations
    np.testing.assert_allclose(shown["way"], shown["desired_goal"] - shown["observation"][:, :3], atol=1e-5)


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
