"""Faults in what a replay buffer stores, and in the n-step returns that it gives."""

import io
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.vec_env import VecNormalize

from sb3_shapefix.repros.scenario import Library, judge, scenario
from sb3_shapefix.repros.toys import Toy, box, small


def _clock(length: int = 50) -> Toy:
    """Shows the step number, and pays 1 for each step."""
    return Toy(
        box(1, high=99),
        length=length,
        reward=lambda observation, action: 1.0,
        observe=lambda t: np.array([t], np.float32),
    )


def _dqn(library: Library, env: object, **settings: Any) -> Any:
    return small(library, "DQN", env, train_freq=1, learning_starts=100, **settings)


def _returns_from(model: Any, step: int) -> list[float]:
    """The returns that are sampled for the transitions that start at ``step``."""
    batch = model.replay_buffer.sample(200)
    return sorted({round(value, 2) for value in batch.rewards[batch.observations == step].tolist()})


@scenario(
    "n-step-across-reset",
    title="n_steps=3, and a second call to learn",
    upstream="Returns run on into the episode after the reset",
    ours="They stop at every reset",
    symptom=r"wrong: .*2\.97",
)
def across_reset(library: Library) -> str:
    returns = _returns_from(_dqn(library, _clock(), n_steps=3).learn(5).learn(5), 4)
    return judge(returns == [1], f"the last step before the reset has returns {returns}")


@scenario(
    "n-step-loaded-buffer",
    title="A one-step buffer is loaded into a model with n_steps=3",
    upstream="One-step returns from then on",
    ours="The buffer takes the model's n_steps and gamma",
    symptom=r"wrong: .*\[1\.0\]",
)
def loaded_buffer(library: Library) -> str:
    _dqn(library, _clock()).learn(5).save_replay_buffer(file := io.BytesIO())
    file.seek(0)
    model = _dqn(library, _clock(), n_steps=3)
    model.load_replay_buffer(file)
    returns = _returns_from(model, 0)
    return judge(returns == [2.97], f"returns are {returns}")


@scenario(
    "n-step-new-gamma",
    title="load(path, gamma=0.5) on a model with n_steps=3",
    upstream="Returns keep the old gamma",
    ours="They use the new one",
    symptom=r"wrong: .*2\.97",
)
def new_gamma(library: Library) -> str:
    _dqn(library, _clock(), n_steps=3).save(file := io.BytesIO())
    returns = _returns_from(library.DQN.load(file, _clock(), gamma=0.5).learn(5), 0)
    return judge(returns == [1.75], f"returns are {returns}")


@scenario(
    "n-step-given-class",
    title="n_steps=3 with replay_buffer_class=ReplayBuffer",
    upstream="One-step returns",
    ours="Three-step returns",
    symptom=r"wrong: .*\[1\.0\]",
    report="sb3#2274",
)
def given_class(library: Library) -> str:
    returns = _returns_from(_dqn(library, _clock(), n_steps=3, replay_buffer_class=ReplayBuffer).learn(5), 0)
    return judge(returns == [2.97], f"returns are {returns}")


@scenario(
    "n-step-dict",
    title="n_steps=3 with Dict observations",
    upstream="AssertionError",
    ours="Trains on three-step returns",
    symptom="N-step returns are not supported",
)
def dict_observations(library: Library) -> str:
    model = small(library, "DQN", Toy(spaces.Dict(position=box(2))), "MultiInput", n_steps=3, gamma=0.5).learn(16)
    smallest = model.replay_buffer.sample(200).discounts.min().item()
    return judge(smallest == 0.125, f"the smallest discount is {smallest}")


@scenario(
    "resumed-after-stop",
    title="A callback stops an off-policy learn, which is then resumed",
    upstream="One stored transition skips a step of the env",
    ours="The episode is ended there, and the env is reset",
    symptom="wrong: .* 2 steps",
)
def resumed_after_stop(library: Library) -> str:
    model = _dqn(library, _clock())
    model.learn(9, ConvertCallback(lambda *_: model.num_timesteps < 3)).learn(3, reset_num_timesteps=False)
    longest = (model.replay_buffer.next_observations - model.replay_buffer.observations).max()
    return judge(longest == 1, f"the longest transition spans {longest:.0f} steps")


@scenario(
    "buffer-other-n-envs",
    title="A buffer that two envs filled is loaded into a model with one",
    upstream="ValueError about a reshape, in learn",
    ours="Its episodes are rearranged, and training goes on",
    symptom="cannot reshape",
)
def other_n_envs(library: Library) -> str:
    _dqn(library, library.make_vec_env(_clock, 2)).learn(10).save_replay_buffer(file := io.BytesIO())
    file.seek(0)
    model = _dqn(library, _clock())
    model.load_replay_buffer(file)
    count = model.learn(2).replay_buffer.size()
    return judge(count == 12, f"holds {count} transitions")


@scenario(
    "normalized-outlier-ends",
    title="VecNormalize clips the last observation of an episode, off-policy",
    upstream="The clipped value is stored in place of the real one",
    ours="It is stored as it was",
    symptom="wrong: stored",
)
def clipped_terminal(library: Library) -> str:
    venv = VecNormalize(
        library.make_vec_env(lambda: Toy(box(1, high=99), observe=lambda t: np.array([99.0 * (t == 5)])))
    )
    stored = _dqn(library, venv).learn(5).replay_buffer.next_observations[4].item()
    return judge(stored == 99, f"stored {stored:.2f} for 99")


@scenario(
    "normalized-rewards-discrete",
    title="VecNormalize(norm_obs=False) over Discrete observations, off-policy",
    upstream="IndexError at the end of the first episode",
    ours="Trains",
    symptom="IndexError: too many indices",
)
def discrete_under_normalizer(library: Library) -> str:
    _dqn(library, VecNormalize(library.make_vec_env(lambda: Toy(spaces.Discrete(3))), norm_obs=False)).learn(6)
    return "trains"
