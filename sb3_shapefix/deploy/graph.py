"""An agent's whole step as one torch module, which ``torch.export`` can trace."""

import copy
from collections.abc import Callable, Hashable
from functools import reduce
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from torch import nn
from torch.overrides import TorchFunctionMode

from sb3_shapefix.algorithms.base import BaseMixin
from sb3_shapefix.deploy.inputs import ObservationInputs
from sb3_shapefix.deploy.names import Tensors, tensor_name
from sb3_shapefix.deploy.outputs import ActionOutputs
from sb3_shapefix.envs.preprocessing import Normalize, Preprocessor, Stack, parts_of
from sb3_shapefix.spaces.masks import MaskReader
from sb3_shapefix.spaces.observations import ObservationCodec
from sb3_shapefix.type_aliases import Arrays

_LSTM_STATES = ("state/lstm_hidden", "state/lstm_cell")


class _DetachingCopies(TorchFunctionMode):
    """A policy keeps its last distribution and gSDE's noise. ``deepcopy`` refuses those while they have a graph."""

    def __torch_function__(self, function: Callable, types: object, args: tuple = (), kwargs: Any = None) -> object:
        if function is th.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))


def _copy_for_tracing(policy: BasePolicy) -> BasePolicy:
    """Tracing leaves fake tensors in a policy's distribution, so the live policy is never traced."""
    with _DetachingCopies():
        duplicate = copy.deepcopy(policy).cpu().requires_grad_(False)
    duplicate.set_training_mode(False)
    vars(duplicate)["_process_sequence"] = _lstm_step
    return duplicate


def _lstm_step(
    features: th.Tensor, states: tuple[th.Tensor, th.Tensor], episode_starts: th.Tensor, lstm: nn.LSTM
) -> tuple[th.Tensor, tuple[th.Tensor, th.Tensor]]:
    """One step in plain operations. Upstream's branches on ``episode_starts``, and ``nn.LSTM`` fixes the batch size."""
    hidden, cells = [], []
    for layer in range(lstm.num_layers):
        weights: list = [
            getattr(lstm, f"{name}_l{layer}", None) for name in ("weight_ih", "bias_ih", "weight_hh", "bias_hh")
        ]
        gates = nn.functional.linear(features, *weights[:2]) + nn.functional.linear(states[0][layer], *weights[2:])
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
        cells.append(forget_gate.sigmoid() * states[1][layer] + input_gate.sigmoid() * candidate.tanh())
        features = output_gate.sigmoid() * cells[-1].tanh()
        hidden.append(features)
    return features, (th.stack(hidden), th.stack(cells))


class PolicyGraph(nn.Module):
    """
    Maps named tensors to named tensors. All have the batch axis first.

    Inputs are the observation's leaves, the masks of a maskable model, and the state, which is zero at the start of
    an episode. Outputs are the action's leaves and, for each input ``state/x``, ``next_state/x``.
    """

    def __init__(
        self,
        model: BaseAlgorithm,
        codec: ObservationCodec,
        preprocessor: Preprocessor,
        action_space: spaces.Space,
        masks: MaskReader | None,
    ) -> None:
        super().__init__()
        self.observations = ObservationInputs(codec)
        self.actions = ActionOutputs(action_space, model._action_codec.spec if isinstance(model, BaseMixin) else None)
        self.policy: Any = _copy_for_tracing(model.policy)
        self._choices = masks.choices if masks else {}
        self._preprocessor = preprocessor
        self._frame_names: dict[int, str] = {}
        for position, step in enumerate(preprocessor.steps):
            if isinstance(step, Stack):
                name = tensor_name("state/frames", () if step.key is None else (step.key,))
                self._frame_names[position] = f"{name}:{position}" if name in self._frame_names.values() else name
        self._recurrent = hasattr(self.policy, "lstm_hidden_state_shape")

    def initial_state(self) -> Arrays:
        """The state of one env at the start of an episode, with no batch axis."""
        blank: dict = {
            key: np.zeros(part.shape, part.dtype) for key, part in parts_of(self.observations.codec.space).items()
        }
        _, frames = self._preprocessor(blank.get(None, blank))
        state = {name: np.zeros_like(frames[position]) for position, name in self._frame_names.items()}
        if self._recurrent:
            layers, _, size = self.policy.lstm_hidden_state_shape
            state |= {name: np.zeros((layers, size), np.float32) for name in _LSTM_STATES}
        return state

    def sample(self, rng: np.random.Generator) -> tuple[object, object, Arrays]:
        """Return a random observation and masks as an agent takes them, and both as the graph's inputs."""
        observation, inputs = self.observations.sample(rng)
        tree: dict = {}
        for path, counts in self._choices.items():
            mask = np.concatenate([rng.permutation(count) <= rng.integers(count) for count in counts])
            *branches, last = ("masks", *path)
            reduce(lambda node, key: node.setdefault(key, {}), branches, tree)[last] = mask
            inputs[tensor_name("action_masks", path)] = mask
        return observation, tree.get("masks"), inputs

    def forward(self, inputs: Tensors) -> Tensors:
        observation, state = self._preprocess(self.observations.encode(inputs), inputs)
        arguments: dict[str, object] = {"deterministic": True}
        if self._choices:
            arguments["action_masks"] = th.cat(
                [inputs[tensor_name("action_masks", path)] for path in self._choices], dim=1
            )
        if self._recurrent:
            arguments["lstm_states"] = tuple(inputs[name].transpose(0, 1) for name in _LSTM_STATES)
            arguments["episode_starts"] = th.zeros_like(inputs[_LSTM_STATES[0]][:, 0, 0])
        actions = self.policy._predict(observation.get(None, observation), **arguments)
        if self._recurrent:
            actions, lstm_states = actions
            state |= {name: value.transpose(0, 1) for name, value in zip(_LSTM_STATES, lstm_states, strict=True)}
        return self.actions.decode(self._bound(actions)) | {f"next_{name}": value for name, value in state.items()}

    def _preprocess(self, observation: dict[Hashable, th.Tensor], inputs: Tensors) -> tuple[dict, Tensors]:
        """The preprocessor's steps in torch."""
        stacks = {}
        for position, step in enumerate(self._preprocessor.steps):
            if isinstance(step, Stack):
                name = self._frame_names[position]
                stacks[name] = th.cat([inputs[name][step.newer], observation[step.key]], step.axis)
                observation[step.key] = stacks[name]
            elif isinstance(step, Normalize):
                mean, std, low, high = map(th.tensor, step[1:])
                joined = th.cat([observation[key].double() for key in step.parts], -1)
                normalized = ((joined - mean) / std).maximum(low).minimum(high).float()
                observation |= {key: normalized[part] for key, part in step.parts.items()}
            else:
                observation[step.key] = observation[step.key].permute(0, 3, 1, 2)
        return observation, stacks

    def _bound(self, actions: th.Tensor) -> th.Tensor:
        """Bring the policy's output into its action space, as ``predict`` does. The result is ``(batch, width)``."""
        space = self.policy.action_space
        actions = actions.reshape(actions.shape[0], -1)
        if not isinstance(space, spaces.Box):
            return actions
        low, high = (th.tensor(end.astype(np.result_type(end, np.float32)).ravel()) for end in (space.low, space.high))
        if self.policy.squash_output:
            actions = low + 0.5 * (actions + 1) * (high - low)
        return actions.to(low.dtype).maximum(low).minimum(high)
