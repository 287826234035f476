"""Upstream's DummyVecEnv, with an AdaptEnv on each env and without its deep copies."""

from collections.abc import Callable
from copy import copy, deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_shapefix.envs.adapt import CheckedVecEnv, VecEnvMember, require_alike, single_env
from sb3_shapefix.spaces.values import all_within
from sb3_shapefix.type_aliases import Info

_IMMUTABLE = frozenset({bool, int, float, str, type(None), np.bool_, np.int64, np.float32, np.float64})


def _copy_info(info: Info) -> Info:
    if type(info) is not dict:
        return deepcopy(info)
    return {key: value if type(value) in _IMMUTABLE else deepcopy(value) for key, value in info.items()}


class DummyVecEnv(CheckedVecEnv, vec_env.DummyVecEnv):
    """
    Run envs one after another in this process. Any space is taken, and every step is checked.

    :param env_fns: Functions that each return a new env
    """

    def __init__(self, env_fns: list[Callable[[], gym.Env]]) -> None:
        envs = [single_env(make()) for make in env_fns]
        super().__init__([partial(VecEnvMember, env) for env in envs])
        require_alike([(env.observation_space, env.action_space) for env in self.envs])
        self._is_box = isinstance(self.observation_space, gym.spaces.Box)
        # `envs` holds what the caller made, as it does upstream.
        self._adapted, self._adapted_from, self.envs = self.envs, list(envs), envs

    def _adapted_envs(self) -> list:
        if self._adapted_from != self.envs:  # the caller has replaced one
            self._adapted, self._adapted_from = [VecEnvMember(env) for env in self.envs], list(self.envs)
        return self._adapted

    def reset(self) -> VecEnvObs:
        self.reset_count += 1
        envs, self.envs = self.envs, self._adapted_envs()
        try:
            return super().reset()
        finally:
            self.envs = envs

    def step_wait(self) -> VecEnvStepReturn:
        envs, actions, rewards, dones = self._adapted_envs(), self.actions, self.buf_rews, self.buf_dones
        # A Box's observations are checked all at once, in the batch. Others are read one by one.
        batch = self.buf_obs[None] if self._is_box else None  # type: ignore[index]
        shape, dtype = (None, None) if batch is None else (batch.shape[1:], batch.dtype)
        infos = []
        for index, env in enumerate(envs):
            observation, rewards[index], terminated, truncated, live_info = env.step(actions[index], batch is None)
            info = {} if type(live_info) is dict and not live_info else _copy_info(live_info)
            info["TimeLimit.truncated"] = truncated and not terminated
            dones[index] = done = terminated or truncated
            if batch is not None and (
                done
                or type(observation) is not np.ndarray
                or observation.dtype is not dtype
                or observation.shape != shape
            ):
                observation = env.read_step_observation(observation)
            if done:
                info["terminal_observation"] = observation
                observation, self.reset_infos[index] = env.reset()
            if batch is None:
                self._save_obs(index, observation)
            else:
                batch[index] = observation
            # A second copy, so that `buf_infos` keeps its values when a wrapper above edits the infos.
            self.buf_infos[index] = info
            infos.append(info.copy() if type(info) is dict else copy(info))
        if batch is not None and batch.dtype.kind == "f" and not all_within(batch):
            for env, row in zip(envs, batch, strict=True):
                env.read_step_observation(row)
        return self._obs_from_buf(), rewards.copy(), dones.copy(), infos

    def _obs_from_buf(self) -> VecEnvObs:
        if None in self.buf_obs:
            return self.buf_obs[None].copy()  # type: ignore[index]
        return type(self.buf_obs)((key, batch.copy()) for key, batch in self.buf_obs.items())

    def _get_target_envs(self, indices: VecEnvIndices) -> list[gym.Env]:
        envs = self._adapted_envs() if "_adapted" in vars(self) else self.envs
        return [envs[index] for index in self._get_indices(indices)]
