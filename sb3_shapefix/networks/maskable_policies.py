"""Policies with action masks beyond sb3-contrib's: for mixed actions, and with an LSTM."""

from typing import Any, cast

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent import policies as recurrent
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_shapefix.networks.masking import MaskedMixed, Masking, Masks, make_maskable
from sb3_shapefix.networks.sequences import Tensors, stand_in
from sb3_shapefix.spaces.actions import MixedBox
from sb3_shapefix.type_aliases import Observation


class _MixedHead(MaskedMixed):
    """Built as sb3-contrib's maskable policies build a distribution: they expect no ``log_std`` from it."""

    def proba_distribution_net(self, latent_dim: int, log_std_init: float = 0.0) -> Any:
        return super().proba_distribution_net(latent_dim)[0]


class MaskableMixedPolicy(MaskableActorCriticPolicy):
    """Stands just before sb3-contrib's policy, which refuses a Box, and gives it the head for a mixed action."""

    log_std_init = 0.0

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, *args: Any, **kwargs: Any) -> None:
        if isinstance(action_space, MixedBox):
            self._mixed_space, action_space = action_space, spaces.MultiDiscrete(action_space.nvec)
        super().__init__(observation_space, action_space, *args, **kwargs)

    def _build(self, lr_schedule: Schedule) -> None:
        if (space := vars(self).pop("_mixed_space", None)) is not None:
            self.action_space = space
            self.action_dist: Any = _MixedHead(space.n_continuous, space.nvec.tolist(), space.conditions)
            self.log_std = nn.Parameter(th.full((space.n_continuous,), float(self.log_std_init)))
        super()._build(lr_schedule)

    def _get_action_dist_from_latent(self, latent_pi: th.Tensor) -> Any:
        if not isinstance(self.action_space, MixedBox):
            return super()._get_action_dist_from_latent(latent_pi)
        return self.action_dist.proba_distribution(self.action_net(latent_pi), self.log_std)


class MaskableRecurrentPolicy(recurrent.RecurrentActorCriticPolicy):
    """
    sb3-contrib's recurrent policy, with its arguments and its weights, whose methods also take ``action_masks``.

    Masks are flat, of shape ``(n_rows, n_choices)``, and true where a choice is allowed.
    """

    def _build(self, lr_schedule: Schedule) -> None:
        make_maskable(self.action_dist)
        super()._build(lr_schedule)

    def _masked_distribution(self, action_masks: Masks) -> Distribution:
        """The distribution of the last pass, under these masks."""
        if action_masks is not None:
            cast(Masking, self.action_dist).apply_masking(action_masks)
        return self.action_dist

    def forward(  # type: ignore[override]
        self,
        obs: th.Tensor,
        lstm_states: RNNStates,
        episode_starts: th.Tensor,
        deterministic: bool = False,
        action_masks: Masks = None,
    ) -> tuple[th.Tensor, th.Tensor, th.Tensor, RNNStates]:
        _, values, _, lstm_states = super().forward(obs, lstm_states, episode_starts, True)  # It draws nothing.
        distribution = self._masked_distribution(action_masks)
        actions = distribution.get_actions(deterministic)
        return actions.reshape(-1, *self.action_space.shape or ()), values, distribution.log_prob(actions), lstm_states

    def evaluate_actions(  # type: ignore[override]
        self,
        obs: th.Tensor,
        actions: th.Tensor,
        lstm_states: RNNStates,
        episode_starts: th.Tensor,
        action_masks: Masks = None,
    ) -> tuple[th.Tensor, th.Tensor, th.Tensor | None]:
        values = super().evaluate_actions(obs, actions, lstm_states, episode_starts)[0]
        distribution = self._masked_distribution(action_masks)
        return values, distribution.log_prob(actions), distribution.entropy()

    def get_distribution(  # type: ignore[override]
        self,
        obs: th.Tensor,
        lstm_states: tuple[th.Tensor, th.Tensor],
        episode_starts: th.Tensor,
        action_masks: Masks = None,
    ) -> tuple[Distribution, Tensors]:
        next_states = super().get_distribution(obs, lstm_states, episode_starts)[1]
        return self._masked_distribution(action_masks), next_states

    def _predict(  # type: ignore[override]
        self,
        observation: th.Tensor,
        lstm_states: tuple[th.Tensor, th.Tensor],
        episode_starts: th.Tensor,
        deterministic: bool = False,
        action_masks: Masks = None,
    ) -> tuple[th.Tensor, Tensors]:
        distribution, next_states = self.get_distribution(observation, lstm_states, episode_starts, action_masks)
        return distribution.get_actions(deterministic), next_states

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Masks = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        # Upstream's `predict` has no way to hand the masks to `_predict`, so a second handle carries them.
        handle = stand_in(self, action_masks=action_masks)
        return super(MaskableRecurrentPolicy, handle).predict(observation, state, episode_start, deterministic)  # type: ignore[misc]


class MaskableRecurrentCnnPolicy(MaskableRecurrentPolicy, recurrent.RecurrentActorCriticCnnPolicy):
    """The same for images."""


class MaskableRecurrentMultiInputPolicy(MaskableRecurrentPolicy, recurrent.RecurrentMultiInputActorCriticPolicy):
    """The same for Dict observations."""
