"""The ``sb3-shapefix`` command."""

import argparse
import importlib
import os
import sys
import textwrap
from collections.abc import Sequence
from importlib.metadata import version

import gymnasium as gym

from sb3_shapefix.check import check_env
from sb3_shapefix.errors import EnvContractError, ShapefixError
from sb3_shapefix.repros.catalogue import SCENARIOS
from sb3_shapefix.repros.scenario import OURS, UPSTREAM


def _repro(ids: Sequence[str]) -> int:
    packages = ("stable-baselines3", "sb3-contrib", "gymnasium", "torch")
    print(", ".join(f"{name} {version(name)}" for name in packages), end="\n\n")
    margin = " " * (max(map(len, ids)) + 2)
    right = {"upstream": 0, "shapefix": 0}
    for number, id in enumerate(ids, 1):
        print(f"[{number}/{len(ids)}] {id}", file=sys.stderr, flush=True)
        scenario = SCENARIOS[id]
        print(id.ljust(len(margin)) + scenario.title)
        if scenario.link:
            print(margin + scenario.link)
        for name, library in (("upstream", UPSTREAM), ("shapefix", OURS)):
            outcome = scenario.run(library)
            right[name] += outcome.verdict == "right"
            label = f"{margin}{name}  {outcome.verdict.upper():7}"
            print(textwrap.fill(label + outcome.detail, 120, subsequent_indent=" " * len(label), max_lines=3))
        print()
    total = len(ids)
    print(f"Right upstream: {right['upstream']} of {total}. Right with sb3_shapefix: {right['shapefix']} of {total}.")
    return int(right["shapefix"] < total)


def _make_env(name: str) -> gym.Env:
    """Make a registered id, ``module:id`` as Gymnasium reads it, or ``module:callable``."""
    module, _, attribute = name.rpartition(":")
    if module:
        sys.path.insert(0, os.getcwd())  # `python -m` does this, and a console script does not
        if callable(make := getattr(importlib.import_module(module), attribute, None)):
            return make()
    return gym.make(name, disable_env_checker=True)


def _check(name: str, episodes: int) -> int:
    try:
        env = _make_env(name)
    except (ImportError, TypeError, gym.error.Error) as error:
        print(f"Cannot make {name}: {error}", file=sys.stderr)
        return 2
    try:
        check_env(env, episodes=episodes)
    except EnvContractError:  # the report has listed the faults
        return 1
    except ShapefixError as error:
        print(error, file=sys.stderr)
        return 1
    env.close()
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="sb3-shapefix")
    commands = parser.add_subparsers(dest="command", required=True)
    repro = commands.add_parser("repro", help="run known faults on the installed upstream and on this package")
    repro.add_argument("ids", nargs="*", metavar="ID", help="the scenarios to run (default: all)")
    check = commands.add_parser("check", help="try an env out and report its spaces, repairs and faults")
    check.add_argument("env", metavar="ENV_ID", help="a Gymnasium id, or module:callable")
    check.add_argument("--episodes", type=int, default=3, help="how many random episodes to run (default: 3)")
    args = parser.parse_args(argv)
    if args.command == "check":
        return _check(args.env, args.episodes)
    if unknown := [id for id in args.ids if id not in SCENARIOS]:
        known = textwrap.fill("  ".join(SCENARIOS), 120, break_on_hyphens=False)
        repro.error(f"unknown id {', '.join(unknown)}. The known ones:\n{known}")
    return _repro(args.ids or list(SCENARIOS))
