"""From solved cells to the fields of a result."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental.sparse import BCOO

from jaxreg import losses
from jaxreg._backend import Cells, Engine
from jaxreg._core.arrays import namespace
from jaxreg._core.checks import is_traced
from jaxreg._core.precise import uncentred
from jaxreg._data.dataset import Dataset
from jaxreg._data.folds import Split
from jaxreg._kernels.matrix import Basis
from jaxreg._native.ordinal import fitted_cuts
from jaxreg._penalties.composite import Composite
from jaxreg._solvers.implicit import with_derivative

_FARTHEST = 20  # from 0, of a mean z whose eᶻ leaves room for the other rows' in float32


def as_returned(
    data: Dataset,
    cells: Cells,
    centre: Any,
    penalty: Composite,
    axis: int,
    targets: slice = slice(None),
) -> Cells:
    """``cells`` in the caller's precision, with the intercept as their level.

    The coefficients' features are on ``axis``, and their last axis holds ``targets``.
    """
    coef = cells.coef
    level = cells.level
    dtype = data.boundary.dtype
    lower: Any = penalty.separable.lower
    upper: Any = penalty.separable.upper
    if len(lower) != coef.shape[axis]:  # a kernel machine, which has no bounds
        lower = np.array([-np.inf])
        upper = np.array([np.inf])
    if data.outputs:
        lower, upper = (v[:, None] if v.ndim == 1 else v[:, targets] for v in (lower, upper))
    is_on_device = isinstance(coef, jax.Array) and not data.boundary.on_host
    # Unscaling or rounding may have crossed a bound by the last bit.
    if is_on_device or (data.boundary.traced and is_traced((cells, centre, penalty))):
        coef = coef + jax.lax.stop_gradient(jnp.clip(coef, lower, upper) - coef)
        level = level if centre is None else _intercept(level, centre, coef, axis)
    else:
        coef = np.asarray(coef, dtype)
        level = np.asarray(level)
        if penalty.has_set and (np.isfinite(lower).any() or np.isfinite(upper).any()):
            coef = np.clip(coef, np.asarray(lower), np.asarray(upper))
        if centre is not None:  # in float64, since large column means cancel here
            # einsum casts as it goes, and wakes no BLAS threads to compete with the solvers.
            moved = np.moveaxis(coef, axis, -1)
            level = level - np.einsum("...j,j->...", moved, np.asarray(centre, float))
    if data.loss._is_shift_invariant and not data.outputs:
        level = 0 * level + 0.0
    elif data.loss._is_shift_invariant:  # only their differences are determined
        level = level - level.mean(axis=-1, keepdims=True)
        form = penalty.separable
        is_free = (form.l1 == 0) & (form.l2 == 0) & (form.upper - form.lower == np.inf)
        if penalty.is_elementwise and (is_traced(is_free) or is_free.any()):
            coef = coef - is_free.all(axis=-1, keepdims=True) * coef.mean(axis=-1, keepdims=True)
    value = cells.value.astype(dtype)
    residual = cells.residual.astype(dtype)
    return Cells(coef, level.astype(dtype), value, residual, *cells[4:])


def _intercept(level: Any, centre: Any, coef: Any, axis: int) -> Any:
    """Large column means cancel here, and under a transformation there may be no float64."""
    plain = level - jnp.tensordot(centre, coef, (0, axis))
    return with_derivative(uncentred(*jax.lax.stop_gradient((level, centre, coef)), axis), plain)


def result_fields(
    data: Dataset,
    cells: Cells,
    engine: Engine,
    basis: Basis | None = None,
    resamples: Sequence[Split] = (),
) -> dict[str, Any]:
    """The fields that `Fit` and `Path` share, from cells whose level is the intercept.

    If there are ``resamples``, they are along the first axis.
    """
    is_cox = isinstance(data.loss, losses.Cox)
    return {
        "intercept": _centring(data, cells.coef) if is_cox else cells.level,
        "coef": cells.coef,
        "cuts": _cuts(data, cells.coef, resamples),
        "value": cells.value,
        "residual": cells.residual,
        "status": cells.status,
        "steps": cells.steps,
        "multiplier": cells.multiplier,
        "loss": data.loss,
        "feature_names": data.feature_names,
        "target_names": data.target_names,
        "_classes": data.classes,
        "_has_outputs": bool(data.outputs),
        "_basis": basis,
        "_has_offset": data.has_offset,
        "_has_weights": is_cox and (is_traced(data.weights) or bool(np.ptp(data.weights))),
        "_engine": np.int8(engine),
        "_encoding": data.encoding,
    }


def _cuts(data: Dataset, coef: np.ndarray, resamples: Sequence[Split]) -> np.ndarray | None:
    if not isinstance(data.loss, losses.Ordinal):
        return None
    if not resamples:
        return fitted_cuts(data, data.weights, coef)
    pairs = zip(resamples, coef, strict=True)
    return np.stack([fitted_cuts(data, split.weights(data), own) for split, own in pairs])


def _centring(data: Dataset, coef: Any) -> Any:
    """A Cox model's intercept: 0, unless the training rows' z are so far out that eᶻ needs one.

    Hazards are then relative to that of the mean row, and not to that of a row of zeros.
    """
    X = data.X
    weights = data.weights
    if scipy.sparse.issparse(X) and is_traced(weights):
        X = BCOO.from_scipy_sparse(X)
    if data.is_dense and namespace(weights, X) is np:
        centre = np.einsum("i,ij->j", weights, X)  # a product would cast all of X at once
    else:
        centre = X.T @ weights
    mean = coef @ centre + weights @ data.offset
    return namespace(mean).where(abs(mean) > _FARTHEST, -mean, 0).astype(coef.dtype)
