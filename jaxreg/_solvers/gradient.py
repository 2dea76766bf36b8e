"""Gradient descent, proximal gradient and projected gradient: one method, three names.

Beck and Teboulle (2009), "A fast iterative shrinkage-thresholding algorithm for linear inverse
problems"; O'Donoghue and Candès (2015), "Adaptive restart for accelerated gradient schemes".
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreg._core import checks
from jaxreg._core.arrays import divide, epsilon, repeat_while, select, sums
from jaxreg._core.module import static
from jaxreg._penalties.penalty import Penalty
from jaxreg._solvers import anderson
from jaxreg._solvers.problem import Point, Problem
from jaxreg._solvers.solver import Solver, checked_step_size, step_size_at

_MAX_TRIALS = 100
_BLEND, _LEAD, _DESCEND, _DONE = range(4)  # the phases of a step


class _GradientState(NamedTuple):
    taken: Array  # steps
    previous: Array
    momentum: Array
    step: Array
    records: Array | None  # of the last few points, in a ring
    ceiling: Array  # the objective at the start
    evaluation: tuple[Array, Array]


class _Backtracking(NamedTuple):
    phase: Array
    origin: Point  # from which the step is taken
    new: Point
    objective: Array  # at ``new``
    step: Array


class ProximalGradient(Solver):
    """w ← prox(w − η∇loss, η): ISTA, or FISTA with adaptive restarts when ``accelerate``.

    ``step_size`` is η: a number, a schedule such as optax's, or None to find it by backtracking.
    Where η is found so, ``accelerate`` first tries a step from a blend of the last ``anderson``
    points, and keeps it if it gains as much as a plain step could. That takes a fraction of
    FISTA's gradients, and memory for three arrays per point. ``anderson=0`` is plain FISTA.

    >>> loss = lambda w, target: jnp.sum((w - target) ** 2) / 2
    >>> solver = jr.ProximalGradient()
    >>> jr.minimize(loss, np.zeros(2), np.array([3.0, 0.5]), penalty=jr.l1(), solver=solver).params
    array([2., 0.])
    """

    step_size: Any = None
    accelerate: bool = static(default=True)
    anderson: int = static(default=10)
    packs_params = True

    def __post_init__(self) -> None:
        checks.count("anderson", self.anderson, 0)
        if self.step_size is not None:
            object.__setattr__(self, "step_size", checked_step_size(self.step_size))

    def init(self, problem: Problem, params: Array) -> _GradientState:
        """The first step fills it in, so that the loss and the prox are not compiled here too."""
        one, records = jnp.ones((), params.dtype), None
        if self.accelerate and self.anderson > 1 and self.step_size is None:
            records = jnp.zeros((self.anderson, 3, *params.shape), params.dtype)
        return _GradientState(jnp.int32(0), params, one, one, records, one, (one, params))

    def step(
        self, problem: Problem, params: Array, state: _GradientState
    ) -> tuple[Array, _GradientState]:
        point = Point(params, *problem.value_and_grad(params))
        before = point.value + problem.penalty_value(params)
        state = _updated(problem, point, before, state)
        momentum = (
            (1 + jnp.sqrt(1 + 4 * state.momentum**2)) / 2 if self.accelerate else state.momentum
        )
        ahead = params + (state.momentum - 1) / momentum * (params - state.previous)
        end, is_blend = self._search(problem, point, before, ahead, state)
        new, restarts = end.new, jnp.sum((end.origin.x - end.new.x) * (end.new.x - params)) > 0
        if self.step_size is None:
            # Momentum may climb, but never above the start.
            overshot = ~is_blend & (state.momentum > 1) & ~(end.objective <= state.ceiling)
            is_lost = (end.phase != _DONE) & jnp.isfinite(new.x).all()  # it ran out of trials
            new, restarts = select(overshot | is_lost, point, new), restarts | overshot
        momentum = jnp.where(is_blend, state.momentum, jnp.where(restarts, 1, momentum))
        evaluation = new.value, new.gradient
        return new.x, _GradientState(
            state.taken + 1, params, momentum, end.step, state.records, state.ceiling, evaluation
        )

    def last_evaluation(self, state: _GradientState) -> tuple[Array, Array]:
        return state.evaluation

    def _search(
        self, problem: Problem, point: Point, before: Array, ahead: Array, state: _GradientState
    ) -> tuple[_Backtracking, Array]:
        """Try the blend; else evaluate ``ahead``, and step from there. Also say if the blend held.

        One loop runs all the phases, so that the loss and the prox are compiled once.
        """
        phase, origin, step = _LEAD if self.accelerate else _DESCEND, point, state.step
        enough = -jnp.inf * jnp.ones_like(before)
        if state.records is not None:
            x, gradient = anderson.blend(state.records, state.taken)
            phase, origin = _BLEND, Point(x, point.value, gradient)  # its value is not read
            rounding = 4 * epsilon(before) * (jnp.abs(point.value) + jnp.abs(before))
            enough = (
                before
                - step * jnp.sum(state.records[state.taken % self.anderson, 2] ** 2)
                + rounding
            )
        if self.step_size is not None:
            step = step_size_at(self.step_size, state.taken, point.x)

        def attempt(s: _Backtracking) -> _Backtracking:
            is_blend, is_lead = s.phase == _BLEND, s.phase == _LEAD
            x = jnp.where(
                is_lead, ahead, problem.prox(s.origin.x - s.step * s.origin.gradient, s.step)
            )
            new = Point(x, *problem.value_and_grad(x))
            objective, is_finite = new.value + problem.penalty_value(x), _is_finite(new)
            holds, step = ~is_lead, s.step
            if self.step_size is None:
                load = s.step * _curvature(new, s.origin, state.ceiling, is_blend)
                load = jnp.where(is_finite, load, jnp.inf)
                holds &= jnp.where(is_blend, is_finite & (objective <= enough), load <= 1)
                step = jnp.where(is_lead | (is_blend & ~holds), step, _next_step(step, load))
            # Momentum may leave the domain.
            origin = select(is_lead, select(is_finite, new, point), s.origin)
            phase = jnp.where(holds, _DONE, jnp.minimum(s.phase + 1, _DESCEND))
            return _Backtracking(phase, origin, new, objective, step)

        start = _Backtracking(jnp.int32(phase), origin, point, before, step)
        end, trials = repeat_while(lambda s: s.phase != _DONE, attempt, start, _MAX_TRIALS)
        return end, (trials == 1) & (phase == _BLEND)


class GradientDescent(ProximalGradient):
    """w ← w − η∇J, for a smooth penalty. Arguments are those of `ProximalGradient`.

    >>> loss = lambda w, target: jnp.sum((w - target) ** 2) / 2
    >>> solver = jr.GradientDescent(step_size=0.5)
    >>> jr.minimize(loss, np.zeros(1), np.array([3.0]), penalty=jr.l2(), solver=solver).params
    array([1.5])
    """

    accelerate: bool = static(default=False)
    uses_prox = False


class ProjectedGradient(ProximalGradient):
    """w ← project(w − η∇loss): `ProximalGradient`, where the penalty holds a constraint.

    >>> loss = lambda w, target: jnp.sum((w - target) ** 2) / 2
    >>> ball, solver = jr.l2_ball(radius=1), jr.ProjectedGradient()
    >>> solution = jr.minimize(loss, np.zeros(2), np.array([3.0, 4.0]), penalty=ball, solver=solver)
    >>> print(solution.params, solution.multiplier.round(6))
    [0.6 0.8] 4.0
    """

    def check_penalty(self, penalty: Penalty) -> None:
        if penalty._terms and not any(term.atom.is_constraint for term in penalty._terms):
            raise ValueError(
                "ProjectedGradient needs a constraint, such as jr.l2_ball(radius=1); for a "
                "penalty use solver=jr.ProximalGradient()"
            )


def _updated(
    problem: Problem, point: Point, objective: Array, state: _GradientState
) -> _GradientState:
    """``state``, once it has seen the point from which a step sets out."""
    is_first = state.taken == 0
    # The step that would take a linear loss to 0 has the right units; backtracking mends it.
    guess = divide(jnp.abs(point.value), jnp.sum(point.gradient**2))
    step = jnp.where(is_first & (guess > 0) & (guess < jnp.inf), guess, state.step)
    if (records := state.records) is not None:
        latest = anderson.record(problem, point.x, point.gradient, step)
        records = lax.dynamic_update_index_in_dim(records, latest, state.taken % len(records), 0)
    ceiling = jnp.where(is_first, objective, state.ceiling)
    return state._replace(step=step, records=records, ceiling=ceiling)


def _is_finite(point: Point) -> Array:
    return jnp.isfinite(point.value + jnp.sum(0 * point.gradient))


def _curvature(new: Point, origin: Point, ceiling: Array, by_gradients: Array) -> Array:
    """The curvature that a move met. For steps up to its inverse, the quadratic model holds.

    ``ceiling`` is the objective at the start.
    """
    move = new.x - origin.x
    turn, slope, length, extent = sums(
        (new.gradient - origin.gradient) * move, origin.gradient * move, move**2, origin.x**2
    )
    second_order = 2 * (new.value - origin.value - slope)
    # Near the optimum the values differ only by rounding, but the gradients still tell.
    eps, size = epsilon(move), jnp.abs(origin.value)
    nearby = jnp.where(
        jnp.abs(second_order) <= eps**0.5 * size, turn, jnp.minimum(second_order, 2 * turn)
    )
    # A long move may cross a hill, which the gradients at its two ends do not show.
    is_hill = (length > eps * extent) & (second_order > 16 * eps * (size + jnp.abs(ceiling)))
    curvature: Array = divide(
        jnp.where(by_gradients, turn, jnp.where(is_hill, second_order, nearby)), length
    )
    return curvature


def _next_step(step: Array, load: Array) -> Array:
    shorter = jnp.where(jnp.isfinite(load), jnp.clip(0.9 / load, 0.1, 0.7), 0.01)
    longer = jnp.where(load < 0.1, 2, 1.1).astype(step.dtype)
    following = step * jnp.where(load <= 1, longer, shorter)
    return jnp.minimum(following, jnp.finfo(step.dtype).max ** 0.75)
