"""The one engine behind `path` and `cross_validate`."""

import dataclasses
import itertools
import numbers
from collections.abc import Callable, Mapping, Sized
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg import losses
from jaxreg._core import checks
from jaxreg._core.resources import Resources, require_room
from jaxreg._linear.assembly import result_fields
from jaxreg._linear.dataset import Dataset
from jaxreg._linear.fit import TOLERANCES, newton_budget
from jaxreg._linear.lanes import check_penalty, independent_targets
from jaxreg._linear.machine import Machine, refuse_with_kernel, ridge_strength
from jaxreg._linear.results import Path
from jaxreg._linear.ridge import read_lams
from jaxreg._penalties.atom import Elementwise
from jaxreg._penalties.bounded import Bounded
from jaxreg._penalties.elementwise import is_plain_ridge, l1, l2
from jaxreg._penalties.penalty import Penalty, as_penalty
from jaxreg._sweep.batch_route import BatchRoute
from jaxreg._sweep.checkpoint import Checkpoint, fingerprints
from jaxreg._sweep.gram_route import GramRoute
from jaxreg._sweep.kernel_route import KernelRoute
from jaxreg._sweep.lams import automatic_bounds, automatic_lams, most_bounds
from jaxreg._sweep.newton_route import NewtonRoute
from jaxreg._sweep.ridge_route import RidgeRoute
from jaxreg._sweep.route import Route, Sweep, Task
from jaxreg._sweep.scores import Score
from jaxreg._sweep.splits import Split, everything, read_resamples
from jaxreg._sweep.tables import Tables
from jaxreg._sweep.workers import Workers

_LARGEST_GRAM = 2048
_SHARES_TO_SAVE = 4  # tasks for each worker, so that a checkpoint has some before the end
_RESERVED = ("lam", "lams", "fold", "resample", "feature", "row", "target", "class")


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


class Outcome(NamedTuple):
    path: Path
    # These have the axes (fold, grid axes..., λ[, target]).
    scores: np.ndarray
    status: np.ndarray
    residual: np.ndarray
    sweeps_bound: bool


def run_sweep(
    what: str, data: Dataset, options: Options, folds: list[Split], score: Score | None
) -> Outcome:
    """Solve every split × grid point × λ × target; keep the refits and score the folds."""
    boundary = data.boundary
    grid, penalties = _read_grid(
        options.penalty, options.grid, l1 if options.kernel is None else l2
    )
    n_targets, sweeps_bound = _shared_traits(data, penalties)
    is_ridge = all(map(is_plain_ridge, penalties))
    is_count = isinstance(options.lams, numbers.Integral)
    given = None if is_count else np.atleast_1d(read_lams("lams", options.lams))
    n_lams = checks.count("lams", options.lams) if given is None else len(given)
    if given is None and sweeps_bound:
        n_lams = min(n_lams, *(most_bounds(data, penalty) for penalty in penalties))
    ratio = options.lam_ratio
    ratio = None if ratio is None else checks.number("lam_ratio", ratio, most=1, positive=True)
    kept = [everything(data), *read_resamples(data, options.resamples)]
    n_cells = (len(kept) + len(folds)) * len(penalties) * n_lams * max(n_targets, 1)

    n_coef, resources = data.X.shape[options.kernel is None], options.resources
    entries = len(kept) * len(penalties) * n_lams * n_coef * data.y[0].size + 5 * n_cells
    remedy = "ask for fewer λ, targets, grid points or resamples in one call"
    require_room(f"the result of {what}", entries, boundary.dtype, remedy)

    with (
        boundary.computing(),
        Workers(boundary, resources.own_devices, n_cells, options.progress) as workers,
        jax.default_device(workers.devices[0]),
    ):
        penalties = boundary.cast(penalties)
        bounds = [
            jax.tree.map(np.asarray, check_penalty(data, penalty, options.standardize))
            for penalty in penalties
        ]
        sweep = Sweep(
            data=data,
            splits=kept + folds,
            n_targets=n_targets,
            sweeps_bound=sweeps_bound,
            fit_intercept=options.fit_intercept,
            standardize=options.standardize,
            tol=np.asarray(boundary.tolerance(options.tol, *TOLERANCES)),
            max_steps=newton_budget(options.max_steps, data.loss),
            resources=resources,
            wants_squared_error=score is not None and score.is_squared_error(data.loss),
            workers=workers,
            shares=workers.count * (1 if options.checkpoint is None else _SHARES_TO_SAVE),
        )
        checkpoint = None
        if options.checkpoint is not None:
            asked = (n_lams, ratio) if given is None else given
            marks = fingerprints(sweep, penalties, asked, score, options.kernel)
            checkpoint = Checkpoint(options.checkpoint, marks, data.is_shared)
        route = _choose_route(sweep, options, penalties, n_lams, is_ridge)
        basis = route.machine.matrix.basis if isinstance(route, KernelRoute) else None
        automatic = automatic_bounds if sweeps_bound else automatic_lams
        lams = np.stack(
            [automatic(route, p, n_lams, ratio) if given is None else given for p in penalties]
        )
        orders = np.argsort(lams if sweeps_bound else -lams, axis=1, kind="stable")
        tables = Tables(sweep, len(kept), orders, score, bounds, n_coef)
        chunks = list(itertools.product(range(len(penalties)), route.tasks()))
        if checkpoint:
            chunks = checkpoint.resume(tables, chunks)
            workers.advance(n_cells - n_lams * sum(len(s) * len(t) for _, (s, t) in chunks))

        def work(item: tuple[tuple[int, Task], slice]) -> None:
            (point, task), leg = item
            for block in route.solve(task, penalties[point], lams[point, orders[point, leg]]):
                tables.record(point, leg, block)
            if checkpoint:
                checkpoint.keep(tables, point, task)

        items = itertools.product(chunks, route.legs)
        list(map(work, items) if route.is_collective else workers.map(work, items))
        boundary.report(what, tables.cells.status, tables.cells.residual, sweep.tol)

    shape = tuple(map(len, grid.values()))
    cells, scores = jax.tree.map(
        lambda values: values.reshape(len(values), *shape, *values.shape[2:]),
        (tables.cells, tables.scores),
    )

    def path_of(splits: int | slice, axes: tuple[str, ...], resamples: Path | None) -> Path:
        chosen = jax.tree.map(lambda values: values[splits], cells)
        fields = result_fields(data, chosen, chosen.level, basis)
        return Path(
            **fields, lams=lams.reshape(*shape, -1), grid=grid, axes=axes, resamples=resamples
        )

    axes, first_fold = (*grid, "lam"), len(kept)
    resamples = path_of(slice(1, first_fold), ("resample", *axes), None) if first_fold > 1 else None
    scores, status, residual = (v[first_fold:] for v in (scores, cells.status, cells.residual))
    return Outcome(path_of(0, axes, resamples), scores, status, residual, sweeps_bound)


