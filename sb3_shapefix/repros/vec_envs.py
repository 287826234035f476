"""Vectorised envs: attributes, masks, worker processes, and Gymnasium's own vector envs."""

import multiprocessing

import gymnasium as gym
import numpy as np

from sb3_shapefix.repros.scenario import Library, judge, scenario
from sb3_shapefix.repros.toys import Toy, box, small


@scenario(
    "set-attr",
    title='make_vec_env(...).set_attr("length", 2)',
    upstream="It lands on the Monitor, and the env keeps its old value",
    ours="It reaches the layer that has the attribute",
    symptom="wrong: the env has length 5",
    report="sb3#1573",
)
def set_attr(library: Library) -> str:
    venv = library.make_vec_env(Toy)
    venv.set_attr("length", 2)
    length = venv.envs[0].unwrapped.length
    return judge(length == 2, f"the env has length {length}")


@scenario(
    "mask-attribute",
    title="MaskablePPO on an env whose action_masks is an array",
    upstream="'numpy.ndarray' object is not callable",
    ours="The array is the mask",
    symptom="not callable",
)
def mask_attribute(library: Library) -> str:
    env = Toy()
    vars(env)["action_masks"] = np.array([False, True])
    small(library, "MaskablePPO", env).learn(16)
    return judge(all(env.actions), f"the env got the actions {np.unique(env.actions)}")


class _CountsCrashes(Toy):
    def step(self, action: object) -> tuple:
        observation, reward, _, ended, info = super().step(action)
        return observation, reward, 2 * ended, False, info


@scenario(
    "subproc-end-flags",
    title="step returns 2 as terminated, in a SubprocVecEnv",
    upstream="done stays 2, so the value after the end counts with the weight -1",
    ours="done is True, as in DummyVecEnv",
    symptom="wrong: done is stored as 2",
)
def subproc_end_flags(library: Library) -> str:
    venv = library.SubprocVecEnv([_CountsCrashes], multiprocessing.get_all_start_methods()[0])
    try:
        stored = small(library, "DQN", venv).learn(8).replay_buffer.dones.max()
    finally:
        venv.close()
    return judge(stored == 1, f"done is stored as {stored:.0f}")


@scenario(
    "gymnasium-vector-env",
    title="A Gymnasium VectorEnv as the env",
    upstream="Not supported: it takes only its own VecEnv",
    ours="Trains, and stores no reset step",
    symptom="^error",
    report="sb3#1745",
)
def gymnasium_vector_env(library: Library) -> str:
    env = gym.vector.SyncVectorEnv([lambda: Toy(box(1, high=9), length=3, observe=lambda step: np.full(1, step))] * 2)
    buffer = small(library, "DQN", env).learn(16).replay_buffer
    steps = buffer.next_observations[:6, 0, 0]
    return judge(steps.tolist() == [1, 2, 3] * 2, f"the stored steps lead to {steps}")
