"""Adopting an env: wrapping it, and keeping its own spaces apart from those that the networks see."""

from functools import cached_property
from typing import ClassVar, NamedTuple, TypedDict

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, is_vecenv_wrapped

from sb3_shapefix.algorithms.normalized import stack_floats, warn_if_normalized_twice
from sb3_shapefix.envs.make import as_vec_env
from sb3_shapefix.envs.preprocessing import Preprocessing, record_preprocessing
from sb3_shapefix.envs.restore import apply_preprocessing
from sb3_shapefix.envs.vec_wrappers import RolloutView, native_observation_space
from sb3_shapefix.errors import SpaceMismatchError
from sb3_shapefix.spaces.actions import ActionCodec, ActionKind
from sb3_shapefix.spaces.observations import ObservationCodec, max_lengths
from sb3_shapefix.spaces.statistics import exclude_padding
from sb3_shapefix.spaces.tree import first_difference

LAYOUT_VERSION = 2


class SpaceMetadata(TypedDict):
    """A plain dict, so that upstream can unpickle it. A space is None where the model's own is the native one."""

    version: int
    observation_space: spaces.Space | None
    action_space: spaces.Space | None
    rescale: bool  # see ActionCodec
    stacked: bool  # whether the model may have been trained under a VecFrameStack that was not recorded


UPSTREAM_LAYOUT = SpaceMetadata(
    version=LAYOUT_VERSION, observation_space=None, action_space=None, rescale=False, stacked=True
)


def either(space: spaces.Space | None, otherwise: spaces.Space) -> spaces.Space:
    return otherwise if space is None else space


class TrainedOn(NamedTuple):
    """What a model knows about its env, and holds another env to."""

    observation_space: spaces.Space  # the one that the networks see
    native_observation_space: spaces.Space
    native_action_space: spaces.Space
    preprocessing: Preprocessing | None

    def wrap(self, env: GymEnv, call: str) -> VecEnv:
        """Give ``env`` the bounds, wrappers and statistics that it lacks."""
        max_length = max_lengths(self.native_observation_space, self.observation_space)
        return apply_preprocessing(self.preprocessing, as_vec_env(env, max_length=max_length), call)

    def require_same_spaces(self, env: VecEnv, call: str) -> None:
        """The native spaces are compared too, because different ones can be encoded alike."""
        native = either(native_observation_space(env), env.observation_space)
        difference = (
            first_difference("observation_space", self.native_observation_space, native)
            or first_difference("observation_space", self.observation_space, env.observation_space)
            or first_difference("action_space", self.native_action_space, env.action_space)
        )
        if difference is None:
            return
        remedy = "Use the env, and the wrappers, that the model was trained with."
        if native == self.observation_space != env.observation_space:
            remedy = "Upstream trained it on observations that are encoded here. Load it without an env, or upstream."
        kind = "Action" if difference.startswith("action") else "Observation"
        raise SpaceMismatchError(f"{kind} spaces do not match in {call}: the env's {difference}. {remedy}")


def has_normalizer(env: GymEnv | None) -> bool:
    return isinstance(env, VecEnv) and is_vecenv_wrapped(env, VecNormalize)


class AdoptionMixin(BaseAlgorithm):
    """``observation_space`` and ``action_space`` are what the networks see. ``env`` takes native actions."""

    _action_kind: ClassVar[ActionKind]
    _layout = UPSTREAM_LAYOUT
    #: Whether the caller may hold an env without the model's VecNormalize, as ``load`` or ``set_env`` got none
    _given_no_normalizer = False
    #: Whether the weights were last trained under a VecNormalize whose statistics the checkpoint did not hold
    _lacks_statistics = False

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_given_no_normalizer", "_lacks_statistics"]

    @classmethod
    def _wrap_env(cls, env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        venv = as_vec_env(env, monitor_wrapper)
        if verbose >= 1 and venv is not env:
            print(f"Wrapping the env in a {type(venv).__name__}.")
        exclude_padding(venv)
        stack_floats(venv)
        return super()._wrap_env(venv, verbose)

    @property
    def env(self) -> VecEnv | None:
        return self.__dict__.get("env")

    @env.setter
    def env(self, env: VecEnv | None) -> None:
        """Upstream's constructor assigns the env after it has copied its spaces, and before it uses them."""
        if env is None and self.env is not None:
            vars(self)["preprocessing"] = self.preprocessing
        vars(self)["env"] = env = env.venv if isinstance(env, RolloutView) else env
        vars(self).pop("_predict_input", None)
        if env is not None and not hasattr(self, "policy"):
            warn_if_normalized_twice(env)
            codec = self._make_action_codec(env.action_space)
            self.action_space = codec.space
            self._layout = SpaceMetadata(
                version=LAYOUT_VERSION,
                observation_space=native_observation_space(env),
                action_space=None if codec.identity else codec.native,
                rescale=True,
                stacked=False,
            )

    @env.deleter
    def env(self) -> None:
        self.env = None

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """
        Check that ``env`` has the model's spaces, and train on it from now on.

        :param env: Gets the model's VecNormalize statistics and frame stack, unless it has its own
        :param force_reset: Whether to reset the env before the next step
        """
        trained_on = TrainedOn(
            self.observation_space, self.native_observation_space, self.native_action_space, self.preprocessing
        )
        venv = self._wrap_env(trained_on.wrap(env, "set_env()"), self.verbose)
        trained_on.require_same_spaces(venv, "set_env()")
        # Upstream holds the env's action space against the policy's.
        super().set_env(venv if self._action_codec.identity else RolloutView(venv, self._action_codec), force_reset)
        self._given_no_normalizer = not has_normalizer(env)

    @property
    def preprocessing(self) -> Preprocessing | None:
        """The env's wrappers and statistics as plain data. Without an env, the checkpoint's, if it has them."""
        return vars(self).get("preprocessing") if self.env is None else record_preprocessing(self.env)

    @property
    def native_observation_space(self) -> spaces.Space:
        """The env's own observation space where that is encoded, else ``observation_space``."""
        return either(self._layout["observation_space"], self.observation_space)

    @property
    def native_action_space(self) -> spaces.Space:
        """The space of the actions that ``predict`` returns and the env receives."""
        return either(self._layout["action_space"], self.action_space)

    @classmethod
    def _make_action_codec(cls, native: spaces.Space, rescale: bool = True) -> ActionCodec:
        return ActionCodec(native, cls._action_kind, cls.__name__, rescale)

    @cached_property
    def _action_codec(self) -> ActionCodec:
        return self._make_action_codec(self.native_action_space, self._layout["rescale"])

    @cached_property
    def _observation_codec(self) -> ObservationCodec | None:
        """None where observations are not encoded."""
        native = self._layout["observation_space"]
        return None if native is None else ObservationCodec(native, max_lengths(native, self.observation_space))
