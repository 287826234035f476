"""Actions as a policy can produce them, and the way back into the env's own space."""

import enum
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_shapefix.errors import DivergenceError, UnsupportedSpaceError
from sb3_shapefix.spaces.masks import MaskReader
from sb3_shapefix.spaces.tree import Assembler, categories, leaves, path_name
from sb3_shapefix.spaces.values import FLOAT32_MAX, all_within

MAX_COMBINATIONS = 100_000


class ActionKind(enum.Enum):
    """What a policy can put out. The value names the algorithms of that kind."""

    ANY = "PPO, RecurrentPPO, A2C, TRPO"
    CONTINUOUS = "SAC, TD3, DDPG, TQC"
    CHOICES = "MaskablePPO"
    ONE_CHOICE = "DQN, QRDQN"


class MixedBox(spaces.Box):
    """
    ``[continuous..., indices...]``: a mixed action in a form that fits upstream's buffers.

    :param nvec: The number of choices behind each index
    """

    def __init__(self, low: np.ndarray, high: np.ndarray, nvec: np.ndarray) -> None:
        bounds: Any = np.array([np.append(low, 0 * nvec), np.append(high, nvec - 1)], np.float32)
        super().__init__(*bounds)
        self.n_continuous = len(low)
        self.nvec = nvec


def _bounded(box: spaces.Box) -> np.ndarray:
    """The entries with real bounds, not infinity or the largest float standing in for it."""
    return box.bounded_below & box.bounded_above & (np.abs(np.float64([box.low, box.high])) < 1e30).all(axis=0)  # type: ignore[arg-type]


def why_unsupported(space: spaces.Space, kind: ActionKind) -> str | None:
    """Why algorithms of this kind cannot act in ``space``, or None if they can."""
    parts = leaves(space, "action_space")
    for path, part in parts if kind is not ActionKind.ANY else ():
        name, is_box = path_name("action_space", path), isinstance(part, spaces.Box)
        if is_box != (kind is ActionKind.CONTINUOUS):
            return f"it takes only {'discrete' if is_box else 'Box'} actions, but {name} is {part}"
        if is_box and not _bounded(part).all():
            return f"it needs a finite lower and upper bound, but {name} is {part}"
    if kind is ActionKind.ONE_CHOICE and not isinstance(space, spaces.Discrete):
        combinations = 1
        for count in (count for leaf in parts for count in categories(leaf.space)[1]):
            combinations *= int(count)
            if combinations > MAX_COMBINATIONS:
                return f"it has one output for each combination, and action_space has over {MAX_COMBINATIONS:,}"
    return None


def algorithms_for(space: spaces.Space) -> str:
    return ", ".join(kind.value for kind in ActionKind if why_unsupported(space, kind) is None)


def _upstream_takes(space: spaces.Space, kind: ActionKind) -> bool:
    if isinstance(space, spaces.Box):
        scalable = kind is not ActionKind.CONTINUOUS or bool((space.low < space.high).all())
        return space.dtype in (np.float32, np.float64) and bool(np.isfinite([space.low, space.high]).all()) and scalable
    if isinstance(space, spaces.Discrete):
        return bool(space.start == 0)
    if isinstance(space, spaces.MultiDiscrete):
        plain = space.nvec.ndim == 1 and not space.start.any() and space.nvec.sum() <= np.iinfo(space.nvec.dtype).max
    else:
        plain = isinstance(space, spaces.MultiBinary) and isinstance(space.n, int)
    return bool(plain) and kind is not ActionKind.ONE_CHOICE


class _Continuous:
    """The policy's columns for all Boxes. Bounded entries span -1..1 there, whatever their range in the env."""

    def __init__(self, boxes: list[Any], rescale: bool) -> None:
        def per_entry(of: Callable[[Any], Any]) -> np.ndarray:
            return np.concatenate([np.broadcast_to(of(box), box.shape).ravel().astype(np.float64) for box in boxes])

        whole = per_entry(lambda box: box.dtype.kind != "f")
        # Past 2**53 a float cannot tell neighbouring integers apart, and might round out of the space.
        limit = per_entry(
            lambda box: min(float(np.finfo(box.dtype).max), FLOAT32_MAX) if box.dtype.kind == "f" else 2**53
        )
        self._low = np.clip(per_entry(lambda box: box.low), -limit, limit)
        self._high = np.clip(per_entry(lambda box: box.high), -limit, limit)
        self._whole = whole.astype(bool) if whole.any() else None
        scaled = per_entry(_bounded).astype(bool) & rescale
        # Half a unit beyond each end gives every integer an equal share.
        self._radius = np.where(scaled, (self._high - self._low + whole) / 2, 1)
        self._centre = np.where(scaled, (self._high + self._low) / 2, 0)
        self.low, self.high = np.where(scaled, [[-1], [1]], [self._low, self._high]).astype(np.float32)

    def decode(self, actions: np.ndarray) -> np.ndarray:
        values = actions[:, : len(self.low)].astype(np.float64) * self._radius + self._centre
        if self._whole is not None:
            np.rint(values, out=values, where=self._whole)
        return np.minimum(np.maximum(values, self._low), self._high)


