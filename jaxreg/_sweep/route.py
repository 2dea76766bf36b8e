"""What a sweep asks for, and what a way of solving it provides."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxreg._core.resources import Resources
from jaxreg._linear.dataset import Dataset
from jaxreg._linear.driver import Cells
from jaxreg._penalties.composite import Composite
from jaxreg._penalties.penalty import Penalty
from jaxreg._sweep.splits import Split
from jaxreg._sweep.workers import Workers


@dataclasses.dataclass(frozen=True)
class Sweep:
    data: Dataset
    splits: list[Split]  # the first is all the rows
    n_targets: int  # of independent problems; 0 if y as a whole makes one
    sweeps_bound: bool
    fit_intercept: bool
    standardize: bool
    tol: Any
    max_steps: int
    resources: Resources
    wants_squared_error: bool  # the score, which the held-out rows' moments can then give
    workers: Workers
    shares: int  # the tasks to make, where there are problems enough

    @property
    def targets(self) -> range:
        return range(max(self.n_targets, 1))

    def fitting(self, entries: int, most: int) -> int:
        """How many items of ``entries`` numbers fit one thread's share of the memory budget."""
        size = entries * self.data.boundary.dtype.itemsize
        return int(np.clip(self.resources.memory // self.workers.threads // size, 1, most))


class Task(NamedTuple):
    """Problems that one thread solves together: every split with every target."""

    splits: range
    targets: range


class Block(NamedTuple):
    """Paths for one split. Cells have λ first and, for independent targets, the target last."""

    split: int
    targets: range
    cells: Cells  # with no coef or level where ``squared_error`` is all that is needed
    centre: np.ndarray  # the row of X at which ``cells.level`` is the linear predictor
    squared_error: np.ndarray | None = None
    predictor: np.ndarray | None = None  # every row's z less its offset, where that is at hand


class NullModel(NamedTuple):
    """The fit of what is unpenalized, on all the rows. Every field has a leading axis of lanes."""

    penalty: Composite
    w: Array
    gradient: Array
    curvature: Array  # the Hessian's diagonal


class Route:
    """One way of solving a sweep."""

    def __init__(self, sweep: Sweep, n_lams: int) -> None:
        self.sweep, self.n_lams = sweep, n_lams
        # Tasks that use every device or process must take turns, in one order.
        self.is_collective = sweep.data.is_shared
        self.legs = [slice(None)]  # parts of the path, which threads may walk side by side

    def tasks(self) -> list[Task]:
        raise NotImplementedError

    def null_models(self, penalty: Penalty) -> Iterable[NullModel]:
        raise NotImplementedError

    def solve(self, task: Task, penalty: Penalty, lams: np.ndarray) -> Iterator[Block]:
        """Solve at ``lams``, which run from the most regularized to the least."""
        raise NotImplementedError


def pieces(whole: range, most: int) -> list[range]:
    """Cut ``whole`` into the fewest pieces of at most ``most``, as even as can be."""
    size = -(-len(whole) // -(-len(whole) // most)) if whole else 1
    return [whole[start : start + size] for start in range(0, len(whole), size)]


def padded(items: Any, size: int) -> np.ndarray:
    """Repeat the last item up to ``size``, so that all pieces share one compiled program."""
    return np.asarray(items)[np.minimum(np.arange(size), len(items) - 1)]
