"""`fit` and `ridge` as pure JAX programs, with implicit derivatives."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._backend import Cells, Job
from jaxreg._core.boundary import Boundary
from jaxreg._core.callbacks import on_host
from jaxreg._core.precise import uncentred
from jaxreg._core.status import Status
from jaxreg._data.dataset import Dataset
from jaxreg._designs.moments import Mean
from jaxreg._linear.closed_form.spectrum import centred_rows, solve_by_rows
from jaxreg._penalties.penalty import Penalty
from jaxreg._solvers.implicit import as_root, is_solution, with_derivative


@jax.jit
def traced_ridge(
    X: Array,
    Y: Array,
    weights: Array,
    lams: Array,
    fit_intercept: Array,
    standardize: Array,
    tol: Array,
) -> Cells:
    """`solve_by_rows`, with implicit derivatives whose linear systems its spectrum solves."""
    frozen = jax.lax.stop_gradient((X, Y, weights, lams[:, None]))
    cells, spectrum = solve_by_rows(*frozen, fit_intercept, standardize, tol)
    scale = centred_rows(X, weights, fit_intercept, standardize)[2][:, None]
    x, y = (Mean.of(values, weights).times(fit_intercept) for values in (X, Y))
    X, Y = x.remove(X), y.remove(Y)

    def along_lams(function: Callable[[Array, Array], Array], W: Array) -> Array:
        each: Array = jax.lax.map(lambda pair: function(*pair), (lams, W))  # or each would copy Y
        return each

    def gradient(lam: Array, W: Array) -> Any:
        return X.T @ (weights[:, None] * (X @ W - Y)) + lam * scale**2 * W

    def objective(lam: Array, W: Array) -> Any:
        return (weights @ (X @ W - Y) ** 2 + lam * jnp.sum((scale * W) ** 2, axis=0)) / 2

    def solve(_: object, B: Array) -> Array:
        change = along_lams(lambda lam, B: spectrum.invert(B / scale, lam) / scale, B)
        return jnp.where(is_solution(cells.status, cells.residual)[:, None], change, jnp.nan)

    W = as_root(functools.partial(along_lams, gradient), cells.coef, solve, solve)
    level = with_derivative(cells.level, jnp.add(*y) - jnp.add(*x) @ W)
    value = with_derivative(cells.value, along_lams(objective, W))
    return cells._replace(coef=W, level=level, value=value)


@jax.jit
def ridge_start(
    X: Array, y: Array, weights: Array, lam: Array, fit_intercept: Array, standardize: Array
) -> Array:
    """The closed form's coefficients, which are accurate where the normal equations are not."""
    arrays = jax.lax.stop_gradient((X, y.reshape(len(y), -1), weights, lam.reshape(1, -1)))
    coef: Array = solve_by_rows(*arrays, fit_intercept, standardize, jnp.zeros((), X.dtype))[0].coef
    return coef.reshape(-1, *y.shape[1:])


def called_back(
    solve: Callable[[Dataset, Penalty, Any, Any], Cells], job: Job, centre: Array
) -> Any:
    """A pytree whose call runs solve(data, penalty, tol, start) on the host, from a program.

    Its cells are laid out as lanes, with their level at ``centre``.
    """
    data, n_targets = job.data, job.n_targets
    dtype, outputs, each = data.boundary.dtype, data.outputs, (n_targets,) * bool(n_targets)
    failed = Cells(
        np.full((data.X.shape[1], *outputs), np.nan, dtype),
        *(np.full(shape, np.nan, dtype) for shape in (outputs, each, each)),
        *(np.full(each, code, np.int32) for code in (Status.DIVERGED, 0)),
    )
    blank = dataclasses.replace(
        data, X=None, y=None, offset=None, weights=None, loss=None,  # type: ignore[arg-type]
        target_weights=None, boundary=Boundary(dtype, on_host=True, traced=False),
        is_mapped=False,
    )  # fmt: skip

    def run(arrays: dict[str, Any], penalty: Penalty, tol: Any, start: Any) -> Cells:
        # Traced numbers were never checked, and an error here would end the whole program.
        arrays |= jax.tree.map(lambda v: v.astype(float), {k: arrays[k] for k in names[-2:]})
        try:
            cells = solve(dataclasses.replace(blank, **arrays), penalty, tol, start)
        except ValueError:
            return failed
        return cells

    names = "X", "y", "offset", "loss", "weights", "target_weights"
    arrays = data.boundary.as_floats({name: getattr(data, name) for name in names})

    def call(centre: Array, *arguments: Any) -> Any:
        cells = on_host(run, failed, *arguments)
        cells = cells._replace(level=uncentred(cells.level, -centre, cells.coef, 0))
        return jax.tree.map(lambda values: values.T if n_targets else values[None], cells)

    return jax.tree_util.Partial(call, centre, arrays, job.penalties[0], job.tol, job.start)
