"""Upstream's SubprocVecEnv, with an AdaptEnv on each env and errors that reach the caller."""

import contextlib
import multiprocessing
import pickle
import signal
from collections.abc import Callable, Sequence
from copy import copy
from functools import cache
from multiprocessing.connection import Connection
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn
from stable_baselines3.common.vec_env.subproc_vec_env import _worker

from sb3_shapefix.envs.adapt import CheckedVecEnv, VecEnvMember, require_alike
from sb3_shapefix.envs.remote import Failure
from sb3_shapefix.envs.worker_pipe import DeferredInterrupt, WorkerPipe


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


def _drop_unread_replies(pipes: Sequence[WorkerPipe]) -> None:
    for pipe in pipes:
        pipe.drop_replies()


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
        self._deferred = DeferredInterrupt()
        pipes: list[WorkerPipe] = []
        for env_fn in env_fns:
            ours, theirs = context.Pipe()
            worker = context.Process(
                target=_serve, args=(theirs, ours, vec_env.CloudpickleWrapper(env_fn)), daemon=True
            )
            worker.start()
            theirs.close()
            self.processes.append(worker)
            pipes.append(WorkerPipe(ours, worker, len(pipes), self._deferred))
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

    def _get_target_remotes(self, indices: VecEnvIndices) -> list[WorkerPipe]:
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
        with self._deferred:  # once for all pipes, which is cheaper
            super().step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        for pipe in self.remotes:
            pipe.wait()
        with self._deferred:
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
