"""Saving and loading. A checkpoint is upstream's zip, with two more entries: ``_layout`` and ``preprocessing``."""

import copy
import json
import zipfile
from collections import deque
from collections.abc import Iterable
from typing import Any, ClassVar, TypeVar, cast

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import json_to_data
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env.patch_gym import _convert_space

from sb3_shapefix.algorithms import files, upstream_weights
from sb3_shapefix.algorithms.adoption import (
    LAYOUT_VERSION,
    UPSTREAM_LAYOUT,
    AdoptionMixin,
    TrainedOn,
    either,
    has_normalizer,
)
from sb3_shapefix.algorithms.settings import copy_kwargs
from sb3_shapefix.envs.preprocessing import normalizes
from sb3_shapefix.errors import CheckpointError
from sb3_shapefix.signatures import like

SelfModel = TypeVar("SelfModel", bound="CheckpointMixin")
_HEADER = ("observation_space", "action_space", "verbose", "start_time", "_layout", "preprocessing")
_ADDED_TO_POLICY_KWARGS = ("optimizer_class", "optimizer_kwargs", "use_sde", "n_critics")


class TranslatedActions:
    """Saved as the action space where upstream would send undecoded actions. Its refusal names this class."""


def read_entries(path: files.PathOrFile) -> dict[str, object]:
    """The attributes in a checkpoint, still pickled."""
    with files.naming_damage(path, "model"), zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("data")) if "data" in archive.namelist() else {}


def unpickle(entries: dict[str, object], names: Iterable[str], custom_objects: dict | None = None) -> dict[str, Any]:
    """Those of ``names`` that the checkpoint has."""
    return json_to_data(json.dumps({name: entries[name] for name in names if name in entries}), custom_objects)


def read_header(path: files.PathOrFile, custom_objects: dict[str, object] | None = None) -> dict[str, Any]:
    """
    Read the few entries of a checkpoint that are needed before the model is built, in the current layout.

    ``_layout`` is None in a file that upstream made, and ``action_space`` is the env's own.
    """
    entries = read_entries(path)
    header: dict[str, Any] = {"preprocessing": None, **unpickle(entries, _HEADER, custom_objects)}
    # Without a VecNormalize, only the off-policy algorithms keep an original observation.
    normalized = entries.get("_last_original_obs") is not None and "buffer_size" not in entries
    if "_layout" not in entries:
        return {**header, "_layout": None, "_lacks_statistics": normalized}
    saved = header.get("_layout", {})
    if saved.get("version") not in range(1, LAYOUT_VERSION + 1):
        raise CheckpointError(f"The file {path} was saved by a later release. Upgrade sb3-shapefix to load it.")
    if "action_space" in header and isinstance(header["action_space"], TranslatedActions | None):
        header["action_space"] = saved["action_space"]
    layout = {key: saved[key] for key in UPSTREAM_LAYOUT} | {"version": LAYOUT_VERSION}
    was_recorded = entries.get("preprocessing") is not None
    if saved["version"] == 1:
        # `fractions` marks a VecNormalize. It was also set for any model from upstream, but `rescale` was not.
        normalized |= saved["fractions"] and saved["rescale"]
    elif saved["start_time"] != header.get("start_time", saved["start_time"]):
        # Upstream has trained the model since. It carries both entries along unread, so they describe an earlier run.
        normalized |= normalizes(header["preprocessing"])
        header["preprocessing"], layout["stacked"], was_recorded = None, True, False
    return {**header, "_layout": layout, "_lacks_statistics": normalized and not was_recorded}


def _with_constructors_additions(policy_kwargs: dict, path: files.PathOrFile, custom_objects: dict) -> dict:
    """``load`` insists on the saved ``policy_kwargs``, to which the constructor has added in its own copy."""
    saved = unpickle(read_entries(path), ["policy_kwargs"], custom_objects).get("policy_kwargs", {})
    return {name: saved[name] for name in _ADDED_TO_POLICY_KWARGS if name in saved} | policy_kwargs


def _read_header_for_load(path: files.PathOrFile, custom_objects: dict[str, object]) -> dict[str, Any]:
    """Take the env's own observation space out of ``custom_objects`` if the networks see another."""
    header = read_header(path, custom_objects)
    layout = header["_layout"]
    if layout is None and upstream_weights.has_offset(header.get("action_space")):
        upstream_weights.refuse_offset(read_header(path).get("action_space", header["action_space"]))
    if layout and custom_objects.get("observation_space", ...) == layout["observation_space"]:
        del custom_objects["observation_space"]
        return read_header(path, custom_objects)
    return header


def _without_numpy(value: object, arrays: bool = False) -> object:
    """torch refuses to load NumPy's numbers, which get into an optimizer's settings from a tuner or a schedule."""
    if isinstance(value, np.generic) or (arrays and isinstance(value, np.ndarray)):
        return value.tolist()
    if isinstance(value, dict):
        twin = copy.copy(value)  # keeps the metadata of a state dict
        twin.update({key: _without_numpy(item, arrays or key == "param_groups") for key, item in value.items()})
        return twin
    if type(value) is list or type(value) is tuple:
        return type(value)(_without_numpy(item, arrays) for item in value)
    return value


