"""Ridge as one pure program: a factorization for each split, with implicit derivatives."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._backend import Cells, PureBackend, PureScore, Solutions
from jaxreg._core.arrays import map_over
from jaxreg._designs.moments import Mean
from jaxreg._linear.closed_form.spectrum import centred_rows, solve_by_rows
from jaxreg._newton.held_out import HeldOutRows, SplitRows
from jaxreg._solvers.implicit import as_root, is_solution, with_derivative


class TracedRidgeBackend(PureBackend):
    takes_lams_by_target = True

    def solve_all(self, lams: Array) -> Solutions:
        job = self.job
        job.data.require_finite(job.data.boundary.dtype)
        X = job.data.boundary.as_floats(job.data.X)
        solved = _solve(
            X,
            SplitRows.of(job),
            repeats=np.stack([split.repeats for split in job.splits]),
            lams=lams.reshape(len(lams), -1) * sum(t.strength for t in job.penalties[0]._terms),
            flags=(np.bool_(job.fit_intercept), np.bool_(job.standardize)),
            tol=job.tol,
            score=job.score,
            n_kept=job.n_kept,
        )
        cells, scores = solved if job.n_targets else jax.tree.map(lambda v: v[..., 0], solved)
        return Solutions(cells, None, scores)


@functools.partial(jax.jit, static_argnames="n_kept")
def _solve(
    X: Array,
    rows: SplitRows,
    repeats: Array,
    lams: Array,
    flags: tuple[Array, Array],
    tol: Array,
    score: PureScore | None,
    n_kept: int,
) -> tuple[Cells, Array | None]:
    Y = (rows.y - rows.offsets).reshape(len(X), -1)

    def fit(X: Array, repeats: Array) -> Cells:
        def with_weights(Y: Array, weights: Array) -> Cells:
            return _ridge(X, Y, weights * repeats / (weights @ repeats), lams, flags, tol)

        if rows.weights.ndim == 1:
            return with_weights(Y, rows.weights)
        each = map_over(with_weights, Y.T[..., None], rows.weights.T)  # each has its own factors
        return each.map(lambda values: values.swapaxes(0, -1)[0])

    @jax.checkpoint  # or a gradient would keep every fold's coefficients
    def fold(split: Array) -> tuple[Cells, Array]:
        centred = X - flags[0] * lax.stop_gradient(X[rows.weights.argmax()])  # for the digits of z
        cells = fit(centred, repeats[split])
        test = jax.tree.map(lambda values: values[0], rows.held_out(split[None], None))

        def of_target(y: Array, offset: Array, z: Array) -> Array:
            return HeldOutRows(test.rows, y, offset, test.weights).score(score, z)

        def at(cells: Cells) -> Array:
            z = centred[test.rows] @ cells.coef + cells.level
            return jax.vmap(of_target, 1, -1)(
                test.y.reshape(z.shape), test.offset.reshape(z.shape), z
            )

        return cells._replace(coef=None, level=None), lax.map(at, cells)

    kept = map_over(functools.partial(fit, X), repeats[:n_kept])
    if len(repeats) == n_kept:
        return kept, None
    folds, scores = lax.map(fold, jnp.arange(n_kept, len(repeats)))
    both = jax.tree.map(lambda *v: jnp.concatenate(v), kept._replace(coef=None, level=None), folds)
    scores = jnp.pad(scores, [(n_kept, 0)] + [(0, 0)] * (scores.ndim - 1))
    return both._replace(coef=kept.coef, level=kept.level), scores


def _ridge(
    X: Array, Y: Array, weights: Array, lams: Array, flags: tuple[Array, Array], tol: Array
) -> Cells:
    """`solve_by_rows`, with implicit derivatives whose linear systems its spectrum solves."""
    fit_intercept, standardize = flags
    frozen = lax.stop_gradient((X, Y, weights, lams))
    cells, spectrum = solve_by_rows(*frozen, fit_intercept, standardize, tol)
    scale = centred_rows(X, weights, fit_intercept, standardize)[2][:, None]
    x = Mean.of(X, weights).times(fit_intercept)
    y = Mean.of(Y, weights).times(fit_intercept)
    X = x.remove(X)
    Y = y.remove(Y)

    def gradient(lam: Array, W: Array) -> Any:
        return X.T @ (weights[:, None] * (X @ W - Y)) + lam * jnp.square(scale) * W

    def objective(lam: Array, W: Array) -> Any:
        return (weights @ (X @ W - Y) ** 2 + lam * jnp.sum((scale * W) ** 2, axis=0)) / 2

    def solve(_: object, B: Array) -> Array:
        change = map_over(lambda lam, B: spectrum.invert(B / scale, lam) / scale, lams, B)
        return jnp.where(is_solution(cells.status, cells.residual)[:, None], change, jnp.nan)

    # One λ at a time, or each would copy Y.
    W = as_root(lambda W: map_over(gradient, lams, W), cells.coef, solve, solve)
    level = with_derivative(cells.level, jnp.add(*y) - jnp.add(*x) @ W)
    value = with_derivative(cells.value, map_over(objective, lams, W))
    return cells._replace(coef=W, level=level, value=value)
