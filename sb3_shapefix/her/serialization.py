"""The pickled form of a hindsight buffer, and the reading of older forms and of upstream's."""

import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from sb3_shapefix.errors import CheckpointError

#: Format 1 has the attributes of upstream's buffer, with ``_functions``, ``_ends_on_success`` and ``_n_lone_steps``.
#: Format 2 has ``_functions``, ``successes``, ``n_steps``, ``gamma`` and ``findings`` besides upstream's.
FORMAT = 2

State = dict[str, Any]

_NOT_SAVED = ("env", "index", "_auditor", "_relabeller", "_discrete_keys", "_n_lone_steps")
_TABLES = ("actions", "rewards", "dones", "timeouts", "ep_start", "ep_length", "successes")
_KEYED_TABLES = ("observations", "next_observations")


def _map_tables(state: State, change: Callable[[np.ndarray], np.ndarray]) -> None:
    state.update({name: change(state[name]) for name in _TABLES})
    state.update({name: {key: change(array) for key, array in state[name].items()} for name in _KEYED_TABLES})


def pack(attributes: State, findings: State) -> State:
    """The attributes of a buffer without its empty rows. Functions go as bytes, as lambdas need cloudpickle."""
    state = {name: value for name, value in attributes.items() if name not in _NOT_SAVED}
    state.update(format=FORMAT, findings=findings, _functions=cloudpickle.dumps(attributes["_functions"]))
    if not state["full"]:
        _map_tables(state, lambda array: array[: state["pos"]])
    return state


def unpack(pickled: State) -> tuple[State, State]:
    """The attributes of a buffer and its findings, from what :func:`pack` or upstream's buffer wrote."""
    state = {"_functions": pickle.dumps({}), **pickled}
    version = state.pop("format", None)
    if version not in (None, 1, FORMAT):
        raise CheckpointError(
            f"This replay buffer was saved in format {version}, but this release of sb3_shapefix reads formats up to "
            f"{FORMAT}. Upgrade sb3-shapefix."
        )
    if version != FORMAT:
        state["successes"] = np.zeros(state["dones"].shape, bool)
        state["findings"] = {"ends_beyond_function": state.pop("_ends_on_success", False)}
    size = state["buffer_size"] if state["full"] else state["pos"]
    if version is None:  # upstream has a dict in every row, even where it keeps no info
        state["infos"] = state["infos"][: size if state["copy_info_dict"] else 0].copy()

    def padded(rows: np.ndarray) -> np.ndarray:
        array = np.zeros((state["buffer_size"], *rows.shape[1:]), rows.dtype)
        array[:size] = rows[:size]
        return array

    if not state["full"]:
        _map_tables(state, padded)
    findings = state.pop("findings")
    return {**state, "_functions": pickle.loads(state["_functions"])}, findings
