"""`ridge`: the closed form."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._core import checks
from jaxreg._core.arrays import apply_if, epsilon, sqrt
from jaxreg._core.resources import require_room
from jaxreg._core.status import Status, status_of
from jaxreg._linear.assembly import result_fields
from jaxreg._linear.certificate import Yardstick, certify
from jaxreg._linear.closed_form import Factorization, centre_rows, factorize, subtract_product
from jaxreg._linear.dataset import read_dataset
from jaxreg._linear.driver import Cells
from jaxreg._linear.fit import TOLERANCES
from jaxreg._linear.moments import Mean
from jaxreg._linear.results import Fit, Path
from jaxreg._penalties.composite import resolve
from jaxreg._penalties.elementwise import l2
from jaxreg._solvers.implicit import as_root, is_solution, with_derivative

_COPIES = 3  # of X, at least, while it is factored


def ridge(
    X: Any,
    y: Any,
    lam: Any,
    fit_intercept: bool = True,
    *,
    sample_weight: Any = None,
    offset: Any = None,
) -> Any:
    """Ridge regression in closed form: coef = (XᵀX + NλI)⁻¹Xᵀy, on centred X and y.

    One QR and singular value decomposition serves every λ and every target; XᵀX is never formed.
    ``lam=0`` is least squares, with the least norm where the rank is deficient; only there
    are its derivatives NaN.

    Args:
        X: (rows, features), dense, tall or wide.
        y: (rows,) or (rows, targets).
        lam: a number, which gives a `Fit`, or a sequence, which gives a `Path`.
        fit_intercept, sample_weight, offset: as in `fit`.

    >>> jr.ridge(2 * np.eye(4), [4, -2, 0.2, 0], lam=1, fit_intercept=False).coef.round(6)
    array([ 1.  , -0.5 ,  0.05,  0.  ])
    """
    data = read_dataset(X, y, "squared", sample_weight, offset)
    if not data.is_dense:
        raise TypeError("ridge needs a dense X; for a sparse one use jr.fit with lam * jr.l2()")
    lams, boundary = read_lams("lam", lam), data.boundary
    entries = _COPIES * data.X.size + np.size(lams) * data.X.shape[1] * data.y[0].size
    remedy = "ask for fewer λ or targets, or use jr.path with jr.l2(), which reads X in blocks"
    require_room("ridge's factors and result", entries, boundary.dtype, remedy)
    data.require_finite()
    with boundary.computing():
        tol = boundary.tolerance(None, *TOLERANCES)
        Y = (data.y - data.offset).reshape(len(data.y), -1)
        arrays = boundary.as_floats((data.X, Y, data.weights, lams.reshape(-1)))
        solve = _solve_traced if boundary.traced else _solve
        cells, _ = solve(*arrays, np.bool_(fit_intercept), tol)
        if not boundary.traced:
            cells = jax.tree.map(np.array, cells)
        cells = jax.tree.map(
            lambda values: values.reshape(lams.shape + values.shape[1:-1] + data.y.shape[1:]), cells
        )
        fields = result_fields(data, cells, cells.level)
        boundary.report("ridge", cells.status, cells.residual, tol)
        result = Path(**fields, lams=lams, grid={}, axes=("lam",)) if lams.ndim else Fit(**fields)
        return boundary.export(result)


def read_lams(name: str, lams: Any) -> Any:
    """A number or a sequence of them, finite and ≥ 0."""
    lams = checks.strengths(name, lams)
    if lams.ndim > 1 or lams.size == 0:
        raise ValueError(
            f"{name} must be a number or a sequence of them, not of shape {lams.shape}"
        )
    return lams


@jax.jit
def _solve(
    X: Array, Y: Array, weights: Array, lams: Array, fit_intercept: Array, tol: Array
) -> tuple[Cells, Factorization]:
    """Cells of shape (λ, [features,] targets), whose level is the intercept."""
    (A, centre), (B, level) = (centre_rows(v, weights, fit_intercept) for v in (X, Y))
    factors = factorize(A, centre)
    projected = factors.project(B)

    def refine(W: Array, intercept: Array) -> tuple[Array, Array]:
        # Least squares is where digits are scarce. Fitting the residual wins some back.
        miss = subtract_product(Y, jnp.c_[X, jnp.ones_like(X[:, 0])], jnp.vstack([W, intercept]))
        miss, shift = centre_rows(miss, weights, fit_intercept)
        step = factors.solve(factors.project(miss), jnp.zeros((), X.dtype))
        return W + step, intercept + (shift - centre @ step)

    def at(lam: Array) -> Cells:
        W = factors.solve(projected, lam)
        intercept = subtract_product(level[None], centre[None], W)[0]
        value, residual = _certify(factors, B, projected, W, lam)
        W, intercept = apply_if(lam == 0, lambda fit: refine(*fit), (W, intercept))
        status = status_of(residual, tol)
        status = jnp.where(status == Status.MAX_STEPS, jnp.int32(Status.STALLED), status)
        return Cells(W, intercept, value, residual, status, jnp.zeros_like(status))

    return jax.lax.map(at, lams), factors._replace(Q=None)


@jax.jit
def _solve_traced(
    X: Array, Y: Array, weights: Array, lams: Array, fit_intercept: Array, tol: Array
) -> tuple[Cells, Factorization]:
    """`_solve`, with implicit derivatives whose linear systems the factorization solves."""
    cells, factors = _solve(*jax.lax.stop_gradient((X, Y, weights, lams)), fit_intercept, tol)
    x, y = (Mean.of(values, weights).times(fit_intercept) for values in (X, Y))
    X, Y = x.remove(X), y.remove(Y)

    def at(lam: Array, cells: Cells) -> Cells:
        def gradient(W: Array) -> Array:
            return X.T @ (weights[:, None] * (X @ W - Y)) + lam * W

        def solve(_: object, B: Array) -> Array:
            solved = is_solution(cells.status, cells.residual)
            return jnp.where(solved, factors.invert(B, lam), jnp.nan)

        W = as_root(gradient, cells.coef, solve, solve)
        value = (weights @ (X @ W - Y) ** 2 + lam * jnp.sum(W**2, axis=0)) / 2
        level = with_derivative(cells.level, jnp.add(*y) - jnp.add(*x) @ W)
        return cells._replace(coef=W, level=level, value=with_derivative(cells.value, value))

    return jax.vmap(at)(lams, cells), factors


def _certify(
    factors: Factorization, B: Array, projected: Array, W: Array, lam: Array
) -> tuple[Array, Array]:
    """Each target's objective and residual, through R rather than the rows."""
    R, W, eps = factors.R, W[factors.order], epsilon(W)
    miss = R @ W - projected
    total = jnp.sum(B**2, axis=0)
    beyond = jnp.maximum(total - jnp.sum(projected**2, axis=0), 0)
    losses = (jnp.sum(miss**2, axis=0) + beyond) / 2
    norms = sqrt(jnp.sum(R**2, axis=0))
    penalty = resolve(l2()._terms, norms).times(lam)

    def one(w: Array, gradient: Array, loss: Array, total: Array) -> Array:
        rounding = 32 * eps * (sqrt(total) + jnp.sum(norms * jnp.abs(w)))
        loss = jnp.maximum(loss, eps * total)
        sizes = Yardstick(norms, sqrt(2 * loss), rounding, jnp.ones_like(loss), loss, jnp.int32(2))
        return certify(penalty, w, gradient, sizes).residual

    residuals = jax.vmap(one)(W.T, miss.T @ R, losses, total)
    return losses + lam * jnp.sum(W**2, axis=0) / 2, residuals
