"""What the rollout loop asks of a policy, answered by its own torch code or by the kernel."""

from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.distributions import DiagGaussianDistribution, StateDependentNoiseDistribution
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy

from sb3_shapefix.kernel.actor_critic import ActorCritic, Decision
from sb3_shapefix.kernel.finite import finite
from sb3_shapefix.kernel.lstm import restart
from sb3_shapefix.networks.inputs import PolicyInputs, as_tensors
from sb3_shapefix.networks.sequences import stand_in
from sb3_shapefix.overrides import hook_tables, runs_library_code
from sb3_shapefix.training.callback_views import DeferredDistribution
from sb3_shapefix.type_aliases import LstmState, TensorObservation

_CPU = th.device("cpu")
_UNREAD = th.from_numpy(np.empty(0))
_ROWS_AT_ONCE = 64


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


def _state_tensors(pi: LstmState, vf: LstmState) -> RNNStates:
    return RNNStates((th.from_numpy(pi[0]), th.from_numpy(pi[1])), (th.from_numpy(vf[0]), th.from_numpy(vf[1])))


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

    def finish(self) -> None:
        """Complete the buffer after the last step."""


def _show_decision(policy: ActorCriticPolicy, decision: Decision, masks: np.ndarray | None) -> None:
    """Set ``policy.action_dist`` to that of ``decision``."""
    distribution: Any = policy.action_dist
    arguments = [th.from_numpy(decision.unmasked)]
    if isinstance(distribution, DiagGaussianDistribution | StateDependentNoiseDistribution):
        arguments.append(policy.log_std.detach().to(arguments[0]))
    if isinstance(distribution, StateDependentNoiseDistribution):
        arguments.append(th.from_numpy(decision.latent))
    distribution.proba_distribution(*arguments)
    if masks is not None:
        distribution.apply_masking(masks)


class KernelActor(TorchActor):
    """Computes in NumPy. Its tensors are views, so a callback's edits to them count as they do upstream."""

    kernel: ActorCritic

    def __init__(self, policy: ActorCriticPolicy, buffer: RolloutBuffer, maskable: bool, kernel: ActorCritic) -> None:
        self.policy, self.buffer, self.maskable, self.kernel = policy, buffer, maskable, kernel
        self.action_shape = (-1, *(policy.action_space.shape or ()))
        self._default_add = runs_library_code(buffer, "add")

    @cached_property
    def _distribution(self) -> DeferredDistribution:
        return DeferredDistribution(self.policy.action_dist)

    def act(self, inputs: PolicyInputs) -> Step:
        kernel = self.kernel
        actions, _, out, latent, _, actor_state = decision = kernel.decide(inputs)
        critic_input, critic_state = kernel.critic_input(inputs, decision)
        values, log_probs = (
            th.from_numpy(kernel.values(critic_input)),
            th.from_numpy(kernel.log_prob(out, latent, actions)),
        )
        state = _state_tensors(actor_state, critic_state) if actor_state and critic_state else None
        self._distribution.defer(partial(_show_decision, self.policy, decision, inputs.masks))
        return Step(as_tensors(inputs.obs, _CPU), actions.reshape(self.action_shape), values, log_probs, state)

    def predict_values(self, inputs: PolicyInputs) -> th.Tensor:
        return th.from_numpy(self.kernel.values(self.kernel.critic_input(inputs)[0]))

    def store(self, inputs: PolicyInputs, actions: np.ndarray, rewards: np.ndarray, step: Step) -> None:
        if not self._default_add:
            return super().store(inputs, actions, rewards, step)
        buffer, row = self.buffer, self.buffer.pos
        buffer.actions[row] = actions.reshape(buffer.n_envs, -1)
        buffer.values[row], buffer.log_probs[row] = step.values.numpy()[:, 0], step.log_probs.numpy()
        self._store_inputs(inputs, rewards)

    def _store_inputs(self, inputs: PolicyInputs, rewards: np.ndarray) -> None:
        buffer, row, obs = self.buffer, self.buffer.pos, inputs.obs
        if isinstance(obs, dict):
            for key, stored in buffer.observations.items():
                stored[row] = obs[key].reshape(stored.shape[1:])
        else:
            buffer.observations[row] = obs.reshape(buffer.observations.shape[1:])
        buffer.rewards[row], buffer.episode_starts[row] = rewards, inputs.episode_starts
        if inputs.masks is not None:
            buffer.action_masks[row] = inputs.masks
        if inputs.state is not None:
            buffer.hidden_states_pi[row], buffer.cell_states_pi[row] = restart(inputs.state[0], None)
            buffer.hidden_states_vf[row], buffer.cell_states_vf[row] = restart(inputs.state[1], None)
        buffer.pos += 1
        buffer.full = buffer.pos == buffer.buffer_size


class BatchingActor(KernelActor):
    """For rollouts that nobody watches: values and log-probabilities wait, and are computed for many steps at once."""

    def __init__(self, policy: ActorCriticPolicy, buffer: RolloutBuffer, maskable: bool, kernel: ActorCritic) -> None:
        super().__init__(policy, buffer, maskable, kernel)
        self._waiting: list[tuple[np.ndarray, ...]] = []

    def act(self, inputs: PolicyInputs) -> Step:
        actions, _, out, latent, _, actor_state = decision = self.kernel.decide(inputs)
        critic_input, critic_state = self.kernel.critic_input(inputs, decision)
        self._waiting.append((critic_input, out, latent, actions.copy(), actions))  # The env may overwrite the last.
        state = _state_tensors(actor_state, critic_state) if actor_state and critic_state else None
        return Step(_UNREAD, actions.reshape(self.action_shape), _UNREAD, _UNREAD, state)

    def store(self, inputs: PolicyInputs, actions: np.ndarray, rewards: np.ndarray, step: Step) -> None:
        self._store_inputs(inputs, rewards)
        if len(self._waiting) * len(actions) >= _ROWS_AT_ONCE:
            self.finish()

    def finish(self) -> None:
        if self._waiting:
            buffer, shape = self.buffer, (len(self._waiting), self.buffer.n_envs)
            steps = slice(buffer.pos - shape[0], buffer.pos)
            critic_input, out, latent, drawn, actions = map(np.concatenate, zip(*self._waiting, strict=True))
            buffer.actions[steps] = actions.reshape(*shape, -1)
            buffer.values[steps] = self.kernel.values(critic_input).reshape(shape)
            buffer.log_probs[steps] = self.kernel.log_prob(out, latent, drawn).reshape(shape)
            self._waiting.clear()
