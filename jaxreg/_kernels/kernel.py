"""Kernel functions."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

from jaxreg._core import checks
from jaxreg._core.resources import require_room
from jaxreg._core.sparse import intact
from jaxreg._native.library import core

_KINDS = ("linear", "polynomial", "rbf", "sigmoid", "precomputed")
_SCALED = ("polynomial", "rbf", "sigmoid")  # those with a gamma
_FAR = 8  # gamma·‖a − centre‖², beyond which the expanded square loses digits
_PAIRS = 2**18  # entries of the differences that are taken at once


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
        A, B = _in_float64(intact("A", A)), _in_float64(intact("B", B))
        remedy = "pass kernel= to fit, which computes it in blocks"
        require_room("the kernel matrix", A.shape[0] * B.shape[0], float, remedy)
        return self._against(B)(A)

    def _against(self, B: Any) -> Callable[[Any], Any]:
        """The function A ↦ k(A, B), with the work on B alone done once."""
        if self.kind == "precomputed":
            raise ValueError("a precomputed kernel has no formula to evaluate")
        if self.gamma is None and self.kind in _SCALED:
            raise ValueError("give the Kernel a gamma, or use the kernel of a fit")
        B = _in_float64(B)
        between = _rbf(B, self.gamma) if self.kind == "rbf" else lambda A: self._between(A, B)
        return lambda A: between(_in_float64(A))

    def _between(self, A: Any, B: Any) -> Any:
        if callable(self.kind):
            values = _dense(intact("kernel(A, B)", self.kind(A, B)))
            if values.shape != (shape := (A.shape[0], B.shape[0])):
                raise ValueError(f"kernel(A, B) must have shape {shape}, not {values.shape}")
            return values
        return self._of_products(_dense(A @ B.T))

    def _precisely_against(self, B: Any) -> Callable[[Any], Any]:
        """`_against` in extended precision, for a kernel with a formula. It is slow."""
        B = _dense(B).astype(np.longdouble)
        if self.kind != "rbf":
            return lambda A: self._of_products(_dense(A) @ B.T)
        return lambda A: np.exp(np.array([-_squares(B - row) for row in _dense(A)]) * self.gamma)

    def _of_products(self, products: Any) -> Any:
        if self.kind == "linear":
            return products
        inner = self.gamma * products + self.coef0
        return np.tanh(inner) if self.kind == "sigmoid" else inner**self.degree

    def _for(self, X: Any, weights: np.ndarray) -> "Kernel":
        """The kernel with its default ``gamma`` worked out."""
        if self.gamma is not None or self.kind not in _SCALED:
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
    return np.einsum("ij,ij->i", X, X) if isinstance(X, np.ndarray) else (X * X).sum(axis=1)


def _rbf(B: Any, gamma: Any) -> Callable[[Any], Any]:
    """A ↦ exp(−gamma·‖a − b‖²). With two more columns, one product gives the exponents."""
    is_dense = isinstance(B, np.ndarray) and len(B) > 0
    if is_dense:
        sample = np.sort(B[:: -(-len(B) // 9)], axis=0)
        centre = sample[len(sample) // 2]  # or large means would cancel
        shifted = B - centre
        right = np.column_stack([shifted, np.ones(len(B)), _squares(shifted)]).T

    def between(A: Any) -> Any:
        if is_dense and isinstance(A, np.ndarray):
            left = A - centre
            squares = _squares(left)
            exponents = (gamma * np.column_stack([2 * left, -squares, -np.ones(len(A))])) @ right
        else:
            squares = _squares(A)
            exponents = _dense((2 * gamma * A) @ B.T)
            exponents -= gamma * squares[:, None]
            exponents -= gamma * _squares(B)
        _mend_cancelled(exponents, A, B, gamma, gamma * squares)
        return _decay(np.ascontiguousarray(exponents))

    return between


def _decay(exponents: np.ndarray) -> Any:
    """exp(min(exponents, 0)), in place. NumPy's exp has vector code only for AVX-512."""
    if not core():
        return np.exp(np.minimum(exponents, 0, out=exponents), out=exponents)
    core().decay(exponents)
    return exponents


def _mend_cancelled(exponents: np.ndarray, A: Any, B: Any, gamma: float, sizes: Any) -> None:
    """Take differences for rows that are near each other, but whose squares have great sizes."""
    far = np.flatnonzero(sizes > _FAR)
    if not len(far):
        return
    floor = -np.log(sizes[far] / _FAR) - 1e-13 * sizes[far]
    rows, columns = np.nonzero(exponents[far] > floor[:, None])
    is_dense = isinstance(A, np.ndarray) or isinstance(B, np.ndarray)
    width = A.shape[1] if is_dense else max(np.diff(M.indptr).max(initial=1) for M in (A, B))
    size = max(_PAIRS // width, 1)
    for start in range(0, len(rows), size):
        i, j = far[rows[start : start + size]], columns[start : start + size]
        exponents[i, j] = -gamma * _squares(A[i] - B[j])
