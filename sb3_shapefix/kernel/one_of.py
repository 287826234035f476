"""The head of an action with a OneOf, in which a column counts only if its branch is taken."""

import numpy as np

from sb3_shapefix.kernel.dense import Weight
from sb3_shapefix.kernel.heads import LOG_SQRT_2PI, Categorical, Evaluation, Gaussian, Joint, log_softmax
from sb3_shapefix.kernel.products import sum_rows
from sb3_shapefix.networks.mixed import Conditions


class OneOf(Joint):
    """
    ``MixedDistribution`` with conditions. It draws every column, as :class:`Joint` does.

    :param counts: The number of choices behind each discrete column
    """

    def __init__(self, log_std: Weight, categorical: Categorical, counts: list[int], conditions: Conditions) -> None:
        self.log_std, self.width = log_std, log_std.data.size
        super().__init__([(Gaussian(log_std), self.width, self.width), *((categorical, count, 1) for count in counts)])
        #: The columns under each branch of each selector
        self.branches: dict[tuple[int, int], list[int]] = {}
        for column, above in enumerate(conditions):
            for pair in above:
                self.branches.setdefault(pair, []).append(column)

    def log_prob(self, out: np.ndarray, latent: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return self.evaluate(out, latent, actions)[0]

    def evaluate(self, out: np.ndarray, latent: np.ndarray, actions: np.ndarray) -> Evaluation:
        width, log_scale, rows = self.width, self.log_std.data, np.arange(len(out))
        z = (actions[:, :width] - out[:, :width]) / np.exp(log_scale)
        logs = {column: log_softmax(out[own]) for column, (_, own, _) in enumerate(self.parts[1:], width)}
        probs, taken = {column: np.exp(log) for column, log in logs.items()}, actions.astype(np.intp)
        for table in probs.values():  # Where a mask forbids everything, the logarithms are all zero.
            table /= table.sum(axis=1, keepdims=True)

        # For each row and column: its log-probability, its entropy, whether it counts, and the chance that it does
        log_probs, entropies, counts, chances = np.ones((4, *actions.shape), np.float32)
        log_probs[:, :width] = -0.5 * z * z - log_scale - LOG_SQRT_2PI
        entropies[:, :width] = log_scale + 0.5 + LOG_SQRT_2PI
        for column, log in logs.items():
            log_probs[:, column], entropies[:, column] = log[rows, taken[:, column]], -(probs[column] * log).sum(axis=1)
        for (selector, branch), columns in self.branches.items():
            counts[:, columns] *= taken[:, selector, None] == branch
            chances[:, columns] *= probs[selector][:, branch, None]

        def backward(d_log_prob: np.ndarray, d_entropy: float) -> np.ndarray:
            d_log_probs, d_entropies = counts * d_log_prob[:, None], chances * (d_entropy / len(out))
            sum_rows(d_log_probs[:, :width] * (z * z - 1) + d_entropies[:, :width], self.log_std.grad)
            # The gradients of each categorical's log-probabilities, before the way back through its softmax
            d_logs = {column: -d_entropies[:, column, None] * probs[column] * log for column, log in logs.items()}
            for column, d_log in d_logs.items():
                d_log[rows, taken[:, column]] += d_log_probs[:, column]
            for (selector, branch), columns in self.branches.items():
                d_logs[selector][:, branch] += (d_entropies[:, columns] * entropies[:, columns]).sum(axis=1)
            d_logits = [d_log - probs[column] * d_log.sum(axis=1, keepdims=True) for column, d_log in d_logs.items()]
            return np.hstack([d_log_probs[:, :width] * z / np.exp(log_scale), *d_logits])

        return (counts * log_probs).sum(axis=1), float((chances * entropies).sum()) / len(out), backward
