"""The moments of every split's rows, from one pass over X where the splits allow it."""

import functools
import itertools
from collections.abc import Iterable

import numpy as np

from jaxreg._core.arrays import aligned_empty, bucket
from jaxreg._linear.moments import Moments, block_moments, pool
from jaxreg._sweep.route import Sweep, padded, pieces

_MOST_BLOCKS = 24
_MOST_ROWS = 4096  # read at once


class FoldMoments:
    """Rows that every split treats alike form a block, and a split's moments pool its blocks'.

    K folds make K blocks. Where there would be too many, as for the bootstrap, or they would not
    fit the memory budget, each split reads its own rows.
    """

    def __init__(self, sweep: Sweep) -> None:
        self._sweep, data = sweep, sweep.data
        features, targets = data.X.shape[1], data.y[0].size
        self._most_rows = sweep.fitting(4 * (features + targets), _MOST_ROWS)
        room = sweep.memory // (features * (features + targets) * data.boundary.dtype.itemsize)
        self._members = _blocks(sweep, min(_MOST_BLOCKS, max(room, 1)))
        self._blocks: list[Moments] = []
        if self._members:
            parts = [
                (k, rows) for k, members in enumerate(self._members) for rows in self._cut(members)
            ]
            size = max(len(rows) for _, rows in parts)
            read = sweep.workers.map(
                lambda part: (part[0], self._read(part[1], data.weights, size)), parts
            )
            groups = itertools.groupby(read, key=lambda pair: pair[0])
            self._blocks = [self._total(moments for _, moments in group) for _, group in groups]

    def train(self, split: int) -> tuple[list[Moments], np.ndarray]:
        """Blocks, and how often the training rows hold each."""
        repeats, dtype = self._sweep.splits[split].repeats, self._sweep.data.boundary.dtype
        if self._blocks:
            return self._blocks, self._in_blocks(repeats)
        parts, weights = self._cut(np.flatnonzero(repeats)), self._sweep.data.weights * repeats
        total = self._total(self._read(rows, weights, len(parts[0])) for rows in parts)
        return [total], np.ones(1, dtype)

    def test(self, split: int) -> Moments | None:
        """The held-out rows' moments, if they come for free."""
        if not self._blocks:
            return None
        if (
            self._sweep.splits[split].test is None
        ):  # any will do: they only let every split run the same programs
            return self._blocks[0]
        each = self._in_blocks(self._sweep.splits[split].test_repeats)
        return (
            self._blocks[each.argmax()] if np.count_nonzero(each) <= 1 else pool(self._blocks, each)
        )

    def _in_blocks(self, repeats: np.ndarray) -> np.ndarray:
        return repeats[[rows[0] for rows in self._members]].astype(self._sweep.data.boundary.dtype)

    def _cut(self, rows: np.ndarray) -> list[np.ndarray]:
        return [rows[part.start : part.stop] for part in pieces(range(len(rows)), self._most_rows)]

    def _read(self, rows: np.ndarray, weights: np.ndarray, size: int) -> Moments:
        data = self._sweep.data
        self._sweep.workers.check()
        index = padded(rows, bucket(size, 64, bits=4))
        shares = weights[index] * (np.arange(len(index)) < len(rows))
        Y = (data.y[index] - data.offset[index]).reshape(len(index), -1)
        X = aligned_empty((len(index), data.X.shape[1]), data.X.dtype)
        X = data.X.take(index, 0, X, "clip") if data.X.flags.c_contiguous else data.X[index]
        moments: Moments = block_moments(*data.boundary.as_floats((X, Y, shares)))
        if not np.isfinite(np.asarray(moments.x.rest)).all():  # saves a pass over X to check it
            data.require_finite()
        return moments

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
