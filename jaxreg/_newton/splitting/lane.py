"""A lane as a problem for `PrimalDual`, solved at one λ after another.

The parameters are the scaled coefficients, with the intercept as one more row. A loss with a kink
is a linear function plus Σ weight·|z − knot|, and that sum is one more piece to split off.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._backend import Cells
from jaxreg._core.arrays import Layout, divide, lead, select
from jaxreg._core.status import Status
from jaxreg._newton.lane_problem import _LaneLoss, _SparingLastRow
from jaxreg._newton.lanes import Lane, Model
from jaxreg._newton.splitting.proof import verdict
from jaxreg._penalties.composite import Composite, Piece, resolve
from jaxreg._penalties.elementwise import l1
from jaxreg._solvers.implicit import frozen, is_solution, with_derivative
from jaxreg._solvers.loop import Outcome, run, set_out
from jaxreg._solvers.problem import Model as Loss
from jaxreg._solvers.problem import PackedProblem, Point
from jaxreg._solvers.splitting.certificate import Saddle
from jaxreg._solvers.splitting.primal_dual import PrimalDual
from jaxreg._solvers.watch import History, Watch


class Warm(NamedTuple):
    """What one λ hands to the next."""

    x: Array
    memory: Any  # the solver's state


class Solved(NamedTuple):
    cells: Cells
    warm: Warm
    history: History | None
    gradient: Array  # of the smooth part
    loss: Array
    cost: Array  # of the penalty, at the pieces' own points, where its zeros are exact


class _KinkedLoss(_LaneLoss):
    """Its call gives the linear part alone."""

    @property
    def _form(self) -> Any:
        return self.model.loss._pieces(self.lane.y)

    def __call__(self, x: Array, rows: Array | None) -> Array:
        _, lower, upper, _ = self._form
        return self.lane.mean((upper + lower) / 2 * self._beyond_knots(x))

    def _beyond_knots(self, x: Array) -> Array:
        z = self.lane.predictor(self.model.design, *self.split(x))
        beyond: Array = z - self._form.knot
        return jnp.where(lead(self.lane.weights, z) == 0, 0, beyond)

    def kink(self) -> Piece:
        lane, (_, lower, upper, _) = self.lane, self._form
        weights = lead(lane.weights, lane.offset) * (upper - lower) / 2 + 0 * lane.offset
        unit = jax.tree.map(lambda leaf: jnp.asarray(leaf, weights.dtype), l1()._terms)
        penalty = resolve(unit, weights)
        penalty = penalty._replace(separable=penalty.separable._replace(l1=weights))
        # A kink has no curvature, so take that of a parabola like it.
        squares = jnp.concatenate([lane.norms**2, jnp.ones_like(lane.start)[None]])
        return Piece(penalty, self._beyond_knots, True, curvature=divide(squares, lane.start_size))


class _Pieces(_SparingLastRow):
    """All of the objective that is not smooth."""

    kinked: _KinkedLoss | None

    def value(self, x: Array) -> Array:
        return super().value(x) + self.kink_value(x)

    def kink_value(self, x: Array) -> Array:
        if self.kinked is None:
            return jnp.zeros((), x.dtype)
        kink = self.kinked.kink()
        return kink.penalty.cost(kink.image(x))

    def pieces(self) -> tuple[Piece, ...]:
        def sparing(piece: Piece) -> Piece:
            put: Any = piece.put
            return piece._replace(
                image=lambda x: piece.image(x[:-1]),
                put=put and (lambda z, x: x.at[:-1].set(put(z, x[:-1]))),
            )

        kinks = (self.kinked.kink(),) if self.kinked else ()
        return *map(sparing, self.penalty.pieces()), *kinks


def _problem(model: Model, lane: Lane, penalty: Composite) -> PackedProblem:
    kinked = _KinkedLoss(model, lane) if model.is_kinked else None
    loss, layout = Loss(kinked or _LaneLoss(model, lane)), Layout.of(origin(lane))
    return PackedProblem(loss, None, None, _Pieces(penalty, kinked), layout)


def origin(lane: Lane, w: Array | None = None) -> Array:
    return jnp.concatenate([jnp.zeros_like(lane.norms) if w is None else w, lane.start[None]])


@jax.jit
def cold(model: Model, lane: Lane, lam: Array, w: Array | None = None) -> Warm:
    """The start of a path whose first λ is ``lam``: at ``w``, or at 0."""
    problem = _problem(model, lane, lane.penalty_at(lam))
    return Warm(*set_out(PrimalDual(), problem, origin(lane, w), Watch(0))[:2])


@functools.partial(jax.jit, static_argnames=("log_length", "is_traced"))
def solve_at(
    model: Model,
    lane: Lane,
    lam: Array,
    warm: Warm,
    tol: Array,
    max_steps: Array,
    log_length: int = 0,
    is_traced: bool = False,
) -> Solved:
    """Solve one lane. If it ``is_traced``, the cells have implicit derivatives."""
    penalty = lane.penalty_at(lam)
    problem = _problem(model, lane, penalty)
    measure, solver, watch = Saddle(problem, origin(lane)), PrimalDual(), Watch(log_length)

    def descend() -> Outcome:
        start = set_out(solver, problem, warm.x, watch, warm.memory)
        outcome = run(solver, measure, start, tol, max_steps, watch)
        status, residual = verdict(model, lane, penalty, outcome, tol)
        return outcome._replace(status=status, residual=residual)

    def numbers(point: Point) -> tuple[Array, Array, Array]:
        w, intercept = _LaneLoss(model, lane).split(point.x)
        penalties = problem.composite.penalty.cost(w) + problem.composite.kink_value(point.x)
        return w / lead(lane.scale, w), intercept + lane.level, point.value + penalties

    outcome = frozen(descend) if is_traced else descend()
    point, status, residual, end = outcome.point, outcome.status, outcome.residual, outcome.progress
    found = numbers(point)
    if is_traced:
        live = problem.at(measure.minimizer(point, is_solution(status, residual), tol))
        found = jax.tree.map(with_derivative, lax.stop_gradient(found), numbers(live))
    # One λ that fails must not spoil those after it.
    is_sound = (status != Status.DIVERGED) & (status != Status.INFEASIBLE)
    following = select(is_sound, Warm(end.x, end.memory), warm)
    cells = Cells(*found, residual, status, end.steps)
    loss = point.value + problem.composite.kink_value(point.x)
    pairs = zip(problem.composite.penalty.pieces(), end.memory.points, strict=False)
    cost = sum((piece.penalty.cost(z) for piece, z in pairs), jnp.zeros_like(loss))
    return Solved(cells, following, outcome.history, point.gradient, loss, cost)


@functools.partial(jax.jit, static_argnames="log_length")
def traced_paths(
    model: Model,
    lanes: Lane,
    lams: Array,
    w: Array | None,
    tol: Array,
    max_steps: Array,
    log_length: int = 0,
) -> tuple[Cells, History | None]:
    """One program, with implicit derivatives, whose results have the axes (λ, lane, ...)."""

    def path(pair: tuple[Lane, Array | None]) -> tuple[Cells, History | None]:
        lane, w = pair

        def at(warm: Warm, lam: Array) -> tuple[Warm, tuple[Cells, History | None]]:
            solved = solve_at(model, lane, lam, warm, tol, max_steps, log_length, True)
            return solved.warm, (solved.cells, solved.history)

        return lax.scan(at, frozen(lambda: cold(model, lane, lams[0], w)), lams)[1]

    paths: tuple[Cells, History | None] = jax.tree.map(
        lambda values: values.swapaxes(0, 1), lax.map(path, (lanes, w))
    )
    return paths


def solve_in_turn(
    model: Model,
    lanes: Lane,
    lams: np.ndarray,
    w: Array | None,
    tol: Any,
    max_steps: Any,
    log_length: int = 0,
    count: int | None = None,
    report: Callable[[], None] = lambda: None,
) -> tuple[Cells, History | None]:
    """`traced_paths` as a loop on the host, whose one program serves any number of λ and lanes.

    Lanes after the first ``count`` are padding. ``report`` is called after each solve.
    """
    paths, limits = [], (tol, np.int32(max_steps), log_length)
    for index in range(count or len(lanes.scale)):
        (lane, start), path = one_of((lanes, w), index), []
        warm = cold(model, lane, lams[0], start)
        for lam in lams:
            cells, warm, history, *_ = solve_at(model, lane, lam, warm, *limits)
            path.append(jax.device_get((cells, history)))
            report()
        paths.append(jax.tree.map(lambda *each: np.stack(each), *path))
    paths += paths[-1:] * (len(lanes.scale) - len(paths))
    stacked: tuple[Cells, History | None] = jax.tree.map(lambda *each: np.stack(each, 1), *paths)
    return stacked


def one_of(lanes: Any, index: int) -> Any:
    """A lane of a batch. It is cut on the host, where that compiles nothing."""
    return jax.device_put(jax.tree.map(lambda values: values[index], jax.device_get(lanes)))
