"""The seam between what is asked of linear models and the engines that solve them."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxreg import losses
from jaxreg._core.resources import Resources
from jaxreg._core.workers import Workers
from jaxreg._data.dataset import Dataset
from jaxreg._data.folds import Split
from jaxreg._penalties.composite import Composite
from jaxreg._penalties.penalty import Penalty

_LARGEST_GRAM = 2048


@dataclasses.dataclass(frozen=True)
class Job:
    """A path to solve for every split × penalty × target. `fit` is one path of one λ."""

    data: Dataset
    splits: list[Split]  # the first is all the rows
    penalties: list[Penalty]  # one for each grid point
    resolved: list[Composite]  # on the host, for coefficients of one target if all share it
    n_targets: int  # of independent problems; 0 if y as a whole makes one
    fit_intercept: bool
    standardize: bool
    tol: Any
    max_steps: int
    resources: Resources
    workers: Workers
    n_lams: int = 1
    start: Any = None  # coefficients to start a lone fit from
    starts: Any = None  # or a guess for each grid point, which a backend may use
    sweeps_bound: bool = False  # whether λ scales a set's bound rather than the strengths
    wants_squared_error: bool = False  # the score, which the held-out rows' moments can give
    is_checkpointed: bool = False
    score: Any = None  # the same score as a pure function, which an accelerator can apply

    @property
    def targets(self) -> range:
        return range(max(self.n_targets, 1))

    @property
    def shares(self) -> int:
        """The tasks to make, where there are problems enough. A checkpoint wants some early."""
        return self.workers.count * (4 if self.is_checkpointed else 1)

    @property
    def suits_gram(self) -> bool:
        """Whether Gram matrices can stand in for the rows, and are the smaller."""
        data, (rows, features) = self.data, self.data.X.shape
        return (
            type(data.loss) is losses.Squared
            and data.is_dense
            and data.target_weights is None
            and features <= min(max(rows, 64), _LARGEST_GRAM)
            and self.start is None
            and all(each.is_elementwise for each in self.resolved)
        )

    @property
    def room(self) -> int:
        """How many float64 numbers fit one thread's share of the budget."""
        threads = 1 if self.data.boundary.traced else self.workers.threads
        return self.resources.memory // threads // 8

    def fitting(self, entries: int, most: int) -> int:
        """How many items of so many ``entries`` fit that room: at least one, at most ``most``."""
        return max(min(self.room // max(entries, 1), most), 1)

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """The context for work that needs XLA."""
        boundary = self.data.boundary
        with boundary.computing(), self.resources.computing(boundary.traced):
            yield


class Task(NamedTuple):
    """Problems that one thread solves together: every split with every target."""

    splits: range
    targets: range


class Cells(NamedTuple):
    """Solved problems. Every field has the same leading axes."""

    coef: Any  # in the data's units
    level: Any  # the linear predictor at the centre of X
    value: Any
    residual: Any
    status: Any
    steps: Any
    multiplier: Any = None


class Paths(NamedTuple):
    """One split's solutions. Cells have λ first and, for independent targets, the target last."""

    split: int
    targets: range
    cells: Cells  # a fold may lack coef and level if it gives one of the last two fields
    centre: np.ndarray | None = None  # of X; without one, ``cells.level`` is the intercept
    squared_error: np.ndarray | None = None  # of the held-out rows
    predictor: np.ndarray | None = None  # the held-out rows' z, less their offset

    @property
    def intercept(self) -> np.ndarray:
        """In float64, since large column means cancel here."""
        level = np.asarray(self.cells.level, float)
        if self.centre is not None:
            level = level - np.einsum("lj...,j->l...", self.cells.coef, np.float64(self.centre))
        return level

    def columns(self, job: Job) -> slice:
        """Its part of y's last axis."""
        return slice(self.targets.start, self.targets.stop) if job.n_targets else slice(None)

    @classmethod
    def of_targets(
        cls, job: Job, split: int, targets: range, cells: Cells, centre: Any, error: Any = None
    ) -> "Paths":
        """From arrays whose last axis holds ``targets``, and maybe padding."""
        kept = slice(len(targets)) if job.n_targets else 0
        *fields, error = (v if v is None else np.asarray(v)[..., kept] for v in (*cells, error))
        is_usable = error is not None and not np.isnan(error).any()
        centre = None if centre is None else np.asarray(centre)
        return cls(split, targets, Cells(*fields), centre, error if is_usable else None)


class Backend:
    """One way of solving a job."""

    uses_xla: ClassVar[bool] = False
    uses_blas = True
    basis: Any = None  # the functions that the coefficients weight, if they are not X's columns

    def __init__(self, job: Job) -> None:
        self.job = job
        # Tasks that use every device or process must take turns, in one order.
        self.is_collective = job.data.is_shared
        self.segments = [slice(None)]  # parts of the path, which threads may solve side by side

    def tasks(self) -> list[Task]:
        raise NotImplementedError

    def scales(self, point: int) -> tuple[float, float]:
        """λmax, and the λ at which ridge terms leave a tenth of a degree of freedom; or 0."""
        raise NotImplementedError

    def solve(self, task: Task, point: int, lams: np.ndarray) -> Iterator[Paths]:
        """Solve a grid point at ``lams``, which run from the most regularized to the least."""
        raise NotImplementedError

    def computing(self) -> contextlib.AbstractContextManager[None]:
        """The context in which each thread must call the other methods."""
        return self.job.computing() if self.uses_xla else contextlib.nullcontext()

    def run(self, work: Any, items: Any) -> list[Any]:
        """work(item) for each item, side by side where that is allowed."""

        def call(item: Any) -> Any:
            with self.computing():
                return work(item)

        spread = functools.partial(self.job.workers.map, uses_blas=self.uses_blas)
        return list((map if self.is_collective else spread)(call, items))


def grid_of(splits: list[range], targets: list[range]) -> list[Task]:
    return list(itertools.starmap(Task, itertools.product(splits, targets)))


def pieces(whole: range, most: int) -> list[range]:
    """Cut ``whole`` into the fewest pieces of at most ``most``, as even as can be."""
    size = -(-len(whole) // -(-len(whole) // most)) if whole else 1
    return [whole[start : start + size] for start in range(0, len(whole), size)]


def padded(items: Any, size: int) -> np.ndarray:
    """Repeat the last item up to ``size``, so that all pieces share one compiled program."""
    return np.asarray(items)[np.minimum(np.arange(size), len(items) - 1)]
