"""Anderson extrapolation: the blend of recent points that is closest to stationary.

Mai and Johansson (2020), "Anderson acceleration of proximal gradient methods".
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxreg._core.arrays import epsilon
from jaxreg._solvers.problem import Problem


def record(problem: Problem, x: Array, gradient: Array, step: Array) -> Array:
    """x, its gradient, and the proximal gradient step from it per unit of step size; stacked."""
    return jnp.stack([x, gradient, (x - problem.prox(x - step * gradient, step)) / step])


def blend(records: Array) -> Array:
    """The affine combination of ``records``, oldest first, that has the shortest step.

    Its gradient is exact for a quadratic loss, and costs no evaluation.
    """
    changes = records[-1] - records
    # The last row is the last step itself, so one product gives both sides of the system.
    steps = changes[:, 2].at[-1].set(records[-1, 2]).reshape(len(records), -1)
    products = steps @ steps.T
    system, wanted = products[:-1, :-1], products[:-1, -1:]
    ridge = jnp.where(system > 0, epsilon(system) ** 0.6 * system, 1)
    factor = lax.linalg.cholesky(
        system + ridge * jnp.eye(len(system), dtype=bool), symmetrize_input=False
    )
    for is_transposed in (False, True):
        wanted = lax.linalg.triangular_solve(
            factor, wanted, left_side=True, lower=True, transpose_a=is_transposed
        )
    return records[-1] - jnp.tensordot(wanted[:, 0], changes[:-1], 1)
