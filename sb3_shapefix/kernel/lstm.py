"""An LSTM in NumPy, one step at a time."""

from functools import lru_cache

import numpy as np

from sb3_shapefix.kernel.dense import ONE, Weight
from sb3_shapefix.kernel.products import matmul
from sb3_shapefix.networks.inputs import State
from sb3_shapefix.type_aliases import LstmState


@lru_cache(maxsize=64)
def _scale_and_shift(n_rows: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """sigmoid(x) = tanh(x / 2) / 2 + 1 / 2, so one tanh serves all four gates."""
    scale = np.tile(np.array([0.5, 0.5, 1, 0.5], np.float32).repeat(size), (n_rows, 1))
    return scale, 1 - scale


class LstmLayer:
    """One layer of an ``nn.LSTM``. Its gates are in torch's order: input, forget, candidate, output."""

    def __init__(self, weight_ih: Weight, weight_hh: Weight, bias_ih: Weight, bias_hh: Weight) -> None:
        self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh = weight_ih, weight_hh, bias_ih, bias_hh
        self.size = weight_hh.data.shape[1]

    def split(self, gates: np.ndarray) -> np.ndarray:
        """``(n_rows, 4 * size) -> (4, n_rows, size)``, as a view."""
        return gates.reshape(-1, 4, self.size).swapaxes(0, 1)

    def advance(
        self, gates: np.ndarray, cell: np.ndarray, new_hidden: np.ndarray, new_cell: np.ndarray, squashed: np.ndarray
    ) -> None:
        """Activate ``gates`` in place, and fill in the new state and the tanh of the new cell."""
        # On a few rows, NumPy takes longer to broadcast, or to step over gaps, than to multiply.
        few = len(gates) <= 32
        scale, shift = _scale_and_shift(len(gates) if few else 1, self.size)
        gates *= scale
        np.tanh(gates, gates)
        gates *= scale
        gates += shift
        parts = self.split(gates).copy() if few else self.split(gates)
        enter, forget, candidate, output = parts[0], parts[1], parts[2], parts[3]
        np.multiply(forget, cell, new_cell)
        new_cell += np.multiply(enter, candidate, squashed)
        np.multiply(output, np.tanh(new_cell, squashed), new_hidden)


#: An ``nn.LSTM`` with biases, in one direction, without dropout or projections
Lstm = list[LstmLayer]


def step(lstm: Lstm, x: np.ndarray, state: LstmState) -> LstmState:
    """Advance every sequence by one row of ``x``. The output is the last layer's new hidden state."""
    hidden, cell = np.empty(state[0].shape, np.float32), np.empty(state[0].shape, np.float32)
    for depth, layer in enumerate(lstm):
        gates = matmul(x, layer.weight_ih.data.T)
        gates += layer.bias_ih.data + layer.bias_hh.data
        gates += matmul(state[0][depth], layer.weight_hh.data.T)
        x = hidden[depth]
        layer.advance(gates, state[1][depth], x, cell[depth], x)
    return hidden, cell


def restart(state: State, episode_starts: np.ndarray | None) -> LstmState:
    """``state`` as arrays, zeroed for the sequences that start an episode."""
    hidden, cell = state
    if not (isinstance(hidden, np.ndarray) and isinstance(cell, np.ndarray)):
        hidden, cell = hidden.numpy(), cell.numpy()  # type: ignore[union-attr]
    if episode_starts is None or not np.count_nonzero(episode_starts):
        return hidden, cell
    keep = np.subtract(ONE, episode_starts, dtype=np.float32)[:, None]
    return hidden * keep, cell * keep
