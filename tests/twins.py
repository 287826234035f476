"""Run the same seeded script on upstream and on this package, and compare all that comes out."""

import copy
import inspect

import gymnasium as gym
import numpy as np
import sb3_contrib
import stable_baselines3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

import sb3_shapefix
from sb3_shapefix.spaces.masks import MaskReader

NAMES = ["PPO", "RecurrentPPO"]
OTHERS = ["A2C", "TRPO", "MaskablePPO"]
UPSTREAM = {name: getattr(stable_baselines3, name, None) or getattr(sb3_contrib, name) for name in NAMES + OTHERS}
OURS = {name: getattr(sb3_shapefix, name) for name in [*UPSTREAM, "MaskableRecurrentPPO"]}


def box(*shape):
    return spaces.Box(-1, 1, shape, np.float32)


def total(action):
    return sum(map(total, action)) if isinstance(action, tuple) else float(np.sum(action))


class Noise(gym.Env):
    """Random observations, a reward that depends on the action, and episodes that end both ways."""

    def __init__(self, observation_space, action_space, ends=0.2, allowed=0.7):
        self.observation_space, self.action_space = copy.deepcopy(observation_space), action_space
        self.ends, self.allowed = ends, allowed

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def action_masks(self):
        """Some of them forbid everything. Those that allow everything draw no random number."""
        size = MaskReader(self.action_space).counts.sum()
        return self.np_random.random(size) < self.allowed if self.allowed < 1 else np.ones(size, bool)

    def step(self, action):
        assert isinstance(action, tuple) or np.shape(action) == self.action_space.shape
        luck = self.np_random.random()
        reward = total(action) + self.np_random.normal()
        return self.observation_space.sample(), reward, luck < self.ends / 2, luck > 1 - self.ends / 2, {}


def make(algorithm, obs=None, act=None, n_envs=3, ends=0.2, allowed=0.7, policy=None, net=(), **settings):
    """A small model of class ``algorithm``; ``net`` goes into its ``policy_kwargs``."""
    obs, act = box(3) if obs is None else obs, spaces.Discrete(3) if act is None else act
    recurrent = issubclass(algorithm, sb3_contrib.RecurrentPPO)
    kind = "MultiInput" if isinstance(obs, spaces.Dict) else "Mlp"
    policy = policy or kind
    if isinstance(policy, str):
        policy += "LstmPolicy" if recurrent else "Policy"
    net = {"net_arch": [8, 6], **({"lstm_hidden_size": 5} if recurrent else {}), **dict(net)}
    defaults = {"n_steps": 12, "batch_size": 12, "n_epochs": 2, "learning_rate": 3e-3, "ent_coef": 0.02}
    # Many steps of conjugate gradients would amplify TRPO's rounding errors.
    defaults |= {"cg_max_steps": 3, "n_critic_updates": 2}
    upstream = next(base for base in UPSTREAM.values() if issubclass(algorithm, base))
    defaults = {name: value for name, value in defaults.items() if name in inspect.signature(upstream).parameters}
    env = DummyVecEnv([lambda: Noise(obs, act, ends, allowed)] * n_envs)
    return algorithm(policy, env, **{**defaults, "seed": 0, "device": "cpu", "policy_kwargs": net, **settings})


def learn(model, rollouts=2, **kwargs):
    return model.learn(rollouts * model.n_steps * model.n_envs, **kwargs)


def outcome(model):
    """Weights, gradients, optimizer state, the last rollout, the logged values and both random streams."""
    policy, buffer = model.policy, model.rollout_buffer
    found = {f"weight {name}": value for name, value in policy.state_dict().items()}
    found |= {f"grad {name}": value.grad for name, value in policy.named_parameters() if value.grad is not None}
    for index, state in policy.optimizer.state_dict()["state"].items():
        found |= {f"optimizer {index} {name}": value for name, value in state.items()}
    for name in "actions", "rewards", "values", "log_probs", "advantages", "returns", "episode_starts":
        found[f"buffer {name}"] = getattr(buffer, name)
    found |= model.logger.name_to_value
    found |= {"torch stream": th.rand(3), "numpy stream": np.random.rand(3)}
    return {name: th.as_tensor(value).detach().cpu().numpy().copy() for name, value in found.items()}


def assert_same(ours, theirs, ignore=()):
    assert ours.keys() == theirs.keys()
    for name in theirs.keys() - set(ignore):
        assert ours[name].shape == theirs[name].shape, name
        relative = 0 if name.startswith("weight") else 1e-4
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-5, rtol=relative, err_msg=name)


def match(name, script=learn, ignore=(), **settings):
    """Run ``script`` on a fresh model of each side, compare them, and return ours."""
    outcomes = []
    for algorithm in UPSTREAM[name], OURS[name]:
        model = script(make(algorithm, **settings))
        outcomes.append(outcome(model))
    assert_same(outcomes[1], outcomes[0], ignore)
    return model
