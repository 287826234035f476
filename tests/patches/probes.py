"""Run a function on a copy of upstream. Nothing here imports upstream until the copy leads the path."""

import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

PACKAGES = ("stable_baselines3", "sb3_contrib")


def run_on(copy: Path, function: Callable[..., Any], *args: Any) -> Any:
    """Return ``function(*args)`` from a new process that imports upstream from the folder ``copy``."""
    context = multiprocessing.get_context("forkserver")
    # Imported once and not per process: they take far longer than any probe.
    context.set_forkserver_preload(["gymnasium", "matplotlib.pyplot", "pandas", "torch._dynamo"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_call, copy, function, *args).result()


def _call(copy: Path, function: Callable[..., Any], *args: Any) -> Any:
    sys.path.insert(0, str(copy))
    result = function(*args)
    for package in PACKAGES:
        assert Path(sys.modules[package].__file__).is_relative_to(copy)
    return result


def outcomes(*ids: str) -> list[str]:
    from sb3_shapefix.repros.catalogue import SCENARIOS
    from sb3_shapefix.repros.scenario import UPSTREAM

    return [str(SCENARIOS[id].run(UPSTREAM)) for id in ids]


def train_lstm() -> tuple[Any, Any, int]:
    """The weights before and after two rounds on CartPole, and how often the updates called the actor's LSTM."""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env

    settings = {"n_steps": 64, "batch_size": 32, "n_epochs": 2, "seed": 0, "device": "cpu"}
    network = {"lstm_hidden_size": 16, "n_lstm_layers": 2}
    model = RecurrentPPO("MlpLstmPolicy", make_vec_env("CartPole-v1", 2), policy_kwargs=network, **settings)
    in_training = []
    model.policy.lstm_actor.register_forward_hook(lambda lstm, inputs, output: in_training.append(lstm.training))
    start = model.policy.parameters_to_vector()
    return start, model.learn(256).policy.parameters_to_vector(), sum(in_training)
