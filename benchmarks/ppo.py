"""
Time PPO and RecurrentPPO beside upstream and, if it is installed, SBX.

    python -m benchmarks.ppo                 # the whole grid; rewrites docs/performance.md
    python -m benchmarks.ppo "^PPO.*8 envs"  # the cells that match; only prints
"""

import argparse
import copy
import importlib
import re
import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import EveryNTimesteps, StopTrainingOnMaxEpisodes
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from benchmarks.timing import Job, Result, compare, machine, table_row, write_between
from sb3_shapefix.repros.scenario import OURS, UPSTREAM

DOCS = Path(__file__).parents[1] / "docs"


class Synthetic(gym.Env):
    """Cycles through a few random observations, in episodes of a fixed length."""

    def __init__(self, observation_space: spaces.Space, length: int) -> None:
        self.observation_space, self.action_space, self.length = observation_space, spaces.Discrete(4), length
        observation_space.seed(0)
        self.observations = [observation_space.sample() for _ in range(16)]

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Any:
        self.t = 0
        return self.observations[0], {}

    def step(self, action: Any) -> Any:
        self.t += 1
        return self.observations[self.t % 16], float(action == self.t % 4), False, self.t == self.length, {}


class NoVelocity(gym.ObservationWrapper):
    """CartPole without its velocities, as RL Zoo trains RecurrentPPO on it."""

    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1"))

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation * np.array([1, 0, 1, 0], np.float32)


def vector(size: int) -> spaces.Box:
    return spaces.Box(-1, 1, (size,), np.float32)


DICT = partial(Synthetic, spaces.Dict(arm=vector(6), goal=vector(3), hand=vector(4)), 50)
NESTED = partial(Synthetic, spaces.Tuple([vector(6), spaces.Dict(goal=vector(3), hand=vector(4))]), 50)
SHORT, LONG = (partial(Synthetic, vector(8), length) for length in (4, 1000))
IMAGES = partial(Synthetic, spaces.Box(0, 255, (4, 84, 84), np.uint8), 50)

ZOO = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8, "learning_rate": 1e-3}
ZOO_SDE = {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4}
ZOO_LSTM = {"policy_kwargs": {"lstm_hidden_size": 64, "net_arch": [64], "activation_fn": nn.ReLU, "ortho_init": False}}
GELU = {"policy_kwargs": {"activation_fn": nn.GELU}}


@dataclass(frozen=True)
class Cell:
    """
    One row of the table.

    :param steps: The least number of steps in a turn, which always has whole rollouts
    :param headline: Whether it counts in the geometric means
    :param our_env: The same data in a space that upstream refuses
    :param upstream_vec_env: Whether this package, too, gets upstream's VecEnv
    :param predict: The value of ``deterministic`` to time ``predict`` with, or None to time ``learn``
    """

    algorithm: str
    title: str
    env: str | Callable[[], gym.Env] = "CartPole-v1"
    n_envs: int = 1
    settings: dict[str, Any] = field(default_factory=dict)
    policy: str = "Mlp"
    steps: int = 1
    headline: bool = False
    sbx: bool = False
    normalize: bool = False
    callback: bool = False
    our_env: Callable[[], gym.Env] | None = None
    upstream_vec_env: bool = False
    predict: bool | None = None

    @property
    def name(self) -> str:
        return f"{self.algorithm}, {self.title}" + (f", {self.n_envs} envs" if self.n_envs > 1 else "")


ppo, lstm = partial(Cell, "PPO"), partial(Cell, "RecurrentPPO", steps=256)
GRID = [
    *(ppo("CartPole", n_envs=n, headline=True, sbx=True) for n in (1, 8)),
    ppo("CartPole, n_steps 128", n_envs=64, settings={"n_steps": 128}, headline=True, sbx=True),
    ppo("Pendulum", "Pendulum-v1", headline=True, sbx=True),
    ppo("Pendulum, n_steps 512", "Pendulum-v1", 8, {"n_steps": 512}, headline=True, sbx=True),
    ppo("Dict", DICT, policy="MultiInput", headline=True),
    ppo("4-step episodes", SHORT, headline=True, sbx=True),
    ppo("1,000-step episodes", LONG, headline=True, sbx=True),
    ppo("the Dict's data, nested", DICT, policy="MultiInput", our_env=NESTED),
    ppo("CartPole, with a callback", callback=True),
    ppo("CartPole, upstream's VecEnv", upstream_vec_env=True),
    ppo("CartPole, ten times the rollout", settings={"n_steps": 20480}),
    ppo("RL Zoo CartPole", n_envs=8, settings=ZOO, steps=4096),
    ppo("RL Zoo Pendulum (gSDE)", "Pendulum-v1", 4, ZOO_SDE),
    ppo("512x512, batch 512", settings={"batch_size": 512, "policy_kwargs": {"net_arch": [512, 512]}}),
    ppo("GELU (autograd)", settings=GELU),
    ppo("CNN", IMAGES, 8, {"n_steps": 32, "batch_size": 128, "n_epochs": 4}, "Cnn"),
    *(ppo(f"predict, deterministic={flag}", predict=flag, steps=2000) for flag in (True, False)),
    *(lstm("CartPole", n_envs=n, headline=True) for n in (1, 4, 8)),
    *(lstm("RL Zoo CartPole", NoVelocity, n, ZOO | ZOO_LSTM, normalize=True, headline=True) for n in (1, 4, 8)),
    lstm("CartPole, n_steps 8", n_envs=64, settings={"n_steps": 8}),
    lstm("Pendulum", "Pendulum-v1"),
    lstm("Dict", DICT, policy="MultiInput"),
    lstm("the Dict's data, nested", DICT, policy="MultiInput", our_env=NESTED),
    lstm("4-step episodes", SHORT),
    lstm("1,000-step episodes", LONG),
    lstm("CartPole, ten times the rollout", settings={"n_steps": 1280}),
    lstm("LSTM 512", settings={"policy_kwargs": {"lstm_hidden_size": 512}}, steps=1),
    lstm("GELU (autograd)", settings=GELU),
    lstm("CNN", IMAGES, settings={"n_epochs": 4}, policy="Cnn", steps=1),
    *(lstm(f"predict, deterministic={flag}", predict=flag, steps=1000) for flag in (True, False)),
]


