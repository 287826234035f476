"""Running a trained model on a raw env."""

import copy
import os
import warnings
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import GymEnv

from sb3_shapefix.algorithms import files
from sb3_shapefix.algorithms.base import BaseMixin
from sb3_shapefix.deploy.export import export
from sb3_shapefix.deploy.graph import PolicyGraph
from sb3_shapefix.deploy.loading import algorithm_of, takes_masks, warn_if_statistics_are_missing
from sb3_shapefix.envs.preprocessing import (
    Frames,
    Preprocessing,
    Preprocessor,
    TransposeRecord,
    parts_of,
    per_key,
    preprocessing_of,
    shapes_of,
)
from sb3_shapefix.errors import InputError, ShapefixWarning
from sb3_shapefix.spaces.masks import MaskReader
from sb3_shapefix.spaces.observations import ObservationCodec, max_lengths
from sb3_shapefix.spaces.reader import Reader
from sb3_shapefix.spaces.values import InvalidValue
from sb3_shapefix.type_aliases import Observation

_STARTS = np.ones(1, bool)


def _uses_our_predict(model: BaseAlgorithm) -> bool:
    owner = next(cls for cls in type(model).__mro__ if "predict" in vars(cls))
    return "predict" not in vars(model) and owner.__module__.startswith("sb3_shapefix.")


def _progress_of(model: BaseAlgorithm) -> tuple:
    """Changes whenever training or ``set_env`` may have changed the statistics."""
    return model.num_timesteps, model.start_time, model.env


def _name_custom_wrappers(preprocessing: Preprocessing) -> None:
    for record in preprocessing["wrappers"]:
        if record["wrapper"] == "custom":
            fact = f"The model was trained under {record['name']}, a VecEnvWrapper that an Agent cannot repeat"
            remedy = "call model.predict() on that wrapper's output, or move its work into a gymnasium.Wrapper"
            if record["changes_space"]:
                raise InputError(f"{fact}. It changes the observations, so {remedy}.")
            warnings.warn(f"{fact}. If it changes observations or actions, {remedy}.", ShapefixWarning, stacklevel=3)


def _infer_preprocessing(model: BaseAlgorithm, codec: ObservationCodec) -> Preprocessing:
    """For a checkpoint with no record, from upstream or release 0.1. Its spaces show which images were transposed."""
    seen = shapes_of(model.observation_space)
    images = {key: part.shape for key, part in parts_of(codec.space).items() if is_image_space(part)}
    moved = {key: shape for key, shape in images.items() if shape and shape != seen.get(key)}
    transposition = TransposeRecord(wrapper="VecTransposeImage", image_shapes=moved)
    return Preprocessing(observation_space=codec.space, wrappers=[transposition])


