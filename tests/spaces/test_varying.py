"""Reading and encoding observations of varying size."""

from collections import deque

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.spaces import GraphInstance
from helpers import Phrases, assert_identical, sample_within, trees, varying
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_shapefix import InputError, UnsupportedSpaceError
from sb3_shapefix.repros.toys import box
from sb3_shapefix.spaces.observations import ObservationCodec, max_lengths
from sb3_shapefix.spaces.reader import Reader
from sb3_shapefix.spaces.tree import ONE_OF, first_difference
from sb3_shapefix.spaces.values import InvalidValue

ORDERS = spaces.Sequence(spaces.Dict(kind=spaces.Discrete(2, start=1), price=box(1, low=5, high=9)))
ROADS = spaces.Graph(box(1), spaces.Discrete(2))
SPACE = spaces.Dict(depot=spaces.Dict(orders=ORDERS), roads=ROADS, note=spaces.Text(3, charset="abc"))
ORDER, TWO_NODES = {"kind": 2, "price": [7]}, [[0.5], [-1]]


def encode(space, value, max_length=2):
    return {key: array.tolist() for key, array in ObservationCodec(space, max_length).reader()(value).items()}


def observation(orders=(), roads=(None, None, None), note="a"):
    return {"depot": {"orders": orders}, "roads": GraphInstance(*roads), "note": note}


def test_the_documented_keys_by_hand():
    value = observation((ORDER,), (TWO_NODES, [1], [[1, 0]]), "ca")
    assert encode(SPACE, value, {"depot/orders": 2, "roads": 3, "roads/edges": 2}) == {
        "depot/orders/items/kind:onehot": [[0, 1], [0, 0]],
        "depot/orders/items/price": [[7], [0]],
        "depot/orders/items:mask": [[1], [0]],
        "note:tokens": [[3], [1], [0]],
        "roads/nodes": [[0.5], [-1], [0]],
        "roads/nodes:mask": [[1], [1], [0]],
        "roads/edges:onehot": [[0, 1], [0, 0]],
        "roads/edges:links": [[1, 0], [0, 0]],
        "roads/edges:mask": [[1], [0]],
    }


@pytest.mark.skipif(not ONE_OF, reason="needs Gymnasium 1.0")
def test_one_of_by_hand():
    space = ONE_OF([box(1), spaces.Discrete(2), spaces.Tuple([])])
    expected = {"#0": [[0]], "#0:mask": [[0]], "#1:onehot": [[0, 1]], "#1:mask": [[1]], "#2:mask": [[0]]}
    assert encode(space, (1, 1)) == expected
    with pytest.raises(InvalidValue, match="the index of a branch, 0 to 2"):
        encode(space, (3, 1))


@pytest.mark.parametrize("dtype", [str, None])
def test_a_custom_string_becomes_its_bytes(dtype):
    assert encode(Phrases(dtype), "aö", {"": 4}) == {":tokens": [[0x62], [0xC4], [0xB7], [0]]}
    with pytest.raises(InvalidValue, match=r"257 bytes, but its max_length is 256.*max_length=\{'mission': 257\}"):
        encode(spaces.Dict(mission=Phrases(dtype)), {"mission": "a" * 257})


