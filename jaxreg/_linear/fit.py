"""`fit`: one linear model."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg import losses
from jaxreg._core import checks
from jaxreg._core.arrays import lead
from jaxreg._core.boundary import under_transformation
from jaxreg._core.module import Module, static
from jaxreg._core.resources import Resources
from jaxreg._linear.assembly import intercepts, result_fields, within_bounds
from jaxreg._linear.closed_form import centre_rows, factorize
from jaxreg._linear.continuation import along_the_path, needs_the_path
from jaxreg._linear.dataset import Dataset, read_dataset
from jaxreg._linear.design import Dense
from jaxreg._linear.driver import Cells, Driver, has_null_model
from jaxreg._linear.lane_problem import differentiable, solve_first_order, start_at
from jaxreg._linear.lanes import Lane, Model, build_lanes, check_penalty, independent_targets
from jaxreg._linear.machine import Machine, refuse_with_kernel, ridge_strength
from jaxreg._linear.newton import Start
from jaxreg._linear.results import Fit
from jaxreg._penalties.elementwise import is_plain_net, is_plain_ridge
from jaxreg._penalties.penalty import Penalty, as_penalty, is_smooth
from jaxreg._solvers.implicit import frozen
from jaxreg._solvers.loop import History
from jaxreg._solvers.minimize import checked_solver, step_budget
from jaxreg._solvers.problem import Solver
from jaxreg._solvers.sgd import SGD

TOLERANCES = 1e-9, 1e-5  # the defaults in float64 and float32
_STEPS, _KINKED_STEPS = 200, 2000


def fit(
    X: Any,
    y: Any,
    loss: Any = "squared",
    penalty: Penalty | None = None,
    *,
    sample_weight: Any = None,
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
        X: (rows, features): an array, a data frame, a SciPy sparse matrix or a BCOO. Float32 is
            computed in float32, and anything else in float64.
        y: (rows,) or (rows, targets); for a classifier, labels of any type. Under an elementwise
            penalty the targets are independent problems.
        loss: a name or an object of `jaxreg.losses`, or a smooth function ``loss(y, z)``.
        penalty: such as ``0.1 * jr.l1() + jr.nonnegative()``. The intercept is not penalized.
        sample_weight: (rows,), ≥ 0. Integer weights equal repeated rows.
        offset: added to the linear predictor: (rows,), or shaped like y.
        fit_intercept: whether to fit an intercept.
        standardize: penalize the coefficients of columns scaled to unit variance. Coefficients
            and the bounds of a `box` stay in the data's units.
        solver: a solver of `minimize`. By default, proximal Newton steps with coordinate descent.
        tol: the residual to reach; by default 1e-9, or 1e-5 in float32.
        max_steps: by default 200 Newton steps (2,000 for a loss with a kink), or the
            ``solver``'s own default.
        history: record each step of ``solver``.
        start: coefficients to start from, such as an earlier fit's ``coef``.
        kernel: a `Kernel`, its name, or a function of two matrices, for a kernel machine. The
            penalty is then a multiple of `l2`, and ``coef`` has an entry for each row of X.
        memory: a budget in bytes, by default 512 MiB. A larger kernel matrix is computed in blocks,
            and a larger memory-mapped X is read in blocks.
        method: how a Newton step is solved: by ``"coordinates"``, which ``"auto"`` picks on a CPU,
            or by matrix ``"products"``, which it picks on an accelerator.

    >>> X, y = 2 * np.eye(4), [4, -2, 0.2, 0]
    >>> fit = jr.fit(X, y, penalty=0.5 * jr.l1(), fit_intercept=False)
    >>> print(fit.coef, fit.converged)
    [ 1.5 -0.5  0.   0. ] True
    """
    data, penalty = read_dataset(X, y, loss, sample_weight, offset), as_penalty(penalty)
    boundary, resources = data.boundary, Resources.of(None, memory, method)
    if solver is not None and data.streams(resources.memory):
        raise ValueError(
            f"a solver needs all {data.X.nbytes:,} bytes of X in memory; raise memory to that, "
            "use the default solver, or give jr.minimize batches"
        )
    if history and solver is None:
        raise ValueError("history=True needs a solver, such as solver=jr.ProximalGradient()")
    if isinstance(data.loss, losses._Kinked) and not isinstance(solver, SGD | None):
        raise ValueError(f"{data.loss} has a kink: use the default solver, or jr.SGD")
    with boundary.computing():
        tol = boundary.tolerance(tol, *TOLERANCES)
        if kernel is not None:
            refuse_with_kernel(solver=solver, start=start, standardize=standardize or None)
            machine = Machine.of(data, kernel, fit_intercept, tol, max_steps, resources.memory)
            return machine.fit(ridge_strength(penalty))
        plan = Method.of(data.loss, penalty, solver, max_steps, history)
        penalty = boundary.cast(penalty)
        bounds = check_penalty(data, penalty, standardize)
        is_differentiable = boundary.traced or solver is not None
        model = Model.of(data, fit_intercept, standardize, resources, None, is_differentiable)
        n_targets = independent_targets(data, penalty)
        xp: Any = jnp if checks.is_traced(data.weights) else np
        weights = xp.broadcast_to(data.weights, (n_targets or 1, len(data.y)))
        lanes = build_lanes(
            model, data, penalty, weights, np.arange(n_targets) if n_targets else None
        )
        solve = solve_traced if boundary.traced else _solve
        first = (
            None if start is None else start_at(model, lanes, _read_start(start, data, n_targets))
        )
        cells, log = solve(model, lanes, boundary.cast(plan), tol, first)
        if not boundary.traced:
            cells, log = jax.tree.map(np.array, (cells, log))
        cells, log = jax.tree.map(lambda v: v.T if n_targets else v[0], (cells, log))
        if log is not None and not boundary.traced:
            log = log._first(cells.steps.max())
        cells = cells._replace(coef=within_bounds(cells.coef, bounds))
        boundary.report("fit", cells.status, cells.residual, tol)
        fields = result_fields(data, cells, intercepts(data, cells, model.centre, 0))
        return boundary.export(Fit(**fields, history=log))


