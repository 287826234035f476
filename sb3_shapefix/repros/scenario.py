"""What a scenario is, and how it is run on upstream or on this package."""

import contextlib
import importlib
import io
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

_TRACKERS = {
    "sb3": "DLR-RM/stable-baselines3",
    "contrib": "Stable-Baselines-Team/stable-baselines3-contrib",
    "sbx": "araffin/sbx",
    "sb2": "hill-a/stable-baselines",
}


class Library:
    """The public names of some modules, so that a scenario differs in nothing but its imports."""

    def __init__(self, *modules: str) -> None:
        self._modules = modules

    def __getattr__(self, name: str) -> Any:
        for module in map(importlib.import_module, self._modules):
            if hasattr(module, name):
                return getattr(module, name)
        raise AttributeError(name)


OURS = Library("sb3_shapefix")
UPSTREAM = Library(
    "stable_baselines3",
    "sb3_contrib",
    *(f"stable_baselines3.common.{module}" for module in ("env_util", "vec_env", "evaluation", "callbacks")),
)


class Wrong(Exception):
    """The library ran without complaint, and its result is wrong."""


@dataclass(frozen=True)
class Outcome:
    """What one run showed. The verdict is ``right``, ``wrong`` (silently) or ``error``."""

    verdict: str
    detail: str

    def __str__(self) -> str:
        return f"{self.verdict}: {self.detail}"


@dataclass(frozen=True)
class Scenario:
    """
    One upstream fault. Only the tests and the docs read the expectations: outcomes come from :meth:`run`.

    :param id: Its name on the command line
    :param title: The input, in a line
    :param upstream: What upstream does with it, in a line
    :param ours: What this package does, in a line
    :param symptom: A regular expression for upstream's outcome, or None if upstream is right
    :param script: Takes a :class:`Library`; returns what it saw if that was right, and raises otherwise
    :param report: The upstream report, such as ``sb3#1015``
    :param since: The first upstream release with the fault, if 2.7.0 is free of it
    :param fixed_in: The first upstream release without the fault
    """

    id: str
    title: str
    upstream: str
    ours: str
    symptom: str | None
    script: Callable[[Library], str]
    report: str | None = None
    since: str | None = None
    fixed_in: str | None = None

    @property
    def link(self) -> str | None:
        if self.report is None:
            return None
        tracker, number = self.report.split("#")
        return f"https://github.com/{_TRACKERS[tracker]}/issues/{number}"

    def run(self, library: Library) -> Outcome:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            try:
                return Outcome("right", self.script(library))
            except Wrong as wrong:
                return Outcome("wrong", str(wrong))
            except Exception as error:
                return Outcome("error", " ".join(f"{type(error).__name__}: {error}".split()))


SCENARIOS: dict[str, Scenario] = {}


def scenario(id: str, **fields: Any) -> Callable[[Callable[[Library], str]], Callable[[Library], str]]:
    """Register the decorated script under ``id``, with the other fields of :class:`Scenario`."""

    def register(script: Callable[[Library], str]) -> Callable[[Library], str]:
        SCENARIOS[id] = Scenario(id, script=script, **fields)
        return script

    return register


def judge(right: Any, seen: str) -> str:
    """Return ``seen`` if the result is right, and raise it as :class:`Wrong` if not."""
    if not right:
        raise Wrong(seen)
    return seen


@contextlib.contextmanager
def refused(*words: str) -> Iterator[None]:
    """The block must raise a ValueError or TypeError whose message has all of ``words``."""
    try:
        yield
    except (ValueError, TypeError) as error:
        if not all(word in str(error) for word in words):
            raise
    else:
        raise Wrong("accepted without an error")
