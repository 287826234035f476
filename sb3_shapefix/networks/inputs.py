"""All that an actor-critic policy reads, in one form for its torch code and for the kernel."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch as th

from sb3_shapefix.type_aliases import Observation, TensorObservation

#: Hidden and cell states, each ``(n_layers, n_sequences, hidden_size)``
State: TypeAlias = Sequence[np.ndarray] | Sequence[th.Tensor]


class PolicyInputs(NamedTuple):
    """
    Rows that form sequences, which lie end to end. In a rollout, each env's row is a sequence of its own.

    :param state: For a recurrent policy, the actor's and the critic's state before each sequence
    :param episode_starts: ``(n_sequences,)``, true where the first row starts an episode; no other row does
    :param masks: ``(n_rows, n_choices)``, true where a choice is allowed
    :param lengths: ``(n_sequences,)``, in a recurrent policy's minibatch
    """

    obs: Observation | TensorObservation
    state: Sequence[State] | None = None
    episode_starts: np.ndarray | None = None
    masks: np.ndarray | None = None
    lengths: np.ndarray | None = None


def as_tensors(obs: Observation | TensorObservation, device: th.device) -> TensorObservation:
    if isinstance(obs, dict):
        return {key: th.as_tensor(value, device=device) for key, value in obs.items()}
    return th.as_tensor(obs, device=device)
