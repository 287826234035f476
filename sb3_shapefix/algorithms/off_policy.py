"""The off-policy algorithms. Each names its upstream class, the kind of action that it puts out, and its loss."""

import numpy as np
import sb3_contrib as contrib
import stable_baselines3 as sb3

from sb3_shapefix.algorithms.base import BaseMixin
from sb3_shapefix.algorithms.replay import ReplayMixin
from sb3_shapefix.spaces.actions import ActionKind
from sb3_shapefix.training.losses.dqn import DqnLearner, QrdqnLearner
from sb3_shapefix.training.losses.sac import SacLearner, TqcLearner
from sb3_shapefix.training.losses.td3 import Td3Learner
from sb3_shapefix.training.off_policy.rollout import OffPolicyRolloutMixin
from sb3_shapefix.training.off_policy.update import OffPolicyUpdateMixin
from sb3_shapefix.type_aliases import Observation


class OffPolicyMixin(ReplayMixin, OffPolicyRolloutMixin, OffPolicyUpdateMixin):
    """All that the off-policy algorithms share."""

    def _policy_actions(self, observation: Observation) -> np.ndarray:
        if getattr(self.predict, "__func__", None) is BaseMixin.predict:
            return super()._policy_actions(observation)
        # Upstream explores through a subclass's own `predict`, which here gives the env's own actions.
        actions = self.predict(observation, deterministic=False)[0]
        return actions if self._action_codec.identity else self._action_codec.encode(actions)[0]


class SAC(OffPolicyMixin, sb3.SAC, actions=ActionKind.CONTINUOUS):
    """Upstream's SAC, faster, for any observation space and any tree of Box actions."""

    _learner_class = SacLearner


class TD3(OffPolicyMixin, sb3.TD3, actions=ActionKind.CONTINUOUS):
    """Upstream's TD3, faster, for any observation space and any tree of Box actions."""

    _learner_class = Td3Learner


class DDPG(OffPolicyMixin, sb3.DDPG, actions=ActionKind.CONTINUOUS):
    """Upstream's DDPG, faster, for any observation space and any tree of Box actions."""

    _learner_class = Td3Learner


class TQC(OffPolicyMixin, contrib.TQC, actions=ActionKind.CONTINUOUS):
    """Upstream's TQC, faster, for any observation space and any tree of Box actions."""

    _learner_class = TqcLearner


class CrossQ(OffPolicyMixin, contrib.CrossQ, actions=ActionKind.CONTINUOUS):
    """Upstream's CrossQ, for any observation space and any tree of Box actions."""

    # Upstream has one name for its one policy, whose extractor is chosen here by the space.
    policy_aliases = dict.fromkeys(("MlpPolicy", "MultiInputPolicy"), contrib.CrossQ.policy_aliases["MlpPolicy"])


class DQN(OffPolicyMixin, sb3.DQN, actions=ActionKind.ONE_CHOICE):
    """Upstream's DQN, faster, for any observation space and any tree of discrete actions."""

    _learner_class = DqnLearner
    _epsilon_greedy = True


class QRDQN(OffPolicyMixin, contrib.QRDQN, actions=ActionKind.ONE_CHOICE):
    """Upstream's QRDQN, faster, for any observation space and any tree of discrete actions."""

    _learner_class = QrdqnLearner
    _epsilon_greedy = True
