"""Gradient descent, proximal gradient and projected gradient: one method, three names."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreg._core import checks
from jaxreg._core.arrays import apply_if, divide, epsilon, repeat_while, select
from jaxreg._core.module import static
from jaxreg._penalties.penalty import Penalty
from jaxreg._solvers.anderson import Recent
from jaxreg._solvers.problem import Point, Problem, Solver, checked_step_size, step_size_at

_MAX_BACKTRACKS = 100


class _Memory(NamedTuple):
    previous: Array
    momentum: Array
    step: Array
    recent: Recent | None
    ceiling: Array  # the objective at the start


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

    def __post_init__(self) -> None:
        checks.count("anderson", self.anderson, 0)
        if self.step_size is not None:
            object.__setattr__(self, "step_size", checked_step_size(self.step_size))

    def _init(self, problem: Problem, point: Point) -> _Memory:
        # The step that would take a linear loss to 0 has the right units; backtracking mends it.
        guess = divide(jnp.abs(point.value), jnp.sum(point.gradient**2))
        step = jnp.where((guess > 0) & (guess < jnp.inf), guess, 1)
        blends = self.accelerate and self.anderson > 1 and self.step_size is None
        recent = Recent.of(problem, point, step, self.anderson) if blends else None
        return _Memory(point.x, jnp.ones_like(step), step, recent, problem.objective(point))

    def _step(
        self, problem: Problem, point: Point, memory: _Memory, count: Array
    ) -> tuple[Point, _Memory]:
        if memory.recent is None:
            return self._plain_step(problem, point, memory, count)
        x, gradient = memory.recent.blend()
        origin = Point(x, point.value, gradient)  # its value is not known, and not read
        new = _descend(problem, origin, memory.step)
        is_good = _falls(problem, point, new, memory.step * jnp.sum(memory.recent.mapping[-1] ** 2))
        step = _next_step(memory.step, _load(new, origin, memory.step))
        new, after = apply_if(
            ~is_good,
            lambda _: self._plain_step(problem, point, memory, count),
            (new, memory._replace(previous=point.x, step=step)),
        )
        return new, after._replace(recent=memory.recent.add(Recent.of(problem, new, after.step)))

    def _plain_step(
        self, problem: Problem, point: Point, memory: _Memory, count: Array
    ) -> tuple[Point, _Memory]:
        origin, momentum = point, memory.momentum
        if self.accelerate:
            momentum = (1 + jnp.sqrt(1 + 4 * momentum**2)) / 2
            lead = (memory.momentum - 1) / momentum
            ahead = problem.at(point.x + lead * (point.x - memory.previous))
            origin = select(_is_finite(ahead), ahead, point)  # momentum may leave the domain
        if self.step_size is None:
            new, step = _backtrack(problem, origin, memory.step, memory.ceiling)
        else:
            step = step_size_at(self.step_size, count, point.x)
            new = _descend(problem, origin, step)
        uphill = jnp.sum((origin.x - new.x) * (new.x - point.x)) > 0
        if self.accelerate and self.step_size is None:
            # Momentum may climb, but never above the start.
            overshot = (memory.momentum > 1) & ~(problem.objective(new) <= memory.ceiling)
            new, uphill = select(overshot, point, new), uphill | overshot
        momentum = jnp.where(uphill, 1, momentum)
        return new, memory._replace(previous=point.x, momentum=momentum, step=step)


class GradientDescent(ProximalGradient):
    """w ← w − η∇J, for a smooth penalty. Arguments are those of `ProximalGradient`.

    >>> loss = lambda w, target: jnp.sum((w - target) ** 2) / 2
    >>> solver = jr.GradientDescent(step_size=0.5)
    >>> jr.minimize(loss, np.zeros(1), np.array([3.0]), penalty=jr.l2(), solver=solver).params
    array([1.5])
    """

    accelerate: bool = static(default=False)
    _takes_prox = False


class ProjectedGradient(ProximalGradient):
    """w ← project(w − η∇loss): `ProximalGradient`, where the penalty holds a constraint.

    >>> loss = lambda w, target: jnp.sum((w - target) ** 2) / 2
    >>> ball, solver = jr.l2_ball(radius=1), jr.ProjectedGradient()
    >>> solution = jr.minimize(loss, np.zeros(2), np.array([3.0, 4.0]), penalty=ball, solver=solver)
    >>> print(solution.params, solution.multiplier.round(6))
    [0.6 0.8] 4.0
    """

    def _check(self, penalty: Penalty) -> None:
        if penalty._terms and not any(term.atom.is_constraint for term in penalty._terms):
            raise ValueError(
                "ProjectedGradient needs a constraint, such as jr.l2_ball(radius=1); for a "
                "penalty use solver=jr.ProximalGradient()"
            )


def _is_finite(point: Point) -> Array:
    return jnp.isfinite(point.value) & jnp.all(jnp.isfinite(point.gradient))


def _descend(problem: Problem, origin: Point, step: Array) -> Point:
    return problem.at(problem.prox(origin.x - step * origin.gradient, step))


def _falls(problem: Problem, old: Point, new: Point, least: Array) -> Array:
    """Whether the objective fell by ``least``, as far as rounding can tell."""
    before = problem.objective(old)
    rounding = 4 * epsilon(before) * (jnp.abs(old.value) + jnp.abs(before))
    return _is_finite(new) & (problem.objective(new) <= before - least + rounding)


def _load(new: Point, origin: Point, step: Array, ceiling: Array | None = None) -> Array:
    """The step times the curvature that it met. Up to 1, the quadratic model bounds the loss.

    Without a ``ceiling``, the objective at the start, it reads only the gradients.
    """
    move = new.x - origin.x
    bend = turn = jnp.sum((new.gradient - origin.gradient) * move)
    if ceiling is not None:
        bend = 2 * (new.value - origin.value - jnp.sum(origin.gradient * move))
        # Near the optimum the values differ only by rounding, but the gradients still tell.
        eps, size = epsilon(move), jnp.abs(origin.value)
        blurred = jnp.abs(bend) <= eps**0.5 * size
        nearby = jnp.where(blurred, turn, jnp.minimum(bend, 2 * turn))
        # A long move may cross a hill, which the gradients at its two ends do not show.
        is_long = jnp.sum(move**2) > eps * jnp.sum(origin.x**2)
        bend = jnp.where(is_long & (bend > 16 * eps * (size + jnp.abs(ceiling))), bend, nearby)
    return jnp.where(_is_finite(new), step * divide(bend, jnp.sum(move**2)), jnp.inf)


def _next_step(step: Array, load: Array) -> Array:
    shorter = jnp.where(jnp.isfinite(load), jnp.clip(0.9 / load, 0.1, 0.7), 0.01)
    longer = jnp.where(load < 0.1, 2, 1.1).astype(step.dtype)
    following = step * jnp.where(load <= 1, longer, shorter)
    return jnp.minimum(following, jnp.finfo(step.dtype).max ** 0.75)


def _backtrack(problem: Problem, origin: Point, step: Array, ceiling: Array) -> tuple[Point, Array]:
    """Step so that the quadratic model bounds the loss; also return the next step to try."""

    def attempt(state: tuple[Point, Array, Array]) -> tuple[Point, Array, Array]:
        new = _descend(problem, origin, state[1])
        load = _load(new, origin, state[1], ceiling)
        return new, _next_step(state[1], load), load <= 1

    start = (origin, step, jnp.array(False))
    (new, step, found), _ = repeat_while(lambda state: ~state[2], attempt, start, _MAX_BACKTRACKS)
    return select(found | ~_is_finite(new), new, origin), step
