"""Derivatives of a split problem's solution, as a saddle point of its augmented Lagrangian.

The condition ∇L(x, y) = 0 has a symmetric Jacobian. That is singular where the multipliers are
not unique, as for an image, but the change in x still is, and MINRES finds it.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._core.arrays import Layout, divide, epsilon, sqrt
from jaxreg._solvers.implicit import Linear, as_root, frozen
from jaxreg._solvers.problem import PackedProblem
from jaxreg._solvers.splitting.banded import Banded
from jaxreg._solvers.splitting.krylov import minimum_residual
from jaxreg._solvers.splitting.lagrangian import Duals, Lagrangian, minus, times
from jaxreg._solvers.splitting.system import LARGEST_DENSE, NewtonSystem, matrix_of

_MOST_PRODUCTS = 20_000


def as_saddle_point(problem: PackedProblem, x: Array, multipliers: Duals, solved: Array) -> Array:
    """``x``, with its derivatives. They are NaN unless x is ``solved``, and their system is too."""
    lagrangian, layout, eps = Lagrangian.of(problem, x), Layout.of((x, multipliers)), epsilon(x)

    def settle() -> tuple[Array, Duals, Duals, Duals]:
        primal_steps, images = lagrangian.primal_steps(x), lagrangian.images(x)
        natural = lagrangian.natural_steps(primal_steps)
        exact = lagrangian.respond(images, times(natural, multipliers), natural)
        return primal_steps, _shortened(lagrangian, natural, x), *exact

    primal_steps, steps, multipliers, points = frozen(settle)

    def condition(both: Array) -> Array:
        x, y = layout.unpack(both)
        # Short steps would mistake what is left of Dx − z for a change of the active set.
        moves = tuple(image - lax.stop_gradient(image) for image in lagrangian.images(x))
        offsets = jax.tree.map(jnp.add, moves, times(steps, y))
        following, _ = lagrangian.respond(points, offsets, steps)
        gradient = jax.grad(lagrangian.smooth)(x) + lagrangian.backward(following)
        return layout.pack((gradient, times(steps, minus(following, y))))

    def solve(jacobian: Linear, b: Array) -> Array:
        hessian = lagrangian.expand(x)[2]
        _, weigh = jax.linearize(
            lambda offsets: lagrangian.respond(points, offsets, steps)[0], times(steps, multipliers)
        )
        system = NewtonSystem(
            lagrangian, hessian, weigh, primal_steps, steps, jnp.zeros((), x.dtype)
        )
        invert = system.preconditioner(matrix_of(hessian, x) if x.size <= LARGEST_DENSE else None)

        def precondition(v: Array) -> Array:
            primal, dual = layout.unpack(v)
            return layout.pack((invert(primal), jax.tree.map(jnp.divide, dual, steps)))

        size = jnp.abs(b).max()  # so that a tiny cotangent does not underflow
        b, cap = divide(b, size), min(1000 + 20 * b.size, _MOST_PRODUCTS)
        change = minimum_residual(jacobian, precondition, b, eps**0.75, cap)
        miss, whole = (sqrt(jnp.sum(v * precondition(v))) for v in (jacobian(change) - b, b))
        return jnp.where(solved & (miss <= eps**0.4 * whole), change * size, jnp.nan)

    root: Array = layout.unpack(as_root(condition, layout.pack((x, multipliers)), solve, solve))[0]
    return root


def _shortened(lagrangian: Lagrangian, natural: Duals, x: Array) -> Duals:
    """Steps as short as the preconditioner can undo. The shorter they are, the fewer products."""
    eps, steps = epsilon(x), []
    for k, (piece, step) in enumerate(zip(lagrangian.pieces, natural, strict=True)):

        def gram(v: Array, k: int = k) -> Array:
            images = lagrangian.forward(v)
            return lagrangian.backward(tuple((j == k) * each for j, each in enumerate(images)))

        is_undone = x.size <= LARGEST_DENSE or (
            Banded.of(gram, x)[1] if piece.is_mapped else not piece.penalty.blocks
        )
        steps.append(step * jnp.where(is_undone, eps ** (0.2 if piece.penalty.blocks else 0.4), 1))
    return tuple(steps)
