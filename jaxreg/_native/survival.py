"""Scores of a Cox model, from the core's risk sets. Each takes z of shape (λ, rows)."""

import numpy as np

from jaxreg import losses
from jaxreg._native.adapter import loss_of


def held_out_deviance(
    loss: losses.Cox, y: np.ndarray, train: np.ndarray, test: np.ndarray, z: np.ndarray
) -> np.ndarray:
    """What rows of the weights ``test`` add to the deviance of ``train``, per unit of weight.

    Risk sets of held-out rows alone would be too small (Verweij and van Houwelingen, 1993).
    """
    cox, z = loss_of(loss, y), np.ascontiguousarray(z, float)
    with np.errstate(invalid="ignore"):  # both may be infinite
        gain: np.ndarray = np.subtract(cox.deviances(train + test, z), cox.deviances(train, z))
    gain /= test.sum()
    return gain


def concordances(y: np.ndarray, weights: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Harrell's C; NaN where no two rows can be compared."""
    return np.array(loss_of(losses.Cox(), y).concordances(weights, np.ascontiguousarray(z, float)))
