"""SLOPE: the sorted L1 norm."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._core import checks
from jaxreg._core.arrays import magnitude, repeat_while
from jaxreg._penalties.atom import Norm
from jaxreg._penalties.penalty import Penalty, single


class Slope(Norm):
    name = "slope"
    follows = frozenset({"l2", "sign"})
    weights: Any

    def _sorted(self, leaf: Array) -> tuple[Array, Array]:
        """The entries' sizes from the largest down, and their places."""
        if leaf.size != len(self.weights):
            raise ValueError(
                f"slope has {len(self.weights)} weights, but parameters of shape {leaf.shape}"
            )
        sizes = magnitude(leaf.ravel())
        order = jnp.argsort(-lax.stop_gradient(sizes))
        return sizes[order], order

    def norm(self, leaf: Array) -> Array:
        return jnp.dot(self.weights, self._sorted(leaf)[0])

    def dual_norm(self, leaf: Array) -> Array:
        return jnp.max(jnp.cumsum(self._sorted(leaf)[0]) / jnp.cumsum(self.weights))

    def shrink(self, leaf: Array, steps: Array, strength: Array) -> Array:
        (sizes, order), factor = self._sorted(leaf), steps.ravel()[0] * strength
        pooled = _falling(sizes - factor * self.weights)
        sizes = jnp.zeros_like(sizes).at[order].set(pooled, unique_indices=True).reshape(leaf.shape)
        shrunk = jnp.where(sizes <= 0, 0, jnp.sign(leaf) * sizes)
        return jnp.where((leaf == 0) & (factor * self.weights[-1] == 0), leaf, shrunk)

    def selects(self, ndim: int) -> bool:
        return True

    def restrict(self, features: Array, n_features: int) -> Self:
        outputs = len(self.weights) // n_features
        return self._replace(weights=self.weights[: len(features) * outputs])


def _falling(values: Array) -> Array:
    """The nearest non-increasing sequence, by pooling all adjacent violators at once."""

    def means(values: Array, starts: Array) -> Array:
        pools = jnp.cumsum(starts) - 1
        both = jnp.stack([values, jnp.ones_like(values)], axis=1)
        totals, counts = jax.ops.segment_sum(both, pools, len(values), True)[pools].T
        return totals / counts

    def merge(state: tuple[Array, Array]) -> tuple[Array, Array]:
        levels = means(lax.stop_gradient(values), state[0])
        rises = jnp.diff(levels, prepend=jnp.inf) > 0
        return state[0] & ~rises, rises.any()

    start = jnp.ones(values.shape, bool), jnp.array(True)
    (starts, _), _ = repeat_while(lambda state: state[1], merge, start, len(values))
    return means(values, starts)


def slope(weights: Any) -> Penalty:
    """Σₖ weightsₖ·(the k-th largest |w|), for non-increasing ``weights``, one for each entry.

    It sets some entries to 0 and ties others. The Benjamini–Hochberg weights for p features and a
    false discovery rate q are ``scipy.stats.norm.isf(q * np.arange(1, p + 1) / (2 * p))``.

    >>> jr.slope([2, 1, 1]).prox(np.array([4.0, -3.5, 0.5]))
    array([ 2.25, -2.25,  0.  ])
    """
    weights = checks.strengths("weights", weights)
    if weights.ndim != 1 or not weights.size:
        raise ValueError(f"weights must be a sequence of numbers, not of shape {weights.shape}")
    checks.require("weights", weights[:-1], weights[:-1] >= weights[1:], "non-increasing", "entry")
    return single(Slope(weights))
