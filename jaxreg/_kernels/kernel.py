"""Kernel functions."""

import dataclasses
from typing import Any

import numpy as np
import scipy.sparse

from jaxreg._core import checks
from jaxreg._core.resources import require_room

_KINDS = ("linear", "polynomial", "rbf", "sigmoid", "precomputed")


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A kernel k(a, b). Calling it on (m, features) and (n, features) gives the (m, n) matrix.

    ========================  ===============================================================
    ``"linear"``              a·b
    ``"polynomial"``          (gamma·a·b + coef0)^degree
    ``"rbf"``                 exp(−gamma·‖a − b‖²)
    ``"sigmoid"``             tanh(gamma·a·b + coef0)
    ``"precomputed"``         X itself holds the kernel between its rows and the training rows
    ``kind(A, B)``            the matrix that this function returns
    ========================  ===============================================================

    In a fit, ``gamma`` is by default 1 / (features · the variance of all entries of X).

    >>> jr.Kernel("polynomial", gamma=1, degree=2, coef0=1)([[1, 2]], [[3, 0], [0, 0]])
    array([[16.,  1.]])
    """

    kind: Any = "rbf"
    _: dataclasses.KW_ONLY
    gamma: float | None = None
    degree: int = 3
    coef0: float = 0.0

    def __post_init__(self) -> None:
        if not callable(self.kind) and not (isinstance(self.kind, str) and self.kind in _KINDS):
            raise ValueError(f"kernel must be a function or one of {_KINDS}, not {self.kind!r}")
        if self.gamma is not None:
            checks.number("gamma", self.gamma)
        checks.count("degree", self.degree, 0)
        checks.finite("coef0", checks.numeric("coef0", self.coef0))

    def __call__(self, A: Any, B: Any) -> Any:
        A, B = _in_float64(A), _in_float64(B)
        remedy = "pass kernel= to fit, which computes it in blocks"
        require_room("the kernel matrix", A.shape[0] * B.shape[0], float, remedy)
        if callable(self.kind):
            values = _dense(self.kind(A, B))
            if values.shape != (shape := (A.shape[0], B.shape[0])):
                raise ValueError(f"kernel(A, B) must have shape {shape}, not {values.shape}")
            return values
        if self.kind == "precomputed":
            raise ValueError("a precomputed kernel has no formula to evaluate")
        if self.kind == "linear":
            return _dense(A @ B.T)
        if self.gamma is None:
            raise ValueError("give the Kernel a gamma, or use the kernel of a fit")
        if self.kind == "rbf":
            distances = _squared_distances(A, B)
            distances *= -self.gamma
            return np.exp(distances, out=distances)
        inner = self.gamma * _dense(A @ B.T) + self.coef0
        return np.tanh(inner) if self.kind == "sigmoid" else inner**self.degree

    def _for(self, X: Any, weights: np.ndarray) -> "Kernel":
        """The kernel with its default ``gamma`` worked out."""
        if self.gamma is not None or self.kind not in ("polynomial", "rbf", "sigmoid"):
            return self
        X, features = _in_float64(X), X.shape[1]
        mean = (weights @ X).mean()
        if scipy.sparse.issparse(X):
            variance = weights @ _squares(X) / features - mean**2
        else:
            variance = weights @ _squares(X - mean) / features
        return dataclasses.replace(self, gamma=1 / (features * variance) if variance > 0 else 1.0)


def _in_float64(X: Any) -> Any:
    is_sparse = scipy.sparse.issparse(X)
    return scipy.sparse.csr_array(X, dtype=float) if is_sparse else np.asarray(X, float)


def _dense(values: Any) -> np.ndarray:
    return np.asarray(values.toarray() if scipy.sparse.issparse(values) else values, float)


def _squares(X: Any) -> Any:
    return (X * X).sum(axis=1)


def _squared_distances(A: Any, B: Any) -> Any:
    if isinstance(A, np.ndarray) and isinstance(B, np.ndarray) and len(B):
        centre = np.median(B[:: -(-len(B) // 9)], axis=0)  # or large means would cancel
        A, B = A - centre, B - centre
    distances = _dense((-2 * A) @ B.T)
    distances += _squares(A)[:, None]
    distances += _squares(B)
    return np.maximum(distances, 0, out=distances)
