"""A design that stays on disk: compiled code calls back to NumPy, which reads blocks of rows."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._core.module import static
from jaxreg._designs.design import Design

Blocks = Iterator[tuple[slice, np.ndarray]]

_BLOCK = 2**18  # entries read at once

# Programs name their matrix by a number, so that they serve any matrix and keep none alive.
_matrices: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Streamed(Design):
    """(X − centre)[:, features]. Each product is one pass over X, for all the lanes at once."""

    number: Any
    centre: Any
    features: Any
    n_rows: int = static()

    @classmethod
    def of(cls, X: np.ndarray, centre: np.ndarray) -> "Streamed":
        """The caller keeps ``X`` alive."""
        _matrices[number := next(_numbers)] = X
        return cls(np.int32(number), centre, np.arange(X.shape[1], dtype=np.int32), len(X))

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_rows, len(self.features)

    def dot(self, w: Array) -> Array:
        full = jnp.zeros((len(self.centre), *w.shape[1:]), w.dtype).at[self.features].set(w)
        return self._pass(_dot, (*w.shape[1:], self.n_rows), full.T).T

    def tdot(self, r: Array) -> Array:
        return self._pass(_tdot, (*r.shape[1:], len(self.centre)), r.T).T[self.features]

    def squared_tdot(self, r: Array) -> Array:
        return self._pass(_squared_tdot, (*r.shape[1:], len(self.centre)), r.T).T[self.features]

    def gram(self, weights: Array, inverse: Array) -> Array:
        size = len(self.features)
        sums = self._pass(_moments, (size + 1, size), weights, self.features)
        return sums[1:] - inverse * jnp.outer(sums[0], sums[0])

    def take(self, features: Array) -> "Streamed":
        return self._replace(features=self.features[features])

    def affords_gram(self, features: int, outputs: int) -> bool:
        return features <= 2048 and outputs == 1

    def _pass(
        self, product: Callable[..., np.ndarray], shape: tuple[int, ...], v: Array, *more: Array
    ) -> Array:
        dtype = v.dtype

        # Numbers travel as bytes, since the thread that calls back may not have float64 enabled.
        def on_host(number: Any, centre: Any, v: Any, *more: Any) -> np.ndarray:
            centre, v = (np.asarray(each).view(dtype)[..., 0] for each in (centre, v))
            blocks = _blocks(_matrices[np.asarray(number).item()], centre.ravel())
            result = product(blocks, v, *map(np.asarray, more))
            return np.ascontiguousarray(result, dtype)[..., None].view(np.uint8)

        result = jax.pure_callback(
            on_host,
            jax.ShapeDtypeStruct((*shape, dtype.itemsize), np.uint8),
            self.number,
            *(lax.bitcast_convert_type(each, np.uint8) for each in (self.centre, v)),
            *more,
            vmap_method="sequential" if more else "expand_dims",
        )
        return lax.bitcast_convert_type(result, dtype)


def _blocks(X: np.ndarray, centre: np.ndarray) -> Blocks:
    size = max(_BLOCK // X.shape[1], 1)
    for start in range(0, len(X), size):
        rows = slice(start, start + size)
        yield rows, np.subtract(X[rows], centre, dtype=centre.dtype)


def _dot(blocks: Blocks, w: np.ndarray) -> np.ndarray:
    return np.concatenate([w @ block.T for _, block in blocks], axis=-1)


def _tdot(blocks: Blocks, r: np.ndarray) -> Any:
    return sum(r[..., rows] @ block for rows, block in blocks)


def _squared_tdot(blocks: Blocks, r: np.ndarray) -> Any:
    return _tdot(((rows, block**2) for rows, block in blocks), r)


def _moments(blocks: Blocks, weights: np.ndarray, features: np.ndarray) -> Any:
    """Σ weight·x, above Σ weight·xxᵀ."""
    roots = ((np.sqrt(weights[rows]), block.take(features, 1)) for rows, block in blocks)
    scaled = ((root, block * root[:, None]) for root, block in roots)
    return sum(np.vstack([root @ block, block.T @ block]) for root, block in scaled)
