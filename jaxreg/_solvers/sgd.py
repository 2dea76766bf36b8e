"""Stochastic gradient descent."""

import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._core import checks
from jaxreg._core.module import static
from jaxreg._solvers.problem import Point, Problem, Solver, checked_step_size, step_size_at


class _Memory(NamedTuple):
    x: Array
    mean: Array
    updates: Array


class SGD(Solver):
    """Minibatch stochastic gradient descent.

    With the penalty λ·`l2`, an update is exactly w ← (1 − ηλ)w − η∇loss. With a non-smooth
    penalty it is w ← prox(w − η∇loss, η). Every leaf of ``data`` has the rows on its first axis.

    Args:
        step_size: η, a number or a schedule over the count of updates.
        batch_size: rows per update. A last, shorter batch is used too.
        epochs: passes over the data. One epoch is one of ``Solution.steps``.
        key: a JAX key or an integer seed that shuffles each epoch; None keeps the rows in order.
        average: return the mean of the iterates, which converges where the last one jitters.
        burn_in: the number of first updates that the mean leaves out.

    SGD seldom reaches the default tolerance, and says so. Pass a looser ``tol``, or ``tol=0`` to
    run all epochs without a warning.

    >>> loss = lambda w, rows: jnp.mean((w - rows) ** 2) / 2
    >>> jr.minimize(loss, np.zeros(1), np.array([4.0, 8.0]), solver=jr.SGD(0.5), tol=0).params
    array([5.])
    """

    step_size: Any
    batch_size: int = static(default=1)
    epochs: Any = 1
    key: Any = None
    average: bool = static(default=False)
    burn_in: Any = 0
    _is_blind = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "step_size", checked_step_size(self.step_size))
        object.__setattr__(self, "batch_size", checks.count("batch_size", self.batch_size))
        for name, least in (("epochs", 1), ("burn_in", 0)):
            if not checks.is_traced(value := getattr(self, name)):
                object.__setattr__(self, name, checks.count(name, value, least))
        if isinstance(self.key, numbers.Integral):
            object.__setattr__(self, "key", jax.random.PRNGKey(int(self.key)))

    def _budget(self) -> Any:
        return self.epochs

    def _init(self, problem: Problem, point: Point) -> _Memory:
        return _Memory(point.x, point.x, jnp.int32(0))

    def _update(self, problem: Problem, memory: _Memory, rows: Array | None) -> _Memory:
        step = step_size_at(self.step_size, memory.updates, memory.x)
        x = problem.prox(memory.x - step * jax.grad(problem.smooth)(memory.x, rows), step)
        mean = memory.mean
        if self.average:
            seen = (memory.updates + 1 - self.burn_in).astype(x.dtype)
            mean = jnp.where(seen > 1, mean + (x - mean) / jnp.maximum(seen, 1), x)
        return _Memory(x, mean, memory.updates + 1)

    def _answer(self, memory: _Memory) -> Array:
        return memory.mean if self.average else memory.x

    def _step(
        self, problem: Problem, point: Point, memory: _Memory, count: Array
    ) -> tuple[Point, _Memory]:
        def update(memory: _Memory, rows: Array) -> tuple[_Memory, None]:
            return self._update(problem, memory, rows), None

        n_rows = problem.count_rows()
        order = jnp.arange(n_rows, dtype=jnp.int32)
        if self.key is not None:
            order = jax.random.permutation(jax.random.fold_in(self.key, count), order)
        whole = n_rows - n_rows % self.batch_size
        if whole:
            memory, _ = lax.scan(update, memory, order[:whole].reshape(-1, self.batch_size))
        if whole < n_rows:
            memory, _ = update(memory, order[whole:])
        return point._replace(x=self._answer(memory)), memory
