"""The joint distribution of an action with continuous and discrete parts."""

import math
from collections.abc import Callable, Sequence

import torch as th
from stable_baselines3.common.distributions import DiagGaussianDistribution
from torch import nn
from torch.distributions import Categorical, Distribution, Normal, kl_divergence, register_kl

#: For each column of an action, the ``(selector's column, branch)`` of every OneOf above it. Empty without a OneOf.
Conditions = Sequence[Sequence[tuple[int, int]]]


class Joint(Distribution):
    """Parts over rows of ``[continuous..., indices...]``. A column under a OneOf counts only if its branch is taken."""

    conditions: Conditions = ()

    def __init__(self, normal: Normal, choices: list[Categorical], conditions: Conditions) -> None:
        self.normal, self.choices, self.conditions = normal, choices, conditions
        self.width = normal.loc.shape[1]
        super().__init__(normal.batch_shape[:1], th.Size([self.width + len(choices)]), validate_args=False)

    @staticmethod
    def _join(continuous: th.Tensor, discrete: list[th.Tensor]) -> th.Tensor:
        return th.cat([continuous, th.stack(discrete, dim=-1).to(continuous.dtype)], dim=-1)

    def _total(self, columns: th.Tensor, weight: Callable[[int, int], th.Tensor]) -> th.Tensor:
        """Add up ``columns``, each times the ``weight`` of every branch above it."""
        if self.conditions:
            parts = zip(columns.unbind(dim=-1), self.conditions, strict=True)
            columns = th.stack([math.prod([weight(*pair) for pair in above], start=part) for part, above in parts], -1)
        return columns.sum(dim=-1)

    def expected_total(self, continuous: th.Tensor, discrete: list[th.Tensor]) -> th.Tensor:
        """Add up a number for each column, times the probability that the column counts."""
        columns = self._join(continuous, discrete)
        return self._total(columns, lambda selector, branch: self.choices[selector - self.width].probs[:, branch])

    def sample(self, sample_shape: th.Size | list[int] | tuple[int, ...] = ()) -> th.Tensor:
        return self._join(self.normal.rsample(sample_shape), [choice.sample(sample_shape) for choice in self.choices])

    @property
    def mode(self) -> th.Tensor:
        return self._join(self.normal.mean, [choice.probs.argmax(dim=1) for choice in self.choices])

    def log_prob(self, value: th.Tensor) -> th.Tensor:
        indices = value[..., self.width :].long().unbind(dim=-1)
        discrete = [choice.log_prob(index) for choice, index in zip(self.choices, indices, strict=True)]
        columns = self._join(self.normal.log_prob(value[..., : self.width]), discrete)
        return self._total(columns, lambda selector, branch: value[..., selector] == branch)

    def entropy(self) -> th.Tensor:
        return self.expected_total(self.normal.entropy(), [choice.entropy() for choice in self.choices])


@register_kl(Joint, Joint)
def _joint_kl(p: Joint, q: Joint) -> th.Tensor:
    return p.expected_total(kl_divergence(p.normal, q.normal), [*map(kl_divergence, p.choices, q.choices)])


class MixedDistribution(DiagGaussianDistribution):
    """
    A Gaussian times categoricals. Its base class makes upstream's policies build and call it as they do a Gaussian.

    :param n_continuous: The number of continuous entries
    :param nvec: The number of choices for each discrete entry
    """

    distribution: Joint  # type: ignore[assignment]
    conditions: Conditions = ()

    def __init__(self, n_continuous: int, nvec: Sequence[int], conditions: Conditions = ()) -> None:
        super().__init__(n_continuous + len(nvec))
        self.n_continuous, self.conditions = n_continuous, conditions
        self.nvec = [int(count) for count in nvec]

    def proba_distribution_net(self, latent_dim: int, log_std_init: float = 0.0) -> tuple[nn.Module, nn.Parameter]:
        """One layer for ``[means..., logits...]``, and the log standard deviations."""
        log_std = nn.Parameter(th.full((self.n_continuous,), float(log_std_init)))
        return nn.Linear(latent_dim, self.n_continuous + sum(self.nvec)), log_std

    def proba_distribution(self, mean_actions: th.Tensor, log_std: th.Tensor) -> "MixedDistribution":
        means, *logits = mean_actions.split([self.n_continuous, *self.nvec], dim=1)
        normal = Normal(means, log_std.exp(), validate_args=None if self.n_continuous else False)
        self.distribution = Joint(normal, [Categorical(logits=part) for part in logits], self.conditions)
        return self

    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        return self.distribution.log_prob(actions)

    def entropy(self) -> th.Tensor:
        return self.distribution.entropy()

    def sample(self) -> th.Tensor:
        return self.distribution.sample()

    def mode(self) -> th.Tensor:
        return self.distribution.mode
