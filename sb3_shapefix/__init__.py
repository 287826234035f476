"""Drop-in subclasses of Stable-Baselines3 and sb3-contrib: change the imports, and nothing else."""

from sb3_shapefix.algorithms.ars import ARS
from sb3_shapefix.algorithms.maskable import MaskablePPO, MaskableRecurrentPPO
from sb3_shapefix.algorithms.off_policy import DDPG, DQN, QRDQN, SAC, TD3, TQC, CrossQ
from sb3_shapefix.algorithms.on_policy import A2C, PPO, TRPO, RecurrentPPO
from sb3_shapefix.check import check_env
from sb3_shapefix.deploy.agent import Agent
from sb3_shapefix.envs.adapt import AdaptEnv
from sb3_shapefix.envs.dummy import DummyVecEnv
from sb3_shapefix.envs.make import as_vec_env, make_atari_env, make_vec_env
from sb3_shapefix.envs.subproc import SubprocVecEnv
from sb3_shapefix.errors import (
    CheckpointError,
    DivergenceError,
    EnvContractError,
    ExportError,
    HindsightError,
    InputError,
    ShapefixError,
    ShapefixWarning,
    SpaceMismatchError,
    UnsupportedSpaceError,
)
from sb3_shapefix.evaluation import EvalCallback, MaskableEvalCallback, evaluate_maskable_policy, evaluate_policy
from sb3_shapefix.her.buffer import HerReplayBuffer
from sb3_shapefix.networks.maskable_policies import MaskableRecurrentPolicy
from sb3_shapefix.replay.demonstrations import Episode

__version__ = "0.2.0"

__all__ = [
    "A2C",
    "ARS",
    "DDPG",
    "DQN",
    "PPO",
    "QRDQN",
    "SAC",
    "TD3",
    "TQC",
    "TRPO",
    "AdaptEnv",
    "Agent",
    "CheckpointError",
    "CrossQ",
    "DivergenceError",
    "DummyVecEnv",
    "EnvContractError",
    "Episode",
    "EvalCallback",
    "ExportError",
    "HerReplayBuffer",
    "HindsightError",
    "InputError",
    "MaskableEvalCallback",
    "MaskablePPO",
    "MaskableRecurrentPPO",
    "MaskableRecurrentPolicy",
    "RecurrentPPO",
    "ShapefixError",
    "ShapefixWarning",
    "SpaceMismatchError",
    "SubprocVecEnv",
    "UnsupportedSpaceError",
    "as_vec_env",
    "check_env",
    "evaluate_maskable_policy",
    "evaluate_policy",
    "make_atari_env",
    "make_vec_env",
]
