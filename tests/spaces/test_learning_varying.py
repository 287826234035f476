"""Tasks that can be solved only by reading a list, a graph or a text, or by choosing a branch."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import small

import sb3_shapefix as sf
from sb3_shapefix.repros.toys import box
from sb3_shapefix.spaces.tree import ONE_OF

SETTINGS = {"n_steps": 8, "batch_size": 64, "n_epochs": 2, "learning_rate": 2e-3, "policy_kwargs": {"net_arch": []}}


class Quiz(gym.Env):
    """One question an episode. ``ask`` takes a random generator, and returns an observation and its answer."""

    def __init__(self, observation_space, ask, n_answers=2):
        self.observation_space, self.action_space, self.ask = observation_space, spaces.Discrete(n_answers), ask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.question, self.answer = self.ask(self.np_random)
        return self.question, {}

    def step(self, action):
        return self.question, float(action == self.answer), True, False, {}


def accuracy(space, ask, n_steps, n_answers=2):
    venv = sf.make_vec_env(lambda: sf.AdaptEnv(Quiz(space, ask, n_answers), max_length=12), 8, seed=0)
    model, rng = small("PPO", venv, **SETTINGS).learn(n_steps), np.random.default_rng(1)
    questions, answers = zip(*(ask(rng) for _ in range(200)), strict=True)
    return np.mean(model.predict(list(questions), deterministic=True)[0] == answers)


def items(rng):
    """0 to 12 negative items, so that padding would be above them. In half of the lists, one is above -0.5."""
    values = rng.uniform(-3, -1, (rng.integers(13), 1)).astype(np.float32)
    if len(values) and rng.random() < 0.5:
        values[rng.integers(len(values))] = rng.uniform(-0.2, 0)
    return values, bool((values > -0.5).any())


def test_is_any_item_of_a_list_above_a_threshold():
    assert accuracy(spaces.Sequence(box(1, low=-3, high=0), stack=True), items, 2000) > 0.95


def test_is_any_node_of_a_graph_above_a_threshold():
    def ask(rng):
        nodes, answer = items(rng)
        links = np.stack([np.arange(len(nodes)), rng.permutation(len(nodes))], axis=1)
        return spaces.GraphInstance(nodes, np.zeros(len(nodes), int), links), answer

    assert accuracy(spaces.Graph(box(1, low=-3, high=0), spaces.Discrete(1)), ask, 1500) > 0.95


def test_are_two_marked_nodes_linked():
    def ask(rng):
        order, answer = rng.permutation(4), rng.integers(2)
        links = order[[[0, 1], [2, 3]] if answer else [[0, 2], [3, 1]]]
        return spaces.GraphInstance(np.isin(np.arange(4), order[:2]).astype(int), None, links), answer

    assert accuracy(spaces.Graph(spaces.Discrete(2), None), ask, 1500) > 0.95


def test_which_item_is_marked():
    def ask(rng):
        length = rng.integers(3, 6)
        answer = rng.integers(3)
        return tuple(np.arange(length) == answer), answer

    assert accuracy(spaces.Sequence(spaces.Discrete(2)), ask, 1500, 3) > 0.95


def test_an_answer_that_stands_only_in_a_text():
    def ask(rng):
        answer = rng.integers(3)  # the words are anagrams, so counting letters does not help
        return rng.choice(["", "go ", "now say "]) + ["stop", "pots", "tops"][answer] + rng.choice(["", " ok"]), answer

    assert accuracy(spaces.Text(16, charset="agknopstwy "), ask, 1500, 3) > 0.95


@pytest.mark.skipif(not ONE_OF, reason="needs Gymnasium 1.0")
def test_the_branch_and_its_value_are_learnt():
    class Workshop(Quiz):
        def step(self, action):
            branch, value = action
            error = abs(value[0] - 0.5) if branch == 0 else value != 2
            return self.question, (branch == self.answer) * (2.0 - error), True, False, {}

    def make():
        env = Workshop(spaces.Discrete(2), lambda rng: (rng.integers(2),) * 2)
        env.action_space = ONE_OF([box(1), spaces.Discrete(3)])
        return env

    model = small("PPO", sf.make_vec_env(make, 8, seed=0), **{**SETTINGS, "learning_rate": 2e-2}).learn(2000)
    (first, turn), second = model.predict([0, 1], deterministic=True)[0]
    assert (first, second) == (0, (1, 2)) and abs(turn[0] - 0.5) < 0.25
