"""Warm starts along λ, for any model, as one compiled scan."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._core.arrays import flat, is_key, select
from jaxreg._core.boundary import Boundary
from jaxreg._core.module import Module, PyTree, static
from jaxreg._core.status import Status
from jaxreg._penalties.bounded import Bounded
from jaxreg._penalties.penalty import Penalty, as_penalty
from jaxreg._solvers.entry import Solution
from jaxreg._solvers.loop import Progress, set_out
from jaxreg._solvers.problem import PackedProblem, call_with, scalar
from jaxreg._solvers.solve import Minimization, solve_from


class Scaled(Module):
    """λ ↦ λ·penalty; or, for constraints alone, their one bound times λ."""

    penalty: Penalty

    def __call__(self, lam: Any) -> Penalty:
        if not is_constraint(self.penalty):
            return self.penalty.__mul__(lam)
        terms = self.penalty._terms
        if sum(isinstance(term.atom, Bounded) for term in terms) != 1:
            raise ValueError(
                f"there is nothing for lams to scale in {self.penalty}; add a penalty such as "
                "jr.l1() or one norm ball, or give penalty as a function of λ"
            )
        return Penalty(
            tuple(
                t._replace(atom=t.atom.times(lam)) if isinstance(t.atom, Bounded) else t
                for t in terms
            )
        )


def is_constraint(penalty: Penalty) -> bool:
    return all(term.atom.is_constraint for term in penalty._terms)


class Warm(NamedTuple):
    """What one λ hands to the next."""

    params: PyTree
    state: PyTree  # the model's
    memory: PyTree  # the solver's state
    is_set: Any  # whether there is such a state yet


class Sweep(Module):
    task: Minimization
    penalty_at: Callable[[Any], Penalty]
    score: Callable[..., Any] | None = None  # of held-out rows; None for the loss
    sharding: Any = static(default=None)  # of the rows

    def cold(self) -> Warm:
        """The start of a path. It computes nothing."""

        def memory(task: Minimization) -> PyTree:
            return set_out(task.solver, task.problem(), flat(task.params), task.watch).memory

        def zeros(like: Any) -> Any:  # NumPy has no keys, and JAX compiles for each shape
            xp: Any = jnp if is_key(like) else np
            return xp.zeros(like.shape, like.dtype)

        blank = jax.tree.map(zeros, jax.eval_shape(memory, self.task))
        return Warm(self.task.params, self.task.state, blank, np.asarray(False))


@jax.jit
def along(sweep: Sweep, lams: Array, warm: Warm) -> tuple[Warm, Solution]:
    """The solutions at ``lams``, stacked, and what the λ after them would start from."""
    return _scan(sweep, lams, warm, lambda solution: solution)


@jax.jit
def along_folds(
    sweep: Sweep, lams: Array, warm: Warm, train: Array, test: Array
) -> tuple[Warm, tuple[Array, Array, Array]]:
    """The held-out scores, statuses and residuals, (λ, fold), for folds on the first axis."""
    task = sweep.task

    def one(warm: Warm, train: Array, test: Array) -> tuple[Warm, tuple[Array, Array, Array]]:
        own, held = map(task.problem().take, (train, test))

        def judge(fit: Solution) -> tuple[Array, Array, Array]:
            if sweep.score is None:
                score = task.loss(fit.params, held, task.key, fit.state)[0]
            else:
                score = scalar("score", call_with(sweep.score, fit.params, held, state=fit.state))
            return score.astype(fit.value.dtype), fit.status, fit.residual

        return _scan(sweep._replace(task=task._replace(data=own)), lams, warm, judge)

    return jax.vmap(one, out_axes=(0, 1))(warm, train, test)


def _scan(
    sweep: Sweep, lams: Array, warm: Warm, keep: Callable[[Solution], Any]
) -> tuple[Warm, Any]:
    whole = sweep.task
    if sweep.sharding is not None:
        _ = whole.problem().n_rows  # it refuses data that has no rows to share out
        whole = whole._replace(data=lax.with_sharding_constraint(whole.data, sweep.sharding))

    def at(warm: Warm, lam: Array) -> tuple[Warm, Any]:
        penalty = Boundary.of(lam).cast(as_penalty(sweep.penalty_at(lam)))
        task = whole._replace(params=warm.params, state=warm.state, penalty=penalty)

        def start(problem: PackedProblem) -> Progress:
            arguments = task.solver, problem, flat(warm.params), task.watch
            return select(warm.is_set, set_out(*arguments, warm.memory), set_out(*arguments))

        fit, end = solve_from(task, start)
        following = lax.stop_gradient(Warm(fit.params, fit.state, end.memory, jnp.asarray(True)))
        # One λ that fails must not spoil those after it.
        is_sound = (fit.status != Status.DIVERGED) & (fit.status != Status.INFEASIBLE)
        return select(is_sound, following, warm), keep(fit._replace(_progress=None))

    return lax.scan(at, warm, lams)
