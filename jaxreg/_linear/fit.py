"""`fit`: one linear model."""

from typing import Any

import numpy as np

from jaxreg import losses
from jaxreg._core import checks
from jaxreg._core.arrays import Numbers
from jaxreg._core.labels import axis_names, by_name
from jaxreg._core.resources import Resources
from jaxreg._data.class_weights import weigh_classes
from jaxreg._data.dataset import Dataset, read_dataset
from jaxreg._data.frames import encode
from jaxreg._kernels.backend import refuse_with_kernel
from jaxreg._linear.assembly import result_fields
from jaxreg._linear.engines import solve_lone
from jaxreg._linear.problem import Settings, is_least_squares, match_columns
from jaxreg._linear.results import Fit
from jaxreg._linear.theta import with_theta
from jaxreg._penalties.elementwise import is_plain_ridge
from jaxreg._penalties.penalty import Penalty, as_penalty
from jaxreg._penalties.per_target import factor_out
from jaxreg._solvers.sgd import SGD
from jaxreg._solvers.solver import Solver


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
        method: the engine. ``"coordinates"`` is the native one and ``"products"`` is JAX's; a job
            that it cannot serve is refused. ``"auto"`` picks the first, except under a JAX
            transformation and for a job large enough to repay an accelerator.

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
        if data.boundary.traced:
            raise TypeError("a fit with a kernel cannot run under jit, grad or vmap")
    settings = Settings(
        fit_intercept=fit_intercept,
        standardize=standardize,
        tol=tol,
        max_steps=max_steps,
        resources=resources,
        kernel=kernel,
        solver=solver,
        history=history,
    )
    start = None if start is None else _read_start(start, data)
    data = with_theta(data, penalty, settings)
    lams = None
    is_called = data.boundary.traced and method == "coordinates"
    if solver is None and not is_called and (kernel is not None or is_least_squares(data)):
        penalty, lams = _as_ridge(data, penalty)
    cells, backend = solve_lone(data, penalty, settings, lams, start)
    cells = cells.at(0)
    log = cells.history
    if log is not None and not data.boundary.traced:
        log = log._first(cells.steps.max())
    data.boundary.report("fit", cells.status, cells.residual, backend.job.tol)
    fields = result_fields(data, cells, backend.engine, backend.basis)
    return data.boundary.export(Fit._make(fields | {"history": log}))


def _as_ridge(data: Dataset, penalty: Penalty) -> tuple[Penalty, Numbers | None]:
    """Plain ridge and a row of the targets' λ, where those make up ``penalty``; else itself."""
    terms, lams = factor_out(penalty._terms)
    is_ridge = lams is not None and lams.shape == data.outputs and is_plain_ridge(Penalty(terms))
    return (Penalty(terms), data.boundary.cast(lams)[None]) if is_ridge else (penalty, None)


def _read_start(start: Any, data: Dataset) -> Any:
    coef = checks.numeric("start", start)
    shape = (data.X.shape[1], *data.outputs)
    coef = by_name("start", coef, axis_names(start), data.coef_names)
    if coef.shape != shape:
        raise ValueError(f"start must have the shape of coef, {shape}, not {coef.shape}")
    checks.finite("start", coef)
    return data.boundary.as_floats(coef if checks.is_traced(coef) else np.asarray(coef))
