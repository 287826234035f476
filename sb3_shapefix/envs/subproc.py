"""Upstream's SubprocVecEnv, with an AdaptEnv on each env and errors that reach the caller."""

import contextlib
import math
import multiprocessing
import pickle
import signal
from collections import deque
from collections.abc import Callable, Sequence
from copy import copy
from functools import cache
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn
from stable_baselines3.common.vec_env.subproc_vec_env import _worker

from sb3_shapefix.envs.adapt import CheckedVecEnv, VecEnvMember, require_alike
from sb3_shapefix.envs.remote import Failure
from sb3_shapefix.errors import InputError

# How long `close` waits for a worker that is still at work on something else, and then for its env's own `close`.
_BUSY_SECONDS, _CLOSE_SECONDS = 5, 60
_POLL_SECONDS = 0.2


def _serve(remote: Connection, parent_remote: Connection, env_fn: vec_env.CloudpickleWrapper) -> None:
    """Run upstream's worker loop. After an exception, report it and go on with the same env."""
    # Ctrl-C reaches every process of a terminal or a notebook. Only the caller decides whether it ends the envs.
    signal.signal(signal.SIGINT, lambda *_: None)
    make = cache(lambda: VecEnvMember(env_fn.var()))
    with remote, contextlib.suppress(EOFError, ConnectionError):
        while True:
            try:
                return _worker(remote, parent_remote, vec_env.CloudpickleWrapper(make))
            except Exception as error:
                failure = Failure(error)
            if not make.cache_info().currsize:  # there is no env: answer the first request, and end
                remote.recv()
                return remote.send(failure)
            remote.send(failure)


class _WorkerPipe:
    """The caller's end of a pipe. It raises a worker's exceptions, and never waits for a reply that cannot come."""

    def __init__(self, connection: Connection, process: BaseProcess, index: int) -> None:
        self._connection, self._process, self._index = connection, process, index
        self.replies: deque[bytes] = deque()  # received, and not yet read
        self._busy = False  # whether the worker owes a reply
        self._transferring = False  # it stays True if a transfer was interrupted, which leaves half a message

    def __getattr__(self, name: str) -> object:
        return getattr(self._connection, name)

    def send(self, request: tuple[str, object]) -> None:
        message = ForkingPickler.dumps(request)
        self.wait()
        self._transferring = True
        try:
            self._connection.send_bytes(message)
        except OSError:
            raise self._lost() from None
        self._busy, self._transferring = True, False

    def recv(self) -> tuple:
        if not self.replies:
            self.wait()
        if not self.replies:
            raise InputError("SubprocVecEnv has no step to wait for. Call step_wait() right after step_async().")
        return Failure.check(pickle.loads(self.replies.popleft()))

    def wait(self, seconds: float = math.inf) -> None:
        """Receive the reply that the worker owes, if any. Ctrl-C while waiting for it does no harm."""
        if self._transferring:
            raise self._lost()
        if not self._busy:
            return
        try:
            # A child of a dead worker may keep the pipe open, so the process is looked at too.
            while not self._connection.poll(_POLL_SECONDS):
                seconds -= _POLL_SECONDS
                if seconds <= 0 or not (self._process.is_alive() or self._connection.poll()):
                    raise EOFError
            self._transferring = True
            self.replies.append(self._connection.recv_bytes())
        except (EOFError, OSError):
            raise self._lost() from None
        self._busy = self._transferring = False

    def _lost(self) -> EOFError:
        self._process.join(_POLL_SECONDS)
        worker, code = f"Worker {self._index} of SubprocVecEnv (pid {self._process.pid})", self._process.exitcode
        if code is None:
            return EOFError(f"{worker} has exited or crashed, or Ctrl-C cut a message off. Make a new VecEnv.")
        return EOFError(f"{worker} has exited or crashed, with exit code {code}. DummyVecEnv will show where.")

    def request_close(self) -> None:
        with contextlib.suppress(EOFError):
            self.wait(_BUSY_SECONDS)
            self.replies.clear()
            return self.send(("close", None))
        self._process.kill()

    def finish_close(self) -> bytes | None:
        """End the worker. Return the failure that its env's ``close`` sent, if any."""
        self.replies.clear()
        with contextlib.suppress(EOFError):  # which is how a worker that has closed its env answers
            self.wait(_CLOSE_SECONDS)
        self.kill(patience=0 if self.replies else _BUSY_SECONDS)
        return self.replies.pop() if self.replies else None

    def kill(self, patience: float = 0) -> None:
        self._process.join(patience)
        self._process.kill()
        self._process.join()
        self._connection.close()


