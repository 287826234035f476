"""The one mixin: it stands between an upstream algorithm and the env, and between the model and its caller."""

import copy
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.patch_gym import _convert_space

from sb3_shapefix.algorithms import files
from sb3_shapefix.algorithms.checkpoint import (
    SpaceMetadata,
    layout_of,
    read_header,
    require_same_spaces,
    upstream_layout,
)
from sb3_shapefix.algorithms.normalized import float_space, stack_floats
from sb3_shapefix.algorithms.predict import PredictInput
from sb3_shapefix.envs.adapt import single_env
from sb3_shapefix.envs.dummy import DummyVecEnv
from sb3_shapefix.envs.vec_wrappers import AdaptVecEnv, RolloutView
from sb3_shapefix.networks.policies import restore_policy_class, subclass_for_spaces
from sb3_shapefix.signatures import like, show_signatures
from sb3_shapefix.spaces.actions import ActionCodec, ActionKind
from sb3_shapefix.spaces.observations import ObservationCodec

SelfModel = TypeVar("SelfModel", bound="BaseMixin")

# Derived from the spaces on first use, and never saved.
_CACHES = ("_action_codec", "_predict_input", "_view")


class BaseMixin(BaseAlgorithm):
    """
    Lets an upstream algorithm train on any fixed-size space, and checks all that reaches it.

    ``observation_space`` and ``action_space`` are what the networks see. ``env`` takes native actions.
    """

    _action_kind: ClassVar[ActionKind]
    _layout: SpaceMetadata = upstream_layout()
    _view: RolloutView | None = None

    def __init_subclass__(cls, actions: ActionKind | None = None, **kwargs: Any) -> None:
        """:param actions: Given by the public classes, whose last base is their upstream namesake"""
        super().__init_subclass__(**kwargs)
        if actions is not None:
            cls._action_kind = actions
            show_signatures(cls, cls.__bases__[-1], "__init__", "collect_rollouts", "learn", "train")
        elif own := vars(cls).get("collect_rollouts"):
            # A user's own loop may never call ours, and its actions must be decoded all the same.
            @wraps(own)
            def collect_rollouts(self: BaseMixin, env: VecEnv, *args: Any, **kwargs: Any) -> Any:
                return own(self, env if self._action_codec.identity else self._view_of(env), *args, **kwargs)

            cls.collect_rollouts = collect_rollouts  # type: ignore[attr-defined]

    if not TYPE_CHECKING:  # type checkers and IDEs then show each algorithm's own arguments

        def __init__(self, policy: Any, *args: Any, **kwargs: Any) -> None:
            # Given a class and not a name, upstream leaves the choice for a Dict to `_setup_model`.
            super().__init__(self._get_policy_from_name(policy) if isinstance(policy, str) else policy, *args, **kwargs)
            self._adopt_view()

        def collect_rollouts(self, env: VecEnv, *args: Any, **kwargs: Any) -> Any:
            return super().collect_rollouts(self._view_of(env), *args, **kwargs)

    @property
    def native_observation_space(self) -> spaces.Space:
        """The env's own observation space where that is encoded, else ``observation_space``."""
        native = self._layout["observation_space"]
        return self.observation_space if native is None else native

    @property
    def native_action_space(self) -> spaces.Space:
        """The space of the actions that ``predict`` returns and the env receives."""
        native = self._layout["action_space"]
        return self.action_space if native is None else native

    @cached_property
    def _action_codec(self) -> ActionCodec:
        return ActionCodec(self.native_action_space, self._action_kind, type(self).__name__, self._layout["rescale"])

    @cached_property
    def _predict_input(self) -> PredictInput:
        return PredictInput(self.observation_space, self._layout)

    def _forget_caches(self) -> None:
        for name in _CACHES:
            vars(self).pop(name, None)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *_CACHES]

    @classmethod
    def _wrap_env(cls, env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> RolloutView:
        """Upstream takes the model's spaces from what this returns, so it is the view, which is then taken off."""
        if isinstance(env, RolloutView):
            return env
        if not isinstance(env, VecEnv):
            single = single_env(env)
            monitored = Monitor(single) if monitor_wrapper and not is_wrapped(single, Monitor) else single
            if verbose >= 1:
                print(f"Wrapping the env in a {'' if monitored is single else '`Monitor` and a '}DummyVecEnv.")
            env = DummyVecEnv([lambda: monitored])
        elif not ObservationCodec(env.observation_space).identity:
            env = AdaptVecEnv(env)
        stack_floats(env)
        actions = ActionCodec(env.action_space, cls._action_kind, cls.__name__)
        return RolloutView(super()._wrap_env(env, verbose), actions)

    def _adopt_view(self) -> None:
        if isinstance(self.env, RolloutView):
            self._layout, self.env = layout_of(self.env), self.env.venv

    def _view_of(self, env: VecEnv) -> RolloutView:
        if isinstance(env, RolloutView):
            return env
        if self._view is None or self._view.venv is not env:
            self._view = RolloutView(env, self._action_codec)
        return self._view

    def _setup_model(self) -> None:
        self._adopt_view()
        self._forget_caches()
        by_kind = {name.removesuffix("Policy").removesuffix("Lstm"): cls for name, cls in self.policy_aliases.items()}
        stock = self.policy_class in (by_kind.get("Mlp"), by_kind.get("Cnn"))
        if stock and isinstance(self.observation_space, spaces.Dict):
            self.policy_class = by_kind.get("MultiInput", self.policy_class)
        env, policy_class = self.env, self.policy_class
        is_class = isinstance(policy_class, type)  # upstream also takes a factory, such as a partial
        # SAC and TQC read the policy's action space from `env`.
        self.env = None if env is None else self._view_of(env)
        self.policy_class = subclass_for_spaces(policy_class) if is_class else policy_class
        try:
            super()._setup_model()  # type: ignore[safe-super]
        finally:
            self.env, self.policy_class = env, policy_class
        if is_class:
            restore_policy_class(self.policy, policy_class, self.policy_kwargs)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        if (buffer := getattr(self, "rollout_buffer", None)) is not None:
            buffer.observation_space = float_space(buffer.observation_space, self._vec_normalize_env)
        before = self._last_obs
        result = super()._setup_learn(*args, **kwargs)
        assert self.env is not None
        source = self._view_of(self.env).checked_env
        if self._last_obs is not before and source is not self.env:
            self._last_obs = source.read_reset(self._last_obs)
        return result

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[Any, tuple[np.ndarray, ...] | None]:
        """
        Get the policy's action, as a member of the env's own action space.

        :param observation: One observation or a batch, as the env or the VecEnv returned it
        :param state: The last hidden states, for a recurrent policy
        :param episode_start: Which rows begin an episode, for a recurrent policy
        :param deterministic: Whether to take the most likely action
        :return: The action and the next hidden states. A batch of Dict or Tuple actions is an object array.
        """
        return self._act(*self._predict_input.read(observation), state, episode_start, deterministic)

    def _act(self, observation: Any, batch_shape: tuple[int, ...], *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        actions, state = super().predict(observation, *args, **kwargs)
        actions = self._action_codec.decode(actions, batch_shape[0] if batch_shape else 1)
        if batch_shape:
            return actions, state
        return actions[0] if actions.dtype.kind == "O" else actions[0, ...], state

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        view = self._wrap_env(env, self.verbose)
        require_same_spaces("set_env()", view.venv, self._layout, self.observation_space, self.native_action_space)
        fractions = self._layout["fractions"] or layout_of(view)["fractions"]
        super().set_env(RolloutView(view.venv, self._action_codec), force_reset)
        self.env, self._layout = view.venv, {**self._layout, "fractions": fractions}
        self._forget_caches()

    def _saved_attributes(self) -> dict[str, Any]:
        """What a checkpoint holds in place of, or besides, the live attributes. Mixins add to it through super()."""
        attributes = getattr(super(), "_saved_attributes", dict)()
        if self._layout["action_space"] is not None:
            # Upstream would load the model and send undecoded actions. Without a space it refuses.
            attributes["action_space"] = None
        return attributes

    @like(BaseAlgorithm.save)
    def save(self, path: files.PathOrFile, *args: Any, **kwargs: Any) -> None:
        saved = copy.copy(self)
        vars(saved).update(self._saved_attributes())
        with files.replacing(path, "zip") as file:
            super(BaseMixin, saved).save(file, *args, **kwargs)

    @like(BaseAlgorithm.set_parameters)
    def set_parameters(self, load_path_or_dict: Any, *args: Any, **kwargs: Any) -> None:
        source = files.find(load_path_or_dict, "zip")
        with files.naming_damage(source, "model"):
            super().set_parameters(source, *args, **kwargs)

    @classmethod
    def load(
        cls: type[SelfModel],
        path: files.PathOrFile,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> SelfModel:
        path = files.find(path, "zip")
        header = read_header(path, custom_objects)
        if "observation_space" in header and "action_space" in header:  # else upstream says what is missing
            layout = header.get("_layout") or upstream_layout()
            custom_objects = dict(custom_objects or {})
            if "observation_space" in custom_objects and header["observation_space"] == layout["observation_space"]:
                del custom_objects["observation_space"]  # the native one, which the network does not take
                header = read_header(path, custom_objects)
            native: Any = header["action_space"]  # None if it is translated, unless the caller has replaced it
            native = layout["action_space"] if native is None else _convert_space(native)
            codec = ActionCodec(native, cls._action_kind, cls.__name__, layout["rescale"])
            layout["action_space"] = None if codec.identity else native
            custom_objects["action_space"] = codec.space
            if env is not None:
                view = cls._wrap_env(env, header["verbose"])
                require_same_spaces("load()", view.venv, layout, _convert_space(header["observation_space"]), native)
                layout["fractions"] |= layout_of(view)["fractions"]
                env = RolloutView(view.venv, codec)
            kwargs["_layout"] = layout
        with files.naming_damage(path, "model"):
            return super().load(path, env, device, custom_objects, print_system_info, force_reset, **kwargs)
