"""Finding the wrappers that change goals, and the methods that take goals, in the layers of an env."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize, VecTransposeImage

from sb3_shapefix.envs.adapt import AdaptEnv
from sb3_shapefix.envs.api import GymnasiumApi, layers
from sb3_shapefix.envs.remote import Runner
from sb3_shapefix.envs.vec_wrappers import AdaptVecEnv
from sb3_shapefix.errors import HindsightError, UnsupportedSpaceError
from sb3_shapefix.her.wrappers.affine_map import NotInvertible
from sb3_shapefix.her.wrappers.pipeline import GoalPipeline, Wrapping
from sb3_shapefix.her.wrappers.probe import GoalUse, probe
from sb3_shapefix.her.wrappers.transforms import Effect, Encoding, GoalSpace, GoalSpaces, Stacking, Transposition
from sb3_shapefix.spaces.observation_spec import LeafSpec
from sb3_shapefix.spaces.observations import ObservationCodec, max_lengths, needs_encoding
from sb3_shapefix.spaces.tree import Leaf, Path, leaves, pick

GOAL_KEYS = ("achieved_goal", "desired_goal")
REWARD, TERMINATED = "compute_reward", "compute_terminated"

_FIXED_SIZE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_FRAME_STACK = getattr(gym.wrappers, "FrameStackObservation", None)  # gymnasium 0.29 cannot stack a Dict


def has_goals(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and all(key in space.spaces for key in GOAL_KEYS)


def _goal_space(space: spaces.Space, paths: list[Path]) -> GoalSpace:
    parts = [Leaf(path, pick(space, path)) for path in paths]
    return GoalSpace(parts, parts[0].space if len(parts) == 1 else spaces.Tuple(part.space for part in parts))


def _goals_in(space: spaces.Space, below: GoalSpaces | None) -> GoalSpaces | None:
    """The goals of ``space``: those with the usual keys, or else those with the same keys as one layer below."""
    if not isinstance(space, spaces.Dict):
        return None
    if has_goals(space):
        try:
            parts = {key: [Leaf((key, *path), leaf) for path, leaf in leaves(space[key])] for key in GOAL_KEYS}
        except UnsupportedSpaceError:
            return None
        if not all(isinstance(leaf.space, _FIXED_SIZE) for goal in parts.values() for leaf in goal):
            return None  # such as text, which a wrapper above must turn into numbers
        return GoalSpaces(*(GoalSpace(parts[key], space[key]) for key in GOAL_KEYS))
    if below and all(goal.keys[0] in space.spaces for goal in below):
        return GoalSpaces(*(_goal_space(space, [leaf.path for leaf in goal.leaves]) for goal in below))
    return None


def _shape_and_bounds(leaf: Leaf) -> object:
    if not isinstance(leaf.space, spaces.Box):
        return leaf.space
    with np.errstate(over="ignore"):
        return leaf.space.shape, np.array([leaf.space.low, leaf.space.high], np.float32).tobytes()


def _stacking(layer: Any, inner: GoalSpace, outer: GoalSpace) -> Stacking:
    if isinstance(layer, VecFrameStack):
        stacks: dict = layer.stacked_obs.sub_stacked_observations
        axes = [0 if stacks[path[0]].channels_first else len(space.shape) - 1 for path, space in inner.leaves]
        return Stacking(inner, outer, layer.stacked_obs.n_stack, axes, [0] * len(axes))
    padding = None if layer.padding_type == "reset" else [pick(layer.padding_value, path) for path, _ in inner.leaves]
    return Stacking(inner, outer, layer.stack_size, [0] * len(inner.leaves), padding)


def _library_effect(layer: gym.Env | VecEnv, inner: GoalSpaces, outer: GoalSpaces) -> Effect | None:
    if isinstance(layer, VecTransposeImage):
        achieved, desired = (Transposition([key in layer.image_space_keys for key in goal.keys]) for goal in inner)
        return None if layer.skip else Effect(achieved, desired, achieved.is_image == desired.is_image)
    if isinstance(layer, VecNormalize):  # the buffer is given the observations from below it
        return None
    stacks = _stacking(layer, inner.achieved, outer.achieved), _stacking(layer, inner.desired, outer.desired)
    return Effect(*stacks, symmetric=False)


def _examine(layer: gym.Env | VecEnv, inner: GoalSpaces, outer: GoalSpaces) -> tuple[Effect | None, GoalUse]:
    """What ``layer`` does to goals, or None if nothing, and what else it does with the desired one."""
    if isinstance(layer, (VecNormalize, VecTransposeImage, VecFrameStack, _FRAME_STACK or ())):
        return _library_effect(layer, inner, outer), GoalUse.NONE
    reason = "changes the goal spaces, and has no observation() method that could be tried out"
    if isinstance(layer, gym.Wrapper) and callable(getattr(type(layer), "observation", None)):
        try:
            return probe(layer, inner, outer)
        except NotInvertible:
            raise
        except Exception as error:
            reason = f"changes the goal spaces, and its observation() raised {error!r} on a random observation"
    # Only the spaces are left to go by. If they mislead, the stored rewards will not match, and that is reported.
    before, after = ([_shape_and_bounds(leaf) for goal in both for leaf in goal.leaves] for both in (inner, outer))
    if before != after:
        raise NotInvertible(reason)
    return None, GoalUse.NONE


class Method(NamedTuple):
    """
    Where a method of the env lies.

    :param depth: How many wrappers, ours aside, lie above the layer that has it
    :param n_below: How many wrappers that change goals lie below that layer
    """

    depth: int
    n_below: int


class Trace:
    """Follows the goals up through the layers of an env, as far as they can be undone."""

    def __init__(self) -> None:
        self.wrappings: list[Wrapping] = []
        self.goals: GoalSpaces | None = None
        #: For each method that the env has: where it lies, or why its goals cannot be had
        self.methods: dict[str, Method | str] = {}
        #: The names of the wrappers that put the desired goal into other parts of the observation
        self.goal_users: dict[GoalUse, str] = {}

    def add(self, layer: gym.Env | VecEnv) -> None:
        name, inner = type(layer).__name__, self.goals
        if inner and isinstance(layer, AdaptEnv | AdaptVecEnv):
            native = (layer.env if isinstance(layer, AdaptEnv) else layer.venv).observation_space
            if needs_encoding(native):
                codec = ObservationCodec(native, max_lengths(native, layer.observation_space))
                return self._add_encoding(name, codec, inner)
        self.goals = _goals_in(layer.observation_space, inner)
        try:
            if inner and not self.goals:
                raise NotInvertible("removes the goals")
            if inner and self.goals:
                effect, use = _examine(layer, inner, self.goals)
                self.wrappings += [Wrapping(name, effect, inner)] if effect else []
                self.goal_users |= {use: name} if use else {}
        except NotInvertible as reason:
            self.wrappings, self.methods = [], dict.fromkeys(self.methods, f"{name} {reason}")

    def _add_encoding(self, name: str, codec: ObservationCodec, inner: GoalSpaces) -> None:
        keys = {spec.path: (spec.key,) for spec in codec.specs if isinstance(spec, LeafSpec)}
        self.goals = GoalSpaces(*(_goal_space(codec.space, [keys[path] for path, _ in goal.leaves]) for goal in inner))
        achieved, desired = ([leaf.space for leaf in goal.leaves] for goal in inner)
        effect = Effect(Encoding(inner.achieved), Encoding(inner.desired), symmetric=achieved == desired)
        self.wrappings.append(Wrapping(name, effect, inner))


def _owner(chain: list[gym.Env], name: str) -> int | None:
    """The index of the layer that method ``name`` belongs to, if there is such a method."""
    # A plain getattr would be forwarded by some wrappers, and hide whose method it is.
    holder = next((layer for layer in chain if name in vars(layer) or hasattr(type(layer), name)), chain[-1])
    method = getattr(holder, name, None)
    if not callable(method):
        return None
    # A wrapper may also hold a bound method of the env below it.
    owner = getattr(method, "__self__", holder)
    return chain.index(owner if owner in chain and getattr(owner, name, None) == method else holder)


def _trace_env(env: gym.Env) -> Trace:
    trace, chain = Trace(), list(layers(env))
    owners = {name: index for name in (REWARD, TERMINATED) if (index := _owner(chain, name)) is not None}
    for index in reversed(range(len(chain))):
        trace.add(chain[index])
        for name, owner in owners.items():
            # A method below the wrapper that first makes goals takes them as that wrapper makes them.
            if owner >= index and trace.goals and name not in trace.methods:
                depth = sum(not isinstance(layer, GymnasiumApi) for layer in chain[:owner])
                trace.methods[name] = Method(depth, len(trace.wrappings))
    return trace


def trace_goals(venv: VecEnv, run: Runner) -> tuple[GoalPipeline, Trace]:
    """Follow goals up through the wrappers of the first env and of ``venv``."""
    trace: Trace = run(_trace_env)
    for layer in reversed(list(layers(venv))[:-1]):
        trace.add(layer)
    if trace.goals is None:
        raise HindsightError(
            "HerReplayBuffer needs a Dict observation with the keys 'achieved_goal' and 'desired_goal', both of a "
            f"fixed size, but the observation space is {venv.observation_space}. Add them, or use another "
            "replay_buffer_class."
        )
    pipeline = GoalPipeline(trace.wrappings, trace.goals)
    achieved, desired = pipeline.inner
    if achieved.shapes != desired.shapes:
        raise HindsightError(
            f"An achieved goal must be able to serve as a desired one, but 'achieved_goal' is {achieved.tree} and "
            f"'desired_goal' is {desired.tree}. Give them the same space."
        )
    return pipeline, trace
