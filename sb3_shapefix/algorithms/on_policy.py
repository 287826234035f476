"""The on-policy algorithms. Each names its upstream class and the kind of action that its policy puts out."""

from typing import Any

import numpy as np
import sb3_contrib as contrib
import stable_baselines3 as sb3

from sb3_shapefix.algorithms.base import BaseMixin
from sb3_shapefix.errors import InputError
from sb3_shapefix.spaces.actions import ActionKind
from sb3_shapefix.spaces.values import InvalidValue
from sb3_shapefix.training.on_policy.trpo import TrpoUpdateMixin
from sb3_shapefix.training.on_policy.update import A2cUpdateMixin, PpoUpdateMixin


class PPO(BaseMixin, PpoUpdateMixin, sb3.PPO, actions=ActionKind.ANY):
    """Upstream's PPO, faster, for any fixed-size observation and action space."""


class RecurrentPPO(BaseMixin, PpoUpdateMixin, contrib.RecurrentPPO, actions=ActionKind.ANY):
    """Upstream's RecurrentPPO, faster, for any fixed-size observation and action space."""


class A2C(BaseMixin, A2cUpdateMixin, sb3.A2C, actions=ActionKind.ANY):
    """Upstream's A2C, faster, for any fixed-size observation and action space."""


class TRPO(BaseMixin, TrpoUpdateMixin, contrib.TRPO, actions=ActionKind.ANY):
    """Upstream's TRPO, faster, for any fixed-size observation and action space."""


class MaskablePPO(BaseMixin, PpoUpdateMixin, contrib.MaskablePPO, actions=ActionKind.CHOICES):
    """Upstream's MaskablePPO, faster, for any fixed-size observation space and any tree of discrete actions."""

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, tuple[np.ndarray, ...] | None]:
        """As :meth:`PPO.predict`. ``action_masks`` is flat, or shaped like the action."""
        observation, batch_shape = self._predict_input.read(observation)
        if action_masks is not None:
            try:
                action_masks = self._action_codec.masks.read(action_masks, *batch_shape)
            except InvalidValue as invalid:
                raise InputError(f"predict() got {invalid}") from None
        return self._act(observation, batch_shape, state, episode_start, deterministic, action_masks=action_masks)
