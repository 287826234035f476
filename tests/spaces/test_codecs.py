"""Space trees and the two codecs."""

import pickle

import numpy as np
import pytest
from gymnasium import spaces
from helpers import assemble, assert_identical, boxes, discretes, trees
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from sb3_shapefix import UnsupportedSpaceError
from sb3_shapefix.repros.toys import box
from sb3_shapefix.spaces.actions import ActionCodec, ActionKind, MixedBox, why_unsupported
from sb3_shapefix.spaces.masks import MaskReader
from sb3_shapefix.spaces.observations import ObservationCodec
from sb3_shapefix.spaces.reader import Reader
from sb3_shapefix.spaces.tree import leaves, pick
from sb3_shapefix.spaces.values import InvalidValue

any_tree = trees(boxes() | discretes)
seeds = st.integers(0, 999)


def sample(space, seed):
    for index, leaf in enumerate(leaves(space)):
        leaf.space.seed(seed + index)
    return assemble(space, [leaf.space.sample() for leaf in leaves(space)])


@given(any_tree, seeds)
def test_encoding_loses_nothing(space, seed):
    codec, observation = ObservationCodec(space), sample(space, seed)
    encoded = codec.encode(Reader(space).read(observation))
    assert codec.space.contains(encoded)
    arrays = [encoded if key is None else encoded[key] for key in codec.keys]
    decoded = assemble(space, [codec.decode_leaf(index, array) for index, array in enumerate(arrays)])
    assert space.contains(decoded)
    for path, _ in codec.leaves:
        np.testing.assert_array_equal(pick(decoded, path), pick(observation, path))


@given(any_tree, seeds)
def test_a_batch_encodes_as_its_rows_do(space, seed):
    codec, reader = ObservationCodec(space), Reader(space)
    assume(not codec.identity)
    rows = [reader.read(sample(space, seed + row)) for row in range(3)]
    batch = codec.encode([np.stack(column) for column in zip(*rows, strict=True)])
    for key in codec.keys:
        np.testing.assert_array_equal(batch[key], [codec.encode(row)[key] for row in rows])


@given(any_tree)
def test_encoded_keys_are_distinct_and_never_the_native_ones(space):
    codec = ObservationCodec(space)
    assume(not codec.identity)
    assert len(set(codec.keys)) == len(codec.leaves)
    assert not (isinstance(space, spaces.Dict) and set(codec.keys) == set(space.keys()))
    assert ObservationCodec(codec.space).identity


each_kind = pytest.mark.parametrize(
    ("kind", "strategy"),
    [
        (ActionKind.ANY, any_tree),
        (ActionKind.CONTINUOUS, trees(boxes())),
        (ActionKind.CHOICES, trees(discretes)),
        (ActionKind.ONE_CHOICE, trees(discretes)),
    ],
)


@pytest.mark.filterwarnings("ignore:.*Casting input x")
@each_kind
@given(data=st.data(), seed=seeds)
def test_decoded_actions_are_members(kind, strategy, data, seed):
    space = data.draw(strategy)
    assume(why_unsupported(space, kind) is None)
    codec = ActionCodec(space, kind, "X")
    codec.space.seed(seed)
    actions = [codec.space.sample() for _ in range(3)]
    if isinstance(codec.space, spaces.Box):
        actions += [codec.space.low, codec.space.high]
    for action in codec.decode(np.array(actions), len(actions)):
        assert space.contains(action)


def test_every_combination_has_one_index():
    space = spaces.Dict(a=spaces.Discrete(3, start=-1), b=spaces.MultiDiscrete([[2], [4]]), c=spaces.MultiBinary(1))
    codec = ActionCodec(space, ActionKind.ONE_CHOICE, "DQN")
    assert codec.space == spaces.Discrete(48)
    assert len({repr(action) for action in codec.decode(np.arange(48), 48)}) == 48


def test_mixed_layout_by_hand():
    space = spaces.Tuple([spaces.Discrete(3, start=5), box(2, low=10, high=20), box(low=0, high=3, dtype=np.int8)])
    codec = ActionCodec(space, ActionKind.ANY, "PPO")
    assert isinstance(codec.space, MixedBox)
    gear, pedals, notch = codec.decode(np.float32([[-1, 0.5, 0.1, 2]]), 1)[0]
    assert (gear, pedals.tolist(), notch.tolist()) == (7, [10, 17.5], 2)


