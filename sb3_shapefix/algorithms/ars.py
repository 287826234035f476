"""Augmented random search, which has no rollouts: it scores copies of the policy on the env."""

import contextlib
from typing import Any

import numpy as np
import sb3_contrib as contrib
import torch as th
from gymnasium import spaces
from sb3_contrib.ars.policies import ARSPolicy
from sb3_contrib.common.vec_env import AsyncEval
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecNormalize, unwrap_vec_normalize

from sb3_shapefix.algorithms.base import BaseMixin, Prediction
from sb3_shapefix.algorithms.predict import PredictOutput
from sb3_shapefix.algorithms.settings import live_setting
from sb3_shapefix.errors import DivergenceError, UnsupportedSpaceError
from sb3_shapefix.kernel.finite import NonFinite, finite
from sb3_shapefix.kernel.translate import KernelCache, Translator
from sb3_shapefix.overrides import is_library_function, runs_library_code
from sb3_shapefix.spaces.actions import ActionCodec, ActionKind
from sb3_shapefix.spaces.padded_keys import structure_keys
from sb3_shapefix.spaces.tree import leaves
from sb3_shapefix.training.backend import Backend
from sb3_shapefix.training.divergence import diverged
from sb3_shapefix.type_aliases import Observation


class _KernelPolicy:
    """``ARSPolicy.predict`` in NumPy, but for the clipping, which decoding does."""

    def __init__(self, translator: Translator) -> None:
        policy: Any = translator.policy
        translator.require_default(policy, ARSPolicy, "_predict", "obs_to_tensor", "extract_features", "unscale_action")
        translator.fingerprint.watch_method(type(policy), "predict")
        is_ours = isinstance(policy.predict, CandidatePredict) and is_library_function(type(policy).predict)
        translator.require(is_ours or runs_library_code(policy, "predict"), "a custom predict on the policy")
        self._features = translator.features(policy, policy.features_extractor)
        self._mlp, space = translator.mlp(policy.action_net), policy.action_space
        self._discrete, self._scaling = isinstance(space, spaces.Discrete), None
        if policy.squash_output:
            self._scaling = (space.high - space.low).reshape(1, -1) / 2, (space.high + space.low).reshape(1, -1) / 2

    def __call__(self, observation: Observation) -> np.ndarray:
        """Return flat actions, with a batch axis. Decoding also catches NaN in a Box."""
        output = self._mlp.forward(self._features(observation))[-1]
        if self._discrete:
            return finite(output).argmax(1)
        return output * self._scaling[0] + self._scaling[1] if self._scaling else output


class CandidatePredict:
    """
    Takes the place of a policy's ``predict``, and travels with its copies, to ``AsyncEval``'s workers too.

    It returns the env's own actions, and computes those for a VecEnv's batch in the kernel.
    """

    def __init__(self, policy: BasePolicy, codec: ActionCodec) -> None:
        self._policy, self._codec, self._output = policy, codec, PredictOutput(codec)
        self._cache: KernelCache[_KernelPolicy] = KernelCache()
        #: Whether the env's actions differ from the policy's
        self.translates = not codec.identity

    def __call__(self, observation: Observation, *args: Any, **kwargs: Any) -> Prediction:
        policy, shape = self._policy, getattr(observation, "shape", ())
        if shape and shape[1:] == policy.observation_space.shape and (kernel := self._cache.get(policy, _KernelPolicy)):
            with contextlib.suppress(NonFinite):  # The policy's own code then treats it as upstream does.
                return self._codec.decode(kernel(observation), shape[0]), None
        actions, state = type(policy).predict(policy, observation, *args, **kwargs)
        if not self.translates:
            return actions, state
        single = actions.shape == policy.action_space.shape
        return self._output.decode(actions, () if single else actions.shape[:1]), state


def _renew_delta_std(model: contrib.ARS, name: str, value: float | Schedule) -> None:
    model.delta_std_schedule = FloatSchedule(value)


