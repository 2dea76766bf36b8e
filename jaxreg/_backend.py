"""The seam between what is asked of linear models and the engines that solve them."""

import contextlib
import dataclasses
import enum
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxreg._core.arrays import Numbers
from jaxreg._core.boundary import NO_CONTEXT
from jaxreg._core.module import record
from jaxreg._core.resources import Resources
from jaxreg._core.workers import Workers
from jaxreg._data.dataset import Dataset
from jaxreg._data.folds import Split
from jaxreg._penalties.composite import Composite
from jaxreg._penalties.penalty import Penalty
from jaxreg._solvers.solver import Solver

Item = TypeVar("Item")
Result = TypeVar("Result")

PureScore: TypeAlias = Callable[[Array, Array, Array], Array]
"""A pytree. It gets the y, z and weights of held-out rows, padded with rows of weight 0."""


@record
class Job:
    """A path to solve for every split × penalty × target. `fit` is one path of one λ."""

    _: dataclasses.KW_ONLY
    data: Dataset
    splits: list[Split]  # the first is all the rows, and those that hold rows out come last
    penalties: list[Penalty]  # one for each grid point
    resolved: list[Composite]  # on the host, for coefficients of one target if all share it
    n_targets: int  # of independent problems; 0 if y as a whole makes one
    fit_intercept: bool
    standardize: bool
    tol: Any  # a scalar of the data's type
    max_steps: Any  # an int32, which with a solver may be traced
    resources: Resources
    workers: Workers
    n_lams: int
    kernel: Any  # as the user gave it
    solver: Solver | None
    history_length: int
    keeps_all_digits: bool  # whether ridge must factor the rows, and not their products
    start: Numbers | None  # coefficients to start a lone fit from
    starts: np.ndarray | None = None  # or a guess for each grid point, which a backend may use
    sweeps_bound: bool = False  # whether λ scales a set's bound rather than the strengths
    wants_squared_error: bool = False  # the score, which the held-out rows' moments can give
    wants_deviance: bool = False  # the score, which the core's own loss can give
    is_checkpointed: bool = False
    score: PureScore | None = None  # the same score, where a program can apply it

    @property
    def targets(self) -> range:
        return range(max(self.n_targets, 1))

    @property
    def units(self) -> int:
        """The cores or the devices that solve side by side."""
        is_on_cores = len(self.workers.devices) == 1 and not self.resources.is_accelerated
        return self.workers.cores if is_on_cores else len(self.workers.devices)

    @property
    def threads(self) -> int:
        """On an accelerator, one thread moves data while another's program runs."""
        return 2 * self.units if self.resources.is_accelerated else self.workers.threads

    @property
    def shares(self) -> int:
        """The tasks to make, where there are problems enough. A checkpoint wants some early."""
        return self.units * (4 if self.is_checkpointed else 1)

    @property
    def target_axis(self) -> tuple[int, ...]:
        """The shape of a status."""
        return (self.n_targets,) if self.n_targets else ()

    @property
    def n_kept(self) -> int:
        """How many splits hold nothing out, so that their coefficients are returned."""
        return sum(split.test is None for split in self.splits)

    @property
    def is_elementwise(self) -> bool:
        return all(each.is_elementwise for each in self.resolved)

    @property
    def is_held(self) -> bool:
        """Whether all of X is in this process's memory."""
        return not (self.data.is_shared or self.data.streams(self.resources.memory))

    def start_of(self, targets: np.ndarray | None) -> Any:
        """``start``, with a leading axis for these independent targets, or for all of y."""
        if self.start is None:
            return None
        return self.start[None] if targets is None else self.start.T[targets]

    @property
    def room(self) -> int:
        """How many float64 numbers fit one thread's share of the budget."""
        threads = 1 if self.data.boundary.traced else self.threads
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


class Engine(enum.IntEnum):
    """As results store it."""

    NATIVE = 0
    JAX = 1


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
    history: Any = None  # a `History`

    def map(self, function: Callable[[Any], Any]) -> "Cells":
        """``function`` of each array."""
        arrays = [None if values is None else function(values) for values in self[:-1]]
        history = None if self.history is None else jax.tree.map(function, self.history)
        return Cells._make([*arrays, history])

    def at(self, index: int | slice | np.ndarray) -> "Cells":
        """Along the first axis."""
        return self.map(operator.itemgetter(index))


