"""Finding the columns of stored observations that are an exact affine function of the desired goal."""

import numpy as np

_SPARE_EPISODES = 6  # beyond those that any column could be fitted to
_EXACT = 1e-3  # the share of a column's variation that may be left unexplained
_SIGNIFICANT = 2.5  # standard errors


class _Basis:
    """The columns that are known not to follow the goal, made orthonormal."""

    def __init__(self, n_rows: int) -> None:
        self._vectors = np.full((n_rows, 1), n_rows**-0.5)

    def residual(self, columns: np.ndarray) -> np.ndarray:
        return columns - self._vectors @ (self._vectors.T @ columns)

    def explains(self, column: np.ndarray) -> bool:
        return bool(np.abs(self.residual(column)).max() <= 1e-5 * np.abs(column).max())

    def add(self, column: np.ndarray) -> None:
        if not self.explains(column):
            residual = self.residual(self.residual(column))
            self._vectors = np.column_stack((self._vectors, residual / np.linalg.norm(residual)))


def _solve(inputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least-squares weights, and what they leave of the targets."""
    weights = np.linalg.lstsq(inputs, targets, rcond=1e-5)[0]
    return weights, targets - inputs @ weights


def _split_by_goal(episodes: np.ndarray, desired: np.ndarray) -> np.ndarray:
    """Number the episodes from 0. One that changes its goal, by more than noise, counts as several."""
    summary = desired @ np.random.default_rng(0).random(desired.shape[1])
    bins = np.rint(50 * summary / (np.ptp(summary) or 1))
    return np.unique(np.column_stack((episodes, bins)), axis=0, return_inverse=True)[1].ravel()


def _affine_slopes(
    others: np.ndarray, achieved: np.ndarray, desired: np.ndarray, episodes: np.ndarray, is_first: np.ndarray
) -> np.ndarray | None:
    """
    Find the columns that are an exact affine function of the desired goal and of columns that do not follow it.

    :param episodes: Numbers the episodes of the rows from 0
    :param is_first: Which rows begin an episode
    :return: The slopes, ``(goal columns, other columns)``, or None if the episodes are too few to tell
    """
    if episodes.max() < _SPARE_EPISODES:
        return None
    # `position + offset == goal` does not say which of the two follows the goal. The first steps do: no policy has
    # acted yet, so the position is unrelated to the goal. The column that is most related to it is tried last.
    # Where that could be chance, the order of the columns decides, as a position tends to come before its offset.
    start, goal = (part[is_first] - part[is_first].mean(axis=0) for part in (others, desired))
    norms = np.outer(np.linalg.norm(goal, axis=0), np.linalg.norm(start, axis=0)) + 1e-12
    correlations = np.abs(goal.T @ start / norms).max(axis=0)
    order = (correlations * (correlations > _SIGNIFICANT / len(start) ** 0.5)).argsort(kind="stable")
    # Whatever is constant in each episode fits the goals of a few episodes. These decoys must not.
    decoys = np.random.default_rng(0).normal(size=(episodes.max() + 1, _SPARE_EPISODES))[episodes]
    basis, slopes = _Basis(len(others)), np.zeros((desired.shape[1], others.shape[1]))
    for column in achieved.T:
        basis.add(column)
    for index in order:
        if basis.explains(column := others[:, index]):
            continue
        inputs, target = basis.residual(desired - desired[0]), basis.residual(column)
        slope, rest = _solve(inputs, target)
        if np.linalg.norm(rest) > _EXACT * np.linalg.norm(target):
            basis.add(column)
        elif np.linalg.matrix_rank(_solve(inputs, basis.residual(decoys))[1], tol=1e-3) < _SPARE_EPISODES:
            return None
        else:  # whole slopes make a copy of the goal an exact one
            is_whole = np.abs(slope - np.rint(slope)) * desired.std(axis=0) <= _EXACT / 10 * column.std()
            slopes[:, index] = np.where(is_whole, np.rint(slope), slope)
    return slopes


def _multiples(others: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """``(source columns, other columns)``: the factor where one is an exact multiple of the other, and else 0."""
    products, squares = sources.T @ others, np.square(sources).sum(axis=0)[:, None] + 1e-30
    parallel = np.square(products) > (1 - 1e-9) * squares * np.square(others).sum(axis=0)
    return (parallel * products / squares).astype(np.float32)


def _whole_vectors(others: np.ndarray, sources: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """The slopes of the runs of columns that hold all of ``sources`` in order, given the ``factors`` of some."""
    slopes, size = np.zeros(factors.shape), sources.shape[1]
    rows, columns = factors.nonzero()
    for start, factor in dict(zip(columns - rows, factors[rows, columns], strict=True)).items():
        run, expected = slice(start, start + size), factor * sources
        fits = 0 <= start <= others.shape[1] - size
        if fits and np.allclose(others[:, run], expected, rtol=0, atol=1e-4 * np.abs(expected).max()):
            slopes[:, run] = factor * np.eye(size)
    return slopes


def _plain_slopes(others: np.ndarray, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    """
    Find copies of the goal, and multiples of ``desired - achieved``.

    That needs no variety of goals, so it covers the first episode, and coordinates that are the same in every goal.
    """
    # A round number could stand in another column by chance, or be the place of a wall.
    is_fraction, varies = (desired != np.rint(desired)).any(axis=0), np.ptp(desired, axis=0) > 0
    is_drawn = (np.abs(desired - desired.round(3)) > 1e-6 * np.abs(desired)).any(axis=0)
    is_copy = np.isclose(_multiples(others, desired), 1) & (is_drawn | (is_fraction & varies))[:, None]
    copies = _whole_vectors(others, desired, 1.0 * is_copy)
    if achieved.shape != desired.shape:
        return copies
    offsets = desired - achieved
    # Any column is a multiple of an offset that hardly varies, so an offset must take three levels, 1% apart.
    levels = np.sort(np.rint(100 * offsets / np.sqrt(np.square(offsets).mean(axis=0) + 1e-30)), axis=0)
    moves = np.count_nonzero(np.diff(levels, axis=0), axis=0) >= 2
    factors = _multiples(others, offsets) * (moves & (varies | is_fraction))[:, None]
    first_factors = factors * ((factors != 0).cumsum(axis=0) == 1)
    return _merged(_whole_vectors(others, offsets, factors), _merged(first_factors, copies))


def _merged(preferred: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    return np.where(preferred.any(axis=0), preferred, slopes)


def find_slopes(
    others: np.ndarray, achieved: np.ndarray, desired: np.ndarray, episodes: np.ndarray, is_first: np.ndarray
) -> tuple[np.ndarray, bool]:
    """
    :param others: The columns of an observation besides its goals, one observation to a row
    :param episodes: For each row, a number that it shares with the rows of its episode
    :param is_first: Which rows begin an episode
    :return: The slopes, ``(goal columns, other columns)``, and whether the episodes were enough to find them all
    """
    plain = _plain_slopes(others, achieved, desired)
    fitted = _affine_slopes(others, achieved, desired, _split_by_goal(episodes, desired), is_first)
    return (plain, False) if fitted is None else (_merged(plain, fitted), True)
