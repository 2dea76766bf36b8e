"""Proximal SVRG: w ← prox(w − η·(∇fᵢ(w) − ∇fᵢ(s) + ∇f(s)), η), for a snapshot s.

Xiao and Zhang (2014), "A proximal stochastic gradient method with progressive variance reduction".
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._core import checks
from jaxreg._core.arrays import divide, epsilon, select
from jaxreg._core.module import static
from jaxreg._solvers.problem import Problem
from jaxreg._solvers.solver import Solver, as_key, checked_count

_SAMPLED = 256  # batches that estimate the smoothness
_STABLE = 0.5  # the longest step, times the smoothness
_REACH = 5  # an epoch's steps together, times the curvature along its move


class _SvrgState(NamedTuple):
    epoch: Array
    ceiling: Array  # on the step
    evaluation: tuple[Array, Array]


class SVRG(Solver):
    """Proximal stochastic variance-reduced gradient descent.

    Each epoch takes the gradient on all the rows at a snapshot s. It then draws as many rows as
    there are, in batches, and corrects each batch's gradient by its value at s:

        w ← prox(w − η·(∇f_batch(w) − ∇f_batch(s) + ∇f(s)), η).

    The noise vanishes at the optimum, so a constant step converges linearly on a strongly convex
    problem, and the result can be certified. The loss must be a mean over the rows.

    Args:
        step_size: η. By default each epoch sets it from the curvature that it measures, and one
            that raises the objective is undone and tried again with shorter steps.
        batch_size: rows per update.
        epochs: the budget. One epoch is one of ``Solution.steps``.
        key: a JAX key or an integer seed for the draws; by default the seed 0.

    >>> loss = lambda w, rows: jnp.mean((w - rows) ** 2) / 2
    >>> solution = jr.minimize(loss, np.zeros(1), np.array([4.0, 8.0]), solver=jr.SVRG())
    >>> print(solution.params.round(6), solution.converged)
    [6.] True
    """

    step_size: Any = None
    batch_size: int = static(default=1)
    epochs: Any = 1000
    key: Any = None
    packs_params = True

    def __post_init__(self) -> None:
        if self.step_size is not None:
            size = checks.number("step_size", self.step_size, positive=True)
            object.__setattr__(self, "step_size", size)
        object.__setattr__(self, "batch_size", checks.count("batch_size", self.batch_size))
        object.__setattr__(self, "epochs", checked_count("epochs", self.epochs))
        object.__setattr__(self, "key", as_key(self.key))

    def default_steps(self) -> Any:
        return self.epochs

    def init(self, problem: Problem, params: Array) -> _SvrgState:
        ceiling = jnp.asarray(jnp.inf, params.dtype)
        return _SvrgState(jnp.int32(0), ceiling, problem.value_and_grad(params))

    def step(self, problem: Problem, params: Array, state: _SvrgState) -> tuple[Array, _SvrgState]:
        value, gradient = problem.value_and_grad(params)
        key = jax.random.fold_in(as_key(0 if self.key is None else self.key), state.epoch)
        shape = -(-problem.n_rows // self.batch_size), self.batch_size
        batches = jax.random.randint(key, shape, 0, problem.n_rows, jnp.int32)
        size = self.step_size
        if size is None:
            stable = _STABLE / _smoothness(problem, params, batches[:_SAMPLED])
            size = jnp.fmin(stable, state.ceiling)

        def update(x: Array, rows: Array) -> tuple[Array, None]:
            estimate = _change(problem, params, x, rows) + gradient
            return problem.prox(x - size * estimate, size), None

        x, _ = lax.scan(update, params, batches)
        new = _SvrgState(state.epoch + 1, state.ceiling, problem.value_and_grad(x))
        if self.step_size is not None:
            return x, new
        # With many rows an epoch gets there on shorter steps, which are less noisy.
        move = x - params
        curvature = jnp.sum(move * (new.evaluation[1] - gradient))
        enough = jnp.where(
            curvature > 0, _REACH * divide(jnp.sum(move**2), curvature) / len(batches), jnp.inf
        )
        before = value + problem.penalty_value(params)
        rounding = 8 * epsilon(x) * (jnp.abs(value) + jnp.abs(before))
        fell = new.evaluation[0] + problem.penalty_value(x) <= before + rounding
        kept = x, new._replace(ceiling=jnp.minimum(enough, 2 * size))
        return select(fell, kept, (params, _SvrgState(new.epoch, size / 3, (value, gradient))))

    def last_evaluation(self, state: _SvrgState) -> tuple[Array, Array]:
        return state.evaluation


def _change(problem: Problem, old: Array, new: Array, rows: Array) -> Array:
    """Of the gradient on some rows. Taking both at once halves the operations in the inner loop."""
    before, after = jax.vmap(lambda x: problem.grad(x, rows))(jnp.stack([old, new]))
    change: Array = after - before
    return change


def _smoothness(problem: Problem, x: Array, batches: Array) -> Array:
    """E‖dᵢ‖² / E dᵢ·v, for the change dᵢ of each batch's gradient over a short move v downhill."""
    value, gradient = problem.value_and_grad(x)
    # The move that would take a linear loss to 0 has the right units, as does x itself.
    length = jnp.sqrt(jnp.sum(gradient**2))
    reach = jnp.sqrt(jnp.sum(x**2))
    reach = jnp.where(reach > 0, reach, jnp.where(value != 0, divide(jnp.abs(value), length), 1))
    move = -(epsilon(x) ** (1 / 3)) * reach * divide(gradient, length)

    def change(rows: Array) -> Array:
        d = _change(problem, x, x + move, rows)
        return jnp.stack([jnp.sum(d * d), jnp.abs(jnp.sum(d * move))])

    squares, curvatures = lax.map(change, batches).sum(axis=0)
    smoothness: Array = jnp.where(squares > 0, divide(squares, curvatures), length / reach)
    return smoothness
