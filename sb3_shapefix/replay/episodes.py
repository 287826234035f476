"""Where the episodes in a buffer end, so that no n-step window runs from one into the next."""

import warnings

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

from sb3_shapefix.envs.preprocessing import per_key
from sb3_shapefix.errors import InputError
from sb3_shapefix.replay.sampling import N_STEP_BUFFERS, STANDARD_BUFFERS, NStepDictReplayBuffer
from sb3_shapefix.replay.tables import gather, has_standard_tables, newest_slots

_ENTRIES_PER_SCAN = 1_000_000


def _cut(buffer: ReplayBuffer, slots: np.ndarray) -> None:
    """End episodes at ``slots``, unless they end there anyway. Their last values are still bootstrapped."""
    slots = slots[buffer.dones.take(slots) == 0]
    if buffer.optimize_memory_usage:  # the next observation is about to be lost, so there is nothing to bootstrap from
        buffer.dones.put(slots, 1)
    elif buffer.handle_timeout_termination or isinstance(buffer, N_STEP_BUFFERS):
        buffer.timeouts.put(slots, 1)


def end_episodes(buffer: ReplayBuffer) -> None:
    """Mark that the next step to be stored does not continue the newest one."""
    if hasattr(buffer, "end_episodes"):
        buffer.end_episodes()
    elif isinstance(buffer, HerReplayBuffer):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The last trajectory")
            buffer.truncate_last_trajectory()
    elif has_standard_tables(buffer) and buffer.size():
        _cut(buffer, (buffer.pos - 1) % buffer.buffer_size * buffer.n_envs + np.arange(buffer.n_envs))


def cut_at_jumps(buffer: ReplayBuffer, n_rows: int) -> None:
    """Among the newest ``n_rows``, end an episode wherever a step does not start from the outcome of the one before."""
    slots = newest_slots(buffer, min(n_rows, buffer.size()))[:-1].ravel()
    for key, table in per_key(buffer.observations).items():
        count = max(1, _ENTRIES_PER_SCAN // max(1, np.prod(table.shape[2:], dtype=int)))
        for start in range(0, len(slots), count):
            chunk = slots[start : start + count]
            outcomes = gather(per_key(buffer.next_observations)[key], chunk)
            starts = gather(table, (chunk + buffer.n_envs) % buffer.dones.size)
            _cut(buffer, chunk[(outcomes != starts).reshape(len(chunk), -1).any(axis=1)])


def set_n_steps(buffer: ReplayBuffer, n_steps: int, gamma: float) -> bool:
    """Make ``buffer`` give returns over ``n_steps`` steps, and tell whether it can. A standard one changes class."""
    if n_steps < 1:
        raise InputError(f"n_steps is {n_steps}. Use 1 for one-step returns, or more.")
    if type(buffer) in STANDARD_BUFFERS:
        if n_steps > 1 and buffer.optimize_memory_usage:
            raise InputError(f"n_steps={n_steps} needs a replay buffer without optimize_memory_usage. Leave one out.")
        classes = (DictReplayBuffer, NStepDictReplayBuffer)
        buffer.__class__ = (classes if isinstance(buffer, classes) else (ReplayBuffer, NStepReplayBuffer))[n_steps > 1]
        vars(buffer).pop("n_steps", None)
        vars(buffer).pop("gamma", None)
    if not isinstance(buffer, N_STEP_BUFFERS):
        return n_steps == 1
    buffer.n_steps, buffer.gamma = n_steps, gamma
    if not isinstance(buffer, HerReplayBuffer):  # which finds upstream's unmarked resets itself
        cut_at_jumps(buffer, buffer.size())
    return True
