"""Every sample against a plain record of the episodes, over drawn envs, wrappers, settings and histories."""

import io
from dataclasses import dataclass, replace

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_shapefix import SAC, make_vec_env
from sb3_shapefix.repros.goal_toys import MapGoals, Walk, learner
from sb3_shapefix.repros.scenario import OURS
from sb3_shapefix.repros.toys import box

GAMMA = 0.5
#: What a wrapper does to a goal, and the way back
GOAL_WRAPPERS = {
    "none": None,
    "swapped": (lambda goal: goal[::-1], lambda shown: shown[::-1]),
    "scaled": (lambda goal: goal / 7 - 0.3, lambda shown: 7 * (shown + 0.3)),
    "noisy": (lambda goal: goal + np.random.normal(0, 1e-6, 2), lambda shown: shown),
    "clipped": (lambda goal: (goal / 4).clip(-1, 1), lambda shown: 4 * shown),
}


@dataclass(frozen=True)
class Rules:
    """The truth about an env, for any goal."""

    dense: bool
    scale: float
    ends_at_goal: bool
    has_function: bool
    hazard: str  # "none", "pit in info", "pit in step" or "leash"

    def crashes(self, cell):
        return self.hazard.startswith("pit") and cell[0] == 0

    def goal_reward(self, cell, goal):
        gap = np.abs(np.subtract(cell, goal)).sum(axis=-1)
        return -gap if self.dense else -1.0 * (gap > 0.5)

    def goal_ends(self, cell, goal):
        gap = np.abs(np.subtract(cell, goal)).sum()
        return bool((self.ends_at_goal and gap < 0.5) or (self.hazard == "leash" and gap > 3.5))


class Recorded(Walk):
    """Shows its episode's number, its time and the way to its goal. Its first step is onto the goal, as evidence."""

    def __init__(self, rules, record):
        super().__init__(length=5, size=4)
        self.rules, self.record = rules, record
        self.observation_space["observation"] = box(4, low=-np.inf, high=np.inf)
        self.compute_terminated = self._terminated if rules.has_function or rules.hazard == "leash" else None

    def goal_space(self):
        return box(2, low=-50, high=50)

    def compute_reward(self, achieved_goal, desired_goal, info):
        reward = self.rules.goal_reward(achieved_goal, desired_goal)
        return reward - 5 * info["crashed"] if self.rules.hazard == "pit in info" else reward

    def _terminated(self, achieved_goal, desired_goal, info):
        return self.rules.goal_ends(achieved_goal, desired_goal)

    def _observe(self):
        return {**super()._observe(), "observation": np.float32([self.number, self.t, *self.goal - self.cell])}

    def _info(self):
        return {**super()._info(), "crashed": self.rules.crashes(self.cell)}

    def reset(self, **kwargs):
        self.number = len(self.record)
        super().reset(seed=kwargs.get("seed"))
        self.goal = np.maximum(self.goal, (1, 0))
        self.cell = self.goal if self.episodes == 1 else self.cell
        self.record.append((self.rules, self.goal, [self.cell]))
        return self._observe(), {}

    def step(self, action):
        observation, reward, _, truncated, info = super().step(action * (self.episodes > 1 or self.t > 0))
        self.record[self.number][2].append(self.cell)
        reward -= 5 * (info["crashed"] and self.rules.hazard == "pit in step")
        return observation, reward, info["crashed"] or self.rules.goal_ends(self.cell, self.goal), truncated, info


@dataclass
class Setup:
    goal_wrapper: str
    n_stack: int
    normalized: bool
    strategy: str
    n_steps: int
    rows: int

    def env(self, rules, record, n_envs):
        def make():
            env = Recorded(rules, record)
            if wrapper := GOAL_WRAPPERS[self.goal_wrapper]:
                env = MapGoals(env, wrapper[0], box(2, low=-50, high=50))
            return gym.wrappers.TransformReward(env, lambda reward: rules.scale * reward)

        venv = make_vec_env(make, n_envs, seed=len(record))
        venv = VecFrameStack(venv, self.n_stack) if self.n_stack > 1 else venv
        return VecNormalize(venv) if self.normalized else venv

    def model(self, venv):
        kwargs = {"goal_selection_strategy": self.strategy}
        size = self.rows * venv.num_envs
        return learner(
            OURS, venv, SAC, n_steps=self.n_steps, gamma=GAMMA, buffer_size=size, replay_buffer_kwargs=kwargs
        )

    def cell(self, shown):
        wrapper = GOAL_WRAPPERS[self.goal_wrapper]
        return np.rint(wrapper[1](shown[-2:]) if wrapper else shown[-2:])


