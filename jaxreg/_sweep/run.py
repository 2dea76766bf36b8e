"""Running a sweep: by tasks or as one program, then the choice of λ, and the result."""

import contextlib
from typing import Any

import jax
import numpy as np

from jaxreg import losses
from jaxreg._backend import Cells, Job
from jaxreg._core.arrays import namespace
from jaxreg._core.workers import Workers
from jaxreg._data.dataset import Dataset
from jaxreg._data.folds import Split, overlap
from jaxreg._linear.assembly import result_fields
from jaxreg._linear.problem import TOLERANCES, check_penalty, step_limit
from jaxreg._linear.results import Fit, Path
from jaxreg._linear.scores import Score, fold_weights
from jaxreg._penalties.elementwise import is_plain_ridge
from jaxreg._sweep.choice import Choice, choose
from jaxreg._sweep.plan import Options, Plan, read_plan
from jaxreg._sweep.pure import pure_score, solve_purely
from jaxreg._sweep.relaxed import report_missing_refits, without_missing_refits
from jaxreg._sweep.schedule import Schedule
from jaxreg._sweep.selection import DroppedPath, assemble


def run_sweep(
    what: str, data: Dataset, options: Options, folds: list[Split], score: Score | None
) -> Any:
    """Solve every split × grid point × λ × target: a `Path`, or with folds a `CrossValidation`."""
    plan, boundary = read_plan(what, data, options, folds), data.boundary
    is_pure = boundary.traced or _stays_on_device(data, plan, options, score)
    with contextlib.ExitStack() as stack:
        progress = False if is_pure else options.progress
        workers = stack.enter_context(
            Workers(options.resources.own_devices, plan.n_cells, progress)
        )
        stack.enter_context(jax.default_device(workers.devices[0]))
        job = _job(data, plan, options, folds, score, workers)
        if is_pure:
            stack.enter_context(job.computing())
            lams = namespace(plan.given).broadcast_to(plan.given, (len(job.penalties), plan.n_lams))
            tables, held_out, basis, schedule = solve_purely(job, plan, score), None, None, None
        else:
            schedule = Schedule(job, plan, options, score)
            filled = schedule.solve(options.keep_path, options.keep)
            tables, held_out = (filled.cells, filled.scores), filled.held_out
            if held_out is not None:
                held_out[:, :, list(job.data.stand_ins)] = np.nan
            lams, basis = schedule.lams, schedule.basis
            plan = plan._replace(n_lams=lams.shape[1] // plan.n_mixes)
        cells, scores = jax.tree.map(lambda v: plan.arranged(v, 1), tables)
        lams, held_out = jax.tree.map(lambda v: plan.arranged(v, 0), (lams.copy(), held_out))

        def report(status: Any, residual: Any) -> None:
            status = report_missing_refits(status) if plan.mixes else status
            boundary.report(what, status, residual, job.tol)

        if score is None:
            report(cells.status, cells.residual)
            return _path(data, plan, cells, lams, basis)._exported(boundary)

        weights, first_fold = fold_weights(data, folds, bool(job.n_targets)), len(plan.kept)
        scores, status, residual = (v[first_fold:] for v in (scores, cells.status, cells.residual))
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
            whole = _path(data, plan, cells, lams, basis)
            fits = [whole._each_target_at(cell) for cell in (choice.best, choice.best_1se)]
            path = whole if options.keep_path else path
            report(cells.status, cells.residual)
        else:
            refit = _refit(schedule, plan, choice)
            fits = [Fit(**result_fields(data, _at(refit, i), basis)) for i in (1, 0)]
            report(np.append(status, refit.status), np.append(residual, refit.residual))
        return assemble(path, choice, fits, (scores, status, residual, held_out), score, boundary)


def _stays_on_device(data: Dataset, plan: Plan, options: Options, score: Score | None) -> bool:
    """Whether a call on JAX arrays asks for nothing that needs tasks and tables on the host."""
    resources = options.resources
    is_ridge = type(data.loss) is losses.Squared and all(map(is_plain_ridge, plan.penalties))
    return (
        not data.boundary.on_host
        and resources.by_products
        and not data.loss._couples_rows
        and len(resources.devices) <= 1
        and plan.given is not None
        and options.keep_path
        and not (options.keep or plan.mixes)
        and (score is None or pure_score(score, data.loss) is not None)
        and options.kernel is None
        and options.checkpoint is None
        and not (options.progress or is_ridge or data.streams(resources.memory))
    )


def _job(
    data: Dataset,
    plan: Plan,
    options: Options,
    folds: list[Split],
    score: Score | None,
    workers: Workers,
) -> Job:
    boundary, penalties = data.boundary, data.boundary.cast(plan.penalties)
    # An engine's score is taken as it is, but for R², which starts from the squared error.
    score = None if options.keep else score  # the predictors themselves must come to the host
    on_device = score is not None and options.resources.by_products and score.name != "r2"
    return Job(
        data=data,
        splits=plan.kept + folds,
        penalties=penalties,
        resolved=[check_penalty(data, penalty, options.standardize) for penalty in penalties],
        n_targets=plan.n_targets,
        fit_intercept=options.fit_intercept,
        standardize=options.standardize,
        tol=boundary.tolerance(options.tol, *TOLERANCES),
        max_steps=step_limit(options.max_steps, data.loss, options.kernel),
        resources=options.resources,
        workers=workers,
        n_lams=plan.n_lams,
        sweeps_bound=plan.sweeps_bound,
        wants_squared_error=score is not None and score.is_squared_error(data.loss),
        is_checkpointed=options.checkpoint is not None,
        score=pure_score(score, boundary.cast(data.loss)) if score and on_device else None,
    )


def _at(cells: Cells, index: int | slice) -> Cells:
    return Cells(*(values if values is None else values[index] for values in cells))


def _path(data: Dataset, plan: Plan, cells: Cells, lams: Any, basis: Any) -> Path:
    def path_of(splits: int | slice, axes: tuple[str, ...], resamples: Path | None) -> Path:
        fields = result_fields(data, _at(cells, splits), basis)
        return Path(**fields, lams=lams, grid=plan.grid, axes=axes, resamples=resamples)

    if len(plan.kept) == 1:
        return path_of(0, plan.axes, None)
    return path_of(0, plan.axes, path_of(slice(1, len(plan.kept)), ("resample", *plan.axes), None))


def _refit(schedule: Schedule, plan: Plan, choice: Choice) -> Cells:
    """The fits at ``lam_1se`` and at ``lam_min``, which is the order of a path."""
    (points, best), (_, best_1se) = plan.place(choice.best), plan.place(choice.best_1se)
    indices = np.reshape([best_1se, best], (2, -1))
    return schedule.refit(np.broadcast_to(points, indices.shape[1]), indices)
