"""Actions as a policy can produce them, and the way back into the env's own space."""

import enum
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_shapefix.errors import UnsupportedSpaceError
from sb3_shapefix.spaces.tree import Assembler, Leaf, categories, leaves, path_name
from sb3_shapefix.spaces.values import FLOAT32_MAX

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
        super().__init__(np.float32([*low, *np.zeros_like(nvec)]), np.float32([*high, *nvec - 1]))  # type: ignore[arg-type]
        self.n_continuous = len(low)
        self.nvec = nvec


def _bounded(box: spaces.Box) -> np.ndarray:
    """The entries with real bounds, not infinity or the largest float standing in for it."""
    return box.bounded_below & box.bounded_above & (np.abs(np.float64([box.low, box.high])) < 1e30).all(axis=0)  # type: ignore[arg-type]


def obstacle(space: spaces.Space, kind: ActionKind) -> str | None:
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
    return ", ".join(kind.value for kind in ActionKind if obstacle(space, kind) is None)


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
    """The policy's columns for one Box. Bounded entries span -1..1 there, whatever their range in the env."""

    def __init__(self, box: spaces.Box, rescale: bool) -> None:
        self._whole = box.dtype.kind != "f"
        # Past 2**53 a float cannot tell neighbouring integers apart, and might round out of the space.
        limit = 2.0**53 if self._whole else min(float(np.finfo(box.dtype).max), FLOAT32_MAX)
        self._low, self._high = (
            np.clip(np.ravel(end).astype(np.float64), -limit, limit) for end in (box.low, box.high)
        )
        scaled = np.ravel(_bounded(box)) & rescale
        # Half a unit beyond each end gives every integer an equal share.
        self._radius = np.where(scaled, (self._high - self._low + self._whole) / 2, 1)
        self._centre = np.where(scaled, (self._high + self._low) / 2, 0)
        self.low, self.high = np.where(scaled, -1, self._low), np.where(scaled, 1, self._high)

    def decode(self, columns: np.ndarray) -> np.ndarray:
        values = self._centre + self._radius * columns
        return np.minimum(np.maximum(np.rint(values) if self._whole else values, self._low), self._high)


class ActionCodec:
    """
    Chooses the space in which a policy acts, and decodes its actions into members of the env's space.

    :param native: The env's own space
    :param algorithm: The name to use when refusing the space
    :param rescale: Whether Boxes that need translating span -1..1 for the policy. A policy that upstream trained
        acts in the env's units.
    """

    def __init__(self, native: spaces.Space, kind: ActionKind, algorithm: str, rescale: bool = True) -> None:
        if reason := obstacle(native, kind):
            raise UnsupportedSpaceError(
                f"{algorithm} cannot act in this env: {reason}. Use one of {algorithms_for(native)}."
            )
        self.native: Any = native
        self.rescale = rescale
        self.identity = _upstream_takes(native, kind)
        self.space: spaces.Space = native
        self.continuous = isinstance(native, spaces.Box)
        if not self.identity:
            self._lay_out(leaves(native, "action_space"), kind)

    def _lay_out(self, parts: list[Leaf], kind: ActionKind) -> None:
        self._assemble = Assembler(self.native)
        boxes: list[_Continuous] = []
        counts: list[np.ndarray] = []
        # Per leaf: its space, its columns, and a _Continuous or the first value of each category.
        self._parts: list[tuple[Any, slice, Any]] = []
        self._width = sum(math.prod(part.shape) for _, part in parts if isinstance(part, spaces.Box))
        position = {True: 0, False: self._width}
        for _, part in parts:
            is_box = isinstance(part, spaces.Box)
            columns = slice(position[is_box], position[is_box] + math.prod(part.shape))
            position[is_box] = columns.stop
            if is_box:
                boxes.append(_Continuous(part, self.rescale))
                self._parts.append((part, columns, boxes[-1]))
            else:
                start, count = categories(part)
                counts.append(count)
                self._parts.append((part, columns, start))
        self.continuous = self._width > 0
        low = np.concatenate([[], *(box.low for box in boxes)]).astype(np.float32)
        high = np.concatenate([[], *(box.high for box in boxes)]).astype(np.float32)
        nvec = np.concatenate([[], *counts]).astype(np.int64)
        self._combined = None
        if self.continuous:
            self.space = MixedBox(low, high, nvec) if len(nvec) else spaces.Box(low, high)
        elif kind is ActionKind.ONE_CHOICE or len(nvec) == 1:
            self.space = spaces.Discrete(int(nvec.prod()))
            self._combined = np.append(np.cumprod(nvec[:0:-1])[::-1], 1), nvec  # the last entry counts fastest
        elif all(isinstance(part, spaces.MultiBinary) for _, part in parts):
            self.space = spaces.MultiBinary(len(nvec))
        else:
            self.space = spaces.MultiDiscrete(nvec)

    def decode(self, actions: np.ndarray, count: int) -> np.ndarray:
        """Decode ``count`` actions. Dict and Tuple actions come back as an object array, one per env."""
        native = self.native
        if self.identity:
            actions = actions.reshape(count, *native.shape).astype(native.dtype, copy=False)
            # Unscaling can overshoot a bound by a rounding error.
            return np.minimum(np.maximum(actions, native.low), native.high) if self.continuous else actions
        actions = actions.reshape(count, -1)
        if self._combined is not None:
            strides, nvec = self._combined
            actions = actions // strides % nvec
        values = []
        for part, columns, how in self._parts:
            block = actions[:, columns]
            block = how.decode(block) if isinstance(how, _Continuous) else block.astype(np.int64) + how
            values.append(block.astype(part.dtype).reshape(count, *part.shape))
        if not isinstance(native, spaces.Dict | spaces.Tuple):
            return values[0]
        # A Discrete is a scalar, which can index a list or a dict. Every other leaf stays an array.
        rows = [
            value if value.ndim > 1 or isinstance(part, spaces.Discrete) else [np.array(entry) for entry in value]
            for value, (part, _, _) in zip(values, self._parts, strict=True)
        ]
        batch = np.empty(count, object)
        for index in range(count):
            batch[index] = self._assemble([row[index] for row in rows])
        return batch
