"""Generalized advantage estimation, with only the recurrence left in the loop."""

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_shapefix.overrides import uses_default_methods


def compute_returns_and_advantage(buffer: RolloutBuffer, last_values: th.Tensor, dones: np.ndarray) -> None:
    """``buffer.compute_returns_and_advantage``, to the last bit."""
    if not uses_default_methods(buffer, RolloutBuffer, "compute_returns_and_advantage"):
        buffer.compute_returns_and_advantage(last_values=last_values, dones=dones)
        return
    goes_on = 1.0 - np.vstack([buffer.episode_starts[1:], dones.astype(np.float32)])
    next_values = np.vstack([buffer.values[1:], last_values.numpy(force=True).flatten()])
    advantages = buffer.rewards + buffer.gamma * next_values * goes_on - buffer.values
    decay = buffer.gamma * buffer.gae_lambda * goes_on
    later = advantages[-1]
    for advantage, weight in zip(advantages[-2::-1], decay[-2::-1], strict=True):
        advantage += weight * later
        later = advantage
    buffer.advantages[:] = advantages
    buffer.returns = buffer.advantages + buffer.values
