"""The checkpoint of `minimize_path` and `minimize_cv`: a file for each λ of each piece of work."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._core.arrays import flat, is_key, scatter
from jaxreg._core.module import PyTree
from jaxreg._data.folds import Split
from jaxreg._solvers.path import Sweep
from jaxreg._solvers.problem import call_with
from jaxreg._solvers.solver import begin, update
from jaxreg._solvers.splitting.primal_dual import PrimalDual
from jaxreg._sweep.checkpoint import Checkpoint, digest, probed, rounded

_LATER = 0, 1, 100, 10_000  # counts at which a solver's schedules are probed


def open_folder(folder: Any, sweep: Sweep, lams: Any, folds: list[Split]) -> Checkpoint:
    """Begin a folder, or check that it is this sweep's. A function is known by its values."""
    task = sweep.task
    penalties = [sweep.penalty_at(lam) for lam in np.asarray(lams)]
    params, loss, scores, moves = _probe(sweep)
    # Our own methods may improve from release to release, and their fields say all there is.
    is_ours = type(task.solver).__module__.startswith("jaxreg.")
    has_code = not is_ours or "function" in repr(task.solver)
    arguments = {
        "loss": rounded(loss),
        "params, state or key": (task.params, task.state, task.key),
        "data": task.data,
        "penalty": (penalties, rounded(probed(penalties[0], params, False))),
        "lams": lams,
        "solver": (type(task.solver).__name__, _fields(task.solver), has_code and rounded(moves)),
        "folds": [(fold, fold.test) for fold in folds],
        "score or monitor": rounded(scores),
        "tol, max_steps or patience": (task.tol, task.max_steps, task.watch.patience),
    }
    marks = {name: digest(jax.tree.map(_bits, value)) for name, value in arguments.items()}
    return Checkpoint(folder, lambda _: marks, False)


def _fields(solver: Any) -> dict[str, Any]:
    """Those that hold numbers. The solver's type already tells which steps `PrimalDual` chose."""
    fields = {name: value for name, value in vars(solver).items() if "function" not in repr(value)}
    return {} if type(solver) is PrimalDual else fields


@jax.jit
def _probe(sweep: Sweep) -> tuple[PyTree, Array, PyTree, Array]:
    """Parameters near the start; and there the loss, the scores, and the solver's step lengths."""
    task, problem = sweep.task, sweep.task.problem()
    x = flat(task.params)
    x = problem.composite.project(x + scatter(x, 1) / 16)
    params, point = problem.layout.unpack(x), problem.at(x)
    score = sweep.score and call_with(sweep.score, params, task.data, state=task.state)
    memory = begin(task.solver, problem, point)

    def move(count: Array) -> Array:
        def later(leaf: Array) -> Array:
            return leaf + count if leaf.dtype == count.dtype else leaf

        return jnp.abs(
            update(task.solver, problem, point, jax.tree.map(later, memory))[0] - x
        ).sum()

    scores = score, task.watch.observe(problem, x, task.state)
    return params, point.value, scores, jax.lax.map(move, jnp.array(_LATER, jnp.int32))


def remembered(store: Checkpoint, name: str, compute: Callable[[], PyTree]) -> PyTree:
    """``compute()``, from the folder if it is there."""
    likes, structure = jax.tree.flatten(jax.eval_shape(compute))
    kept = store.remember(name, lambda: [np.asarray(_bits(v)) for v in jax.tree.leaves(compute())])

    def revive(bits: Any, like: Any) -> Any:
        if is_key(like):
            return jax.random.wrap_key_data(bits, dtype=like.dtype)
        return bits.view(like.dtype)  # a file does not know bfloat16

    return jax.tree.unflatten(structure, map(revive, kept, likes))


def _bits(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if isinstance(leaf, Array) and is_key(leaf) else leaf
