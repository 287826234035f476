"""Mistakes in envs, as a user meets them."""

from collections import Counter, UserDict, defaultdict
from decimal import Decimal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import ALL, Toy, plain_actions, small, weights
from stable_baselines3.common import env_util, vec_env
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.monitor import Monitor

import sb3_shapefix as sf
from sb3_shapefix.repros.toys import box

pytestmark = pytest.mark.filterwarnings("ignore:.*(not wrapped with|neither state)")

forked = partial(sf.SubprocVecEnv, start_method="fork")


class Faulty(Toy):
    """Replaces one of the five values of its third step."""

    def __init__(self, position, value, *args):
        super().__init__(*args)
        self.position, self.value = position, value

    def step(self, action):
        result = list(super().step(action))
        if self.t == 3:
            result[self.position] = self.value
        return tuple(result)


FAULTS = [
    (0, 0.5, r"observation with shape \(\), but observation_space has shape \(3,\)"),
    (0, None, "None as observation"),
    (0, [0, np.inf, 0], r"observation with inf at index \[1\]"),
    (1, np.nan, "a reward of NaN"),
    (1, 1e39, "a reward of 1e"),
    (1, (1.0,), r"\(1.0,\) as reward"),
    (1, np.ones(2), "as reward, but that must be one number"),
    (1, None, "None as reward"),
    (2, (False, False), r"\(False, False\) as terminated"),
    (2, [False, True], r"\[False, True\] as terminated"),
    (3, {"agent": False}, "as truncated"),
    (4, "done", "'done' as info"),
]


@pytest.mark.parametrize("name", ALL)
def test_faults_are_named_in_learn_and_evaluation(name):
    evaluate = sf.evaluate_maskable_policy if name == "MaskablePPO" else sf.evaluate_policy
    for position, value, message in FAULTS:
        make = partial(Faulty, position, value, None, plain_actions(name))
        model = small(name, make())
        with pytest.raises(sf.EnvContractError, match=rf"Faulty\.step\(\) returned .*{message}.*step 3 of the episode"):
            model.learn(16)
        with pytest.raises(sf.EnvContractError, match=message):
            evaluate(model, Monitor(make()))


@pytest.mark.parametrize(("position", "value", "message"), FAULTS)
def test_faults_cross_processes(position, value, message):
    venv = forked([Toy, lambda: Monitor(Faulty(position, value)), Toy])
    with pytest.raises(sf.EnvContractError, match=message) as caught:
        small("PPO", venv).learn(16)
    assert "Traceback" in str(caught.value.__cause__)
    assert venv.get_attr("t") == [3, 3, 3], "the workers live, and their replies are in step"
    venv.close()


@pytest.mark.parametrize("name", ["PPO", "A2C", "SAC", "DQN"])
@pytest.mark.parametrize(("position", "value", "message"), [FAULTS[2], FAULTS[3]])
def test_what_shows_above_an_upstream_vec_env(name, position, value, message):
    make = partial(env_util.make_vec_env, partial(Faulty, position, value, None, plain_actions(name)))
    message = message.replace(r"\[1\]", r"\[0, 1\]")
    with pytest.raises(sf.EnvContractError, match=message):
        small(name, make()).learn(16)
    model = small(name, Toy(None, plain_actions(name)))
    with pytest.raises(sf.EnvContractError, match=message):
        sf.evaluate_policy(model, make())
    with pytest.raises(sf.EnvContractError, match=message):
        model.learn(8, callback=sf.EvalCallback(make(), eval_freq=1))


def test_the_first_reset_of_an_upstream_vec_env_is_checked():
    with pytest.raises(sf.EnvContractError, match=r"reset\(\) returned observation with NaN"):
        small("DQN", env_util.make_vec_env(partial(Toy, observe=lambda step: np.full(3, np.nan)))).learn(1)


@pytest.mark.parametrize(
    "value", [np.array([2.5]), [2.5], np.array(2.5), th.tensor(2.5), np.float16(2.5), Decimal("2.5"), "2.5"]
)
def test_rewards_with_one_reading_are_repaired(value):
    assert small("DQN", Faulty(1, value)).learn(4).replay_buffer.rewards[2] == 2.5


def test_a_wrapper_may_mend_what_would_be_refused():
    vector_rewards = gym.wrappers.TransformReward(Toy(reward=lambda *_: np.ones(3)), np.sum)
    assert small("DQN", vector_rewards).learn(4).replay_buffer.rewards[0] == 3


@pytest.mark.parametrize("vectorise", [sf.DummyVecEnv, forked])
@pytest.mark.parametrize("other", [(box(1), None), (None, spaces.Discrete(2, start=5))])
def test_envs_of_one_vec_env_are_alike(vectorise, other):
    with pytest.raises(sf.SpaceMismatchError, match="Env 1 has"):
        vectorise([Toy, partial(Toy, *other)])
    vectorise([Toy, partial(Toy, box(3, high=7))]).close()