@settings(max_examples=settings().max_examples // 2)
@given(trees(varying | st.just(spaces.Discrete(2))), st.integers(0, 99))
def test_a_batch_of_varying_size_encodes_as_its_rows_do(space, seed):
    space = spaces.Dict(part=space, flag=box())
    codec, reader, rng = ObservationCodec(space, 3), Reader(space), np.random.default_rng(seed)
    assert ObservationCodec(space, max_lengths(space, codec.space)).space == codec.space
    rows = [sample_within(space, rng) for _ in range(2)]
    values, batch_shape = reader.read_one_or_batch(rows)
    assert batch_shape == (2,)
    for index, row in enumerate(rows):
        one, batch_shape = reader.read_one_or_batch(row)
        encoded = codec.encode(one)
        assert batch_shape == () and codec.space.contains(encoded)
        for key, array in codec.encode(values).items():
            assert_identical(array[index], encoded[key])


@pytest.mark.parametrize(
    ("space", "value", "batch_shape"),
    [
        (spaces.Sequence(box(1)), (), ()),
        (spaces.Sequence(box(1)), ([0], [1]), ()),
        (spaces.Sequence(box(1)), [([0],), ([1],)], (2,)),
        (spaces.Sequence(box(1)), [(), ([1],)], (2,)),
        (spaces.Sequence(box(1), stack=True), np.zeros((3, 1)), ()),
        (spaces.Sequence(box(1), stack=True), np.zeros((2, 3, 1)), (2,)),
        (spaces.Text(2), "ab", ()),
        (spaces.Text(2), np.array(["a", "b"]), (2,)),
        (spaces.Dict(a=spaces.Text(2), b=spaces.Sequence(box(1))), {"a": ("x", "y"), "b": ((), ())}, (2,)),
        (spaces.Dict(a=box(1), b=spaces.Discrete(2), c=spaces.Text(2)), {"a": 0.5, "b": [1], "c": "x"}, ()),
        (ROADS, [GraphInstance(TWO_NODES, None, None)] * 3, (3,)),
    ],
)
def test_one_value_is_told_from_a_batch(space, value, batch_shape):
    assert Reader(space).read_one_or_batch(value)[1] == batch_shape


def test_items_may_come_stacked_or_one_by_one():
    stacked = spaces.Sequence(ORDERS.feature_space, stack=True)
    expected = encode(ORDERS, (ORDER, ORDER))
    assert encode(stacked, {"kind": [2, 2], "price": [[7], [7]]}) == encode(stacked, [ORDER, ORDER]) == expected
    assert encode(stacked, {"kind": [], "price": []}) == encode(stacked, ()) == encode(ORDERS, [])


@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize("items", [deque([0, 1]), range(2), th.arange(2)])
def test_items_may_come_in_any_ordered_container(items, stack):
    space = spaces.Sequence(spaces.Discrete(2), stack=stack)
    assert encode(space, items) == encode(space, [0, 1])
    with pytest.raises(InvalidValue, match="is a Sequence"):
        encode(space, set(items))


def test_a_graph_may_hold_tensors():
    graph = GraphInstance(TWO_NODES, [1], [[1, 0]])
    assert encode(ROADS, GraphInstance(*map(th.tensor, graph))) == encode(ROADS, graph)


def test_links_need_no_edge_space():
    encoded = encode(spaces.Graph(box(1), None), GraphInstance(TWO_NODES, None, [[0, 1]]), {"": 2, "edges": 1})
    assert (encoded["edges:links"], encoded["edges:mask"]) == ([[0, 1]], [[1]])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (observation([ORDER] * 3), r"\['orders'\] with 3 items, but its max_length is 2.*\{'depot/orders': 3\}"),
        (observation([ORDER, {**ORDER, "kind": 0}]), r"observation\['depot'\]\['orders'\]\[1\]\['kind'\] with 0"),
        (observation([{**ORDER, "price": [np.nan]}]), r"NaN.*\['orders'\]\.feature_space\['price'\]"),
        (observation(None), r"None as observation\['depot'\]\['orders'\].*Return a tuple of items"),
        (observation(roads=([[0]] * 3, None, None)), r"\['roads'\] with 3 nodes, but its max_length is 2"),
        (observation(roads=(TWO_NODES, [0] * 5, [[0, 1]] * 5)), r"5 edges.*is 4.*\{'roads/edges': 5\}"),
        (observation(roads=(TWO_NODES, [0], [[0, 2]])), "edge_links, but that graph has 2 nodes"),
        (observation(roads=(TWO_NODES, [0], [[0, 0.5]])), "edge_links, but that graph has 2 nodes"),
        (observation(roads=(TWO_NODES, None, [[0, 1]])), "0 edges and 1 edge_links"),
        (observation(note="abca"), r"\['note'\] with 4 characters.*max_length=3"),
        (observation(note="a b"), "the characters ' ', but the charset"),
        (observation(note=3), "Return a str"),
    ],
)
def test_a_value_that_does_not_fit_is_named(value, message):
    with pytest.raises(InvalidValue, match=message):
        encode(SPACE, value)


def test_spaces_are_compared_part_by_part():
    def space(n_kinds):
        return spaces.Sequence(spaces.Dict(kind=spaces.Discrete(n_kinds), label=Phrases()))

    assert first_difference("space", space(2), space(2)) is None
    assert first_difference("space", space(2), space(3)).startswith("space.feature_space['kind'] is Discrete(3)")


def test_bounds():
    with pytest.raises(InvalidValue, match=r"AdaptEnv\(env, max_length=3\)"):
        encode(ORDERS, [ORDER] * 3)
    with pytest.raises(UnsupportedSpaceError, match=r"AdaptEnv\(env, max_length=12\).*'depot/orders': 12, 'roads': 12"):
        ObservationCodec(SPACE)
    with pytest.raises(
        InputError, match=r"\['orders'\], but the parts .* are \['depot/orders', 'roads', 'roads/edges'"
    ):
        ObservationCodec(SPACE, {"orders": 2, "roads": 2})
    for bad in 0, 1.5, True, {"roads": -1}:
        with pytest.raises(InputError, match="a whole number of 1 or more"):
            ObservationCodec(SPACE, bad)
    assert ObservationCodec(SPACE, {("depot", "orders"): 2, "roads": 2}).space == ObservationCodec(SPACE, 2).space
