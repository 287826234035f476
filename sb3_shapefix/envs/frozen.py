"""Stepping a VecEnv without changing the statistics of its VecNormalize."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_shapefix.envs.preprocessing import wrappers_of

T = TypeVar("T")


def normalizers_of(venv: VecEnv) -> list[VecNormalize]:
    return [layer for layer in wrappers_of(venv) if isinstance(layer, VecNormalize)]


class FrozenStatistics(VecEnvWrapper):
    """
    Switches ``training`` and ``norm_reward`` off during each call only, so that a checkpoint never records that.

    :param normalizers: Those to freeze. By default, all in ``venv``.
    """

    def __init__(self, venv: VecEnv, normalizers: Sequence[VecNormalize] | None = None) -> None:
        super().__init__(venv)
        self._frozen_layers = normalizers_of(venv) if normalizers is None else normalizers

    def _call_frozen(self, method: Callable[[], T]) -> T:
        settings = [(layer, layer.training, layer.norm_reward) for layer in self._frozen_layers]
        for layer in self._frozen_layers:
            layer.training = layer.norm_reward = False
        try:
            return method()
        finally:
            for layer, training, norm_reward in settings:
                layer.training, layer.norm_reward = training, norm_reward

    def reset(self) -> VecEnvObs:
        return self._call_frozen(self.venv.reset)

    def step(self, actions: np.ndarray) -> VecEnvStepReturn:
        return self._call_frozen(lambda: self.venv.step(actions))

    def step_wait(self) -> VecEnvStepReturn:
        return self._call_frozen(self.venv.step_wait)
