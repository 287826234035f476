"""The joint distribution of an action with continuous and discrete parts."""

from collections.abc import Sequence

import torch as th
from stable_baselines3.common.distributions import DiagGaussianDistribution
from torch import nn
from torch.distributions import Categorical, Distribution, Normal, kl_divergence, register_kl


class Joint(Distribution):
    """Independent parts over rows of ``[continuous..., indices...]``."""

    def __init__(self, normal: Normal, choices: list[Categorical]) -> None:
        self.normal, self.choices = normal, choices
        self.width = normal.loc.shape[1]
        super().__init__(normal.batch_shape[:1], th.Size([self.width + len(choices)]), validate_args=False)

    @staticmethod
    def _join(continuous: th.Tensor, indices: list[th.Tensor]) -> th.Tensor:
        return th.cat([continuous, th.stack(indices, dim=-1).to(continuous.dtype)], dim=-1)

    def sample(self, sample_shape: th.Size | list[int] | tuple[int, ...] = ()) -> th.Tensor:
        return self._join(self.normal.rsample(sample_shape), [choice.sample(sample_shape) for choice in self.choices])

    @property
    def mode(self) -> th.Tensor:
        return self._join(self.normal.mean, [choice.probs.argmax(dim=1) for choice in self.choices])

    def log_prob(self, value: th.Tensor) -> th.Tensor:
        indices = value[..., self.width :].long().unbind(dim=-1)
        discrete = sum(choice.log_prob(index) for choice, index in zip(self.choices, indices, strict=True))
        return self.normal.log_prob(value[..., : self.width]).sum(dim=-1) + discrete

    def entropy(self) -> th.Tensor:
        return self.normal.entropy().sum(dim=1) + sum(choice.entropy() for choice in self.choices)


@register_kl(Joint, Joint)
def _joint_kl(p: Joint, q: Joint) -> th.Tensor:
    discrete = sum(map(kl_divergence, p.choices, q.choices))
    return kl_divergence(p.normal, q.normal).sum(dim=1) + discrete


class MixedDistribution(DiagGaussianDistribution):
    """
    A Gaussian times categoricals. Its base class makes upstream's policies build and call it as they do a Gaussian.

    :param n_continuous: The number of continuous entries
    :param nvec: The number of choices for each discrete entry
    """

    distribution: Joint  # type: ignore[assignment]

    def __init__(self, n_continuous: int, nvec: Sequence[int]) -> None:
        super().__init__(n_continuous + len(nvec))
        self.n_continuous = n_continuous
        self.nvec = [int(count) for count in nvec]

    def proba_distribution_net(self, latent_dim: int, log_std_init: float = 0.0) -> tuple[nn.Module, nn.Parameter]:
        """One layer for ``[means..., logits...]``, and the log standard deviations."""
        log_std = nn.Parameter(th.full((self.n_continuous,), float(log_std_init)))
        return nn.Linear(latent_dim, self.n_continuous + sum(self.nvec)), log_std

    def proba_distribution(self, mean_actions: th.Tensor, log_std: th.Tensor) -> "MixedDistribution":
        means, *logits = mean_actions.split([self.n_continuous, *self.nvec], dim=1)
        self.distribution = Joint(Normal(means, log_std.exp()), [Categorical(logits=part) for part in logits])
        return self

    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        return self.distribution.log_prob(actions)

    def entropy(self) -> th.Tensor:
        return self.distribution.entropy()

    def sample(self) -> th.Tensor:
        return self.distribution.sample()

    def mode(self) -> th.Tensor:
        return self.distribution.mode
