"""Calls into the library, with small problems padded so that they share compiled programs."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import sklearn.exceptions

from jaxreg._core import status
from jaxreg._core.boundary import WARNING_CLASS
from jaxreg._linear.fit import fit
from jaxreg._penalties.elementwise import box, elastic_net
from jaxreg._penalties.penalty import Penalty
from jaxreg.sklearn._base import Rows

_ROWS, _COLUMNS = 256, 16  # the least that a problem is padded to
_SMALL = 2**16  # entries, up to which a sparse matrix is made dense


class ConvergenceWarning(status.ConvergenceWarning, sklearn.exceptions.ConvergenceWarning):
    """Filters for either library's warning catch this one."""


@contextlib.contextmanager
def sklearn_warnings() -> Iterator[None]:
    token = WARNING_CLASS.set(ConvergenceWarning)
    try:
        yield
    finally:
        WARNING_CLASS.reset(token)


class Solved(NamedTuple):
    """In scikit-learn's layout: ``coef`` has the features on its last axis."""

    coef: Any
    intercept: Any
    steps: Any
    gap: Any  # a bound on the duality gap

    @classmethod
    def of(cls, result: Any, features: int) -> "Solved":
        """From a `Fit` or a `Path`, less its padding."""
        coef = result.coef.swapaxes(-1, -2) if result._has_outputs else result.coef
        steps, gap = np.maximum(result.steps, 1), result.residual * np.abs(result.value)
        return cls(np.ascontiguousarray(coef[..., :features]), result.intercept, steps, gap)


def net(l1_ratio: float, positive: bool = False) -> Penalty:
    """The elastic net, in one structure whatever its settings."""
    return elastic_net(l1_ratio) + box(0.0 if positive else -np.inf)


def dense_if_small(X: Any) -> Any:
    return X.toarray() if scipy.sparse.issparse(X) and X.shape[0] * X.shape[1] <= _SMALL else X


def with_more_rows(rows: Rows) -> Rows:
    """Add rows of weight 0."""
    X, count = dense_if_small(rows.X), len(rows.y)
    if count >= _ROWS or X.shape[1] > _ROWS:
        return rows._replace(X=X)
    index = np.minimum(np.arange(_ROWS), count - 1)
    return Rows(X[index], rows.y[index], np.pad(rows.weights, (0, _ROWS - count)))


def with_more_columns(X: Any) -> Any:
    """Add columns of zeros, whose coefficients stay 0."""
    X, missing = dense_if_small(X), _COLUMNS - X.shape[1]
    return (
        np.pad(X, ((0, 0), (0, missing)))
        if missing > 0 and X.size <= _SMALL and isinstance(X, np.ndarray)
        else X
    )


def solve(
    rows: Rows, loss: Any, penalty: Penalty, start: Any = None, widen: bool = True, **options: Any
) -> Solved:
    """`fit`. Without ``widen`` the columns stay as they are, for a penalty that counts them."""
    features, (X, y, weights) = rows.X.shape[1], with_more_rows(rows)
    X = with_more_columns(X) if widen else X
    if start is not None:
        if start.shape[-1] != features:
            raise ValueError(f"warm_start needs the same {start.shape[-1]} features as before")
        start = np.pad(np.atleast_2d(start).T, ((0, X.shape[1] - features), (0, 0)))
        start = start[:, 0] if y.ndim == 1 and start.shape[1] == 1 else start
    with sklearn_warnings():
        result = fit(X, y, loss, penalty, sample_weight=weights, start=start, **options)
    return Solved.of(result, features)


def limits(model: Any) -> dict[str, Any]:
    """An estimator's stopping rules, as the library's arguments."""
    return {"tol": model.tol, "max_steps": getattr(model, "max_iter", None)}
