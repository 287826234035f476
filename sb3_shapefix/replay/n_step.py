"""N-step returns: the window of transitions that follows a sampled one, and its discounted sum."""

from functools import lru_cache

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer


class NStepSettings:
    """A base for buffers that compute n-step returns. The model keeps both attributes equal to its own."""

    n_steps: int = 1
    gamma: float = 0.99


def windows(buffer: ReplayBuffer, slots: np.ndarray, n_steps: int) -> tuple[np.ndarray, np.ndarray]:
    """
    Find the transitions that follow each of ``slots`` in its env.

    :return: Their slots, and whether the window must end there, both ``(batch, n_steps)``. It ends with its episode,
        at the newest row, or at its last column. Slots after the first end mean nothing.
    """
    n_envs, size = buffer.n_envs, buffer.dones.size
    window = slots[:, None] + np.arange(0, n_steps * n_envs, n_envs)
    if buffer.pos + n_steps > buffer.buffer_size or buffer.full:
        window %= size
    ends = np.logical_or(buffer.dones.take(window), buffer.timeouts.take(window))
    ends |= window // n_envs == (buffer.pos - 1) % buffer.buffer_size
    ends[:, -1] = True
    return window, ends


@lru_cache(maxsize=8)
def _by_last_column(n_steps: int, gamma: float) -> tuple[np.ndarray, np.ndarray]:
    """For each column in which a window can end: the weights of its rewards, and the discount of what follows."""
    powers = (gamma ** np.arange(n_steps + 1, dtype=np.float32)).astype(np.float32)
    return np.tri(n_steps, dtype=np.float32) * powers[:-1], powers[1:, None]


def n_step_returns(rewards: np.ndarray, ends: np.ndarray, gamma: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """
    Sum each window's discounted rewards, up to and including its first end.

    :param rewards: ``(batch, n_steps)``
    :param ends: As :func:`windows` gives them, with any further ends added
    :return: The returns and the discounts for bootstrapping, both ``(batch, 1)``, and the column of each first end
    """
    weights, discounts = _by_last_column(ends.shape[1], float(gamma))
    last = ends.argmax(axis=1)
    return np.add.reduce(rewards * weights.take(last, 0), axis=1, keepdims=True), discounts.take(last, 0), last
