"""Ours is right in every scenario, and upstream fails as stated. When upstream fixes one, set its ``fixed_in``."""

import re
from importlib.metadata import version

import numpy as np
import pytest
import torch as th
from packaging.version import Version

from sb3_shapefix.repros.catalogue import SCENARIOS
from sb3_shapefix.repros.scenario import OURS, UPSTREAM

each_scenario = pytest.mark.parametrize("scenario", SCENARIOS.values(), ids=SCENARIOS)


@each_scenario
def test_ours(scenario):
    outcome = scenario.run(OURS)
    assert outcome.verdict == "right", outcome


def lstm_takes_numpy_integers():
    try:
        return bool(th.nn.LSTM(np.int64(1), 1))
    except TypeError:
        return False


@each_scenario
def test_upstream(scenario):
    if scenario.id == "lstm-multidiscrete" and lstm_takes_numpy_integers():
        pytest.skip("the fault needs a newer torch")
    installed = Version(version("stable-baselines3"))
    outcome = scenario.run(UPSTREAM)
    if scenario.symptom and Version(scenario.since or "0") <= installed < Version(scenario.fixed_in or "99"):
        assert outcome.verdict != "right" and re.search(scenario.symptom, str(outcome)), outcome
    else:
        assert outcome.verdict == "right", outcome