class Agent:
    """
    Plays one episode at a time on a raw env, and acts as the model did in training.

    It checks and encodes each observation, normalises it, stacks frames and keeps the LSTM state. It needs no env.

    :param model: Any algorithm of this package or of upstream. If it is trained further, the agent follows.
    """

    def __init__(self, model: BaseAlgorithm) -> None:
        if not isinstance(model, BaseAlgorithm):
            raise InputError(
                f"Agent() takes a model, such as a PPO, but got a {type(model).__name__}. For a file, use Agent.load()."
            )
        self.model = model
        recorded = preprocessing_of(model)
        encoded = model.observation_space if recorded is None else recorded["observation_space"]
        native = getattr(model, "native_observation_space", model.observation_space)
        #: The env's own spaces
        self.observation_space: spaces.Space = encoded if native is model.observation_space else native
        self.action_space: spaces.Space = getattr(model, "native_action_space", model.action_space)
        self._codec = ObservationCodec(self.observation_space, max_lengths(self.observation_space, encoded))
        preprocessing = recorded or _infer_preprocessing(model, self._codec)
        _name_custom_wrappers(preprocessing)
        if not any(record["wrapper"] == "VecNormalize" for record in preprocessing["wrappers"]):
            warn_if_statistics_are_missing(model)
        self._preprocess, self._progress = Preprocessor(preprocessing), _progress_of(model)
        # With no record, the space is the policy's, whose images may have been transposed and frames stacked.
        unknown = recorded is None and self._codec.identity
        self._reader = Reader(
            self.observation_space, "Pass", False, unknown, lambda part: unknown and is_image_space(part)
        )
        self._masks = MaskReader(self.action_space) if takes_masks(model) else None
        self._predict = model._act if isinstance(model, BaseMixin) and _uses_our_predict(model) else self._call_predict
        self.reset()

    @classmethod
    def load(
        cls, path: files.PathOrFile, env: GymEnv | None = None, device: th.device | str = "cpu", **kwargs: Any
    ) -> "Agent":
        """
        Load a checkpoint of any algorithm, saved by this package or by upstream.

        :param env: Needed only if the checkpoint does not record its VecNormalize or VecFrameStack: an env with those
        :param kwargs: Further arguments for the algorithm's ``load``, such as ``custom_objects``
        """
        path = files.find(path, "zip")
        return cls(algorithm_of(path).load(path, env, device, **kwargs))

    def reset(self) -> None:
        """Forget the stacked frames and the LSTM state. Call it whenever the env is reset."""
        self._frames: Frames | None = None
        self._state: tuple[np.ndarray, ...] | None = None

    def act(self, observation: object, action_masks: object = None, deterministic: bool = True) -> Any:
        """
        Return the next action, as a member of the env's own action space.

        :param observation: One observation, as the env's ``reset`` or ``step`` returned it
        :param action_masks: For a maskable model, what the env's ``action_masks()`` returns
        :param deterministic: Whether to take the most likely action
        """
        if _progress_of(self.model) != self._progress:
            self._follow_training()
        try:
            encoded = self._codec.encode(self._reader.read(observation))
            masks = {} if action_masks is None else {"action_masks": self._read_masks(action_masks)}
        except InvalidValue as invalid:
            raise InputError(f"Agent.act() got {invalid}") from None
        seen, frames = self._preprocess(encoded, self._frames) if self._preprocess.steps else (encoded, {})
        episode_start = _STARTS if self._frames is None else None
        action, self._state = self._predict(seen, (), self._state, episode_start, deterministic, **masks)
        self._frames = frames
        return action

    def export(self, path: str | os.PathLike) -> None:
        """
        Write the deterministic agent as one graph, from the env's own observations to its own actions.

        The graph is compared with the agent first, and nothing is written if they differ.

        :param path: Ends in ``.onnx``, which needs ``sb3-shapefix[export]``, or in ``.pt2`` for ``torch.export``
        """
        self._follow_training()
        graph = PolicyGraph(self.model, self._codec, self._preprocess, self.action_space, self._masks)
        export(graph, lambda: copy.copy(self), path)

    def _follow_training(self) -> None:
        if self.model.env is not None:
            self._preprocess = Preprocessor(preprocessing_of(self.model))
        self._progress = _progress_of(self.model)

    def _read_masks(self, action_masks: object) -> np.ndarray:
        if self._masks is None:
            raise InvalidValue(
                f"action_masks, but {type(self.model).__name__} cannot use them. Train a MaskablePPO or a "
                "MaskableRecurrentPPO, or leave them out."
            )
        return self._masks.read(action_masks)

    def _call_predict(
        self, observation: Observation, _: tuple, state: Any, episode_start: object, deterministic: bool, **masks: Any
    ) -> tuple:
        """For upstream's ``predict``, or a subclass's. It gets a batch of one, as from a VecEnv."""
        batch: dict = {key: np.asarray(array)[None] for key, array in per_key(observation).items()}
        actions, state = self.model.predict(
            batch.get(None, batch), state, np.array([episode_start is not None]), deterministic=deterministic, **masks
        )
        return actions[0], state
