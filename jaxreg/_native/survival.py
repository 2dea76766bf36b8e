"""Scores of a Cox model, by the core where it can serve. Each takes z of shape (λ, rows)."""

from typing import Any

import jax
import numpy as np

from jaxreg import losses
from jaxreg._core.arrays import namespace
from jaxreg._native.adapter import loss_of
from jaxreg._native.library import core
from jaxreg.losses._risk_sets import RiskSets


def held_out_deviance(loss: losses.Cox, y: np.ndarray, train: Any, test: Any, z: Any) -> Any:
    """What rows of the weights ``test`` add to the deviance of ``train``, per unit of weight.

    Risk sets of held-out rows alone would be too small (Verweij and van Houwelingen, 1993).
    """
    is_on_host = namespace(train, test, z) is np
    cox: Any = loss_of(loss, y) if is_on_host and core() else loss._likelihood(y)

    def deviances(weights: Any) -> Any:
        if not is_on_host:
            return jax.vmap(cox.deviance, (0, None))(z, weights)
        wide = np.ascontiguousarray(z, float)
        found = cox.deviances(weights, wide) if core() else [cox.deviance(v, weights) for v in wide]
        return np.array(found)

    with np.errstate(invalid="ignore"):  # both may be infinite
        return (deviances(train + test) - deviances(train)) / test.sum()


def concordances(y: np.ndarray, weights: Any, z: Any) -> Any:
    """Harrell's C; NaN where no two rows can be compared."""
    if namespace(weights, z) is not np or core() is None:
        return RiskSets.of(y).concordance(weights, z)
    return np.array(loss_of(losses.Cox(), y).concordances(weights, np.ascontiguousarray(z, float)))
