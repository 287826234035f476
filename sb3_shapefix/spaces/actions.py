"""Actions as a policy can produce them, and the way back into the env's own space."""

import enum
import math
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_shapefix.errors import DivergenceError, UnsupportedSpaceError
from sb3_shapefix.spaces import one_of
from sb3_shapefix.spaces.action_spec import ActionSpec, bounded_entries
from sb3_shapefix.spaces.masks import MaskReader
from sb3_shapefix.spaces.reader import Reader
from sb3_shapefix.spaces.tree import (
    MAX_ENCODED_SIZE,
    ONE_OF,
    Assembler,
    categories,
    is_branch,
    is_plain_category,
    leaves,
    path_name,
    walk_leaves,
)
from sb3_shapefix.spaces.values import all_within
from sb3_shapefix.spaces.varying import stack_rows

MAX_COMBINATIONS = 100_000


class ActionKind(enum.Enum):
    """What a policy can put out. The value names the algorithms of that kind."""

    ANY = "PPO, RecurrentPPO, A2C, TRPO"
    CONTINUOUS = "SAC, TD3, DDPG, TQC, CrossQ, ARS"
    CHOICES = "MaskablePPO, MaskableRecurrentPPO"
    ONE_CHOICE = "DQN, QRDQN, ARS"


class MixedBox(spaces.Box):
    """
    ``[continuous..., indices...]``: a mixed action in a form that fits upstream's buffers.

    :param nvec: The number of choices behind each index
    """

    #: For each column, the ``(selector's column, branch)`` of every OneOf above it. Empty without a OneOf.
    conditions: tuple[one_of.Conditions, ...] = ()

    def __init__(self, low: np.ndarray, high: np.ndarray, nvec: np.ndarray, conditions: tuple = ()) -> None:
        low, high = np.array([np.append(low, 0 * nvec), np.append(high, nvec - 1)], np.float32)
        super().__init__(low, high, dtype=np.float32)
        self.n_continuous = len(low) - len(nvec)
        self.nvec, self.conditions = nvec, conditions


def why_unsupported(space: spaces.Space, kind: ActionKind) -> str | None:
    """Why algorithms of this kind cannot act in ``space``, or None if they can."""
    parts = leaves(space, "action_space")
    if kind is ActionKind.CHOICES and all(isinstance(part, spaces.Box) for _, part in parts):
        return f"it masks discrete actions, but action_space is {space}"
    for path, part in parts if kind in (ActionKind.CONTINUOUS, ActionKind.ONE_CHOICE) else ():
        name, is_box = path_name("action_space", path), isinstance(part, spaces.Box)
        if isinstance(part, ONE_OF):
            return f"it cannot choose between spaces, but {name} is a OneOf"
        if is_box != (kind is ActionKind.CONTINUOUS):
            return f"it takes only {'discrete' if is_box else 'Box'} actions, but {name} is {part}"
        if is_box and not bounded_entries(part).all():
            return f"it needs a finite lower and upper bound, but {name} is {part}"
    if kind is ActionKind.ONE_CHOICE and not isinstance(space, spaces.Discrete):
        counts = np.concatenate([categories(part)[1] for _, part in parts])
        if math.prod(map(float, counts)) > MAX_COMBINATIONS:
            return f"it has one output for each combination, and action_space has over {MAX_COMBINATIONS:,}"
    return None


def algorithms_for(space: spaces.Space) -> str:
    return ", ".join(kind.value for kind in ActionKind if why_unsupported(space, kind) is None)


def _upstream_takes(space: spaces.Space, kind: ActionKind) -> bool:
    if isinstance(space, spaces.Box):
        scalable = kind is not ActionKind.CONTINUOUS or bool((space.low < space.high).all())
        return space.dtype in (np.float32, np.float64) and bool(np.isfinite([space.low, space.high]).all()) and scalable
    plain = is_plain_category(space) or (isinstance(space, spaces.MultiBinary) and isinstance(space.n, int))
    return bool(plain) and (kind is not ActionKind.ONE_CHOICE or isinstance(space, spaces.Discrete))


