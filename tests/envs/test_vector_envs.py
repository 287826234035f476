"""Gymnasium's vector envs, in each autoreset mode, against a single env that replays each stored step."""

import copy
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import small, weights
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize

import sb3_shapefix as sf
from sb3_shapefix.envs.make import as_vec_env
from sb3_shapefix.repros.toys import Toy, box

HAS_MODES = hasattr(gym.vector, "AutoresetMode")
MODES = ["NextStep", "SameStep", "Disabled"] if HAS_MODES else [None]
needs_modes = pytest.mark.skipif(not HAS_MODES, reason="Gymnasium has had autoreset modes since 1.1")
LIMIT = 4


class Walk(gym.Env):
    """Shows all of its state: the position and the step. It ends at a distance of 2, or after LIMIT steps."""

    observation_space, action_space = box(2, low=-9, high=9), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.float32([self.np_random.uniform(-1, 1), 0])
        return self.state, {"fresh": True}

    def step(self, action):
        self.state += np.float32([2 * action - 1, 1])
        position, step = self.state
        return self.state, float(position), bool(abs(position) > 2), bool(step == LIMIT), {"step": int(step)}


class Walks(gym.vector.VectorEnv):
    """The same, natively batched. Its state has the envs on the last axis, and it reuses all of its arrays."""

    def __init__(self, count, mode):
        self.num_envs, self.mode = count, mode
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode(mode)}
        self.single_observation_space, self.single_action_space = Walk.observation_space, Walk.action_space
        self.state, self.ended = np.zeros((2, count), np.float32), np.zeros(count, bool)
        self.rewards = np.zeros(count)

    def restart(self, which):
        self.state[0, which], self.state[1, which] = self.np_random.uniform(-1, 1, np.count_nonzero(which)), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.restart(options["reset_mask"] if options and self.mode == "Disabled" else np.ones(self.num_envs, bool))
        self.ended[:] = [False] * self.num_envs
        return self.state.T, {}

    def step(self, actions):
        self.state += np.float32([2 * actions - 1, np.ones(self.num_envs)])
        self.rewards[:] = self.state[0]
        if self.mode == "NextStep":
            self.restart(self.ended)
            self.rewards[self.ended] = 0
        terminated, truncated = abs(self.state[0]) > 2, self.state[1] == LIMIT
        self.ended[:] = (terminated | truncated).tolist()
        infos = {"step": self.state[1]}
        if self.mode == "SameStep":
            ended = terminated | truncated
            infos = {"step": self.state[1].copy(), "final_obs": self.state.T.copy(), "_final_obs": ended}
            self.restart(ended)
        return self.state.T, self.rewards, terminated, truncated, infos


def make_vector(kind, mode, make=Walk, count=3, **kwargs):
    if kind == "batched":
        return Walks(count, mode) if HAS_MODES else pytest.skip("needs autoreset modes")
    kwargs |= {"autoreset_mode": mode} if mode else {}
    if kind == "async":
        return gym.vector.AsyncVectorEnv([make] * count, context="fork", **kwargs)
    return gym.vector.SyncVectorEnv([make] * count, copy=False, **kwargs)


def assert_replays(vector_env):
    infos = []
    model = small("DQN", vector_env, learning_starts=1000, buffer_size=1000)
    model.learn(32 * model.n_envs, lambda local, _: infos.append(local["infos"]) or True)
    buffer, env, episodes = model.replay_buffer, Walk(), []
    for column in range(model.n_envs):
        done, total = True, 0
        for row in range(32):
            observation, info = buffer.observations[row, column], infos[row][column]
            assert observation[1] == 0 if done else (observation == env.state).all()
            env.state = observation.copy()
            after, reward, terminated, truncated, _ = env.step(buffer.actions[row, column, 0])
            done, total = terminated or truncated, (0 if done else total) + reward
            np.testing.assert_array_equal(buffer.next_observations[row, column], after)
            stored = [column_of[row, column] for column_of in (buffer.rewards, buffer.dones, buffer.timeouts)]
            assert stored == [reward, done, truncated and not terminated]
            assert (info["step"], "episode" in info, "fresh" in info) == (after[1], done, False)
            if done:
                assert (info["episode"]["r"], info["episode"]["l"]) == (pytest.approx(total, abs=1e-5), after[1])
                episodes.append(terminated)
    assert set(episodes) == {False, True}
    assert len(model.ep_info_buffer) == len(episodes)
    model.env.close()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["sync", "async", "batched"])
