"""Giving a VecEnv the wrappers and statistics that a model was trained with."""

import contextlib
import inspect
import warnings
from copy import deepcopy
from typing import Literal, TypeAlias
from weakref import WeakKeyDictionary

from gymnasium.wrappers import NormalizeObservation
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack, VecNormalize, VecTransposeImage

from sb3_shapefix.envs.frozen import normalizers_of
from sb3_shapefix.envs.preprocessing import (
    Moments,
    NormalizeRecord,
    Preprocessing,
    WrapperRecord,
    record_normalizer,
    record_wrapper,
    shapes_of,
    wrappers_of,
)
from sb3_shapefix.errors import InputError, ShapefixWarning, SpaceMismatchError

#: Why an env gets a record. Only synchronising replaces the statistics that a VecNormalize has gathered itself.
Purpose: TypeAlias = Literal["training", "evaluating", "synchronising"]

_DEFAULTS = {name: parameter.default for name, parameter in inspect.signature(VecNormalize).parameters.items()}

# The normalisers that got a model's statistics, with the purpose and the sample counts at that time. Kept here and
# not on the wrapper, where `VecNormalize.save` would pickle it.
_borrowers: WeakKeyDictionary[VecNormalize, tuple[Purpose, list[float]]] = WeakKeyDictionary()


def _counts(layer: VecNormalize) -> list[float]:
    record = record_normalizer(layer)
    return [moments["count"] for moments in (record["returns"], *record["observations"].values())]


def has_borrowed_statistics(layer: VecNormalize) -> bool:
    """Whether ``layer`` got its statistics from a model, and has not added to them."""
    return layer in _borrowers and _borrowers[layer][1] == _counts(layer)


def _is_fresh(layer: VecNormalize) -> bool:
    """Whether its statistics are the initial ones, or come from calls of ``reset`` alone."""
    record = record_normalizer(layer)
    # Only the VecEnvs of this package count their resets.
    from_resets = range(1, max(getattr(layer.unwrapped, "reset_count", 0), 1) * layer.num_envs + 1)
    return record["returns"]["count"] < 1 and all(
        round(moments["count"]) in from_resets or (not moments["mean"].any() and (moments["var"] == 1).all())
        for moments in record["observations"].values()
    )


def _takes_statistics(layer: VecNormalize, purpose: Purpose) -> bool:
    if has_borrowed_statistics(layer):
        # Evaluating one model must not change the statistics that another model trains with.
        return purpose != "evaluating" or _borrowers[layer][0] != "training"
    return purpose == "synchronising" or _is_fresh(layer)


def _running(moments: Moments) -> RunningMeanStd:
    statistics = RunningMeanStd()
    vars(statistics).update(deepcopy(moments))
    return statistics


def _name(record: WrapperRecord) -> str:
    return record["name"] if record["wrapper"] == "custom" else record["wrapper"]


