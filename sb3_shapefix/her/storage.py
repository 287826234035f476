"""Finding the ends of episodes that ``done`` does not mark, and keeping infos."""

from collections.abc import Sequence

import numpy as np
from stable_baselines3 import HerReplayBuffer

from sb3_shapefix.her.transitions import Arrays
from sb3_shapefix.type_aliases import Info


def envs_that_were_reset(buffer: HerReplayBuffer, tables: Arrays, row: int, envs: np.ndarray | None) -> set[int]:
    """
    An observation that is not the last step's outcome means that the env was reset, as a new ``learn`` does.

    :param tables: Hold the new observations in ``row``
    :param envs: Those with an open episode, or None for all
    """
    found: set[int] = set()
    for key, table in buffer.next_observations.items():
        new, last = tables[key][row], table[buffer.pos - 1]
        if envs is not None:
            new, last = new.take(envs, axis=0), last.take(envs, axis=0)
        # As bytes, with one copy: that is fast, and a NaN equals itself there.
        if not last.tobytes().startswith(new):
            rows = zip(range(buffer.n_envs) if envs is None else envs.tolist(), new, last, strict=True)
            found.update(env for env, one, other in rows if one.tobytes() != other.tobytes())
    return found


def repeat_previous_row(buffer: HerReplayBuffer, row: int, env: int) -> None:
    """Replace a row that is no real transition, as the ring can have no holes."""
    for table in [*buffer.observations.values(), *buffer.next_observations.values(), buffer.actions, buffer.rewards]:
        table[row, env] = table[row - 1, env]
    if row < len(buffer.infos):
        buffer.infos[row, env] = buffer.infos[row - 1, env]


def keep_infos(buffer: HerReplayBuffer, row: int, infos: Sequence[Info]) -> None:
    """The table grows as it is filled, as even an empty array of objects takes time and memory."""
    if row >= len(buffer.infos):
        grown = np.empty((min(2 * row + 1, buffer.buffer_size), buffer.n_envs), object)
        grown[: len(buffer.infos)] = buffer.infos
        buffer.infos = grown
    buffer.infos[row] = infos
