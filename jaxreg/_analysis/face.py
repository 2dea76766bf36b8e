"""The directions in which a solution can move, and the penalty's curvature along them.

Both are read off the Jacobian D of the prox, which the implicit derivatives use too: in units of
the root of the steps, an eigenvector with eigenvalue δ > 0 is free, with curvature 1/δ − 1.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from jaxreg._core.arrays import bucket, inverse_curvature, scatter
from jaxreg._penalties.composite import Composite

_MOST_COUPLED = 4096  # free coefficients under a penalty that couples them
_ROUNDING = 1e-6  # by which a coefficient on a bound may have left it, in float32 too


class Face(NamedTuple):
    basis: Any  # (coefficients, directions), sparse
    curvature: np.ndarray  # along each direction; the penalty does not couple them


def face_of(penalty: Composite, w: np.ndarray, gradient: np.ndarray, diagonal: np.ndarray) -> Face:
    """The face at the solution ``w``, where the loss has this gradient and Hessian diagonal."""
    if penalty.splits:
        raise ValueError(
            "degrees of freedom and leave-one-out need a penalty with an exact prox; use "
            "jr.cross_validate"
        )
    steps, start, is_free, curvature = _inspect(penalty, w, gradient, diagonal)
    free = np.flatnonzero(is_free)
    unit = np.sqrt(np.ravel(steps)[free])
    basis = scipy.sparse.csr_array((unit, (free, np.arange(len(free)))), (w.size, len(free)))
    if penalty.is_elementwise or not len(free):
        return Face(basis, np.ravel(curvature)[free] * unit**2)
    if len(free) > _MOST_COUPLED:
        raise ValueError(
            f"{len(free)} coefficients are free, but with a penalty that is not elementwise the "
            f"limit is {_MOST_COUPLED}; use jr.cross_validate"
        )
    entries = np.resize(free, bucket(len(free)))
    D, H = (
        np.asarray(m)[: len(free), : len(free)] for m in _couple(penalty, w, start, steps, entries)
    )
    slopes, vectors = np.linalg.eigh(D * unit[:, None] / unit)
    moves = slopes > 1e-12
    vectors = vectors[:, moves]
    bend = np.diag(1 / slopes[moves] - 1) + vectors.T @ (H * unit * unit[:, None]) @ vectors
    values, turn = np.linalg.eigh(bend)
    values[np.abs(values) < 1e-13 * max(1, np.abs(values).max(initial=0))] = 0
    return Face(basis @ scipy.sparse.csr_array(vectors @ turn), values)


@jax.jit
def _inspect(penalty: Composite, w: Array, gradient: Array, diagonal: Array) -> tuple[Array, ...]:
    steps, form = penalty.safe_steps(inverse_curvature(diagonal)), penalty.separable
    start = w - steps * (gradient + jax.grad(penalty.smooth_value)(w))
    if penalty.blocks:
        moved = jax.jvp(lambda u: penalty.prox(u, steps), (start,), (2 + scatter(w, 1.0),))[1]
        is_free = moved != 0
    else:
        margin = _ROUNDING * jnp.abs(w)
        is_free = (
            ((w != 0) | (form.l1 == 0)) & (w - margin > form.lower) & (w + margin < form.upper)
        )
    return steps, start, is_free, form.curvature(w)


@jax.jit
def _couple(
    penalty: Composite, w: Array, start: Array, steps: Array, entries: Array
) -> tuple[Array, Array]:
    """The transposed Jacobians of the prox and of the smooth terms' gradient, among ``entries``."""

    def among(function: Callable[[Array], Array], point: Array) -> Array:
        linear = jax.linearize(function, point)[1]

        def column(entry: Array) -> Array:
            unit = (jnp.arange(w.size) == entry).astype(w.dtype).reshape(w.shape)
            return jnp.ravel(linear(unit))[entries]

        columns: Array = jax.lax.map(column, entries, batch_size=8)
        return columns

    return among(lambda u: penalty.prox(u, steps), start), among(jax.grad(penalty.smooth_value), w)
