"""A ridge sweep as one pure program, in closed form, with implicit derivatives."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._backend import Cells, Job
from jaxreg._linear.traced import traced_ridge
from jaxreg._newton.sweep import Rows, Swept


def ridge_sweep(job: Job, point: int, lams: Array, score: Any = None) -> Swept:
    """What `sweep` gives, from one factorization for each split."""
    job.data.require_finite()
    X, repeats = job.data.boundary.as_floats(job.data.X), [split.repeats for split in job.splits]
    lams = lams * sum(term.strength for term in job.penalties[point]._terms)
    flags = np.bool_(job.fit_intercept), np.bool_(job.standardize)
    n_kept = sum(split.test is None for split in job.splits)
    solved = _solve(X, Rows.of(job), np.stack(repeats), lams, flags, job.tol, score, n_kept)
    cells, scores = solved if job.n_targets else jax.tree.map(lambda v: v[..., 0], solved)
    return Swept(cells, jnp.zeros_like(X[0]), scores)


@functools.partial(jax.jit, static_argnames="n_kept")
def _solve(
    X: Array,
    data: Rows,
    repeats: Array,
    lams: Array,
    flags: tuple[Array, Array],
    tol: Array,
    score: Any,
    n_kept: int,
) -> tuple[Cells, Array | None]:
    y, offset = (values.reshape(len(X), -1) for values in (data.y, data.offsets))

    def fit(X: Array, split: Array) -> Cells:
        weights = data.weights * repeats[split]
        cells: Cells = traced_ridge(X, y - offset, weights / weights.sum(), lams, *flags, tol)
        return cells

    @jax.checkpoint  # or a gradient would keep every fold's coefficients
    def fold(split: Array) -> tuple[Cells, Array]:
        centred = X - flags[0] * lax.stop_gradient(X[data.weights.argmax()])  # for the digits of z
        cells = fit(centred, split)
        rows, _, _, weights = jax.tree.map(lambda v: v[0], data.held_out(split[None], None))
        weights = jnp.where(weights.any(), weights, 1)  # 0/0 would spoil every gradient
        by_target: Any = jax.vmap(lambda y, z: score(y, z, weights), in_axes=1, out_axes=-1)

        def score_of(at: Cells) -> Any:
            return by_target(y[rows], centred[rows] @ at.coef + at.level + offset[rows])

        scores = lax.map(score_of, cells)
        return cells._replace(coef=None, level=None, value=jnp.zeros_like(cells.value)), scores

    kept = lax.map(functools.partial(fit, X), jnp.arange(n_kept))
    if len(repeats) == n_kept:
        return kept, None
    folds, scores = lax.map(fold, jnp.arange(n_kept, len(repeats)))
    pairs = zip(kept, folds, strict=True)
    cells = Cells(
        *(first if rest is None else jnp.concatenate([first, rest]) for first, rest in pairs)
    )
    return cells, jnp.pad(scores, [(n_kept, 0)] + [(0, 0)] * (scores.ndim - 1))