class CheckpointMixin(AdoptionMixin):
    """Saves from a copy of the model, and holds a checkpoint against the env and the weights that it meets."""

    #: True during ``load``, which takes the meaning of the weights from the file, and so need not check it
    _loading = False
    #: Settings whose saved value builds state that is saved too. ``load`` restores that first, and then assigns them.
    _assigned_after_loading: ClassVar[tuple[str, ...]] = ()

    def _saved_attributes(self) -> dict[str, object]:
        """What a checkpoint holds in place of, or besides, the live attributes. Mixins add to it through super()."""
        # `learn` may append to these from another thread while they are being pickled.
        attributes: dict[str, object] = {k: v.copy() for k, v in vars(self).copy().items() if isinstance(v, deque)}
        attributes |= {"_layout": {**self._layout, "start_time": self.start_time}, "preprocessing": self.preprocessing}
        return attributes if self._action_codec.identity else {**attributes, "action_space": TranslatedActions()}

    @like(BaseAlgorithm.save)
    def save(self, path: files.PathOrFile, *args: Any, **kwargs: Any) -> None:
        saved = copy.copy(self)
        vars(saved).update(self._saved_attributes())
        with files.replacing(path, "zip") as file:
            super(CheckpointMixin, saved).save(file, *args, **kwargs)

    @like(BaseAlgorithm.get_parameters)
    def get_parameters(self) -> dict[str, dict]:
        return cast(dict, _without_numpy(super().get_parameters()))

    @like(BaseAlgorithm.set_parameters)
    def set_parameters(self, load_path_or_dict: Any, *args: Any, **kwargs: Any) -> None:
        source: Any = files.find(load_path_or_dict, "zip")
        if not self._loading and upstream_weights.shifts_outputs(self._layout["action_space"], rescale=True):
            self._require_same_meaning(source)
        with files.naming_damage(source, "model"):
            super().set_parameters(source, *args, **kwargs)

    def _require_same_meaning(self, source: files.PathOrFile | dict[str, object]) -> None:
        if isinstance(source, dict):
            shifted = upstream_weights.is_marked(source)
        else:
            layout = read_header(source)["_layout"] or UPSTREAM_LAYOUT
            shifted = upstream_weights.shifts_outputs(layout["action_space"], layout["rescale"])
        if shifted not in (None, upstream_weights.shifts_outputs(self.native_action_space, self._layout["rescale"])):
            raise upstream_weights.other_meaning_error(self.native_action_space, bool(shifted))

    @classmethod
    def load(
        cls: type[SelfModel],
        path: files.PathOrFile,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> SelfModel:
        """
        Make a model from a checkpoint. To load weights into a model that exists, use :meth:`set_parameters`.

        :param path: The zip file, with or without its suffix, or a file object
        :param env: The env to train on. It gets the saved VecNormalize statistics and frame stack, unless it has its
            own. ``predict`` needs none.
        :param device: Where the networks go
        :param custom_objects: Values to use in place of saved ones, which are then not unpickled. Give the env's own
            spaces. ``{"preprocessing": None}`` leaves the saved statistics out.
        :param print_system_info: Whether to print the versions that saved the file, and those installed
        :param force_reset: Whether to reset the env before the next step
        :param kwargs: Settings to change, such as ``learning_rate``
        """
        path = files.find(path, "zip")
        custom_objects = copy_kwargs(custom_objects or {})
        header = _read_header_for_load(path, custom_objects)
        postponed = {
            name: given.pop(name)
            for given in (custom_objects, kwargs)
            for name in cls._assigned_after_loading
            if name in given
        }
        if isinstance(kwargs.get("policy_kwargs"), dict):
            kwargs["policy_kwargs"] = _with_constructors_additions(kwargs["policy_kwargs"], path, custom_objects)
        given_no_normalizer = not has_normalizer(env)
        if "observation_space" in header and "action_space" in header:  # else upstream says what is missing
            layout, seen = header["_layout"] or UPSTREAM_LAYOUT.copy(), _convert_space(header["observation_space"])
            codec = cls._make_action_codec(_convert_space(header["action_space"]), layout["rescale"])
            layout["action_space"] = None if codec.identity else codec.native
            # Upstream holds the env against `custom_objects`, and then sets the keyword arguments.
            custom_objects["action_space"] = codec.native
            kwargs |= {"_layout": layout, "action_space": codec.space, "preprocessing": header["preprocessing"]}
            if env is not None:
                native = either(layout["observation_space"], seen)
                trained_on = TrainedOn(seen, native, codec.native, header["preprocessing"])
                env = cls._wrap_env(trained_on.wrap(env, "load()"), header["verbose"])
                trained_on.require_same_spaces(env, "load()")
        with files.naming_damage(path, "model"):
            model = super().load(
                path, env, device, custom_objects, print_system_info, force_reset, _loading=True, **copy_kwargs(kwargs)
            )
        del model._loading
        model._given_no_normalizer, model._lacks_statistics = given_no_normalizer, header["_lacks_statistics"]
        for name, value in postponed.items():
            setattr(model, name, value)
        return model