def _policy_space(native: spaces.Space, spec: ActionSpec) -> spaces.Space:
    if sum(spec.counts.tolist()) > MAX_ENCODED_SIZE:
        raise UnsupportedSpaceError(
            f"action_space has {sum(spec.counts.tolist()):,} choices, but the limit on the encoded size of an action "
            f"is {MAX_ENCODED_SIZE:,}. Split a large Discrete into a MultiDiscrete, or make it a Box of integers."
        )
    low = high = np.zeros(0, np.float32)
    if scaling := spec.scaling:
        low, high = np.where(scaling.scaled, [[-1], [1]], [scaling.low, scaling.high]).astype(np.float32)
    if one_of.has_one_of(native):
        return MixedBox(low, high, spec.counts, one_of.conditions(native, spec))
    if scaling:
        return MixedBox(low, high, spec.counts) if len(spec.counts) else spaces.Box(low, high)
    if spec.strides is not None:
        return spaces.Discrete(int(spec.counts.prod()))
    bits = all(isinstance(part, spaces.MultiBinary) for _, part in walk_leaves(native))
    return spaces.MultiBinary(len(spec.counts)) if bits else spaces.MultiDiscrete(spec.counts)


class ActionCodec:
    """
    Chooses the space in which a policy acts, and translates between its actions and members of the env's space.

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
        #: The space whose leaves ``spec`` describes. It is ``native`` with a Tuple in place of each OneOf.
        self.expanded = one_of.expand(native)
        parts = list(walk_leaves(self.expanded))
        self.spec = None if self.identity else ActionSpec.of(parts, kind is ActionKind.ONE_CHOICE, rescale)
        self.space = _policy_space(native, self.spec) if self.spec else native
        self.continuous = isinstance(self.space, spaces.Box)
        self._assemble = Assembler(self.expanded) if is_branch(self.expanded) else None
        self._scalar_boxes = [i for i, (_, part) in enumerate(parts) if isinstance(part, spaces.Box) and not part.shape]

    @cached_property
    def masks(self) -> MaskReader:
        return MaskReader(self.native)

    @cached_property
    def _reader(self) -> Reader:
        return Reader(self.native, "Pass", root="action")

    def encode(self, actions: object) -> tuple[np.ndarray, tuple[int, ...]]:
        """Turn one of the env's actions, or a batch, into the policy's. Also return the batch axes."""
        values, batch_shape = self._reader.read_one_or_batch(actions)
        if self.expanded is not self.native:
            rows = zip(*values, strict=True) if batch_shape else [values]
            values = stack_rows([list(one_of.expand_values(self.native, row)) for row in rows])
        encoded = self.spec.encode(values, math.prod(batch_shape)) if self.spec else values[0]
        return np.asarray(encoded, self.space.dtype).reshape(batch_shape + (self.space.shape or ())), batch_shape

    def decode(self, actions: np.ndarray, count: int) -> np.ndarray:
        """Decode ``count`` actions. Dict and Tuple actions come back as an object array, one per env."""
        if self.continuous and not all_within(actions, math.inf):
            raise DivergenceError(
                "The policy gave NaN as an action, so its weights or the action noise have diverged. Go back to a "
                "checkpoint, with a lower learning_rate or normalised observations."
            )
        if self.spec is None:
            native = self.native
            actions = actions.reshape((count, *native.shape)).astype(native.dtype, copy=False)
            # Unscaling can overshoot a bound by a rounding error.
            return np.minimum(np.maximum(actions, native.low), native.high) if self.continuous else actions
        columns: list[Any] = self.spec.decode(actions.reshape(count, -1))
        if self._assemble is None:
            return columns[0]
        # A Discrete is a scalar, which can index a list or a dict. A Box is an array, even of shape ().
        for index in self._scalar_boxes:
            columns[index] = [*map(np.array, columns[index])]
        rows = self._assemble.rows(columns) if count > 1 else [self._assemble([column[0] for column in columns])]
        if self.expanded is not self.native:
            rows = [one_of.keep_chosen(self.native, row) for row in rows]
        return np.fromiter(rows, object, count)
