"""Cox models by the solvers of `minimize`, for what the native engine cannot serve.

That is a transformation, a solver or a penalty that it lacks, or an install with no core.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg import losses
from jaxreg._backend import Backend, Cells, Job, Paths, Task, grid_of, pieces
from jaxreg._core.arrays import apply_if, divide, epsilon, sqrt
from jaxreg._core.module import Module
from jaxreg._core.status import Status
from jaxreg._designs.centring import build_design
from jaxreg._designs.design import Design
from jaxreg._linear.assembly import as_returned
from jaxreg._newton.duality import Expansion, duality_gap
from jaxreg._newton.proof import judged
from jaxreg._penalties.atom import Block
from jaxreg._penalties.bounded import Bounded
from jaxreg._penalties.elementwise import Box, box, l1, l2
from jaxreg._penalties.penalty import Penalty
from jaxreg._solvers import solve as minimizing
from jaxreg._solvers.entry import Solution
from jaxreg._solvers.implicit import frozen
from jaxreg._solvers.solver import Solver
from jaxreg._solvers.splitting.lagrangian import Duals, Lagrangian
from jaxreg._solvers.watch import History
from jaxreg.losses._risk_sets import PartialLikelihood

_STEPS = 50  # of a first-order method, for each Newton step in the budget
_MOST_WATCHED = 128  # unpenalized coefficients, for a sign that they have no limit
_HUGE = 1e12  # a λ that leaves only what is not penalized


class _MeanLoss(Module):
    """Of the variables w = coef·scale."""

    likelihood: PartialLikelihood
    design: Design
    offset: Array
    weights: Array
    scale: Array

    def __call__(self, w: Array, data: None = None) -> Any:
        return self.likelihood.value(self.predictor(w), self.weights)

    def predictor(self, w: Array) -> Array:
        return self.design.dot(w / self.scale) + self.offset


@jax.jit
def _spreads(design: Design, weights: Array) -> Array:
    """Each column's standard deviation, or 1 where it is constant."""
    squares = design.squared_tdot(weights)
    variance = squares - design.tdot(weights) ** 2
    spreads: Array = jnp.where(variance > 16 * epsilon(squares) * squares, sqrt(variance), 1)
    return spreads


@jax.jit
def _runs_away(loss: _MeanLoss, w: Array, is_free: Array) -> Any:
    """Whether the loss has lost its curvature along some free direction.

    Its gradient then vanishes too, so a first-order method would take that for a minimum.
    """

    def is_flat(_: Array) -> Any:
        chosen = jax.lax.top_k(jnp.where(is_free, abs(w), -1), min(len(w), _MOST_WATCHED))[1]

        def hessian(at: Array) -> Any:
            along = jax.hessian(lambda move: loss(at.at[chosen].add(is_free[chosen] * move)))
            return along(jnp.zeros(len(chosen), w.dtype))

        here, first = jax.vmap(hessian)(jnp.stack([w, jnp.where(is_free, 0, w)]))
        units, eps = sqrt(divide(1, first.diagonal())), epsilon(w)
        excess = units[:, None] * (here - eps**0.5 * first) * units
        return jnp.linalg.eigvalsh(excess)[0] < -(eps**0.75)

    return apply_if(is_free.any(), is_flat, jnp.array(False))


@jax.jit
def _solve_and_prove(task: minimizing.Task, loss: _MeanLoss) -> Solution:
    """As `minimize`, but only the duality gap makes a fit converged."""
    found, progress = minimizing.solve_from(
        task, lambda p: minimizing.first_progress(task, p, None)
    )

    def gap() -> Array:
        return _gap(task, loss, found.params, task.solver.multipliers(progress.memory) or None)

    status, residual = judged(found.status, found.residual, frozen(gap), task.tol)
    return found._replace(status=status, residual=residual)


