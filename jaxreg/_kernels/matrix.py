"""The kernel between training rows: stored if it fits the budget, else computed in blocks."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse

from jaxreg._kernels.kernel import Kernel

_BLOCK = 2**18  # entries computed at once, which stay in the processor's cache


@dataclasses.dataclass(frozen=True, eq=False)
class Basis:
    """The functions k(·, row) of the training rows, which a kernel machine's ``coef`` weights."""

    kernel: Kernel
    rows: Any  # None for a precomputed kernel
    shape: tuple[int, int]  # of the training X

    def between(self, X: Any, columns: np.ndarray) -> Any:
        """The kernel between the rows of ``X`` and the training rows ``columns``."""
        if self.rows is None:
            values = X[:, columns].toarray() if scipy.sparse.issparse(X) else X[:, columns]
            return np.asarray(values, float)
        values = self.kernel(X, self.rows[columns])
        if not np.isfinite(values.sum()):
            raise ValueError("the kernel has values that are not finite; scale X, or lower gamma")
        return values

    def times(self, X: Any, coef: np.ndarray) -> np.ndarray:
        """k(X, training rows)·coef, skipping the rows of ``coef`` that are 0."""
        used = np.flatnonzero(coef.reshape(len(coef), -1).any(axis=1))
        product = np.zeros((X.shape[0], *coef.shape[1:]))
        for part in _blocks(X.shape[0], len(used)) if len(used) else ():
            product[part] = self.between(X[part], used) @ coef[used]
        return product


def _blocks(rows: int, width: int) -> Iterator[slice]:
    size = max(_BLOCK // width, 32)
    return (slice(start, start + size) for start in range(0, rows, size))


class KernelMatrix:
    def __init__(self, kernel: Kernel, X: Any, memory: float) -> None:
        n_rows, is_given = X.shape[0], kernel.kind == "precomputed"
        if is_given and X.shape != (n_rows, n_rows):
            raise ValueError(f"with a precomputed kernel, X must be square, not {X.shape}")
        self.basis = Basis(kernel, None if is_given else X.copy(), X.shape)
        self._X, self._stored, every = X, None, np.arange(n_rows)
        if is_given and isinstance(X, np.ndarray):
            self._stored = np.ascontiguousarray(X, float)
        elif 8 * n_rows**2 <= memory:
            self._stored = np.empty((n_rows, n_rows))
            for part in _blocks(n_rows, n_rows):
                self._stored[part] = self.basis.between(X[part], every)
        diagonals = []
        for part in _blocks(n_rows, 1024):
            block = self.among(every[part])
            if np.abs(block - block.T).max() > 1e-5 * np.abs(block).max():
                raise ValueError("the kernel must be symmetric: k(a, b) = k(b, a)")
            diagonals.append(block.diagonal().copy())
        self.diagonal = np.concatenate(diagonals)

    def among(self, rows: np.ndarray) -> Any:
        """K[rows][:, rows]."""
        if self._stored is None:
            return self.basis.between(self._X[rows], rows)
        return self._stored.take(rows[:, None] * len(self._stored) + rows)

    def times(self, coef: np.ndarray) -> Any:
        """K·coef for a vector, reading only the rows of its non-zero entries."""
        if self._stored is None:
            return self.basis.times(self._X, coef)
        return np.asarray(scipy.sparse.csr_array(coef[None]) @ self._stored)[0]
