"""The proof that a point and its multipliers solve a split problem, or that nothing does.

It reads only x and y. From them come z and ŷ, with ŷᵢ exactly a subgradient of hᵢ at zᵢ, and three
errors are left:

    stationarity      ∇f(x) + Σ Dᵢᵀŷᵢ
    feasibility       Dᵢx − zᵢ
    complementarity   hᵢ(Dᵢx) − hᵢ(zᵢ) − ŷᵢ·(Dᵢx − zᵢ), where a constraint counts 0

The first two are taken entry by entry, in natural units, in which the Hessian's diagonal and the
rows of D are near 1. A constraint must also hold as a share of its own terms, however large the
rest of x is. The third is the pieces' share of the duality gap, and is compared with the objective.
"""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._core.arrays import apply_if, divide, epsilon
from jaxreg._solvers.loop import Measure
from jaxreg._solvers.problem import Point
from jaxreg._solvers.splitting.farkas import is_refuted, may_conflict
from jaxreg._solvers.splitting.krylov import conjugate_gradients
from jaxreg._solvers.splitting.lagrangian import (
    Duals,
    Lagrangian,
    largest,
    minus,
    natural_size,
    times,
)
from jaxreg._solvers.splitting.saddle import as_saddle_point
from jaxreg._solvers.splitting.system import NewtonSystem
from jaxreg._solvers.stationarity import ORIGIN


class _Errors(NamedTuple):
    residual: Array
    is_final: Array  # whether only rounding is left
    gradient: Array
    forces: Array  # the size of the terms in each entry of that gradient
    objective: Array  # the sum of its terms' sizes
    misfit: Array  # the loss, if the penalty costs nothing; else infinite
    size: Array  # of x and of the loss's gradient, in natural units
    steps: Duals  # of the prox that gave z and ŷ


class Saddle(Measure):
    """The largest of the three errors, each as a share of its scale."""

    start: Array
    # z and ŷ come from a prox at the natural steps times this. Any steps give a valid pair.
    reach: ClassVar[float] = 1
    most_products: ClassVar[int] = 500

    def calibrate(self, point: Point) -> Array:
        return Lagrangian.of(self.problem, point.x).primal_steps(point.x)

    def residual(self, point: Point, calibration: Array) -> Array:
        # Where no step can help, the least residual ends the steps, and the audit tells the truth.
        errors, eps = _errors(self, point, calibration), epsilon(point.x)
        return jnp.where(errors.is_final, eps, jnp.maximum(errors.residual, eps))

    def audit(self, point: Point, calibration: Array, residual: Array, tol: Array) -> Array:
        """Add the loss's share of the gap: along a narrow valley, a small gradient hides it.

        The result is infinite where the constraints are proved to contradict each other.
        """
        x, eps, errors = point.x, epsilon(point.x), _errors(self, point, calibration)
        lagrangian = Lagrangian.of(self.problem, x)
        images, steps = lagrangian.images(x), errors.steps
        offsets = times(steps, point.multipliers)

        def in_full(residual: Array) -> Array:
            _, weigh = jax.linearize(lambda u: lagrangian.respond(images, u, steps)[0], offsets)
            hessian, least = lagrangian.expand(x)[2], jnp.asarray(16 * eps, x.dtype)
            system = NewtonSystem(lagrangian, hessian, weigh, calibration, steps, least)
            cap = min(20 + 4 * x.size, self.most_products)
            move, _ = conjugate_gradients(system, calibration.__mul__, errors.gradient, 1e-6, cap)
            # The damping hides a long way down where the loss is flat, such as back to the origin.
            extent = jnp.abs(jnp.sum(x * hessian(x)))
            rounding = 16 * eps * jnp.sum(jnp.abs(x) * errors.forces)
            slope = jnp.maximum(jnp.abs(jnp.sum(errors.gradient * x)) - rounding, 0)
            fall = jnp.maximum(
                jnp.sum(move * errors.gradient), slope * divide(slope, extent + slope)
            )
            extent += ORIGIN**2 * jnp.sum(self.start**2 / calibration)
            unseen = (eps * errors.size) ** 2  # the gradient's rounding can hide so much
            share = _share(fall / 2 + unseen, errors.objective, errors.misfit, extent)
            return jnp.maximum(jnp.maximum(errors.residual, share), residual)

        is_empty = is_refuted(lagrangian, x, offsets, steps, calibration, errors.size)
        verdict = apply_if(residual <= jnp.maximum(tol, eps), in_full, residual)
        return jnp.where(is_empty & ~(verdict <= tol), jnp.inf, verdict)

    def is_feasible(self, point: Point) -> Array:
        holds = jnp.array(True)
        for piece in self.problem.composite.pieces():
            if piece.penalty.has_set:
                image = piece.image(point.x)
                holds &= jnp.allclose(piece.penalty.project(image), image, 16 * epsilon(image), 0)
        return holds

    def is_infeasible(self, verdict: Array) -> Array:
        return verdict == jnp.inf

    def minimizer(self, point: Point, solved: Array, tol: Array) -> Array:
        return as_saddle_point(self.problem, point.x, point.multipliers, solved)


