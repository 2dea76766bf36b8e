"""Newton steps on the rows that are between their bounds. They finish what pairs make slow."""

from collections.abc import Callable

import numpy as np
import scipy.linalg
import scipy.sparse.linalg

from jaxreg._kernels.dual import Dual
from jaxreg._kernels.matrix import KernelMatrix

Linear = Callable[[np.ndarray], np.ndarray]

_MOST_STEPS = 8
_MOST_PRODUCTS = 500


def improve_face(
    dual: Dual, matrix: KernelMatrix, a: np.ndarray, gradient: np.ndarray, memory: float
) -> np.ndarray:
    """a, after an active-set method: a step stops at a bound, and the next has fewer free rows."""
    a, gradient = a.copy(), gradient.copy()
    for _ in range(_MOST_STEPS):
        free = np.flatnonzero(dual.is_free(a))
        if len(free) <= dual.has_intercept:
            break
        is_held = 24 * len(free) ** 2 <= memory
        times, solve = (_factored if is_held else _iterative)(dual, matrix, free)
        slope = gradient[free] - dual.has_intercept * gradient[free].mean()
        direction = solve(slope)
        direction -= dual.has_intercept * direction.mean()
        change = times(direction)
        rise, curvature = direction @ slope, direction @ change
        if not rise > 0:
            break
        wall = np.where(direction > 0, dual.upper[free], dual.lower[free])
        with np.errstate(divide="ignore", invalid="ignore"):
            reach = np.where(direction == 0, np.inf, (wall - a[free]) / direction)
        length = min(reach.min(), rise / curvature if curvature > 0 else np.inf)
        if not np.isfinite(length):
            break
        moved = np.clip(a[free] + length * direction, dual.lower[free], dual.upper[free])
        a[free] = np.where(reach <= length, wall, moved)
        gradient[free] -= length * change
        if length < reach.min():
            break
    return a


def _factored(dual: Dual, matrix: KernelMatrix, free: np.ndarray) -> tuple[Linear, Linear]:
    """The Hessian on the face and its inverse; with an intercept, both on vectors of sum 0."""
    hessian = matrix.among(free)
    size = np.abs(hessian.diagonal()).mean()
    hessian.flat[:: len(free) + 1] += dual.ridge[free]
    if dual.has_intercept:
        means = hessian.mean(axis=0)
        hessian -= means
        hessian -= (means - means.mean() - size / len(free))[:, None]
    # A singular face needs a little damping, and an indefinite kernel much.
    for damping in size * len(free) * np.array([1e-15, 1e-12, 1e-6, 1e-3, 1]):
        system = hessian.copy()
        system.flat[:: len(free) + 1] += damping
        factor, failed = scipy.linalg.lapack.dpotrf(system.T, overwrite_a=True, clean=False)
        if not failed:
            break
    return hessian.dot, np.copy if failed else lambda b: scipy.linalg.lapack.dpotrs(factor, b)[0]


def _iterative(dual: Dual, matrix: KernelMatrix, free: np.ndarray) -> tuple[Linear, Linear]:
    """The same, for a face too large to hold, by conjugate gradients."""

    def times(v: np.ndarray) -> np.ndarray:
        spread = np.zeros(len(dual.knot))
        spread[free] = v - dual.has_intercept * v.mean()
        image: np.ndarray = (matrix.times(spread) + dual.ridge * spread)[free]
        image -= dual.has_intercept * image.mean()
        return image

    operator = scipy.sparse.linalg.LinearOperator((len(free),) * 2, times, dtype=float)
    return times, lambda b: scipy.sparse.linalg.cg(operator, b, rtol=1e-6, maxiter=_MOST_PRODUCTS)[
        0
    ]
