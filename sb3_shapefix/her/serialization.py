"""The pickled form of a hindsight buffer, and the reading of upstream's."""

import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from sb3_shapefix.errors import CheckpointError

#: Format 1 has the attributes of upstream's buffer, and ``_functions``, ``_ends_on_success`` and ``_n_lone_steps``.
FORMAT = 1

State = dict[str, Any]

_NOT_SAVED = ("env", "_index", "_auditor", "_relabeller")
_TABLES = ("actions", "rewards", "dones", "timeouts", "ep_start", "ep_length")
_KEYED_TABLES = ("observations", "next_observations")


def _map_tables(state: State, change: Callable[[np.ndarray], np.ndarray]) -> None:
    state.update({name: change(state[name]) for name in _TABLES})
    state.update({name: {key: change(array) for key, array in state[name].items()} for name in _KEYED_TABLES})


def pack(attributes: State) -> State:
    """The attributes of a buffer without its empty rows. Functions go as bytes, as lambdas need cloudpickle."""
    state = {name: value for name, value in attributes.items() if name not in _NOT_SAVED}
    state.update(format=FORMAT, _functions=cloudpickle.dumps(attributes["_functions"]))
    if not state["full"]:
        _map_tables(state, lambda array: array[: state["pos"]])
    return state


def unpack(state: State) -> State:
    """The attributes of a buffer, from what :func:`pack` or upstream's buffer wrote."""
    state = {"_n_lone_steps": 0, **state}
    version = state.pop("format", None)
    if version is None:
        return _from_upstream(state)
    if version != FORMAT:
        raise CheckpointError(
            f"This replay buffer was saved in format {version}, but this release of sb3_shapefix reads format "
            f"{FORMAT}. Upgrade sb3-shapefix."
        )

    def padded(rows: np.ndarray) -> np.ndarray:
        array = np.zeros((state["buffer_size"], *rows.shape[1:]), rows.dtype)
        array[: len(rows)] = rows
        return array

    if not state["full"]:
        _map_tables(state, padded)
    return {**state, "_functions": pickle.loads(state["_functions"])}


def _from_upstream(state: State) -> State:
    """Index the episodes anew: upstream forgets the rest of one that it starts to overwrite, and merges others."""
    size, pos = state["buffer_size"], state["pos"]
    rows = (pos + np.arange(size)) % size if state["full"] else np.arange(pos)  # oldest first
    start, length = np.zeros_like(state["ep_start"]), np.zeros_like(state["ep_length"])
    open_start = np.zeros_like(state["_current_ep_start"])
    for env in range(state["n_envs"] if len(rows) else 0):
        resets = np.zeros(size, bool)
        for key, after in state["next_observations"].items():
            before, after = state["observations"][key][:, env], after[:, env]
            for first in range(0, len(rows) - 1, 4096):  # in pieces, as images fill the memory
                piece = rows[first : first + 4097]
                resets[piece[:-1]] |= (after[piece[:-1]] != before[piece[1:]]).reshape(len(piece) - 1, -1).any(1)
        resets &= state["dones"][:, env] == 0
        if state["full"] and not (resets.any() or state["dones"][:, env].any()):
            resets[rows[-1]] = True  # one episode fills the ring, and must end to leave room
        state["dones"][resets, env] = state["timeouts"][resets, env] = True
        stops = np.append(0, np.flatnonzero(state["dones"][rows, env]) + 1)
        lengths = np.diff(stops)
        start[rows[: stops[-1]], env] = np.repeat(rows[stops[:-1]], lengths)
        length[rows[: stops[-1]], env] = np.repeat(lengths, lengths)
        open_start[env] = (rows[0] + stops[-1]) % size
    infos = state["infos"][: len(rows) if state["copy_info_dict"] else 0].copy()
    index = {"ep_start": start, "ep_length": length, "_current_ep_start": open_start}
    return {**state, **index, "infos": infos, "_functions": {}, "_ends_on_success": False}
