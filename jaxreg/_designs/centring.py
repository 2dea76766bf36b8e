"""From a data set to a design, with a typical value taken off each column."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from jaxreg._core.arrays import aligned_empty, epsilon
from jaxreg._core.checks import is_traced
from jaxreg._core.magnitudes import nan_if_out_of_range
from jaxreg._core.processes import of_each_part, over_rows
from jaxreg._data.dataset import Dataset
from jaxreg._designs.design import Dense, Design
from jaxreg._designs.sparse import Sparse

_SAMPLE = 27  # rows whose median of medians gives each column's centre
_BLOCK = 2**20  # entries of a dense X that are centred at once


def build_design(data: Dataset, centred: bool) -> tuple[Design, Any]:
    """X − centre, and the centre: a typical value of each column, or zeros unless ``centred``.

    Subtracting it first keeps large means from cancelling in products. It is a median rather
    than the mean so that an outlier in one fold cannot spoil the others, and a constant column
    becomes exactly 0. The solvers do the rest of the centring implicitly.
    """
    X, dtype = data.X, data.boundary.dtype
    if isinstance(X, np.ndarray) and not data.boundary.traced:
        centre = centre_on_host(data, centred)  # this copy is the only one, and JAX adopts it
        return Dense(jax.device_put(np.subtract(X, centre, aligned_empty(X.shape, dtype)))), centre
    data.require_finite(dtype)
    X = nan_if_out_of_range(X, dtype) if is_traced(X) else X
    if data.is_dense:
        matrix, centre = _centred_on_device(
            *data.boundary.as_floats((X, data.weights)), bool(centred)
        )
        return Dense(matrix), centre
    centre = np.zeros(X.shape[1], dtype)
    if not scipy.sparse.issparse(X):
        return Sparse.of_traced(X, dtype), centre
    X = X.tocsr().astype(dtype, copy=False)
    full = np.flatnonzero(2 * np.bincount(X.indices, minlength=X.shape[1]) > X.shape[0])
    if centred and len(full):  # filling these columns at most doubles their entries
        centre[full] = np.median(X[:, full].toarray(), axis=0)
    return Sparse.of(less_centre(X, centre)), centre


def less_centre(X: Any, centre: np.ndarray) -> Any:
    """A CSR matrix less a row that is mostly zeros, in the type of that row."""
    X = X.astype(centre.dtype, copy=False)
    if not centre.any():
        return X
    ones = scipy.sparse.csr_array(np.ones((X.shape[0], 1), centre.dtype))
    return X - ones @ scipy.sparse.csr_array(centre[None])


def centre_on_host(data: Dataset, centred: bool) -> np.ndarray:
    """The centre of an X that is not traced, from a few of its rows."""
    data.require_finite(data.boundary.dtype)

    def read(X: Any, rows: np.ndarray) -> Any:
        return X[rows] if data.is_dense else X[rows].toarray()

    sample = over_rows(data.X, _sampled_rows(data.weights, np), read)
    return np.asarray(_centre(data.boundary.as_floats(sample), centred, np))


def column_moments(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """On the host, each column's weighted mean and variance. A constant one has exactly none."""
    centre = centre_on_host(data, True).astype(float)
    weights, height = data.weights[data.own_rows[1] :], max(_BLOCK // len(centre), 1)

    def sums(X: Any) -> Any:
        if data.is_dense:
            parts = [np.asarray(X[top : top + height]) for top in range(0, X.shape[0], height)]
        else:
            parts = [X.tocsr()]
        totals, top = np.zeros((2, len(centre))), 0
        for part in parts:
            part = part - centre if data.is_dense else less_centre(part, centre)
            shares = weights[top : top + part.shape[0]]
            totals += shares @ part, shares @ (part * part)
            top += len(shares)
        return totals

    mean, square = np.sum(of_each_part(data.X, sums), axis=0)
    variance = square - mean**2
    return centre + mean, np.where(variance > epsilon(mean) ** 0.75 * square, variance, 0)


@jax.jit
def _centred_on_device(X: Array, weights: Array, centred: Array) -> tuple[Array, Array]:
    centre = _centre(jax.lax.stop_gradient(X[_sampled_rows(weights, jnp)]), centred, jnp)
    return X - centre, centre


def _sampled_rows(weights: Any, xp: Any) -> Any:
    running = xp.cumsum(weights)
    quantiles = running[-1] * (xp.arange(_SAMPLE, dtype=weights.dtype) + 0.5) / _SAMPLE
    return xp.searchsorted(running, quantiles)


def _centre(sample: Any, centred: Any, xp: Any) -> Any:
    while len(sample) > 1:
        a, b, c = sample.reshape(3, -1, sample.shape[1])
        sample = xp.maximum(xp.minimum(a, b), xp.minimum(xp.maximum(a, b), c))
    return xp.where(centred, sample[0], 0)
