"""A KKT residual, for any smooth loss, that does not depend on units."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._core.arrays import epsilon, scatter
from jaxreg._solvers.loop import Measure
from jaxreg._solvers.problem import Point

_PROBES = 3
ORIGIN = 1e-6  # share of the start's size that stands in for an entry whose solution is 0


class Stationarity(Measure):
    """maxⱼ |vⱼ| / (|g| + |H||x|)ⱼ: the componentwise backward error of the KKT conditions.

    v is the violation of those conditions, and g and H are the gradient and Hessian of the smooth
    part at x. Rescaling the loss, or any one parameter, leaves the ratio as it is.
    """

    start: Array

    def calibrate(self, point: Point) -> Array:
        return self.calibration(point, lax.map(self.problem.at, self.probes(point.x)).gradient)

    def probes(self, x: Array) -> Array:
        """A few points near x, in fixed, patternless directions."""
        reach = _nudge(x) * (jnp.abs(x) + ORIGIN * jnp.abs(self.start))
        seeds = jnp.arange(1, _PROBES + 1, dtype=x.dtype)
        return jax.vmap(lambda seed: x + reach * scatter(x, seed))(seeds)

    def calibration(self, point: Point, gradients: Array) -> Array:
        """Estimate |H||x| by finite differences, from the gradients at the probes."""
        changes = jnp.abs(gradients - point.gradient)
        return jnp.max(jnp.where(jnp.isfinite(changes), changes, 0), axis=0) / _nudge(point.x)

    def violation(self, point: Point, scale: Array) -> Array:
        if self.problem.is_smooth:
            return point.gradient
        eps = epsilon(point.x)
        step = jnp.maximum(jnp.max(jnp.abs(point.x)), eps**2) / jnp.maximum(scale.max(), eps**4)
        violation: Array = self.problem.composite.violation(point.x, point.gradient, step)
        return violation

    def residual(self, point: Point, calibration: Array) -> Array:
        eps = epsilon(point.x)
        scale = jnp.maximum(calibration + jnp.abs(point.gradient), jnp.finfo(point.x.dtype).tiny)
        beyond_rounding = jnp.abs(self.violation(point, scale)) - 4 * eps * scale.max()
        return jnp.maximum(jnp.max(beyond_rounding / scale), eps)


def _nudge(x: Array) -> float:
    return float(epsilon(x) ** (1 / 3))
