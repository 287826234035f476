"""Goals on their way through wrappers. The reference is the wrapped env itself, played again with the new goal."""

import copy
import random
import threading

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from helpers import discretes, trees
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor

import sb3_shapefix
from sb3_shapefix import AdaptEnv, HerReplayBuffer
from sb3_shapefix.envs.remote import runner
from sb3_shapefix.errors import HindsightError
from sb3_shapefix.her.wrappers.trace import trace_goals
from sb3_shapefix.repros.goal_toys import (
    KEYS,
    ImageWalk,
    MapGoals,
    NestedWalk,
    NumberedWalk,
    Walk,
    flattened,
    learner,
    reached,
)
from sb3_shapefix.repros.scenario import OURS
from sb3_shapefix.repros.toys import Toy, box
from sb3_shapefix.spaces.tree import leaves, pick

pytestmark = pytest.mark.filterwarnings("error::sb3_shapefix.errors.ShapefixWarning")

ACTIONS = np.float32([[1, 0], [0, 1], [0, 0], [-1, 0], [1, -1], [-1, -1]])
needs_gymnasium_1 = pytest.mark.skipif(gym.__version__ < "1", reason="older frame stacks take no Dict")


def episode(venv, goal=None):
    """The arguments of ``add`` for one scripted episode."""
    venv.seed(3)
    venv.set_options({} if goal is None else {"goal": goal})
    obs = copy.deepcopy(venv.reset())
    for action in ACTIONS[:, None]:
        after, reward, done, infos = copy.deepcopy(venv.step(action))
        outcome = {key: np.array([infos[0]["terminal_observation"][key]]) for key in obs} if done[0] else after
        yield obs, outcome, action, reward, done, infos
        obs = after


def buffer_for(venv, **settings):
    buffer = HerReplayBuffer(20, venv.observation_space, venv.action_space, venv, "cpu", **settings)
    for step in episode(venv):
        buffer.add(*step)
    return buffer


def fingerprint(obs, next_obs, action, reward, row):
    parts = [part[key] for part in (obs, next_obs) for key in sorted(obs)] + [action, reward]
    return (np.concatenate([np.ravel(part[row]) for part in parts]).astype(np.float32).round(4) + 0).tobytes()


def assert_could_have_happened(venv, **settings):
    batch = buffer_for(venv, goal_selection_strategy="episode", **settings).sample(200)
    cells = [outcome["observation"] for _, outcome, *_ in episode(vec_env.DummyVecEnv([Walk]))]
    goals = [None, *(cell[0].astype(np.int64) for cell in cells)]
    possible = {fingerprint(*step[:4], 0) for goal in goals for step in episode(venv, goal)}
    obs, next_obs = ({key: part.numpy() for key, part in parts.items()} for parts in (batch[0], batch[2]))
    sampled = {fingerprint(obs, next_obs, batch.actions.numpy(), batch.rewards.numpy(), row) for row in range(200)}
    assert sampled <= possible
    assert len(sampled) > 25


class Lopsided(gym.ObservationWrapper):
    """Treats the two goals differently."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = spaces.Dict({**env.observation_space, "desired_goal": box(1, 2, low=-20, high=20)})

    def observation(self, observation):
        return {**observation, "desired_goal": (3 * observation["desired_goal"] - 1)[None, ::-1]}


class OwnReward(MapGoals):
    """Brings a compute_reward for the goals that it makes, so that it need not be undone."""

    def __init__(self, env):
        super().__init__(env, np.square, box(2, low=0, high=25))

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.env.compute_reward(np.sqrt(achieved_goal), np.sqrt(desired_goal), info)


class Exposing(MapGoals):
    """Only makes the env's method visible."""

    def __init__(self, env):
        super().__init__(env, lambda goal: goal / 10, box(2))
        self.compute_reward = env.compute_reward


class ExactlyOneAway(Walk):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (np.abs(achieved_goal - desired_goal).sum(axis=-1) != 1)


class Wide(Walk):
    """Declares far more room than it uses."""

    def goal_space(self):
        return box(2, low=-100, high=100)


class Unbounded(Walk):
    def goal_space(self):
        return box(2, low=-np.inf, high=np.inf)

    def show(self, cell):
        return np.float32(cell / 16)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(16 * achieved_goal, 16 * desired_goal, info)


class OffGrid(Walk):
    def show(self, cell):
        return np.float32(0.9 * cell + 0.3)


