"""Hindsight replay with this package's algorithms: training, resuming, checkpoints and saved buffers."""

import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from saved_files import SAVED, needs_numpy_2
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.envs import BitFlippingEnv

import sb3_shapefix
from sb3_shapefix import DQN, SAC, HerReplayBuffer, make_vec_env
from sb3_shapefix.errors import CheckpointError, HindsightError
from sb3_shapefix.repros.goal_toys import NestedWalk, PitWalk, RoomWalk, Walk, flattened, learner, reached
from sb3_shapefix.repros.scenario import OURS, UPSTREAM
from sb3_shapefix.repros.toys import box

pytestmark = pytest.mark.filterwarnings("ignore:The last trajectory")


class Steered(gym.ActionWrapper):
    """Takes its actions as a Dict of two Boxes, or of two choices."""

    def __init__(self, env, discrete):
        super().__init__(env)
        axis = spaces.Discrete(3, start=-1) if discrete else box(1)
        self.action_space = spaces.Dict(east=axis, north=axis)

    def action(self, action):
        assert self.action_space.contains(action)
        return np.hstack([action["east"], action["north"]])


def assert_right(model, scale=1):
    batch = model.replay_buffer.sample(200)
    np.testing.assert_array_equal(batch.rewards[:, 0], scale * (reached(batch) - 1))
    assert reached(batch).mean() > 0.2


@pytest.mark.parametrize("name", ["SAC", "TD3", "DDPG", "TQC", "DQN", "QRDQN"])
def test_nested_goals_and_actions_train_load_without_an_env_and_resume(name, tmp_path):
    algorithm, env = getattr(sb3_shapefix, name), make_vec_env(lambda: Steered(NestedWalk(), "DQN" in name), 2)
    learner(OURS, env, algorithm, learning_starts=2, train_freq=2).learn(20).save(tmp_path / "model")
    model = algorithm.load(tmp_path / "model")
    assert env.action_space.contains(model.predict(NestedWalk().reset(seed=0)[0])[0])
    updates = model._n_updates
    model.set_env(env)
    assert model.learn(24)._n_updates > updates > 0
    assert_right(model)


@pytest.mark.parametrize("name", ["SAC", "TD3", "DDPG", "DQN"])
def test_upstreams_algorithms_take_the_buffer(name):
    env = flattened(NestedWalk())
    if name == "DQN":
        env = gym.ActionWrapper(env)
        env.action_space, env.action = spaces.Discrete(9), lambda action: np.array(divmod(action, 3)) - 1
    assert_right(learner(OURS, env, getattr(sb3, name), learning_starts=20).learn(28))


def test_hindsight_solves_nested_goals_that_plain_replay_does_not():
    def success(**settings):
        env = make_vec_env(lambda: Steered(NestedWalk(length=20, ends=True, size=20), discrete=True), 10, seed=0)
        env = sb3.common.vec_env.VecNormalize(env, norm_reward=False)
        settings.update(learning_rate=3e-3, gamma=0.9, batch_size=128, train_freq=1, target_update_interval=400)
        model = DQN("MultiInputPolicy", env, buffer_size=20_000, exploration_fraction=0.3, seed=0, **settings)
        return np.mean(model.learn(12_000).ep_success_buffer)

    assert success(replay_buffer_class=HerReplayBuffer) > 0.6
    assert success() < 0.25


def rooms_are_kept_apart(model):
    batch = model.replay_buffer.sample(500)
    room = batch.observations["achieved_goal"] // 10
    return (batch.observations["desired_goal"] // 10 == room).all() and (
        batch.next_observations["achieved_goal"] // 10 == room
    ).all()


@pytest.mark.parametrize("stop", [9, 12])
@pytest.mark.parametrize("interrupt", [False, True])
def test_a_step_that_a_stop_dropped_leaves_no_false_transition(stop, interrupt):
    def go_on(*_):
        if interrupt and model.num_timesteps == stop:
            raise KeyboardInterrupt
        return model.num_timesteps < stop

    model = learner(OURS, RoomWalk(size=10), SAC)
    try:
        model.learn(100, ConvertCallback(go_on))
    except KeyboardInterrupt:
        assert interrupt
    model.learn(12, reset_num_timesteps=False)
    assert rooms_are_kept_apart(model)
    assert model.replay_buffer.ep_length[[0, 6, stop - 1], 0].tolist() == [6, stop - 7, 6]


