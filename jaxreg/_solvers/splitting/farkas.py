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
from jaxreg._solvers.splitting.krylov import conjugate_gradients
from jaxreg._solvers.splitting.lagrangian import Duals, Lagrangian, inner, largest, minus, times

_MOST_PRODUCTS = 2000


def is_refuted(
    lagrangian: Lagrangian,
    images: Duals,
    offsets: Duals,
    steps: Duals,
    primal_steps: Array,
    size: Array,
) -> Array:
    """Whether the multipliers, ``offsets`` over ``steps``, give a proof. x is of this size."""
    sets = [piece for piece in lagrangian.pieces if piece.penalty.has_set]
    if len(sets) + any(piece.is_mapped for piece in sets) < 2:
        return jnp.array(False)
    eps, unit, units = epsilon(size), jnp.sqrt(primal_steps), tuple(map(jnp.sqrt, steps))

    def normals_at(points: Duals) -> tuple[Duals, Duals]:
        nearest = tuple(
            piece.penalty.times(0).prox(point, step) if piece.penalty.has_set else point
            for piece, point, step in zip(lagrangian.pieces, points, steps, strict=True)
        )
        return jax.tree.map(jnp.divide, minus(points, nearest), steps), nearest

    def imbalance(normals: Duals, nearest: Duals) -> Array:
        """The first sum, as a share of the normals; infinite unless the second is clearly > 0."""
        lengths = times(normals, units)
        total = sum(jnp.abs(each).sum() for each in lengths)
        is_apart = inner(normals, minus(images, nearest), unit) > eps**0.5 * size * total
        share = jnp.abs(lagrangian.backward(normals) * unit).max() / largest(lengths, unit).max()
        return jnp.where(is_apart, share, jnp.inf)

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
    return jnp.less_equal(apply_if(share <= 0.01, balanced, share), eps**0.85)
