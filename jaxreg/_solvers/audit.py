"""A search for a lower point than one that looks stationary.

Along a narrow valley, as between two nearly equal columns, a gradient can be tiny far from the
bottom. A Newton step, H·d = −g, sees along the valley. Only a fall that the loss confirms counts,
so a singular or indefinite Hessian refutes nothing by itself.

A penalty that couples entries, a block, is known by its prox. That gives a subgradient v, and its
Jacobian gives the face along which the step goes. Such a step may soon meet a kink, so there each
entry of g + v must also be too small to matter, in that entry's own units.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreg._core.arrays import apply_if, divide, epsilon, repeat_while
from jaxreg._solvers.implicit import Linear
from jaxreg._solvers.problem import PackedProblem, Point
from jaxreg._solvers.stationarity import ORIGIN, Stationarity, step_for

_ALWAYS_UP_TO = 256  # parameters; with more, the search costs about as much as the solve
_UNEVEN = 300
_MUCH_DATA = 2**20  # entries; from here on, saving products is worth a longer compilation
_MAX_PRODUCTS, _MAX_TRIALS = 500, 24
_STRIDE = 100  # the step that finds a block's face moves x by its size over this
_NO_DERIVATIVE = TypeError, ValueError, NotImplementedError


class _Face(NamedTuple):
    """The penalty around a point: what is left of the gradient, and where a Newton step may go."""

    violation: Array
    is_held: ArrayLike  # by a block
    gap: Array  # what a block gains by moving x onto the face
    along: Linear  # takes a move onto the face
    ridge: ArrayLike  # the curvature of the elementwise terms
    stiffness: ArrayLike  # what `along` takes from a move, times this, is a block's curvature

    def curving(self, hessian: Linear) -> Linear:
        """The objective's Hessian on the face, from that of its smooth part."""

        def product(v: Array) -> Array:
            move = self.along(v)
            return self.along(hessian(move) + self.ridge * move + self.stiffness * (v - move))

        return product


class Audited(Stationarity):
    def audit(self, point: Point, calibration: Array, residual: Array, tol: Array) -> Array:
        """``residual``; but if that is within ``tol``, no less than the shortfall that is found."""
        scale, is_due = calibration + jnp.abs(point.gradient), residual <= tol
        if point.x.size > _ALWAYS_UP_TO:
            # Large means and outliers show as uneven scales, or as terms that cancel.
            least = jnp.min(jnp.where(scale > 0, scale, jnp.inf))
            terms, value = jnp.sum(jnp.abs(point.x) * scale), self.problem.objective(point)
            is_due &= (scale.max() > _UNEVEN * least) | (terms > _UNEVEN * jnp.abs(value))
        return apply_if(
            is_due, lambda r: jnp.maximum(r, shortfall(self, point, calibration)), residual
        )


def shortfall(
    measure: Stationarity, point: Point, calibration: Array, may_search: bool = True
) -> Array:
    """How far the objective can be seen to fall, as a share of itself."""
    problem, x, eps = measure.problem, point.x, epsilon(point.x)
    scale, value = calibration + jnp.abs(point.gradient), problem.objective(point)
    face, size = _face(measure, point, scale), jnp.abs(value)
    work = jnp.sum(jnp.abs(x) * scale)
    held_scale, terms = measure.scale(point, calibration, size), work + size
    rounding = 16 * eps * (jnp.abs(point.value) + size)
    hessian = _hessian(problem, x) if may_search else None
    # What each entry would gain by itself. A search settles that, but for those of a block.
    falls = terms * divide(face.violation, held_scale) ** 2 / 2
    move, gain, extent = jnp.zeros_like(x), jnp.zeros_like(value), work
    if hessian is not None:
        falls = jnp.where(face.is_held, falls, 0)
        # For least squares, these steps are near the inverses of the Hessian's diagonal.
        scale_or_held = jnp.where(scale > 0, scale, held_scale)
        steps = divide(divide(terms, scale_or_held), scale_or_held)
        steps = _diagonal_steps(problem, hessian, jnp.where(steps < jnp.inf, steps, 0))
        goal = max(eps**2, 1e-26) * size
        move = face.along(
            _newton_move(face.curving(hessian), face.along(face.violation), steps, goal)
        )
        gain = _gain(problem, point, face.violation, move, rounding)
        extent = jnp.abs(jnp.sum(x * hessian(x)))
    fall = jnp.maximum(gain, falls.max() + face.gap) - rounding
    # A perfect fit has no objective left to take a share of, so its distance is measured instead.
    # It is one whose loss can be brought down to rounding error, and whose penalty is 0.
    extent += ORIGIN * jnp.sum(scale * jnp.abs(measure.start))
    left = jnp.maximum(size - (4 * eps) ** 2 * extent, jnp.abs(value - point.value)) - gain
    reach = jnp.abs(move).max() / (jnp.abs(x) + ORIGIN * jnp.abs(measure.start)).max()
    distance = jnp.stack([jnp.sqrt(2 * size / extent), reach**2, divide(left, size)]).max()
    return jnp.where(fall <= 0, 0, jnp.fmin(jnp.fmin(fall / size, distance), 1))


