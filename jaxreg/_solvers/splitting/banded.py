"""Block tridiagonal matrices, which differences along a vector give: found, factored and solved."""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxreg._core.arrays import epsilon, scatter
from jaxreg._solvers.implicit import Linear

WIDTH = 16  # of a block, and so the widest band that is sure to fit


class Banded(NamedTuple):
    """A symmetric matrix, or its Cholesky factor."""

    diagonal: Array  # (blocks, width, width)
    below: Array  # the block to the left of each of those; the first is 0

    @classmethod
    def of(cls, matrix: Linear, like: Array) -> tuple[Self, Array]:
        """Read a symmetric matrix off products with it. Also tell whether it has this form."""
        count, width = _blocks(like).shape
        colours, rows = jnp.arange(count * width) % (3 * width), jnp.arange(count)
        combs = (colours == jnp.arange(3 * width)[:, None]).astype(like.dtype)
        probes = jnp.concatenate([combs, scatter(combs[:1], 1.0)])
        images = jax.vmap(lambda probe: _blocks(matrix(_unblocked(probe, like))))(probes)
        columns = images[:-1].reshape(3, width, count, width)
        diagonal, below = (columns[(rows - k) % 3, :, rows].swapaxes(1, 2) for k in (0, 1))
        banded = cls(diagonal, below.at[0].set(0))
        probe = _blocks(_unblocked(probes[-1], like))
        sizes = cls(*map(jnp.abs, banded)).dot(jnp.abs(probe))
        return banded, jnp.all(
            jnp.abs(banded.dot(probe) - images[-1]) <= 256 * epsilon(like) * sizes
        )

    def dot(self, v: Array) -> Array:
        above = jnp.roll(jnp.einsum("kij,ki->kj", self.below, v), -1, axis=0)
        below = jnp.einsum("kij,kj->ki", self.below, jnp.roll(v, 1, axis=0))
        return jnp.einsum("kij,kj->ki", self.diagonal, v) + below + above

    def cholesky(self, added: Array) -> Self:
        """The factor of this matrix plus the diagonal ``added``."""
        identity = jnp.eye(WIDTH, dtype=added.dtype)
        extra = _blocks(added, filler=1) + 8 * epsilon(added) * self.diagonal.diagonal(0, 1, 2)

        def eliminate(last: Array, blocks: tuple[Array, Array]) -> tuple[Array, Self]:
            below = solve_triangular(last, blocks[1].T, lower=True).T
            factor = jnp.linalg.cholesky(blocks[0] - below @ below.T)
            return factor, type(self)(factor, below)

        return lax.scan(
            eliminate, identity, (self.diagonal + extra[..., None] * identity, self.below)
        )[1]

    def solve(self, b: Array) -> Array:
        """(L·Lᵀ)⁻¹·b, where this is the factor L."""

        def substitute(is_lower: bool, last: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
            block, beside, entries = row
            solved = solve_triangular(block, entries - beside @ last, lower=is_lower)
            return solved, solved

        zeros = jnp.zeros(WIDTH, b.dtype)
        _, half = lax.scan(functools.partial(substitute, True), zeros, (*self, _blocks(b)))
        above = jnp.roll(self.below, -1, axis=0).swapaxes(1, 2)
        _, x = lax.scan(
            functools.partial(substitute, False),
            zeros,
            (self.diagonal.swapaxes(1, 2), above, half),
            reverse=True,
        )
        return _unblocked(x, b)


def _blocks(v: Array, filler: float = 0) -> Array:
    return jnp.pad(v.ravel(), (0, -v.size % WIDTH), constant_values=filler).reshape(-1, WIDTH)


def _unblocked(blocks: Array, like: Array) -> Array:
    return blocks.ravel()[: like.size].reshape(like.shape)
