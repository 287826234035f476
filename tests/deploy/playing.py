"""Training a tiny model under the usual wrappers, and recording what it then does."""

import copy
from functools import partial

import numpy as np
import torch as th
from gymnasium import spaces
from helpers import Toy, small
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import sb3_shapefix as sf
from sb3_shapefix.repros.toys import box

NESTED = spaces.Dict(
    arm=spaces.Tuple([box(2, low=5, high=50), spaces.Discrete(3, start=-1)]),
    count=box(low=0, high=9, dtype=np.int64),
    flags=spaces.MultiBinary(2),
)
BOXES = spaces.Dict(speed=box(2, low=0, high=20), steps=box(1, low=0, high=9, dtype=np.int64))
CHOICES = spaces.Dict(pick=spaces.Discrete(4, start=1), tools=spaces.MultiDiscrete([2, 3]))
MIXED = spaces.Dict({**BOXES, **CHOICES})


class Recording(Toy):
    """Keeps each episode's observations, masks and actions. One choice of ``pick`` is forbidden at each step."""

    episodes = None

    def reset(self, **kwargs):
        if self.episodes is not None:
            self.episodes.append([])
        return super().reset(**kwargs)

    def action_masks(self):
        masks = super().action_masks()
        return {**masks, "pick": np.arange(4) != self.t % 4} if isinstance(masks, dict) and "pick" in masks else masks

    def step(self, action):
        if self.episodes is not None:
            self.episodes[-1].append(copy.deepcopy((self.shown, self.action_masks(), action)))
        return super().step(action)


def trained(name, observation_space, action_space, wrap=None, **settings):
    """The weights are shaken afterwards, so that the actions depend strongly on the observations."""
    venv = sf.make_vec_env(partial(Recording, observation_space, action_space), seed=0)
    if wrap is None:
        off_policy = hasattr(getattr(sf, name), "save_replay_buffer")
        venv = VecNormalize(VecFrameStack(venv, 3)) if off_policy else VecFrameStack(VecNormalize(venv), 3)
    model = small(name, wrap(venv) if wrap else venv, **settings).learn(16)
    with th.no_grad():
        for parameter in model.policy.parameters():
            parameter += th.randn_like(parameter) * (0.3 if parameter[0:1].numel() < 200 else 0.03)
    return model


def played(model, n_episodes=3):
    """The episodes that ``predict`` plays on the training stack."""
    venv, state, starts = model.get_env(), None, np.ones(1, bool)
    if model.get_vec_normalize_env():
        model.get_vec_normalize_env().training = False
    episodes = venv.unwrapped.envs[0].unwrapped.episodes = []
    masked, observation = "Maskable" in type(model).__name__, venv.reset()
    while len(episodes) <= n_episodes:
        masks = {"action_masks": get_action_masks(venv)} if masked else {}
        action, state = model.predict(observation, state, starts, deterministic=True, **masks)
        observation, _, starts, _ = venv.step(action)
    return [[(seen, masks if masked else None, action) for seen, masks, action in steps] for steps in episodes[:-1]]


def replayed(agent, episodes):
    actions = []
    for steps in episodes:
        agent.reset()
        actions += [agent.act(observation, masks) for observation, masks, _ in steps]
    return actions


def assert_same_actions(space, actions, episodes):
    expected = np.array([spaces.flatten(space, action) for steps in episodes for *_, action in steps])
    assert len(np.unique(expected, axis=0)) > 1
    assert all(map(space.contains, actions))
    np.testing.assert_allclose([spaces.flatten(space, action) for action in actions], expected, atol=1e-3)