def test_integers_get_equal_shares():
    codec = ActionCodec(box(1, low=-2, high=2, dtype=np.int64), ActionKind.CONTINUOUS, "SAC")
    _, counts = np.unique(codec.decode(np.linspace(-0.999, 0.999, 1000), 1000), return_counts=True)
    assert counts.tolist() == [200] * 5


def test_unbounded_actions_are_not_scaled():
    codec = ActionCodec(spaces.Box(np.float32([-np.inf, 0]), np.float32([np.inf, 10])), ActionKind.ANY, "PPO")
    assert codec.decode(np.float32([[123, 0]]), 1).tolist() == [[123, 5]]


def test_key_order_does_not_matter():
    parts = [("b", spaces.Discrete(2)), ("a", spaces.Discrete(5))]
    one, other = (ActionCodec(spaces.Dict(order), ActionKind.ANY, "PPO") for order in (parts, parts[::-1]))
    assert one.decode(np.array([[4, 1]]), 1)[0] == other.decode(np.array([[4, 1]]), 1)[0] == {"a": 4, "b": 1}


def test_limits():
    deep = wide = spaces.Discrete(2)
    for _ in range(33):
        deep = spaces.Tuple([deep])
    for _ in range(30):
        wide = spaces.Tuple([wide, wide])  # a billion leaves, which must not be listed
    for space in deep, wide:
        with pytest.raises(UnsupportedSpaceError, match="32 levels deep or has over 10,000 parts"):
            leaves(space)
    with pytest.raises(UnsupportedSpaceError, match=r"over 100,000.*MaskablePPO"):
        ActionCodec(spaces.MultiBinary(200), ActionKind.ONE_CHOICE, "DQN")
    with pytest.raises(UnsupportedSpaceError, match="holds no values"):
        leaves(spaces.Dict())


@pytest.mark.parametrize(
    "make",
    [
        lambda: ObservationCodec(spaces.Tuple([spaces.Discrete(10**9), spaces.Discrete(2)])),
        lambda: ObservationCodec(spaces.MultiDiscrete([2**62] * 4, start=[1] * 4)),
        lambda: ObservationCodec(spaces.Sequence(box(10**4)), 10**6),
        lambda: ObservationCodec(spaces.Graph(box(1), None), 10**5),
        lambda: ObservationCodec(spaces.Text(10**10)),
        lambda: ActionCodec(spaces.Tuple([spaces.Discrete(10**9)] * 2), ActionKind.ANY, "PPO"),
    ],
)
def test_the_encoded_size_is_limited(make):
    with pytest.raises(UnsupportedSpaceError, match=r"limit on the encoded size of an \w+ is 10,000,000"):
        make()


def test_all_unsupported_parts_are_named():
    odd = spaces.Space()
    space = spaces.Dict(a=odd, b=spaces.Tuple([box(1), odd]), c=spaces.Sequence(spaces.Dict(d=odd)))
    with pytest.raises(UnsupportedSpaceError, match=r"ObservationWrapper that sets self\.observation_space") as caught:
        leaves(space)
    for path in "['a']", "['b'][1]", "['c'].feature_space['d']":
        assert f"observation_space{path} is a Space" in str(caught.value)


TUPLE = spaces.Tuple([spaces.Discrete(2), spaces.MultiDiscrete([1, 2])])
DICT = spaces.Dict([("a", spaces.Discrete(2)), ("z", spaces.MultiDiscrete([1, 2]))])
UNSORTED = spaces.Dict([("z", DICT["z"]), ("a", DICT["a"])])
FLAT = [True, False, True, False, True]


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (TUPLE, FLAT),
        (TUPLE, tuple(FLAT)),
        (TUPLE, np.array([FLAT])),
        (TUPLE, ([1, 0], [1, 0, 1])),
        (TUPLE, [[1, 0], ([1], [0, 1])]),
        (DICT, FLAT),
        (UNSORTED, {"z": (np.int8([1]), np.int8([0, 1])), "a": [1, 0]}),
    ],
)
def test_mask_forms(space, mask):
    assert MaskReader(space).read(mask).tolist() == [FLAT]
    assert MaskReader(space).read([mask, mask], 2).tolist() == [FLAT, FLAT]


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([1, 0], "2 flags, but action_space needs 5"),
        ({"a": [1, 0]}, r"nothing for action_space\['z'\]"),
        ({"a": [1, 0, 1], "z": [0, 1]}, r"3 flags, but action_space\['a'\] needs 2"),
        (None, "None in an action mask"),
        ([0, -np.inf, 0, 0, 0], "a mask holds True and False"),
        ({"a": [1, 0], "z": ([1, 0], [1])}, r"rows of \[2, 1\] flags, but action_space\['z'\] has \[1, 2\]"),
    ],
)
def test_bad_masks(mask, message):
    with pytest.raises(InvalidValue, match=message):
        MaskReader(DICT).read(mask)


