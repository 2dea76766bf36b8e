"""Losses with a kink, by the method of multipliers.

Newton steps minimize a smooth envelope of the loss, which is then moved by its own slopes. The
envelopes' minimizers reach the true one at a fixed width, so the answer is not smoothed.
"""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jaxreg import losses
from jaxreg._core.arrays import epsilon, shrink

_NARROWING = 0.2


class Envelope(losses.Loss):
    """The largest u·(z − knot) − tube·|u| − ½·width·(u − multiplier)² over the slopes u of
    ``exact``.

    A constant is added, so that its least value is 0.
    """

    exact: losses._Kinked
    multipliers: Array  # shaped like z
    width: Array
    slack: Array  # the rows' share of the duality gap when it was last moved

    def __call__(self, y: Any, z: Any) -> Array:
        return self._expand(y, z).value

    def _rows(self, y: Array, z: Array) -> Array:
        return self(y, z)

    def _expand(self, y: Array, z: Array) -> losses._Expansion:
        knot, lower, upper, _, tube = self.exact._pieces(y)
        free = self.multipliers + (z - knot) / self.width
        is_curved: Any = True
        if tube is not None:
            is_curved = jnp.abs(free) >= tube / self.width
            free = shrink(free, tube / self.width)
        slope = jnp.clip(free, lower, upper).astype(z.dtype)
        value = self.width * slope * (free - slope / 2)
        return losses._Expansion(value, slope, (is_curved & (free == slope)) / self.width)

    def row_gaps(self, y: Array, z: Array) -> Array:
        """Each row's share of the exact problem's duality gap, with the slopes as dual point."""
        knot, *_, tube = self.exact._pieces(y)
        slope = self._expand(y, z).slope
        miss = z - knot if tube is None else z - knot - jnp.sign(slope) * tube
        gaps: Array = self.exact(y, z) - slope * miss
        return gaps

    def moved(self, y: Array, z: Array, slack: Array, scale: Array) -> Self:
        """The next envelope. It narrows while the gap falls slowly, unless z of this ``scale``
        would then be too coarse to give the slopes."""
        narrower = jnp.maximum(_NARROWING * self.width, epsilon(z) ** 0.5 * scale)
        width = jnp.where(slack > 0.03 * self.slack, jnp.minimum(narrower, self.width), self.width)
        return self._replace(multipliers=self._expand(y, z).slope, width=width, slack=slack)
