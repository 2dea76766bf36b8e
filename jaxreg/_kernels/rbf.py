"""The RBF kernel, exp(−gamma·‖a − b‖²): from short rows' differences, and long rows' products."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxreg._core.limits import usable_cores
from jaxreg._kernels.rows import dense, squared_norms
from jaxreg._native.library import core

_FAR = 8  # gamma·‖a − centre‖², beyond which the expanded square loses digits
_PAIRS = 2**18  # entries of the differences that are taken at once


def are_short(rows: Any) -> bool:
    return isinstance(rows, np.ndarray) and bool(core()) and rows.shape[1] <= core().SHORT_ROW


def against(B: Any, gamma: Any) -> Callable[[Any], Any]:
    """The function A ↦ k(A, B), for rows in float64."""
    if not are_short(B):
        return _by_products(B, gamma)

    def between(A: Any) -> np.ndarray:
        values = np.empty((A.shape[0], len(B)))
        core().gaussians(dense(A), B, gamma, values, usable_cores())
        return values

    return between


def times(A: Any, B: np.ndarray, gamma: Any, coef: np.ndarray) -> np.ndarray:
    """k(A, B)·coef for a vector, on rows that `are_short`. No entry is stored."""
    product = np.empty(A.shape[0])
    core().sum_gaussians(dense(B), dense(A), gamma, dense(coef), product, usable_cores())
    return product


def _by_products(B: Any, gamma: Any) -> Callable[[Any], Any]:
    """With two more columns, one product gives the exponents."""
    is_dense = isinstance(B, np.ndarray) and len(B) > 0
    if is_dense:
        sample = np.sort(B[:: -(-len(B) // 9)], axis=0)
        centre = sample[len(sample) // 2]  # or large means would cancel
        shifted = B - centre
        right = np.column_stack([shifted, np.ones(len(B)), squared_norms(shifted)]).T

    def between(A: Any) -> Any:
        if is_dense and isinstance(A, np.ndarray):
            left = A - centre
            squares = squared_norms(left)
            exponents = (gamma * np.column_stack([2 * left, -squares, -np.ones(len(A))])) @ right
        else:
            squares = squared_norms(A)
            exponents = dense((2 * gamma * A) @ B.T)
            exponents -= gamma * squares[:, None]
            exponents -= gamma * squared_norms(B)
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
        exponents[i, j] = -gamma * squared_norms(A[i] - B[j])
