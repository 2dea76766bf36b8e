"""The form to which every sum of elementwise terms reduces."""

from typing import Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreg._core.arrays import clip, magnitude, shrink
from jaxreg._core.module import Module


class Separable(Module):
    """Σⱼ l1ⱼ|xⱼ| + ½·l2ⱼxⱼ² on lowerⱼ ≤ xⱼ ≤ upperⱼ. Every field has the shape of x."""

    l1: Array
    l2: Array
    lower: Array
    upper: Array

    @classmethod
    def zero(cls, x: Array) -> Self:
        zeros = jnp.zeros_like(x)
        return cls(zeros, zeros, zeros - jnp.inf, zeros + jnp.inf)

    def times(self, strength: ArrayLike) -> Self:
        return self._replace(l1=strength * self.l1, l2=strength * self.l2)

    def entries(self, x: Array) -> Array:
        """Each entry's share of the value, bounds aside."""
        return self.l1 * magnitude(x) + 0.5 * (self.l2 * x) * x

    def value(self, x: Array) -> Array:
        outside = jnp.any((x < self.lower) | (x > self.upper))
        return jnp.where(outside, jnp.inf, jnp.sum(self.entries(x)))

    def prox(self, x: Array, steps: ArrayLike) -> Array:
        return clip(shrink(x, steps * self.l1) / (1 + steps * self.l2), self.lower, self.upper)

    def violation(self, x: Array, gradient: Array) -> Array:
        """The smallest element of ``gradient`` + the subdifferential at x; 0 at a solution."""
        slope = gradient + self.l2 * x
        slope = jnp.where(x == 0, shrink(slope, self.l1), slope + self.l1 * jnp.sign(x))
        blocked = ((x <= self.lower) & (slope > 0)) | ((x >= self.upper) & (slope < 0))
        return jnp.where(blocked, 0, slope)

    def face(self, x: Array) -> tuple[Array, Array]:
        """The box around x in which the penalty is smooth: a point, at a kink or a bound."""
        kinked = self.l1 > 0
        stuck = (x <= self.lower) | (x >= self.upper) | (kinked & (x == 0))
        lower = jnp.where(kinked & (x > 0), jnp.maximum(self.lower, 0), self.lower)
        upper = jnp.where(kinked & (x < 0), jnp.minimum(self.upper, 0), self.upper)
        return jnp.where(stuck, x, lower), jnp.where(stuck, x, upper)

    def fenchel_young(self, x: Array, dual: Array) -> Array:
        """Ωⱼ(xⱼ) + Ωⱼ*(dualⱼ) − dualⱼxⱼ, for a ``dual`` at which penalized entries are finite.

        An entry that nothing holds back has no finite conjugate, and counts 0.
        """
        pull = shrink(dual, self.l1)
        best = jnp.clip(jnp.where(pull == 0, 0, pull / self.l2), self.lower, self.upper)
        rest = jnp.where(self.l1 == 0, x, jnp.clip(0, self.lower, self.upper))
        best = jnp.where(jnp.isinf(best), rest, best)
        return self.entries(x) - self.entries(best) - dual * (x - best)
