"""What follows a new goal besides compute_reward: crashes, other keys, and the steps of an earlier env."""

import copy
import dataclasses
import random
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_shapefix import SAC, HerReplayBuffer, check_env, make_vec_env
from sb3_shapefix.errors import EnvContractError, HindsightError, ShapefixWarning
from sb3_shapefix.her.sandbox import Sandbox
from sb3_shapefix.repros.goal_toys import DenseWalk, MapGoals, NumberedWalk, PitWalk, Walk, learner, reached
from sb3_shapefix.repros.scenario import OURS
from sb3_shapefix.repros.toys import box

pytestmark = pytest.mark.filterwarnings(
    "error::sb3_shapefix.errors.ShapefixWarning", "ignore:The last trajectory:sb3_shapefix.errors.ShapefixWarning"
)


def sampled(env, steps=150, **settings):
    return learner(OURS, env, replay_buffer_kwargs=settings).learn(steps).replay_buffer.sample(500)


def custom(base=Walk, **methods):
    return type("Custom", (base,), methods)


def gaps(batch):
    return (batch.next_observations["achieved_goal"] - batch.observations["desired_goal"]).abs().sum(dim=1).numpy()


def in_pit(batch):
    return (batch.next_observations["achieved_goal"][:, 0] == 0).numpy()


def assert_outcomes(batch, rewards, dones):
    np.testing.assert_allclose(batch.rewards[:, 0], rewards, atol=1e-5)
    np.testing.assert_array_equal(batch.dones[:, 0], dones)


BLIND_REWARDS = {
    "success flag": lambda self, a, d, info: info["is_success"] - 1.0,
    "distance in info": lambda self, a, d, info: -info["distance"],
    "the env's own state": lambda self, a, d, info: -float(np.abs(self.cell - self.goal).sum()),
    "only the outcome": lambda self, a, d, info: -a.sum(axis=-1),
}


def info_with_distance(self):
    return {"is_success": bool((self.cell == self.goal).all()), "distance": float(np.abs(self.cell - self.goal).sum())}


@pytest.mark.parametrize("function", BLIND_REWARDS.values(), ids=BLIND_REWARDS)
def test_a_reward_that_no_goal_changes_is_refused(function):
    make = custom(compute_reward=function, _info=info_with_distance)
    with pytest.raises(HindsightError, match="Another goal never changes the reward"):
        sampled(make(size=1000), 12)
    with pytest.raises(EnvContractError, match="Another goal never changes the reward"):
        check_env(make())


def test_a_subclass_that_relabels_by_itself_may_have_such_a_reward():
    class Own(HerReplayBuffer):
        def _get_virtual_samples(self, batch_indices, env_indices, env=None):
            infos = self.infos[batch_indices, env_indices]
            samples = self._get_real_samples(batch_indices, env_indices, env)
            return samples._replace(rewards=samples.rewards.new_tensor([[info["distance"]] for info in infos]))

    env = custom(compute_reward=BLIND_REWARDS["distance in info"], _info=info_with_distance)()
    batch = SAC("MultiInputPolicy", env, replay_buffer_class=Own, buffer_size=20).learn(12).replay_buffer.sample(10)
    np.testing.assert_array_equal(batch.rewards[2:, 0], gaps(batch)[2:])


@pytest.mark.parametrize(("flag", "steps"), [("is_success", 12), ("arrived", 150)])
def test_a_bonus_for_the_success_flag_is_refused(flag, steps):
    make = custom(
        _info=lambda self: {"is_success": False, flag: bool((self.cell == self.goal).all())},
        compute_reward=lambda self, a, d, info: 10 * info[flag] - np.abs(a - d).sum(),
    )
    with pytest.raises(HindsightError, match=f"changes with the success flag info..{flag}"):
        sampled(make(size=3), steps)


@pytest.mark.parametrize("gate", [lambda a, info: info["held"], lambda a, info: a.max() > 50], ids=["info", "outcome"])
def test_a_goal_that_counts_only_in_states_not_yet_seen_is_no_fault(gate):
    make = custom(
        goal_space=lambda self: box(2, low=0, high=99),
        _info=lambda self: {"held": False, "cost": float(self.t), "is_success": False},
        compute_reward=lambda self, a, d, info: (bool(gate(a, info)) and (a == d).all()) - info["cost"],
    )
    assert sampled(make(), 12).rewards.max() == -1


