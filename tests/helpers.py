import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from hypothesis import strategies as st

from sb3_shapefix.repros import toys
from sb3_shapefix.repros.scenario import OURS
from sb3_shapefix.repros.toys import box
from sb3_shapefix.spaces.tree import ONE_OF, Assembler

ANY = ["PPO", "RecurrentPPO", "A2C", "TRPO"]
CONTINUOUS = ["SAC", "TD3", "DDPG", "TQC"]
DISCRETE = ["DQN", "QRDQN", "MaskablePPO"]
ALL = ANY + CONTINUOUS + DISCRETE


class Toy(toys.Toy):
    """Has a mask that allows everything, so that MaskablePPO takes it too."""

    def action_masks(self):
        return all_allowed(self.action_space)


def all_allowed(space):
    if isinstance(space, spaces.Box):
        return None
    if isinstance(space, ONE_OF):
        return np.ones(len(space.spaces), bool), tuple(map(all_allowed, space.spaces))
    if isinstance(space, spaces.Dict):
        return {key: all_allowed(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(all_allowed, space))
    if isinstance(space, spaces.MultiBinary):
        return np.ones((*space.shape, 2), bool)
    return np.ones(np.sum(space.n if isinstance(space, spaces.Discrete) else space.nvec), bool)


def small(name, env, policy="Mlp", library=OURS, **settings):
    return toys.small(library, name, env, policy, **settings)


def plain_actions(name):
    return box(2) if name in (*CONTINUOUS, "CrossQ") else spaces.Discrete(3)


def assemble(space, values):
    return Assembler(space)(values)


def assert_identical(first, second):
    np.testing.assert_array_equal(first, second)
    assert (first.shape, first.dtype) == (second.shape, second.dtype)


def weights(model):
    return model.policy.parameters_to_vector()


shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)


@st.composite
def boxes(draw):
    dtype = draw(st.sampled_from([np.float16, np.float32, np.float64, np.uint8, np.int16, np.int64, np.bool_]))
    low = draw(st.integers(0 if dtype is np.uint8 else -50, 50))
    high = low + draw(st.integers(0, 50))
    if np.dtype(dtype).kind == "f":
        low, high = dtype(low / 7), dtype(high / 7)
    shape = draw(shapes)
    if dtype is np.bool_:
        low, high = 0, 1
    return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, dtype)


@st.composite
def multi_discretes(draw):
    shape = draw(shapes.filter(len))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    dtype = draw(st.sampled_from([np.int8, np.int32, np.int64]))
    return spaces.MultiDiscrete(
        rng.integers(1, 5, shape), dtype, start=rng.integers(-3, 4, shape) * draw(st.booleans())
    )


discretes = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 6), start=st.integers(-5, 5)),
    multi_discretes(),
    st.builds(spaces.MultiBinary, st.integers(1, 3) | shapes.filter(len)),
)
keys = st.sampled_from(["a", "b", "a/b", "a.b", "a%2Eb", "values", "", "0", "#0", 0, 1, "a:onehot", ":onehot", None])


def trees(leaf):
    def branch(child):
        as_dict = st.dictionaries(keys, child, min_size=1, max_size=3).map(lambda d: spaces.Dict(list(d.items())))
        return as_dict | st.lists(child, min_size=1, max_size=3).map(spaces.Tuple)

    return st.recursive(leaf, branch, max_leaves=6)


class Phrases(spaces.Space):
    """A custom space of strings, as MiniGrid's mission is."""

    def __init__(self, dtype=str):
        super().__init__(dtype=dtype)

    def sample(self, mask=None):
        return ["", "go left", "öffne die Tür"][self.np_random.integers(3)]


def containers(item):
    """Sequences, Graphs and OneOfs of ``item``. Stacked items and nodes are of fixed size, as Gymnasium 0.29 needs."""
    fixed = boxes() | st.builds(spaces.Discrete, st.integers(1, 6))
    kinds = [
        st.builds(spaces.Sequence, item),
        st.builds(spaces.Sequence, trees(boxes() | discretes), stack=st.just(True)),
        st.builds(spaces.Graph, fixed, st.none() | fixed),
    ]
    return st.one_of(kinds + [st.lists(item, min_size=1, max_size=3).map(ONE_OF)] * bool(ONE_OF))


strings = st.builds(spaces.Text, st.integers(1, 9), min_length=st.just(0), charset=st.just("ab é")) | st.builds(Phrases)
varying = strings | containers(boxes() | discretes | strings | containers(trees(boxes() | discretes)))


def sample_within(space, rng, max_length=3):
    """A member of ``space`` whose lists and graphs have 0 to ``max_length`` items."""

    def stacked(item, length):
        rows = [sample_within(item, rng, max_length) for _ in range(length)]
        return concatenate(item, rows, create_empty_array(item, length)) if rows else create_empty_array(item, 0)

    length = rng.integers(max_length + 1)
    if isinstance(space, spaces.Dict):
        return {key: sample_within(part, rng, max_length) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(sample_within(part, rng, max_length) for part in space)
    if isinstance(space, ONE_OF):
        branch = rng.integers(len(space.spaces))
        return branch, sample_within(space.spaces[branch], rng, max_length)
    if isinstance(space, spaces.Sequence) and space.stack:
        return stacked(space.feature_space, length)
    if isinstance(space, spaces.Sequence):
        return tuple(sample_within(space.feature_space, rng, max_length) for _ in range(length))
    if isinstance(space, spaces.Graph):
        n_edges = 0 if space.edge_space is None else rng.integers(length**2 + 1)
        edges = (
            (stacked(space.edge_space, n_edges), rng.integers(length, size=(n_edges, 2))) if n_edges else (None, None)
        )
        return spaces.GraphInstance(stacked(space.node_space, length), *edges)
    space.seed(int(rng.integers(2**31)))
    return space.sample()


def varying_env(space, action_space=None, max_length=3, seed=0):
    """Shows random members of ``space``. It still needs an AdaptEnv if that has a Sequence or a Graph."""
    rng = np.random.default_rng(seed)
    return Toy(space, action_space, observe=lambda step: sample_within(space, rng, max_length))
