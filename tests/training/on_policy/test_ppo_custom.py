"""What users change in a policy, an optimizer, a buffer or a loop is honoured, though a fast path could miss it."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.recurrent.buffers import RecurrentRolloutBuffer
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn
from torch.nn.utils import parametrizations
from twins import NAMES, OTHERS, OURS, UPSTREAM, assert_same, box, learn, make, match, outcome

POLICIES = {"PPO": ActorCriticPolicy, "RecurrentPPO": RecurrentActorCriticPolicy}


def replace_parameter(policy):
    policy.value_net.weight = nn.Parameter(policy.value_net.weight.detach() + 0.5)


def replace_layer(policy):
    policy.mlp_extractor.policy_net[1] = nn.ReLU()


def patch_method(policy):
    policy.mlp_extractor.forward_critic = lambda features: 2 * policy.mlp_extractor.value_net(features)


def patch_distribution(policy):
    policy.action_dist.entropy = lambda: None


def tie_weights(policy):
    policy.mlp_extractor.value_net[2].weight = policy.mlp_extractor.policy_net[2].weight


def group_parameters(policy):
    first, *rest = policy.parameters()
    policy.optimizer = th.optim.Adam([{"params": [first], "betas": (0.5, 0.6)}, {"params": rest}], eps=1e-5)


def shrink_by_rebinding(optimizer, args, kwargs):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.data = parameter.data * 0.99


CHANGES = {
    "forward hook": lambda policy: policy.value_net.register_forward_hook(lambda module, args, out: out + 1),
    "pre-hook": lambda policy: policy.action_net.register_forward_pre_hook(lambda module, args: args[0] * 50),
    "gradient hook": lambda policy: policy.action_net.weight.register_hook(th.neg),
    "frozen layer": lambda policy: policy.mlp_extractor.policy_net[0].requires_grad_(False),
    "replaced parameter": replace_parameter,
    "replaced memory": lambda policy: policy.load_from_vector(policy.parameters_to_vector() * 0.5),
    "replaced layer": replace_layer,
    "patched method": patch_method,
    "patched distribution": patch_distribution,
    "tied weights": tie_weights,
    "parametrization": lambda policy: parametrizations.weight_norm(policy.value_net),
    "parameter groups": group_parameters,
    "optimizer hook": lambda policy: policy.optimizer.register_step_post_hook(shrink_by_rebinding),
}


class At(BaseCallback):
    """Calls ``change(policy)`` once, in the middle of the second rollout."""

    def __init__(self, change):
        super().__init__()
        self.change = change

    def _on_step(self):
        if self.n_calls == 17:
            self.change(self.model.policy)
        return True


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_policy_counts_at_once(name, change):
    match(name, lambda model: learn(model, callback=At(CHANGES[change])))


def test_a_hook_on_the_lstm_counts_from_the_next_step():
    def halve(policy):
        policy.lstm_actor.register_forward_hook(lambda module, args, out: (out[0] / 2, out[1]))

    match("RecurrentPPO", lambda model: learn(model, callback=At(halve)), net={"activation_fn": nn.Softplus})


def test_a_global_hook_counts():
    def double(module, args, out):
        return out * 2 if isinstance(module, nn.Tanh) else None

    with nn.modules.module.register_module_forward_hook(double):
        match("PPO")


def test_a_patched_class_counts(monkeypatch):
    monkeypatch.setattr(FlattenExtractor, "forward", lambda self, observations: -observations)
    match("PPO")


@pytest.mark.parametrize("name", NAMES)
def test_layers_of_different_ages(name):
    def script(model):
        model.policy.value_net.requires_grad_(False)
        learn(model, 1).policy.value_net.requires_grad_(True)
        return learn(model, 2)

    match(name, script)


@pytest.mark.parametrize("name", NAMES)
def test_set_parameters(name):
    donor = learn(make(UPSTREAM[name], seed=1), 1).get_parameters()

    def script(model):
        learn(model, 1).set_parameters(copy.deepcopy(donor))
        return learn(model, 2)

    match(name, script)


@pytest.mark.parametrize("name", NAMES + OTHERS)
def test_checkpoints_resume_both_ways(name):
    outcomes = []
    for first, second in (UPSTREAM, UPSTREAM), (OURS, UPSTREAM), (UPSTREAM, OURS):
        file = io.BytesIO()
        learn(make(first[name]), 1).save(file)
        file.seek(0)
        model = second[name].load(file, make(UPSTREAM[name]).env, device="cpu")
        assert ("_actor_cache" in vars(model)) == (second is OURS)
        outcomes.append(outcome(learn(model, 2, reset_num_timesteps=False)))
    assert_same(outcomes[1], outcomes[0])
    assert_same(outcomes[2], outcomes[0])


@pytest.mark.parametrize("name", NAMES)
def test_training_leaves_the_weights_in_their_own_memory(name):
    model = make(OURS[name])
    held = model.policy.state_dict()
    learn(model, 1)
    for key, value in model.policy.state_dict().items():
        assert value.data_ptr() == held[key].data_ptr()
    for clone in copy.deepcopy(model.policy), pickle.loads(pickle.dumps(model.policy)):
        np.testing.assert_array_equal(clone.parameters_to_vector(), model.policy.parameters_to_vector())


@pytest.mark.parametrize("name", NAMES)
def test_a_subclass_that_only_builds_is_fast(name):
    class Policy(POLICIES[name]):
        def _build(self, lr_schedule):
            super()._build(lr_schedule)
            self.unused = nn.Linear(2, 2)

    assert match(name, policy=Policy).backend.updates == "kernel"


def test_an_extractor_with_a_lazy_layer():
    class Extractor(FlattenExtractor):
        def __init__(self, observation_space):
            super().__init__(observation_space)
            self.flatten = nn.LazyLinear(3)

    match("PPO", net={"features_extractor_class": Extractor, "ortho_init": False})


@pytest.mark.parametrize("name", NAMES)
def test_an_overridden_evaluation(name):
    class Policy(POLICIES[name]):
        def evaluate_actions(self, obs, actions, *memory):
            self.evaluated = True
            values, log_prob, entropy = super().evaluate_actions(obs, actions, *memory)
            if memory:  # It relies on the padded layout, and on true episode starts.
                values = values + memory[1].reshape(memory[0].pi[0].shape[1], -1).cumsum(1).reshape(-1, 1)
            return values * 2, log_prob, entropy

    assert match(name, policy=Policy).policy.evaluated


def test_an_overridden_sequence_step():
    class Policy(RecurrentActorCriticPolicy):
        @staticmethod
        def _process_sequence(features, lstm_states, episode_starts, lstm):
            features = features + episode_starts[:, None]
            return RecurrentActorCriticPolicy._process_sequence(features, lstm_states, episode_starts, lstm)

    match("RecurrentPPO", policy=Policy)


@pytest.mark.parametrize("overridden", [False, True])
def test_custom_recurrent_policies_call_the_lstm_once_a_minibatch(overridden):
    class Policy(RecurrentActorCriticPolicy):
        def evaluate_actions(self, *args):
            return super().evaluate_actions(*args)

    model = make(OURS["RecurrentPPO"], policy=Policy if overridden else None)
    calls = []
    model.policy.lstm_actor.register_forward_hook(lambda module, args, out: calls.append(module.training))
    learn(model, 1)
    assert sum(calls) == 3 * model.n_epochs
    assert calls.count(False) == model.n_steps


@pytest.mark.parametrize("name", NAMES)
def test_a_compiled_policy(name, monkeypatch):
    monkeypatch.setattr(th.distributions.Distribution, "_validate_args", True)  # To undo what torch.compile does to it

    def script(model):
        model.policy = th.compile(model.policy, backend="eager")
        with th._dynamo.config.patch(disable=True):  # The wrapper is what matters here, and tracing takes seconds.
            learn(model).predict(np.zeros(3, np.float32))
        return model

    match(name, script)


@pytest.mark.parametrize("name", NAMES + OTHERS)
@pytest.mark.parametrize("method", ["train", "collect_rollouts"])
def test_either_half_can_be_upstream_code(name, method):
    half = type(name, (OURS[name],), {method: getattr(UPSTREAM[name], method)})
    assert_same(outcome(learn(make(half))), outcome(learn(make(UPSTREAM[name]))))


@pytest.mark.parametrize("name", NAMES)
def test_a_custom_buffer(name):
    class Buffer(RolloutBuffer if name == "PPO" else RecurrentRolloutBuffer):
        def add(self, obs, action, reward, *args, **kwargs):
            super().add(obs, action, reward - 1, *args, **kwargs)

        def compute_returns_and_advantage(self, last_values, dones):
            super().compute_returns_and_advantage(last_values * 0, dones)

        def _get_samples(self, *args):
            samples = super()._get_samples(*args)
            return samples._replace(advantages=samples.advantages.sign())

    def script(model):
        model.rollout_buffer.__class__ = Buffer
        return learn(model)

    match(name, script)


class Meddler(BaseCallback):
    """Records the loop's locals, and edits them and the buffer."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def _on_step(self):
        self.locals["rewards"] += 1
        self.locals["values"] *= 0.5
        self.locals["log_probs"] -= 0.1
        self.locals["actions"][0] = 0
        if "lstm_states" in self.locals:
            self.locals["lstm_states"].pi[0].mul_(0.9)
        names = ["n_steps", "obs_tensor", "actions", "clipped_actions", "values", "log_probs", "new_obs", "dones"]
        self.seen += [copy.deepcopy(self.locals[name]) for name in names]
        return True

    def _on_rollout_end(self):
        self.model.rollout_buffer.advantages[::2] *= 3
        self.seen.append(self.locals["values"].clone())
        next(self.model.rollout_buffer.get(4))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("act", [spaces.Discrete(3), box(2)])
def test_callbacks_read_and_edit_the_same_locals(name, act):
    callbacks = []

    def script(model):
        callbacks.append(Meddler())
        return learn(model, callback=callbacks[-1])

    match(name, script, act=act)
    theirs, ours = callbacks
    assert theirs.locals.keys() - ours.locals.keys() <= {"done_"}  # A loop variable, stale when callbacks run
    for mine, expected in zip(ours.seen, theirs.seen, strict=True):
        assert type(mine) is type(expected)
        th.testing.assert_close(mine, expected)


@pytest.mark.parametrize("name", NAMES)
def test_a_callback_stops_the_rollout_under_a_progress_bar(name):
    def script(model):
        return learn(model, callback=lambda *scopes: model.num_timesteps < 50, progress_bar=True)

    assert match(name, script).num_timesteps == 51
