"""The tests of upstream 2.9.2 that this package fails on purpose, with the reasons."""

from typing import NamedTuple


class Difference(NamedTuple):
    """
    :param reason: Why they fail
    :param failure: A regular expression for what they must fail with
    :param tests: Their ids, in which ``*`` stands for any text
    """

    reason: str
    failure: str
    tests: list[str]


DIFFERENCES = [
    Difference(
        "What upstream refuses trains here",
        "DID NOT RAISE",
        [
            "*/test_cnn.py::test_image_like_input[True-*]",
            "sb3/test_dict_env.py::test_dict_nested",
            "sb3/test_dict_env.py::test_policy_hint[*]",
            "sb3/test_spaces.py::test_multidim_binary_not_supported",
        ],
    ),
    Difference(
        "predict unwraps the pair that reset returns",
        "DID NOT RAISE",
        ["sb3/test_predict.py::test_mixing_gym_vecenv_api"],
    ),
    Difference(
        "An algorithm that cannot act in a space raises UnsupportedSpaceError, not AssertionError",
        "UnsupportedSpaceError: .* cannot act in this env",
        [
            "contrib/test_invalid_actions.py::test_discrete_action_space_required",
            "sb3/test_spaces.py::test_action_spaces[CartPole-v1-DDPG]",
            "sb3/test_spaces.py::test_action_spaces[CartPole-v1-SAC]",
            "sb3/test_spaces.py::test_action_spaces[CartPole-v1-TD3]",
            "sb3/test_spaces.py::test_action_spaces[Pendulum-v1-DQN]",
            "sb3/test_spaces.py::test_action_spaces[env2-DQN]",
        ],
    ),
    Difference(
        "n_steps is applied to these buffers, where upstream ignores or refuses it",
        "DID NOT WARN|DID NOT RAISE",
        [
            "sb3/test_n_step_replay.py::test_n_steps_warns_with_custom_replay_buffer_class[*ReplayBuffer]",
            "sb3/test_n_step_replay.py::test_n_steps_with_dict_obs[*]",
        ],
    ),
    Difference(
        "One Discrete action is a NumPy integer, as sample() gives",
        r"isinstance\(np.int64",
        [f"sb3/test_predict.py::test_predict[*-CartPole-v1-{name}]" for name in ("A2C", "DQN", "PPO")],
    ),
    Difference(
        "EvalCallback gives an env that lacks it the training env's VecNormalize",
        "DID NOT RAISE",
        ["sb3/test_callbacks.py::test_eval_friendly_error"],
    ),
    Difference(
        "A damaged checkpoint is still a ValueError, in other words",
        "Regex pattern did not match.*not a saved model",
        ["sb3/test_save_load.py::test_load_bad_zip"],
    ),
    Difference(
        "Our VecEnvs encode a Tuple observation as a Dict, which the algorithms can take",
        "AssertionError: .*isinstance",
        ["sb3/test_vec_envs.py::test_vecenv_tuple_spaces[*]"],
    ),
    Difference(
        "check_env does not warn: these spaces train here, and its advice is in the report that it prints",
        "DID NOT WARN|assert 0 == 1",
        [
            "*/test_dict_env.py::test_env[True-True-*]",
            "*/test_dict_env.py::test_env[False-True-*]",
            "sb3/test_env_checker.py::test_check_env_dict_action",
            "sb3/test_envs.py::test_env[Pendulum-v1]",
            "sb3/test_envs.py::test_non_default_action_spaces[*]",
            "sb3/test_envs.py::test_non_default_spaces[*]",
        ],
    ),
    Difference(
        "check_env raises, and does not only warn, on a Sequence or Graph without a bound",
        "DID NOT WARN",
        [
            "sb3/test_env_checker.py::test_check_env_graph_space",
            "sb3/test_env_checker.py::test_check_env_oneof",
            "sb3/test_env_checker.py::test_check_env_sequence_*",
        ],
    ),
    Difference(
        "check_env passes what training repairs or accepts, and raises EnvContractError, not AssertionError, otherwise",
        "DID NOT RAISE|EnvContractError: .* with shape",
        [
            "sb3/test_env_checker.py::test_check_env_detailed_error[*]",
            "sb3/test_envs.py::test_bit_flipping[*]",
            "sb3/test_envs.py::test_common_failures_*",
        ],
    ),
]

# Each wants a score from a single seed, and may pass or fail.
SEED_DEPENDENT = [
    # Our hindsight buffer draws other random numbers. Both buffers reach the mark on some seeds and not on others.
    "sb3/test_her.py::test_performance_her[10]",
    # Rounding differences grow over 50,000 steps, and decide whether the run ends in a dip after solving the task.
    "contrib/test_lstm.py::test_ppo_lstm_performance",
]
