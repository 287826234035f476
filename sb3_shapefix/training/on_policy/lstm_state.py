"""Check the ``state`` and ``episode_start`` given to a recurrent ``predict``."""

import math
import sys
import warnings

import numpy as np
from numpy.typing import ArrayLike

from sb3_shapefix.errors import InputError, ShapefixWarning
from sb3_shapefix.type_aliases import LstmState

_FORGETTING = """\
predict() was called again without `state` in the middle of an episode, so the LSTM forgets everything between steps. \
Let `sb3_shapefix.Agent(model)` keep the state, with `agent.reset()` and `agent.act(obs)`, or pass it back in:

    state = None  # and again after every reset
    while not done:
        action, state = model.predict(obs, state=state)

With a VecEnv, also pass `episode_start=dones`. To start afresh on purpose, pass `episode_start=True` for each env."""


def warn_of_forgetting() -> None:
    """Warn, at the first caller outside this package."""
    level = 1
    while sys._getframe(level - 1).f_globals.get("__name__", "").startswith("sb3_shapefix."):
        level += 1
    warnings.warn(_FORGETTING, ShapefixWarning, stacklevel=level)


def checked_state(state: tuple[np.ndarray, ...] | None, shape: tuple[int, int, int]) -> LstmState:
    """
    Return ``state`` as two float32 arrays; zeros if it is None.

    :param shape: ``(n_layers, n_envs, hidden_size)``
    """
    if state is None:
        return np.zeros(shape, np.float32), np.zeros(shape, np.float32)
    remedy = "Pass the state that predict() last returned for these envs, or None to start afresh."
    try:
        hidden, cell = state
        hidden, cell = np.array(hidden, np.float32), np.array(cell, np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"predict() got a state of type {type(state).__name__} that is not a pair of arrays, "
            f"each of shape {shape}. {remedy}"
        ) from error
    for part in hidden, cell:
        if part.shape != shape:
            sizes = f": it is for {part.shape[1]} env(s)" if part.ndim == 3 and part.shape[1] != shape[1] else ""
            raise InputError(
                f"predict() got a state of shape {part.shape}{sizes}, but the observation is for {shape[1]} env(s) "
                f"and needs (n_layers, n_envs, hidden_size) = {shape}. {remedy}"
            )
    if not math.isfinite(np.vdot(hidden, cell)) and not (np.isfinite(hidden).all() and np.isfinite(cell).all()):
        raise InputError(f"predict() got a state that holds NaN or infinity. {remedy}")
    return hidden, cell


def checked_episode_start(episode_start: ArrayLike | None, n_envs: int) -> np.ndarray:
    """Return ``episode_start`` as booleans of shape ``(n_envs,)``; all False if it is None."""
    if episode_start is None:
        return np.zeros(n_envs, bool)
    try:
        flags = np.asarray(episode_start).reshape(-1)
    except ValueError:  # Ragged
        flags = np.empty(0)
    if len(flags) != n_envs or (flags.dtype != bool and not all(flag in (0, 1) for flag in flags.tolist())):
        raise InputError(
            f"predict() got episode_start={episode_start!r}, but the observation is for {n_envs} env(s). "
            f"Pass {n_envs} boolean(s), such as the `dones` of the last step."
        )
    return flags.astype(bool, copy=False)


def shape_of(state: object) -> tuple[int, ...] | None:
    """The shape of ``state``'s arrays if it is laid out as upstream's. A policy's own ``predict`` may differ."""
    shapes = [getattr(part, "shape", ()) for part in state] if isinstance(state, tuple) else []
    return shapes[0] if len(shapes) == 2 and shapes[0] == shapes[1] and len(shapes[0]) == 3 else None
