"""`objective` and `minimize`: any loss, over any pytree."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._core import checks
from jaxreg._core.arrays import Layout, flat
from jaxreg._core.module import Module, PyTree, as_pytree
from jaxreg._penalties.bounded import multiplier
from jaxreg._penalties.composite import resolve
from jaxreg._penalties.penalty import Penalty, as_penalty, is_smooth, restore
from jaxreg._solvers.audit import audited
from jaxreg._solvers.batches import Stream, descend_on_batches, is_stream
from jaxreg._solvers.entry import LossFunction, Solution, enter, problem_of, require_finite
from jaxreg._solvers.gradient import ProximalGradient
from jaxreg._solvers.implicit import as_minimizer, frozen, is_solution, with_derivative
from jaxreg._solvers.loop import run
from jaxreg._solvers.problem import Solver
from jaxreg._solvers.stationarity import Stationarity


class Objective(Module):
    loss: LossFunction
    penalty: Penalty

    def __call__(self, params: PyTree, data: PyTree = None) -> Any:
        boundary, params, data = enter(params, data)
        with boundary.computing():
            params, data = jax.tree.map(jnp.asarray, (params, data))
            return boundary.export(self.loss(params, data) + self.penalty(params))


def objective(loss: LossFunction, penalty: Penalty | None = None) -> Objective:
    """The pure function J(params, data) = loss(params, data) + penalty(params).

    >>> J = jr.objective(lambda w, y: jnp.sum((w - y) ** 2) / 2, 0.5 * jr.l2())
    >>> print(jax.grad(J)(jnp.array([2.0]), jnp.array([1.0])))
    [2.]
    """
    return Objective(as_pytree(loss), as_penalty(penalty))


def minimize(
    loss: LossFunction,
    params: PyTree,
    data: PyTree = None,
    *,
    penalty: Penalty | None = None,
    solver: Solver | None = None,
    tol: Any = None,
    max_steps: int | None = None,
    history: bool = False,
) -> Solution:
    """Minimize loss(params, data) + penalty(params), starting from ``params``.

    The call is pure, so it composes with ``jit``, ``vmap`` and derivatives of any order. Those
    are the exact solution's, and NaN where the solve or their own linear solve failed. For a
    nonconvex problem, ``converged`` certifies a stationary point.

    Args:
        loss: a pure, differentiable function that returns a scalar. It is compiled once per
            function object, so pass whatever changes through ``data``.
        params: a pytree of arrays.
        data: a pytree of arrays, handed to ``loss``; they may be sharded. For `SGD` it may also be
            an iterator of such batches, or, to be read anew in each epoch, an iterable that is no
            list or tuple, or a function that returns an iterator.
        penalty: penalties and constraints, such as ``0.1 * jr.l1() + jr.nonnegative()``.
        solver: by default `ProximalGradient`.
        tol: the residual to reach; by default 1e-8, or 1e-5 in float32. With 0 the solver runs
            until its budget is spent, and does not warn of that.
        max_steps: by default 10,000, or the epochs of `SGD`.
        history: whether to record the objective, ‖params‖ and the residual at every step.

    >>> def loss(w, data):
    ...     X, y = data
    ...     return jnp.mean((X @ w - y) ** 2) / 2
    >>> data = 2 * np.eye(4), np.array([4.0, -2.0, 0.2, 0.0])
    >>> solution = jr.minimize(loss, np.zeros(4), data, penalty=0.5 * jr.l1())
    >>> print(solution.params.round(6), solution.converged)
    [ 1.5 -0.5  0.   0. ] True
    """
    if not callable(loss):
        raise TypeError(f"loss must be a function loss(params, data), not {loss!r}")
    penalty = as_penalty(penalty)
    solver = checked_solver(ProximalGradient() if solver is None else solver, penalty)
    max_steps, log_length = step_budget(solver, max_steps, history)
    stream = Stream(data, solver, max_steps) if is_stream(data) else None
    boundary, start, data = enter(params, stream.first if stream else data)
    require_finite("params", start)
    require_finite("data", data)
    with boundary.computing():
        tol = boundary.tolerance(tol, 1e-8, 1e-5)
        loss, penalty, solver = boundary.cast((as_pytree(loss), penalty, solver))
        settings = penalty, solver, tol, max_steps, log_length
        # Nothing passes tol=0, so the caller's own program need not hold the audit.
        audits = not boundary.traced or checks.is_traced(tol) or bool(np.asarray(tol) > 0)
        solution: Solution = (
            descend_on_batches(loss, start, stream, *settings)
            if stream
            else _minimize(loss, start, data, *settings, boundary.traced, audits)
        )
        solution = solution._replace(params=restore(solution.params, params))
        if solution.history is not None and not boundary.traced:
            solution = solution._replace(history=solution.history._first(solution.steps))
        boundary.report("minimize", solution.status, solution.residual, tol)
        return boundary.export(solution)


def optimality_residual(
    loss: LossFunction, params: PyTree, data: PyTree = None, *, penalty: Penalty | None = None
) -> Any:
    """How far ``params`` are from a stationary point of loss + penalty: `minimize`'s residual.

    It is the largest violation of the KKT conditions, relative to each parameter's local scale:
    near the machine epsilon at a solution, about 1 far from one, and ∞ outside a constraint. It is
    no less than the share of the objective that a search along the Newton direction removes.

    >>> loss = lambda w, target: jnp.sum((w - target) ** 2) / 2
    >>> target = np.array([3.0, 0.5])
    >>> print(jr.optimality_residual(loss, np.array([2.0, 0.0]), target, penalty=jr.l1()) < 1e-15)
    True
    """
    boundary, params, data = enter(params, data)
    with boundary.computing():
        loss, penalty = boundary.cast((as_pytree(loss), as_penalty(penalty)))
        return boundary.export(_residual(loss, params, data, penalty))


def checked_solver(solver: Any, penalty: Penalty) -> Solver:
    """Check a ``solver`` argument, and that it can handle ``penalty``."""
    if not isinstance(solver, Solver):
        raise TypeError(f"solver must be a solver, such as jr.ProximalGradient(), not {solver!r}")
    solver._check(penalty)
    return solver


def step_budget(solver: Solver, max_steps: Any, history: bool) -> tuple[Any, int]:
    """The cap on the steps, and the length of the history."""
    cap = solver._budget() if max_steps is None else max_steps
    if not checks.is_traced(cap):
        cap = min(checks.count("max_steps", np.asarray(cap)[()], 0), 2**29)
        return np.int32(cap), (cap + 1) * history
    if history:
        raise ValueError("history=True needs a concrete max_steps, which sets its length")
    return cap.astype(jnp.int32), 0


@jax.jit
def _residual(loss: LossFunction, params: PyTree, data: PyTree, penalty: Penalty) -> Array:
    composite, x = resolve(penalty._terms, params), flat(params)
    problem = problem_of(loss, params, data, composite, is_smooth(penalty))
    measure, point = Stationarity(problem, composite, x), problem.at(x)
    value, calibration = problem.objective(point), measure.calibrate(point)
    residual = audited(
        measure, point, calibration, measure.residual(point, calibration), jnp.ones_like(value)
    )
    return jnp.where(jnp.isfinite(value), residual, abs(value))


@functools.partial(jax.jit, static_argnames=("log_length", "traced", "audits"))
def _minimize(
    loss: LossFunction,
    params: PyTree,
    data: PyTree,
    penalty: Penalty,
    solver: Solver,
    tol: Array,
    max_steps: Array,
    log_length: int,
    traced: bool,
    audits: bool,
) -> Solution:
    layout, composite = Layout.of(params), resolve(penalty._terms, params)
    problem = problem_of(loss, params, data, composite, is_smooth(penalty))
    start = layout.pack(params)
    measure = Stationarity(problem, composite, start)
    settings = tol, max_steps, log_length, functools.partial(audited, measure) if audits else None
    solve = functools.partial(run, solver, problem, measure, start, *settings)
    outcome = frozen(solve) if traced else solve()
    point = outcome.point
    if traced:
        solved = is_solution(outcome.status, outcome.residual)
        live = problem.at(as_minimizer(problem, point.x, solved, tol))
        point = jax.tree.map(with_derivative, point, live)
    return Solution(
        status=outcome.status,
        residual=outcome.residual,
        params=layout.unpack(point.x),
        value=problem.objective(point),
        steps=outcome.steps,
        multiplier=multiplier(composite, point.x, point.gradient),
        history=outcome.history,
    )
