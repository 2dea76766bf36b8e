"""Running a sweep: its grid, its tasks, and the tables that they fill."""

import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg import losses
from jaxreg._backend import Job, Task
from jaxreg._core import checks
from jaxreg._core.resources import Resources, require_room
from jaxreg._core.workers import Workers
from jaxreg._data.dataset import Dataset
from jaxreg._data.folds import Split, everything
from jaxreg._linear.assembly import result_fields
from jaxreg._linear.engines import choose_backend
from jaxreg._linear.problem import (
    TOLERANCES,
    check_penalty,
    independent_targets,
    match_columns,
    read_lams,
    step_limit,
)
from jaxreg._linear.results import Path
from jaxreg._newton.backend import NewtonBackend
from jaxreg._penalties.bounded import Bounded
from jaxreg._penalties.elementwise import l1, l2
from jaxreg._penalties.penalty import Penalty, as_penalty
from jaxreg._sweep.checkpoint import Checkpoint, fingerprints
from jaxreg._sweep.lams import automatic_lams, most_bounds
from jaxreg._sweep.scores import Score
from jaxreg._sweep.splits import count_resamples, read_resamples
from jaxreg._sweep.tables import Tables

_RESERVED = ("lam", "lams", "fold", "resample", "feature", "row", "target", "class")
_POINT = 1024  # bytes of the Python objects at a grid point, at least


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of a sweep, as the user gave them."""

    penalty: Any
    lams: Any
    lam_ratio: Any
    grid: Mapping[str, Any] | None
    resamples: Any
    fit_intercept: bool
    standardize: bool
    tol: Any
    max_steps: int | None
    progress: bool | None
    kernel: Any
    checkpoint: Any
    resources: Resources

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Options":
        return cls(**{field.name: arguments[field.name] for field in dataclasses.fields(cls)})


class Solutions(NamedTuple):
    path: Path
    # These have the axes (fold, grid axes..., λ[, target]).
    scores: np.ndarray
    status: np.ndarray
    residual: np.ndarray
    sweeps_bound: bool


def run_sweep(
    what: str, data: Dataset, options: Options, folds: list[Split], score: Score | None
) -> Solutions:
    """Solve every split × grid point × λ × target; keep the refits and score the folds."""
    boundary = data.boundary
    n_points = _count_points(options.penalty, options.grid)
    each = 4 * data.X.shape[1] * boundary.dtype.itemsize + _POINT  # a resolved penalty
    require_room(f"{n_points:,} grid points", n_points * each, np.uint8, "ask for a coarser grid")
    grid = {name: list(values) for name, values in (options.grid or {}).items()}
    unmade = _penalties(data, options.penalty, grid, l1 if options.kernel is None else l2)
    penalties = [next(unmade)]  # the first tells the size of the result
    n_targets, sweeps_bound = _shared_traits(data, penalties)
    is_count = isinstance(options.lams, numbers.Integral)
    given = None if is_count else np.atleast_1d(read_lams("lams", options.lams))
    n_lams = checks.count("lams", options.lams) if given is None else len(given)
    is_capped = given is None and sweeps_bound
    n_lams = min(n_lams, most_bounds(data, penalties[0])) if is_capped else n_lams
    ratio = options.lam_ratio
    ratio = None if ratio is None else checks.number("lam_ratio", ratio, most=1, positive=True)
    n_coef, resources = data.X.shape[options.kernel is None], options.resources

    def count_cells(n_kept: int) -> int:
        """The number of fits, if there is room for their results."""
        n_cells = (n_kept + len(folds)) * n_points * n_lams * max(n_targets, 1)
        entries = n_kept * n_points * n_lams * n_coef * data.y[0].size + 5 * n_cells
        remedy = "ask for fewer λ, targets, grid points or resamples in one call"
        require_room(f"the result of {what}", entries, boundary.dtype, remedy)
        return int(n_cells)

    count_cells(1 + count_resamples(options.resamples))
    penalties += unmade
    _shared_traits(data, penalties)
    n_lams = min(n_lams, *(most_bounds(data, p) for p in penalties)) if is_capped else n_lams
    kept = [everything(data), *read_resamples(data, options.resamples)]
    n_cells = count_cells(len(kept))

    with (
        Workers(resources.own_devices, n_cells, options.progress) as workers,
        jax.default_device(workers.devices[0]),
    ):
        penalties = boundary.cast(penalties)
        job = Job(
            data=data,
            splits=kept + folds,
            penalties=penalties,
            resolved=[check_penalty(data, penalty, options.standardize) for penalty in penalties],
            n_targets=n_targets,
            fit_intercept=options.fit_intercept,
            standardize=options.standardize,
            tol=np.asarray(boundary.tolerance(options.tol, *TOLERANCES)),
            max_steps=step_limit(options.max_steps, data.loss, options.kernel),
            resources=resources,
            workers=workers,
            n_lams=n_lams,
            sweeps_bound=sweeps_bound,
            wants_squared_error=score is not None and score.is_squared_error(data.loss),
            is_checkpointed=options.checkpoint is not None,
        )
        checkpoint = None
        if options.checkpoint is not None:
            asked = (n_lams, ratio) if given is None else given
            steps = step_limit(options.max_steps, data.loss)
            marks = functools.partial(fingerprints, job, asked, steps, score, options.kernel)
            checkpoint = Checkpoint(options.checkpoint, marks, data.is_shared)
        backend = judge = choose_backend(job, options.kernel)
        # With a kink λmax depends on the solver, and the first release had only the JAX engine.
        is_kinked = isinstance(data.loss, losses._Kinked) and options.kernel is None
        is_old = bool(checkpoint and checkpoint.is_of_first_release)
        if is_old and is_kinked:
            with boundary.computing():
                judge = NewtonBackend(job)
        points = range(len(penalties))

        def choose_lams() -> np.ndarray:
            if given is not None:
                return np.stack([given] * len(points))
            return np.stack([automatic_lams(judge, p, n_lams, ratio, is_old) for p in points])

        lams = checkpoint.lams(choose_lams) if checkpoint else choose_lams()
        orders = np.argsort(lams if sweeps_bound else -lams, axis=1, kind="stable")
        tables = Tables(job, len(kept), orders, score, n_coef)
        chunks = list(itertools.product(points, backend.tasks()))
        if checkpoint:
            chunks = checkpoint.resume(tables, chunks)
            workers.advance(n_cells - n_lams * sum(len(s) * len(t) for _, (s, t) in chunks))

        def work(item: tuple[tuple[int, Task], slice]) -> None:
            (point, task), segment = item
            for paths in backend.solve(task, point, lams[point, orders[point, segment]]):
                tables.record(point, segment, paths)
            if checkpoint:
                checkpoint.keep(tables, point, task)

        backend.run(work, itertools.product(chunks, backend.segments))
        boundary.report(what, tables.cells.status, tables.cells.residual, job.tol)

    shape = tuple(map(len, grid.values()))
    cells, scores = jax.tree.map(
        lambda values: values.reshape(len(values), *shape, *values.shape[2:]),
        (tables.cells, tables.scores),
    )

    def path_of(splits: int | slice, axes: tuple[str, ...], resamples: Path | None) -> Path:
        chosen = jax.tree.map(lambda values: values[splits], cells)
        fields = result_fields(data, chosen, backend.basis)
        return Path(
            **fields, lams=lams.reshape(*shape, -1), grid=grid, axes=axes, resamples=resamples
        )

    axes, first_fold = (*grid, "lam"), len(kept)
    resamples = path_of(slice(1, first_fold), ("resample", *axes), None) if first_fold > 1 else None
    scores, status, residual = (v[first_fold:] for v in (scores, cells.status, cells.residual))
    return Solutions(path_of(0, axes, resamples), scores, status, residual, sweeps_bound)


def _count_points(penalty: Any, grid: Mapping[str, Any] | None) -> int:
    """Check a grid, and count its points."""
    if not grid:
        return 1
    if isinstance(penalty, Penalty) or not callable(penalty):
        raise TypeError(
            "with a grid, penalty must be a function of the grid's names, as in "
            "penalty=jr.elastic_net, grid={'l1_ratio': [0.5, 1]}"
        )
    for name, values in grid.items():
        if name in _RESERVED:
            raise ValueError(f"grid cannot have an axis named {name!r}; that name is taken")
        if not isinstance(values, Sized) or len(values) == 0:
            raise ValueError(f"grid[{name!r}] must be a sequence of values, not {values!r}")
    return math.prod(map(len, grid.values()))


def _penalties(
    data: Dataset, penalty: Any, grid: dict[str, Any], default: Callable[[], Penalty]
) -> Iterator[Penalty]:
    """The penalty at every grid point, the last axis varying fastest."""
    for values in itertools.product(*grid.values()):
        made = penalty(**dict(zip(grid, values, strict=True))) if grid else penalty
        yield match_columns(data, default() if penalty is None else as_penalty(made))


def _shared_traits(data: Dataset, penalties: list[Penalty]) -> tuple[int, bool]:
    """The number of independent targets, and whether λ scales a set's bound."""
    traits = set()
    for penalty in penalties:
        atoms = [term.atom for term in penalty._terms]
        sweeps_bound = all(atom.is_constraint for atom in atoms)
        if sweeps_bound and sum(isinstance(atom, Bounded) for atom in atoms) != 1:
            raise ValueError(
                f"there is nothing for lams to scale in {penalty}; add a penalty such as jr.l1(), "
                "or one norm ball, simplex or k_sparse"
            )
        traits.add((independent_targets(data, penalty), sweeps_bound))
    if len(traits) > 1:
        raise ValueError(
            "a grid cannot mix penalties with bare constraints, or separate with coupled targets"
        )
    return traits.pop()
