"""
Resetting some envs of a natively batched vector env that resets them only in its next ``step``.

A VecEnv must show an episode's first observation at once. So the batch takes one extra step, and the envs whose
episodes go on get their rows of its state arrays back. Whether that undoes the step is first tried on copies.
"""

import contextlib
import itertools
import random
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from copy import deepcopy
from numbers import Number
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from sb3_shapefix.envs.api import attribute_owner
from sb3_shapefix.envs.batches import batch_actions, copy_batch, equal_rows
from sb3_shapefix.envs.random_actions import RandomActions
from sb3_shapefix.errors import UnsupportedSpaceError
from sb3_shapefix.spaces.masks import MaskReader
from sb3_shapefix.spaces.tree import Path

_MAX_TRIAL_STEPS = 1000
_TRIAL_EPISODES = 3
_AXIS_TRIAL_STEPS = 8
_MAX_AXIS_CHOICES = 64
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def _parts(value: object) -> Any:
    return value if isinstance(value, Mapping | tuple | list) else vars(value)


def _follow(value: object, path: Path) -> Any:
    for key in path:
        value = _parts(value)[key]
    return value


def _env_axes(value: object, count: int) -> list[int]:
    """The axes along which ``value`` could have one row for each env."""
    shape = value.shape if isinstance(value, np.ndarray) else (len(value),) if isinstance(value, list) else ()
    return [axis for axis, length in enumerate(shape) if length == count]


def _state(value: object, count: int, path: Path = (), above: tuple[int, ...] = ()) -> Iterator[tuple[Path, object]]:
    """All that can be reached from ``value`` through attributes, dicts, tuples and lists of arrays."""
    if id(value) in above or callable(value) or isinstance(value, spaces.Space | type(np)):
        return
    items: list[tuple[Hashable, object]] = []
    if isinstance(value, tuple) or (isinstance(value, list) and any(_env_axes(part, count) for part in value[:1])):
        items = list(enumerate(value))
    elif isinstance(value, Mapping) or (hasattr(value, "__dict__") and not isinstance(value, _GENERATORS)):
        items = list(_parts(value).items())
    if not items:
        yield path, value
    for key, part in items:
        yield from _state(part, count, (*path, key), (*above, id(value)))


@contextlib.contextmanager
def _restoring(env: VectorEnv | None = None, paths: Sequence[Path] = ()) -> Iterator[None]:
    """Afterwards, put back the global random generators, and the values in ``env`` that ``paths`` lead to."""
    saved = [deepcopy(_follow(env, path)) for path in paths]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
    for path, value in zip(paths, saved, strict=True):
        if isinstance(holder := _parts(_follow(env, path[:-1])), dict | list):
            holder[path[-1]] = value  # type: ignore[call-overload]


