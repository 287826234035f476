"""Run the same seeded script on an off-policy algorithm of upstream's and on ours, and compare all that comes out."""

import copy

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from twins import Noise, assert_same, box

from sb3_shapefix.repros.scenario import OURS, UPSTREAM

ACTOR_CRITIC = ["SAC", "TD3", "DDPG", "TQC"]
VALUE_BASED = ["DQN", "QRDQN"]
NAMES = ACTOR_CRITIC + VALUE_BASED


def make(library, name, obs=None, act=None, n_envs=1, policy=None, net=(), normalize=False, **settings):
    """A small model; ``net`` goes into its ``policy_kwargs``, and ``library`` may be a class."""
    obs = box(3) if obs is None else obs
    act = act or (spaces.Discrete(3) if name in VALUE_BASED else spaces.Box(-2, 3, (2,), np.float32))
    defaults = {"learning_starts": 6, "batch_size": 16, "buffer_size": 100, "train_freq": 2, "learning_rate": 1e-3}
    if name in VALUE_BASED:
        defaults |= {"target_update_interval": 5, "exploration_final_eps": 0.3}
    net = {"net_arch": [8, 6], **({"n_quantiles": 7} if name in ("TQC", "QRDQN") else {}), **dict(net)}
    env = DummyVecEnv([lambda: Noise(obs, copy.deepcopy(act))] * n_envs)
    policy = policy or ("MultiInputPolicy" if isinstance(obs, spaces.Dict) else "MlpPolicy")
    settings = copy.deepcopy({**defaults, "seed": 0, "device": "cpu", "policy_kwargs": net, **settings})
    algorithm = library if isinstance(library, type) else getattr(library, name)
    return algorithm(policy, VecNormalize(env) if normalize else env, **settings)


def learn(model, steps=20, **kwargs):
    return model.learn(steps * model.n_envs, log_interval=None, **kwargs)


def outcome(model):
    """Weights, optimizer state, the stored actions, the logged values and both random streams."""
    found = {}
    for owner, state in model.get_parameters().items():
        if owner == "policy":
            found |= {f"weight {name}": value for name, value in state.items()}
        else:
            for index, tensors in state["state"].items():
                found |= {f"{owner} {index} {name}": value for name, value in tensors.items()}
    if getattr(model, "log_ent_coef", None) is not None:
        found["weight log_ent_coef"] = model.log_ent_coef
    found |= {"actions": model.replay_buffer.actions, **model.logger.name_to_value}
    found |= {"torch stream": th.rand(3), "numpy stream": np.random.rand(3)}
    return {name: th.as_tensor(value).detach().cpu().numpy().copy() for name, value in found.items()}


def match(name, script=learn, backend="kernel", **settings):
    """Run ``script`` on a fresh model of each side, compare them, assert which path ran, and return ours."""
    theirs = outcome(script(make(UPSTREAM, name, **settings)))
    model = script(make(OURS, name, **settings))
    assert_same(outcome(model), theirs)
    assert model.backend.updates == backend, model.backend
    # Only the kernel leaves all of a network's gradients in one block of memory.
    first, second, *_ = (p.grad for p in model.policy.parameters() if p.grad is not None)
    assert backend == "torch" or second.data_ptr() == first.data_ptr() + first.nbytes
    return model
