"""Design matrices. Solvers see only this interface, so dense and sparse data share them."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._core.module import Module
from jaxreg._linear.products import weighted_gram


class Design(Module):
    """A matrix X of shape (rows, features). Vectors may carry one more axis, of outputs."""

    skips_columns: ClassVar[bool] = False  # whether the zeros of `shortlist` save work

    @property
    def shape(self) -> tuple[int, int]:
        raise NotImplementedError

    def dot(self, w: Array) -> Array:
        """X·w."""
        raise NotImplementedError

    def tdot(self, r: Array) -> Array:
        """Xᵀ·r."""
        raise NotImplementedError

    def squared_tdot(self, r: Array) -> Array:
        """(X∘X)ᵀ·r."""
        raise NotImplementedError

    def gram(self, weights: Array, inverse: Array) -> Array | None:
        """Σ weight·xxᵀ, for x a row less inverse·Σ weight·row; None if it takes many products."""
        return None

    def rough_gram(self, weights: Array, inverse: Array) -> Array | None:
        """`gram`, for which float32 will do."""
        return self.gram(weights, inverse)

    def rows_dot(self, rows: Array, w: Array) -> Array:
        """X[rows]·w."""
        return self.dot(w)[rows]

    def take(self, features: Array) -> "Design":
        """X[:, features]."""
        return _Columns(self, features)

    def shortlist(self, features: np.ndarray, needed: np.ndarray) -> "Design":
        """`take`, from the host. Columns that are not ``needed`` may come as zeros."""
        return self.take(jnp.asarray(features))

    def affords_gram(self, features: int, outputs: int) -> bool:
        """Whether forming a Hessian of this size beats multiplying by X again and again."""
        raise NotImplementedError


class Dense(Design):
    matrix: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[0], self.matrix.shape[1]

    def dot(self, w: Array) -> Array:
        return self.matrix @ w

    def tdot(self, r: Array) -> Array:
        return (r.T @ self.matrix).T

    def squared_tdot(self, r: Array) -> Array:
        return (r.T @ self.matrix**2).T

    def gram(self, weights: Array, inverse: Array) -> Array:
        return weighted_gram(weights, self.matrix, self.tdot(weights) * inverse, self.matrix.dtype)

    def rough_gram(self, weights: Array, inverse: Array) -> Array:
        return weighted_gram(weights, self.matrix, self.tdot(weights) * inverse, np.float32)

    def rows_dot(self, rows: Array, w: Array) -> Array:
        return self.matrix[rows] @ w

    def take(self, features: Array) -> "Dense":
        return self._replace(matrix=self.matrix[:, features])

    def affords_gram(self, features: int, outputs: int) -> bool:
        return features * outputs <= (2048 if outputs == 1 else 512)


class TwoWay(Dense):
    """X beside its transpose, from which a CPU forms X·w for a few lanes up to thrice as fast."""

    transposed: Array

    @classmethod
    def of(cls, design: Design) -> "TwoWay":
        assert isinstance(design, Dense)
        return cls(design.matrix, design.matrix.T)

    def dot(self, w: Array) -> Array:
        return (w.T @ self.transposed).T

    def take(self, features: Array) -> Dense:
        return Dense(self.matrix).take(features)


class _Columns(Design):
    whole: Design
    features: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.whole.shape[0], len(self.features)

    def dot(self, w: Array) -> Array:
        full = jnp.zeros((self.whole.shape[1], *w.shape[1:]), w.dtype)
        return self.whole.dot(full.at[self.features].set(w))

    def tdot(self, r: Array) -> Array:
        return self.whole.tdot(r)[self.features]

    def squared_tdot(self, r: Array) -> Array:
        return self.whole.squared_tdot(r)[self.features]
