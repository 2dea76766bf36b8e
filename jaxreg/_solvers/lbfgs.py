"""L-BFGS, from optax."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxreg._core import checks
from jaxreg._core.arrays import epsilon, select
from jaxreg._core.module import static
from jaxreg._solvers.problem import Problem
from jaxreg._solvers.solver import Solver, searched_value


class _LbfgsState(NamedTuple):
    optimizer: Any
    evaluation: tuple[Array, Array]
    ceiling: Array  # the value at the start


class LBFGS(Solver):
    """Limited-memory BFGS with a strong Wolfe line search, for a smooth penalty.

    ``memory`` is the number of past steps that approximate the curvature.

    >>> loss = lambda w, target: jnp.sum((w - target) ** 2) / 2
    >>> jr.minimize(loss, np.zeros(1), np.array([3.0]), penalty=jr.l2(), solver=jr.LBFGS()).params
    array([1.5])
    """

    memory: int = static(default=10)
    uses_prox, packs_params = False, True

    def __post_init__(self) -> None:
        checks.count("memory", self.memory)

    def _optimizer(self) -> Any:
        # Badly scaled data needs more halvings than optax's default of 20.
        search = optax.scale_by_zoom_linesearch(
            60, initial_guess_strategy="one", stepsize_precision=0.0
        )
        return optax.lbfgs(memory_size=self.memory, linesearch=search)

    def init(self, problem: Problem, params: Array) -> _LbfgsState:
        value, gradient = problem.value_and_grad(params)
        return _LbfgsState(self._optimizer().init(params), (value, gradient), value)

    def step(
        self, problem: Problem, params: Array, state: _LbfgsState
    ) -> tuple[Array, _LbfgsState]:
        value, gradient = problem.value_and_grad(params)
        move, following = self._optimizer().update(
            gradient,
            state.optimizer,
            params,
            value=value,
            grad=gradient,
            value_fn=searched_value(problem),
        )
        following = optax.tree.cast_like(following, state.optimizer)
        reached = optax.tree.get(following, "value").astype(value.dtype)
        new = state._replace(
            optimizer=following, evaluation=(reached, optax.tree.get(following, "grad"))
        )
        # A search that fails still takes its last trial. Above the start, or outside the loss's
        # domain, begin afresh instead.
        eps = epsilon(move)
        is_long = jnp.sum(move**2) > eps * jnp.sum(params**2)
        climbed = is_long & (reached > state.ceiling + 16 * eps * jnp.abs(state.ceiling))
        climbed |= ~jnp.isfinite(reached + jnp.sum(0 * move + 0 * new.evaluation[1]))
        fresh = self.init(problem, params)._replace(ceiling=state.ceiling)
        return select(climbed, (params, optax.tree.cast_like(fresh, new)), (params + move, new))

    def last_evaluation(self, state: _LbfgsState) -> tuple[Array, Array]:
        return state.evaluation
