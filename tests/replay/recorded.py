"""An env that records what it does, so that samples can be held against it."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces

from sb3_shapefix.repros.toys import box

WIDE = 40  # enough categories to be stored sparsely
SPACES = {
    "box": box(2, low=-99, high=99),
    "blind": box(2, low=-99, high=99),
    "integers": box(2, low=-99, high=99, dtype=np.int64),
    "dict": spaces.Dict(position=box(2, low=-99, high=99)),
    "tuple": spaces.Tuple([box(2, low=-99, high=99), spaces.Discrete(WIDE, start=1)]),
}


@dataclass
class Step:
    frames: list  # all observations of its episode, encoded
    index: int
    reward: float
    terminated: bool
    following: "Step | None" = None
    stored: bool = False


class Recorded(gym.Env):
    """Enters each step in ``log`` under its action, which is a random float. ``blind`` always shows the same."""

    action_space = box(1)

    def __init__(self, kind, log, seed, longest=6):
        self.kind, self.log, self.longest, self.rng = kind, log, longest, np.random.default_rng(seed)
        self.observation_space = SPACES[kind]

    def observe(self, scale=1):
        values = (self.rng.integers(-3, 4, 2) * scale * (self.kind != "blind")).astype(np.float32)
        category = int(self.rng.integers(WIDE))
        encoded = {"dict": {"position": values}, "tuple": {"#0": values, "#1:onehot": np.eye(WIDE)[category]}}
        self.frames.append(encoded.get(self.kind, {None: values}))
        return {"dict": {"position": values}, "tuple": (values, category + 1)}.get(self.kind, values)

    def reset(self, *, seed=None, options=None):
        self.frames, self.last, self.length = [], None, self.rng.integers(1, self.longest + 1)
        return self.observe(), {}

    def step(self, action):
        ends = len(self.frames) >= self.length
        step = Step(self.frames, len(self.frames) - 1, self.rng.normal(), bool(ends and self.rng.random() < 0.5))
        if self.last is not None:
            self.last.following = step
        self.log[key_of(action)] = self.last = step
        # The last observation is an outlier, which VecNormalize clips.
        return self.observe(30 if ends else 1), step.reward, step.terminated, ends and not step.terminated, {}


def key_of(action):
    return round(float(action[0]) * 1e6)


def step_of(log, action):
    return next(log[key] for key in key_of(action) + np.array([0, 1, -1]) if key in log)


def stacked(frames, index, n_stack):
    def frame(key, at):
        return frames[at][key] if at >= 0 else 0 * frames[0][key]

    return {key: np.concatenate([frame(key, at) for at in range(index - n_stack + 1, index + 1)]) for key in frames[0]}


def arrays(sample):
    """Every array of a sample, by name."""
    found = {}
    for name, field in sample._asdict().items():
        for key, value in field.items() if isinstance(field, dict) else [(None, field)]:
            found[name, key] = value.numpy() if isinstance(value, th.Tensor) else value
    return found
