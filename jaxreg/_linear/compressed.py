"""A sparse matrix stored by columns. Its products are loops: fast on a CPU, with no derivative."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._core.arrays import at, bucket, put
from jaxreg._core.module import static
from jaxreg._linear.design import Design
from jaxreg._linear.sparse import affords_gram


class Compressed(Design):
    """Column j is the entries from starts[j] to stops[j], so a few columns cost only their own."""

    starts: Array
    stops: Array
    rows: Array
    values: Array
    n_rows: int = static()
    skips_columns = True

    @classmethod
    def of(cls, matrix: Any) -> Self:
        matrix = matrix.tocsc()
        kind = np.uint32 if matrix.nnz < 2**32 else np.uint64
        padding = 0, bucket(matrix.nnz, bits=4) - matrix.nnz
        ends, rows = matrix.indptr.astype(kind), matrix.indices.astype(kind)
        arrays = ends[:-1], ends[1:], np.pad(rows, padding), np.pad(matrix.data, padding)
        starts, stops, rows, values = jax.device_put(arrays)
        return cls(starts, stops, rows, values, matrix.shape[0])

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_rows, len(self.starts)

    def dot(self, w: Array) -> Array:
        return _combine_columns(self, w)

    def tdot(self, r: Array) -> Array:
        return _column_products(self, r)

    def squared_tdot(self, r: Array) -> Array:
        return _squared_products(self, r)

    def take(self, features: Array) -> Self:
        return self._replace(starts=self.starts[features], stops=self.stops[features])

    def shortlist(self, features: np.ndarray, needed: np.ndarray) -> Self:
        starts, stops = (np.asarray(ends)[features] for ends in (self.starts, self.stops))
        return self._replace(
            starts=jax.device_put(starts), stops=jax.device_put(np.where(needed, stops, starts))
        )

    def affords_gram(self, features: int, outputs: int) -> bool:
        return affords_gram(features, outputs, len(self.values))

    def column_dot(self, j: Array, r: Array, power: int = 1) -> Array:
        """X[:, j]·r."""

        def add(k: Array, total: Array) -> Array:
            return total + at(self.values, k) ** power * at(r, at(self.rows, k))

        zero = jnp.zeros(r.shape[1:], r.dtype)
        product: Array = lax.fori_loop(at(self.starts, j), at(self.stops, j), add, zero)
        return product

    def add_column(self, j: Array, factor: Array, z: Array, weights: Array | None = None) -> Array:
        """z + factor·weights∘X[:, j], at no cost where the factor is 0."""

        def add(k: Array, z: Array) -> Array:
            i, term = at(self.rows, k), factor * at(self.values, k)
            return put(z, at(z, i) + (term if weights is None else term * at(weights, i)), i)

        start = at(self.starts, j)
        total: Array = lax.fori_loop(
            start, jnp.where(jnp.any(factor != 0), at(self.stops, j), start), add, z
        )
        return total


def _product(
    function: Callable[[Compressed, Array], Array],
) -> Callable[[Compressed, Array], Array]:
    """Under vmap, the batch becomes a last axis of the vector, so that X is still read once."""
    product = jax.custom_batching.custom_vmap(function)

    @product.def_vmap
    def _batch(_size: int, batched: list[Any], X: Compressed, v: Array) -> tuple[Array, bool]:
        assert not any(jax.tree.leaves(batched[0]))
        return jnp.moveaxis(product(X, jnp.moveaxis(v, 0, -1)), -1, 0), True

    return product


@_product
def _combine_columns(X: Compressed, w: Array) -> Array:
    zeros = jnp.zeros((X.n_rows, *w.shape[1:]), w.dtype)
    z: Array = lax.fori_loop(0, len(w), lambda j, z: X.add_column(j, at(w, j), z), zeros)
    return z


def _each_column(X: Compressed, r: Array, power: int) -> Array:
    products: Array = lax.map(lambda j: X.column_dot(j, r, power), jnp.arange(X.shape[1]))
    return products


_column_products = _product(functools.partial(_each_column, power=1))
_squared_products = _product(functools.partial(_each_column, power=2))
