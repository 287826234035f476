"""The bound on a list or a graph reaches the model through every VecEnv, and ``check_env`` knows it."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import small, weights
from stable_baselines3.common import env_util, vec_env

import sb3_shapefix as sf
from sb3_shapefix.envs.make import as_vec_env
from sb3_shapefix.repros.toys import Toy, box

SPACE = spaces.Dict(orders=spaces.Sequence(box(2)), note=spaces.Text(3, charset="ab"))


def orders():
    """Step t shows t orders, so an episode's last observation has five."""
    return Toy(SPACE, observe=lambda step: {"orders": ([step / 9, 0.5],) * step, "note": "ab"[step % 2]})


def bounded(max_length=5):
    return sf.AdaptEnv(orders(), max_length=max_length)


ENVS = {
    "subproc": lambda: sf.SubprocVecEnv([bounded] * 2, "fork"),
    "upstream": lambda: env_util.make_vec_env(bounded, 2),
    "upstream subproc": lambda: vec_env.SubprocVecEnv([bounded] * 2, "fork"),
    "wrapper_class": lambda: sf.make_vec_env(orders, 2, wrapper_class=partial(sf.AdaptEnv, max_length={"orders": 5})),
    "vector env": lambda: gym.vector.SyncVectorEnv([bounded] * 2),
    "above a vector env": lambda: as_vec_env(gym.vector.SyncVectorEnv([orders] * 2), max_length=5),
}


@pytest.mark.parametrize("make", ENVS.values(), ids=ENVS)
def test_the_bound_reaches_the_model(make):
    model = small("PPO", make()).learn(16)
    np.testing.assert_array_equal(weights(model), weights(small("PPO", sf.DummyVecEnv([bounded] * 2)).learn(16)))
    assert model.predict({"orders": (), "note": "a"})[0] in (0, 1)
    with pytest.raises(sf.InputError, match="max_length"):
        model.predict({"orders": ([0, 0],) * 6, "note": "a"})
    model.env.close()


def test_a_wrapper_above_may_drop_a_list():
    env = gym.wrappers.FilterObservation(bounded(), ["note:tokens"])
    assert small("PPO", env).learn(8).predict(env.reset()[0])[0] in (0, 1)


def test_check_env(capsys):
    sf.check_env(bounded())
    report = capsys.readouterr().out
    assert "'orders': Sequence(" in report and "'orders/items:mask'" in report and "converted from list" in report
    with pytest.raises(sf.EnvContractError, match=r"AdaptEnv\(env, max_length="):
        sf.check_env(orders())
    for check in partial(sf.check_env, bounded(4)), partial(sf.check_env, orders(), max_length=4):
        with pytest.raises(sf.EnvContractError, match=r"step\(\) returned .*observation\['orders'\].*max_length"):
            check()


@pytest.mark.skipif(not hasattr(spaces, "OneOf"), reason="needs Gymnasium 1")
def test_check_env_on_graphs_and_one_of(capsys):
    either = spaces.OneOf([box(2), spaces.Discrete(3)])
    sf.check_env(Toy(spaces.Tuple([spaces.Graph(box(1), spaces.Discrete(2)), either]), either), max_length=12)
    assert "15 steps, in which 3 episodes ended" in capsys.readouterr().out
