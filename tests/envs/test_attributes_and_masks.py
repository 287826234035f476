"""``get_attr``, ``set_attr`` and masks, through every kind of VecEnv."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import Toy, small
from stable_baselines3.common import atari_wrappers, env_util, vec_env
from stable_baselines3.common.monitor import Monitor

import sb3_shapefix as sf
from sb3_shapefix.envs.make import as_vec_env, make_atari_env
from sb3_shapefix.envs.vec_wrappers import checked
from sb3_shapefix.repros import toys
from sb3_shapefix.repros.toys import box

VECTORISERS = {
    "dummy": sf.DummyVecEnv,
    "subproc": partial(sf.SubprocVecEnv, start_method="fork"),
    "sync": lambda makers: as_vec_env(gym.vector.SyncVectorEnv(makers)),
    "async": lambda makers: as_vec_env(gym.vector.AsyncVectorEnv(makers, context="fork")),
}
every_vec_env = pytest.mark.parametrize("vectorise", VECTORISERS.values(), ids=VECTORISERS)


@every_vec_env
@pytest.mark.parametrize("wrap", [Monitor, lambda env: Monitor(sf.AdaptEnv(gym.wrappers.TimeLimit(env, 9)))])
def test_set_attr_reaches_the_layer_that_has_the_attribute(vectorise, wrap):
    venv = vectorise([lambda: wrap(Toy())] * 2)
    venv.set_attr("length", 2, indices=1)
    venv.set_attr("total_steps", 100)  # the Monitor's
    venv.set_attr("render_mode", "ansi")  # which wrappers only pass on
    venv.set_attr("new", 3)
    venv.reset()
    assert [venv.step(np.zeros(2, int))[2].tolist() for _ in range(2)] == [[False, False], [False, True]]
    assert venv.env_method("get_total_steps") == [102, 102]
    assert [venv.get_attr(name, 0) for name in ("length", "render_mode", "new")] == [[5], ["ansi"], [3]]
    assert venv.has_attr("new") and not venv.has_attr("missing")
    venv.close()


class Alternating(toys.Toy):
    """Keeps its mask in an array, and allows only the parity of the step."""

    def _next(self):
        self.action_masks = np.arange(2) == self.t % 2
        return super()._next()

    def step(self, action):
        assert self.action_masks[action]
        return super().step(action)


@pytest.mark.parametrize(
    "vectorise", [*VECTORISERS.values(), vec_env.DummyVecEnv, partial(vec_env.SubprocVecEnv, start_method="fork")]
)
def test_action_masks_as_an_array(vectorise):
    venv = vectorise([lambda: Monitor(Alternating())] * 2)
    small("MaskablePPO", venv).learn(16)
    np.testing.assert_array_equal(venv.get_attr("action_masks"), [[False, True]] * 2)
    venv.close()


class Mixed(toys.Toy):
    def __init__(self, allowed=(False, False, True)):
        super().__init__(None, spaces.Dict(speed=box(2), gear=spaces.Discrete(3, start=1)))
        self.allowed = allowed

    def action_masks(self):
        return {"gear": self.allowed}

    def step(self, action):
        assert self.allowed[action["gear"] - 1] or not any(self.allowed)
        return super().step(action)


@every_vec_env
def test_masks_on_mixed_actions_come_out_flat(vectorise):
    venv = vectorise([Mixed, partial(Mixed, (True, True, False))])
    assert np.stack(venv.env_method("action_masks")).tolist() == [[False, False, True], [True, True, False]]
    venv.close()


@pytest.mark.parametrize("make", [Mixed, Alternating, lambda: gym.vector.SyncVectorEnv([Mixed] * 2)])
def test_check_env_obeys_masks_and_names_the_algorithms_that_do(make, capsys):
    sf.check_env(make())
    assert "Only MaskablePPO, MaskableRecurrentPPO use action_masks" in capsys.readouterr().out
    sf.check_env(toys.Toy())
    assert "action_masks" not in capsys.readouterr().out


def test_check_env_reports_a_mask_that_allows_nothing():
    with pytest.raises(sf.EnvContractError, match=r"allowed no choice for action_space\['gear'\]"):
        sf.check_env(Mixed((False,) * 3))
    env = Toy(None, spaces.MultiDiscrete([2, 2]))
    env.action_masks = lambda: [True, False, env.t < env.length, False]
    sf.check_env(env)  # after the last step nothing has to be allowed
    env.action_masks = lambda: [True, False, env.t < 3, False]
    with pytest.raises(sf.EnvContractError, match="allowed no choice for entry 1 of action_space"):
        sf.check_env(env)


def test_upstreams_own_wrappers_need_no_second_check():
    class Custom(vec_env.VecNormalize):
        pass

    stack = vec_env.VecNormalize(vec_env.VecFrameStack(sf.make_vec_env(Toy), 2))
    assert checked(stack) is stack
    for unchecked in Custom(sf.make_vec_env(Toy)), vec_env.VecNormalize(env_util.make_vec_env(Toy)):
        assert checked(unchecked).venv is unchecked


@pytest.mark.parametrize("space", [spaces.Dict(a=box(2)), spaces.Tuple([box(2), spaces.Discrete(3)])])
@pytest.mark.parametrize("answer", [lambda *_: None, lambda *_: [], lambda *_: object().missing])
def test_a_batched_vec_env_that_has_no_attributes_to_give(space, answer):
    venv = vec_env.DummyVecEnv([partial(toys.Toy, space)] * 2)
    venv.get_attr = answer
    assert small("PPO", venv, "MultiInput").learn(16).num_timesteps == 16


def test_make_atari_env(monkeypatch):
    class Preprocessing(gym.Wrapper):
        """Upstream's AtariWrapper needs an emulator and OpenCV."""

        def __init__(self, env, frame_skip):
            super().__init__(env)
            self.frame_skip = frame_skip

    assert env_util.AtariWrapper is atari_wrappers.AtariWrapper
    monkeypatch.setattr(env_util, "AtariWrapper", Preprocessing)
    venv = make_atari_env(Toy, 2, wrapper_kwargs={"frame_skip": 3})
    assert type(venv) is sf.DummyVecEnv
    assert venv.get_attr("frame_skip") == [3, 3]
