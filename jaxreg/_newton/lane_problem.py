"""A lane as a problem of `minimize`, which lends it solvers and derivatives.

The parameters are the scaled coefficients, with the intercept as one more row. For `PrimalDual`, a
loss with a kink is a linear function plus Σ weight·|z − knot|, and that sum is split off too.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._backend import Cells
from jaxreg._core.arrays import Layout, divide, lead
from jaxreg._core.module import Module
from jaxreg._newton.assessment import Assessment, assess
from jaxreg._newton.lanes import Lane, Model, at_lams
from jaxreg._newton.method import Control, Method, Solved, Stage
from jaxreg._newton.proof import cells_at
from jaxreg._penalties.bounded import multiplier
from jaxreg._penalties.composite import Composite, Piece, resolve
from jaxreg._penalties.elementwise import l1
from jaxreg._solvers.implicit import as_minimizer, is_solution, with_derivative
from jaxreg._solvers.loop import Measure, run, set_out
from jaxreg._solvers.problem import PackedProblem, Point, UserLoss
from jaxreg._solvers.splitting.saddle import as_saddle_point
from jaxreg._solvers.watch import Watch
from jaxreg.losses._base import Pieces


class LaneLoss(Module):
    model: Model
    lane: Lane

    def _mean_prediction(self, w: Array) -> Array:
        return self.model.design.tdot(self.lane.row_weights) / self.lane.scale @ w

    def split(self, x: Array) -> tuple[Array, Array]:
        """w, and the intercept of the model's design. The solver's is that of centred columns."""
        return x[:-1], self.model.fit_intercept * (x[-1] - self._mean_prediction(x[:-1]))

    def join(self, w: Array, intercept: Array) -> Array:
        return jnp.concatenate([w, (intercept + self._mean_prediction(w))[None]])

    def __call__(self, x: Array, rows: Array | None) -> Array:
        model = self.model
        lane = self.lane
        w, intercept = self.split(x)
        if rows is None:
            y = lane.y
            z = lane.predictor(model.design, w, intercept)
            weights = lane.weights
        elif model.loss._couples_rows:
            raise ValueError("the rows of a Cox model share risk sets, so it has no minibatches")
        else:
            y = lane.y[rows]
            z = model.design.rows_dot(rows, w / lead(lane.scale, w)) + intercept + lane.offset[rows]
            weights = lane.weights[rows] * len(lane.weights) / len(rows)
        # A row of weight 0 has a derivative in its weight, but its overflow must reach nothing.
        size = jnp.abs(model.loss._rows(y, jax.lax.stop_gradient(z)))
        counts = (lead(weights, z) != 0) | (size < jnp.finfo(z.dtype).max ** 0.5)
        return jnp.sum(lead(weights, z) * model.loss._rows(y, jnp.where(counts, z, 0)))

    def assess(self, x: Array, damping: float = 1e-6) -> Assessment:
        w, intercept = self.split(x)
        z = self.lane.predictor(self.model.design, w, intercept)
        return assess(self.model, self.lane, w, intercept, z, jnp.asarray(damping, x.dtype))


class _KinkedLoss(LaneLoss):
    """Its call gives the linear part alone. A tube's edges are two kinks, each of half the jump."""

    @property
    def _form(self) -> Pieces:
        pieces = self.model.loss._pieces(self.lane.y)
        assert pieces is not None
        return pieces

    def __call__(self, x: Array, rows: Array | None) -> Array:
        _, lower, upper, _, tube = self._form
        linear = (upper + lower) / 2 * self._beyond_knots(x)
        return self.lane.mean(linear if tube is None else linear - (upper - lower) / 2 * tube)

    def _beyond_knots(self, x: Array) -> Array:
        z = self.lane.predictor(self.model.design, *self.split(x))
        return jnp.where(lead(self.lane.weights, z) == 0, 0, jnp.subtract(z, self._form.knot))

    def _beyond_kinks(self, x: Array) -> Array:
        misses = self._beyond_knots(x)
        tube = self._form.tube
        return misses if tube is None else jnp.stack([misses - tube, misses + tube], axis=-1)

    def kink(self) -> Piece:
        lane = self.lane
        jump = self._form.upper - self._form.lower
        weights = lead(lane.weights, lane.offset) * jump / 2 + 0 * lane.offset
        if self._form.tube is not None:
            weights = jnp.stack([weights / 2] * 2, axis=-1)
        unit = jax.tree.map(lambda leaf: jnp.asarray(leaf, weights.dtype), l1()._terms)
        penalty = resolve(unit, weights)
        penalty = penalty._replace(separable=penalty.separable._replace(l1=weights))
        # A kink has no curvature, so take that of a parabola like it.
        squares = jnp.concatenate([lane.norms**2, jnp.ones_like(lane.start)[None]])
        return Piece(penalty, self._beyond_kinks, True, curvature=divide(squares, lane.start_size))