@pytest.mark.parametrize("strategy", ["future", "episode"])
@pytest.mark.parametrize("ends", [False, True])
@pytest.mark.parametrize("in_info", [False, True])
def test_crashes_keep_their_penalty_and_goals_their_ends(in_info, ends, strategy):
    batch = sampled(PitWalk(in_info, ends), goal_selection_strategy=strategy)
    assert_outcomes(batch, reached(batch) - 1 - 5 * in_pit(batch), in_pit(batch) | (reached(batch) & ends))


def test_a_penalty_for_a_truncation_stays_too():
    def step(self, action):
        observation, reward, crashed, out_of_time, info = PitWalk.step(self, action)
        return observation, reward, False, crashed or out_of_time, info

    batch = sampled(custom(PitWalk, step=step)(in_info=False))
    assert_outcomes(batch, reached(batch) - 1 - 5 * in_pit(batch), 0)


def test_a_step_that_earns_the_same_for_every_goal_has_not_reached_one():
    def compute_reward(self, achieved_goal, desired_goal, info):
        return np.where(achieved_goal[..., 0] == 0, -10.0, Walk.compute_reward(self, achieved_goal, desired_goal, info))

    batch = sampled(custom(compute_reward=compute_reward)(ends=True, size=4), 300)
    assert_outcomes(batch, np.where(in_pit(batch), -10, reached(batch) - 1), reached(batch))


def paying(base, pay):
    """An env whose ``step`` pays ``pay(env, reward, info)``."""

    def step(self, action):
        observation, reward, terminated, truncated, info = base.step(self, action)
        return observation, pay(self, reward, info), terminated, truncated, info

    return custom(base, step=step)


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize("base", [Walk, DenseWalk])
def test_a_bonus_that_only_step_adds_goes_to_every_reached_goal(base, loaded, tmp_path):
    env = paying(base, lambda self, reward, info: reward + 10 * info["is_success"])(ends=True, size=3)
    model = switched("load", env, env, tmp_path) if loaded else learner(OURS, env).learn(150)
    batch = model.replay_buffer.sample(500)
    assert_outcomes(batch, np.where(reached(batch), 10, -gaps(batch) if base is DenseWalk else -1), reached(batch))


def test_a_bonus_that_varies_is_named_and_not_paid_for_other_goals():
    env = paying(Walk, lambda self, reward, info: reward + self.t * info["is_success"])(ends=True, size=3)
    with pytest.warns(ShapefixWarning, match="disagree"):
        batch = sampled(env, goal_selection_strategy="episode")
    assert (batch.rewards[~reached(batch)] == -1).all()


def test_a_crash_reward_that_replaces_the_dense_one_is_paid_for_every_goal():
    dense = custom(PitWalk, compute_reward=DenseWalk.compute_reward)
    batch = sampled(paying(dense, lambda self, reward, info: -20 if info["crashed"] else reward)(in_info=False))
    assert_outcomes(batch, np.where(in_pit(batch), -20, -gaps(batch)), in_pit(batch))


def test_old_crashes_cost_what_the_env_now_attached_charges(tmp_path):
    dearer = paying(PitWalk, lambda self, reward, info: reward - 4 * info["crashed"])
    batch = switched("set_env", PitWalk(False), dearer(False), tmp_path).learn(60).replay_buffer.sample(500)
    assert_outcomes(batch, reached(batch) - 1 - 9 * in_pit(batch), in_pit(batch))


def test_a_rare_second_condition_of_compute_terminated_is_never_missed():
    class Trap(Walk):
        def compute_terminated(self, achieved_goal, desired_goal, info):
            return bool((achieved_goal == desired_goal).all() or (*achieved_goal, *desired_goal) == (2, 2, 2, 3))

        def reset(self, **kwargs):
            return super().reset(seed=kwargs.get("seed"), options={"goal": np.array([0, 0])})

        def step(self, action):
            observation, reward, _, truncated, info = super().step(action)
            return observation, reward, self.compute_terminated(self.cell, self.goal, info), truncated, info

    batch = learner(OURS, Trap(size=5)).learn(600).replay_buffer.sample(4000)
    pairs = np.hstack([batch.next_observations["achieved_goal"], batch.observations["desired_goal"]])
    trapped = (pairs == (2, 2, 2, 3)).all(axis=1)
    assert 0 < trapped.mean() < 0.02
    np.testing.assert_array_equal(batch.dones[:, 0], reached(batch) | trapped)


def test_a_compute_terminated_that_repeats_info_is_not_believed():
    make = custom(compute_terminated=lambda self, a, d, info: info["is_success"])
    batch = sampled(make(ends=True, size=3), goal_selection_strategy="episode")
    np.testing.assert_array_equal(batch.dones[:, 0], reached(batch))


class Marker:
    def __init__(self):
        self.position = np.zeros(2)

    def move(self, goal):
        self.position[:] = goal


