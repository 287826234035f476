"""``preprocess_obs`` and the flattening extractors, in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space

#: From a batch of observations, or a single one, to float32 of shape ``(n_rows, features_dim)``
Features = Callable[[Any], np.ndarray]


def flatten(space: spaces.Space, normalize_images: bool) -> Features:
    """The features of a space other than a Dict."""
    width = int(get_flattened_obs_dim(space))

    def as_floats(observations: Any) -> np.ndarray:
        # A fresh copy: torch refuses read-only memory and negative strides.
        return np.asarray(observations).astype(np.float32, order="C").reshape(-1, width)

    if normalize_images and is_image_space(space):
        return lambda observations: as_floats(observations) / np.float32(255)
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return as_floats

    sizes = np.atleast_1d(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.intp)
    offsets = sizes.cumsum() - sizes

    def one_hot(observations: Any) -> np.ndarray:
        categories = np.asarray(observations).astype(np.intp).reshape(-1, len(sizes))
        if np.count_nonzero(categories.view(np.uintp) >= sizes.view(np.uintp)):  # Negatives wrap round.
            raise ValueError(f"An observation is outside {space}: {observations}.")
        features = np.zeros((len(categories), width), np.float32)
        features[np.arange(len(categories))[:, None], categories + offsets] = 1
        return features

    return one_hot


def combine(space: spaces.Dict, keys: list[str], normalize_images: bool) -> Features:
    """The features of a Dict: those of ``keys``, side by side."""
    parts = [(key, flatten(space[key], normalize_images)) for key in keys if get_flattened_obs_dim(space[key])]
    return lambda observations: np.concatenate([part(observations[key]) for key, part in parts], axis=1)
