"""LSTMs in NumPy, forward and back, over sequences of unequal length and without padding."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from sb3_shapefix.kernel.dense import ONE
from sb3_shapefix.kernel.lstm import Lstm, LstmLayer
from sb3_shapefix.kernel.products import ONE_THREAD, matmul
from sb3_shapefix.type_aliases import LstmState

# NumPy's BLAS is quickest on a few rows if the matrix comes in contiguous blocks of this many columns.
_BLOCK = 64
# Beyond this many multiply-adds, torch's threads gain more than the copies cost.
_TILED_LIMIT = 2**26
# Transposing a matrix with more entries than this costs more than it gains on so few sequences.
_LARGE, _FEW_SEQUENCES = 2**16, 16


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


class _Workspace(dict[str, np.ndarray]):
    """Arrays that last from one minibatch to the next. Fresh memory of this size costs more than the work on it."""

    def array(self, name: str, *shape: int) -> np.ndarray:
        size = math.prod(shape)
        if name not in self or len(self[name]) < size:
            memory = np.empty(size + 16, np.float32)
            self[name] = memory[-memory.ctypes.data % 64 // 4 :]  # Starts on a cache line
        return self[name][:size].reshape(shape)


def _tiled_product(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> np.ndarray:
    """``matmul`` tile by tile in NumPy, which reads a transposed ``left`` and writes ``out`` without a copy."""
    (n_rows, inner), n_columns = left.shape, right.shape[1]
    if n_rows * right.size < ONE_THREAD:
        return np.matmul(left, right, out)
    width = n_columns if n_columns % _BLOCK else _BLOCK
    most = ONE_THREAD // (inner * width)
    height = n_rows if n_rows <= most else math.gcd(n_rows, 1 << max(most.bit_length() - 1, 0))
    if height < 16 or n_rows * right.size > _TILED_LIMIT:
        out[:] = matmul(left, right)
    else:
        blocks = np.ascontiguousarray(right.reshape(inner, -1, width).swapaxes(0, 1))
        tiles = out.reshape(-1, height, len(blocks), width).swapaxes(1, 2)
        np.matmul(left.reshape(-1, 1, height, inner), blocks, tiles)
    return out


def _recurrence(
    matrices: list[np.ndarray], inputs: np.ndarray, n_sequences: int, workspace: _Workspace
) -> Callable[[int, int], np.ndarray]:
    """
    Make the function that multiplies ``count`` rows of ``inputs``, from row ``start`` on, by each twin's matrix.

    :param inputs: ``(n_rows, n_twins, width)``. Results have the twins' rows in turn, and last until the next call.
    """
    n_twins, (width, n_columns) = len(matrices), matrices[0].shape
    block = n_columns if n_columns % _BLOCK else _BLOCK
    blocks = workspace.array("blocks", n_twins, n_columns // block, width, block)
    if not matrices[0].flags.c_contiguous and matrices[0].size > _LARGE and n_sequences <= _FEW_SEQUENCES:
        blocks = blocks.reshape(n_twins, -1, block, width).swapaxes(2, 3)
    for own, matrix in zip(blocks, matrices, strict=True):
        own[:] = matrix.reshape(width, -1, block).swapaxes(0, 1)
    product = workspace.array("product", n_sequences * n_twins, n_columns)
    left, right = inputs.swapaxes(0, 1)[:, None], product.reshape(n_sequences, n_twins, -1, block).transpose(1, 2, 0, 3)
    chunk = ONE_THREAD // (width * block)  # The most rows that NumPy takes at a time

    def multiply(start: int, count: int) -> np.ndarray:
        if count <= chunk:
            np.matmul(left[:, :, start : start + count], blocks, right[:, :, :count])
        elif count <= 3 * chunk:
            for row in range(0, count, chunk):
                end = min(row + chunk, count)
                np.matmul(left[:, :, start + row : start + end], blocks, right[:, :, row:end])
        else:
            for twin, matrix in enumerate(matrices):
                product[twin : count * n_twins : n_twins] = matmul(inputs[start : start + count, twin], matrix)
        return product[: count * n_twins]

    return multiply


class _Twins:
    """
    The same layer of several LSTMs, run in one loop to halve the calls.

    Their rows alternate in every array: row ``i`` of twin ``k`` is at ``i * n_twins + k``.
    """

    def __init__(self, layers: Sequence[LstmLayer]) -> None:
        self.layers, self._workspace = layers, _Workspace()

    def forward(self, inputs: list[np.ndarray], initial: list[LstmState], packing: Packing) -> list[np.ndarray]:
        """Map each twin's packed rows to its outputs."""
        layers, array = self.layers, self._workspace.array
        n_twins, size, n_rows = len(layers), layers[0].size, len(inputs[0])
        first = packing.n_sequences * n_twins
        self._packing = packing
        self._gates = gates = array("gates", n_rows * n_twins, 4 * size)
        self._squashed = squashed = array("squashed", len(gates), size)
        self._hidden, self._cell = hidden, cell = array("states", 2, first + len(gates), size)
        # A column of ones takes the biases into the product, both ways.
        self._inputs = np.ones((n_twins, n_rows, inputs[0].shape[1] + 1), np.float32)
        for k, layer in enumerate(layers):
            self._inputs[k, :, :-1] = inputs[k]
            weights = np.concatenate([layer.weight_ih.data.T, (layer.bias_ih.data + layer.bias_hh.data)[None]])
            _tiled_product(self._inputs[k], weights, gates[k::n_twins])
            hidden[k:first:n_twins], cell[k:first:n_twins] = initial[k]

        matrices = [layer.weight_hh.data.T for layer in layers]
        recur = _recurrence(matrices, hidden.reshape(-1, n_twins, size), packing.n_sequences, self._workspace)
        new_hidden, new_cell, advance = hidden[first:], cell[first:], layers[0].advance
        for row, state, count in packing.steps:
            rows = slice(n_twins * row, n_twins * (row + count))
            current, old_cell = gates[rows], cell[n_twins * state : n_twins * (state + count)]
            current += recur(state, count)
            advance(current, old_cell, new_hidden[rows], new_cell[rows], squashed[rows])
        return [new_hidden[k::n_twins] for k in range(n_twins)]

    def backward(self, grads: list[np.ndarray]) -> list[np.ndarray]:
        """From the gradients of the last outputs, write those of the weights and return those of the gates."""
        layers, packing, array = self.layers, self._packing, self._workspace.array
        gates, squashed = self._gates, self._squashed
        n_twins, size = len(layers), layers[0].size
        first, previous = packing.n_sequences * n_twins, packing.previous[:, None] * n_twins + np.arange(n_twins)
        enter, forget, candidate, output = layers[0].split(gates)

        # All that does not depend on later steps is done for every row at once: the loop only scales it.
        d_gates = np.subtract(ONE, gates, array("d_gates", *gates.shape))
        d_gates *= gates
        by_gate, scratch = layers[0].split(d_gates), array("scratch", *squashed.shape)
        by_gate[0] *= candidate
        by_gate[1] *= self._cell.take(previous.ravel(), 0, scratch, "clip")
        np.multiply(enter, np.subtract(ONE, np.square(candidate, scratch), scratch), by_gate[2])
        by_gate[3] *= squashed
        squashed *= self._hidden[first:]
        hidden_to_cell = np.subtract(output, squashed, squashed)  # output * (1 - tanh(cell)**2)

        scratch[:] = forget
        forget = scratch  # now without gaps between its rows

        d_hidden, d_cell = array("d_states", 2, *squashed.shape)
        d_cell.fill(0)
        for k, grad in enumerate(grads):
            d_hidden[k::n_twins] = grad
        matrices = [layer.weight_hh.data for layer in layers]
        recur = _recurrence(matrices, d_gates.reshape(-1, n_twins, 4 * size), packing.n_sequences, self._workspace)
        for row, state, count in reversed(packing.steps):
            rows = slice(n_twins * row, n_twins * (row + count))
            d_h, d_c, current = d_hidden[rows], d_cell[rows], d_gates[rows]
            d_c += d_h * hidden_to_cell[rows]
            current *= np.concatenate((d_c, d_c, d_c, d_h), 1)  # Only the output gate acts past the cell.
            if row:  # The initial states are data.
                before = slice(n_twins * state - first, n_twins * (state + count) - first)
                np.multiply(d_c, forget[rows], d_cell[before])
                d_h = d_hidden[before]
                d_h += recur(row, count)

        own_gates = [d_gates[k::n_twins] for k in range(n_twins)]
        for k, layer in enumerate(layers):
            d_weights = _tiled_product(
                own_gates[k].T, self._inputs[k], array("d_weights", 4 * size, self._inputs.shape[2])
            )
            layer.weight_ih.grad[:] = d_weights[:, :-1]
            layer.bias_ih.grad[:] = layer.bias_hh.grad[:] = d_weights[:, -1]
            _tiled_product(own_gates[k].T, self._hidden.take(previous[:, k], 0), layer.weight_hh.grad)
        return own_gates


