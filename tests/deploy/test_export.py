"""Exported graphs. Each export compares its file with the Agent, so one that returns has passed that check."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import Toy, small
from playing import BOXES, CHOICES, MIXED, NESTED, assert_same_actions, played, trained
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecFrameStack

import sb3_shapefix as sf
from sb3_shapefix.cli import main
from sb3_shapefix.deploy.export import missing_for_onnx
from sb3_shapefix.repros.toys import box

needs_onnx = pytest.mark.skipif(bool(missing_for_onnx()), reason="needs the export extra")

# All episodes are played at once, as one batch.
RUNTIME_ONLY = """
import pickle, sys
sys.modules.update(torch=None, sb3_shapefix=None, stable_baselines3=None, gymnasium=None)
import numpy as np, onnxruntime

session, steps = onnxruntime.InferenceSession(sys.argv[1]), pickle.load(sys.stdin.buffer)
batch, names, results = len(steps[0]["observation/count"]), [output.name for output in session.get_outputs()], []
state = {
    port.name: np.zeros((batch, *port.shape[1:]), np.float32)
    for port in session.get_inputs()
    if port.name.startswith("state/")
}
for inputs in steps:
    results.append(dict(zip(names, session.run(names, inputs | state))))
    state = {name: results[-1]["next_" + name] for name in state}
