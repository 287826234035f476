"""The on-policy algorithms. Each names its upstream class and the kind of action that its policy puts out."""

import sb3_contrib as contrib
import stable_baselines3 as sb3

from sb3_shapefix.algorithms.base import BaseMixin
from sb3_shapefix.spaces.actions import ActionKind
from sb3_shapefix.training.on_policy.trpo import TrpoUpdateMixin
from sb3_shapefix.training.on_policy.update import A2cUpdateMixin, PpoUpdateMixin


class PPO(BaseMixin, PpoUpdateMixin, sb3.PPO, actions=ActionKind.ANY):
    """Upstream's PPO, faster, for any observation and action space."""


class RecurrentPPO(BaseMixin, PpoUpdateMixin, contrib.RecurrentPPO, actions=ActionKind.ANY):
    """Upstream's RecurrentPPO, faster, for any observation and action space."""


class A2C(BaseMixin, A2cUpdateMixin, sb3.A2C, actions=ActionKind.ANY):
    """Upstream's A2C, faster, for any observation and action space."""


class TRPO(BaseMixin, TrpoUpdateMixin, contrib.TRPO, actions=ActionKind.ANY):
    """Upstream's TRPO, faster, for any observation and action space."""
