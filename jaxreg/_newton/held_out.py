"""The held-out rows of each lane, and their scores."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._backend import Cells, Job, PureScore, padded
from jaxreg._core.arrays import Numbers, lead, namespace
from jaxreg._newton.lanes import Model


class HeldOutRows(NamedTuple):
    """With a leading axis of lanes."""

    rows: Numbers
    y: Array
    offset: Array
    weights: Array  # 0 on the padding

    def score(self, score: PureScore | None, z: Array) -> Array:
        """Of one lane, whose predictor lacks its offset. With no ``score``, that predictor."""
        weights = jnp.where(self.weights.any(), self.weights, 1)  # 0/0 would spoil every gradient
        return z if score is None else score(self.y, z + self.offset, weights)


class SplitRows(NamedTuple):
    """The data that lanes are cut from, and the rows that each split is scored on."""

    y: Array
    offset: Array  # only its first row, if it is 0
    weights: Array  # (rows,), or (rows, targets)
    tests: Numbers  # (splits, held-out rows), padded with each split's last
    n_tests: Numbers  # (splits,)

    @classmethod
    def of(cls, job: Job) -> "SplitRows":
        data = job.data
        tests = [split.scored_rows(data) for split in job.splits]
        counts = np.array([len(test) for test in tests], np.int32)
        indices = [padded(test if len(test) else [0], int(counts.max(initial=1))) for test in tests]
        offset = data.offset if data.has_offset else data.offset[:1]
        y, offset, weights = data.boundary.as_floats((data.y, offset, data.entry_weights))
        return cls(y, offset, weights, np.array(indices, np.int32), counts)

    def held_out(self, splits: Numbers, targets: Numbers | None) -> HeldOutRows:
        """For the lanes of these splits and targets; with no ``targets``, for all of y."""
        rows = self.tests[splits]
        place = rows if targets is None else (rows, targets[:, None])
        is_real = np.arange(rows.shape[1]) < self.n_tests[splits, None]
        weights = self.weights[rows if self.weights.ndim == 1 else place]
        weights = namespace(weights).where(lead(is_real, weights), weights, 0)
        return HeldOutRows(rows, self.y[place], self.offsets[place], weights)

    @property
    def offsets(self) -> Array:
        shape = len(self.y), *self.offset.shape[1:]
        offsets: Array = namespace(self.offset).broadcast_to(self.offset, shape)
        return offsets


def lane_scores(
    model: Model, held_out: HeldOutRows, score: PureScore | None, cells: Cells
) -> Array:
    """`HeldOutRows.score` of each lane's cell."""

    def of_lane(test: HeldOutRows, cells: Cells) -> Array:
        # All the rows are multiplied, since gathering each lane's own would copy X.
        return test.score(score, model.design.dot(cells.coef)[test.rows] + cells.level)

    return jax.vmap(of_lane)(held_out, cells)
