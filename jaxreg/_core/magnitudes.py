"""The sizes of numbers that a fit can square and multiply without underflow or overflow."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental.sparse import BCOO

from jaxreg._core.checks import listing
from jaxreg._core.labels import Names

_BLOCK = 2**17  # entries that stay in the cache
_NARROW = 16  # columns


def is_in_range(sizes: Any, dtype: Any = np.float64) -> Any:
    """Whether each size is 0, or far enough from the limits of ``dtype``. NaN is not."""
    limit = _limit(dtype)
    return (sizes == 0) | ((sizes >= 1 / limit) & (sizes <= limit))


def are_in_range(sizes: np.ndarray, dtype: Any) -> bool:
    """Whether all are. One Python number is far quicker to test than an array."""
    if sizes.size == 1:
        return bool(is_in_range(sizes.item(), dtype))
    return bool(is_in_range(sizes, dtype).all())


def _limit(dtype: Any) -> float:
    # In float64 a gradient, which is a column times y, must be squared in its turn.
    return 1e70 if dtype == np.float64 else 1e15


def column_sizes(matrix: Any) -> np.ndarray:
    """The largest absolute value in each column, in float64. It is NaN where one is."""
    if isinstance(matrix, np.ndarray) and 0 < matrix.size <= _BLOCK:
        return _sizes_of_block(matrix)
    if isinstance(matrix, jax.Array):  # so that it need not leave its devices
        with jax.core.eval_context():
            return np.asarray(jnp.abs(matrix * 1.0).max(axis=0), float)
    sizes = np.zeros(matrix.shape[1])
    if scipy.sparse.issparse(matrix):
        entries = matrix.tocoo(copy=False)
        with np.errstate(invalid="ignore"):
            np.maximum.at(sizes, entries.col, np.abs(entries.data, dtype=float))
        return sizes
    if len(sizes) > 1 and matrix.flags.f_contiguous:
        width = max(_BLOCK // len(matrix), 1)
        starts = range(0, len(sizes), width)
        return np.concatenate([_sizes_of_block(matrix[:, j : j + width]) for j in starts])
    height = max(_BLOCK // len(sizes), 8)
    for i in range(0, len(matrix), height):
        np.maximum(sizes, _sizes_of_block(matrix[i : i + height]), out=sizes)
    return sizes


def _sizes_of_block(block: np.ndarray) -> np.ndarray:
    if block.shape[1] == 1:  # argmax, which finds a NaN first, starts far sooner than max
        column = np.abs(np.asarray(block, float))
        return np.array([column.item(column.argmax())])
    # NumPy is slow to reduce along many short rows.
    is_narrow = block.shape[1] < _NARROW
    values = np.asfortranarray(block, float) if is_narrow else np.asarray(block, float)
    sizes: np.ndarray = np.maximum.reduce(np.abs(values))
    return sizes


def nan_if_out_of_range(X: Any, dtype: Any) -> Any:
    """A traced X, dense or BCOO, which cannot be refused. NaN makes its fit fail instead."""
    if isinstance(X, BCOO):
        columns, values = X.indices[:, 1], X.data.astype(dtype)
        sizes = jnp.zeros(X.shape[1], dtype).at[columns].max(abs(jax.lax.stop_gradient(values)))
        return X * jnp.where(is_in_range(sizes, dtype).all(), 1, jnp.nan).astype(dtype)
    sizes = abs(jax.lax.stop_gradient(X.astype(dtype))).max(axis=0)
    return jnp.where(is_in_range(sizes, dtype), X.astype(dtype), jnp.nan)


def require_in_range(name: str, sizes: np.ndarray, names: Names, dtype: Any) -> None:
    """Refuse the columns of these ``sizes`` that a fit in ``dtype`` would take for 0 or ∞."""
    if are_in_range(sizes, dtype):
        return
    outside = np.flatnonzero(~is_in_range(sizes, dtype))
    columns = listing([names[j] if names else int(j) for j in outside])
    place = f" in column{'s' * (len(outside) > 1)} {columns}" * (len(sizes) > 1 or bool(names))
    limit = _limit(dtype)
    raise ValueError(
        f"{name} is out of range{place}: its largest value has the size {sizes[outside[0]]:.1e}, "
        f"and a fit in {np.dtype(dtype)} needs one from {1 / limit:.0e} to {limit:.0e}, or squares "
        f"would underflow or overflow. Change its units{', or use float64' * (dtype != np.float64)}"
        + ". Drop a column that holds only rounding error"
        * bool(sizes[outside[0]] < 1)
    )
