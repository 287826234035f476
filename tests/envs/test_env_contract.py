"""Mistakes in envs and calls, as a user meets them."""

import os
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import ALL, Toy, plain_actions, small, weights
from stable_baselines3.common import env_util, vec_env
from stable_baselines3.common.monitor import Monitor

import sb3_shapefix as sf
from sb3_shapefix.repros.toys import OldApi, box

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
    (2, 0.3, "0.3 as terminated"),
    (3, {}, "as truncated"),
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


def test_any_worker_exception_arrives():
    class Awkward(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} {second}")

    class Unreadable:
        def __reduce__(self):
            return int, ("x",)

    class Failing(Toy):
        def fail(self):
            raise Awkward("no", "fuel")

        def unreadable(self):
            return Unreadable()

    venv = forked([Failing, Failing])
    with pytest.raises(RuntimeError, match="Awkward: no fuel"):
        venv.env_method("fail")
    with pytest.raises(ValueError, match="invalid literal"):
        venv.env_method("unreadable")
    with pytest.raises(AttributeError, match="missing"):
        venv.get_attr("missing")
    venv.reset()
    with pytest.raises(sf.InputError, match="no step to wait for"):
        venv.step_wait()
    venv.step_async(np.array([0, 7]))
    venv.close()
    assert [process.exitcode for process in venv.processes] == [0, 0]


def test_a_failed_start_and_a_dead_worker_do_not_hang():
    with pytest.raises(sf.UnsupportedSpaceError, match="is a Text"):
        forked([Toy, partial(Toy, spaces.Text(3))])
    venv = forked([Toy, partial(Toy, observe=lambda step: os._exit(1))])
    with pytest.raises(EOFError, match="exited or crashed"):
        venv.reset()
    venv.close()
    assert not any(process.is_alive() for process in venv.processes)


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


@pytest.mark.parametrize("value", [np.array([2.5]), [2.5], np.array(2.5), th.tensor(2.5), np.float16(2.5)])
def test_rewards_with_one_reading_are_repaired(value):
    assert small("DQN", Faulty(1, value)).learn(4).replay_buffer.rewards[2] == 2.5


@pytest.mark.parametrize(
    "wrap",
    [
        lambda make: make(),
        lambda make: Monitor(make()),
        lambda make: gym.wrappers.TimeLimit(make(), 99),
        sf.make_vec_env,
        lambda make: sf.make_vec_env(make, vec_env_cls=forked),
    ],
)
def test_old_api(wrap):
    class Ending(OldApi):
        def step(self, action):
            observation, reward, done, info = super().step(action)
            return (observation, reward, True, {}) if len(self.actions) == 7 else (observation, reward, done, info)

    buffer = small("DQN", wrap(Ending)).learn(8).replay_buffer
    assert buffer.dones[:8, 0].tolist() == [0, 0, 0, 0, 1, 0, 1, 0]
    assert buffer.timeouts[:8, 0].tolist() == [0, 0, 0, 0, 1, 0, 0, 0]


def test_half_of_the_old_api_under_wrappers():
    class Half(Toy):
        def reset(self, **kwargs):
            return super().reset(**kwargs)[0]

        def step(self, action):
            return *super().step(action)[:3], {}

    class Tenfold(gym.ObservationWrapper):
        def observation(self, observation):
            return 10 * observation

    class Unpacking(gym.Wrapper):
        def step(self, action):
            observation, reward, terminated, truncated, info = self.env.step(action)
            return observation, reward, terminated, truncated, info

    env = gym.wrappers.TimeLimit(Tenfold(half := Half(box(2), observe=lambda step: np.array([1, 9]))), 3)
    assert (small("DQN", env).learn(8).replay_buffer.observations[:8] == [10, 90]).all()
    assert env.env.env is half
    with pytest.raises(sf.EnvContractError, match=r"Half\.step\(\) returned four values, but a wrapper"):
        small("PPO", Unpacking(Half())).learn(8)


def test_a_wrapper_may_mend_what_would_be_refused():
    vector_rewards = gym.wrappers.TransformReward(Toy(reward=lambda *_: np.ones(3)), np.sum)
    assert small("DQN", vector_rewards).learn(4).replay_buffer.rewards[0] == 3


def test_a_forgotten_frame_stack_is_not_read_as_one_observation():
    model = small("PPO", vec_env.VecFrameStack(sf.make_vec_env(Toy, 4), 4))
    with pytest.raises(sf.InputError, match=r"shape \(4, 3\).*VecFrameStack"):
        sf.evaluate_policy(model, sf.make_vec_env(Toy, 4))


def test_a_bare_policy_with_translated_actions_is_not_evaluated():
    env = Toy(None, box(1, low=0, high=100, dtype=np.int64))
    with pytest.raises(sf.InputError, match="Pass the model"):
        sf.evaluate_policy(small("SAC", env).policy, env)
    assert sf.evaluate_policy(small("PPO", Toy()).policy, Toy()) == (0, 0)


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


@pytest.mark.parametrize("setting", [{"n_steps": 3}, {"optimize_memory_usage": True}])
def test_buffer_options_that_a_dict_lacks(setting):
    with pytest.raises(sf.UnsupportedSpaceError, match=r"start=1.*encoded as a Dict"):
        small("DQN", Toy(spaces.Discrete(2, start=1)), **setting)


def test_a_users_wrappers_around_the_old_api_are_left_to_work():
    class OldWrapper(gym.Wrapper):
        def step(self, action):
            observation, reward, done, info = self.env.step(action)
            return observation, reward + 1, done, info

    class Bridge(gym.Wrapper):
        def reset(self, seed=None, options=None):
            return self.env.reset(), {}

        def step(self, action):
            observation, reward, done, info = self.env.step(action)
            return observation, reward + 1, False, done, info

    for wrapper in OldWrapper, Bridge:
        assert (small("DQN", wrapper(OldApi())).learn(8).replay_buffer.rewards[:8] == 1).all()


