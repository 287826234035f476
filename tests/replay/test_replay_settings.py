"""The buffer follows the model's n_steps, gamma and number of envs, and its files stay upstream's."""

import io
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces
from helpers import Toy, small
from saved_files import SAVED, needs_numpy_2
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import ConvertCallback

import sb3_shapefix as sf
from sb3_shapefix.replay.regroup import arrange
from sb3_shapefix.repros.scenario import UPSTREAM
from sb3_shapefix.repros.toys import box

NO_TIMEOUTS = {"replay_buffer_kwargs": {"handle_timeout_termination": False}}
ONE_TABLE = {"optimize_memory_usage": True, **NO_TIMEOUTS}


def clock(length=50):
    return Toy(box(1, high=9999), length=length, reward=lambda *_: 1, observe=lambda t: np.float32([t]))


def dqn(n_envs=1, library=sf, env=clock, **settings):
    return small("DQN", library.make_vec_env(env, n_envs), library=library, train_freq=1, **settings)


def largest_return(model):
    return model.replay_buffer.sample(200).rewards.max().item()


def saved_buffer(model):
    model.save_replay_buffer(file := io.BytesIO())
    file.seek(0)
    return file


class OwnNStep(NStepReplayBuffer):
    pass


class Counting(ReplayBuffer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.alpha, self.numbers = 0.5, np.zeros_like(self.rewards)

    def add(self, obs, *args):
        self.numbers[self.pos] = obs[:, 0]
        super().add(obs, *args)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "settings, expected",
    [
        ({"n_steps": 2, "replay_buffer_class": OwnNStep}, 1.5),
        ({"n_steps": 2, "replay_buffer_class": NStepReplayBuffer}, 1.5),
        ({"replay_buffer_class": NStepReplayBuffer}, 1.75),
        ({"replay_buffer_class": NStepReplayBuffer, "replay_buffer_kwargs": {"n_steps": 4, "gamma": 1}}, 4),
    ],
)
def test_the_models_settings_apply_unless_the_buffer_is_given_its_own(settings, expected):
    model = dqn(gamma=0.5, **settings)
    model.save(file := io.BytesIO())
    assert largest_return(model.learn(6)) == largest_return(sf.DQN.load(file, clock()).learn(6)) == expected


def test_the_callers_buffer_settings_are_not_written_to():
    dqn(n_steps=3, replay_buffer_kwargs=(given := {"handle_timeout_termination": True}))
    assert given == {"handle_timeout_termination": True}


@pytest.mark.filterwarnings("ignore:`n_steps")  # upstream warns wrongly when it loads any n-step model
@pytest.mark.parametrize("library", [sf, UPSTREAM], ids=["ours", "upstream"])
@pytest.mark.parametrize(
    "saved, changes, expected", [(3, {"n_steps": 1}, 1), (1, {"n_steps": 2}, 1.5), (3, {"gamma": 1}, 3)]
)
def test_settings_replaced_on_loading(library, saved, changes, expected):
    dqn(library=library, n_steps=saved, gamma=0.5).save(file := io.BytesIO())
    assert largest_return(sf.DQN.load(file, clock(), "cpu", changes).learn(6)) == expected
    model = sf.DQN.load(file, clock(), **changes)
    model.save(again := io.BytesIO())
    assert largest_return(model.learn(6)) == largest_return(UPSTREAM.DQN.load(again, clock()).learn(6)) == expected


def test_a_buffer_that_the_user_assigns_keeps_its_settings():
    model = dqn()
    model.replay_buffer = NStepReplayBuffer(9, model.observation_space, model.action_space, n_steps=2, gamma=1)
    assert largest_return(model.learn(6)) == 2


def test_a_deleted_buffer_can_be_loaded_again():
    file = saved_buffer(model := dqn(n_steps=3, gamma=1).learn(4))
    del model.replay_buffer
    model.load_replay_buffer(file)
    assert largest_return(model) == 3


def test_a_buffer_of_other_observations_is_named():
    model = dqn(env=lambda: Toy(spaces.Discrete(3, start=1)))
    model.load_replay_buffer(saved_buffer(dqn()))
    with pytest.raises(sf.CheckpointError, match="observations of shape"):
        model.learn(1)


def test_upstreams_unmarked_resets_are_found_on_loading():
    model = dqn(n_steps=9, gamma=1)
    model.load_replay_buffer(saved_buffer(dqn(library=UPSTREAM).learn(4).learn(3)))
    assert largest_return(model) == 4


@pytest.mark.parametrize("truncate, expected", [(True, 4), (False, 7)])
def test_an_open_episode_is_continued_only_on_request(truncate, expected):
    model = dqn(n_steps=9, gamma=1).learn(4)
    model.load_replay_buffer(saved_buffer(model), truncate)
    assert not model.replay_buffer.timeouts.any()
    assert largest_return(model.learn(3, reset_num_timesteps=False)) == expected


def test_windows_stay_out_of_rows_added_by_hand():
    model = dqn(n_steps=9, gamma=1).learn(4)
    model.replay_buffer.add(np.float32([[20]]), np.float32([[21]]), np.array([0]), np.ones(1), np.zeros(1), [{}])
    assert largest_return(model.learn(3, reset_num_timesteps=False)) == 4


