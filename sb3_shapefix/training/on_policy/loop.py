"""The mixin that gives PPO and RecurrentPPO their rollouts, updates and predictions."""

import math
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.utils import explained_variance, obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from sb3_shapefix.kernel.actor_critic import Kernel, NonFiniteOutput, finite
from sb3_shapefix.kernel.translate import build_kernel, predicts_as_upstream
from sb3_shapefix.networks.sequences import stand_in
from sb3_shapefix.overrides import PolicyFingerprint
from sb3_shapefix.training.divergence import POLICY_OUTPUT, diverged, is_non_finite_output
from sb3_shapefix.training.losses.ppo import Losses, Objective
from sb3_shapefix.training.on_policy import lstm_state
from sb3_shapefix.training.on_policy.actors import Actor, KernelActor, bound
from sb3_shapefix.training.on_policy.gae import compute_returns_and_advantage
from sb3_shapefix.training.on_policy.learners import AutogradLearner, learner_for
from sb3_shapefix.training.on_policy.minibatches import Minibatch, minibatches

if TYPE_CHECKING:
    from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm as Base
else:
    Base = object


class _Survey:
    """What is known about a policy for as long as its watch holds."""

    def __init__(self, policy: Any) -> None:
        self.watch, self.kernel = PolicyFingerprint(policy), build_kernel(policy)
        self.stock_predict = predicts_as_upstream(getattr(policy, "_orig_mod", policy))
        space = policy.observation_space
        # One array of the observation, and its rank, tell a batch from a single one.
        self.key = next(iter(space.spaces)) if isinstance(space, spaces.Dict) else None
        self.rank = len((space if self.key is None else space[self.key]).shape)

    def __reduce__(self) -> tuple:
        """A copied or pickled model gets None: the views would point at the old weights."""
        return type(None), ()


