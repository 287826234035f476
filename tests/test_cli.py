"""``repro``, ``check`` and ``check_env``."""

import dataclasses
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import Toy
from stable_baselines3.common.envs import BitFlippingEnv

import sb3_shapefix as sf
from sb3_shapefix.cli import main
from sb3_shapefix.repros.catalogue import SCENARIOS
from sb3_shapefix.repros.scenario import judge
from sb3_shapefix.repros.toys import OldApi, box

FOUNDING = ["contrib-317", "sb3-1950", "sbx-17", "sb2-242", "sb3-1015"]


def test_repro_as_a_module():
    result = subprocess.run([sys.executable, "-m", "sb3_shapefix", "repro", *FOUNDING], capture_output=True, text=True)
    assert result.returncode == 0 and "[5/5] sb3-1015" in result.stderr
    assert result.stdout.count("shapefix  RIGHT") == 5
    assert "https://github.com/hill-a/stable-baselines/issues/242" in result.stdout and "gymnasium " in result.stdout


def test_repro_fails_only_if_ours_does(monkeypatch, capsys):
    assert main(["repro", "tiled-observation"]) == 0
    assert "upstream  WRONG" in capsys.readouterr().out
    broken = dataclasses.replace(SCENARIOS["sbx-17"], script=lambda library: judge(False, "off by one"))
    monkeypatch.setitem(SCENARIOS, "sbx-17", broken)
    assert main(["repro", "sbx-17"]) == 1
    assert "shapefix  WRONG  off by one" in capsys.readouterr().out


def test_an_unknown_id_lists_the_known_ones(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["repro", "sb3-0"])
    assert set(SCENARIOS) <= set(capsys.readouterr().err.split())


def test_check_a_registered_env(capsys):
    assert main(["check", "Blackjack-v1"]) == 0
    report = capsys.readouterr().out
    assert "'#0:onehot': Box(0.0, 1.0, (32,), float32)" in report
    assert "PPO, RecurrentPPO, A2C, TRPO, MaskablePPO, MaskableRecurrentPPO, DQN, QRDQN, ARS" in report
    assert report.endswith("Faults\n  none\n")
    assert main(["check", "Nowhere-v0"]) == main(["check", "nowhere:Env"]) == 2


def two_faults():
    space = spaces.Dict(a=box(2), b=spaces.Discrete(2), c=box(2, 2))
    return OldApi(space, observe=lambda step: {"a": [0, 0, 0], "b": step, "c": np.full(4, 9.0)})


def test_check_lists_every_repair_and_fault(capsys):
    assert main(["check", "test_cli:two_faults"]) == 1
    repairs, faults = capsys.readouterr().out.split("Repairs\n")[1].split("Faults\n")
    for words in (
        "reshaped from (4,)",
        "converted from float64",
        "leaves its bounds",
        "no info",
        "no seed",
        "four values",
    ):
        assert words in repairs
    assert "reset() returned observation['a'] with shape (3,)" in faults
    assert "step() returned observation['b'] with 2" in faults


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Toy(spaces.Sequence(box(1))), "max_length"),
        (Toy(reward=lambda *_: np.nan), "reward of NaN"),
        (Toy(reward=lambda *_: 1 / 0), "ZeroDivisionError"),
    ],
)
def test_check_env_raises_after_its_report(env, message, capsys):
    with pytest.raises(sf.EnvContractError, match=message):
        sf.check_env(env)
    assert message in capsys.readouterr().out


def test_check_env_gives_advice(capsys):
    sf.check_env(Toy(box(4, 4, 3, low=0, high=255), box(1, low=-1000, high=1000)))
    report = capsys.readouterr().out
    assert "RescaleAction" in report and "observation is not scaled as an image" in report
    sf.check_env(Toy(box(4, 4, 3, low=0, high=255, dtype=np.uint8), box(1)))
    assert "Advice\n  none" in capsys.readouterr().out


def test_check_env_obeys_masks():
    class Masked(Toy):
        def action_masks(self):
            return [False, False, True], [True, False]

    env = Masked(None, spaces.Tuple([spaces.Discrete(3, start=1), spaces.Discrete(2)]))
    sf.check_env(env)
    assert set(env.actions) == {(3, 0)}


def test_check_env_sees_a_goal_env_through_wrappers(capsys):
    sf.check_env(gym.wrappers.TimeLimit(BitFlippingEnv(3), 9))
    assert "compute_reward" in capsys.readouterr().out.split("Hindsight replay\n")[1]


def test_goals_without_a_reward_function_are_no_fault(capsys):
    sf.check_env(Toy(spaces.Dict(observation=box(1), achieved_goal=box(1), desired_goal=box(1))))
    assert "needs a compute_reward method" in capsys.readouterr().out


@pytest.mark.parametrize("env", ["CartPole-v1", Toy, sf.make_vec_env(Toy)])
def test_check_env_wants_a_single_env(env):
    with pytest.raises(sf.UnsupportedSpaceError, match="A single env is needed"):
        sf.check_env(env)


MY_ENV = """
import gymnasium as gym
from my_parts import Toy

instance = Toy()
size = 3
gym.register("Mine-v0", entry_point="my_env:Toy")

def nothing():
    pass

def broken():
    raise KeyError("no such\\nlevel")
"""


@pytest.fixture
def my_env(tmp_path, monkeypatch):
    (tmp_path / "envs").mkdir()
    (tmp_path / "envs/my_env.py").write_text(MY_ENV)
    (tmp_path / "envs/my_parts.py").write_text("from helpers import Toy")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield "./envs/my_env.py"
    gym.registry.pop("Mine-v0", None)
    for name in ("my_env", "my_parts"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("name", ["Toy", "instance", "Mine-v0"])
def test_check_an_env_in_a_file(name, my_env, capsys):
    assert main(["check", f"{my_env}:{name}"]) == 0
    assert capsys.readouterr().out.endswith("Faults\n  none\n")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("{}:Toi", "has no 'Toi', and registers no such id. Did you mean Toy?"),
        ("{}:nothing", "nothing() returned None, which is not an env"),
        ("{}:size", "size is 3, which is not an env"),
        ("{}:broken", "KeyError: 'no such"),
        ("{}", "as in ./envs/my_env.py:MyEnv"),
        ("lost.py:Toy", "FileNotFoundError"),
        ("helpers:Toi", "Did you mean Toy?"),
    ],
)
def test_an_env_that_cannot_be_made_gets_one_line(name, cause, my_env, capsys):
    assert main(["check", name.format(my_env)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_a_failed_export_gets_one_line(tmp_path, capsys):
    sf.PPO("MlpPolicy", Toy()).save(tmp_path / "model")
    assert main(["export", str(tmp_path / "lost"), "policy.onnx"]) == 2
    assert main(["export", str(tmp_path / "model"), "policy.txt"]) == 1
    missing, suffix = capsys.readouterr().err.splitlines()
    assert "FileNotFoundError" in missing and "Use .onnx or .pt2" in suffix


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"sb3-shapefix {sf.__version__}\n"
