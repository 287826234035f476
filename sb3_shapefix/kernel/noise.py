"""Random numbers from torch's stream, drawn as torch's distributions draw them, so that a seed gives upstream's."""

from collections.abc import Callable

import numpy as np
import torch as th


def draw(fill: Callable[[th.Tensor], th.Tensor], shape: tuple[int, ...]) -> np.ndarray:
    """:param fill: A method such as ``torch.Tensor.normal_``"""
    noise = np.empty(shape, np.float32)
    fill(th.from_numpy(noise))
    return noise
