"""L-BFGS, from optax."""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from jaxreg._core import checks
from jaxreg._core.arrays import epsilon, select
from jaxreg._core.module import static
from jaxreg._solvers.problem import Point, Problem, Solver


class LBFGS(Solver):
    """Limited-memory BFGS with a strong Wolfe line search, for a smooth penalty.

    ``memory`` is the number of past steps that approximate the curvature.

    >>> loss = lambda w, target: jnp.sum((w - target) ** 2) / 2
    >>> jr.minimize(loss, np.zeros(1), np.array([3.0]), penalty=jr.l2(), solver=jr.LBFGS()).params
    array([1.5])
    """

    memory: int = static(default=10)
    _takes_prox = False

    def __post_init__(self) -> None:
        checks.count("memory", self.memory)

    def _optimizer(self) -> Any:
        # Badly scaled data needs more halvings than optax's default of 20.
        search = optax.scale_by_zoom_linesearch(
            60, initial_guess_strategy="one", stepsize_precision=0.0
        )
        return optax.lbfgs(memory_size=self.memory, linesearch=search)

    def _init(self, problem: Problem, point: Point) -> Any:
        return self._optimizer().init(point.x), point.value

    def _step(self, problem: Problem, point: Point, memory: Any, count: Array) -> tuple[Point, Any]:
        memory, ceiling = memory
        move, state = self._optimizer().update(
            point.gradient,
            memory,
            point.x,
            value=point.value,
            grad=point.gradient,
            value_fn=lambda x: problem.smooth(x),
        )
        state = optax.tree.cast_like(state, memory)
        new = Point(point.x + move, optax.tree.get(state, "value"), optax.tree.get(state, "grad"))
        new = new._replace(value=new.value.astype(point.value.dtype))
        # A search that fails still takes its last trial. Above the start, begin afresh instead.
        eps = epsilon(move)
        is_long = jnp.sum(move**2) > eps * jnp.sum(point.x**2)
        climbed = is_long & (new.value > ceiling + 16 * eps * jnp.abs(ceiling))
        fresh = optax.tree.cast_like(self._optimizer().init(point.x), memory)
        new, state = select(climbed, (point, fresh), (new, state))
        return new, (state, ceiling)
