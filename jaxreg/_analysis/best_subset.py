"""`best_subset`: least squares with at most k non-zeros."""

from typing import Any

import numpy as np

from jaxreg._analysis.subset_search import branch_and_bound, swap_search
from jaxreg._core import checks
from jaxreg._core.module import static
from jaxreg._data.frames import encode
from jaxreg._linear.results import Fit
from jaxreg._linear.ridge import ridge
from jaxreg._sweep.sweeps import read_concrete

_EXACT_FEATURES, _SEARCHED_FEATURES = 30, 100
_NODES, _FEW_NODES = 2_000_000, 20_000
_MOST_DENSE = 2**27  # entries of a sparse X
_THRESHOLDINGS = 50


class BestSubset(Fit):
    """The `Fit` of `best_subset`. Its ``converged`` is about the fit on the chosen columns.

    Attributes:
        support: the indices of those columns, in order.
        proven: whether no other subset of the size fits better.
    """

    support: Any = None
    proven: bool = static(default=False)

    def _summary(self) -> dict[str, Any]:
        return super()._summary() | {"subset": "proven best" if self.proven else "not proven best"}


def best_subset(
    X: Any,
    y: Any,
    k: int,
    *,
    formula: str | None = None,
    sample_weight: Any = None,
    offset: Any = None,
    fit_intercept: bool = True,
    max_nodes: int | None = None,
) -> BestSubset:
    """Minimize the squared error over all coefficients with at most ``k`` non-zeros.

    Branch and bound proves the answer for up to 30 features, given more rows than features, and
    often for up to 100. Past that, or once it has visited ``max_nodes`` nodes, hard thresholding
    and swaps take over, and ``proven`` is False. y has shape (rows,); other arguments are `fit`'s.

    >>> best = jr.best_subset(X, y, 3)
    >>> print(best.support, best.proven)
    [2 3 8] True
    """
    X, y, fit_intercept = encode(X, y, formula, fit_intercept, sample_weight)
    data = read_concrete("best_subset", X, y, "squared", sample_weight, offset)
    (n, p), k = data.X.shape, checks.count("k", k, 0)
    if data.y.ndim != 1:
        raise ValueError(f"y must have shape (rows,), not {data.y.shape}; fit each target apart")
    if not data.is_dense and n * p > _MOST_DENSE:
        raise ValueError(f"a sparse X of shape {n, p} is too large to search; use jr.k_sparse")
    data.require_finite()
    X = data.X if data.is_dense else data.X.toarray()
    nodes = _NODES if p <= _EXACT_FEATURES else _FEW_NODES if p <= _SEARCHED_FEATURES else 0
    nodes = nodes if max_nodes is None else checks.count("max_nodes", max_nodes, 0)

    table = np.column_stack([X, data.y - data.offset]).astype(float)
    if fit_intercept:
        table -= table[data.weights.argmax()]
        table -= data.weights @ table
    table *= np.sqrt(data.weights)[:, None]
    norms = np.linalg.norm(table, axis=0)
    usable = np.flatnonzero(norms[:-1] * norms[-1] > 0)
    A, b = table[:, usable] / norms[usable], table[:, -1] / (norms[-1] or 1)
    chosen, proven = _search(A, b, min(k, len(usable)), nodes)

    support = np.sort(usable[chosen])
    columns = X[:, support] if len(support) else np.zeros((n, 1), X.dtype)
    fit = ridge(columns, data.y, 0, fit_intercept, sample_weight=data.weights, offset=data.offset)
    coef = np.zeros(p, fit.coef.dtype)
    coef[support] = fit.coef[: len(support)]
    fields = vars(fit) | {
        "coef": coef,
        "feature_names": data.feature_names,
        "_encoding": data.encoding,
    }
    return data.boundary.export(BestSubset(**fields, support=support, proven=proven))


def _search(A: np.ndarray, b: np.ndarray, k: int, nodes: int) -> tuple[np.ndarray, bool]:
    if k in (0, A.shape[1]):
        return np.arange(k), True
    starts = [np.arange(0)]
    if nodes:
        found, proven = branch_and_bound(A, b, k, nodes)
        if proven:
            return found.columns, True
        starts.append(found.columns)
    starts.append(_hard_thresholding(A, b, k))
    return min((swap_search(A, b, k, s) for s in starts), key=lambda s: s.error).columns, k == 1


def _hard_thresholding(A: np.ndarray, b: np.ndarray, k: int) -> np.ndarray:
    """Take a gradient step, keep the k largest, and refit on those, until they stay the same."""
    w, columns = np.zeros(A.shape[1]), np.arange(0)
    for _ in range(_THRESHOLDINGS):
        last, columns = columns, np.sort(np.argsort(-np.abs(w + (b - A @ w) @ A))[:k])
        if np.array_equal(last, columns):
            break
        w[:] = 0
        w[columns] = np.linalg.lstsq(A[:, columns], b)[0]
    return columns
