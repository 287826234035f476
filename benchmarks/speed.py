"""
Time every algorithm beside upstream and, if it is installed, SBX.

    python -m benchmarks.speed                 # the whole grid; rewrites the figures in the README and the docs
    python -m benchmarks.speed "^PPO.*8 envs"  # the cells that match; only prints
"""

import argparse
import copy
import importlib
import re
import statistics
import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch as th
from stable_baselines3.common.callbacks import EveryNTimesteps, StopTrainingOnMaxEpisodes
from stable_baselines3.common.vec_env import VecNormalize

import sb3_shapefix
from benchmarks.cells import GRID, Cell
from benchmarks.timing import Job, Result, compare, machine, table_row, write_between
from sb3_shapefix.repros.scenario import OURS, UPSTREAM

ROOT = Path(__file__).parents[1]
#: For each cell, the result of each side
Measured = list[tuple[Cell, dict[str, Result]]]


def make_model(cell: Cell, side: str) -> Any:
    """:param side: "ours", "sbx" or "rival", which is upstream unless the cell names another"""
    ours, against_ours = side == "ours", side == "rival" and cell.rival != "upstream"
    library = OURS if ours or against_ours else UPSTREAM
    if ours and cell.our_vec_env == "gymnasium":
        env = gym.make_vec(cell.env, cell.n_envs)
    else:
        envs = UPSTREAM if cell.our_vec_env == "upstream" else library
        env = envs.make_vec_env(cell.our_env if ours and cell.our_env else cell.env, cell.n_envs, seed=0)
    settings = copy.deepcopy(cell.settings)
    if cell.hindsight:
        settings["replay_buffer_class"] = library.HerReplayBuffer
    policy = cell.policy + ("LstmPolicy" if "Recurrent" in cell.algorithm else "Policy")
    name = cell.rival if against_ours else cell.algorithm
    algorithm = getattr(importlib.import_module("sbx") if side == "sbx" else library, name)
    return algorithm(policy, VecNormalize(env) if cell.normalize else env, seed=0, device="cpu", **settings)


def setup(cell: Cell, side: str, threads: int | None) -> Job:
    """Make one side's model. Each turn of the job trains it further, or asks it for more actions."""
    warnings.simplefilter("ignore")
    if threads:
        th.set_num_threads(threads)
    model = make_model(cell, side)
    observation = model.env.observation_space.sample()

    def predict() -> int:
        state = None
        for _ in range(cell.steps):
            _, state = model.predict(observation, state, deterministic=True)
        return cell.steps

    def act() -> int:
        agent = sb3_shapefix.Agent(model)
        for _ in range(cell.steps):
            agent.act(observation)
        return cell.steps

    def learn(steps: int = cell.steps) -> int:
        start = model.num_timesteps
        callback = EveryNTimesteps(1000, StopTrainingOnMaxEpisodes(10**9)) if cell.callback else None
        model.learn(steps, callback, reset_num_timesteps=False)
        return model.num_timesteps - start

    if cell.call != "learn":
        return act if cell.call == "act" and side == "ours" else predict
    if hasattr(model, "learning_starts"):  # Untimed: the random steps before the first update, and SBX's compiling
        learn(model.learning_starts + 8 * cell.n_envs)
    elif side == "sbx":
        learn()
    return learn


def speed_up(results: dict[str, Result], side: str = "rival") -> float:
    return results["ours"].rate / results[side].rate


def table(header: list[str], rows: list[list[str]]) -> list[str]:
    return [*map(table_row, [header, ["---", *["--:"] * (len(header) - 1)], *rows])]


HEADER = ["Cell", "Upstream /s", "Ours /s", "Speed-up", "SBX /s", "Against SBX", "Upstream MB", "Ours MB"]


def row(cell: Cell, results: dict[str, Result]) -> list[str]:
    sbx = [f"{results['sbx'].rate:,.0f}", f"{speed_up(results, 'sbx'):.1f}x"] if "sbx" in results else ["", ""]
    pair = results["rival"], results["ours"]
    rates, memories = [f"{result.rate:,.0f}" for result in pair], [f"{result.memory:.0f}" for result in pair]
    ratio = f"{speed_up(results):.{1 if speed_up(results) >= 2 else 2}f}x"
    return [f"**{cell.name}**" if cell.group else cell.name, *rates, ratio, *sbx, *memories]


def ratios_by_group(measured: Measured, side: str) -> dict[str, list[float]]:
    ratios: dict[str, list[float]] = {}
    for cell, results in measured:
        if cell.group and side in results:
            ratios.setdefault(cell.group, []).append(speed_up(results, side))
    return ratios


def summary(measured: Measured) -> list[str]:
    def figure(ratios: list[float] | None) -> str:
        return f"{statistics.geometric_mean(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f})" if ratios else ""

    upstream, sbx = (ratios_by_group(measured, side) for side in ("rival", "sbx"))
    rows = [[group, figure(ratios), figure(sbx.get(group))] for group, ratios in upstream.items()]
    return table(["`learn()`", "Against upstream", "Against SBX"], rows)


def draw(measured: Measured, path: Path) -> None:
    from matplotlib.figure import Figure

    groups = ratios_by_group(measured, "rival")
    figure = Figure(figsize=(8, 0.3 * len(groups) + 0.7), layout="constrained")
    axes = figure.subplots()
    axes.barh(list(groups), [*map(statistics.geometric_mean, groups.values())], color="#7FB8D8")
    for index, ratios in enumerate(groups.values()):
        axes.plot(ratios, [index] * len(ratios), "o", color="#00466E", markersize=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="Speed of learn() relative to upstream; a dot is one setting", ylim=(len(groups) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def record(measured: Measured) -> None:
    packages = ["stable-baselines3", "sb3-contrib", "torch", "numpy", *(["sbx-rl"] if find_spec("sbx") else [])]
    for page in "README.md", "docs/performance.md":
        write_between(ROOT / page, "speed summary", "\n".join(summary(measured)))
    lines = [*table(HEADER, [row(*pair) for pair in measured]), "", f"Measured on {machine(*packages)}."]
    write_between(ROOT / "docs/performance.md", "speed grid", "\n".join(lines))
    draw(measured, ROOT / "docs/performance.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", help="a regular expression for the names of the cells to run")
    parser.add_argument("--turns", type=int, default=5, help="how often each side is timed (default: 5)")
    parser.add_argument("--threads", type=int, help="torch's number of threads; leaves SBX out, and only prints")
    parser.add_argument("--no-sbx", action="store_true", help="leave SBX out even if it is installed")
    args = parser.parse_args()
    cells = [cell for cell in GRID if re.search(args.pattern or "", cell.name)]
    if not cells:
        parser.error("no cell matches. The cells are:\n" + "\n".join(cell.name for cell in GRID))
    with_sbx = not (args.no_sbx or args.threads) and find_spec("sbx") is not None

    print(*table(HEADER, []), sep="\n")
    measured = []
    for cell in cells:
        sides = ["rival", "ours", *(["sbx"] if cell.sbx and with_sbx else [])]
        measured.append((cell, compare({side: partial(setup, cell, side, args.threads) for side in sides}, args.turns)))
        print(table_row(row(*measured[-1])), flush=True)
    print("", *summary(measured), sep="\n")
    if args.pattern is None and args.threads is None:
        record(measured)


if __name__ == "__main__":
    main()
