"""Each patch is named after a repro, which fails on a copy of upstream and passes once the patch is applied."""

import importlib.util
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from packaging.version import Version
from probes import PACKAGES, outcomes, run_on, train_lstm

from sb3_shapefix.repros.catalogue import SCENARIOS

FOLDER = Path(__file__).parents[2] / "patches"
NAMES = sorted(path.stem for path in FOLDER.glob("*.patch"))
SPEED_UP = "lstm-speed"
INSTALLED = version("stable-baselines3")
RELEASES = sorted({"2.7.0", INSTALLED})


def live_faults(release):
    scenarios = [SCENARIOS[name] for name in NAMES if name != SPEED_UP]
    return [s.id for s in scenarios if Version(s.since or "0") <= Version(release) < Version(s.fixed_in or "99")]


@pytest.fixture(scope="session")
def pristine(tmp_path_factory):
    """For each release, a folder with its two packages."""
    folders = {release: tmp_path_factory.mktemp(release) for release in RELEASES}
    for release, folder in folders.items():
        if release == INSTALLED:
            for package in PACKAGES:
                shutil.copytree(Path(importlib.util.find_spec(package).origin).parent, folder / package)
        else:
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
            subprocess.run([*pip, *(f"{package}=={release}" for package in PACKAGES)], check=True)
    return folders


def patched(original, folder, *names):
    shutil.copytree(original, folder, dirs_exist_ok=True)
    for name in names:
        command = ["patch", "-p1", "--forward", "--batch", "--fuzz=0", "--input", FOLDER / f"{name}.patch"]
        subprocess.run(command, cwd=folder, check=True)
    return folder


@pytest.mark.parametrize(("release", "name"), [(r, name) for r in RELEASES for name in live_faults(r)])
def test_patch_mends_its_fault(pristine, tmp_path, release, name):
    [before] = run_on(pristine[release], outcomes, name)
    assert not before.startswith("right") and re.search(SCENARIOS[name].symptom, before), before
    [after] = run_on(patched(pristine[release], tmp_path, name), outcomes, name)
    assert after.startswith("right"), after


@pytest.mark.parametrize("release", RELEASES)
def test_speed_up_gives_the_same_weights_in_one_call_per_minibatch(pristine, tmp_path, release):
    start, expected, calls_before = run_on(pristine[release], train_lstm)
    _, weights, calls = run_on(patched(pristine[release], tmp_path, SPEED_UP), train_lstm)
    assert np.abs(expected - start).max() > 1e-3
    np.testing.assert_allclose(weights, expected, rtol=0, atol=1e-5)
    assert calls == 2 * 2 * 4  # rounds, epochs, minibatches
    assert calls_before > 10 * calls


@pytest.mark.parametrize("release", RELEASES)
def test_patches_work_together(pristine, tmp_path, release):
    names = live_faults(release)
    after = run_on(patched(pristine[release], tmp_path, SPEED_UP, *names), outcomes, *names)
    assert [outcome for outcome in after if not outcome.startswith("right")] == []


def test_index_lists_every_patch():
    assert sorted(re.findall(r"\]\(([\w-]+)\.patch\)", (FOLDER / "README.md").read_text())) == NAMES
