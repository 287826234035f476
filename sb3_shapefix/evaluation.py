"""Upstream's evaluation helpers, with the model's masks, statistics and frame stack, on every env that it takes."""

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
from sb3_contrib import ARS
from sb3_contrib.common.maskable import callbacks as maskable_callbacks
from sb3_contrib.common.maskable import evaluation as maskable_evaluation
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3.common import callbacks, evaluation
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, PolicyPredictor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_shapefix.algorithms.base import BaseMixin
from sb3_shapefix.algorithms.interruption import interrupting_training, trains_on
from sb3_shapefix.algorithms.normalized import stack_floats
from sb3_shapefix.deploy.loading import takes_masks, warn_if_statistics_are_missing
from sb3_shapefix.envs.frozen import FrozenStatistics, normalizers_of
from sb3_shapefix.envs.make import as_vec_env
from sb3_shapefix.envs.preprocessing import preprocessing_of
from sb3_shapefix.envs.restore import Purpose, apply_preprocessing, has_borrowed_statistics, refuse_second_normalizer
from sb3_shapefix.envs.vec_wrappers import checked
from sb3_shapefix.errors import InputError, UnsupportedSpaceError
from sb3_shapefix.signatures import like
from sb3_shapefix.spaces.actions import ActionCodec, ActionKind, why_unsupported
from sb3_shapefix.spaces.observations import max_lengths
from sb3_shapefix.spaces.statistics import exclude_padding
from sb3_shapefix.type_aliases import Observation


class _EvaluatedModel:
    """
    A model as upstream's evaluation loops get it. One of them passes no masks, and the other drops the LSTM state.

    :param masked_env: The env whose masks to add to each call of ``predict``
    """

    def __init__(self, model: PolicyPredictor, masked_env: VecEnv | None = None) -> None:
        self._model, self._masked_env = model, masked_env
        self._state: tuple[np.ndarray, ...] | None = None

    def __getattr__(self, name: str) -> object:
        return getattr(self._model, name)

    def get_vec_normalize_env(self) -> None:
        """The statistics are synchronised already. Upstream would pair the layers of both envs, and might fail."""

    def predict(self, observation: Observation, state: object = None, **kwargs: Any) -> tuple:
        if self._masked_env is not None:
            kwargs["action_masks"] = get_action_masks(self._masked_env)
        actions, self._state = self._model.predict(observation, state=self._state, **kwargs)
        return actions, self._state


def _if_masked(model: PolicyPredictor, venv: VecEnv) -> VecEnv | None:
    return venv if takes_masks(model) and venv.has_attr("action_masks") else None


def _refuse_bare_policy(model: PolicyPredictor, venv: VecEnv, call: str) -> None:
    if isinstance(model, BasePolicy) and model.action_space != venv.action_space:
        kinds = [kind for kind in ActionKind if why_unsupported(venv.action_space, kind) is None]
        if any(ActionCodec(venv.action_space, kind, "").space == model.action_space for kind in kinds):
            raise InputError(
                f"{call} got a bare policy, which acts in {model.action_space}, but the env takes "
                f"{venv.action_space}. Pass the model, which translates between them."
            )


def _as_vec_env(model: PolicyPredictor, env: GymEnv) -> VecEnv:
    """A raw env's lists and graphs get the model's ``max_length``."""
    if not isinstance(model, BaseMixin):
        return as_vec_env(env, monitor=False)
    return as_vec_env(env, False, max_lengths(model.native_observation_space, model.observation_space))


