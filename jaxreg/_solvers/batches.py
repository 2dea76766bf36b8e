"""SGD on batches that arrive one at a time, so that the data need not fit in memory."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._core.arrays import Layout, flat, norm
from jaxreg._core.boundary import under_transformation
from jaxreg._core.module import PyTree
from jaxreg._core.status import unfinished
from jaxreg._penalties.bounded import multiplier
from jaxreg._penalties.composite import resolve
from jaxreg._penalties.penalty import Penalty, is_smooth
from jaxreg._solvers.entry import LossFunction, Solution, enter, problem_of, require_finite
from jaxreg._solvers.loop import History, ending
from jaxreg._solvers.problem import Point, Problem, Solver
from jaxreg._solvers.sgd import SGD
from jaxreg._solvers.stationarity import Stationarity


def is_stream(data: Any) -> bool:
    is_array = hasattr(data, "shape") or isinstance(data, Sequence)
    is_source = callable(data) or isinstance(data, Iterable)
    return is_source and not is_array and jax.tree_util.all_leaves([data])


class Stream:
    """Passes over a source of batches. An iterator gives only one."""

    def __init__(self, source: Any, solver: Solver, epochs: Any) -> None:
        if not isinstance(solver, SGD) or solver.batch_size != 1 or solver.key is not None:
            raise ValueError(
                "batches as data need solver=jr.SGD(...), with no batch_size or key: "
                "each batch is one update, in the order given"
            )
        if under_transformation():
            raise TypeError("batches as data cannot be read under jit, grad or vmap")
        self._source, self.repeats = source, not isinstance(source, Iterator)
        if not self.repeats and epochs != 1:
            raise ValueError("an iterator lasts one epoch; pass a function that makes a new one")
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
    loss: LossFunction,
    params: PyTree,
    stream: Stream,
    penalty: Penalty,
    solver: Any,
    tol: Array,
    max_steps: Array,
    log_length: int,
) -> Solution:
    """The loop of `run`, where judging a point takes a pass of its own."""
    task = loss, params, penalty

    def judge(x: Array) -> tuple[Array, Array, Array | None]:
        sums = None
        for batch in stream.read(params) if stream.repeats else ():
            sums = jax.block_until_ready(_add_batch(*task, x, batch, sums))
        verdict: tuple[Array, Array, Array | None] = _verdict(*task, x, sums)
        return verdict

    memory = _start(*task, solver)
    log, steps = [], 0
    while True:
        x = solver._answer(memory)
        if steps in (0, max_steps) or tol > 0 or log_length:
            value, residual, equivalent = judge(x)
            log.append((value, norm(x), residual))
        if steps == max_steps or not unfinished(residual, tol):
            break
        for batch in stream.read(params):  # waiting keeps batches from piling up in memory
            memory = _update(*task, solver, jax.block_until_ready(memory), batch)
        steps += 1
    history = History(*jnp.array(log).T) if log_length else None
    status, found = ending(residual, tol, log[0][0], value), Layout.of(params).unpack(x)
    return Solution(status, residual, found, value, jnp.int32(steps), equivalent, history)


def _measure(loss: LossFunction, params: PyTree, penalty: Penalty, batch: PyTree) -> Stationarity:
    composite = resolve(penalty._terms, params)
    problem: Problem = problem_of(loss, params, batch, composite, is_smooth(penalty))
    return Stationarity(problem, composite, flat(params))


@jax.jit
def _start(loss: LossFunction, params: PyTree, penalty: Penalty, solver: SGD) -> Any:
    problem = _measure(loss, params, penalty, None).problem
    x = problem.penalty.project(flat(params))
    return solver._init(problem, Point(x, x, x))


@jax.jit
def _update(
    loss: LossFunction, params: PyTree, penalty: Penalty, solver: SGD, memory: Any, batch: PyTree
) -> Any:
    return solver._update(_measure(loss, params, penalty, batch).problem, memory, None)


@jax.jit
def _add_batch(
    loss: LossFunction, params: PyTree, penalty: Penalty, x: Array, batch: PyTree, sums: Any
) -> Any:
    """Sums over the rows: of 1, and of the value and the gradient at x and at its probes."""
    measure = _measure(loss, params, penalty, batch)
    points = jax.lax.map(measure.problem.at, jnp.concatenate([x[None], measure.probes(x)]))
    rows = jnp.asarray(measure.problem.count_rows(), x.dtype)
    own = rows, rows * points.value, rows * points.gradient
    return own if sums is None else jax.tree.map(jnp.add, sums, own)


@jax.jit
def _verdict(
    loss: LossFunction, params: PyTree, penalty: Penalty, x: Array, sums: Any
) -> tuple[Array, Array, Array | None]:
    """The objective, the residual and the multiplier. Without ``sums``, nothing is proven."""
    measure, unknown = _measure(loss, params, penalty, None), jnp.asarray(jnp.nan, x.dtype)
    if sums is None:
        return unknown, jnp.where(jnp.isfinite(x).all(), jnp.inf, unknown), None
    rows, values, gradients = sums
    point = Point(x, values[0] / rows, gradients[0] / rows)
    residual = measure.residual(point, measure.calibration(point, gradients[1:] / rows))
    is_finite = jnp.isfinite(point.value + jnp.sum(x + point.gradient))
    equivalent = multiplier(measure.penalty, x, point.gradient)
    return measure.problem.objective(point), jnp.where(is_finite, residual, unknown), equivalent
