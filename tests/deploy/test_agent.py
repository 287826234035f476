"""An Agent on a raw env acts as its model did under the wrappers that it was trained with."""

import io
import json
import pickle
import subprocess
import sys
import warnings
import zipfile
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from helpers import DISCRETE, Toy, small
from playing import BOXES, CHOICES, MIXED, NESTED, assert_same_actions, played, replayed, trained
from saved_files import SAVED, needs_numpy_2
from stable_baselines3.common import vec_env

import sb3_shapefix as sf
from sb3_shapefix.algorithms.adoption import UPSTREAM_LAYOUT
from sb3_shapefix.repros.scenario import UPSTREAM
from sb3_shapefix.repros.toys import box

ACTIONS = {
    **dict.fromkeys(["PPO", "RecurrentPPO", "A2C", "TRPO", "MaskablePPO", "MaskableRecurrentPPO"], MIXED),
    **dict.fromkeys(["SAC", "TD3", "DDPG", "TQC", "CrossQ", "ARS"], BOXES),
    **dict.fromkeys(["DQN", "QRDQN"], CHOICES),
}
IMAGE = box(8, 8, 1, low=0, high=255, dtype=np.uint8)

REPLAY = """
import pathlib, pickle, sys
from sb3_shapefix import Agent

folder, actions = pathlib.Path(sys.argv[1]), {}
for name, episodes in pickle.loads((folder / "episodes").read_bytes()).items():
    agent, actions[name] = Agent.load(folder / name), []
    for steps in episodes:
        agent.reset()
        actions[name] += [agent.act(observation, masks) for observation, masks, _ in steps]
(folder / "actions").write_bytes(pickle.dumps(actions))
"""


def test_an_agent_in_a_new_process_repeats_the_training_stack_for_every_algorithm(tmp_path):
    episodes = {}
    for name, space in ACTIONS.items():
        model = trained(name, NESTED, space)
        episodes[name] = played(model)
        model.save(tmp_path / name)
    (tmp_path / "episodes").write_bytes(pickle.dumps(episodes))
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", REPLAY, tmp_path], check=True)
    actions = pickle.loads((tmp_path / "actions").read_bytes())
    for name, space in ACTIONS.items():
        assert_same_actions(space, actions[name], episodes[name])


@pytest.mark.parametrize("name", [name for name in ACTIONS if name != "MaskableRecurrentPPO"])
def test_upstreams_models_and_files(name, tmp_path):
    space = spaces.Discrete(4) if name in DISCRETE else box(2)
    model = trained(name, box(3, low=-4, high=4), space, lambda venv: venv, library=UPSTREAM)
    episodes = played(model)
    model.save(tmp_path / "model")
    loaded = sf.Agent.load(tmp_path / "model")
    assert type(loaded.model).__name__ == name.replace("DDPG", "TD3")
    for agent in (sf.Agent(model), loaded):
        assert_same_actions(space, replayed(agent, episodes), episodes)


def test_a_file_without_statistics_is_named_and_takes_them_from_an_env(tmp_path):
    model = trained("PPO", box(3, low=5, high=50), box(2), vec_env.VecNormalize, library=UPSTREAM)
    episodes = played(model)
    model.save(tmp_path / "model")
    with pytest.warns(sf.ShapefixWarning, match="no statistics"):
        sf.Agent.load(tmp_path / "model")
    for agent in (sf.Agent(model), sf.Agent.load(tmp_path / "model", model.get_env())):
        assert_same_actions(box(2), replayed(agent, episodes), episodes)


def in_layout_1(file, **flags):
    """The same checkpoint with the entries that release 0.1 wrote."""
    with zipfile.ZipFile(file) as new, zipfile.ZipFile(old := io.BytesIO(), "w") as archive:
        data = json.loads(new.read("data"))
        del data["preprocessing"]
        data["_layout"] = {**UPSTREAM_LAYOUT, "version": 1, **flags}
        for name in new.namelist():
            archive.writestr(name, json.dumps(data) if name == "data" else new.read(name))
    return old


