"""Means and covariances of blocks of rows: all that the squared loss needs of the data."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._core.arrays import divide, self_product


class Mean(NamedTuple):
    """pivot + rest, where the pivot is a real row. Kept apart, large means lose no digits."""

    pivot: Array
    rest: Array

    @classmethod
    def of(cls, values: Array, weights: Array) -> "Mean":
        pivot = values[jnp.argmax(weights)]  # a constant column then has exactly no variance
        return cls(pivot, weights @ (values - pivot))

    def minus(self, other: "Mean") -> Array:
        return (self.pivot - other.pivot) + (self.rest - other.rest)

    def times(self, factor: Array) -> "Mean":
        return Mean(factor * self.pivot, factor * self.rest)

    def remove(self, values: Array) -> Array:
        return values - self.pivot - self.rest


class Products(NamedTuple):
    """The weighted means of xxᵀ, yxᵀ and y², about some origin."""

    xx: Array  # (features, features)
    yx: Array  # (targets, features)
    yy: Array  # (targets,)

    def squared_error(self, W: Array) -> Array:
        """The mean of (y − x·w)², for ``W`` of shape (..., targets, features)."""
        return self.yy + jnp.sum(W * (W @ self.xx - 2 * self.yx), axis=-1)


class Moments(NamedTuple):
    weight: Array
    x: Mean
    y: Mean
    products: Products  # about the means

    def about(self, x: Mean, y: Mean) -> Products:
        """The products about another origin."""
        dx, dy, (xx, yx, yy) = self.x.minus(x), self.y.minus(y), self.products
        return Products(xx + dx * dx[:, None], yx + dy[:, None] * dx, yy + dy**2)


@jax.jit
def block_moments(X: Array, Y: Array, weights: Array) -> Moments:
    total = weights.sum()
    shares = divide(weights, total)
    x, y, root = Mean.of(X, shares), Mean.of(Y, shares), jnp.sqrt(shares)[:, None]
    A, B = x.remove(X) * root, y.remove(Y) * root
    return Moments(total, x, y, Products(self_product(A), B.T @ A, jnp.sum(B**2, axis=0)))


@jax.jit
def pool(blocks: Sequence[Moments], repeats: Array) -> Moments:
    """The moments of the blocks together, each taken ``repeats`` times.

    Only sums occur. Subtracting a fold from the total would cancel if it held a huge outlier.
    """
    weights = repeats * jnp.stack([block.weight for block in blocks])
    shares = divide(weights, weights.sum())

    def pooled(means: list[Mean]) -> Mean:
        each = Mean(*map(jnp.stack, zip(*means, strict=True)))
        pivot = each.pivot[jnp.argmax(shares)]
        return Mean(pivot, shares @ (each.pivot - pivot + each.rest))

    x, y = pooled([block.x for block in blocks]), pooled([block.y for block in blocks])
    products = jax.tree.map(
        lambda *parts: sum(shares[k] * part for k, part in enumerate(parts)),
        *(block.about(x, y) for block in blocks),
    )
    return Moments(weights.sum(), x, y, products)
