"""What a solver provides, and how the loop calls it."""

import numbers
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._core import checks
from jaxreg._core.arrays import conform, flat
from jaxreg._core.module import Module, PyTree, as_pytree
from jaxreg._penalties.penalty import Penalty
from jaxreg._solvers.problem import PackedProblem, Point, Problem


class Solver(Module):
    """A method of minimization. Subclass it, name its settings as fields, and write `step`.

    `minimize` supplies the loop, the convergence test, the history and the derivatives. A solver
    is an immutable pytree whose fields are leaves, so ``vmap`` can sweep them and new values do
    not compile again. Declare a field that sets a shape or a branch with `static`.

    Every method but `step` has a default.

    Attributes:
        uses_prox: set it to False in a method that ignores the prox, and a penalty that is not
            smooth is refused.
        packs_params: set it to True, and the methods get the parameters as one array, whatever
            pytree the user gave.

    >>> class Ista(jr.Solver):
    ...     size: float
    ...     def step(self, problem, params, state):
    ...         return problem.prox(params - self.size * problem.grad(params), self.size), state
    >>> loss = lambda w, target: jnp.sum((w - target) ** 2) / 2
    >>> target = np.array([3.0, 0.5])
    >>> jr.minimize(loss, np.zeros(2), target, penalty=jr.l1(), solver=Ista(1.0)).params
    array([2., 0.])
    """

    uses_prox: ClassVar[bool] = True
    packs_params: ClassVar[bool] = False

    def init(self, problem: Problem, params: PyTree) -> PyTree:
        """The state that the method carries from step to step: any pytree of arrays."""
        return ()

    def step(self, problem: Problem, params: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        """The next parameters and state, with the structure and the shapes of these.

        The loop has already evaluated ``params``, so ``problem.grad(params)`` is free.
        """
        raise NotImplementedError(f"{type(self).__name__} must define step(problem, params, state)")

    def warm_start(self, problem: Problem, params: PyTree, state: PyTree) -> PyTree:
        """The state for the next λ of a path, from the last one's. By default it begins anew."""
        return self.init(problem, params)

    def last_evaluation(self, state: PyTree) -> tuple[Array, PyTree] | None:
        """``problem.value_and_grad`` at the parameters that `step` returned, if it computed that.

        It spares the loop a gradient in each step. Convergence is still judged by the loop's own.
        """
        return None

    def multipliers(self, state: PyTree) -> Any:
        """For a splitting method such as `PrimalDual`, the dual variables that certify it."""
        return None

    def minibatches(self) -> tuple[int | None, Any] | None:
        """For a stochastic method: the rows in a batch, and a key that shuffles them or None.

        One step of the loop is then an epoch. It calls `step` for each batch, with a ``problem``
        that has only those rows. A size of None leaves the data, or a loader's batches, uncut.
        """
        return None

    def default_steps(self) -> Any:
        """The default for ``max_steps``."""
        return 10_000

    def check_penalty(self, penalty: Penalty) -> None:
        """Raise a ValueError for a penalty that this method cannot handle."""
        rough = [term.atom for term in penalty._terms if not term.atom.is_smooth]
        if rough and not self.uses_prox:
            only_sets = all(atom.is_constraint for atom in rough)
            remedy = "ProjectedGradient" if only_sets else "ProximalGradient"
            raise ValueError(
                f"{type(self).__name__} needs a smooth penalty, and {rough[0].name} is not; "
                f"use solver=jr.{remedy}()"
            )


def checked_solver(solver: Any, penalty: Penalty) -> Solver:
    """Check a ``solver`` argument, and that it can handle ``penalty``."""
    if not isinstance(solver, Solver):
        raise TypeError(f"solver must be a solver, such as jr.ProximalGradient(), not {solver!r}")
    for path, leaf in jax.tree.leaves_with_path(solver):
        if not (isinstance(leaf, numbers.Number) or hasattr(leaf, "dtype")):
            raise TypeError(
                f"{type(solver).__name__}{jax.tree_util.keystr(path)} is no number or array; "
                "declare that field as jr.static()"
            )
    solver.check_penalty(penalty)
    return solver


def step_budget(solver: Solver, max_steps: Any, history: bool) -> tuple[Any, int]:
    """The cap on the steps, and the length of the history."""
    cap = solver.default_steps() if max_steps is None else max_steps
    if not checks.is_traced(cap):
        cap = min(checks.count("max_steps", np.asarray(cap)[()], 0), 2**29)
        return np.int32(cap), (cap + 1) * history
    if history:
        raise ValueError("a history or a monitor needs a concrete max_steps, which sets its length")
    return cap.astype(jnp.int32), 0


def _view(solver: Solver, problem: PackedProblem, point: Point) -> tuple[Problem, PyTree]:
    """The first two arguments of the solver's methods."""
    params = point.x if solver.packs_params else problem.layout.unpack(point.x)
    return problem._replace(known=(params, point)), params


def begin(solver: Solver, problem: PackedProblem, point: Point, earlier: PyTree = None) -> PyTree:
    """The solver's first state: afresh, or warm from an ``earlier`` one."""
    view = _view(solver, problem, point)
    if earlier is not None:
        name = f"the state from {type(solver).__name__}.warm_start"
        return conform(name, solver.warm_start(*view, earlier), earlier)
    return jax.tree.map(
        lambda leaf: jnp.asarray(leaf, point.x.dtype if isinstance(leaf, float) else None),
        solver.init(*view),
    )


def update(
    solver: Solver, problem: PackedProblem, point: Point, memory: PyTree
) -> tuple[Array, PyTree, PyTree]:
    """One call of `Solver.step`: the next x, state of the solver, and state of the model."""
    view, params = _view(solver, problem, point)
    returned, name = solver.step(view, params, memory), f"{type(solver).__name__}.step"
    if not (isinstance(returned, tuple) and len(returned) == 2):
        raise TypeError(f"{name} must return (params, state), not a {type(returned).__name__}")
    x = flat(conform(f"the params from {name}", returned[0], params))
    return x, conform(f"the state from {name}", returned[1], memory), point.state


def is_stochastic(solver: Solver) -> bool:
    """Whether the solver cuts the data into batches."""
    return (solver.minibatches() or (None,))[0] is not None


def epoch(
    solver: Solver, problem: PackedProblem, x: Array, memory: PyTree, count: Array
) -> tuple[Array, PyTree, PyTree]:
    """`update` on each batch. A last, shorter one is used too."""

    def on_batch(carry: tuple[Array, PyTree, PyTree], rows: Array) -> tuple[Any, None]:
        x, memory, state = carry
        batch = problem._replace(state=state).on(rows)
        return update(solver, batch, batch.at(x), memory), None

    size, key = solver.minibatches() or (None, None)
    if checks.is_traced(size):
        raise TypeError(f"{type(solver).__name__} must declare its batch size as jr.static()")
    n_rows, size = problem.n_rows, checks.count("the batch size", size)
    order = jnp.arange(n_rows, dtype=jnp.int32)
    if key is not None:
        order = jax.random.permutation(jax.random.fold_in(key, count), order)
    carry, whole = (x, memory, problem.state), n_rows - n_rows % size
    if whole:
        carry, _ = lax.scan(on_batch, carry, order[:whole].reshape(-1, size))
    if whole < n_rows:
        carry, _ = on_batch(carry, order[whole:])
    return carry


def searched_value(problem: Problem) -> Callable[[PyTree], Array]:
    """``problem.value`` for optax's line searches, which step back from NaN but not from −∞."""

    def value(params: PyTree) -> Array:
        found: Array = problem.value(params)
        return found + 0 * lax.stop_gradient(found)

    return value


def checked_step_size(step_size: Any) -> Any:
    """A positive number or a schedule, as a pytree."""
    if callable(step_size):
        return as_pytree(step_size)
    return checks.number("step_size", step_size, positive=True)


def step_size_at(step_size: Any, count: Array, like: Array) -> Array:
    """The size of step number ``count``, from 0."""
    return jnp.asarray(step_size(count) if callable(step_size) else step_size, like.dtype)


def checked_count(name: str, value: Any, least: int = 1) -> Any:
    """A whole number, which may be traced."""
    return value if checks.is_traced(value) else checks.count(name, value, least)


def as_key(key: Any) -> Any:
    """A JAX key, from one or from an integer seed. None stays None."""
    if isinstance(key, numbers.Integral):
        return jax.random.PRNGKey(int(key))
    if key is not None and not hasattr(key, "dtype"):
        raise TypeError(f"key must be a JAX key or an integer seed, not {key!r}")
    return key
