"""An LSTM in NumPy, forward and back, over sequences of unequal length and without padding."""

from collections.abc import Callable, Sequence

import numpy as np
import torch as th

from sb3_shapefix.kernel.dense import ONE, Weight
from sb3_shapefix.kernel.products import matmul, sum_rows
from sb3_shapefix.networks.inputs import State
from sb3_shapefix.type_aliases import LstmState

# Beyond this many multiply-adds NumPy's BLAS starts threads of its own, so torch takes over.
_NUMPY_LIMIT = 400_000


def _interleaved(matrices: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Make a function from ``(n_rows * n_matrices, width)`` that multiplies row ``i`` by matrix ``i % n_matrices``."""
    tensor, shape = th.from_numpy(matrices), (-1, *matrices.shape[:2])
    most_rows = len(matrices) * _NUMPY_LIMIT / matrices[0].size

    def multiply(rows: np.ndarray) -> np.ndarray:
        left = rows.reshape(shape).swapaxes(0, 1)
        product = left @ matrices if len(rows) < most_rows else th.bmm(th.from_numpy(left), tensor).numpy()
        return product.swapaxes(0, 1).reshape(len(rows), -1)

    return multiply


class Packing:
    """
    Sorts rows by time step, longest sequence first, so that the sequences still running at a step are one slice.

    Arrays of states have one row per sequence for the initial states, then one per packed row.

    :param lengths: The lengths of sequences that lie end to end
    """

    def __init__(self, lengths: np.ndarray) -> None:
        self.n_sequences = n_sequences = len(lengths)
        self.sequences = np.argsort(-lengths, kind="stable")
        running = np.arange(lengths.max())[:, None] < lengths[self.sequences]  # (n_steps, n_sequences)
        step, rank = running.nonzero()
        #: The original place of each packed row, and the reverse
        self.rows = (lengths.cumsum() - lengths)[self.sequences][rank] + step
        self.inverse = self.rows.argsort()
        counts = running.sum(axis=1)
        starts = counts.cumsum() - counts
        before = np.concatenate([[0], n_sequences + starts[:-1]])
        #: The state that each packed row starts from
        self.previous = before[step] + rank
        #: For each step: its first packed row, the first state that it starts from, and its number of rows
        self.steps = list(zip(starts.tolist(), before.tolist(), counts.tolist(), strict=True))


class LstmLayer:
    """One layer of an ``nn.LSTM``. Its gates are in torch's order: input, forget, candidate, output."""

    def __init__(self, weight_ih: Weight, weight_hh: Weight, bias_ih: Weight, bias_hh: Weight) -> None:
        self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh = weight_ih, weight_hh, bias_ih, bias_hh
        self.size = size = weight_hh.data.shape[1]
        self.gates = [np.s_[:, gate * size : (gate + 1) * size] for gate in range(4)]
        # sigmoid(x) = tanh(x / 2) / 2 + 1 / 2, so one tanh serves all four gates.
        self._scale = np.array([[0.5, 0.5, 1, 0.5]], np.float32).repeat(size, axis=1)
        self._shift = 1 - self._scale

    def project(self, inputs: np.ndarray) -> np.ndarray:
        """The part of the gates that does not depend on the state: ``(n_rows, 4 * size)``."""
        gates = matmul(inputs, self.weight_ih.data.T)
        gates += self.bias_ih.data + self.bias_hh.data
        return gates

    def advance(self, gates: np.ndarray, cell: np.ndarray, new_hidden: np.ndarray, new_cell: np.ndarray) -> np.ndarray:
        """Activate ``gates`` in place, fill in the new state, and return the tanh of the new cell."""
        enter, forget, candidate, output = self.gates
        gates *= self._scale
        np.tanh(gates, gates)
        gates *= self._scale
        gates += self._shift
        np.multiply(gates[forget], cell, new_cell)
        new_cell += gates[enter] * gates[candidate]
        squashed = np.tanh(new_cell)
        np.multiply(gates[output], squashed, new_hidden)
        return squashed


#: An ``nn.LSTM`` with biases, in one direction, without dropout or projections
Lstm = list[LstmLayer]
#: Takes the gradients of the outputs, and writes those of the weights
Backward = Callable[[list[np.ndarray]], list[np.ndarray]]


def step(lstm: Lstm, x: np.ndarray, state: LstmState) -> LstmState:
    """Advance every sequence by one row of ``x``. The output is the last layer's new hidden state."""
    hidden, cell = np.empty(state[0].shape, np.float32), np.empty(state[0].shape, np.float32)
    for depth, layer in enumerate(lstm):
        gates = layer.project(x)
        gates += matmul(state[0][depth], layer.weight_hh.data.T)
        layer.advance(gates, state[1][depth], x := hidden[depth], cell[depth])
    return hidden, cell


def _unroll_layer(
    twins: Sequence[LstmLayer], inputs: list[np.ndarray], initial: list[LstmState], packing: Packing
) -> tuple[list[np.ndarray], Backward]:
    """
    Run the same layer of several LSTMs in one loop: it halves the calls, and gives two cores a matrix each.

    Their rows are interleaved in every array: row ``i`` of twin ``k`` is at ``i * len(twins) + k``.
    """
    n_twins, layer, n_rows = len(twins), twins[0], len(inputs[0])
    first = packing.n_sequences * n_twins
    steps = [
        (slice(n_twins * row, n_twins * (row + count)), slice(n_twins * state, n_twins * (state + count)))
        for row, state, count in packing.steps
    ]
    weights = np.stack([twin.weight_hh.data for twin in twins])
    gates = np.empty((n_rows * n_twins, 4 * layer.size), np.float32)
    hidden, cell = np.empty((2, first + len(gates), layer.size), np.float32)
    for k, twin in enumerate(twins):
        gates[k::n_twins] = twin.project(inputs[k])
        hidden[k:first:n_twins], cell[k:first:n_twins] = initial[k]

    new_hidden, new_cell = hidden[first:], cell[first:]
    recur = _interleaved(weights.swapaxes(1, 2))
    squashed_steps = []
    for rows, before in steps:
        current = gates[rows]
        current += recur(hidden[before])
        squashed_steps.append(layer.advance(current, cell[before], new_hidden[rows], new_cell[rows]))

    def backward(grads: list[np.ndarray]) -> list[np.ndarray]:
        enter, forget, candidate, output = (gates[gate] for gate in layer.gates)
        previous = packing.previous[:, None] * n_twins + np.arange(n_twins)
        squashed = np.concatenate(squashed_steps)
        hidden_to_cell = output - new_hidden * squashed  # output * (1 - squashed**2)

        # All that does not depend on later steps is done for every row at once: the loop only scales it.
        d_gates = ONE - gates
        d_gates *= gates
        by_gate = d_gates.reshape(-1, 4, layer.size).swapaxes(0, 1)
        by_gate[0] *= candidate
        by_gate[1] *= cell[previous.ravel()]
        np.multiply(enter, ONE - candidate * candidate, by_gate[2])
        by_gate[3] *= squashed
        via_cell, via_hidden = by_gate[:3], by_gate[3]

        d_hidden, d_cell = np.zeros((2, *hidden.shape), np.float32)
        d_new_hidden, d_new_cell = d_hidden[first:], d_cell[first:]
        for k, grad in enumerate(grads):
            d_new_hidden[k::n_twins] = grad
        recur = _interleaved(weights)
        for rows, before in reversed(steps):
            d_h, d_c, cell_gates, output_gate = (
                d_new_hidden[rows],
                d_new_cell[rows],
                via_cell[:, rows],
                via_hidden[rows],
            )
            d_c += d_h * hidden_to_cell[rows]
            cell_gates *= d_c
            output_gate *= d_h
            if rows.start:  # The initial states are data.
                np.multiply(d_c, forget[rows], d_cell[before])
                d_h = d_hidden[before]
                d_h += recur(d_gates[rows])

        own_gates = [d_gates[k::n_twins] for k in range(n_twins)]
        for k, twin in enumerate(twins):
            matmul(own_gates[k].T, inputs[k], twin.weight_ih.grad)
            matmul(own_gates[k].T, hidden[previous[:, k]], twin.weight_hh.grad)
            twin.bias_hh.grad[:] = sum_rows(own_gates[k], twin.bias_ih.grad)
        return own_gates

    return [new_hidden[k::n_twins] for k in range(n_twins)], backward


def unroll(
    lstms: list[Lstm], x: np.ndarray, states: list[LstmState], lengths: np.ndarray
) -> tuple[list[np.ndarray], Backward]:
    """
    Run LSTMs of one shape over the same sequences.

    :param x: The rows of the sequences, end to end
    :param states: The initial state of each LSTM
    :return: The outputs of each LSTM in the order of ``x``, and the way back
    """
    packing = Packing(lengths)
    flow = [x[packing.rows]] * len(lstms)
    ways_back = []
    for depth, twins in enumerate(zip(*lstms, strict=True)):
        initial = [(hidden[depth, packing.sequences], cell[depth, packing.sequences]) for hidden, cell in states]
        flow, way_back = _unroll_layer(twins, flow, initial, packing)
        ways_back.append(way_back)

    def backward(grads: list[np.ndarray]) -> list[np.ndarray]:
        grads = [grad[packing.rows] for grad in grads]
        for depth in reversed(range(len(ways_back))):
            d_gates = ways_back[depth](grads)
            if depth:
                grads = [matmul(grad, lstm[depth].weight_ih.data) for grad, lstm in zip(d_gates, lstms, strict=True)]
        return grads

    return [output[packing.inverse] for output in flow], backward


def restart(state: State, episode_starts: np.ndarray | None) -> LstmState:
    """``state`` as arrays, zeroed for the sequences that start an episode."""
    hidden, cell = (part if isinstance(part, np.ndarray) else part.numpy() for part in state)
    if episode_starts is None or not np.count_nonzero(episode_starts):
        return hidden, cell
    keep = np.subtract(ONE, episode_starts, dtype=np.float32)[:, None]
    return hidden * keep, cell * keep
