"""SLOPE: the sorted L1 norm."""

import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._core import checks
from jaxreg._core.arrays import magnitude
from jaxreg._penalties.atom import Norm
from jaxreg._penalties.face import Face, differences, holding, stacked
from jaxreg._penalties.penalty import Penalty, single
from jaxreg._penalties.taut_string import taut_string


class Slope(Norm):
    name = "slope"
    follows = frozenset({"l2", "sign"})
    weights: Any

    def _require(self, shape: tuple[int, ...]) -> None:
        if math.prod(shape) != len(self.weights):
            raise ValueError(
                f"slope has {len(self.weights)} weights, but parameters of shape {shape}"
            )

    def on_core(self, core: Any, shape: tuple[int, ...], is_swept: bool) -> Any:
        self._require(shape)
        return core.Slope(self.weights)

    def face(self, x: np.ndarray, slack: np.ndarray, shape: tuple[int, ...]) -> Face:
        order = np.argsort(-abs(x))
        sizes, margins = abs(x)[order], slack[order]
        # Entries of one size are tied only if their weights differ.
        runs = np.cumsum(np.append(False, -np.diff(sizes) > margins[1:] + margins[:-1]))
        firsts, lasts = np.searchsorted(runs, runs), np.searchsorted(runs, runs, "right") - 1
        is_zero = (sizes <= margins) & (self.weights[firsts] > 0)
        is_tied = ~is_zero & (self.weights[firsts] > self.weights[lasts])
        ties = differences(order[firsts[is_tied]], order[is_tied], len(x)) * np.sign(x)
        ranks = np.argsort(order)
        return Face(stacked(holding(is_zero[ranks]), ties), np.sign(x) * self.weights[ranks])

    def _sorted(self, leaf: Array) -> tuple[Array, Array]:
        """The entries' sizes from the largest down, and their places."""
        self._require(leaf.shape)
        sizes = magnitude(leaf.ravel())
        order = jnp.argsort(-lax.stop_gradient(sizes))
        return sizes[order], order

    def norm(self, leaf: Array) -> Array:
        return jnp.dot(self.weights, self._sorted(leaf)[0])

    def dual_norm(self, leaf: Array) -> Array:
        return jnp.max(jnp.cumsum(self._sorted(leaf)[0]) / jnp.cumsum(self.weights))

    def shrink(self, leaf: Array, steps: Array, strength: Array) -> Array:
        (sizes, order), factor = self._sorted(leaf), steps.ravel()[0] * strength
        pooled = taut_string(sizes - factor * self.weights, 0, jnp.inf, 0)  # non-increasing
        sizes = jnp.zeros_like(sizes).at[order].set(pooled, unique_indices=True).reshape(leaf.shape)
        shrunk = jnp.where(sizes <= 0, 0, jnp.sign(leaf) * sizes)
        return jnp.where((leaf == 0) & (factor * self.weights[-1] == 0), leaf, shrunk)

    def selects(self, ndim: int) -> bool:
        return True

    def restrict(self, features: Array, n_features: int) -> Self:
        outputs = len(self.weights) // n_features
        return self._replace(weights=self.weights[: len(features) * outputs])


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