class Restless(Walk):
    """Draws a new goal whenever it is asked about a pair that matches, and keeps a record of each call."""

    def __init__(self):
        super().__init__(size=30)
        self.marker, self.calls, self.counts = Marker(), [], {"rewards": np.zeros(1)}

    def compute_reward(self, achieved_goal, desired_goal, info):
        self.calls.append(1)
        self.counts["rewards"] += 1
        return super().compute_reward(achieved_goal, desired_goal, info)

    def compute_terminated(self, achieved_goal, desired_goal, info):
        if (achieved_goal == desired_goal).all():
            self.goal = self.np_random.integers(self.size, size=2)
            self.marker.move(self.goal)
        return False

    def state(self):
        parts = self.goal, self.marker.position, self.counts["rewards"]
        return np.hstack(parts).tolist(), len(self.calls), self.np_random.bit_generator.state


@pytest.mark.parametrize("given", [False, True])
def test_relabelling_never_changes_the_live_env(given):
    env = Restless()
    settings = {"compute_terminated": env.compute_terminated} if given else {}
    model = learner(OURS, env, replay_buffer_kwargs=settings).learn(20)
    before = copy.deepcopy(env.state())
    assert before[1] == 20
    assert reached(model.replay_buffer.sample(200)).any()
    assert env.state() == before


def test_a_stand_in_passes_for_its_original():
    env = Restless()
    env.size, env.markers, env.costs = 3, [Marker(), env.marker], {env.marker: 7}
    stand_in = Sandbox().isolate(env)
    assert isinstance(stand_in, Walk) and stand_in.goal_space().high[0] == 2
    assert stand_in.markers[1] is stand_in.marker and stand_in.costs[stand_in.marker] == 7


class Counter:
    count = 0

    def __call__(self):
        self.count += 1


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    radius: float = 0.5

    def __rsub__(self, number):
        return number - self.radius


# A part of an env, a use of it, and its state
PARTS = {
    "a space": (lambda: spaces.Dict(a=box(2)), lambda env: env.part.sample() in env.part, lambda part: part.sample()),
    "an operator": (Settings, lambda env: 1 - env.part, repr),
    "a dataclass": (Settings, lambda env: dataclasses.asdict(env.part), repr),
    "the env's class": (Settings, lambda env: (type(env).step, vars(env)["part"]), repr),
    "a callable": (Counter, lambda env: env.part(), vars),
    "a tuple": (lambda: (Marker(),), lambda env: env.part[0].move(3), lambda part: part[0].position),
    "a partial": (lambda: partial(Marker().move), lambda env: env.part(3), lambda part: part.func.__self__.position),
    "a namespace": (SimpleNamespace, lambda env: setattr(env.part, "used", True), vars),
    "a tensor": (lambda: th.zeros(1), lambda env: env.part.add_(1), repr),
    "Python's generator": (random.Random, lambda env: env.part.random(), random.Random.getstate),
}


@pytest.mark.parametrize(("make", "use", "state"), PARTS.values(), ids=PARTS)
def test_a_reward_may_use_any_part_of_its_env_and_leaves_it_alone(make, use, state):
    def compute_reward(self, achieved_goal, desired_goal, info):
        if hasattr(self, "part"):
            use(self)
        return Walk.compute_reward(self, achieved_goal, desired_goal, info)

    env = custom(compute_reward=compute_reward)()
    buffer = learner(OURS, env).learn(12).replay_buffer
    env.part = make()
    if isinstance(env.part, spaces.Space):
        env.part.seed(0)
    before = repr(state(copy.deepcopy(env.part)))
    batch = buffer.sample(50)
    assert_outcomes(batch, reached(batch) - 1, 0)
    assert repr(state(env.part)) == before


def showing(function, size, base=Walk, **methods):
    """An env whose observation is ``function(achieved_goal, desired_goal, hand)``, where a hand moves at random."""

    class Showing(custom(base, **methods)):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.observation_space["observation"] = box(size, low=-np.inf, high=np.inf)

        def _observe(self):
            shown, hand = super()._observe(), self.np_random.uniform(size=2)
            return {**shown, "observation": np.float32(function(shown["achieved_goal"], shown["desired_goal"], hand))}

    return Showing


TURN = np.array([[0.6, -0.8], [0.8, 0.6]])
AFFINE = {
    "offset": lambda a, d, hand: np.hstack([hand, d - a]),
    "copy": lambda a, d, hand: np.hstack([hand, d]),
    "scaled and turned": lambda a, d, hand: np.hstack([hand, (d - a) @ TURN / 50 + 3]),
    "from the hand": lambda a, d, hand: np.hstack([hand, d - hand]),
    "no goal": lambda a, d, hand: np.hstack([hand, 5 - a]),
}


