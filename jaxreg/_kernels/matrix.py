"""The kernel between training rows: stored if it fits the budget, else computed in blocks."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.sparse

from jaxreg._core.blas import blas_threads
from jaxreg._kernels import rbf
from jaxreg._kernels.kernel import Kernel
from jaxreg._kernels.rows import dense
from jaxreg._native.library import core

_BLOCK = 2**18  # entries computed at once, which stay in the processor's cache
_BATCH = 48  # rows stored at once
_BLOCK_COST = 2  # of an entry that is used once, in those of new rows
_MOST_EXTENDED = 2**27  # products in extended precision, which take about a second
EXTENDED_GAIN = float(np.finfo(np.longdouble).eps / np.finfo(float).eps)  # 1 on some processors


@dataclasses.dataclass(frozen=True, eq=False)
class Basis:
    """The functions k(·, row) of the training rows, which a kernel machine's ``coef`` weights."""

    kernel: Kernel
    rows: Any  # None for a precomputed kernel
    shape: tuple[int, int]  # of the training X

    def against(self, columns: np.ndarray | slice) -> Callable[[Any], Any]:
        """The function from rows to the kernel between them and the training rows ``columns``."""
        if self.rows is None:
            return lambda X: dense(X[:, columns])
        between = self.kernel._against(self.rows[columns])
        return lambda X: _finite(between(X))

    def times(self, X: Any, coef: np.ndarray) -> np.ndarray:
        """k(X, training rows)·coef, skipping the rows of ``coef`` that are 0."""
        used = np.flatnonzero(coef.any(axis=tuple(range(1, coef.ndim))))
        product = np.zeros((X.shape[0], *coef.shape[1:]))
        if len(used) and coef.size == len(coef) and self.kernel._is_cheap(self.rows):
            rows, factors = self.rows[used], coef[used].ravel()
            for part in _blocks(X.shape[0], len(used) // 128 + 1):  # short calls, for Ctrl-C
                sums = rbf.times(X[part], rows, self.kernel.gamma, factors)
                product.reshape(-1)[part] = _finite(sums)
        elif len(used):
            between, factors = self.against(used), coef[used]
            for part in _blocks(X.shape[0], len(used)):
                product[part] = between(X[part]) @ factors
        return product


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values.sum()):
        raise ValueError("the kernel has values that are not finite; scale X, or lower gamma")
    return values


