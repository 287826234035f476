"""Spaces that upstream refuses or mishandles."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.noise import NormalActionNoise

from sb3_shapefix.repros.scenario import Library, judge, refused, scenario
from sb3_shapefix.repros.toys import Toy, box, pixels, small


def _trains(library: Library, name: str, env: gym.Env, policy: str = "Mlp", **settings: Any) -> str:
    model = small(library, name, env, policy, **settings).learn(16)
    env.step(model.predict(env.reset(seed=0)[0])[0])
    return "trains, and predict gives an action that the env takes"


def _training_on(
    space: spaces.Space | None = None, action_space: spaces.Space | None = None, name: str = "PPO", policy: str = "Mlp"
) -> Callable[[Library], str]:
    return lambda library: _trains(library, name, Toy(space, action_space), policy)


def _space_scenario(id: str, title: str, run: Callable[[Library], str], ours: str = "Trains", **fields: Any) -> None:
    scenario(id, title=title, ours=ours, **fields)(run)


_space_scenario(
    "action-start",
    "Discrete(3, start=5) actions",
    _training_on(action_space=spaces.Discrete(3, start=5)),
    upstream="Illegal actions",
    ours="The offset is applied",
    symptom="wrong: the env got",
    report="sb3#2241",
)
_space_scenario(
    "observation-start",
    "MultiDiscrete observations with start",
    _training_on(spaces.MultiDiscrete([3, 3], start=[5, -2])),
    upstream="A crash in the one-hot encoding",
    ours="The offset is applied",
    symptom="Class values must be",
)
_space_scenario(
    "mixed-actions",
    "A Dict action with a Discrete and a Box",
    _training_on(action_space=spaces.Dict(gear=spaces.Discrete(3), pedals=box(2))),
    upstream="Refused",
    ours="The env gets dicts",
    symptom="only supports",
    report="sb3#731",
)
_space_scenario(
    "nested-observations",
    "A Tuple inside a Dict observation",
    _training_on(
        spaces.Dict(hand=spaces.Tuple([spaces.Discrete(32), spaces.Discrete(2)]), pot=box(1)),
        name="DQN",
        policy="MultiInput",
    ),
    upstream="Refused",
    symptom="Nested observation spaces are not supported",
    report="sb3#216",
)
_space_scenario(
    "multidiscrete-grid",
    "Two-dimensional MultiDiscrete observations and actions",
    _training_on(
        spaces.MultiDiscrete(np.array([[2, 3], [4, 5]])), action_space=spaces.MultiDiscrete(np.array([[2, 3], [4, 5]]))
    ),
    upstream="A crash",
    symptom="error: ",
    report="sb3#2207",
)
_space_scenario(
    "multibinary-grid",
    "Two-dimensional MultiBinary actions",
    _training_on(action_space=spaces.MultiBinary([2, 3])),
    upstream="Refused",
    symptom="Multi-dimensional MultiBinary",
    report="sb3#1283",
)
_space_scenario(
    "scalar-box", "A Box observation of shape ()", _training_on(box()), upstream="A crash", symptom="error: "
)
_space_scenario(
    "dict-keys",
    'The Dict keys "arm.q", "values" and 7',
    _training_on(spaces.Dict([("arm.q", box(2)), ("values", box(1)), (7, box(1))]), policy="MultiInput"),  # type: ignore[list-item]
    upstream="KeyError in torch",
    symptom="KeyError",
)
_space_scenario(
    "constant-action",
    "TD3 on a Box action with low == high in one entry",
    _training_on(action_space=spaces.Box(np.array([-1, 3], np.float32), np.array([1, 3], np.float32)), name="TD3"),
    upstream="The env gets NaN",
    ours="It gets that constant",
    symptom="wrong: the env got .*nan",
)
_space_scenario(
    "half-precision-actions",
    "A float16 Box action",
    _training_on(action_space=box(2, dtype=np.float16)),
    upstream="The env gets float32, which is outside the space",
    ours="Actions are members of the space",
    symptom="wrong: the env got",
)
_space_scenario(
    "small-images",
    "CnnPolicy on 7x7 images",
    _training_on(pixels(7, 7, 3), policy="Cnn"),
    upstream="The kernel is larger than the input",
    ours="A CNN is fitted to the input",
    symptom="Kernel size",
    report="sb3#809",
)
_space_scenario(
    "stacked-images",
    "CnnPolicy on a 4-D stack of colour frames",
    _training_on(pixels(4, 12, 12, 3), policy="Cnn"),
    upstream="Refused, as are 2-D and float input",
    ours="A CNN is fitted to the input",
    symptom="only with images",
)
_space_scenario(
    "mlp-policy-on-dict",
    "MlpPolicy on a Dict observation",
    _training_on(spaces.Dict(a=box(2))),
    upstream="An error that names MultiInputPolicy",
    ours="MultiInputPolicy is chosen",
    symptom="You must use `MultiInputPolicy`",
)


def _training_with_a_bound(space: spaces.Space, value: object) -> Callable[[Library], str]:
    def run(library: Library) -> str:
        env: gym.Env = Toy(space, observe=lambda step: value)
        return _trains(library, "PPO", library.AdaptEnv(env, max_length=4) if hasattr(library, "AdaptEnv") else env)

    return run


_space_scenario(
    "sequence-observations",
    "A Sequence observation",
    _training_with_a_bound(spaces.Sequence(spaces.Discrete(8)), (3, 4, 4)),
    upstream="A crash in the VecEnv",
    ours="Trains with `AdaptEnv(env, max_length=...)`",
    symptom="error: ",
    report="sb3#1688",
)
_space_scenario(
    "graph-observations",
    "A Graph observation",
    _training_with_a_bound(
        spaces.Graph(box(1), box(1)), spaces.GraphInstance(np.ones((2, 1)), np.ones((1, 1)), np.array([[0, 1]]))
    ),
    upstream="A crash in the VecEnv",
    ours="Trains with `AdaptEnv(env, max_length=...)`",
    symptom="error: ",
    report="sb3#1280",
)


@scenario(
    "integer-actions",
    title="An integer Box action",
    upstream="The env gets floats, and the buffer truncates them",
    ours="Floats are stored, and the env gets integers up to both ends",
    symptom="wrong: the env got",
    report="sb3#547",
)
def integer_actions(library: Library) -> str:
    env = Toy(action_space=box(1, low=10, high=14, dtype=np.int64))
    small(library, "PPO", env, n_steps=64, batch_size=64).learn(64)
    taken = np.unique(env.actions).tolist()
    return judge(taken == [10, 11, 12, 13, 14], f"the env got {taken}")


@scenario(
    "unscaling-overshoot",
    title="TD3 at the upper end of Box(-0.3, 0.9)",
    upstream="Unscaling passes the bound by a rounding error",
    ours="Actions are members of the space",
    symptom="wrong: the env got",
)
def overshoot(library: Library) -> str:
    env = Toy(action_space=box(1, low=-0.3, high=0.9))
    return _trains(library, "TD3", env, action_noise=NormalActionNoise(np.full(1, 9.0), np.zeros(1)))


@scenario(
    "matrix-noise",
    title="Action noise of shape (3,) or (6,) for a (2, 3) Box",
    upstream="The first is repeated across rows; the second crashes",
    ours="The first is refused; the second works",
    symptom="wrong: accepted",
)
def matrix_noise(library: Library) -> str:
    def train(size: int) -> str:
        noise = NormalActionNoise(np.zeros(size), np.ones(size))
        return _trains(library, "TD3", Toy(action_space=box(2, 3)), action_noise=noise)

    with refused("(3,)", "(2, 3)"):
        train(3)
    train(6)
    return "noise for one row is refused, and flat noise works"