class _LanePenalty(Module):
    """All of the objective but the smooth loss. The penalty leaves the last row alone."""

    penalty: Composite
    kinked: _KinkedLoss | None

    def value(self, x: Array) -> Array:
        return self.penalty.value(x[:-1]) + self.kink_value(x)

    def kink_value(self, x: Array) -> Array:
        if self.kinked is None:
            return jnp.zeros((), x.dtype)
        kink = self.kinked.kink()
        return kink.penalty.cost(kink.image(x))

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

    def pieces(self) -> tuple[Piece, ...]:
        def sparing(piece: Piece) -> Piece:
            put = piece.put
            return piece._replace(
                image=lambda x: piece.image(x[:-1]),
                put=None if put is None else lambda z, x: x.at[:-1].set(put(z, x[:-1])),
            )

        kinks = (self.kinked.kink(),) if self.kinked else ()
        return *map(sparing, self.penalty.pieces()), *kinks


class LaneProblem(PackedProblem):
    """Its data are the indices of its rows, or None for all."""

    @classmethod
    def of_lane(
        cls, model: Model, lane: Lane, is_split: bool = False, is_smooth: bool = False
    ) -> "LaneProblem":
        kinked = _KinkedLoss(model, lane) if is_split and model.is_kinked else None
        return cls(
            loss=UserLoss(kinked or LaneLoss(model, lane)),
            data=None,
            penalty=None,
            composite=_LanePenalty(lane.penalty, kinked),
            layout=Layout.of(lane.origin()),
            is_smooth=is_smooth,
        )

    @property
    def lane_loss(self) -> LaneLoss:
        assert isinstance(self.loss.function, LaneLoss)
        return self.loss.function

    @property
    def n_rows(self) -> int:
        return len(self.lane_loss.lane.y if self.data is None else self.data)

    def take(self, rows: Array) -> Array:
        return rows if self.data is None else jnp.asarray(self.data)[rows]

    def cells(self, point: Point, ending: Cells) -> Cells:
        """``ending`` with the numbers at ``point``, in the data's units."""
        lane = self.lane_loss.lane
        w, intercept = self.lane_loss.split(point.x)
        # Rounding may have crossed a bound, so constraints are left out of the value.
        return ending._replace(
            coef=w / lead(lane.scale, w),
            level=intercept + lane.level,
            value=point.value + lane.penalty.cost(w) + self.composite.kink_value(point.x),
            multiplier=multiplier(lane.penalty, w, point.gradient[:-1]),
        )


class _Assessed(Measure):
    """The residual of the Newton steps."""

    problem: LaneProblem

    def residual(self, point: Point, calibration: Array) -> Array:
        return self.problem.lane_loss.assess(point.x).residual


class FirstOrder(Method):
    """The user's own choice of solver. Every λ starts from the same point."""

    def solve(self, warm: Array | None, stage: Stage) -> tuple[Array | None, Solved]:
        lanes = at_lams(self.lanes, stage.lam)
        return warm, Solved(_run_solver(self.model, lanes, self.control, warm))


@jax.jit
def _run_solver(model: Model, lanes: Lane, control: Control, coef: Array | None) -> Cells:
    def solve(lane: Lane, coef: Array | None) -> Cells:
        assert control.solver is not None
        problem = LaneProblem.of_lane(model, lane, is_smooth=control.is_smooth)
        watch = Watch(control.history_length)
        start = set_out(control.solver, problem, lane.origin(coef), watch)
        end = run(control.solver, _Assessed(problem), start, control.tol, control.max_steps, watch)
        point = problem.lane_loss.assess(end.point.x)._replace(residual=end.residual)
        cells = cells_at(model, lane, point, end.status, end.progress.steps, control.tol)
        return cells._replace(history=end.history)

    cells: Cells = jax.lax.map(lambda pair: solve(*pair), (lanes, coef))
    return cells


def differentiable(model: Model, lanes: Lane, solved: Solved, tol: Array) -> Cells:
    """The cells of ``lanes``, with their implicit derivatives."""

    def of_lane(lane: Lane, solved: Solved) -> Cells:
        cells, multipliers = solved
        problem = LaneProblem.of_lane(model, lane, is_split=multipliers is not None)
        w = cells.coef * lead(lane.scale, cells.coef)
        x = jax.lax.stop_gradient(problem.lane_loss.join(w, cells.level - lane.level))
        is_solved = is_solution(cells.status, cells.residual)
        if multipliers is None:
            x = as_minimizer(problem, x, is_solved & (not model.is_kinked), tol)
        else:
            x = as_saddle_point(problem, x, multipliers, is_solved)
        live = problem.cells(problem.at(x), cells)
        return cells._replace(
            coef=with_derivative(cells.coef, live.coef),
            level=with_derivative(cells.level, live.level),
            value=with_derivative(cells.value, live.value),
            multiplier=jax.tree.map(with_derivative, cells.multiplier, live.multiplier),
        )

    return jax.vmap(of_lane)(lanes, solved)