@pytest.mark.parametrize("truncated", [False, True])
def test_a_vec_wrapper_that_leaves_the_terminal_observation_alone(truncated):
    class FirstTwo(vec_env.VecEnvWrapper):
        def reset(self):
            return self.venv.reset()[:, :2]

        def step_wait(self):
            observations, rewards, dones, infos = self.venv.step_wait()
            return observations[:, :2], rewards, dones, infos if dones.any() else []

    model = small("A2C", FirstTwo(sf.make_vec_env(partial(Faulty, 2 + truncated, True)), box(2)))
    if truncated:
        with pytest.raises(sf.EnvContractError, match=r"in info\['terminal_observation'\] observation with shape"):
            model.learn(8)
    else:
        assert model.learn(8).num_timesteps == 8


@pytest.mark.parametrize("setting", [{"replay_buffer_class": ReplayBuffer}, {"optimize_memory_usage": True}])
def test_buffer_options_that_a_dict_lacks(setting):
    with pytest.raises(sf.UnsupportedSpaceError, match=r"start=1.*encoded as a Dict"):
        small("DQN", Toy(spaces.Discrete(2, start=1)), **setting)


def test_spaces_that_need_a_bound_or_a_wrapper():
    for space in spaces.Sequence(box(1)), spaces.Graph(box(1), None):
        with pytest.raises(
            sf.UnsupportedSpaceError, match=r"observation_space\[1\] can hold .*AdaptEnv\(env, max_length="
        ):
            small("PPO", Toy(spaces.Tuple([box(1), space])))
    with pytest.raises(sf.UnsupportedSpaceError, match=r"observation_space\[1\] is a .*Wrapper"):
        small("PPO", Toy(spaces.Tuple([box(1), gym.Space()])))


@pytest.mark.parametrize("name", ALL)
def test_a_diverging_loss_leaves_the_weights_alone(name):
    model = small(name, Toy(None, plain_actions(name), reward=lambda *_: 3e38))
    if name in ("DQN", "QRDQN", "TQC"):  # their Huber loss has finite gradients for any finite reward
        next(model.policy.parameters()).register_hook(lambda grad: grad * np.nan)
    with pytest.raises(sf.DivergenceError, match=r"step \d+"), np.errstate(all="ignore"):
        model.learn(16)
    assert np.isfinite(weights(model)).all()


@pytest.mark.parametrize(
    ("value", "ends"),
    [(None, 0), ([], 0), ("", 0), ({}, 0), (np.zeros(0), 0), ([False], 0), (2, 1), (0.3, 1), (["wall", "car"], 1)],
)
@pytest.mark.parametrize("position", [2, 3])
def test_end_flags_count_by_their_truth(position, value, ends):
    buffer = small("DQN", Faulty(position, value)).learn(4).replay_buffer
    assert (buffer.dones[2, 0], buffer.timeouts[2, 0]) == (ends, ends * (position == 3))


@pytest.mark.parametrize("vectorise", [sf.DummyVecEnv, forked])
@pytest.mark.parametrize("info", [defaultdict(int), Counter(), UserDict()])
def test_an_info_keeps_its_class(vectorise, info):
    venv = vectorise([lambda: Monitor(Faulty(4, info))])
    venv.reset()
    assert [type(venv.step([0])[3][0]) for _ in range(3)] == [dict, dict, type(info)]
    venv.close()


def test_a_reset_without_a_signature():
    class Builtin:
        """As a function from a C extension is: it belongs to no module, and shows no arguments."""

        __module__ = None

        def __init__(self, function):
            self._function = function

        @property
        def __signature__(self):
            raise ValueError("no signature found")

        def __call__(self, **kwargs):
            return self._function(**kwargs)

    env = Toy()
    env.reset = Builtin(env.reset)
    assert small("DQN", env).learn(8).replay_buffer.dones.sum() == 1


@pytest.mark.parametrize("position", [0, 1, 2])
def test_a_fault_in_a_well_shaped_array_names_its_env_and_step(position):
    class Sound(Toy):
        pass

    makers = [Sound] * 3
    makers[position] = partial(Faulty, 0, np.float32([0, 0, np.nan]))
    with pytest.raises(sf.EnvContractError, match=r"Faulty\.step\(\) returned .* NaN at index \[2\].* step 3 of"):
        small("PPO", sf.DummyVecEnv(makers)).learn(16)


@pytest.mark.parametrize("info", [[], 0, object()], ids=["list", "number", "object"])
@pytest.mark.parametrize(
    "space", [box(2), spaces.Discrete(3), spaces.Dict(a=box(2)), spaces.Tuple([box(1)] * 3)], ids=str
)
def test_the_info_of_a_reset_may_be_anything(space, info):
    class Careless(Toy):
        def reset(self, **kwargs):
            return super().reset(**kwargs)[0], info

    np.testing.assert_equal(*(sf.AdaptEnv(make(space)).reset(seed=0) for make in (Careless, Toy)))


def test_an_unsupported_action_space_is_named_with_several_envs_too():
    with pytest.raises(sf.UnsupportedSpaceError, match="action_space is a Space"):
        small("PPO", sf.make_vec_env(lambda: Toy(box(1), spaces.Space()), 2))
