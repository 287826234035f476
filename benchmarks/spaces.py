"""What adapting and checking cost: ``python -m benchmarks.spaces``. It rewrites its tables in docs/overheads.md."""

import itertools
import statistics
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor

from benchmarks.cells import CONTINUOUS
from benchmarks.timing import machine, table_row, write_between
from sb3_shapefix import AdaptEnv
from sb3_shapefix.repros.scenario import OURS, UPSTREAM, Library
from sb3_shapefix.repros.toys import box

PAGE = Path(__file__).parent.parent / "docs/overheads.md"


class CartPoleData(gym.Env):
    """Steps CartPole, and hands out its state and a category, either flat or as a tree."""

    def __init__(self, nested: bool, continuous: bool) -> None:
        self.cart, self.nested = gym.make("CartPole-v1").unwrapped, nested
        pair, phase = box(2, low=-99, high=99), spaces.Discrete(4)
        if nested:
            self.observation_space = spaces.Dict(cart=pair, pole=spaces.Tuple([pair, phase]))
            self.action_space = spaces.Dict(
                dict.fromkeys(("push", "spare"), box(1) if continuous else spaces.Discrete(2))
            )
        else:
            self.observation_space = spaces.Dict(cart=pair, pole=pair, phase=phase)
            self.action_space = box(2) if continuous else spaces.MultiDiscrete([2, 2])

    def _observe(self, state: np.ndarray) -> Any:
        cart, pole, phase = state[:2], state[2:], int(state[0] > 0) + 2 * int(state[2] > 0)
        return {"cart": cart, "pole": (pole, phase)} if self.nested else {"cart": cart, "pole": pole, "phase": phase}

    def reset(self, **kwargs: Any) -> Any:
        return self._observe(self.cart.reset(**kwargs)[0]), {}

    def step(self, action: Any) -> Any:
        state, *rest = self.cart.step(1 if action["push" if self.nested else 0] > 0 else 0)
        return self._observe(state), *rest


def learner(library: Library, name: str, env: Any, steps: int) -> Callable[[], Any]:
    policy = "MultiInput" if isinstance(env.observation_space, spaces.Dict) else "Mlp"
    settings: dict[str, Any] = {"n_steps": steps // env.num_envs} if name.endswith("PO") else {}
    model = getattr(library, name)(
        policy + "Lstm" * (name == "RecurrentPPO") + "Policy", env, seed=0, device="cpu", **settings
    )
    learn = partial(model.learn, reset_num_timesteps=False)
    learn(128)  # past learning_starts
    return partial(learn, steps)


def time_ratio(job: Callable[[], Any], baseline: Callable[[], Any], seconds: float = 4) -> float:
    """The median over many short turns. A few percent are lost in the noise of long ones."""
    ratios, end = [], time.perf_counter() + seconds
    while len(ratios) < 3 or time.perf_counter() < end:
        ratios.append(timeit.timeit(job, "gc.enable()", number=1) / timeit.timeit(baseline, "gc.enable()", number=1))
    return statistics.median(ratios)


def structured() -> list[list[str]]:
    rows = [["Algorithm", "Envs", "Time, against a flat Dict here", "Speed, against upstream on the flat Dict"]]
    for (name, steps), n_envs in itertools.product(
        {"PPO": 1024, "RecurrentPPO": 128, "A2C": 80, "SAC": 8}.items(), (1, 8)
    ):
        tree, flat, theirs = (
            learner(
                library, name, library.make_vec_env(partial(CartPoleData, nested, name in CONTINUOUS), n_envs), steps
            )
            for library, nested in ((OURS, True), (OURS, False), (UPSTREAM, False))
        )
        rows.append([name, str(n_envs), f"{time_ratio(tree, flat) - 1:+.0%}", f"{time_ratio(theirs, tree, 2):.2f}x"])
    return rows


class Constant(gym.Env):
    def __init__(self, space: spaces.Space, observation: Any) -> None:
        self.observation_space, self.action_space, self.observation = space, spaces.Discrete(2), observation

    def reset(self, **kwargs: Any) -> Any:
        return self.observation, {}

    def step(self, action: Any) -> Any:
        return self.observation, 1.0, False, False, {}


def checks() -> list[list[str]]:
    def microseconds(env: gym.Env) -> float:
        env.reset()
        return min(timeit.repeat(partial(env.step, 0), number=2000, repeat=25)) / 2000 * 1e6

    rows = [["Observation", "Microseconds a step", "With a Monitor"]]
    image = box(84, 84, 4, low=0, high=255, dtype=np.uint8)
    for title, space, observation in [
        ("4 floats", box(4), np.ones(4, np.float32)),
        ("4 floats, converted from `float64`", box(4), np.ones(4)),
        ("376 floats", box(376), np.ones(376, np.float32)),
        ("84x84x4 bytes", image, image.sample()),
    ]:
        makers = [partial(Constant, space, observation), lambda: Monitor(Constant(space, observation))]  # noqa: B023
        rows.append([title, *(f"{microseconds(AdaptEnv(make())) - microseconds(make()):.1f}" for make in makers)])
    return rows


if __name__ == "__main__":
    for section in checks, structured:
        header, *body = section()
        table = "\n".join(map(table_row, [header, ["---"] * len(header), *body]))
        print(table, end="\n\n", flush=True)
        write_between(PAGE, section.__name__, table)
    write_between(PAGE, "machine", machine("stable-baselines3", "gymnasium", "torch", "numpy"))
