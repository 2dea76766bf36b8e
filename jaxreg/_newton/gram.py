"""The squared loss on Gram matrices: many splits, targets and λ at once, by matrix products."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._backend import Cells
from jaxreg._core.arrays import divide, epsilon, sqrt
from jaxreg._core.status import status_of
from jaxreg._designs.system import System
from jaxreg._newton.certificate import Magnitudes, certify
from jaxreg._newton.hessian import Unfactored
from jaxreg._newton.lanes import scaled_penalty
from jaxreg._newton.quadratic import Minimum, Quadratic, minimize_quadratic
from jaxreg._penalties.penalty import Penalty

_ARRAYS_PER_CELL = 32  # alive during a step
_MATRICES = 6  # for each split
_ROUNDS = 40
_SQUARINGS = 4


def entries_of_gram(features: int, n_lams: int) -> tuple[int, int]:
    """How many numbers `solve_systems` holds at most, for each split and for each path."""
    return _MATRICES * features**2, _ARRAYS_PER_CELL * n_lams * features


@jax.jit
def solve_systems(
    systems: System, penalty: Penalty, targets: Array, lams: Array, tol: Array, max_steps: Array
) -> Cells:
    """Cells of shape (split, λ, [features,] target), from systems with a leading axis of splits."""

    def of_split(system: System) -> Cells:
        xx, yx, yy = system.scaled()
        hessian, flattest = Unfactored(jnp.maximum(xx.diagonal(), 0), xx), least_curvature(xx)

        def cell(target: Array, yx: Array, yy: Array, lam: Array) -> tuple[Minimum, Array]:
            own = scaled_penalty(penalty, target, system.scale, yx).times(lam)
            norms, slope, one = sqrt(hessian.diagonal), sqrt(yy), jnp.ones_like(yy)
            sizes = Magnitudes(norms, slope, 4 * epsilon(one) * slope, one, yy / 2, jnp.int32(2))
            quadratic = Quadratic(hessian, jnp.zeros_like(yx), -yx, sizes)
            best = minimize_quadratic(quadratic, own, tol, jnp.minimum(max_steps, _ROUNDS))
            value, gradient = best.excess + own.cost(best.w), quadratic.gradient_at(best.w)
            # The proof forgives no rounding: it is the gap as it stands, or by strong convexity.
            sizes = quadratic.sizes_at(best.w, gradient)
            bare = certify(own, best.w, gradient, sizes._replace(rounding=0 * sizes.rounding))
            noise = epsilon(one) * (slope + jnp.sqrt(jnp.sum((norms * best.w) ** 2))) * norms
            bend = jnp.maximum(flattest - 8 * epsilon(one), 0) * norms**2 + own.separable.l2
            by_bend = jnp.sum(
                jnp.where(norms > 0, (jnp.abs(bare.violation) + noise) ** 2 / bend, 0)
            )
            by_gap = bare.proof + jnp.max(jnp.where(norms > 0, noise / own.separable.l1, 0))
            gap = jnp.minimum(jnp.fmin(divide(by_bend, 2 * value), by_gap), 1)
            return best._replace(residual=jnp.maximum(best.residual, gap)), value

        by_target = jax.vmap(cell, (0, 0, 0, None))
        best, value = jax.vmap(by_target, (None, None, None, 0))(targets, yx, yy, lams)
        coef, status = best.w / system.scale, status_of(best.residual, tol)
        level = system.level - coef @ system.rest
        return Cells(coef.swapaxes(1, 2), level, value, best.residual, status, best.rounds)

    return jax.vmap(of_split)(systems)


def least_curvature(xx: Array) -> Array:
    """A lower bound on the least eigenvalue of the correlations C between the columns that vary.

    It is 1/‖C⁻¹⁶‖^(1/16) in the Frobenius norm, which is within features^(1/32) of it. A GPU takes
    eigenvalues one matrix at a time, and slowly; this takes a Cholesky factor and products.
    """
    norms, identity = sqrt(xx.diagonal()), jnp.eye(len(xx), dtype=xx.dtype)
    correlations = jnp.where(identity, 1, divide(divide(xx, norms), norms[:, None]))
    power = jax.scipy.linalg.cho_solve((lax.linalg.cholesky(correlations), True), identity)
    bound = jnp.ones((), xx.dtype)
    for k in range(_SQUARINGS + 1):
        size = jnp.linalg.norm(power)
        bound, power = bound / size ** (0.5**k), (power / size) @ (power / size)
    # The factor is that of a matrix within this distance. It is NaN where that is singular.
    return jnp.fmax(bound - len(xx) ** 0.5 * epsilon(xx), 0)