def assert_shows(batch, function):
    for part in batch.observations, batch.next_observations:
        a, d, shown = (part[key].numpy() for key in ("achieved_goal", "desired_goal", "observation"))
        np.testing.assert_allclose(shown, [*map(function, a, d, shown[:, :2])], atol=1e-4)


@pytest.mark.parametrize("function", AFFINE.values(), ids=AFFINE)
def test_columns_that_are_affine_in_the_goal_follow_it(function):
    assert_shows(sampled(showing(function, 4)()), function)


@pytest.mark.parametrize(("name", "goal"), [("offset", (2.25, 3.25)), ("no goal", (5, 5))])
def test_with_a_fixed_goal_an_offset_is_told_from_the_distance_to_a_wall(name, goal):
    assert_shows(sampled(showing(AFFINE[name], 4, reset=with_goals([goal]))(), 60), AFFINE[name])


def with_goals(goals):
    """A ``reset`` that draws one of ``goals``."""

    def reset(self, **kwargs):
        Walk.reset(self, **kwargs)
        self.goal = self.np_random.choice(goals)
        return self._observe(), {}

    return reset


FEW_GOALS = {
    "one episode": ([(2.34567, 1.23456)], 1000),
    "two goals": ([(0.5, 1.5), (3.5, 4.5)], 6),
    "a fixed coordinate": ([(0.5, 0), (1.5, 0), (3.5, 0)], 6),
}


@pytest.mark.parametrize("name", ["offset", "copy"])
@pytest.mark.parametrize(("goals", "length"), FEW_GOALS.values(), ids=FEW_GOALS)
def test_a_copy_or_an_offset_needs_no_variety_of_goals(goals, length, name):
    assert_shows(sampled(showing(AFFINE[name], 4, reset=with_goals(goals))(length=length), 90), AFFINE[name])


def test_an_offset_is_found_in_a_long_vector():
    def function(a, d, hand):
        return np.hstack([hand, np.zeros(600), d - a])

    assert_shows(sampled(showing(function, 604)(), 30), function)


@pytest.mark.parametrize("seed", range(4))
def test_a_position_is_not_taken_for_its_offset_from_a_goal_that_varies_little(seed):
    reset = with_goals(np.random.default_rng(0).uniform(2, 2.05, (50, 2)))
    buffer = learner(OURS, showing(AFFINE["from the hand"], 4, reset=reset)(), seed=seed).learn(120).replay_buffer
    batch = buffer.sample(100)
    assert_shows(batch, AFFINE["from the hand"])
    assert np.isin(batch.observations["observation"][:, :2], buffer.observations["observation"]).all()


def test_a_wrapper_that_drops_readings_at_random_is_not_taken_to_show_the_goal():
    class Dropout(gym.ObservationWrapper):
        def observation(self, observation):
            return {**observation, "observation": observation["observation"] * (np.random.random(40) > 0.3)}

    batch = sampled(Dropout(showing(lambda a, d, hand: np.resize(hand, 40), 40)()), 30)
    assert_outcomes(batch, reached(batch) - 1, 0)


NEAR_ZERO = {
    "its length is clipped": lambda goal: goal * min(1, 50 / (np.linalg.norm(goal) + 1e-9)),
    "relative noise": lambda goal: goal * np.float32(np.random.normal(1, 1e-6, 2)),
}


@pytest.mark.parametrize("change", NEAR_ZERO.values(), ids=NEAR_ZERO)
def test_a_wrapper_need_only_be_affine_where_goals_lie(change):
    anywhere = box(2, low=-np.inf, high=np.inf)
    batch = sampled(MapGoals(custom(goal_space=lambda self: anywhere)(), change, anywhere), 30)
    assert_outcomes(batch, -1.0 * (gaps(batch) > 0.5), 0)
    assert (gaps(batch) < 0.5).mean() > 0.2


@pytest.mark.parametrize("noise", [0, 1e-6])
@pytest.mark.parametrize("steps", [12, 18, 48, 96])
def test_what_is_constant_in_each_episode_is_not_taken_for_the_goal(steps, noise):
    def _observe(self):
        shown = {**Walk._observe(self), "observation": np.float32(np.sin([self.episodes, 7 * self.episodes]))}
        return {**shown, "desired_goal": np.float32(self.goal + self.np_random.normal(0, noise, 2))}

    buffer = learner(OURS, custom(_observe=_observe)()).learn(steps).replay_buffer
    assert np.isin(buffer.sample(200).observations["observation"], buffer.observations["observation"]).all()