def _face(measure: Stationarity, point: Point, scale: Array) -> _Face:
    problem, x, gradient = measure.problem, point.x, point.gradient
    penalty, no_gap = problem.composite, jnp.zeros_like(point.value)
    if problem.is_smooth:
        return _Face(gradient, False, no_gap, lambda v: v, 0, 0)
    form = penalty.separable
    violation = form.violation(x, gradient)
    if not penalty.blocks:
        is_free = jnp.less(*form.face(x)) | (violation != 0)
        return _Face(violation, False, no_gap, is_free.__mul__, form.l2, 0)

    # A step that suits the stiffest entry would round the penalty's slope on the others away.
    force = jnp.minimum(scale.max(), _STRIDE * jnp.abs(gradient).max())
    force = jnp.maximum(force, epsilon(x) * scale.max()) if penalty.is_convex else scale.max()
    steps = penalty.safe_steps(step_for(x, force))
    ahead = x - steps * gradient
    try:
        z, along = jax.linearize(lambda u: penalty.prox(u, steps), ahead)
    except _NO_DERIVATIVE:
        z = penalty.prox(ahead, steps)
        along = (z != 0).__mul__
    is_held = sum(measure.held(x), jnp.zeros_like(x)) > 0
    subgradient, z = (
        (ahead - z) / steps,
        jnp.where(is_held, z, x),
    )  # a subgradient, and where it is one
    gap = penalty.cost(x) - penalty.cost(z) - jnp.sum(subgradient * (x - z))
    gap -= 16 * epsilon(x) * jnp.sum(is_held * jnp.abs(subgradient * x))
    return _Face(
        jnp.where(is_held, gradient + subgradient, violation),
        is_held,
        jnp.where(jnp.isfinite(gap), jnp.maximum(gap, 0), 0),
        along,
        0,  # the prox has it
        1 / steps,
    )


def _hessian(problem: PackedProblem, x: Array) -> Linear | None:
    """Products with it; or None if the loss has no second derivative."""
    try:
        # In reverse mode, since a loss with a custom_vjp has no other.
        _, product = jax.vjp(lambda x: problem.at(x).gradient, x)
        jax.eval_shape(product, x)
    except _NO_DERIVATIVE:
        return None
    return lambda v: product(v)[0]


def _diagonal_steps(problem: PackedProblem, hessian: Linear, guess: Array) -> Array:
    """The inverse of the Hessian's diagonal, where that saves time; else the ``guess`` at it."""
    if guess.size > _ALWAYS_UP_TO or sum(map(jnp.size, jax.tree.leaves(problem.data))) < _MUCH_DATA:
        return guess
    units = jnp.eye(guess.size, dtype=guess.dtype).reshape(-1, *guess.shape)
    diagonal = lax.map(lambda e: jnp.sum(e * hessian(e)), units, batch_size=8).reshape(guess.shape)
    return jnp.where(diagonal > 0, divide(1, diagonal), guess)


def _gain(problem: PackedProblem, point: Point, slope: Array, move: Array, least: Array) -> Array:
    """The fall along ``move``, from where the objective has this ``slope``; no less than ``least``.

    The penalty counts by its tangent. A kink beside x would end the search at once, and so hide
    that the way down goes on from there. Only a trial that is too far out to be the answer is void.
    """
    promise, rise = -jnp.sum(slope * move), jnp.sum((slope - point.gradient) * move)
    penalty, ceiling = problem.composite, jnp.abs(point.value) + jnp.abs(problem.objective(point))

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        length, gain = state
        trial = point.x + length * move
        fall = point.value - problem.at(trial).value - length * rise
        if not problem.is_smooth:
            inside = penalty.project(trial)
            is_near = jnp.abs(trial).max() <= 4 * jnp.maximum(
                *(jnp.abs(v).max() for v in (inside, point.x))
            )
            fall = jnp.where(is_near & (penalty.cost(inside) <= ceiling), fall, 0)
        fall = jnp.where(fall < jnp.inf, fall, 0)  # a trial outside the loss's domain shows nothing
        return length / 4, jnp.fmax(gain, jnp.minimum(fall, length * promise))

    start = jnp.ones_like(least), least
    (_, gain), _ = repeat_while(lambda s: s[0] * promise > s[1], attempt, start, _MAX_TRIALS)
    return gain


class _AuditState(NamedTuple):
    move: Array
    slope: Array
    direction: Array
    size: Array


def _newton_move(hessian: Linear, slope: Array, steps: Array, goal: Array) -> Array:
    """Conjugate gradients, preconditioned by ``steps``, until the Hessian stops curving upward."""

    def step(s: _AuditState) -> _AuditState:
        image = hessian(s.direction)
        length = s.size / jnp.sum(s.direction * image)
        is_curved = (length > 0) & (length < jnp.inf)
        slope = s.slope + length * image
        size = jnp.where(is_curved, jnp.sum(steps * slope * slope), 0)
        move = jnp.where(is_curved, s.move + length * s.direction, s.move)
        return _AuditState(move, slope, size / s.size * s.direction - steps * slope, size)

    start = _AuditState(
        jnp.zeros_like(slope), slope, -steps * slope, jnp.sum(steps * slope * slope)
    )
    end, _ = repeat_while(
        lambda s: s.size > goal, step, start, min(20 + 4 * slope.size, _MAX_PRODUCTS)
    )
    return end.move
