"""
Whatever upstream trains on must train here to the same weights, unless it hits a listed difference.

``--hypothesis-profile=long`` searches much further.
"""

import copy
import warnings
from collections import OrderedDict, UserDict, defaultdict
from decimal import Decimal
from fractions import Fraction
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from helpers import small, weights
from hypothesis import assume, event, given, reject, settings
from hypothesis import strategies as st
from stable_baselines3.common import callbacks, vec_env
from stable_baselines3.common.monitor import Monitor

from sb3_shapefix.repros.catalogue import SCENARIOS
from sb3_shapefix.repros.scenario import OURS, UPSTREAM
from sb3_shapefix.repros.toys import box

OBSERVATION_SPACES = {
    "vector": box(3),
    "matrix": box(2, 2, dtype=np.float64),
    "integers": box(2, low=0, high=9, dtype=np.int16),
    "category": spaces.Discrete(4),
    "categories": spaces.MultiDiscrete([2, 3]),
    "bits": spaces.MultiBinary(3),
    "dict": spaces.Dict(a=box(2), b=spaces.Discrete(3)),
    "dict with an empty part": spaces.Dict(a=box(2), b=box(0)),
}
# Each turns a well-formed value into one that a careless env might return.
OBSERVATIONS = {
    "as declared": lambda value: value,
    "list": lambda value: np.asarray(value).tolist(),
    "float64": lambda value: np.asarray(value, np.float64),
    "objects": lambda value: np.asarray(value).astype(object),
    "Decimal": lambda value: np.frompyfunc(Decimal, 1, 1)(np.asarray(value, float)),
    "leading axis": lambda value: np.asarray(value)[None],
    "read-only": lambda value: np.broadcast_to(value, np.shape(value)),
    "masked array": np.ma.array,
    "tensor": th.as_tensor,
}
REWARDS = {
    "float": float,
    "int": round,
    "bool": lambda reward: reward > 0,
    "float16": np.float16,
    "0-d array": np.array,
    "array": np.atleast_1d,
    "tensor": th.tensor,
    "Decimal": Decimal,
    "Fraction": Fraction,
}
FLAGS = {
    "bool": (False, True),
    "NumPy": (np.False_, np.True_),
    "None": (None, True),
    "count": (0, 2),
    "float": (0.0, 0.5),
    "list": ([], ["wall", "car"]),
    "text": ("", "crashed"),
    "array": (np.array([False]), np.array([True])),
    "tensor": (th.tensor(False), th.tensor(True)),
}
INFOS = {
    "dict": dict,
    "defaultdict": partial(defaultdict, int),
    "OrderedDict": OrderedDict,
    "UserDict": UserDict,
    "objects": lambda: {"path": [np.zeros(2)], 3: SimpleNamespace(), "is_success": np.True_},
}


class Sloppy(gym.Env):
    """Random observations, a reward that depends on the action, and episodes that end both ways."""

    def __init__(self, case):
        self.case, self.observation_space = case, copy.deepcopy(OBSERVATION_SPACES[case.space])
        self.action_space = box(2) if case.algorithm in ("SAC", "TD3") else spaces.Discrete(3)

    def observe(self):
        value, convert = self.observation_space.sample(), OBSERVATIONS[self.case.observation]
        return {key: convert(part) for key, part in value.items()} if isinstance(value, dict) else convert(value)

    def action_masks(self):
        return [1, 0, 1]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        self.steps = 0
        return self.observe(), INFOS[self.case.info]()

    def step(self, action):
        self.steps += 1
        reward = REWARDS[self.case.reward](float(np.sum(action) + self.np_random.normal()))
        terminated = FLAGS[self.case.terminated][int(self.np_random.random() < 0.2)]
        truncated = FLAGS[self.case.truncated][self.steps == 4]
        return self.case.result((self.observe(), reward, terminated, truncated, INFOS[self.case.info]()))


class RepeatAction(gym.Wrapper):
    def step(self, action):
        result = self.env.step(action)
        return result if result[2] or result[3] else self.env.step(action)


