"""`fit`: one linear model."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg import losses
from jaxreg._backend import Cells, Job
from jaxreg._core import checks
from jaxreg._core.arrays import namespace
from jaxreg._core.exporting import unless_exported
from jaxreg._core.labels import axis_names, by_name
from jaxreg._core.resources import Resources, require_room
from jaxreg._core.workers import Workers
from jaxreg._data.class_weights import weigh_classes
from jaxreg._data.dataset import Dataset, read_dataset
from jaxreg._data.folds import everything
from jaxreg._data.frames import encode
from jaxreg._kernels.backend import refuse_with_kernel
from jaxreg._linear.assembly import as_returned, result_fields
from jaxreg._linear.closed_form.backend import is_least_squares, solve_each_at
from jaxreg._linear.cox import solve_cox
from jaxreg._linear.engines import choose_backend, is_native
from jaxreg._linear.problem import (
    TOLERANCES,
    check_penalty,
    independent_targets,
    match_columns,
    step_limit,
)
from jaxreg._linear.results import Fit
from jaxreg._linear.traced import called_back, ridge_start
from jaxreg._newton.lane_problem import differentiable
from jaxreg._newton.lanes import Model, build_lanes
from jaxreg._newton.single import Method, solve_lanes, solve_traced, start_of
from jaxreg._penalties.elementwise import is_plain_ridge
from jaxreg._penalties.penalty import Penalty, as_penalty
from jaxreg._penalties.per_target import factor_out
from jaxreg._solvers.loop import History
from jaxreg._solvers.sgd import SGD
from jaxreg._solvers.solver import Solver, checked_solver, step_budget


def fit(
    X: Any,
    y: Any = None,
    loss: Any = "squared",
    penalty: Penalty | None = None,
    *,
    formula: str | None = None,
    sample_weight: Any = None,
    class_weight: Any = None,
    offset: Any = None,
    fit_intercept: bool = True,
    standardize: bool = False,
    solver: Solver | None = None,
    tol: Any = None,
    max_steps: int | None = None,
    history: bool = False,
    start: Any = None,
    kernel: Any = None,
    memory: float | None = None,
    method: str = "auto",
) -> Fit:
    """Minimize mean loss(y, X @ coef + intercept + offset) + penalty(coef).

    The call is pure, so it composes with ``jit``, ``vmap`` and derivatives, as `minimize` does.

    Args:
        X: (rows, features): an array, a data frame, a SciPy sparse matrix or a BCOO. Float32
            gives float32, and anything else float64. A frame's categorical and text columns get a
            coefficient for each level.
        y: (rows,) or (rows, targets); for a classifier, labels of any type. Under an elementwise
            penalty the targets are independent problems.
        loss: a name or an object of `jaxreg.losses`, or a smooth function ``loss(y, z)``.
        penalty: such as ``0.1 * jr.l1() + jr.nonnegative()``. The intercept is not penalized.
            An elementwise penalty times an array, ``lams * jr.l2()``, gives each target its own λ.
        formula: the terms to make from a data frame, such as ``"bs(age, df=4) + area * gender"``.
            Each category drops a reference level. ``"claims ~ ..."`` also names y, and
            ``"0 + ..."`` leaves out the intercept. It needs the ``formula`` extra.
        sample_weight: (rows,), ≥ 0. Integer weights equal repeated rows.
        class_weight: for a classifier, a factor of the weight of each class's rows: a mapping from
            labels, in which a class that is left out has 1, or ``"balanced"``, which gives every
            class the same total. A sweep's held-out scores are weighted too.
        offset: added to the linear predictor: (rows,), or shaped like y.
        fit_intercept: whether to fit an intercept.
        standardize: penalize the coefficients of columns scaled to unit variance. Coefficients
            and the bounds of a `box` stay in the data's units.
        solver: a solver of `minimize`. By default, proximal Newton steps.
        tol: the residual to reach; by default 1e-9, or 1e-5 in float32.
        max_steps: by default 200 Newton steps (2,000 for a loss with a kink), or the
            ``solver``'s own default.
        history: record each step of ``solver``.
        start: coefficients to start from, such as an earlier fit's ``coef``.
        kernel: a `Kernel`, its name, or a function of two matrices, for a kernel machine. The
            penalty is then a multiple of `l2`, and ``coef`` has an entry for each row of X.
        memory: a budget in bytes, by default 512 MiB. A larger kernel matrix is computed in blocks,
            and a larger memory-mapped X is read in blocks.
        method: the engine. ``"coordinates"`` is the native one, wherever it can serve, and
            ``"products"`` is JAX's. ``"auto"`` picks the first on a CPU, and the second on an
            accelerator or under a JAX transformation. An exported program always has the second.

    >>> X, y = 2 * np.eye(4), [4, -2, 0.2, 0]
    >>> fit = jr.fit(X, y, penalty=0.5 * jr.l1(), fit_intercept=False)
    >>> print(fit.coef, fit.converged)
    [ 1.5 -0.5  0.   0. ] True
    """
    X, y, fit_intercept = encode(X, y, formula, fit_intercept, sample_weight)
    resources = Resources.of(None, memory, method)
    data = read_dataset(X, y, loss, sample_weight, offset, resources.holds(X))
    data = weigh_classes(data, class_weight)
    penalty = match_columns(data, as_penalty(penalty))
    boundary = data.boundary
    if solver is not None and data.streams(resources.memory):
        raise ValueError(
            f"a solver needs all {data.X.nbytes:,} bytes of X in memory; raise memory to that, "
            "use the default solver, or give jr.minimize batches"
        )
    if history and solver is None:
        raise ValueError("history=True needs a solver, such as solver=jr.ProximalGradient()")
    if isinstance(data.loss, losses._Kinked) and not isinstance(solver, SGD | None):
        raise ValueError(f"{data.loss} has a kink: use the default solver, or jr.SGD")
    if kernel is not None:
        refuse_with_kernel(solver=solver)
        if boundary.traced:
            raise TypeError("a fit with a kernel cannot run under jit, grad or vmap")
    if solver is None:
        budget, log_length = step_limit(max_steps, data.loss, kernel), 0
    else:
        budget, log_length = step_budget(checked_solver(solver, penalty), max_steps, history)
        require_room("the history", 2 * log_length, boundary.dtype, "lower max_steps")
    start = None if start is None else _read_start(start, data)
    in_jax, lams = boundary.traced or solver is not None, np.ones(1)
    if not in_jax and (kernel is not None or is_least_squares(data)):
        ridge, each = _as_ridge(data, penalty)
        penalty, lams = (penalty, lams) if each is None else (ridge, boundary.cast(each)[None])
    with Workers() as workers:
        flags = fit_intercept, standardize
        job = lone_job(data, penalty, *flags, tol, budget, resources, workers, start)
        if in_jax:
            with job.computing():
                (cells, log), basis = _solve_in_jax(job, solver, log_length), None
        else:
            (cells, basis), log = solve_path(job, lams, kernel), None
            cells = Cells(*(values if values is None else values[0] for values in cells))
    boundary.report("fit", cells.status, cells.residual, job.tol)
    return boundary.export(Fit(**result_fields(data, cells, basis), history=log))


def _as_ridge(data: Dataset, penalty: Penalty) -> tuple[Penalty, Any]:
    """Plain ridge and each target's λ, where those make up ``penalty``; else itself and None."""
    terms, lams = factor_out(penalty._terms)
    is_ridge = lams is not None and lams.shape == data.outputs and is_plain_ridge(Penalty(terms))
    return (Penalty(terms), lams) if is_ridge else (penalty, None)


