"""Building any policy class, upstream's or a user's, with the extractor and the action head that its spaces need."""

from functools import cache, partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import BaseModel, BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_shapefix.errors import UnsupportedSpaceError
from sb3_shapefix.networks.extractors import WITH_CNN, fitting_extractor
from sb3_shapefix.networks.maskable_policies import MaskableMixedPolicy
from sb3_shapefix.networks.masking import make_maskable
from sb3_shapefix.networks.mixed import MixedDistribution
from sb3_shapefix.spaces.actions import MixedBox
from sb3_shapefix.spaces.tree import walk_leaves


def _with_mixed_masks(policy_class: type) -> type:
    """``policy_class`` on top of the policy that masks mixed actions."""
    bases = (MaskableMixedPolicy,) if policy_class is MaskableActorCriticPolicy else (policy_class, MaskableMixedPolicy)

    class Mixed(*bases):  # type: ignore[misc]
        def __init__(self, *args: Any, log_std_init: float = 0.0, **kwargs: Any) -> None:
            self.log_std_init = log_std_init
            super().__init__(*args, **kwargs)

    return Mixed


@cache
def subclass_for_spaces(policy_class: Any) -> Any:
    """Subclass a policy in the two places where it makes parts for its spaces. Nothing changes after ``__init__``."""
    maskable = issubclass(policy_class, MaskableActorCriticPolicy)
    base: Any = _with_mixed_masks(policy_class) if maskable else policy_class

    class Fitted(base):
        action_dist: Distribution
        features_extractor_class: type
        features_extractor_kwargs: dict[str, Any]

        def make_features_extractor(self) -> BaseFeaturesExtractor:
            asked, options = self.features_extractor_class, self.features_extractor_kwargs
            normalized = options.get("normalized_image", False)
            recurrent = isinstance(self, RecurrentActorCriticPolicy)
            chosen = fitting_extractor(asked, self.observation_space, normalized, recurrent)
            if chosen not in WITH_CNN and asked in WITH_CNN:
                self.features_extractor_kwargs = {}
            self.features_extractor_class = chosen
            return super().make_features_extractor()

        def _build(self, *args: Any, **kwargs: Any) -> None:
            if maskable:
                make_maskable(self.action_dist)
            elif isinstance(space := self.action_space, MixedBox):
                if self.use_sde:
                    raise UnsupportedSpaceError(
                        "gSDE explores continuous actions only, but action_space has discrete parts too. "
                        "Leave use_sde=False."
                    )
                self.action_dist = MixedDistribution(space.n_continuous, space.nvec.tolist(), space.conditions)
            super()._build(*args, **kwargs)

        def __reduce__(self) -> tuple[Any, ...]:
            return _blank, (policy_class,), vars(self)

    Fitted.__name__ = Fitted.__qualname__ = policy_class.__name__
    return Fitted


def _blank(policy_class: Any) -> Any:
    return object.__new__(subclass_for_spaces(policy_class))


def _obs_to_tensor_with_empty_parts(model: BaseModel, observation: dict) -> tuple[dict[str, th.Tensor], bool]:
    """Upstream infers the batch size from each part, which fails for a Box of size 0."""
    filled = {key: value for key, value in observation.items() if np.size(value)}
    tensors, is_batch = type(model).obs_to_tensor(model, filled)
    assert isinstance(tensors, dict) and isinstance(model.observation_space, spaces.Dict)
    batch_size = len(next(iter(tensors.values())))
    for key in observation.keys() - filled.keys():
        tensors[key] = th.zeros(batch_size, *model.observation_space[key].shape or (), device=model.device)
    return tensors, is_batch


def restore_policy_class(policy: BasePolicy, policy_class: type[BasePolicy], policy_kwargs: dict[str, Any]) -> None:
    """Undo :func:`subclass_for_spaces` on a built policy, and let ``policy.save`` record all its arguments."""
    # With mixed actions the subclass stays, so that `policy.load` can build the same head again.
    if not isinstance(policy.action_space, MixedBox):
        policy.__class__ = policy_class
    if any(0 in part.shape for _, part in walk_leaves(policy.observation_space)):
        for module in policy.modules():
            if isinstance(module, BaseModel):
                module.obs_to_tensor = partial(_obs_to_tensor_with_empty_parts, module)  # type: ignore[method-assign]
    arguments = {**policy_kwargs, **policy._get_constructor_parameters()}
    policy._get_constructor_parameters = partial(dict, arguments)  # type: ignore[method-assign]
