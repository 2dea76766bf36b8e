"""One call of `minimize`: its checked arguments, and the compiled program that solves it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core import checks
from jaxreg._core.arrays import flat
from jaxreg._core.boundary import Boundary
from jaxreg._core.module import Module, PyTree, as_pytree, static
from jaxreg._penalties.bounded import multiplier
from jaxreg._penalties.composite import needs_splitting
from jaxreg._penalties.penalty import Penalty, by_differences
from jaxreg._solvers.audit import Audited
from jaxreg._solvers.entry import LossFunction, Solution, enter, require_finite
from jaxreg._solvers.gradient import ProximalGradient
from jaxreg._solvers.implicit import frozen, is_solution, with_derivative
from jaxreg._solvers.loop import Measure, Outcome, Progress, run, set_out
from jaxreg._solvers.problem import PackedProblem, Problem, UserLoss
from jaxreg._solvers.solver import Solver, as_key, checked_count, checked_solver, step_budget
from jaxreg._solvers.splitting.certificate import LargeSaddle, Saddle
from jaxreg._solvers.splitting.first_order import FirstOrderSteps
from jaxreg._solvers.splitting.primal_dual import PrimalDual
from jaxreg._solvers.stationarity import Stationarity
from jaxreg._solvers.watch import Watch


class Minimization(Module):
    loss: UserLoss
    params: PyTree
    data: PyTree
    penalty: Penalty
    key: Any
    state: PyTree
    solver: Solver
    tol: Any
    max_steps: Any
    watch: Watch
    is_traced: bool = static()  # if so, the solution needs its derivatives
    is_audited: bool = static()

    @property
    def is_first_order(self) -> bool:
        return isinstance(self.solver, FirstOrderSteps)

    def problem(self) -> PackedProblem:
        penalty = by_differences(self.penalty) if self.is_first_order else self.penalty
        return PackedProblem.of(self.loss, self.params, self.data, penalty, self.key, self.state)

    def measure(self, problem: PackedProblem) -> Measure:
        """The convergence test that suits the problem, with its rule for derivatives."""
        if self.key is not None:
            return Measure(problem)
        if self.is_first_order:
            return LargeSaddle(problem, flat(self.params))
        if problem.composite.splits:
            return Saddle(problem, flat(self.params))
        return (Audited if self.is_audited else Stationarity)(problem, flat(self.params))


def read_task(
    loss: LossFunction,
    params: PyTree,
    data: PyTree,
    penalty: Penalty | None,
    solver: Solver | None,
    tol: Any,
    max_steps: Any,
    history: bool,
    has_aux: bool,
    key: Any,
    state: PyTree,
    monitor: Callable[..., Any] | None,
    patience: Any,
) -> tuple[Boundary, Minimization]:
    """Check the arguments of `minimize`, and give them one precision."""
    problem = Problem(loss, None, penalty)
    boundary, params, data = enter(params, data)
    require_finite("params", params)
    require_finite("data", data)
    if solver is None:
        is_split = needs_splitting(problem.penalty._terms, params)
        solver = PrimalDual() if is_split else ProximalGradient()
    solver = checked_solver(solver, problem.penalty)
    if type(solver) is PrimalDual:
        with boundary.computing():
            solver = solver.suited_to(boundary.cast(problem.penalty), params)
    if monitor is not None and not callable(monitor):
        raise TypeError(f"monitor must be a function monitor(params), not {monitor!r}")
    if patience is not None and monitor is None:
        raise ValueError("patience needs a monitor, such as the loss on held-out rows")
    max_steps, log_length = step_budget(solver, max_steps, history or monitor is not None)
    patience = None if patience is None else checked_count("patience", patience)
    watch = Watch(log_length, None if monitor is None else as_pytree(monitor), patience)
    defaults = (FirstOrderSteps.tol,) * 2 if isinstance(solver, FirstOrderSteps) else (1e-8, 1e-5)
    tol = boundary.tolerance(0 if tol is None and key is not None else tol, *defaults)
    # Nothing passes tol=0, so the caller's own program need not hold the audit.
    is_audited = not boundary.traced or checks.is_traced(tol) or bool(np.asarray(tol) > 0)
    state = jax.tree.map(
        lambda v: np.asarray(v) if isinstance(v, int | float | complex) else v, state
    )
    model = UserLoss(problem.loss, bool(has_aux))
    numbers = model, params, data, problem.penalty, as_key(key), state, solver, tol, max_steps
    with boundary.computing():
        return boundary, boundary.cast(Minimization(*numbers, watch, boundary.traced, is_audited))


@jax.jit
def solve(task: Minimization, earlier: tuple[Any, ...] | None) -> Solution:
    """Solve from ``task.params``, or go on from the leaves of an ``earlier`` `Progress`."""
    return solve_from(task, lambda problem: first_progress(task, problem, earlier))[0]


def solve_from(
    task: Minimization, start: Callable[[PackedProblem], Progress]
) -> tuple[Solution, Progress]:
    problem = task.problem()
    measure = task.measure(problem)

    def descend() -> Outcome:
        limits = task.tol, task.max_steps
        return run(task.solver, measure, start(problem), *limits, task.watch, task.is_audited)

    outcome = frozen(descend) if task.is_traced else descend()
    point, problem = outcome.point, problem.drawn(outcome.progress.steps, outcome.state)
    if task.is_traced:
        solved = is_solution(outcome.status, outcome.residual)
        live = problem.at(measure._replace(problem=problem).minimizer(point, solved, task.tol))
        point = point._replace(
            x=with_derivative(point.x, live.x),
            value=with_derivative(point.value, live.value),
            gradient=with_derivative(point.gradient, live.gradient),
        )
    aux = problem.evaluate(point.x)[1][0] if task.loss.has_aux else None
    return solution_of(task, problem, outcome._replace(point=point), aux), outcome.progress


def first_progress(
    task: Minimization, problem: PackedProblem, earlier: tuple[Any, ...] | None
) -> Progress:
    fresh = set_out(task.solver, problem, flat(task.params), task.watch)
    if earlier is None:
        return fresh
    leaves, structure = jax.tree.flatten(fresh)
    if list(map(jnp.shape, earlier)) != list(map(jnp.shape, leaves)):
        raise ValueError(
            "resume does not fit this call; pass the params, solver, state and patience of that run"
        )
    resumed: Progress = jax.tree.unflatten(
        structure, [old.astype(like.dtype) for old, like in zip(earlier, leaves, strict=True)]
    )
    return resumed


def solution_of(
    task: Minimization, problem: PackedProblem, outcome: Outcome, aux: PyTree
) -> Solution:
    point = outcome.point
    return Solution(
        status=outcome.status,
        residual=outcome.residual,
        params=problem.layout.unpack(point.x),
        value=problem.objective(point),
        steps=outcome.progress.steps,
        multiplier=multiplier(problem.composite, point.x, point.gradient),
        history=outcome.history,
        aux=aux,
        state=outcome.state,
        _progress=tuple(jax.tree.leaves(outcome.progress)),
        _solver=type(task.solver).__name__,
    )
