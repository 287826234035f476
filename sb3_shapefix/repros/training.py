"""Faults in what training stores and saves, outside the PPO loop."""

import io
import tempfile
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from sb3_shapefix.repros.scenario import Library, judge, scenario
from sb3_shapefix.repros.toys import Toy, box, pixels, small


@scenario(
    "lstm-multidiscrete",
    title="RecurrentPPO with MultiDiscrete observations",
    upstream="TypeError under newer versions of torch (2.4 trains): the input size of the LSTM is a NumPy integer",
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
    space = pixels(1, 36, 36)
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


@scenario(
    "assigned-settings",
    title="model.learning_rate = 0, or a new gamma, on a model that exists",
    upstream="The model goes on with the old value",
    ours="It takes effect",
    symptom="wrong: the weights moved",
    report="sb3#735",
)
def assigned_settings(library: Library) -> str:
    model = small(library, "PPO", Toy(reward=lambda observation, action: action))
    before, model.learning_rate, model.gamma = model.policy.parameters_to_vector(), 0, 0.5
    moved = np.abs(model.learn(8).policy.parameters_to_vector() - before).max()
    gamma = model.rollout_buffer.gamma
    return judge(moved == 0 and gamma == 0.5, f"the weights moved by {moved:.1g}, and returns use gamma={gamma}")


@scenario(
    "shared-policy-kwargs",
    title="One policy_kwargs dict for SAC and then for DQN",
    upstream="SAC writes into it, and DQN fails",
    ours="The dict stays as it was",
    symptom="TypeError: .*use_sde",
)
def shared_policy_kwargs(library: Library) -> str:
    shared = {"net_arch": [8]}
    library.SAC("MlpPolicy", Toy(None, box(1)), buffer_size=8, policy_kwargs=shared)
    library.DQN("MlpPolicy", Toy(), buffer_size=8, policy_kwargs=shared)
    return judge(shared == {"net_arch": [8]}, f"the dict is {shared}")


@scenario(
    "normalized-transposed-images",
    title="Channel-last images under VecNormalize(norm_obs=False), off-policy",
    upstream="ValueError: the replay buffer gets them untransposed",
    ours="Trains",
    symptom="could not broadcast",
    report="sb3#819",
)
def normalized_transposed_images(library: Library) -> str:
    env = VecNormalize(library.make_vec_env(lambda: Toy(pixels(4, 5, 3), box(1))), norm_obs=False)
    small(library, "SAC", env).learn(12)
    return "trains"


@scenario(
    "discrete-prediction",
    title="env.step(model.predict(obs)[0]) on FrozenLake",
    upstream="TypeError: the action is an array, which cannot index a dict",
    ours="It is a NumPy integer",
    symptom="unhashable type",
)
def discrete_prediction(library: Library) -> str:
    env = gym.make("FrozenLake-v1")
    action, _ = small(library, "PPO", "FrozenLake-v1").predict(env.reset(seed=0)[0])
    env.step(action)
    return f"the env takes the {type(action).__name__}"


@scenario(
    "numpy-optimizer-setting",
    title="A NumPy float as weight_decay, then save and load",
    upstream="UnpicklingError: the checkpoint cannot be loaded",
    ours="It loads",
    symptom="UnpicklingError",
    since="2.8.0",
)
def numpy_optimizer_setting(library: Library) -> str:
    settings = {"optimizer_kwargs": {"weight_decay": np.float64(0.01)}}
    small(library, "PPO", Toy(), policy_kwargs=settings).save(file := io.BytesIO())
    library.PPO.load(file)
    return "loads"


@scenario(
    "ars-resume",
    title="ARS with zero_policy=False: load, then learn",
    upstream="The search starts again from random weights",
    ours="It goes on from the loaded weights",
    symptom="wrong: weights of 1 became",
)
def ars_resume(library: Library) -> str:
    model = library.ARS("LinearPolicy", Toy(), n_delta=1, learning_rate=0, zero_policy=False)
    model.policy.load_from_vector(np.ones(model.n_params))
    model.save(file := io.BytesIO())
    resumed = library.ARS.load(file, Toy()).learn(1).policy.parameters_to_vector().mean()
    return judge(resumed == 1, f"weights of 1 became {resumed:.2g} at a learning rate of 0")