class Paths(NamedTuple):
    """One split's solutions. Cells have λ first and, for independent targets, the target last."""

    split: int
    targets: range
    cells: Cells  # a fold may lack coef and level if it gives one of the last three fields
    centre: Numbers | None = None  # of X; without one, ``cells.level`` is the intercept
    squared_error: np.ndarray | None = None  # of the held-out rows
    predictor: np.ndarray | None = None  # the held-out rows' z, less their offset
    score: np.ndarray | None = None  # what `Job.score` gave, or the deviance if that is wanted

    @property
    def intercept(self) -> np.ndarray:
        """In float64, since large column means cancel here."""
        level = np.asarray(self.cells.level, float)
        if self.centre is not None:
            level = level - np.einsum(
                "lj...,j->l...", self.cells.coef, np.asarray(self.centre, float)
            )
        return level

    def columns(self, job: Job) -> slice:
        """Its part of y's last axis."""
        return slice(self.targets.start, self.targets.stop) if job.n_targets else slice(None)

    def target_index(self, job: Job) -> tuple[slice, ...]:
        """An index into the axis of targets, if there is one."""
        return (self.columns(job),) if job.n_targets else ()

    @classmethod
    def of_targets(
        cls, job: Job, split: int, targets: range, cells: Cells, centre: Any, error: Any = None
    ) -> "Paths":
        """From arrays whose last axis holds ``targets``, and maybe padding."""
        kept = slice(len(targets)) if job.n_targets else 0
        cells, error = jax.tree.map(lambda values: np.asarray(values)[..., kept], (cells, error))
        is_usable = error is not None and not np.isnan(error).any()
        centre = None if centre is None else np.asarray(centre)
        return cls(split, targets, cells, centre, error if is_usable else None)


class Backend:
    """One way of solving a job."""

    uses_xla: ClassVar[bool] = False
    takes_lams_by_target: ClassVar[bool] = False  # whether lams may be (λ, targets)
    uses_blas = True
    together = 1  # how many splits it solves at once
    basis: Any = None  # the functions that the coefficients weight, if they are not X's columns

    def __init__(self, job: Job) -> None:
        self.job = job
        # Tasks that use every device or process must take turns, in one order. So must those
        # that call an operator.
        self.is_collective = job.data.is_shared
        self.segments = [slice(None)]  # parts of the path, which threads may solve side by side

    @property
    def engine(self) -> Engine:
        return Engine.JAX if self.uses_xla or self.job.resources.by_products else Engine.NATIVE

    def tasks(self) -> list[Task]:
        raise NotImplementedError

    def scales(self, point: int) -> tuple[float, float]:
        """λmax, and the λ at which ridge terms leave a tenth of a degree of freedom; or 0."""
        raise NotImplementedError

    def solve(self, task: Task, point: int, lams: np.ndarray) -> Iterator[Paths]:
        """Solve a grid point at ``lams``, which run from the most regularized to the least."""
        raise NotImplementedError

    def fill(
        self, task: Task, point: int, lams: np.ndarray, room: np.ndarray | None
    ) -> Iterator[Paths]:
        """`solve`, which may write the coefficients that are kept straight into their ``room``.

        That holds zeros in float64, and has the axes (split, λ, features, outputs...).
        """
        return self.solve(task, point, lams)

    def computing(self) -> contextlib.AbstractContextManager[None]:
        """The context in which each thread must call the other methods."""
        return self.job.computing() if self.uses_xla else NO_CONTEXT

    def run(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """work(item) for each item, side by side where that is allowed."""

        def call(item: Item) -> Result:
            with self.computing():
                return work(item)

        items = list(items)
        if self.is_collective or len(items) == 1:
            return list(map(call, items))
        return list(self.job.workers.map(call, items, self.uses_blas, self.job.threads))


class Solutions(NamedTuple):
    """A whole job's arrays, with the axes (split, λ, ...), and last any axis of targets."""

    cells: Cells  # only the splits that hold nothing out have a coef and a level
    centre: Numbers | None  # as in `Paths`
    scores: Array | None  # by `Job.score`; or else the predictors of `Split.scored_rows`, padded


class PureBackend(Backend):
    """For a job of one grid point under a JAX transformation. It gives implicit derivatives."""

    uses_xla = True

    def solve_all(self, lams: Array) -> Solutions:
        raise NotImplementedError

    def tasks(self) -> list[Task]:
        return [Task(range(1), self.job.targets)]

    def solve(self, task: Task, point: int, lams: Any) -> Iterator[Paths]:
        cells, centre, _ = self.solve_all(self.job.data.boundary.as_floats(lams))
        yield Paths(0, task.targets, cells.at(0), centre)


def grid_of(splits: list[range], targets: list[range]) -> list[Task]:
    return [Task(some, each) for some in splits for each in targets]


def pieces(whole: range, most: int) -> list[range]:
    """Cut ``whole`` into the fewest pieces of at most ``most``, as even as can be."""
    if len(whole) <= most:
        return [whole] if whole else []
    size = -(-len(whole) // -(-len(whole) // most))
    return [whole[start : start + size] for start in range(0, len(whole), size)]


def padded(items: ArrayLike, size: int) -> np.ndarray:
    """Repeat the last item up to ``size``, so that all pieces share one compiled program."""
    return np.take(items, np.arange(size), axis=0, mode="clip")
