"""The mixin of every algorithm: it stands between upstream's class and the env, and between model and caller."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakValueDictionary

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_shapefix.algorithms.checkpoint import CheckpointMixin
from sb3_shapefix.algorithms.normalized import TransposedOriginals, float_space, with_transposed_originals
from sb3_shapefix.algorithms.predict import PredictInput, PredictOutput
from sb3_shapefix.algorithms.settings import SettingsMixin, copy_kwargs
from sb3_shapefix.algorithms.upstream_weights import mark_state_dicts
from sb3_shapefix.envs.vec_wrappers import RolloutView
from sb3_shapefix.errors import InputError
from sb3_shapefix.networks.policies import restore_policy_class, subclass_for_spaces
from sb3_shapefix.signatures import like, show_signatures
from sb3_shapefix.spaces.actions import ActionKind, MixedBox
from sb3_shapefix.spaces.bounds import require_within_bounds
from sb3_shapefix.spaces.reader import Reader
from sb3_shapefix.spaces.statistics import exclude_padding
from sb3_shapefix.spaces.values import InvalidValue
from sb3_shapefix.type_aliases import Observation

Prediction = tuple[Any, tuple[np.ndarray, ...] | None]
# Made from the spaces on first use, and never saved.
_DERIVED = ("_action_codec", "_observation_codec", "_predict_input", "_predict_output", "_view")
# By the id of their model. A callback cannot be copied, and its model must stay copyable while it learns.
_running_callbacks: WeakValueDictionary[int, BaseCallback] = WeakValueDictionary()


def _eval_envs(callback: object) -> Iterator[VecEnv]:
    if isinstance(callback, BaseCallback):
        if isinstance(env := getattr(callback, "eval_env", None), VecEnv):
            yield env
        children = callback.callbacks if isinstance(callback, CallbackList) else [getattr(callback, "callback", None)]
        for child in children:
            yield from _eval_envs(child)


class BaseMixin(SettingsMixin, CheckpointMixin):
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
            policy = self._get_policy_from_name(policy) if isinstance(policy, str) else policy
            super().__init__(policy, *map(copy_kwargs, args), **copy_kwargs(kwargs))

        def learn(self, *args: Any, **kwargs: Any) -> "BaseMixin":
            try:
                return super().learn(*args, **kwargs)
            finally:
                _running_callbacks.pop(id(self), None)

        def collect_rollouts(self, env: VecEnv, *args: Any, **kwargs: Any) -> object:
            return super().collect_rollouts(self._view_of(env), *args, **kwargs)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *_DERIVED, "collect_rollouts"]

    def _view_of(self, env: VecEnv) -> RolloutView:
        if isinstance(env, RolloutView):
            return env
        if self._view is None or self._view.venv is not env:
            self._view = RolloutView(env, self._action_codec)
        return self._view

    def _setup_model(self) -> None:
        for derived in _DERIVED:
            vars(self).pop(derived, None)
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
        mark_state_dicts(self.policy, self._action_codec)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        if (buffer := getattr(self, "rollout_buffer", None)) is not None:
            buffer.observation_space = float_space(buffer.observation_space, self._vec_normalize_env)
        if not self._action_codec.identity:
            self._decode_for_custom_loop()
        if hasattr(self, "replay_buffer") and self.env is not None:
            self._vec_normalize_env = with_transposed_originals(self.get_vec_normalize_env(), self.env)
        before, self._lacks_statistics = self._last_obs, False
        total_timesteps, callback = super()._setup_learn(*args, **kwargs)
        _running_callbacks[id(self)] = callback
        assert self.env is not None
        if self._last_obs is not before and self._last_obs is not None:
            self._last_obs = cast(Observation, self._view_of(self.env).read_reset(self._last_obs))
        for eval_env in _eval_envs(callback):  # upstream's EvalCallback copies only the statistics
            exclude_padding(eval_env)
        return total_timesteps, callback

    @property
    def _running_callback(self) -> BaseCallback | None:
        """The callback of the ``learn`` in progress."""
        return _running_callbacks.get(id(self))

    @like(BaseAlgorithm.get_vec_normalize_env)
    def get_vec_normalize_env(self) -> VecNormalize | None:
        normalizer = super().get_vec_normalize_env()
        return normalizer.normalizer if isinstance(normalizer, TransposedOriginals) else normalizer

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
        return PredictInput(self)

    @cached_property
    def _predict_output(self) -> PredictOutput:
        return PredictOutput(self._action_codec)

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
        observation, batch_shape = self._predict_input.read(observation)
        actions, state = super().predict(observation, state, episode_start, deterministic)
        return self._predict_output.decode(actions, batch_shape), state

    def _act(self, observation: Observation, batch_shape: tuple[int, ...], *args: Any, **kwargs: Any) -> Prediction:
        """``predict`` for an observation that is already as the policy takes it."""
        actions, state = super().predict(observation, *args, **kwargs)
        return self._predict_output.decode(actions, batch_shape), state

    def encode_observation(self, observation: object) -> Observation:
        """
        Turn what the env returned into what ``policy`` takes: encoded, normalised, and with images channels first.

        :param observation: One observation or a batch, which has not passed a VecNormalize
        """
        return self._predict_input.encode(observation)

    def encode_action(self, action: object) -> np.ndarray:
        """
        Turn an action of the env into the member of ``action_space`` with which ``policy`` would choose it.

        :param action: One member of ``native_action_space`` or a batch
        """
        native = self.native_action_space
        try:
            require_within_bounds(native, Reader(native, "Pass", root="action").read_one_or_batch(action)[0])
            return self._action_codec.encode(action)[0]
        except InvalidValue as invalid:
            raise InputError(f"encode_action() got {invalid}") from None

    def decode_action(self, action: ArrayLike | th.Tensor) -> Any:
        """
        Turn what ``policy`` chose into an action of the env, as ``predict`` does. Values out of a Box are clipped.

        :param action: One member of ``action_space`` or a batch
        """
        action = action.detach().cpu().numpy() if isinstance(action, th.Tensor) else action
        space = self.action_space
        try:
            [values], batch_shape = Reader(space, "Pass", root="action").read_one_or_batch(action)
            if isinstance(space, MixedBox):
                choices = Reader(spaces.MultiDiscrete(space.nvec), "Pass", root="discrete_part_of_action")
                choices.read(values[..., space.n_continuous :], batch_shape)
        except InvalidValue as invalid:
            raise InputError(f"decode_action() got {invalid}") from None
        return self._predict_output.decode(np.asarray(values), batch_shape)
