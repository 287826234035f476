"""Settings that take effect when they are assigned. Upstream reads them once, when it builds the model."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch as th
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule, LinearSchedule

from sb3_shapefix.errors import InputError

T = TypeVar("T")


def copy_kwargs(value: T) -> T:
    """Copy a dict, and the ``*_kwargs`` dicts in it, which upstream writes into. All else stays shared."""
    if not isinstance(value, dict):
        return value
    twin = copy.copy(value)
    twin.update({key: copy_kwargs(item) for key, item in value.items() if str(key).endswith("_kwargs")})
    return twin


def live_setting(name: str, apply: Callable[[Any, str, Any], None]) -> property:
    """An attribute that only exists once it is set. Once the model is built, ``apply`` follows each assignment."""

    def get(model: object) -> object:
        try:
            return model.__dict__[name]
        except KeyError:
            raise AttributeError(f"{type(model).__name__!r} object has no attribute {name!r}") from None

    def assign(model: object, value: object) -> None:
        known, before = name in vars(model) and "policy" in vars(model), vars(model).get(name)
        vars(model)[name] = value
        try:
            if known:
                apply(model, name, value)
        except Exception:
            vars(model)[name] = before
            raise

    return property(get, assign)


def _renew_learning_rate(model: BaseAlgorithm, name: str, value: object) -> None:
    model._setup_lr_schedule()


def _make_schedule(model: BaseAlgorithm, name: str, value: float | Schedule | None) -> None:
    if value is not None and not callable(value):
        vars(model)[name] = FloatSchedule(value)


def _tell_buffers(model: BaseAlgorithm, name: str, value: float) -> None:
    for kind in "rollout_buffer", "replay_buffer":
        if hasattr(buffer := getattr(model, kind, None), name):
            setattr(buffer, name, value)
        if name in (arguments := getattr(model, f"{kind}_kwargs", {})):  # `load` builds the buffer from these
            arguments[name] = value


def _renew_exploration(model: DQN, name: str, value: float) -> None:
    ends = model.exploration_initial_eps, model.exploration_final_eps
    model.exploration_schedule = LinearSchedule(*ends, model.exploration_fraction)


def _fix_entropy_coefficient(model: SAC, name: str, value: float | str) -> None:
    """SAC and its kin keep the coefficient in a tensor, or learn it. The on-policy algorithms read the attribute."""
    if not hasattr(model, "ent_coef_optimizer"):
        return
    if not str(value).startswith("auto"):
        model.ent_coef_tensor = th.tensor(float(value), device=model.device)
        model.ent_coef_optimizer = model.log_ent_coef = None
    elif model.ent_coef_optimizer is None:
        raise InputError(f"This model has a fixed ent_coef. Assign a number, or make a model with ent_coef={value!r}.")


class SettingsMixin:
    """The settings that upstream copies into a schedule, a buffer or a tensor."""

    if not TYPE_CHECKING:  # each algorithm has its own of these, with its own types
        learning_rate = live_setting("learning_rate", _renew_learning_rate)
        clip_range = live_setting("clip_range", _make_schedule)
        clip_range_vf = live_setting("clip_range_vf", _make_schedule)
        gamma = live_setting("gamma", _tell_buffers)
        gae_lambda = live_setting("gae_lambda", _tell_buffers)
        ent_coef = live_setting("ent_coef", _fix_entropy_coefficient)
        exploration_initial_eps = live_setting("exploration_initial_eps", _renew_exploration)
        exploration_final_eps = live_setting("exploration_final_eps", _renew_exploration)
        exploration_fraction = live_setting("exploration_fraction", _renew_exploration)
