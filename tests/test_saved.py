"""Files in every released format open, whole. Add files for a new format, and never remake the old ones."""

import numpy as np
import pytest
from gymnasium import spaces
from helpers import Toy
from saved_files import SAVED, needs_numpy_2
from stable_baselines3.common.envs import BitFlippingEnv

import sb3_shapefix as sf
from sb3_shapefix.repros.goal_toys import NestedWalk
from sb3_shapefix.repros.toys import box

pytestmark = needs_numpy_2

OBSERVATION = {"arm.q": ([0.5, -1], 2), 7: 0.25}


def mixed_env():
    observed = spaces.Dict([("arm.q", spaces.Tuple([box(2), spaces.Discrete(3, start=1)])), (7, box())])
    notch = box(1, low=0, high=99, dtype=int)
    return Toy(observed, spaces.Dict(pedal=box(1, low=10, high=20), gear=spaces.Discrete(9, start=5), notch=notch))


def goal_env():
    return BitFlippingEnv(4)


def test_layout_1():
    model = sf.PPO.load(SAVED / "layout-1.zip", mixed_env())
    action, _ = model.predict(OBSERVATION, deterministic=True)
    assert (action["gear"], action["notch"][0], action["pedal"][0]) == pytest.approx((10, 65, 15.8382), abs=1e-4)
    assert model.policy.optimizer.state and model.learn(8, reset_num_timesteps=False).num_timesteps == 16


@pytest.mark.filterwarnings("ignore:The last trajectory")
def test_hindsight_format_1():
    model = sf.DQN.load(SAVED / "hindsight-1.zip", goal_env())
    model.load_replay_buffer(SAVED / "hindsight-1.pkl")
    buffer = model.replay_buffer
    assert type(buffer) is sf.HerReplayBuffer
    assert (buffer.pos, buffer.rewards.sum(), buffer.actions[:6].ravel().tolist()) == (20, -19, [3, 2, 2, 1, 1, 0])
    assert model.learn(20, reset_num_timesteps=False).replay_buffer.pos == 40


def memory_env():
    observed = spaces.Dict(image=box(1, 36, 36, low=0, high=255, dtype=np.uint8), lamps=spaces.MultiDiscrete([2, 3]))
    return Toy(observed, box(2))


def small_image_env():
    return Toy(box(5, 5, 3, low=0, high=255, dtype=np.uint8), box(2))


def gradient_image(*shape):
    return (np.arange(np.prod(shape)) % 251).astype(np.uint8).reshape(shape)


def test_a_mixed_policy_on_its_own():
    policy = sf.PPO.load(SAVED / "layout-1.zip").policy.load(str(SAVED / "mixed-policy-1.pth"))
    encoded = {"#7:float": [0.25], "arm%2Eq/#0": [0.5, -1], "arm%2Eq/#1:onehot": [0, 1, 0]}
    action, _ = policy.predict({key: np.float32(value) for key, value in encoded.items()}, deterministic=True)
    assert action == pytest.approx([0.302868, 0.167645, 5], abs=1e-5)


def test_a_recurrent_model():
    model = sf.RecurrentPPO.load(SAVED / "recurrent-1.zip", memory_env())
    observation = {"image": gradient_image(1, 36, 36), "lamps": [1, 2]}
    first, state = model.predict(observation, deterministic=True)
    second, _ = model.predict(observation, state, deterministic=True)
    assert [*first, *second] == pytest.approx([0.0336123, -0.0323556, 0.0390450, -0.0374724], abs=1e-6)
    assert model.policy.optimizer.state and model.learn(8, reset_num_timesteps=False).num_timesteps == 24


def test_a_small_image_model():
    model = sf.PPO.load(SAVED / "small-image-1.zip", small_image_env())
    action, _ = model.predict(gradient_image(5, 5, 3), deterministic=True)
    assert action == pytest.approx([0.00029454, -0.00057676], abs=1e-7)
    assert model.policy.optimizer.state and model.learn(8, reset_num_timesteps=False).num_timesteps == 24


@pytest.mark.filterwarnings("ignore:The last trajectory")
def test_a_nested_goal_buffer():
    model = sf.SAC.load(SAVED / "nested-goal-1.zip", NestedWalk(ends=True))
    model.load_replay_buffer(SAVED / "nested-goal-1.pkl")
    buffer = model.replay_buffer
    assert (buffer.pos, buffer.full, buffer.rewards.sum()) == (10, True, -39)
    assert [table.sum() for table in buffer.next_observations.values()] == [67, 155, 129, 90, 222]
    assert model.learn(20, reset_num_timesteps=False).replay_buffer.pos == 30


def test_layout_2():
    model = sf.PPO.load(SAVED / "layout-2.zip", mixed_env())
    normalizer = model.get_vec_normalize_env()
    assert (normalizer.clip_obs, normalizer.venv.stacked_obs.n_stack) == (4, 2)
    assert normalizer.obs_rms["#7:float"].mean == pytest.approx([-0.1800722, -0.11435], abs=1e-6)
    action, _ = model.predict({key: part.high for key, part in model.observation_space.items()}, deterministic=True)
    assert (action["gear"], action["notch"][0], action["pedal"][0]) == pytest.approx([7, 48, 14.9901638], abs=1e-4)
    assert model.policy.optimizer.state and model.learn(8, reset_num_timesteps=False).num_timesteps == 24


def varying_env():
    observed = spaces.Dict(
        note=spaces.Text(4), orders=spaces.Sequence(box(2)), roads=spaces.Graph(box(1), spaces.Discrete(2))
    )
    return Toy(observed, spaces.Dict(pick=spaces.Discrete(3), speed=box(1)), observe=varying_observation)


def varying_observation(step):
    count = 2 + step % 2
    roads = spaces.GraphInstance(np.full((count, 1), step / 9, np.float32), np.array([1]), np.array([[0, 1]]))
    return {"note": "abc"[:count], "orders": (np.float32([step / 9, -1]),) * count, "roads": roads}


def test_spaces_of_varying_size_with_masks_and_memory():
    model = sf.MaskableRecurrentPPO.load(SAVED / "varying-2.zip", varying_env())
    masks = {"pick": [True, False, False]}
    first, state = model.predict(varying_observation(1), deterministic=True, action_masks=masks)
    second, _ = model.predict(varying_observation(2), state, deterministic=True)
    assert [first["pick"], *first["speed"], *second["speed"]] == pytest.approx([0, -0.0013226, -0.0017546], abs=1e-6)
    assert model.learn(8, reset_num_timesteps=False).num_timesteps == 24


def one_of_env():
    either = spaces.OneOf([spaces.Discrete(3, start=1), box(2)])
    return Toy(either, spaces.OneOf([box(1), box(2, low=3, high=5)]))


@pytest.mark.skipif(not hasattr(spaces, "OneOf"), reason="needs Gymnasium 1.0")
def test_one_of():
    model = sf.PPO.load(SAVED / "one-of-2.zip", one_of_env())
    (branch, values), _ = model.predict((0, 2), deterministic=True)
    assert [branch, *values] == pytest.approx([0, 0.0035961], abs=1e-6)
    assert model.learn(8, reset_num_timesteps=False).num_timesteps == 24
