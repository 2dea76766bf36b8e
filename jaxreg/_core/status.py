"""How a solve ended."""

import enum

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


class ConvergenceWarning(UserWarning):
    """A solve ended without a proof of convergence."""


class Status(enum.IntEnum):
    """How a solve ended. Arrays of statuses hold these integers."""

    CONVERGED = 0
    MAX_STEPS = 1
    DIVERGED = 2
    STALLED = 3
    NO_MINIMIZER = 4
    INFEASIBLE = 5
    STOPPED_EARLY = 6
    INTERPOLATED = 7


ADVICE = {
    Status.MAX_STEPS: "the step budget ran out; raise max_steps (epochs for SGD) or tol, "
    "or standardize the data",
    Status.DIVERGED: "the objective diverged or is not finite; lower the step size, and check "
    "that the loss is finite at the start and does not overflow, and that the constraints can be "
    "met",
    Status.STALLED: "tol is below what this floating-point precision can certify; centre and "
    "scale the columns, use float64, or raise tol",
    Status.NO_MINIMIZER: "no minimizer exists: unpenalized coefficients grow without bound, as "
    "they do on separable classes or a group of all-zero counts; penalize them. If a loss of your "
    "own falls without bound, make it NaN outside its domain, as a Cholesky factor is and slogdet "
    "is not",
    Status.INFEASIBLE: "the constraints contradict each other, so no point meets them all",
}


def unfinished(residual: Array, tol: ArrayLike) -> Array:
    """Whether another step could help. A NaN residual ends the solve."""
    return residual > jnp.maximum(tol, jnp.finfo(residual.dtype).eps)


def status_of(residual: Array, tol: ArrayLike) -> Array:
    """The status of a solve that stopped at ``residual``, which is never below the epsilon."""
    short = jnp.where(unfinished(residual, tol), Status.MAX_STEPS, Status.STALLED)
    status = jnp.where(residual <= tol, Status.CONVERGED, short)
    return jnp.where(jnp.isnan(residual), Status.DIVERGED, status).astype(jnp.int32)
