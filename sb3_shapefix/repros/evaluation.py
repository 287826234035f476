"""Faults in evaluating a model, during training and after it."""

import tempfile
from collections.abc import Callable
from functools import partial

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

from sb3_shapefix.repros.scenario import Library, judge, scenario
from sb3_shapefix.repros.toys import Toy, box, small


class _OneLegalAction(Toy):
    def __init__(self) -> None:
        super().__init__(action_space=spaces.Discrete(5), reward=lambda _, action: float(action != self.t))

    def action_masks(self) -> np.ndarray:
        return np.arange(5) == self.t % 5


def _counter(length: int = 5) -> Toy:
    """Shows 100 plus the step number, and pays the action."""
    observe: Callable[[int], np.ndarray] = partial(np.add, np.full(1, 100, np.float32))
    return Toy(box(1, low=0, high=200), box(1), length, lambda _, action: float(action[0]), observe)


@scenario(
    "evaluate-without-masks",
    title="evaluate_policy on a MaskablePPO",
    upstream="Passes no masks, so the policy plays illegal actions",
    ours="Uses the env's masks",
    symptom=r"wrong: \d+ of 50 actions were illegal",
    report="contrib#226",
)
def evaluate_without_masks(library: Library) -> str:
    model = small(library, "MaskablePPO", _OneLegalAction())
    illegal, _ = library.evaluate_policy(model, _OneLegalAction(), return_episode_rewards=True)
    return judge(not any(illegal), f"{sum(illegal):.0f} of 50 actions were illegal")


@scenario(
    "eval-env-layers",
    title="EvalCallback under VecNormalize, on an env with other wrappers than the training env",
    upstream="AssertionError",
    ours="Synchronises the statistics",
    symptom="error: AssertionError",
    report="sb3#443",
)
def eval_env_layers(library: Library) -> str:
    venv, eval_env = VecNormalize(library.make_vec_env(_counter)), VecNormalize(library.make_vec_env(_counter))
    small(library, "PPO", VecMonitor(venv)).learn(8, library.EvalCallback(eval_env, eval_freq=8))
    seen, trained = (np.asarray(vars(layer)["obs_rms"].mean).item() for layer in (eval_env, venv))
    return judge(seen == trained, f"evaluation subtracted a mean of {seen:.2f}, and training one of {trained:.2f}")


@scenario(
    "eval-on-training-env",
    title="EvalCallback on the training env",
    upstream="Stores one impossible transition for each evaluation",
    ours="Ends the running episode as a time limit would, and starts a new one",
    symptom=r"wrong: [1-9]\d* of 12 stored",
)
def eval_on_training_env(library: Library) -> str:
    env = _counter(length=9)
    model = small(library, "SAC", env).learn(12, library.EvalCallback(env, eval_freq=4, n_eval_episodes=1))
    impossible = np.sum(model.replay_buffer.next_observations[:12] != model.replay_buffer.observations[:12] + 1)
    return judge(not impossible, f"{impossible} of 12 stored transitions are impossible")


@scenario(
    "best-model-statistics",
    title="Reloading the best_model.zip that EvalCallback saved under VecNormalize",
    upstream="The statistics were not saved, so the policy gets raw observations",
    ours="Scores what EvalCallback logged",
    symptom="wrong: EvalCallback logged",
    report="sb3#468",
)
def best_model_statistics(library: Library) -> str:
    venv, eval_env = (VecNormalize(library.make_vec_env(_counter), training=training) for training in (True, False))
    with tempfile.TemporaryDirectory() as folder:
        callback = library.EvalCallback(eval_env, eval_freq=8, n_eval_episodes=1, best_model_save_path=folder)
        small(library, "SAC", venv).learn(16, callback)
        score, _ = library.evaluate_policy(library.SAC.load(f"{folder}/best_model"), _counter(), n_eval_episodes=1)
    logged = callback.best_mean_reward
    return judge(
        abs(score - logged) < 1e-4, f"EvalCallback logged {logged:.3f}, and the reloaded model scores {score:.3f}"
    )