def _gap(task: minimizing.Task, loss: _MeanLoss, w: Array, multipliers: Duals | None) -> Array:
    """As a share of the objective above the loss's infimum."""
    problem, eps = task.problem()._replace(is_smooth=False), epsilon(w)
    penalty, lagrangian = problem.composite, Lagrangian.of(problem, w)
    _, gradient, hessian = lagrangian.expand(w)
    excess = loss.likelihood.deviance(loss.predictor(w), loss.weights) / 2
    objective = jnp.maximum(excess + penalty.cost(w) + penalty.smooth_value(w), eps)
    steps = lagrangian.primal_steps(w)
    convex = penalty._replace(separable=penalty.separable.tangent(w))
    gap, step = duality_gap(convex, Expansion(w, gradient, hessian, steps, objective), multipliers)
    gap += jnp.sum((eps * w) ** 2 / steps)  # the rounding of z
    # The step multiplies each row's share of a risk set by 1 + shift − its mean, which must be > 0.
    shift, is_used = loss.design.dot(step / loss.scale), loss.weights > 0
    spread = shift.max(where=is_used, initial=-jnp.inf) - shift.min(where=is_used, initial=jnp.inf)
    return jnp.where(spread < 1, jnp.minimum(gap / objective, 1), 1)


class _Model:
    def __init__(self, job: Job, solver: Solver | None = None) -> None:
        data = job.data
        if data.is_shared or data.streams(job.resources.memory):
            raise ValueError(
                "a Cox model needs all of X in the memory of one process; for a memory-mapped X, "
                "raise memory to its size"
            )
        atoms = [term.atom for penalty in job.penalties for term in penalty._terms]
        for atom in atoms if job.standardize else ():
            if isinstance(atom, Block) and atom.keeps_units:
                raise ValueError(f"a Cox model with {atom.name} needs standardize=False")
        assert isinstance(data.loss, losses.Cox)
        self._job, self._solver = job, solver
        design, self.centre = build_design(data, True)
        self._shared = data.loss._likelihood(data.y), design, jnp.asarray(data.offset)

    def problem(self, weights: Any, point: int) -> tuple[_MeanLoss, Penalty]:
        """The loss and the penalty, in variables as well scaled as the penalty allows."""
        job, penalty, resolved = self._job, self._job.penalties[point], self._job.resolved[point]
        weights, form = jnp.asarray(weights, job.data.boundary.dtype), resolved.separable
        scale = _spreads(self._shared[1], weights)
        if resolved.is_elementwise and resolved.is_convex and self._solver is None:
            ratio = 1 if job.standardize else 1 / scale
            penalty = l1(form.l1 * ratio) + l2(form.l2 * ratio**2) + box()
        elif not job.standardize:
            return _MeanLoss(*self._shared, weights, jnp.ones_like(scale)), penalty
        terms = tuple(term for term in penalty._terms if type(term.atom) is not Box)
        if len(terms) < len(penalty._terms):  # bounds are in the data's units
            fixed = jax.lax.stop_gradient(scale)
            bounds = (v * jnp.where(jnp.isinf(v), fixed, scale) for v in (form.lower, form.upper))
            penalty = Penalty(terms) + box(*bounds)
        return _MeanLoss(*self._shared, weights, scale), penalty

    def solve(
        self, loss: _MeanLoss, penalty: Penalty, point: int, lam: Any, start: Any, history: bool
    ) -> tuple[Cells, History | None]:
        job, form = self._job, self._job.resolved[point].separable
        if job.sweeps_bound:
            terms = (
                term._replace(atom=term.atom.times(lam)) if isinstance(term.atom, Bounded) else term
                for term in penalty._terms
            )
        else:
            terms = (term._replace(strength=lam * term.strength) for term in penalty._terms)
        steps = job.max_steps if self._solver else _STEPS * job.max_steps
        start = jax.lax.stop_gradient(start * loss.scale)
        problem = loss, start, None, Penalty(tuple(terms)), self._solver, job.tol, steps, history
        _, task = minimizing.read_task(*problem, False, None, None, None, None)
        found = _solve_and_prove(task, loss)
        w, form = jax.lax.stop_gradient((found.params, form.times(lam)))
        is_free = (form.sparse_slope(abs(w)) == 0) & (form.l2 == 0)
        is_free &= jnp.isinf(jnp.where(w > 0, form.upper, form.lower))
        is_lost = _runs_away(jax.lax.stop_gradient(loss), w, is_free)
        status = jnp.where(is_lost, Status.NO_MINIMIZER, found.status).astype(jnp.int32)
        ending = found.residual, status, found.steps, found.multiplier
        coef = found.params / loss.scale
        return Cells(coef, jnp.zeros((), coef.dtype), found.value, *ending), found.history

    @property
    def start(self) -> Any:
        job = self._job
        zeros = np.zeros(job.data.X.shape[1], job.data.boundary.dtype)
        return zeros if job.start is None else job.start


