"""Adopting an env: wrapping it, and keeping its own spaces apart from those that the networks see."""

from functools import cached_property
from typing import ClassVar, TypedDict

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize, is_vecenv_wrapped

from sb3_shapefix.algorithms.normalized import stack_floats
from sb3_shapefix.envs.make import as_vec_env
from sb3_shapefix.envs.vec_wrappers import RolloutView, native_observation_space
from sb3_shapefix.errors import SpaceMismatchError
from sb3_shapefix.spaces.actions import ActionCodec, ActionKind
from sb3_shapefix.spaces.tree import first_difference

LAYOUT_VERSION = 1


class SpaceMetadata(TypedDict):
    """A plain dict, so that upstream can unpickle it. A space is None where the model's own is the native one."""

    version: int
    observation_space: spaces.Space | None
    action_space: spaces.Space | None
    rescale: bool  # see ActionCodec
    fractions: bool  # whether the model may have met a VecNormalize, which turns integers into floats
    stacked: bool  # whether it may have met a VecFrameStack


UPSTREAM_LAYOUT = SpaceMetadata(
    version=LAYOUT_VERSION, observation_space=None, action_space=None, rescale=False, fractions=True, stacked=True
)


def either(space: spaces.Space | None, otherwise: spaces.Space) -> spaces.Space:
    return otherwise if space is None else space


def require_same_spaces(
    call: str, env: VecEnv, layout: SpaceMetadata, observation_space: spaces.Space, native_action_space: spaces.Space
) -> None:
    """Compare the native spaces as well as the model's ``observation_space``: different ones can be encoded alike."""
    made_for = either(layout["observation_space"], observation_space)
    difference = (
        first_difference("observation_space", made_for, either(native_observation_space(env), env.observation_space))
        or first_difference("observation_space", observation_space, env.observation_space)
        or first_difference("action_space", native_action_space, env.action_space)
    )
    if difference:
        kind = "Action" if difference.startswith("action") else "Observation"
        raise SpaceMismatchError(
            f"{kind} spaces do not match in {call}: the env's {difference}. Use the env, and the wrappers, that the "
            "model was trained with."
        )


class AdoptionMixin(BaseAlgorithm):
    """``observation_space`` and ``action_space`` are what the networks see. ``env`` takes native actions."""

    _action_kind: ClassVar[ActionKind]
    _layout = UPSTREAM_LAYOUT

    @classmethod
    def _wrap_env(cls, env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        venv = as_vec_env(env, monitor_wrapper)
        if verbose >= 1 and venv is not env:
            print(f"Wrapping the env in a {type(venv).__name__}.")
        stack_floats(venv)
        return super()._wrap_env(venv, verbose)

    @property
    def env(self) -> VecEnv | None:
        return vars(self)["env"]

    @env.setter
    def env(self, env: VecEnv | None) -> None:
        """Upstream's constructor assigns the env after it has copied its spaces, and before it uses them."""
        vars(self)["env"] = env = env.venv if isinstance(env, RolloutView) else env
        if env is not None and not hasattr(self, "policy"):
            codec = ActionCodec(env.action_space, self._action_kind, type(self).__name__)
            self.action_space = codec.space
            self._layout = {**UPSTREAM_LAYOUT, "rescale": True, "fractions": False, "stacked": False}
            self._layout["observation_space"] = native_observation_space(env)
            self._layout["action_space"] = None if codec.identity else codec.native

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        env = self._wrap_env(env, self.verbose)
        require_same_spaces("set_env()", env, self._layout, self.observation_space, self.native_action_space)
        # Upstream holds the env's action space against the policy's.
        super().set_env(env if self._action_codec.identity else RolloutView(env, self._action_codec), force_reset)
        self._note_wrappers()

    def _note_wrappers(self) -> None:
        if self.env is not None:
            self._layout = self._layout.copy()
            self._layout["fractions"] |= is_vecenv_wrapped(self.env, VecNormalize)
            self._layout["stacked"] |= is_vecenv_wrapped(self.env, VecFrameStack)
        vars(self).pop("_predict_input", None)

    @property
    def native_observation_space(self) -> spaces.Space:
        """The env's own observation space where that is encoded, else ``observation_space``."""
        return either(self._layout["observation_space"], self.observation_space)

    @property
    def native_action_space(self) -> spaces.Space:
        """The space of the actions that ``predict`` returns and the env receives."""
        return either(self._layout["action_space"], self.action_space)

    @cached_property
    def _action_codec(self) -> ActionCodec:
        return ActionCodec(self.native_action_space, self._action_kind, type(self).__name__, self._layout["rescale"])
