"""What a checkpoint records about the env's own spaces, and holding a new env against it."""

import json
import zipfile
from typing import Any, TypedDict

from gymnasium import spaces
from stable_baselines3.common.save_util import json_to_data
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize, is_vecenv_wrapped

from sb3_shapefix.algorithms.files import PathOrFile, naming_damage
from sb3_shapefix.envs.vec_wrappers import RolloutView, native_observation_space
from sb3_shapefix.errors import CheckpointError, SpaceMismatchError
from sb3_shapefix.spaces.tree import first_difference

LAYOUT_VERSION = 1


class SpaceMetadata(TypedDict):
    """A plain dict, so that upstream can unpickle it. A space is None where the model's own is the native one."""

    version: int
    observation_space: spaces.Space | None
    action_space: spaces.Space | None
    rescale: bool  # see ActionCodec
    fractions: bool  # whether the model may have met a VecNormalize, which turns integers into floats
    stacked: bool  # whether it may have met a VecFrameStack


def layout_of(view: RolloutView) -> SpaceMetadata:
    codec = view.action_codec
    return SpaceMetadata(
        version=LAYOUT_VERSION,
        observation_space=native_observation_space(view.venv),
        action_space=None if codec.identity else codec.native,
        rescale=codec.rescale,
        fractions=is_vecenv_wrapped(view.venv, VecNormalize),
        stacked=is_vecenv_wrapped(view.venv, VecFrameStack),
    )


def upstream_layout() -> SpaceMetadata:
    return SpaceMetadata(
        version=LAYOUT_VERSION, observation_space=None, action_space=None, rescale=False, fractions=True, stacked=True
    )


def read_header(path: PathOrFile, custom_objects: dict[str, Any] | None) -> dict[str, Any]:
    """The few entries of a checkpoint that are needed before the model is built."""
    with naming_damage(path, "model"), zipfile.ZipFile(path) as archive:
        entries = json.loads(archive.read("data")) if "data" in archive.namelist() else {}
    wanted = {
        key: entries[key] for key in ("observation_space", "action_space", "verbose", "_layout") if key in entries
    }
    header = json_to_data(json.dumps(wanted), custom_objects)
    if "_layout" in entries and header.get("_layout", {}).get("version") != LAYOUT_VERSION:
        raise CheckpointError(f"The file {path} was saved by a later release. Upgrade sb3-shapefix to load it.")
    return header


def require_same_spaces(
    call: str, env: VecEnv, layout: SpaceMetadata, observation_space: spaces.Space, action_space: spaces.Space
) -> None:
    """
    Compare native spaces, because different ones can look alike once encoded.

    :param observation_space: The one that the model sees
    :param action_space: The native one
    """
    made_for, given = layout["observation_space"], native_observation_space(env)
    difference = (
        first_difference(
            "observation_space",
            observation_space if made_for is None else made_for,
            env.observation_space if given is None else given,
        )
        or first_difference("observation_space", observation_space, env.observation_space)
        or first_difference("action_space", action_space, env.action_space)
    )
    if difference:
        kind = "Action" if difference.startswith("action") else "Observation"
        raise SpaceMismatchError(
            f"{kind} spaces do not match in {call}: the env's {difference}. Use the env, and the wrappers, that the "
            "model was trained with."
        )
