"""A lane as a problem of `minimize`, which lends it first-order solvers and derivatives."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._backend import Cells
from jaxreg._core.arrays import Layout, lead
from jaxreg._core.module import Module
from jaxreg._newton.assessment import Assessment, assess
from jaxreg._newton.driver import cells_at
from jaxreg._newton.lanes import Lane, Model
from jaxreg._newton.steps import Start
from jaxreg._penalties.bounded import multiplier
from jaxreg._penalties.composite import Composite
from jaxreg._solvers.implicit import as_minimizer, is_solution, with_derivative
from jaxreg._solvers.loop import Measure, run, set_out
from jaxreg._solvers.problem import Model as Loss
from jaxreg._solvers.problem import PackedProblem, Point
from jaxreg._solvers.solver import Solver
from jaxreg._solvers.watch import History, Watch


class _LaneLoss(Module):
    """A lane over one array: the coefficients, with the intercept as one more row."""

    model: Model
    lane: Lane

    def problem(self, x: Array, is_smooth: bool) -> "_LaneProblem":
        penalty = _SparingLastRow(self.lane.penalty)
        return _LaneProblem(Loss(self), None, None, penalty, Layout.of(x), is_smooth=is_smooth)

    def _mean_prediction(self, w: Array) -> Array:
        return self.model.design.tdot(self.lane.row_weights) / self.lane.scale @ w

    def split(self, x: Array) -> tuple[Array, Array]:
        """w, and the intercept of the model's design. The solver's is that of centred columns."""
        return x[:-1], self.model.fit_intercept * (x[-1] - self._mean_prediction(x[:-1]))

    def join(self, w: Array, intercept: Array) -> Array:
        return jnp.concatenate([w, (intercept + self._mean_prediction(w))[None]])

    def __call__(self, x: Array, rows: Array | None) -> Array:
        model, lane, (w, intercept) = self.model, self.lane, self.split(x)
        if rows is None:
            y, z, weights = lane.y, lane.predictor(model.design, w, intercept), lane.weights
        else:
            y, weights = lane.y[rows], lane.weights[rows] * len(lane.weights) / len(rows)
            z = model.design.rows_dot(rows, w / lead(lane.scale, w)) + intercept + lane.offset[rows]
        # A row of weight 0 has a derivative in its weight, but its overflow must reach nothing.
        size = jnp.abs(model.loss._rows(y, jax.lax.stop_gradient(z)))
        counts = (lead(weights, z) != 0) | (size < jnp.finfo(z.dtype).max ** 0.5)
        return jnp.sum(lead(weights, z) * model.loss._rows(y, jnp.where(counts, z, 0)))

    def assess(self, x: Array) -> Assessment:
        w, intercept = self.split(x)
        z = self.lane.predictor(self.model.design, w, intercept)
        damping = jnp.asarray(1e-6, x.dtype)
        return assess(self.model, self.lane, self.lane.penalty, w, intercept, z, damping)


class _LaneProblem(PackedProblem):
    """Its data are the indices of its rows, or None for all."""

    @property
    def task(self) -> Any:
        return self.loss.function

    @property
    def n_rows(self) -> int:
        return len(self.task.lane.y if self.data is None else self.data)

    def take(self, rows: Array) -> Any:
        return rows if self.data is None else self.data[rows]


class _Assessed(Measure):
    """The certificate of the Newton steps."""

    problem: _LaneProblem

    def residual(self, point: Point, calibration: Array) -> Array:
        residual: Array = self.problem.task.assess(point.x).residual
        return residual


class _SparingLastRow(Module):
    """A penalty that leaves the last row of its argument alone."""

    penalty: Composite

    def value(self, x: Array) -> Array:
        return self.penalty.value(x[:-1])

    def smooth_value(self, x: Array) -> Array:
        return self.penalty.smooth_value(x[:-1])

    def ridge_value(self, x: Array) -> Array:
        return self.penalty.ridge_value(x[:-1])

    def prox(self, x: Array, steps: Array) -> Array:
        return x.at[:-1].set(self.penalty.prox(x[:-1], steps[:-1] if steps.ndim else steps))

    def project(self, x: Array) -> Array:
        return x.at[:-1].set(self.penalty.project(x[:-1]))

    def safe_steps(self, steps: Array) -> Array:
        return steps.at[:-1].set(self.penalty.safe_steps(steps[:-1]))


@functools.partial(jax.jit, static_argnames=("is_smooth", "log_length"))
def solve_first_order(
    model: Model,
    lanes: Lane,
    w: Array | None,
    solver: Solver,
    tol: Array,
    max_steps: Array,
    is_smooth: bool,
    log_length: int,
) -> tuple[Cells, History | None]:
    """Solve each lane with ``solver``, from ``w`` or from 0."""

    def one(lane: Lane, w: Array | None) -> tuple[Cells, History | None]:
        task = _LaneLoss(model, lane)
        start = jnp.concatenate([jnp.zeros_like(lane.norms) if w is None else w, lane.start[None]])
        problem, watch = task.problem(start, is_smooth), Watch(log_length)
        progress = set_out(solver, problem, start, watch)
        outcome = run(solver, _Assessed(problem), progress, tol, max_steps, watch)
        point = task.assess(outcome.point.x)._replace(residual=outcome.residual)
        ending = outcome.status, outcome.progress.steps
        cells = cells_at(model, lane, lane.penalty, point, *ending, tol)
        return cells, outcome.history

    solved: tuple[Cells, History | None] = jax.lax.map(lambda pair: one(*pair), (lanes, w))
    return solved


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, 0, 0))
def start_at(model: Model, lane: Lane, coef: Array) -> Start:
    """A start at ``coef``, whose intercept keeps the mean prediction of the null model."""
    w = lane.penalty.project(coef * lead(lane.scale, coef))
    return Start(
        *_LaneLoss(model, lane).split(jnp.concatenate([w, lane.start[None]])), jnp.int32(0)
    )


def differentiable(model: Model, lanes: Lane, cells: Cells, tol: Array) -> Cells:
    """``cells``, the solutions of ``lanes``, with their implicit derivatives."""

    def one(lane: Lane, cells: Cells) -> Cells:
        task, scale = _LaneLoss(model, lane), lead(lane.scale, cells.coef)
        x = jax.lax.stop_gradient(task.join(cells.coef * scale, cells.level - lane.level))
        problem = task.problem(x, is_smooth=False)
        solved = is_solution(cells.status, cells.residual) & (not model.is_kinked)
        point = problem.at(as_minimizer(problem, x, solved, tol))
        w, intercept = task.split(point.x)
        live = cells._replace(
            coef=w / scale,
            level=intercept,
            # Rounding may have crossed a bound, so constraints are left out.
            value=point.value + lane.penalty.cost(w),
            multiplier=multiplier(lane.penalty, w, point.gradient[:-1]),
        )
        names = [
            n for n in ("coef", "level", "value", "multiplier") if getattr(cells, n) is not None
        ]
        return cells._replace(
            **{name: with_derivative(getattr(cells, name), getattr(live, name)) for name in names}
        )

    return jax.vmap(one)(lanes, cells)
