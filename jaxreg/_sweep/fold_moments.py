"""The moments of every split's rows, from one pass over X where the splits allow it."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxreg._core.arrays import bucket
from jaxreg._core.processes import from_each
from jaxreg._linear.moments import Moments, Products, block_moments, is_minor, pool
from jaxreg._sweep.route import Sweep, padded, pieces

_MOST_BLOCKS = 24
_MOST_ROWS = 4096  # read at once
_BACKLOG = 4  # parts for each thread
_compiled_moments = jax.jit(block_moments)


class FoldMoments:
    """Rows that every split treats alike form a block, and a split's moments pool its blocks'.

    K folds make K blocks. Where there would be too many, as for the bootstrap, or they would not
    fit the memory budget, each split reads its own rows.
    """

    def __init__(self, sweep: Sweep) -> None:
        self._sweep, data = sweep, sweep.data
        features, targets = data.X.shape[1], data.y[0].size
        self._most_rows = sweep.fitting(4 * (features + targets), _MOST_ROWS)
        room = sweep.resources.memory // (
            features * (features + targets) * data.boundary.dtype.itemsize
        )
        self._members = _blocks(sweep, min(_MOST_BLOCKS, max(room, 1)))
        self._blocks = self._gather(self._members, data.weights, sweep.workers.map)
        if len(self._blocks) > 2:
            self._whole = pool(self._blocks, np.ones(len(self._blocks), data.boundary.dtype))

    def train(self, split: int) -> tuple[list[Moments], np.ndarray]:
        """Blocks, and how often the training rows hold each."""
        repeats, dtype = self._sweep.splits[split].repeats, self._sweep.data.boundary.dtype
        if not self._blocks:
            weights = self._sweep.data.weights * repeats
            return self._gather([np.flatnonzero(repeats)], weights, map), np.ones(1, dtype)
        each = self._in_blocks(repeats)
        if len(each) <= 2:
            return self._blocks, each
        # A fold is the whole less one block. Every split gives a pair, so all share one program.
        least = self._blocks[each.argmin()]
        is_fold = np.count_nonzero(each != 1) == 1 and not each.all()
        if (each == 1).all() or (is_fold and is_minor(least, self._whole)):
            return [self._whole, least], np.array([1, each.min() - 1], dtype)
        return [pool(self._blocks, each), least], np.array([1, 0], dtype)

    def test(self, split: int) -> Moments | None:
        """The held-out rows' moments, if they come for free."""
        if not self._blocks:
            return None
        if self._sweep.splits[split].test is None:  # any will let all splits share programs
            return self._blocks[0]
        each = self._in_blocks(self._sweep.splits[split].test_repeats)
        return (
            self._blocks[each.argmax()] if np.count_nonzero(each) <= 1 else pool(self._blocks, each)
        )

    def _in_blocks(self, repeats: np.ndarray) -> np.ndarray:
        return repeats[[rows[0] for rows in self._members]].astype(self._sweep.data.boundary.dtype)

    def _gather(self, groups: list[np.ndarray], weights: np.ndarray, each: Any) -> list[Moments]:
        """The moments of each group of rows. ``each`` maps the reading over parts of them."""
        data = self._sweep.data
        X, first = data.own_rows
        own = [rows[(rows >= first) & (rows < first + len(X))] for rows in groups]
        parts = [(k, part) for k, rows in enumerate(own) for part in self._cut(rows)]
        parts.sort(key=lambda pair: pair[1][0])  # a file is read from start to end, once
        size = max((len(rows) for _, rows in parts), default=0)
        totals: dict[int, Moments] = {}
        # Reading outruns pooling, so it goes in batches, or unpooled moments would pile up.
        for batch in pieces(range(len(parts)), _BACKLOG * self._sweep.workers.threads):
            read = each(lambda i: self._read(parts[i][1], weights, size), batch)
            for i, moments in zip(batch, read, strict=True):
                k = parts[i][0]
                totals[k] = self._total([totals[k], moments]) if k in totals else moments
            jax.block_until_ready(totals)
        everyone = from_each(lambda: jax.device_get(totals)) if data.is_shared else [totals]
        return [self._total(t[k] for t in everyone if k in t) for k in range(len(groups))]

    def _cut(self, rows: np.ndarray) -> list[np.ndarray]:
        return [rows[part.start : part.stop] for part in pieces(range(len(rows)), self._most_rows)]

    def _read(self, rows: np.ndarray, weights: np.ndarray, size: int) -> Moments:
        data, is_compiled = self._sweep.data, self._sweep.resources.by_products
        self._sweep.workers.check()
        index = padded(rows, bucket(size, 64, bits=4)) if is_compiled else rows
        shares = weights[index] * (np.arange(len(index)) < len(rows))
        Y = (data.y[index] - data.offset[index]).reshape(len(index), -1)
        own, first = data.own_rows
        # A CPU is better served by BLAS, which forms XᵀX up to twice as fast as XLA does.
        summarize = _compiled_moments if is_compiled else block_moments
        with np.errstate(all="ignore"):
            moments: Moments = summarize(*data.boundary.as_floats((own[index - first], Y, shares)))
            if not np.isfinite(moments.products.xx.trace()):  # saves a pass over X to check it
                data.require_finite()
        xx, yx, yy = moments.products
        return moments._replace(products=Products(jax.device_put(xx), yx, yy))  # or each use copies

    def _total(self, parts: Iterable[Moments]) -> Moments:
        both = np.ones(2, self._sweep.data.boundary.dtype)
        return functools.reduce(lambda total, part: pool([total, part], both), parts)


def _blocks(sweep: Sweep, most: int) -> list[np.ndarray]:
    """The rows of each block, or nothing if there are more than ``most`` blocks."""
    ids = np.zeros(len(sweep.data.y), np.intp)
    for split in sweep.splits[1:]:
        for repeats in (split.repeats, split.test_repeats):
            keys = ids * (int(repeats.max()) + 1) + repeats
            ids = (np.cumsum(np.bincount(keys) > 0) - 1)[keys]
        if ids.max() >= most:
            return []
    return [np.flatnonzero(ids == k) for k in range(ids.max() + 1)]
