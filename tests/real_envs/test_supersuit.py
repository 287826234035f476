"""PettingZoo through SuperSuit, whose VecEnv has no single envs to ask for attributes."""

import numpy as np
import pytest
import supersuit
from gymnasium import spaces
from helpers import small, weights
from pettingzoo import ParallelEnv
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

import sb3_shapefix as sf
from sb3_shapefix.repros.scenario import UPSTREAM
from sb3_shapefix.repros.toys import box

FLAT = spaces.Dict(position=box(2), step=box(1, high=9))
NESTED = spaces.Dict(position=spaces.Tuple([box(2)]), step=box(1, high=9))


class Pair(ParallelEnv):
    """Two agents that are shown the step, until a time limit at the third."""

    metadata = {"name": "pair"}
    possible_agents = ["left", "right"]
    render_mode = None

    def __init__(self, observations, actions):
        self._observations, self._actions = observations, actions

    def observation_space(self, agent):
        return self._observations

    def action_space(self, agent):
        return self._actions

    def _each(self, make):
        return {agent: make() for agent in self.agents}

    def _observe(self):
        position = np.float32([0.5, -0.5])
        position = (position,) if isinstance(self._observations["position"], spaces.Tuple) else position
        return {"position": position, "step": np.float32([self.step_count])}

    def reset(self, seed=None, options=None):
        self.agents, self.step_count = list(self.possible_agents), 0
        return self._each(self._observe), self._each(dict)

    def step(self, actions):
        assert all(self._actions.contains(actions[agent]) for agent in self.agents), actions
        self.step_count += 1
        flags = self._each(bool), self._each(lambda: self.step_count == 3)
        return self._each(self._observe), self._each(lambda: 1.0), *flags, self._each(dict)


def vectorised(observations=FLAT, actions=None, base_class="stable_baselines3", num_cpus=0):
    agents = supersuit.pettingzoo_env_to_vec_env_v1(Pair(observations, actions or spaces.Discrete(3)))
    return supersuit.concat_vec_envs_v1(agents, 2, num_cpus, base_class)


@pytest.mark.parametrize("wrap", [lambda venv: venv, lambda venv: VecNormalize(VecMonitor(venv))])
@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_dict_observations_train_to_upstreams_weights(name, wrap):
    def train(**library):
        venv = vectorised()
        venv.seed = lambda seed: None  # SuperSuit's has none
        return weights(small(name, wrap(venv), "MultiInput", **library).learn(64))

    np.testing.assert_allclose(train(), train(library=UPSTREAM), atol=1e-5)


@pytest.mark.parametrize("num_cpus", [0, 2])
@pytest.mark.parametrize("base_class", ["stable_baselines3", "gymnasium"])
@pytest.mark.parametrize(
    "actions", [spaces.Tuple([box(2), spaces.Discrete(3, start=1)]), spaces.Dict(a=spaces.Discrete(2), b=box(1))]
)
def test_nested_observations_and_actions(actions, base_class, num_cpus):
    model = small("PPO", vectorised(NESTED, actions, base_class, num_cpus), seed=None)
    before = weights(model)
    assert (weights(model.learn(32)) != before).any()
    assert sf.evaluate_policy(model, model.get_env(), 4, warn=False) == (3, 0)
    model.env.close()


@pytest.mark.parametrize("num_cpus", [0, 2])
def test_its_gymnasium_form_has_seeds_statistics_and_time_limits(num_cpus):
    model = small("DQN", vectorised(base_class="gymnasium", num_cpus=num_cpus)).learn(24)
    assert {(episode["r"], episode["l"]) for episode in model.ep_info_buffer} == {(3, 3)}
    buffer = model.replay_buffer
    assert buffer.next_observations["step"][:6, 3, 0].tolist() == [1, 2, 3] * 2
    assert buffer.timeouts[:6, 3].tolist() == [0, 0, 1] * 2
    model.env.close()