class _Restorer:
    """Pairs the layers of one VecEnv with the recorded wrappers, and builds those that it lacks."""

    def __init__(self, records: list[WrapperRecord], call: str, purpose: Purpose) -> None:
        self._records, self._call, self._purpose = records, call, purpose

    def restore(self, venv: VecEnv) -> VecEnv:
        layers = wrappers_of(venv)
        positions = self._positions(layers)
        missing = [position for position in range(len(self._records)) if position not in positions]
        venv = layers[0].venv if layers else venv
        for layer, position in zip(layers, positions, strict=True):
            while position is not None and missing and missing[0] < position:
                venv = self._add(self._records[missing.pop(0)], venv)
            venv = self._keep(layer, None if position is None else self._records[position], venv)
        for position in missing:
            venv = self._add(self._records[position], venv)
        return venv

    def _positions(self, layers: list[VecEnvWrapper]) -> list[int | None]:
        """For each layer, the position of the first record of its kind that no layer below has taken."""
        names: list[str | None] = [*map(_name, self._records)]
        positions: list[int | None] = []
        for record in map(record_wrapper, layers):
            position = names.index(_name(record)) if record and _name(record) in names else None
            positions.append(position)
            if position is not None:
                names[position] = None
        return positions

    def _keep(self, layer: VecEnvWrapper, record: WrapperRecord | None, below: VecEnv) -> VecEnv:
        """Return one of the caller's layers, or its like if a wrapper has been added below it."""
        own_statistics = isinstance(layer, VecNormalize) and not _takes_statistics(layer, self._purpose)
        if below is not layer.venv:
            if below.observation_space != layer.venv.observation_space:
                if record is None or record["wrapper"] == "custom" or own_statistics:
                    raise self._mismatch(f"the env lacks a wrapper below its {type(layer).__name__}")
                return self._add(record, below)
            original, layer = layer, object.__new__(type(layer))  # `copy` recurses for ever on a VecEnvWrapper
            vars(layer).update(vars(original), venv=below)
        if isinstance(layer, VecNormalize) and record and record["wrapper"] == "VecNormalize" and not own_statistics:
            self._give_statistics(record, layer)
        return layer

    def _add(self, record: WrapperRecord, venv: VecEnv) -> VecEnv:
        """An env with other shapes than a wrapper took may do that work itself. If not, the model refuses its space."""
        shapes = shapes_of(venv.observation_space)
        if record["wrapper"] == "VecNormalize":
            return self._add_normalizer(record, venv)
        if record["wrapper"] == "VecFrameStack" and record["frame_shapes"] == shapes:
            orders: dict = {key: "first" if first else "last" for key, first in record["channels_first"].items()}
            return VecFrameStack(venv, record["n_stack"], orders.get(None, orders))
        if record["wrapper"] == "VecTransposeImage" and record["image_shapes"].items() <= shapes.items():
            return VecTransposeImage(venv)
        return venv

    def _add_normalizer(self, record: NormalizeRecord, venv: VecEnv) -> VecNormalize:
        self._require_shapes(record, venv)
        self._warn_if_unlike_training(record, venv)
        keys: list = [*record["observations"]]
        space = venv.observation_space
        venv.observation_space = deepcopy(space)  # VecNormalize edits the image parts of a Dict in place
        try:
            layer = VecNormalize(
                venv,
                training=record["training"],
                norm_obs=bool(keys),
                clip_obs=record["clip_obs"],
                norm_obs_keys=keys if keys and keys != [None] else None,
            )
        finally:
            venv.observation_space = space
        self._give_statistics(record, layer)
        return layer

    def _warn_if_unlike_training(self, record: NormalizeRecord, venv: VecEnv) -> None:
        if "subclass" in record:
            self._warn(f"in place of {record['subclass']}, which has its own formula. Pass an env with that wrapper.")
        with contextlib.suppress(NotImplementedError):  # not every VecEnv is made of Gymnasium envs
            if record["observations"] and any(venv.env_is_wrapped(NormalizeObservation) or ()):
                self._warn(
                    "above the env's NormalizeObservation, so observations are normalised twice. Remove that wrapper, "
                    "unless the model was trained with both."
                )

    def _warn(self, circumstance: str) -> None:
        warnings.warn(f"{self._call} adds a VecNormalize {circumstance}", ShapefixWarning, stacklevel=1)

    def _give_statistics(self, record: NormalizeRecord, layer: VecNormalize) -> None:
        """The policy depends on the settings for observations. Those for rewards stay if the caller chose them."""
        self._require_shapes(record, layer.venv)
        statistics: dict = {key: _running(moments) for key, moments in record["observations"].items()}
        layer.norm_obs, layer.clip_obs, layer.epsilon = bool(statistics), record["clip_obs"], record["epsilon"]
        if statistics:
            layer.obs_rms = statistics.get(None, statistics)
            layer.norm_obs_keys = None if None in statistics else [*statistics]
        layer.ret_rms = _running(record["returns"])
        for name in ("norm_reward", "clip_reward", "gamma"):
            if getattr(layer, name) == _DEFAULTS[name]:
                setattr(layer, name, record[name])
        _borrowers[layer] = self._purpose, _counts(layer)

    def _require_shapes(self, record: NormalizeRecord, venv: VecEnv) -> None:
        needed = {key: moments["mean"].shape for key, moments in record["observations"].items()}
        given = shapes_of(venv.observation_space)
        if not needed.items() <= given.items():
            raise self._mismatch(
                f"the model's statistics have the shape {needed.get(None, needed)}, but VecNormalize would get "
                f"observations of shape {given.get(None, given)}"
            )

    def _mismatch(self, reason: str) -> SpaceMismatchError:
        trained = "env"
        for record in self._records:
            trained = f"{_name(record)}({trained})"
        return SpaceMismatchError(
            f"Observation spaces do not match in {self._call}: {reason}. Pass the env that the model was trained on, "
            f"either bare or as {trained}."
        )


def refuse_second_normalizer(preprocessing: Preprocessing, venv: VecEnv, call: str) -> None:
    """Two are taken only if the model was trained with two."""
    count, recorded = len(normalizers_of(venv)), [*map(_name, preprocessing["wrappers"])].count("VecNormalize")
    if count > max(recorded, 1):
        raise InputError(
            f"{call} got an env with {count} VecNormalize wrappers, so values would be normalised twice, but the "
            f"model was trained with {recorded}. Keep one: load() and set_env() add it if there is none."
        )


def apply_preprocessing(
    preprocessing: Preprocessing | None, venv: VecEnv, call: str, purpose: Purpose = "training"
) -> VecEnv:
    """
    Return ``venv`` with the recorded wrappers that it lacks, each in its place.

    A fresh VecNormalize gets the recorded statistics, and one that has its own is left alone. Nothing else in the
    caller's stack changes.

    :param venv: A VecEnv whose observations are encoded already
    :param call: What to name in an error, such as ``load()``
    """
    if preprocessing is None:
        return venv
    refuse_second_normalizer(preprocessing, venv, call)
    return _Restorer(preprocessing["wrappers"], call, purpose).restore(venv)
