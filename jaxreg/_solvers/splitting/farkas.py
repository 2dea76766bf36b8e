"""Farkas's proof that constraints contradict each other: normals nᵢ of the sets at points zᵢ, with

    Σ Dᵢᵀnᵢ = 0 < Σ nᵢ·(Dᵢx − zᵢ).

The second sum is then the same for every x, but is at most 0 for one that is feasible. The first
must vanish to within rounding, so the proof holds for a D that is that close to the given one.
The multipliers of an infeasible problem grow along such normals.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._core.arrays import apply_if, divide, epsilon
from jaxreg._penalties.composite import Piece
from jaxreg._solvers.splitting.krylov import conjugate_gradients
from jaxreg._solvers.splitting.lagrangian import Duals, Lagrangian, inner, largest, minus, times

_MOST_PRODUCTS = 2000


def may_conflict(pieces: tuple[Piece, ...]) -> bool:
    sets = [piece for piece in pieces if piece.penalty.has_set]
    return len(sets) + any(piece.is_mapped for piece in sets) >= 2


def is_refuted(
    lagrangian: Lagrangian,
    x: Array,
    offsets: Duals,
    steps: Duals,
    primal_steps: Array,
    size: Array,
) -> Array:
    """Whether the multipliers, ``offsets`` over ``steps``, give a proof. x is of this size."""
    if not may_conflict(lagrangian.pieces):
        return jnp.array(False)
    eps, unit, units = epsilon(size), jnp.sqrt(primal_steps), tuple(map(jnp.sqrt, steps))

    images, rows = lagrangian.images(x), lagrangian.row_sizes(x)
    enough = eps**0.85

    def normals_at(points: Duals) -> tuple[Duals, Duals]:
        nearest = tuple(
            piece.penalty.times(0).prox(point, step) if piece.penalty.has_set else point
            for piece, point, step in zip(lagrangian.pieces, points, steps, strict=True)
        )
        return jax.tree.map(jnp.divide, minus(points, nearest), steps), nearest

    def imbalance(normals: Duals, nearest: Duals) -> Array:
        """The first sum, as a share of the normals; infinite unless the second is clearly > 0."""
        apart = inner(normals, minus(images, nearest), unit)
        terms = (
            jnp.abs(n) * (r + jnp.abs(z)) for n, r, z in zip(normals, rows, nearest, strict=True)
        )
        rest = jnp.abs(lagrangian.backward(normals) * unit)
        share = rest.max() / largest(times(normals, units), unit).max()
        # What is left of the first sum must not undo the second for any x of this size.
        share = jnp.maximum(share, 2 * enough * size * rest.sum() / apart)
        return jnp.where(apart > eps**0.5 * sum(map(jnp.sum, terms)), share, jnp.inf)

    first, nearest = normals_at(jax.tree.map(jnp.add, images, offsets))

    def balanced(share: Array) -> Array:
        """The loss's gradient still tilts the normals. A Newton step without it removes that."""
        # Short normals need a short step, which meets no other face of a set.
        factor = 8 * size / largest(times(first, units), unit).max()
        points = jax.tree.map(lambda z, n, t: z + factor * t * n, nearest, first, steps)
        normals, change, _ = jax.linearize(normals_at, points, has_aux=True)

        def matrix(v: Array) -> Any:
            return lagrangian.backward(change(lagrangian.forward(v))) + eps**0.75 / primal_steps * v

        b, cap = -lagrangian.backward(normals), min(20 + 4 * unit.size, _MOST_PRODUCTS)
        move, _ = conjugate_gradients(matrix, primal_steps.__mul__, b, divide(8 * eps, share), cap)
        moved = jax.tree.map(jnp.add, points, lagrangian.forward(move))
        return jnp.minimum(share, imbalance(*normals_at(moved)))

    share = imbalance(first, nearest)
    return jnp.less_equal(apply_if(share <= 0.01, balanced, share), enough)
