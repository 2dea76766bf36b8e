"""Sums over the rows of a dense matrix, in strips that stay in the processor's cache."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._core.resources import is_cpu

Total = TypeVar("Total")

_STRIP = 256  # rows
_PANEL = 128  # columns, or a multiple of it
_MOST_PANELS = 5


def sum_over_rows(function: Callable[..., Total], weights: Array, *arrays: Any) -> Total:
    """function(weights, *arrays), for a function that is a weighted sum over the rows."""
    n_rows = len(weights)
    if n_rows <= _STRIP or not is_cpu():
        return function(weights, *arrays)
    n_strips = -(-n_rows // _STRIP)
    size = -(-n_rows // n_strips)

    def strip(k: Array | int) -> Total:
        start = jnp.minimum(k * size, n_rows - size)  # the last one overlaps, with weights of 0
        shares, *parts = jax.tree.map(
            lambda values: lax.dynamic_slice_in_dim(values, start, size), (weights, *arrays)
        )
        return function(jnp.where(start + jnp.arange(size) >= k * size, shares, 0), *parts)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(strip, 0))
    total: Total = lax.fori_loop(
        0, n_strips, lambda k, sums: jax.tree.map(jnp.add, sums, strip(k)), zeros
    )
    return total


def weighted_gram(weights: Array, X: Array, shift: Array, dtype: Any) -> Array:
    """Σᵢ weightsᵢ·xᵢxᵢᵀ, multiplied in ``dtype``, where x is a row of X less ``shift``.

    It is built from panels of columns, which skips most of its repeated half.
    """
    width = X.shape[1]
    size = _PANEL * -(-width // (_PANEL * _MOST_PANELS))
    spans = [slice(start, start + size) for start in range(0, width, size)]

    def lower_half(weights: Array, X: Array) -> list[list[Array]]:
        scaled = ((X[:, span] - shift[span]) * jnp.sqrt(weights)[:, None] for span in spans)
        # Products of transposed copies run up to twice as fast on a CPU.
        panels = [lax.optimization_barrier(x.astype(dtype).T) for x in scaled]
        return [[a @ b.T for b in panels[: i + 1]] for i, a in enumerate(panels)]

    lower = sum_over_rows(lower_half, weights, X)
    rows = [row + [later[i].T for later in lower[i + 1 :]] for i, row in enumerate(lower)]
    return jnp.block(rows).astype(X.dtype)
