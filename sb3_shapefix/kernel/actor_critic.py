"""An actor-critic policy in NumPy. On small networks torch's dispatch costs far more than the arithmetic."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sb3_shapefix.kernel.dense import Mlp
from sb3_shapefix.kernel.features import Features
from sb3_shapefix.kernel.finite import finite
from sb3_shapefix.kernel.heads import Bernoulli, Head, mask_bits, mask_logits
from sb3_shapefix.kernel.lstm import Lstm, restart, step
from sb3_shapefix.kernel.unroll import Unrolled
from sb3_shapefix.networks.inputs import PolicyInputs
from sb3_shapefix.type_aliases import LstmState


class Evaluation(NamedTuple):
    """
    What a policy makes of a minibatch.

    :param values: ``(n_rows,)``
    :param log_prob: ``(n_rows,)``
    :param entropy: The mean, or None if it has no closed form
    :param backward: Takes the gradients of those three, and writes the parameters'
    """

    values: np.ndarray
    log_prob: np.ndarray
    entropy: float | None
    backward: Callable[[np.ndarray, np.ndarray, float], None]


class Decision(NamedTuple):
    """
    The actor's step.

    :param actions: ``(n_rows, n_columns)``
    :param out: The output of ``action_net``, masked
    :param latent: Its input
    :param unmasked: Its output as it was
    :param state: The next state of the actor's LSTM
    """

    actions: np.ndarray
    features: np.ndarray
    out: np.ndarray
    latent: np.ndarray
    unmasked: np.ndarray
    state: LstmState | None


@dataclass
class ActorCritic:
    """
    Computes what the policy computes, on the memory of its parameters.

    :param actor: From the features, or from the actor's LSTM, to the input of ``head``
    :param critic: From the features, or from an LSTM, to the value
    :param lstms: None, the actor's, or the actor's and the critic's
    :param shared_lstm: Whether the critic reads the actor's LSTM, which it then does not train
    :param default_predict: Whether the policy overrides nothing that only ``predict`` goes through
    """

    features: Features
    actor: Mlp
    critic: Mlp
    head: Head
    lstms: list[Lstm]
    shared_lstm: bool
    default_predict: bool

    def __post_init__(self) -> None:
        self._unrolled = Unrolled(self.lstms)

    def _masked(self, out: np.ndarray, masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (mask_bits if isinstance(self.head, Bernoulli) else mask_logits)(out, masks)

    def _advance(self, index: int, features: np.ndarray, inputs: PolicyInputs, side: int) -> LstmState:
        assert inputs.state is not None, "a recurrent policy needs a recurrent algorithm"
        return step(self.lstms[index], features, restart(inputs.state[side], inputs.episode_starts))

    @np.errstate(all="ignore")
    def decide(self, inputs: PolicyInputs, deterministic: bool = False) -> Decision:
        features = latent = self.features(inputs.obs)
        state = None
        if self.lstms:
            state = self._advance(0, features, inputs, 0)
            latent = state[0][-1]
        trace = self.actor.forward(latent)
        out, latent = finite(trace[-1]), trace[-2]
        if inputs.masks is not None:
            out = self._masked(out, inputs.masks)[0]
        actions = self.head.mode(out) if deterministic else self.head.sample(out, latent)
        return Decision(actions, features, out, latent, trace[-1], state)

    def critic_input(
        self, inputs: PolicyInputs, decision: Decision | None = None
    ) -> tuple[np.ndarray, LstmState | None]:
        """What ``critic`` reads, and the critic's next state. ``decision`` spares work that the actor has done."""
        features, state = (decision.features, decision.state) if decision else (self.features(inputs.obs), None)
        if len(self.lstms) < 2 and not self.shared_lstm:
            return features, state
        if state is None or not self.shared_lstm:
            with np.errstate(all="ignore"):
                state = self._advance(-1, features, inputs, 1)
        return state[0][-1], state

    @np.errstate(all="ignore")
    def values(self, critic_input: np.ndarray) -> np.ndarray:
        """``(n_rows, 1)``"""
        return self.critic.forward(critic_input)[-1]

    @np.errstate(all="ignore")
    def log_prob(self, out: np.ndarray, latent: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return self.head.log_prob(out, latent, actions)

    def evaluate(self, inputs: PolicyInputs, actions: np.ndarray) -> Evaluation:
        """``policy.evaluate_actions``, on rows without padding."""
        latent_pi = latent_vf = features = self.features(inputs.obs)
        lstms = self.lstms
        if lstms:
            assert inputs.state is not None and inputs.lengths is not None
            states = [restart(state, inputs.episode_starts) for state in inputs.state[: len(lstms)]]
            latents = self._unrolled.forward(features, states, inputs.lengths)
            latent_pi, latent_vf = latents[0], latents[-1] if len(lstms) == 2 or self.shared_lstm else features
        actor, critic = self.actor.forward(latent_pi), self.critic.forward(latent_vf)
        out, free = (actor[-1], None) if inputs.masks is None else self._masked(actor[-1], inputs.masks)
        log_prob, entropy, head_backward = self.head.evaluate(out, actor[-2], actions)

        def backward(d_values: np.ndarray, d_log_prob: np.ndarray, d_entropy: float) -> None:
            d_out = head_backward(d_log_prob, d_entropy)
            d_latent_pi = self.actor.backward(actor, d_out if free is None else d_out * free, to_input=bool(lstms))
            d_latent_vf = self.critic.backward(critic, d_values[:, None], to_input=len(lstms) == 2)
            if lstms:
                self._unrolled.backward([d_latent_pi, d_latent_vf][: len(lstms)])

        return Evaluation(critic[-1][:, 0], log_prob, entropy, backward)
