"""Design matrices. Solvers see only this interface, so dense and sparse data share them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._core.arrays import lead
from jaxreg._core.module import Module, static

_MOST_STRIPS = 64
_STRIP = 256  # rows in a strip of a Gram matrix's sum, unless that makes too many
_SQUARED = 2**17  # entries of X squared at once, likewise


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


def strip_rows(rows: int, least: int = _STRIP) -> int:
    """The height of the even strips that cover so many rows."""
    return -(-rows // min(-(-rows // least), _MOST_STRIPS))


class Dense(Design):
    matrix: Array
    shards: int = static(default=1)  # equal runs of rows, each on its own device

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[0], self.matrix.shape[1]

    def dot(self, w: Array) -> Array:
        return self.matrix @ w

    def tdot(self, r: Array) -> Array:
        return (r.T @ self.matrix).T

    def squared_tdot(self, r: Array) -> Array:
        least = -(-_SQUARED // self.shape[1])
        return self._summed(lambda rows, r: (r.T @ rows**2).T, r, least)

    def gram(self, weights: Array, inverse: Array) -> Array:
        mean = self.tdot(weights) * inverse
        return self._summed(lambda rows, v: ((rows - mean).T * v) @ (rows - mean), weights, _STRIP)

    def _summed(self, term: Callable[[Array, Array], Array], r: Array, least: int) -> Array:
        """Σ term(X[strip], r[strip]), for a term that is linear in r.

        On the whole of X it would make a copy of X, and in a batch of lanes one for each.
        """
        length = len(r) // self.shards
        size = strip_rows(length, least)
        if size == length:
            return term(self.matrix, r)

        def strip(values: Array, start: Array) -> Array:
            by_shard = values.reshape(self.shards, length, *values.shape[1:])
            return lax.dynamic_slice_in_dim(by_shard, start, size, 1).reshape(-1, *values.shape[1:])

        def add(k: Array, total: Array) -> Array:
            start = jnp.minimum(k * size, length - size)  # the last overlaps the one before
            is_new = jnp.tile(start + jnp.arange(size) >= k * size, self.shards)
            part = jnp.where(lead(is_new, r), strip(r, start), 0)
            return total + term(strip(self.matrix, start), part)

        like = jax.eval_shape(term, self.matrix, r)
        total: Array = lax.fori_loop(0, -(-length // size), add, jnp.zeros(like.shape, like.dtype))
        return total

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
