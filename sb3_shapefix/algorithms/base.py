"""The mixin of every algorithm: it stands between upstream's class and the env, and between model and caller."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_shapefix.algorithms.checkpoint import CheckpointMixin
from sb3_shapefix.algorithms.normalized import float_space
from sb3_shapefix.algorithms.predict import PredictInput
from sb3_shapefix.envs.vec_wrappers import RolloutView
from sb3_shapefix.networks.policies import restore_policy_class, subclass_for_spaces
from sb3_shapefix.signatures import show_signatures
from sb3_shapefix.spaces.actions import ActionKind
from sb3_shapefix.type_aliases import Observation

Prediction = tuple[Any, tuple[np.ndarray, ...] | None]


class BaseMixin(CheckpointMixin):
    """Lets an upstream algorithm train on any supported space, and checks all that reaches it."""

    _view: RolloutView | None = None

    def __init_subclass__(cls, actions: ActionKind | None = None, **kwargs: Any) -> None:
        """:param actions: Given by the public classes, whose last base is their upstream namesake"""
        super().__init_subclass__(**kwargs)
        if actions is not None:
            cls._action_kind = actions
            show_signatures(cls, cls.__bases__[-1], "__init__", "collect_rollouts", "learn", "train")

    if not TYPE_CHECKING:  # type checkers and IDEs then show each algorithm's own arguments

        def __init__(self, policy: str | type, *args: Any, **kwargs: Any) -> None:
            # Given a class and not a name, upstream leaves the choice for a Dict to `_setup_model`.
            super().__init__(self._get_policy_from_name(policy) if isinstance(policy, str) else policy, *args, **kwargs)

        def collect_rollouts(self, env: VecEnv, *args: Any, **kwargs: Any) -> object:
            return super().collect_rollouts(self._view_of(env), *args, **kwargs)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_action_codec", "_predict_input", "_view", "collect_rollouts"]

    def _view_of(self, env: VecEnv) -> RolloutView:
        if isinstance(env, RolloutView):
            return env
        if self._view is None or self._view.venv is not env:
            self._view = RolloutView(env, self._action_codec)
        return self._view

    def _setup_model(self) -> None:
        self._note_wrappers()
        by_kind = {name.removesuffix("Policy").removesuffix("Lstm"): cls for name, cls in self.policy_aliases.items()}
        single_input = self.policy_class in (by_kind.get("Mlp"), by_kind.get("Cnn"))
        if single_input and isinstance(self.observation_space, spaces.Dict):
            self.policy_class = by_kind.get("MultiInput", self.policy_class)
        if vars(self).get("target_entropy") == "auto":  # upstream would count the env's actions, not the policy's
            vars(self)["target_entropy"] = -float(np.prod(self.action_space.shape or ()))
        policy_class = self.policy_class
        is_class = isinstance(policy_class, type)  # upstream also takes a factory, such as a partial
        self.policy_class = subclass_for_spaces(policy_class) if is_class else policy_class
        try:
            super()._setup_model()  # type: ignore[safe-super]
        finally:
            self.policy_class = policy_class
        if is_class:
            restore_policy_class(self.policy, policy_class, self.policy_kwargs)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        if (buffer := getattr(self, "rollout_buffer", None)) is not None:
            buffer.observation_space = float_space(buffer.observation_space, self._vec_normalize_env)
        if not self._action_codec.identity:
            self._decode_for_custom_loop()
        before = self._last_obs
        result = super()._setup_learn(*args, **kwargs)
        assert self.env is not None
        if self._last_obs is not before:
            self._last_obs = self._view_of(self.env).read_reset(self._last_obs)
        return result

    def _decode_for_custom_loop(self) -> None:
        """A user's ``collect_rollouts``, from a subclass, a mixin or a patch, may never call ours."""
        public = next(cls for cls in type(self).__mro__ if "_action_kind" in vars(cls))
        loop = getattr(self, "collect_rollouts", None)
        function = getattr(loop, "func", getattr(loop, "__func__", loop))
        if loop and function not in (vars(public).get("collect_rollouts"), BaseMixin._run_on_view):
            vars(self)["collect_rollouts"] = partial(BaseMixin._run_on_view, self, loop)

    def _run_on_view(self, loop: Callable[..., object], env: VecEnv, *args: Any, **kwargs: Any) -> object:
        return loop(self._view_of(env), *args, **kwargs)

    @cached_property
    def _predict_input(self) -> PredictInput:
        return PredictInput(self.observation_space, self._layout)

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> Prediction:
        """
        Get the policy's action, as a member of the env's own action space.

        :param observation: One observation or a batch, as the env or the VecEnv returned it
        :param state: The last hidden states, for a recurrent policy
        :param episode_start: Which rows begin an episode, for a recurrent policy
        :param deterministic: Whether to take the most likely action
        :return: The action and the next hidden states. A batch of Dict or Tuple actions is an object array.
        """
        return self._act(*self._predict_input.read(observation), state, episode_start, deterministic)

    def _act(self, observation: Observation, batch_shape: tuple[int, ...], *args: Any, **kwargs: Any) -> Prediction:
        actions, state = super().predict(observation, *args, **kwargs)
        actions = self._action_codec.decode(actions, batch_shape[0] if batch_shape else 1)
        if batch_shape:
            return actions, state
        return actions[0] if actions.dtype.kind == "O" else actions[0, ...], state
