"""What hindsight replay needs from the algorithm, because a buffer cannot do it alone."""

from collections.abc import Callable
from typing import Any

from stable_baselines3 import HerReplayBuffer as UpstreamBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv

from sb3_shapefix.algorithms.base import BaseMixin
from sb3_shapefix.algorithms.files import PathOrFile
from sb3_shapefix.errors import HindsightError
from sb3_shapefix.her.buffer import HerReplayBuffer
from sb3_shapefix.her.relabel import FUNCTION_NAMES

# Checkpoints keep these arguments under another name, as upstream's buffer would refuse them.
_OWN_ARGUMENTS = (*FUNCTION_NAMES, "n_steps", "gamma")
_SAVED_ARGUMENTS = "hindsight_functions"


class HindsightMixin(BaseMixin, OffPolicyAlgorithm):
    """A mixin for off-policy algorithms. It does nothing unless a HerReplayBuffer is in use."""

    def _uses_hindsight(self) -> bool:
        return isinstance(self.replay_buffer_class, type) and issubclass(self.replay_buffer_class, UpstreamBuffer)

    def _given_functions(self) -> dict[str, Callable]:
        return {name: call for name, call in self.replay_buffer_kwargs.items() if name in FUNCTION_NAMES}

    def _setup_model(self) -> None:
        if self.replay_buffer_class is UpstreamBuffer:
            self.replay_buffer_class = HerReplayBuffer
        if self._uses_hindsight():
            self.replay_buffer_kwargs = {**vars(self).pop(_SAVED_ARGUMENTS, {}), **self.replay_buffer_kwargs}
            if self.env is None and self.replay_buffer is None:  # upstream would refuse, though inference needs none
                build: Any = self.replay_buffer_class
                settings = {"device": self.device, "n_envs": self.n_envs, **self.replay_buffer_kwargs, "env": None}
                self.replay_buffer = build(self.buffer_size, self.observation_space, self.action_space, **settings)
        if isinstance(self.replay_buffer, UpstreamBuffer) and self.replay_buffer.env is None and self.env is not None:
            self.replay_buffer.set_env(self.env)  # it came inside the checkpoint
        super()._setup_model()

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        if isinstance(self.replay_buffer, UpstreamBuffer) and self.env is not None:
            if not isinstance(self.replay_buffer, HerReplayBuffer):
                self.replay_buffer.env = None  # a subclass of upstream's refuses a second env
            self.replay_buffer.set_env(self.env)

    def _saved_attributes(self) -> dict[str, Any]:
        attributes = super()._saved_attributes()
        if self.replay_buffer_class is HerReplayBuffer:
            # The checkpoint names upstream's buffer, so that it loads without this package.
            settings = dict(self.replay_buffer_kwargs)
            if own := {name: settings.pop(name) for name in _OWN_ARGUMENTS if name in settings}:
                attributes[_SAVED_ARGUMENTS] = own
            attributes.update(replay_buffer_class=UpstreamBuffer, replay_buffer_kwargs=settings)
        return attributes

    def load_replay_buffer(self, path: PathOrFile, truncate_last_traj: bool = True) -> None:
        if self.env is None and self._uses_hindsight():
            raise HindsightError("A HerReplayBuffer needs an env to relabel with. Call set_env() before loading one.")
        previous = vars(self).get("replay_buffer")
        try:
            super().load_replay_buffer(path, truncate_last_traj=False)
            if type(self.replay_buffer) is UpstreamBuffer and self.env is not None:
                ours = HerReplayBuffer.__new__(HerReplayBuffer)
                ours.__setstate__(self.replay_buffer.__getstate__())
                ours.set_env(self.env)
                self.replay_buffer = ours
        except Exception:
            self.replay_buffer = previous
            raise
        if isinstance(self.replay_buffer, HerReplayBuffer):
            self.replay_buffer.use_functions(**self._given_functions())
        if isinstance(self.replay_buffer, UpstreamBuffer) and truncate_last_traj:
            self.replay_buffer.truncate_last_trajectory()