def test_a_copy_of_a_discrete_goal_follows_it():
    batch = sampled(showing(lambda a, d, hand: [*hand, d], 3, NumberedWalk)())
    assert (batch.observations["observation"][:, 2:] == batch.observations["desired_goal"]).all()


def with_distance(a, d, hand):
    return np.hstack([hand, np.linalg.norm(d - a)])


@pytest.mark.parametrize("axis", [None, -1], ids=["one at a time", "a batch"])
def test_compute_observation_covers_the_rest_and_is_saved(axis, tmp_path):
    def compute_observation(observation, desired_goal):
        observation["observation"][..., 2] = np.linalg.norm(desired_goal - observation["achieved_goal"], axis=axis)
        return observation

    make, settings = showing(with_distance, 3), {"compute_observation": compute_observation}
    learner(OURS, make(), SAC, replay_buffer_kwargs=settings).save(tmp_path / "model")
    assert_shows(SAC.load(tmp_path / "model", make()).learn(24).replay_buffer.sample(100), with_distance)


@pytest.mark.parametrize(
    ("function", "words"), [(lambda o, d: {"observation": o["observation"] + 1}, "own goal"), (lambda o, d: 3, "dict")]
)
def test_a_wrong_compute_observation_is_named(function, words):
    with pytest.raises(HindsightError, match=f"compute_observation.*{words}"):
        sampled(Walk(), 12, compute_observation=function)


def switched(how, old, new, tmp_path, audited=True):
    """A model that has filled its buffer in ``old``, and now has ``new``."""
    model = learner(OURS, old, SAC).learn(150)
    if audited:
        model.replay_buffer.sample(8)
    if how == "set_env":
        model.set_env(make_vec_env(lambda: new, seed=0))
        return model
    model.save_replay_buffer(tmp_path / "buffer")
    model = learner(OURS, make_vec_env(lambda: copy.deepcopy(new), 2, seed=0), SAC)
    model.load_replay_buffer(tmp_path / "buffer")
    return model


@pytest.mark.parametrize("how", ["set_env", "load"])
@pytest.mark.parametrize("old_ends", [False, True])
@pytest.mark.parametrize("new_ends", [False, True])
def test_rewards_and_ends_follow_the_env_now_attached(how, old_ends, new_ends, tmp_path):
    model = switched(how, Walk(ends=old_ends, size=3), DenseWalk(ends=new_ends, size=3), tmp_path)
    batch = model.replay_buffer.sample(500)
    np.testing.assert_array_equal(batch.rewards[:, 0], -gaps(batch))
    batch = model.learn(60).replay_buffer.sample(500)
    assert_outcomes(batch, -gaps(batch), reached(batch) & new_ends)


def test_the_ends_of_an_env_with_compute_terminated_hold_at_once(tmp_path):
    make = custom(compute_terminated=lambda self, a, d, info: self.ends and bool((a == d).all()))
    for old, new in (True, False), (False, True):
        batch = switched("load", make(ends=old, size=3), make(ends=new, size=3), tmp_path).replay_buffer.sample(500)
        np.testing.assert_array_equal(batch.dones[:, 0], reached(batch) & new)


@pytest.mark.parametrize("audited", [False, True])
def test_crashes_keep_their_penalty_in_a_loaded_buffer(audited, tmp_path):
    model = switched("load", PitWalk(False, ends=True), PitWalk(False, ends=True), tmp_path, audited)
    batch = model.replay_buffer.sample(500)
    assert_outcomes(batch, reached(batch) - 1 - 5 * in_pit(batch), in_pit(batch) | reached(batch))


def test_real_steps_keep_what_only_step_paid_unless_compute_reward_has_changed(tmp_path):
    class Toll(gym.Wrapper):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward - 0.5, *rest

    for new, real_rewards in (Toll(Walk(size=2)), {-0.5, -1.5}), (DenseWalk(size=2), {0, -1, -2}):
        with pytest.warns(ShapefixWarning, match="disagree"):
            model = switched("load", Toll(Walk(size=2)), new, tmp_path)
        assert set(model.replay_buffer.sample(500).rewards[:100, 0].tolist()) == real_rewards


def test_a_goal_of_varying_size_is_named():
    env = Walk()
    env.observation_space = spaces.Dict(dict.fromkeys(("achieved_goal", "desired_goal"), spaces.Text(3)))
    env._observe = lambda: {"achieved_goal": "a", "desired_goal": "b"}
    env.compute_reward = lambda *pair: 0
    with pytest.raises(HindsightError, match="fixed size"):
        learner(OURS, env, SAC).learn(1)