def check(setup, rules, record, batch):
    before, after = ({key: part.numpy() for key, part in parts.items()} for parts in (batch[0], batch[2]))
    for row in range(len(batch.rewards)):
        number, start = np.rint(before["observation"][row, -4:-2]).astype(int)
        _, real_goal, cells = record[number]
        goal = setup.cell(before["desired_goal"][row])
        sources = {"future": cells[start + 1 :], "final": cells[-1:], "episode": cells[1:]}[setup.strategy]
        assert any((goal == source).all() for source in ([real_goal] if row < 13 else sources))

        total = 0
        for n_taken, cell in enumerate(cells[start + 1 : start + 1 + setup.n_steps], 1):
            crashed = rules.crashes(cell)
            total += GAMMA ** (n_taken - 1) * rules.scale * (rules.goal_reward(cell, goal) - 5 * crashed)
            if ended := crashed or rules.goal_ends(cell, goal):
                break
        totals = [total]
        if crashed and rules.hazard == "pit in step" and len({earlier for earlier, *_ in record}) > 1:
            totals.append(total + GAMMA ** (n_taken - 1) * rules.scale * 5)  # this env may not have shown a crash yet
        assert any(batch.rewards[row].item() == pytest.approx(total, abs=1e-4) for total in totals)
        assert batch.dones[row].item() == ended
        assert batch.discounts is None if setup.n_steps == 1 else batch.discounts[row].item() == GAMMA**n_taken
        for shown, time in (before, start), (after, start + n_taken):
            np.testing.assert_allclose(shown["observation"][row, -4:], [number, time, *goal - cells[time]], atol=1e-3)
            assert (setup.cell(shown["achieved_goal"][row]) == cells[time]).all()
            assert (setup.cell(shown["desired_goal"][row]) == goal).all()


changes = st.fixed_dictionaries(
    {
        "dense": st.booleans(),
        "scale": st.sampled_from([1, 3]),
        "ends_at_goal": st.booleans(),
        "has_function": st.booleans(),
    }
)
hazards = st.sampled_from(["none", "pit in info", "pit in step", "leash"])
setups = st.builds(
    Setup,
    goal_wrapper=st.sampled_from([*GOAL_WRAPPERS]),
    n_stack=st.sampled_from([1, 1, 3]),
    normalized=st.booleans(),
    strategy=st.sampled_from(["future", "final", "episode"]),
    n_steps=st.integers(1, 4),
    rows=st.integers(50, 70),
)
events = st.tuples(
    st.sampled_from(["go on", "reset", "set_env", "reload"]), changes, st.integers(1, 3), st.integers(2, 25)
)


@settings(max_examples=settings.default.max_examples * 3 // 10)
@given(setups, changes, hazards, st.integers(1, 3), st.lists(events, max_size=3))
@pytest.mark.filterwarnings(
    "error::sb3_shapefix.errors.ShapefixWarning", "ignore:The last trajectory:sb3_shapefix.errors.ShapefixWarning"
)
def test_every_sample_is_what_the_attached_env_would_have_produced(setup, first, hazard, n_envs, history):
    rules, record = Rules(**first, hazard=hazard), []
    model = setup.model(setup.env(rules, record, n_envs)).learn(48 * n_envs)
    check(setup, rules, record, model.replay_buffer.sample(64))
    for event, change, n_envs, steps in history:
        if event == "set_env":
            rules = replace(rules, **change)
            model.set_env(setup.env(rules, record, model.n_envs))
        elif event == "reload":
            rules = replace(rules, **change)
            model.save_replay_buffer(file := io.BytesIO())
            file.seek(0)
            model = setup.model(setup.env(rules, record, n_envs))
            model.load_replay_buffer(file)
        model.learn(steps * model.n_envs, reset_num_timesteps=event == "reset")
        check(setup, rules, record, model.replay_buffer.sample(64))
