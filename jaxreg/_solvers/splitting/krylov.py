"""Symmetric linear systems, by products with the matrix and with a preconditioner."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreg._core.arrays import divide, repeat_while, sqrt
from jaxreg._solvers.implicit import Linear


class _Conjugate(NamedTuple):
    x: Array
    rest: Array
    direction: Array
    size: Array  # of the rest, squared, in the preconditioner's norm
    is_going: Array


def conjugate_gradients(
    matrix: Linear, precondition: Linear, b: Array, goal: ArrayLike, cap: ArrayLike
) -> tuple[Array, Array]:
    """Solve until the rest is ``goal`` times b, or the matrix stops curving upward.

    The result has a positive product with b. The count of products comes with it.
    """

    def step(old: _Conjugate) -> _Conjugate:
        image = matrix(old.direction)
        length = old.size / jnp.sum(old.direction * image)
        is_curved = (length > 0) & (length < jnp.inf)
        x = old.x + jnp.where(is_curved, length, ~old.x.any()) * old.direction
        rest = old.rest - length * image
        scaled = precondition(rest)
        size = jnp.sum(rest * scaled)
        is_going = is_curved & (size > jnp.square(goal) * first.size)
        return _Conjugate(x, rest, scaled + size / old.size * old.direction, size, is_going)

    scaled = precondition(b)
    first = _Conjugate(jnp.zeros_like(b), b, scaled, jnp.sum(b * scaled), b.any())
    end, count = repeat_while(lambda search: search.is_going, step, first, cap)
    return end.x, count


class _Lanczos(NamedTuple):
    x: Array
    vectors: tuple[Array, Array]  # the last two of the basis, before preconditioning
    scaled: Array  # the last, preconditioned
    norms: tuple[Array, Array]
    directions: tuple[Array, Array]
    rotations: tuple[tuple[Array, Array], tuple[Array, Array]]  # the last two cosines and sines
    rest: Array  # the norm of b − matrix·x, with a sign


def minimum_residual(
    matrix: Linear, precondition: Linear, b: Array, goal: ArrayLike, cap: ArrayLike
) -> Array:
    """MINRES (Paige and Saunders, 1975). The matrix may be indefinite, or singular."""

    def step(old: _Lanczos) -> _Lanczos:
        (earlier, last), (earlier_norm, beta) = old.vectors, old.norms
        unit = old.scaled / beta
        image = matrix(unit) - divide(beta, earlier_norm) * earlier
        alpha = jnp.sum(unit * image)
        image -= alpha / beta * last
        scaled = precondition(image)
        following = sqrt(jnp.sum(image * scaled))
        # The new column of the tridiagonal matrix, turned by the rotations so far, and by its own.
        (cos_2, sin_2), (cos_1, sin_1) = old.rotations
        above = cos_1 * cos_2 * beta + sin_1 * alpha
        pivot = cos_1 * alpha - sin_1 * cos_2 * beta
        length = jnp.hypot(pivot, following)
        cos, sin = pivot / length, following / length
        direction = (unit - above * old.directions[1] - sin_2 * beta * old.directions[0]) / length
        return _Lanczos(
            old.x + cos * old.rest * direction,
            (last, image),
            scaled,
            (beta, following),
            (old.directions[1], direction),
            ((cos_1, sin_1), (cos, sin)),
            -sin * old.rest,
        )

    scaled, zeros = precondition(b), jnp.zeros_like(b)
    size = sqrt(jnp.sum(b * scaled))
    still = jnp.ones_like(size), jnp.zeros_like(size)
    first = _Lanczos(zeros, (zeros, b), scaled, (0 * size, size), (zeros,) * 2, (still,) * 2, size)
    return repeat_while(lambda state: jnp.abs(state.rest) > goal * size, step, first, cap)[0].x
