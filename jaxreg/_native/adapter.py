"""Designs and losses, in the forms that the compiled core takes."""

from functools import partial
from typing import Any

import numpy as np

from jaxreg import losses
from jaxreg._core.magnitudes import is_in_range
from jaxreg._data.dataset import Dataset
from jaxreg._native.library import core
from jaxreg.losses._coupling import convexified
from jaxreg.losses._own import derivatives_on_host, first_intercepts
from jaxreg.losses._risk_sets import RiskSets

_FEWEST_TO_SORT = 10  # fits, which repay putting the rows that are alike together


def design_of(data: Dataset, centred: bool, threads: int, by_means: bool, fits: int) -> Any:
    """The core's own copy of X, for so many ``fits``. Making it also checks X.

    A rough centre ties every column to the intercept, which slows steps of first order. To centre
    ``by_means`` takes one more pass.
    """
    X = data.X
    weights = data.weights if centred else None
    if not data.is_dense:
        X = X.tocsc()
        design = core().Sparse(X.shape[0], X.indptr, X.indices, X.data, weights)
    else:
        X = np.asarray(X)
        is_readable = X.dtype in (np.float32, np.float64) and X.flags.aligned
        X = X if is_readable else X.astype(float)
        means = (
            np.einsum("i,ij->j", weights, X, dtype=float)
            if by_means and weights is not None
            else None
        )
        may_sort = fits >= _FEWEST_TO_SORT and not data.loss._couples_rows
        design = core().Dense(X, weights, means, threads, may_sort)
    if not (design.is_finite and all(map(is_in_range, design.extremes))):
        data.require_finite()
    return design


def loss_of(loss: losses.Loss, y: np.ndarray) -> Any:
    """The core's twin of a built-in loss, or a callback to JAX for any other."""
    if not loss._is_built_in:
        if loss._is_joint:
            return core().Callback(
                partial(_expand_joint, loss, y.ndim), partial(_couple, loss, y.ndim)
            )
        return core().Callback(partial(_expand, loss), None)
    match loss:
        case losses.Cox():
            return core().Cox(*RiskSets.of(y)[:4], loss.ties == "efron")
        case losses.Ordinal():
            return core().Ordinal(y.astype(np.int64))
        case losses.Logistic():
            return core().Logistic()
        case losses.Multinomial():
            return core().Multinomial()
        case losses.NegativeBinomial():
            return core().NegativeBinomial(float(loss._known_theta))
        case losses.Poisson():
            return core().Tweedie(1.0)
        case losses.Tweedie():
            return core().Tweedie(float(loss.power))
        case losses.Gamma():
            return core().Tweedie(2.0)
    if (pieces := loss._pieces(np.float64(1))) is None:
        raise NotImplementedError(f"the compiled core has no twin of the built-in loss {loss}")
    knot, lower, upper, softness = map(float, pieces[:4])
    margin = knot if loss._is_classifier else None
    return core().Piecewise(lower, upper, softness, margin, float(pieces.tube or 0))


def derivatives(loss: losses.Loss, y: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A smooth loss's gradient and Hessian in each row's z: (rows, k) and (rows, k, k)."""
    rows = len(z)
    k = z[0].size
    if loss._is_built_in and core():
        arrays = np.zeros((4, k, core().padded(rows)))
        arrays[0, :, :rows] = y.T
        arrays[1, :, :rows] = z.T
        loss_of(loss, y).expand(*arrays)
        slope, curvature = arrays[2:, :, :rows].swapaxes(1, 2)
    elif loss._is_joint:
        found = derivatives_on_host(loss, y.T, z.T).T
        return found[:, 1 : 1 + k], found[:, 1 + k :].reshape(rows, k, k)
    else:
        slope, curvature = _expand(loss, y, z)[1:].reshape(2, rows, k)
    hessians = curvature[..., None] * np.eye(k)
    if isinstance(loss, losses.Multinomial):  # whose curvature is the chance of each class
        hessians -= curvature[..., None] * curvature[:, None]
    return slope, hessians


def _expand(loss: losses.Loss, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    return derivatives_on_host(loss, y.ravel(), z.ravel()).reshape(3, *z.shape)


def _expand_joint(loss: losses.Loss, ndim: int, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    found = derivatives_on_host(loss, y if ndim == 2 else y[0], z)
    k = len(z)
    values = np.zeros_like(z)
    values[0] = found[0]
    return np.stack([values, found[1 : 1 + k], found[1 + k :: k + 1]])


def _couple(loss: losses.Loss, ndim: int, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    found = derivatives_on_host(loss, y if ndim == 2 else y[0], z)
    hessians = found[1 + len(z) :].T.reshape(-1, len(z), len(z))
    with np.errstate(all="ignore"):
        return np.ascontiguousarray(convexified(hessians)[1].T)


def intercepts_of(data: Dataset, weights: np.ndarray, fit_intercept: bool) -> np.ndarray | None:
    """Where to start a loss whose link the core cannot guess."""
    loss = data.loss
    if loss.outputs is None or not fit_intercept:
        return np.zeros(data.n_outputs) if loss.outputs or loss._couples_rows else None
    used = weights > 0
    y, offset, weights = (np.asarray(v[used], float) for v in (data.y, data.offset, weights))

    def mean_losses(trials: np.ndarray) -> Any:
        return np.array(
            [derivatives_on_host(loss, y.T, (offset + b).T)[0] @ weights for b in trials]
        )

    with np.errstate(all="ignore"):
        return np.array(first_intercepts(mean_losses, y, weights, weights @ offset))


def has_loss(loss: losses.Loss) -> bool:
    """Whether the core has a twin of this loss, or can call it back."""
    return loss._is_built_in or not (isinstance(loss, losses._Kinked) or loss._couples_rows)
