"""Building, filling, saving and loading the replay buffer of an off-policy algorithm."""

from typing import Any

from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, is_vecenv_wrapped, unwrap_vec_wrapper

from sb3_shapefix.algorithms import files
from sb3_shapefix.algorithms.hindsight import HindsightMixin
from sb3_shapefix.algorithms.normalized import with_floats
from sb3_shapefix.errors import CheckpointError, InputError, UnsupportedSpaceError
from sb3_shapefix.signatures import like


class ReplayMixin(HindsightMixin, OffPolicyAlgorithm):
    def _setup_model(self) -> None:
        encoded = self.native_observation_space is not self.observation_space
        flat_buffer = self.replay_buffer_class in (ReplayBuffer, NStepReplayBuffer)
        if encoded and (self.n_steps > 1 or self.optimize_memory_usage or flat_buffer):
            raise UnsupportedSpaceError(
                f"Observations from {self.native_observation_space} are encoded as a Dict, for which upstream has no "
                "n_steps, optimize_memory_usage or ReplayBuffer. Leave those out, or use wrappers.FlattenObservation."
            )
        super()._setup_model()

    def _require_compatible(self, buffer: ReplayBuffer) -> None:
        """Checked when learning starts, because a buffer that does not fit the env can still be sampled from."""
        if buffer.n_envs != self.n_envs:
            raise CheckpointError(
                f"The replay buffer was filled by {buffer.n_envs} env(s), but the model has {self.n_envs}. "
                f"Load it into a model with n_envs={buffer.n_envs}."
            )
        if not self._action_codec.identity and buffer.action_space != self.action_space:
            raise CheckpointError(
                f"The replay buffer holds actions from {buffer.action_space}, which upstream does not store "
                f"correctly. This model stores {self.action_space}. Start with an empty buffer."
            )

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        if (buffer := self.replay_buffer) is not None:
            self._require_compatible(buffer)
        if self._vec_normalize_env is not None and buffer is not None:
            stack = unwrap_vec_wrapper(self.env, VecFrameStack)  # type: ignore[arg-type]
            if stack is not None and stack.stacked_obs.n_stack > 1 and is_vecenv_wrapped(stack, VecNormalize):
                raise InputError(
                    "The env has VecFrameStack above VecNormalize, but a replay buffer stores what lies below "
                    "VecNormalize, which is then a single frame. Use VecNormalize(VecFrameStack(env, n_stack))."
                )
            for name in vars(buffer).keys() & {"observations", "next_observations"}:
                setattr(buffer, name, with_floats(getattr(buffer, name), self._vec_normalize_env, buffer.size() + 1))
        return super()._setup_learn(*args, **kwargs)

    def _store_transition(self, *args: Any, **kwargs: Any) -> None:
        # Upstream undoes the normalisation of a terminal observation inside a copy of this array.
        if (normalizer := self._vec_normalize_env) is not None:
            normalizer.old_obs = with_floats(normalizer.old_obs, normalizer)
        super()._store_transition(*args, **kwargs)

    @like(OffPolicyAlgorithm.save_replay_buffer)
    def save_replay_buffer(self, path: files.PathOrFile) -> None:
        with files.replacing(path, "pkl") as file:
            super().save_replay_buffer(file)

    @like(OffPolicyAlgorithm.load_replay_buffer)
    def load_replay_buffer(self, path: files.PathOrFile, *args: Any, **kwargs: Any) -> None:
        path = files.find(path, "pkl")
        with files.naming_damage(path, "replay buffer"):
            super().load_replay_buffer(path, *args, **kwargs)