def _read_start(start: Any, data: Dataset) -> Any:
    coef, shape = checks.numeric("start", start), (data.X.shape[1], *data.outputs)
    coef = by_name("start", coef, axis_names(start), data.coef_names)
    if coef.shape != shape:
        raise ValueError(f"start must have the shape of coef, {shape}, not {coef.shape}")
    checks.finite("start", coef)
    return data.boundary.as_floats(coef if checks.is_traced(coef) else np.asarray(coef))


def lone_job(
    data: Dataset,
    penalty: Penalty,
    fit_intercept: bool,
    standardize: bool,
    tol: Any,
    max_steps: int,
    resources: Resources,
    workers: Workers,
    start: Any = None,
) -> Job:
    """One penalty, on all the rows."""
    penalty, tol = data.boundary.cast(penalty), data.boundary.tolerance(tol, *TOLERANCES)
    resolved, n_targets = (
        check_penalty(data, penalty, standardize),
        independent_targets(data, penalty),
    )
    settings = fit_intercept, standardize, tol, max_steps, resources, workers
    return Job(data, [everything(data)], [penalty], [resolved], n_targets, *settings, start=start)


def solve_path(
    job: Job, lams: np.ndarray, kernel: Any = None, is_closed_form: bool = False
) -> tuple[Cells, Any]:
    """The cells of a `lone_job` as they are returned, with λ first; and a kernel's basis."""
    backend = choose_backend(job, kernel, is_closed_form)

    def work(task: Any) -> list[Cells]:
        return [
            as_returned(job.data, paths.cells, paths.centre, job.resolved[0], 1, paths.columns(job))
            for paths in solve_each_at(backend, task, 0, lams)
        ]

    parts = [cells for each in backend.run(work, backend.tasks()) for cells in each]
    if len(parts) == 1:
        return parts[0], backend.basis
    return jax.tree.map(lambda *each: np.concatenate(each, axis=-1), *parts), backend.basis


