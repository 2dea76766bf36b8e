"""The middle of the sandwich covariance, corrected for leverage, with its degrees of freedom.

A unit is a row, or a cluster of rows. A fit leans towards each unit, whose score s is therefore too
small. In coordinates where the information is I and the unit's part of it is P, the corrected score
is (I − P)^(−½)·s. That is HC2 for rows and CR2 for clusters, and Satterthwaite's degrees of freedom
say how much the result can be trusted (Bell and McCaffrey, 2002).

Where P has an eigenvalue of 1, the unit is fitted exactly, and nothing shows its noise.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse

from jaxreg._analysis.information import Information, Matrix, dense, gram, grams, side_by_side

_ENTRIES = 2**22  # of a temporary array
_LEAST_SUPPORT = 1e-4  # the information that the other units must add, in units of this one's
_MOST_UNSEEN = 1e-3  # the share of a variance that may come from units that are fitted exactly


class Middle(NamedTuple):
    """For P parameters, and the Q estimates that are reported."""

    matrix: np.ndarray  # (P, P): the sum of the outer products of the scores
    df: np.ndarray  # (Q,)
    is_unknown: np.ndarray  # (Q,): whether the scores cannot show the estimate's variance


class _Axes(NamedTuple):
    """The eigenvectors of P for some units. Arrays have the axes (units, eigenvectors, ...)."""

    leverage: np.ndarray  # the eigenvalues
    roots: np.ndarray  # their outer products add up to the unit's information
    solved: np.ndarray  # the roots, times the inverse of all the information


def middle(
    found: Information, units: np.ndarray, counts: np.ndarray, report: Matrix, corrects: bool
) -> Middle:
    """Add up the units' scores.

    Args:
        units: (rows,): the number of each row's unit, with none left out.
        counts: (units,): how many equal, independent observations each stands for.
        report: (Q, P): makes the reported estimates of the parameters.
        corrects: whether to correct the scores; if not, the result is HC0's.
    """
    members = scipy.sparse.csr_array((np.ones(len(units)), (units, np.arange(len(units)))))
    scores = members @ found.scores
    size = report.shape[1]  # any further parameters are a nuisance
    inverse = _inverse(grams(found.design, found.roots.swapaxes(1, 2) @ found.roots))
    freedom = _Freedom(inverse, report.shape[0], len(counts))
    matrix = np.zeros((size, size))
    unseen = np.zeros(report.shape[0])
    for rows in _batches(units, found.roots.shape[1] * len(inverse)):
        own = units[rows[:, 0]]
        count = counts[own, None]
        axes = _axes(found, rows, inverse)
        is_seen = (1 - axes.leverage) * count > _LEAST_SUPPORT
        is_seen &= axes.leverage < count
        spare = np.sqrt(np.where(is_seen, 1 - axes.leverage / count, 1))
        effects = (report @ axes.solved[..., :size].reshape(-1, size).T).T.reshape(*spare.shape, -1)
        unseen += np.square(effects[~is_seen]).sum(axis=0)
        freedom.add(effects * is_seen[..., None], axes.roots, spare, count)
        score = dense(scores[own])
        if corrects:  # (1/spare − 1)/leverage, in a form that holds at a leverage of 0
            gains = is_seen / (count * spare * (1 + spare))
            projections = gains * np.einsum("urp,up->ur", axes.solved, score)
            score += np.einsum("ur,urp->up", projections, axes.roots)
        kind = scipy.sparse.csr_array if scipy.sparse.issparse(scores) else np.asarray
        matrix += gram(kind(score[:, :size]), 1 / counts[own])
    return Middle(matrix, freedom.df(), unseen > _MOST_UNSEEN * freedom.mean)


class _Freedom:
    """Satterthwaite's tr(Ω)²/‖Ω‖², for the covariance Ω of the terms whose squares make a variance.

    Ω has a row for each unit. Where all its entries would cost too much, ‖Ω‖² is bounded from the
    diagonal. That gives fewer degrees of freedom, and nearly as many if leverages are small.
    """

    def __init__(self, inverse: np.ndarray, estimates: int, units: int) -> None:
        self._inverse = inverse
        self._is_exact = units * estimates * len(inverse) <= _ENTRIES
        self._links: list[np.ndarray] = []  # whose inner products are the entries off the diagonal
        self._squares = np.zeros(estimates)
        self.mean = np.zeros(estimates)

    def add(
        self, effects: np.ndarray, roots: np.ndarray, spare: np.ndarray, count: np.ndarray
    ) -> None:
        corrected = effects / spare[..., None]
        diagonal = np.square(effects).sum(axis=1)
        whole = np.square(corrected).sum(axis=1)
        self.mean += diagonal.sum(axis=0)
        if self._is_exact:  # a link's product with itself is not an entry
            self._squares += ((diagonal**2 - (whole - diagonal) ** 2) / count).sum(axis=0)
            self._links.append(corrected.swapaxes(1, 2) @ roots / np.sqrt(count)[..., None])
        else:
            self._squares += (diagonal * whole / count).sum(axis=0)

    def df(self) -> np.ndarray:
        squares = self._squares
        if self._is_exact:
            links = np.concatenate(self._links).swapaxes(0, 1)
            left = links @ self._inverse
            right = links.swapaxes(1, 2)
            products = left @ right if links.shape[1] < links.shape[2] else right @ left
            squares = squares + np.einsum("qab,qba->q", products, products)
        with np.errstate(all="ignore"):  # an estimate may rest on one unit alone
            return np.asarray(np.fmax(self.mean**2 / squares, 1))


def _inverse(matrix: np.ndarray) -> np.ndarray:
    scales = np.outer(*2 * [matrix.diagonal() ** -0.5])
    return np.asarray(np.linalg.inv(matrix * scales) * scales)


def _batches(units: np.ndarray, width: int) -> Iterator[np.ndarray]:
    """The rows of units of one size, as arrays of shape (units, rows of each)."""
    sizes = np.bincount(units)[units]
    order = np.lexsort((units, sizes))
    for rows in np.split(order, np.flatnonzero(np.diff(sizes[order])) + 1):
        table = rows.reshape(-1, sizes[rows[0]])
        yield from np.array_split(table, min(table.size * width // _ENTRIES + 1, len(table)))


def _axes(found: Information, rows: np.ndarray, inverse: np.ndarray) -> _Axes:
    outputs = found.roots.shape[1]
    design = found.design[np.repeat(rows, outputs)]
    flat = side_by_side(design, found.roots[rows].reshape(-1, outputs).T)
    roots = dense(flat).reshape(len(rows), -1, len(inverse))
    if roots.shape[1] > len(inverse):  # fewer rows hold the same information
        roots = np.linalg.qr(roots, mode="r")
        flat = roots.reshape(-1, len(inverse))
    solved = (flat @ inverse).reshape(roots.shape)
    hat = solved @ roots.swapaxes(1, 2)
    if hat.shape[1] == 1:
        return _Axes(hat[:, 0], roots, solved)
    leverage, vectors = np.linalg.eigh(hat)
    turn = vectors.swapaxes(1, 2)
    return _Axes(leverage, turn @ roots, turn @ solved)
