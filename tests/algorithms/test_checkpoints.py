"""A checkpoint is never lost, and knows its env."""

import errno
import io
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import stat
import sys
import threading
import time
import zipfile
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import Toy, small, weights
from packaging.version import Version

import sb3_shapefix as sf
from sb3_shapefix.repros.scenario import UPSTREAM
from sb3_shapefix.repros.toys import box

fork = multiprocessing.get_context("fork")


@pytest.fixture
def model():
    return small("DQN", Toy()).learn(12)


def test_killed_while_saving(model, tmp_path):
    def save_for_ever(started):
        while True:
            started.set()
            model.save(tmp_path / "model")
            model.save_replay_buffer(tmp_path / "buffer")

    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    rng = random.Random(0)
    for _ in range(50):
        process = fork.Process(target=save_for_ever, args=(started := fork.Event(),))
        process.start()
        started.wait()
        time.sleep(rng.uniform(0, 0.04))
        process.kill()
        process.join()
        loaded = sf.DQN.load(tmp_path / "model")
        loaded.load_replay_buffer(tmp_path / "buffer")
        assert (weights(loaded) == weights(model)).all() and loaded.replay_buffer.pos == 12


@pytest.mark.parametrize("method", ["save", "save_replay_buffer"])
def test_a_failed_save_leaves_the_old_file_and_no_litter(model, tmp_path, method):
    save, path = getattr(model, method), tmp_path / "old.file"
    save(path)
    before = path.read_bytes()

    def save_to_a_full_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2,) * 2)
        with pytest.raises(OSError):
            save(path)

    process = fork.Process(target=save_to_a_full_disk)
    process.start()
    process.join()
    assert process.exitcode == 0
    model.lock = model.replay_buffer.lock = threading.Lock()
    with pytest.raises(TypeError, match="pickle"):
        save(path)
    assert os.listdir(tmp_path) == ["old.file"] and path.read_bytes() == before


def listing(folder):
    return {str(path.relative_to(folder)): path.lstat().st_mode for path in folder.rglob("*")}


@pytest.mark.filterwarnings("ignore:Path ")
@pytest.mark.parametrize(
    "name", ["new", "new.v1", "private", "link", "dangling", "a/b/c", "folder", "folder.d", "x" * 250]
)
def test_paths_behave_as_upstream(tmp_path, name):
    for side, library in ("ours", sf), ("theirs", UPSTREAM):
        root = tmp_path / side
        for folder in "folder", "folder.d":
            (root / folder).mkdir(parents=True)
        (root / "private.zip").touch(0o600)
        (root / "link.zip").symlink_to("private.zip")
        (root / "dangling.zip").symlink_to("folder/target.zip")
        small("A2C", Toy(), library=library).save(root / name)
    assert listing(tmp_path / "ours") == listing(tmp_path / "theirs")
    written = [
        [path.name for path in (tmp_path / side).rglob("*") if zipfile.is_zipfile(path)] for side in ("ours", "theirs")
    ]
    assert sorted(written[0]) == sorted(written[1]) != []


def test_write_protection(model, tmp_path):
    def as_a_user():
        os.chdir(tmp_path)
        if os.geteuid() == 0:
            os.setuid(65534)
        with pytest.raises(PermissionError):
            model.save("locked")
        model.save("sealed/open")

    model.save(tmp_path / "locked")
    (tmp_path / "sealed").mkdir()
    (tmp_path / "sealed/open.zip").touch()
    for name, mode in (".", 0o777), ("locked.zip", 0o444), ("sealed/open.zip", 0o666), ("sealed", 0o555):
        (tmp_path / name).chmod(mode)
    process = fork.Process(target=as_a_user)
    process.start()
    process.join()
    assert process.exitcode == 0 and zipfile.is_zipfile(tmp_path / "sealed/open.zip")


def test_a_file_that_cannot_be_swapped_is_written_in_place(model, tmp_path, monkeypatch):
    def busy(*_):  # as for a mount point
        raise OSError(errno.EBUSY, "Device or resource busy")

    (path := tmp_path / "model.zip").touch()
    monkeypatch.setattr(Path, "replace", busy)
    model.save(path)
    assert os.listdir(tmp_path) == ["model.zip"] and sf.DQN.load(path).num_timesteps == 12
    monkeypatch.setattr(shutil, "copyfile", busy)
    with pytest.raises(OSError, match=r"complete file is kept as .*\.tmp"):
        model.save(path)
    assert sf.DQN.load(next(tmp_path.glob(".*.tmp"))).num_timesteps == 12


def test_numpy_numbers_among_the_optimizers_settings():
    settings = {"weight_decay": np.float64(0.25), "betas": (np.float64(0.5), np.float64(0.75))}
    model = small("PPO", Toy(), policy_kwargs={"optimizer_kwargs": settings}).learn(8)
    model.save(file := io.BytesIO())
    for library in sf, UPSTREAM:
        group = library.PPO.load(file).policy.optimizer.param_groups[0]
        assert (group["weight_decay"], group["betas"]) == (0.25, (0.5, 0.75))
    assert type(model.policy.optimizer.param_groups[0]["weight_decay"]) is np.float64


