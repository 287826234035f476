"""SubprocVecEnv reports what goes wrong in a worker, and never hangs."""

import os
import signal
import threading
import time
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from helpers import Toy, small

import sb3_shapefix as sf
from sb3_shapefix.envs import worker_pipe
from sb3_shapefix.repros.toys import box

forked = partial(sf.SubprocVecEnv, start_method="fork")


def test_any_worker_exception_arrives():
    class Awkward(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} {second}")

    class Unreadable:
        def __reduce__(self):
            return int, ("x",)

    class Failing(Toy):
        def fail(self):
            raise Awkward("no", "fuel")

        def unreadable(self):
            return Unreadable()

    venv = forked([Failing, Failing])
    with pytest.raises(RuntimeError, match="Awkward: no fuel"):
        venv.env_method("fail")
    with pytest.raises(ValueError, match="invalid literal"):
        venv.env_method("unreadable")
    with pytest.raises(AttributeError, match="missing"):
        venv.get_attr("missing")
    venv.reset()
    with pytest.raises(sf.InputError, match="no step to wait for"):
        venv.step_wait()
    venv.step_async(np.array([0, 7]))
    venv.close()
    assert [process.exitcode for process in venv.processes] == [0, 0]


def test_a_failed_start_and_a_dead_worker_do_not_hang():
    with pytest.raises(sf.UnsupportedSpaceError, match="needs a bound"):
        forked([Toy, partial(Toy, spaces.Sequence(box(1)))])
    venv = forked([Toy, partial(Toy, observe=lambda step: os._exit(1))])
    with pytest.raises(EOFError, match=r"Worker 1 .* exited or crashed"):
        venv.reset()
    venv.close()
    assert not any(process.is_alive() for process in venv.processes)


class Interrupting(Toy):
    """Sends Ctrl-C to the caller and to itself, as a terminal does, and is then busy for ``seconds``."""

    def interrupt(self, seconds):
        time.sleep(0.05)
        os.kill(os.getppid(), signal.SIGINT)
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(seconds)
        return "late"


@pytest.fixture
def interruptible():
    """A test process that was started in the background ignores Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals reach only the main thread")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_it_can_be_used_again_after_ctrl_c(interruptible):
    venv = forked([Interrupting, partial(Toy, length=7)])
    with pytest.raises(KeyboardInterrupt):
        venv.env_method("interrupt", 0.1, indices=0)
    assert venv.get_attr("length") == [5, 7]
    assert small("PPO", venv).learn(16).num_timesteps == 16
    venv.close()
    assert [process.exitcode for process in venv.processes] == [0, 0]


@pytest.mark.parametrize("method", ["_send", "_recv"])
def test_ctrl_c_in_the_middle_of_a_message(interruptible, monkeypatch, method):
    venv = forked([Toy, partial(Toy, length=7)])
    venv.reset()
    connection = venv.remotes[0]._connection
    transfer = getattr(connection, method)

    def interrupted(*args):
        monkeypatch.undo()
        result = transfer(*args)
        signal.raise_signal(signal.SIGINT)
        return result

    monkeypatch.setattr(connection, method, interrupted)
    with pytest.raises(KeyboardInterrupt):
        venv.step([0, 0])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert (venv.get_attr("t"), venv.get_attr("length")) == ([1, 1], [5, 7])
    venv.close()


def test_close_ends_a_worker_that_is_stuck(interruptible, monkeypatch):
    monkeypatch.setattr(worker_pipe, "_BUSY_SECONDS", 0)
    venv = forked([Interrupting])
    with pytest.raises(KeyboardInterrupt):
        venv.env_method("interrupt", 3600)
    venv.close()
    assert not venv.processes[0].is_alive()


def test_close_raises_what_an_env_raised_and_ends_all_workers():
    class Stubborn(Toy):
        def close(self):
            raise OSError("the simulator is gone")

    venv = forked([Stubborn, Toy, Stubborn])
    with pytest.raises(OSError, match="simulator is gone"):
        venv.close()
    assert not any(process.is_alive() for process in venv.processes)
    venv.close()


def test_a_dead_worker_is_named_though_its_child_keeps_the_pipe_open():
    gate, keeper = os.pipe()

    class Forking(Toy):
        def crash(self):
            if not os.fork():
                os.close(keeper)
                os.read(gate, 1)
            os._exit(3)

    venv = forked([Forking])
    with pytest.raises(EOFError, match=r"Worker 0 .* exit code 3"):
        venv.env_method("crash")
    venv.close()
    os.close(keeper)
    os.close(gate)


def test_one_env_may_be_asked_twice():
    venv = forked([partial(Toy, length=3), Toy])
    assert venv.get_attr("length", [0, 1, 0, 0]) == [3, 5, 3, 3]
    venv.close()
