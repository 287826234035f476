"""What the rollout loop asks of a policy, answered by its own torch code or by the kernel."""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy

from sb3_shapefix.kernel.actor_critic import ActorCritic, Decision
from sb3_shapefix.kernel.finite import finite
from sb3_shapefix.kernel.lstm import restart
from sb3_shapefix.networks.inputs import PolicyInputs, as_tensors
from sb3_shapefix.networks.sequences import stand_in
from sb3_shapefix.overrides import hook_tables, runs_library_code
from sb3_shapefix.type_aliases import TensorObservation


class Step(NamedTuple):
    """A policy's answer in a rollout, with the actions in their space's shape."""

    obs_tensor: TensorObservation
    actions: np.ndarray
    values: th.Tensor
    log_probs: th.Tensor
    state: RNNStates | None


def within_bounds(policy: BasePolicy, actions: np.ndarray) -> np.ndarray:
    """Bring a batch of the policy's actions inside a Box. Those of other spaces pass as they are."""
    space = policy.action_space
    if not isinstance(space, spaces.Box):
        return actions
    if policy.squash_output:
        return policy.unscale_action(actions)
    return np.minimum(np.maximum(actions, space.low), space.high)


class TorchActor:
    """Runs any policy on any device, and fills any buffer."""

    kernel: ActorCritic | None = None

    def __init__(self, policy: ActorCriticPolicy, buffer: RolloutBuffer, maskable: bool) -> None:
        self.policy, self.maskable, self.device = policy, maskable, policy.device
        self.buffer: Any = buffer  # Each kind has its own arrays and arguments.
        self.action_shape = (-1, *(policy.action_space.shape or ()))

    def _handle(self, inputs: PolicyInputs) -> Any:
        # A hook is handed its module, which must then be the policy itself.
        return self.policy if inputs.state is None or any(hook_tables(self.policy)) else stand_in(self.policy)

    def _starts(self, inputs: PolicyInputs) -> th.Tensor:
        return th.tensor(inputs.episode_starts, dtype=th.float32, device=self.device)

    def _masks(self, inputs: PolicyInputs) -> dict[str, np.ndarray | None]:
        return {"action_masks": inputs.masks} if self.maskable else {}

    @th.no_grad()
    def act(self, inputs: PolicyInputs) -> Step:
        obs = as_tensors(inputs.obs, self.device)
        memory = () if inputs.state is None else (inputs.state, self._starts(inputs))
        actions, values, log_probs, *state = self._handle(inputs)(obs, *memory, **self._masks(inputs))
        # torch.compile turns off the checks in torch's own distributions.
        actions = finite(actions.cpu().numpy()).reshape(self.action_shape)
        return Step(obs, actions, values, log_probs, state[0] if state else None)

    @th.no_grad()
    def predict_values(self, inputs: PolicyInputs) -> th.Tensor:
        memory = () if inputs.state is None else (inputs.state[1], self._starts(inputs))
        return self._handle(inputs).predict_values(as_tensors(inputs.obs, self.device), *memory)

    def store(self, inputs: PolicyInputs, actions: np.ndarray, rewards: np.ndarray, step: Step) -> None:
        extras = self._masks(inputs) if inputs.state is None else {"lstm_states": inputs.state, **self._masks(inputs)}
        self.buffer.add(inputs.obs, actions, rewards, inputs.episode_starts, step.values, step.log_probs, **extras)


class _DeferredDistribution:
    """Gives ``policy.action_dist`` the kernel's last step as soon as anyone looks at it, which few callbacks do."""

    def __init__(self, policy: ActorCriticPolicy) -> None:
        self._distribution, own_class = policy.action_dist, policy.action_dist.__class__

        def look_up(distribution: Any, name: str) -> object:
            distribution.__class__ = own_class
            with th.no_grad():
                policy._get_action_dist_from_latent(th.from_numpy(self._latent))
            if self._masks is not None:
                distribution.apply_masking(self._masks)
            return getattr(distribution, name)

        self._deferring_class = type(own_class.__name__, (own_class,), {"__getattribute__": look_up})

    def defer(self, decision: Decision, masks: np.ndarray | None) -> None:
        self._latent, self._masks = decision.latent, masks
        self._distribution.__class__ = self._deferring_class


class KernelActor(TorchActor):
    """
    Computes in NumPy. Its tensors are views, so a callback's edits to them count as they do upstream.

    :param observed: Whether a callback may look at the policy
    """

    kernel: ActorCritic

    def __init__(
        self, policy: ActorCriticPolicy, buffer: RolloutBuffer, maskable: bool, kernel: ActorCritic, observed: bool
    ) -> None:
        super().__init__(policy, buffer, maskable)
        self.kernel, self._default_add = kernel, runs_library_code(buffer, "add")
        self._distribution = _DeferredDistribution(policy) if observed else None

    def act(self, inputs: PolicyInputs) -> Step:
        decision = self.kernel.decide(inputs)
        values, critic_state = self.kernel.values(inputs, decision.state)
        log_probs, state = self.kernel.log_prob(decision), None
        if decision.state and critic_state:
            state = RNNStates(tuple(map(th.from_numpy, decision.state)), tuple(map(th.from_numpy, critic_state)))
        if self._distribution:
            self._distribution.defer(decision, inputs.masks)
        obs, actions = as_tensors(inputs.obs, self.device), decision.actions.reshape(self.action_shape)
        return Step(obs, actions, th.from_numpy(values), th.from_numpy(log_probs), state)

    def predict_values(self, inputs: PolicyInputs) -> th.Tensor:
        return th.from_numpy(self.kernel.values(inputs)[0])

    def store(self, inputs: PolicyInputs, actions: np.ndarray, rewards: np.ndarray, step: Step) -> None:
        if not self._default_add:
            return super().store(inputs, actions, rewards, step)
        buffer, row, obs = self.buffer, self.buffer.pos, inputs.obs
        if isinstance(obs, dict):
            for key, stored in buffer.observations.items():
                stored[row] = obs[key].reshape(stored.shape[1:])
        else:
            buffer.observations[row] = obs.reshape(buffer.observations.shape[1:])
        buffer.actions[row] = actions.reshape(buffer.n_envs, -1)
        buffer.rewards[row], buffer.episode_starts[row] = rewards, inputs.episode_starts
        buffer.values[row], buffer.log_probs[row] = step.values.numpy()[:, 0], step.log_probs.numpy()
        if inputs.masks is not None:
            buffer.action_masks[row] = inputs.masks
        if inputs.state is not None:
            buffer.hidden_states_pi[row], buffer.cell_states_pi[row] = restart(inputs.state[0], None)
            buffer.hidden_states_vf[row], buffer.cell_states_vf[row] = restart(inputs.state[1], None)
        buffer.pos += 1
        buffer.full = buffer.pos == buffer.buffer_size
