"""The way of a goal from the env's ``compute_reward``, through every wrapper, into the buffer."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize, VecTransposeImage

from sb3_shapefix.envs.adapt import AdaptEnv
from sb3_shapefix.envs.api import GymnasiumApi
from sb3_shapefix.envs.remote import Runner, layers
from sb3_shapefix.envs.vec_wrappers import AdaptVecEnv
from sb3_shapefix.errors import HindsightError, UnsupportedSpaceError
from sb3_shapefix.her.columns import Opaque
from sb3_shapefix.her.probing import can_be_probed, probe
from sb3_shapefix.her.stages import DESIRED, GOAL_KEYS, Encoding, Goals, Level, Side, Stacking, Stage, Transposition
from sb3_shapefix.spaces.observations import ObservationCodec
from sb3_shapefix.spaces.tree import Leaf, leaves, pick

REWARD, TERMINATED = "compute_reward", "compute_terminated"

_FRAME_STACK = getattr(gym.wrappers, "FrameStackObservation", ())  # gymnasium 0.29 cannot stack a Dict


class Site(NamedTuple):
    """
    Where a function takes its goals.

    :param height: How many stages lie below
    :param level: The form that goals have there
    :param depth: If it is a method of the env: how many wrappers, ours aside, lie above the layer that has it
    """

    height: int
    level: Level
    depth: int = 0


def _owner(chain: list[Any], name: str) -> int | None:
    """The index of the layer that method ``name`` belongs to, if there is such a method."""
    # A plain getattr would be forwarded by some wrappers, and hide whose method it is.
    holder = next((layer for layer in chain if name in vars(layer) or hasattr(type(layer), name)), chain[-1])
    method = getattr(holder, name, None)
    if not callable(method):
        return None
    # A wrapper may also hold a bound method of the env below it.
    owner = getattr(method, "__self__", holder)
    return chain.index(owner if owner in chain and getattr(owner, name, None) == method else holder)


def has_goals(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and all(key in space.spaces for key in GOAL_KEYS)


def _side(space: Any, paths: list[Any]) -> Side:
    parts = [Leaf(path, pick(space, path)) for path in paths]
    return Side(parts, parts[0].space if len(parts) == 1 else spaces.Tuple(part.space for part in parts))


def _level_in(space: Any, below: Level | None) -> Level | None:
    """The goals of ``space``: those with the usual keys, or else those with the same keys as one layer below."""
    if has_goals(space):
        try:
            achieved, desired = (
                Side([Leaf((key, *leaf.path), leaf.space) for leaf in leaves(space[key])], space[key])
                for key in GOAL_KEYS
            )
        except UnsupportedSpaceError:  # such as text, which a wrapper above must turn into numbers
            return None
    elif below and isinstance(space, spaces.Dict) and all(side.leaves[0].path[0] in space.spaces for side in below):
        achieved, desired = (_side(space, [leaf.path for leaf in side.leaves]) for side in below)
    else:
        return None
    return achieved, desired


def _encoded(space: spaces.Space, level: Level) -> Stage | None:
    codec = ObservationCodec(space)
    if codec.identity:
        return None
    keys = {leaf.path: (key,) for leaf, key in zip(codec.leaves, codec.keys, strict=True)}
    achieved, desired = (_side(codec.space, [keys[leaf.path] for leaf in side.leaves]) for side in level)
    return Encoding(level, (achieved, desired))


def _range(leaf: Leaf) -> Any:
    if not isinstance(leaf.space, spaces.Box):
        return leaf.space
    with np.errstate(over="ignore"):
        return leaf.space.shape, leaf.space.low.astype(np.float32).tobytes(), leaf.space.high.astype("f4").tobytes()


def _stage(layer: Any, inner: Level, outer: Level) -> Stage | None:
    """What ``layer`` does to goals, or None if nothing."""
    if isinstance(layer, VecNormalize):  # the buffer is given the observations from below it
        return None
    if isinstance(layer, VecTransposeImage):
        return None if layer.skip else Transposition(inner, outer, layer.image_space_keys)
    if isinstance(layer, VecFrameStack):
        stacks: Any = layer.stacked_obs.sub_stacked_observations
        axes = [
            [0 if stacks[leaf.path[0]].channels_first else len(leaf.space.shape) - 1 for leaf in side.leaves]
            for side in inner
        ]
        return Stacking(inner, outer, layer.stacked_obs.n_stack, axes, [0] * len(axes[DESIRED]))
    if isinstance(layer, _FRAME_STACK):
        padding = [pick(layer.padding_value, leaf.path) for leaf in inner[DESIRED].leaves]
        axes = [[0] * len(side.leaves) for side in inner]
        return Stacking(inner, outer, layer.stack_size, axes, None if layer.padding_type == "reset" else padding)
    reason = "changes the goal spaces, and has no observation() method that could be tried out"
    if can_be_probed(layer):
        try:
            return probe(layer, inner, outer)
        except (Opaque, HindsightError):
            raise
        except Exception as error:
            reason = f"changes the goal spaces, and its observation() raised {error!r} on a random observation"
    # Only the spaces are left to go by. If they mislead, the stored rewards will not match, and that is reported.
    if any([*map(_range, a.leaves)] != [*map(_range, b.leaves)] for a, b in zip(inner, outer, strict=True)):
        raise Opaque(reason)
    return None


class GoalLayout:
    """
    The stages between the env and the buffer, as far down as they can be undone.

    Build it with :func:`trace_goals`.
    """

    def __init__(self) -> None:
        self.stages: list[Stage] = []  # innermost first
        self.top: Level | None = None
        #: For each method that the env has: where it takes its goals, or why they cannot be had.
        self.sites: dict[str, Site | str] = {}
        self.notes: list[str] = []

    def add(self, layer: Any) -> None:
        """Go up through one more wrapper."""
        name, inner, stage = type(layer).__name__, self.top, None
        if inner and isinstance(layer, AdaptEnv | AdaptVecEnv):
            stage = _encoded((layer.env if isinstance(layer, AdaptEnv) else layer.venv).observation_space, inner)
        self.top = stage.outer if stage else _level_in(layer.observation_space, inner)
        try:
            if inner and not self.top:
                raise Opaque("removes the goals")
            if inner and self.top and not stage:
                stage = _stage(layer, inner, self.top)
        except Opaque as reason:
            self.stages, self.notes = [], []
            self.sites = dict.fromkeys(self.sites, f"{name} {reason}")
        if stage:
            self.stages.append(stage)
            self.notes.append(name)

    @property
    def stored(self) -> Level:
        assert self.top is not None
        return self.top

    @property
    def symmetric(self) -> bool:
        """Whether a stored achieved goal can be stored as a desired one as it is."""
        return all(stage.symmetric for stage in self.stages)

    @property
    def user_site(self) -> Site:
        """Where a function that the user passed takes its goals: above their own wrappers, and below stock ones."""
        height = len(self.stages)
        while height and self.stages[height - 1].stock:
            height -= 1
        return Site(height, self.stages[height].inner if height < len(self.stages) else self.stored)

    def descend(self, role: int, goals: Goals) -> list[Goals]:
        """Stored goals at each height, from 0 up."""
        found = [goals]
        for stage in reversed(self.stages):
            found.insert(0, stage.down(role, found[0]))
        return found

    def as_desired(self, achieved: list[Goals], elapsed: np.ndarray) -> list[Goals]:
        """Turn achieved goals, as :meth:`descend` gives them, into desired goals at each height."""
        found = achieved[:1]
        for height, stage in enumerate(self.stages):
            unchanged = stage.symmetric and found[height] is achieved[height]
            found.append(achieved[height + 1] if unchanged else stage.up(found[height], elapsed))
        return found


def _trace_gym(env: gym.Env) -> GoalLayout:
    layout, chain = GoalLayout(), list(layers(env))
    owners = {name: depth for name in (REWARD, TERMINATED) if (depth := _owner(chain, name)) is not None}
    for depth in reversed(range(len(chain))):
        layout.add(chain[depth])
        for name, owner in owners.items():
            # A method below the wrapper that first makes goals takes them as that wrapper makes them.
            if owner >= depth and layout.top and name not in layout.sites:
                above = sum(not isinstance(layer, GymnasiumApi) for layer in chain[:owner])
                layout.sites[name] = Site(len(layout.stages), layout.top, above)
    return layout


def trace_goals(venv: VecEnv, run: Runner) -> GoalLayout:
    """Follow goals up through the wrappers of the first env, and then through those of ``venv``."""
    layout: GoalLayout = run(_trace_gym)
    for layer in reversed(list(layers(venv))[:-1]):
        layout.add(layer)
    if layout.top is None:
        raise HindsightError(
            "HerReplayBuffer needs a Dict observation with the keys 'achieved_goal' and 'desired_goal', but the "
            f"observation space is {venv.observation_space}. Add them, or use another replay_buffer_class."
        )
    achieved, desired = layout.stages[0].inner if layout.stages else layout.top
    if achieved.shapes != desired.shapes:
        raise HindsightError(
            f"An achieved goal must be able to serve as a desired one, but 'achieved_goal' is {achieved.tree} and "
            f"'desired_goal' is {desired.tree}. Give them the same space."
        )
    return layout
