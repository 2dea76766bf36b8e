"""`objective` and `minimize`: any loss, over any pytree."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._core.arrays import flat
from jaxreg._core.module import Module, PyTree, as_pytree
from jaxreg._penalties.penalty import Penalty, as_penalty, restore
from jaxreg._solvers.audit import Audited
from jaxreg._solvers.batches import Stream, descend_on_batches, is_stream
from jaxreg._solvers.entry import LossFunction, Solution, enter
from jaxreg._solvers.problem import PackedProblem, UserLoss
from jaxreg._solvers.solve import read_task, solve
from jaxreg._solvers.solver import Solver
from jaxreg._solvers.splitting.primal_dual import PrimalDual
from jaxreg._solvers.watch import History, progress_bar

_BY_FIRST_ORDER = "minimize by first-order steps, which jr.PrimalDual(first_order=False) avoids,"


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
    has_aux: bool = False,
    key: Any = None,
    state: PyTree = None,
    monitor: Callable[..., Any] | None = None,
    patience: int | None = None,
    resume: Solution | None = None,
    progress: bool = False,
) -> Solution:
    """Minimize loss(params, data) + penalty(params), starting from ``params``.

    The call is pure, so it composes with ``jit``, ``vmap`` and derivatives of any order. Those
    are the exact solution's, and NaN where the solve or their own linear solve failed. For a
    nonconvex problem, ``converged`` certifies a stationary point.

    Args:
        loss: a pure, differentiable function that returns a scalar. It is compiled once per
            function object, so pass whatever changes through ``data``.
        params: a pytree of arrays, real or complex.
        data: a pytree of arrays, handed to ``loss``; they may be sharded. For `SGD` and `Optax` it
            may also be an iterator of such batches, or, to be read anew in each epoch, an iterable
            that is no list or tuple, or a function that returns an iterator.
        penalty: penalties and constraints, such as ``0.1 * jr.l1() + jr.nonnegative()``.
        solver: a `Solver`; by default `ProximalGradient`, or `PrimalDual` for a sum with no prox.
        tol: the residual to reach; by default 1e-8, or 1e-5 in float32, or 1e-2 for the first-order
            steps of `PrimalDual`. With 0 the solver spends its budget, and does not warn of that.
        max_steps: by default 10,000, or the solver's epochs.
        history: whether to record the objective, ‖params‖ and the residual at every step.
        has_aux: whether the loss returns ``(value, aux)``.
        key: a JAX key or an integer seed. The loss is called as ``loss(params, data, key)``, with
            a new key for each step and batch. A random loss cannot be certified, so the run goes
            on until its budget is spent.
        state: a pytree that the loss updates, such as batch statistics. The loss is called as
            ``loss(params, data, state)``, after the key if there is one, and returns
            ``(value, state)``; or with ``has_aux``, ``(value, (aux, state))``.
        monitor: a function ``monitor(params)``, or ``monitor(params, state)``, whose values at
            every step go into ``history.monitor``. It may return a pytree.
        patience: stop when the monitor, a scalar, has not fallen for this many steps. The result
            has the parameters and the state at which it was lowest.
        resume: an earlier result, to go on from where it stopped for ``max_steps`` more. Pass the
            other arguments again; ``params`` and ``state`` then give only the shapes.
        progress: whether to show a bar. There is none under a JAX transformation.

    >>> def loss(w, data):
    ...     X, y = data
    ...     return jnp.mean((X @ w - y) ** 2) / 2
    >>> data = 2 * np.eye(4), np.array([4.0, -2.0, 0.2, 0.0])
    >>> solution = jr.minimize(loss, np.zeros(4), data, penalty=0.5 * jr.l1())
    >>> print(solution.params.round(6), solution.converged)
    [ 1.5 -0.5  0.   0. ] True
    """
    stream = Stream(data) if is_stream(data) else None
    if resume is not None and not isinstance(resume, Solution):
        raise TypeError(f"resume must be a result of minimize, not a {type(resume).__name__}")
    state = resume.state if resume is not None and state is None else state
    if resume is not None and resume._solver == "PrimalDual" and solver is None:
        solver = PrimalDual(first_order=False)  # whatever the size would choose
    data = stream.first if stream else data
    options = has_aux, key, state, monitor, patience
    boundary, task = read_task(
        loss, params, data, penalty, solver, tol, max_steps, history, *options
    )
    shows_bar = progress and not boundary.traced
    with boundary.computing(), progress_bar(shows_bar, task.max_steps) as bar:
        task = task._replace(watch=task.watch._replace(bar=bar))
        earlier = None if resume is None else boundary.cast(_progress_of(resume, task.solver))
        solution: Solution = (
            descend_on_batches(task, stream, earlier) if stream else solve(task, earlier)
        )
        solution = solution._replace(params=restore(solution.params, params))
        if solution.history is not None and not boundary.traced:
            solution = solution._replace(history=_whole_history(solution, resume))
        what = _BY_FIRST_ORDER if task.is_first_order else "minimize"
        boundary.report(what, solution.status, solution.residual, task.tol)
        return boundary.export(solution)


def _progress_of(resume: Solution, solver: Solver) -> tuple[Any, ...]:
    if resume._progress is None:
        raise ValueError("resume needs a result of minimize itself; start from its params instead")
    if resume._solver != type(solver).__name__:
        raise ValueError(f"resume is a run of {resume._solver}, not of {type(solver).__name__}")
    return resume._progress


def _whole_history(solution: Solution, resume: Solution | None) -> History:
    """Without its padding, and after that of the run which it continues."""
    new: History = solution.history._first(solution.steps - (resume.steps if resume else 0))
    structure: Any = jax.tree.structure(new)
    if resume is None or structure != jax.tree.structure(resume.history):
        return new
    old = resume.history._first(resume.steps)
    whole: History = jax.tree.map(lambda a, b: np.concatenate([a[:-1], b]), old, new)
    return whole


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


@jax.jit
def _residual(loss: LossFunction, params: PyTree, data: PyTree, penalty: Penalty) -> Array:
    problem, x = PackedProblem.of(UserLoss(loss), params, data, penalty), flat(params)
    if problem.composite.splits:
        raise ValueError(
            "optimality_residual cannot judge a sum with no exact prox from params alone, since "
            "that takes its multipliers; jr.minimize gives the residual of its own solution"
        )
    measure, point = Audited(problem, x), problem.at(x)
    value, calibration = problem.objective(point), measure.calibrate(point)
    residual = measure.residual(point, calibration)
    residual = measure.audit(point, calibration, residual, jnp.ones_like(value))
    return jnp.where(jnp.isfinite(value), residual, abs(value))
