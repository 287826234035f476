"""Upstream's SubprocVecEnv, with an AdaptEnv on each env and errors that reach the caller."""

import multiprocessing
import pickle
from collections.abc import Callable
from functools import cache
from multiprocessing.connection import Connection
from typing import Any

import gymnasium as gym
from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn
from stable_baselines3.common.vec_env.subproc_vec_env import _worker

from sb3_shapefix.envs.adapt import VecEnvMember, require_alike
from sb3_shapefix.envs.remote import Failure
from sb3_shapefix.errors import InputError


def _serve(remote: Connection, parent_remote: Connection, env_fn: vec_env.CloudpickleWrapper) -> None:
    """Run upstream's worker loop. After an exception, report it and go on with the same env."""
    make = cache(lambda: VecEnvMember(env_fn.var()))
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
    """The caller's end of a pipe. It raises failures, and drops replies that an exception left unread."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._unread = False

    def __getattr__(self, name: str) -> object:
        return getattr(self._connection, name)

    def send(self, request: tuple[str, object]) -> None:
        if self._unread:
            self._unread = False
            self._connection.recv_bytes()
        self._connection.send(request)
        self._unread = True

    def recv(self) -> tuple:
        if not self._unread:
            raise InputError("SubprocVecEnv has no step to wait for. Call step_wait() right after step_async().")
        try:
            message = self._connection.recv_bytes()
        except (EOFError, ConnectionError):
            raise EOFError("A worker of SubprocVecEnv has exited or crashed. DummyVecEnv will show where.") from None
        self._unread = False
        return Failure.check(pickle.loads(message))


class SubprocVecEnv(vec_env.SubprocVecEnv):
    """
    Run each env in its own process. Any fixed-size space is taken, and every step is checked.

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
        pipes = []
        for env_fn in env_fns:
            ours, theirs = context.Pipe()
            worker = context.Process(
                target=_serve, args=(theirs, ours, vec_env.CloudpickleWrapper(env_fn)), daemon=True
            )
            worker.start()
            theirs.close()
            self.processes.append(worker)
            pipes.append(_WorkerPipe(ours))
        self.remotes = tuple(pipes)
        try:
            for pipe in pipes:
                pipe.send(("get_spaces", None))
            replies = [pipe.recv() for pipe in pipes]  # from all, as any of them may have failed to start
            require_alike(replies)
            vec_env.VecEnv.__init__(self, len(pipes), *replies[0])
        except BaseException:
            self._terminate()
            raise

    def step_wait(self) -> VecEnvStepReturn:
        # As in DummyVecEnv, `buf_infos` keeps its values when a wrapper above edits the infos.
        observations, rewards, dones, self.buf_infos = super().step_wait()
        return observations, rewards, dones, [*map(dict.copy, self.buf_infos)]

    def close(self) -> None:
        self.waiting = False  # each pipe drops its own unread reply
        try:
            super().close()
        except (EOFError, ConnectionError):  # a worker has died
            self._terminate()

    def _terminate(self) -> None:
        for worker in self.processes:
            worker.terminate()
            worker.join()
        self.closed = True
