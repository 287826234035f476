"""Evaluating on the env that a model trains on, without leaving an impossible transition in its buffers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_shapefix.algorithms.base import BaseMixin
from sb3_shapefix.envs.frozen import FrozenStatistics
from sb3_shapefix.envs.preprocessing import per_key, wrappers_of
from sb3_shapefix.envs.vector import GymnasiumVecEnv
from sb3_shapefix.replay.episodes import end_episodes


def _sources(venv: VecEnv) -> set[int]:
    """The identities of the objects that hold the state of the episodes."""
    base = layers[0].venv if (layers := wrappers_of(venv)) else venv
    if isinstance(base, DummyVecEnv):
        return {id(env.unwrapped) for env in base.envs}
    return {id(base.vector_env.unwrapped if isinstance(base, GymnasiumVecEnv) else base)}


def trains_on(model: BaseAlgorithm, venv: VecEnv) -> bool:
    """Whether stepping ``venv`` steps any of the model's training envs."""
    return model.env is not None and not _sources(model.env).isdisjoint(_sources(venv))


@contextmanager
def interrupting_training(model: object, venv: VecEnv, callback: BaseCallback | None = None) -> Iterator[None]:
    """
    If the block steps the envs that ``model`` trains on, end their episodes as a time limit would, and start new ones.

    :param venv: What the block steps
    :param callback: The one that runs the block, if that is known
    """
    if not isinstance(model, BaseAlgorithm) or model.env is None or not trains_on(model, venv):
        yield
        return
    callback = callback or getattr(model, "_running_callback", None)
    if callback is None:
        if isinstance(model, BaseMixin):  # of upstream's models, it cannot be told whether they are in `learn`
            model._last_obs = None  # so the next `learn` resets the env
        yield
    elif callback.locals.get("new_obs", model._last_obs) is model._last_obs:
        yield
        _restart_between_steps(model, model.env)
    else:
        with _truncating_step(model, model.env, callback.locals):
            yield


def _restart_between_steps(model: BaseAlgorithm, env: VecEnv) -> None:
    if (buffer := getattr(model, "replay_buffer", None)) is not None:
        end_episodes(buffer)
    model._last_obs, model._last_episode_starts = FrozenStatistics(env).reset(), np.ones(env.num_envs, bool)  # type: ignore[assignment]
    if (normalizer := model._vec_normalize_env) is not None:
        model._last_original_obs = normalizer.get_original_obs()


@contextmanager
def _truncating_step(model: BaseAlgorithm, env: VecEnv, step: Mapping[str, Any]) -> Iterator[None]:
    """:param step: The rollout loop's variables. It stores them after its callbacks, so they are edited in place."""
    new_obs, dones, infos = step["new_obs"], step["dones"], step["infos"]
    reached = deepcopy(new_obs)  # a VecFrameStack clears the array that it returned when it is reset
    normalizer = model.get_vec_normalize_env()
    rewards = step["rewards"] if normalizer is None else normalizer.get_original_reward()
    yield
    for index in np.flatnonzero(np.logical_not(dones)):
        last = {key: batch[index] for key, batch in per_key(reached).items()}
        infos[index].update({"terminal_observation": last.get(None, last), "TimeLimit.truncated": True})
    dones[:] = True
    first = per_key(FrozenStatistics(env).reset())
    for key, batch in per_key(new_obs).items():
        batch[:] = first[key]
    if normalizer is not None:
        normalizer.old_reward = rewards
