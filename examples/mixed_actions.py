"""Nested observations in, a Dict of discrete and continuous actions out, with no wrapper."""

import gymnasium as gym
from gymnasium import spaces

from sb3_shapefix import PPO, make_vec_env


class Gearbox(gym.Env):
    """Choose the gear that the sign asks for, and press the pedal as hard as the road is steep."""

    def __init__(self):
        gears = spaces.Discrete(5, start=1)
        self.observation_space = spaces.Dict(road=spaces.Dict(sign=gears, slope=spaces.Box(0, 1, (1,))))
        self.action_space = spaces.Dict(gear=gears, pedal=spaces.Box(0, 100, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.road = {"sign": self.np_random.integers(1, 6), "slope": self.np_random.random(1)}
        return {"road": self.road}, {}

    def step(self, action):
        right_gear = action["gear"] == self.road["sign"]
        pedal_error = abs(action["pedal"][0] / 100 - self.road["slope"][0])
        return {"road": self.road}, right_gear - 2 * pedal_error, True, False, {}


model = PPO("MlpPolicy", make_vec_env(Gearbox, n_envs=8), n_steps=128, learning_rate=1e-3, seed=0).learn(20_000)

action, _ = model.predict({"road": {"sign": 4, "slope": [0.3]}}, deterministic=True)
print(action)
assert action["gear"] == 4 and abs(action["pedal"][0] - 30) < 10
