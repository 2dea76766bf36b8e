"""The least time that a problem's arithmetic and memory traffic take on this machine."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse

from benchmarks.problems import Problem


class Work(NamedTuple):
    """Operations and bytes; or, of a machine, those per second."""

    operations: float
    bytes: float

    def seconds(self, machine: "Work") -> float:
        return max(self.operations / machine.operations, self.bytes / machine.bytes)


def _fastest(function: Callable[[Any], Any], array: np.ndarray) -> float:
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        compiled, array, seconds = jax.jit(function), jax.device_put(array), []
        for _ in range(6):
            start = time.perf_counter()
            compiled(array).block_until_ready()
            seconds.append(time.perf_counter() - start)
    return min(seconds)


def product_rate(dtype: type, size: int) -> float:
    """The FLOP/s of a plain matrix product, at full precision."""
    return 2 * size**3 / _fastest(lambda A: A @ A, np.ones((size, size), dtype))


def measure_machine() -> Work:
    large = np.ones(2**26)
    return Work(product_rate(np.float64, 2048), large.nbytes / _fastest(jax.numpy.sum, large))


def of_sweep(problem: Problem) -> Work:
    """One gradient for each fit, since a certificate needs one, with the input and the output.

    For the squared loss on tall data it comes from a Gram matrix that is formed once. Ridge needs
    that product only for the coefficients that it returns.
    """
    X, (rows, features) = problem.X, problem.X.shape
    targets, n_lams = problem.y[0].size, len(problem.lams)
    splits = 1 if problem.folds is None or not problem.l1_ratio else problem.folds.max() + 2
    fits, is_quadratic = n_lams * targets * splits, problem.loss == "squared"
    traffic = problem.y.nbytes + 8 * n_lams * features * targets
    traffic += 12 * X.size * n_lams if scipy.sparse.issparse(X) else X.nbytes
    if is_quadratic and rows > features:
        return Work(rows * features * (features + 2 * targets) + 2 * features**2 * fits, traffic)
    return Work((2 if rows < features else 4) * X.size * fits, traffic)
