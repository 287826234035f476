"""Recorded episodes, and turning them into the steps that training would have stored."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common import vec_env
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize

from sb3_shapefix.envs.adapt import AdaptEnv
from sb3_shapefix.envs.dummy import DummyVecEnv
from sb3_shapefix.envs.preprocessing import per_key
from sb3_shapefix.envs.vec_wrappers import AdaptVecEnv
from sb3_shapefix.errors import EnvContractError, InputError
from sb3_shapefix.replay.episodes import end_episodes
from sb3_shapefix.replay.regroup import arrange
from sb3_shapefix.replay.storing import add, copied, with_terminal_observations
from sb3_shapefix.spaces.actions import ActionCodec
from sb3_shapefix.spaces.bounds import require_within_bounds
from sb3_shapefix.spaces.observations import max_lengths
from sb3_shapefix.spaces.reader import Reader
from sb3_shapefix.spaces.values import InvalidValue
from sb3_shapefix.type_aliases import Info, Observation

#: Wrappers that change nothing that is stored
_OBSERVERS = (AdaptVecEnv, vec_env.VecCheckNan, vec_env.VecMonitor, vec_env.VecVideoRecorder)


@dataclass
class Episode:
    """
    One recorded episode, as the env's ``reset`` and ``step`` gave and took it.

    Observations and actions are sequences of values. For a Dict space they may also be a dict of such sequences.

    :param observations: The one from ``reset``, and one for each step
    :param actions: One for each step
    :param rewards: One for each step
    :param terminated: What the last step returned. False if a time limit ended the episode, or the recording stopped
    :param infos: One for each step. Hindsight replay needs them if ``compute_reward`` reads them
    """

    observations: Sequence[Any] | Mapping[Any, Any] | np.ndarray
    actions: Sequence[Any] | Mapping[Any, Any] | np.ndarray
    rewards: Sequence[float] | np.ndarray
    terminated: bool
    infos: Sequence[Info] | None = None


class Step(NamedTuple):
    """One transition, as it is stored."""

    obs: dict
    next_obs: dict
    action: np.ndarray
    reward: float
    done: bool
    info: Info


def _by_step(values: Any) -> list:
    """Turn a dict of sequences, in which tuples may be nested, into a list with one value for each step."""

    def split(part: Any) -> list:
        if isinstance(part, Mapping):
            return [dict(zip(part, row, strict=True)) for row in split(tuple(part.values()))]
        return list(zip(*map(split, part), strict=True)) if isinstance(part, tuple) else list(part)

    return split(values) if isinstance(values, Mapping) else list(values)


def _checked(episode: object) -> Episode:
    """The same episode with lists in it, after checking that their lengths agree."""
    if not isinstance(episode, Episode):
        raise InputError(f"It is a {type(episode).__name__}. Pass Episode(observations, actions, rewards, terminated).")
    if np.size(episode.terminated) != 1:
        raise InputError("terminated has several values. Pass the one that the last step returned.")
    try:
        observations, actions = _by_step(episode.observations), _by_step(episode.actions)
        rewards = list(episode.rewards)
        infos = [{}] * len(actions) if episode.infos is None else _by_step(episode.infos)
    except (TypeError, ValueError) as error:
        raise InputError(f"Its parts cannot be split into steps ({error}). Pass a list for each.") from None
    if not actions or not len(observations) - 1 == len(actions) == len(rewards) == len(infos):
        raise InputError(
            f"It has {len(observations)} observations, {len(actions)} actions, {len(rewards)} rewards and {len(infos)} "
            "infos. Give one of each for every step, and also the observation from reset()."
        )
    return Episode(observations, actions, rewards, bool(episode.terminated), infos)


class Recording(gym.Env):
    """Plays one episode back, whatever the actions."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.episode = Episode([], [], [], False)
        self.n_steps = 0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[object, Info]:
        self.n_steps = 0
        return self.episode.observations[0], {}

    def step(self, action: object) -> tuple[object, float, bool, bool, Info]:
        episode, step = self.episode, self.n_steps
        self.n_steps += 1
        is_last = self.n_steps == len(episode.rewards)
        info = (episode.infos or ())[step]
        ends = is_last and episode.terminated, is_last and not episode.terminated
        return episode.observations[step + 1], episode.rewards[step], *ends, info


