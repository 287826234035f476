"""The default network for observations of varying size."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.spaces import GraphInstance
from helpers import sample_within, trees, varying
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.torch_layers import CombinedExtractor
from stable_baselines3.common.vec_env import StackedObservations

from sb3_shapefix.networks.extractors import PaddedExtractor, fitting_extractor
from sb3_shapefix.repros.toys import box, pixels
from sb3_shapefix.spaces.observations import ObservationCodec
from sb3_shapefix.spaces.padded_keys import MASK, enclosing_masks, structure_keys

RICH = spaces.Dict(
    orders=spaces.Sequence(spaces.Dict(photo=pixels(4, 4, 3), tags=spaces.Sequence(spaces.Text(4)), map=pixels(2, 2))),
    roads=spaces.Graph(box(2), spaces.Discrete(3)),
    time=box(1),
)


def network(space, max_length=3):
    """Return the extractor, and a function from native observations to its input."""
    th.manual_seed(0)
    codec = ObservationCodec(space, max_length)
    read = codec.reader()

    def batch(*observations):
        rows = [*map(read, observations)]
        return {key: th.tensor(np.stack([row[key] for row in rows])).float() for key in codec.keys}

    return PaddedExtractor(codec.space), batch


def with_noisy_padding(space, batch):
    masks, noisy = structure_keys(space, MASK), dict(batch)
    for key, array in batch.items():
        for mask in enclosing_masks(key, set(masks) - {key}):
            real = batch[mask].reshape(*batch[mask].shape[:-1], *[1] * (array.ndim - batch[mask].ndim + 1))
            noisy[key] = th.where(real > 0, noisy[key], th.where(th.rand_like(array) < 0.5, th.nan, 999))
    return noisy


@settings(max_examples=settings().max_examples // 4)
@given(trees(varying) | st.just(RICH), st.integers(0, 99))
def test_padding_and_other_rows_never_affect_the_features(space, seed):
    (extractor, batch), rng = network(space), np.random.default_rng(seed)
    rows = [sample_within(space, rng) for _ in range(3)]
    features = extractor(with_noisy_padding(extractor._observation_space, batch(*rows)))
    th.testing.assert_close(features, th.cat([extractor(batch(row)) for row in rows]), atol=1e-4, rtol=1e-4)
    assert features.shape == (3, extractor.features_dim)
    features.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in extractor.parameters())


def test_the_bound_does_not_affect_the_features():
    observation = sample_within(RICH, np.random.default_rng(1))
    short, long = (extractor(batch(observation)) for extractor, batch in (network(RICH, 3), network(RICH, 7)))
    th.testing.assert_close(short, long)


def test_messages_follow_the_links():
    extractor, batch = network(spaces.Graph(box(1), None))
    nodes = np.float32([[1], [-1], [0.5]])
    forth, back, elsewhere, renumbered = extractor(
        batch(*(GraphInstance(nodes, None, [link]) for link in ([0, 1], [1, 0], [0, 2])), (nodes[::-1], None, [[2, 1]]))
    )
    th.testing.assert_close(forth, renumbered)
    assert not th.allclose(forth, back) and not th.allclose(forth, elsewhere)


def test_it_is_exported_with_a_free_batch_axis():
    (extractor, batch), rng = network(RICH), np.random.default_rng(0)
    short, long = (batch(*(sample_within(RICH, rng, size) for _ in range(size + 1))) for size in (1, 3))
    axis = th.export.Dim("batch", max=10**6)
    exported = th.export.export(extractor, (short,), dynamic_shapes=({key: {0: axis} for key in short},), strict=False)
    th.testing.assert_close(exported.module()(long), extractor(long), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "parts", [{"legal:mask": box(3, 3, low=0, dtype=np.uint8)}, {"items:mask": box(3, 1)}, {"coin:tokens": box(2, 1)}]
)
def test_a_key_of_the_users_is_not_taken_for_padding(parts):
    assert fitting_extractor(CombinedExtractor, spaces.Dict(parts), False, False) is CombinedExtractor


def test_each_stacked_frame_is_encoded_on_its_own():
    (single, batch), rng = network(spaces.Sequence(RICH)), np.random.default_rng(3)
    old, new = (batch(*((sample_within(RICH, rng),) * length for length in (1, 2))) for _ in range(2))
    stacked = PaddedExtractor(StackedObservations(1, 2, single._observation_space).stacked_observation_space)
    stacked.load_state_dict(single.state_dict())
    features = stacked({key: th.cat([old[key], new[key]], dim=-1) for key in old})
    th.testing.assert_close(features, th.cat([single(old), single(new)], dim=1), atol=1e-4, rtol=1e-4)
