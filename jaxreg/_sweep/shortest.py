"""Among coefficients that give the same predictions, those of least norm.

Where columns are collinear, or outnumber the rows, a fit with no penalty has many minimizers, and
which one a solver finds depends on the order of the columns. The shortest depends on the problem
alone: it is the limit of ridge as λ falls to 0.
"""

from typing import Any

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.sparse

from jaxreg._core.resources import require_room

_BLOCK = 2**22  # entries of X that are centred at once
_LEAST_PIVOT = 1e-11  # of a Gram matrix of unit vectors, in which rounding reaches about 1e-13
_MOST_CHANGE = 1e-8  # of z, whose square is then lost in the rounding of the loss
_SLACK = 1e-12  # by which a bound may be missed, lest rounding leave no point within them all


class WeightedDesign:
    """A design as its loss sees it: weighted, and centred if a constant in z is free.

    Args:
        weights: of the rows, with the sum 1.
        standardize: whether the norm is that of the coefficients of columns of variance 1.
    """

    def __init__(self, X: Any, weights: np.ndarray, is_centred: bool, standardize: bool) -> None:
        rows = np.count_nonzero(weights)
        features = X.shape[1]
        remedy = "end the path sooner with lam_ratio or lams"
        require_room("the selected columns", 3 * min(rows, features) * features, float, remedy)
        means = np.asarray(weights @ X, float)
        self.centre = means if is_centred else np.zeros(features)
        self._X = X
        self._weights = weights
        self._is_wide = features > rows
        if self._is_wide:
            table = _weighted_rows(X, weights, np.flatnonzero(weights), self.centre)
            squares = np.sum(table**2, axis=0)
        else:
            table = _gram(X, weights, self.centre)
            squares = table.diagonal()
        self._lengths = np.sqrt(np.where(squares > 0, squares, 1))
        self._table = table / self._lengths / (1 if self._is_wide else self._lengths[:, None])
        variances = squares - (means - self.centre) ** 2
        is_scaled = standardize & (variances > _LEAST_PIVOT * squares)
        self._scales = np.sqrt(np.where(is_scaled, variances, 1))
        self.are_independent = not self._is_wide and len(_independent(self._table)) == features

    def shortest(self, w: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """argmin ‖v‖ subject to X·v = X·w and lower ≤ v ≤ upper; each has the shape (features,)."""
        free = np.flatnonzero(lower < upper)
        if not w[free].any():
            return w
        rows = self._table[:, free] if self._is_wide else self._table[np.ix_(free, free)]
        if len(rows) < len(free):
            kept = _independent(rows @ rows.T / len(free))
        else:  # the rows of the Gram matrix span the same space
            rows = rows.T @ rows if self._is_wide else rows
            kept = _independent(rows)
        if len(kept) == len(free):
            return w

        scales = self._scales[free]
        basis = np.linalg.qr((rows[kept] * self._lengths[free] / scales).T)[0]
        v = basis @ (basis.T @ (w[free] * scales))
        v = _within(v, basis, lower[free] * scales, upper[free] * scales)
        found = w.copy()
        found[free] = np.clip(v / scales, lower[free], upper[free])
        # Columns that are only nearly collinear have one minimizer, and this would move off it.
        return found if self._size(found - w) <= _MOST_CHANGE * self._size(w) else w

    def _size(self, w: np.ndarray) -> float:
        """The root mean square of z."""
        return float(np.sqrt(self._weights @ (self._X @ w - self.centre @ w) ** 2))


def _weighted_rows(X: Any, weights: np.ndarray, rows: np.ndarray, centre: np.ndarray) -> np.ndarray:
    values = X.tocsr()[rows].toarray() if scipy.sparse.issparse(X) else X[rows]
    return np.asarray(np.sqrt(weights[rows, None]) * (values - centre))


def _gram(X: Any, weights: np.ndarray, centre: np.ndarray) -> np.ndarray:
    if scipy.sparse.issparse(X):
        weighted = scipy.sparse.diags_array(weights) @ X.astype(float)
        return np.asarray((X.T @ weighted).toarray() - np.outer(centre, centre))
    used = np.flatnonzero(weights)
    gram = np.zeros((len(centre), len(centre)))
    for rows in np.array_split(used, 1 + len(used) * len(centre) // _BLOCK):
        block = _weighted_rows(X, weights, rows, centre)
        gram += block.T @ block
    return gram


def _independent(gram: np.ndarray) -> np.ndarray:
    """A largest set of independent vectors, by a Cholesky factorization with pivots."""
    _, order, rank, _ = scipy.linalg.lapack.dpstrf(gram, tol=_LEAST_PIVOT)
    return np.asarray(order[:rank] - 1)


def _within(v: np.ndarray, basis: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """v + t within the bounds, for the shortest t that is orthogonal to ``basis``.

    That is least-distance programming (Lawson and Hanson, 1974), whose dual is nonnegative least
    squares.
    """
    size = np.linalg.norm(v) or 1.0
    needs = np.r_[lower - v, v - upper] / size - _SLACK
    if not (needs > 0).any():
        return v
    across = np.eye(len(v)) - basis @ basis.T
    dual = np.vstack([np.c_[across, -across], needs])[:, np.isfinite(needs)]
    last = np.append(np.zeros(len(v)), 1)
    miss = dual @ scipy.optimize.nnls(dual, last, maxiter=50 * dual.shape[1])[0] - last
    return np.asarray(v - size * miss[:-1] / miss[-1]) if miss[-1] < 0 else v