class _Part(NamedTuple):
    """One leaf, and its columns among those of the Boxes or among those of the choices."""

    is_box: bool
    where: Any
    dtype: Any
    shape: tuple[int, ...]


class ActionCodec:
    """
    Chooses the space in which a policy acts, and decodes its actions into members of the env's space.

    :param native: The env's own space
    :param algorithm: The name to use when refusing the space
    :param rescale: Whether Boxes that need translating span -1..1 for the policy. A policy that upstream trained
        acts in the env's units.
    """

    def __init__(self, native: spaces.Space, kind: ActionKind, algorithm: str, rescale: bool = True) -> None:
        if reason := why_unsupported(native, kind):
            raise UnsupportedSpaceError(
                f"{algorithm} cannot act in this env: {reason}. Use one of {algorithms_for(native)}."
            )
        self.native: Any = native
        self.rescale = rescale
        self.identity = _upstream_takes(native, kind)
        self.space: spaces.Space = native
        self.continuous = isinstance(native, spaces.Box)
        if not self.identity:
            self._lay_out([leaf.space for leaf in leaves(native, "action_space")], kind)

    @cached_property
    def masks(self) -> MaskReader:
        return MaskReader(self.native)

    def _lay_out(self, parts: list[Any], kind: ActionKind) -> None:
        self._assemble = Assembler(self.native)
        self._tree = isinstance(self.native, spaces.Dict | spaces.Tuple)
        boxes = [part for part in parts if isinstance(part, spaces.Box)]
        choices = [categories(part) for part in parts if not isinstance(part, spaces.Box)]
        self._boxes = _Continuous(boxes, self.rescale) if boxes else None
        self._start, nvec = np.hstack([np.zeros((2, 0), np.int64), *choices])
        self._combined = None
        self._parts = []
        used = {True: 0, False: 0}
        for part in parts:
            is_box, size = isinstance(part, spaces.Box), math.prod(part.shape)
            columns = slice(used[is_box], used[is_box] + size) if part.shape else used[is_box]
            self._parts.append(_Part(is_box, np.s_[:, columns], part.dtype, part.shape))
            used[is_box] += size
        self._width = used[True]
        if self._boxes:
            self.continuous = True
            low, high = self._boxes.low, self._boxes.high
            self.space = MixedBox(low, high, nvec) if choices else spaces.Box(low, high)
        elif kind is ActionKind.ONE_CHOICE or len(nvec) == 1:
            self.space = spaces.Discrete(int(nvec.prod()))
            self._combined = np.append(np.cumprod(nvec[:0:-1])[::-1], 1), nvec  # the last entry counts fastest
        elif all(isinstance(part, spaces.MultiBinary) for part in parts):
            self.space = spaces.MultiBinary(len(nvec))
        else:
            self.space = spaces.MultiDiscrete(nvec)

    def decode(self, actions: np.ndarray, count: int) -> np.ndarray:
        """Decode ``count`` actions. Dict and Tuple actions come back as an object array, one per env."""
        if self.continuous and not all_within(actions, math.inf):
            raise DivergenceError(
                "The policy gave NaN as an action, so its weights or the action noise have diverged. Go back to a "
                "checkpoint, with a lower learning_rate or normalised observations."
            )
        if not self.identity:
            return self._translate(actions.reshape(count, -1))
        native = self.native
        actions = actions.reshape((count, *native.shape)).astype(native.dtype, copy=False)
        # Unscaling can overshoot a bound by a rounding error.
        return np.minimum(np.maximum(actions, native.low), native.high) if self.continuous else actions

    def _translate(self, actions: np.ndarray) -> np.ndarray:
        count = len(actions)
        continuous: Any = self._boxes and self._boxes.decode(actions)
        if self._combined is not None:
            strides, nvec = self._combined
            actions = actions // strides % nvec
        discrete: Any = len(self._start) and actions[:, self._width :].astype(np.int64) + self._start
        columns: list[Any] = []
        for is_box, where, dtype, shape in self._parts:
            column = (continuous if is_box else discrete)[where].astype(dtype, copy=False)
            if len(shape) > 1:
                column = column.reshape((count, *shape))
            # A Discrete is a scalar, which can index a list or a dict. A Box is an array, even of shape ().
            columns.append([*map(np.array, column)] if is_box and not shape and self._tree else column)
        if not self._tree:
            return columns[0]
        rows = self._assemble.rows(columns) if count > 1 else [self._assemble([column[0] for column in columns])]
        return np.fromiter(rows, object, count)
