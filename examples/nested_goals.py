"""Hindsight replay on nested goals, with a compute_reward that takes one pair at a time."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_shapefix import DQN, HerReplayBuffer, evaluate_policy, make_vec_env


class Switchboard(gym.Env):
    """Flip one switch a step until both panels match the goal."""

    def __init__(self):
        panels = spaces.Dict(left=spaces.MultiBinary(3), right=spaces.MultiBinary(3))
        self.observation_space = spaces.Dict(observation=panels, achieved_goal=panels, desired_goal=panels)
        self.action_space = spaces.Discrete(6)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return 0.0 if all((achieved_goal[side] == desired_goal[side]).all() for side in ("left", "right")) else -1.0

    def observe(self):
        now, wanted = ({"left": row[:3], "right": row[3:]} for row in (self.switches, self.goal))
        return {"observation": now, "achieved_goal": now, "desired_goal": wanted}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.switches, self.goal = self.np_random.integers(0, 2, (2, 6), np.int8)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.switches[action] ^= 1
        self.steps += 1
        observation = self.observe()
        reward = self.compute_reward(observation["achieved_goal"], observation["desired_goal"], {})
        return observation, reward, reward == 0, self.steps == 10, {}


env = make_vec_env(Switchboard, n_envs=4, seed=0)
model = DQN(
    "MultiInputPolicy",
    env,
    replay_buffer_class=HerReplayBuffer,
    learning_rate=3e-3,
    batch_size=64,
    train_freq=1,
    target_update_interval=200,
    gamma=0.9,
    seed=0,
).learn(6_000)

mean_reward, _ = evaluate_policy(model, env, n_eval_episodes=40)
print(f"Mean reward: {mean_reward:.1f}. The best possible is about -2, and random flips get about -9.")
assert mean_reward > -4
