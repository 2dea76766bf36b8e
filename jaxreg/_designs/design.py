"""Design matrices. Solvers see only this interface, so dense and sparse data share them."""

import jax.numpy as jnp
from jax import Array, lax

from jaxreg._core.module import Module, static

_STRIP = 256  # rows, at least


class Design(Module):
    """A matrix X of shape (rows, features). Vectors may carry one more axis, of outputs."""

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

    def rows_dot(self, rows: Array, w: Array) -> Array:
        """X[rows]·w."""
        return self.dot(w)[rows]

    def take(self, features: Array) -> "Design":
        """X[:, features]."""
        return _Columns(self, features)

    def affords_gram(self, features: int, outputs: int) -> bool:
        """Whether forming a Hessian of this size beats multiplying by X again and again."""
        raise NotImplementedError


class Dense(Design):
    matrix: Array
    most_strips: int = static(default=64)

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
        mean, n_rows = self.tdot(weights) * inverse, len(weights)
        # In strips, or a batch of lanes would make a weighted copy of X for each.
        size = -(-n_rows // min(-(-n_rows // _STRIP), self.most_strips))

        def add(k: Array, total: Array) -> Array:
            start = jnp.minimum(k * size, n_rows - size)  # the last overlaps, with weights of 0
            shares, rows = (
                lax.dynamic_slice_in_dim(v, start, size) for v in (weights, self.matrix)
            )
            shares = jnp.where(start + jnp.arange(size) >= k * size, shares, 0)
            return total + ((rows - mean).T * shares) @ (rows - mean)

        total = jnp.zeros((len(mean), len(mean)), mean.dtype)
        if size == n_rows:
            return add(jnp.int32(0), total)
        gram: Array = lax.fori_loop(0, -(-n_rows // size), add, total)
        return gram

    def rows_dot(self, rows: Array, w: Array) -> Array:
        return self.matrix[rows] @ w

    def take(self, features: Array) -> "Dense":
        return self._replace(matrix=self.matrix[:, features])

    def affords_gram(self, features: int, outputs: int) -> bool:
        return features * outputs <= (2048 if outputs == 1 else 512)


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
