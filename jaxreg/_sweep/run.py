"""Running a sweep: its tables, then the choice of λ, and the result."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreg._backend import Cells, Engine, Job
from jaxreg._core.arrays import Numbers, namespace
from jaxreg._core.workers import Workers
from jaxreg._data.dataset import Dataset
from jaxreg._data.folds import Split, overlap
from jaxreg._linear.assembly import result_fields
from jaxreg._linear.problem import make_job
from jaxreg._linear.results import Fit, Path
from jaxreg._linear.scores import Score, fold_weights
from jaxreg._sweep.choice import Choice, choose
from jaxreg._sweep.plan import Options, Plan, read_plan
from jaxreg._sweep.relaxed import report_missing_refits, without_missing_refits
from jaxreg._sweep.schedule import Schedule
from jaxreg._sweep.selection import CrossValidation, DroppedPath
from jaxreg._sweep.splits import Subsample
from jaxreg._sweep.tables import traced_tables


def run_sweep(
    what: str, data: Dataset, options: Options, folds: list[Split], score: Score | None
) -> Any:
    """Solve every split × grid point × λ × target: a `Path`, or with folds a `CrossValidation`."""
    plan = read_plan(what, data, options, folds)
    boundary = data.boundary
    progress = False if boundary.traced else options.progress
    with (
        Workers(options.settings.resources.own_devices, plan.n_cells, progress) as workers,
        jax.default_device(workers.devices[0]),
    ):
        job = _job(data, plan, options, folds, score, workers)
        schedule = None if boundary.traced else Schedule(job, plan, options, score)
        tables = schedule.solve() if schedule else traced_tables(job, plan, score)
        plan = plan._replace(n_lams=tables.lams.shape[1] // plan.n_mixes)
        cells = tables.cells.map(lambda values: plan.arranged(values, 1))
        lams = plan.arranged(tables.lams.copy(), 0)
        basis = schedule.basis if schedule else None
        traced = Engine.NATIVE if job.resources.method == "coordinates" else Engine.JAX
        fields = functools.partial(
            result_fields, data, engine=schedule.engine if schedule else traced, basis=basis
        )

        def report(status: np.ndarray, residual: np.ndarray) -> None:
            status = report_missing_refits(status) if plan.mixes else status
            boundary.report(what, status, residual, job.tol)

        if score is None:
            report(cells.status, cells.residual)
            return _path(fields, plan, cells, lams, options.resamples)._exported(boundary)

        scores = plan.arranged(tables.scores, 1)[job.n_kept :]
        status = cells.status[job.n_kept :]
        residual = cells.residual[job.n_kept :]
        weights = fold_weights(data, folds, bool(job.n_targets))
        repeats = overlap(folds, data.weights)
        choice = choose(scores, weights, repeats, plan.strengths(lams), score.sign)
        if plan.mixes:
            known = np.concatenate([cells.status[: bool(options.keep_path)], status])
            sound = choose(
                without_missing_refits(scores, known), weights, repeats, lams, score.sign
            )
            choice = choice._replace(best=sound.best, best_1se=sound.best_1se)
        path: Any = DroppedPath(lams, plan.grid, plan.axes)
        if options.keep_path or schedule is None:
            whole = _path(fields, plan, cells, lams, options.resamples)
            best = whole._each_target_at(choice.best)
            best_1se = whole._each_target_at(choice.best_1se)
            path = whole if options.keep_path else path
            report(cells.status, cells.residual)
        else:
            refit = _refit(schedule, plan, choice)
            best_1se, best = (Fit(**fields(refit.at(k))) for k in range(2))
            report(np.append(status, refit.status), np.append(residual, refit.residual))
        chosen = namespace(*choice.best).asarray(lams)
        arrays = {
            "scores": scores,
            "status": status,
            "residual": residual,
            "held_out": None if tables.held_out is None else plan.arranged(tables.held_out, 0),
            "mean": choice.mean,
            "se": choice.se,
            "lam_min": chosen[choice.best],
            "lam_1se": chosen[choice.best_1se],
            "best": best,
            "best_1se": best_1se,
        }
        if options.keep and not data.loss._couples_rows:
            arrays |= {"_y": data.y.copy(), "_weights": data.entry_weights}
        return CrossValidation(
            **boundary.export(arrays),
            best_params=_best_params(plan.grid, choice, boundary.traced),
            path=path._exported(boundary),
            score=score.name,
        )


def _job(
    data: Dataset,
    plan: Plan,
    options: Options,
    folds: list[Split],
    score: Score | None,
    workers: Workers,
) -> Job:
    job = make_job(
        data,
        plan.penalties,
        options.settings,
        workers,
        splits=plan.kept + folds,
        n_lams=plan.n_lams,
        sweeps_bound=plan.sweeps_bound,
    )
    job = dataclasses.replace(job, is_checkpointed=options.checkpoint is not None)
    if score is None or options.keep:  # then the predictors themselves must come to the host
        return job
    return dataclasses.replace(
        job,
        wants_deviance=score == Score("deviance"),
        wants_squared_error=score.is_squared_error(data.loss),
        score=score.as_pure(data.boundary.cast(data.loss)),
    )


def _path(
    fields: Callable[..., dict[str, Any]],
    plan: Plan,
    cells: Cells,
    lams: Numbers,
    resampling: object,
) -> Path:
    def path_of(splits: int | slice, axes: tuple[str, ...], resamples: Path | None) -> Path:
        own = fields(cells.at(splits), resamples=plan.kept[1:] if splits else ())
        return Path(**own, lams=lams, grid=plan.grid, axes=axes, resamples=resamples)

    if len(plan.kept) == 1:
        return path_of(0, plan.axes, None)
    refits = path_of(slice(1, len(plan.kept)), ("resample", *plan.axes), None)
    are_halves = isinstance(resampling, Subsample) and resampling.fraction <= 0.5
    return path_of(0, plan.axes, refits._replace(_are_halves=are_halves))


def _refit(schedule: Schedule, plan: Plan, choice: Choice) -> Cells:
    """The fits at ``lam_1se`` and at ``lam_min``, which is the order of a path."""
    points, best = plan.place(choice.best)
    indices = np.reshape([plan.place(choice.best_1se)[1], best], (2, -1))
    return schedule.refit(np.broadcast_to(points, indices.shape[1]), indices)


def _best_params(grid: dict[str, list[Any]], choice: Choice, is_traced: bool) -> dict[str, Any]:
    def chosen(values: list[Any], index: Any) -> Any:
        if is_traced:
            return jax.numpy.asarray(values)[index]
        return np.asarray(values)[index] if np.ndim(index) else values[index]

    # Under a transformation the grid is of a type that keeps its order.
    return type(grid)(zip(grid, map(chosen, grid.values(), choice.best), strict=True))