class Listed(gym.ObservationWrapper):
    """Adds a list of varying length, which changes every key when it is encoded."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = spaces.Dict({**env.observation_space, "trail": spaces.Sequence(box(2, high=9))})

    def observation(self, observation):
        return {**observation, "trail": (observation["observation"],) * (self.unwrapped.t % 3)}


def gymnasium_flattened(env):
    space = env.observation_space["desired_goal"]
    return MapGoals(env, lambda goal: spaces.flatten(space, goal), spaces.flatten_space(space))


def scaled(env):
    return MapGoals(env, lambda goal: goal / 7 - 0.3, box(2))


def stacked(env, **options):
    return gym.wrappers.FrameStackObservation(env, 3, **options)


ENVS = {
    "plain": Walk,
    "flattened": lambda: flattened(NestedWalk()),
    "flattened, scaled, monitored": lambda: Monitor(scaled(flattened(NestedWalk()))),
    "scaled with an exact distance": lambda: MapGoals(ExactlyOneAway(), lambda goal: goal / 70 + 0.9, box(2)),
    "one-hot": lambda: gymnasium_flattened(NumberedWalk()),
    "discrete": NumberedWalk,
    "lopsided": lambda: Lopsided(Walk()),
    "own reward": lambda: OwnReward(Walk()),
    "exposed reward": lambda: Exposing(Walk()),
    "rounded": lambda: MapGoals(OffGrid(), lambda goal: goal.round(4), box(2, high=5)),
    "scaled and rounded": lambda: MapGoals(Walk(), lambda goal: (goal / 7).round(4), box(2)),
    "slightly noisy": lambda: MapGoals(ExactlyOneAway(), lambda goal: goal + np.random.normal(0, 1e-6, 2), box(2)),
    "clipped": lambda: MapGoals(Wide(), lambda goal: goal.clip(-1, 10), box(2, high=10)),
    "clipped, unbounded": lambda: MapGoals(Unbounded(), lambda goal: goal.clip(-1, 1), box(2)),
    "scaled and clipped": lambda: MapGoals(Wide(), lambda goal: (goal / 4 - 0.5).clip(-1, 1), box(2)),
    "beside a list": lambda: AdaptEnv(Listed(NumberedWalk()), max_length=2),
    "image": ImageWalk,
    "float image": lambda: MapGoals(ImageWalk(), lambda goal: goal.transpose(2, 0, 1) / 255, box(3, 36, 36, low=0)),
    "nested": lambda: AdaptEnv(NestedWalk()),
    "rewards above the encoding": lambda: gym.wrappers.TransformReward(AdaptEnv(NestedWalk()), lambda r: 2 * r + 1),
    "stacked": lambda: stacked(Walk()),
    "stacked with zeros": lambda: stacked(scaled(Walk()), padding_type="zero"),
    "stacked discrete": lambda: stacked(NumberedWalk()),
    "stacked nested": lambda: AdaptEnv(stacked(NestedWalk())),
}


@pytest.mark.parametrize("kind", [vec_env.DummyVecEnv, sb3_shapefix.DummyVecEnv], ids=["upstream", "ours"])
@pytest.mark.parametrize("name", [pytest.param(name, marks=[needs_gymnasium_1] * ("stack" in name)) for name in ENVS])
def test_gym_wrappers(name, kind):
    assert_could_have_happened(sb3.SAC._wrap_env(kind([ENVS[name]])))


@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("name", ["plain", "lopsided", "nested", "image"])
def test_vec_frame_stack(name, order):
    venv = vec_env.VecFrameStack(sb3_shapefix.DummyVecEnv([ENVS[name]]), 3, order)
    assert_could_have_happened(sb3.SAC._wrap_env(venv))


def test_goals_that_are_encoded_above_the_vec_env():
    class Shifted(NumberedWalk):
        def goal_space(self):
            return spaces.Discrete(36, start=5)

        def show(self, cell):
            return super().show(cell) + 5

        def compute_reward(self, achieved_goal, desired_goal, info):
            assert np.min(achieved_goal) >= 5
            return -1.0 * (achieved_goal != desired_goal)

    assert_could_have_happened(sb3_shapefix.SAC._wrap_env(vec_env.DummyVecEnv([Shifted])))


@pytest.mark.parametrize("kind", [vec_env.SubprocVecEnv, sb3_shapefix.SubprocVecEnv], ids=["upstream", "ours"])
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_workers_survive_an_env_that_cannot_be_pickled_and_crashes_on_batches(kind):
    def make():
        env = NestedWalk()
        env.lock = threading.Lock()
        return AdaptEnv(gym.wrappers.TransformReward(flattened(env), lambda r: 10 * float(r)))

    venv = kind([make], "fork")
    assert_could_have_happened(venv)
    with pytest.raises(ZeroDivisionError):
        runner(venv)(_divide, 0)
    assert runner(venv)(_divide, 2) == 3
    venv.close()


def _divide(env, by):
    return env.unwrapped.size / by


def test_a_vec_env_of_another_kind_is_asked_through_env_method():
    class Foreign(vec_env.VecEnv):
        def __init__(self):
            self.inner = vec_env.DummyVecEnv([Walk])
            vars(self).update({name: getattr(self.inner, name) for name in [*vars(self.inner), "seed", "set_options"]})
            vars(self).update({name: getattr(self.inner, name) for name in vec_env.VecEnv.__abstractmethods__})

    Foreign.__abstractmethods__ = frozenset()
    assert_could_have_happened(Foreign())


leaf_boxes = st.builds(box, st.integers(1, 3), low=st.sampled_from([-np.inf, -3, 0]), high=st.sampled_from([1, np.inf]))


@settings(max_examples=40)
@given(trees(leaf_boxes | discretes.filter(lambda space: len(space.shape) < 2)), st.randoms(), st.booleans())
def test_any_leaf_order_is_recovered(space, rng, rescale):
    parts = leaves(space)
    rng.shuffle(parts)

    def flatten(goal):
        pieces = [spaces.flatten(leaf.space, pick(goal, leaf.path)).astype(np.float32) for leaf in parts]
        boxes = [isinstance(leaf.space, spaces.Box) for leaf in parts]
        return np.concatenate(
            [x * 0.3 + 1 if rescale and is_box else x for x, is_box in zip(pieces, boxes, strict=True)]
        )

    size = sum(spaces.flatdim(leaf.space) for leaf in parts)
    env = MapGoals(Toy(spaces.Dict(dict.fromkeys(KEYS, space))), flatten, box(size, low=-np.inf, high=np.inf))
    venv = vec_env.DummyVecEnv([lambda: env])
    pipeline, _ = trace_goals(venv, runner(venv))
    space.seed(0)
    goals = [space.sample() for _ in range(5)]
    for undo in (pipeline.undo_achieved, pipeline.undo_desired):
        recovered = undo([np.array([*map(flatten, goals)])])
        for leaf, array in zip(leaves(space), recovered, strict=True):
            expected = np.array([pick(goal, leaf.path) for goal in goals])
            np.testing.assert_allclose(array.reshape(expected.shape), expected, atol=1e-5)


class Relative(gym.ObservationWrapper):
    def __init__(self, env, key, change=np.positive):
        super().__init__(env)
        self.key, self.change = key, change

    def observation(self, observation):
        return {**observation, self.key: self.change(observation["desired_goal"] - observation["achieved_goal"])}


class InStep(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.inner = scaled(env)
        self.observation_space, self.reset, self.step = self.inner.observation_space, self.inner.reset, self.inner.step


OPAQUE = {
    "curved": (lambda: MapGoals(Walk(), np.tanh, box(2)), "MapGoals does more"),
    "noisy": (lambda: MapGoals(Walk(), lambda goal: goal + np.random.normal(0, 0.01, 2), box(2)), "MapGoals d"),
    "lossy": (lambda: MapGoals(Walk(), lambda goal: goal[:1], box(1)), "MapGoals drops"),
    "relative": (lambda: Relative(Walk(), "desired_goal"), "Relative does more"),
    "no observation method": (lambda: InStep(Walk()), "InStep changes the goal spaces"),
    "no method": (lambda: Toy(Walk().observation_space, box(2), 6), "has no compute_reward"),
}


def test_a_wrapper_that_puts_the_offset_to_the_goal_into_the_observation():
    model = learner(OURS, Relative(Walk(), "observation", lambda offset: offset / 5 + 1))
    for steps in 6, 6, 90:
        batch = model.learn(steps).replay_buffer.sample(100)
        for part in batch.observations, batch.next_observations:
            offset = part["desired_goal"] - part["achieved_goal"]
            np.testing.assert_allclose(part["observation"], offset / 5 + 1, atol=1e-5)
    assert reached(batch).mean() > 0.2


def test_any_other_use_of_the_goal_is_refused_unless_a_function_computes_it():
    def make():
        return Relative(Walk(), "observation", np.abs)

    def compute_observation(observation, desired_goal):
        return {"observation": np.abs(desired_goal - observation["achieved_goal"])}

    with pytest.raises(HindsightError, match=r"Relative mixes.*compute_observation.*features extractor"):
        buffer_for(vec_env.DummyVecEnv([make]), compute_reward=lambda *pair: 0)
    batch = buffer_for(vec_env.DummyVecEnv([make]), compute_observation=compute_observation).sample(100)
    for part in batch.observations, batch.next_observations:
        assert (part["observation"] == (part["desired_goal"] - part["achieved_goal"]).abs()).all()


def test_a_wrapper_that_clips_goals_often_is_refused():
    buffer = buffer_for(vec_env.DummyVecEnv([lambda: MapGoals(Wide(), lambda goal: goal.clip(-3, 0.5), box(2))]))
    with pytest.raises(HindsightError, match=r"MapGoals has clipped.*compute_reward=function"):
        buffer.sample(8)


def test_steps_whose_goals_were_clipped_stay_real():
    env = MapGoals(Wide(size=60), lambda goal: goal.clip(-9, 58.5) / 60, box(2))
    buffer = learner(OURS, env).learn(900).replay_buffer
    batch = buffer.sample(5000)
    clipped = (batch.next_observations["achieved_goal"] > 0.974).any(dim=1).numpy()
    assert clipped.sum() > 50 and reached(batch)[~clipped].mean() > 0.2
    assert (batch.rewards[clipped] == -1).all()


@pytest.mark.parametrize(("make", "words"), OPAQUE.values(), ids=OPAQUE)
def test_what_cannot_be_traced_is_refused(make, words):
    with pytest.raises(HindsightError, match=f"{words}.*compute_reward=function"):
        buffer_for(vec_env.DummyVecEnv([make]))


@pytest.mark.parametrize(
    ("make", "function"),
    [
        (OPAQUE["curved"][0], lambda achieved, desired, info: -float((achieved != desired).any())),
        (lambda: scaled(Walk()), lambda achieved, desired, info: -float(np.abs(achieved - desired).max() > 0.1)),
        (NestedWalk, NestedWalk().compute_reward),
    ],
)
def test_an_explicit_function_gets_one_frame_of_what_the_wrapped_env_returns(make, function):
    assert_could_have_happened(vec_env.VecFrameStack(sb3_shapefix.DummyVecEnv([make]), 2), compute_reward=function)


def test_wrappers_that_are_slipped_in_later_change_nothing():
    env = Monitor(Monitor(gym.Wrapper(gym.wrappers.TransformReward(Walk(), lambda r: 10 * r))))
    buffer = buffer_for(vec_env.DummyVecEnv([lambda: env]))
    AdaptEnv(env)
    assert set(buffer.sample(100).rewards.flatten().tolist()) == {-10, 0}


def test_probing_leaves_no_trace():
    class Busy(gym.ObservationWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.seen, self.lock = [], threading.Lock()

        def observation(self, observation):
            self.seen.append(self.np_random.random() + np.random.random() + random.random())
            return {**observation, "observation": observation["observation"] + self.seen[-1]}

    class Counting(gym.RewardWrapper):
        calls = 0

        def reward(self, reward):
            self.calls += 1
            return reward

    def run(with_buffer):
        random.seed(0)
        np.random.seed(0)
        env = Counting(Busy(Walk()))
        env.observation_space.seed(0)
        venv = vec_env.DummyVecEnv([lambda: env])
        buffer_for(venv).audit() if with_buffer else [*episode(venv)]
        return env.env.seen, env.calls, env.observation_space.sample()["observation"].tolist()

    assert run(True) == run(False)


@pytest.mark.parametrize(
    ("space", "words"),
    [
        (box(3), "Do not flatten"),
        (spaces.Dict(observation=box(2)), "'achieved_goal' and 'desired_goal'"),
        (spaces.Dict(achieved_goal=box(2), desired_goal=box(3)), "the same space"),
    ],
)
def test_spaces_without_usable_goals_are_named(space, words):
    with pytest.raises(HindsightError, match=words):
        buffer_for(vec_env.DummyVecEnv([lambda: Toy(space, box(2))]))
