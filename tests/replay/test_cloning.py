"""The losses that docs/demonstrations.md gives for behaviour cloning."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import Toy, small
from torch.nn import functional

from sb3_shapefix.repros.toys import box

OBSERVATIONS = [(1, [0.5]), (2, [0.5])]
INTEGERS = box(1, low=0, high=10, dtype=np.int64), [[7], [3]]
FLOATS = box(1, low=0, high=10), [[7], [3]]
CHOICE = spaces.Discrete(5, start=3), [7, 3]


def likelihood(model, inputs, actions):
    return -model.policy.evaluate_actions(inputs, th.as_tensor(actions))[1].mean()


def squared_error(model, inputs, actions):
    return functional.mse_loss(
        model.policy(inputs, deterministic=True), th.as_tensor(model.policy.scale_action(actions))
    )


def cross_entropy(model, inputs, actions):
    return functional.cross_entropy(model.q_net(inputs), th.as_tensor(actions))


@pytest.mark.parametrize(
    "name, loss, task",
    [
        ("PPO", likelihood, INTEGERS),
        ("MaskablePPO", likelihood, CHOICE),
        ("SAC", squared_error, INTEGERS),
        ("TD3", squared_error, FLOATS),
        ("DQN", cross_entropy, CHOICE),
    ],
)
def test_the_clone_plays_the_experts_actions(name, loss, task):
    action_space, actions = task
    model = small(name, Toy(spaces.Tuple([spaces.Discrete(2, start=1), box(1)]), action_space))
    inputs, _ = model.policy.obs_to_tensor(model.encode_observation(OBSERVATIONS))
    optimizer = th.optim.Adam(model.policy.parameters(), lr=0.01)
    for _ in range(100):
        optimizer.zero_grad()
        loss(model, inputs, model.encode_action(actions)).backward()
        optimizer.step()
    assert model.predict(OBSERVATIONS, deterministic=True)[0] == pytest.approx(np.array(actions), abs=0.1)
