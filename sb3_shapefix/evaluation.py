"""Upstream's evaluation helpers, for every env that our algorithms take."""

import warnings
from typing import TYPE_CHECKING, Any

from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable import callbacks as maskable_callbacks
from sb3_contrib.common.maskable import evaluation as maskable_evaluation
from stable_baselines3.common import callbacks, evaluation, vec_env
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, PolicyPredictor

from sb3_shapefix.algorithms.normalized import stack_floats
from sb3_shapefix.envs.dummy import DummyVecEnv
from sb3_shapefix.envs.vec_wrappers import checked
from sb3_shapefix.errors import InputError
from sb3_shapefix.signatures import like
from sb3_shapefix.spaces.actions import ActionCodec, ActionKind, why_unsupported


def _as_vec_env(env: GymEnv) -> vec_env.VecEnv:
    if not isinstance(env, vec_env.VecEnv):
        return DummyVecEnv([lambda: env])
    stack_floats(env)
    return env


def _evaluation_env(model: PolicyPredictor, env: GymEnv) -> vec_env.VecEnv:
    venv = checked(_as_vec_env(env))
    if isinstance(model, BasePolicy) and model.action_space != venv.action_space:
        kinds = [kind for kind in ActionKind if why_unsupported(venv.action_space, kind) is None]
        if any(ActionCodec(venv.action_space, kind, "").space == model.action_space for kind in kinds):
            raise InputError(
                f"evaluate_policy() got a bare policy, which acts in {model.action_space}, but the env takes "
                f"{venv.action_space}. Pass the model, which translates between them."
            )
    return venv


@like(evaluation.evaluate_policy)
def evaluate_policy(model: PolicyPredictor, env: GymEnv, *args: Any, **kwargs: Any) -> tuple:
    return evaluation.evaluate_policy(model, _evaluation_env(model, env), *args, **kwargs)


@like(maskable_evaluation.evaluate_policy)
def evaluate_maskable_policy(model: MaskablePPO, env: GymEnv, *args: Any, **kwargs: Any) -> tuple:
    return maskable_evaluation.evaluate_policy(model, _evaluation_env(model, env), *args, **kwargs)


class EvalCallback(callbacks.EvalCallback):
    __doc__ = callbacks.EvalCallback.__doc__

    if not TYPE_CHECKING:

        @like(callbacks.EvalCallback.__init__)
        def __init__(self, eval_env: GymEnv, *args: Any, **kwargs: Any) -> None:
            super().__init__(_as_vec_env(eval_env), *args, **kwargs)

    def _init_callback(self) -> None:
        with warnings.catch_warnings():
            if type(self.eval_env) is DummyVecEnv and type(self.training_env) is vec_env.DummyVecEnv:
                warnings.filterwarnings("ignore", "Training and eval env are not of the same type")
            super()._init_callback()

    def _on_step(self) -> bool:
        # With VecNormalize, upstream pairs the layers of both envs, so there is no room for one more.
        due = self.eval_freq > 0 and self.n_calls % self.eval_freq == 0
        if not due or self.model.get_vec_normalize_env() is not None:
            return super()._on_step()
        given, self.eval_env = self.eval_env, checked(self.eval_env)
        try:
            return super()._on_step()
        finally:
            self.eval_env = given


class MaskableEvalCallback(EvalCallback, maskable_callbacks.MaskableEvalCallback):
    __doc__ = maskable_callbacks.MaskableEvalCallback.__doc__
