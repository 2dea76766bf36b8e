"""Sequential minimal optimization on a working set. It finds which rows are at their bounds."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._core.arrays import bucket, repeat_while
from jaxreg._kernels.dual import Dual
from jaxreg._kernels.matrix import KernelMatrix

SMALLEST, _LARGEST = 128, 2048  # working sets; one slot stands for the lack of an intercept
_REDUCTION = 0.1


def working_size(n_free: int, memory: float) -> int:
    """Room for all free rows and some more. Sets that leave free rows out undo each other."""
    most = min(_LARGEST, bucket(int((memory / 96) ** 0.5), SMALLEST))
    return min(bucket(n_free + n_free // 8 + SMALLEST // 2, SMALLEST, bits=2), most)


def improve_pairs(
    dual: Dual, matrix: KernelMatrix, a: np.ndarray, pull: np.ndarray, size: int
) -> np.ndarray:
    """a, after steps among the ``size`` rows that most want to rise and to fall."""
    half = size // 2 - 1
    rows = np.union1d(_largest(pull, a < dual.upper, half), _largest(-pull, a > dual.lower, half))
    count = len(rows)
    hessian, vectors = np.zeros((size, size)), np.zeros((4, size))
    hessian[:count, :count] = matrix.among(rows)
    hessian[range(count), range(count)] += dual.ridge[rows]
    vectors[:, :count] = a[rows], pull[rows], dual.lower[rows], dual.upper[rows]
    if not dual.has_intercept:  # a partner that takes up any sum at no cost
        vectors[2:, -1] = -np.inf, np.inf
    a = a.copy()
    a[rows] = np.asarray(_ascend(hessian, vectors))[:count]
    return a


def _largest(values: np.ndarray, allowed: np.ndarray, count: int) -> np.ndarray:
    rows = np.flatnonzero(allowed)
    return rows if len(rows) <= count else rows[np.argpartition(values[rows], -count)[-count:]]


def _near_argmax(values: Array) -> Array:
    """argmax to 12 digits. With the index in a value's last bits, XLA vectorizes it: 4× as fast."""
    bits, mask = lax.bitcast_convert_type(values, jnp.int64), _LARGEST - 1
    ordered = bits ^ ((bits >> 63) & (2**63 - 1))  # as the floats are
    keys: Array = lax.optimization_barrier(ordered & ~mask | jnp.arange(len(values)))
    return keys.max() & mask


@jax.jit
def _ascend(hessian: Array, vectors: Array) -> Array:
    start, pull, lower, upper = vectors
    diagonal, slots = jnp.diagonal(hessian), jnp.arange(len(start))
    least_bend = 1e-14 * jnp.abs(diagonal).max() + 1e-100
    pull -= jnp.where(start < upper, pull, -jnp.inf).max()  # only differences matter
    first = -jnp.where(start > lower, pull, jnp.inf).min()

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        a, pull, _ = state
        # The row that most wants to rise, and the partner with which it gains most.
        i = _near_argmax(jnp.where(a < upper, pull, -jnp.inf))
        slopes = jnp.where(a > lower, jnp.maximum(pull[i] - pull, 0), 0)
        bends = jnp.maximum(diagonal[i] + diagonal - 2 * hessian[i], least_bend)
        j = _near_argmax(slopes**2 / bends)
        above, below = upper[i] - a[i], a[j] - lower[j]
        length = jnp.minimum(slopes[j] / bends[j], jnp.minimum(above, below))
        a = jnp.where(slots == i, jnp.where(length == above, upper, a + length), a)
        a = jnp.where(slots == j, jnp.where(length == below, lower, a - length), a)
        return a, pull - length * (hessian[i] - hessian[j]), slopes[j]

    cap = 4 * len(start)
    end, _ = repeat_while(lambda s: s[2] > _REDUCTION * first, step, (start, pull, first), cap)
    return end[0]
