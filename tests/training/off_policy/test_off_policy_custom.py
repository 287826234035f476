"""What users change in an off-policy model is honoured, though the kernel could miss it."""

import copy

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from helpers import Toy, small
from off_policy_twins import NAMES, learn, make, match, outcome
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from torch import nn
from twins import assert_same, box

import sb3_shapefix as sf
from sb3_shapefix.repros.scenario import OURS, UPSTREAM


def last_layer(model):
    return model.q_net.q_net[-1] if hasattr(model, "q_net") else model.critic.qf0[-1]


def optimizer_of(model):
    return model.policy.optimizer if hasattr(model, "q_net") else model.critic.optimizer


def new_optimizer(model):
    owner = model.policy if hasattr(model, "q_net") else model.critic
    owner.optimizer = th.optim.Adam(owner.optimizer.param_groups[0]["params"], betas=(0.5, 0.6))


def rebind_weight(model):
    last_layer(model).weight.data = last_layer(model).weight.data * 2


# Each change, and the words of the reason for which it moves the updates to torch, if it does
CHANGES = {
    "forward hook": (lambda m: last_layer(m).register_forward_hook(lambda *args: args[2] + 1), "a forward hook on"),
    "gradient hook": (lambda m: last_layer(m).weight.register_hook(th.neg), "a gradient hook on"),
    "frozen layer": (lambda m: last_layer(m).requires_grad_(False), "the frozen"),
    "step hook": (lambda m: optimizer_of(m).register_step_post_hook(lambda *_: rebind_weight(m)), "a step hook"),
    "scheduler": (lambda m: th.optim.lr_scheduler.StepLR(optimizer_of(m), 1), "a custom step"),
    "new memory": (rebind_weight, None),
    "shared memory": (lambda m: m.policy.share_memory(), None),
    "new optimizer": (new_optimizer, None),
    "cleared state": (lambda m: optimizer_of(m).state.clear(), None),
    "one layer's state": (lambda m: optimizer_of(m).state[last_layer(m).bias]["step"].fill_(0), None),
    "reloaded": (lambda m: m.set_parameters(copy.deepcopy(m.get_parameters())), None),
    "cleared gradients": (lambda m: m.policy.zero_grad(), None),
    "optimizer setting": (lambda m: optimizer_of(m).param_groups[0].update(weight_decay=0.5), None),
    "model setting": (lambda m: vars(m).update(gamma=0.1, tau=0.9), None),
}


class At(BaseCallback):
    """Records the loop's locals, edits the rewards, and calls ``change(model)`` once, between two updates."""

    def __init__(self, change=lambda model: None):
        super().__init__()
        self.change, self.seen = change, []

    def _on_step(self):
        self.locals["rewards"] += 1
        self.seen += [copy.deepcopy(self.locals[name]) for name in ("actions", "buffer_actions", "new_obs", "dones")]
        if self.n_calls == 13:
            self.change(self.model)
        return True


@pytest.mark.parametrize("name", ["SAC", "TD3", "DQN"])
@pytest.mark.parametrize("case", CHANGES)
def test_a_change_counts_at_once(name, case):
    change, reason = CHANGES[case]
    model = match(name, lambda model: learn(model, callback=At(change)), "torch" if reason else "kernel")
    assert reason is None or reason in model.backend.reason


@pytest.mark.parametrize("name", ["SAC", "DQN"])
def test_callbacks_find_the_same_locals(name):
    callbacks = []

    def script(model):
        callbacks.append(At())
        return learn(model, callback=callbacks[-1])

    match(name, script)
    theirs, ours = callbacks
    assert theirs.locals.keys() - ours.locals.keys() <= {"kwargs"}
    th.testing.assert_close(ours.seen, theirs.seen)


@pytest.mark.parametrize("use_sde", [False, True])
def test_a_callback_finds_the_steps_distribution(use_sde):
    seen = []

    def script(model):
        def look(*scopes):
            distribution = model.actor.action_dist.distribution
            seen.append(th.cat([distribution.mean, distribution.stddev]))
            return True

        return learn(model, 10, callback=look)

    match("SAC", script, use_sde=use_sde, learning_starts=0)
    th.testing.assert_close(seen[10:], seen[:10])


@pytest.mark.parametrize("name", ["SAC", "DQN"])
def test_a_callback_stops_the_rollout(name):
    model = match(name, lambda model: learn(model, callback=lambda *scopes: model.num_timesteps < 15))
    assert (model.num_timesteps, model.replay_buffer.pos) == (15, 14)


