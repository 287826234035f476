"""OneOf actions."""

import numpy as np
import pytest
from gymnasium import spaces
from helpers import boxes, discretes, sample_within, trees
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_shapefix import UnsupportedSpaceError
from sb3_shapefix.repros.toys import box
from sb3_shapefix.spaces.actions import ActionCodec, ActionKind
from sb3_shapefix.spaces.tree import ONE_OF

pytestmark = pytest.mark.skipif(not ONE_OF, reason="needs Gymnasium 1.0")


def one_ofs(branch):
    return st.lists(branch, min_size=1, max_size=3).map(ONE_OF)


def test_the_columns_by_hand():
    inner = ONE_OF([spaces.Tuple([]), spaces.Discrete(3, start=1)])
    space = spaces.Dict(fire=spaces.Discrete(2), move=ONE_OF([box(2, low=0, high=10), inner]))
    codec = ActionCodec(space, ActionKind.CHOICES, "MaskablePPO")
    # Two continuous columns, then fire, the outer selector, the inner selector, and the inner Discrete.
    assert codec.space.nvec.tolist() == [2, 2, 2, 3]
    assert codec.space.conditions == (((3, 0),), ((3, 0),), (), (), ((3, 1),), ((3, 1), (4, 1)))
    walk, jump, rest = codec.decode(np.float32([[-1, 0, 1, 0, 1, 2], [0, 0, 0, 1, 1, 2], [0, 0, 0, 1, 0, 2]]), 3)
    assert (walk["fire"], walk["move"][0], walk["move"][1].tolist()) == (1, 0, [0, 5])
    assert (jump["move"], rest["move"]) == ((1, (1, 3)), (1, (0, ())))
    mask = {"fire": [1, 0], "move": ([0, 1], (None, ([1, 1], (None, [0, 0, 1]))))}
    assert codec.masks.read(mask).tolist() == [[1, 0, 0, 1, 1, 1, 0, 0, 1]]


@settings(max_examples=settings().max_examples // 2)
@given(trees(one_ofs(trees(boxes() | discretes) | one_ofs(discretes))), st.integers(0, 99))
def test_one_of_actions_are_encoded_and_decoded(space, seed):
    codec, rng = ActionCodec(space, ActionKind.ANY, "PPO"), np.random.default_rng(seed)
    actions = [sample_within(space, rng) for _ in range(3)]
    encoded, batch_shape = codec.encode(actions)
    assert batch_shape == (3,) and len(codec.space.conditions) == encoded.shape[1]
    for action, row, decoded in zip(actions, encoded, codec.decode(encoded, 3), strict=True):
        assert space.contains(decoded)
        np.testing.assert_array_equal(codec.encode(action)[0], row)
        np.testing.assert_allclose(spaces.flatten(space, decoded), spaces.flatten(space, action), atol=1e-5)


@pytest.mark.parametrize("kind", [ActionKind.CONTINUOUS, ActionKind.ONE_CHOICE])
def test_off_policy_algorithms_refuse_it(kind):
    with pytest.raises(UnsupportedSpaceError, match=r"action_space is a OneOf\. Use one of PPO"):
        ActionCodec(ONE_OF([box(1), box(2)]), kind, "X")
