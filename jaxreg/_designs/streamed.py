"""A design that stays on disk, and is read in blocks of rows.

Newton steps take the blocks to the device. For other products, compiled code calls back to NumPy.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._core.arrays import aligned_empty
from jaxreg._core.module import static
from jaxreg._core.pool import Pool
from jaxreg._core.resources import Resources
from jaxreg._designs.design import Design

Blocks = Iterator[tuple[slice, np.ndarray]]

_BLOCK = 2**18  # entries read at once, for a CPU's cache
_LARGE_BLOCK = 2**24  # for an accelerator
_IN_FLIGHT = 8  # blocks, with their temporaries

# Programs name their matrix by a number, so that they serve any matrix and keep none alive.
_matrices: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Streamed(Design):
    """(X − centre)[:, features]. Each product is one pass over X, for all the lanes at once."""

    number: Any
    centre: Any
    features: Any
    n_rows: int = static()
    height: int = static()  # of a block

    @classmethod
    def of(cls, X: np.ndarray, centre: np.ndarray, resources: Resources) -> "Streamed":
        """The caller keeps ``X`` alive."""
        _matrices[number := next(_numbers)] = X
        entries, (rows, features) = _BLOCK, X.shape
        if resources.is_accelerated:
            entries = min(_LARGE_BLOCK, resources.memory // (_IN_FLIGHT * centre.itemsize))
        height = min(max(entries // features, 1), rows)
        return cls(np.int32(number), centre, np.arange(features, dtype=np.int32), rows, height)

    def blocks(self) -> Iterator[tuple[int, int, np.ndarray]]:
        """Each block's first row, how many of its rows the one before had, and its entries.

        All have one shape, so the last overlaps. A thread reads the next while this one is used.
        """
        X, centre = _matrices[int(self.number)], np.asarray(self.centre)

        def read(start: int) -> tuple[int, int, np.ndarray]:
            first = min(start, len(X) - self.height)
            block = aligned_empty((self.height, len(centre)), centre.dtype)
            np.subtract(X[first : first + self.height], centre, block, dtype=centre.dtype)
            return first, start - first, block

        with contextlib.closing(Pool(1)) as reader:
            ahead = reader.submit(read, 0)
            for start in range(self.height, len(X), self.height):
                ready, ahead = ahead(), reader.submit(read, start)
                yield ready
            yield ahead()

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
        dtype, shapes = v.dtype, {"n_rows": self.n_rows, "height": self.height}

        # Numbers travel as bytes, since the thread that calls back may not have float64 enabled.
        def on_host(number: Any, centre: Any, v: Any, *more: Any) -> np.ndarray:
            centre, v = (np.asarray(each).view(dtype)[..., 0] for each in (centre, v))
            own = Streamed(np.asarray(number).item(), centre.ravel(), None, **shapes)
            blocks = ((slice(at + seen, at + len(b)), b[seen:]) for at, seen, b in own.blocks())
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
