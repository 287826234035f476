"""
Time upstream's hindsight buffer and ours, and write the results into docs/hindsight.md.

Run as ``python -m benchmarks.her [PATTERN]``. It takes about a minute and 2 GB of memory.
"""

import argparse
import re
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common import vec_env
from stable_baselines3.common.envs import BitFlippingEnv

import sb3_shapefix
from benchmarks.timing import machine, table_row, write_between

PAGE = Path(__file__).parents[1] / "docs" / "hindsight.md"
SIDES = (sb3.HerReplayBuffer, sb3_shapefix.HerReplayBuffer)
RECORDED = 200  # steps of each env, which are repeated to fill a buffer


class Reach(gym.Env):
    """FetchReach's shapes, episode length and methods, without its physics."""

    length = 50

    def __init__(self) -> None:
        sizes = {"observation": 10, "achieved_goal": 3, "desired_goal": 3}
        self.observation_space = spaces.Dict({key: spaces.Box(-np.inf, np.inf, (n,)) for key, n in sizes.items()})
        self.action_space = spaces.Box(-1, 1, (4,))

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return -(np.linalg.norm(achieved_goal - desired_goal, axis=-1) > 0.05).astype(np.float32)

    def compute_terminated(self, achieved_goal: Any, desired_goal: Any, info: Any) -> bool:
        return False

    def _observe(self) -> dict[str, np.ndarray]:
        return {"observation": self.state, "achieved_goal": self.state[:3], "desired_goal": self.goal}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Any:
        super().reset(seed=seed)
        self.t, self.state = 0, np.zeros(10, np.float32)
        self.goal = self.np_random.uniform(-0.15, 0.15, 3).astype(np.float32)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> Any:
        self.t, self.state = self.t + 1, self.state + 0.05 * np.resize(action, 10)
        pair = self.state[:3], self.goal, {}
        return (
            self._observe(),
            float(self.compute_reward(*pair)),
            self.compute_terminated(*pair),
            self.t == self.length,
            {},
        )


class ShortReach(Reach):
    length = 6


