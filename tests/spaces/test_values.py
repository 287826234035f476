"""The checking code: what is repaired, and what is refused."""

from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from gymnasium import spaces
from helpers import assemble, boxes, discretes, trees
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_shapefix.repros.toys import box
from sb3_shapefix.spaces.reader import Reader
from sb3_shapefix.spaces.tree import leaves, path_name, pick
from sb3_shapefix.spaces.values import InvalidValue, is_reset_pair


def spoil(value, number):
    spoilt = np.array(value, np.float64)
    spoilt.flat[-1] = number
    return spoilt


# These must be read as the value that they were made from.
HARMLESS = {
    "flat": np.ravel,
    "list": lambda value: np.asarray(value).tolist(),
    "float64": lambda value: np.asarray(value, np.float64),
    "objects": lambda value: np.asarray(value).astype(object),
    "decimals": lambda value: np.vectorize(lambda number: Decimal(float(number)), [object])(value),
    "fractions": lambda value: np.vectorize(lambda number: Fraction(float(number)), [object])(value),
    "numerals": lambda value: np.asarray(value, np.float64).astype(str),
    "real complex": lambda value: np.asarray(value) + 0j,
    "extra axis": lambda value: np.asarray(value)[None],
}
# These can never be read.
FATAL = {
    "nan": lambda value: spoil(value, np.nan),
    "inf": lambda value: spoil(value, -np.inf),
    "huge": lambda value: spoil(value, 1e300),
    "none": lambda value: None,
    "text": lambda value: np.full(np.shape(value), "high"),
    "complex": lambda value: np.asarray(value) + 1j,
    "longer": lambda value: np.append(value, 0),
    "twice": lambda value: np.stack([value, value]),
    "ragged": lambda value: [[0], [0, 1]],
}
# These fit some spaces, and must then come through as they are.
DOUBTFUL = {
    "fraction": lambda value: spoil(value, 0.5),
    "300": lambda value: spoil(value, 300).astype(np.int64),
    "negative": lambda value: spoil(value, -7).astype(np.int8),
    "transposed": np.transpose,
}


@settings(max_examples=400)
@given(trees(boxes() | discretes), st.sampled_from([*HARMLESS, *FATAL, *DOUBTFUL]), st.integers(0, 99))
def test_a_corrupted_leaf_is_read_correctly_or_refused_with_its_path(space, how, seed):
    parts = leaves(space)
    for index, part in enumerate(parts):
        part.space.seed(seed + index)
    values = [part.space.sample() for part in parts]
    index = seed % len(parts)
    original, (path, leaf) = values[index], parts[index]
    values[index] = given_value = {**HARMLESS, **FATAL, **DOUBTFUL}[how](original)
    try:
        read = Reader(space).read(assemble(space, values))[index]
    except InvalidValue as invalid:
        assert how not in HARMLESS
        assert path_name("observation", path) in str(invalid)
        return
    assert how not in FATAL
    assert (read.shape, read.dtype) == (leaf.shape, leaf.dtype)
    assert isinstance(leaf, spaces.Box) or leaf.contains(read)
    if how in HARMLESS:
        np.testing.assert_array_equal(read, original)
    else:
        np.testing.assert_array_equal(np.squeeze(read), np.squeeze(given_value))


@given(trees(discretes).filter(lambda space: isinstance(space, spaces.Dict | spaces.Tuple)), st.integers(0, 99))
def test_a_missing_part_is_refused_with_its_path(space, seed):
    parts = leaves(space)
    *parent, key = parts[seed % len(parts)].path

    def without(value, path):
        items = dict(value) if isinstance(value, dict) else dict(enumerate(value))
        if path:
            items[path[0]] = without(items[path[0]], path[1:])
        else:
            del items[key]
        return items if isinstance(value, dict) else tuple(items.values())

    with pytest.raises(InvalidValue) as caught:
        Reader(space).read(without(assemble(space, [part.space.sample() for part in parts]), parent))
    assert path_name("observation_space", parent) in str(caught.value)


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (box(3, 5), 1.0, r"shape \(\), but observation_space has shape \(3, 5\). Return 15 values"),
        (box(3, 5), np.ones((5, 3)), "Put its axes in that order"),
        (box(2, 3), np.ones((3, 1, 2)), "Put its axes in that order"),
        (spaces.Discrete(3, start=1), 0, "with 0, but observation_space allows 1 to 3"),
        (spaces.Discrete(3), 1.5, "cannot hold that"),
        (spaces.MultiDiscrete([2, 5]), [1, 5], r"5 at index \[1\], but observation_space allows 0 to 4"),
        (spaces.MultiBinary(2), [1, -1], "allows 0 to 1"),
        (box(1, dtype=np.float16), [1e5], "finite numbers up to 6.55e"),
        (box(100), spoil(np.zeros(100), np.nan), r"NaN at index \[99\]"),
    ],
)
def test_refusals(space, value, message):
    with pytest.raises(InvalidValue, match=message):
        Reader(space).read(value)


def test_values_outside_a_box_and_extra_keys_are_accepted():
    assert Reader(spaces.Dict(a=box(2))).read({"a": [5, 3e38], "debug": "text"})[0].tolist() == [5, np.float32(3e38)]


def test_a_tuple_observation_is_not_a_reset_pair():
    inner = spaces.Tuple([spaces.Discrete(2), spaces.Dict(a=box(1))])
    for space in inner, spaces.Tuple([inner, spaces.Dict(a=box(1))]):
        observation = space.sample()
        assert not is_reset_pair(observation, space)
        assert is_reset_pair((observation, {"a": pick(observation, (1, "a"))}), space)


@pytest.mark.parametrize(
    ("space", "observation"),
    [
        (spaces.Tuple([box(1), spaces.Text(3)]), (np.zeros(1), "abc")),
        (spaces.Sequence(spaces.Dict(a=box(1))), ({"a": [0]}, {"a": [1]})),
        (spaces.Sequence(spaces.Text(3)), ("a", "b")),
        (spaces.Tuple([box(1), spaces.Sequence(spaces.Dict(a=box()), stack=True)]), (np.zeros(1), {"a": [0]})),
    ],
)
def test_a_pair_of_varying_size_is_not_a_reset_pair(space, observation):
    assert not is_reset_pair(observation, space)
    assert is_reset_pair((observation, {}), space)
