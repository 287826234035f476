"""Making VecNormalize right for padded observations: it learns from real items only, and spares their structure."""

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack, VecNormalize

from sb3_shapefix.errors import UnsupportedSpaceError
from sb3_shapefix.spaces.padded_keys import MASK, enclosing_masks, structure_keys


class MaskRecorder(RunningMeanStd):
    """VecNormalize updates the statistics key by key. This one comes first, and keeps the mask for the items' turn."""

    def update(self, arr: np.ndarray) -> None:
        self.latest = arr


class ItemStatistics(RunningMeanStd):
    """The mean and variance over the real items of a list. All rows and frames share them, like their encoder."""

    def __init__(self, earlier: RunningMeanStd, mask: MaskRecorder) -> None:
        self.mean, self.var, self.count, self.mask = earlier.mean, earlier.var, earlier.count, mask

    def _rows(self, array: np.ndarray) -> np.ndarray:
        """One row for each entry of the mask: ``(..., *item[:-1], n_frames * item[-1]) -> (-1, *item)``."""
        mask_shape = self.mask.mean.shape
        n_frames, (*axes, width) = mask_shape[-1], self.mean.shape[len(mask_shape) - 1 :]
        frames = array.reshape(-1, *axes, n_frames, width // n_frames)
        return np.moveaxis(frames, -2, 1).reshape(-1, *axes, width // n_frames)

    def _spread(self, item: np.ndarray) -> np.ndarray:
        return np.broadcast_to(np.tile(item, self.mask.mean.shape[-1]), self.mean.shape).copy()

    def update(self, arr: np.ndarray) -> None:
        items = self._rows(arr)[self.mask.latest.ravel() > 0].astype(np.float64)
        if len(items):
            self.update_from_moments(self._spread(items.mean(axis=0)), self._spread(items.var(axis=0)), len(items))

    def remove_padding(self, mask: RunningMeanStd) -> None:
        """Correct statistics that counted the padding too. It was all zeros, and ``mask`` tells how much there was."""
        n_items = mask.mean.sum()
        mean, square = (self._rows(moment).sum(axis=0) / n_items for moment in (self.mean, self.var + self.mean**2))
        self.mean, self.var = self._spread(mean), self._spread(np.maximum(square - mean**2, 0))
        self.count *= n_items


def _exclude_from(normalizer: VecNormalize) -> None:
    structure, masks = structure_keys(normalizer.observation_space), structure_keys(normalizer.observation_space, MASK)
    earlier = normalizer.obs_rms
    assert isinstance(earlier, dict) and normalizer.norm_obs_keys is not None
    normalizer.norm_obs_keys = [key for key in normalizer.norm_obs_keys if key not in structure]
    mask_of = {key: around[-1] for key in normalizer.norm_obs_keys if (around := enclosing_masks(key, masks))}
    if all(isinstance(earlier[key], ItemStatistics) for key in mask_of):
        return
    recorders = {mask: MaskRecorder(shape=normalizer.obs_spaces[mask].shape or ()) for mask in mask_of.values()}
    normalizer.obs_rms = statistics = {**recorders, **{key: earlier[key] for key in normalizer.norm_obs_keys}}
    for key, mask in mask_of.items():
        statistics[key] = items = ItemStatistics(earlier[key], recorders[mask])
        if mask in earlier and earlier[mask].mean.any():  # it has run before a model met it
            items.remove_padding(earlier[mask])


def _require_frames_last(stack: VecFrameStack) -> None:
    structure, masks = structure_keys(stack.observation_space), structure_keys(stack.observation_space, MASK)
    for key, frames in stack.stacked_obs.sub_stacked_observations.items():
        if frames.channels_first and (key in structure or enclosing_masks(key, masks)):
            raise UnsupportedSpaceError(
                f"VecFrameStack stacks {key!r} along its first axis, which holds the items or characters. Leave "
                "channels_order out, or pass a dict that has 'last' for each key of varying size."
            )


def exclude_padding(venv: VecEnv) -> None:
    """Set up each VecNormalize in ``venv`` for padded observations. Without any, or a second time, it does nothing."""
    while isinstance(venv, VecEnvWrapper):
        if structure_keys(venv.observation_space):
            if isinstance(venv, VecNormalize) and venv.norm_obs:
                _exclude_from(venv)
            elif isinstance(venv, VecFrameStack):
                _require_frames_last(venv)
        venv = venv.venv
