"""Building, saving and loading the replay buffer of an off-policy algorithm, and filling it with demonstrations."""

import copy
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, cast

from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, is_vecenv_wrapped, unwrap_vec_wrapper

from sb3_shapefix.algorithms import files
from sb3_shapefix.algorithms.hindsight import HindsightMixin
from sb3_shapefix.algorithms.settings import live_setting
from sb3_shapefix.algorithms.storing import StoringMixin
from sb3_shapefix.errors import CheckpointError, InputError, ShapefixError, ShapefixWarning, UnsupportedSpaceError
from sb3_shapefix.replay.demonstrations import Episode, Player, add_steps
from sb3_shapefix.replay.episodes import set_n_steps
from sb3_shapefix.replay.regroup import can_regroup, regroup
from sb3_shapefix.replay.sampling import N_STEP_BUFFERS, STANDARD_BUFFERS, NStepDictReplayBuffer
from sb3_shapefix.replay.sparse import narrowed, store_sparsely
from sb3_shapefix.signatures import like

_RETURN_SETTINGS = ("n_steps", "gamma")


class ReplayMixin(StoringMixin, HindsightMixin, OffPolicyAlgorithm):
    """Keeps the buffer in line with the model's ``n_steps``, ``gamma`` and number of envs."""

    _assigned_after_loading = (*_RETURN_SETTINGS, "ent_coef")

    if not TYPE_CHECKING:
        n_steps = live_setting("n_steps", lambda model, _, n_steps: model._set_buffer_steps(n_steps))
        train_freq = live_setting("train_freq", lambda model, *_: model._convert_train_freq())

    def _setup_model(self) -> None:
        kind, given = self.replay_buffer_class, self.replay_buffer_kwargs
        space, n_steps = self.observation_space, self.n_steps
        encoded = self.native_observation_space is not space
        if encoded and (self.optimize_memory_usage or kind in (ReplayBuffer, NStepReplayBuffer)):
            raise UnsupportedSpaceError(
                f"Observations from {self.native_observation_space} are encoded as a Dict, which needs a "
                "DictReplayBuffer and has no optimize_memory_usage. Leave out that option and replay_buffer_class, or "
                "use wrappers.FlattenObservation."
            )
        default_buffer = kind in (None, DictReplayBuffer) and self.replay_buffer is None
        if encoded and default_buffer and isinstance(space, spaces.Dict):
            self.replay_buffer = DictReplayBuffer(
                self.buffer_size, narrowed(space), self.action_space, self.device, self.n_envs, **given
            )
            store_sparsely(self.replay_buffer, space)
        vars(self)["n_steps"] = 1  # upstream would refuse more for a Dict, and ignore more for a given class
        try:
            super()._setup_model()
        finally:
            vars(self)["n_steps"] = n_steps
        if "gamma" not in given and isinstance(self.replay_buffer, N_STEP_BUFFERS):
            self.replay_buffer.gamma = self.gamma
        if "n_steps" not in given and n_steps > 1:
            self._set_buffer_steps(n_steps)

    def _set_buffer_steps(self, n_steps: int) -> None:
        """Set the buffer's ``n_steps``, and record that where upstream's ``load`` looks for it."""
        buffer, kwargs = self.replay_buffer, self.replay_buffer_kwargs
        if buffer is None:
            return
        if not set_n_steps(buffer, n_steps, getattr(buffer, "gamma", self.gamma)):
            warnings.warn(
                f"`n_steps={n_steps}` is ignored, because {type(buffer).__name__} computes no n-step returns. Derive "
                "it from NStepReplayBuffer, or leave out replay_buffer_class.",
                ShapefixWarning,
                stacklevel=3,
            )
        elif {type(buffer), self.replay_buffer_class} <= {ReplayBuffer, NStepReplayBuffer}:
            self.replay_buffer_class = type(buffer)
            self.replay_buffer_kwargs = {key: kwargs[key] for key in kwargs if key not in _RETURN_SETTINGS}
            if isinstance(buffer, NStepReplayBuffer):
                self.replay_buffer_kwargs.update(n_steps=n_steps, gamma=buffer.gamma)
        elif "n_steps" in kwargs and isinstance(buffer, N_STEP_BUFFERS):
            self.replay_buffer_kwargs = {**kwargs, "n_steps": n_steps}

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        if self.replay_buffer is not None:
            self._prepare_for_adding(self.replay_buffer)
        return super()._setup_learn(*args, **kwargs)

    def _prepare_for_adding(self, buffer: ReplayBuffer) -> None:
        """Not done on loading, because a buffer that does not fit the env can still be sampled from."""
        if not self._action_codec.identity and buffer.action_space != self.action_space:
            raise CheckpointError(
                f"The replay buffer holds actions from {buffer.action_space}, which upstream does not store "
                f"correctly. This model stores {self.action_space}. Start with an empty buffer."
            )
        if type(buffer) in STANDARD_BUFFERS and buffer.obs_shape != (shape := get_obs_shape(self.observation_space)):
            raise CheckpointError(
                f"The replay buffer holds observations of shape {buffer.obs_shape}, but the model takes {shape}. Load "
                "a buffer that was filled on the same env and wrappers, or start with an empty one."
            )
        if buffer.n_envs != self.n_envs:
            if not can_regroup(buffer):
                raise CheckpointError(
                    f"The replay buffer was filled by {buffer.n_envs} env(s), but the model has {self.n_envs}, and "
                    f"{type(buffer).__name__} has state of its own that cannot be rearranged. Load it into a model "
                    f"with n_envs={buffer.n_envs}."
                )
            regroup(buffer, self.n_envs)
        stack = cast(VecFrameStack | None, self.env and unwrap_vec_wrapper(self.env, VecFrameStack))
        if stack and stack.stacked_obs.n_stack > 1 and is_vecenv_wrapped(stack, VecNormalize):
            raise InputError(
                "The env has VecFrameStack above VecNormalize, but a replay buffer stores what lies below "
                "VecNormalize, which is then a single frame. Use VecNormalize(VecFrameStack(env, n_stack))."
            )

    def add_demonstrations(self, episodes: Episode | Iterable[Episode]) -> None:
        """
        Put recorded episodes into the replay buffer, as training would have stored them.

        Nothing is stored unless all of them are valid.

        :param episodes: In the env's own terms: before any VecEnv wrapper, and with actions as ``step`` takes them
        """
        if self.env is None or self.replay_buffer is None:
            raise InputError("add_demonstrations() needs the env, to apply its wrappers. Call set_env() first.")
        self._prepare_for_adding(self.replay_buffer)
        native = self.native_observation_space
        player = Player(self.env, None if native is self.observation_space else native, self._action_codec)
        steps = player.play_all([episodes] if isinstance(episodes, Episode | Mapping) else episodes)
        if isinstance(self.action_space, spaces.Box):
            steps = [step._replace(action=self.policy.scale_action(step.action)) for step in steps]
        add_steps(self.replay_buffer, steps)

    def _saved_attributes(self) -> dict[str, object]:
        return {**super()._saved_attributes(), "replay_buffer": _for_upstream(self.replay_buffer)}

    @like(OffPolicyAlgorithm.save_replay_buffer)
    def save_replay_buffer(self, path: files.PathOrFile) -> None:
        saved = copy.copy(self)
        saved.replay_buffer = _for_upstream(self.replay_buffer)
        with files.replacing(path, "pkl") as file:
            super(ReplayMixin, saved).save_replay_buffer(file)

    def load_replay_buffer(self, path: files.PathOrFile, truncate_last_traj: bool = True) -> None:
        """
        Load a replay buffer, and adapt it to this model's ``n_steps``, ``gamma`` and number of envs.

        :param path: The pickled buffer
        :param truncate_last_traj: Whether to end the episodes that were open when it was saved. Pass False if the env
            is still in them
        """
        path, previous = files.find(path, "pkl"), vars(self).get("replay_buffer")
        with files.naming_damage(path, "replay buffer"):
            super().load_replay_buffer(path, truncate_last_traj)
        buffer = self.replay_buffer
        assert buffer is not None
        settings = previous if isinstance(previous, N_STEP_BUFFERS) else self
        try:
            if not set_n_steps(buffer, settings.n_steps, settings.gamma) and settings is previous:
                raise CheckpointError(
                    f"The file {path} holds a {type(buffer).__name__}, which computes no n-step returns. Load it into "
                    "a model with n_steps=1."
                )
        except ShapefixError:
            self.replay_buffer = previous
            raise
        self._must_end_episodes = truncate_last_traj  # until a step is added, the buffer equals the file
        if buffer.n_envs != self.n_envs and can_regroup(buffer):
            regroup(buffer, self.n_envs)


def _for_upstream(buffer: ReplayBuffer | None) -> ReplayBuffer | None:
    """The same transitions in a class that can be unpickled without this package."""
    if type(buffer) is NStepDictReplayBuffer:
        buffer = copy.copy(buffer)
        set_n_steps(buffer, 1, buffer.gamma)
    return buffer
