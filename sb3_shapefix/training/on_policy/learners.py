"""The two ways from a minibatch to new weights: autograd on any policy, or the kernel."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_shapefix.kernel.actor_critic import Evaluation
from sb3_shapefix.networks.inputs import PolicyInputs
from sb3_shapefix.networks.sequences import evaluate_actions
from sb3_shapefix.training.optimizers import TorchOptimizer


class Learner(NamedTuple):
    """:param evaluate: Takes a minibatch's inputs and its actions"""

    evaluate: Callable[[PolicyInputs, np.ndarray], Evaluation]
    optimizer: TorchOptimizer


def autograd_learner(policy: ActorCriticPolicy) -> Learner:
    """Runs the policy's own modules and optimizer, on any device."""
    device, discrete = policy.device, isinstance(policy.action_space, spaces.Discrete)

    def evaluate(inputs: PolicyInputs, actions: np.ndarray) -> Evaluation:
        taken, n_rows = th.as_tensor(actions, device=device), len(actions)
        values, log_prob, entropy = evaluate_actions(policy, inputs, taken.long().flatten() if discrete else taken)
        # One vector, so that a GPU is waited for once.
        outputs = th.cat([values.flatten(), log_prob.flatten(), *([] if entropy is None else [entropy.mean()[None]])])

        def backward(d_values: np.ndarray, d_log_prob: np.ndarray, d_entropy: float) -> None:
            policy.optimizer.zero_grad()
            outputs.backward(outputs.new_tensor(np.concatenate([d_values, d_log_prob, [d_entropy]])[: len(outputs)]))

        numbers = outputs.numpy(force=True)
        mean_entropy = None if entropy is None else float(numbers[-1])
        return Evaluation(numbers[:n_rows], numbers[n_rows : 2 * n_rows], mean_entropy, backward)

    return Learner(evaluate, TorchOptimizer(policy.optimizer, policy.parameters()))