class Unrolled:
    """LSTMs of one shape over the same sequences. It keeps what :meth:`backward` needs of the last :meth:`forward`."""

    def __init__(self, lstms: list[Lstm]) -> None:
        self._depths = [_Twins(layers) for layers in zip(*lstms, strict=True)]

    def forward(self, x: np.ndarray, states: list[LstmState], lengths: np.ndarray) -> list[np.ndarray]:
        """
        Return the outputs of each LSTM in the order of ``x``.

        :param x: The rows of the sequences, end to end
        :param states: The initial state of each LSTM
        """
        self._packing = packing = Packing(lengths)
        flow = [x.take(packing.rows, 0)] * len(states)
        for depth, twins in enumerate(self._depths):
            initial = [(hidden[depth, packing.sequences], cell[depth, packing.sequences]) for hidden, cell in states]
            flow = twins.forward(flow, initial, packing)
        return [output[packing.inverse] for output in flow]

    def backward(self, grads: list[np.ndarray]) -> None:
        """From the gradients of the outputs, write those of the weights."""
        grads = [grad.take(self._packing.rows, 0) for grad in grads]
        for twins in self._depths[:0:-1]:
            d_gates = zip(twins.backward(grads), twins.layers, strict=True)
            grads = [matmul(grad, layer.weight_ih.data) for grad, layer in d_gates]
        self._depths[0].backward(grads)
