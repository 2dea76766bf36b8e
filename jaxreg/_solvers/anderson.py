"""Anderson extrapolation: the blend of recent points that is closest to stationary.

Mai and Johansson (2020), "Anderson acceleration of proximal gradient methods".
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._core.arrays import epsilon, lead
from jaxreg._solvers.problem import Problem


def record(problem: Problem, x: Array, gradient: Array, step: Array) -> Array:
    """x, its gradient, and the proximal gradient step from it per unit of step size; stacked."""
    return jnp.stack([x, gradient, (x - problem.prox(x - step * gradient, step)) / step])


def blend(records: Array, count: Array) -> tuple[Array, Array]:
    """The point and the gradient of the affine combination of ``records`` with the shortest step.

    The records fill a ring, and ``count`` of them came before the latest. The gradient is exact for
    a quadratic loss, and costs no evaluation.
    """
    slots, latest = jnp.arange(len(records), dtype=count.dtype), count % len(records)
    last, is_earlier = records[latest], (slots != latest) & (slots < count)
    # The latest row is the last step itself, so one product gives both sides of the system.
    steps = last[2] - jnp.where(lead(is_earlier, records[:, 2]), records[:, 2], 0)
    steps = steps.reshape(len(records), -1)
    products = jnp.where(is_earlier, steps @ steps.T, 0)
    system = jnp.where(is_earlier[:, None], products, 0)
    ridge = jnp.where(system > 0, epsilon(system) ** 0.6 * system, 1)
    factor = lax.linalg.cholesky(
        system + ridge * np.eye(len(records), dtype=bool), symmetrize_input=False
    )
    weights = products[latest]
    for is_transposed in (False, True):
        weights = lax.linalg.triangular_solve(
            factor, weights, left_side=True, lower=True, transpose_a=is_transposed
        )
    x, gradient = last[:2] - jnp.tensordot(weights, last[:2] - records[:, :2], 1)
    return x, gradient
