"""The sizes that a batch of lanes works with, and the memory that they take."""

import math
from typing import NamedTuple

from jaxreg._core.arrays import bucket
from jaxreg._designs.design import Design, strip_rows
from jaxreg._newton.hessian import MOST_PROBED
from jaxreg._newton.lanes import Lane, Model

_SMALLEST_WORKING_SET = 64
_NARROW = 128  # features, too few to choose among
_LARGEST_BATCHED = 512  # the order of a matrix, beyond which a batch of factorizations is slow
_ARRAYS = 24  # alive in a lane during a step, along the rows and along the features
_MATRICES = 6  # of a stored Hessian's size


class StepPlan(NamedTuple):
    capacities: tuple[int, ...]  # the sizes of the working sets, of which the last has all features
    may_share: bool  # whether the lanes may share one Hessian
    by_passes: bool  # whether a step reads a file once, for all that it needs

    @classmethod
    def of(cls, model: Model, lanes: Lane) -> "StepPlan":
        design = model.design
        rows, features = design.shape
        outputs = math.prod(lanes.norms.shape[2:])
        is_plain = lanes.norms.ndim == 2 and not (model.is_kinked or model.loss._couples_rows)
        by_passes = is_plain and model.is_streamed
        has_matrix = is_plain and not lanes.penalty.smooth and is_stored(design, features, 1)
        is_alone = len(lanes.scale) == 1
        is_tall = rows >= (1 if model.is_quadratic else 8) * features
        is_alike = has_matrix and is_tall and not is_alone
        is_narrow = features <= _NARROW or features * outputs <= min(rows, _LARGEST_BATCHED)
        # A working set costs each lane a copy of its columns, or a pass over the file.
        is_narrow |= is_alike and (model.by_products or model.is_streamed)
        screens = lanes.penalty.selects and not is_narrow
        may_share = is_alike or (has_matrix and by_passes and is_alone)
        return cls(
            fixed_capacities(design, outputs) if screens else (features,),
            may_share and not screens,
            by_passes,
        )


def is_stored(design: Design, capacity: int, outputs: int) -> bool:
    """Whether the Hessian of so many features is held as a matrix: no large one of low rank."""
    return design.affords_gram(capacity, outputs) and capacity <= max(4 * design.shape[0], 256)


def fixed_capacities(design: Design, outputs: int) -> tuple[int, ...]:
    """A program cannot resize its working sets, so it has a small one, and then all the features.

    The small one holds a lasso's largest support, which has as many features as there are rows,
    and the violators that come in beside it.
    """
    rows, features = design.shape
    wanted = max(bucket(rows + rows // 4 + 16, bits=3), _SMALLEST_WORKING_SET)
    small = min(wanted, _LARGEST_BATCHED // outputs)
    is_useful = small < features and small > 16 and is_stored(design, small, outputs)
    return (small, features) if is_useful else (features,)


def entries_per_lane(model: Model, outputs: int, n_lams: int) -> int:
    """How many numbers a lane holds at once, at most, with its path's coefficients."""
    design = model.design
    rows, features = model.design.shape
    vectors = outputs * (2 * n_lams * features + _ARRAYS * (rows + features))
    if not (model.by_products or model.is_streamed):  # the lanes take turns with their Hessians
        return vectors

    def of_hessian(capacity: int) -> int:
        if not is_stored(design, capacity, outputs):
            return 0
        size = capacity * outputs
        columns = rows * capacity * (capacity < features)
        if outputs == 1:
            return _MATRICES * size**2 + columns + 2 * strip_rows(rows) * capacity
        return _MATRICES * size**2 + columns + 4 * min(size * rows * outputs, MOST_PROBED)

    capacities = fixed_capacities(design, outputs) if features > _NARROW else (features,)
    return vectors + sum(map(of_hessian, capacities))
