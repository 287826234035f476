"""Faults in what training stores and saves, outside the PPO loop."""

import tempfile
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from sb3_shapefix.repros.scenario import Library, judge, scenario
from sb3_shapefix.repros.toys import Toy, box, small


@scenario(
    "lstm-multidiscrete",
    title="RecurrentPPO with MultiDiscrete observations",
    upstream="TypeError: the input size of the LSTM is a NumPy integer",
    ours="Trains",
    symptom="TypeError: input_size",
)
def lstm_multidiscrete(library: Library) -> str:
    small(library, "RecurrentPPO", Toy(spaces.MultiDiscrete([3, 4]))).learn(16)
    return "trains"


@scenario(
    "maskable-minibatch-of-one",
    title="MaskablePPO with n_steps=17 and batch_size=16",
    upstream="NaN weights",
    ours="The lone advantage is not normalised, as in PPO",
    symptom="wrong: .* NaN",
)
def maskable_lone_row(library: Library) -> str:
    env = ActionMasker(Toy(), lambda env: np.ones(2, bool))
    weights = small(library, "MaskablePPO", env, n_steps=17, batch_size=16).learn(17).policy.parameters_to_vector()
    return judge(np.isfinite(weights).all(), f"{np.isnan(weights).sum()} of {weights.size} weights are NaN")


class _IntegerRewards(Toy):
    def __init__(self) -> None:
        super().__init__(length=8, reward=lambda observation, action: 1)


@scenario(
    "integer-rewards",
    title="Integer rewards through upstream's SubprocVecEnv, at a time limit",
    upstream="The bootstrap value is cut to an integer, or the addition fails",
    ours="Rewards are floats",
    symptom="wrong: stored 1.00",
)
def integer_rewards(library: Library) -> str:
    env = SubprocVecEnv([_IntegerRewards])
    try:
        model = small(library, "A2C", env, gamma=1.0)
        th.nn.init.zeros_(model.policy.value_net.weight)
        th.nn.init.constant_(model.policy.value_net.bias, 0.5)
        stored = model.learn(8).rollout_buffer.rewards[-1, 0]
    finally:
        env.close()
    return judge(stored == 1.5, f"stored {stored:.2f} for a reward of 1 and a value of 0.5")


def _normalized_counter(library: Library) -> VecNormalize:
    def counter() -> Toy:
        return Toy(box(1, low=0, high=9, dtype=np.int64), length=4, observe=lambda step: np.array([step + 3]))

    return VecNormalize(library.make_vec_env(counter))


@scenario(
    "normalized-integers",
    title="VecNormalize over an integer Box, on-policy",
    upstream="Normalised values are stored as integers",
    ours="They are stored as floats",
    symptom="wrong: stored int64",
    since="2.7.1",
)
def normalized_integers(library: Library) -> str:
    stored = small(library, "PPO", _normalized_counter(library)).learn(8).rollout_buffer.observations
    return judge((stored % 1).any(), f"stored {stored.dtype}, such as {stored.ravel()[1:4].round(2)}")


@scenario(
    "normalized-integer-ends",
    title="VecNormalize over an integer Box, off-policy",
    upstream="The last observation of each episode is garbled",
    ours="It is stored as it was",
    symptom="wrong: the episodes",
)
def normalized_integer_ends(library: Library) -> str:
    buffer = small(library, "DQN", _normalized_counter(library)).learn(16).replay_buffer
    ends = buffer.next_observations[3:16:4].ravel()
    return judge(np.allclose(ends, 7), f"the episodes end on 7, stored as {ends.round(3)}")


@scenario(
    "policy-save",
    title="policy.save and load with share_features_extractor=False, or LSTM arguments",
    upstream="The loaded policy acts differently, or loading crashes",
    ours="The same actions",
    symptom="wrong: PPO",
)
def policy_save(library: Library) -> str:
    space = box(1, 36, 36, low=0, high=255, dtype=np.uint8)
    images = np.random.default_rng(0).integers(0, 256, (8, *space.shape), np.uint8)
    options: dict[str, Any] = {"share_features_extractor": False, "features_extractor_kwargs": {"features_dim": 8}}
    for name in "PPO", "RecurrentPPO":
        policy = small(library, name, Toy(space, box(2)), "Cnn", policy_kwargs=options).policy
        with tempfile.TemporaryDirectory() as folder:
            policy.save(f"{folder}/policy.pth")
            loaded = type(policy).load(f"{folder}/policy.pth", device="cpu")
        before, after = (each.predict(images, deterministic=True)[0] for each in (policy, loaded))
        judge((before == after).all(), f"{name}: {(before != after).mean():.0%} of the actions differ after loading")
    return "the same actions after loading"
