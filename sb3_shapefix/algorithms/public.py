"""The eleven algorithms. Each names its upstream class and the kind of action that its policy puts out."""

from typing import Any

import numpy as np
import sb3_contrib as contrib
import stable_baselines3 as sb3

from sb3_shapefix.algorithms.adapted import Adapted
from sb3_shapefix.algorithms.guarded import GuardedOnPolicy
from sb3_shapefix.algorithms.off_policy import AdaptedOffPolicy
from sb3_shapefix.errors import InputError
from sb3_shapefix.ppo.algorithm import FastPPO
from sb3_shapefix.spaces.actions import ActionKind
from sb3_shapefix.spaces.values import Misfit


class PPO(Adapted, FastPPO, sb3.PPO, actions=ActionKind.ANY):
    """Upstream's PPO, faster, for any fixed-size observation and action space."""


class RecurrentPPO(Adapted, FastPPO, contrib.RecurrentPPO, actions=ActionKind.ANY):
    """Upstream's RecurrentPPO, faster, for any fixed-size observation and action space."""


class A2C(Adapted, GuardedOnPolicy, sb3.A2C, actions=ActionKind.ANY):
    """Upstream's A2C, for any fixed-size observation and action space."""


class TRPO(Adapted, GuardedOnPolicy, contrib.TRPO, actions=ActionKind.ANY):
    """Upstream's TRPO, for any fixed-size observation and action space."""


class MaskablePPO(Adapted, GuardedOnPolicy, contrib.MaskablePPO, actions=ActionKind.CHOICES):
    """Upstream's MaskablePPO, for any fixed-size observation space and any tree of discrete actions."""

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, tuple[np.ndarray, ...] | None]:
        """As :meth:`PPO.predict`. ``action_masks`` is flat, or shaped like the action."""
        observation, lead = self._intake.read(observation)
        if action_masks is not None:
            try:
                action_masks = self._action_codec.masks.read(action_masks, *lead)
            except Misfit as misfit:
                raise InputError(f"predict() got {misfit}") from None
        return self._act(observation, lead, state, episode_start, deterministic, action_masks=action_masks)


class SAC(AdaptedOffPolicy, sb3.SAC, actions=ActionKind.CONTINUOUS):
    """Upstream's SAC, for any fixed-size observation space and any tree of Box actions."""


class TD3(AdaptedOffPolicy, sb3.TD3, actions=ActionKind.CONTINUOUS):
    """Upstream's TD3, for any fixed-size observation space and any tree of Box actions."""


class DDPG(AdaptedOffPolicy, sb3.DDPG, actions=ActionKind.CONTINUOUS):
    """Upstream's DDPG, for any fixed-size observation space and any tree of Box actions."""


class TQC(AdaptedOffPolicy, contrib.TQC, actions=ActionKind.CONTINUOUS):
    """Upstream's TQC, for any fixed-size observation space and any tree of Box actions."""


class DQN(AdaptedOffPolicy, sb3.DQN, actions=ActionKind.ONE_CHOICE):
    """Upstream's DQN, for any fixed-size observation space and any tree of discrete actions."""


class QRDQN(AdaptedOffPolicy, contrib.QRDQN, actions=ActionKind.ONE_CHOICE):
    """Upstream's QRDQN, for any fixed-size observation space and any tree of discrete actions."""
