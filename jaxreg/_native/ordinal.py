"""An ordinal model's cuts. The solver keeps them at their best, so they follow from ``coef``."""

import numpy as np

from jaxreg import losses
from jaxreg._backend import pieces
from jaxreg._data.dataset import Dataset
from jaxreg._native.adapter import loss_of

_ENTRIES = 2**22  # of a temporary array


def best_cuts(y: np.ndarray, weights: np.ndarray, z: np.ndarray) -> np.ndarray:
    """(fits, cuts), for z of shape (fits, rows). Each level needs a row of positive weight."""
    cuts = loss_of(losses.Ordinal(), y).cuts(weights, np.ascontiguousarray(z, float))
    return np.array(cuts)


def fitted_cuts(data: Dataset, weights: np.ndarray, coef: np.ndarray) -> np.ndarray:
    """(..., cuts), for ``coef`` of shape (..., features)."""
    rows, features = data.X.shape
    flat = np.asarray(coef, float).reshape(-1, features)

    def predictors(coef: np.ndarray) -> np.ndarray:
        if not data.is_dense:
            return np.asarray(data.X @ coef.T).T
        blocks = pieces(range(rows), _ENTRIES // features + 1)  # a product casts its part of X
        return np.hstack([coef @ np.asarray(data.X[own.start : own.stop]).T for own in blocks])

    parts = [
        best_cuts(data.y, weights, predictors(flat[own.start : own.stop]) + data.offset)
        for own in pieces(range(len(flat)), _ENTRIES // rows + 1)
    ]
    return np.concatenate(parts).reshape(*coef.shape[:-1], -1).astype(coef.dtype)
