"""Mistakes in an env or a call that upstream passes over in silence, and lost files."""

import tempfile
import threading
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_shapefix.repros.scenario import Library, judge, refused, scenario
from sb3_shapefix.repros.toys import Toy, box, small


def _refusal_scenario(id: str, title: str, upstream: str, name: str, words: list[str], **env: Any) -> None:
    """Register a scenario in which algorithm ``name`` must refuse a faulty env, with ``words`` in the message."""

    @scenario(id, title=title, upstream=upstream, ours="An error that names it", symptom="wrong: accepted")
    def script(library: Library) -> str:
        with refused(*words):
            small(library, name, Toy(**env)).learn(16)
        return f"refused, naming {', '.join(words)}"


_refusal_scenario(
    "tiled-observation",
    "A (5,) observation for a (3, 5) space",
    "It is tiled, and trains",
    "DQN",
    ["reset()", "(5,)", "(3, 5)"],
    observation_space=box(3, 5),
    observe=lambda step: np.ones(5),
)
_refusal_scenario(
    "fractions-in-integers",
    "0.5 in an integer Box",
    "It becomes 0",
    "DQN",
    ["0.5", "int64"],
    observation_space=box(2, dtype=np.int64),
    observe=lambda step: np.full(2, 0.5),
)
_refusal_scenario(
    "byte-overflow",
    "300 in a uint8 Box",
    "It becomes 44",
    "PPO",
    ["300", "uint8"],
    observation_space=box(2, low=0, high=255, dtype=np.uint8),
    observe=lambda step: np.full(2, 300),
)
_refusal_scenario(
    "nan-observation",
    "DQN on an observation with NaN",
    "It finishes with NaN weights",
    "DQN",
    ["step()", "NaN", "step 3"],
    observe=lambda step: np.full(3, np.nan if step == 3 else 0),
)
_refusal_scenario(
    "nan-reward",
    "DQN on a NaN reward",
    "It finishes with NaN weights",
    "DQN",
    ["reward of NaN", "step 1"],
    reward=lambda observation, action: np.nan,
)


@scenario(
    "diverging-loss",
    title="DQN with a learning rate so large that the loss overflows",
    upstream="It finishes with NaN weights",
    ours="An error with the source and the step, before the weights are touched",
    symptom="wrong: accepted",
)
def diverging_loss(library: Library) -> str:
    model = small(library, "DQN", Toy(), learning_rate=1e30, target_update_interval=1)
    with refused("NaN or infinity", "at timestep"):
        model.learn(40)
    return judge(np.isfinite(model.policy.parameters_to_vector()).all(), "stopped while the weights were finite")


class _ResetWithoutInfo(Toy):
    def reset(self, **kwargs: Any) -> Any:
        return super().reset(**kwargs)[0]


@scenario(
    "old-reset",
    title="reset returns only the observation [0.1, 0.9]",
    upstream="A user error. It is unpacked as (observation, info), and becomes [0.1, 0.1]",
    ours="Works, as does the rest of old gym's API",
    symptom=r"wrong: .*\[0.1 0.1\]",
    report="sb3#1694",
)
def old_reset(library: Library) -> str:
    env = library.DummyVecEnv([lambda: _ResetWithoutInfo(box(2), observe=lambda step: np.array([0.1, 0.9]))])
    seen = env.reset()[0]
    return judge(np.allclose(seen, [0.1, 0.9]), f"the model sees {seen}")


@scenario(
    "reused-array",
    title="An env writes every observation into the same array",
    upstream="The terminal observation becomes the one after the reset",
    ours="It is copied first",
    symptom="wrong: .*stored as 0",
)
def reused_array(library: Library) -> str:
    array = np.zeros(1, np.float32)
    env = Toy(box(1, high=9), observe=lambda step: np.add(step, 0, out=array))
    stored = small(library, "DQN", env).learn(8).replay_buffer.next_observations[4].item()
    return judge(stored == 5, f"the terminal observation 5 is stored as {stored:.0f}")


class _TupleFlag(Toy):
    def step(self, action: object) -> tuple:
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward, (terminated, truncated), truncated, info


@scenario(
    "tuple-terminated",
    title="step returns (False, False) as terminated",
    upstream="The tuple is truthy, so every step ends an episode",
    ours="An error that names it",
    symptom="wrong: accepted",
)
def tuple_terminated(library: Library) -> str:
    with refused("(False, False) as terminated"):
        small(library, "PPO", _TupleFlag()).learn(8)
    return "refused, naming terminated"


@scenario(
    "later-key-shape",
    title="predict gets a transposed array under the second key of a batch",
    upstream="It is reshaped",
    ours="Every key is checked",
    symptom="wrong: accepted",
)
def later_key_shape(library: Library) -> str:
    model = small(library, "PPO", Toy(spaces.Dict(a=box(2), b=box(2, 3))), "MultiInput")
    with refused("observation['b']", "(3, 2)", "(2, 3)"):
        model.predict({"a": np.zeros((4, 2)), "b": np.zeros((4, 3, 2))})
    return "refused, naming observation['b']"


@scenario(
    "text-space",
    title="A Text space inside a Dict observation",
    upstream="'NoneType' object is not iterable",
    ours="Trains, with an embedding of the text",
    symptom="'NoneType' object is not iterable",
)
def text_space(library: Library) -> str:
    env = Toy(spaces.Dict(image=box(2), mission=spaces.Text(9)))
    model = small(library, "PPO", env, "MultiInput").learn(16)
    return judge(model.predict(env.reset()[0])[0] in env.action_space, "trains, and predicts from a string")


@scenario(
    "failed-save",
    title="save fails on an attribute that cannot be pickled",
    upstream="The previous checkpoint is left at 0 bytes",
    ours="The previous checkpoint survives",
    symptom="wrong: .* now has 0",
)
def failed_save(library: Library) -> str:
    model = small(library, "PPO", Toy())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.zip")
        model.save(path)
        before = path.read_bytes()
        model.lock = threading.Lock()
        with refused("pickle"):
            model.save(path)
        after = path.read_bytes()
    return judge(after == before, f"the checkpoint had {len(before)} bytes, and now has {len(after)}")


@scenario(
    "load-beside-folder",
    title='load("run1") beside a folder run1/',
    upstream="IsADirectoryError",
    ours="Loads run1.zip",
    symptom="IsADirectoryError|PermissionError",
)
def load_beside_folder(library: Library) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "run1").mkdir()
        small(library, "PPO", Toy()).save(Path(folder, "run1.zip"))
        library.PPO.load(Path(folder, "run1"))
    return "loads run1.zip"