@pytest.mark.skipif(Version(UPSTREAM.__version__) < Version("2.8"), reason="earlier releases let torch load anything")
def test_what_torch_refuses_to_load_is_named(model):
    model.policy.optimizer.param_groups[0]["share"] = Fraction(1, 3)
    model.save(file := io.BytesIO())
    with pytest.raises(sf.CheckpointError, match=r"has a fractions\.Fraction among.*add_safe_globals"):
        sf.DQN.load(file)


@pytest.mark.parametrize("name", ["PPO", "DQN", "TD3"])
def test_saving_and_predicting_from_a_second_thread(name):
    space = box(2, low=3, high=9, dtype=int) if name == "TD3" else spaces.Discrete(3, start=5)
    model, errors = small(name, Toy(None, space)).learn(16), []

    def learn():
        try:
            model.learn(160)
        except Exception as error:
            errors.append(error)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        (thread := threading.Thread(target=learn)).start()
        model.save(file := io.BytesIO())
        while thread.is_alive():
            assert all(space.contains(model.predict(np.zeros(3))[0]) for _ in range(20))
            model.save(file := io.BytesIO())
    finally:
        thread.join()
        sys.setswitchinterval(interval)
    assert not errors and type(model).load(file).native_action_space == space


def test_file_objects_stay_open_and_pipes_stay_pipes(model, tmp_path):
    with open(tmp_path / "file", "w+b") as file:
        model.save(file)
        assert sf.DQN.load(file).num_timesteps == 12 and not file.closed
    os.mkfifo(pipe := tmp_path / "pipe.zip")
    writer = threading.Thread(target=model.save, args=(pipe,))
    writer.start()
    assert sf.DQN.load(io.BytesIO(pipe.read_bytes())).num_timesteps == 12
    writer.join()
    assert stat.S_ISFIFO(pipe.stat().st_mode)


def test_damaged_and_missing_files_are_named(model, tmp_path):
    model.save(tmp_path / "run")
    model.save_replay_buffer(tmp_path / "run")
    (tmp_path / "run").mkdir()
    model.set_parameters(tmp_path / "run")
    flipped = bytearray((tmp_path / "run.zip").read_bytes())
    flipped[99] ^= 1
    with pytest.raises(sf.CheckpointError, match="damaged"):
        sf.DQN.load(io.BytesIO(flipped))
    for name, load in (
        ("run.zip", sf.DQN.load),
        ("run.zip", model.set_parameters),
        ("run.pkl", model.load_replay_buffer),
    ):
        os.truncate(tmp_path / name, 999)
        with pytest.raises(sf.CheckpointError, match=f"{name} is cut off"):
            load(tmp_path / "run")
    with pytest.raises(FileNotFoundError, match="absent"):
        sf.DQN.load(tmp_path / "absent")


def test_a_later_layout_is_refused(model, tmp_path):
    model._layout["version"] += 1
    model.save(tmp_path / "model")
    assert json.loads(zipfile.ZipFile(tmp_path / "model.zip").read("data"))["_layout"]["version"] == 3
    with pytest.raises(sf.CheckpointError, match="later release"):
        sf.DQN.load(tmp_path / "model")


def nested(start=5, key="grip"):
    return spaces.Dict(arm=spaces.Tuple([box(1), spaces.Dict({key: spaces.Discrete(3, start=start)})]))


@pytest.mark.parametrize(
    ("made_for", "given", "message"),
    [
        (
            (nested(), nested()),
            (nested(7), nested()),
            r"observation_space\['arm'\]\[1\]\['grip'\] is Discrete\(3, start=7",
        ),
        ((nested(), nested()), (nested(), nested(7)), r"action_space\['arm'\]\[1\]\['grip'\] is Discrete\(3, start=7"),
        ((nested(), None), (nested(key="claw"), None), r"\['arm'\]\[1\] is a Dict with the keys \['claw'\]"),
        ((None, spaces.Discrete(3)), (None, spaces.Discrete(3, start=1)), r"action_space is Discrete\(3, start=1\)"),
        ((None, spaces.Discrete(3, start=1)), (None, spaces.Discrete(3)), r"action_space is Discrete\(3\)"),
        ((spaces.Dict(a=box(2)), None), (spaces.Dict(a=box(3)), None), r"observation_space\['a'\] is Box"),
        ((box(3), None), (nested(), None), "observation_space is a Dict"),
    ],
)
def test_other_native_spaces_are_refused(made_for, given, message):
    model, file = small("PPO", Toy(*made_for)), io.BytesIO()
    model.save(file)
    with pytest.raises(sf.SpaceMismatchError, match=message):
        sf.PPO.load(file, Toy(*given))
    with pytest.raises(sf.SpaceMismatchError, match=message):
        model.set_env(Toy(*given))
    assert sf.PPO.load(file, Toy(*made_for)).learn(8).num_timesteps == 8


