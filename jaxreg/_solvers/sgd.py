"""Stochastic gradient descent."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreg._core import checks
from jaxreg._core.module import static
from jaxreg._solvers.problem import Problem
from jaxreg._solvers.solver import Solver, as_key, checked_count, checked_step_size, step_size_at


class _SgdState(NamedTuple):
    updates: Array
    iterate: Array | None  # where the parameters are the mean of the iterates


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
    packs_params = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "step_size", checked_step_size(self.step_size))
        object.__setattr__(self, "batch_size", checks.count("batch_size", self.batch_size))
        object.__setattr__(self, "epochs", checked_count("epochs", self.epochs))
        object.__setattr__(self, "burn_in", checked_count("burn_in", self.burn_in, 0))
        object.__setattr__(self, "key", as_key(self.key))

    def default_steps(self) -> Any:
        return self.epochs

    def minibatches(self) -> tuple[int, Any]:
        return self.batch_size, self.key

    def init(self, problem: Problem, params: Array) -> _SgdState:
        return _SgdState(jnp.int32(0), params if self.average else None)

    def step(self, problem: Problem, params: Array, state: _SgdState) -> tuple[Array, _SgdState]:
        x = params if state.iterate is None else state.iterate
        size, updates = step_size_at(self.step_size, state.updates, x), state.updates + 1
        x = problem.prox(x - size * problem.grad(x), size)
        if not self.average:
            return x, _SgdState(updates, None)
        seen = (updates - self.burn_in).astype(x.dtype)
        mean = jnp.where(seen > 1, params + (x - params) / jnp.maximum(seen, 1), x)
        return mean, _SgdState(updates, x)
