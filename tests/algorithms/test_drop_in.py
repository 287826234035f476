"""Only the imports change; the numbers are the same; there is no lock-in; there are no side effects."""

import copy
import inspect
import io
import pickle
import subprocess
import sys
import textwrap
from functools import partial

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import ALL, CONTINUOUS, Toy, plain_actions, small, weights
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize

import sb3_shapefix as sf
from sb3_shapefix.repros.scenario import UPSTREAM
from sb3_shapefix.repros.toys import box


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("name", [*ALL, "ARS", "DummyVecEnv", "SubprocVecEnv", "EvalCallback"])
def test_classes_have_upstreams_base_and_signatures(name):
    ours, theirs = getattr(sf, name), getattr(UPSTREAM, name)
    assert issubclass(ours, theirs) and parameters(ours) == parameters(theirs)
    assert inspect.getdoc(ours)
    for method, function in inspect.getmembers(theirs, inspect.isroutine):
        if not method.startswith("_"):
            assert parameters(getattr(ours, method)) == parameters(function), method
    assert hasattr(ours, "save_replay_buffer") == hasattr(theirs, "save_replay_buffer")


@pytest.mark.parametrize("name", ["make_vec_env", "evaluate_policy"])
def test_functions_have_upstreams_signature(name):
    assert parameters(getattr(sf, name)) == parameters(getattr(UPSTREAM, name))


class Recorder(BaseCallback, KVWriter):
    def __init__(self):
        super().__init__()
        self.names, self.actions, self.logged = set(), [], {}

    def _on_step(self):
        self.names |= self.locals.keys()
        self.actions.append(self.locals["actions"].copy())
        return True

    def write(self, key_values, key_excluded, step=0):
        self.logged |= {key: value for key, value in key_values.items() if not key.startswith("time/")}


def reward(observation, action):
    return float(np.sum(observation["a"] if isinstance(observation, dict) else observation) * np.sum(action))


@pytest.mark.parametrize("space", [box(2, 2), spaces.Dict(a=box(2), b=spaces.Discrete(3))], ids=["box", "dict"])
@pytest.mark.parametrize("name", ALL)
def test_same_numbers_locals_and_logs(name, space):
    runs = []
    for library in UPSTREAM, sf:
        venv = library.make_vec_env(partial(Toy, space, plain_actions(name), reward=reward), 2)
        venv = VecNormalize(venv, norm_obs_keys=["a"] if isinstance(space, spaces.Dict) else None)
        model = small(name, venv, "MultiInput" if isinstance(space, spaces.Dict) else "Mlp", library)
        model.set_logger(Logger(None, [recorder := Recorder()]))
        runs.append((weights(model.learn(48, callback=recorder, log_interval=1)), recorder))
    (their_weights, theirs), (our_weights, ours) = runs
    np.testing.assert_allclose(our_weights, their_weights, atol=1e-5)
    np.testing.assert_allclose(ours.actions, theirs.actions, atol=1e-5)
    assert ours.logged == pytest.approx(theirs.logged, abs=1e-4, nan_ok=True)
    assert theirs.names - {"done_"} <= ours.names


@pytest.mark.parametrize("name", ALL)
def test_a_users_subclass(name):
    class Mine(getattr(sf, name)):
        def __init__(self, *args, bonus=0, **kwargs):
            self.bonus = bonus
            super().__init__(*args, **kwargs)

        def train(self, *args, **kwargs):
            self.bonus += 1
            super().train(*args, **kwargs)

    library = type("Library", (), {name: Mine})
    assert small(name, Toy(None, plain_actions(name)), library=library, bonus=10).learn(16).bonus == 12


class LoopMixin:
    def collect_rollouts(self, env, callback, rollout_buffer, n_rollout_steps):
        return UPSTREAM.PPO.collect_rollouts(self, env, callback, rollout_buffer, n_rollout_steps)


@pytest.mark.parametrize("source", ["subclass", "mixin", "patched class", "patched model"])
def test_a_users_own_rollout_loop(source):
    own = {"collect_rollouts": LoopMixin.collect_rollouts} if source == "subclass" else {}
    cls = type("Mine", (LoopMixin, sf.PPO) if source == "mixin" else (sf.PPO,), own)
    model = cls("MlpPolicy", env := Toy(None, spaces.Discrete(2, start=5)), n_steps=16, batch_size=16, seed=0)
    if source == "patched class":
        cls.collect_rollouts = LoopMixin.collect_rollouts
    elif source == "patched model":
        model.collect_rollouts = partial(LoopMixin.collect_rollouts, model)
    twin = copy.deepcopy(model.learn(16)).learn(16)
    assert set(env.actions) == set(twin.env.get_attr("actions")[0]) == {5, 6}
    assert (model.num_timesteps, len(env.actions), len(twin.env.get_attr("actions")[0])) == (16, 16, 32)


@pytest.mark.parametrize("name", ["PPO", "A2C", "DQN"])
def test_methods_resolve_in_pythons_usual_order(name):
    calls = []

    class Theirs(getattr(UPSTREAM, name)):
        def __init__(self, *args, **kwargs):
            calls.append("__init__")
            super().__init__(*args, **kwargs)

        def learn(self, *args, **kwargs):
            calls.append("learn")
            return super().learn(*args, **kwargs)

    both = type("Both", (getattr(sf, name), Theirs), {})
    small(name, Toy(), library=type("Library", (), {name: both})).learn(8)
    assert calls == ["__init__", "learn"]


@pytest.mark.parametrize("method", ["train", "collect_rollouts", "save"])
def test_the_source_shown_is_the_one_that_runs(method):
    assert "sb3_shapefix" in inspect.getsourcefile(inspect.unwrap(getattr(sf.PPO, method)))


