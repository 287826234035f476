"""Saving and loading. A checkpoint is upstream's zip, with the env's own spaces as one more entry."""

import copy
import json
import zipfile
from typing import Any, TypeVar

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import json_to_data
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env.patch_gym import _convert_space

from sb3_shapefix.algorithms import files
from sb3_shapefix.algorithms.adoption import LAYOUT_VERSION, UPSTREAM_LAYOUT, AdoptionMixin, either, require_same_spaces
from sb3_shapefix.errors import CheckpointError
from sb3_shapefix.signatures import like
from sb3_shapefix.spaces.actions import ActionCodec

SelfModel = TypeVar("SelfModel", bound="CheckpointMixin")
_HEADER = ("observation_space", "action_space", "verbose", "_layout")


def read_header(path: files.PathOrFile, custom_objects: dict[str, object] | None = None) -> dict[str, Any]:
    """The few entries of a checkpoint that are needed before the model is built."""
    with files.naming_damage(path, "model"), zipfile.ZipFile(path) as archive:
        entries = json.loads(archive.read("data")) if "data" in archive.namelist() else {}
    header = json_to_data(json.dumps({key: entries[key] for key in _HEADER if key in entries}), custom_objects)
    if "_layout" in entries and header.get("_layout", {}).get("version") != LAYOUT_VERSION:
        raise CheckpointError(f"The file {path} was saved by a later release. Upgrade sb3-shapefix to load it.")
    return {"_layout": UPSTREAM_LAYOUT.copy(), **header}


class CheckpointMixin(AdoptionMixin):
    def _saved_attributes(self) -> dict[str, Any]:
        """What a checkpoint holds in place of, or besides, the live attributes. Mixins add to it through super()."""
        attributes: dict[str, Any] = getattr(super(), "_saved_attributes", dict)()
        # Upstream would load the model and send undecoded actions. Without a space it refuses.
        return attributes if self._action_codec.identity else {**attributes, "action_space": None}

    @like(BaseAlgorithm.save)
    def save(self, path: files.PathOrFile, *args: Any, **kwargs: Any) -> None:
        saved = copy.copy(self)
        vars(saved).update(self._saved_attributes())
        with files.replacing(path, "zip") as file:
            super(CheckpointMixin, saved).save(file, *args, **kwargs)

    @like(BaseAlgorithm.set_parameters)
    def set_parameters(self, load_path_or_dict: Any, *args: Any, **kwargs: Any) -> None:
        source: Any = files.find(load_path_or_dict, "zip")
        with files.naming_damage(source, "model"):
            super().set_parameters(source, *args, **kwargs)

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
        path = files.find(path, "zip")
        header = read_header(path, custom_objects)
        if "observation_space" in header and "action_space" in header:  # else upstream says what is missing
            layout, custom_objects = header["_layout"], dict(custom_objects or {})
            if "observation_space" in custom_objects and header["observation_space"] == layout["observation_space"]:
                del custom_objects["observation_space"]  # the native one, which the network does not take
                header = read_header(path, custom_objects)
            native = _convert_space(either(header["action_space"], layout["action_space"]))
            custom_objects["action_space"] = native
            codec = ActionCodec(native, cls._action_kind, cls.__name__, layout["rescale"])
            layout["action_space"] = None if codec.identity else native
            if env is not None:
                env = cls._wrap_env(env, header["verbose"])
                require_same_spaces("load()", env, layout, _convert_space(header["observation_space"]), native)
            # Upstream holds the env against `custom_objects`, and then sets these.
            kwargs |= {"_layout": layout, "action_space": codec.space}
        with files.naming_damage(path, "model"):
            return super().load(path, env, device, custom_objects, print_system_info, force_reset, **kwargs)
