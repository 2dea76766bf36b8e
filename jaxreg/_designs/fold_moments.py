"""The least-squares system of every split, from one pass over X where the splits allow it."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxreg._backend import Job, padded, pieces
from jaxreg._core.arrays import bucket
from jaxreg._core.blas import blas_threads
from jaxreg._core.magnitudes import column_sizes, is_in_range
from jaxreg._core.processes import from_each
from jaxreg._designs.moments import Moments, block_moments, is_minor, pool
from jaxreg._designs.system import System

_MOST_BLOCKS = 24
_MOST_ROWS = 4096  # read at once
_BACKLOG = 4  # parts for each thread


@jax.jit
def _moments_on_device(*arrays: Any) -> Moments:
    return block_moments(*(values.astype(float) for values in arrays))


class FoldMoments:
    """Rows that every split treats alike form a block, and a split's moments pool its blocks'.

    K folds make K blocks. Where there would be too many, as for the bootstrap, or they would not
    fit the memory budget, each split reads its own rows. Moments are float64, on the host.
    """

    def __init__(self, job: Job) -> None:
        self._job, data = job, job.data
        features, targets = data.X.shape[1], data.y[0].size
        self._most_rows = job.fitting(4 * (features + targets), _MOST_ROWS)
        room = job.resources.memory // (8 * features * (features + targets))
        self._has_offset = data.offset.any()
        self._members = _blocks(job, min(_MOST_BLOCKS, max(room, 1)))
        # BLAS's threads would still be spinning when the solves begin, so small work wakes none.
        work = data.X.shape[0] * features * (features + targets)
        with blas_threads(1) if 2**20 < work < 2**28 else contextlib.nullcontext():
            each = map if work < 2**24 else job.workers.map
            self._blocks = self._gather(self._members, data.weights, each)
        if self._blocks:
            with blas_threads(1) if work > 2**20 else contextlib.nullcontext():
                self._whole = self._pooled(np.ones(len(self._blocks)))

    def system(self, split: int) -> System:
        job = self._job
        is_scored = job.wants_squared_error and job.splits[split].test is not None and self._blocks
        test = self._pooled(self._in_blocks(job.splits[split].test_repeats)) if is_scored else None
        with np.errstate(all="ignore"):
            return System.of(self._train(split), test, job.fit_intercept, job.standardize)

    def _train(self, split: int) -> Moments:
        repeats = self._job.splits[split].repeats
        if not self._blocks:
            return self._gather([np.flatnonzero(repeats)], self._job.data.weights * repeats, map)[0]
        each = self._in_blocks(repeats)
        if (each == 1).all():
            return self._whole
        least = self._blocks[each.argmin()]
        if np.count_nonzero(each != 1) == 1 and not each.all() and is_minor(least, self._whole):
            return pool([self._whole, least], [1, -1])
        return self._pooled(each)

    def _in_blocks(self, repeats: np.ndarray) -> np.ndarray:
        return repeats[[rows[0] for rows in self._members]].astype(float)

    def _pooled(self, repeats: np.ndarray) -> Moments:
        is_one = np.count_nonzero(repeats) <= 1
        with np.errstate(all="ignore"):
            return self._blocks[repeats.argmax()] if is_one else pool(self._blocks, repeats)

    def _gather(self, groups: list[np.ndarray], weights: np.ndarray, each: Any) -> list[Moments]:
        """The moments of each group of rows. ``each`` maps the reading over parts of them."""
        data = self._job.data
        X, first = data.own_rows
        own = [rows[(rows >= first) & (rows < first + len(X))] for rows in groups]
        parts = [(k, part) for k, rows in enumerate(own) for part in self._cut(rows)]
        parts.sort(key=lambda pair: pair[1][0])  # a file is read from start to end, once
        size = max((len(rows) for _, rows in parts), default=0)
        totals: dict[int, Moments] = {}
        # Reading outruns pooling, so it goes in batches, or unpooled moments would pile up.
        for batch in pieces(range(len(parts)), _BACKLOG * self._job.threads):
            read = each(lambda i: self._read(parts[i][1], weights, size), batch)
            for i, moments in zip(batch, read, strict=True):
                k = parts[i][0]
                totals[k] = _total([totals[k], moments]) if k in totals else moments
        everyone = from_each(lambda: totals) if data.is_shared else [totals]
        return [_total(t[k] for t in everyone if k in t) for k in range(len(groups))]

    def _cut(self, rows: np.ndarray) -> list[np.ndarray]:
        return [rows[part.start : part.stop] for part in pieces(range(len(rows)), self._most_rows)]

    def _read(self, rows: np.ndarray, weights: np.ndarray, size: int) -> Moments:
        data, on_device = self._job.data, self._job.resources.moments_on_device
        self._job.workers.check()
        index = padded(rows, bucket(size, 64, bits=4)) if on_device else rows
        shares = weights[index] * (np.arange(len(index)) < len(rows))
        own, first = data.own_rows
        Y = np.asarray(data.y[index], None if on_device and not self._has_offset else float)
        if self._has_offset:
            Y -= data.offset[index]
        with (
            np.errstate(all="ignore"),
            self._job.resources.in_float64() if on_device else contextlib.nullcontext(),
        ):
            X = own[index - first]
            arrays = (
                data.boundary.as_floats(X) if on_device else X,
                Y.reshape(len(index), -1),
                shares,
            )
            if on_device:
                moments: Moments = jax.tree.map(np.array, _moments_on_device(*arrays))
            else:
                moments = block_moments(*(np.asarray(values, float) for values in arrays))
            if not is_in_range(_sizes(X, moments)).all():  # saves a pass over X to check it
                data.require_finite()
        return moments


def _sizes(X: Any, moments: Moments) -> np.ndarray:
    """The spread of each column of a block; or its size, where its squares may have vanished."""
    sizes: np.ndarray = np.sqrt(moments.products.xx.diagonal())
    if (is_flat := sizes == 0).any():
        sizes[is_flat] = column_sizes(np.asarray(X)[:, is_flat])
    return sizes


def _total(parts: Iterable[Moments]) -> Moments:
    return functools.reduce(lambda total, part: pool([total, part], [1, 1]), parts)


def _blocks(job: Job, most: int) -> list[np.ndarray]:
    """The rows of each block, or nothing if there are more than ``most`` blocks."""
    ids = np.zeros(len(job.data.y), np.intp)
    for split in job.splits[1:]:
        for repeats in (split.repeats, split.test_repeats):
            keys = ids * (int(repeats.max()) + 1) + repeats
            ids = (np.cumsum(np.bincount(keys) > 0) - 1)[keys]
        if ids.max() >= most:
            return []
    return [np.flatnonzero(ids == k) for k in range(ids.max() + 1)]
