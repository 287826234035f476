"""Follow docs/rl-zoo.md: write its two files, and run its commands for a few steps."""

import json
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "rl-zoo.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def option(command, name):
    return re.search(rf"--{name} (\S+)", command)[1]


def run(command, folder):
    result = subprocess.run([sys.executable, *shlex.split(command)[1:]], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("commands", blocks("sh"), ids=lambda commands: option(commands, "env"))
def test_trains_and_replays(commands, tmp_path):
    (tmp_path / "use_shapefix.py").write_text(*blocks("py"))
    (tmp_path / "settings.yml").write_text(*blocks("yaml"))
    train, enjoy = commands.replace("\\\n", "").splitlines()

    log = run(f"{train} -n 128 --eval-freq 64 --eval-episodes 1 --seed 0 --device cpu", tmp_path)
    assert "Eval num_timesteps" in log
    [checkpoint] = tmp_path.glob(f"logs/*/*/{option(train, 'env')}.zip")
    saved = json.loads(zipfile.ZipFile(checkpoint).read("data"))
    assert saved["_n_updates"] > 0
    assert "_layout" in saved  # only our algorithms write it

    assert "Episode Reward" in run(f"{enjoy} -n 120", tmp_path)
    if "--conf-file" not in train:
        assert "Episode Reward" in run(f"{enjoy.replace('--gym-packages use_shapefix', '')} -n 120", tmp_path)
