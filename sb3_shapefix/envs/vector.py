"""A Gymnasium vector env as a VecEnv, which resets an env in the step that ends its episode."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeGuard

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_shapefix.envs.api import attribute_owner, layers, set_attribute
from sb3_shapefix.envs.batches import batch_actions, copy_batch, equal_rows, get_row, replace_rows, split_infos
from sb3_shapefix.envs.remote import EnvDelegate, Failure, Reply, RunsBesideEnvs
from sb3_shapefix.envs.rollback import Rollback
from sb3_shapefix.errors import EnvContractError, InputError, UnsupportedSpaceError
from sb3_shapefix.spaces.masks import MaskReader
from sb3_shapefix.spaces.scalars import read_flags, read_rewards
from sb3_shapefix.spaces.tree import is_varying, path_name, walk_leaves
from sb3_shapefix.spaces.values import InvalidValue
from sb3_shapefix.type_aliases import Info

# Where Gymnasium 1, Gymnasium 0.29 and SuperSuit put an episode's last observation.
_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")


def is_vector_env(env: object) -> TypeGuard[VectorEnv]:
    return not isinstance(env, VecEnv) and isinstance(getattr(env, "unwrapped", env), VectorEnv)


def _autoreset_mode(env: VectorEnv) -> str:
    """The value of its ``AutoresetMode``. Gymnasium 0.29 and SuperSuit, which has no single spaces, declare none."""
    if gym.__version__.startswith("0.") or not hasattr(env.unwrapped, "single_observation_space"):
        return "SameStep"
    if isinstance(base := env.unwrapped, SyncVectorEnv | AsyncVectorEnv) and hasattr(base, "autoreset_mode"):
        return base.autoreset_mode.value  # some versions share one `metadata` between all vector envs of a class
    declared = env.metadata.get("autoreset_mode", "NextStep" if gym.__version__.startswith("1.0.") else None)
    mode = getattr(declared, "value", declared)
    if mode not in ("NextStep", "SameStep", "Disabled"):
        raise UnsupportedSpaceError(
            f"{type(env.unwrapped).__name__} does not say when it resets an env whose episode has ended. Set its "
            "metadata['autoreset_mode'] to a member of gymnasium.vector.AutoresetMode."
        )
    return mode


def _require_partial_resets(env: VectorEnv, mode: str) -> None:
    """Refuse the parts of Gymnasium that go wrong when only some envs are reset."""
    for layer in layers(env):
        if isinstance(layer, gym.wrappers.vector.NormalizeObservation | gym.wrappers.vector.NormalizeReward):
            raise UnsupportedSpaceError(
                f"The vector wrapper {type(layer).__name__} cannot reset only the envs whose episodes have ended. "
                "Use VecNormalize(sb3_shapefix.as_vec_env(env)) in its place."
            )
        if isinstance(layer, AsyncVectorEnv) and mode == "NextStep" and not layer.shared_memory:
            raise UnsupportedSpaceError(
                "An AsyncVectorEnv without shared memory spends a step on each reset, even if the env has been reset "
                "already. Make it with autoreset_mode='SameStep'."
            )


def _require_final_observations(env: VectorEnv) -> None:
    """Gymnasium 0.29 lets a wrapper of single envs wrap a vector env, where it sees only the batch."""
    for layer in layers(env):
        if isinstance(layer, gym.ObservationWrapper | gym.wrappers.NormalizeObservation):
            raise UnsupportedSpaceError(
                f"{type(layer).__name__} around a vector env does not convert an episode's last observation. Put it "
                "around each env, or use a VecEnv wrapper such as VecNormalize(sb3_shapefix.as_vec_env(env))."
            )


def _require_live_observations(env: AsyncVectorEnv) -> None:
    """Gymnasium reads its shared memory once. Arrays are views of it, but a string or a branch would never change."""
    for path, part in walk_leaves(env.single_observation_space):
        if env.shared_memory and is_varying(part):
            raise UnsupportedSpaceError(
                f"{path_name('observation_space', path)} is a {type(part).__name__}, which an AsyncVectorEnv with "
                "shared memory never updates. Wrap each of its envs in sb3_shapefix.AdaptEnv."
            )


class _SharedOptions(dict):
    """Gymnasium pops ``reset_mask`` on the way down, after which a wrapper would take the reset for a full one."""

    def pop(self, key: str, *default: object) -> object:
        return self.get(key, *default)


def _get_attribute(env: gym.Env, name: str) -> Any:
    return getattr(attribute_owner(env, name) or env, name)


def _call_method(env: gym.Env, name: str, args: tuple, kwargs: Mapping[str, object]) -> object:
    method = _get_attribute(env, name)
    return method if name == "action_masks" and not callable(method) else method(*args, **kwargs)


def _has_attribute(env: gym.Env, name: str) -> bool:
    return hasattr(attribute_owner(env, name) or env, name)


def _is_wrapped(env: gym.Env, wrapper_class: type) -> bool:
    return any(isinstance(layer, wrapper_class) for layer in layers(env))


class GymnasiumVecEnv(RunsBesideEnvs):
    """
    Shows ``vector_env`` as a VecEnv, in any autoreset mode, and records episode statistics as a Monitor does.

    Its observations are neither checked nor encoded: ``as_vec_env`` adds the layer that does so.
    """

    def __init__(self, vector_env: VectorEnv) -> None:
        self.vector_env, self._base = vector_env, vector_env.unwrapped
        self._name, self._mode = type(self._base).__name__, _autoreset_mode(vector_env)
        self._batched = not isinstance(self._base, SyncVectorEnv | AsyncVectorEnv)
        if isinstance(self._base, AsyncVectorEnv):
            _require_live_observations(self._base)
            self._base.set_attr(EnvDelegate.ATTRIBUTE, EnvDelegate())
        # SuperSuit's envs have only the spaces of one agent.
        observation_space = getattr(vector_env, "single_observation_space", None) or vector_env.observation_space
        action_space = getattr(vector_env, "single_action_space", None) or vector_env.action_space
        super().__init__(vector_env.num_envs, observation_space, action_space)
        self.shows_its_envs = not self._batched and observation_space is self._base.single_observation_space
        if self._mode == "SameStep":
            _require_final_observations(vector_env)
        else:
            _require_partial_resets(vector_env, self._mode)
        self._rollback = None
        # Gymnasium's own vector envs take a `reset_mask` since they have had `autoreset_mode`.
        if self._mode == "NextStep" and (self._batched or not hasattr(self._base, "autoreset_mode")):
            self._rollback = Rollback(vector_env)
        # Gymnasium's own classes respect that mask, so they are not checked: one of them may be adding noise.
        self._checks_resets = not all(type(layer).__module__.startswith("gymnasium.") for layer in layers(vector_env))
        self._monitored = self.run_beside_envs(_is_wrapped, Monitor)
        self._returns, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, np.int64)
        self._start_time = time.time()
        self.reset_count = 0

    @cached_property
    def _mask_reader(self) -> MaskReader:
        return MaskReader(self.action_space)

    def reset(self) -> Any:
        if any(options != self._options[0] for options in self._options):
            raise InputError(f"set_options() got different options for each env, but {self._name} takes one dict.")
        seed = None if self._seeds[0] is None else int(self._seeds[0])
        observations, infos = self.vector_env.reset(seed=seed, options=self._options[0] or None)
        self._reset_seeds()
        self._reset_options()
        self.reset_count += 1
        self.reset_infos = split_infos(infos, self.num_envs)
        self._returns[:] = self._lengths[:] = 0
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = batch_actions(self.action_space, actions)

    def step_wait(self) -> VecEnvStepReturn:
        count = self.num_envs
        observations, rewards, terminations, truncations, batched_infos = self.vector_env.step(self._actions)
        try:
            rewards = read_rewards(rewards, count)
            terminated = read_flags(terminations, "terminations", count)
            dones = terminated | read_flags(truncations, "truncations", count)
        except InvalidValue as invalid:
            raise EnvContractError(f"{self._name}.step() returned {invalid}") from None
        self._returns += rewards
        self._lengths += 1
        rewards, timeouts = rewards.astype(np.float32), (dones & ~terminated).tolist()
        infos = split_infos(batched_infos, count)
        ended = np.flatnonzero(dones).tolist()
        if ended and self._mode != "SameStep":
            observations = self._reset_ended(observations, dones, infos)
        for index in ended:
            if self._mode == "SameStep":
                infos[index] = self._final_info(index, infos[index], timeouts[index])
            self._record_episode(index, infos[index])
        for info, timeout in zip(infos, timeouts, strict=True):
            info["TimeLimit.truncated"] = timeout
        # As in DummyVecEnv, `buf_infos` keeps its values when a wrapper above edits the infos.
        self.buf_infos = infos
        return observations, rewards, dones, [info.copy() for info in infos]

    def _reset_ended(self, observations: object, dones: np.ndarray, infos: list[Info]) -> object:
        """Move the last observations of episodes into ``infos``, and return the batch with first ones instead."""
        space = self.observation_space
        last = copy_batch(space, observations)  # the env may write the next ones into the same arrays
        if self._rollback is not None:
            first, batched_infos = self._rollback.reset_ended(self.vector_env, dones, self._actions)
        else:
            options = dict if self.vector_env is self._base else _SharedOptions
            first, batched_infos = self.vector_env.reset(options=options(reset_mask=dones.copy()))
            if self._checks_resets and not equal_rows(space, last, first, ~dones):
                raise EnvContractError(
                    f"{self._name}.reset(options={{'reset_mask': ...}}) changed the observations of envs outside the "
                    "mask. Make the env and its vector wrappers leave those alone, or use the autoreset mode SAME_STEP."
                )
        reset_infos = split_infos(batched_infos, self.num_envs)
        for index in np.flatnonzero(dones).tolist():
            infos[index]["terminal_observation"] = get_row(space, last, index)
            self.reset_infos[index] = reset_infos[index]
        return replace_rows(space, last, first, dones)

    def _final_info(self, index: int, info: Info, timeout: bool) -> Info:
        """After a reset in the same step, ``info`` is the reset's, and holds the step's own."""
        last = [info.pop(key) for key in _FINAL_KEYS if key in info]
        if "final_info" in info:
            self.reset_infos[index], info = info, dict(info.pop("final_info") or {})
            if "episode" in self.reset_infos[index]:  # from a vector wrapper
                info.setdefault("episode", self.reset_infos[index].pop("episode"))
        if last:
            info["terminal_observation"] = last[0]
        elif timeout:
            raise EnvContractError(
                f"{self._name}.step() truncated an episode and reset the env, but gave no info['final_obs']. Add the "
                "episode's last observation there: its value stands for the rewards that the time limit cut off."
            )
        return info

    def _record_episode(self, index: int, info: Info) -> None:
        if not self._monitored[index]:
            elapsed = round(time.time() - self._start_time, 6)
            episode = {"r": round(float(self._returns[index]), 6), "l": int(self._lengths[index]), "t": elapsed}
            info.setdefault("episode", episode)
        self._returns[index] = self._lengths[index] = 0

    def run_beside_envs(self, function: Callable[..., Reply], *args: Any, indices: VecEnvIndices = None) -> list[Reply]:
        """A natively batched env has no single envs. It takes their place, and is asked once for all."""
        chosen = list(self._get_indices(indices))
        if isinstance(self._base, SyncVectorEnv):
            return [function(self._base.envs[index], *args) for index in chosen]
        if not isinstance(self._base, AsyncVectorEnv):
            return [function(self.vector_env, *args)] * len(chosen)
        pipes = [self._base.parent_pipes[index] for index in chosen]  # its own `call` always goes to all envs
        for pipe in pipes:
            pipe.send(("_call", (EnvDelegate.ATTRIBUTE, (function, *args), {})))
        return [Failure.check(reply) for reply, _ in [pipe.recv() for pipe in pipes]]

    def has_attr(self, attr_name: str) -> bool:
        return all(self.run_beside_envs(_has_attribute, attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list:
        return self.run_beside_envs(_get_attribute, attr_name, indices=indices)

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        if self._batched and indices is not None and set(self._get_indices(indices)) != set(range(self.num_envs)):
            raise InputError(f"set_attr() got indices, but the envs of {self._name} share their attributes.")
        self.run_beside_envs(set_attribute, attr_name, value, indices=indices)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list:
        chosen = list(self._get_indices(indices))
        results = self.run_beside_envs(_call_method, method_name, args, kwargs, indices=chosen)
        if self._batched and method_name == "action_masks":
            return list(self._mask_reader.read(results[0], self.num_envs)[chosen])
        return results

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        found = self.run_beside_envs(_is_wrapped, wrapper_class, indices=indices)
        # `evaluate_policy` uses the episode statistics only if it finds a Monitor.
        return [wrapped or wrapper_class is Monitor for wrapped in found]

    def get_images(self) -> Sequence[np.ndarray | None]:
        frames = self.vector_env.render()
        return [frames] if isinstance(frames, np.ndarray) and frames.ndim == 3 else list(frames)  # type: ignore[arg-type]

    def close(self) -> None:
        self.vector_env.close()
