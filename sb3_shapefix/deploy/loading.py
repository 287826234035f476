"""Finding out what a checkpoint does not state: its algorithm, and whether it takes masks or lacks its statistics."""

import inspect
import warnings

from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_shapefix.algorithms import files
from sb3_shapefix.algorithms.ars import ARS
from sb3_shapefix.algorithms.base import BaseMixin
from sb3_shapefix.algorithms.checkpoint import read_entries, unpickle
from sb3_shapefix.algorithms.maskable import MaskablePPO, MaskableRecurrentPPO
from sb3_shapefix.algorithms.off_policy import DQN, QRDQN, SAC, TD3, TQC, CrossQ
from sb3_shapefix.algorithms.on_policy import A2C, PPO, TRPO, RecurrentPPO
from sb3_shapefix.errors import CheckpointError, ShapefixWarning

# Upstream saves no class name, but its attributes and two traits of its policy tell the algorithms apart. The first
# match counts, and DDPG loads as the TD3 that it is.
_SIGNS: dict[type[BaseMixin], set[str]] = {
    ARS: {"n_delta"},
    TRPO: {"cg_max_steps"},
    MaskableRecurrentPPO: {"clip_range", "lstm", "action_masks"},
    MaskablePPO: {"clip_range", "action_masks"},
    RecurrentPPO: {"clip_range", "lstm"},
    PPO: {"clip_range"},
    A2C: {"gae_lambda"},
    QRDQN: {"exploration_rate", "n_quantiles"},
    DQN: {"exploration_rate"},
    TQC: {"top_quantiles_to_drop_per_net"},
    CrossQ: {"ent_coef", "policy_delay"},
    SAC: {"ent_coef"},
    TD3: {"policy_delay"},
}


def takes_masks(model: object) -> bool:
    """Whether a model or a policy, or its class, has ``action_masks`` among the arguments of ``predict``."""
    predict = getattr(model, "predict", None)
    return predict is not None and "action_masks" in inspect.signature(predict).parameters


def warn_if_statistics_are_missing(model: object) -> None:
    """Call this where ``model`` is about to act with no VecNormalize."""
    # Upstream's on-policy algorithms keep an original observation only under a VecNormalize.
    theirs = isinstance(model, OnPolicyAlgorithm) and not isinstance(model, BaseMixin) and model.env is None
    if getattr(model, "_lacks_statistics", False) or (theirs and vars(model)["_last_original_obs"] is not None):
        warnings.warn(
            "The model was trained under a VecNormalize, but its checkpoint has no statistics. If observations were "
            "normalised, pass VecNormalize.load(statistics_path, venv) as the env.",
            ShapefixWarning,
            stacklevel=3,
        )


def algorithm_of(path: files.PathOrFile) -> type[BaseMixin]:
    """The class that loads a checkpoint, whether this package or upstream saved it."""
    entries = read_entries(path)
    policy = unpickle(entries, ["policy_class"]).get("policy_class")
    policy = getattr(policy, "func", policy)  # upstream also takes a partial
    traits = {"action_masks": takes_masks(policy), "lstm": hasattr(policy, "_process_sequence")}
    attributes = {*entries, *(trait for trait, present in traits.items() if present)}
    for algorithm, signs in _SIGNS.items():
        if signs <= attributes:
            return algorithm
    raise CheckpointError(
        f"The file {path} is not a checkpoint of an algorithm of Stable-Baselines3 or sb3-contrib. Pass what "
        "model.save() wrote, or load it with its own class and call Agent(model)."
    )