@pytest.mark.parametrize("space", [UNSORTED, spaces.Tuple([spaces.Dict(outer=UNSORTED), box(1)])])
@pytest.mark.parametrize("form", [list, tuple, np.array, lambda flags: np.array([flags])])
def test_a_flat_mask_for_unsorted_keys_is_refused(space, form):
    with pytest.raises(InvalidValue, match=r"not in sorted order.*\{'z': \[3 flags\], 'a': \[2 flags\]\}"):
        MaskReader(space).read(form(FLAT))


def test_a_mask_that_was_made_flat_here_is_read_again():
    reader = MaskReader(UNSORTED)
    flat = pickle.loads(pickle.dumps(reader.read({"z": [1, 0, 1], "a": [1, 0]})[0]))
    assert reader.read(flat).tolist() == [FLAT]
    assert reader.read(np.stack([flat, flat]), 2).tolist() == reader.read([flat, flat], 2).tolist() == [FLAT, FLAT]


def test_only_the_order_of_discrete_parts_matters():
    assert MaskReader(spaces.Dict([("z", box(1)), ("a", spaces.Discrete(5))])).read(FLAT).tolist() == [FLAT]


def test_a_transposed_batch_of_masks():
    with pytest.raises(InvalidValue, match="one row for each"):
        MaskReader(spaces.Discrete(3)).read(np.ones((3, 2), bool), 2)


def test_integer_keys_sort_as_numbers():
    space = spaces.Dict([(key, spaces.Discrete(2)) for key in (10, "a", 2)])
    assert [leaf.path for leaf in leaves(space)] == [(2,), (10,), ("a",)]


@each_kind
@settings(max_examples=40)
@given(data=st.data(), seed=seeds)
def test_encoding_an_action_is_the_inverse_of_decoding(kind, strategy, data, seed):
    space = data.draw(strategy)
    assume(why_unsupported(space, kind) is None)
    codec, actions = ActionCodec(space, kind, "X"), [sample(space, seed + row) for row in range(4)]
    encoded, batch_shape = codec.encode(actions)
    assert batch_shape == (4,) and all(codec.space.contains(row) for row in encoded)
    assert_identical(codec.encode(actions[0])[0], encoded[0])
    for decoded, action in zip(codec.decode(encoded, 4), actions, strict=True):
        for path, _ in leaves(space):
            np.testing.assert_allclose(np.float64(pick(decoded, path)), pick(action, path), atol=1e-5)


def test_an_action_outside_its_space_is_not_encoded():
    codec = ActionCodec(spaces.Dict(gear=spaces.Discrete(3, start=5)), ActionKind.ANY, "PPO")
    with pytest.raises(InvalidValue, match=r"action\['gear'\] with 0, but action_space\['gear'\] allows 5 to 7"):
        codec.encode({"gear": 0})


MIXED = spaces.Tuple([spaces.Discrete(2), box(1), spaces.Dict(a=box(2), b=spaces.Discrete(3))])


@pytest.mark.parametrize("mask", [FLAT, ([1, 0], {"b": [1, 0, 1]}), ([1, 0], None, {"a": None, "b": [1, 0, 1]})])
def test_a_mask_covers_the_discrete_parts_of_a_mixed_action(mask):
    assert ActionCodec(MIXED, ActionKind.CHOICES, "MaskablePPO").masks.read(mask).tolist() == [FLAT]


def test_a_box_has_no_mask():
    with pytest.raises(InvalidValue, match=r"flags for action_space\[2\]\['a'\], which is continuous"):
        MaskReader(MIXED).read(([1, 0], {"a": [1, 0], "b": [1, 0, 1]}))