class FastPPO(Base):
    """Upstream's algorithm, number for number, without its overheads. It goes before PPO or RecurrentPPO as a base."""

    batch_size: Any
    n_epochs: int
    clip_range: Any
    clip_range_vf: Any
    normalize_advantage: bool
    target_kl: float | None

    _survey: _Survey | None = None
    _stateless_calls = 0

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_survey", "_stateless_calls"]

    def _surveyed(self) -> _Survey:
        if self._survey is None or not self._survey.watch.holds(self.policy):
            self._survey = _Survey(self.policy)
        return self._survey

    def _actor(self, kernel: Kernel | None, buffer: RolloutBuffer) -> Actor:
        return KernelActor(self.policy, buffer, kernel) if kernel else Actor(self.policy, buffer)

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """
        Fill ``rollout_buffer`` with the current policy. Callbacks find upstream's names in ``self.locals``.

        :param env: The training environment
        :param callback: Called at every step, and at the start and the end of the rollout
        :param rollout_buffer: The buffer to fill
        :param n_rollout_steps: The number of steps to collect from each env
        :return: False if the callback stopped the rollout early
        """
        assert self._last_obs is not None and self._last_episode_starts is not None, "learn() resets the env first"
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        if self.use_sde:
            self.policy.reset_noise(env.num_envs)
        callback.on_rollout_start()

        states = deepcopy(getattr(self, "_last_lstm_states", None))
        discrete = isinstance(self.action_space, spaces.Discrete)
        # Without a callback, `learn` passes an empty one, which reads no locals and changes no policy.
        observed = type(callback) is not ConvertCallback or callback.callback is not None
        self._survey = survey = None  # Look at everything afresh once a rollout; the watch sees to the rest.
        n_steps = 0
        while n_steps < n_rollout_steps:
            if survey is None or (observed and survey is not self._surveyed()):
                survey = self._surveyed()
                actor = self._actor(survey.kernel, rollout_buffer)
            if self.use_sde and self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0:
                self.policy.reset_noise(env.num_envs)

            try:
                obs_tensor, actions, values, log_probs, states = actor.act(
                    self._last_obs, states, self._last_episode_starts
                )
            except (NonFiniteOutput, ValueError) as error:
                if not is_non_finite_output(error):
                    raise
                raise diverged(
                    self, "collect_rollouts", {"the observation": self._last_obs}, {}, POLICY_OUTPUT
                ) from error
            if states is not None:  # For callbacks, which must not find these names under PPO
                lstm_states = states
                episode_starts = th.as_tensor(self._last_episode_starts.astype(np.float32), device=self.device)
            clipped_actions = bound(self.policy, actions)

            new_obs, rewards, dones, infos = env.step(clipped_actions)
            self.num_timesteps += env.num_envs
            if observed:
                callback.update_locals(locals())
            if not callback.on_step():
                return False
            self._update_info_buffer(infos, dones)
            n_steps += 1

            # A time limit is not the task's end: the reward stands in for what would have followed.
            for idx, done in enumerate(dones.tolist()):
                if (
                    done
                    and infos[idx].get("TimeLimit.truncated")
                    and infos[idx].get("terminal_observation") is not None
                ):
                    terminal_obs = self.policy.obs_to_tensor(infos[idx]["terminal_observation"])[0]
                    terminal_lstm_state = states and tuple(s[:, idx : idx + 1].contiguous() for s in states.vf)
                    terminal_value = actor.predict_values(terminal_obs, terminal_lstm_state, np.zeros(1, bool))[0]
                    rewards[idx] += self.gamma * np.float32(terminal_value.item())

            if discrete:
                actions = actions.reshape(-1, 1)
            step = (self._last_obs, actions, rewards, self._last_episode_starts)
            actor.store(step, values, log_probs, states and self._last_lstm_states)
            self._last_obs, self._last_episode_starts = new_obs, dones  # type: ignore[assignment]
            if states is not None:
                self._last_lstm_states: Any = states

        actor = self._actor(self._surveyed().kernel, rollout_buffer)
        values = actor.predict_values(obs_as_tensor(new_obs, self.device), states and states.vf, dones)  # type: ignore[arg-type]
        compute_returns_and_advantage(rollout_buffer, values, dones)
        if states is None:  # RecurrentPPO's callbacks keep the locals of the last step.
            callback.update_locals(locals())
        callback.on_rollout_end()
        return True

    def train(self) -> None:
        """Update the policy from the rollout buffer."""
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        progress, buffer = self._current_progress_remaining, self.rollout_buffer
        objective = Objective(
            float(self.clip_range(progress)),
            None if self.clip_range_vf is None else float(self.clip_range_vf(progress)),
            self.normalize_advantage,
            float(self.ent_coef),
            float(self.vf_coef),
        )
        n_rows = min(self.batch_size or math.inf, buffer.buffer_size * buffer.n_envs)
        history: list[Losses] = []
        with (
            learner_for(self.policy, self.max_grad_norm, int(n_rows)) as learner,
            np.errstate(all="ignore"),  # The results are checked instead.
        ):
            for epoch in range(self.n_epochs):
                epoch_start = len(history)
                stopped = not all(
                    self._update(learner, objective, batch, history) for batch in minibatches(buffer, self.batch_size)
                )
                self._n_updates += 1
                if stopped:
                    if self.verbose >= 1:
                        print(f"Early stopping at step {epoch} due to reaching max kl: {history[-1].approx_kl:.2f}")
                    break

        figures = dict(zip(Losses._fields, np.mean(history, axis=0), strict=True))
        figures["loss"] = history[-1].loss
        figures["approx_kl"] = np.mean([losses.approx_kl for losses in history[epoch_start:]])
        figures["explained_variance"] = explained_variance(buffer.values.flatten(), buffer.returns.flatten())
        if hasattr(self.policy, "log_std"):
            figures["std"] = self.policy.log_std.exp().mean().item()
        figures["clip_range"] = objective.clip_range
        if objective.clip_range_vf is not None:
            figures["clip_range_vf"] = objective.clip_range_vf
        for name, figure in figures.items():
            self.logger.record(f"train/{name}", figure)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _update(self, learner: AutogradLearner, objective: Objective, batch: Minibatch, history: list[Losses]) -> bool:
        """Add the losses of ``batch`` to ``history`` and take a step, or return False if ``target_kl`` forbids it."""
        try:
            values, log_prob, entropy, backward = learner.evaluate(batch)
        except ValueError as error:
            if not is_non_finite_output(error):
                raise
            raise self._diverged(batch, {}, POLICY_OUTPUT) from error
        losses, gradients = objective(batch, values, log_prob, entropy)
        history.append(losses)
        if self.target_kl is not None and losses.approx_kl > 1.5 * self.target_kl:
            return False
        if not math.isfinite(losses.loss):
            terms = {f"the {name}": getattr(losses, name) for name in Losses._fields[1:4]}
            raise self._diverged(batch, {"the values": values, "the log-probabilities": log_prob, **terms}, "the loss")
        backward(*gradients)
        if not learner.clip_gradient():
            grads = {f"the gradient of {name}": value.grad for name, value in self.policy.named_parameters()}
            raise self._diverged(batch, grads, "the gradient's norm")
        learner.step()
        return True

    def _diverged(self, batch: Minibatch, results: dict[str, Any], last: str) -> Exception:
        inputs = {"observations": batch.observations, "rewards": self.rollout_buffer.rewards}
        inputs |= {name: getattr(batch, name) for name in Minibatch._fields[1:6]}
        return diverged(
            self, "train", {f"the rollout's {name}": value for name, value in inputs.items()}, results, last
        )

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """
        Get the policy's action for an observation, or for a batch of them.

        :param observation: In the shape of ``observation_space``, with or without a batch axis
        :param state: The state that a recurrent policy returned last, or None at first
        :param episode_start: For each env, whether a recurrent policy should forget its state
        :param deterministic: Whether to take the most likely action instead of drawing one
        :return: The action, in the shape of ``action_space``, and the next state
        """
        policy: Any = self.policy
        survey = self._surveyed()
        sample: Any = observation if survey.key is None else observation[survey.key]
        batched, recurrent = sample.ndim > survey.rank, hasattr(self, "_last_lstm_states")
        if recurrent:
            if state is None and episode_start is None:
                self._stateless_calls += 1
                if self._stateless_calls == 2:
                    lstm_state.warn_of_forgetting()
            elif self._stateless_calls == 1:
                self._stateless_calls = 0
            if layout := policy.lstm_hidden_state_shape if survey.stock_predict else lstm_state.layout_of(state):
                n_envs = len(sample) if batched else 1
                state = lstm_state.checked_state(state, (layout[0], n_envs, layout[2]))
                episode_start = lstm_state.checked_episode_start(episode_start, n_envs)

        try:
            if survey.kernel is None or not survey.stock_predict:
                predictor = stand_in(policy) if recurrent else policy
                actions, state = predictor.predict(observation, state, episode_start, deterministic)
                return finite(actions), state
            if policy.training:
                policy.set_training_mode(False)
            actions, state = survey.kernel.predict(observation, state, episode_start, deterministic)
        except (NonFiniteOutput, ValueError) as error:
            if not is_non_finite_output(error):
                raise
            raise diverged(self, "predict", {"the observation": observation}, {}, POLICY_OUTPUT) from error
        shape = policy.action_space.shape
        return bound(policy, actions.reshape((-1, *shape) if batched else shape)), state
