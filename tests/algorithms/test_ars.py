"""ARS: upstream's numbers, and the env's own spaces, in worker processes too."""

import io
from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import Toy, weights
from sb3_contrib.ars.policies import ARSPolicy
from sb3_contrib.common.vec_env import AsyncEval
from stable_baselines3.common.vec_env import VecNormalize

import sb3_shapefix as sf
from sb3_shapefix.repros.scenario import UPSTREAM
from sb3_shapefix.repros.toys import box

NESTED = spaces.Dict(arm=spaces.Tuple([box(2), spaces.Discrete(3, start=1)]))


def ars(env, policy="Linear", library=sf, **settings):
    return library.ARS(f"{policy}Policy", env, n_delta=2, seed=0, **settings)


def scored(observation_space, action_space):
    return Toy(observation_space, action_space, reward=lambda _, action: spaces.flatten(action_space, action)[0])


@pytest.mark.parametrize("policy", ["Linear", "Mlp"])
@pytest.mark.parametrize("space", [box(2, 2, low=0, high=3), spaces.Discrete(3)])
def test_same_numbers(policy, space):
    ours, theirs = (ars(scored(None, space), policy, library).learn(40) for library in (sf, UPSTREAM))
    rounding = 1e-6 if isinstance(space, spaces.Box) else 0  # The kernel rounds continuous actions otherwise.
    np.testing.assert_allclose(weights(ours), weights(theirs), rtol=0, atol=rounding)
    observations = np.random.default_rng(0).normal(0, 30, (9, 3)).astype(np.float32)
    for given in observations, observations[0]:
        np.testing.assert_allclose(ours.predict(given)[0], theirs.predict(given)[0], atol=1e-5)
    assert ours._actor_cache.reason is None and weights(ours).any()
    ours.save(file := io.BytesIO())
    np.testing.assert_array_equal(weights(UPSTREAM.ARS.load(file)), weights(ours))


def test_candidates_play_in_the_kernel_unless_the_policy_has_its_own_predict(monkeypatch):
    class Contrary(ARSPolicy):
        def predict(self, *args, **kwargs):
            return np.full_like(super().predict(*args, **kwargs)[0], 2), None

    sf.ARS(Contrary, env := Toy(None, spaces.Discrete(3)), n_delta=2).learn(1)
    assert set(env.actions) == {2}
    monkeypatch.setattr(th, "argmax", None)
    assert ars(Toy(None, spaces.Discrete(3))).learn(1).num_timesteps > 0


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=5),
        spaces.MultiDiscrete([2, 3]),
        box(2, low=3, high=9, dtype=np.int64),
        spaces.Dict(a=box(2, low=4, high=9), b=box()),
    ],
)
@pytest.mark.parametrize("hooked", [False, True], ids=["kernel", "torch"])
def test_translated_spaces(space, hooked):
    model = ars(env := scored(NESTED, space), "Mlp", delta_std=0.5, policy_kwargs={"net_arch": [4]}).learn(40)
    model.save(file := io.BytesIO())
    loaded, observation = sf.ARS.load(file, env), env.reset(seed=0)[0]
    if hooked:
        loaded.policy.action_net.register_forward_hook(lambda *_: None)
    action = loaded.predict(observation)[0]
    env.step(action)
    for other in model.predict(observation)[0], loaded.policy.predict(model.encode_observation(observation))[0]:
        np.testing.assert_allclose(model.encode_action(action), model.encode_action(other), atol=1e-6)
    assert (loaded._actor_cache.reason is not None) == hooked and weights(loaded).any()
    assert loaded.learn(20).num_timesteps == 20


def test_mixed_actions_are_refused():
    with pytest.raises(sf.UnsupportedSpaceError, match="ARS cannot act in this env"):
        ars(Toy(None, spaces.Tuple([box(1), spaces.Discrete(2)])))


def test_nan_returns_never_reach_the_weights():
    model = ars(UPSTREAM.make_vec_env(lambda: Toy(reward=lambda *_: np.nan)))
    with pytest.raises(sf.DivergenceError, match="return of a candidate"):
        model.learn(1)
    assert not weights(model).any()


def test_workers_decode_actions_and_share_their_statistics():
    def make(space):
        return VecNormalize(sf.make_vec_env(partial(scored, space, spaces.Discrete(3, start=5)), seed=0))

    statistics = []
    for space in box(2), spaces.Tuple([box(2)]):
        model = ars(make(space))
        workers = AsyncEval([partial(make, space)] * 2, model.policy, "fork")
        model.learn(40, lambda names, _: names["self"].get_vec_normalize_env() or pytest.fail(), async_eval=workers)
        merged = model.get_vec_normalize_env().obs_rms
        statistics.append(merged["#0"] if isinstance(merged, dict) else merged)
        assert weights(model).any()
    assert statistics[1].count == pytest.approx(statistics[0].count) and statistics[1].count > 40


def test_workers_cannot_normalise_padded_observations():
    model = ars(VecNormalize(sf.make_vec_env(partial(Toy, spaces.Text(3))))).learn(1)
    with pytest.raises(sf.UnsupportedSpaceError, match="would normalise the padding"):
        model.learn(1, async_eval=object())


def test_the_size_of_the_steps_can_be_changed():
    (model := ars(Toy())).save(file := io.BytesIO())
    model.delta_std = 0.5
    assert model.delta_std_schedule(1) == sf.ARS.load(file, delta_std=0.5).delta_std_schedule(1) == 0.5
