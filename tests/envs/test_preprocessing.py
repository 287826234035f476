"""Recording the wrappers of a VecEnv, carrying the record out, and applying it to another VecEnv."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from helpers import Toy
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor, VecNormalize, VecTransposeImage

import sb3_shapefix as sf
from sb3_shapefix.envs.preprocessing import Preprocessor, record_preprocessing, wrappers_of
from sb3_shapefix.envs.restore import apply_preprocessing
from sb3_shapefix.repros.toys import box

pytestmark = pytest.mark.filterwarnings("ignore:The environment is already wrapped")

IMAGE = box(6, 7, 1, low=0, high=255, dtype=np.uint8)
VECTOR = box(3, low=10, high=20)
BOTH = spaces.Dict(image=IMAGE, vector=VECTOR)
stack = partial(VecFrameStack, n_stack=3)


def sample(space, seed):
    space.seed(seed)
    return space.sample()


def build(space, *wrappers, steps=0):
    source = copy.deepcopy(space)  # VecNormalize edits the env's own space, which Toy would sample
    venv = sf.make_vec_env(partial(Toy, space, reward=lambda *_: 3.0, observe=lambda step: sample(source, step)))
    for wrap in wrappers:
        venv = wrap(venv)
    if steps:
        episode(venv, steps)
    return venv


def episode(venv, steps=4):
    return [copy.deepcopy(venv.step([0])[0] if step else venv.reset()) for step in range(steps + 1)]


def frozen(venv):
    for layer in wrappers_of(venv):
        layer.training = False
    return venv


STACKS = [
    (VECTOR, [partial(VecNormalize, clip_obs=1, epsilon=0.1), stack]),
    (box(2, 3, dtype=np.float64), [partial(stack, channels_order="first"), VecMonitor, VecNormalize]),
    (IMAGE, [VecTransposeImage, stack, VecNormalize]),
    (BOTH, [partial(VecNormalize, norm_obs_keys=["vector"]), stack, VecTransposeImage]),
    (BOTH, [VecNormalize]),
]


@pytest.mark.parametrize(("space", "wrappers"), STACKS)
def test_a_record_repeats_the_wrappers_exactly(space, wrappers):
    trained = frozen(build(space, *wrappers, steps=9))
    content = pickle.dumps(record_preprocessing(trained))
    assert b"sb3_shapefix" not in content and b"stable_baselines3" not in content
    record, expected = pickle.loads(content), episode(trained)

    frames = None
    for raw, wanted in zip(episode(build(space)), expected, strict=True):
        seen, frames = Preprocessor(record)(raw, frames)
        np.testing.assert_equal(seen, wanted)

    bare = build(space)
    restored = apply_preprocessing(record, bare, "load()")
    assert restored.observation_space == trained.observation_space and bare.observation_space == space
    np.testing.assert_equal(episode(restored), expected)


@pytest.mark.parametrize("trained_with", [[VecNormalize, stack], [stack, VecNormalize]])
@pytest.mark.parametrize("given", [[VecNormalize], [stack], [stack, VecMonitor], None])
def test_missing_wrappers_go_in_their_place(trained_with, given):
    trained = build(VECTOR, *trained_with, steps=9)
    venv = build(VECTOR, *(given or trained_with))
    layers = wrappers_of(venv)
    restored = apply_preprocessing(record_preprocessing(trained), venv, "load()")
    np.testing.assert_equal(episode(frozen(restored)), episode(frozen(trained)))
    assert wrappers_of(venv) == layers, "the caller's stack keeps its layers"


def test_a_fresh_normalizer_gets_the_statistics_and_the_settings_that_it_left_open():
    trained = build(VECTOR, partial(VecNormalize, clip_obs=2, gamma=0.5, clip_reward=3), steps=9)
    fresh = build(VECTOR, partial(VecNormalize, clip_reward=7))
    fresh.reset()
    assert apply_preprocessing(record_preprocessing(trained), fresh, "load()") is fresh
    np.testing.assert_equal([vars(fresh.obs_rms), vars(fresh.ret_rms)], [vars(trained.obs_rms), vars(trained.ret_rms)])
    assert (fresh.clip_obs, fresh.gamma, fresh.clip_reward, fresh.training) == (2, 0.5, 7, True)


def test_own_statistics_are_left_alone(tmp_path):
    record = record_preprocessing(build(VECTOR, VecNormalize, steps=9))
    build(VECTOR, VecNormalize, steps=3).save(tmp_path / "statistics")
    loaded, by_hand = build(VECTOR, partial(VecNormalize.load, tmp_path / "statistics")), build(VECTOR, VecNormalize)
    by_hand.obs_rms.mean[:] = 15
    for venv in (loaded, by_hand):
        mean = venv.obs_rms.mean.copy()
        assert apply_preprocessing(record, venv, "load()") is venv
        np.testing.assert_equal(venv.obs_rms.mean, mean)


def test_statistics_from_one_checkpoint_give_way_to_those_of_the_next():
    early, late = (build(VECTOR, VecNormalize, steps=steps) for steps in (3, 9))
    venv = build(VECTOR, VecNormalize)
    for trained in (early, late):
        apply_preprocessing(record_preprocessing(trained), venv, "load()")
        np.testing.assert_equal(venv.obs_rms.mean, trained.obs_rms.mean)
    apply_preprocessing(record_preprocessing(early), venv, "evaluate_policy()", "evaluating")
    np.testing.assert_equal(venv.obs_rms.mean, late.obs_rms.mean, "a model may be training with them")


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (partial(build, VECTOR, VecNormalize, VecNormalize), sf.InputError, "2 VecNormalize wrappers"),
        (partial(build, VECTOR, stack, VecNormalize), sf.SpaceMismatchError, r"VecFrameStack\(VecNormalize\(env\)\)"),
        (partial(build, box(4)), sf.SpaceMismatchError, r"shape \(3,\).* shape \(4,\)"),
    ],
)
def test_a_stack_that_cannot_be_right_is_named(given, error, message):
    with pytest.raises(error, match=message):
        apply_preprocessing(record_preprocessing(build(VECTOR, VecNormalize, stack, steps=3)), given(), "load()")
