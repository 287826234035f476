"""Telling weights that upstream trained from ours, on the action spaces where their outputs mean different actions."""

from collections.abc import Mapping

import numpy as np
from gymnasium import spaces
from torch import nn

from sb3_shapefix.errors import CheckpointError
from sb3_shapefix.spaces.actions import ActionCodec

_MARK = "sb3_shapefix_actions"


def has_offset(space: spaces.Space | None) -> bool:
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and bool(np.any(space.start))


def shifts_outputs(translated: spaces.Space | None, rescale: bool) -> bool:
    """
    Whether an action is offset or rescaled here, where upstream would hand the policy's output to the env as it is.

    :param translated: The native action space if it is translated, else None
    """
    return has_offset(translated) or (rescale and isinstance(translated, spaces.Box) and translated.is_bounded())


def _mark(policy: nn.Module, state_dict: object, prefix: str, metadata: dict[str, object]) -> None:
    metadata[_MARK] = True


def mark_state_dicts(policy: nn.Module, codec: ActionCodec) -> None:
    """The mark goes into the metadata that torch keeps beside the tensors, so their keys stay upstream's."""
    if not codec.identity and shifts_outputs(codec.native, codec.rescale):
        policy._register_state_dict_hook(_mark)


def is_marked(parameters: Mapping[str, object]) -> bool | None:
    """None for a dict that was put together by hand, whose origin cannot be told."""
    metadata = getattr(parameters.get("policy"), "_metadata", None)
    return None if metadata is None else _MARK in metadata.get("", ())


def other_meaning_error(space: spaces.Space, weights_are_ours: bool) -> CheckpointError:
    ours, theirs = "this package's offset or scaling", "upstream's raw outputs"
    weights, model = (ours, theirs) if weights_are_ours else (theirs, ours)
    return CheckpointError(
        f"set_parameters() got weights that were trained for {weights}, but this model turns its outputs into {space} "
        f"with {model}, so it would play other actions. Use load(), which keeps the weights' meaning. To take them all "
        "the same, call model.policy.load_state_dict()."
    )


def refuse_offset(trained_on: spaces.Space) -> None:
    if has_offset(trained_on):
        raise CheckpointError(
            f"load() got a model that upstream trained on {trained_on}. Upstream ignores `start`, so the env received "
            "actions that count from 0, which are not that space's. To keep those actions, declare the space without "
            "`start` in the env, and pass it as custom_objects={'action_space': ...}. Otherwise train a new model."
        )
