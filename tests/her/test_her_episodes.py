"""Which transitions are sampled and where their goals come from, against a plain record of the episodes."""

import pickle
import sys
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_shapefix import HerReplayBuffer
from sb3_shapefix.errors import HindsightError, ShapefixWarning

STRATEGIES = ["future", "final", "episode"]


class Numbers(gym.Env):
    """Is never stepped. Every state in these tests has a number of its own, which is also its achieved goal."""

    observation_space = spaces.Dict(
        {key: spaces.Box(-np.inf, np.inf, (1,)) for key in ("achieved_goal", "desired_goal")}
    )
    action_space = spaces.Box(-np.inf, np.inf, (1,))

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal - desired_goal)[..., 0]


class Recorder:
    """Feeds a buffer, and keeps each episode as a list of (state, next state, terminated, time)."""

    def __init__(self, n_envs=1, rows=20, kind=HerReplayBuffer, **settings):
        self.venv = venv = DummyVecEnv([Numbers] * n_envs)
        self.buffer = kind(rows * n_envs, venv.observation_space, venv.action_space, venv, "cpu", n_envs, **settings)
        self.rows, self.time, self.number = rows, 0, 0
        self.finished, self.open = [], [[] for _ in range(n_envs)]
        self.states = [self.new_state() for _ in range(n_envs)]

    def new_state(self):
        self.number += 1
        return self.number

    def reset(self, env):
        self.finished.append(self.open[env])
        self.open[env], self.states[env] = [], self.new_state()

    def step(self, *events):
        """:param events: For each env "go", "end" or "timeout", or "reset" for a reset that the buffer is not told"""
        for env, event in enumerate(events):
            if event == "reset":
                self.reset(env)
        before, after = np.float32(self.states)[:, None], np.float32([self.new_state() for _ in events])[:, None]
        obs, next_obs = ({"achieved_goal": x, "desired_goal": np.zeros_like(x)} for x in (before, after))
        done = np.array([event in ("end", "timeout") for event in events])
        infos = [{"TimeLimit.truncated": event == "timeout"} for event in events]
        self.buffer.add(obs, next_obs, -before, after[:, 0], done, infos)
        for env, event in enumerate(events):
            self.open[env].append((self.states[env], int(after[env, 0]), event == "end", self.time))
            self.states[env] = int(after[env, 0])
            if done[env]:
                self.reset(env)
        self.time += 1

    def play(self, *lengths):
        for length in lengths:
            for event in ["go"] * (length - 1) + ["timeout"]:
                self.step(event)
        return self

    def allowed(self, strategy):
        """Every (state, next state, action, goal, reward, done) that may be sampled."""
        found = set()
        mostly_open = 2 * sum(map(len, self.open)) > min(self.time, self.rows) * len(self.open)
        for episode in self.finished + self.open * mostly_open:
            held = [step for step in episode if step[3] >= self.time - self.rows]
            for index, (state, after, terminated, _) in enumerate(held):
                sources = {"future": held[index:], "final": held[-1:], "episode": held}[strategy]
                for goal in [0, *(source[1] for source in sources)]:
                    found.add((state, after, -state, goal, after - goal, terminated))
        return found

    def sampled(self, count):
        batch = self.buffer.sample(count)
        goal = batch.observations["desired_goal"]
        assert (batch.next_observations["desired_goal"] == goal).all()
        states = batch.observations["achieved_goal"], batch.next_observations["achieved_goal"]
        return [*map(tuple, np.hstack([*states, batch.actions, goal, batch.rewards, batch.dones]).tolist())]


@st.composite
def histories(draw):
    n_envs = draw(st.integers(1, 4))
    events = st.tuples(*[st.sampled_from(["go"] * 5 + ["end", "timeout", "reset"])] * n_envs)
    return n_envs, draw(st.lists(events | st.sampled_from(["sample", "pickle", "cut"]), min_size=8, max_size=50))


@given(histories(), st.integers(2, 9), st.sampled_from(STRATEGIES), st.booleans())
@pytest.mark.filterwarnings("ignore:Episodes seem to end", "ignore:add.. was given")
def test_samples_are_exactly_the_transitions_of_finished_episodes_unless_most_are_open(
    history, rows, strategy, keep_infos
):
    np.random.seed(0)
    n_envs, moves = history
    recorder = Recorder(n_envs, rows, goal_selection_strategy=strategy, n_sampled_goal=9, copy_info_dict=keep_infos)
    for move in [*moves, "sample"]:
        if move == "pickle":
            recorder.buffer = pickle.loads(pickle.dumps(recorder.buffer))
            recorder.buffer.set_env(recorder.venv)
        elif move == "cut":
            recorder.buffer.end_episodes()
            for env in range(n_envs):
                recorder.reset(env)
        elif move != "sample":
            full = [len(episode) == rows - 1 for episode in recorder.open]
            recorder.step(*("reset" if is_full else event for is_full, event in zip(full, move, strict=True)))
        elif allowed := recorder.allowed(strategy):
            assert set(recorder.sampled(200)) <= allowed
        else:
            assert recorder.buffer.size() == 0
    if allowed:
        assert set(recorder.sampled(8000)) == allowed
        n_open = sum(map(len, recorder.open))
        assert np.count_nonzero(recorder.buffer.ep_length) == recorder.buffer.size() * n_envs - n_open


def test_sampling_is_uniform_over_transitions_not_envs_or_episodes():
    np.random.seed(0)
    recorder = Recorder(n_envs=3, rows=12)
    for time in range(17):
        recorder.step("timeout", "timeout" if time % 9 == 8 else "go", "timeout" if time % 5 == 4 else "go")
    counts = Counter(row[0] for row in recorder.sampled(52_000))
    assert len(counts) == 12 + 4 + 10
    assert 1800 < min(counts.values()) <= max(counts.values()) < 2200


