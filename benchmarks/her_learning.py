"""
Train with upstream's hindsight buffer and with ours, and write the results into docs/hindsight.md.

Run as ``python -m benchmarks.her_learning [TASK]``. It needs gymnasium-robotics, and uses one thread.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import gymnasium_robotics
import numpy as np
import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

import sb3_shapefix
from benchmarks.timing import machine, table_row, write_between

PAGE = Path(__file__).parents[1] / "docs" / "hindsight.md"
SEEDS = (0, 1, 2)
EPISODES = 100
BUFFERS = {"upstream": sb3.HerReplayBuffer, "sb3_shapefix": sb3_shapefix.HerReplayBuffer}

gym.register_envs(gymnasium_robotics)


def success_rate(model: Any, env: VecEnv) -> float:
    """Of the deterministic policy, over the same number of episodes from each env."""
    outcomes: list[list[bool]] = [[] for _ in range(env.num_envs)]
    quota = EPISODES // env.num_envs
    observation = env.reset()
    while min(map(len, outcomes)) < quota:
        observation, _, dones, infos = env.step(model.predict(observation, deterministic=True)[0])
        for index in np.flatnonzero(dones):
            outcomes[index].append(infos[index].get("is_success", infos[index].get("success")))
    return float(np.mean([found[:quota] for found in outcomes]))


def bit_flipping(buffer: type, seed: int) -> tuple[float, float | None]:
    env = make_vec_env(lambda: BitFlippingEnv(n_bits=15), 4, seed)
    model = sb3.DQN(
        "MultiInputPolicy",
        env,
        replay_buffer_class=buffer,
        buffer_size=100_000,
        learning_rate=2e-3,
        batch_size=128,
        gamma=0.95,
        train_freq=1,
        target_update_interval=400,
        exploration_final_eps=0.02,
        seed=seed,
    )
    return success_rate(model.learn(12_000), env), None


def point_maze(buffer: type, seed: int) -> tuple[float, float | None]:
    env = make_vec_env(lambda: gym.make("PointMaze_UMaze-v3", continuing_task=False), 10, seed)
    model = sb3.SAC(
        "MultiInputPolicy",
        env,
        replay_buffer_class=buffer,
        buffer_size=100_000,
        learning_starts=3000,
        learning_rate=1e-3,
        gamma=0.98,
        tau=0.02,
        ent_coef="auto_0.01",
        policy_kwargs={"net_arch": [64, 64]},
        seed=seed,
    ).learn(50_000)
    batch = model.replay_buffer.sample(4096)
    with th.no_grad():
        values = th.cat(model.critic(batch.observations, batch.actions), dim=1).min(dim=1).values
    return success_rate(model, env), float(values.quantile(0.99))


def fetch_reach(buffer: type, seed: int) -> tuple[float, float | None]:
    env = VecNormalize(sb3_shapefix.make_vec_env("FetchReach-v4", seed=seed))
    model = sb3_shapefix.SAC(
        "MultiInputPolicy",
        env,
        replay_buffer_class=buffer,
        learning_starts=1000,
        learning_rate=1e-3,
        gamma=0.95,
        policy_kwargs={"net_arch": [64, 64]},
        seed=seed,
    ).learn(20_000)
    env.training = False
    return success_rate(model, env), None


Task = Callable[[type, int], tuple[float, float | None]]

# For each task: its title, how it is run, and with which buffers and seeds.
TASKS: dict[str, tuple[str, Task, list[str], tuple[int, ...]]] = {
    "bits": ("15 bits, DQN, 12,000 steps", bit_flipping, [*BUFFERS], SEEDS),
    "maze": ("Episodic PointMaze, SAC, 50,000 steps", point_maze, [*BUFFERS], SEEDS),
    "fetch": ("FetchReach, SAC, RL Zoo's settings", fetch_reach, ["sb3_shapefix"], SEEDS[:1]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", nargs="?", choices=[*TASKS], help="run only this one, and leave the docs as they are")
    only = parser.parse_args().task
    th.set_num_threads(1)
    table = [
        table_row(["Task", "Buffer", "Success by seed", "Mean", "99th percentile of Q by seed"]),
        table_row(["---", "---", "--:", "--:", "--:"]),
    ]
    print(*table, sep="\n")
    for title, task, buffers, seeds in [TASKS[only]] if only else TASKS.values():
        for name in buffers:
            rates, values = zip(*(task(BUFFERS[name], seed) for seed in seeds), strict=True)
            by_seed = ", ".join(f"{rate:.0%}" for rate in rates)
            q = ", ".join(f"{value:.2f}" for value in values if value is not None)
            table.append(table_row([title, name, by_seed, f"{np.mean(rates):.0%}", q]))
            print(table[-1], flush=True)
    if not only:
        note = f"Measured on {machine('stable-baselines3', 'gymnasium-robotics', 'torch')}."
        write_between(PAGE, "benchmarks.her_learning", "\n".join([*table, "", note]))


if __name__ == "__main__":
    main()