@pytest.mark.parametrize("name", ["PPO", "DQN", "TD3"])
def test_saving_never_assigns_to_the_model(name):
    class Watched(getattr(sf, name)):
        def get_parameters(self):  # called in the middle of save()
            seen.append(dict(vars(model)))
            return super().get_parameters()

    space = box(2, low=3, high=9, dtype=int) if name == "TD3" else spaces.Discrete(2, start=5)
    model, seen = small(name, Toy(None, space), library=type("Library", (), {name: Watched})).learn(8), []
    model.predict(np.zeros(3))
    before = dict(vars(model))
    model.save(io.BytesIO())
    assert seen[0].keys() == before.keys() and all(seen[0][key] is value for key, value in before.items())


@pytest.mark.parametrize("library", [sf, UPSTREAM], ids=["our VecEnv", "upstream's"])
@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_a_trained_model_can_be_copied(name, library):
    model = small(name, library.make_vec_env(Toy)).learn(16)
    before, twin = weights(model), copy.deepcopy(model)
    assert (weights(twin.learn(16)) != before).any() and (weights(model) == before).all()
    assert len(model.env.get_attr("actions")[0]) == 16


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_a_callback_can_copy_its_model(name):
    twins = []

    def snapshot(local_names, _):
        twins.extend([copy.deepcopy(local_names["self"]), pickle.loads(cloudpickle.dumps(local_names["self"]))])
        return False

    model = small(name, Toy(None, spaces.Discrete(2, start=5)))
    model.predict(np.zeros(3))
    model.learn(8, snapshot)
    assert [twin.predict(np.zeros(3))[0] in (5, 6) for twin in twins] == [True, True]


def test_the_users_env_objects_stay_within_reach():
    envs = [Toy(), Monitor(Toy())]
    venv = sf.DummyVecEnv([lambda: envs[0], lambda: envs[1]])
    assert small("PPO", venv).learn(8).get_env() is venv and venv.envs == envs
    venv.set_attr("length", 3, 0)
    envs[1].env.length = 4
    assert venv.get_attr("length") == [envs[0].length, envs[1].unwrapped.length] == [3, 4]
    assert type(envs[1].env) is Toy and venv.get_attr("env", 1) == [envs[1].env]
    envs[0].render = lambda mode: mode
    assert venv.env_method("render", mode="file", indices=0) == ["file"]
    venv.envs[0] = gym.wrappers.TransformReward(envs[0], lambda _: 7)
    venv.reset()
    assert venv.step(np.array([0, 0]))[1].tolist() == [7, 0]


WITHOUT_US = """
import sys
sys.modules["sb3_shapefix"] = None  # any import of it now fails
import warnings, gymnasium as gym, sb3_contrib, stable_baselines3
warnings.filterwarnings("error", "Could not deserialize")
for name, env_id in zip(sys.argv[1::2], sys.argv[2::2]):
    model = getattr(stable_baselines3 if hasattr(stable_baselines3, name) else sb3_contrib, name)
    model = model.load(name, gym.make(env_id), device="cpu")
    if hasattr(model, "replay_buffer"):
        model.load_replay_buffer(name)
    model.learn(16, reset_num_timesteps=False, **({"use_masking": False} if name == "MaskablePPO" else {}))
    model.save(name + "-resumed")
"""


def test_checkpoints_resume_both_ways(tmp_path):
    tasks = {name: "Pendulum-v1" if name in CONTINUOUS else "CartPole-v1" for name in ALL}
    options = {name: {"use_masking": False} if name == "MaskablePPO" else {} for name in ALL}
    for name, env_id in tasks.items():
        model = small(name, env_id).learn(16, **options[name])
        model.save(tmp_path / name)
        if hasattr(model, "replay_buffer"):
            model.save_replay_buffer(tmp_path / name)
    arguments = [word for task in tasks.items() for word in task]
    subprocess.run([sys.executable, "-c", WITHOUT_US, *arguments], cwd=tmp_path, check=True)

    for name, env_id in tasks.items():
        ours = getattr(sf, name).load(tmp_path / name, gym.make(env_id), device="cpu")
        if hasattr(ours, "replay_buffer"):
            ours.load_replay_buffer(tmp_path / name)
        ours.learn(16, reset_num_timesteps=False, **options[name])
        theirs = getattr(sf, name).load(tmp_path / f"{name}-resumed", gym.make(env_id), device="cpu")
        for part, state in theirs.get_parameters().items():
            mine = ours.get_parameters()[part]
            th.testing.assert_close(mine.get("state", mine), state.get("state", state), atol=1e-5, rtol=1e-3)
        assert theirs.learn(16, reset_num_timesteps=False, **options[name]).num_timesteps == 48


def test_no_side_effects():
    script = """
        import sys, numpy as np, torch as th, stable_baselines3, sb3_contrib
        def snapshot():
            modules = [m for name, m in sys.modules.items() if name.startswith(("stable_baselines3", "sb3_contrib"))]
            owners = modules + [value for m in modules for value in vars(m).values() if isinstance(value, type)]
            functions = {(id(o), key): id(value) for o in owners for key, value in vars(o).items() if callable(value)}
            validates = th.distributions.Distribution._validate_args
            return functions, (np.geterr(), th.get_num_threads(), th.is_grad_enabled(), validates)
        functions, settings = snapshot()
        import sb3_shapefix as sf
        sf.RecurrentPPO("MlpLstmPolicy", "CartPole-v1", n_steps=16, batch_size=16, n_epochs=1).learn(16)
        sf.PPO("MlpPolicy", "Blackjack-v1", n_steps=64).learn(64)
        assert functions.items() <= snapshot()[0].items() and settings == snapshot()[1]
    """
    assert subprocess.run([sys.executable, "-c", textwrap.dedent(script)]).returncode == 0
