"""A warehouse robot with a list of orders, a mixed action and masks: trained, resumed, evaluated and exported."""

import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_shapefix import AdaptEnv, Agent, MaskablePPO, evaluate_policy, make_vec_env

AISLES, MAX_ORDERS, SHIFT = 3, 6, 10


class Warehouse(gym.Env):
    """
    At each step the robot drives down one aisle, and earns the value of the orders that wait there.

    One aisle is always blocked. The safe speed falls with the load, and any other speed costs time or goods.
    """

    def __init__(self):
        order = spaces.Dict(aisle=spaces.Discrete(AISLES), value=spaces.Box(0, 1, ()))
        self.observation_space = spaces.Dict(load=spaces.Box(0, 100, (1,)), orders=spaces.Sequence(order))
        self.action_space = spaces.Dict(aisle=spaces.Discrete(AISLES), speed=spaces.Box(0, 2, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.next_batch(), {}

    def next_batch(self):
        rng = self.np_random
        self.blocked, self.load = rng.integers(AISLES), rng.uniform(0, 100)
        self.orders = tuple(
            {"aisle": rng.integers(AISLES), "value": np.float32(rng.uniform(0.5, 1))}
            for _ in range(rng.integers(MAX_ORDERS + 1))
        )
        return {"load": np.float32([self.load]), "orders": self.orders}

    def action_masks(self):
        return {"aisle": np.arange(AISLES) != self.blocked}  # the speed is continuous, so it has no mask

    def step(self, action):
        assert self.action_space.contains(action) and action["aisle"] != self.blocked
        earned = sum(order["value"] for order in self.orders if order["aisle"] == action["aisle"])
        safe_speed = 1.8 - self.load / 60
        self.steps += 1
        return self.next_batch(), earned - abs(action["speed"][0] - safe_speed), False, self.steps == SHIFT, {}


def make_env():
    return AdaptEnv(Warehouse(), max_length=MAX_ORDERS)  # a network needs a bound on the list


def graph_inputs(observation, masks):
    """One array for each leaf, with a batch axis. A list comes padded, with its length."""
    orders = observation["orders"]
    padding = [0] * (MAX_ORDERS - len(orders))
    return {
        "observation/load": observation["load"][None],
        "observation/orders/items/aisle": np.int64([[order["aisle"] for order in orders] + padding]),
        "observation/orders/items/value": np.float32([[order["value"] for order in orders] + padding]),
        "observation/orders/items:length": np.int64([len(orders)]),
        "action_masks/aisle": masks["aisle"][None],
    }


with tempfile.TemporaryDirectory() as folder:
    checkpoint, graph = Path(folder, "robot.zip"), Path(folder, "robot.onnx")

    # Train. The checkpoint carries VecNormalize's statistics.
    venv = VecNormalize(make_vec_env(make_env, n_envs=8, seed=0), gamma=0.5)
    model = MaskablePPO(
        "MultiInputPolicy", venv, n_steps=64, batch_size=128, n_epochs=4, gamma=0.5, learning_rate=2e-3, seed=0
    )
    before, _ = evaluate_policy(model, make_vec_env(make_env, seed=100), n_eval_episodes=30)
    model.learn(8192).save(checkpoint)

    # Resume. An env with no VecNormalize gets one, with the saved statistics.
    model = MaskablePPO.load(checkpoint, make_vec_env(make_env, n_envs=8, seed=8))
    model.learn(8192, reset_num_timesteps=False).save(checkpoint)

    # Evaluate, with the env's masks and frozen statistics.
    after, _ = evaluate_policy(model, make_vec_env(make_env, seed=100), n_eval_episodes=30)
    print(f"Return of a shift: {before:.1f} before training, {after:.1f} after {model.num_timesteps} steps")

    # Export, and play one shift on the raw env with the agent and with ONNX Runtime.
    agent = Agent.load(checkpoint)
    agent.export(graph)
    session = onnxruntime.InferenceSession(str(graph))

env = Warehouse()
observation, _ = env.reset(seed=200)
agent.reset()
for _ in range(SHIFT):
    action = agent.act(observation, env.action_masks())
    aisle, speed = session.run(["action/aisle", "action/speed"], graph_inputs(observation, env.action_masks()))
    assert aisle[0] == action["aisle"] and np.allclose(speed[0], action["speed"], atol=1e-4)
    observation, *_ = env.step(action)
print(f"The last action was {action}")

assert after > 9 > before  # a robot that ignores the orders earns 7.5 at best