def _read_start(start: Any, data: Dataset, n_targets: int) -> Any:
    """The coefficients to start from, with a leading axis of lanes."""
    coef, shape = checks.numeric("start", start), (data.X.shape[1], *data.y.shape[1:])
    if coef.shape != shape:
        raise ValueError(f"start must have the shape of coef, {shape}, not {coef.shape}")
    checks.finite("start", coef)
    coef = data.boundary.as_floats(coef)
    return coef.T if n_targets else coef[None]


def newton_budget(max_steps: int | None, loss: losses.Loss) -> int:
    default = _KINKED_STEPS if isinstance(loss, losses._Kinked) else _STEPS
    return default if max_steps is None else checks.count("max_steps", max_steps)


class Method(Module):
    """How to solve lanes at their own strengths."""

    solver: Solver | None  # None for Newton steps
    max_steps: Any
    log_length: int = static()
    is_ridge: bool = static()
    is_smooth: bool = static()
    has_null_model: bool = static()
    is_net: bool = static()

    @classmethod
    def of(
        cls,
        loss: losses.Loss,
        penalty: Penalty,
        solver: Any = None,
        max_steps: Any = None,
        history: bool = False,
    ) -> "Method":
        if solver is None:
            budget, length = newton_budget(max_steps, loss), 0
        else:
            budget, length = step_budget(checked_solver(solver, penalty), max_steps, history)
        traits = is_plain_ridge(penalty), is_smooth(penalty), has_null_model(penalty)
        return cls(solver, budget, length, *traits, is_plain_net(penalty))


def _solve(
    model: Model, lanes: Lane, method: Method, tol: Any, start: Start | None
) -> tuple[Cells, History | None]:
    if method.solver is not None:
        solved: tuple[Cells, History | None] = solve_first_order(
            model,
            lanes,
            start and start.w,
            method.solver,
            tol,
            method.max_steps,
            method.is_smooth,
            method.log_length,
        )
        return solved
    if method.is_ridge and model.is_quadratic and isinstance(model.design, Dense):
        start = _ridge_start(model.design.matrix, model, lanes)
    elif start is None and needs_the_path(model, lanes, method.has_null_model):
        start = along_the_path(model, lanes, method.max_steps, tol)
    driver = Driver(model, lanes, method.max_steps, start=start)
    starts_there = model.is_quadratic and method.is_net
    if start is None and method.has_null_model and not (starts_there or under_transformation()):
        driver.fit_null_model(tol)
    return driver.cells(driver.solve(1.0, tol), tol), None


@jax.jit
def solve_traced(
    model: Model, lanes: Lane, method: Method, tol: Array, start: Start | None = None
) -> tuple[Cells, History | None]:
    """Solve as one compiled program, with implicit derivatives."""
    cells, log = frozen(lambda: _solve(model, lanes, method, tol, start))
    return differentiable(model, lanes, cells, tol), log


@jax.jit
def _ridge_start(X: Array, model: Model, lanes: Lane) -> Start:
    """The closed form, which is accurate where the normal equations are not."""
    weights, scale = lanes.weights[0], lanes.scale[0]
    Y = jnp.moveaxis(lanes.y, 1, 0).reshape(len(X), -1)
    (A, mean), (B, level) = (centre_rows(v, weights, model.fit_intercept) for v in (X, Y))
    factors = factorize(A / scale, (mean + model.centre) / scale)
    W = factors.solve(factors.project(B), lanes.penalty.separable.l2.ravel()[0])
    intercept = (level - mean @ (W / lead(scale, W))).reshape(lanes.start.shape)
    w = jnp.moveaxis(W.reshape(len(W), *lanes.start.shape), 0, 1)
    return Start(w, intercept, jnp.zeros(len(w), jnp.int32))
