"""What each off-policy loss is built on: a batch of arrays, and the networks with their optimizers and targets."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

from sb3_shapefix.kernel.dense import Weight
from sb3_shapefix.kernel.q_networks import Network
from sb3_shapefix.kernel.translate import Translator
from sb3_shapefix.overrides import runs_library_code
from sb3_shapefix.training.optimizers import KernelOptimizer, parameters_of
from sb3_shapefix.training.packing import joined
from sb3_shapefix.type_aliases import Figures

Model = TypeVar("Model", bound=OffPolicyAlgorithm)
NetworkType = TypeVar("NetworkType", bound=Network)


class Transitions(NamedTuple):
    """
    A batch in float32, one row for each transition.

    :param discounts: What the next state's value counts for, as a column: 0 after a termination
    """

    features: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray
    next_features: np.ndarray


def _floats(value: np.ndarray | th.Tensor) -> np.ndarray:
    array = value if isinstance(value, np.ndarray) else value.numpy(force=True)
    return array.astype(np.float32, copy=False).reshape(len(array), -1)


class OffPolicyLearner(ABC, Generic[Model]):
    """An algorithm's gradient step in the kernel. It reads the model's settings afresh at each step."""

    #: The default of upstream's ``train``
    default_batch_size: ClassVar[int] = 100

    def __init__(self, translator: Translator, model: Model) -> None:
        policy = model.policy
        translator.require(isinstance(policy, BasePolicy), f"the {type(policy).__name__} at the policy")
        translator.fingerprint.watch_size(vars(policy))
        translator.fingerprint.watch_method(type(policy), "set_training_mode")
        translator.require(runs_library_code(policy, "set_training_mode"), "a custom set_training_mode on the policy")
        self.optimizers: list[KernelOptimizer] = []
        self._translator, self._model_attributes = translator, vars(model)
        self._first_network: Network | None = None
        self._optimized: set[th.Tensor] = set()

    def _attribute(self, name: str) -> Any:
        """An attribute of the model, such as its ``actor``. Replacing it makes a new learner."""
        self._translator.fingerprint.watch_item(self._model_attributes, name)
        return self._model_attributes[name]

    def _network(self, translate: Callable[[Translator, Any], NetworkType], name: str) -> NetworkType:
        first_weight = len(self._translator.weights)
        network = translate(self._translator, self._attribute(name))
        network.weights = self._translator.weights[first_weight:]
        first = self._first_network = self._first_network or network
        self._translator.require(network.features_description == first.features_description, f"the extractor of {name}")
        self._translator.require(
            len(network.weights) == len([*network.module.parameters()]), f"the extra or tied parameters of {name}"
        )
        return network

    def _optimizer(self, optimizer: th.optim.Optimizer, weights: list[Weight]) -> KernelOptimizer:
        self.optimizers.append(KernelOptimizer(self._translator, optimizer, weights))
        parameters = parameters_of(optimizer)
        self._translator.require(self._optimized.isdisjoint(parameters), "a parameter that two losses update")
        self._optimized.update(parameters)
        return self.optimizers[-1]

    def transitions(self, samples: ReplayBufferSamples | DictReplayBufferSamples, gamma: float) -> Transitions:
        assert self._first_network is not None
        features = self._first_network.features
        discount = np.float32(gamma) if samples.discounts is None else _floats(samples.discounts)
        return Transitions(
            features(samples.observations),
            _floats(samples.actions),
            _floats(samples.rewards),
            (1 - _floats(samples.dones)) * discount,
            features(samples.next_observations),
        )

    @abstractmethod
    def update(self, model: Model, batch: Transitions, gradient_step: int) -> Figures:
        """
        Take one gradient step.

        :param gradient_step: How many this call of ``train`` has taken
        :raises NonFinite: Before the weights are changed by it
        """


class Polyak:
    """Moves a target network towards its source."""

    def __init__(self, source: Network, target: Network) -> None:
        sides = [[weight.parameter.data for weight in network.weights] for network in (target, source)]
        targets, sources = (joined(sorted(side, key=th.Tensor.data_ptr)) for side in sides)
        alike = len({a.data_ptr() - b.data_ptr() for a, b in zip(*sides, strict=True)}) == 1
        whole = alike and targets is not None and sources is not None
        self._pairs = [(targets, sources)] if whole else list(zip(*sides, strict=True))

    def update(self, tau: float) -> None:
        for target, source in self._pairs:
            target.lerp_(source, tau)