pickle.dump(results, sys.stdout.buffer)
"""


def graph_inputs(observation, masks):
    return {
        "observation/arm/0": observation["arm"][0],
        "observation/arm/1": observation["arm"][1],
        "observation/count": observation["count"],
        "observation/flags": observation["flags"],
        "action_masks/pick": masks["pick"],
        "action_masks/tools": masks["tools"],
    }


@needs_onnx
def test_onnxruntime_alone_repeats_the_training_stack_with_mixed_actions_masks_and_an_lstm(tmp_path, capsys):
    model = trained("MaskableRecurrentPPO", NESTED, MIXED, policy_kwargs={"n_lstm_layers": 2})
    episodes = played(model, 5)
    model.save(tmp_path / "model")
    assert main(["export", str(tmp_path / "model"), str(tmp_path / "policy.onnx")]) == 0
    assert "policy.onnx" in capsys.readouterr().out

    rows = [[graph_inputs(seen, masks) for seen, masks, _ in step] for step in zip(*episodes, strict=True)]
    steps = [{name: np.stack([row[name] for row in step]) for name in step[0]} for step in rows]
    command = [sys.executable, "-c", RUNTIME_ONLY, tmp_path / "policy.onnx"]
    results = pickle.loads(
        subprocess.run(command, input=pickle.dumps(steps), stdout=subprocess.PIPE, check=True).stdout
    )
    actions = [{key: step[f"action/{key}"][row] for key in MIXED} for row in range(5) for step in results]
    assert_same_actions(MIXED, actions, episodes)


@needs_onnx
def test_onnx_with_a_stacked_image_and_combined_choices(tmp_path):
    image = box(8, 8, 1, low=0, high=255, dtype=np.uint8)
    space = spaces.Dict(image=image, level=box(2, dtype=np.float64))
    sf.Agent(trained("DQN", space, CHOICES, lambda venv: VecFrameStack(venv, 2))).export(tmp_path / "policy.onnx")
    import onnxruntime

    session = onnxruntime.InferenceSession(str(tmp_path / "policy.onnx"))
    assert {port.name: (port.type, port.shape[1:]) for port in session.get_inputs() + session.get_outputs()} == {
        "observation/image": ("tensor(uint8)", [8, 8, 1]),
        "observation/level": ("tensor(double)", [2]),
        "action/pick": ("tensor(int64)", []),
        "action/tools": ("tensor(int64)", [2]),
        **{f"{when}state/frames/image": ("tensor(uint8)", [8, 8, 2]) for when in ("", "next_")},
        **{f"{when}state/frames/level": ("tensor(double)", [4]) for when in ("", "next_")},
    }


def test_pt2_ignores_padding_and_leaves_the_model_usable(tmp_path):
    space = spaces.Dict(
        graph=spaces.Graph(box(2), spaces.Discrete(2)), items=spaces.Sequence(spaces.Discrete(3, start=1))
    )
    observation = {"graph": spaces.GraphInstance(np.float32([[0, 1], [1, 0]]), [1], np.array([[0, 1]])), "items": (3,)}
    env = sf.AdaptEnv(Toy(space, BOXES, observe=lambda _: observation), max_length=2)
    model = small("SAC", env, use_sde=True).learn(12)
    sf.Agent(model).export(tmp_path / "policy.pt2")
    inputs = {
        "observation/graph/nodes:length": [2],
        "observation/graph/nodes": [[[0.0, 1.0], [1.0, 0.0]]],
        "observation/graph/edges:length": [1],
        "observation/graph/edges": [[1, 9, 9, -9]],
        "observation/graph/edges:links": [[[0, 1], [9, 9], [9, 9], [9, 9]]],
        "observation/items/items:length": [1],
        "observation/items/items": [[3, 0]],
    }
    outputs = th.export.load(tmp_path / "policy.pt2").module()(
        {name: th.tensor(inputs[name]) for name in sorted(inputs)}
    )
    expected = sf.Agent(model).act(observation)
    assert outputs["action/steps"][0].numpy() == expected["steps"]
    np.testing.assert_allclose(outputs["action/speed"][0].detach(), expected["speed"], atol=1e-4)
    assert th.distributions.Distribution._validate_args and model.learn(12).num_timesteps == 12


@pytest.mark.skipif(not hasattr(spaces, "OneOf"), reason="needs Gymnasium 1.0")
def test_a_one_of_action_gives_its_index_and_every_branch(tmp_path):
    model = trained("MaskablePPO", spaces.Discrete(9), spaces.OneOf([box(2), spaces.Discrete(3)]), lambda venv: venv)
    sf.Agent(model).export(tmp_path / "policy.pt2")
    masks = {"action_masks/0": th.tensor([[False, True]]), "action_masks/1/1": th.tensor([[False, False, True]])}
    outputs = th.export.load(tmp_path / "policy.pt2").module()({**masks, "observation": th.tensor([4])})
    assert (outputs["action/0"], outputs["action/1/0"].shape, outputs["action/1/1"]) == (1, (1, 2), 2)


def test_a_graph_that_differs_from_the_agent_is_not_written(tmp_path):
    class Contrary(sf.PPO):
        def predict(self, *args, **kwargs):
            action, state = super().predict(*args, **kwargs)
            return 1 - action, state

    (path := tmp_path / "policy.pt2").write_text("the last good one")
    with pytest.raises(sf.ExportError, match=r"differs from the agent.* for action, where"):
        sf.Agent(Contrary("MlpPolicy", Toy())).export(path)
    assert path.read_text() == "the last good one"


class Branching(FlattenExtractor):
    def forward(self, observations):
        return observations if observations.sum() > 0 else -observations


def test_what_cannot_be_exported_is_named(tmp_path, monkeypatch):
    texts = spaces.Dict(a=spaces.Text(3), b=spaces.Tuple([box(1), spaces.Text(2)]))
    with pytest.raises(sf.ExportError, match=r"\['a'\] is a Text and observation_space\['b'\]\[1\] is a Text"):
        sf.Agent(small("PPO", Toy(texts))).export(tmp_path / "policy.onnx")
    with pytest.raises(sf.ExportError, match="both be named 'observation/a/b'"):
        sf.Agent(small("PPO", Toy(spaces.Dict({"a/b": box(1), "a": spaces.Dict(b=box(1))})))).export("policy.pt2")
    agent = sf.Agent(small("PPO", Toy(), policy_kwargs={"features_extractor_class": Branching}))
    with pytest.raises(sf.ExportError, match="must not branch"):
        agent.export(tmp_path / "policy.pt2")
    with pytest.raises(sf.ExportError, match=r"Use \.onnx or \.pt2"):
        agent.export(tmp_path / "policy.zip")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    monkeypatch.setattr(th, "__version__", type(th.__version__)("2.5.1"))
    with pytest.raises(sf.ExportError, match=r"needs .*onnxscript.*torch 2.6 or later.*sb3-shapefix\[export\]"):
        agent.export(tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())
