"""The loop of gradient steps: in the kernel with the algorithm's loss, or else upstream's own on torch."""

from typing import ClassVar

import numpy as np
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_shapefix.kernel.finite import NonFinite
from sb3_shapefix.kernel.translate import Translator, Unsupported
from sb3_shapefix.overrides import is_library_function, overriding
from sb3_shapefix.replay.sampling import sample
from sb3_shapefix.training.backend import KernelMixin
from sb3_shapefix.training.divergence import diverged, is_non_finite
from sb3_shapefix.training.off_policy.learner import OffPolicyLearner
from sb3_shapefix.training.off_policy.torch_update import around_upstream_train


class OffPolicyUpdateMixin(KernelMixin[OffPolicyLearner], OffPolicyAlgorithm):
    #: The algorithm's loss, if the kernel has one for it
    _learner_class: ClassVar[type[OffPolicyLearner] | None] = None

    def _build_learner(self, translator: Translator) -> OffPolicyLearner:
        if self._learner_class is None:
            raise Unsupported(f"{type(self).__name__}'s networks")
        return self._learner_class(translator, self)

    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        """
        Sample from the replay buffer, and update the networks.

        :param gradient_steps: How often
        :param batch_size: The number of transitions in each sample; by default, upstream's for this method
        """
        if not (learner := self._kernel_learner()):
            return self._train_on_torch(gradient_steps, batch_size)
        optimizers = [optimizer.optimizer for optimizer in learner.optimizers]
        self._update_learning_rate(optimizers if len(optimizers) > 1 else optimizers[0])
        # A user's own method may have changed the networks too.
        if not is_library_function(self._update_learning_rate) and not (learner := self._kernel_learner()):
            with overriding(self, "_update_learning_rate", lambda optimizers: None):
                return self._train_on_torch(gradient_steps, batch_size)
        self._train_in_kernel(learner, gradient_steps, batch_size or learner.default_batch_size)

    def _train_on_torch(self, gradient_steps: int, batch_size: int | None) -> None:
        size = {} if batch_size is None else {"batch_size": batch_size}
        try:
            with around_upstream_train(self):
                super().train(gradient_steps=gradient_steps, **size)
        except (NonFinite, ValueError) as error:
            if not is_non_finite(error):
                raise
            raise diverged(self, "train", error, {}, {}) from error

    @np.errstate(all="ignore")  # The gradients are checked instead.
    def _train_in_kernel(self, learner: OffPolicyLearner, gradient_steps: int, batch_size: int) -> None:
        assert self.replay_buffer is not None
        for optimizer in learner.optimizers:
            optimizer.prepare()
        history: dict[str, list[float]] = {}
        for gradient_step in range(gradient_steps):
            batch = learner.transitions(sample(self.replay_buffer, batch_size, self._vec_normalize_env), self.gamma)
            self._n_updates += 1
            try:
                figures = learner.update(self, batch, gradient_step)
            except NonFinite as error:
                inputs = {f"the replayed {name}": value for name, value in batch._asdict().items()}
                raise diverged(self, "train", error, inputs, {}) from error
            for name, figure in figures.items():
                history.setdefault(name, []).append(figure)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, figures_so_far in history.items():
            self.logger.record(f"train/{name}", sum(figures_so_far) / len(figures_so_far))