class Estimated(NamedTuple):
    """Multipliers, with their solver's own estimate of the residual."""

    duals: Duals
    residual: Array


class _LongSaddle(Saddle):
    reach = 200
    most_products = 10

    def calibrate(self, point: Point) -> Array:
        return Lagrangian.of(self.problem, point.x).primal_steps(point.x, rounds=3)


class LargeSaddle(Measure):
    """The same test, for a solver whose steps cost less than it does. Its estimate says when."""

    start: Array

    def residual(self, point: Point, calibration: Array) -> Array:
        return jnp.maximum(point.multipliers.residual, epsilon(point.x))

    def audit(self, point: Point, calibration: Array, residual: Array, tol: Array) -> Array:
        test, point = self._test(point)

        def in_full(residual: Array) -> Array:
            return test.audit(point, test.calibrate(point), residual, tol)

        return apply_if(
            (residual <= tol) | may_conflict(self.problem.composite.pieces()), in_full, residual
        )

    def is_feasible(self, point: Point) -> Array:
        return Saddle(self.problem, self.start).is_feasible(point)

    def is_infeasible(self, verdict: Array) -> Array:
        return verdict == jnp.inf

    def minimizer(self, point: Point, solved: Array, tol: Array) -> Array:
        test, point = self._test(point)
        return test.minimizer(point, solved, tol)

    def _test(self, point: Point) -> tuple[Saddle, Point]:
        test = _LongSaddle(self.problem, self.start)
        return test, point._replace(multipliers=point.multipliers.duals)


def _share(fall: Array, objective: Array, misfit: Array, extent: Array) -> Array:
    """``fall`` as a share of the objective, up to 1. It is 1 for a fall that is not a number.

    A perfect fit has no objective left, so its loss is compared with the rounding of ``extent``.
    """
    share = jnp.where(fall == 0, 0, jnp.abs(fall) / objective)
    return jnp.fmin(jnp.fmin(share, misfit / (epsilon(fall) * extent)), 1)


@jax.jit  # so that it is traced once
def _errors(measure: Saddle, point: Point, primal_steps: Array) -> _Errors:
    if point.multipliers is None:
        raise ValueError(measure.problem.composite.conflict)
    x, eps, unit = point.x, epsilon(point.x), jnp.sqrt(primal_steps)
    lagrangian = Lagrangian.of(measure.problem, x)
    images, natural = lagrangian.images(x), lagrangian.natural_steps(primal_steps)
    steps, units = tuple(measure.reach * t for t in natural), tuple(map(jnp.sqrt, natural))
    offsets = times(steps, point.multipliers)
    multipliers, points = lagrangian.respond(images, offsets, steps)
    misses = minus(images, points)
    gradient = point.gradient + lagrangian.backward(multipliers)
    forces = jnp.abs(point.gradient) + lagrangian.column_sizes(multipliers, x)

    gap = costs = work = jnp.zeros_like(point.value)
    for piece, image, z, y, miss in zip(
        lagrangian.pieces, images, points, multipliers, misses, strict=True
    ):
        cost, own = piece.penalty.cost(z), piece.penalty.cost(image)
        # A user's penalty may be infinite just outside its domain, as a constraint is.
        gap += jnp.abs(jnp.where(own < jnp.inf, own - cost, 0) - jnp.sum(y * miss))
        costs += jnp.abs(cost)
        work += piece.penalty.has_set * jnp.abs(jnp.sum(y * z))
    # A constraint costs nothing, but its rounding moves the objective, which may be near 0.
    objective = jnp.abs(point.value) + costs + 1e3 * eps**0.5 * work
    misfit = jnp.where(costs > 0, jnp.inf, jnp.abs(point.value))

    size = (
        natural_size(x, point.gradient, primal_steps) + ORIGIN * jnp.abs(measure.start / unit).max()
    )
    # One large entry, such as an intercept, must not set the scale of all the others.
    most = jnp.minimum(size, jnp.sqrt(objective) + 1e-4 * size)
    scales = jnp.clip(jnp.abs(x / unit) + forces * unit, 1e-4 * most, most)
    stationarity, rounding = jnp.abs(gradient * unit), 16 * eps * (size + forces * unit)
    distance = largest(jax.tree.map(jnp.divide, misses, units), x).max(initial=0)
    infeasibility = lagrangian.infeasibility(x)
    shares = (
        divide(stationarity - rounding, scales).max(),
        divide(distance - 8 * eps * size, most),
        infeasibility,
        _share(gap, objective, misfit, size**2),
    )
    is_final = jnp.all(stationarity <= rounding) & (distance <= 16 * eps * size)
    is_final &= infeasibility <= 16 * eps
    residual = jnp.minimum(jnp.stack(shares).max(), 1)
    return _Errors(residual, is_final, gradient, forces, objective, misfit, size, steps)
