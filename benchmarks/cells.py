"""The grid that ``benchmarks.speed`` times: its envs, its settings, and the groups that give the headline figures."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from torch import nn

ON_POLICY = ("PPO", "RecurrentPPO", "MaskablePPO", "MaskableRecurrentPPO", "A2C", "TRPO")
CONTINUOUS = ("SAC", "TD3", "DDPG", "TQC", "CrossQ")


def vector(size: int) -> spaces.Box:
    return spaces.Box(-1, 1, (size,), np.float32)


class Synthetic(gym.Env):
    """Cycles through a few random observations, in episodes of a fixed length."""

    def __init__(self, observation_space: spaces.Space, length: int, action_space: spaces.Space | None = None) -> None:
        self.observation_space, self.action_space = observation_space, action_space or spaces.Discrete(4)
        observation_space.seed(0)
        self.observations, self.length = [observation_space.sample() for _ in range(16)], length

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Any:
        self.t = 0
        return self.observations[0], {}

    def step(self, action: Any) -> Any:
        self.t += 1
        reward = action[0] if action.ndim else action == self.t % 4
        return self.observations[self.t % 16], float(reward), False, self.t == self.length, {}


class Masked(Synthetic):
    """Forbids one of its four actions at each step."""

    def action_masks(self) -> np.ndarray:
        return np.arange(4) != (self.t + 1) % 4


class Unmasked(gym.Wrapper):
    """CartPole, with a mask that allows everything."""

    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1"))

    def action_masks(self) -> np.ndarray:
        return np.ones(2, bool)


class NoVelocity(gym.ObservationWrapper):
    """CartPole without its velocities, as RL Zoo trains RecurrentPPO on it."""

    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1"))

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation * np.array([1, 0, 1, 0], np.float32)


def fetch_reach() -> gym.Env:
    return gym.make("gymnasium_robotics:FetchReach-v4")


@dataclass(frozen=True)
class Cell:
    """
    One row of the table.

    :param steps: The least number of steps in a turn, which always has whole rollouts
    :param group: The headline figure that it counts in
    :param our_env: The same data in a space that upstream refuses
    :param our_vec_env: Whose VecEnv this package gets: "ours", "upstream" or "gymnasium"
    :param rival: What stands in upstream's place: "upstream", or the name of one of our algorithms
    :param call: What is timed: "learn", "predict", or "act", which is held against our own ``predict``
    """

    algorithm: str
    title: str
    env: str | Callable[[], gym.Env] = "CartPole-v1"
    n_envs: int = 1
    settings: dict[str, Any] = field(default_factory=dict)
    policy: str = "Mlp"
    steps: int = 1
    group: str | None = None
    sbx: bool = False
    normalize: bool = False
    hindsight: bool = False
    callback: bool = False
    our_env: Callable[[], gym.Env] | None = None
    our_vec_env: str = "ours"
    rival: str = "upstream"
    call: str = "learn"

    @property
    def name(self) -> str:
        return f"{self.algorithm}, {self.title}" + (f", {self.n_envs} envs" if self.n_envs > 1 else "")


def layers(*sizes: int, **settings: Any) -> dict[str, Any]:
    return {"policy_kwargs": {"net_arch": list(sizes)}, **settings}


def activation(kind: type[nn.Module]) -> dict[str, Any]:
    return {"policy_kwargs": {"activation_fn": kind}}


DICT = partial(Synthetic, spaces.Dict(arm=vector(6), goal=vector(3), hand=vector(4)), 50)
NESTED = partial(Synthetic, spaces.Tuple([vector(6), spaces.Dict(goal=vector(3), hand=vector(4))]), 50)
SHORT, LONG = (partial(Synthetic, vector(8), length) for length in (4, 1000))
IMAGES = partial(Synthetic, spaces.Box(0, 255, (4, 84, 84), np.uint8), 50)
MASKED = partial(Masked, vector(8), 50)
CHEETAH, HUMANOID = (partial(Synthetic, vector(n), 1000, vector(m)) for n, m in ((17, 6), (348, 17)))

ZOO = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8, "learning_rate": 1e-3}
ZOO_SDE = {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4}
ZOO_LSTM = {"policy_kwargs": {"lstm_hidden_size": 64, "net_arch": [64], "activation_fn": nn.ReLU, "ortho_init": False}}
ZOO_HER = layers(64, 64, gamma=0.95, learning_rate=1e-3)

WIDE, SMALL = "SAC, TD3, DDPG and TQC, [256, 256]", "SAC, TD3, DQN and SAC with HER, [64, 64]"
ppo, lstm = partial(Cell, "PPO"), partial(Cell, "RecurrentPPO", steps=256)
bold_ppo, bold_lstm = partial(ppo, group="PPO", sbx=True), partial(lstm, group="RecurrentPPO")
wide = partial(Cell, settings=layers(256, 256), steps=200, group=WIDE, sbx=True)
small = partial(Cell, settings=layers(64, 64), steps=1000, group=SMALL, sbx=True)
her = partial(small, title="HER on FetchReach, [64, 64]", env=fetch_reach, settings=ZOO_HER, policy="MultiInput")


def usual_env(algorithm: str) -> str | Callable[[], gym.Env]:
    return "Pendulum-v1" if algorithm in CONTINUOUS else MASKED if "Maskable" in algorithm else "CartPole-v1"


GRID = [
    *(bold_ppo("CartPole", n_envs=n) for n in (1, 8)),
    bold_ppo("CartPole, n_steps 128", n_envs=64, settings={"n_steps": 128}),
    bold_ppo("Pendulum", "Pendulum-v1"),
    bold_ppo("Pendulum, n_steps 512", "Pendulum-v1", 8, {"n_steps": 512}),
    bold_ppo("Dict", DICT, policy="MultiInput", sbx=False),
    bold_ppo("4-step episodes", SHORT),
    bold_ppo("1,000-step episodes", LONG),
    ppo("CartPole from gym.make_vec, n_steps 128", n_envs=64, settings={"n_steps": 128}, our_vec_env="gymnasium"),
    ppo("the Dict's data, nested", DICT, policy="MultiInput", our_env=NESTED),
    ppo("Humanoid's sizes", HUMANOID),
    ppo("CartPole, with a callback", callback=True),
    ppo("CartPole, upstream's VecEnv", our_vec_env="upstream"),
    ppo("RL Zoo CartPole", n_envs=8, settings=ZOO, steps=4096),
    ppo("RL Zoo Pendulum (gSDE)", "Pendulum-v1", 4, ZOO_SDE),
    ppo("[512, 512], batch 512", settings=layers(512, 512, batch_size=512)),
    ppo("ELU", settings=activation(nn.ELU)),
    ppo("Softplus (torch)", settings=activation(nn.Softplus)),
    ppo("NatureCNN (torch)", IMAGES, 8, {"n_steps": 32, "batch_size": 128, "n_epochs": 4}, "Cnn"),
    *(bold_lstm("CartPole", n_envs=n) for n in (1, 4, 8)),
    *(bold_lstm("RL Zoo CartPole", NoVelocity, n, ZOO | ZOO_LSTM, normalize=True) for n in (1, 4, 8)),
    lstm("CartPole, n_steps 8", n_envs=64, settings={"n_steps": 8}),
    lstm("Pendulum", "Pendulum-v1"),
    lstm("4-step episodes", SHORT),
    lstm("1,000-step episodes", LONG),
    lstm("Softplus (torch)", settings=activation(nn.Softplus)),
    lstm("NatureCNN (torch)", IMAGES, settings={"n_epochs": 4}, policy="Cnn", steps=1),
    Cell("MaskableRecurrentPPO", "against our RecurrentPPO", Unmasked, steps=1024, rival="RecurrentPPO"),
    Cell("MaskablePPO", "four actions", MASKED, group="MaskablePPO"),
    Cell("MaskablePPO", "four actions, n_steps 512", MASKED, 8, {"n_steps": 512}, group="MaskablePPO"),
    *(Cell("A2C", "CartPole", n_envs=n, steps=1500 * n, group="A2C") for n in (1, 8)),
    Cell("A2C", "Pendulum", "Pendulum-v1", steps=1500, group="A2C"),
    Cell("TRPO", "CartPole", group="TRPO"),
    Cell("TRPO", "Pendulum", "Pendulum-v1", 4, group="TRPO"),
    *(wide(name, "Pendulum, [256, 256]", "Pendulum-v1") for name in CONTINUOUS[:4]),
    *(wide(name, "HalfCheetah's sizes, [256, 256]", CHEETAH, 4, steps=800) for name in ("SAC", "TQC")),
    wide(
        "TD3",
        "HalfCheetah's sizes, [256, 256], 4 gradient steps",
        CHEETAH,
        4,
        settings=layers(256, 256, gradient_steps=4),
    ),
    wide("SAC", "Humanoid's sizes, [256, 256]", HUMANOID),
    *(small(name, "Pendulum, [64, 64]", "Pendulum-v1") for name in ("SAC", "TD3")),
    small(
        "SAC", "HalfCheetah's sizes, [64, 64], 4 gradient steps", CHEETAH, 4, settings=layers(64, 64, gradient_steps=4)
    ),
    *(small("DQN", "CartPole, [64, 64]", n_envs=n, steps=5000 * n) for n in (1, 4)),
    her("SAC", normalize=True, hindsight=True),
    her("TQC", normalize=True, hindsight=True, group=None),
    Cell("SAC", "Humanoid's sizes, [512, 512], batch 512", HUMANOID, 1, layers(512, 512, batch_size=512), steps=30),
    Cell("SAC", "Pendulum, gSDE", "Pendulum-v1", settings={"use_sde": True}, steps=100),
    Cell("SAC", "Softplus (torch)", "Pendulum-v1", settings=activation(nn.Softplus), steps=100),
    Cell("DQN", "NatureCNN (torch)", IMAGES, settings={"buffer_size": 1000}, policy="Cnn", steps=200),
    *(Cell("QRDQN", "CartPole", n_envs=n, steps=1000 * n, group="QRDQN") for n in (1, 4)),
    Cell("CrossQ", "Pendulum (torch)", "Pendulum-v1", steps=20),
    Cell("ARS", "CartPole", steps=3000),
    *(
        Cell(name, "predict", usual_env(name), steps=10_000, call="predict")
        for name in (*ON_POLICY[:3], *ON_POLICY[4:], *CONTINUOUS, "DQN", "QRDQN", "ARS")
    ),
    *(
        Cell(name, "Agent.act against our predict", usual_env(name), steps=5000, normalize=True, rival=name, call="act")
        for name in ("PPO", "RecurrentPPO", "SAC", "DQN")
    ),
]
