"""Sequential minimal optimization on a working set. It finds which rows are at their bounds."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._core.arrays import repeat_while
from jaxreg._kernels.dual import Dual
from jaxreg._kernels.matrix import KernelMatrix

SIZE = 128  # of a working set, with one slot that stands for the lack of an intercept
_REDUCTION = 0.1


def improve_pairs(dual: Dual, matrix: KernelMatrix, a: np.ndarray, pull: np.ndarray) -> np.ndarray:
    """a, after steps among the rows that most want to rise and to fall."""
    rows = np.union1d(_largest(pull, a < dual.upper), _largest(-pull, a > dual.lower))
    count = len(rows)
    hessian, vectors = np.zeros((SIZE, SIZE)), np.zeros((4, SIZE))
    hessian[:count, :count] = matrix.among(rows)
    hessian[range(count), range(count)] += dual.ridge[rows]
    vectors[:, :count] = a[rows], pull[rows], dual.lower[rows], dual.upper[rows]
    if not dual.has_intercept:  # a partner that takes up any sum at no cost
        vectors[2:, -1] = -np.inf, np.inf
    a = a.copy()
    a[rows] = np.asarray(_ascend(hessian, vectors))[:count]
    return a


def _largest(values: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    rows, count = np.flatnonzero(allowed), SIZE // 2 - 1
    return rows if len(rows) <= count else rows[np.argpartition(values[rows], -count)[-count:]]


@jax.jit
def _ascend(hessian: Array, vectors: Array) -> Array:
    start, pull, lower, upper = vectors
    diagonal, slots = jnp.diagonal(hessian), jnp.arange(SIZE)
    least_bend = 1e-14 * jnp.abs(diagonal).max() + 1e-100

    def spread(a: Array, pull: Array) -> Array:
        return (
            jnp.where(a < upper, pull, -jnp.inf).max() - jnp.where(a > lower, pull, jnp.inf).min()
        )

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        a, pull, _ = state
        # The row that most wants to rise, and the partner with which it gains most.
        i = lax.argmax(jnp.where(a < upper, pull, -jnp.inf), 0, np.int32)
        slopes = jnp.where(a > lower, jnp.maximum(pull[i] - pull, 0), 0)
        bends = jnp.maximum(diagonal[i] + diagonal - 2 * hessian[i], least_bend)
        j = lax.argmax(slopes**2 / bends, 0, np.int32)
        above, below = upper[i] - a[i], a[j] - lower[j]
        length = jnp.minimum(slopes[j] / bends[j], jnp.minimum(above, below))
        a = jnp.where(slots == i, jnp.where(length == above, upper, a + length), a)
        a = jnp.where(slots == j, jnp.where(length == below, lower, a - length), a)
        return a, pull - length * (hessian[i] - hessian[j]), slopes[j]

    first = spread(start, pull)
    end, _ = repeat_while(lambda s: s[2] > _REDUCTION * first, step, (start, pull, first), 2 * SIZE)
    return end[0]
