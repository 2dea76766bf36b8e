"""Linear models by the solvers of `minimize`, stopped by the linear models' certificate."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._core.arrays import lead
from jaxreg._linear.assessment import Assessment, assess
from jaxreg._linear.driver import Cells, cells_at
from jaxreg._linear.lanes import Lane, Model, safe
from jaxreg._penalties.composite import Composite
from jaxreg._solvers.loop import History, run
from jaxreg._solvers.problem import Point, Problem, Solver


@dataclasses.dataclass(frozen=True)
class _LaneProblem:
    """A lane over one array: the coefficients, with the intercept as one more row."""

    model: Model
    lane: Lane

    def split(self, x: Array) -> tuple[Array, Array]:
        """w, and the intercept of the model's design. The solver's is that of centred columns."""
        w, lane = x[:-1], self.lane
        mean = self.model.design.tdot(lane.weights) / lane.scale
        return w, self.model.fit_intercept * (x[-1] - mean @ w)

    def loss(self, x: Array, rows: Array | None) -> Array:
        model, lane, (w, intercept) = self.model, self.lane, self.split(x)
        if rows is None:
            return lane.loss(model, lane.predictor(model.design, w, intercept))
        z = model.design.rows_dot(rows, w / lead(lane.scale, w)) + intercept + lane.offset[rows]
        weights = lead(lane.weights[rows] * len(lane.weights) / len(rows), z)
        return jnp.sum(
            weights * model.loss._rows(lane.y[rows], jnp.where(weights == 0, safe(z), z))
        )

    def assess(self, x: Array) -> Assessment:
        w, intercept = self.split(x)
        z = self.lane.predictor(self.model.design, w, intercept)
        damping = jnp.asarray(1e-6, x.dtype)
        return assess(self.model, self.lane, self.lane.penalty, w, intercept, z, damping)

    def calibrate(self, point: Point) -> Array:
        return jnp.zeros_like(point.x)

    def residual(self, point: Point, calibration: Array) -> Array:
        return self.assess(point.x).residual


@dataclasses.dataclass(frozen=True)
class _SparingLastRow:
    """A penalty that leaves the last row of its argument alone."""

    penalty: Composite

    def value(self, x: Array) -> Array:
        return self.penalty.value(x[:-1])

    def smooth_value(self, x: Array) -> Array:
        return self.penalty.smooth_value(x[:-1])

    def prox(self, x: Array, steps: Array) -> Array:
        return x.at[:-1].set(self.penalty.prox(x[:-1], steps))

    def project(self, x: Array) -> Array:
        return x.at[:-1].set(self.penalty.project(x[:-1]))


@functools.partial(jax.jit, static_argnames=("is_smooth", "log_length"))
def solve_first_order(
    model: Model,
    lanes: Lane,
    solver: Solver,
    tol: Array,
    max_steps: Array,
    is_smooth: bool,
    log_length: int,
) -> tuple[Cells, History | None]:
    """Solve each lane with ``solver``, from w = 0."""

    def one(lane: Lane) -> tuple[Cells, History | None]:
        task = _LaneProblem(model, lane)
        problem = Problem(task.loss, _SparingLastRow(lane.penalty), lambda: len(lane.y), is_smooth)
        start = jnp.concatenate([jnp.zeros_like(lane.norms), lane.start[None]])
        outcome = run(solver, problem, task, start, tol, max_steps, log_length)
        point = task.assess(outcome.point.x)._replace(residual=outcome.residual)
        return cells_at(lane, lane.penalty, point, outcome.status, outcome.steps), outcome.history

    solved: tuple[Cells, History | None] = jax.lax.map(one, lanes)
    return solved