def test_samples_agree_with_a_replayed_env(kind, mode):
    assert_replays(make_vector(kind, mode))


@needs_modes
@pytest.mark.parametrize("count", [1, 2])
def test_a_batch_of_one_and_a_square_state(count):
    assert_replays(Walks(count, "NextStep"))


@needs_modes
@pytest.mark.parametrize("kind", ["sync", "batched"])
@pytest.mark.parametrize("wrapper", ["RecordEpisodeStatistics", "DictInfoToList"])
def test_vector_wrappers(kind, wrapper):
    assert_replays(getattr(gym.wrappers.vector, wrapper)(make_vector(kind, "NextStep")))


@needs_modes
@pytest.mark.parametrize("mode", MODES)
def test_episode_statistics_below_a_reward_wrapper_have_the_last_word(mode):
    recorded = gym.wrappers.vector.RecordEpisodeStatistics(make_vector("sync", mode))
    model = small("PPO", gym.wrappers.vector.TransformReward(recorded, lambda rewards: 0 * rewards)).learn(24)
    assert [episode["r"] for episode in model.ep_info_buffer] == list(recorded.return_queue)


@needs_modes
def test_a_wrapper_may_add_noise():
    rng = np.random.default_rng(0)
    noisy = gym.wrappers.vector.TransformObservation(
        make_vector("sync", "NextStep"), lambda batch: batch + [1, 0] * rng.normal(size=batch.shape)
    )
    buffer = small("DQN", noisy, learning_starts=99).learn(48).replay_buffer
    steps, dones = buffer.observations[:16, :, 1], buffer.dones[:16]
    np.testing.assert_array_equal(steps[1:], (steps[:-1] + 1) * (1 - dones[:-1]))


@needs_modes
def test_the_mode_survives_metadata_that_vector_envs_share():
    """Some versions of Gymnasium write the mode into the metadata of the envs' class."""
    vector_env = make_vector("sync", "NextStep")
    vector_env.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    assert_replays(vector_env)


@pytest.mark.parametrize("adapt", [False, True])
def test_text_from_worker_processes(adapt):
    def make():
        env = Toy(spaces.Text(1, charset="abc"), observe=lambda step: "abc"[step % 3])
        return sf.AdaptEnv(env) if adapt else env

    venv = as_vec_env(make_vector("async", "SameStep" if HAS_MODES else None, make, 1, shared_memory=adapt))
    venv.reset()
    assert [venv.step(np.zeros(1, int))[0][":tokens"].item() for _ in range(3)] == [2, 3, 1]
    venv.close()


@needs_modes
def test_state_in_lists_and_nested_objects_and_a_counter_that_nothing_reads():
    class Counting(gym.vector.VectorWrapper):
        calls = 0

        def step(self, actions):
            self.calls += 1
            return self.env.step(actions)

    env = Walks(3, "NextStep")
    env.ended = [False] * 3
    assert_replays(Counting(env))


@pytest.mark.parametrize("mode", MODES)
def test_ppo_learns_what_it_learns_on_a_dummy_vec_env(mode):
    """Which includes the value of the last observation at each time limit."""
    models = [small("PPO", env).learn(48) for env in (make_vector("sync", mode), sf.make_vec_env(Walk, 3))]
    np.testing.assert_array_equal(*map(weights, models))


