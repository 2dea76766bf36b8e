"""Sequential minimal optimization on a working set. It finds which rows are at their bounds."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._core.arrays import bucket, repeat_while
from jaxreg._kernels.dual import Dual
from jaxreg._kernels.matrix import KernelMatrix
from jaxreg._native.library import core

_SMALLEST, _LARGEST = 128, 2048  # working sets; one slot stands for the lack of an intercept
_SPARE = 192  # rows beside the free ones; each costs a row of the kernel, even if it stays at 0
_REDUCTION = 1e-3  # of the steepest slope, on one working set
_SWEEPS = 16  # the most steps, for each row of it


def working_size(n_free: int, memory: float) -> int:
    """Room for all free rows and some more. Sets that leave free rows out undo each other."""
    most = min(_LARGEST, bucket(int((memory / 96) ** 0.5), _SMALLEST))
    wanted = n_free + n_free // 8 + _SPARE
    return min(wanted if core() else bucket(wanted, _SMALLEST, bits=2), most)


def improve_pairs(
    dual: Dual, matrix: KernelMatrix, a: np.ndarray, gradient: np.ndarray, size: int
) -> tuple[np.ndarray, int]:
    """a, after steps among the ``size`` rows that most want to rise and to fall; their count."""
    rows = _working_set(dual, a, gradient, size - 1)
    count = len(rows)
    vectors = np.zeros((5, count + 1 if core() else size))
    vectors[:, :count] = (
        a[rows],
        gradient[rows],
        dual.lower[rows],
        dual.upper[rows],
        dual.ridge[rows],
    )
    if not dual.has_intercept:  # a partner that takes up any sum at no cost
        vectors[2:4, -1] = -np.inf, np.inf
    if core():
        steps = core().ascend_pairs(*matrix.holding(rows), vectors, _REDUCTION, _SWEEPS * size)
    else:
        with jax.enable_x64(True):
            vectors[0], steps = _ascend(np.pad(matrix.among(rows), (0, size - count)), vectors)
    a = a.copy()
    a[rows] = vectors[0, :count]
    return a, int(steps)


def _working_set(dual: Dual, a: np.ndarray, gradient: np.ndarray, size: int) -> np.ndarray:
    """The free rows, if they leave room, and those of the rest that most want to move."""
    can_rise, can_fall = a < dual.upper, a > dual.lower
    chosen = can_rise & can_fall
    chosen &= np.count_nonzero(chosen) <= size - _SMALLEST // 4
    half = (size - int(chosen.sum())) // 2
    chosen[_largest(gradient, can_rise & ~chosen, half)] = True
    chosen[_largest(-gradient, can_fall & ~chosen, half)] = True
    return np.flatnonzero(chosen)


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
def _ascend(kernel: Array, vectors: Array) -> tuple[Array, Array]:
    start, gradient, lower, upper, ridge = vectors
    hessian = kernel + jnp.diag(ridge)
    diagonal, slots = jnp.diagonal(hessian), jnp.arange(len(start))
    least_curvature = 1e-14 * jnp.abs(diagonal).max() + 1e-100
    gradient -= jnp.where(start < upper, gradient, -jnp.inf).max()  # only differences matter
    first = -jnp.where(start > lower, gradient, jnp.inf).min()

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        a, gradient, _ = state
        # The row that most wants to rise, and the partner with which it gains most.
        i = _near_argmax(jnp.where(a < upper, gradient, -jnp.inf))
        slopes = jnp.where(a > lower, jnp.maximum(gradient[i] - gradient, 0), 0)
        curvatures = jnp.maximum(diagonal[i] + diagonal - 2 * hessian[i], least_curvature)
        j = _near_argmax(slopes**2 / curvatures)
        above, below = upper[i] - a[i], a[j] - lower[j]
        length = jnp.minimum(slopes[j] / curvatures[j], jnp.minimum(above, below))
        a = jnp.where(slots == i, jnp.where(length == above, upper, a + length), a)
        a = jnp.where(slots == j, jnp.where(length == below, lower, a - length), a)
        return a, gradient - length * (hessian[i] - hessian[j]), slopes[j]

    cap = _SWEEPS * len(start)
    end, steps = repeat_while(
        lambda s: s[2] > _REDUCTION * first, step, (start, gradient, first), cap
    )
    return end[0], steps
