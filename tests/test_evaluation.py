"""The evaluation helpers: masks, statistics, and evaluating on the training env."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import Toy, small, weights
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor, VecNormalize

import sb3_shapefix as sf
from sb3_shapefix.repros.scenario import OURS, UPSTREAM
from sb3_shapefix.repros.toys import box

pytestmark = pytest.mark.filterwarnings("ignore:Evaluation environment is not wrapped")


class Masked(Toy):
    """Two choices are legal at each step. The reward is the speed, so a return shows whether the state was kept."""

    def __init__(self):
        actions = spaces.Dict(pick=spaces.Discrete(5), speed=box(1))
        super().__init__(box(1), actions, reward=self.pay, observe=lambda step: np.float32([np.sin(step)]))

    def action_masks(self):
        return {"pick": (np.arange(5) - self.t) % 5 < 2}

    def pay(self, _, action):
        assert self.action_masks()["pick"][action["pick"]]
        return 100 * float(action["speed"][0])


def counter(length=7):
    """Shows 100 plus the step number, and pays the action."""
    return Toy(box(1, low=0, high=200), box(1), length, lambda _, action: 9 + float(action[0]), lambda t: [100.0 + t])


def play(agent, env):
    observation, total, done = env.reset()[0], 0, False
    agent.reset()
    while not done:
        observation, reward, _, done, _ = env.step(agent.act(observation, *[env.action_masks()][: type(env) is Masked]))
        total += reward
    return total


def logged_by(callback_class, model, env):
    callback = callback_class(env, eval_freq=1, n_eval_episodes=2, verbose=0)
    model.learn(0, callback)
    callback.on_step()
    assert callback.model is model
    return callback.last_mean_reward


@pytest.mark.parametrize("name", ["MaskablePPO", "MaskableRecurrentPPO"])
def test_every_helper_uses_masks_and_state(name):
    model = small(name, Masked())
    expected = pytest.approx(play(sf.Agent(model), Masked()), abs=1e-4)
    vector_env = gym.vector.SyncVectorEnv([Masked] * 2)
    for env in (Masked(), sf.make_vec_env(Masked, 2), vector_env):
        assert sf.evaluate_policy(model, env, 4)[0] == expected
        assert sf.evaluate_maskable_policy(model, env, 4)[0] == expected
        assert logged_by(sf.EvalCallback, model, env) == expected
        assert logged_by(sf.MaskableEvalCallback, model, env) == expected


def test_masks_can_be_switched_off():
    model = small("MaskablePPO", Masked())
    with pytest.raises(AssertionError):
        sf.evaluate_maskable_policy(model, Masked(), use_masking=False)
    with pytest.raises(AssertionError):
        logged_by(partial(sf.MaskableEvalCallback, use_masking=False), model, Masked())


def stacked(venv):
    return VecNormalize(VecFrameStack(venv, 2))


@pytest.mark.parametrize("wrap", [lambda venv: venv, stacked, VecNormalize, lambda venv: VecMonitor(stacked(venv))])
@pytest.mark.filterwarnings("error:Training and eval env", "ignore:The environment is already wrapped")
def test_a_reloaded_best_model_scores_what_was_logged(wrap, tmp_path):
    def make():
        return wrap(sf.make_vec_env(counter))

    callback = sf.EvalCallback(make(), eval_freq=8, n_eval_episodes=2, best_model_save_path=tmp_path, verbose=0)
    small("SAC", stacked(sf.make_vec_env(counter))).learn(24, callback)
    logged, path = pytest.approx(callback.best_mean_reward, abs=1e-4), tmp_path / "best_model"
    assert play(sf.Agent.load(path), counter()) == logged
    for env in (counter(), make()):
        assert sf.evaluate_policy(sf.SAC.load(path), env, 2)[0] == logged
    resumed = sf.SAC.load(path, make())
    assert sf.evaluate_policy(resumed, resumed.get_env(), 2)[0] == logged
    assert resumed.get_vec_normalize_env().training and resumed.get_vec_normalize_env().norm_reward


def test_an_eval_env_follows_the_model_unless_it_has_statistics_of_its_own():
    venv, fresh, own = (VecNormalize(sf.make_vec_env(counter)) for _ in range(3))
    own.obs_rms.mean[:], own.training = 50, False
    model = small("PPO", venv)
    for _ in range(2):
        model.learn(8)
        sf.evaluate_policy(model, fresh, 1), sf.evaluate_policy(model, own, 1)
        assert fresh.obs_rms.mean == venv.obs_rms.mean and own.obs_rms.mean == 50


def test_a_raw_eval_env_gets_the_models_max_length():
    def lists():
        return Toy(spaces.Sequence(box(1)), observe=lambda step: (np.zeros(1, np.float32),) * step, reward=lambda *_: 1)

    model = small("PPO", VecNormalize(sf.make_vec_env(lambda: sf.AdaptEnv(lists(), max_length=5)))).learn(8)
    assert sf.evaluate_policy(model, lists(), 1)[0] == logged_by(sf.EvalCallback, model, lists()) == 5


class Evaluating(BaseCallback):
    """A user's own callback, which evaluates on the training env."""

    def __init__(self, when):
        super().__init__()
        self.when = when

    def evaluate(self, when):
        if when == self.when:
            sf.evaluate_policy(self.model, self.training_env, 1)

    def _on_step(self):
        if self.n_calls % 3 == 0:
            self.evaluate("step")
        return True

    def _on_rollout_start(self):
        self.evaluate("rollout start")

    def _on_rollout_end(self):
        self.evaluate("rollout end")