def test_a_reset_to_the_same_observation_still_ends_the_episode():
    model = learner(OURS, Walk(size=1), SAC).learn(4).learn(6)
    assert model.replay_buffer.ep_length[:10, 0].tolist() == [4] * 4 + [6] * 6


def test_going_on_without_a_reset_keeps_the_episode_whole():
    model = learner(OURS, Walk(), SAC).learn(4).learn(2, reset_num_timesteps=False)
    assert model.replay_buffer.ep_length[:6, 0].tolist() == [6] * 6


@pytest.mark.filterwarnings("error::sb3_shapefix.errors.ShapefixWarning")
def test_episodes_of_an_earlier_env_are_no_evidence_about_the_new_one():
    model = learner(OURS, Walk(ends=True, size=3), SAC).learn(100)
    assert model.replay_buffer.sample(100).dones.mean() > 0.3
    model.set_env(gym.wrappers.TransformReward(Walk(size=3), lambda reward: 2 * reward))
    assert model.replay_buffer.sample(100).dones.mean() > 0.3
    model.learn(100)
    assert model.replay_buffer.sample(100).dones.mean() < 0.2


def test_upstreams_buffer_class_is_replaced_also_in_its_checkpoints(tmp_path):
    assert type(learner(UPSTREAM, Walk(), SAC).replay_buffer) is HerReplayBuffer
    learner(UPSTREAM, Walk()).save(tmp_path / "model")
    assert type(SAC.load(tmp_path / "model", Walk()).replay_buffer) is HerReplayBuffer


def test_a_users_subclass_of_upstreams_buffer_is_kept_and_follows_set_env():
    class Theirs(sb3.HerReplayBuffer):
        pass

    model = SAC("MultiInputPolicy", Walk(), replay_buffer_class=Theirs, buffer_size=50)
    model.set_env(env := Walk())
    assert type(model.replay_buffer) is Theirs
    assert model.replay_buffer.env.envs[0].unwrapped is env


