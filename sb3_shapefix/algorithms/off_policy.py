"""The off-policy algorithms. Each names its upstream class and the kind of action that its policy puts out."""

import math
import warnings
from functools import partial
from typing import Any

import numpy as np
import sb3_contrib as contrib
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise

from sb3_shapefix.algorithms.base import BaseMixin
from sb3_shapefix.algorithms.guarded import Guarded
from sb3_shapefix.algorithms.replay import ReplayMixin
from sb3_shapefix.errors import InputError, ShapefixWarning
from sb3_shapefix.signatures import like
from sb3_shapefix.spaces.actions import ActionKind


class OffPolicyMixin(Guarded, ReplayMixin):
    _exploring = False

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_exploring"]

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        noise: Any = action_noise and partial(self._shaped_noise, action_noise, n_envs)
        # Upstream explores through `predict`, and needs that action as the policy gave it.
        self._exploring = True
        try:
            return super()._sample_action(learning_starts, noise, n_envs)
        finally:
            self._exploring = False

    @like(BaseMixin.predict)
    def predict(self, *args: Any, **kwargs: Any) -> Any:
        if self._exploring:
            return super(BaseMixin, self).predict(*args, **kwargs)
        return super().predict(*args, **kwargs)

    def _shaped_noise(self, action_noise: ActionNoise, n_envs: int) -> np.ndarray:
        noise, shape = np.asarray(action_noise()), self.action_space.shape or ()
        given, flat = noise.shape[1:] if n_envs > 1 else noise.shape, (math.prod(shape),)
        native = self.native_action_space
        full = native.shape if isinstance(native, spaces.Box) else flat
        if noise.size == n_envs and len(full) == 1 < flat[0] and isinstance(native, spaces.Box):
            # Upstream's own tests do this, so it goes on working, with the same numbers.
            advice = f"action_noise gives one number, so all entries of an action move together. Give it shape {flat}."
            warnings.warn(advice, ShapefixWarning, stacklevel=1)
            return noise.reshape(n_envs, 1)
        if noise.size != n_envs * flat[0] or (flat != (1,) and given not in (flat, full, (1, *flat), (1, *full))):
            raise InputError(
                f"action_noise() returned shape {given}, but an action has shape {full}. Give the noise a mean and a "
                f"sigma of shape {flat}, so that each entry is explored on its own."
            )
        return noise.reshape(n_envs, *shape)


class SAC(OffPolicyMixin, sb3.SAC, actions=ActionKind.CONTINUOUS):
    """Upstream's SAC, for any fixed-size observation space and any tree of Box actions."""


class TD3(OffPolicyMixin, sb3.TD3, actions=ActionKind.CONTINUOUS):
    """Upstream's TD3, for any fixed-size observation space and any tree of Box actions."""


class DDPG(OffPolicyMixin, sb3.DDPG, actions=ActionKind.CONTINUOUS):
    """Upstream's DDPG, for any fixed-size observation space and any tree of Box actions."""


class TQC(OffPolicyMixin, contrib.TQC, actions=ActionKind.CONTINUOUS):
    """Upstream's TQC, for any fixed-size observation space and any tree of Box actions."""


class DQN(OffPolicyMixin, sb3.DQN, actions=ActionKind.ONE_CHOICE):
    """Upstream's DQN, for any fixed-size observation space and any tree of discrete actions."""


class QRDQN(OffPolicyMixin, contrib.QRDQN, actions=ActionKind.ONE_CHOICE):
    """Upstream's QRDQN, for any fixed-size observation space and any tree of discrete actions."""
