"""``predict`` gives upstream's actions and states, in the action space's shape, and refuses a wrong state."""

import copy
import warnings

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn
from twins import NAMES, OURS, UPSTREAM, box, learn, make

from sb3_shapefix.errors import InputError, ShapefixWarning

OBS = np.array([0.1, -0.7, 0.4], np.float32)
CASES = {
    "discrete": {},
    "box": {"act": box(2)},
    "multi-discrete": {"act": spaces.MultiDiscrete([2, 5])},
    "multi-binary": {"act": spaces.MultiBinary(3)},
    "gsde": {"act": box(2), "use_sde": True},
    "discrete observations": {"obs": spaces.Discrete(4)},
    "dict": {"obs": spaces.Dict(a=spaces.Discrete(3), b=box(2, 2))},
    "autograd": {"act": box(2), "net": {"activation_fn": nn.Softplus}},
}


def trajectory(model, deterministic, batched):
    observation = model.env.reset()
    if not batched:
        observation = {k: v[0] for k, v in observation.items()} if isinstance(observation, dict) else observation[0]
    seen, state = [], None
    for step in range(4):
        starts = np.array([step == 2, False, step == 1][: 3 if batched else 1])
        action, state = model.predict(observation, state, starts, deterministic)
        seen += [action, *(state or ())]
    return [*seen, th.rand(1).numpy()]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("case", CASES)
def test_same_actions_and_states(name, case):
    runs = []
    for algorithm in UPSTREAM[name], OURS[name]:
        model = make(algorithm, **CASES[case])
        nn.init.normal_(model.policy.action_net.weight)
        runs.append([part for flags in np.ndindex(2, 2) for part in trajectory(model, *map(bool, flags))])
        assert not model.policy.training
    for theirs, ours in zip(*runs, strict=True):
        assert ours.shape == theirs.shape
        assert ours.dtype == theirs.dtype or case == "multi-binary"  # Upstream's floats are outside that space.
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_it_follows_the_policy(name):
    model = make(OURS[name], act=box(2))

    def action(model):
        found = model.predict(OBS, episode_start=np.ones(1, bool), deterministic=True)[0]
        np.testing.assert_allclose(found, model.policy.predict(OBS, deterministic=True)[0], atol=1e-6)
        return tuple(found)

    seen = [action(model)]
    clone = copy.copy(model)
    clone.policy, clone._actor_cache = copy.deepcopy([model.policy, model._actor_cache])
    clone.policy.action_net.bias.data += 0.1
    seen += [action(clone), action(learn(model, 1))]
    model.policy.action_net.bias = nn.Parameter(th.full((2,), 0.3))
    seen.append(action(model))
    model.policy.action_net.register_forward_hook(lambda module, args, out: -out)
    seen.append(action(model))
    model.policy = make(OURS[name], act=box(2), seed=1).policy
    seen.append(action(model))
    assert len(set(seen)) == len(seen)


def test_an_overridden_predict():
    class Policy(ActorCriticPolicy):
        def _predict(self, observation, deterministic=False):
            return th.full((len(observation), 2), 0.25)

    assert make(OURS["PPO"], act=box(2), policy=Policy).predict(OBS)[0].tolist() == [0.25, 0.25]


class FlatActions(RecurrentActorCriticPolicy):
    """As written against sb3-contrib 2.7."""

    def forward(self, *args, **kwargs):
        actions, *rest = super().forward(*args, **kwargs)
        return actions.flatten(1), *rest

    def predict(self, *args, **kwargs):
        return super().predict(*args, **kwargs)


@pytest.mark.parametrize("policy", [None, FlatActions])
@pytest.mark.parametrize("shape", [(2, 2), (1, 4), (3, 1)])
def test_actions_have_the_shape_of_their_space(policy, shape):
    model = learn(make(OURS["RecurrentPPO"], act=box(*shape), policy=policy, n_envs=4), 1)  # The env checks each.
    action, state = model.predict(OBS)
    assert action.shape == model.predict(OBS, state)[0].shape == shape
    assert model.predict(np.stack([OBS] * 4))[0].shape == (4, *shape)


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize("policy", [None, FlatActions])
def test_a_state_for_other_envs(policy):
    with pytest.raises(InputError, match=r"for 1 env.* for 4 env"):
        make(OURS["RecurrentPPO"], policy=policy).predict(zeros(4, 3), (zeros(1, 1, 5), zeros(1, 1, 5)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"state": (zeros(1, 1, 6), zeros(1, 1, 6))}, r"\(1, 1, 6\).*\(1, 1, 5\)"),
        ({"state": (zeros(1, 1, 5), zeros(5))}, r"\(5,\).*\(1, 1, 5\)"),
        ({"state": zeros(1, 1, 5)}, "not a pair"),
        ({"state": True}, "type bool"),
        ({"state": (zeros(1, 1, 5), zeros(1, 1, 5) + np.inf)}, "NaN or infinity"),
        ({"episode_start": [True, False]}, "for 1 env"),
        ({"episode_start": [0.5]}, "boolean"),
        ({"episode_start": {}}, "boolean"),
    ],
)
def test_wrong_memory_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        make(OURS["RecurrentPPO"]).predict(OBS, **arguments)


@pytest.mark.parametrize("start", [True, 1, [1.0], np.ones((1, 1))])
def test_other_spellings_of_a_start(start):
    model = make(OURS["RecurrentPPO"])
    _, first = model.predict(OBS)
    np.testing.assert_array_equal(model.predict(OBS, np.array(first, np.float64), start)[1], first)


@pytest.mark.parametrize("start", [None, [False]])
def test_only_a_loop_that_drops_the_state_is_warned_and_only_once(start):
    model = make(OURS["RecurrentPPO"])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(3):
            model.predict(OBS, model.predict(OBS)[1])
            model.predict(OBS, episode_start=True)
    with pytest.warns(ShapefixWarning, match="(?s)Agent.*state=state") as caught:
        for _ in range(5):
            model.predict(OBS, episode_start=start)
    assert [warning.filename for warning in caught] == [__file__]