class Player:
    """
    Passes episodes through copies of the wrappers of ``venv``, up to the level that a buffer stores.

    :param native: The env's own observation space, if it is encoded
    """

    def __init__(self, venv: VecEnv, native: spaces.Space | None, action_codec: ActionCodec) -> None:
        layers, bottom = _layers_to_copy(venv)
        self._codec, self._action_reader = action_codec, Reader(action_codec.native, "Pass", root="action")
        space = bottom.observation_space if native is None else native
        lengths = max_lengths(space, bottom.observation_space)
        # A wrapper holds state for each env, so all of them play the same episode.
        self._recordings = [Recording(space, venv.action_space) for _ in range(venv.num_envs if layers else 1)]
        self._bottom = DummyVecEnv([partial(AdaptEnv, recording, lengths) for recording in self._recordings])
        self._venv: VecEnv = self._bottom
        for layer in layers:
            self._venv = _copy_onto(layer, self._venv)

    def play_all(self, episodes: Iterable[object]) -> list[Step]:
        steps: list[Step] = []
        for index, episode in enumerate(episodes):
            start = len(steps)
            try:
                for step in self._play(_checked(episode)):
                    steps.append(step)
            except (InputError, EnvContractError) as error:
                where = f"episode {index}" + f", after {len(steps) - start} valid steps" * (len(steps) > start)
                raise InputError(f"add_demonstrations() cannot store {where}. {error}") from None
        return steps

    def _play(self, episode: Episode) -> Iterator[Step]:
        for recording in self._recordings:
            recording.episode = episode
        obs: Observation = copied(self._venv.reset())  # type: ignore[arg-type]
        for count, action in enumerate(map(self._encode, episode.actions), start=1):
            sent = self._codec.decode(np.stack([action] * len(self._recordings)), len(self._recordings))
            new_obs, rewards, dones, infos = self._venv.step(sent.copy())
            same_actions = sent.dtype == object or np.array_equal(sent, self._bottom.actions)
            if not same_actions or self._recordings[0].n_steps != count % len(episode.rewards):
                raise InputError(
                    "A VecEnvWrapper of the model's env changes the actions or the number of steps, which cannot be "
                    "done to a recording. Make it a gymnasium.Wrapper, and record the episodes through it."
                )
            outcome = with_terminal_observations(obs, new_obs, dones, infos, None)  # type: ignore[arg-type]
            # A recorded info may have been through a Monitor, which counts other episodes than the stored ones.
            info = {key: value for key, value in infos[0].items() if key not in ("terminal_observation", "episode")}
            yield Step(_first_env(obs), _first_env(outcome), action, rewards[0], dones[0], info)
            obs = outcome

    def _encode(self, action: object) -> np.ndarray:
        try:
            require_within_bounds(self._codec.native, self._action_reader.read(action))
            encoded, _ = self._codec.encode(action)
        except InvalidValue as invalid:
            raise InputError(f"The next action is not in the action space: got {invalid}") from None
        return encoded.reshape(self._codec.space.shape or ())


def _first_env(batch: Observation) -> dict:
    return {key: array[0].copy() for key, array in per_key(batch).items()}


def _layers_to_copy(venv: VecEnv) -> tuple[list[VecEnvWrapper], VecEnv]:
    """The wrappers between the encoded observations and the stored ones, innermost first, and what they wrap."""
    layers: list[VecEnvWrapper] = []
    while isinstance(venv, VecEnvWrapper):
        if isinstance(venv, AdaptVecEnv) and venv.observation_space is not venv.venv.observation_space:
            break
        if isinstance(venv, VecNormalize):
            layers = [layer for layer in layers if isinstance(layer, vec_env.VecTransposeImage)]
        elif type(venv) not in _OBSERVERS:
            layers.insert(0, venv)
        venv = venv.venv
    return layers, venv


def _copy_onto(layer: VecEnvWrapper, venv: VecEnv) -> VecEnvWrapper:
    clone = object.__new__(type(layer))
    state = {name: value for name, value in vars(layer).items() if name != "class_attributes"}
    try:
        state = copy.deepcopy(state, {id(layer): clone, id(layer.venv): venv})
    except (TypeError, RecursionError) as error:
        raise InputError(
            f"The episodes must pass through a copy of {type(layer).__name__}, which cannot be copied ({error}). "
            "Add them before you wrap the env in it, and then call set_env()."
        ) from None
    vars(clone).update(state, class_attributes=layer.class_attributes)
    return clone


def add_steps(buffer: ReplayBuffer, steps: Sequence[Step]) -> None:
    """Store whole episodes through the buffer's own ``add``, one step for each of its envs at a time."""
    if not steps:
        return
    rows, ends = arrange(np.array([step.done for step in steps]), buffer.n_envs)
    if len(rows) > buffer.buffer_size - getattr(buffer, "optimize_memory_usage", False):
        raise InputError(
            f"add_demonstrations() got {len(steps)} steps, which would overwrite each other in a buffer of "
            f"{buffer.buffer_size * buffer.n_envs}. Raise buffer_size to at least {(len(rows) + 1) * buffer.n_envs}."
        )
    end_episodes(buffer)
    for row in rows:
        obs, next_obs, actions, rewards, dones, infos = zip(*(steps[index] for index in row), strict=True)
        split = ends[row] & ~np.array(dones)
        marked = [info | {"TimeLimit.truncated": True} if cut else info for info, cut in zip(infos, split, strict=True)]
        add(buffer, _stacked(obs), _stacked(next_obs), np.stack(actions), np.array(rewards), ends[row], marked)


def _stacked(observations: Sequence[dict]) -> Observation:
    batch = {key: np.stack([observation[key] for observation in observations]) for key in observations[0]}
    return batch.get(None, batch)
