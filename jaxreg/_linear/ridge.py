"""`ridge`: the closed form."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxreg._core.arrays import Numbers
from jaxreg._core.resources import require_room
from jaxreg._data.dataset import Dataset, read_dataset
from jaxreg._data.frames import encode
from jaxreg._linear.assembly import result_fields
from jaxreg._linear.engines import LonePath, solve_lone
from jaxreg._linear.problem import Settings, read_lams
from jaxreg._linear.results import Fit, Path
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
        raise TypeError(
            "ridge needs a dense X; for a sparse one or an operator, use jr.fit with lam * jr.l2()"
        )
    lams = read_lams("lam", lam)
    boundary = data.boundary
    entries = _COPIES * data.X.size + np.size(lams) * data.X.shape[1] * data.y[0].size
    remedy = "ask for fewer λ or targets, or use jr.path with jr.l2(), which reads X in blocks"
    require_room("ridge's factors and result", entries, boundary.dtype, remedy)
    settings = Settings(fit_intercept=fit_intercept, keeps_all_digits=True)
    cells, backend = _solve(dataclasses.replace(data, is_mapped=False), settings, lams.reshape(-1))
    boundary.report("ridge", cells.status, cells.residual, backend.job.tol)
    if lams.ndim:
        return boundary.export(
            Path(**result_fields(data, cells, backend.engine), lams=lams, grid={}, axes=("lam",))
        )
    return boundary.export(Fit(**result_fields(data, cells.at(0), backend.engine)))


def _solve(data: Dataset, settings: Settings, lams: Numbers) -> LonePath:
    if data.target_weights is None or data.boundary.traced:
        return solve_lone(data, l2(), settings, lams)
    parts = [_solve(each, settings, lams) for each in data.by_target()]
    cells = jax.tree.map(lambda *values: np.stack(values, axis=-1), *(part.cells for part in parts))
    return parts[0]._replace(cells=cells)
