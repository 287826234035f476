"""
Action distributions in NumPy, with their gradients.

A head reads ``out``, the output of ``action_net``, and ``latent``, its input. Actions are ``(n_rows, n_columns)``.
Noise comes from torch, drawn as ``torch.distributions`` draws it, so that a seed gives upstream's actions.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Protocol

import numpy as np
import torch as th
from stable_baselines3.common.distributions import StateDependentNoiseDistribution

from sb3_shapefix.kernel.dense import ONE, ZERO, Weight
from sb3_shapefix.kernel.noise import draw, state_dependent_noise
from sb3_shapefix.kernel.products import matmul, sum_rows
from sb3_shapefix.networks.masking import FORBIDDEN

_FORBIDDEN = np.array(FORBIDDEN, np.float32)
_MINUS_HALF, LOG_SQRT_2PI = np.array(-0.5, np.float32), np.array(0.5 * math.log(2 * math.pi), np.float32)

#: Takes the gradients of each row's log-probability and of the mean entropy, and returns that of ``out``
Backward = Callable[[np.ndarray, float], np.ndarray]
#: Each row's log-probability, the mean entropy, and the way back
Evaluation = tuple[np.ndarray, float, Backward]


class Head(Protocol):
    def mode(self, out: np.ndarray) -> np.ndarray: ...

    def sample(self, out: np.ndarray, latent: np.ndarray) -> np.ndarray: ...

    def log_prob(self, out: np.ndarray, latent: np.ndarray, actions: np.ndarray) -> np.ndarray: ...

    def evaluate(self, out: np.ndarray, latent: np.ndarray, actions: np.ndarray) -> Evaluation: ...


@lru_cache(maxsize=16)
def _row_numbers(n_rows: int) -> np.ndarray:
    return np.arange(n_rows)


class Gaussian:
    """``DiagGaussianDistribution``."""

    def __init__(self, log_std: Weight) -> None:
        self.log_std = log_std

    def _log_scale(self, latent: np.ndarray) -> np.ndarray:
        """The log of the standard deviation: one row for all, or one for each."""
        return self.log_std.data[None]

    def _backward_scale(self, latent: np.ndarray, log_scale: np.ndarray, grad: np.ndarray) -> None:
        sum_rows(grad, self.log_std.grad)

    def mode(self, out: np.ndarray) -> np.ndarray:
        return out

    def sample(self, out: np.ndarray, latent: np.ndarray) -> np.ndarray:
        return out + draw(th.Tensor.normal_, out.shape) * np.exp(self.log_std.data)

    @staticmethod
    def _density(z: np.ndarray, log_scale: np.ndarray) -> np.ndarray:
        return sum_rows((z * z * _MINUS_HALF - (log_scale + LOG_SQRT_2PI)).T)

    def log_prob(self, out: np.ndarray, latent: np.ndarray, actions: np.ndarray) -> np.ndarray:
        log_scale = self._log_scale(latent)
        return self._density((actions - out) / np.exp(log_scale), log_scale)

    def evaluate(self, out: np.ndarray, latent: np.ndarray, actions: np.ndarray) -> Evaluation:
        log_scale = self._log_scale(latent)
        scale = np.exp(log_scale)
        z = (actions - out) / scale

        def backward(d_log_prob: np.ndarray, d_entropy: float) -> np.ndarray:
            d_log_prob = d_log_prob[:, None]
            pull = z * d_log_prob
            d_log_scale = pull * z - d_log_prob
            if d_entropy:
                d_log_scale += d_entropy / len(out)
            self._backward_scale(latent, log_scale, d_log_scale)
            return pull / scale

        entropy = float(log_scale.sum()) / len(log_scale) + out.shape[1] * (0.5 + float(LOG_SQRT_2PI))
        return self._density(z, log_scale), entropy, backward


class StateDependentGaussian(Gaussian):
    """``StateDependentNoiseDistribution`` (gSDE) without squashing. ``policy.reset_noise`` draws its noise."""

    def __init__(self, log_std: Weight, distribution: StateDependentNoiseDistribution) -> None:
        super().__init__(log_std)
        self.settings = vars(distribution)

    def _log_scale(self, latent: np.ndarray) -> np.ndarray:
        return 0.5 * np.log(matmul(latent * latent, np.exp(2 * self.log_std.data)) + self.settings["epsilon"])

    def _backward_scale(self, latent: np.ndarray, log_scale: np.ndarray, grad: np.ndarray) -> None:
        matmul((latent * latent).T, grad * np.exp(-2 * log_scale), self.log_std.grad)
        self.log_std.grad[:] *= np.exp(2 * self.log_std.data)

    def sample(self, out: np.ndarray, latent: np.ndarray) -> np.ndarray:
        return out + state_dependent_noise(latent, self.settings)


def log_softmax(out: np.ndarray) -> np.ndarray:
    if out.size <= 256:  # One call, but a slow one for each number
        return out - np.logaddexp.reduce(out, axis=1, keepdims=True)
    largest = out.max(axis=1, keepdims=True)
    return out - (largest + np.log(sum_rows(np.exp(out - largest).T))[:, None])


class Categorical:
    """``CategoricalDistribution``."""

    def mode(self, out: np.ndarray) -> np.ndarray:
        return out.argmax(axis=1)[:, None]

    def sample(self, out: np.ndarray, latent: np.ndarray) -> np.ndarray:
        # torch.multinomial picks the largest ratio of probability to exponential noise.
        return self.mode(out - np.log(draw(th.Tensor.exponential_, out.shape)))

    def log_prob(self, out: np.ndarray, latent: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return log_softmax(out)[_row_numbers(len(out)), actions[:, 0].astype(np.intp, copy=False)]

    def evaluate(self, out: np.ndarray, latent: np.ndarray, actions: np.ndarray) -> Evaluation:
        log_probs = log_softmax(out)
        probs = np.exp(log_probs)
        chosen = _row_numbers(len(out)) * out.shape[1] + actions[:, 0].astype(np.intp)

        def backward(d_log_prob: np.ndarray, d_entropy: float) -> np.ndarray:
            grad = probs * -d_log_prob[:, None]
            grad.put(chosen, grad.take(chosen) + d_log_prob)
            if d_entropy:
                terms = probs * log_probs
                grad += (probs * sum_rows(terms.T)[:, None] - terms) * (d_entropy / len(out))
            return grad

        return log_probs.take(chosen), -float(np.vdot(probs, log_probs)) / len(out), backward


class MaskedCategorical(Categorical):
    """``MaskableCategoricalDistribution``, on logits that are masked already."""

    def sample(self, out: np.ndarray, latent: np.ndarray) -> np.ndarray:
        # Where all is forbidden, the logits are so far below zero that they would swallow the noise.
        return super().sample(log_softmax(out), latent)


class Bernoulli:
    """``BernoulliDistribution``."""

    @staticmethod
    def _probs(out: np.ndarray) -> np.ndarray:
        return ONE / (ONE + np.exp(-out))

    def mode(self, out: np.ndarray) -> np.ndarray:
        return np.rint(self._probs(out))

    def sample(self, out: np.ndarray, latent: np.ndarray) -> np.ndarray:
        return th.bernoulli(th.from_numpy(self._probs(out))).numpy()

    def log_prob(self, out: np.ndarray, latent: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return sum_rows((actions * out - np.logaddexp(ZERO, out)).T)

    def evaluate(self, out: np.ndarray, latent: np.ndarray, actions: np.ndarray) -> Evaluation:
        probs = self._probs(out)

        def backward(d_log_prob: np.ndarray, d_entropy: float) -> np.ndarray:
            return (actions - probs) * d_log_prob[:, None] - out * probs * (ONE - probs) * (d_entropy / len(out))

        entropy = -float(self.log_prob(out, latent, probs).sum()) / len(out)
        return self.log_prob(out, latent, actions), entropy, backward


class Joint:
    """
    Independent heads side by side: MultiDiscrete and mixed actions.

    :param parts: Each head, with its number of columns in ``out`` and in an action
    """

    def __init__(self, parts: list[tuple[Head, int, int]]) -> None:
        self.parts: list[tuple[Head, tuple[slice, slice], tuple[slice, slice]]] = []
        output = action = 0
        for head, n_outputs, n_actions in parts:
            self.parts.append((head, np.s_[:, output : output + n_outputs], np.s_[:, action : action + n_actions]))
            output, action = output + n_outputs, action + n_actions
        self.dtype = np.int64 if all(isinstance(head, Categorical) for head, _, _ in parts) else np.float32

    def mode(self, out: np.ndarray) -> np.ndarray:
        return np.concatenate([head.mode(out[own]) for head, own, _ in self.parts], axis=1, dtype=self.dtype)

    def sample(self, out: np.ndarray, latent: np.ndarray) -> np.ndarray:
        return np.concatenate([head.sample(out[own], latent) for head, own, _ in self.parts], axis=1, dtype=self.dtype)

    def log_prob(self, out: np.ndarray, latent: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return np.add.reduce([head.log_prob(out[own], latent, actions[taken]) for head, own, taken in self.parts])

    def evaluate(self, out: np.ndarray, latent: np.ndarray, actions: np.ndarray) -> Evaluation:
        log_probs, entropies, backwards = zip(
            *(head.evaluate(out[own], latent, actions[taken]) for head, own, taken in self.parts), strict=True
        )

        def backward(d_log_prob: np.ndarray, d_entropy: float) -> np.ndarray:
            return np.concatenate([part(d_log_prob, d_entropy) for part in backwards], axis=1)

        return np.add.reduce(log_probs), sum(entropies), backward


def mask_logits(out: np.ndarray, masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return ``out`` with its last columns masked, and where it is unchanged. Any means come before the logits."""
    if n_means := out.shape[1] - masks.shape[1]:
        masks = np.concatenate([np.ones((len(out), n_means), masks.dtype), masks], axis=1)
    return np.where(masks, out, _FORBIDDEN), masks


def mask_bits(out: np.ndarray, masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same for :class:`Bernoulli`, which has one logit for each pair of flags."""
    free = masks[:, 0::2] == masks[:, 1::2]
    return np.where(free, out, np.where(masks[:, 1::2], -_FORBIDDEN, _FORBIDDEN)), free
