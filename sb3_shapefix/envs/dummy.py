"""Upstream's DummyVecEnv, with an AdaptEnv on each env and without its deep copies."""

from collections.abc import Callable
from copy import copy, deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_shapefix.envs.adapt import CheckedVecEnv, VecEnvMember, require_alike, single_env

_IMMUTABLE = frozenset({bool, int, float, str, type(None), np.bool_, np.int64, np.float32, np.float64})


class DummyVecEnv(CheckedVecEnv, vec_env.DummyVecEnv):
    """
    Run envs one after another in this process. Any space is taken, and every step is checked.

    :param env_fns: Functions that each return a new env
    """

    def __init__(self, env_fns: list[Callable[[], gym.Env]]) -> None:
        envs = [single_env(make()) for make in env_fns]
        super().__init__([partial(VecEnvMember, env) for env in envs])
        require_alike([(env.observation_space, env.action_space) for env in self.envs])
        # `envs` holds what the caller made, as it does upstream.
        self._adapted, self._adapted_from, self.envs = self.envs, list(envs), envs

    def _adapted_envs(self) -> list[gym.Env]:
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
        actions, rewards, dones, kept_infos = self.actions, self.buf_rews, self.buf_dones, self.buf_infos
        batch = self.buf_obs.get(None)  # type: ignore[call-overload]
        save_observation = self._save_obs if batch is None else batch.__setitem__
        infos = []
        for index, env in enumerate(self._adapted_envs()):
            observation, rewards[index], terminated, truncated, info = env.step(actions[index])
            plain = type(info) is dict
            if not plain:
                info = deepcopy(info)
            elif info:
                info = {key: value if type(value) in _IMMUTABLE else deepcopy(value) for key, value in info.items()}
            else:
                info = {}
            info["TimeLimit.truncated"] = truncated and not terminated
            dones[index] = done = terminated or truncated
            if done:
                info["terminal_observation"] = observation
                observation, self.reset_infos[index] = env.reset()
            save_observation(index, observation)
            # A second copy, so that `buf_infos` keeps its values when a wrapper above edits the infos.
            kept_infos[index] = info
            infos.append(info.copy() if plain else copy(info))
        return self._obs_from_buf(), rewards.copy(), dones.copy(), infos

    def _obs_from_buf(self) -> VecEnvObs:
        if None in self.buf_obs:
            return self.buf_obs[None].copy()  # type: ignore[index]
        return type(self.buf_obs)((key, batch.copy()) for key, batch in self.buf_obs.items())

    def _get_target_envs(self, indices: VecEnvIndices) -> list[gym.Env]:
        envs = self._adapted_envs() if "_adapted" in vars(self) else self.envs
        return [envs[index] for index in self._get_indices(indices)]