class EpisodicReach(Reach):
    def compute_terminated(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return np.linalg.norm(achieved_goal - desired_goal, axis=-1) <= 0.05


class PairEpisodicReach(Reach):
    """With a ``compute_terminated`` for one pair at a time, as PointMaze has."""

    def compute_terminated(self, achieved_goal: Any, desired_goal: Any, info: Any) -> bool:
        return bool(np.linalg.norm(achieved_goal - desired_goal) <= 0.05)


class PairReach(Reach):
    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> float:
        return -float(np.linalg.norm(achieved_goal - desired_goal) > 0.05)


class Case(NamedTuple):
    name: str
    make: Callable[[], gym.Env] = Reach
    size: int = 10_000
    n_envs: int = 1
    batch_size: int = 256
    venv: Callable[[list], vec_env.VecEnv] = vec_env.DummyVecEnv
    settings: dict[str, Any] = {}
    n_steps: int = 1


def _normalized(makers: list) -> vec_env.VecEnv:
    return vec_env.VecNormalize(vec_env.DummyVecEnv(makers))


BITS = partial(BitFlippingEnv, 15)
CASES = [
    Case("1e3 transitions, batch of 32", size=1000, batch_size=32),
    Case("1e4 transitions"),
    Case("1e5 transitions", size=100_000),
    Case("1e6 transitions", size=1_000_000),
    Case("batch of 4096", batch_size=4096),
    Case("64 envs", size=64 * RECORDED, n_envs=64),
    Case("compute_terminated for a batch, 8 envs", EpisodicReach, 16_000, 8),
    Case("compute_terminated for one pair, 8 envs", PairEpisodicReach, 16_000, 8),
    Case("VecNormalize", venv=_normalized),
    Case("VecNormalize, episodes of 6 steps", ShortReach, venv=_normalized),
    Case("SubprocVecEnv, 2 envs", n_envs=2, venv=vec_env.SubprocVecEnv),
    Case("n_steps=3, against upstream's one step", n_steps=3),
    Case("copy_info_dict", settings={"copy_info_dict": True}),
    Case("a RewardWrapper", lambda: gym.wrappers.TransformReward(Reach(), lambda reward: 10 * float(reward))),
    Case("15 bits", BITS),
    Case("4 bits, 16 envs", partial(BitFlippingEnv, 4), 16_000, 16),
    Case("10 bits as Discrete", partial(BitFlippingEnv, 10, discrete_obs_space=True)),
    Case("15 bits as 36x36 images", partial(BITS, image_obs_space=True)),
]


def record(venv: vec_env.VecEnv) -> list[tuple]:
    """The arguments of ``add`` for random steps, as an algorithm would pass them. The last step ends all episodes."""
    venv.seed(0)
    venv.action_space.seed(0)
    normalizer = vec_env.unwrap_vec_normalize(venv)
    if normalizer:
        normalizer.training = False
    steps: list[tuple] = []
    obs: Any = venv.reset()
    for _ in range(RECORDED):
        action = np.array([venv.action_space.sample() for _ in range(venv.num_envs)])
        after, reward, done, infos = venv.step(action)
        outcome = {key: after[key].copy() for key in obs}
        for index in np.flatnonzero(done):
            for key in obs:
                outcome[key][index] = infos[index]["terminal_observation"][key]
        steps.append((obs, outcome, action, reward, done, infos))
        obs = after
    for info, done in zip(steps[-1][5], steps[-1][4], strict=True):
        info["TimeLimit.truncated"] |= not done
    steps[-1][4][:] = True
    return steps


def build(side: type, case: Case, venv: vec_env.VecEnv) -> Any:
    buffer = side(case.size, venv.observation_space, venv.action_space, venv, "cpu", case.n_envs, **case.settings)
    buffer.n_steps = case.n_steps  # which upstream's does not read
    return buffer


def filled(side: type, case: Case, venv: vec_env.VecEnv, steps: list[tuple]) -> Any:
    """A full buffer. Adding millions of steps one by one would take minutes, so the first rows are repeated."""
    buffer = build(side, case, venv)
    add_all(buffer, steps)
    if case.size <= 20_000:
        while not buffer.full:
            add_all(buffer, steps)
        return buffer
    tables = [*buffer.observations.values(), *buffer.next_observations.values(), buffer.actions, buffer.rewards]
    for table in [*tables, buffer.dones, buffer.timeouts, buffer.ep_length, buffer.ep_start]:
        table.reshape(-1, RECORDED, *table.shape[1:])[1:] = table[:RECORDED]
    buffer.ep_start += np.arange(buffer.buffer_size)[:, None] // RECORDED * RECORDED
    buffer.pos, buffer.full, buffer._current_ep_start[:] = 0, True, 0
    return buffer


def add_all(buffer: Any, steps: list[tuple]) -> None:
    venv = buffer.env.unwrapped
    for step in steps:
        venv.buf_infos = step[-1]  # a DummyVecEnv still holds the step's infos when they are stored
        buffer.add(*step)


def microseconds(*jobs: Callable[[], Any], seconds: float = 0.03, turns: int = 9) -> list[float]:
    """The median time of a call of each job. They take turns, so that a slow spell of the machine hits them all."""

    def turn(job: Callable[[], Any]) -> float:
        start, calls = time.perf_counter(), 0
        while not calls or time.perf_counter() < start + seconds:
            job()
            calls += 1
        return (time.perf_counter() - start) / calls * 1e6

    return [statistics.median(times) for times in zip(*([*map(turn, jobs)] for _ in range(turns)), strict=True)]


def _pair(upstream: float, ours: float) -> list[str]:
    return [f"{upstream:,.0f}", f"{ours:,.0f}" if ours >= 10 else f"{ours:.1f}", f"{upstream / ours:.1f}x"]


def compare(case: Case) -> str:
    venv = case.venv([case.make] * case.n_envs)
    steps, normalizer = record(venv), vec_env.unwrap_vec_normalize(venv)
    buffers = [filled(side, case, venv, steps) for side in SIDES]
    sampling = microseconds(*(partial(buffer.sample, case.batch_size, normalizer) for buffer in buffers))
    adding = [total / RECORDED for total in microseconds(*(partial(add_all, buffer, steps) for buffer in buffers))]
    venv.close()
    return table_row([case.name, *_pair(*sampling), *_pair(*adding)])


def other_figures() -> Iterator[str]:
    venv = vec_env.DummyVecEnv([Reach])
    steps = record(venv)

    def start(side: type) -> None:  # up to the first sample, so that nothing that is put off goes uncounted
        buffer = build(side, Case("", size=1_000_000), venv)
        add_all(buffer, steps[:50])
        buffer.sample(256)

    upstream, ours = microseconds(*(partial(start, side) for side in SIDES), turns=3)
    yield (
        f"- Start-up at 1e6 transitions, with one episode and the first sample: {upstream / 1e3:,.0f} ms upstream, "
        f"{ours / 1e3:.1f} ms here ({upstream / ours:.0f}x)."
    )
    buffers = [filled(SIDES[1], Case("", size=size), venv, steps) for size in (100_000, 10_000_000)]
    small, large = microseconds(*(partial(buffer.sample, 256) for buffer in buffers))
    yield f"- `sample(256)` takes {small:.0f} us at 1e5 transitions and {large:.0f} us at 1e7 ({large / small:.2f}x)."
    del buffers
    for name, kind in {"DummyVecEnv": vec_env.DummyVecEnv, "SubprocVecEnv": vec_env.SubprocVecEnv}.items():
        venv = kind([PairReach])
        (total,) = microseconds(partial(filled(SIDES[1], Case(""), venv, steps).sample, 256))
        venv.close()
        yield (
            f"- With a `compute_reward` for one pair at a time under {name}, `sample(256)` takes {total:,.0f} us, "
            f"or {total / 204:.1f} us for each of its 204 relabelled rows."
        )
    (alone,) = microseconds(partial(PairReach().compute_reward, *np.eye(3, dtype=np.float32)[:2], {}))
    yield f"- That function itself takes {alone:.1f} us a call."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", help="run only the cases that match, and leave the docs as they are")
    pattern = parser.parse_args().pattern
    th.set_num_threads(1)  # with more, upstream's copies of images stall whenever a core is busy
    header = ["Case", "`sample` upstream, us", "Here", "Gain", "`add` upstream, us", "Here", "Gain"]
    lines = [table_row(header), table_row(["---", *["--:"] * 6])]
    print(*lines, sep="\n")
    for case in CASES:
        if re.search(pattern or "", case.name):
            lines.append(compare(case))
            print(lines[-1], flush=True)
    if pattern is None:
        figures = ["", *other_figures(), "", f"Measured on {machine('stable-baselines3', 'torch', 'numpy')}."]
        print(*figures, sep="\n")
        write_between(PAGE, "benchmarks.her", "\n".join(lines + figures))


if __name__ == "__main__":
    main()