def _drop_unread_replies(pipes: Sequence[_WorkerPipe]) -> None:
    """An exception or Ctrl-C leaves replies behind, which must not pass for those to the next request."""
    for pipe in pipes:
        pipe.wait()
        pipe.replies.clear()


class SubprocVecEnv(CheckedVecEnv, vec_env.SubprocVecEnv):
    """
    Run each env in its own process. Any space is taken, and every step is checked.

    An exception in an env is raised here, with the worker's traceback as its cause.

    :param env_fns: Functions that each return a new env
    :param start_method: As for ``multiprocessing``; by default ``forkserver`` where there is one, else ``spawn``
    """

    def __init__(self, env_fns: list[Callable[[], gym.Env]], start_method: str | None = None) -> None:
        # Upstream's constructor is not called, because it offers no way to run anything around its worker loop.
        default = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
        context: Any = multiprocessing.get_context(start_method or default)
        self.waiting = self.closed = False
        self.processes = []
        pipes: list[_WorkerPipe] = []
        for env_fn in env_fns:
            ours, theirs = context.Pipe()
            worker = context.Process(
                target=_serve, args=(theirs, ours, vec_env.CloudpickleWrapper(env_fn)), daemon=True
            )
            worker.start()
            theirs.close()
            self.processes.append(worker)
            pipes.append(_WorkerPipe(ours, worker, len(pipes)))
        self.remotes = tuple(pipes)
        try:
            for pipe in pipes:
                pipe.send(("get_spaces", None))
            replies = [pipe.recv() for pipe in pipes]  # from all, as any of them may have failed to start
            require_alike(replies)
            vec_env.VecEnv.__init__(self, len(pipes), *replies[0])
        except BaseException:
            for pipe in pipes:
                pipe.kill()
            raise

    def _get_target_remotes(self, indices: VecEnvIndices) -> list[_WorkerPipe]:
        pipes = super()._get_target_remotes(indices)
        _drop_unread_replies(pipes)
        return pipes

    def reset(self) -> VecEnvObs:
        _drop_unread_replies(self.remotes)
        self.reset_count += 1
        return super().reset()

    def get_images(self) -> Sequence[np.ndarray | None]:
        _drop_unread_replies(self.remotes)
        return super().get_images()

    def step_async(self, actions: np.ndarray) -> None:
        _drop_unread_replies(self.remotes)
        super().step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        replies = [pipe.recv() for pipe in self.remotes]
        self.waiting = False
        observations, rewards, dones, self.buf_infos, self.reset_infos = map(list, zip(*replies, strict=True))
        # All has been checked, so np.array will do. It is several times quicker than upstream's np.stack.
        if isinstance(self.observation_space, gym.spaces.Dict):
            batch: VecEnvObs = {
                key: np.array([row[key] for row in observations]) for key in self.observation_space.spaces
            }
        else:
            batch = np.array(observations)
        # As in DummyVecEnv, `buf_infos` keeps its values when a wrapper above edits the infos.
        return batch, np.array(rewards), np.array(dones), [*map(copy, self.buf_infos)]

    def close(self) -> None:
        """End all workers, whatever state they are in. Then raise the first exception from an env's ``close``."""
        if self.closed:
            return
        for pipe in self.remotes:
            pipe.request_close()
        failures = [pipe.finish_close() for pipe in self.remotes]
        self.closed, self.waiting = True, False
        for failure in filter(None, failures):
            Failure.check(pickle.loads(failure))
