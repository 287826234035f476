"""An LSTM in NumPy, forward and back, over sequences of unequal length and without padding."""

from typing import NamedTuple

import numpy as np

from sb3_shapefix.networks.dense import ONE, Weight, matmul, sum_rows

# Hidden and cell states, each (n_layers, n_sequences, hidden_size)
State = tuple[np.ndarray, np.ndarray]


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
        #: For each step, its packed rows and the states that they start from
        self.steps = [
            (slice(start, start + count), slice(state, state + count))
            for start, state, count in zip(starts.tolist(), before.tolist(), counts.tolist(), strict=True)
        ]


class LayerTrace(NamedTuple):
    """What the backward pass needs from the forward pass of one layer."""

    inputs: np.ndarray
    gates: np.ndarray
    hidden: np.ndarray
    cell: np.ndarray


class LstmLayer:
    """One layer of an ``nn.LSTM``. Its gates are in torch's order: input, forget, candidate, output."""

    def __init__(self, weight_ih: Weight, weight_hh: Weight, bias_ih: Weight, bias_hh: Weight) -> None:
        self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh = weight_ih, weight_hh, bias_ih, bias_hh
        self.size = size = weight_hh.data.shape[1]
        self._recurrent = weight_hh.data.T
        self._gates = [np.s_[:, gate * size : (gate + 1) * size] for gate in range(4)]
        # sigmoid(x) = tanh(x / 2) / 2 + 1 / 2, so one tanh serves all four gates.
        self._scale = np.array([[0.5, 0.5, 1, 0.5]], np.float32).repeat(size, axis=1)
        self._shift = 1 - self._scale

    def project(self, inputs: np.ndarray) -> np.ndarray:
        """The part of the gates that does not depend on the state: ``(n_rows, 4 * size)``."""
        gates = matmul(inputs, self.weight_ih.data.T)
        gates += self.bias_ih.data + self.bias_hh.data
        return gates

    def advance(
        self, gates: np.ndarray, hidden: np.ndarray, cell: np.ndarray, new_hidden: np.ndarray, new_cell: np.ndarray
    ) -> None:
        """Take one step: finish ``gates`` in place, and fill in the new state."""
        enter, forget, candidate, output = self._gates
        gates += matmul(hidden, self._recurrent)
        gates *= self._scale
        np.tanh(gates, gates)
        gates *= self._scale
        gates += self._shift
        np.multiply(gates[forget], cell, new_cell)
        new_cell += gates[enter] * gates[candidate]
        np.multiply(gates[output], np.tanh(new_cell), new_hidden)

    def forward(self, inputs: np.ndarray, initial: State, packing: Packing) -> LayerTrace:
        first = packing.n_sequences
        gates = self.project(inputs)
        hidden, cell = np.empty((2, first + len(inputs), self.size), np.float32)
        hidden[:first], cell[:first] = initial
        new_hidden, new_cell = hidden[first:], cell[first:]
        for rows, before in packing.steps:
            self.advance(gates[rows], hidden[before], cell[before], new_hidden[rows], new_cell[rows])
        return LayerTrace(inputs, gates, hidden, cell)

    def backward(self, trace: LayerTrace, grad: np.ndarray, packing: Packing) -> np.ndarray:
        """Write the gradient of every weight, given that of the outputs, and return that of the gates."""
        first = packing.n_sequences
        enter, forget, candidate, output = (trace.gates[gate] for gate in self._gates)
        squashed = np.tanh(trace.cell[first:])
        hidden_to_cell = output * (ONE - squashed * squashed)

        # All that does not depend on later steps is done for every row at once: the loop only scales it.
        d_gates = ONE - trace.gates
        d_gates *= trace.gates
        by_gate = d_gates.reshape(-1, 4, self.size)
        by_gate[:, 0] *= candidate
        by_gate[:, 1] *= trace.cell[packing.previous]
        by_gate[:, 2] = enter * (ONE - candidate * candidate)
        by_gate[:, 3] *= squashed
        via_cell, via_hidden = by_gate[:, :3].swapaxes(0, 1), by_gate[:, 3]

        d_hidden, d_cell = np.zeros((2, *trace.hidden.shape), np.float32)
        d_new_hidden, d_new_cell = d_hidden[first:], d_cell[first:]
        d_new_hidden[:] = grad
        for rows, before in reversed(packing.steps):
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
                d_h += matmul(d_gates[rows], self.weight_hh.data)

        matmul(d_gates.T, trace.inputs, self.weight_ih.grad)
        matmul(d_gates.T, trace.hidden[packing.previous], self.weight_hh.grad)
        self.bias_hh.grad[:] = sum_rows(d_gates, self.bias_ih.grad)
        return d_gates


class Lstm:
    """An ``nn.LSTM`` with biases, in one direction, without dropout or projections."""

    def __init__(self, layers: list[LstmLayer]) -> None:
        self.layers = layers

    def step(self, x: np.ndarray, state: State) -> State:
        """Advance every sequence by one row of ``x``. The output is the last layer's new hidden state."""
        hidden, cell = np.empty(state[0].shape, np.float32), np.empty(state[0].shape, np.float32)
        for depth, layer in enumerate(self.layers):
            layer.advance(layer.project(x), state[0][depth], state[1][depth], x := hidden[depth], cell[depth])
        return hidden, cell

    def forward(self, x: np.ndarray, state: State, packing: Packing) -> tuple[np.ndarray, list[LayerTrace]]:
        """Run over sequences that lie end to end in ``x``. Return the outputs in that order, and a trace."""
        x, traces = x[packing.rows], []
        for layer, hidden, cell in zip(self.layers, *state, strict=True):
            traces.append(layer.forward(x, (hidden[packing.sequences], cell[packing.sequences]), packing))
            x = traces[-1].hidden[packing.n_sequences :]
        return x[packing.inverse], traces

    def backward(self, traces: list[LayerTrace], grad: np.ndarray, packing: Packing) -> None:
        """Write the gradient of every weight, given that of :meth:`forward`'s outputs."""
        grad = grad[packing.rows]
        for depth in reversed(range(len(self.layers))):
            d_gates = self.layers[depth].backward(traces[depth], grad, packing)
            if depth:
                grad = matmul(d_gates, self.layers[depth].weight_ih.data)


def restart(state: State, episode_starts: np.ndarray) -> State:
    """Zero the state of the sequences that start an episode."""
    if not np.count_nonzero(episode_starts):
        return state
    keep = np.subtract(ONE, episode_starts, dtype=np.float32)[:, None]
    return state[0] * keep, state[1] * keep