def _blocks(rows: int, width: int) -> Iterator[slice]:
    size = max(_BLOCK // width, 32)
    return (slice(start, start + size) for start in range(0, rows, size))


class KernelMatrix:
    """Stored rows are computed on first use, so a fit pays for little but its support vectors."""

    def __init__(self, kernel: Kernel, X: Any, memory: float, is_shared: bool) -> None:
        """It ``is_shared`` if several tasks use it, side by side."""
        n_rows, is_given = X.shape[0], kernel.kind == "precomputed"
        if is_given and X.shape != (n_rows, n_rows):
            raise ValueError(f"with a precomputed kernel, X must be square, not {X.shape}")
        self.basis = Basis(kernel, None if is_given else X.copy(), X.shape)
        self._X, self._lock, every = X, threading.Lock(), np.arange(n_rows)
        self._is_shared = is_shared
        self._stored: Any = None
        self._slots = every.copy()  # where each row is stored, or −1 until it is
        is_formula = not is_given and not callable(kernel.kind)
        if is_given and isinstance(X, np.ndarray):
            self._stored = np.require(X, float, ["C", "A"])
        elif 8 * n_rows**2 <= memory:
            # NumPy asks for huge pages. With small ones, faults cost as much as the kernel does.
            self._stored = np.empty((n_rows, n_rows))
            self._whole_rows = self.basis.against(slice(None))
            if is_formula:
                self._slots[:] = -1
            else:
                for part in _blocks(n_rows, n_rows):
                    self._stored[part] = self._whole_rows(X[part])
        self.diagonal = np.ones(n_rows)
        if kernel.kind != "rbf":
            with self.threads():
                for part in _blocks(n_rows, 2048 if is_formula else 1024):
                    self.diagonal[part] = self._diagonal(every[part], is_formula)
        # An entry's rounding is in proportion to the product of its row's and its column's root.
        power = max(kernel.degree, 1) if kernel.kind == "polynomial" else 1
        self.root = np.sqrt(power * np.abs(self.diagonal))

    def _diagonal(self, rows: np.ndarray, is_formula: bool) -> np.ndarray:
        """Part of the diagonal. The block around it shows up a user's asymmetric kernel."""
        block = self._computed(rows) if is_formula else self.among(rows)
        if not is_formula and np.abs(block - block.T).max() > 1e-5 * np.abs(block).max():
            raise ValueError("the kernel must be symmetric: k(a, b) = k(b, a)")
        return np.asarray(block.diagonal())

    def threads(self, factored: int = 0) -> contextlib.AbstractContextManager[None]:
        """One BLAS thread for narrow X and few ``factored`` rows: more would wait on each other."""
        is_small = factored < 1024 and (self.basis.rows is None or self._X.shape[1] < 128)
        return blas_threads(1) if is_small else contextlib.nullcontext()

    def among(self, rows: np.ndarray) -> Any:
        """K[rows][:, rows]."""
        if self._stored is None:
            return self._computed(rows)
        return self._stored.take(self._fetch(rows)[:, None] * len(self._stored) + rows)

    def holding(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A matrix, and the rows and columns of it that are K[rows][:, rows]."""
        # Many of the rows will never move, so a few new ones already cost more than the block.
        # Tasks that share the store must not round by which of them came first.
        new = 0 if self._is_shared else np.count_nonzero(self._slots[rows] < 0) * len(self._slots)
        if self._stored is None or new > _BLOCK_COST * len(rows) ** 2:
            every = np.arange(len(rows))
            return np.require(self._computed(rows), float, ["C", "A"]), every, every
        return self._stored, self._fetch(rows), rows

    def _computed(self, rows: np.ndarray) -> Any:
        return self.basis.against(rows)(self._X[rows])

    def times(self, coef: np.ndarray) -> Any:
        """K·coef for a vector, reading only the rows of its non-zero entries."""
        if self._stored is None:
            return self.basis.times(self._X, coef)
        used, product = np.flatnonzero(coef), np.zeros(len(coef))
        slots, factors = self._fetch(used), coef[used]
        if not core():
            row = scipy.sparse.csr_array((factors, slots, [0, len(used)]), (1, len(coef)))
            return (row @ self._stored)[0]
        for part in _blocks(len(used), len(coef) // 256 + 1):  # short calls, for Ctrl-C
            core().add_rows(self._stored, slots[part], factors[part], product)
        return product

    def precise_times(self, rows: np.ndarray, coef: np.ndarray) -> np.ndarray | None:
        """(K·coef)[rows], worked out in extended precision; None if that would take long."""
        used, kernel, X = np.flatnonzero(coef), self.basis.kernel, self._X
        is_formula = self.basis.rows is not None and not callable(kernel.kind)
        cost = len(used) * (X.shape[1] * is_formula + 8)
        if not 0 < len(rows) * cost <= _MOST_EXTENDED or cost > _MOST_EXTENDED // 32:
            return None
        between = kernel._precisely_against(X[used]) if is_formula else self.basis.against(used)
        is_stored = self._stored is not None and not is_formula
        factors, product = coef[used].astype(np.longdouble), np.zeros(len(rows))
        for part in _blocks(len(rows), len(used)):
            block = self._stored[np.ix_(rows[part], used)] if is_stored else between(X[rows[part]])
            product[part] = block @ factors
        return product

    def _fetch(self, rows: np.ndarray) -> np.ndarray:
        """The slots of ``rows``, which are stored side by side to touch little memory."""
        with self._lock:
            missing = rows[self._slots[rows] < 0]
            for start in range(0, len(missing), _BATCH):
                batch, first = missing[start : start + _BATCH], self._slots.max() + 1
                # Products of one shape round alike, whichever fold asks for a row first.
                values = self._whole_rows(self._X[np.resize(batch, _BATCH)])
                self._stored[first : first + len(batch)] = values[: len(batch)]
                self._slots[batch] = first + np.arange(len(batch))
            slots: np.ndarray = self._slots[rows]
        return slots
