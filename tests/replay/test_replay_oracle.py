"""Whatever happens between and during calls to learn, each sample is something that the env did."""

import contextlib
import io
import itertools

import numpy as np
import pytest
from helpers import small
from hypothesis import given
from hypothesis import strategies as st
from recorded import SPACES, Recorded, arrays, stacked, step_of
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import sb3_shapefix as sf
from sb3_shapefix.replay.sampling import sample


class Interrupt(BaseCallback):
    def __init__(self, how, at):
        super().__init__()
        self.how, self.at = how, at

    def _on_step(self):
        now = self.n_calls == self.at
        if now and self.how == "raise":
            raise KeyboardInterrupt
        if now and self.how == "reset in a step":
            self.training_env.reset()
        return not (now and self.how == "stop")


class Run:
    def __init__(self, kind, n_stack, normalize, n_envs, **settings):
        self.kind, self.n_stack, self.normalize = kind, n_stack, normalize
        self.log, self.seeds = {}, itertools.count()
        self.settings = {"learning_starts": 10**6, "train_freq": 1, "policy_kwargs": {"net_arch": []}, **settings}
        self.model = self.new_model(n_envs)

    def new_env(self, n_envs):
        venv = sf.DummyVecEnv([lambda: Recorded(self.kind, self.log, next(self.seeds))] * n_envs)
        venv = VecFrameStack(venv, self.n_stack) if self.n_stack > 1 else venv
        return VecNormalize(venv, clip_obs=3) if self.normalize else venv

    def new_model(self, n_envs):
        return small("TD3", self.new_env(n_envs), seed=next(self.seeds), **self.settings)

    def note_stored(self):
        buffer = self.model.replay_buffer
        held = [step_of(self.log, action) for action in buffer.actions[: buffer.size()].reshape(-1, 1)]
        for step in held:
            step.stored = True
        return {id(step) for step in held}

    def do(self, event, count, n_envs, n_steps, gamma):
        model, callback = self.model, None
        if event == "set_env":
            model.set_env(self.new_env(model.n_envs))
        elif event == "reset outside":
            model.get_env().reset()
        elif event == "assign":
            model.n_steps, model.gamma = n_steps, gamma
        elif event == "reload":
            before = self.note_stored()
            model.save_replay_buffer(file := io.BytesIO())
            file.seek(0)
            self.settings.update(n_steps=n_steps, gamma=gamma)
            self.model = model = self.new_model(n_envs)
            model.load_replay_buffer(file)
            assert model.replay_buffer.n_envs == n_envs and self.note_stored() == before
        elif event in ("stop", "raise", "reset in a step"):
            callback = Interrupt(event, count // 2 + 1)
        with contextlib.suppress(KeyboardInterrupt):
            model.learn(count * model.n_envs, callback, reset_num_timesteps=event == "learn anew")
        self.note_stored()

    def check(self):
        model, normalizer = self.model, self.model.get_vec_normalize_env()
        batch = arrays(sample(model.replay_buffer, 16, normalizer))
        assert (batch["discounts", None] is None) == (model.n_steps == 1)
        for row, action in enumerate(batch["actions", None]):
            window = [step_of(self.log, action)]
            while len(window) < model.n_steps and window[-1].following and window[-1].following.stored:
                window.append(window[-1].following)
            rewards = np.array([step.reward for step in window])
            rewards = normalizer.normalize_reward(rewards) if normalizer else rewards
            total = rewards @ model.gamma ** np.arange(len(window))
            assert batch["rewards", None][row, 0] == pytest.approx(total, abs=1e-4)
            assert batch["dones", None][row, 0] == window[-1].terminated
            if model.n_steps > 1:
                assert batch["discounts", None][row, 0] == pytest.approx(model.gamma ** len(window))
            for name, index in ("observations", window[0].index), ("next_observations", window[-1].index + 1):
                expected = stacked(window[0].frames, index, self.n_stack)
                if normalizer:
                    expected = normalizer.normalize_obs(expected.get(None, expected))
                for key, value in expected.items() if isinstance(expected, dict) else [(None, expected)]:
                    assert np.allclose(batch[name, key][row], value, atol=1e-3), (name, key)


EVENTS = ["go on", "learn anew", "set_env", "reset outside", "assign", "reload", "stop", "raise", "reset in a step"]
n_envs, n_steps, gammas = st.integers(1, 3), st.sampled_from([3, 1, 2, 9]), st.sampled_from([0.9, 0.5, 1.0])


@given(
    setup=st.tuples(st.sampled_from(list(SPACES)), st.sampled_from([1, 3]), st.booleans(), n_envs),
    settings=st.fixed_dictionaries({"n_steps": n_steps, "gamma": gammas, "buffer_size": st.sampled_from([12, 60])}),
    events=st.lists(
        st.tuples(st.sampled_from(EVENTS), st.integers(1, 9), n_envs, n_steps, gammas), min_size=2, max_size=5
    ),
)
def test_samples_agree_with_the_env(setup, settings, events):
    run = Run(*setup, **settings)
    run.do("learn anew", 2, *[None] * 3)
    for event in events:
        run.do(*event)
        run.check()