class SearchMixin(contrib.ARS):
    """Works in the spaces that the networks see."""

    _actor_cache: KernelCache[_KernelPolicy]
    weights: th.Tensor  # type: ignore[assignment]
    _merged_counts: dict[str, float]
    backend = Backend("torch", "the random search, which has no gradient")
    delta_std = live_setting("delta_std", _renew_delta_std)

    def _setup_model(self) -> None:
        super()._setup_model()
        self._actor_cache, self._merged_counts = KernelCache(), {}
        vars(self).setdefault("delta_std", self.delta_std_schedule)  # upstream keeps only the schedule

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_actor_cache", "_merged_counts"]

    def set_parameters(self, *args: Any, **kwargs: Any) -> None:
        """The search goes on from ``weights``, which upstream updates only where they share the policy's memory."""
        super().set_parameters(*args, **kwargs)
        self.weights = th.nn.utils.parameters_to_vector(self.policy.parameters()).detach()

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> Prediction:
        policy = self.policy
        if is_library_function(super().predict) and (kernel := self._actor_cache.get(policy, _KernelPolicy)):
            try:
                return kernel(observation), state
            except NonFinite as error:
                raise diverged(self, "predict", error, {"the observation": observation}, {}) from error
        if isinstance(policy.predict, CandidatePredict) and policy.predict.translates:
            return type(policy).predict(policy, observation, state, episode_start, deterministic)
        return super().predict(observation, state, episode_start, deterministic)

    def evaluate_candidates(
        self, candidate_weights: th.Tensor, callback: BaseCallback, async_eval: AsyncEval | None
    ) -> th.Tensor:
        """
        Return the total reward of each candidate.

        :param candidate_weights: One row of weights for each candidate
        :param callback: Called at every step, and at the start and the end
        :param async_eval: Worker processes to evaluate in, or None to use the model's env
        """
        normalizer = self.get_vec_normalize_env()
        if async_eval is None or normalizer is None or not isinstance(getattr(normalizer, "obs_rms", None), dict):
            returns = super().evaluate_candidates(candidate_weights, callback, async_eval)
        elif structure_keys(self.observation_space):
            raise UnsupportedSpaceError(
                "AsyncEval's workers would normalise the padding of observations that vary in size. Leave out "
                "async_eval, or VecNormalize."
            )
        else:
            self._vec_normalize_env = None  # ARS needs it only to merge statistics, which upstream cannot do for a Dict
            returns = super().evaluate_candidates(candidate_weights, callback, async_eval)
            self._merge_statistics(normalizer.obs_rms, async_eval)
        if not returns.isfinite().all():
            raise DivergenceError(
                "learn() got NaN or infinity as the return of a candidate, so the weights were not updated. Look for "
                "it in the env's rewards: sb3_shapefix.make_vec_env names the step."
            )
        return returns

    def get_vec_normalize_env(self) -> VecNormalize | None:
        """Read from the env, as :meth:`evaluate_candidates` may have cleared upstream's attribute."""
        return None if self.env is None else unwrap_vec_normalize(self.env)

    def _merge_statistics(self, statistics: dict[str, RunningMeanStd], async_eval: AsyncEval) -> None:
        """As upstream merges those of a Box. Each worker began with the last merged count, which is taken off."""
        workers: Any = async_eval.get_obs_rms()
        for key, merged in statistics.items():
            for worker in workers:
                merged.combine(worker[key])
                merged.count -= self._merged_counts.get(key, 0)
        self._merged_counts = {key: merged.count for key, merged in statistics.items()}
        async_eval.sync_obs_rms(statistics)  # type: ignore[arg-type]


class ARS(BaseMixin, SearchMixin, contrib.ARS, actions=ActionKind.ANY):  # type: ignore[misc]
    """Upstream's ARS, for any observation space, and any tree of Box actions or of discrete actions."""

    _assigned_after_loading = ("delta_std",)

    @classmethod
    def _make_action_codec(cls, native: spaces.Space, rescale: bool = True) -> ActionCodec:
        """The policy puts out a Box or one Discrete."""
        if isinstance(native, spaces.Box) and native.is_bounded():
            return super()._make_action_codec(native, rescale)
        continuous = any(isinstance(leaf.space, spaces.Box) for leaf in leaves(native, "action_space"))
        return ActionCodec(native, ActionKind.CONTINUOUS if continuous else ActionKind.ONE_CHOICE, "ARS", rescale)

    def _setup_model(self) -> None:
        super()._setup_model()
        vars(self.policy)["predict"] = CandidatePredict(self.policy, self._action_codec)