def setup(cell: Cell, side: str) -> Job:
    """Make one side's model. Each turn of the job trains it further."""
    warnings.simplefilter("ignore")
    ours = side == "ours"
    envs = OURS if ours and not cell.upstream_vec_env else UPSTREAM
    env = envs.make_vec_env(cell.our_env if ours and cell.our_env else cell.env, cell.n_envs, seed=0)
    library = importlib.import_module("sbx") if side == "sbx" else OURS if ours else UPSTREAM
    policy = cell.policy + ("LstmPolicy" if cell.algorithm == "RecurrentPPO" else "Policy")
    model = getattr(library, cell.algorithm)(
        policy, VecNormalize(env) if cell.normalize else env, seed=0, device="cpu", **copy.deepcopy(cell.settings)
    )
    observation = env.observation_space.sample()

    def predict() -> int:
        state = None
        for _ in range(cell.steps):
            _, state = model.predict(observation, state, deterministic=cell.predict)
        return cell.steps

    def learn() -> int:
        start = model.num_timesteps
        callback = EveryNTimesteps(1000, StopTrainingOnMaxEpisodes(10**9)) if cell.callback else None
        model.learn(cell.steps, callback, reset_num_timesteps=False)
        return model.num_timesteps - start

    if side == "sbx":
        learn()  # It compiles here.
    return learn if cell.predict is None else predict


def speed_up(results: dict[str, Result], side: str = "upstream") -> float:
    return results["ours"].rate / results[side].rate


HEADER = ["Cell", "Upstream /s", "Ours /s", "Speed-up", "SBX /s", "Against SBX", "Upstream MB", "Ours MB"]


def row(cell: Cell, results: dict[str, Result]) -> str:
    sbx = [f"{results['sbx'].rate:,.0f}", f"{speed_up(results, 'sbx'):.1f}x"] if "sbx" in results else ["", ""]
    pair = results["upstream"], results["ours"]
    name = f"**{cell.name}**" if cell.headline else cell.name
    rates, memories = [f"{result.rate:,.0f}" for result in pair], [f"{result.memory:.0f}" for result in pair]
    return table_row([name, *rates, f"{speed_up(results):.1f}x", *sbx, *memories])


def summary(measured: list[tuple[Cell, dict[str, Result]]]) -> list[str]:
    lines = []
    for algorithm, side, rival in (
        ("PPO", "upstream", "SB3"),
        ("PPO", "sbx", "SBX"),
        ("RecurrentPPO", "upstream", "sb3-contrib"),
    ):
        ratios = [
            speed_up(r, side) for cell, r in measured if cell.headline and cell.algorithm == algorithm and side in r
        ]
        if ratios:
            lines.append(
                f"- {algorithm} learns **{statistics.geometric_mean(ratios):.1f}x** as fast as {rival} "
                f"(geometric mean of {len(ratios)} cells in bold, from {min(ratios):.1f}x to {max(ratios):.1f}x)."
            )
    return lines


def draw(measured: list[tuple[Cell, dict[str, Result]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.24 * len(measured) + 0.8), layout="constrained")
    axes = figure.subplots()
    colours = ["#0072B2" if cell.algorithm == "PPO" else "#D55E00" for cell, _ in measured]
    bars = axes.barh([cell.name for cell, _ in measured], [speed_up(r) for _, r in measured], color=colours)
    axes.bar_label(bars, fmt="%.1fx", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="Speed relative to upstream", ylim=(len(measured) - 0.4, -0.6))
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", help="a regular expression for the names of the cells to run")
    parser.add_argument("--turns", type=int, default=3, help="how often each side is timed (default: 3)")
    parser.add_argument("--no-sbx", action="store_true", help="leave SBX out even if it is installed")
    args = parser.parse_args()
    cells = [cell for cell in GRID if re.search(args.pattern or "", cell.name)]
    if not cells:
        parser.error("no cell matches. The cells are:\n" + "\n".join(cell.name for cell in GRID))
    if args.pattern is None and not find_spec("matplotlib"):
        parser.error('the chart needs matplotlib: pip install -e ".[bench]"')
    with_sbx = not args.no_sbx and find_spec("sbx") is not None

    table = [table_row(HEADER), table_row(["---", *["--:"] * (len(HEADER) - 1)])]
    print(*table, sep="\n")
    measured = []
    for cell in cells:
        sides = ["upstream", "ours", *(["sbx"] if cell.sbx and with_sbx else [])]
        measured.append((cell, compare({side: partial(setup, cell, side) for side in sides}, args.turns)))
        table.append(row(*measured[-1]))
        print(table[-1], flush=True)
    print("", *summary(measured), sep="\n")

    if args.pattern is None:
        packages = ["stable-baselines3", "sb3-contrib", "torch", "numpy", *(["sbx-rl"] if with_sbx else [])]
        chart = "![Speed relative to upstream in each cell](performance.png)"
        text = "\n".join([*summary(measured), "", chart, "", *table, "", f"Measured on {machine(*packages)}."])
        write_between(DOCS / "performance.md", "benchmarks.ppo", text)
        draw(measured, DOCS / "performance.png")


if __name__ == "__main__":
    main()