def _read_grid(
    penalty: Any, grid: Mapping[str, Any] | None, default: Callable[[], Penalty]
) -> tuple[dict[str, Any], list[Penalty]]:
    """Each grid axis's values, and the penalty at every point, the last axis varying fastest."""
    if not grid:
        return {}, [default() if penalty is None else as_penalty(penalty)]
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
    axes = {name: list(values) for name, values in grid.items()}
    points = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    return axes, [as_penalty(penalty(**point)) for point in points]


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


def _choose_route(
    sweep: Sweep, options: Options, penalties: list[Penalty], n_lams: int, is_ridge: bool
) -> Route:
    data = sweep.data
    if options.kernel is not None:
        refuse_with_kernel(standardize=sweep.standardize or None)
        if data.is_shared:
            raise ValueError("a kernel needs all the rows in one process; use jax.local_devices()")
        for penalty in penalties:
            ridge_strength(penalty)
        limits = sweep.tol, options.max_steps, sweep.resources.memory
        machine = Machine.of(data, options.kernel, sweep.fit_intercept, *limits)
        return KernelRoute(sweep, n_lams, machine)
    rows, features = data.X.shape
    is_quadratic = type(data.loss) is losses.Squared and data.is_dense
    atoms = [term.atom for penalty in penalties for term in penalty._terms]
    elementwise = all(isinstance(atom, Elementwise) for atom in atoms)
    is_tall = features <= max(rows, 64)
    has_gram = (
        is_quadratic and elementwise and is_tall and features <= _LARGEST_GRAM * (1 + is_ridge)
    )
    if has_gram:
        route = (BatchRoute if sweep.resources.by_products else GramRoute)(sweep, n_lams)
        return RidgeRoute(route) if is_ridge else route
    # A checkpoint holds whole paths, and only a convex problem's answer is the same from any start.
    is_convex = isinstance(data.loss, losses._Likelihood) and all(atom.is_convex for atom in atoms)
    general = NewtonRoute(sweep, n_lams, elementwise and is_convex and options.checkpoint is None)
    has_spectrum = is_quadratic and general.is_held and not is_tall and rows <= 2 * _LARGEST_GRAM
    return RidgeRoute(general) if is_ridge and has_spectrum else general
