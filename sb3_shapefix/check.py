"""``check_env``: try an env out, and report what this package makes of it."""

import copy
from collections.abc import Iterable, Iterator

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_shapefix.envs.adapt import VecEnvMember, single_env
from sb3_shapefix.envs.api import find_attribute
from sb3_shapefix.envs.checked import CheckedEnv
from sb3_shapefix.errors import EnvContractError, InputError, ShapefixError
from sb3_shapefix.her.describe import describe_relabelling, is_goal_env
from sb3_shapefix.spaces.actions import ActionCodec, ActionKind, MixedBox, algorithms_for, why_unsupported
from sb3_shapefix.spaces.observations import ObservationCodec
from sb3_shapefix.spaces.reader import Reader
from sb3_shapefix.spaces.tree import children, leaves, path_name, walk
from sb3_shapefix.spaces.values import InvalidValue

_MAX_EPISODE_STEPS = 500


class _RandomEpisodes:
    """Random episodes. Unlike training, they go on after a fault, in order to find the others."""

    def __init__(self, env: gym.Env) -> None:
        self._env = CheckedEnv(env)
        self._reader = Reader(env.observation_space)
        self._leaves = leaves(env.observation_space)
        self.faults: dict[object, str] = {}  # the first of each place
        self._outside: set[str] = set()
        self._codec = ActionCodec(env.action_space, ActionKind.ANY, "PPO")
        self._actions = copy.deepcopy(self._codec.space)
        self._masked = bool(self._env.mask_reader.choices) and find_attribute(env, "action_masks") is not None
        self.steps = self.ends = 0

    def run(self, episodes: int, seed: int, render: bool) -> None:
        self._actions.seed(seed)
        for episode in range(episodes):
            try:
                self._read("reset()", self._env.reset(seed=seed + episode)[0])
                for _ in range(_MAX_EPISODE_STEPS):
                    observation, _, terminated, truncated, _ = self._env.step(self._random_action())
                    self._read("step()", observation)
                    self.steps += 1
                    if terminated or truncated:
                        self.ends += 1
                        break
                if render:
                    self._env.render()
            except EnvContractError as error:
                self.faults.setdefault(str(error).partition(" This was step")[0], str(error))
            except Exception as error:
                self.faults.setdefault(type(error), f"The env raised {type(error).__name__}: {error}")

    def _read(self, call: str, observation: object) -> None:
        try:
            parts = list(self._reader.split(observation))
        except InvalidValue as invalid:
            self.faults.setdefault(call, str(self._env.contract_error(call, invalid)))
            return
        for (reader, part), (_, space) in zip(parts, self._leaves, strict=True):
            try:
                value = reader.read(part)
            except InvalidValue as invalid:
                self.faults.setdefault((call, reader.name), str(self._env.contract_error(call, invalid)))
                continue
            if isinstance(space, spaces.Box) and np.any((value < space.low) | (value > space.high)):
                self._outside.add(reader.name)

    def _random_action(self) -> object:
        """One that the env's mask allows, if it has one."""
        action = np.atleast_1d(self._actions.sample())
        if self._masked:
            mask, counts = self._env.read_action_mask(), self._env.mask_reader.counts
            scores = np.split(mask + self._actions.np_random.random(len(mask)), np.cumsum(counts)[:-1])
            action.flat[-len(counts) :] = [score.argmax() for score in scores]
        return self._codec.decode(action, 1)[0]

    def repairs(self) -> list[str]:
        found = self._env.all_api_repairs()
        for reader in self._reader.leaves:
            found |= {f"{reader.name} is {what} {source}" for what, source in reader.repairs}
        found |= {f"{name} leaves its bounds, and is passed on unchanged" for name in self._outside}
        return sorted(found)


def _tree(space: spaces.Space) -> Iterator[str]:
    for path, node in walk(space):
        text = " ".join(str(node).split()) if children(node) is None else type(node).__name__
        yield f"{'  ' * len(path)}{path[-1]!r}: {text}" if path else text


def _network_view(env: gym.Env) -> Iterator[str]:
    observations = ObservationCodec(env.observation_space)
    yield f"observations, {'unchanged' if observations.identity else 'encoded'}:"
    yield from (f"  {line}" for line in _tree(observations.space))
    for kind in ActionKind:
        if why_unsupported(env.action_space, kind) is None:
            actions = ActionCodec(env.action_space, kind, kind.value)
            yield f"actions of {kind.value}: {'unchanged' if actions.identity else actions.space}"


def _advice(env: gym.Env) -> Iterator[str]:
    """What trains, but probably less well than it could."""
    actions = ActionCodec(env.action_space, ActionKind.ANY, "PPO").space
    if isinstance(actions, spaces.Box) and not isinstance(actions, MixedBox):
        low, high = actions.low.astype(float), actions.high.astype(float)
        if np.any((low < high) & ((low > 0) | (high < 0) | (high - low > 20) | (high - low < 0.2))):
            yield "On-policy algorithms start near -1..1, far from this action range: use wrappers.RescaleAction."
    for path, part in leaves(env.observation_space):
        if isinstance(part, spaces.Box) and len(part.shape) == 3:
            in_bytes, up_to_255 = part.dtype == np.uint8, bool(np.all(part.high == 255))
            if in_bytes != up_to_255:
                yield f"{path_name('observation', path)} is not scaled as an image: that takes uint8 from 0 to 255."


def _show(title: str, lines: Iterable[str]) -> None:
    print(title, *(f"  {line}" for line in list(lines) or ["none"]), sep="\n")


def check_env(
    env: gym.Env, warn: bool = True, skip_render_check: bool = True, *, episodes: int = 3, seed: int = 0
) -> None:
    """
    Run a few random episodes. Print the spaces, what the network sees, the algorithms that fit, repairs and faults.

    :param env: A single env, wrapped or not
    :param warn: Whether to list advice and repairs too
    :param skip_render_check: Whether to leave ``render`` uncalled
    :param episodes: How many episodes to run, each of at most 500 steps
    :param seed: Seeds the env and the actions
    :raises EnvContractError: After the report, if it lists a fault
    """
    env = single_env(env)
    if episodes < 1:
        raise InputError(f"check_env() got episodes={episodes}, which would check nothing. Pass 1 or more.")
    faults = []
    for name in ("observation_space", "action_space"):
        try:
            leaves(getattr(env, name), name)
        except ShapefixError as error:
            faults.append(str(error))
        else:
            _show(name, _tree(getattr(env, name)))
    if not faults:
        _show("What the network sees", _network_view(env))
        _show("Algorithms that fit", [algorithms_for(env.action_space)])
        trial = _RandomEpisodes(env)
        trial.run(episodes, seed, render=not skip_render_check)
        faults = list(trial.faults.values())
        _show("Trial", [f"{trial.steps} steps, in which {trial.ends} episodes ended"])
        if warn:
            _show("Advice", _advice(env))
            _show("Repairs", trial.repairs())
    if not faults and is_goal_env(adapted := VecEnvMember(env)):
        if find_attribute(env, "compute_reward"):
            lines, faults = describe_relabelling(adapted, seed)
        else:  # no fault: it trains without hindsight, or with a function of the user's
            lines = ["needs a compute_reward method, or replay_buffer_kwargs=dict(compute_reward=...)"]
        _show("Hindsight replay", lines)
    _show("Faults", faults)
    if faults:
        raise EnvContractError("\n".join(faults))
