"""Checks that ``compute_reward`` is a function of the goal, and that it is the reward that ``step`` pays."""

import numbers
import warnings
from collections.abc import Callable

import numpy as np

from sb3_shapefix.errors import HindsightError, ShapefixWarning
from sb3_shapefix.her.goal_function import GoalFunction, Pairs
from sb3_shapefix.type_aliases import Info

_N_CONVINCING = 8  # steps with a flag, and steps without it

OWN_REWARD = (
    "Pass replay_buffer_kwargs=dict(compute_reward=function), where function(achieved_goal, desired_goal, info) "
    "takes goals as your wrapped env returns them"
)
_USE_THE_GOALS = (
    "Hindsight asks what a step would have earned for another goal, while info and the env's attributes describe "
    "the real one. Compute the reward from achieved_goal and desired_goal."
)


def differ(computed: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Where two sets of rewards differ by more than storing goals and rewards as float32 explains."""
    size = np.abs(real)
    return np.abs(computed - real) > 1e-3 * size + (1e-4 * size.max(initial=0) + 1e-7)


def unexplained(computed: np.ndarray, paid: np.ndarray) -> np.ndarray:
    """What ``step`` paid beyond ``compute_reward``."""
    extra = paid - computed
    return extra * differ(computed, paid) if np.count_nonzero(extra) else extra


def warn_of_disagreement(computed: np.ndarray, real: np.ndarray, wrong: np.ndarray) -> None:
    worst = (np.abs(computed - real) * wrong).argmax()
    warnings.warn(
        f"step() and compute_reward() disagree on {wrong.sum()} of {len(real)} checked transitions, at worst "
        f"{real[worst]:.4g} against {computed[worst]:.4g}. The difference may depend on the goal, so relabelled "
        "transitions go without it. Put what it needs into info and add it in compute_reward, or replace that. "
        f"{OWN_REWARD}.",
        ShapefixWarning,
        stacklevel=2,
    )


def _with_altered_infos(reward: GoalFunction, pairs: Pairs, alter: Callable[[Info], Info]) -> tuple[Pairs, np.ndarray]:
    """The pairs with other infos, and their rewards. They stay as they are if the function cannot take those."""
    if pairs.infos is not None and reward.reads_info:
        altered = pairs._replace(infos=np.array([*map(alter, pairs.infos)], object))
        try:
            with np.errstate(all="ignore"):
                return altered, reward(altered)
        except HindsightError:
            pass
    return pairs, reward(pairs)


def _numbers_set_to(number: int) -> Callable[[Info], Info]:
    return lambda info: {
        key: type(value)(number) if isinstance(value, int | float | np.number | np.bool_) else value
        for key, value in info.items()
    }


def _flipped(flag: str) -> Callable[[Info], Info]:
    return lambda info: info | {flag: not np.all(info[flag])} if flag in info else info


def success_flags(pairs: Pairs, gaps: np.ndarray) -> list[str]:
    """The usual keys of ``info`` for a success, and any whose flag is set on just the steps nearest to their goal."""
    flags = ["is_success", "success"]
    if pairs.infos is not None and np.isfinite(gaps).all():
        for key in pairs.infos[0]:
            values = [info.get(key) for info in pairs.infos]
            if all(isinstance(value, numbers.Real | np.bool_) and value in (0, 1) for value in values):
                is_set = np.array(values, bool)
                flagged, others = gaps[is_set], gaps[~is_set]
                if min(len(flagged), len(others)) >= _N_CONVINCING and flagged.max() < others.min():
                    flags.append(key)
    return flags


def require_use_of_goals(reward: GoalFunction, equal: Pairs, rewards_vary: bool) -> None:
    """
    Refuse a reward that changes with something, but never with the goal. One that is constant harms nobody.

    :param equal: Real outcomes, each with itself as its goal
    :param rewards_vary: Whether real steps have earned anything else than ``reward`` gives for these pairs
    """
    # The goal may count only in states that no episode has seen yet, such as with an object in the hand.
    trials = [(equal, reward(equal))]
    trials += [_with_altered_infos(reward, equal, _numbers_set_to(number)) for number in (0, 1, 100)]
    if any(reward.depends_on_goal(*trial).any() for trial in trials) or reward.depends_on_goal_far_away(equal):
        return
    if rewards_vary or np.ptp([values for _, values in trials]) > 0:
        raise HindsightError(f"Another goal never changes the reward that compute_reward() returns. {_USE_THE_GOALS}")


def require_no_use_of(flags: list[str], reward: GoalFunction, pairs: Pairs) -> None:
    """Refuse a reward that changes with one of these success flags in ``info``."""
    for flag in flags if reward.reads_info else ():
        if differ(_with_altered_infos(reward, pairs, _flipped(flag))[1], reward(pairs)).any():
            raise HindsightError(
                f"The reward that compute_reward() returns changes with the success flag info[{flag!r}]. "
                f"{_USE_THE_GOALS}"
            )
