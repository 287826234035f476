"""Faults of RecurrentPPO's rollouts, updates and predictions."""

import warnings
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_shapefix.repros.scenario import Library, judge, refused, scenario
from sb3_shapefix.repros.toys import Toy, box, small


def _judge_weights(model: Any) -> str:
    broken = sum(int((~parameter.isfinite()).sum()) for parameter in model.policy.parameters())
    return judge(not broken, f"{broken} weights are NaN after training")


@scenario(
    "recurrent-multibinary",
    title="RecurrentPPO with MultiBinary actions",
    upstream="Passes int8 actions to the loss",
    ours="Trains",
    symptom=r"error: RuntimeError: .*Char",
    since="2.7.1",
)
def multi_binary(library: Library) -> str:
    env = Toy(action_space=spaces.MultiBinary(3), reward=lambda observation, action: float(action.sum()))
    return _judge_weights(small(library, "RecurrentPPO", env).learn(8))


@scenario(
    "recurrent-minibatch-of-one",
    title="RecurrentPPO with n_steps=17 and batch_size=16",
    upstream="Normalises a single advantage, and ends with NaN weights",
    ours="Leaves it as it is, as PPO does",
    symptom=r"wrong: [1-9]\d* weights are NaN",
)
def minibatch_of_one(library: Library) -> str:
    return _judge_weights(small(library, "RecurrentPPO", Toy(), n_steps=17, batch_size=16).learn(17))


@scenario(
    "recurrent-narrow-gaussian",
    title="RecurrentPPO with 100 action dimensions and log_std_init=-3",
    upstream="The probability ratio of padded rows overflows, and the weights become NaN",
    ours="Trains: padded rows never reach the loss",
    symptom=r"wrong: [1-9]\d* weights are NaN",
)
def narrow_gaussian(library: Library) -> str:
    model = small(library, "RecurrentPPO", Toy(action_space=box(100)), policy_kwargs={"log_std_init": -3})
    return _judge_weights(model.learn(8))


class _Normalizer(BaseFeaturesExtractor):
    def __init__(self, observation_space: spaces.Box) -> None:
        super().__init__(observation_space, features_dim=1)
        self.norm = nn.BatchNorm1d(1, momentum=None)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.norm(observations)


@scenario(
    "recurrent-batchnorm",
    title="RecurrentPPO with BatchNorm in the features extractor",
    upstream="Padding enters the statistics",
    ours="Only real rows reach the extractor",
    symptom=r"wrong: BatchNorm's mean is \d\.",
)
def batch_norm(library: Library) -> str:
    env = Toy(box(1, low=0, high=20), observe=lambda t: np.array([10], np.float32))
    model = small(library, "RecurrentPPO", env, policy_kwargs={"features_extractor_class": _Normalizer}).learn(8)
    mean = model.policy.features_extractor.norm.running_mean.item()
    return judge(np.isclose(mean, 10), f"BatchNorm's mean is {mean:.1f}, and every observation is 10")


@scenario(
    "recurrent-squash",
    title="RecurrentPPO with gSDE, squash_output and a Box(0, 10) action",
    upstream="Trains on actions in 0..1, then predicts about 5",
    ours="Unscales actions in rollouts too",
    symptom=r"wrong: the mean action is 0\.\d in training",
)
def squashed_actions(library: Library) -> str:
    env = Toy(action_space=box(1, low=0, high=10))
    model = small(library, "RecurrentPPO", env, use_sde=True, policy_kwargs={"squash_output": True, "log_std_init": -2})
    predicted = model.learn(8).predict(env.shown, deterministic=True)[0].item()
    trained = np.mean(env.actions)
    return judge(abs(trained - predicted) < 1, f"the mean action is {trained:.1f} in training, {predicted:.1f} after")


@scenario(
    "recurrent-state-size",
    title="predict gets four observations and the state of one env",
    upstream="Reads the four envs as one sequence",
    ours="An error with both sizes",
    symptom="wrong: accepted without an error",
)
def state_of_another_size(library: Library) -> str:
    model = small(library, "RecurrentPPO", Toy())
    _, state = model.predict(np.zeros(3, np.float32))
    with refused("for 1 env", "for 4 env"):
        model.predict(np.zeros((4, 3), np.float32), state)
    return "refused, with both sizes"


@scenario(
    "recurrent-no-state",
    title="Recurrent predict in a loop, without the state that it returned",
    upstream="Drops the memory at every step, in silence",
    ours="One warning that shows the right loop",
    symptom="wrong: 0 warning",
)
def dropped_state(library: Library) -> str:
    model = small(library, "RecurrentPPO", Toy())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(5):
            model.predict(np.zeros(3, np.float32), episode_start=np.array([step == 0]))
    count = sum("state=state" in str(warning.message) for warning in caught)
    return judge(count == 1, f"{count} warning(s) in 5 calls")
