"""`ridge`: the closed form."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxreg._backend import Cells
from jaxreg._core.resources import Resources, require_room
from jaxreg._core.workers import Workers
from jaxreg._data.dataset import Dataset, read_dataset
from jaxreg._data.frames import encode
from jaxreg._linear.assembly import result_fields
from jaxreg._linear.fit import lone_job, solve_path
from jaxreg._linear.problem import TOLERANCES, read_lams, step_limit
from jaxreg._linear.results import Fit, Path
from jaxreg._linear.traced import traced_ridge
from jaxreg._penalties.elementwise import l2

_COPIES = 3  # of X, at least, while it is factored


def ridge(
    X: Any,
    y: Any,
    lam: Any,
    fit_intercept: bool = True,
    *,
    formula: str | None = None,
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
        fit_intercept, formula, sample_weight, offset: as in `fit`.

    >>> jr.ridge(2 * np.eye(4), [4, -2, 0.2, 0], lam=1, fit_intercept=False).coef.round(6)
    array([ 1.  , -0.5 ,  0.05,  0.  ])
    """
    X, y, fit_intercept = encode(X, y, formula, fit_intercept, sample_weight, dense=True)
    data = read_dataset(X, y, "squared", sample_weight, offset)
    if not data.is_dense:
        raise TypeError("ridge needs a dense X; for a sparse one use jr.fit with lam * jr.l2()")
    lams, boundary = read_lams("lam", lam), data.boundary
    entries = _COPIES * data.X.size + np.size(lams) * data.X.shape[1] * data.y[0].size
    remedy = "ask for fewer λ or targets, or use jr.path with jr.l2(), which reads X in blocks"
    require_room("ridge's factors and result", entries, boundary.dtype, remedy)
    tol, each = boundary.tolerance(None, *TOLERANCES), lams.reshape(-1)
    cells = (_traced if boundary.traced else _on_host)(data, each, fit_intercept, tol)
    fields = result_fields(data, cells if lams.ndim else jax.tree.map(lambda v: v[0], cells))
    boundary.report("ridge", cells.status, cells.residual, tol)
    result = Path(**fields, lams=lams, grid={}, axes=("lam",)) if lams.ndim else Fit(**fields)
    return boundary.export(result)


def _traced(data: Dataset, lams: Any, fit_intercept: bool, tol: Any) -> Cells:
    data.require_finite(data.boundary.dtype)
    with data.boundary.computing():
        Y = (data.y - data.offset).reshape(len(data.y), -1)
        X, Y, weights, lams = data.boundary.as_floats((data.X, Y, data.entry_weights, lams))

        def solve(Y: Any, weights: Any) -> Cells:
            cells: Cells = traced_ridge(
                X, Y, weights, lams, np.bool_(fit_intercept), np.False_, tol
            )
            return cells

        if weights.ndim == 2:  # each target has a decomposition of its own
            cells = jax.lax.map(lambda each: solve(*each), (Y.T[..., None], weights.T))
            cells = jax.tree.map(lambda values: values.swapaxes(0, -1)[0], cells)
        else:
            cells = solve(Y, weights)
    shaped: Cells = cells if data.outputs else jax.tree.map(lambda values: values[..., 0], cells)
    return shaped


def _on_host(data: Dataset, lams: Any, fit_intercept: bool, tol: Any) -> Cells:
    if data.target_weights is not None:
        parts = [_on_host(each, lams, fit_intercept, tol) for each in data.by_target()]
        cells: Cells = jax.tree.map(lambda *values: np.stack(values, axis=-1), *parts)
        return cells
    with Workers() as workers:
        limits = tol, step_limit(None, data.loss), Resources.of(), workers
        job = lone_job(
            dataclasses.replace(data, is_mapped=False), l2(), fit_intercept, False, *limits
        )
        return solve_path(dataclasses.replace(job, n_lams=len(lams)), lams, None, True)[0]
