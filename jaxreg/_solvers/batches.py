"""Descent on batches that arrive one at a time, so that the data need not fit in memory."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._core.arrays import norm
from jaxreg._core.boundary import under_transformation
from jaxreg._core.module import PyTree
from jaxreg._core.status import unfinished
from jaxreg._solvers.audit import shortfall
from jaxreg._solvers.entry import Solution, enter, require_finite
from jaxreg._solvers.loop import Outcome, Progress, answer_of, ascent, ending
from jaxreg._solvers.problem import Point
from jaxreg._solvers.solve import Minimization, first_progress, solution_of
from jaxreg._solvers.solver import update
from jaxreg._solvers.stationarity import Stationarity
from jaxreg._solvers.watch import History


def is_stream(data: Any) -> bool:
    is_array = hasattr(data, "shape") or isinstance(data, Sequence)
    is_source = callable(data) or isinstance(data, Iterable)
    return is_source and not is_array and jax.tree_util.all_leaves([data])


class Stream:
    """Passes over a source of batches. An iterator gives only one."""

    def __init__(self, source: Any) -> None:
        if under_transformation():
            raise TypeError("batches as data cannot be read under jit, grad or vmap")
        self._source, self.repeats = source, not isinstance(source, Iterator)
        self._unread: Iterator[Any] | None = self._open()

    def _open(self) -> Iterator[Any]:
        batches = iter(self._source if isinstance(self._source, Iterable) else self._source())
        try:
            self.first = next(batches)
        except StopIteration:
            raise ValueError("data gave no batch; is it an iterator that is used up?") from None
        return itertools.chain([self.first], batches)

    def read(self, params: PyTree) -> Iterator[PyTree]:
        """One pass, in the precision of ``params``."""
        batches, self._unread = self._unread or self._open(), None
        boundary = enter(params, None)[0]
        for k, batch in enumerate(batches):
            batch = boundary.cast(enter(params, batch)[2])
            require_finite(f"batch {k} of data", batch)
            yield batch


def descend_on_batches(
    task: Minimization, stream: Stream, earlier: tuple[Any, ...] | None
) -> Solution:
    """The loop of `run`, where judging a point takes a pass of its own."""
    size, key = task.solver.minibatches() or (0, None)
    if size not in (1, None) or key is not None:
        raise ValueError(
            "batches as data need solver=jr.SGD(...) or jr.Optax(...), with no batch_size or key: "
            "each batch is one update, in the order given"
        )
    if not stream.repeats and task.max_steps != 1:
        raise ValueError("an iterator lasts one epoch; pass a function that makes a new one")

    def judge(progress: Progress) -> tuple[Point, History, PyTree]:
        sums = None
        for batch in stream.read(task.params) if stream.repeats else ():
            sums = jax.block_until_ready(_add_batch(task._replace(data=batch), progress, sums))
        verdict: tuple[Point, History, PyTree] = _verdict(task, progress, sums)
        return verdict

    end, watch = _first_progress(task, earlier), task.watch
    log: list[History] = []
    for taken in itertools.count():
        if taken in (0, task.max_steps) or task.tol > 0 or watch.log_length:
            point, entry, aux = judge(end)
            end = end._replace(
                best=watch.better(end.best, entry.monitor, end.steps, end.x, end.state)
            )
            if log and task.key is None and task.state is None:
                rise = ascent(log[0].objective, jnp.abs(log[0].objective), entry.objective)
                entry = entry._replace(residual=jnp.maximum(entry.residual, stream.repeats * rise))
            log.append(entry)
        is_patient = watch.is_patient(end.best, end.steps)
        if taken == task.max_steps or not (unfinished(entry.residual, task.tol) and is_patient):
            break
        for k, batch in enumerate(stream.read(task.params)):
            # Waiting keeps batches from piling up in memory.
            end = _update(task._replace(data=batch), jax.block_until_ready(end), k)
        end = end._replace(steps=end.steps + 1)
        watch.tick()
    if (answer := answer_of(end)).steps != end.steps:
        point, entry, aux = judge(answer)
    status = ending(log[-1].residual, task.tol, log[0].objective, entry.objective, end)
    history = jax.tree.map(lambda *each: jnp.stack(each), *log) if watch.log_length else None
    outcome = Outcome(point, answer.state, entry.residual, status, history, end)
    return solution_of(task, task.problem(), outcome, aux)


@jax.jit
def _first_progress(task: Minimization, earlier: tuple[Any, ...] | None) -> Progress:
    return first_progress(task, task.problem(), earlier)


@jax.jit
def _update(task: Minimization, progress: Progress, count: Array) -> Progress:
    problem = task.problem().drawn(progress.steps, None).drawn(count, progress.state)
    moved = update(task.solver, problem, problem.at(progress.x), progress.memory)
    return Progress(*moved, progress.steps, progress.best)


@jax.jit
def _add_batch(task: Minimization, progress: Progress, sums: Any) -> Any:
    """Sums over the rows: of 1, of f and its gradient at x and at its probes, and of aux."""
    problem, x = task.problem().drawn(progress.steps, progress.state), progress.x
    measure = task.measure(problem)
    probes = [measure.probes(x)] if isinstance(measure, Stationarity) else []
    points = jax.lax.map(problem.at, jnp.concatenate([x[None], *probes]))
    terms = 1, points.value, points.gradient, problem.evaluate(x)[1][0]
    own = jax.tree.map(lambda term: jnp.asarray(problem.n_rows, x.dtype) * term, terms)
    return own if sums is None else jax.tree.map(jnp.add, sums, own)


@jax.jit
def _verdict(task: Minimization, progress: Progress, sums: Any) -> tuple[Point, History, PyTree]:
    """The point on all the rows, its entry in the history, and the mean of aux."""
    problem, x = task.problem(), progress.x
    measure, unknown = task.measure(problem), jnp.asarray(jnp.nan, x.dtype)
    point, aux, total = Point(x, unknown, unknown * x), None, jnp.sum(x)
    residual = jnp.asarray(jnp.inf, x.dtype)
    if sums is not None:  # otherwise nothing is proven
        _, values, gradients, aux = jax.tree.map(lambda each: each / sums[0], sums)
        point = Point(x, values[0], gradients[0])
        total += point.value + jnp.sum(point.gradient)
        if isinstance(measure, Stationarity):
            calibration = measure.calibration(point, gradients[1:])
            residual = jnp.maximum(
                measure.residual(point, calibration),
                shortfall(measure, point, calibration, may_search=False),
            )
    residual = jnp.where(jnp.isfinite(total), residual, unknown)
    seen = task.watch.observe(problem, x, progress.state)
    return point, History(problem.objective(point), norm(x), residual, seen), aux
