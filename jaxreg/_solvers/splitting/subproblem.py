"""Minimize the augmented Lagrangian L(x, y) over x, by semismooth Newton steps."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._core.arrays import apply_if, divide, epsilon, repeat_while
from jaxreg._solvers.splitting.krylov import conjugate_gradients
from jaxreg._solvers.splitting.lagrangian import (
    Duals,
    Lagrangian,
    inner,
    minus,
    natural_size,
    times,
)
from jaxreg._solvers.splitting.line_search import model_length, trusted_length
from jaxreg._solvers.splitting.system import NewtonSystem, matrix_of

_MOST_STEPS = 50
_MOST_PRODUCTS = 2000  # for one step


class Curvature(NamedTuple):
    """The Hessian of a small problem's loss, which is kept while it preconditions well."""

    matrix: Array
    is_stale: Array


class InnerPoint(NamedTuple):
    x: Array
    offsets: Duals  # t·y + D·(x − the first x)
    multipliers: Duals  # ŷ
    points: Duals  # z
    caution: Duals  # the share of its greatest curvature, 1/t, that each entry is given at least
    size: Array  # the natural size of x and of the loss's gradient
    decrement: Array  # of the last step
    curvature: Curvature | None
    is_solved: Array


@dataclasses.dataclass(frozen=True)
class Subproblem:
    """The images are computed once, and only their changes after that.

    Their rounding errors are then a fixed change to the problem, and not noise in the gradient,
    where 1/t would magnify them.
    """

    lagrangian: Lagrangian
    images: Duals  # of the first x
    multipliers: Duals  # y
    steps: Duals  # t
    primal_steps: Array

    def solve(self, x: Array, curvature: Curvature | None) -> tuple[InnerPoint, Array]:
        """The last iterate, and how many there were."""
        unknown = jnp.full((), jnp.inf, x.dtype)
        offsets, zeros = times(self.steps, self.multipliers), tuple(map(jnp.zeros_like, self.steps))
        first = InnerPoint(
            x, offsets, zeros, zeros, zeros, unknown, unknown, curvature, unknown < 0
        )
        return repeat_while(lambda each: ~each.is_solved, self._improve, first, _MOST_STEPS)

    def _respond(self, offsets: Duals) -> tuple[Duals, Duals]:
        return self.lagrangian.respond(self.images, offsets, self.steps)

    def _improve(self, old: InnerPoint) -> InnerPoint:
        lagrangian, primal_steps, x = self.lagrangian, self.primal_steps, old.x
        value, slope, hessian = lagrangian.expand(x)
        multipliers, weigh, points = jax.linearize(self._respond, old.offsets, has_aux=True)
        gradient = slope + lagrangian.backward(multipliers)
        size, changes = natural_size(x, slope, primal_steps), minus(multipliers, self.multipliers)
        # What is left to gain may be a small share of what the multipliers' change will bring.
        goal = 0.01 * inner(changes, times(changes, self.steps), x) + epsilon(x) ** 1.5 * size**2
        left = jnp.minimum(old.decrement, jnp.sum(primal_steps * gradient**2))
        is_solved = (old.decrement < jnp.inf) & ~(left > goal)
        new = old._replace(multipliers=multipliers, points=points, size=size, is_solved=is_solved)

        def cautiously(duals: Duals) -> Duals:
            parts = zip(duals, weigh(duals), old.caution, self.steps, strict=True)
            return tuple(w + share * (v / t - w) for v, w, share, t in parts)

        def newton_step(new: InnerPoint) -> InnerPoint:
            error = jnp.abs(jnp.sqrt(primal_steps) * gradient).max()
            damping = 1e-3 * divide(error, jnp.maximum(error, size))
            system = NewtonSystem(
                lagrangian, hessian, cautiously, primal_steps, self.steps, damping
            )
            move, curvature = _direction(system, gradient, new.curvature)
            shifts, fall = lagrangian.forward(move), -jnp.sum(gradient * move)
            second_order = jnp.maximum(jnp.sum(move * hessian(move)), 0)

            def moved(length: Array) -> Duals:
                return tuple(u + length * d for u, d in zip(new.offsets, shifts, strict=True))

            def rise(length: Array) -> tuple[Array, Duals]:
                changes = minus(self._respond(moved(length))[0], multipliers)
                return length * second_order + inner(changes, shifts, x), changes

            length, overshoots = model_length(rise, fall, changes)
            caution = self._caution(old.caution, length, overshoots, shifts)
            limits = length * second_order + 0.4 * fall, jnp.abs(value) + epsilon(x) * size**2
            length = trusted_length(lagrangian.smooth, (x, value, slope), move, length, *limits)
            return new._replace(
                x=x + length * move,
                offsets=moved(length),
                caution=caution,
                decrement=jnp.where(length > 0, fall, 0),
                curvature=curvature,
            )

        return apply_if(~is_solved, newton_step, new)

    def _caution(self, old: Duals, length: Array, overshoots: Duals, shifts: Duals) -> Duals:
        """Give each entry the mean curvature that a whole step met, if that step was cut short.

        Newton's model sees no kink ahead. Without this, it would find them one at a step.
        """
        parts = zip(self.lagrangian.pieces, old, overshoots, shifts, self.steps, strict=True)
        return tuple(
            jnp.where(
                length < 1,
                jnp.maximum(share / 2, piece.penalty.metric(jnp.clip(divide(t * y, d), 0, 1))),
                share / 10,
            )
            for piece, share, y, d, t in parts
        )


def _direction(
    system: NewtonSystem, gradient: Array, curvature: Curvature | None
) -> tuple[Array, Curvature | None]:
    """Newton's direction, and the curvature to keep."""
    if curvature is None:
        precondition = system.preconditioner(None)
        return conjugate_gradients(system, precondition, -gradient, 1e-2, _MOST_PRODUCTS)[0], None
    matrix, is_stale = curvature
    matrix = apply_if(is_stale, lambda _: matrix_of(system.hessian, gradient), matrix)
    cap = 20 + gradient.size
    move, count = conjugate_gradients(system, system.preconditioner(matrix), -gradient, 1e-4, cap)
    return move, Curvature(matrix, count > 4)
