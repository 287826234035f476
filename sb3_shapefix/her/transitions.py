"""A batch of stored transitions: gathering it, summing its n-step windows, and making tensors of it."""

from typing import NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import DictReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_shapefix.her.storage import EpisodeStorage, infos_at
from sb3_shapefix.replay.n_step import n_step_returns, windows
from sb3_shapefix.replay.sampling import normalize
from sb3_shapefix.replay.tables import gather
from sb3_shapefix.type_aliases import Arrays

Rows = np.ndarray | slice


class Transitions(NamedTuple):
    """
    Copies of stored steps, before any normalisation.

    :param slots: Where each is stored: ``row * n_envs + env``
    :param dones: 1 where the episode terminated, which a time limit does not count as
    :param timeouts: 1 where it was truncated
    :param success_table: The buffer's ``successes``, to look up those few slots that terminated
    :param infos: None unless the buffer keeps infos. An entry is None if its step is from before that.
    :param inherited: Which are from an earlier env with other rewards or ends. None if there are no such steps.
    """

    slots: np.ndarray
    observations: Arrays
    next_observations: Arrays
    rewards: np.ndarray
    dones: np.ndarray
    timeouts: np.ndarray
    success_table: np.ndarray
    infos: np.ndarray | None
    inherited: np.ndarray | None


def read_transitions(buffer: EpisodeStorage, slots: np.ndarray, inherited: np.ndarray | None = None) -> Transitions:
    observations = {key: gather(table, slots) for key, table in buffer.observations.items()}
    next_observations = {key: gather(table, slots) for key, table in buffer.next_observations.items()}
    timeouts = buffer.timeouts.take(slots)
    dones = buffer.dones.take(slots) - timeouts
    infos = infos_at(buffer.infos, slots) if buffer.copy_info_dict else None
    rewards = buffer.rewards.take(slots)
    return Transitions(
        slots, observations, next_observations, rewards, dones, timeouts, buffer.successes, infos, inherited
    )


def has_info(infos: np.ndarray) -> np.ndarray:
    return np.not_equal(infos, np.array(None))


def window_slots(buffer: EpisodeStorage, slots: np.ndarray, n_steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The ``n_steps`` slots from each of ``slots`` on, flat, and where each window ends. It repeats that last slot."""
    _, ends = windows(buffer, slots, n_steps)
    shifts = np.minimum(np.arange(n_steps), ends.argmax(axis=1)[:, None])
    return ((slots[:, None] + shifts * buffer.n_envs) % buffer.dones.size).ravel(), ends


def sum_windows(steps: Transitions, ends: np.ndarray, gamma: float) -> tuple[Transitions, np.ndarray]:
    """Turn each window of ``steps`` into one transition, which stops at its first end. Also return the discounts."""
    ends = ends | (steps.dones.reshape(ends.shape) > 0)
    returns, discounts, last_columns = n_step_returns(steps.rewards.reshape(ends.shape), ends, gamma)
    first = np.arange(0, ends.size, ends.shape[1])
    last = first + last_columns
    summed = steps._replace(
        slots=steps.slots[first],
        observations={key: array.take(first, 0) for key, array in steps.observations.items()},
        next_observations={key: array.take(last, 0) for key, array in steps.next_observations.items()},
        rewards=returns[:, 0],
        dones=steps.dones[last],
    )
    return summed, discounts


def to_samples(
    buffer: EpisodeStorage, batch: Transitions, discounts: np.ndarray | None, normalizer: VecNormalize | None
) -> DictReplayBufferSamples:
    """Normalise the observations of ``batch``, add its actions, and move it to the buffer's device."""
    tensor = th.from_numpy if buffer.device.type == "cpu" else buffer.to_torch
    both: list = [batch.observations, batch.next_observations]
    if normalizer is not None:
        both = normalize(normalizer, *both)
    observations, next_observations = both
    return DictReplayBufferSamples(
        {key: tensor(array) for key, array in observations.items()},
        tensor(gather(buffer.actions, batch.slots)),
        {key: tensor(array) for key, array in next_observations.items()},
        tensor(batch.dones[:, None]),
        tensor(batch.rewards[:, None]),
        None if discounts is None else tensor(discounts),
    )


def concatenate(first: DictReplayBufferSamples, second: DictReplayBufferSamples) -> DictReplayBufferSamples:
    def join(one: dict | th.Tensor | None, other: dict) -> object:
        if isinstance(one, dict):
            return {key: th.cat((one[key], other[key])) for key in one}
        return None if one is None else th.cat((one, other))  # type: ignore[arg-type]

    return DictReplayBufferSamples._make(map(join, first, second))  # type: ignore[arg-type]