class Tripled(ReplayBuffer):
    def sample(self, batch_size, env=None):
        samples = super().sample(batch_size // 2, env)
        return samples._replace(rewards=3 * samples.rewards)


@pytest.mark.parametrize("name", ["SAC", "TD3", "DQN"])
def test_a_custom_buffer(name):
    match(name, replay_buffer_class=Tripled)


def test_layer_norm_in_a_critic():
    def script(model):
        for critic in model.critic, model.critic_target:
            for q_network in critic.q_networks:
                q_network.insert(1, nn.LayerNorm(8))
        model.critic.optimizer = th.optim.Adam(model.critic.parameters())
        return learn(model)

    match("SAC", script)


@pytest.mark.parametrize("method", ["train", "predict", "collect_rollouts", "_sample_action"])
def test_a_further_base_class_is_not_skipped(method):
    calls = []

    def own(self, *args, **kwargs):
        calls.append(method)
        return getattr(sb3.SAC, method)(self, *args, **kwargs)

    both = type("Both", (sf.SAC, type("TheirSAC", (sb3.SAC,), {method: own})), {})
    model = learn(make(both, "SAC"))
    assert calls and (model.backend.updates == "torch") == (method == "train")
    assert_same(outcome(model), outcome(learn(make(UPSTREAM, "SAC"))))


def test_a_subclass_explores_through_its_own_predict_in_the_envs_terms():
    class Stubborn(sf.DQN):
        def predict(self, *args, **kwargs):
            actions, state = super().predict(*args, **kwargs)
            assert set(actions) <= {5, 6, 7}
            return np.full_like(actions, 7), state

    env = Toy(None, spaces.Discrete(3, start=5))
    model = Stubborn("MlpPolicy", env, learning_starts=0, buffer_size=10).learn(8)
    assert env.actions == [7] * 8 and model.replay_buffer.actions[:8].ravel().tolist() == [2] * 8


def test_a_subclass_may_explore_beyond_the_bounds_and_is_clipped():
    class Bold(sf.TD3):
        def predict(self, *args, **kwargs):
            actions, state = super().predict(*args, **kwargs)
            return actions + 100, state

    env = Toy(None, spaces.Box(0, 10, (1,), np.int64))
    Bold("MlpPolicy", env, learning_starts=0, buffer_size=10, policy_kwargs={"net_arch": [4]}).learn(4)
    assert np.ravel(env.actions).tolist() == [10] * 4


@pytest.mark.parametrize("name", ["SAC", "DQN"])
def test_a_copied_model_trains_its_own_weights(name):
    model = learn(make(OURS, name))
    before, clone = model.policy.parameters_to_vector(), copy.deepcopy(model)
    learn(clone)
    np.testing.assert_array_equal(model.policy.parameters_to_vector(), before)
    assert clone.backend.updates == "kernel" and (clone.policy.parameters_to_vector() != before).any()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Softplus])
def test_nan_is_named_and_never_applied(name, activation):
    model = learn(make(OURS, name, net={"activation_fn": activation}))
    before = model.policy.parameters_to_vector()
    model.replay_buffer.rewards[:] = np.nan
    with pytest.raises(sf.DivergenceError, match=rf"{name}.train\(\) .* in the (replayed rewards|gradient of)"):
        model.train(1, 16)
    np.testing.assert_array_equal(model.policy.parameters_to_vector(), before)
    next(model.policy.parameters()).data[:] = np.nan
    with pytest.raises(sf.DivergenceError, match=r"predict\(\) .* the parameter"):
        model.predict(np.zeros(3, np.float32), deterministic=True)


@pytest.mark.parametrize("name", ["SAC", "DQN"])
def test_an_envs_own_distribution_error_passes_through(name):
    def reward(*_):
        return th.distributions.Normal(0.0, -1.0, validate_args=True).sample()

    with pytest.raises(ValueError, match=r"^Expected parameter scale"):
        small(name, Toy(None, spaces.Box(-1, 1) if name == "SAC" else None, reward=reward)).learn(4)


@pytest.mark.parametrize("name", ["TD3", "DQN"])
def test_a_complex_parameter(name):
    def script(model):
        layer = last_layer(model)
        layer.phase = nn.Parameter(th.tensor(1 + 1j))
        layer.register_forward_hook(lambda module, args, out: out * module.phase.abs())
        optimizer_of(model).add_param_group({"params": [layer.phase]})
        model.tau, model._n_updates = 0.0, 0
        model.learning_starts = 99
        learn(model, 4).train(1, 16)
        return model

    match(name, script, "torch")


def test_verbose_prints_the_backend_once(capsys):
    learn(learn(make(OURS, "DQN", verbose=1, net={"activation_fn": nn.Softplus})))
    assert capsys.readouterr().out.count("Updates run on torch, because of the Softplus at q_net.q_net.1.") == 1


def test_crossq_learns_from_a_dict_what_upstreams_does_from_its_only_part():
    model = make(OURS, "CrossQ", spaces.Dict(only=box(3)), policy="MultiInputPolicy", learning_rate=1e-6)
    # A Dict seeds its parts with other numbers.
    model.env.envs[0].observation_space.seed = model.env.envs[0].observation_space["only"].seed
    assert_same(outcome(learn(model)), outcome(learn(make(UPSTREAM, "CrossQ", learning_rate=1e-6))))
