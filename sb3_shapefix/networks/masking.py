"""Action distributions that take a mask: one flag for each choice, which is two for each bit of a MultiBinary."""

from typing import Any

import numpy as np
import torch as th
from sb3_contrib.common.maskable import distributions as contrib
from stable_baselines3.common import distributions as sb3

from sb3_shapefix.networks.mixed import MixedDistribution

Masks = np.ndarray | th.Tensor | None
#: The logit that sb3-contrib gives to a forbidden choice
FORBIDDEN = -1e8


class Masking(sb3.Distribution):
    """Goes before a distribution that has no mask of its own, and masks the output of ``action_net``."""

    def proba_distribution(self, *args: th.Tensor, **kwargs: th.Tensor) -> Any:
        self._arguments = (*args, *kwargs.values())
        return super().proba_distribution(*self._arguments)  # type: ignore[safe-super]

    def apply_masking(self, masks: Masks) -> None:
        """Forbid the choices whose flag is false, in place of those of any earlier mask."""
        out, *rest = self._arguments
        if masks is not None:
            out = self._masked(out, th.as_tensor(masks, dtype=th.bool, device=out.device).reshape(out.shape[0], -1))
        super().proba_distribution(out, *rest)  # type: ignore[safe-super]

    def _masked(self, out: th.Tensor, masks: th.Tensor) -> th.Tensor:
        return out.where(masks, FORBIDDEN)


class MaskedCategorical(Masking, sb3.CategoricalDistribution):
    pass


class MaskedMultiCategorical(Masking, sb3.MultiCategoricalDistribution):
    pass


class MaskedBernoulli(Masking, sb3.BernoulliDistribution):
    def _masked(self, out: th.Tensor, masks: th.Tensor) -> th.Tensor:
        zero, one = masks[:, 0::2], masks[:, 1::2]
        return out.where(zero == one, th.where(one, -FORBIDDEN, FORBIDDEN))


class MaskedMixed(Masking, MixedDistribution):
    def _masked(self, out: th.Tensor, masks: th.Tensor) -> th.Tensor:
        means, logits = out[:, : self.n_continuous], out[:, self.n_continuous :]
        return th.cat([means, super()._masked(logits, masks)], dim=1)


class Unchecked(contrib.MaskableDistribution):
    """
    Goes before a distribution of sb3-contrib's. Up to 2.7, masking has torch check the probabilities from before
    the mask, and with many choices their sum is too far from 1 for that.
    """

    def apply_masking(self, masks: Masks) -> None:
        for categorical in vars(self).get("distributions") or [vars(self)["distribution"]]:
            vars(categorical).pop("probs", None)
        super().apply_masking(masks)  # type: ignore[safe-super]


class UncheckedCategorical(Unchecked, contrib.MaskableCategoricalDistribution):
    pass


class UncheckedMultiCategorical(Unchecked, contrib.MaskableMultiCategoricalDistribution):
    pass


class UncheckedBernoulli(Unchecked, contrib.MaskableBernoulliDistribution):
    pass


_SUBCLASSES = {cls.__bases__[1]: cls for cls in Masking.__subclasses__() + Unchecked.__subclasses__()}


def make_maskable(distribution: sb3.Distribution) -> None:
    """Give one of upstream's distributions, or the mixed one, its subclass from this module."""
    distribution.__class__ = _SUBCLASSES.get(type(distribution), type(distribution))