@pytest.mark.parametrize(("strategy", "goals"), [("future", 3), ("episode", 4), ("final", 1)])
def test_goals_are_uniform_and_four_in_five_are_relabelled(strategy, goals):
    np.random.seed(0)
    rows = Recorder(goal_selection_strategy=strategy).play(4).sampled(20_000)
    assert [row[3] for row in rows].count(0) == 4000
    counts = Counter(row[3] for row in rows if row[0] == 2 and row[3])
    assert len(counts) == goals
    assert all(count == pytest.approx(4000 / goals, rel=0.12) for count in counts.values())


def test_batches_of_one_are_relabelled_too():
    np.random.seed(0)
    recorder = Recorder().play(4)
    assert 140 < sum(recorder.sampled(1)[0][3] != 0 for _ in range(200)) < 180


def test_one_goal_serves_a_whole_window_which_stops_with_its_episode():
    np.random.seed(0)
    batch = Recorder(n_steps=3, gamma=0.5, goal_selection_strategy="final").play(4, 1).buffer.sample(200)
    states = batch.observations["achieved_goal"], batch.next_observations["achieved_goal"]
    rows = np.hstack([*states, batch.observations["desired_goal"], batch.rewards, batch.discounts])
    real = {(1, 4, 0, 2 + 1.5 + 1, 0.125), (2, 5, 0, 3 + 2 + 1.25, 0.125), (3, 5, 0, 4 + 2.5, 0.25), (4, 5, 0, 5, 0.5)}
    relabelled = {(1, 4, 5, -3 - 1 - 0.25, 0.125), (2, 5, 5, -2 - 0.5, 0.125), (3, 5, 5, -1, 0.25), (4, 5, 5, 0, 0.5)}
    assert {*map(tuple, rows.tolist())} == real | relabelled | {(6, 7, 0, 7, 0.5), (6, 7, 7, 0, 0.5)}


def test_an_episode_must_be_shorter_than_the_buffer():
    recorder = Recorder(rows=5).play(4, 4)
    with pytest.raises(HindsightError, match="buffer_size=5"):
        recorder.play(5)
    assert set(recorder.sampled(50)) <= recorder.allowed("future")


def test_sampling_an_empty_buffer_is_a_runtime_error_as_upstream():
    with pytest.raises(RuntimeError, match="empty"):
        Recorder().sampled(1)


def test_reset_empties_the_buffer():
    recorder = Recorder(rows=6).play(4, 4)
    recorder.buffer.reset()
    recorder.finished = []
    assert set(recorder.play(2).sampled(100)) == recorder.allowed("future")


def test_truncation_warns_only_if_an_episode_is_open(recwarn):
    recorder = Recorder().play(3)
    recorder.buffer.truncate_last_trajectory()
    assert not recwarn
    recorder.step("go")
    with pytest.warns(ShapefixWarning, match="will be truncated"):
        recorder.buffer.truncate_last_trajectory()
    recorder.reset(0)
    assert set(recorder.sampled(500)) == recorder.allowed("future")


def test_steps_that_never_join_up_get_one_warning():
    recorder = Recorder()
    with pytest.warns(ShapefixWarning, match="does not continue") as caught:
        for _ in range(120):
            recorder.step("reset")
    assert len(caught) == 1


def test_time_limits_are_ends_if_asked():
    rows = Recorder(handle_timeout_termination=False).play(3).sampled(100)
    assert {(row[0], row[5]) for row in rows} == {(1, 0), (2, 0), (3, 1)}


def test_empty_slots_cost_no_objects_and_no_file_space():
    blocks = sys.getallocatedblocks()
    buffer = Recorder(rows=1_000_000, copy_info_dict=True).play(10).buffer
    assert sys.getallocatedblocks() - blocks < 10_000
    assert buffer.infos.size < 25
    assert len(pickle.dumps(buffer)) < 10_000


@pytest.mark.parametrize("rows", [9, 30])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_state_of_upstreams_buffer_is_indexed_anew(rows, strategy):
    np.random.seed(0)
    recorder = Recorder(2, rows, sb3.HerReplayBuffer, goal_selection_strategy=strategy)
    for time in range(14):
        recorder.step("end" if time % 4 == 3 else "go", {3: "timeout", 8: "reset", 11: "timeout"}.get(time, "go"))
    ours = HerReplayBuffer.__new__(HerReplayBuffer)
    ours.__setstate__(recorder.buffer.__getstate__())
    ours.set_env(recorder.venv)
    recorder.buffer = ours
    recorder.step("end", "go")
    assert set(recorder.sampled(5000)) == recorder.allowed(strategy)


def test_subclasses_can_override_upstreams_hooks():
    class Custom(HerReplayBuffer):
        def _sample_goals(self, batch_indices, env_indices):
            return super()._sample_goals(batch_indices, env_indices) + 100

        def _get_real_samples(self, *args):
            samples = super()._get_real_samples(*args)
            return samples._replace(rewards=samples.rewards * 0)

    rows = Recorder(kind=Custom).play(1).sampled(5)
    assert rows == [(1, 2, -1, 0, 0, 0)] + [(1, 2, -1, 102, -100, 0)] * 4


@pytest.mark.parametrize("bad", [{"goal_selection_strategy": "last"}, {"n_sampled_goal": -1}, {"n_steps": 0}])
def test_bad_arguments_are_named(bad):
    with pytest.raises(HindsightError, match=next(iter(bad))):
        Recorder(**bad)