@needs_modes
@pytest.mark.parametrize("count", [4, 64])
def test_batched_cartpole_agrees_with_the_single_env(count):
    vector_env, env = gym.make_vec("CartPole-v1", count, max_episode_steps=15), gym.make("CartPole-v1").unwrapped
    untouched = copy.deepcopy(vector_env.np_random.bit_generator.state)
    venv, rng = as_vec_env(vector_env), np.random.default_rng(0)
    assert vector_env.state is None and vector_env.np_random.bit_generator.state == untouched
    venv.seed(0)
    before, steps, timeouts = venv.reset(), np.zeros(count), set()
    for _ in range(50):
        actions = rng.integers(2, size=count)
        after, rewards, dones, infos = venv.step(actions)
        steps += 1
        for index, info in enumerate(infos):
            env.state, env.steps_beyond_terminated = before[index].astype(float), None
            expected, reward, terminated, *_ = env.step(actions[index])
            np.testing.assert_allclose(info.get("terminal_observation", after[index]), expected, atol=1e-6)
            assert (rewards[index], dones[index]) == (reward, terminated or steps[index] == 15)
            if dones[index]:
                assert abs(after[index]).max() <= 0.05 and info["TimeLimit.truncated"] != terminated
                assert info["episode"]["r"] == info["episode"]["l"] == steps[index]
                timeouts.add(not terminated)
        before, steps[dones] = after, 0
    assert timeouts == {False, True}


@needs_modes
def test_masks_of_a_batched_env_hold_in_the_extra_step_too():
    class Masked(Walks):
        def action_masks(self):
            return np.stack([self.state[1] != 1, self.state[1] != 2], axis=1)

        def step(self, actions):
            assert self.action_masks()[range(3), actions].all()
            return super().step(actions)

    assert len(small("MaskablePPO", Masked(3, "NextStep")).learn(48).ep_info_buffer) >= 12


@pytest.mark.parametrize("mode", MODES)
def test_nested_spaces(mode):
    observations = spaces.Dict(arm=spaces.Tuple([box(2), spaces.Discrete(3, start=1)]))
    make = partial(Toy, observations, spaces.Tuple([box(1), spaces.Dict(a=spaces.Discrete(2, start=5))]))
    models = [small("PPO", env).learn(48) for env in (make_vector("sync", mode, make), sf.make_vec_env(make, 3))]
    np.testing.assert_array_equal(*map(weights, models))
    assert models[0].native_observation_space == observations


def test_a_monitor_in_the_envs_has_the_last_word():
    vector_env = gym.vector.SyncVectorEnv([lambda: gym.wrappers.TransformReward(Monitor(Toy()), lambda _: 1.0)])
    assert [episode["r"] for episode in small("PPO", vector_env).learn(16).ep_info_buffer] == [0] * 3


@needs_modes
def test_a_counter_of_levels_that_all_envs_share():
    class Levels(Walks):
        level = 0

        def restart(self, which):
            for index in np.flatnonzero(which):
                self.state[:, index], self.level = (self.level / 1000, 0), self.level + 1

    buffer = small("DQN", Levels(3, "NextStep"), learning_starts=99).learn(60).replay_buffer
    starts = [round(1000 * position) for position, step in buffer.observations[:20].reshape(-1, 2) if step == 0]
    assert starts == list(range(len(starts))) and len(starts) >= 15


def hidden_flags():
    class Remembering(Walks):
        waiting = frozenset()

        def step(self, actions):
            self.ended[:] = [index in self.waiting for index in range(3)]
            result = super().step(actions)
            self.waiting = frozenset(np.flatnonzero(self.ended))
            return result

    return Remembering(3, "NextStep")


def hidden_clock():
    class Clocked(Walks):
        clock = 0

        def step(self, actions):
            self.clock += 1
            observations, rewards, terminated, truncated, infos = super().step(actions)
            return observations, rewards + (self.clock > 300), terminated, truncated, infos

    return Clocked(3, "NextStep")


def with_attributes(mode, **attributes):
    env = Walks(3, mode)
    vars(env).update(attributes)
    return env


