"""Random numbers from torch's stream, drawn as torch's distributions draw them, so that a seed gives upstream's."""

from collections.abc import Callable, Mapping

import numpy as np
import torch as th

from sb3_shapefix.kernel.products import matmul


def draw(fill: Callable[[th.Tensor], th.Tensor], shape: tuple[int, ...]) -> np.ndarray:
    """:param fill: A method such as ``torch.Tensor.normal_``"""
    noise = np.empty(shape, np.float32)
    fill(th.from_numpy(noise))
    return noise


def state_dependent_noise(latent: np.ndarray, distribution: Mapping[str, th.Tensor]) -> np.ndarray:
    """
    The noise of gSDE, from the matrices that ``reset_noise`` has drawn.

    :param distribution: The attributes of a ``StateDependentNoiseDistribution``
    """
    per_env = distribution["exploration_matrices"]
    if 1 < len(latent) == len(per_env):
        return (latent[:, None] @ per_env.detach().numpy())[:, 0]
    return matmul(latent, distribution["exploration_mat"].detach().numpy())
