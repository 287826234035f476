import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

from sb3_shapefix.repros import toys
from sb3_shapefix.repros.scenario import OURS
from sb3_shapefix.repros.toys import box
from sb3_shapefix.spaces.tree import Assembler

ANY = ["PPO", "RecurrentPPO", "A2C", "TRPO"]
CONTINUOUS = ["SAC", "TD3", "DDPG", "TQC"]
DISCRETE = ["DQN", "QRDQN", "MaskablePPO"]
ALL = ANY + CONTINUOUS + DISCRETE


class Toy(toys.Toy):
    """Has a mask that allows everything, so that MaskablePPO takes it too."""

    def action_masks(self):
        return all_allowed(self.action_space)


def all_allowed(space):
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
    return box(2) if name in CONTINUOUS else spaces.Discrete(3)


def assemble(space, values):
    return Assembler(space)(values)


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
