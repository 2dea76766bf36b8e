"""The one loop that runs every solver."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._core.arrays import apply_if, conform, epsilon, flat, norm, select
from jaxreg._core.module import Module, PyTree
from jaxreg._core.status import Status, status_of, unfinished
from jaxreg._solvers.implicit import as_minimizer
from jaxreg._solvers.problem import PackedProblem, Point
from jaxreg._solvers.solver import Solver, begin, epoch, is_stochastic, update
from jaxreg._solvers.unbounded import falls_forever, has_run_away
from jaxreg._solvers.watch import Best, History, Watch

Value = TypeVar("Value")


class Measure(Module):
    """A convergence test, in a cheap part for every step and costly ones for now and then.

    This one proves nothing, which is all that can be said of a random loss.
    """

    problem: PackedProblem

    def calibrate(self, point: Point) -> Array:
        return jnp.zeros_like(point.x)

    def check_and_calibrate(self, point: Point) -> tuple[Point, Array]:
        """A point that a solver reported, evaluated anew; and its calibration."""
        point = self.problem.at(point.x)._replace(multipliers=point.multipliers)
        return point, self.calibrate(point)

    def residual(self, point: Point, calibration: Array) -> Array:
        return jnp.full((), jnp.inf, point.x.dtype)

    def audit(self, point: Point, calibration: Array, residual: Array, tol: Array) -> Array:
        """It may raise a residual that is about to pass."""
        return residual

    def is_feasible(self, point: Point) -> Any:
        """Whether the point is known to meet the constraints that its objective leaves out."""
        return np.bool_(not point.multipliers)

    def is_infeasible(self, verdict: Array) -> Any:
        """Whether the audit that gave this residual proved that no point is feasible."""
        return np.False_

    def minimizer(self, point: Point, solved: Array, tol: Array) -> Array:
        """``point.x``, with the derivatives of a solution; they are NaN unless it is ``solved``."""
        return as_minimizer(self.problem, point.x, solved, tol)


class Progress(NamedTuple):
    """All that a run needs to go on."""

    x: Array
    memory: PyTree  # the solver's state
    state: PyTree  # the model's
    steps: Array
    best: Best | None


class Outcome(NamedTuple):
    point: Point  # the answer: the last iterate, or the best one by the monitor
    state: PyTree  # the model's, there
    residual: Array
    status: Array
    history: History | None
    progress: Progress


class _LoopState(NamedTuple):
    progress: Progress
    point: Point
    residual: Array
    log: History | None


class _Stage(NamedTuple):
    state: _LoopState
    calibration: Array
    until: Array  # the step count at which the next stage ends
    goal: Array  # or the residual
    verdict: Array  # the residual, after the audit
    is_unbounded: Array
    before: Array  # the objective at the start
    size: Array  # of its terms


def set_out(
    solver: Solver, problem: PackedProblem, start: Array, watch: Watch, memory: PyTree = None
) -> Progress:
    """A run of no steps yet, from the feasible point near ``start``, warm from ``memory``."""
    x, steps, state = problem.composite.project(start), jnp.int32(0), problem.state
    first = problem.drawn(steps, state)
    best = watch.better(None, watch.observe(problem, x, state), steps, x, state)
    return Progress(x, begin(solver, first, first.at(x), memory), state, steps, best)


def run(
    solver: Solver,
    measure: Measure,
    start: Progress,
    tol: Array,
    max_steps: Array,
    watch: Watch,
    seeks_bound: bool = False,
) -> Outcome:
    """Step until the residual is within ``tol``, a value is not finite, or the budget is spent.

    If it ``seeks_bound``, it also ends where the objective is seen to have no lower bound.
    """
    problem, last_step = measure.problem, start.steps + max_steps
    # An epoch needs no gradient on all the rows. So with tol=0, only the last point gets one.
    unwatched: Any = (tol == 0) if is_stochastic(solver) and not watch.log_length else False

    def if_watched(function: Callable[[Value], Value], value: Value) -> Value:
        return function(value) if unwatched is False else apply_if(~unwatched, function, value)

    def measure_at(progress: Progress) -> Measure:
        return measure._replace(problem=problem.drawn(progress.steps, progress.state))

    def evaluate(progress: Progress) -> Point:
        point = measure_at(progress).problem.at(progress.x)
        return point._replace(multipliers=solver.multipliers(progress.memory))

    def reported(progress: Progress) -> Point | None:
        """The solver's own evaluation of its last point."""
        is_whole = problem.is_fixed and solver.minibatches() is None
        if not is_whole or (both := solver.last_evaluation(progress.memory)) is None:
            return None
        name, x = f"{type(solver).__name__}.last_evaluation", progress.x
        value, gradient = conform(name, (both[0], flat(both[1])), (x.sum(), x))
        return Point(x, value, gradient, solver.multipliers(progress.memory))

    def judge(state: _LoopState, calibration: Array) -> _LoopState:
        point = state.point
        finite = jnp.isfinite(point.value + jnp.sum(0 * point.x + 0 * point.gradient))
        residual = measure_at(state.progress).residual(point, calibration)
        return state._replace(residual=jnp.where(finite, residual, jnp.nan))

    def note(state: _LoopState, entry: History) -> _LoopState:
        def write(series: Array, value: Array) -> Array:
            return series.at[state.progress.steps - start.steps].set(value)

        return state._replace(log=jax.tree.map(write, state.log, entry))

    def entry_of(state: _LoopState) -> History:
        point = state.point
        seen = watch.observe(problem, point.x, state.progress.state)
        return History(problem.objective(point), norm(point.x), state.residual, seen)

    def step(state: _LoopState, calibration: Array) -> _LoopState:
        old = state.progress
        current = measure_at(old).problem
        moved = (
            epoch(solver, current, old.x, old.memory, old.steps)
            if is_stochastic(solver)
            else update(solver, current, state.point, old.memory)
        )
        new = Progress(*moved, old.steps + 1, old.best)
        point = reported(new) or if_watched(lambda _: evaluate(new), state.point)
        state = judge(state._replace(progress=new, point=point), calibration)
        watch.tick()
        if not watch.log_length:
            return state
        entry = entry_of(state)
        best = watch.better(new.best, entry.monitor, new.steps, new.x, new.state)
        return note(state._replace(progress=new._replace(best=best)), entry)

    def is_going(state: _LoopState, goal: Any, until: Array) -> Any:
        is_patient = watch.is_patient(state.progress.best, state.progress.steps)
        return unfinished(state.residual, goal) & (state.progress.steps < until) & is_patient

    def stage(last: _Stage) -> _Stage:
        # The calibration is renewed whenever the step count has doubled, and before stopping.
        state = lax.while_loop(
            lambda state: is_going(state, last.goal, last.until),
            lambda state: step(state, last.calibration),
            last.state,
        )
        progress, judged = state.progress, measure_at(state.progress)
        if reported(progress):  # no solver is taken at its word
            point, calibration = judged.check_and_calibrate(state.point)
            state = state._replace(point=point)
        else:
            calibration = if_watched(lambda _: judged.calibrate(state.point), last.calibration)
        state = judge(state, calibration)
        verdict = judged.audit(state.point, calibration, state.residual, tol)
        height = problem.objective(state.point)
        # A start outside the constraints may be far below the optimum.
        first = jnp.where(measure.is_feasible(state.point), height, jnp.inf)
        opening = first, jnp.abs(state.point.value) + jnp.abs(first)
        before, size = select(last.until < 0, opening, (last.before, last.size))
        if problem.is_fixed:
            verdict = jnp.maximum(verdict, ascent(before, size, height))
        # A point that the audit refutes needs a smaller residual before it is audited again.
        tighter = state.residual * jnp.minimum(jnp.sqrt(tol / verdict), 0.25)
        until = jnp.minimum(2 * progress.steps + 4, last_step)
        if state.log is not None:
            residuals = state.log.residual.at[progress.steps - start.steps].set(verdict)
            state = state._replace(log=state.log._replace(residual=residuals))
        goal = jnp.where(verdict > state.residual, tighter, tol)
        has_failed = (tol > 0) & ~(verdict <= tol) & ~(height > before)
        has_no_bound = is_unbounded(last, state, height, has_failed)
        return _Stage(state, calibration, until, goal, verdict, has_no_bound, before, size)

    def is_unbounded(last: _Stage, state: _LoopState, height: Array, has_failed: Array) -> Array:
        """A run that may yet reach a local minimum is left to go on."""
        if not (seeks_bound and problem.is_fixed):
            return last.is_unbounded

        def height_at(x: Array) -> Array:
            point = problem.at(x)
            return jnp.where(measure.is_feasible(point), problem.objective(point), jnp.inf)

        x = state.point.x
        is_over = ~is_going(state, 0, last_step) | has_run_away(last.state.point.x, x, height)
        return falls_forever(height_at, x, height, is_over & has_failed)

    def needs_a_stage(last: _Stage) -> Any:
        can_improve = unfinished(last.verdict, tol) & is_going(last.state, 0, last_step)
        is_hopeless = measure.is_infeasible(last.verdict) | last.is_unbounded
        return (last.until < 0) | (can_improve & ~is_hopeless)

    # The first stage evaluates a reported point anew, so until then any values will do.
    first = (None if watch.log_length else reported(start)) or evaluate(start)
    zero = jnp.zeros_like(first.value)
    state = _LoopState(start, first, zero, None)
    if watch.log_length:
        entry = entry_of(state)
        blank = jax.tree.map(
            lambda v: jnp.full((watch.log_length, *v.shape), jnp.nan, v.dtype), entry
        )
        state = note(state._replace(log=blank), entry)
    # A first stage of no steps calibrates, so that the probes are compiled only once.
    opening = _Stage(
        state, jnp.zeros_like(start.x), jnp.int32(-1), zero, zero, jnp.array(False), zero, zero
    )
    state, *_, verdict, has_no_bound, before, _ = lax.while_loop(needs_a_stage, stage, opening)
    is_stuck, answer = state.residual <= epsilon(start.x), answer_of(end := state.progress)

    def conclude(state: _LoopState) -> _LoopState:
        point = evaluate(answer)
        return judge(
            _LoopState(answer, point, verdict, state.log), measure_at(answer).calibrate(point)
        )

    state = state._replace(residual=verdict)
    if unwatched is not False or end.best is not None:
        state = apply_if(unwatched | (answer.steps != end.steps), conclude, state)
    # x bypasses that, so that a compiled caller who reads nothing else pays nothing for it.
    point = state.point._replace(x=answer.x)
    status = ending(
        verdict if end.best else state.residual, tol, before, problem.objective(point), end
    )
    status = jnp.where(is_stuck & (status == Status.MAX_STEPS), jnp.int32(Status.STALLED), status)
    has_no_bound &= status != Status.STOPPED_EARLY
    status = jnp.where(has_no_bound, jnp.int32(Status.NO_MINIMIZER), status)
    status = jnp.where(measure.is_infeasible(verdict), jnp.int32(Status.INFEASIBLE), status)
    return Outcome(point, answer.state, state.residual, status, state.log, end)


def ascent(before: Array, size: Array, after: Array) -> Array:
    """1 for a point that is no minimizer, whatever a measure says of it; else 0.

    Its objective is not finite, as outside a constraint, or is above that of the start by more
    than the rounding of terms of this ``size``.
    """
    is_sound = jnp.isfinite(after) & ~(after - before > epsilon(after) ** 0.5 * size)
    return jnp.where(is_sound, 0, jnp.ones_like(after))


def answer_of(end: Progress) -> Progress:
    """The last iterate; or under early stopping, the best."""
    best = end.best
    return end if best is None else end._replace(x=best.x, state=best.state, steps=best.steps)


def ending(residual: Array, tol: Array, before: Array, after: Array, end: Progress) -> Array:
    """The status of a solve that took the objective from ``before`` to ``after``."""
    status, blew_up = status_of(residual, tol), after - before > 100 * jnp.abs(before)
    status = jnp.where((status == Status.MAX_STEPS) & blew_up, jnp.int32(Status.DIVERGED), status)
    if end.best is None:
        return status
    went_back = (end.best.steps != end.steps) & (status != Status.DIVERGED)
    return jnp.where(went_back, jnp.int32(Status.STOPPED_EARLY), status)
