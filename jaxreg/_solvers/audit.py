"""A search for a lower point than one that looks stationary.

Along a narrow valley, as between two nearly equal columns, a gradient can be tiny far from the
bottom. A Newton step, H·d = −g, sees along the valley. Only a point that is really lower counts, so
a singular or indefinite Hessian refutes nothing by itself.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._core.arrays import apply_if, divide, epsilon, repeat_while
from jaxreg._solvers.problem import Point
from jaxreg._solvers.stationarity import ORIGIN, Stationarity

_ALWAYS_UP_TO = 256  # parameters; with more, the search costs about as much as the solve
_UNEVEN = 300
_MUCH_DATA = 2**20  # entries; from here on, saving products is worth a longer compilation
_MAX_PRODUCTS, _MAX_TRIALS = 500, 24


class Audited(Stationarity):
    def audit(self, point: Point, calibration: Array, residual: Array, tol: Array) -> Array:
        """``residual``; but if that is within ``tol``, no less than the shortfall that is found."""
        scale, is_due = calibration + jnp.abs(point.gradient), residual <= tol
        if point.x.size > _ALWAYS_UP_TO:
            # Large means and outliers show as uneven scales, or as terms that cancel.
            least = jnp.min(jnp.where(scale > 0, scale, jnp.inf))
            terms, value = jnp.sum(jnp.abs(point.x) * scale), self.problem.objective(point)
            is_due &= (scale.max() > _UNEVEN * least) | (terms > _UNEVEN * jnp.abs(value))
        return apply_if(is_due, lambda r: jnp.fmax(r, _shortfall(self, point, scale)), residual)


def _shortfall(measure: Stationarity, point: Point, scale: Array) -> Array:
    """How far the objective can be seen to fall, as a share of itself."""
    problem, x, eps = measure.problem, point.x, epsilon(point.x)
    penalty = problem.composite
    slope, value = measure.violation(point, scale), problem.objective(point)
    free, ridge = jnp.ones(x.shape, bool), jnp.zeros_like(x)
    if not problem.is_smooth:
        moves = (x != 0) if penalty.blocks else jnp.less(*penalty.separable.face(x))
        free, ridge = moves | (slope != 0), penalty.separable.l2

    try:
        # In reverse mode, since a loss with a custom_vjp has no other.
        _, pull = jax.vjp(lambda x: problem.at(x).gradient, x)
        jax.eval_shape(pull, x)
    except (TypeError, ValueError, NotImplementedError):  # the loss has no second derivative
        return jnp.zeros_like(value)

    def hessian(v: Array) -> Array:
        product: Array = pull(v)[0]
        return product + ridge * v

    extent = jnp.abs(jnp.sum(x * hessian(x))) + ORIGIN * jnp.sum(scale * jnp.abs(measure.start))
    # For least squares, these steps are near the inverses of the Hessian's diagonal.
    terms = jnp.sum(jnp.abs(x) * scale) + jnp.abs(value)
    steps = divide(divide(terms, scale), scale)
    if x.size <= _ALWAYS_UP_TO and sum(map(jnp.size, jax.tree.leaves(problem.data))) >= _MUCH_DATA:
        units = jnp.eye(x.size, dtype=x.dtype).reshape(-1, *x.shape)
        diagonal = lax.map(lambda e: jnp.sum(e * hessian(e)), units, batch_size=8).reshape(x.shape)
        steps = jnp.where(diagonal > 0, divide(1, diagonal), steps)
    steps = jnp.where(free, steps, 0)
    move = _newton_move(hessian, slope, steps, max(eps**2, 1e-26) * jnp.abs(value))
    promise = -jnp.sum(slope * move)
    rounding = 16 * eps * (jnp.abs(point.value) + jnp.abs(value)) + (16 * eps) ** 2 * extent

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        length, gain = state
        trial = penalty.project(x + length * move)
        fall = value - problem.objective(problem.at(trial))
        return length / 4, jnp.fmax(gain, jnp.minimum(fall, length * promise))

    (_, gain), _ = repeat_while(
        lambda state: state[0] * promise > state[1],
        attempt,
        (jnp.ones_like(value), rounding),
        _MAX_TRIALS,
    )
    gain -= rounding
    # A perfect fit has no objective left to take a share of, so its distance is measured instead.
    return jnp.where(
        gain > 0, jnp.fmin(gain / jnp.abs(value), jnp.sqrt((gain + jnp.abs(value)) / extent)), 0
    )


class _Search(NamedTuple):
    move: Array
    slope: Array
    direction: Array
    size: Array


def _newton_move(
    hessian: Callable[[Array], Array], slope: Array, steps: Array, goal: Array
) -> Array:
    """Conjugate gradients, preconditioned by ``steps``, until the Hessian stops curving upward."""

    def step(s: _Search) -> _Search:
        image = hessian(s.direction)
        length = s.size / jnp.sum(s.direction * image)
        is_curved = (length > 0) & (length < jnp.inf)
        slope = s.slope + length * image
        size = jnp.where(is_curved, jnp.sum(steps * slope * slope), 0)
        move = jnp.where(is_curved, s.move + length * s.direction, s.move)
        return _Search(move, slope, size / s.size * s.direction - steps * slope, size)

    start = _Search(jnp.zeros_like(slope), slope, -steps * slope, jnp.sum(steps * slope * slope))
    end, _ = repeat_while(
        lambda s: s.size > goal, step, start, min(20 + 4 * slope.size, _MAX_PRODUCTS)
    )
    return end.move
