"""
Train upstream's classes and ours with the same settings and seeds, and plot both into docs/curves.png.

Run as ``python -m benchmarks.curves``. It needs matplotlib. The runs take turns, each on one thread.
"""

import argparse
import copy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch as th
from matplotlib.figure import Figure
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.cells import ZOO_HER, NoVelocity, fetch_reach
from benchmarks.timing import machine, table_row, write_between
from sb3_shapefix.repros.scenario import OURS, UPSTREAM, Library

DOCS = Path(__file__).parents[1] / "docs"
SEEDS = (0, 1, 2)
LIBRARIES = {"upstream": UPSTREAM, "sb3_shapefix": OURS}
STYLES = {"upstream": {"color": "#d55e00"}, "sb3_shapefix": {"color": "#0072b2", "linestyle": "--"}}
WINDOW = 20  # episodes in a point of a curve
MIN_STEPS = 200  # between two points
STEPS, SECONDS, RETURN = range(3)  # the columns of a curve


def cartpole(library: Library, seed: int) -> Any:
    """RL Zoo's settings for CartPoleNoVel-v1."""
    env = library.make_vec_env(NoVelocity, 8, seed)
    return library.RecurrentPPO(
        "MlpLstmPolicy",
        VecNormalize(env, gamma=0.98),
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        learning_rate=lambda remaining: 1e-3 * remaining,
        clip_range=lambda remaining: 0.2 * remaining,
        policy_kwargs={"lstm_hidden_size": 64, "net_arch": [64], "activation_fn": th.nn.ReLU, "ortho_init": False},
        seed=seed,
        device="cpu",
    )


def pendulum(library: Library, seed: int) -> Any:
    """RL Zoo's settings for Pendulum-v1."""
    return library.PPO(
        "MlpPolicy",
        library.make_vec_env("Pendulum-v1", 4, seed),
        n_steps=1024,
        gamma=0.9,
        learning_rate=1e-3,
        use_sde=True,
        sde_sample_freq=4,
        seed=seed,
        device="cpu",
    )


def reach(library: Library, seed: int) -> Any:
    """RL Zoo's settings for FetchReach."""
    return library.SAC(
        "MultiInputPolicy",
        VecNormalize(library.make_vec_env(fetch_reach, seed=seed)),
        replay_buffer_class=library.HerReplayBuffer,
        learning_starts=1000,
        seed=seed,
        device="cpu",
        **copy.deepcopy(ZOO_HER),
    )


class Task(NamedTuple):
    title: str
    make: Callable[[Library, int], Any]
    steps: int
    quick_steps: int


TASKS = (
    Task("RecurrentPPO, CartPole without velocities", cartpole, 40_960, 1024),
    Task("PPO, Pendulum", pendulum, 81_920, 8192),
    Task("SAC with HER, FetchReach", reach, 12_000, 1200),
)


class _Recorder(BaseCallback):
    """After each rollout, notes the steps, the seconds and the mean return of the latest training episodes."""

    def _on_training_start(self) -> None:
        self.points: list[tuple[float, float, float]] = []
        self.start = time.perf_counter()

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        if self.num_timesteps < (self.points[-1][STEPS] if self.points else 0) + MIN_STEPS:
            return
        returns = [episode["r"] for episode in self.model.ep_info_buffer][-WINDOW:]
        self.points.append((self.num_timesteps, time.perf_counter() - self.start, np.mean(returns)))


def measure(task: Task, steps: int) -> dict[str, np.ndarray]:
    """For each library, an array of shape (seeds, rollouts, columns)."""
    curves: dict[str, list[Any]] = {name: [] for name in LIBRARIES}
    for seed in SEEDS:
        for name, library in LIBRARIES.items():
            task.make(library, seed).learn(steps, recorder := _Recorder())
            curves[name].append(recorder.points)
            _, seconds, score = recorder.points[-1]
            print(f"{task.title}, seed {seed}, {name}: return {score:.0f} after {seconds:.1f} s", flush=True)
    return {name: np.array(runs) for name, runs in curves.items()}


def plot(results: dict[str, dict[str, np.ndarray]], path: Path) -> None:
    figure = Figure(figsize=(10, 3.4 * len(results)), layout="constrained")
    for row, (title, curves) in zip(figure.subfigures(len(results)), results.items(), strict=True):
        row.suptitle(title)
        by_steps, by_time = row.subplots(1, 2, sharey=True)
        for axes, column, label in (by_steps, STEPS, "Steps"), (by_time, SECONDS, "Wall time (s)"):
            for name, runs in curves.items():
                x, returns = runs[..., column].mean(0), runs[..., RETURN]
                axes.plot(x, returns.mean(0), label=name, **STYLES[name])
                axes.fill_between(x, returns.min(0), returns.max(0), color=STYLES[name]["color"], alpha=0.15, lw=0)
            axes.set(xlabel=label, xlim=(0, None))
            axes.grid(alpha=0.3)
        by_steps.set_ylabel(f"Return, last {WINDOW} episodes")
        by_steps.legend(loc="upper left")
    figure.savefig(path, dpi=100)


def table(results: dict[str, dict[str, np.ndarray]]) -> str:
    rows = [["Task", "Steps", "Library", "Final return of each seed", "Mean seconds"], ["---"] * 5]
    for title, curves in results.items():
        for name, runs in curves.items():
            last = runs[:, -1]
            returns = ", ".join(f"{score:.0f}" for score in last[:, RETURN])
            rows.append([title, f"{last[0, STEPS]:,.0f}", name, returns, f"{last[:, SECONDS].mean():.1f}"])
    return "\n".join(map(table_row, rows)) + f"\n\n{machine('stable-baselines3', 'torch')}; one thread."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", type=Path, metavar="PNG", help="train for a few steps, and plot there, not in docs/")
    quick = parser.parse_args().quick
    th.set_num_threads(1)
    results = {task.title: measure(task, task.quick_steps if quick else task.steps) for task in TASKS}
    plot(results, quick or DOCS / "curves.png")
    print(text := table(results))
    if not quick:
        write_between(DOCS / "evidence.md", "curves", f"![Learning curves](curves.png)\n\n{text}")


if __name__ == "__main__":
    main()