def _evaluation_env(model: PolicyPredictor, env: GymEnv, call: str, purpose: Purpose = "evaluating") -> VecEnv:
    """``env``, such that ``model`` sees what it saw in training, and the model's statistics stay as they are."""
    venv = _as_vec_env(model, env)
    _refuse_bare_policy(model, venv, call)
    training_env = getattr(model, "env", None)
    trained_with = normalizers_of(training_env) if isinstance(training_env, VecEnv) else []
    preprocessing = preprocessing_of(model)
    if preprocessing is not None and any(layer in trained_with for layer in normalizers_of(venv)):
        refuse_second_normalizer(preprocessing, venv, call)
    else:
        venv = apply_preprocessing(preprocessing, venv, call, purpose)
    if not normalizers_of(venv):
        warn_if_statistics_are_missing(model)
    exclude_padding(venv)
    stack_floats(venv)
    frozen = [layer for layer in normalizers_of(venv) if layer in trained_with or has_borrowed_statistics(layer)]
    return FrozenStatistics(checked(venv), frozen) if frozen else checked(venv)


@like(evaluation.evaluate_policy)
def evaluate_policy(model: PolicyPredictor, env: GymEnv, *args: Any, **kwargs: Any) -> tuple:
    venv = _evaluation_env(model, env, "evaluate_policy()")
    evaluated: Any = _EvaluatedModel(model, venv) if _if_masked(model, venv) else model
    with interrupting_training(model, venv):
        return evaluation.evaluate_policy(evaluated, venv, *args, **kwargs)


@like(maskable_evaluation.evaluate_policy)
def evaluate_maskable_policy(model: PolicyPredictor, env: GymEnv, *args: Any, **kwargs: Any) -> tuple:
    venv = _evaluation_env(model, env, "evaluate_maskable_policy()")
    evaluated: Any = _EvaluatedModel(model)
    with interrupting_training(model, venv):
        return maskable_evaluation.evaluate_policy(evaluated, venv, *args, **kwargs)


class EvalCallback(callbacks.EvalCallback):
    __doc__ = callbacks.EvalCallback.__doc__

    _is_postponed = False

    if not TYPE_CHECKING:

        @like(callbacks.EvalCallback.__init__)
        def __init__(self, eval_env: GymEnv, *args: Any, **kwargs: Any) -> None:
            try:
                super().__init__(as_vec_env(eval_env, monitor=False), *args, **kwargs)
            except UnsupportedSpaceError:  # it may only lack the model's max_length, which `_init_callback` has
                super().__init__(object.__new__(DummyVecEnv), *args, **kwargs)
                self.eval_env = eval_env

    def _init_callback(self) -> None:
        self.eval_env = _as_vec_env(self.model, self.eval_env)
        with warnings.catch_warnings():  # the eval env gets the wrappers that it lacks
            warnings.filterwarnings("ignore", "Training and eval env are not of the same type")
            super()._init_callback()

    def _on_step(self) -> bool:
        if self.eval_freq <= 0 or self.n_calls % self.eval_freq:
            return super()._on_step()
        # ARS scores each candidate by whole episodes, so its env is free only between two rollouts.
        self._is_postponed = isinstance(self.model, ARS) and trains_on(self.model, self.eval_env)
        return self._is_postponed or self._evaluate()

    def _on_rollout_end(self) -> None:
        if self._is_postponed:
            self._is_postponed, n_calls = False, self.n_calls
            self.n_calls -= n_calls % self.eval_freq  # upstream evaluates only at a multiple
            self._evaluate()
            self.n_calls = n_calls

    def _evaluate(self) -> bool:
        model, given = self.model, self.eval_env
        venv = _evaluation_env(model, given, type(self).__name__, "synchronising")
        passes_masks = isinstance(self, maskable_callbacks.MaskableEvalCallback)
        evaluated: Any = _EvaluatedModel(model, None if passes_masks else _if_masked(model, venv))
        self.model, self.eval_env = evaluated, venv
        try:
            with interrupting_training(model, venv, self):
                return super()._on_step()
        finally:
            self.model, self.eval_env = model, given


class MaskableEvalCallback(EvalCallback, maskable_callbacks.MaskableEvalCallback):
    __doc__ = maskable_callbacks.MaskableEvalCallback.__doc__
