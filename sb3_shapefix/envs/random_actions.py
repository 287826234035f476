"""Random actions that an env's masks allow, for trying the env out."""

import copy

import numpy as np
from gymnasium import spaces

from sb3_shapefix.spaces.actions import ActionCodec, ActionKind


class RandomActions:
    """Draws members of ``space``, and leaves its own random generator alone."""

    def __init__(self, space: spaces.Space, seed: int = 0) -> None:
        self._codec = ActionCodec(space, ActionKind.ANY, "PPO")
        self._space = copy.deepcopy(self._codec.space)
        self._space.seed(seed)

    def sample(self, count: int, masks: np.ndarray | None = None) -> np.ndarray:
        """
        Draw one action for each of ``count`` envs, in the form that a VecEnv takes.

        :param masks: Flat masks, of shape ``(count, choices)``
        """
        actions = np.array([self._space.sample() for _ in range(count)]).reshape(count, -1)
        if masks is not None:
            ends = np.cumsum(self._codec.masks.counts)
            scores = np.split(masks + self._space.np_random.random(masks.shape), ends[:-1], axis=1)
            actions[:, -len(ends) :] = np.transpose([score.argmax(axis=1) for score in scores])
        return self._codec.decode(actions, count)
