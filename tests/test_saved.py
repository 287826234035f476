"""Files in every released format open, whole. Add files for a new format, and never remake the old ones."""

from pathlib import Path

import pytest
from gymnasium import spaces
from helpers import Toy
from stable_baselines3.common.envs import BitFlippingEnv

import sb3_shapefix as sf
from sb3_shapefix.repros.toys import box

SAVED = Path(__file__).parent / "saved"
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
