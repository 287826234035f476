"""A batch of stored transitions: gathering it from a buffer's tables, and making tensors of it."""

from typing import NamedTuple

import numpy as np
import torch as th
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

Arrays = dict[str, np.ndarray]

_CPU = th.device("cpu")


class Transitions(NamedTuple):
    """
    Copies of stored rows, before any normalisation.

    :param slots: Where each is stored: ``row * n_envs + env``
    :param dones: 1 where the episode terminated, which a time limit does not count as
    :param infos: None unless the buffer keeps infos. An entry is None if its row is from before that.
    """

    slots: np.ndarray
    observations: Arrays
    next_observations: Arrays
    rewards: np.ndarray
    dones: np.ndarray
    infos: np.ndarray | None


def gather(table: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """``table[rows, envs]``, several times faster."""
    return table.reshape((-1, *table.shape[2:])).take(slots, 0)


def read_transitions(buffer: HerReplayBuffer, slots: np.ndarray) -> Transitions:
    observations = {key: gather(table, slots) for key, table in buffer.observations.items()}
    next_observations = {key: gather(table, slots) for key, table in buffer.next_observations.items()}
    dones = buffer.dones.take(slots)
    (ends,) = dones.astype(bool).nonzero()
    dones[ends] -= buffer.timeouts.take(slots[ends])  # only there, as each look-up is a cache miss
    infos = None
    if buffer.copy_info_dict:
        infos, kept = np.empty(len(slots), object), slots < buffer.infos.size
        infos[kept] = buffer.infos.take(slots[kept])
    return Transitions(slots, observations, next_observations, buffer.rewards.take(slots), dones, infos)


def has_info(infos: np.ndarray) -> np.ndarray:
    return np.not_equal(infos, np.array(None))


def to_samples(buffer: HerReplayBuffer, batch: Transitions, normalizer: VecNormalize | None) -> DictReplayBufferSamples:
    """Normalise ``batch``, add its actions, and move it to the buffer's device."""
    tensor = th.from_numpy if buffer.device == _CPU else buffer.to_torch

    def tensors(observations: Arrays) -> dict[str, th.Tensor]:
        return {key: tensor(array) for key, array in dict(buffer._normalize_obs(observations, normalizer)).items()}

    return DictReplayBufferSamples(
        observations=tensors(batch.observations),
        actions=tensor(gather(buffer.actions, batch.slots)),
        next_observations=tensors(batch.next_observations),
        dones=tensor(batch.dones[:, None]),
        rewards=tensor(buffer._normalize_reward(batch.rewards[:, None], normalizer)),
    )


def concatenate(first: DictReplayBufferSamples, second: DictReplayBufferSamples) -> DictReplayBufferSamples:
    def join(one: dict | th.Tensor | None, other: dict) -> object:
        if isinstance(one, dict):
            return {key: th.cat((one[key], other[key])) for key in one}
        return None if one is None else th.cat((one, other))  # type: ignore[arg-type]

    return DictReplayBufferSamples._make(map(join, first, second))  # type: ignore[arg-type]
