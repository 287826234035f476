"""Choosing between the kernel and the policy's own torch code, and telling the user which runs."""

from abc import abstractmethod
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_shapefix.kernel.translate import KernelCache, Translator
from sb3_shapefix.overrides import is_library_function
from sb3_shapefix.training.packing import movable, pack

Learner = TypeVar("Learner")


class Backend(NamedTuple):
    """
    What computes a model's updates.

    :param reason: For torch, the part of the model that the kernel does not cover
    """

    updates: Literal["kernel", "torch"]
    reason: str | None = None

    def __str__(self) -> str:
        return f"Updates run on torch, because of {self.reason}." if self.reason else "Updates run in the kernel."


class KernelMixin(BaseAlgorithm, Generic[Learner]):
    """Keeps the kernels of a training loop: one that acts, and one that learns. Neither is ever saved."""

    _actor_cache: KernelCache
    _learner_cache: KernelCache[Learner]
    _announced_backend: Backend | None = None
    #: The weights' memory. It stays, for a kernel that is running while another thread moves them elsewhere.
    _packed: np.ndarray | None = None

    @abstractmethod
    def _build_learner(self, translator: Translator) -> Learner:
        """:raises Unsupported: If updates have to run on torch"""

    def _translate_train(self, translator: Translator) -> Learner:
        classes = type(self).__mro__
        later = [base for base in classes[classes.index(KernelMixin) + 1 :] if "train" in vars(base)]
        for base in later:
            translator.fingerprint.watch_method(base, "train")
        translator.require(is_library_function(vars(later[0])["train"]), "a custom train in a later base class")
        return self._build_learner(translator)

    def _kernel_learner(self) -> Learner | None:
        return self._learner_cache.get(self.policy, self._translate_train)

    @property
    def backend(self) -> Backend:
        """What would compute the next update, for the model as it is now."""
        return Backend("torch", self._learner_cache.reason) if self._kernel_learner() is None else Backend("kernel")

    def _setup_model(self) -> None:
        super()._setup_model()  # type: ignore[safe-super]
        self._actor_cache, self._learner_cache = KernelCache(), KernelCache()
        # Now is the one time at which nobody else holds a view of the weights.
        if self._kernel_learner() is not None and (parameters := movable(self.policy.parameters())):
            self._packed = pack(parameters)
        self._learner_cache = KernelCache()

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        if self.verbose >= 1 and self.backend != self._announced_backend:
            self._announced_backend = self.backend
            print(self.backend)
        return super()._setup_learn(*args, **kwargs)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_actor_cache", "_learner_cache", "_announced_backend", "_packed"]
