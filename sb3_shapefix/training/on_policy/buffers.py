"""Rollout buffers with action masks beyond sb3-contrib's: for mixed actions, and with LSTM states."""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import numpy as np
import torch as th
from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer, MaskableRolloutBuffer
from sb3_contrib.common.recurrent.buffers import RecurrentDictRolloutBuffer, RecurrentRolloutBuffer
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from sb3_shapefix.spaces.actions import MixedBox
from sb3_shapefix.spaces.tree import categories
from sb3_shapefix.type_aliases import TensorObservation


def _allow_everything(buffer: "MaskableRolloutBuffer | MaskableDictRolloutBuffer | _StoresMasks") -> None:
    space = buffer.action_space
    buffer.mask_dims = int((space.nvec if isinstance(space, MixedBox) else categories(space)[1]).sum())
    buffer.action_masks = np.ones((buffer.buffer_size, buffer.n_envs, buffer.mask_dims), np.float32)


class MaskableMixedBuffer(MaskableRolloutBuffer):
    """sb3-contrib's buffer without its ``reset``, which refuses a Box."""

    def reset(self) -> None:
        _allow_everything(self)
        RolloutBuffer.reset(self)


class MaskableMixedDictBuffer(MaskableDictRolloutBuffer):
    """The same for Dict observations."""

    def reset(self) -> None:
        _allow_everything(self)
        DictRolloutBuffer.reset(self)


class MaskableRecurrentSamples(NamedTuple):
    """A recurrent buffer's padded samples. ``mask`` marks the real rows; padded ones allow every action."""

    observations: TensorObservation
    actions: th.Tensor
    old_values: th.Tensor
    old_log_prob: th.Tensor
    advantages: th.Tensor
    returns: th.Tensor
    lstm_states: RNNStates
    episode_starts: th.Tensor
    mask: th.Tensor
    action_masks: th.Tensor


class _StoresMasks(RolloutBuffer):
    """Goes before a recurrent buffer."""

    action_masks: np.ndarray
    mask_dims: int
    pad: Callable[..., th.Tensor]

    def reset(self) -> None:
        _allow_everything(self)
        super().reset()

    def add(self, *args: Any, action_masks: np.ndarray | None = None, **kwargs: Any) -> None:
        if action_masks is not None:
            self.action_masks[self.pos] = action_masks.reshape(self.n_envs, self.mask_dims)
        super().add(*args, **kwargs)

    def get(self, batch_size: int | None = None) -> Generator[Any, None, None]:
        if self.full and not self.generator_ready:
            self.action_masks = self.swap_and_flatten(self.action_masks)
        yield from super().get(batch_size)

    def _get_samples(self, batch_inds: np.ndarray, *args: Any, **kwargs: Any) -> Any:
        samples = super()._get_samples(batch_inds, *args, **kwargs)
        masks = self.pad(self.action_masks[batch_inds], padding_value=1.0).reshape(-1, self.mask_dims)
        return MaskableRecurrentSamples._make([*samples, masks])


class MaskableRecurrentBuffer(_StoresMasks, RecurrentRolloutBuffer):
    """sb3-contrib's recurrent buffer, with the masks of each step."""


class MaskableRecurrentDictBuffer(_StoresMasks, RecurrentDictRolloutBuffer):
    """The same for Dict observations."""


RECURRENT_BUFFERS = (RecurrentRolloutBuffer, RecurrentDictRolloutBuffer)
MASKABLE_BUFFERS = (MaskableRolloutBuffer, MaskableDictRolloutBuffer, _StoresMasks)
