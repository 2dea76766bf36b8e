"""Means and covariances of blocks of rows: all that the squared loss needs of the data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxreg._core.arrays import divide, namespace


class Mean(NamedTuple):
    """pivot + rest, where the pivot is a real row. Kept apart, large means lose no digits."""

    pivot: Any
    rest: Any

    @classmethod
    def of(cls, values: Any, weights: Any) -> "Mean":
        pivot = values[weights.argmax()]  # a constant column then has exactly no variance
        return cls(pivot, weights @ (values - pivot))

    def minus(self, other: "Mean") -> Any:
        return (self.pivot - other.pivot) + (self.rest - other.rest)

    def times(self, factor: Any) -> "Mean":
        return Mean(factor * self.pivot, factor * self.rest)

    def remove(self, values: Any) -> Any:
        return values - self.pivot - self.rest


class Products(NamedTuple):
    """The weighted means of xxᵀ, yxᵀ and y², about some origin."""

    xx: Any  # (features, features)
    yx: Any  # (targets, features)
    yy: Any  # (targets,)

    def of_targets(self, targets: Any) -> "Products":
        return Products(self.xx, self.yx[targets], self.yy[targets])


class Moments(NamedTuple):
    weight: Any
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

    (x, X), (y, Y) = centred(X), centred(Y)
    sums = [X.T @ X, Y.T @ X, namespace(Y).einsum("ij,ij->j", Y, Y)]
    for each in sums if is_even else ():
        each *= shares[0]
    return Moments(total, x, y, Products(*sums))


def pool(blocks: Sequence[Moments], repeats: Any) -> Moments:
    """The moments of the blocks together, each taken ``repeats`` times.

    A repeat of −1 takes a block out of another. That cancels, unless `is_minor` holds.
    """
    weights = np.multiply(repeats, [block.weight for block in blocks])
    shares = divide(weights, weights.sum())

    def pooled(means: list[Mean]) -> tuple[Mean, Any]:
        each = Mean(*map(np.stack, zip(*means, strict=True)))
        pivot = each.pivot[shares.argmax()]
        mean = Mean(pivot, shares @ (each.pivot - pivot + each.rest))
        return mean, each.minus(mean)

    (x, dx), (y, dy) = pooled([block.x for block in blocks]), pooled([block.y for block in blocks])
    totals = Products((shares * dx.T) @ dx, (shares * dy.T) @ dx, shares @ dy**2)
    for share, block in zip(shares, blocks, strict=True):
        for total, part in zip(totals, block.products, strict=True) if share else ():
            total += share * part
    return Moments(weights.sum(), x, y, totals)


def is_minor(part: Moments, whole: Moments) -> bool:
    """Whether ``whole`` keeps half its weight, and half of every sum of squares, without ``part``.

    The difference then loses one bit at most. A part with a huge outlier would take all digits.
    """
    share = part.weight / whole.weight
    spreads = (
        (part.x.minus(whole.x), np.diagonal(part.products.xx), np.diagonal(whole.products.xx)),
        (part.y.minus(whole.y), part.products.yy, whole.products.yy),
    )
    return bool(share <= 0.5) and all(
        np.all(share * (within + shift**2 / (1 - share)) <= total / 2)
        for shift, within, total in spreads
    )