class Rollback:
    """
    Undoes a step for some of the envs in a batch.

    :param env: It is left as it is
    :raises UnsupportedSpaceError: If a trial on copies of ``env`` shows that its steps cannot be undone
    """

    def __init__(self, env: VectorEnv) -> None:
        self._count, self._space = env.num_envs, env.single_observation_space
        self._random, self._masks = RandomActions(env.single_action_space), MaskReader(env.single_action_space)
        self._masked = False
        self._axes: dict[Path, int] = {}  # for each state array, the axis that counts the envs
        self._generators: list[Path] = []
        self._numbers: dict[Path, Number] = {}
        try:
            with _restoring():
                reason = self._find_state(env) if self._count > 1 else None
        except Exception as error:
            reason = f"trying that on a copy raised {type(error).__name__}: {error}"
        if reason:
            raise UnsupportedSpaceError(
                f"{type(env.unwrapped).__name__} resets an env in the step after its episode's end. Training needs "
                f"that reset at once, with the step undone for the other envs, but {reason}. Use the autoreset mode "
                "SAME_STEP or DISABLED, or gymnasium.make_vec(..., vectorization_mode='sync')."
            )

    def reset_ended(self, env: VectorEnv, ended: np.ndarray, actions: object) -> tuple[object, Mapping]:
        """
        Return observations and infos, of which only the rows in ``ended`` count.

        :param actions: The last ones, as the env takes them
        """
        actions = self._allowed_actions(env) if self._masked else deepcopy(actions)
        observations, *_, infos = self._undo(env, ~ended, lambda: env.step(actions))
        return observations, infos

    def _undo(self, env: VectorEnv, rows: np.ndarray, change: Callable[[], tuple]) -> tuple:
        """Call ``change``, and give the envs in ``rows`` their state back."""
        saved = [deepcopy(_follow(env, path)) for path in self._axes]
        result = change()
        for (path, axis), before in zip(self._axes.items(), saved, strict=True):
            after = _follow(env, path)
            if isinstance(after, list):
                after[:] = [old if undo else new for undo, old, new in zip(rows, before, after, strict=True)]
            elif after.flags.writeable:
                np.copyto(after.swapaxes(axis, -1), before.swapaxes(axis, -1), "unsafe", where=rows)
        return result

    def _allowed_actions(self, env: VectorEnv) -> object:
        masks = None
        if self._masked:
            source = attribute_owner(env, "action_masks").action_masks  # type: ignore[union-attr]
            masks = self._masks.read(source() if callable(source) else source, self._count)
        return batch_actions(env.single_action_space, self._random.sample(self._count, masks))

    def _find_state(self, env: VectorEnv) -> str | None:
        """Find the arrays with a row for each env. If they are not all that matters, say so."""
        cloudpickle.dumps(env)  # it refuses processes and sockets, which a deep copy might share with the original
        start = deepcopy(env)
        start.reset(seed=0)
        self._masked = bool(self._masks.choices) and attribute_owner(start, "action_masks") is not None
        start.step(self._allowed_actions(start))
        state = dict(_state(start, self._count))
        self._generators = [path for path, value in state.items() if isinstance(value, _GENERATORS)]
        self._numbers = {path: value for path, value in state.items() if isinstance(value, Number)}
        choices = {path: axes for path, value in state.items() if (axes := _env_axes(value, self._count))}
        ambiguous = any(len(axes) > 1 for axes in choices.values())
        for choice in itertools.islice(itertools.product(*choices.values()), _MAX_AXIS_CHOICES):
            self._axes = dict(zip(choices, choice, strict=True))
            if not ambiguous or self._rows_are_envs(start):
                return None if self._undoes_steps(start) else "some of its state is not in arrays with a row per env"
        return f"its arrays have several axes of length {self._count}, and none was found to count the envs"

    def _rows_are_envs(self, start: VectorEnv) -> bool:
        """Whether the first env goes on as before when all the others are replaced."""
        plain, trial, first = deepcopy(start), deepcopy(start), np.arange(self._count) == 0
        with _restoring(trial, self._generators):
            self._undo(trial, first, lambda: trial.reset(seed=1))
        for _ in range(_AXIS_TRIAL_STEPS):
            ended = self._step_both(plain, trial, first)
            if ended is None or ended.any():
                break
        return ended is not None

    def _undoes_steps(self, start: VectorEnv) -> bool:
        """Whether an extra step before each real one, undone for all envs, changes nothing for a few episodes."""
        plain, trial, everyone = deepcopy(start), deepcopy(start), np.ones(self._count, bool)
        episodes, resetting = 0, False
        for _ in range(_MAX_TRIAL_STEPS):
            # Training never repeats a reset, so a number that only resets change, such as the next level, may stay.
            with _restoring(trial, [*self._generators, *(self._numbers if resetting else ())]):
                self._undo(trial, everyone, lambda: trial.step(self._allowed_actions(trial)))
            if (ended := self._step_both(plain, trial, everyone)) is None:
                return False
            episodes, resetting = episodes + ended.sum(), bool(ended.any())
            # A counter that all envs share may come to matter much later.
            counting = any(_follow(plain, path) != number for path, number in self._numbers.items())
            if episodes >= _TRIAL_EPISODES * self._count and not counting:
                break
        return True

    def _step_both(self, plain: VectorEnv, trial: VectorEnv, rows: np.ndarray) -> np.ndarray | None:
        """Return which envs ended in either copy, or None if the copies differ in ``rows``."""
        actions = self._allowed_actions(plain)
        with _restoring():
            expected, *expected_scalars, _ = plain.step(deepcopy(actions))
        expected = copy_batch(self._space, expected)
        observations, *scalars, _ = trial.step(actions)
        both = np.reshape([expected_scalars, scalars], (2, 3, -1))  # rewards, terminations, truncations
        same_scalars = np.array_equal(both[0][:, rows], both[1][:, rows], equal_nan=True)
        if same_scalars and equal_rows(self._space, expected, observations, rows):
            return np.count_nonzero(both[:, 1:], axis=(0, 1)) > 0
        return None
