"""From solved cells to the fields of a result."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg import losses
from jaxreg._core.checks import is_traced
from jaxreg._kernels.matrix import Basis
from jaxreg._linear.dataset import Dataset
from jaxreg._linear.driver import Cells


def intercepts(data: Dataset, cells: Cells, centre: Any, feature_axis: int) -> Any:
    """level − centre·coef, summed in float64 where possible: large column means cancel in it."""
    if is_traced((cells, centre)):
        intercept = cells.level - jnp.tensordot(centre, cells.coef, (0, feature_axis))
    else:
        coef = np.moveaxis(np.asarray(cells.coef), feature_axis, -1)
        # einsum casts as it goes, and wakes no BLAS threads to compete with the solvers.
        shift = np.einsum("...j,j->...", coef, np.asarray(centre, np.float64))
        intercept = (np.asarray(cells.level) - shift).astype(coef.dtype)
    if isinstance(data.loss, losses.Multinomial):  # only their differences are determined
        return intercept - intercept.mean(axis=-1, keepdims=True)
    return intercept


def within_bounds(coef: Any, bounds: tuple[Any, Any]) -> Any:
    """Undo the last bit by which unscaling may have crossed a bound."""
    if is_traced((coef, bounds)):
        return coef + jax.lax.stop_gradient(jnp.clip(coef, *bounds) - coef)
    return np.clip(coef, *map(np.asarray, bounds))


def result_fields(
    data: Dataset, cells: Cells, intercept: Any, basis: Basis | None = None
) -> dict[str, Any]:
    """The fields that `Fit` and `Path` share."""
    fields = cells._asdict()
    del fields["level"]
    return {
        **fields,
        "intercept": intercept,
        "loss": data.loss,
        "feature_names": data.feature_names,
        "target_names": data.target_names,
        "_classes": data.classes,
        "_has_outputs": data.y.ndim == 2,
        "_basis": basis,
    }