@needs_modes
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (hidden_flags, "some of its state is not in arrays"),
        (hidden_clock, "some of its state is not in arrays"),
        (lambda: with_attributes("NextStep", lock=threading.Lock()), "trying that on a copy raised TypeError"),
        (lambda: with_attributes("SameStep", metadata={}), "does not say when it resets"),
        (lambda: gym.wrappers.vector.NormalizeObservation(make_vector("sync", "NextStep")), "Use VecNormalize"),
        (lambda: gym.wrappers.vector.NormalizeObservation(Walks(3, "NextStep")), "Use VecNormalize"),
        (lambda: gym.wrappers.vector.NormalizeReward(gym.make_vec("CartPole-v1", 4)), "Use VecNormalize"),
        (lambda: VecNormalize(gym.make_vec("CartPole-v1", 2)), r"VecNormalize\(sb3_shapefix.as_vec_env"),
        (lambda: make_vector("async", "SameStep", partial(Toy, spaces.Text(2)), 1), "is a Text.*AdaptEnv"),
        (lambda: make_vector("async", "NextStep", partial(Toy, spaces.Tuple([spaces.OneOf([box(1)])])), 1), "OneOf"),
        (lambda: make_vector("async", "NextStep", count=1, shared_memory=False), "autoreset_mode='SameStep'"),
    ],
)
def test_what_cannot_be_served_exactly_is_refused_at_construction(make, message):
    env = make()
    with pytest.raises(sf.UnsupportedSpaceError, match=message):
        small("PPO", env)
    env.close()


@pytest.mark.skipif(not gym.__version__.startswith("0."), reason="later wrappers of single envs take no vector env")
@pytest.mark.parametrize("wrapper", ["NormalizeObservation", "FlattenObservation"])
def test_a_wrapper_that_misses_the_last_observation_is_refused(wrapper):
    with pytest.raises(sf.UnsupportedSpaceError, match="last observation"):
        small("PPO", getattr(gym.wrappers, wrapper)(make_vector("sync", None)))


@needs_modes
def test_an_env_that_breaks_its_declared_mode_is_named():
    ignores_the_mask = with_attributes("NextStep", metadata={"autoreset_mode": "Disabled"})
    with pytest.raises(sf.EnvContractError, match="changed the observations of envs outside the mask"):
        small("PPO", ignores_the_mask).learn(96)
    with pytest.raises(sf.EnvContractError, match=r"gave no info\['final_obs'\]"):
        small("PPO", with_attributes("NextStep", metadata={"autoreset_mode": "SameStep"})).learn(96)


@pytest.mark.parametrize("kind", ["sync", "batched"])
def test_a_vector_env_is_taken_wherever_an_env_is(kind, tmp_path):
    make = partial(make_vector, kind, MODES[0])
    callback = sf.EvalCallback(make(), eval_freq=8, n_eval_episodes=3, verbose=0)
    small("PPO", make()).learn(24, callback).save(tmp_path / "model")
    assert np.isfinite(callback.last_mean_reward)
    model = sf.PPO.load(tmp_path / "model", make())
    model.set_env(make())
    lengths = sf.evaluate_policy(model.learn(24), make(), 6, return_episode_rewards=True)[1]
    assert len(lengths) == 6 and set(lengths) <= set(range(2, LIMIT + 1))
    normalized = small("PPO", VecNormalize(as_vec_env(make()))).learn(24).get_vec_normalize_env()
    assert normalized.obs_rms.count == pytest.approx(3 + 24, abs=0.01)


@needs_modes
def test_seeds_options_and_frames():
    venv = as_vec_env(gym.make_vec("CartPole-v1", 2))
    venv.set_options({"low": 0.01, "high": 0.01})
    assert (venv.reset() == np.float32(0.01)).all()
    assert len({(venv.seed(seed), venv.reset())[1][1, 0] for seed in (1, np.int64(1), 2)}) == 2
    venv.set_options([{"low": 0}, {}])
    with pytest.raises(sf.InputError, match="takes one dict"):
        venv.reset()
    with pytest.raises(sf.InputError, match="share their attributes"):
        venv.set_attr("gravity", 1, indices=0)

    class Drawn(Walk):
        render_mode = "rgb_array"

        def render(self):
            return np.zeros((4, 5, 3), np.uint8)

    assert as_vec_env(make_vector("sync", "NextStep", Drawn, 4)).render().shape == (8, 10, 3)