def _solve_in_jax(job: Job, solver: Solver | None, log_length: int) -> tuple[Cells, History | None]:
    """As a pure program with implicit derivatives, or by one of `minimize`'s solvers."""
    if job.data.loss._couples_rows:
        return solve_cox(job, solver, bool(log_length))
    data, boundary, penalty, n_targets = (
        job.data,
        job.data.boundary,
        job.penalties[0],
        job.n_targets,
    )
    model = Model.of(data, job.fit_intercept, job.standardize, job.resources)
    weights = data.entry_weights
    shape = n_targets, len(weights)
    weights = namespace(weights).broadcast_to(weights.T, shape) if n_targets else weights[None]
    lanes = build_lanes(model, data, penalty, weights, np.arange(n_targets) if n_targets else None)
    is_plain = solver is None and data.is_dense and data.loss._is_built_in
    start, (ridge, each) = job.start, _as_ridge(data, penalty)
    is_ridge = is_plain and is_least_squares(data) and is_plain_ridge(ridge)
    if is_ridge:
        lam = sum((term.strength for term in ridge._terms), jnp.zeros((), boundary.dtype))
        lam = lam if each is None else lam * each
        arrays = boundary.as_floats((data.X, data.y - data.offset, data.weights, lam))
        start = ridge_start(*arrays, model.fit_intercept, model.standardize)
    method = boundary.cast(Method.of(penalty, job.max_steps, solver, log_length))
    problem = model, lanes, method, job.tol, start_of(model, lanes, start, bool(n_targets))
    if is_plain and not is_ridge and job.resources.by_coordinates and is_native(job):
        native = called_back(_on_host(job), job, model.centre)
        cells = unless_exported(native, jax.tree_util.Partial(_cells_in_jax, *problem))
        cells, log = differentiable(model, lanes, cells, job.tol), None
    else:
        cells, log = (solve_traced if boundary.traced else solve_lanes)(*problem)
    if not boundary.traced:
        cells, log = jax.tree.map(np.array, (cells, log))
    cells, log = jax.tree.map(lambda v: v.T if n_targets else v[0], (cells, log))
    if log is not None and not boundary.traced:
        log = log._first(cells.steps.max())
    return as_returned(data, cells, model.centre, job.resolved[0], 0), log


def _cells_in_jax(*problem: Any) -> Cells:
    with jax.default_matmul_precision("highest"):  # an exported program may run on any device
        return solve_lanes(*problem)[0]


def _on_host(job: Job) -> Any:
    """A function that solves ``job`` once its numbers are known. It keeps none of its tracers."""
    flags, limits = (job.fit_intercept, job.standardize), (job.max_steps, job.resources)

    def solve(data: Dataset, penalty: Penalty, tol: Any, start: Any) -> Cells:
        with Workers() as workers:
            own = lone_job(data, penalty, *flags, tol, *limits, workers, start)
            numbers = jax.tree.leaves((own.resolved, data.weights, data.loss))
            if any(np.isnan(each).any() for each in numbers):
                raise ValueError("a strength or a weight is negative or NaN")
            cells, _ = solve_path(own, np.ones(1))
        return Cells(*(values[0] for values in cells[:-1]))

    return solve
