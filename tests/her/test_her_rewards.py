"""Relabelled rewards and ends: how the env's functions are called, and what real episodes add to them."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common import vec_env

import sb3_shapefix
from sb3_shapefix.errors import HindsightError, ShapefixWarning
from sb3_shapefix.her.describe import describe_relabelling, is_goal_env
from sb3_shapefix.repros.goal_toys import NestedWalk, NumberedWalk, Walk, flattened, learner, reached
from sb3_shapefix.repros.scenario import OURS
from sb3_shapefix.repros.toys import Toy, box

pytestmark = pytest.mark.filterwarnings("error::sb3_shapefix.errors.ShapefixWarning")


def walk(base=Walk, ends=False, **methods):
    return type("Custom", (base,), {name: staticmethod(method) for name, method in methods.items()})(ends=ends, size=4)


def collect(env, steps=150, **settings):
    return learner(OURS, env, replay_buffer_kwargs=settings).learn(steps).replay_buffer


def distance(achieved, desired, info=None):
    return np.abs(np.asarray(achieved) - np.asarray(desired)).sum(axis=-1)


def columns(batch):
    """Outcomes, goals, rewards and ends."""
    goals = batch.next_observations["achieved_goal"].numpy(), batch.observations["desired_goal"].numpy()
    return *goals, batch.rewards.numpy()[:, 0], batch.dones.numpy()[:, 0]


def in_place(achieved, desired, info):
    achieved -= desired
    return -np.abs(achieved).sum(axis=-1)


REWARDS = {
    "any batch": (lambda a, d, i: -distance(a, d), "BATCH"),
    "a column": (lambda a, d, i: -distance(a, d)[:, None] if a.ndim > 1 else -distance(a, d), "BATCH"),
    "one number for a batch": (lambda a, d, i: -np.abs(a - d).sum(), "PAIR"),
    "crashes on a batch": (lambda a, d, i: -abs(a[0] - d[0]).item() - abs(a[1] - d[1]).item(), "PAIR"),
    "one value for all rows": (lambda a, d, i: np.full(a.shape[:-1], -np.abs(a - d).sum()), "PAIR"),
    "wrong only if reached": (lambda a, d, i: -np.maximum(distance(a, d), distance(a, d).any()), "PAIR"),
}


@pytest.mark.parametrize(("function", "style"), REWARDS.values(), ids=REWARDS)
def test_batches_are_used_only_where_they_agree(function, style):
    buffer = collect(walk(compute_reward=function))
    achieved, desired, rewards, _ = columns(buffer.sample(300))
    np.testing.assert_array_equal(rewards, -distance(achieved, desired))
    assert buffer.relabeller.reward.style.name == style


class Dense(Walk):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return -distance(achieved_goal, desired_goal)


@pytest.mark.parametrize("function", [in_place, lambda a, d, i: -np.abs(a - d).sum(axis=1)], ids=["writes", "axis 1"])
def test_functions_that_write_into_goals_or_take_only_batches(function):
    achieved, desired, rewards, _ = columns(collect(Dense(), compute_reward=function).sample(300))
    assert achieved.min() == 0
    np.testing.assert_array_equal(rewards, -distance(achieved, desired))


def test_a_batch_is_not_trusted_while_all_rewards_are_alike():
    buffer = collect(walk(compute_reward=lambda a, d, i: np.zeros(a.shape[:-1])))
    buffer.sample(8)
    assert buffer.relabeller.reward.batched is None


def test_discrete_goals_go_as_a_column_if_only_that_works_for_a_batch():
    env = walk(NumberedWalk, compute_reward=lambda a, d, i: -1.0 * (a[:, 0] != d[:, 0] if a.ndim else a != d))
    buffer = collect(env)
    batch = buffer.sample(100)
    np.testing.assert_array_equal(batch.rewards[:, 0], reached(batch) - 1)
    assert buffer.relabeller.reward.style.name == "COLUMN"


@pytest.mark.parametrize("result", [None, np.nan, [1, 2]])
def test_a_function_without_a_usable_result_is_named(result):
    with pytest.raises(HindsightError, match=r"The given compute_reward.*one number"):
        collect(Walk(), compute_reward=lambda a, d, i: result)


@pytest.mark.parametrize("change", [np.tanh, lambda r: max(r, -2.5), lambda r: r - np.mean(r) + np.min(r)])
def test_reward_wrappers_apply_in_order_to_dense_rewards(change):
    env = walk(compute_reward=lambda a, d, i: -distance(a, d) - 0.01 * distance(a, 0))
    env = gym.wrappers.TransformReward(gym.wrappers.TransformReward(env, change), lambda r: 3 * r + 1)
    achieved, desired, rewards, _ = columns(collect(env).sample(300))
    inner = -distance(achieved, desired) - 0.01 * distance(achieved, 0)
    np.testing.assert_allclose(rewards, [3 * change(reward) + 1 for reward in inner], atol=1e-5)


class Tolled(Walk):
    """Pays a toll that is known from info only, from the line ``border`` on."""

    border = 0

    def _info(self):
        return {**super()._info(), "toll": float(self.cell.sum())}

    def compute_reward(self, achieved_goal, desired_goal, info):
        toll = info["toll"] if achieved_goal[0].item() >= self.border else 0
        return -float(distance(achieved_goal, desired_goal) > 0) - toll


@pytest.mark.parametrize("border", [0, 5], ids=["at once", "in a rare branch"])
def test_infos_are_kept_from_the_moment_that_they_are_read(border):
    env = Tolled()
    env.border = border
    model = learner(OURS, env, seed=1).learn(120)
    assert model.replay_buffer.copy_info_dict == (border == 0)
    for _ in range(2):
        batch = model.replay_buffer.sample(300)
        achieved, _, rewards, _ = columns(batch)
        np.testing.assert_array_equal(rewards, reached(batch) - 1 - achieved.sum(1) * (achieved[:, 0] >= border))
        model.learn(120, reset_num_timesteps=False)
    assert reached(batch).mean() > 0.15


def test_infos_are_not_kept_unless_read_or_asked_for():
    assert collect(Walk()).infos.size == 0
    given = []
    env = walk(compute_reward=lambda a, d, i: given.append(i) or -distance(a, d))
    collect(env, copy_info_dict=True).sample(10)
    assert [set(info) >= {"is_success"} for info in given[-1]] == [True] * 8


class Cliff(gym.Wrapper):
    """Ends the episode in the first row, whatever the goal, and at the goal if ``at_goal``."""

    def __init__(self, env, at_goal=None):
        super().__init__(env)
        self.at_goal = at_goal

    def reset(self, **kwargs):
        while (result := self.env.reset(**kwargs))[0]["desired_goal"][0] == 0:
            kwargs = {}
        return result

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        terminated = terminated if self.at_goal is None else self.at_goal and info["is_success"]
        return observation, reward, terminated or observation["achieved_goal"][0] == 0, truncated, info


def not_implemented(*args):
    raise NotImplementedError


def at_goal(achieved, desired, info):
    return bool(np.linalg.norm(achieved - desired) == 0)


ENDS = {
    "inferred": (lambda: Cliff(walk(ends=True)), True),
    "inferred from a dense reward": (lambda: Cliff(walk(Dense, ends=True)), True),
    "continuing": (lambda: Cliff(walk()), False),
    "one pair at a time": (lambda: Cliff(walk(ends=True, compute_terminated=at_goal)), True),
    "one pair at a time, dense": (lambda: Cliff(walk(Dense, ends=True, compute_terminated=at_goal)), True),
    "batched": (lambda: Cliff(walk(ends=True, compute_terminated=lambda a, d, i: distance(a, d) == 0)), True),
    "abstract method": (lambda: Cliff(walk(ends=True, compute_terminated=not_implemented)), True),
    "a wrapper adds ends": (lambda: Cliff(walk(compute_terminated=lambda a, d, i: False), True), True),
    "a wrapper removes ends": (lambda: Cliff(walk(ends=True, compute_terminated=at_goal), False), False),
}


@pytest.mark.parametrize("strategy", ["future", "episode"])
@pytest.mark.parametrize(("make", "ends_at_goal"), ENDS.values(), ids=ENDS)
def test_ends_follow_the_goal_and_crashes_stay(make, ends_at_goal, strategy):
    batch = collect(make(), 300, goal_selection_strategy=strategy).sample(1000)
    achieved, _, _, dones = columns(batch)
    np.testing.assert_array_equal(dones, (achieved[:, 0] == 0) | (reached(batch) & ends_at_goal))


def test_the_first_real_success_takes_effect_at_once():
    model = learner(OURS, Walk(ends=True, size=12)).learn(60)
    buffer = model.replay_buffer
    while not (buffer.rewards[: buffer.pos] == 0).any():
        assert not buffer.sample(1 if buffer.pos % 6 else 50).dones.any()
        model.learn(1, reset_num_timesteps=False)
    batch = buffer.sample(200)
    assert buffer.pos > 60
    np.testing.assert_array_equal(batch.dones[:, 0], reached(batch))


class Leash(Walk):
    """Ends at the goal and far from it, so that no threshold on the reward tells the ends."""

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return distance(achieved_goal, desired_goal).item() in (0, 4, 5, 6, 7, 8, 9, 10)

    def step(self, action):
        observation, reward, _, truncated, info = super().step(action)
        return observation, reward, self.compute_terminated(self.cell, self.goal, info), truncated, info


@pytest.mark.parametrize("explicit", [False, True])
def test_ends_that_the_reward_does_not_tell(explicit):
    env, settings = Leash(), {"goal_selection_strategy": "episode"}
    if explicit:
        env = gym.Wrapper(env)
        env.compute_terminated = not_implemented
        settings["compute_terminated"] = env.env.compute_terminated
    achieved, desired, _, dones = columns(collect(env, 300, **settings).sample(1000))
    np.testing.assert_array_equal(dones, ~np.isin(distance(achieved, desired), (1, 2, 3)))


class Near(Walk):
    """Ends close to the goal, which the outcome never equals."""

    def _observe(self):
        return {**super()._observe(), "desired_goal": np.float32(self.goal + 0.1)}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -distance(achieved_goal, desired_goal)


def test_ends_near_the_goal_follow_it_if_info_calls_them_successes():
    achieved, desired, _, dones = columns(collect(Near(ends=True, size=3), 200).sample(500))
    np.testing.assert_array_equal(dones, distance(achieved, desired) < 0.3)


def test_a_success_on_the_last_step_is_no_end_at_the_goal_if_episodes_go_on_after_others():
    class Homing(Dense):
        def step(self, action):
            self.cell = self.goal + 0.3 * 0.5**self.t
            observation, reward, _, out_of_time, _ = super().step(np.zeros(2))
            return observation, reward, out_of_time, False, {"is_success": reward > -0.2}

        def reset(self, **kwargs):
            return super().reset(seed=kwargs.get("seed"), options={"goal": np.ones(2)})

    achieved, _, _, dones = columns(collect(Homing(), 60).sample(300))
    np.testing.assert_array_equal(dones, achieved[:, 0] < 1.01)


def test_ends_that_cannot_be_inferred_get_one_warning():
    class Silent(Near):
        def step(self, action):
            return *super().step(action)[:4], {}

    with pytest.warns(ShapefixWarning, match="is_success.*compute_terminated") as caught:
        learner(OURS, Silent(ends=True, size=3), learning_starts=200, train_freq=50).learn(400)
    assert len(caught) == 1


def test_a_goal_that_changes_within_a_step_is_no_disagreement():
    class Moving(Walk):
        def step(self, action):
            if self.t == 3:
                self.goal = self.cell
            return super().step(action)

    model = learner(OURS, Moving(size=3), learning_starts=100)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ShapefixWarning)
        model.learn(102)
    assert not caught


class Jump(Walk):
    """Stands still, and leaps onto the goal with its last step."""

    def __init__(self, dtype, leap):
        self.dtype, self.leap = dtype, leap
        super().__init__(size=1000)

    def goal_space(self):
        return box(2, low=0, high=1000, dtype=self.dtype)

    def show(self, cell):
        return (cell * (0.37 if self.dtype == np.float32 else 1)).astype(self.dtype)

    def reset(self, **kwargs):
        super().reset(**kwargs)
        self.cell = self.np_random.integers(9, size=2)
        self.goal = self.cell + self.leap
        return self._observe(), {}

    def step(self, action):
        self.cell = self.goal if self.t == self.length - 1 else self.cell
        return super().step(np.zeros(2))

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (achieved_goal != desired_goal).any(axis=-1)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("algorithm", ["upstream", "ours"])
@pytest.mark.parametrize(("kind", "leap"), [("DummyVecEnv", 500), ("SubprocVecEnv", 1)])
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_terminal_goals_are_exact_under_vec_normalize(kind, leap, algorithm, dtype):
    library = {"upstream": vec_env, "ours": sb3_shapefix}[algorithm]
    venv = getattr(library, kind)([lambda: Jump(dtype, leap)], *["fork"] * (kind == "SubprocVecEnv"))
    venv = vec_env.VecNormalize(venv, clip_obs=10 if leap > 1 else 1e6)
    buffer = learner(OURS, venv, *[sb3_shapefix.SAC] * (algorithm == "ours")).learn(240).replay_buffer
    venv.close()
    last = buffer.dones[:, 0] == 1
    assert last.sum() == 40
    np.testing.assert_array_equal(
        buffer.next_observations["achieved_goal"][last], buffer.observations["desired_goal"][last]
    )


@pytest.mark.parametrize("training", [True, False])
def test_statistics_take_each_achieved_goal_once_and_only_in_training(training):
    venv = vec_env.VecNormalize(vec_env.DummyVecEnv([Walk]))
    buffer = learner(OURS, venv).learn(60).replay_buffer
    venv.training, before = training, venv.obs_rms["desired_goal"].count
    for _ in range(3):
        buffer.sample(32, venv)
    assert venv.obs_rms["desired_goal"].count - before == pytest.approx(60 * training)


def test_the_description_of_a_wrapped_env():
    env = gym.wrappers.TransformReward(flattened(NestedWalk(ends=True, size=2)), lambda r: r + 1)
    assert is_goal_env(env) and is_goal_env(sb3_shapefix.AdaptEnv(NestedWalk()))
    assert not is_goal_env(sb3_shapefix.AdaptEnv(gym.wrappers.FlattenObservation(env)))
    lines, faults = describe_relabelling(sb3_shapefix.AdaptEnv(env), seed=0)
    assert not faults
    assert lines[0].endswith("traced back through MapGoals")
    assert lines[1:] == [
        "rewards: compute_reward, called one pair at a time, then TransformReward",
        "infos: not read, so not kept",
        "ends: where the reward is equal to that of a reached goal, as real episodes show; other ends stay",
    ]


@pytest.mark.parametrize(
    ("env", "words"), [(gym.wrappers.NormalizeReward(Walk()), "disagree"), (Toy(Walk().observation_space), "has no")]
)
def test_the_description_lists_faults(env, words):
    (fault,) = describe_relabelling(sb3_shapefix.AdaptEnv(env), seed=0)[1]
    assert words in fault
