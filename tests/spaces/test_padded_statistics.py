"""Observations of varying size under VecNormalize and VecFrameStack."""

import copy
from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import assert_identical, small, varying_env
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import sb3_shapefix as sf
from sb3_shapefix.networks.extractors import PaddedExtractor
from sb3_shapefix.repros.toys import box
from sb3_shapefix.spaces.statistics import exclude_padding

SPACE = spaces.Dict(
    prices=spaces.Sequence(box(2, 2, low=100, high=200)),
    roads=spaces.Graph(box(1), spaces.Discrete(2)),
    note=spaces.Text(4, min_length=0),
    time=box(1),
)
STRUCTURE = ["prices/items:mask", "roads/nodes:mask", "roads/edges:mask", "roads/edges:links", "note:tokens"]


def make_venv(max_length=3, n_stack=1, **options):
    def make(seed):
        return sf.AdaptEnv(varying_env(SPACE, seed=seed), max_length=max_length)

    return VecNormalize(VecFrameStack(sf.DummyVecEnv([partial(make, 0), partial(make, 1)]), n_stack), **options)


def run(venv, n_steps=12):
    """Return the last observation, and each one as it was before normalisation."""
    observation, originals = venv.reset(), [venv.get_original_obs()]
    for _ in range(n_steps):
        observation = venv.step(np.zeros(2, int))[0]
        originals.append(venv.get_original_obs())
    return observation, {key: np.concatenate([row[key] for row in originals]) for key in observation}


@pytest.mark.parametrize("n_stack", [1, 3])
@pytest.mark.parametrize("warmed_up", [False, True])
def test_the_statistics_are_those_of_the_real_items(n_stack, warmed_up):
    venv = make_venv(n_stack=n_stack)
    if not warmed_up:
        exclude_padding(venv)
    _, seen = run(venv)
    exclude_padding(venv)
    frames = zip(*(np.split(seen[key], n_stack, -1) for key in ("prices/items", "prices/items:mask")), strict=True)
    items = np.concatenate([prices[mask[..., 0] == 1] for prices, mask in frames])
    statistics = venv.obs_rms["prices/items"]
    np.testing.assert_allclose(statistics.mean, np.tile(items.mean(0), (3, 1, n_stack)), rtol=1e-4)
    np.testing.assert_allclose(statistics.var, np.tile(items.var(0), (3, 1, n_stack)), rtol=1e-3)
    observation = venv.reset()
    for key in STRUCTURE:
        assert_identical(observation[key], venv.get_original_obs()[key])


@pytest.mark.parametrize("n_stack", [1, 2])
def test_more_padding_gives_the_same_features(n_stack):
    def features(max_length):
        venv = make_venv(max_length, n_stack)
        exclude_padding(venv)
        observation, _ = run(venv)
        th.manual_seed(0)
        return PaddedExtractor(venv.observation_space)({key: th.tensor(a).float() for key, a in observation.items()})

    th.testing.assert_close(features(3), features(8))


def test_saved_and_copied_statistics_go_on_alike(tmp_path):
    original, copied = make_venv(norm_obs_keys=["prices/items"]), make_venv(norm_obs_keys=["prices/items"])
    exclude_padding(original)
    original.save(tmp_path / "statistics.pkl")
    loaded = VecNormalize.load(tmp_path / "statistics.pkl", make_venv().venv)
    copied.obs_rms = copy.deepcopy(original.obs_rms)
    expected, *others = (run(venv)[0]["prices/items"] for venv in (original, loaded, copied))
    np.testing.assert_array_equal(others, [expected, expected])


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_a_model_sets_up_its_env_and_that_of_upstreams_eval_callback(name):
    venv, evaluation = make_venv(n_stack=2), make_venv(n_stack=2, training=False)
    callback = EvalCallback(evaluation, n_eval_episodes=2, eval_freq=8, warn=False, verbose=0)
    small(name, venv).learn(16, callback)
    assert callback.last_mean_reward == 0
    for normalizer in venv, evaluation:
        assert set(normalizer.norm_obs_keys).isdisjoint(STRUCTURE)
        assert normalizer.obs_rms["prices/items"].mean.min() > 100


def test_frames_stacked_along_the_items_are_refused():
    with pytest.raises(sf.UnsupportedSpaceError, match="along its first axis"):
        small("PPO", VecFrameStack(make_venv().unwrapped, 2, channels_order="first"))
