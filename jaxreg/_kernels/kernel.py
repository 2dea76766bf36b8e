"""Kernel functions."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

from jaxreg._core import checks
from jaxreg._core.resources import require_room
from jaxreg._core.sparse import intact
from jaxreg._kernels import rbf
from jaxreg._kernels.rows import dense, in_float64, squared_norms

_KINDS = ("linear", "polynomial", "rbf", "sigmoid", "precomputed")
_SCALED = ("polynomial", "rbf", "sigmoid")  # those with a gamma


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
        A, B = in_float64(intact("A", A)), in_float64(intact("B", B))
        if not callable(self.kind) and not (A.ndim == 2 and A.shape[1:] == B.shape[1:]):
            raise ValueError(
                f"A and B must be matrices with the same features, not {A.shape} and {B.shape}"
            )
        remedy = "pass kernel= to fit, which computes it in blocks"
        require_room("the kernel matrix", A.shape[0] * B.shape[0], float, remedy)
        return self._against(B)(A)

    def _against(self, B: Any) -> Callable[[Any], Any]:
        """The function A ↦ k(A, B), with the work on B alone done once."""
        if self.kind == "precomputed":
            raise ValueError("a precomputed kernel has no formula to evaluate")
        if self.gamma is None and self.kind in _SCALED:
            raise ValueError("give the Kernel a gamma, or use the kernel of a fit")
        B = in_float64(B)
        if self.kind != "rbf":
            return lambda A: self._between(in_float64(A), B)
        between = rbf.against(B, self.gamma)
        return lambda A: between(in_float64(A))

    def _is_cheap(self, X: Any) -> bool:
        """Whether the entries between such rows cost less to compute than to store."""
        return self.kind == "rbf" and rbf.are_short(X)

    def _between(self, A: Any, B: Any) -> Any:
        if callable(self.kind):
            values = dense(intact("kernel(A, B)", self.kind(A, B)))
            if values.shape != (shape := (A.shape[0], B.shape[0])):
                raise ValueError(f"kernel(A, B) must have shape {shape}, not {values.shape}")
            return values
        return self._of_products(dense(A @ B.T))

    def _precisely_against(self, B: Any) -> Callable[[Any], Any]:
        """`_against` in extended precision, for a kernel with a formula. It is slow."""
        B = dense(B).astype(np.longdouble)
        if self.kind != "rbf":
            return lambda A: self._of_products(dense(A) @ B.T)
        return lambda A: np.exp(
            np.array([-squared_norms(B - row) for row in dense(A)]) * self.gamma
        )

    def _of_products(self, products: Any) -> Any:
        if self.kind == "linear":
            return products
        inner = self.gamma * products + self.coef0
        return np.tanh(inner) if self.kind == "sigmoid" else inner**self.degree

    def _for(self, X: Any, weights: np.ndarray) -> "Kernel":
        """The kernel with its default ``gamma`` worked out."""
        if self.gamma is not None or self.kind not in _SCALED:
            return self
        X, features = in_float64(X), X.shape[1]
        mean = (weights @ X).mean()
        if scipy.sparse.issparse(X):
            variance = weights @ squared_norms(X) / features - mean**2
        else:
            variance = weights @ squared_norms(X - mean) / features
        return dataclasses.replace(self, gamma=1 / (features * variance) if variance > 0 else 1.0)
