"""The lean ways to store and sample give upstream's very numbers."""

import copy
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces
from helpers import Toy, small, weights
from recorded import arrays
from stable_baselines3 import DQN as UpstreamDQN
from stable_baselines3.common import vec_env
from stable_baselines3.common.buffers import ReplayBuffer

import sb3_shapefix as sf
from sb3_shapefix.replay.sampling import sample
from sb3_shapefix.replay.sparse import SparseTable
from sb3_shapefix.repros.scenario import UPSTREAM
from sb3_shapefix.repros.toys import box


class Mortal(Toy):
    """Pays a random reward, and terminates on a high one."""

    def step(self, action):
        observation, _, _, truncated, info = super().step(action)
        reward = self.np_random.normal()
        return observation, reward, reward > 1, truncated, info


CASES = {
    "box": (box(3), {}),
    "discrete": (spaces.Discrete(4), {}),
    "dict": (spaces.Dict(a=box(2, 2, dtype=np.float64), b=spaces.Discrete(3)), {}),
    "three steps": (box(3), {"n_steps": 3, "gamma": 0.9}),
    "eleven steps": (box(3), {"n_steps": 11}),
    "no timeouts": (box(3), {"n_steps": 2, "replay_buffer_kwargs": {"handle_timeout_termination": False}}),
    "one table": (
        box(3),
        {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}},
    ),
}


@pytest.mark.parametrize(
    "n_envs, buffer_size, normalize", [(1, 99, False), (1, 13, True), (3, 20, False), (3, 99, True)]
)
@pytest.mark.parametrize("case", CASES)
def test_the_same_samples_and_weights(case, n_envs, buffer_size, normalize):
    space, settings = CASES[case]
    is_dict = isinstance(space, spaces.Dict)

    def run(library):
        venv = library.make_vec_env(lambda: Mortal(space, length=12), n_envs)
        if normalize and case != "discrete":  # which upstream cannot store under VecNormalize
            venv = vec_env.VecNormalize(venv, norm_obs_keys=["a"] if is_dict else None)
        options = {"buffer_size": buffer_size, **copy.deepcopy(settings)}
        model = small("DQN", venv, "MultiInput" if is_dict else "Mlp", library, **options)
        return model.learn(24).learn(24, reset_num_timesteps=False)

    ours, theirs = run(sf), run(UPSTREAM)
    assert weights(ours) == pytest.approx(weights(theirs), abs=1e-5)
    np.random.seed(1)
    lean, after = sample(ours.replay_buffer, 64, ours.get_vec_normalize_env()), np.random.random()
    np.random.seed(1)
    expected = theirs.replay_buffer.sample(64, theirs.get_vec_normalize_env())
    assert np.random.random() == after and type(lean) is type(expected) and isinstance(lean.rewards, np.ndarray)
    for (name, found), wanted in zip(arrays(lean).items(), arrays(expected).values(), strict=True):
        assert found is wanted is None or (found.dtype == wanted.dtype and np.array_equal(found, wanted)), name


def test_a_buffer_with_its_own_methods_is_called():
    class Doubling(ReplayBuffer):
        def add(self, obs, next_obs, action, reward, done, infos):
            super().add(obs, next_obs, action, 2 * reward, done, infos)
            next_obs[:] = 7  # it is a copy, as upstream

        def sample(self, batch_size, env=None):
            return super().sample(batch_size, env)._replace(discounts=0.5)

    buffer = small("DQN", Toy(reward=lambda *_: 1), replay_buffer_class=Doubling).learn(4).replay_buffer
    batch = sample(buffer, 9)
    assert (batch.rewards == 2).all() and batch.discounts == 0.5 and batch.observations.max() <= 1


def test_methods_patched_onto_a_buffer_or_a_normalizer_are_called():
    venv = vec_env.VecNormalize(sf.make_vec_env(Toy))
    model, rewards = small("DQN", venv).learn(4), []
    venv.normalize_obs = np.zeros_like
    assert not sample(model.replay_buffer, 4, venv).observations.any()
    model.replay_buffer.sample, model.replay_buffer.add = lambda *_, env: "own", lambda *step: rewards.append(step[3])
    assert sample(model.learn(4).replay_buffer, 4) == "own" and len(rewards) == 4


def test_a_subclass_of_upstream_behind_ours_still_stores():
    class Theirs(UpstreamDQN):
        def _store_transition(self, buffer, action, new_obs, reward, dones, infos):
            super()._store_transition(buffer, 0 * action + 1, new_obs, reward, dones, infos)

    class Both(sf.DQN, Theirs):
        pass

    env = Toy(box(1, low=0, high=9, dtype=np.int64), length=4, observe=lambda t: np.array([t]))
    buffer = (
        Both("MlpPolicy", vec_env.VecNormalize(sf.DummyVecEnv([lambda: env])), buffer_size=8).learn(8).replay_buffer
    )
    assert buffer.actions.all() and buffer.next_observations.ravel() == pytest.approx([1, 2, 3, 4] * 2)


def test_categories_are_stored_compactly():
    space = spaces.Tuple([spaces.Discrete(10_000), spaces.Discrete(2)])
    tracemalloc.start()
    try:
        model = sf.DQN("MlpPolicy", Toy(space, observe=lambda t: (9999 - t, t % 2)), seed=0).learn(120)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    batch = model.replay_buffer.sample(32)
    hot, next_hot = batch.observations["#0:onehot"], batch.next_observations["#0:onehot"]
    assert peak < 2e8 and model._n_updates and model.replay_buffer.buffer_size == 10**6
    assert (hot.sum(1) == 1).all() and (next_hot.argmax(1) == hot.argmax(1) - 1).all()


def test_a_sparse_table_holds_any_values():
    rng, dense = np.random.default_rng(0), np.zeros((5, 2, 16, 16), np.float32)
    table = SparseTable(dense.shape, dense.dtype)
    for row, share in zip([0, 1, 2, 0, 3, 3], [0, 0.01, 0.1, 0.02, 1, 0.05], strict=True):
        table[row] = dense[row] = rng.normal(size=dense.shape[1:]) * (rng.random(dense.shape[1:]) < share)
    table[4, 1] = dense[4, 1] = np.eye(16)
    for index in np.s_[:], np.s_[3], np.s_[4, 1], np.s_[1:3, :, 2], np.s_[[0, 4], [1, 1], :]:
        assert np.array_equal(table[index], dense[index])


def test_clipped_categories_and_integers_come_back_from_a_vec_env_that_keeps_no_infos():
    class Forgetful(vec_env.DummyVecEnv):
        def step_wait(self):
            results = super().step_wait()
            self.buf_infos = [{}]
            return results

    space = spaces.Tuple([spaces.Discrete(40), box(1, low=0, high=1, dtype=np.int64)])
    env = sf.AdaptEnv(Toy(space, length=4, observe=lambda t: (t, np.array([t == 4], np.int64))))
    stored = small("DQN", vec_env.VecNormalize(Forgetful([lambda: env]))).learn(4).replay_buffer.next_observations
    assert np.array_equal(stored["#0:onehot"][:4, 0], np.eye(40)[1:5]) and stored["#1"][3].item() == 1
