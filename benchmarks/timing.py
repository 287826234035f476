"""Time several contenders in turns, each in a process of its own, and write the results into a page of the docs."""

import multiprocessing
import os
import platform
import re
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

#: Does some work, and returns how many steps or calls that was
Job = Callable[[], int]

_job: Job


class Result(NamedTuple):
    """The median number of steps or calls a second, and the peak resident memory of the process in MB."""

    rate: float
    memory: float


def _prepare(setup: Callable[[], Job]) -> None:
    global _job
    _job = setup()


def _take_turn() -> Result:
    start = time.perf_counter()
    rate = _job() / (time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Result(rate, peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024))


def compare(setups: Mapping[str, Callable[[], Job]], turns: int = 3) -> dict[str, Result]:
    """
    Run each contender's job ``turns`` times. They alternate, so that a slow spell of the machine hits them all.

    :param setups: For each contender, a picklable function that makes its job. Its own time is not counted
    """
    context = multiprocessing.get_context("forkserver")
    # Every process starts with the same modules. torch's optimizers import `_dynamo` on first use.
    context.set_forkserver_preload(["sb3_shapefix", "sb3_contrib", "torch._dynamo"])
    with ExitStack() as stack:
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in setups}
        for name, worker in workers.items():
            worker.submit(_prepare, setups[name]).result()
        rounds = [{name: worker.submit(_take_turn).result() for name, worker in workers.items()} for _ in range(turns)]
    return {name: Result(statistics.median(r[name].rate for r in rounds), rounds[-1][name].memory) for name in setups}


def machine(*packages: str) -> str:
    """The hardware, and the versions of Python and ``packages``, in a line."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    processor = model[1] if model else platform.processor()
    return f"{processor}, {os.cpu_count()} cores, {platform.system()}; Python {platform.python_version()}, {versions}"


def table_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def write_between(page: Path, marker: str, text: str) -> None:
    """Replace what stands between ``<!-- marker -->`` and ``<!-- /marker -->`` in ``page``."""
    opening, closing = f"<!-- {marker} -->", f"<!-- /{marker} -->"
    before, rest = page.read_text().split(opening)
    page.write_text(f"{before}{opening}\n{text}\n{closing}{rest.split(closing)[1]}")
