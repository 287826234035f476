"""Changes that look harmless to the kernel, and are not. Each gives upstream's numbers on the path that is named."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import off_policy_twins as off
import pytest
import stable_baselines3 as sb3
import torch as th
import twins as on
from gymnasium import spaces
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch import nn

import sb3_shapefix as sf
from sb3_shapefix.repros.scenario import OURS, UPSTREAM


def match_after(name, change, backend, **settings):
    """Learn, call ``change(model)``, and learn on."""
    twins, length = (off, 10) if name in off.NAMES else (on, 1)

    def script(model):
        change(twins.learn(model, length))
        return twins.learn(model, length, reset_num_timesteps=False)

    if twins is off:
        settings["backend"] = backend
    assert twins.match(name, script, **settings).backend.updates == backend


def value_layer(model):
    return model.critic.qf0[-1] if hasattr(model, "critic") else model.policy.value_net


def test_a_squashed_gaussian_is_not_taken_for_its_base_class():
    class Squashed(ActorCriticPolicy):
        def _build(self, lr_schedule):
            self.action_dist = SquashedDiagGaussianDistribution(2)
            super()._build(lr_schedule)

    assert "Squashed" in on.match("PPO", policy=Squashed, act=on.box(2)).backend.reason


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_a_new_parameter_on_the_old_memory(name):
    def freeze(model):
        value_layer(model).bias = nn.Parameter(value_layer(model).bias.data, requires_grad=False)

    match_after(name, freeze, "torch")


def test_optimizer_state_that_is_replaced_with_an_equal_one():
    def reload(model):
        model.ent_coef_optimizer.load_state_dict(copy.deepcopy(model.ent_coef_optimizer.state_dict()))

    match_after("SAC", reload, "kernel")


@pytest.mark.parametrize("name", ["PPO", "TD3"])
def test_the_gradients_of_one_layer_are_cleared(name):
    match_after(name, lambda model: value_layer(model).zero_grad(), "kernel", net={"optimizer_class": th.optim.SGD})


def test_a_stale_gradient_of_a_parameter_that_the_loss_does_not_reach():
    class WithExtra(ActorCriticPolicy):
        def _build(self, lr_schedule):
            self.extra = nn.Parameter(th.ones(2))
            super()._build(lr_schedule)

    settings = {"policy": WithExtra, "net": {"optimizer_class": th.optim.SGD}}
    match_after("PPO", lambda model: model.policy.extra.sum().backward(), "kernel", **settings)


def test_parameters_that_share_memory_from_the_start():
    class Aliased(ActorCriticPolicy):
        def _build(self, lr_schedule):
            super()._build(lr_schedule)
            self.mlp_extractor.value_net[0].weight.data = self.mlp_extractor.policy_net[0].weight.data

    on.match("PPO", policy=Aliased)


def share_a_layer(model):
    model.actor.mu[2] = model.critic.qf0[2]
    model.actor.optimizer = th.optim.Adam(model.actor.parameters())


def share_an_optimizer(model):
    model.actor.optimizer = model.critic.optimizer = th.optim.Adam(model.policy.parameters())


@pytest.mark.parametrize("change", [share_a_layer, share_an_optimizer])
def test_an_actor_and_a_critic_that_share(change):
    match_after("TD3", change, "torch")


@pytest.mark.parametrize("name", ["PPO", "TD3"])
def test_a_learning_rate_hook_that_changes_the_model(name):
    calls = []

    def change(model):
        own = model._update_learning_rate
        calls.append(0)

        def update(optimizers):
            calls[-1] += 1
            own(optimizers)
            value_layer(model).requires_grad_(False)

        model._update_learning_rate = update

    match_after(name, change, "torch")
    assert calls[0] == calls[1]


def test_a_policy_whose_training_mode_changes_its_weights():
    class Shrinking(TD3Policy):
        def set_training_mode(self, mode):
            super().set_training_mode(mode)
            self.actor.mu[0].weight.data *= 0.9 if mode else 1

    off.match("TD3", backend="torch", policy=Shrinking)


def test_an_actor_that_is_not_squashed():
    match_after("TD3", lambda model: setattr(model.policy, "_squash_output", False), "kernel")


def test_an_action_value_of_minus_infinity():
    class Masked(DQNPolicy):
        def make_q_net(self):
            q_net = super().make_q_net()
            q_net.register_forward_hook(lambda module, args, out: out + th.tensor([0, 0, -np.inf]))
            return q_net

    greedy = {"exploration_initial_eps": 0, "exploration_final_eps": 0, "learning_starts": 0}
    off.match("DQN", backend="torch", policy=Masked, **greedy)


def test_a_compiled_value_based_policy():
    class Wrapper(nn.Module):
        """As the wrapper of ``torch.compile``, without its long import."""

        def __init__(self, policy):
            super().__init__()
            self._orig_mod = policy

        def __getattr__(self, name):
            return self._modules[name] if name == "_orig_mod" else getattr(self._orig_mod, name)

    match_after("DQN", lambda model: setattr(model, "policy", Wrapper(model.policy)), "torch")


@pytest.mark.parametrize("use_sde", [False, True])
def test_a_callback_leaves_the_statistics_of_crossq_alone(use_sde):
    def script(model):
        return off.learn(model, 10, callback=lambda *scopes: True)

    off.match("CrossQ", script, "torch", learning_rate=1e-6, use_sde=use_sde)


def test_a_further_base_class_steps_with_a_closure():
    class Theirs(sb3.TD3):
        def train(self, gradient_steps, batch_size=3):
            self.seen = batch_size, self.actor.optimizer.step(lambda: 7)

    model = off.learn(off.make(type("Both", (sf.TD3, Theirs), {}), "TD3"), 8)
    model.train(1)
    assert model.seen == (3, 7)


@pytest.mark.parametrize("name", ["SAC", "TD3", "DQN"])
def test_train_with_its_default_batch_size(name):
    match_after(name, lambda model: model.train(2), "kernel")


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_weights_from_a_vector(name):
    match_after(name, lambda model: model.policy.load_from_vector(model.policy.parameters_to_vector() / 2), "kernel")


@pytest.mark.parametrize("name", ["SAC", "TD3", "QRDQN"])
def test_off_policy_under_another_default_device(name):
    expected, model = off.outcome(off.learn(off.make(UPSTREAM, name))), off.make(OURS, name)
    with th.device("meta"):
        off.learn(model)
    on.assert_same(off.outcome(model), expected)


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_a_policy_is_pickled_after_a_watched_rollout(name):
    twins, length = (off, 10) if name == "SAC" else (on, 1)
    model = off.make(OURS, name) if name == "SAC" else on.make(sf.PPO)
    policy = twins.learn(model, length, callback=lambda *scopes: True).policy
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(policy)).parameters_to_vector(), policy.parameters_to_vector()
    )


@pytest.mark.parametrize("name", ["RecurrentPPO", "TRPO", "SAC", "DQN"])
def test_other_threads_predict_and_save_during_learn(name):
    def run(n_threads):
        twins, length = (off, 40) if name in off.NAMES else (on, 3)
        model = off.make(OURS, name) if twins is off else on.make(on.OURS[name], act=spaces.Discrete(3))
        done = []

        def use():
            while not done:
                model.predict(np.zeros(3, np.float32), episode_start=np.ones(1, bool), deterministic=True)
                model.save(io.BytesIO())

        with ThreadPoolExecutor(2) as pool:
            jobs = [pool.submit(use) for _ in range(n_threads)]
            try:
                twins.learn(model, length, callback=lambda *scopes: True)
            finally:
                done.append(True)
        assert [job.exception() for job in jobs] == [None] * n_threads
        return model.policy.parameters_to_vector()

    np.testing.assert_array_equal(run(2), run(0))
