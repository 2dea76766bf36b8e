"""`minimize_path` and `minimize_cv`: sweeps of any model."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreg._core.labels import compare_indexes, index_of
from jaxreg._core.module import PyTree, as_pytree
from jaxreg._core.resources import Resources
from jaxreg._data.dataset import read_dataset
from jaxreg._data.folds import Split, overlap, read_folds
from jaxreg._linear.problem import read_lams
from jaxreg._penalties.elementwise import l1
from jaxreg._penalties.penalty import Penalty, as_penalty, restore
from jaxreg._solvers.entry import LossFunction, Solution
from jaxreg._solvers.path import Scaled, Sweep, is_constraint
from jaxreg._solvers.problem import Problem
from jaxreg._solvers.solve import read_task
from jaxreg._solvers.solver import Solver
from jaxreg._sweep.choice import choose
from jaxreg._sweep.models.results import SolutionCV, SolutionPath
from jaxreg._sweep.models.schedule import ModelSchedule


def minimize_path(
    loss: LossFunction,
    params: PyTree,
    data: PyTree = None,
    *,
    penalty: Penalty | Callable[[Any], Penalty] | None = None,
    lams: Any,
    solver: Solver | None = None,
    tol: Any = None,
    max_steps: int | None = None,
    history: bool = False,
    has_aux: bool = False,
    key: Any = None,
    state: PyTree = None,
    monitor: Callable[..., Any] | None = None,
    patience: int | None = None,
    progress: bool | None = None,
    devices: Any = None,
    memory: float | None = None,
    checkpoint: Any = None,
) -> SolutionPath:
    """Minimize loss + λ·penalty at every λ, each from the solution before it.

    The path is one compiled scan. The call is pure, as `minimize` is, and the arguments that are
    not listed here are those of `minimize`. They apply to each λ.

    Args:
        penalty: Ω, by default ``jr.l1()``. Where it has constraints only, ``lams`` multiplies the
            bound of its norm ball or `simplex`. It may also be a function from λ to a penalty,
            such as ``lambda lam: lam * jr.l1() + 0.01 * jr.l2()``.
        lams: the values of λ, in the order in which to solve them. A convex problem is fastest
            from the largest down. Go upward for a network, which cannot leave all-zero weights.
        progress: whether to show a bar; by default, for long paths on a terminal or in a notebook.
        devices: a list of JAX devices, or a mesh, among which to share out the rows of ``data``.
        memory: bytes of working memory, by default 512 MiB. A longer path leaves the device λ by λ.
        checkpoint: a folder in which to keep each finished λ. The same call resumes from it.

    >>> loss = lambda w, target: jnp.sum((w - target) ** 2) / 2
    >>> path = jr.minimize_path(loss, np.zeros(2), np.array([3.0, 1.0]), lams=[2.0, 0.5])
    >>> print(path.params.round(6), path.converged)
    [[1.  0. ]
     [2.5 0.5]] [ True  True]
    """
    schedule = _schedule(**locals(), score=None)
    with schedule.boundary.computing():
        path = _as_path(schedule.run([])[0], schedule, params)
        schedule.boundary.report(
            "minimize_path", path.status, path.residual, schedule.sweep.task.tol
        )
        return schedule.boundary.export(path)


def minimize_cv(
    loss: LossFunction,
    params: PyTree,
    data: PyTree,
    *,
    penalty: Penalty | Callable[[Any], Penalty] | None = None,
    lams: Any,
    folds: Any = 5,
    score: Callable[..., Any] | None = None,
    groups: Any = None,
    seed: int = 0,
    solver: Solver | None = None,
    tol: Any = None,
    max_steps: int | None = None,
    has_aux: bool = False,
    key: Any = None,
    state: PyTree = None,
    progress: bool | None = None,
    devices: Any = None,
    memory: float | None = None,
    checkpoint: Any = None,
) -> SolutionCV:
    """Run `minimize_path` on each fold and on all the rows, and choose λ by the held-out score.

    Every leaf of ``data`` has the rows on its first axis, and the loss is a mean over them. Folds
    of one size run together, as one compiled program. Arguments that are not listed here are those
    of `minimize_path`.

    Args:
        folds: a count (shuffled), an id per row, a scikit-learn splitter that needs no labels, or
            (train, test) pairs of row indices.
        score: a function ``score(params, data)``, or ``score(params, data, state)``, of the
            held-out rows. Lower is better. By default it is the loss, without the penalty.
        groups: passed on to a splitter, such as ``GroupKFold``.
        seed: shuffles the rows when ``folds`` is a count.
        devices: a list of JAX devices, or a mesh, among which to share out the folds.
        memory: bytes of working memory, by default 512 MiB. Each fold that runs holds a copy of
            its rows and of the solver's state, and no more run together than fit.

    >>> loss = lambda w, rows: jnp.mean((w - rows) ** 2) / 2
    >>> rows = np.array([1.0, 3.0, 2.0, 4.0])
    >>> cv = jr.minimize_cv(loss, 0.0, rows, lams=[2.0, 1.0, 0.0], folds=[0, 0, 1, 1])
    >>> print(cv.mean.round(3), cv.lam_min, cv.best.params.round(6))
    [3.   1.5  1.  ] 0.0 2.5
    """
    arguments = {k: v for k, v in locals().items() if k not in ("folds", "groups", "seed")}
    schedule = _schedule(**arguments, history=False, monitor=None, patience=None)
    boundary, task = schedule.boundary, schedule.sweep.task
    n_rows = Problem(loss, task.data).n_rows
    splits = _read_splits(data, n_rows, folds, groups, seed)
    with boundary.computing():
        solutions, (scores, status, residual) = schedule.run(splits)
        path, lams = _as_path(solutions, schedule, params), schedule.lams
        if not boundary.traced:
            every = np.vstack([path.status, status]), np.vstack([path.residual, residual])
            boundary.report("minimize_cv", *every, task.tol)
        weights = np.array([len(split.test) for split in splits], boundary.dtype)  # type: ignore[arg-type]
        mean, se, best, simplest = choose(
            scores,
            weights,
            overlap(splits, np.ones(n_rows)),
            -lams if is_constraint(task.penalty) else lams,
        )
        path = boundary.export(path)
        chosen = path.lams[best], path.lams[simplest], path._at(best), path._at(simplest)
        name = "loss" if score is None else getattr(score, "__name__", "score")
        return boundary.export(SolutionCV(status, residual, mean, se, scores, *chosen, path, name))


def _schedule(
    penalty: Any,
    lams: Any,
    score: Callable[..., Any] | None,
    progress: bool | None,
    devices: Any,
    memory: float | None,
    checkpoint: Any,
    **options: Any,
) -> ModelSchedule:
    if isinstance(lams, numbers.Integral):
        raise TypeError("lams must list the values of λ, such as np.geomspace(1, 1e-3, 20)")
    if score is not None and not callable(score):
        raise TypeError(f"score must be a function score(params, data), not {score!r}")
    lams, penalty = read_lams("lams", lams).reshape(-1), l1() if penalty is None else penalty
    is_family = callable(penalty) and not isinstance(penalty, Penalty)
    penalty_at = as_pytree(penalty) if is_family else Scaled(as_penalty(penalty))
    boundary, task = read_task(**options, penalty=penalty_at(lams[0]))
    with boundary.computing():
        sweep, lams = boundary.cast((Sweep(task, penalty_at, score and as_pytree(score)), lams))
    return ModelSchedule(
        sweep, lams, boundary, Resources.of(devices, memory).for_jax(), progress, checkpoint
    )


def _as_path(solutions: Solution, schedule: ModelSchedule, params: PyTree) -> SolutionPath:
    fields = vars(solutions) | {"params": restore(solutions.params, params)}
    return SolutionPath(**fields, lams=schedule.lams)


def _read_splits(data: PyTree, n_rows: int, folds: Any, groups: Any, seed: int) -> list[Split]:
    leaves = jax.tree.leaves_with_path(data)
    indexes = {f"data{jax.tree_util.keystr(place)}": index_of(leaf) for place, leaf in leaves}
    indexes = compare_indexes(indexes | {"groups": index_of(groups)})
    blank = np.zeros((n_rows, 1))
    if hasattr(folds, "get_n_splits"):  # one that stratifies must not be handed blank labels
        folds, groups = list(folds.split(blank, None, groups)), None
    with jax.core.eval_context():
        rows = read_dataset(blank, blank[:, 0], "squared", None, None)
        splits = read_folds(dataclasses.replace(rows, indexes=indexes), folds, groups, seed)
    return [split for split in splits if np.size(split.test)]  # type: ignore[arg-type]
