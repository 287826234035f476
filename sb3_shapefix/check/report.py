"""The report that ``check_env`` prints."""

from collections.abc import Iterable, Iterator

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from sb3_shapefix.check.trials import SingleTrial, VectorTrial
from sb3_shapefix.envs.adapt import AdaptEnv, VecEnvMember, single_env
from sb3_shapefix.envs.api import find_attribute
from sb3_shapefix.envs.vec_wrappers import AdaptVecEnv
from sb3_shapefix.envs.vector import GymnasiumVecEnv, is_vector_env
from sb3_shapefix.errors import EnvContractError, InputError, ShapefixError
from sb3_shapefix.her.describe import describe_relabelling, is_goal_env
from sb3_shapefix.spaces.actions import ActionCodec, ActionKind, MixedBox, algorithms_for, why_unsupported
from sb3_shapefix.spaces.observations import ObservationCodec, max_lengths
from sb3_shapefix.spaces.spec_builder import MaxLength
from sb3_shapefix.spaces.tree import children, leaves, path_name, walk


def _tree(space: spaces.Space) -> Iterator[str]:
    for path, node in walk(space):
        text = " ".join(str(node).split()) if children(node) is None else type(node).__name__
        yield f"{'  ' * len(path)}{path[-1]!r}: {text}" if path else text


def _network_view(observations: ObservationCodec, action_space: spaces.Space) -> Iterator[str]:
    yield f"observations, {'unchanged' if observations.identity else 'encoded'}:"
    yield from (f"  {line}" for line in _tree(observations.space))
    for kind in ActionKind:
        if why_unsupported(action_space, kind) is None:
            actions = ActionCodec(action_space, kind, kind.value)
            yield f"actions of {kind.value}: {'unchanged' if actions.identity else actions.space}"


def _advice(observation_space: spaces.Space, action_space: spaces.Space) -> Iterator[str]:
    """What trains, but probably less well than it could."""
    actions = ActionCodec(action_space, ActionKind.ANY, "PPO").space
    if isinstance(actions, spaces.Box) and not isinstance(actions, MixedBox):
        low, high = actions.low.astype(float), actions.high.astype(float)
        if np.any((low < high) & ((low > 0) | (high < 0) | (high - low > 20) | (high - low < 0.2))):
            yield "On-policy algorithms start near -1..1, far from this action range: use wrappers.RescaleAction."
    for path, part in leaves(observation_space):
        if isinstance(part, spaces.Box) and len(part.shape) == 3:
            in_bytes, up_to_255 = part.dtype == np.uint8, bool(np.all(part.high == 255))
            if in_bytes != up_to_255:
                yield f"{path_name('observation', path)} is not scaled as an image: that takes uint8 from 0 to 255."


def _show(title: str, lines: Iterable[str]) -> None:
    print(title, *(f"  {line}" for line in list(lines) or ["none"]), sep="\n")


def _show_spaces(env: gym.Env | GymnasiumVecEnv, max_length: MaxLength) -> list[str]:
    """Return the reasons, if any, why no algorithm can take the spaces."""
    faults = []
    for name, accept in (
        ("observation_space", lambda space: ObservationCodec(space, max_length)),
        ("action_space", lambda space: ActionCodec(space, ActionKind.ANY, "PPO")),
    ):
        try:
            accept(getattr(env, name))
        except ShapefixError as error:
            faults.append(str(error))
        else:
            _show(name, _tree(getattr(env, name)))
    return faults


def _show_relabelling(env: gym.Env, max_length: MaxLength, seed: int) -> list[str]:
    """Return the faults that hindsight replay finds, if ``env`` has goals."""
    if not is_goal_env(adapted := VecEnvMember(env, max_length)):
        return []
    # Without the method there is no fault: it trains without hindsight, or with a function of the user's.
    advice = "needs a compute_reward method, or replay_buffer_kwargs=dict(compute_reward=...)"
    lines, faults = describe_relabelling(adapted, seed) if find_attribute(env, "compute_reward") else ([advice], [])
    _show("Hindsight replay", lines)
    return faults


def check_env(
    env: gym.Env | VectorEnv,
    warn: bool = True,
    skip_render_check: bool = True,
    *,
    episodes: int = 3,
    seed: int = 0,
    max_length: MaxLength = None,
) -> None:
    """
    Run a few random episodes. Print the spaces, what the network sees, the algorithms that fit, repairs and faults.

    :param env: A single env, wrapped or not, or a Gymnasium vector env
    :param warn: Whether to list advice and repairs too
    :param skip_render_check: Whether to leave ``render`` uncalled
    :param episodes: How many episodes to run in each env, each of at most 500 steps
    :param seed: Seeds the env and the actions
    :param max_length: As for :class:`AdaptEnv`
    :raises EnvContractError: After the report, if it lists a fault
    """
    if episodes < 1:
        raise InputError(f"check_env() got episodes={episodes}, which would check nothing. Pass 1 or more.")
    if isinstance(env, AdaptEnv):  # it would hide the env's own spaces, and the repairs
        max_length = max_length or max_lengths(env.env.observation_space, env.observation_space)
        env = env.env
    subject = GymnasiumVecEnv(env) if is_vector_env(env) else single_env(env)
    if not (faults := _show_spaces(subject, max_length)):
        codec, actions = ObservationCodec(subject.observation_space, max_length), subject.action_space
        trial = (
            SingleTrial(subject, codec, seed)
            if isinstance(subject, gym.Env)
            else VectorTrial(AdaptVecEnv(subject, max_length), seed)
        )
        _show("What the network sees", _network_view(codec, actions))
        trial.run(episodes, render=not skip_render_check)
        fitting = [algorithms_for(actions)]
        if trial.masked:
            fitting.append(f"Only {ActionKind.CHOICES.value} use action_masks. The others may take forbidden actions.")
        _show("Algorithms that fit", fitting)
        faults = list(trial.faults.values())
        _show("Trial", [f"{trial.steps} steps, in which {trial.ends} episodes ended"])
        if warn:
            _show("Advice", _advice(codec.native, actions))
            _show("Repairs", sorted(trial.repairs()))
    if not faults and isinstance(subject, gym.Env):
        faults = _show_relabelling(subject, max_length, seed)
    _show("Faults", faults)
    if faults:
        raise EnvContractError("\n".join(faults))