def test_the_old_api_is_seeded():
    class Noisy(OldApi):
        def _next(self):
            return self.np_random.random(3)

    assert len({sf.make_vec_env(Noisy, seed=seed).reset()[0, 0] for seed in (1, 1, 2)}) == 2


@pytest.mark.parametrize("info", [None, "", {}])
def test_any_info_that_upstream_ignores_in_reset(info):
    class Terse(Toy):
        def reset(self, **kwargs):
            return super().reset(**kwargs)[0], info

    for space in box(2), box(), spaces.Discrete(2), spaces.Dict(a=box(1)), spaces.Tuple([box(1), box(1)]):
        env = sf.AdaptEnv(Terse(space))
        assert env.observation_space.contains(env.reset()[0])


def test_vector_envs_and_open_ended_spaces():
    with pytest.raises(sf.UnsupportedSpaceError, match="make_vec_env"):
        small("PPO", gym.vector.SyncVectorEnv([Toy]))
    open_ended = [spaces.Sequence(box(1)), spaces.Graph(box(1), None), gym.Space()]
    if hasattr(spaces, "OneOf"):
        open_ended.append(spaces.OneOf([box(1)]))
    for space in open_ended:
        with pytest.raises(sf.UnsupportedSpaceError, match=r"observation_space\[1\] is a .*ObservationWrapper"):
            small("PPO", Toy(spaces.Tuple([box(1), space])))


@pytest.mark.parametrize("name", ALL)
def test_a_diverging_loss_leaves_the_weights_alone(name):
    model = small(name, Toy(None, plain_actions(name), reward=lambda *_: 3e38))
    if name in ("DQN", "QRDQN"):  # their Huber loss has finite gradients for any finite reward
        next(model.policy.parameters()).register_hook(lambda grad: grad * np.nan)
    with pytest.raises(sf.DivergenceError, match=r"step \d+"), np.errstate(all="ignore"):
        model.learn(16)
    assert np.isfinite(weights(model)).all()


@pytest.mark.parametrize("name", ALL)
def test_predict(name):
    env = Toy(spaces.Dict(a=box(2, 3), b=spaces.Discrete(3)), plain_actions(name))
    predict = partial(small(name, env).predict, deterministic=True)
    observation, info = env.reset(seed=0)
    action = predict(observation)[0]
    for same in (observation, info), {"a": observation["a"].ravel().tolist(), "b": int(observation["b"])}:
        np.testing.assert_array_equal(predict(same)[0], action)
    np.testing.assert_allclose(predict([observation, observation])[0], [action, action], atol=1e-6)
    for bad, message in [
        (env.step(action), "whole result of step"),
        (None, "None as observation"),
        ({"a": observation["a"]}, r"observation\['b'\] is missing"),
        ({**observation, "a": observation["a"].T}, r"observation\['a'\] with shape \(3, 2\)"),
        ({**observation, "a": observation["a"] * np.nan}, r"observation\['a'\] with NaN"),
        ({**observation, "b": 3}, "allows 0 to 2"),
        ({"a": np.zeros((4, 2, 3)), "b": np.zeros(3)}, r"observation\['b'\] with shape \(3,\), but a batch of 4"),
    ]:
        with pytest.raises(sf.InputError, match=rf"^predict\(\) got .*{message}"):
            predict(bad)


@pytest.mark.parametrize(
    ("declared", "given", "batch_shape"),
    [
        ((1, 6), (6,), ()),
        ((1, 6), (4, 6), (4,)),
        ((6,), (2, 3), ()),
        ((6,), (1, 6), (1,)),
        ((2, 3), (4, 6), (4,)),
        ((6,), (4, 2, 3), (4,)),
    ],
)
def test_predict_tells_a_batch_from_a_repair(declared, given, batch_shape):
    assert small("PPO", Toy(box(*declared))).predict(np.zeros(given))[0].shape == batch_shape


def test_predict_never_guesses_at_a_batch():
    with pytest.raises(sf.InputError, match=r"shape \(5,\), but"):
        small("PPO", Toy(box(1))).predict(np.zeros(5))
    predict = partial(small("PPO", Toy(spaces.Tuple([spaces.Discrete(3)] * 2), box(1))).predict, deterministic=True)
    singly = [predict((0, 1))[0], predict([2, 2])[0]]
    for batch in [(0, 1), (2, 2)], ([0, 2], [1, 2]):
        np.testing.assert_allclose(predict(batch)[0], singly, atol=1e-7)
    with pytest.raises(sf.InputError, match="rows could be envs or parts"):
        predict(np.array([[0, 1], [2, 2]]))


def test_predict_takes_fractions_only_from_vec_normalize():
    make = partial(sf.make_vec_env, partial(Toy, box(1, dtype=np.int64)))
    with pytest.raises(sf.InputError, match="cannot hold that"):
        small("PPO", make()).predict([0.5])
    model = small("PPO", vec_env.VecNormalize(make()))
    seen = []
    model.policy.features_extractor.register_forward_hook(lambda _, inputs, output: seen.append(output.item()))
    model.predict([0.5])
    assert seen == [0.5]


def test_predict_keeps_a_tuple_that_looks_like_a_reset_pair():
    env = Toy(spaces.Tuple([box(2), spaces.Dict(a=box(1))]), box(1))
    predict = partial(small("PPO", env).predict, deterministic=True)
    observation, info = env.reset(seed=0)
    assert predict(observation)[0] == predict((observation, info))[0] != predict((observation[0], {"a": [9]}))[0]
