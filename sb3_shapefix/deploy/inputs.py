"""The observation inputs of an exported graph: one tensor for each native leaf, encoded as the codec's specs say."""

import copy
from collections.abc import Iterator, Sequence

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_shapefix.deploy.names import Tensors, require_expressible, tensor_name, torch_dtype
from sb3_shapefix.envs.preprocessing import PerKey, per_key
from sb3_shapefix.spaces.action_spec import bounded_entries
from sb3_shapefix.spaces.observation_spec import GraphSpec, LeafSpec, ListSpec, Spec
from sb3_shapefix.spaces.observations import ObservationCodec
from sb3_shapefix.spaces.padded_keys import LINKS, MASK
from sb3_shapefix.spaces.reader import Reader
from sb3_shapefix.spaces.tree import Assembler, Leaf
from sb3_shapefix.type_aliases import Arrays


def _walk(specs: Sequence[Spec]) -> Iterator[Spec]:
    for spec in specs:
        yield spec
        if isinstance(spec, ListSpec | GraphSpec):
            yield from _walk(spec.items if isinstance(spec, ListSpec) else (spec.nodes, spec.edges))


def _leaf_name(spec: LeafSpec) -> str:
    return tensor_name("observation", spec.path)


def _list_name(spec: ListSpec, suffix: str) -> str:
    """Such as ``observation/orders/items:length``."""
    return tensor_name("observation", (*spec.path, spec.key.rpartition("/")[2])) + suffix


def _encode_leaf(spec: LeafSpec, value: th.Tensor) -> th.Tensor:
    if spec.encoded is spec.native:
        return value
    batch_shape = value.shape[: value.ndim - len(spec.native.shape)]
    if spec.starts is None or spec.offsets is None:
        return value.to(torch_dtype(spec.encoded.dtype)).reshape(*batch_shape, *spec.encoded.shape)
    columns = value.long().reshape(*batch_shape, len(spec.starts)) + th.tensor(spec.offsets - spec.starts)
    # A comparison, unlike a scatter, takes padding that is out of range.
    positions = np.arange(spec.encoded.shape[0])
    entries = np.searchsorted(spec.offsets, positions, side="right") - 1
    return (columns.index_select(-1, th.tensor(entries)) == th.tensor(positions)).float()


def _without_padding(rows: th.Tensor, is_item: th.Tensor, space: spaces.Box) -> th.Tensor:
    """Whatever the caller has padded with, the policy sees zeros. ONNX Runtime lacks ``Where`` for some dtypes."""
    is_item = is_item.reshape(*is_item.shape, *[1] * (rows.ndim - is_item.ndim))
    return th.where(is_item, rows.double(), 0.0).to(torch_dtype(space.dtype))


def _encode(specs: Sequence[Spec], inputs: Tensors) -> PerKey[th.Tensor]:
    encoded: PerKey[th.Tensor] = {}
    for spec in specs:
        if isinstance(spec, LeafSpec):
            encoded[spec.key] = _encode_leaf(spec, inputs[_leaf_name(spec)])
        elif isinstance(spec, ListSpec):
            is_item = th.arange(spec.max_length) < inputs[_list_name(spec, ":length")].unsqueeze(-1)
            rows = {**_encode(spec.items, inputs), spec.key + MASK: is_item.unsqueeze(-1)}
            encoded |= {key: _without_padding(rows[key], is_item, space) for key, space in spec.spaces.items()}
        elif isinstance(spec, GraphSpec):
            encoded |= _encode((spec.nodes, spec.edges), inputs)
            is_edge, key = encoded[spec.edges.key + MASK].squeeze(-1).bool(), spec.edges.key + LINKS
            encoded[key] = _without_padding(inputs[_list_name(spec.edges, LINKS)], is_edge, spec.spaces[key])
    return encoded


def _sample_leaf(space: spaces.Space, rng: np.random.Generator) -> object:
    if isinstance(space, spaces.Box) and not bounded_entries(space).all():  # the largest float is no useful bound
        return (rng.normal(size=space.shape) * 3).clip(space.low, space.high).astype(space.dtype)
    space = copy.copy(space)
    space.seed(int(rng.integers(2**31)))
    return space.sample()


def _sample_items(spec: ListSpec, item: spaces.Space, length: int, rng: np.random.Generator) -> list:
    return [Assembler(item)([_sample(part, rng) for part in spec.items]) for _ in range(length)]


def _sample(spec: Spec, rng: np.random.Generator) -> object:
    """Like ``sample()`` of the native space, but within ``max_length``."""
    if isinstance(spec, ListSpec):
        assert isinstance(spec.native, spaces.Sequence)
        return _sample_items(spec, spec.native.feature_space, int(rng.integers(spec.max_length + 1)), rng)
    if isinstance(spec, GraphSpec):
        assert isinstance(spec.native, spaces.Graph)
        n_nodes, n_edges = (int(rng.integers(part.max_length)) + 1 for part in (spec.nodes, spec.edges))
        nodes, edge = _sample_items(spec.nodes, spec.native.node_space, n_nodes, rng), spec.native.edge_space
        edges = None if edge is None else _sample_items(spec.edges, edge, n_edges, rng)
        return nodes, edges, rng.integers(n_nodes, size=(n_edges, 2))
    return _sample_leaf(spec.native, rng)


class ObservationInputs:
    """A Sequence or a Graph comes padded to its ``max_length``, with its length as one more input."""

    def __init__(self, codec: ObservationCodec) -> None:
        self.codec = codec
        self._specs: Sequence[Spec] = codec.specs or [
            LeafSpec(path, key, space, space) for (path, space), key in zip(codec.leaves, codec.keys, strict=True)
        ]
        specs = list(_walk(self._specs))
        require_expressible(
            "observation",
            [spec.path for spec in specs if isinstance(spec, LeafSpec)],
            [Leaf(spec.path, spec.native) for spec in specs if not isinstance(spec, LeafSpec | ListSpec | GraphSpec)],
        )

    def encode(self, inputs: Tensors) -> PerKey[th.Tensor]:
        return _encode(self._specs, inputs)

    def sample(self, rng: np.random.Generator) -> tuple[object, Arrays]:
        """Return a random observation, both as the env would give it and as the graph's inputs."""
        observation = Assembler(self.codec.native)([_sample(spec, rng) for spec in self._specs])
        encoded = per_key(self.codec.encode(Reader(self.codec.native).read(observation)))
        inputs = {}
        for spec in _walk(self._specs):
            if isinstance(spec, LeafSpec):
                inputs[_leaf_name(spec)] = np.asarray(spec.decode(np.asarray(encoded[spec.key])))
            elif isinstance(spec, ListSpec):
                inputs[_list_name(spec, ":length")] = np.asarray(encoded[spec.key + MASK].sum((-2, -1), np.int64))
            elif isinstance(spec, GraphSpec):
                inputs[_list_name(spec.edges, LINKS)] = encoded[spec.edges.key + LINKS].astype(np.int64)
        return observation, inputs
