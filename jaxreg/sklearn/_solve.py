"""Calls into the library, and its results in scikit-learn's layout."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import sklearn.exceptions

from jaxreg._core import status
from jaxreg._core.boundary import WARNING_CLASS, warn
from jaxreg._linear.fit import fit
from jaxreg._penalties.elementwise import box, elastic_net
from jaxreg._penalties.penalty import Penalty
from jaxreg.sklearn._base import Samples

_SMALL = 2**16  # entries, up to which a sparse matrix is made dense for the closed form


class ConvergenceWarning(status.ConvergenceWarning, sklearn.exceptions.ConvergenceWarning):
    """Filters for either library's warning catch this one."""

    def __init__(self, message: str = "") -> None:
        super().__init__(message.replace("max_steps (epochs for SGD)", "max_iter"))


@contextlib.contextmanager
def sklearn_warnings() -> Iterator[None]:
    token = WARNING_CLASS.set(ConvergenceWarning)
    try:
        yield
    finally:
        WARNING_CLASS.reset(token)


class Estimate(NamedTuple):
    """In scikit-learn's layout: ``coef`` has the features on its last axis."""

    coef: Any
    intercept: Any
    steps: Any
    gap: Any  # a bound on the duality gap

    @classmethod
    def of(cls, result: Any) -> "Estimate":
        """From a `Fit` or a `Path`."""
        coef = result.coef.swapaxes(-1, -2) if result._has_outputs else result.coef
        steps, gap = np.maximum(result.steps, 1), result.residual * np.abs(result.value)
        return cls(np.ascontiguousarray(coef), result.intercept, steps, gap)


def net(l1_ratio: float, positive: bool = False) -> Penalty:
    """The elastic net, in one structure whatever its settings."""
    return elastic_net(l1_ratio) + box(0.0 if positive else -np.inf)


def is_small(X: Any) -> bool:
    return bool(X.shape[0] * X.shape[1] <= _SMALL)


def dense_if_small(X: Any) -> Any:
    return X.toarray() if scipy.sparse.issparse(X) and is_small(X) else X


def solve(
    rows: Samples, loss: Any, penalty: Penalty, start: Any = None, **options: Any
) -> Estimate:
    """`fit`, from a ``start`` in scikit-learn's layout."""
    X, y, weights = rows
    if start is not None:
        if start.shape[-1] != X.shape[1]:
            raise ValueError(f"warm_start needs the same {start.shape[-1]} features as before")
        start = np.atleast_2d(start).T
        start = start[:, 0] if y.ndim == 1 and start.shape[1] == 1 else start
    with sklearn_warnings():
        solved = Estimate.of(
            fit(X, y, loss, penalty, sample_weight=weights, start=start, **options)
        )
    if not np.isfinite(solved.coef).all():
        raise ValueError("the fit overflowed to non-finite coefficients; scale X and y")
    return solved


def warn_of_no_steps() -> None:
    warn("max_iter is 0, so nothing was fitted; raise max_iter.", ConvergenceWarning)


def limits(model: Any) -> dict[str, Any]:
    """An estimator's stopping rules, as the library's arguments."""
    return {"tol": model.tol, "max_steps": getattr(model, "max_iter", None)}
