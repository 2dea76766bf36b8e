"""What a loss's Hessian in z has besides a diagonal."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jaxreg._core.arrays import divide, epsilon, lead, namespace
from jaxreg._core.module import Module


class Coupling(Module):
    """A symmetric matrix for each row. Arrays have the rows on their first axis."""

    def times(self, dz: Array) -> Array:
        raise NotImplementedError

    def diagonal(self) -> Array:
        raise NotImplementedError

    def weighted(self, weights: Array) -> Self:
        """Each row's matrix times its weight. Rows of weight 0 may hold anything."""
        raise NotImplementedError

    def intercept_hessian(self, total: Array) -> Array:
        """diag(total) plus the sum of the matrices, made safe to invert."""
        raise NotImplementedError


class Softmax(Coupling):
    """−chance·chanceᵀ, which is never formed."""

    chance: Array

    def times(self, dz: Array) -> Array:
        return -self.chance * (self.chance * dz).sum(-1, keepdims=True)

    def diagonal(self) -> Array:
        return -(self.chance**2)

    def weighted(self, weights: Array) -> Self:
        weights = lead(weights, self.chance)
        return self._replace(chance=jnp.where(weights == 0, 0, jnp.sqrt(weights) * self.chance))

    def intercept_hessian(self, total: Array) -> Array:
        # Moving all the intercepts together changes nothing, so that direction is given a cost.
        block = jnp.diag(total) - self.chance.T @ self.chance
        return block + 8 * epsilon(total) * jnp.diag(total) + jnp.trace(block) / block.size


class Cross(Coupling):
    """The mixed second derivatives, as matrices with a diagonal of zeros."""

    matrices: Array

    def times(self, dz: Array) -> Array:
        return (self.matrices * dz[..., None, :]).sum(-1)

    def diagonal(self) -> Array:
        return jnp.zeros(self.matrices.shape[:-1], self.matrices.dtype)

    def weighted(self, weights: Array) -> Self:
        return self._replace(matrices=lead(weights, self.matrices) * self.matrices)

    def intercept_hessian(self, total: Array) -> Array:
        # The loss may be flat in some direction, as a softmax is.
        floored = jnp.where(total > 0, total * (1 + epsilon(total) ** 0.5), 1)
        return jnp.diag(floored) + self.matrices.sum(axis=0)


def convexified(hessians: Any) -> tuple[Any, Any]:
    """Positive semidefinite stand-ins for (rows, k, k) matrices: their diagonals, and the rest.

    A negative diagonal entry becomes 0, and the rest shrinks as little as it must. So a convex
    row keeps its Hessian, and unlike with clipped eigenvalues the outputs' units do not matter.
    """
    xp, k = namespace(hessians), hessians.shape[-1]
    hessians = xp.where(xp.isfinite(hessians), hessians, 0)
    diagonal = xp.maximum(xp.diagonal(hessians, axis1=-2, axis2=-1), 0)
    units = xp.sqrt(diagonal)[..., None] * xp.sqrt(diagonal)[..., None, :]
    is_mixed = (units > 0) & ~xp.eye(k, dtype=bool)
    cosines = xp.clip(divide(xp.where(is_mixed, hessians, 0), units), -1, 1)
    if k > 2:  # the least eigenvalue of the cosines must be −1 or more
        cosines = cosines / xp.maximum(-xp.linalg.eigvalsh(cosines)[..., :1, None], 1)
    return diagonal, cosines * units
