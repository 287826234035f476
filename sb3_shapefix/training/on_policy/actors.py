"""What the rollout loop asks of a policy, answered by its own torch code or by the NumPy kernel."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.recurrent.buffers import RecurrentDictRolloutBuffer, RecurrentRolloutBuffer
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.utils import obs_as_tensor

from sb3_shapefix.kernel.actor_critic import Kernel, finite
from sb3_shapefix.networks.sequences import stand_in
from sb3_shapefix.overrides import hook_tables, uses_default_methods

_RECURRENT_BUFFERS = (RecurrentRolloutBuffer, RecurrentDictRolloutBuffer)


def bound(policy: Any, actions: np.ndarray) -> np.ndarray:
    """Bring a batch of the policy's actions inside a Box. Those of other spaces pass as they are."""
    space = policy.action_space
    if not isinstance(space, spaces.Box):
        return actions
    if policy.squash_output:
        return policy.unscale_action(actions)
    return np.minimum(np.maximum(actions, space.low), space.high)


class Actor:
    """Runs any policy on any device. LSTM states are None unless the policy is recurrent."""

    def __init__(self, policy: Any, buffer: RolloutBuffer) -> None:
        self.policy, self.buffer, self.device = policy, buffer, policy.device
        self.batch_shape = (-1, *policy.action_space.shape)
        # A hook is handed its module, which must then be the policy itself.
        if isinstance(policy, RecurrentActorCriticPolicy) and not any(hook_tables(policy)):
            self.policy = stand_in(policy)

    def _memory(self, lstm_states: Any, episode_starts: np.ndarray) -> tuple:
        if lstm_states is None:
            return ()
        return lstm_states, th.tensor(episode_starts, dtype=th.float32, device=self.device)

    def act(self, obs: Any, lstm_states: Any, episode_starts: np.ndarray) -> tuple[Any, np.ndarray, Any, Any, Any]:
        """Return the observations as tensors, actions in their space's shape, values, log-probabilities and states."""
        with th.no_grad():
            obs_tensor = obs_as_tensor(obs, self.device)
            actions, values, log_probs, *states = self.policy(obs_tensor, *self._memory(lstm_states, episode_starts))
        # torch.compile turns off the checks in torch's own distributions.
        actions = finite(actions.cpu().numpy()).reshape(self.batch_shape)
        return obs_tensor, actions, values, log_probs, states[0] if states else None

    def predict_values(self, obs_tensor: Any, lstm_state: Any, episode_starts: np.ndarray) -> th.Tensor:
        with th.no_grad():
            return self.policy.predict_values(obs_tensor, *self._memory(lstm_state, episode_starts))

    def store(self, step: tuple, values: th.Tensor, log_probs: th.Tensor, lstm_states: Any) -> None:
        """
        Add the step that was last acted on to the buffer.

        :param step: Its observations, actions, rewards and episode starts
        """
        extras: dict[str, Any] = {} if lstm_states is None else {"lstm_states": lstm_states}
        self.buffer.add(*step, values, log_probs, **extras)  # type: ignore[call-arg]


def _arrays(state: Any) -> Any:
    return state and (state[0].numpy(), state[1].numpy())


def _tensors(arrays: Any) -> Any:
    if isinstance(arrays, np.ndarray):
        return th.from_numpy(arrays)
    return {key: th.from_numpy(value) for key, value in arrays.items()}


class KernelActor(Actor):
    """Computes in NumPy. Its tensors are views, so a callback's edits to them count as they do upstream."""

    def __init__(self, policy: Any, buffer: RolloutBuffer, kernel: Kernel) -> None:
        self.kernel, self.buffer, self.batch_shape = kernel, buffer, (-1, *policy.action_space.shape)
        self.stock_buffer = any(
            uses_default_methods(buffer, stock, "add") for stock in (RolloutBuffer, DictRolloutBuffer)
        )
        # A recurrent buffer's `add` calls the next one, which in a subclass could be a mixin's.
        self.stock_buffer |= type(buffer) in _RECURRENT_BUFFERS and uses_default_methods(buffer, type(buffer), "add")

    def act(self, obs: Any, lstm_states: Any, episode_starts: np.ndarray) -> tuple[Any, np.ndarray, Any, Any, Any]:
        pi, vf = (None, None) if lstm_states is None else map(_arrays, lstm_states)
        actions, self.values, self.log_probs, pi, vf = self.kernel.act(obs, pi, vf, episode_starts)
        if lstm_states is not None:
            lstm_states = RNNStates(tuple(map(th.from_numpy, pi)), tuple(map(th.from_numpy, vf)))
        values, log_probs = th.from_numpy(self.values), th.from_numpy(self.log_probs)
        return _tensors(obs), actions.reshape(self.batch_shape), values, log_probs, lstm_states

    def predict_values(self, obs_tensor: Any, lstm_state: Any, episode_starts: np.ndarray) -> th.Tensor:
        return th.from_numpy(self.kernel.predict_values(obs_tensor, _arrays(lstm_state), episode_starts))

    def store(self, step: tuple, values: th.Tensor, log_probs: th.Tensor, lstm_states: Any) -> None:
        if not self.stock_buffer:
            return super().store(step, values, log_probs, lstm_states)
        buffer: Any = self.buffer
        row = buffer.pos
        obs, actions, buffer.rewards[row], buffer.episode_starts[row] = step
        if isinstance(obs, dict):
            for key, stored in buffer.observations.items():
                stored[row] = obs[key].reshape(stored.shape[1:])
        else:
            buffer.observations[row] = obs.reshape(buffer.observations.shape[1:])
        buffer.actions[row] = actions.reshape(buffer.n_envs, -1)
        buffer.values[row], buffer.log_probs[row] = self.values[:, 0], self.log_probs
        if lstm_states is not None:
            buffer.hidden_states_pi[row], buffer.cell_states_pi[row] = _arrays(lstm_states.pi)
            buffer.hidden_states_vf[row], buffer.cell_states_vf[row] = _arrays(lstm_states.vf)
        buffer.pos += 1
        buffer.full = buffer.pos == buffer.buffer_size