class CoxBackend(Backend):
    """``choose`` gives the backend of another job."""

    uses_xla = True

    def __init__(self, job: Job, choose: Callable[[Job], Backend]) -> None:
        super().__init__(job)
        with job.computing():
            self._model, self._choose = _Model(job), choose

    def tasks(self) -> list[Task]:
        return grid_of(pieces(range(len(self.job.splits)), 1), [range(1)])

    def scales(self, point: int) -> tuple[float, float]:
        """Those of least squares on the null model's residuals, which has the same gradient."""
        job, data, model = self.job, self.job.data, self._model
        loss, penalty = model.problem(data.weights, point)
        null, _ = model.solve(loss, penalty, point, _HUGE, model.start, False)
        slopes = np.asarray(_slopes(loss, null.coef * loss.scale))
        y = divide(-slopes, data.weights).astype(slopes.dtype)
        twin = dataclasses.replace(data, y=y, offset=np.zeros_like(y), loss=losses.Squared())
        backend = self._choose(
            dataclasses.replace(
                job, data=twin, splits=job.splits[:1], fit_intercept=True, score=None
            )
        )
        lam_max, stiff = backend.scales(point)
        return lam_max * (1 + 64 * epsilon(y)), stiff * float(data.weights @ y**2)

    def solve(self, task: Task, point: int, lams: np.ndarray) -> Iterator[Paths]:
        job, model = self.job, self._model
        for split in task.splits:
            problem = model.problem(job.splits[split].weights(job.data), point)
            start, path = model.start if job.starts is None else job.starts[point], []
            for lam in lams:
                cells, _ = model.solve(*problem, point, lam, job.data.boundary.cast(start), False)
                start = cells.coef if cells.status == Status.CONVERGED else start
                path.append(cells)
                job.workers.advance(1)
            cells = jax.tree.map(lambda *each: np.stack(each), *path)
            yield Paths(split, task.targets, cells, np.asarray(model.centre))


@jax.jit
def _slopes(loss: _MeanLoss, w: Array) -> Any:
    return jax.grad(loss.likelihood.value)(loss.predictor(w), loss.weights)


def solve_cox(job: Job, solver: Solver | None, history: bool) -> tuple[Cells, History | None]:
    """A lone fit, as it is returned. Under a transformation it has implicit derivatives."""
    model = _Model(job, solver)
    cells, log = model.solve(*model.problem(job.data.weights, 0), 0, 1.0, model.start, history)
    if not job.data.boundary.traced:
        cells, log = jax.tree.map(np.array, (cells, log))
        log = log and log._first(cells.steps)
    return as_returned(job.data, cells, None, job.resolved[0], 0), log


def cox_sweep(job: Job, point: int, lams: Array) -> tuple[Cells, Array]:
    """Every split's path as one program: cells, and the predictors of all the rows."""
    model = _Model(job)

    def path(weights: Array) -> Any:
        loss, penalty = model.problem(weights, point)

        def step(start: Array, lam: Array) -> tuple[Array, Any]:
            cells, _ = model.solve(loss, penalty, point, lam, start, False)
            start = jnp.where(cells.status == Status.CONVERGED, cells.coef, start)
            return start, (cells, loss.predictor(cells.coef * loss.scale))

        return jax.lax.scan(step, model.start, lams)[1]

    weights = jnp.stack([split.weights(job.data) for split in job.splits])
    solved: tuple[Cells, Array] = jax.lax.map(path, weights)
    return solved
