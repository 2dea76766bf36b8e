"""A KKT residual, for any smooth loss, that does not depend on units."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._core.arrays import epsilon, scatter
from jaxreg._penalties.composite import Composite
from jaxreg._solvers.problem import Point, Problem

_PROBES = 3
_ORIGIN = 1e-6  # share of the start's size that stands in for an entry whose solution is 0


@dataclasses.dataclass(frozen=True)
class Stationarity:
    """maxⱼ |vⱼ| / (|g| + |H||x|)ⱼ: the componentwise backward error of the KKT conditions.

    v is the violation of those conditions, and g and H are the gradient and Hessian of the smooth
    part at x. Rescaling the loss, or any one parameter, leaves the ratio as it is.
    """

    problem: Problem
    penalty: Composite
    start: Array

    def calibrate(self, point: Point) -> Array:
        """Estimate |H||x| from a few finite differences in fixed, patternless directions."""
        x = point.x
        nudge = epsilon(x) ** (1 / 3)
        reach = nudge * (jnp.abs(x) + _ORIGIN * jnp.abs(self.start))

        def probe(k: Array) -> Array:
            change = jax.grad(self.problem.smooth)(x + reach * scatter(x, k)) - point.gradient
            return jnp.where(jnp.isfinite(change), jnp.abs(change), 0)

        changes = lax.map(probe, jnp.arange(1, _PROBES + 1, dtype=x.dtype))
        return jnp.max(changes / nudge, axis=0)

    def residual(self, point: Point, calibration: Array) -> Array:
        eps = epsilon(point.x)
        scale = jnp.maximum(calibration + jnp.abs(point.gradient), jnp.finfo(point.x.dtype).tiny)
        step = jnp.maximum(jnp.max(jnp.abs(point.x)), eps**2) / jnp.maximum(scale.max(), eps**4)
        violation = point.gradient
        if not self.problem.is_smooth:
            violation = self.penalty.violation(point.x, point.gradient, step)
        beyond_rounding = jnp.abs(violation) - 4 * eps * scale.max()
        return jnp.maximum(jnp.max(beyond_rounding / scale), eps)
