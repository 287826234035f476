"""A stock actor-critic policy in NumPy. On small networks torch's dispatch costs far more than the arithmetic."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3_shapefix.kernel.dense import Mlp, Weight
from sb3_shapefix.kernel.features import Features
from sb3_shapefix.kernel.heads import Head
from sb3_shapefix.kernel.lstm import Lstm, restart, step, unroll
from sb3_shapefix.networks.sequences import Sequences
from sb3_shapefix.type_aliases import LstmState

#: Takes the gradients of the values, of the log-probabilities and of the mean entropy, and writes the parameters'
Backward = Callable[[np.ndarray, np.ndarray, float], None]
#: Values and log-probabilities, each ``(n_rows,)``, the mean entropy if it has a closed form, and the way back
Evaluation = tuple[np.ndarray, np.ndarray, float | None, Backward]


class NonFiniteOutput(Exception):
    """The actor gave NaN or infinity, so there is no distribution to draw from."""


def finite(output: np.ndarray) -> np.ndarray:
    """Return ``output``, unless it holds NaN or infinity."""
    if not math.isfinite(np.vdot(output, output)) and not np.isfinite(output).all():
        raise NonFiniteOutput
    return output


@dataclass
class Kernel:
    """
    Computes what the policy computes, on the memory of its parameters.

    :param actor: From the features, or from the actor's LSTM, to the input of ``head``
    :param critic: From the features, or from an LSTM, to the value
    :param shared_lstm: Whether the critic reads the actor's LSTM, which it then does not train
    :param weights: All that :meth:`evaluate` writes gradients for
    """

    features: Features
    actor: Mlp
    critic: Mlp
    head: Head
    lstm_actor: Lstm | None
    lstm_critic: Lstm | None
    shared_lstm: bool
    weights: list[Weight]

    def _actor(self, features: np.ndarray, state: Any, episode_starts: Any) -> tuple[np.ndarray, np.ndarray, Any]:
        if self.lstm_actor:
            state = step(self.lstm_actor, features, restart(state, episode_starts))
            features = state[0][-1]
        trace = self.actor.forward(features)
        return finite(trace[-1]), trace[-2], state

    @np.errstate(all="ignore")
    def predict(
        self, observations: Any, state: Any, episode_starts: Any, deterministic: bool
    ) -> tuple[np.ndarray, Any]:
        """Return actions of shape ``(n_rows, n_columns)``, and the actor's next state."""
        out, latent, state = self._actor(self.features(observations), state, episode_starts)
        return self.head.mode(out) if deterministic else self.head.sample(out, latent), state

    @np.errstate(all="ignore")
    def act(
        self, observations: Any, pi: Any, vf: Any, episode_starts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, LstmState, LstmState]:
        """``policy.forward``: return actions, values, log-probabilities, and the actor's and critic's next states."""
        features = self.features(observations)
        out, latent, pi = self._actor(features, pi, episode_starts)
        vf = step(self.lstm_critic, features, restart(vf, episode_starts)) if self.lstm_critic else pi
        values = self.critic.forward(vf[0][-1] if self.lstm_critic or self.shared_lstm else features)[-1]
        actions = self.head.sample(out, latent)
        return actions, values, self.head.log_prob(out, latent, actions), pi, vf

    @np.errstate(all="ignore")
    def predict_values(self, observations: Any, state: Any, episode_starts: np.ndarray) -> np.ndarray:
        """Return values of shape ``(n_rows, 1)``."""
        features = self.features(observations)
        if lstm := self.lstm_actor if self.shared_lstm else self.lstm_critic:
            features = step(lstm, features, restart(state, episode_starts))[0][-1]
        return self.critic.forward(features)[-1]

    def evaluate(self, observations: Any, actions: np.ndarray, sequences: Sequences | None) -> Evaluation:
        """``policy.evaluate_actions``, on rows without padding."""
        latent_pi = latent_vf = features = self.features(observations)
        lstms = [lstm for lstm in (self.lstm_actor, self.lstm_critic) if lstm]
        if lstms:
            assert sequences is not None
            states = [restart(state, sequences.episode_starts) for state in (sequences.pi, sequences.vf)[: len(lstms)]]
            latents, lstm_backward = unroll(lstms, features, states, sequences.lengths)
            latent_pi, latent_vf = latents[0], latents[-1] if self.lstm_critic or self.shared_lstm else features
        actor, critic = self.actor.forward(latent_pi), self.critic.forward(latent_vf)
        log_prob, entropy, head_backward = self.head.evaluate(actor[-1], actor[-2], actions)

        def backward(d_values: np.ndarray, d_log_prob: np.ndarray, d_entropy: float) -> None:
            d_latent_vf = self.critic.backward(critic, d_values[:, None], to_input=len(lstms) == 2)
            d_latent_pi = self.actor.backward(actor, head_backward(d_log_prob, d_entropy), to_input=bool(lstms))
            if lstms:
                lstm_backward([d_latent_pi, d_latent_vf][: len(lstms)])

        return critic[-1][:, 0], log_prob, entropy, backward