def test_upstream_resumes_our_checkpoint_without_this_package(tmp_path):
    settings = {"n_sampled_goal": 2, "compute_terminated": lambda a, d, info: (a == d).all()}
    model = learner(OURS, BitFlippingEnv(3), DQN, learning_starts=8, replay_buffer_kwargs=settings).learn(16)
    model.save(tmp_path / "model")
    assert (model.replay_buffer_class, model.replay_buffer_kwargs) == (HerReplayBuffer, settings)
    assert DQN.load(tmp_path / "model").replay_buffer_kwargs.keys() == settings.keys()
    script = """
import sys, warnings
sys.modules["sb3_shapefix"] = None
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
warnings.simplefilter("error", UserWarning)
model = DQN.load("model", BitFlippingEnv(3)).learn(16)
print(type(model.replay_buffer) is HerReplayBuffer, model.replay_buffer.n_sampled_goal, model._n_updates)
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.split() == ["True", "2", "4"], result.stderr


@pytest.mark.parametrize("algorithm", [sb3.SAC, SAC])
def test_a_saved_buffer_keeps_its_functions_and_infos(algorithm, tmp_path):
    def doubled():
        return gym.wrappers.TransformReward(Walk(), lambda reward: 2 * reward)

    settings = {"compute_reward": lambda a, d, info: -2.0 * (a != d).any() * ("is_success" in info)}
    learner(OURS, doubled(), algorithm, replay_buffer_kwargs=settings).learn(40).save_replay_buffer(tmp_path / "b")
    model = learner(OURS, Walk(), algorithm)
    model.load_replay_buffer(tmp_path / "b")
    assert np.count_nonzero(model.replay_buffer.ep_length) == 40
    assert_right(model, scale=2)


def test_a_buffer_inside_a_checkpoint_gets_the_env(tmp_path):
    learner(OURS, Walk(), SAC).learn(30).save(tmp_path / "model", include=["replay_buffer"])
    assert_right(SAC.load(tmp_path / "model", Walk()))


def test_a_buffer_pickled_by_upstream_loads_and_resumes(tmp_path):
    learner(UPSTREAM, RoomWalk(), buffer_size=30).learn(20).learn(20).save_replay_buffer(tmp_path / "buffer")
    model = learner(OURS, RoomWalk(), SAC, learning_starts=0)
    model.load_replay_buffer(tmp_path / "buffer")
    assert type(model.replay_buffer) is HerReplayBuffer
    assert model.learn(3)._n_updates == 3
    assert rooms_are_kept_apart(model)
    assert_right(model)


@pytest.mark.parametrize("library", [OURS, UPSTREAM])
def test_a_buffer_for_other_spaces_is_refused_and_the_old_one_kept(library, tmp_path):
    learner(library, Walk()).learn(6).save_replay_buffer(tmp_path / "buffer")
    model = learner(OURS, NestedWalk(), SAC)
    before = model.replay_buffer
    with pytest.raises(CheckpointError, match="shapes"):
        model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer is before


@pytest.mark.parametrize("library", [OURS, UPSTREAM])
@pytest.mark.parametrize(("saved", "loaded"), [(1, 3), (4, 1), (3, 2)])
def test_a_buffer_loads_into_another_number_of_envs_with_every_episode(library, saved, loaded, tmp_path):
    def steps_in(buffer):
        rows = [table[: buffer.size()].reshape(-1, 2) for table in (buffer.actions, *buffer.observations.values())]
        return {*map(tuple, np.hstack(rows).tolist())}

    env = sb3.common.env_util.make_vec_env(lambda: RoomWalk(ends=True, size=3), saved)
    first = learner(library, env, replay_buffer_kwargs={"copy_info_dict": True}).learn(120)
    first.save_replay_buffer(tmp_path / "buffer")
    model = learner(OURS, make_vec_env(lambda: RoomWalk(ends=True, size=3), loaded), SAC, learning_starts=0)
    model.load_replay_buffer(tmp_path / "buffer")
    buffer = model.replay_buffer
    assert buffer.n_envs == loaded and steps_in(buffer) == steps_in(first.replay_buffer)
    successes = [info["is_success"] for info in buffer.infos[: buffer.size()].flat]
    assert successes == (buffer.rewards[: buffer.size()] == 0).ravel().tolist()
    assert model.learn(6)._n_updates > 0
    assert rooms_are_kept_apart(model)
    assert_right(model)


def test_an_episode_that_never_ends_is_trained_on():
    model = learner(OURS, Walk(length=np.inf, size=2), SAC, learning_starts=20).learn(30)
    assert model._n_updates == 10
    assert_right(model)


@pytest.mark.filterwarnings("error:.*n_steps")
@pytest.mark.parametrize("settings", [{"n_steps": 3}, {"replay_buffer_kwargs": {"n_steps": 3, "gamma": 0.5}}])
def test_n_steps_reach_the_buffer_and_survive_a_checkpoint(settings, tmp_path):
    learner(OURS, Walk(), SAC, gamma=0.5, learning_starts=10, **settings).learn(14).save(tmp_path / "model")
    batch = SAC.load(tmp_path / "model", Walk()).learn(12).replay_buffer.sample(100)
    assert set(batch.discounts.flatten().tolist()) == {0.5, 0.25, 0.125}
    upstreams = sb3.SAC.load(tmp_path / "model", Walk(), n_steps=1)
    assert type(upstreams.replay_buffer) is sb3.HerReplayBuffer


def test_a_buffer_from_a_later_release_is_refused():
    buffer = learner(OURS, Walk()).replay_buffer
    with pytest.raises(CheckpointError, match="Upgrade"):
        buffer.__setstate__({**buffer.__getstate__(), "format": 3})


def test_relabelling_without_an_env_names_set_env(tmp_path):
    model = learner(OURS, Walk(), SAC).learn(6)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    with pytest.raises(HindsightError, match="set_env"):
        SAC.load(tmp_path / "model").load_replay_buffer(tmp_path / "buffer")
    with pytest.raises(HindsightError, match="set_env"):
        pickle.loads(pickle.dumps(model.replay_buffer)).sample(8)


@needs_numpy_2
def test_a_buffer_of_format_2_opens_whole():
    model = learner(OURS, PitWalk(in_info=False, ends=True), SAC)
    model.load_replay_buffer(SAVED / "hindsight-2.pkl")
    buffer = model.replay_buffer
    assert (buffer.pos, buffer.rewards.sum(), buffer.successes.sum()) == (40, -64, 6)
    assert [*buffer.__getstate__()["findings"].values()] == [True, -5, False, None, None]
    assert model.learn(6).replay_buffer.sample(200).rewards.min() == -6
