"""Each row's loss at a fit, with its derivatives."""

import contextlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg import losses
from jaxreg._core.arrays import lead
from jaxreg._core.boundary import EXACT
from jaxreg._native.adapter import derivatives
from jaxreg.losses._coupling import convexified
from jaxreg.losses._links import predicted_mean


def computing_for(loss: losses.Loss) -> contextlib.AbstractContextManager[None]:
    """Float64 for a user's own loss. A built-in one needs no XLA."""
    return contextlib.nullcontext() if loss._is_built_in else EXACT.computing()


class RowTerms(NamedTuple):
    """Arrays have the axes (rows[, outputs[, outputs]]). Rows of weight 0 hold zeros, but for z."""

    deviance: Any
    z: Any
    slope: Any
    hessian: Any  # ∂²loss/∂z²
    response: Any  # −∂²loss/∂z∂y · ∂ŷ/∂z, which is ``hessian`` for a canonical link

    @classmethod
    def at(cls, loss: losses.Loss, y: np.ndarray, z: np.ndarray, is_used: np.ndarray) -> "RowTerms":
        def of_used(values: Any) -> Any:
            return np.where(lead(is_used, values), values, 0)

        with np.errstate(all="ignore"):
            deviance = np.reshape(loss._deviances(y, z), (len(z), -1)).sum(axis=1)
            slope, hessian = derivatives(loss, y, z)
            response = hessian
            if loss._is_joint and not loss._is_built_in:
                diagonal, cross = convexified(hessian)
                response = hessian = cross + _as_matrices(diagonal)
            elif not (loss._is_built_in or loss._is_classifier):
                response = _as_matrices(np.asarray(_response(loss, y, z)))
            elif not (loss._is_classifier or loss._is_of_residual or type(loss) is losses.Poisson):
                response = derivatives(loss, predicted_mean(loss, z), z)[1]
            flat = z.reshape(len(z), -1)
            return cls(of_used(deviance), flat, of_used(slope), of_used(hessian), of_used(response))


def _as_matrices(diagonals: np.ndarray) -> np.ndarray:
    diagonals = diagonals.reshape(len(diagonals), -1)
    return np.asarray(diagonals[..., None] * np.eye(diagonals.shape[1]))


@jax.jit
def _response(loss: losses.Loss, y: Array, z: Array) -> Array:
    ones = jnp.ones_like(z)
    _, mixed = jax.jvp(lambda y: loss._expand(y, z).slope, (y,), (ones,))
    response: Array = -mixed * jax.jvp(loss.mean, (z,), (ones,))[1]
    return response
