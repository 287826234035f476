"""What the inputs and outputs of an exported graph are called."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch as th

from sb3_shapefix.errors import ExportError
from sb3_shapefix.spaces.tree import Leaf, Path, path_name

Tensors: TypeAlias = dict[str, th.Tensor]


def tensor_name(root: str, path: Path) -> str:
    """Such as ``observation/arm/0``."""
    return "/".join(map(str, (root, *path)))


def torch_dtype(dtype: np.dtype | None) -> th.dtype:
    return th.from_numpy(np.zeros(0, dtype)).dtype


def require_expressible(root: str, paths: Sequence[Path], inexpressible: Sequence[Leaf]) -> None:
    """:param paths: Those of the leaves that get a tensor"""
    names = [tensor_name(root, path) for path in paths]
    reasons = [f"{path_name(f'{root}_space', path)} is a {type(space).__name__}" for path, space in inexpressible]
    reasons += [f"two parts of {root}_space would both be named {name!r}" for name in {*names} if names.count(name) > 1]
    if reasons:
        raise ExportError(
            f"export() needs one named array for each part of an {root}, but {' and '.join(reasons)}. Run the model "
            "with an Agent, or train on an env that has arrays under distinct paths there."
        )
