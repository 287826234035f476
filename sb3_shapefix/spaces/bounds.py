"""Refusing an action that lies outside its Box, where clipping it would change what the caller meant."""

from gymnasium import spaces

from sb3_shapefix.spaces.tree import leaves, path_name
from sb3_shapefix.spaces.values import InvalidValue, short_repr


def require_within_bounds(space: spaces.Space, values: list) -> None:
    """:param values: One for each leaf of ``space``, as a ``Reader`` returns them, with or without a batch axis"""
    for (path, part), value in zip(leaves(space), values, strict=True):
        if isinstance(part, spaces.Box) and (outside := value[(value < part.low) | (value > part.high)]).size:
            raise InvalidValue(
                f"{short_repr(outside[0].item())} in {path_name('action', path)}, which is outside {part}. If the env "
                "clips its actions, clip these too."
            )