def test_other_files_that_show_their_statistics_to_be_missing_are_named():
    def saved(model):
        model.save(file := io.BytesIO())
        return file

    make = partial(sf.make_vec_env, Toy)
    ours = saved(small("DQN", vec_env.VecNormalize(make())).learn(4))
    resumed = saved(UPSTREAM.DQN.load(ours, vec_env.VecNormalize(make())).learn(4))
    theirs = saved(small("PPO", vec_env.VecNormalize(make()), library=UPSTREAM).learn(4))
    for file in in_layout_1(ours, fractions=True, rescale=True), resumed, theirs:
        with pytest.warns(sf.ShapefixWarning, match="no statistics"):
            model = sf.Agent.load(file, make()).model
        with pytest.warns(sf.ShapefixWarning, match="no statistics"):
            sf.evaluate_policy(model, make(), 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error", sf.ShapefixWarning)
        sf.evaluate_policy(model, vec_env.VecNormalize(make()), 1)
        sf.Agent(model.learn(4))
        sf.Agent.load(in_layout_1(ours, fractions=False, rescale=True))
        sf.Agent.load(in_layout_1(ours, fractions=True, rescale=False))  # as 0.1 marked every file of upstream's


@needs_numpy_2
@pytest.mark.parametrize("name", ["layout-1", "recurrent-1", "small-image-1", "nested-goal-1"])
def test_files_of_the_first_release(name):
    agent = sf.Agent.load(SAVED / name)
    agent.observation_space.seed(0)
    observation = agent.observation_space.sample()
    np.testing.assert_equal(agent.act(observation), agent.model.predict(observation, None, [True], True)[0])


@pytest.mark.parametrize("space", [IMAGE, spaces.Tuple([IMAGE, spaces.Discrete(2)])])
@pytest.mark.parametrize("recorded", [True, False])
def test_images_come_as_the_env_gives_them(space, recorded, tmp_path):
    model = trained("PPO", space, box(2), lambda venv: vec_env.VecFrameStack(venv, 2) if recorded else venv)
    episodes = played(model)
    model.save(tmp_path / "model", exclude=[] if recorded else ["preprocessing"])
    assert_same_actions(box(2), replayed(sf.Agent.load(tmp_path / "model"), episodes), episodes)


def test_an_agent_follows_further_training():
    model = trained("PPO", NESTED, BOXES)
    agent = sf.Agent(model)
    episodes = played(model.learn(16, reset_num_timesteps=False))
    assert_same_actions(BOXES, replayed(agent, episodes), episodes)


def test_a_subclass_keeps_its_predict():
    class Cautious(sf.PPO):
        def predict(self, *args, **kwargs):
            action, state = super().predict(*args, **kwargs)
            return np.full_like(action, 0.25), state

    assert sf.Agent(Cautious("MlpPolicy", Toy(None, box(1)))).act([0, 0, 0]) == [0.25]


def test_sampled_actions_vary():
    agent = sf.Agent(small("PPO", Toy()))
    assert {agent.act([0, 0, 0], deterministic=False) for _ in range(30)} == {0, 1}


def test_mistakes_are_named(tmp_path):
    agent = sf.Agent(small("PPO", vec_env.VecFrameStack(sf.make_vec_env(Toy), 2)))
    with pytest.raises(sf.InputError, match=r"Agent.act\(\) got observation with shape \(6,\)"):
        agent.act(np.zeros(6))
    with pytest.raises(sf.InputError, match="PPO cannot use them"):
        agent.act(np.zeros(3), [True, False])
    with pytest.raises(sf.InputError, match=r"Agent\.load"):
        sf.Agent("model.zip")
    zipfile.ZipFile(tmp_path / "other.zip", "w").close()
    with pytest.raises(sf.CheckpointError, match="not a checkpoint"):
        sf.Agent.load(tmp_path / "other")


def test_wrappers_that_cannot_be_repeated_are_named():
    class Logging(vec_env.VecCheckNan):
        pass

    with pytest.warns(sf.ShapefixWarning, match="Logging"):
        sf.Agent(small("PPO", Logging(sf.make_vec_env(Toy))))
    extracting = vec_env.VecExtractDictObs(sf.make_vec_env(lambda: Toy(spaces.Dict(a=box(2)))), "a")
    with pytest.raises(sf.InputError, match="VecExtractDictObs"):
        sf.Agent(small("PPO", extracting))


def test_an_agent_follows_a_run_of_the_same_length_and_a_new_env():
    def make():
        return vec_env.VecNormalize(sf.make_vec_env(partial(Toy, box(3, low=5, high=50), box(2))))

    model, observation = small("PPO", make()).learn(8), np.full(3, 9, np.float32)
    agent = sf.Agent(model)
    for change in lambda: model.learn(8), lambda: model.set_env(small("PPO", make()).learn(16).get_env()):
        change()
        np.testing.assert_array_equal(agent.act(observation), sf.Agent(model).act(observation))
