"""The algorithms that take action masks."""

from typing import Any, ClassVar, TypeVar

import numpy as np
import sb3_contrib as contrib
from gymnasium import spaces
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_shapefix.algorithms.base import BaseMixin, Prediction
from sb3_shapefix.errors import InputError
from sb3_shapefix.networks import maskable_policies as policies
from sb3_shapefix.networks.sequences import unwrapped
from sb3_shapefix.spaces.actions import ActionKind, MixedBox
from sb3_shapefix.spaces.values import InvalidValue
from sb3_shapefix.training.on_policy import buffers
from sb3_shapefix.training.on_policy.update import PpoUpdateMixin

SelfModel = TypeVar("SelfModel", bound="MaskableRecurrentPPO")


class MaskableMixin(BaseMixin):
    """Reads the masks that ``predict`` is given."""

    _maskable: ClassVar[bool] = True

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> Prediction:
        """As :meth:`PPO.predict`. ``action_masks`` is flat, or shaped like the action without its Boxes."""
        observation, batch_shape = self._predict_input.read(observation)
        if action_masks is not None:
            try:
                action_masks = self._action_codec.masks.read(action_masks, *batch_shape)
            except InvalidValue as invalid:
                raise InputError(f"predict() got {invalid}") from None
        return self._act(observation, batch_shape, state, episode_start, deterministic, action_masks=action_masks)


class _AnyActionSpace(OnPolicyAlgorithm):
    """Stands after upstream's MaskablePPO, and drops its list of spaces: the action codec has checked the space."""

    def __init__(self, *args: Any, supported_action_spaces: object, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)


class _UpstreamMaskablePPO(contrib.MaskablePPO, _AnyActionSpace):
    __doc__ = contrib.MaskablePPO.__doc__


class MaskablePPO(MaskableMixin, PpoUpdateMixin, _UpstreamMaskablePPO, actions=ActionKind.CHOICES):
    """Upstream's MaskablePPO, faster, for any observation space and any action that has a discrete part."""

    def _setup_model(self) -> None:
        if self.rollout_buffer_class is None and isinstance(self.action_space, MixedBox):
            keyed = isinstance(self.observation_space, spaces.Dict)
            self.rollout_buffer_class = buffers.MaskableMixedDictBuffer if keyed else buffers.MaskableMixedBuffer
        super()._setup_model()


class MaskableRecurrentPPO(MaskableMixin, PpoUpdateMixin, contrib.RecurrentPPO, actions=ActionKind.CHOICES):
    """RecurrentPPO with MaskablePPO's action masks. Its arguments are RecurrentPPO's:"""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpLstmPolicy": policies.MaskableRecurrentPolicy,
        "CnnLstmPolicy": policies.MaskableRecurrentCnnPolicy,
        "MultiInputLstmPolicy": policies.MaskableRecurrentMultiInputPolicy,
    }

    def _setup_model(self) -> None:
        super()._setup_model()
        if not isinstance(unwrapped(self.policy), policies.MaskableRecurrentPolicy):
            raise InputError(
                f"MaskableRecurrentPPO got a {type(self.policy).__name__}, which takes no action masks. Pass "
                f"one of {', '.join(map(repr, self.policy_aliases))}, or a subclass of MaskableRecurrentPolicy."
            )
        keyed = isinstance(self.observation_space, spaces.Dict)
        self.rollout_buffer.__class__ = (
            buffers.MaskableRecurrentDictBuffer if keyed else buffers.MaskableRecurrentBuffer
        )
        self.rollout_buffer.reset()

    def learn(
        self: SelfModel,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "MaskableRecurrentPPO",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        use_masking: bool = True,
    ) -> SelfModel:
        """As :meth:`RecurrentPPO.learn`. With ``use_masking=False``, the env is not asked for masks."""
        learn: Any = contrib.MaskablePPO.learn
        settings = callback, log_interval, tb_log_name, reset_num_timesteps, use_masking, progress_bar
        return learn(self, total_timesteps, *settings)
