"""The form to which every sum of elementwise terms reduces."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreg._core.arrays import clip, divide, magnitude, namespace, shrink
from jaxreg._core.module import Module


class Taper(Module):
    """How MCP and SCAD fall short of L1: from |x| = start to stop, the slope drops at ``rate``."""

    start: Array
    stop: Array
    rate: Array

    def covered(self, size: Array) -> Array:
        return clip(size, self.start, self.stop) - self.start

    def holds(self, size: Array | np.ndarray) -> Array:
        return (self.start < size) & (self.stop > size)


class Separable(Module):
    """Σⱼ l1ⱼ|xⱼ| + ½·l2ⱼxⱼ², less a taper, on lowerⱼ ≤ xⱼ ≤ upperⱼ. Arrays are shaped like x."""

    l1: Array
    l2: Array
    lower: Array
    upper: Array
    taper: Taper | None = None  # None keeps the sum convex, and its programs short

    @classmethod
    def zero(cls, x: Array) -> Self:
        zeros = namespace(x).zeros_like(x)
        return cls(zeros, zeros, zeros - jnp.inf, zeros + jnp.inf)

    def times(self, strength: ArrayLike) -> Self:
        taper = self.taper and self.taper._replace(
            start=strength * self.taper.start, stop=strength * self.taper.stop
        )
        return self._replace(l1=strength * self.l1, l2=strength * self.l2, taper=taper)

    def entries(self, x: Array) -> Array:
        """Each entry's share of the value, bounds aside."""
        size = magnitude(x)
        sparse = self.l1 * size
        if self.taper is not None:
            covered = self.taper.covered(size)
            drop = self.taper.rate * covered
            sparse = self.sparse_slope(size) * size + drop * (self.taper.start + covered / 2)
        return sparse + 0.5 * (self.l2 * x) * x

    def value(self, x: Array) -> Array:
        outside = jnp.any((x < self.lower) | (x > self.upper))
        return jnp.where(outside, jnp.inf, jnp.sum(self.entries(x)))

    def sparse_slope(self, size: ArrayLike) -> Array:
        """The slope, in |x|, of all but the L2 term."""
        if self.taper is None:
            return self.l1
        slope = self.l1 - self.taper.rate * self.taper.covered(jnp.asarray(size))
        return jnp.where(slope > 8 * jnp.finfo(slope.dtype).eps * self.l1, slope, 0 * slope)

    def tangent(self, x: Array) -> Self:
        """The convex sum that has this one's slopes at x: a lasso in place of MCP or SCAD."""
        return self._replace(l1=self.sparse_slope(jnp.abs(x)), taper=None)

    def curvature(self, x: Array) -> Array:
        if self.taper is None:
            return self.l2
        return self.l2 - jnp.where(self.taper.holds(jnp.abs(x)), self.taper.rate, 0)

    def prox(self, x: Array, steps: ArrayLike) -> Array:
        damping, taper = 1 + steps * self.l2, self.taper
        near = shrink(x, steps * self.l1) / damping
        if taper is None:
            return clip(near, self.lower, self.upper)
        far = shrink(x, steps * self.sparse_slope(taper.stop)) / damping
        second_order, sign = damping - steps * taper.rate, jnp.sign(x)
        between = near + sign * divide(
            steps * taper.rate * (sign * near - taper.start), second_order
        )
        is_near, is_far = sign * near <= taper.start, sign * far >= taper.stop
        if_convex = jnp.where(is_near, near, jnp.where(is_far, far, between))
        # After a long step the taper is concave, so the minimum lies on one side of it.
        near, far = (
            jnp.where(is_near, near, sign * taper.start),
            jnp.where(is_far, far, sign * taper.stop),
        )
        if_convex, near, far = (clip(v, self.lower, self.upper) for v in (if_convex, near, far))
        gain = (near - far) * ((near + far) / 2 - x) + steps * (
            self.entries(near) - self.entries(far)
        )
        return jnp.where(second_order > 0, if_convex, jnp.where(gain > 0, far, near))

    def safe_steps(self, steps: Array) -> Array:
        """Steps at which every stationary point is a fixed point of `prox`."""
        return steps if self.taper is None else steps / jnp.maximum(2 * steps * self.taper.rate, 1)

    def violation(self, x: Array, gradient: Array) -> Array:
        """The smallest element of ``gradient`` + the subdifferential at x; 0 at a solution."""
        slope = gradient + self.l2 * x
        excess = self.sparse_slope(jnp.abs(x)) * jnp.sign(x)
        slope = jnp.where(x == 0, shrink(slope, self.l1), slope + excess)
        blocked = ((x <= self.lower) & (slope > 0)) | ((x >= self.upper) & (slope < 0))
        return jnp.where(blocked, 0, slope)

    def subgradients(self, x: Array) -> tuple[Array, Array]:
        """The least and the greatest at a feasible x, for a sum with no taper."""
        least = self.l2 * x + jnp.where(x > 0, self.l1, -self.l1)
        most = self.l2 * x + jnp.where(x < 0, -self.l1, self.l1)
        return jnp.where(x <= self.lower, -jnp.inf, least), jnp.where(
            x >= self.upper, jnp.inf, most
        )

    def face(self, x: Array) -> tuple[Array, Array]:
        """The box around x in which the penalty is quadratic: a point, at a kink or a bound."""
        knots = [jnp.zeros_like(x)]
        if self.taper is not None:
            knots += [jnp.sign(x) * self.taper.start, jnp.sign(x) * self.taper.stop]
        lower, upper, kinked = self.lower, self.upper, self.l1 > 0
        for knot in knots:
            lower = jnp.where(kinked & (x >= knot), jnp.maximum(lower, knot), lower)
            upper = jnp.where(kinked & (x <= knot), jnp.minimum(upper, knot), upper)
        stuck = (x <= lower) | (x >= upper)
        return jnp.where(stuck, x, lower), jnp.where(stuck, x, upper)

    def fenchel_young(self, x: Array, dual: Array) -> Array:
        """Ωⱼ(xⱼ) + Ωⱼ*(dualⱼ) − dualⱼxⱼ, for a ``dual`` at which penalized entries are finite.

        An entry that nothing holds back has no finite conjugate, and counts 0.
        """
        excess = shrink(dual, self.l1)
        best = jnp.clip(jnp.where(excess == 0, 0, excess / self.l2), self.lower, self.upper)
        rest = jnp.where(self.l1 == 0, x, jnp.clip(0, self.lower, self.upper))
        best = jnp.where(jnp.isinf(best), rest, best)
        return self.entries(x) - self.entries(best) - dual * (x - best)
