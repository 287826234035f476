"""Feature extractors for the inputs on which upstream's crash."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from torch import nn

from sb3_shapefix.networks.padded import WIDTH, FrameEncoder, padded_groups

# The smallest side that survives the three convolutions of NatureCNN.
_NATURE_MIN_SIDE = 36


def _nature_cnn_takes(space: spaces.Box, normalized_image: bool) -> bool:
    return is_image_space(space, normalized_image=normalized_image) and min(space.shape[1:]) >= _NATURE_MIN_SIDE


def _convolution_along(side: int) -> tuple[int, int, int, int]:
    """Kernel, stride, padding and output length of one convolution along an axis of this length."""
    kernel, stride = (7, 4) if side > 48 else (3, 2) if side > 8 else (3, 1) if side > 1 else (1, 1)
    return kernel, stride, kernel // 2, math.ceil(side / stride)


class FittedCNN(BaseFeaturesExtractor):
    """
    Three padded convolutions whose strides follow the input, for an array of any rank and size.

    The last two axes are height and width, unless the last is the shortest of three and can be colours. All other
    axes, such as stacked frames, become channels.

    :param features_dim: The size of the output
    :param normalized_image: Whether bytes should be left as they are, and not divided by 255
    """

    def __init__(self, observation_space: spaces.Box, features_dim: int = 512, normalized_image: bool = False) -> None:
        super().__init__(observation_space, features_dim)
        shape = observation_space.shape
        image = is_image_space(observation_space)
        # Upstream has already scaled what it takes for an image, and put its channels first.
        self._channels_last = not image and len(shape) >= 3 and shape[-1] < min(shape[-3:-1])
        pixels = observation_space.dtype == np.uint8 and observation_space.high.max() == 255
        self._scale = 1 / 255 if pixels and not image and not normalized_image else 1.0
        sides = list(shape[-3:-1] if self._channels_last else (1, *shape)[-2:])
        channels = math.prod(shape) // math.prod(sides)
        self._input_shape = (channels, *sides)
        layers: list[nn.Module] = []
        for width in (32, 64, 64):
            kernel, stride, padding, out_sides = zip(*map(_convolution_along, sides), strict=True)
            layers += [nn.Conv2d(channels, width, kernel, stride, padding), nn.ReLU()]
            channels, sides = width, list(out_sides)
        self.cnn = nn.Sequential(*layers, nn.Flatten())
        self.linear = nn.Sequential(nn.Linear(channels * math.prod(sides), features_dim), nn.ReLU())

    def forward(self, observations: th.Tensor) -> th.Tensor:
        if self._channels_last:
            observations = observations.movedim(-1, -3)
        return self.linear(self.cnn(observations.reshape(-1, *self._input_shape) * self._scale))


class FittedFlattenExtractor(FlattenExtractor):
    """Its size is a Python int for a MultiDiscrete too, as ``nn.LSTM`` demands."""

    def __init__(self, observation_space: spaces.Space) -> None:
        super().__init__(observation_space)
        self._features_dim = int(self._features_dim)


class IntCombinedExtractor(CombinedExtractor):
    """CombinedExtractor, with upstream's names for its weights and a Python int for its size."""

    def __init__(self, observation_space: spaces.Dict, *args: Any, **kwargs: Any) -> None:
        super().__init__(observation_space, *args, **kwargs)
        self._features_dim = int(self._features_dim)

    def _load_from_state_dict(self, state_dict: dict[str, th.Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        # Release 0.1 numbered the CNNs, where upstream names them by key.
        saved = {name for name in state_dict if name.startswith(f"{prefix}extractors.")}
        numbered = {
            f"{prefix}extractors.{index}.{name}": f"{prefix}extractors.{key}.{name}"
            for index, (key, extractor) in enumerate(self.extractors.items())
            for name in extractor.state_dict()
        }
        if saved == numbered.keys():
            state_dict.update({new: state_dict.pop(old) for old, new in numbered.items()})
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class FittedCombinedExtractor(BaseFeaturesExtractor):
    """
    CombinedExtractor for any key and any size of image.

    :param cnn_output_dim: The number of features from each image
    :param normalized_image: Whether every array of rank 3 is an image that needs no scaling
    """

    def __init__(
        self, observation_space: spaces.Dict, cnn_output_dim: int = 256, normalized_image: bool = False
    ) -> None:
        super().__init__(observation_space, features_dim=1)
        self.keys = list(observation_space.spaces)
        self.extractors = nn.ModuleList()
        self._features_dim = 0
        for part in observation_space.spaces.values():
            if isinstance(part, spaces.Box) and is_image_space(part, normalized_image=normalized_image):
                cnn = NatureCNN if _nature_cnn_takes(part, normalized_image) else FittedCNN
                self.extractors.append(cnn(part, cnn_output_dim, normalized_image))
                self._features_dim += cnn_output_dim
            else:
                self.extractors.append(nn.Flatten())
                self._features_dim += int(get_flattened_obs_dim(part))

    def forward(self, observations: Mapping[str, th.Tensor]) -> th.Tensor:
        return th.cat([extract(observations[key]) for key, extract in zip(self.keys, self.extractors, strict=True)], 1)


class PaddedExtractor(BaseFeaturesExtractor):
    """
    For observations of varying size. Each text, list and graph has its own encoder, and the rest is treated as usual.

    :param cnn_output_dim: The number of features from each image outside a list
    :param normalized_image: Whether every array of rank 3 outside a list is an image that needs no scaling
    """

    def __init__(
        self, observation_space: spaces.Dict, cnn_output_dim: int = 256, normalized_image: bool = False
    ) -> None:
        groups = padded_groups(observation_space)
        make_cnn = partial(FittedCNN, features_dim=WIDTH)
        parts: list[Any] = [FrameEncoder(key, boxes, make_cnn) for key, boxes in groups.items()]
        padded = {key for boxes in groups.values() for key in boxes}
        if fixed := [(key, part) for key, part in observation_space.items() if key not in padded]:
            parts.append(FittedCombinedExtractor(spaces.Dict(fixed), cnn_output_dim, normalized_image))
        super().__init__(observation_space, sum(part.features_dim for part in parts))
        self.parts = nn.ModuleList(parts)

    def forward(self, observations: Mapping[str, th.Tensor]) -> th.Tensor:
        return th.cat([part(observations) for part in self.parts], dim=1)


#: The extractors that take the options of a CNN
WITH_CNN = (NatureCNN, CombinedExtractor, FittedCNN, IntCombinedExtractor, FittedCombinedExtractor, PaddedExtractor)


def _combined_extractor_takes(space: spaces.Dict, normalized_image: bool) -> bool:
    def takes(key: object, part: spaces.Space) -> bool:
        if not isinstance(key, str) or not key or "." in key or hasattr(nn.ModuleDict(), key):
            return False
        if isinstance(part, spaces.Box) and is_image_space(part, normalized_image=normalized_image):
            return _nature_cnn_takes(part, normalized_image)
        return True

    return all(takes(key, part) for key, part in space.items())


def fitting_extractor(asked: type, space: spaces.Space, normalized_image: bool, recurrent: bool) -> type:
    """The extractor class that was asked for, unless it is one of upstream's and would crash on ``space``."""
    if asked not in (FlattenExtractor, NatureCNN, CombinedExtractor):
        return asked
    if isinstance(space, spaces.Dict):
        if padded_groups(space):
            return PaddedExtractor
        if not _combined_extractor_takes(space, normalized_image):
            return FittedCombinedExtractor
        needs_int = recurrent and any(isinstance(part, spaces.MultiDiscrete) for part in space.values())
        return IntCombinedExtractor if needs_int else CombinedExtractor
    wants_cnn = asked is NatureCNN or (asked is CombinedExtractor and is_image_space(space))
    if wants_cnn and isinstance(space, spaces.Box):
        return NatureCNN if _nature_cnn_takes(space, normalized_image) else FittedCNN
    return FittedFlattenExtractor if recurrent and isinstance(space, spaces.MultiDiscrete) else FlattenExtractor
