"""The ``sb3-shapefix`` command."""

import argparse
import difflib
import importlib.util
import os
import sys
import textwrap
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from types import ModuleType

import gymnasium as gym

from sb3_shapefix import __version__
from sb3_shapefix.check import check_env
from sb3_shapefix.deploy.agent import Agent
from sb3_shapefix.errors import EnvContractError, InputError, ShapefixError
from sb3_shapefix.repros.catalogue import SCENARIOS
from sb3_shapefix.repros.scenario import OURS, UPSTREAM
from sb3_shapefix.spaces.values import short_repr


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


def _import(source: str) -> ModuleType:
    """Import a module by its name or by the path of its file. The file's neighbours can be imported in turn."""
    file = Path(source)
    if file.suffix != ".py":
        return importlib.import_module(source)
    sys.path.insert(0, str(file.resolve().parent))
    spec = importlib.util.spec_from_file_location(file.stem, file)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(file.stem, module)  # dataclasses and Gymnasium's entry points look it up
    spec.loader.exec_module(module)
    return module


def _make_env(name: str) -> gym.Env:
    """Make a registered id, or ``source:name``: an env, a callable that returns one, or an id that source registers."""
    source, _, attribute = name.rpartition(":")
    if not source:
        if name.endswith(".py"):
            raise InputError(f"a file needs the name of an env, a class or a function in it, as in {name}:MyEnv")
        return gym.make(name, disable_env_checker=True)
    module = _import(source)
    if not hasattr(module, attribute):
        if any(attribute in (id, id.rpartition("-v")[0]) for id in gym.registry):
            return gym.make(attribute, disable_env_checker=True)
        guesses = difflib.get_close_matches(attribute, [*dir(module), *gym.registry], n=1)
        hint = f". Did you mean {guesses[0]}?" if guesses else ""
        raise InputError(f"{source} has no {attribute!r}, and registers no such id{hint}")
    found = getattr(module, attribute)
    env = found() if callable(found) and not isinstance(found, gym.Env) else found
    if not hasattr(env, "observation_space") and not hasattr(env, "step"):
        raise InputError(
            f"{attribute}{' is' if env is found else '() returned'} {short_repr(env)}, which is not an env"
        )
    return env


def _fail(task: str, error: Exception, status: int) -> int:
    """Give the cause in one line."""
    kind = "" if isinstance(error, ShapefixError) else f"{type(error).__name__}: "
    print(f"Cannot {task}: {kind}{' '.join(str(error).split())}", file=sys.stderr)
    return status


def _check(name: str, episodes: int) -> int:
    try:
        env = _make_env(name)
    except Exception as error:
        return _fail(f"make {name}", error, 2)
    try:
        check_env(env, episodes=episodes)
    except EnvContractError:  # the report has listed the faults
        return 1
    except ShapefixError as error:
        return _fail(f"check {name}", error, 1)
    env.close()
    return 0


def _export(model: str, out: str) -> int:
    try:
        agent = Agent.load(model)
    except Exception as error:
        return _fail(f"load {model}", error, 2)
    try:
        agent.export(out)
    except (ShapefixError, OSError) as error:
        return _fail(f"export {model}", error, 1)
    print(f"Wrote {out}. It gave the agent's actions on random episodes.")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="sb3-shapefix")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    repro = commands.add_parser("repro", help="run known faults on the installed upstream and on this package")
    repro.add_argument("ids", nargs="*", metavar="ID", help="the scenarios to run (default: all)")
    check = commands.add_parser("check", help="try an env out and report its spaces, repairs and faults")
    check.add_argument("env", metavar="ENV", help="a Gymnasium id, module:name or file.py:name")
    check.add_argument("--episodes", type=int, default=3, help="how many random episodes to run (default: 3)")
    export = commands.add_parser("export", help="write a saved model as one graph from observations to actions")
    export.add_argument("model", metavar="MODEL", help="a checkpoint of any algorithm")
    export.add_argument("out", metavar="OUT", help="the file to write, ending in .onnx or .pt2")
    args = parser.parse_args(argv)
    sys.path.insert(0, os.getcwd())  # for the user's modules: `python -m` does this, and a console script does not
    if args.command == "export":
        return _export(args.model, args.out)
    if args.command == "check":
        return _check(args.env, args.episodes)
    if unknown := [id for id in args.ids if id not in SCENARIOS]:
        known = textwrap.fill("  ".join(SCENARIOS), 120, break_on_hyphens=False)
        repro.error(f"unknown id {', '.join(unknown)}. The known ones:\n{known}")
    return _repro(args.ids or list(SCENARIOS))
