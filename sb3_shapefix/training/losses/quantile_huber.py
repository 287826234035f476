"""The quantile Huber loss of QRDQN and TQC, from sorted targets and their prefix sums, with no table of pairs."""

import numpy as np
import torch as th

_OFFSETS = np.array([-1, 0, 1], np.float32)[:, None]


def quantile_huber(quantiles: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
    """
    Return the loss, summed over all pairs of a quantile and a target of the same row, and its gradient.

    :param quantiles: ``(n_networks, n_rows, n_quantiles)``
    :param targets: ``(n_rows, n_targets)``, each row in ascending order
    """
    n_networks, n_rows, n_quantiles = quantiles.shape
    n_targets = targets.shape[1]
    levels = np.tile((np.arange(n_quantiles) + 0.5) / n_quantiles, n_networks)
    flat = quantiles.swapaxes(0, 1).reshape(n_rows, -1)

    # The Huber loss changes its form 1 below a quantile, at it, and 1 above it. Count the targets below each point.
    points = th.from_numpy((flat[:, None] + _OFFSETS).reshape(n_rows, -1))
    found = th.searchsorted(th.from_numpy(np.ascontiguousarray(targets)), points).numpy()
    counts = np.ascontiguousarray(found.reshape(n_rows, 3, -1).swapaxes(0, 1))  # (3, n_rows, n_networks * n_quantiles)
    prefix = np.zeros((2, n_rows, n_targets + 1))  # float64, as the differences below cancel
    np.cumsum(targets, 1, np.float64, prefix[0, :, 1:])
    np.cumsum(np.square(targets, dtype=np.float64), 1, out=prefix[1, :, 1:])
    places = counts + np.arange(n_rows)[:, None] * (n_targets + 1)
    sums, squares, theta = prefix[0].take(places), prefix[1].take(places), flat.astype(np.float64)

    # Over the targets within 1 of the quantile, below it and above it: the sums of the errors and of their squares
    near_sums = sums[1:] - sums[:-1]
    near_errors = near_sums - theta * (counts[1:] - counts[:-1])
    near_squares = squares[1:] - squares[:-1] - theta * (near_sums + near_errors)
    n_far_below, n_far_above = counts[0], n_targets - counts[2]
    loss_below = 0.5 * near_squares[0] + (theta - 0.5) * n_far_below - sums[0]
    loss_above = 0.5 * near_squares[1] - (theta + 0.5) * n_far_above + (prefix[0, :, -1:] - sums[2])
    loss = loss_below.sum(0) @ (1 - levels) + loss_above.sum(0) @ levels
    grad = (1 - levels) * (n_far_below - near_errors[0]) - levels * (n_far_above + near_errors[1])
    return float(loss), grad.reshape(n_rows, n_networks, -1).swapaxes(0, 1).astype(np.float32, order="C")
