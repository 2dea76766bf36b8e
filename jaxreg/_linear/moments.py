"""Means and covariances of blocks of rows: all that the squared loss needs of the data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._core.arrays import aligned_empty, divide
from jaxreg._linear.products import sum_over_rows


class Mean(NamedTuple):
    """pivot + rest, where the pivot is a real row. Kept apart, large means lose no digits."""

    pivot: Array
    rest: Array

    @classmethod
    def of(cls, values: Array, weights: Array) -> "Mean":
        pivot = values[jnp.argmax(weights)]  # a constant column then has exactly no variance
        return cls(
            pivot, sum_over_rows(lambda shares, rows: shares @ (rows - pivot), weights, values)
        )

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

    def of_targets(self, targets: Any) -> "Products":
        return Products(self.xx, self.yx[targets], self.yy[targets])


class Moments(NamedTuple):
    weight: Array
    x: Mean
    y: Mean
    products: Products  # about the means


def block_moments(X: Any, Y: Any, weights: Any) -> Moments:
    """The moments of rows held in JAX arrays, or in NumPy arrays, which are overwritten."""
    total = weights.sum()
    shares = weights / (total + (total == 0))
    is_even = isinstance(shares, np.ndarray) and np.ptp(shares) == 0  # that saves a pass

    def centred(values: Any) -> tuple[Mean, Any]:
        pivot = values[shares.argmax()].copy()
        values -= pivot
        rest = shares @ values
        values -= rest
        if not is_even:
            values *= shares[:, None] ** 0.5
        return Mean(pivot, rest), values

    def mean(sums: Any) -> Any:
        if not is_even:
            return sums
        return np.multiply(sums, shares[0], aligned_empty(sums.shape, sums.dtype))

    (x, X), (y, Y) = centred(X), centred(Y)
    return Moments(total, x, y, Products(*map(mean, (X.T @ X, Y.T @ X, (Y * Y).sum(axis=0)))))


@jax.jit
def pool(blocks: Sequence[Moments], repeats: Array) -> Moments:
    """The moments of the blocks together, each taken ``repeats`` times.

    A repeat of −1 takes a block out of another. That cancels, unless `is_minor` holds.
    """
    weights = repeats * jnp.stack([block.weight for block in blocks])
    shares = divide(weights, weights.sum())

    def pooled(means: list[Mean]) -> tuple[Mean, Array]:
        each = Mean(*map(jnp.stack, zip(*means, strict=True)))
        pivot = each.pivot[jnp.argmax(shares)]
        mean = Mean(pivot, shares @ (each.pivot - pivot + each.rest))
        return mean, each.minus(mean) * jnp.sqrt(jnp.abs(shares))[:, None]

    (x, dx), (y, dy) = pooled([block.x for block in blocks]), pooled([block.y for block in blocks])
    signs = jnp.sign(shares)
    products = jax.tree.map(
        lambda between, *within: between + sum(shares[k] * part for k, part in enumerate(within)),
        Products((signs * dx.T) @ dx, (signs * dy.T) @ dx, signs @ dy**2),
        *(block.products for block in blocks),
    )
    return Moments(weights.sum(), x, y, products)


def is_minor(part: Moments, whole: Moments) -> bool:
    """Whether ``whole`` keeps half its weight, and half of every sum of squares, without ``part``.

    The difference then loses one bit at most. A part with a huge outlier would take all digits.
    """
    part, whole = jax.tree.map(np.asarray, (part, whole))
    share = part.weight / whole.weight
    spreads = (
        (part.x.minus(whole.x), np.diagonal(part.products.xx), np.diagonal(whole.products.xx)),
        (part.y.minus(whole.y), part.products.yy, whole.products.yy),
    )
    return bool(share <= 0.5) and all(
        np.all(share * (within + shift**2 / (1 - share)) <= total / 2)
        for shift, within, total in spreads
    )
