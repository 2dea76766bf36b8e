"""A KKT residual, for any smooth loss, that does not depend on units."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreg._core.arrays import divide, epsilon, scatter, select
from jaxreg._solvers.loop import Measure
from jaxreg._solvers.problem import Point

_PROBES = 3
_RETREAT = 16  # of the probes, after one that left the loss's domain
_LEAST_SHARE = _RETREAT**-3  # any nearer, and rounding would blur them
ORIGIN = 1e-6  # share of the start's size that stands in for an entry whose solution is 0


class _Probing(NamedTuple):
    seed: Array
    share: Array  # of the usual distance from x
    value: Array  # at x
    gradient: Array
    calibration: Array


class Stationarity(Measure):
    """maxⱼ |vⱼ| / (|g| + |H||x|)ⱼ: the componentwise backward error of the KKT conditions.

    v is the violation of those conditions, and g and H are the gradient and Hessian of the smooth
    part at x. Rescaling the loss, or any one parameter, leaves the ratio as it is.
    """

    start: Array

    def calibrate(self, point: Point) -> Array:
        return self._probe(point, first_seed=1).calibration

    def check_and_calibrate(self, point: Point) -> tuple[Point, Array]:
        end = self._probe(point, first_seed=0)  # one loop, so that the loss is compiled once
        return point._replace(value=end.value, gradient=end.gradient), end.calibration

    def _probe(self, point: Point, first_seed: int) -> _Probing:
        """The probes are drawn in until they lie in the loss's domain. Seed 0 is x itself."""
        x = point.x

        def probe(old: _Probing) -> _Probing:
            # Once they are drawn in, zeros stay 0 and signs stay as they are.
            sizes = old.share * jnp.abs(x) + (old.share == 1) * ORIGIN * jnp.abs(self.start)
            is_own = old.seed == 0
            near = self.problem.at(x + ~is_own * _nudge(x) * sizes * scatter(x, old.seed))
            value, gradient = select(is_own, (near.value, near.gradient), (old.value, old.gradient))
            found = self.calibration(Point(x, value, gradient), near.gradient[None]) / old.share
            most = jnp.maximum(old.calibration, found)
            inside = _Probing(old.seed + 1, old.share, value, gradient, most)
            outside = old._replace(share=old.share / _RETREAT)
            return select(is_own | jnp.isfinite(near.value), inside, outside)

        def is_wanted(state: _Probing) -> Array:
            return (state.seed <= _PROBES) & (state.share >= _LEAST_SHARE)

        one = jnp.ones((), x.dtype)
        start = _Probing(first_seed * one, one, point.value, point.gradient, jnp.zeros_like(x))
        return lax.while_loop(is_wanted, probe, start)

    def probes(self, x: Array) -> Array:
        """A few points near x, in fixed, patternless directions."""
        reach = _nudge(x) * (jnp.abs(x) + ORIGIN * jnp.abs(self.start))
        seeds = jnp.arange(1, _PROBES + 1, dtype=x.dtype)
        return jax.vmap(lambda seed: x + reach * scatter(x, seed))(seeds)

    def calibration(self, point: Point, gradients: Array) -> Array:
        """Estimate |H||x| by finite differences, from the gradients at the probes."""
        changes = jnp.abs(gradients - point.gradient)
        return jnp.max(jnp.where(jnp.isfinite(changes), changes, 0), axis=0) / _nudge(point.x)

    def scale(self, point: Point, calibration: Array, least: ArrayLike = 0) -> Array:
        """Each entry's local scale. A block adds its mean slope, of no less work than ``least``.

        The loss may ignore an entry that a block holds, such as a missing one of a matrix.
        """
        size, scale = jnp.abs(point.x), calibration + jnp.abs(point.gradient)
        for held in self.held(point.x):
            work = jnp.sum(held * size * jnp.abs(point.gradient))
            scale += held * divide(jnp.maximum(work, least), jnp.sum(held * size))
        return scale

    def held(self, x: Array) -> list[Array]:
        """For each block, 1 at its entries and 0 elsewhere."""
        blocks = self.problem.composite.blocks
        return [block.put(block.part(jnp.ones_like(x)), jnp.zeros_like(x)) for block in blocks]

    def residual(self, point: Point, calibration: Array) -> Array:
        """It leaves out what the largest entry's rounding can hide, which is for an audit."""
        x, eps, penalty = point.x, epsilon(point.x), self.problem.composite
        scale = jnp.maximum(self.scale(point, calibration), jnp.finfo(x.dtype).tiny)
        violation = point.gradient
        if not self.problem.is_smooth:
            violation = penalty.violation(x, point.gradient, step_for(x, scale.max()))
        rounding = (16 if penalty.blocks else 4) * eps * scale.max()
        return jnp.maximum(jnp.max((jnp.abs(violation) - rounding) / scale), eps)


def step_for(x: Array, force: Array) -> Array:
    """The step at which a gradient of size ``force`` moves x by its own size."""
    eps = epsilon(x)
    return jnp.maximum(jnp.max(jnp.abs(x)), eps**2) / jnp.maximum(force, eps**4)


def _nudge(x: Array) -> float:
    return float(epsilon(x) ** (1 / 3))
