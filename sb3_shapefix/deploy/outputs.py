"""The action outputs of an exported graph: one tensor for each native leaf, decoded as the codec's spec says."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_shapefix.deploy.names import Tensors, require_expressible, tensor_name, torch_dtype
from sb3_shapefix.spaces import one_of
from sb3_shapefix.spaces.action_spec import ActionSpec, BoxScaling, bounded_entries
from sb3_shapefix.spaces.tree import ONE_OF, Path, children, walk_leaves
from sb3_shapefix.type_aliases import Arrays


def _scale(scaling: BoxScaling, actions: th.Tensor) -> th.Tensor:
    values = actions[:, : len(scaling.low)].double() * th.tensor(scaling.radius) + th.tensor(scaling.centre)
    if scaling.whole is not None:
        values = th.where(th.tensor(scaling.whole), values.round(), values)
    return values.maximum(th.tensor(scaling.low)).minimum(th.tensor(scaling.high))


def _columns(spec: ActionSpec, actions: th.Tensor) -> list[th.Tensor]:
    """The columns of each leaf, in the env's units."""
    continuous = actions if spec.scaling is None else _scale(spec.scaling, actions)
    if spec.strides is not None:
        actions = actions.div(th.tensor(spec.strides), rounding_mode="trunc") % th.tensor(spec.counts)
    discrete = actions[:, -len(spec.starts) :].long() + th.tensor(spec.starts) if len(spec.starts) else actions
    return [(continuous if part.is_box else discrete)[:, part.columns] for part in spec.parts]


def _values(space: spaces.Space, action: Any, path: Path = ()) -> Iterator[tuple[Path, object]]:
    """The leaves of a native action, with their paths among the outputs. Of a OneOf, only the chosen branch has any."""
    if isinstance(space, ONE_OF):
        yield (*path, 0), action[0]
        yield from _values(space.spaces[action[0]], action[1], (*path, 1, int(action[0])))
    elif (parts := children(space)) is None:
        yield path, action
    else:
        for key, part in parts:
            yield from _values(part, action[key], (*path, key))


class ActionOutputs:
    """
    A OneOf comes as the index of a branch, under ``/0``, and the values of all its branches, under ``/1``.

    :param spec: None if the policy acts in ``space`` itself
    """

    def __init__(self, space: spaces.Space, spec: ActionSpec | None) -> None:
        self._space, self._spec, self._leaves = space, spec, dict(walk_leaves(one_of.expand(space)))
        require_expressible("action", [*self._leaves], [])

    def decode(self, actions: th.Tensor) -> Tensors:
        """:param actions: ``(batch, width)``, within the policy's action space"""
        columns = [actions] if self._spec is None else _columns(self._spec, actions)
        return {
            tensor_name("action", path): value.reshape(actions.shape[0], *space.shape).to(torch_dtype(space.dtype))
            for (path, space), value in zip(self._leaves.items(), columns, strict=True)
        }

    def difference(self, outputs: Arrays, action: object) -> str | None:
        """Say where one row of the graph's outputs differs from a native action by more than rounding."""
        for path, value in _values(self._space, action):
            name, space = tensor_name("action", path), self._leaves[path]
            given, expected, tolerance = outputs[name].astype(float), np.asarray(value, float), 0.0
            if space.dtype.kind == "f":
                low, high = np.where(bounded_entries(space), [space.low, space.high], 0).astype(float)
                tolerance = max(1e-4, np.finfo(space.dtype).eps) * (1 + abs(expected) + high - low)
            if not (abs(given - expected) <= tolerance).all():
                return f"it gave {outputs[name]} for {name}, where the agent gave {value}"
        return None
