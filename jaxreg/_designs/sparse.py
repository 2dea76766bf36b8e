"""A sparse matrix whose products are gathers."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._core.arrays import bucket, lead
from jaxreg._core.module import Module, static
from jaxreg._designs.design import Design


class _Strips(Module):
    """A sparse matrix whose lines are cut into strips of equal width, padded with zeros.

    A product gathers within strips and scatters only once per strip, and scatters are slow.
    """

    values: Any  # (width, strips)
    indices: Any  # (width, strips)
    lines: Any  # (strips,): the line that each strip belongs to
    n_lines: int = static()

    @classmethod
    def of(cls, matrix: Any, width: int | None = None) -> tuple[Self, np.ndarray]:
        """From CSR or CSC, on the host; also each line's first strip."""
        lengths = np.diff(matrix.indptr)
        width = width or (8 if matrix.nnz > 32 * len(lengths) else 4)
        counts = -(-lengths // width)
        firsts = np.concatenate([[0], np.cumsum(counts)])
        n_strips = bucket(firsts[-1], bits=4)
        slots = np.arange(matrix.nnz) + np.repeat(firsts[:-1] * width - matrix.indptr[:-1], lengths)

        def spread(entries: np.ndarray, dtype: Any) -> np.ndarray:
            padded = np.zeros(n_strips * width, dtype)
            padded[slots] = entries
            return np.ascontiguousarray(padded.reshape(n_strips, width).T)

        lines = np.zeros(n_strips, np.int32)
        lines[: firsts[-1]] = np.repeat(np.arange(len(lengths)), counts)
        values, indices = spread(matrix.data, matrix.dtype), spread(matrix.indices, np.int32)
        return cls(values, indices, lines, len(lengths)), firsts.astype(np.int32)

    def totals(self, w: Array, power: int = 1) -> Array:
        """Each strip's product with ``w``."""
        gathered = (
            w.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
            for index in self.indices
        )
        terms = [lead(v**power, x) * x for v, x in zip(self.values, gathered, strict=True)]
        total: Array = sum(terms[1:], terms[0])
        return total

    def dot(self, w: Array, power: int = 1) -> Array:
        totals = self.totals(w, power)
        return jax.ops.segment_sum(totals, self.lines, self.n_lines, mode="promise_in_bounds")


class Sparse(Design):
    by_row: _Strips
    by_column: _Strips
    first_strips: Any  # of each row; None where the rows' strips are not in order
    most_strips: int = static()  # in any row

    @classmethod
    def of(cls, matrix: Any) -> Self:
        """From SciPy's CSR."""
        by_row, firsts = _Strips.of(matrix)
        most = bucket(np.diff(firsts).max(), smallest=1)
        design: Self = jax.device_put(cls(by_row, _Strips.of(matrix.tocsc())[0], firsts, most))
        return design

    @classmethod
    def of_rows(cls, matrix: Any, first: int, n_rows: int) -> Self:
        """From CSR, on the host, as the rows from ``first`` on of a matrix that is otherwise 0.

        Such parts add up to the whole when their strips are put side by side.
        """
        by_row, by_column = (_Strips.of(each, 4)[0] for each in (matrix, matrix.tocsc()))
        by_row = by_row._replace(lines=by_row.lines + first, n_lines=n_rows)
        return cls(by_row, by_column._replace(indices=by_column.indices + first), None, 0)

    @classmethod
    def of_traced(cls, X: Any, dtype: Any) -> Self:
        """From a BCOO."""
        X = X.sum_duplicates(nse=X.nse)
        real = jnp.all(X.indices < jnp.array(X.shape), axis=1)
        values = jnp.where(real, X.data, 0).astype(dtype)[None]
        rows, columns = jnp.where(real[:, None], X.indices, 0).T
        by_row = _Strips(values, columns[None], rows, X.shape[0])
        return cls(by_row, _Strips(values, rows[None], columns, X.shape[1]), None, 0)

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
        size = features * outputs  # each column of the Hessian costs a pass over the entries
        return size <= 32 or (size <= 1024 and size * outputs * self.by_row.values.size <= 2**22)