def test_a_callback_that_resets_the_env_and_tells_the_model():
    class Resetting(ConvertCallback):
        def _on_rollout_end(self):
            if self.n_calls == 4:
                self.model._last_obs = self.training_env.reset()

    blind = dqn(env=lambda: Toy(length=50, reward=lambda *_: 1, observe=lambda t: np.zeros(3)), n_steps=9, gamma=1)
    assert largest_return(blind.learn(7, Resetting(None))) == 4 and blind.replay_buffer.size() == 7


@pytest.mark.parametrize("kind", [None, OwnNStep])
def test_a_cut_does_not_outlive_its_row(kind):
    model = dqn(n_steps=2, gamma=1, buffer_size=4, replay_buffer_class=kind, **NO_TIMEOUTS).learn(2).learn(1)
    assert model.replay_buffer.timeouts.any()
    assert not model.learn(4, reset_num_timesteps=False).replay_buffer.timeouts.any()


def test_what_cannot_give_n_step_returns_says_so():
    with pytest.warns(sf.ShapefixWarning, match="n_steps=3` is ignored, because Counting"):
        dqn(n_steps=3, replay_buffer_class=Counting)
    with pytest.raises(sf.InputError, match="optimize_memory_usage"):
        dqn(n_steps=3, **ONE_TABLE)
    model = dqn(n_steps=3)
    own = model.replay_buffer
    for settings, message in ({"replay_buffer_class": Counting}, "Counting, which"), (ONE_TABLE, "optimize_memory"):
        with pytest.raises(sf.ShapefixError, match=message):
            model.load_replay_buffer(saved_buffer(dqn(**settings)))
        assert model.replay_buffer is own
    with pytest.raises(sf.InputError, match="n_steps is 0"):
        model.n_steps = 0


def test_a_users_own_tables_move_into_another_number_of_envs():
    model = dqn(2, replay_buffer_class=Counting)
    model.load_replay_buffer(saved_buffer(dqn(3, env=lambda: clock(4), replay_buffer_class=Counting).learn(30)))
    buffer = model.learn(4).replay_buffer
    assert buffer.n_envs == 2 and buffer.pos >= 17 and np.array_equal(buffer.numbers, buffer.observations[..., 0])


def test_a_users_own_index_is_not_rearranged():
    source, model = dqn(2, replay_buffer_class=Counting).learn(4), dqn()
    source.replay_buffer.sum_tree = np.zeros(400)
    model.load_replay_buffer(saved_buffer(source))
    with pytest.raises(sf.CheckpointError, match=r"filled by 2 env.*Counting has state"):
        model.learn(4)


@pytest.mark.parametrize("steps", [0, 9, 33])
def test_one_table_for_both_observations_moves_too(steps):
    model = dqn(2, **ONE_TABLE)
    model.load_replay_buffer(saved_buffer(dqn(3, env=lambda: clock(4), buffer_size=21, **ONE_TABLE).learn(steps)))
    model.set_env(model.get_env())
    batch = model.learn(2, reset_num_timesteps=False).replay_buffer.sample(300)
    assert ((batch.next_observations - batch.observations == 1) | (batch.dones == 1)).all()


def test_a_very_long_episode_is_shared_out():
    rows, ends = arrange(np.arange(6000) == 5999, 3)
    assert np.array_equal(rows.T.ravel(), np.arange(6000)) and np.flatnonzero(ends).tolist() == [1999, 3999, 5999]


WITHOUT_US = """
import sys
sys.modules["sb3_shapefix"] = None
import warnings
from stable_baselines3 import DQN
warnings.filterwarnings("error", "Could not deserialize")
assert DQN.load("model").replay_buffer.size() == 12
model = DQN.load("model", exploration_rate=0)
model.load_replay_buffer("model")
assert model.replay_buffer.sample(5).observations["position"].shape == (5, 2)
"""


def test_dict_observations_with_n_steps_load_without_this_package(tmp_path):
    model = small("DQN", Toy(spaces.Dict(position=box(2)), reward=lambda *_: 1), n_steps=3, gamma=1).learn(12)
    model.save(tmp_path / "model", include=["replay_buffer"])
    model.save_replay_buffer(tmp_path / "model")
    subprocess.run([sys.executable, "-c", WITHOUT_US], cwd=tmp_path, check=True)
    assert largest_return(model) == largest_return(sf.DQN.load(tmp_path / "model")) == 3


def sparse_model(n_envs):
    return dqn(n_envs, env=lambda: Toy(spaces.Discrete(100, start=1), observe=lambda t: 10 * t + 1), buffer_size=20)


@needs_numpy_2
def test_sparse_format_1():
    model = sparse_model(2)
    model.load_replay_buffer(SAVED / "sparse-1.pkl")
    [table] = model.learn(2).replay_buffer.next_observations.values()
    assert table[:6].argmax(-1).T.tolist() == [[10, 20, 30, 40, 50, 10], [30, 40, 50, 10, 20, 10]]


def test_a_later_sparse_format_is_refused():
    source = sparse_model(1)
    [table] = source.replay_buffer.observations.values()
    table.version += 1
    with pytest.raises(sf.CheckpointError, match="later release"):
        sparse_model(1).load_replay_buffer(saved_buffer(source))
