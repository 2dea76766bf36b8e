"""The one loop that runs every solver, and its result."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._core.arrays import apply_if, epsilon, norm
from jaxreg._core.module import Module
from jaxreg._core.status import Status, status_of, unfinished
from jaxreg._solvers.problem import Point, Problem, Solver

Value = TypeVar("Value")


class History(Module):
    """The objective, ‖params‖ and the residual at the start (index 0) and after each step.

    Under a JAX transformation each has ``max_steps + 1`` entries, NaN after the last step.
    """

    objective: Any
    norm: Any
    residual: Any

    def _first(self, steps: Any) -> "History":
        return History(*(np.asarray(series)[: int(steps) + 1] for series in vars(self).values()))


class Measure(Protocol):
    """A convergence test, in a cheap part for every step and a costly one for now and then."""

    def calibrate(self, point: Point) -> Any: ...

    def residual(self, point: Point, calibration: Any) -> Array: ...


class Outcome(NamedTuple):
    point: Point
    residual: Array
    status: Array
    steps: Array
    history: History | None


class _State(NamedTuple):
    point: Point
    memory: Any
    residual: Array
    steps: Array
    log: Array


class _Stage(NamedTuple):
    state: _State
    calibration: Any
    until: Array  # the step count at which the next stage ends
    goal: Array  # or the residual
    verdict: Array  # the residual, after the audit


def run(
    solver: Solver,
    problem: Problem,
    measure: Measure,
    start: Array,
    tol: Array,
    max_steps: Array,
    log_length: int,
    audit: Callable[[Point, Any, Array, Array], Array] | None = None,
) -> Outcome:
    """Step until the residual is within ``tol``, a value is not finite, or the budget is spent.

    ``audit(point, calibration, residual, tol)`` may raise a residual that is about to pass.
    """
    # With tol=0 and no history only the last point needs judging, if the solver can do without.
    unwatched = (tol == 0) if solver._is_blind and not log_length else None

    def if_watched(function: Callable[[Value], Value], value: Value) -> Value:
        return function(value) if unwatched is None else apply_if(~unwatched, function, value)

    def judge(state: _State, calibration: Any) -> _State:
        point, log = state.point, state.log
        finite = jnp.isfinite(point.value) & jnp.isfinite(jnp.sum(point.x + point.gradient))
        residual = jnp.where(finite, measure.residual(point, calibration), jnp.nan)
        if log_length:
            entry = jnp.stack([problem.objective(point), norm(point.x), residual])
            log = log.at[state.steps].set(entry)
        return state._replace(residual=residual, log=log)

    def review(state: _State, calibration: Any) -> _Stage:
        state = judge(state, calibration)
        verdict = audit(state.point, calibration, state.residual, tol) if audit else state.residual
        # A point that the audit refutes needs a smaller residual before it is audited again.
        goal = jnp.where(
            verdict > state.residual,
            state.residual * jnp.minimum(jnp.sqrt(tol / verdict), 0.25),
            tol,
        )
        return _Stage(
            state, calibration, jnp.minimum(2 * state.steps + 4, max_steps), goal, verdict
        )

    def stage(last: _Stage) -> _Stage:
        # The calibration is renewed whenever the step count has doubled, and before stopping.
        def step(state: _State) -> _State:
            point, memory = solver._step(problem, state.point, state.memory, state.steps)
            if solver._is_blind:
                point = if_watched(lambda point: problem.at(point.x), point)
            new = state._replace(point=point, memory=memory, steps=state.steps + 1)
            return judge(new, last.calibration)

        state = lax.while_loop(
            lambda s: unfinished(s.residual, last.goal) & (s.steps < last.until), step, last.state
        )
        return review(state, if_watched(lambda _: measure.calibrate(state.point), last.calibration))

    def going(last: _Stage) -> Array:
        can_improve = unfinished(last.verdict, tol) & unfinished(last.state.residual, 0)
        return (last.until < 0) | (can_improve & (last.state.steps < max_steps))

    first = problem.at(problem.penalty.project(start))
    log = jnp.full((log_length, 3), jnp.nan, start.dtype)
    state = _State(first, solver._init(problem, first), first.value, jnp.int32(0), log)
    # A first stage of no steps calibrates, so that the probes are compiled only once.
    opening = _Stage(state, jnp.zeros_like(start), jnp.int32(-1), first.value, first.value)
    state, *_, verdict = lax.while_loop(going, stage, opening)
    is_stuck = state.residual <= epsilon(start)
    state = state._replace(residual=verdict)
    if log_length:
        state = state._replace(log=state.log.at[state.steps, 2].set(verdict))
    if unwatched is not None:

        def conclude(state: _State) -> _State:
            point = problem.at(state.point.x)
            return judge(state._replace(point=point), measure.calibrate(point))

        # x bypasses this, so that a compiled caller who reads nothing else pays nothing for it.
        judged = apply_if(unwatched, conclude, state)
        state = judged._replace(point=judged.point._replace(x=state.point.x))

    status = ending(state.residual, tol, problem.objective(first), problem.objective(state.point))
    status = jnp.where(is_stuck & (status == Status.MAX_STEPS), jnp.int32(Status.STALLED), status)
    history = History(*state.log.T) if log_length else None
    return Outcome(state.point, state.residual, status, state.steps, history)


def ending(residual: Array, tol: Array, before: Array, after: Array) -> Array:
    """The status of a solve that took the objective from ``before`` to ``after``."""
    status, blew_up = status_of(residual, tol), after - before > 100 * jnp.abs(before)
    return jnp.where((status == Status.MAX_STEPS) & blew_up, jnp.int32(Status.DIVERGED), status)
