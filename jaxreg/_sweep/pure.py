"""A sweep as one pure JAX program, which can be transformed and leaves its arrays on the device."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxreg import losses
from jaxreg._backend import Cells, Job
from jaxreg._linear.assembly import as_returned
from jaxreg._linear.closed_form.backend import is_ridge
from jaxreg._linear.closed_form.sweep import ridge_sweep
from jaxreg._linear.cox import cox_sweep
from jaxreg._linear.scores import Score
from jaxreg._native.survival import held_out_deviance
from jaxreg._newton.splitting.backend import split_sweep
from jaxreg._newton.sweep import sweep
from jaxreg._penalties.composite import Composite
from jaxreg._penalties.penalty import Penalty
from jaxreg._sweep.plan import Plan


def solve_purely(job: Job, plan: Plan, score: Score | None) -> tuple[Cells, Any]:
    """Cells and scores, with the axes (split, grid point, λ, ...). Call it in `Job.computing`."""
    lams = job.data.boundary.as_floats(jnp.asarray(plan.given))
    order = jnp.argsort(-plan.strengths(lams), stable=True)
    in_loop = score and (pure_score(score, job.data.loss) or jax.tree_util.Partial(_predictor))
    solve = ridge_sweep if is_ridge(job) else sweep

    def at(point: tuple[Penalty, Composite]) -> tuple[Cells, Any]:
        own = dataclasses.replace(job, penalties=[point[0]], resolved=[point[1]])
        if job.data.loss._couples_rows:
            cells, z = cox_sweep(own, 0, lams[order])
            return as_returned(job.data, cells, None, point[1], 2), score and _of_cox(job, score, z)
        cells, centre, scores = (split_sweep if point[1].splits else solve)(
            own, 0, lams[order], in_loop
        )
        if score and not pure_score(score, job.data.loss):
            scores = _of_predictors(job, score, scores)
        return as_returned(job.data, cells, centre, point[1], 2), scores

    points = list(zip(job.penalties, job.resolved, strict=True))
    kinds = {(jax.tree.structure(p), *map(jnp.shape, jax.tree.leaves(p))) for p in points}
    if job.data.boundary.traced and len(kinds) == 1 < len(points):  # one program, however many
        tables = jax.lax.map(at, _stacked(points))
    else:
        tables = _stacked([at(point) for point in points])
    back = jnp.argsort(order)
    cells, scores = jax.tree.map(lambda values: values.swapaxes(0, 1)[:, :, back], tables)
    return cells, scores


def _stacked(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def pure_score(score: Score, loss: losses.Loss) -> Any:
    """``score`` as a pytree that the JAX engine can call on padded rows; None if it cannot."""
    if score.function is not None or score.name == "auc":
        return None
    return jax.tree_util.Partial(_named(score.name), loss)


@functools.cache  # a program is cached by the identity of its function
def _named(name: str) -> Any:
    return lambda loss, y, z, weights: Score(name).of_arrays(loss, False, y, z[None], weights)[0]


def _predictor(y: Any, z: Any, weights: Any) -> Any:
    return z


def _of_predictors(job: Job, score: Score, z: Any) -> Any:
    """Scores that need exactly a fold's rows, from the padded predictors of every split."""
    data, scores = job.data, list[Any]()
    for split, each in zip(job.splits, z, strict=True):
        rows = () if split.test is None else split.test
        if len(rows):
            y, own = data.y[rows], each[:, : len(rows)]
            scores.append(
                score.of_rows(data, bool(job.n_targets), y, own, data.entry_weights[rows])
            )
        else:
            scores.append(jnp.full((job.n_lams, *(job.n_targets,) * bool(job.n_targets)), jnp.nan))
    return jnp.stack(scores).astype(data.boundary.dtype)


def _of_cox(job: Job, score: Score, z: Any) -> Any:
    """From each split's predictors of all the rows."""
    data, scores = job.data, list[Any]()
    assert isinstance(data.loss, losses.Cox)
    for split, each in zip(job.splits, z, strict=True):
        if (rows := split.test) is None or not len(rows):
            scores.append(jnp.full(job.n_lams, jnp.nan))
        elif score == Score("deviance"):
            train, test = (data.weights * v for v in (split.repeats, split.test_repeats))
            scores.append(held_out_deviance(data.loss, data.y, train, test, each))
        else:
            scores.append(
                score.of_rows(data, False, data.y[rows], each[:, rows], data.weights[rows])
            )
    return jnp.stack(scores).astype(data.boundary.dtype)
