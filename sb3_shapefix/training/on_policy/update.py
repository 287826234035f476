"""The updates of the on-policy algorithms: one gradient step, with the loss as its hook."""

import math
from abc import abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
from stable_baselines3.common.utils import explained_variance

from sb3_shapefix.kernel.actor_critic import ActorCritic
from sb3_shapefix.kernel.finite import NonFinite
from sb3_shapefix.kernel.translate import Translator
from sb3_shapefix.kernel.translate_actor_critic import translate_actor_critic
from sb3_shapefix.overrides import is_library_function
from sb3_shapefix.training.divergence import diverged, is_non_finite
from sb3_shapefix.training.losses.actor_critic import A2cLoss, PpoLoss, ValueLoss
from sb3_shapefix.training.on_policy.learners import Learner, autograd_learner
from sb3_shapefix.training.on_policy.minibatches import Minibatch, minibatches
from sb3_shapefix.training.on_policy.predict import PredictMixin
from sb3_shapefix.training.on_policy.rollout import RolloutMixin
from sb3_shapefix.training.optimizers import KernelOptimizer
from sb3_shapefix.training.torch_layers import fast_layers
from sb3_shapefix.type_aliases import Figures

# Beyond this many activations in one layer, torch's threads gain more than its dispatch costs.
_ACTIVATION_LIMIT = 2**21


class OnPolicyMixin(RolloutMixin, PredictMixin):
    """Upstream's on-policy algorithm, number for number, without its overheads. Each algorithm adds ``_update``."""

    batch_size: Any
    normalize_advantage: bool

    @abstractmethod
    def _update(self) -> Figures:
        """Learn from the rollout buffer, and return what is logged under ``train/``."""

    def _build_learner(self, translator: Translator) -> Learner:
        kernel = translate_actor_critic(translator)
        n_rows = min(vars(self).get("batch_size") or math.inf, self.n_steps * self.n_envs)
        widest = max(len(weight.data) for weight in translator.weights)
        translator.require(n_rows * widest <= _ACTIVATION_LIMIT, f"minibatches as large as {n_rows} rows")
        return self._learner_from(kernel, translator)

    def _learner_from(self, kernel: ActorCritic, translator: Translator) -> Learner:
        return Learner(kernel.evaluate, KernelOptimizer(translator, self.policy.optimizer, translator.weights))

    def _prepared_learner(self) -> Learner | None:
        """The kernel's, if it covers the policy. No code of the user's, such as a schedule, may run after this."""
        if learner := self._kernel_learner():
            learner.optimizer.prepare()
        return learner

    def train(self) -> None:
        """Update the policy from the rollout buffer."""
        if not is_library_function(super().train):  # A user's class stands between ours and upstream's.
            return super().train()
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        # The kernel runs no CNN. NumPy's warnings are off, as the results are checked instead.
        on_torch = self._kernel_learner() is None
        with fast_layers(self.policy) if on_torch else nullcontext(), np.errstate(all="ignore"):
            figures = self._update()
        buffer = self.rollout_buffer
        figures["explained_variance"] = explained_variance(buffer.values.flatten(), buffer.returns.flatten())
        if hasattr(self.policy, "log_std") and self.policy.log_std.numel():
            figures["std"] = self.policy.log_std.detach().exp().mean().item()
        for name, figure in figures.items():
            self.logger.record(f"train/{name}", figure)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _step(self, learner: Learner, loss: ValueLoss, batch: Minibatch, max_grad_norm: float | None) -> Figures:
        """Take one gradient step unless ``loss`` says to stop, and return the figures from before it."""
        evaluation, figures = None, Figures()
        try:
            evaluation = learner.evaluate(batch.inputs, batch.actions)
            figures, gradients = loss(batch, evaluation)
            if not loss.stops(figures):
                if not math.isfinite(figures["loss"]):
                    raise NonFinite("the loss")
                evaluation.backward(*gradients)
                learner.optimizer.step(max_grad_norm)
        except (NonFinite, ValueError) as error:
            if not is_non_finite(error):
                raise
            results = {"values": evaluation.values, "log-probabilities": evaluation.log_prob} if evaluation else {}
            raise self._diverged(error, batch, {**results, **figures}) from error
        return figures

    def _diverged(self, error: Exception, batch: Minibatch, results: dict[str, object]) -> Exception:
        data = {"observations": batch.inputs.obs, "rewards": self.rollout_buffer.rewards, **batch._asdict()}
        inputs = {f"the rollout's {name}": value for name, value in data.items() if name != "inputs"}
        return diverged(self, "train", error, inputs, {f"the {name}": value for name, value in results.items()})


class A2cUpdateMixin(OnPolicyMixin):
    """One gradient step on the whole rollout."""

    def _update(self) -> Figures:
        loss = A2cLoss(self.normalize_advantage, float(self.ent_coef), float(self.vf_coef))
        learner = self._prepared_learner() or autograd_learner(self.policy)
        for batch in minibatches(self.rollout_buffer, None):
            figures = self._step(learner, loss, batch, self.max_grad_norm)
        self._n_updates += 1
        del figures["loss"]
        return figures


class PpoUpdateMixin(OnPolicyMixin):
    """Several epochs of minibatches, until the policy has moved too far."""

    n_epochs: int
    clip_range: float | Callable[[float], float]
    clip_range_vf: float | Callable[[float], float] | None
    target_kl: float | None

    def _update(self) -> Figures:
        schedules = {"clip_range": self.clip_range, "clip_range_vf": self.clip_range_vf}
        progress = self._current_progress_remaining
        ranges = {name: float(schedule(progress)) for name, schedule in schedules.items() if schedule is not None}  # type: ignore[operator]
        loss = PpoLoss(self.normalize_advantage, float(self.ent_coef), float(self.vf_coef), self.target_kl, **ranges)
        learner = self._prepared_learner() or autograd_learner(self.policy)
        history: list[Figures] = []
        for epoch in range(self.n_epochs):
            epoch_start = len(history)
            for batch in minibatches(self.rollout_buffer, self.batch_size, self._maskable):
                history.append(last := self._step(learner, loss, batch, self.max_grad_norm))
                if loss.stops(last):
                    break
            self._n_updates += 1
            if loss.stops(last):
                if self.verbose >= 1:
                    print(f"Early stopping at step {epoch} due to reaching max kl: {last['approx_kl']:.2f}")
                break
        means = dict(zip(last, np.mean([[*figures.values()] for figures in history], axis=0), strict=True))
        approx_kl = np.mean([figures["approx_kl"] for figures in history[epoch_start:]])
        return {**means, **ranges, "loss": last["loss"], "approx_kl": float(approx_kl)}
