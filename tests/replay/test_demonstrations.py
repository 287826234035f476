"""A demonstration is stored just as if training had met it."""

import dataclasses
import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import Toy, small
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecMonitor, VecNormalize

import sb3_shapefix as sf
from sb3_shapefix import Episode
from sb3_shapefix.envs.preprocessing import per_key
from sb3_shapefix.repros.toys import box


class Recorder(gym.Wrapper):
    """Every other episode terminates early."""

    def __init__(self, env):
        super().__init__(env)
        self.episodes = []

    def reset(self, **kwargs):
        observation, info = self.env.reset(**kwargs)
        self.episodes.append(Episode([observation], [], [], False, []))
        return observation, info

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        episode = self.episodes[-1]
        parts = episode.observations, episode.actions, episode.rewards, episode.infos
        for part, value in zip(parts, (observation, action, reward, info), strict=True):
            part.append(value)
        episode.terminated = terminated or (len(self.episodes) % 2 == 0 and len(episode.actions) == 3)
        return observation, reward, episode.terminated, truncated, info


class Transparent(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.venv.step_wait()


class CountingRewards(Transparent):
    """Adds the step number to each reward."""

    def reset(self):
        self.counts = np.zeros(self.num_envs)
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        rewards, self.counts = rewards + self.counts, (self.counts + 1) * ~dones
        return observations, rewards, dones, infos


def tables(buffer):
    found = {"actions": buffer.actions, "rewards": buffer.rewards, "dones": buffer.dones, "timeouts": buffer.timeouts}
    for name in "observations", "next_observations":
        found |= {(name, key): table for key, table in per_key(getattr(buffer, name)).items()}
    return {name: table[: buffer.size()] for name, table in found.items()}


NESTED = spaces.Dict(arm=spaces.Tuple([box(2), spaces.Discrete(50, start=3)]))
IMAGE = box(5, 6, 3, low=0, high=255, dtype=np.uint8)
CASES = {
    "scaled actions": ("SAC", box(2), box(2, low=-3, high=9), lambda venv: venv),
    "discrete": ("DQN", spaces.Discrete(5), spaces.Discrete(3, start=-1), VecMonitor),
    "nested": ("QRDQN", NESTED, spaces.Dict(a=spaces.Discrete(2), b=spaces.MultiBinary(2)), lambda venv: venv),
    "stack": ("TD3", NESTED, spaces.Dict(a=box(1, low=5, high=7)), lambda venv: VecNormalize(VecFrameStack(venv, 3))),
    "images": ("DQN", IMAGE, None, lambda venv: VecFrameStack(venv, 2)),
    "images under VecNormalize": ("DQN", IMAGE, None, lambda venv: VecNormalize(venv, norm_obs=False)),
    "own wrapper": ("DQN", box(2), None, lambda venv: VecFrameStack(CountingRewards(venv), 2)),
}


@pytest.mark.parametrize("case", CASES)
def test_stored_as_training_stores_it(case):
    name, observation_space, action_space, wrap = CASES[case]

    def make():
        env = Recorder(Toy(observation_space, action_space, reward=lambda *_: np.random.random()))
        return env, small(name, wrap(sf.DummyVecEnv([lambda: env])), learning_starts=99, train_freq=1)

    (env, trained), (unused, shown) = make(), make()
    expected = tables(trained.learn(13).replay_buffer)
    shown.add_demonstrations(episode for episode in env.episodes[:3])
    assert not unused.episodes
    for key, table in tables(shown.replay_buffer).items():
        np.testing.assert_allclose(table, expected[key], atol=1e-5, err_msg=str(key))


def counting(start, length, terminated=True):
    return Episode(np.arange(start, start + length + 1)[:, None], [1] * length, np.ones(length), terminated)


def clock():
    return Toy(box(1, high=999), length=50, observe=lambda t: np.float32([t]))


def test_several_envs_in_the_middle_of_their_episodes():
    model = small("DQN", VecFrameStack(sf.make_vec_env(clock, 3), 1), n_steps=9, gamma=1, train_freq=1).learn(6)
    model.add_demonstrations([counting(100, 4), counting(200, 2, terminated=False)])
    batch = model.learn(6, reset_num_timesteps=False).replay_buffer.sample(500)
    fields = batch.observations, batch.next_observations, batch.rewards, batch.dones
    found = set(map(tuple, np.hstack(fields).tolist()))
    own = {(0, 2, 0, 0), (1, 2, 0, 0), (2, 4, 0, 0), (3, 4, 0, 0)}
    assert found == own | {(100 + t, 104, 4 - t, 1) for t in range(4)} | {(200, 202, 2, 0), (201, 202, 1, 0)}


def test_an_integer_action_comes_back_from_the_buffer():
    model = small("SAC", Toy(box(1, high=999), box(1, low=0, high=10, dtype=np.int64)))
    model.add_demonstrations(dataclasses.replace(counting(0, 11), actions=np.arange(11)[:, None]))
    stored = model.policy.unscale_action(model.replay_buffer.actions[:11, 0])
    assert model.decode_action(stored).ravel().tolist() == list(range(11))


def test_a_dict_of_arrays():
    model = small("DQN", Toy(NESTED))
    model.add_demonstrations(Episode({"arm": (np.zeros((3, 2)), [3, 4, 52])}, [0, 1], [0.5, 2], True))
    assert model.replay_buffer.next_observations["arm/#1:onehot"][:2, 0].argmax(1).tolist() == [1, 49]


def test_a_list_of_varying_length():
    env = sf.AdaptEnv(Toy(spaces.Sequence(spaces.Discrete(20)), observe=lambda t: (1,) * (t % 3)), max_length=3)
    model = small("DQN", env, n_steps=2, gamma=1)
    model.add_demonstrations(Episode([(1, 2), (), (7,)], [0, 1], [1, 2], True))
    batch = model.replay_buffer.sample(50)
    assert set(batch.rewards.ravel().tolist()) == {2, 3}
    for key, expected in model.encode_observation((7,)).items():
        assert (batch.next_observations[key].numpy() == expected).all()


def test_a_buffer_with_storage_of_its_own():
    class Listing(ReplayBuffer):
        steps = ()

        def add(self, obs, next_obs, action, reward, done, infos):
            self.steps += ((obs.item(), next_obs.item(), done.item(), infos[0]["TimeLimit.truncated"]),)

    model = small("DQN", clock(), replay_buffer_class=Listing)
    model.add_demonstrations([counting(5, 2, terminated=False)])
    assert model.replay_buffer.steps == ((5, 6, False, False), (6, 7, True, True))


@pytest.mark.parametrize("n_envs", [1, 2])
def test_hindsight_relabels_demonstrations(n_envs):
    env = Recorder(BitFlippingEnv(4, max_steps=4))
    for seed in range(3):
        env.reset(seed=seed)
        for action in range(3):
            if env.step(action)[2]:
                break
    venv = sf.make_vec_env(lambda: BitFlippingEnv(4, max_steps=4), n_envs)
    model = small("DQN", venv, replay_buffer_class=sf.HerReplayBuffer)
    model.add_demonstrations(env.episodes)
    batch = model.replay_buffer.sample(200)
    reached = (batch.next_observations["achieved_goal"] == batch.observations["desired_goal"]).all(1)
    assert reached.sum() > 40 and (reached == (batch.rewards[:, 0] == 0)).all()
    assert model.learn(16).replay_buffer.size() * n_envs > 16


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"observations": np.zeros((2, 1))}, "2 observations, 2 actions.*from reset"),
        ({"observations": [[0], [1], [2, 2]]}, r"after 1 valid steps.*shape \(2,\)"),
        ({"actions": [[0], [1.5]]}, r"1.5 in action, which is outside"),
        ({"actions": [[0, 0], [0, 0]]}, "not in the action space"),
        ({"actions": 3}, "cannot be split"),
        ({"rewards": [0, np.nan]}, "reward"),
        ({"terminated": [False, True]}, "terminated has several values"),
    ],
)
def test_a_bad_episode_is_named_and_nothing_is_stored(changes, message):
    model = small("TD3", Toy(box(1, high=999), box(1)))
    with pytest.raises(sf.InputError, match=f"cannot store episode 1.*{message}"):
        model.add_demonstrations([counting(0, 2), dataclasses.replace(counting(0, 2), **changes)])
    assert model.replay_buffer.size() == 0


def test_other_refusals():
    class Flipping(Transparent):
        def step_async(self, actions):
            self.venv.step_async(1 - actions)

    locked = Transparent(sf.make_vec_env(clock))
    locked.lock = threading.Lock()
    for env, episodes, message in [
        (clock(), counting(0, 201), "Raise buffer_size to at least 202"),
        (clock(), {"observations": []}, "It is a dict. Pass Episode"),
        (Flipping(sf.make_vec_env(clock)), counting(0, 2), "changes the actions"),
        (locked, counting(0, 2), "Transparent, which cannot be copied"),
    ]:
        with pytest.raises(sf.InputError, match=message):
            small("DQN", env).add_demonstrations(episodes)
    model = small("DQN", clock())
    model.env = None
    with pytest.raises(sf.InputError, match="set_env"):
        model.add_demonstrations([])
