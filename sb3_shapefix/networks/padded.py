"""Encoders for the padded parts of an observation: texts, lists and graphs. Padding never reaches their output."""

import math
from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_shapefix.spaces.padded_keys import LINKS, MASK, TOKENS, enclosing_masks, structure_keys

Tensors: TypeAlias = Mapping[str, th.Tensor]
Boxes: TypeAlias = dict[str, spaces.Box]
MakeCnn: TypeAlias = Callable[[spaces.Box], BaseFeaturesExtractor]

WIDTH = 64
_TOKEN_WIDTH, _TEXT_WINDOW, _MESSAGE_ROUNDS = 16, 7, 2


def _resized(box: spaces.Box, shape: tuple[int, ...]) -> spaces.Box:
    """Encoders need only the shape, the dtype and the largest value."""
    return spaces.Box(0, box.high.max() if box.dtype.kind in "iu" else 1, shape, box.dtype.type)


def _used_length(mask: th.Tensor) -> int:
    """The number of rows up to the last one that any list in the batch uses. A traced graph must keep them all."""
    if th.compiler.is_compiling() or th.jit.is_tracing():
        return mask.shape[1]
    return max(mask.any(dim=0).nonzero()[-1:, 0].tolist(), default=0) + 1


class Pooling(nn.Module):
    """
    From one vector for each row to the mean and the maximum over the real rows, and their number.

    Each row gets a learnt vector for its position, so that an action can point at it.

    :param ordered: Whether those vectors differ from the start. Else the order matters only if training finds so.
    """

    features_dim = 2 * WIDTH + 1

    def __init__(self, max_length: int, ordered: bool = False) -> None:
        super().__init__()
        angles = th.outer(th.arange(max_length), th.linspace(0.05, 3, WIDTH // 2))
        self.positions = nn.Parameter(th.cat([angles.sin(), angles.cos()], dim=1) * (0.3 if ordered else 0))
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, rows: th.Tensor, mask: th.Tensor) -> th.Tensor:
        # (batch, length, WIDTH), (batch, length, 1) -> (batch, features_dim)
        rows = self.linear((rows + self.positions[: rows.shape[1]]).relu()).relu() * mask
        count = mask.sum(dim=1)
        return th.cat([rows.sum(dim=1) / count.clamp(min=1), rows.amax(dim=1), count.log1p()], dim=1)


class TextEncoder(nn.Module):
    """An embedding for each token, and a convolution that reads about a word at a time."""

    def __init__(self, key: str, tokens: spaces.Box) -> None:
        super().__init__()
        self.key = key
        self.embedding = nn.Embedding(int(tokens.high.max()) + 1, _TOKEN_WIDTH)
        self.convolution = nn.Conv1d(_TOKEN_WIDTH, WIDTH, _TEXT_WINDOW, padding=_TEXT_WINDOW // 2)
        self.pooling = Pooling(tokens.shape[0])

    def forward(self, observations: Tensors) -> th.Tensor:
        tokens = observations[self.key]
        tokens = tokens[:, : _used_length(tokens > 0)]
        mask = (tokens > 0).to(tokens.dtype)
        embedded = self.embedding(tokens[..., 0].long()) * mask
        return self.pooling(self.convolution(embedded.transpose(1, 2)).transpose(1, 2), mask)


class ItemEncoder(nn.Module):
    """One vector for each row of a list, from the same weights. An item may hold images, texts and further lists."""

    def __init__(self, mask_key: str, boxes: Boxes, make_cnn: MakeCnn) -> None:
        super().__init__()
        self.mask_key = mask_key
        own = [key for key in boxes if enclosing_masks(key, [mask_key])]
        item = {key: _resized(boxes[key], boxes[key].shape[1:]) for key in own}
        self.keys = [key for key in own if key not in (mask_key, mask_key.removesuffix(MASK) + LINKS)]
        groups = padded_groups(spaces.Dict({key: item[key] for key in self.keys}))
        plain = [key for key in self.keys if not any(key in group for group in groups.values())]
        self.image_keys = [key for key in plain if is_image_space(item[key])]
        self.flat_keys = [key for key in plain if key not in self.image_keys]
        # With a further axis, the CNN scales and transposes the image itself.
        cnns = [make_cnn(_resized(item[key], (1, *item[key].shape))) for key in self.image_keys]
        self.cnns = nn.ModuleList(cnns)
        self.nested = nn.ModuleList(make_encoder(key, group, make_cnn) for key, group in groups.items())
        size = sum(math.prod(item[key].shape) for key in self.flat_keys) + sum(cnn.features_dim for cnn in cnns)
        self.linear = nn.Linear(1 + size + len(groups) * Pooling.features_dim, WIDTH)

    def forward(self, observations: Tensors) -> tuple[th.Tensor, th.Tensor]:
        """Return ``(batch, length, WIDTH)`` and the mask for it, without the rows that no list uses."""
        mask = observations[self.mask_key]
        length = _used_length(mask > 0)
        real = (mask[:, :length] > 0).flatten(0, 1)
        items = {}
        for key in self.keys:
            rows = observations[key][:, :length].flatten(0, 1)
            items[key] = th.where(real.reshape(-1, *[1] * (rows.ndim - 1)), rows, 0)
        features = [real.to(mask.dtype), *(items[key].flatten(1) for key in self.flat_keys)]
        features += [cnn(items[key]) for key, cnn in zip(self.image_keys, self.cnns, strict=True)]
        features += [encoder(items) for encoder in self.nested]
        return self.linear(th.cat(features, dim=1)).reshape(-1, length, WIDTH), features[0].reshape(-1, length, 1)


class ListEncoder(nn.Module):
    """Encodes each item, and pools. A branch of a OneOf is a list of at most one."""

    def __init__(self, mask_key: str, boxes: Boxes, make_cnn: MakeCnn) -> None:
        super().__init__()
        self.items = ItemEncoder(mask_key, boxes, make_cnn)
        self.pooling = Pooling(boxes[mask_key].shape[0], ordered=True)

    def forward(self, observations: Tensors) -> th.Tensor:
        return self.pooling(*self.items(observations))


class GraphEncoder(nn.Module):
    """Encodes each node, passes messages along the edges in both directions, and pools."""

    def __init__(self, links_key: str, boxes: Boxes, make_cnn: MakeCnn) -> None:
        super().__init__()
        self.links_key = links_key
        nodes_mask, edges_mask = _graph_masks(links_key)
        self.nodes, self.edges = ItemEncoder(nodes_mask, boxes, make_cnn), ItemEncoder(edges_mask, boxes, make_cnn)
        # A node sends one message along its edges and another against them.
        self.messages = nn.ModuleList(nn.Linear(WIDTH, 2 * WIDTH) for _ in range(_MESSAGE_ROUNDS))
        self.updates = nn.ModuleList(nn.Linear(2 * WIDTH, WIDTH) for _ in range(_MESSAGE_ROUNDS))
        self.pooling = Pooling(boxes[nodes_mask].shape[0])

    def forward(self, observations: Tensors) -> th.Tensor:
        (nodes, node_mask), (edges, edge_mask) = self.nodes(observations), self.edges(observations)
        links = th.where(edge_mask > 0, observations[self.links_key][:, : edges.shape[1]], 0).long()
        ends = [links[..., side, None].expand(-1, -1, WIDTH) for side in (0, 1)]  # sources, then targets

        def total(per_edge: th.Tensor, receivers: th.Tensor) -> th.Tensor:
            return th.zeros_like(nodes).scatter_add(1, receivers, per_edge * edge_mask)

        # Dividing by its root keeps the sums small, and still shows the degree.
        scales = [total(th.ones_like(edges), receivers).clamp(min=1).rsqrt() / 2 for receivers in ends]
        for message, update in zip(self.messages, self.updates, strict=True):
            sent = message(nodes.relu()).chunk(2, dim=2)
            received = [
                total((sent[side].gather(1, ends[side]) + edges).relu(), ends[1 - side]) * scales[1 - side]
                for side in (0, 1)
            ]
            nodes = nodes + update(th.cat(received, dim=2))
        return self.pooling(nodes, node_mask)


def _graph_masks(links_key: str) -> tuple[str, str]:
    graph = links_key.removesuffix("edges" + LINKS)
    return f"{graph}nodes{MASK}", f"{graph}edges{MASK}"


def padded_groups(space: spaces.Dict) -> dict[str, Boxes]:
    """The Boxes of each outermost text, list and graph, under the key of its tokens, mask or links."""
    masks, structure = structure_keys(space, MASK), structure_keys(space)
    graphs = {mask: links for links in structure_keys(space, LINKS) for mask in _graph_masks(links)}
    groups: dict[str, Boxes] = {}
    for key, box in space.items():
        outermost, *_ = (*enclosing_masks(key, masks), key)
        if outermost in structure and isinstance(box, spaces.Box):
            groups.setdefault(graphs.get(outermost, outermost), {})[key] = box
    return groups


def make_encoder(key: str, boxes: Boxes, make_cnn: MakeCnn) -> nn.Module:
    if key.endswith(TOKENS):
        return TextEncoder(key, boxes[key])
    return (GraphEncoder if key.endswith(LINKS) else ListEncoder)(key, boxes, make_cnn)


class FrameEncoder(nn.Module):
    """Encodes each stacked frame of one text, list or graph with the same weights, and joins the results."""

    def __init__(self, key: str, boxes: Boxes, make_cnn: MakeCnn) -> None:
        super().__init__()
        # VecFrameStack stacks along the last axis, and Gymnasium's wrapper along a new first one.
        *first_axes, _, self.n_frames = boxes[_graph_masks(key)[0] if key.endswith(LINKS) else key].shape
        self.shapes = {
            name: (*box.shape[len(first_axes) : -1], box.shape[-1] // self.n_frames)
            for name, box in boxes.items()
            if np.prod(box.shape)
        }
        frame = {name: _resized(boxes[name], shape) for name, shape in self.shapes.items()}
        self.encoder = make_encoder(key, frame, make_cnn)
        self.features_dim = math.prod(first_axes) * self.n_frames * Pooling.features_dim

    def forward(self, observations: Tensors) -> th.Tensor:
        frames = {
            key: observations[key].reshape(-1, *shape[:-1], self.n_frames, shape[-1]).movedim(-2, 1).flatten(0, 1)
            for key, shape in self.shapes.items()
        }
        return self.encoder(frames).reshape(-1, self.features_dim)