class DoubleRewards(vec_env.VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        return observations, 2 * rewards.astype(np.float64), dones, tuple(infos)


class Meddling(callbacks.BaseCallback):
    """Reads what callbacks usually read, and edits the rewards in place."""

    def _on_step(self):
        assert len(self.locals["infos"]) == len(self.locals["dones"]) == len(self.training_env.get_attr("steps"))
        self.locals["rewards"][0] += self.training_env.get_attr("steps", 0)[0]
        return True


WRAPPERS = {
    "Monitor": Monitor,
    "TimeLimit": lambda env: gym.wrappers.TimeLimit(env, 3),
    "TransformReward": lambda env: gym.wrappers.TransformReward(env, lambda reward: -reward),
    "FlattenObservation": gym.wrappers.FlattenObservation,
    "OrderEnforcing": gym.wrappers.OrderEnforcing,
    "RepeatAction": RepeatAction,
}
VEC_ENVS = {
    "none": lambda library, make: make(),
    "make_vec_env": lambda library, make: library.make_vec_env(make, 2),
    "DummyVecEnv": lambda library, make: library.DummyVecEnv([make] * 3),
    "SubprocVecEnv": lambda library, make: library.SubprocVecEnv([make] * 2, "fork"),
    "upstream's": lambda library, make: vec_env.DummyVecEnv([make] * 2),
}
VEC_WRAPPERS = {
    "VecNormalize": vec_env.VecNormalize,
    "rewards only": partial(vec_env.VecNormalize, norm_obs=False),
    "VecFrameStack": partial(vec_env.VecFrameStack, n_stack=2),
    "VecMonitor": vec_env.VecMonitor,
    "VecCheckNan": vec_env.VecCheckNan,
    "DoubleRewards": DoubleRewards,
}
CALLBACKS = {
    "none": lambda library, make_env: None,
    "meddling": lambda library, make_env: Meddling(),
    "early stop": lambda library, make_env: callbacks.StopTrainingOnMaxEpisodes(4),
    "evaluation": lambda library, make_env: library.EvalCallback(make_env(), n_eval_episodes=2, eval_freq=7, verbose=0),
}


def one_of(table):
    """Its first entry is well-formed, and comes more often, so that upstream gets through most cases."""
    return st.just(next(iter(table))) | st.sampled_from(list(table))


cases = st.builds(
    SimpleNamespace,
    algorithm=st.sampled_from(["PPO", "A2C", "RecurrentPPO", "MaskablePPO", "DQN", "QRDQN", "SAC", "TD3"]),
    space=one_of(OBSERVATION_SPACES),
    observation=one_of(OBSERVATIONS),
    reward=one_of(REWARDS),
    terminated=one_of(FLAGS),
    truncated=one_of(FLAGS),
    info=one_of(INFOS),
    result=st.sampled_from([tuple, list]),
    wrappers=st.lists(st.sampled_from(list(WRAPPERS)), max_size=3),
    vec_env=st.sampled_from(list(VEC_ENVS)),
    vec_wrappers=st.lists(st.sampled_from(list(VEC_WRAPPERS)), max_size=2, unique=True),
    callback=one_of(CALLBACKS),
)


def listed_difference(case):
    """The scenario that shows why upstream's weights may be wrong for this case."""
    if case.vec_env == "SubprocVecEnv" and case.reward in ("int", "bool"):
        return "integer-rewards"
    if case.vec_env == "SubprocVecEnv" and {case.terminated, case.truncated} & {"count", "float"}:
        return "subproc-end-flags"
    if "VecNormalize" in case.vec_wrappers and (case.space == "integers" or "FlattenObservation" in case.wrappers):
        return "normalized-integers"
    return None


def train(library, case):
    def make():
        env = Sloppy(case)
        for name in case.wrappers:
            env = WRAPPERS[name](env)
        return env

    def make_env():
        env = VEC_ENVS[case.vec_env](library, make)
        if isinstance(env, vec_env.VecEnv):
            opened.append(env)
            env.seed(1)
            for name in case.vec_wrappers:
                env = VEC_WRAPPERS[name](env)
        return env

    opened = []
    try:
        env = make_env()
        model = small(
            case.algorithm, env, "MultiInput" if isinstance(env.observation_space, spaces.Dict) else "Mlp", library
        )
        return weights(model.learn(24, CALLBACKS[case.callback](library, make_env)))
    finally:
        for process in (process for env in opened for process in getattr(env, "processes", ())):
            process.kill()  # upstream's `close` fails once a worker has died
            process.join()


@settings(max_examples=settings.default.max_examples // 2)
@given(cases)
def test_what_trains_upstream_trains_here_to_the_same_weights(case):
    if difference := listed_difference(case):
        assert difference in SCENARIOS
        reject()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            expected = train(UPSTREAM, case)
        except Exception as error:
            event(f"upstream raises {type(error).__name__}")
            reject()
        assume(np.isfinite(expected).all())
        np.testing.assert_allclose(train(OURS, case), expected, atol=2e-5)
