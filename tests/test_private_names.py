"""Every private name of upstream, Gymnasium and torch that this package relies on."""

import importlib
import re
from pathlib import Path

import gymnasium as gym
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import patch_gym, subproc_vec_env

import sb3_shapefix


def recurrent():
    return sb3_contrib.RecurrentPPO("MlpLstmPolicy", "CartPole-v1", policy_kwargs={"lstm_hidden_size": 4})


def hindsight():
    return sb3.DQN("MultiInputPolicy", BitFlippingEnv(2), buffer_size=9, replay_buffer_class=sb3.HerReplayBuffer)


CONTRACT = {
    "on-policy algorithm": (
        recurrent,
        "_current_progress_remaining _excluded_save_params _get_policy_from_name _get_torch_save_params "
        "_last_episode_starts _last_lstm_states _last_obs _n_updates _setup_learn _setup_lr_schedule _setup_model "
        "_update_current_progress_remaining _update_info_buffer _update_learning_rate _vec_normalize_env _wrap_env",
    ),
    "off-policy algorithm": (hindsight, "_convert_train_freq _sample_action _store_transition"),
    "TRPO": (lambda: sb3_contrib.TRPO, "_compute_actor_grad"),
    "policy": (
        lambda: recurrent().policy,
        "_build _get_action_dist_from_latent _get_constructor_parameters _predict _process_sequence",
    ),
    "extractor": (lambda: recurrent().policy.features_extractor, "_features_dim"),
    "rollout buffer": (lambda: recurrent().rollout_buffer, "_get_samples"),
    "hindsight buffer": (
        lambda: hindsight().replay_buffer,
        "_current_ep_start _get_real_samples _get_virtual_samples _normalize_obs _normalize_reward _sample_goals",
    ),
    "DummyVecEnv": (lambda: recurrent().env, "_get_indices _get_target_envs _obs_from_buf _save_obs"),
    "VecEnv": (lambda: recurrent().env, "_options _reset_options _reset_seeds _seeds"),
    "SubprocVecEnv": (lambda: subproc_vec_env.SubprocVecEnv, "_get_target_remotes"),
    "subproc_vec_env": (lambda: subproc_vec_env, "_worker"),
    "patch_gym": (lambda: patch_gym, "_convert_space _patch_env"),
    "callback": (lambda: sb3.common.callbacks.EvalCallback, "_init_callback _on_rollout_end _on_step"),
    "gymnasium wrapper": (lambda: gym.Wrapper(gym.Env()), "_observation_space"),
    "torch": (lambda: th, "_foreach_add_ _foreach_mul_ _foreach_norm _fused_adam_ _fused_adamw_"),
    "distribution": (lambda: th.distributions.Distribution, "_validate_args"),
    "torch module": (
        th.nn.Module,
        "_backward_hooks _backward_pre_hooks _buffers _forward_hooks _forward_pre_hooks _load_from_state_dict "
        "_modules _parameters _register_state_dict_hook",
    ),
    "torch module hooks": (
        lambda: th.nn.modules.module,
        "_global_backward_hooks _global_backward_pre_hooks _global_forward_hooks _global_forward_pre_hooks",
    ),
    "compiled module": (lambda: th.compile(th.nn.Linear(1, 1)), "_orig_mod"),
    "tensor": (lambda: th.zeros(1), "_backward_hooks _post_accumulate_grad_hooks"),
    "optimizer": (lambda: recurrent().policy.optimizer, "_optimizer_step_post_hooks _optimizer_step_pre_hooks"),
    "optimizer hooks": (
        lambda: importlib.import_module("torch.optim.optimizer"),
        "_global_optimizer_post_hooks _global_optimizer_pre_hooks",
    ),
}


@pytest.mark.parametrize("owner", CONTRACT)
def test_the_names_exist(owner):
    make, names = CONTRACT[owner]
    instance = make()
    assert [name for name in names.split() if not hasattr(instance, name)] == []


def private_names(pattern, *packages):
    files = [file for package in packages for file in Path(package.__file__).parent.rglob("*.py")]
    return {name for file in files for name in re.findall(pattern, file.read_text("utf-8"))}


def test_the_list_is_whole():
    """Every private function of upstream's whose name occurs in our source is listed."""
    theirs = private_names(r"def (_[a-z]\w+)", sb3, sb3_contrib)
    ours = private_names(r"\b_[a-z]\w+", sb3_shapefix)
    listed = {name for _, names in CONTRACT.values() for name in names.split()}
    assert theirs & ours <= listed
