"""Design matrices. Solvers see only this interface, so dense and sparse data share them."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from jaxreg._core.arrays import bucket, lead
from jaxreg._core.module import Module, static
from jaxreg._core.processes import over_rows
from jaxreg._linear.dataset import Dataset
from jaxreg._linear.products import weighted_products

_SAMPLE = 27  # rows whose median of medians gives each column's centre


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
        return weighted_products(weights, self.matrix, (self.tdot(weights) * inverse,), None)[0]

    def rows_dot(self, rows: Array, w: Array) -> Array:
        return self.matrix[rows] @ w

    def take(self, features: Array) -> Self:
        return self._replace(matrix=self.matrix[:, features])

    def affords_gram(self, features: int, outputs: int) -> bool:
        return features * outputs <= (2048 if outputs == 1 else 512)


class _Strips(Module):
    """A sparse matrix whose lines are cut into strips of equal width, padded with zeros.

    A product gathers within strips and scatters only once per strip, and scatters are slow.
    """

    values: Array  # (width, strips)
    indices: Array  # (width, strips)
    lines: Array  # (strips,): the line that each strip belongs to
    n_lines: int = static()

    @classmethod
    def of(cls, matrix: Any) -> tuple[Self, np.ndarray]:
        """From CSR or CSC; also each line's first strip."""
        lengths = np.diff(matrix.indptr)
        width = 8 if matrix.nnz > 32 * len(lengths) else 4
        counts = -(-lengths // width)
        firsts = np.concatenate([[0], np.cumsum(counts)])
        n_strips = bucket(firsts[-1], bits=4)
        slots = np.arange(matrix.nnz) + np.repeat(firsts[:-1] * width - matrix.indptr[:-1], lengths)

        def spread(entries: np.ndarray, dtype: Any) -> Array:
            padded = np.zeros(n_strips * width, dtype)
            padded[slots] = entries
            return jnp.asarray(np.ascontiguousarray(padded.reshape(n_strips, width).T))

        lines = np.zeros(n_strips, np.int32)
        lines[: firsts[-1]] = np.repeat(np.arange(len(lengths)), counts)
        values, indices = spread(matrix.data, matrix.dtype), spread(matrix.indices, np.int32)
        return cls(values, indices, jnp.asarray(lines), len(lengths)), firsts.astype(np.int32)

    def totals(self, w: Array, power: int = 1) -> Array:
        """Each strip's product with ``w``."""
        gathered = (
            w.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
            for index in self.indices
        )
        terms = [lead(v**power, x) * x for v, x in zip(self.values, gathered, strict=True)]
        return sum(terms[1:], terms[0])

    def dot(self, w: Array, power: int = 1) -> Array:
        totals = self.totals(w, power)
        return jax.ops.segment_sum(totals, self.lines, self.n_lines, mode="promise_in_bounds")


class Sparse(Design):
    by_row: _Strips
    by_column: _Strips
    first_strips: Array | None  # of each row; None where the rows' strips are not in order
    most_strips: int = static()  # in any row

    @property
    def shape(self) -> tuple[int, int]:
        return self.by_row.n_lines, self.by_column.n_lines

    def dot(self, w: Array) -> Array:
        return self.by_row.dot(w)

    def tdot(self, r: Array) -> Array:
        return self.by_column.dot(r)

    def squared_tdot(self, r: Array) -> Array:
        return self.by_column.dot(r, power=2)

    def rows_dot(self, rows: Array, w: Array) -> Array:
        if self.first_strips is None:
            return super().rows_dot(rows, w)
        strips = self.first_strips[rows, None] + jnp.arange(self.most_strips, dtype=jnp.int32)
        inside = strips < self.first_strips[rows + 1, None]
        strips = jnp.where(inside, strips, 0)
        values = jnp.where(inside, self.by_row.values[:, strips], 0)
        batch = self.by_row._replace(values=values, indices=self.by_row.indices[:, strips])
        return batch.totals(w).sum(axis=1)

    def affords_gram(self, features: int, outputs: int) -> bool:
        size = features * outputs  # each column of the Hessian costs a pass over X
        return size <= 32 or (size <= 1024 and size * outputs * self.by_row.values.size <= 2**22)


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


def build_design(data: Dataset, centred: bool) -> tuple[Design, Any]:
    """X − centre, and the centre: a typical value of each column, or zeros unless ``centred``.

    Subtracting it first keeps large means from cancelling in products. It is a median rather
    than the mean so that an outlier in one fold cannot spoil the others, and a constant column
    becomes exactly 0. The solvers do the rest of the centring implicitly.
    """
    data.require_finite()
    X, dtype = data.X, data.boundary.dtype
    weights = data.boundary.cast(data.weights)
    if data.is_dense:
        matrix, centre = _recentre(data.boundary.as_floats(X), weights, centred)
        return Dense(matrix), centre
    centre = np.zeros(X.shape[1], dtype)
    if not scipy.sparse.issparse(X):
        return _from_traced(X, dtype), centre
    X = X.astype(dtype, copy=False)
    full = np.flatnonzero(2 * np.bincount(X.indices, minlength=X.shape[1]) > X.shape[0])
    if centred and len(full):  # filling these columns at most doubles their entries
        centre[full] = np.median(X[:, full].toarray(), axis=0)
        X = X - scipy.sparse.csr_array(np.ones((X.shape[0], 1), dtype)) @ scipy.sparse.csr_array(
            centre[None]
        )
    by_row, firsts = _Strips.of(X)
    most = bucket(np.diff(firsts).max(), smallest=1)
    return Sparse(by_row, _Strips.of(X.tocsc())[0], jnp.asarray(firsts), most), centre


def _from_traced(X: Any, dtype: Any) -> Sparse:
    X = X.sum_duplicates(nse=X.nse)
    real = jnp.all(X.indices < jnp.array(X.shape), axis=1)
    values = jnp.where(real, X.data, 0).astype(dtype)[None]
    rows, columns = jnp.where(real[:, None], X.indices, 0).T
    by_row = _Strips(values, columns[None], rows, X.shape[0])
    return Sparse(by_row, _Strips(values, rows[None], columns, X.shape[1]), None, 0)


def centre_on_host(data: Dataset, centred: bool) -> np.ndarray:
    """The centre of `build_design`, for a dense X that no one device is to hold."""
    data.require_finite()
    rows = np.asarray(_sampled_rows(data.boundary.cast(data.weights)))
    sample = data.boundary.as_floats(over_rows(data.X, rows, lambda X, rows: X[rows]))
    return np.asarray(_centre(sample, centred))


@jax.jit
def _recentre(X: Array, weights: Array, centred: Array) -> tuple[Array, Array]:
    centre = _centre(jax.lax.stop_gradient(X[_sampled_rows(weights)]), centred)
    return X - centre, centre


@jax.jit
def _sampled_rows(weights: Array) -> Array:
    running = jnp.cumsum(weights)
    quantiles = running[-1] * (jnp.arange(_SAMPLE, dtype=weights.dtype) + 0.5) / _SAMPLE
    return jnp.sum(running < quantiles[:, None], axis=1)


@jax.jit
def _centre(sample: Array, centred: Any) -> Array:
    while len(sample) > 1:
        a, b, c = jnp.split(sample, 3)
        sample = jnp.maximum(jnp.minimum(a, b), jnp.minimum(jnp.maximum(a, b), c))
    return jnp.where(centred, sample[0], 0)