def train_and_evaluate(model, env, when):
    if when == "between calls":
        for _ in range(4):
            sf.evaluate_policy(model.learn(8, reset_num_timesteps=False), env, 1)
    else:
        callback = sf.EvalCallback(env, eval_freq=3, n_eval_episodes=1, verbose=0)
        model.learn(32, callback if when == "EvalCallback" else Evaluating(when))


WHEN = ["EvalCallback", "step", "rollout start", "rollout end", "between calls"]


@pytest.mark.parametrize(("library", "when"), [(UPSTREAM, "EvalCallback"), *((OURS, when) for when in WHEN)])
@pytest.mark.parametrize("wrap", [lambda venv: VecFrameStack(venv, 2), stacked])
def test_off_policy_transitions_stay_possible(library, when, wrap):
    venv = wrap(sf.make_vec_env(counter, 2))
    model = small("SAC", venv, library=library, learning_starts=99)
    train_and_evaluate(model, venv, when)
    buffer = model.replay_buffer
    before, after = buffer.observations[:16], buffer.next_observations[:16]
    assert buffer.pos == 16
    np.testing.assert_allclose(after, before[..., 1:] + [0, 1], atol=1e-3)
    np.testing.assert_allclose(buffer.rewards[:16], 9 + buffer.actions[:16, :, 0], atol=1e-5)
    assert (buffer.dones <= buffer.timeouts).all(), "no end is a termination"
    assert (buffer.timeouts[:15] == (before[1:, :, 1] == 100)).all(), "n-step returns stop at every reset"


@pytest.mark.parametrize("name", ["PPO", "RecurrentPPO", "A2C"])
@pytest.mark.parametrize("when", WHEN)
def test_on_policy_rollouts_follow_the_env(name, when):
    env, seen = counter(), []
    env.score = lambda observation, _: observation[0]
    model = small(name, env, gamma=1.0)

    def train():  # the reward tells what the env really showed
        buffer = model.rollout_buffer
        seen.append(np.hstack([buffer.observations[:, 0], buffer.rewards, buffer.episode_starts, buffer.values]))

    model.train = train
    train_and_evaluate(model, env, when)
    observations, rewards, starts, values = np.vstack(seen).T
    assert (starts == (observations == 100)).all() and starts.sum() >= 5
    going_on = np.append(starts[1:] == 0, False)
    np.testing.assert_equal(rewards[going_on], observations[going_on])
    if when in ("EvalCallback", "step") and name != "RecurrentPPO":  # the cut is bootstrapped from where it led
        value = model.policy.predict_values(model.policy.obs_to_tensor(np.float32([103]))[0]).item()
        assert rewards[2] == pytest.approx(102 + value) and values[2]


def test_ars_scores_its_candidates_undisturbed():
    env = counter()
    callback = sf.EvalCallback(env, eval_freq=10, n_eval_episodes=1, verbose=0)
    evaluated, alone = small("ARS", env).learn(50, callback), small("ARS", counter()).learn(50)
    np.testing.assert_equal(weights(evaluated), weights(alone))
    assert callback.last_mean_reward > 0 and callback.n_calls == alone.num_timesteps


def test_hindsight_episodes_end_at_an_evaluation():
    env = BitFlippingEnv(8, max_steps=8)
    model = small("DQN", env, replay_buffer_class=sf.HerReplayBuffer, learning_starts=99)
    model.learn(32, sf.EvalCallback(env, eval_freq=3, n_eval_episodes=1, verbose=0))
    batch = model.replay_buffer.sample(500)
    now, then, goal = (
        part.numpy()
        for part in (
            batch.observations["achieved_goal"],
            batch.next_observations["achieved_goal"],
            batch.observations["desired_goal"],
        )
    )
    assert ((now != then).sum(axis=1) == 1).all(), "each step flips one bit"
    relabelled = (goal != 1).any(axis=1)
    assert relabelled.any() and ((now != goal).sum(axis=1)[relabelled] <= 3).all(), "no goal is from after a reset"