def saved(model):
    model.save(file := io.BytesIO())
    return file


INTEGERS = box(2, low=-90, high=90, dtype=np.int64)
OFFSETS = [spaces.Discrete(3, start=-1), spaces.MultiDiscrete([3, 3], start=[0, 1])]


def test_upstream_checkpoints_on_an_integer_box_keep_their_meaning():
    theirs = small("PPO", Toy(None, INTEGERS), library=UPSTREAM)
    theirs.policy.action_net.bias.data += 7.3
    expected, file = np.rint(theirs.predict(np.ones(3), deterministic=True)[0]), saved(theirs)
    for _ in range(2):
        ours = sf.PPO.load(file, Toy(None, INTEGERS))
        np.testing.assert_array_equal(ours.predict(np.ones(3), deterministic=True)[0], expected)
        file = saved(ours)
    ours.set_parameters(theirs.get_parameters())
    assert ours.learn(8).num_timesteps == 8


@pytest.mark.parametrize("space", OFFSETS)
def test_upstream_checkpoints_on_an_offset_are_refused_with_a_remedy_that_works(space):
    theirs = small("PPO", Toy(None, space), library=UPSTREAM)
    with pytest.raises(sf.CheckpointError, match="Upstream ignores `start`"):
        sf.PPO.load(saved(theirs))
    plain = spaces.Discrete(3) if isinstance(space, spaces.Discrete) else spaces.MultiDiscrete([3, 3])
    ours = sf.PPO.load(saved(theirs), Toy(None, plain), custom_objects={"action_space": plain})
    np.testing.assert_array_equal(*(model.predict(np.ones(3), deterministic=True)[0] for model in (ours, theirs)))


@pytest.mark.parametrize("space", [INTEGERS, box(1, low=0, high=9, dtype=np.float16), *OFFSETS])
def test_set_parameters_takes_only_weights_with_the_same_meaning(space):
    theirs, model = (small("PPO", Toy(None, space), library=library, seed=1) for library in (UPSTREAM, sf))
    ours, before = small("PPO", Toy(None, space), seed=2), weights(model)
    for source in saved(theirs), theirs.get_parameters():
        with pytest.raises(sf.CheckpointError, match="trained for upstream's raw outputs"):
            model.set_parameters(source)
    assert (weights(model) == before).all()
    th.save(ours.policy.state_dict(), file := io.BytesIO())
    state_dicts = th.load(io.BytesIO(file.getvalue()), weights_only=True), dict(ours.policy.state_dict())
    for source in saved(ours), ours.get_parameters(), *({"policy": state} for state in state_dicts):
        model.policy.load_from_vector(before.copy())
        model.set_parameters(source, exact_match=False)
        assert (weights(model) == weights(ours)).all()


def test_rescaled_weights_do_not_go_into_a_model_from_upstream():
    model = sf.PPO.load(saved(small("PPO", Toy(None, INTEGERS), library=UPSTREAM)))
    with pytest.raises(sf.CheckpointError, match="trained for this package's"):
        model.set_parameters(small("PPO", Toy(None, INTEGERS)).get_parameters())


def test_upstream_checkpoints_on_observations_that_are_encoded_here():
    make = lambda: Toy(spaces.Discrete(3, start=1))  # noqa: E731
    with pytest.raises(sf.SpaceMismatchError, match="Upstream trained it on observations that are encoded here"):
        sf.PPO.load(saved(small("PPO", make(), library=UPSTREAM)), make())


def test_upstream_refuses_a_model_whose_actions_it_would_not_decode(monkeypatch):
    file = saved(small("SAC", Toy(None, box(1, low=0, high=100, dtype=np.int64))))
    with pytest.raises(ValueError, match=r"sb3_shapefix.* not a Gymnasium space"):
        UPSTREAM.SAC.load(file)
    monkeypatch.setitem(sys.modules, "sb3_shapefix.algorithms.checkpoint", None)
    with pytest.raises(ImportError, match="sb3_shapefix"):
        UPSTREAM.SAC.load(file)


def test_custom_objects_are_native_spaces():
    small("PPO", Toy(nested(), spaces.Discrete(3, start=1))).save(file := io.BytesIO())
    env = Toy(nested(), spaces.Discrete(3, start=11))
    replaced = {"observation_space": env.observation_space, "action_space": env.action_space}
    sf.PPO.load(file, env, custom_objects=replaced).learn(8)
    assert min(env.actions) >= 11


def test_a_replay_buffer_that_does_not_fit_is_not_added_to(tmp_path):
    space = box(1, low=0, high=100, dtype=np.int64)
    small("SAC", Toy(None, space), library=UPSTREAM).save_replay_buffer(tmp_path / "b")
    model = small("SAC", Toy(None, space))
    with pytest.raises(sf.CheckpointError, match="Start with an empty buffer"):
        model.load_replay_buffer(tmp_path / "b")
        model.learn(4)
