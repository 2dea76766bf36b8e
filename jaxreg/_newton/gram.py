"""The squared loss on Gram matrices: many splits and targets at once, by matrix products.

Where they are too few to keep a device busy, each path is cut into segments that go side by side.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._backend import Cells, Job, padded
from jaxreg._core.arrays import divide, epsilon, sqrt
from jaxreg._core.module import PyTree
from jaxreg._core.precise import rounded_size
from jaxreg._core.status import status_of
from jaxreg._designs.system import System
from jaxreg._newton.certificate import Magnitudes, first_order_gap
from jaxreg._newton.hessian import Unfactored
from jaxreg._newton.lanes import scaled_penalty
from jaxreg._newton.method import Control, Result, along_path
from jaxreg._newton.quadratic import Minimum, Quadratic, minimize_quadratic, minimize_steadily
from jaxreg._newton.steps import on_line
from jaxreg._penalties.composite import Composite
from jaxreg._penalties.penalty import Penalty

_ARRAYS_PER_CELL = 32  # alive during a step
_MATRICES = 6  # for each split
_BUSY = {True: 2**19, False: 2**14}  # coefficients that keep an accelerator busy, or a core
_STEADY = 2**17  # coefficients in a batch that is too large for its members to adapt
_ROUNDS = 40
_SQUARINGS = 4


def entries_of_gram(features: int, n_lams: int) -> tuple[int, int]:
    """How many numbers `solve_systems` holds for each split, and for each path in one segment."""
    return _MATRICES * features**2, (_ARRAYS_PER_CELL + 3 * n_lams) * features


def count_segments(job: Job, n_paths: int, spare: int) -> int:
    """How many segments to cut so many paths into, with room for ``spare`` more numbers."""
    coefficients = n_paths * job.data.X.shape[1]
    wanted = -(-_BUSY[job.resources.by_products] // coefficients)
    return max(min(wanted, 1 + spare // (_ARRAYS_PER_CELL * coefficients), job.n_lams), 1)


@functools.partial(jax.jit, static_argnames="segments")
def solve_systems(
    systems: System, penalty: Penalty, control: Control, targets: Array, lams: Array, segments: int
) -> Cells:
    """Cells of shape (split, λ, [features,] target), from systems with a leading axis of splits."""
    length = -(-len(lams) // segments)
    cut = lams[padded(range(len(lams)), -(-len(lams) // length) * length)].reshape(-1, length)
    is_steady = systems.train.yx.size * len(cut) >= _STEADY
    tol = control.tol
    cap = jnp.minimum(control.max_steps, _ROUNDS * (1 + is_steady))

    def of_split(system: System) -> Cells:
        xx, yx, yy = system.scaled()
        hessian = Unfactored(jnp.maximum(xx.diagonal(), 0), xx)
        flattest = least_curvature(xx)
        limits = tol, cap, 1 / _largest_eigenvalue(_correlations(xx)) if is_steady else None

        def of_target(target: Array, yx: Array, yy: Array) -> tuple[Minimum, Array]:
            own = scaled_penalty(penalty, target, system.scale, yx)
            slope = sqrt(yy)
            one = jnp.ones_like(yy)
            rounding = 4 * epsilon(one) * slope
            norms = sqrt(hessian.diagonal)
            sizes = Magnitudes(norms, slope, rounding, one, yy / 2, jnp.int32(2))
            quadratic = Quadratic(hessian, jnp.zeros_like(yx), -yx, sizes)
            segments = _for_each(lambda lams: _along(quadratic, own, flattest, lams, *limits), cut)
            path: tuple[Minimum, Array] = jax.tree.map(
                lambda values: values.reshape(-1, *values.shape[2:])[: len(lams)], segments
            )
            return path

        best, value = _for_each(of_target, targets, yx, yy, axis=1)
        coef = best.w / system.scale
        level = system.level - coef @ system.rest
        coef = coef.swapaxes(1, 2)
        # The intercept that is returned is rounded, which matters where the means are large.
        size = rounded_size(level - system.centre @ coef, system.centre, coef)
        eps = epsilon(coef)
        residual = best.residual + divide((eps * size) ** 2 / 8, jnp.maximum(value, eps * yy / 2))
        residual = jnp.minimum(residual, 1)
        return Cells(coef, level, value, residual, status_of(residual, tol), best.rounds)

    return _for_each(of_split, systems)


def _for_each(function: Callable[..., Result], *arguments: PyTree, axis: int = 0) -> Result:
    """``jax.vmap``, unless there is one entry. Each level of it traces nested loops many times."""
    if len(jax.tree.leaves(arguments)[0]) > 1:
        return jax.vmap(function, out_axes=axis)(*arguments)
    found = function(*jax.tree.map(lambda values: values[0], arguments))
    stacked: Result = jax.tree.map(lambda values: jnp.expand_dims(values, axis), found)
    return stacked


def _along(
    quadratic: Quadratic,
    penalty: Composite,
    flattest: Array,
    lams: Array,
    tol: Array,
    cap: Array,
    step: Array | None,
) -> tuple[Minimum, Array]:
    """The minimum and the objective at each λ, each started from the two before it."""

    def at(known: tuple[Array, Array], three: Array) -> tuple[Any, tuple[Minimum, Array]]:
        own = penalty.times(three[2])
        start = own.project(on_line(*known, three)[0])
        problem = quadratic, own, tol, cap, start
        best = minimize_quadratic(*problem) if step is None else minimize_steadily(*problem, step)
        value = best.excess + own.cost(best.w)
        residual = jnp.maximum(best.residual, _proved_gap(quadratic, own, best.w, value, flattest))
        return (best.w, known[0]), (best._replace(residual=residual), value)

    before = jnp.concatenate([lams[:1], lams[:1], lams])
    threes = jnp.stack([before[:-2], before[1:-1], lams], axis=1)
    return along_path(at, (quadratic.anchor, quadratic.anchor), threes)


def _proved_gap(
    quadratic: Quadratic, penalty: Composite, w: Array, value: Array, flattest: Array
) -> Array:
    """It forgives no rounding: it is the duality gap as it stands, or by strong convexity."""
    gradient = quadratic.gradient_at(w)
    form = penalty.separable
    eps = epsilon(w)
    sizes = quadratic.sizes_at(w, gradient)
    norms = quadratic.sizes.norms
    noise = eps * (quadratic.sizes.slope + jnp.sqrt(jnp.sum((norms * w) ** 2))) * norms
    curvature = jnp.maximum(flattest - 8 * eps, 0) * norms**2 + form.l2
    slopes = jnp.abs(form.violation(w, gradient)) + noise
    by_convexity = jnp.sum(jnp.where(norms > 0, slopes**2 / curvature, 0))
    by_gap = first_order_gap(penalty, w, gradient, noise, sizes)
    return jnp.minimum(jnp.fmin(divide(by_convexity, 2 * value), by_gap), 1)


def least_curvature(xx: Array) -> Array:
    """A lower bound on the least eigenvalue of the correlations between the columns that vary."""
    factor = lax.linalg.cholesky(_correlations(xx))
    inverse = jax.scipy.linalg.cho_solve((factor, True), jnp.eye(len(xx), dtype=xx.dtype))
    # The factor is that of a matrix within this distance. It is NaN where that is singular.
    return jnp.fmax(1 / _largest_eigenvalue(inverse) - len(xx) ** 0.5 * epsilon(xx), 0)


def _correlations(xx: Array) -> Array:
    norms = sqrt(xx.diagonal())
    return jnp.where(jnp.eye(len(xx), dtype=bool), 1, divide(divide(xx, norms), norms[:, None]))


def _largest_eigenvalue(matrix: Array) -> Array:
    """The upper bound ‖matrix¹⁶‖^(1/16) in the Frobenius norm, which is within order^(1/32) of it.

    A GPU takes eigenvalues one matrix at a time, and slowly; this takes only products.
    """

    def square(unit: Array, _: None) -> tuple[Array, Array]:
        power = unit @ unit
        size = jnp.linalg.norm(power)
        return power / size, size

    first = jnp.linalg.norm(matrix)
    _, sizes = lax.scan(square, matrix / first, length=_SQUARINGS)
    roots = 0.5 ** jnp.arange(1, _SQUARINGS + 1, dtype=first.dtype)
    bound: Array = first * jnp.prod(sizes**roots)
    return bound
