"""Total variation and monotonicity: penalties on the differences between neighbours."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._core import checks
from jaxreg._core.arrays import epsilon, magnitude
from jaxreg._core.module import PyTree, static
from jaxreg._penalties.atom import Block, least, read_axes
from jaxreg._penalties.face import Face, differences
from jaxreg._penalties.penalty import Penalty, single
from jaxreg._penalties.taut_string import taut_string


class Ordered(Block):
    """A sum over the neighbours along one axis of each leaf."""

    leads = True
    axis: int = static()

    def _axis(self, leaf: Array | np.ndarray) -> int:
        if not -leaf.ndim <= self.axis < leaf.ndim:
            raise ValueError(
                f"{self.name} has axis={self.axis}, but some parameters have {leaf.ndim} axes; "
                "choose the leaves with jr.on"
            )
        return self.axis % leaf.ndim

    def _differences(self, leaf: Array) -> Array:
        return jnp.diff(leaf, axis=self._axis(leaf))

    def chains(self, shape: tuple[int, ...]) -> np.ndarray:
        """The places in a flattened array of this ``shape``, with a row for each sequence."""
        places = np.arange(math.prod(shape)).reshape(shape)
        along = np.moveaxis(places, self._axis(places), -1)
        return along.reshape(-1, along.shape[-1])

    def differences(self, shape: tuple[int, ...]) -> Any:
        """The sparse matrix that takes a flattened array to those between its neighbours."""
        chains = self.chains(shape)
        return differences(chains[:, :-1].ravel(), chains[:, 1:].ravel(), chains.size)

    def face(self, x: np.ndarray, slack: np.ndarray, shape: tuple[int, ...]) -> Face:
        D = self.differences(shape)
        weight, _, _ = self.of_difference(1)
        return Face(D[abs(D @ x) <= abs(D) @ slack], weight * np.sign(D @ x) @ D)

    def of_difference(self, strength: float) -> tuple[float, float, float]:
        """The L1 weight, the lower bound and the upper bound that it puts on each difference."""
        raise NotImplementedError


class TotalVariation(Ordered):
    name = "total_variation"
    is_finite = True

    def value(self, params: PyTree, strength: Array) -> Array:
        sizes = (magnitude(self._differences(leaf)) for leaf in jax.tree.leaves(params))
        return strength * sum(map(jnp.sum, sizes))

    def prox(self, params: PyTree, steps: PyTree, strength: Array) -> PyTree:
        width = least(steps) * strength
        return jax.tree.map(lambda leaf: taut_string(leaf, -width, width, self._axis(leaf)), params)

    def of_difference(self, strength: float) -> tuple[float, float, float]:
        return strength, -np.inf, np.inf

    def on_core(self, core: Any, shape: tuple[int, ...], is_swept: bool) -> Any:
        chains = self.chains(shape)
        return core.TotalVariation(chains.ravel(), chains.shape[1])


class Monotone(Ordered):
    name = "monotone"
    is_constraint = keeps_units = True
    increasing: bool = static()

    def value(self, params: PyTree, strength: Array) -> Array:
        def holds(leaf: Array) -> Array:
            rises = self._differences(leaf if self.increasing else -leaf)
            return jnp.all(rises >= -(epsilon(leaf) ** (2 / 3)) * jnp.abs(leaf).max(initial=0))

        holding = jnp.stack([holds(leaf) for leaf in jax.tree.leaves(params)])
        return jnp.where(holding.all(), 0, jnp.inf).astype(strength.dtype)

    def prox(self, params: PyTree, steps: PyTree, strength: Array) -> PyTree:
        def project(leaf: Array) -> Array:
            sign, axis = 1 if self.increasing else -1, self._axis(leaf)
            rising = taut_string(sign * leaf, -jnp.inf, 0, axis)
            fixed = lax.stop_gradient(rising)  # rounding may have swapped two equal levels
            return sign * (rising + (lax.cummax(fixed, axis) - fixed))

        return jax.tree.map(project, params)

    def of_difference(self, strength: float) -> tuple[float, float, float]:
        return (0, 0, np.inf) if self.increasing else (0, -np.inf, 0)


def total_variation(axis: Any = 0) -> Penalty:
    """Σᵢ |wᵢ₊₁ − wᵢ| along ``axis`` of each leaf, which makes w constant in pieces.

    With `l1` added it is the fused lasso. Several axes give the sum of their total variations, as
    for an image. That sum has no exact prox, and `PrimalDual` solves it.

    >>> jr.total_variation().prox(np.array([1.0, 2.0, 6.0, 5.0]), 2.0)
    array([2.5, 2.5, 4.5, 4.5])
    """
    return sum((single(TotalVariation(each)) for each in read_axes(axis)), Penalty())


def monotone(increasing: bool = True, *, axis: int = 0) -> Penalty:
    """The constraint that w never falls along ``axis``, or never rises if not ``increasing``.

    Its prox is isotonic regression.

    >>> jr.monotone().prox(np.array([1.0, 3.0, 2.0, 4.0]))
    array([1. , 2.5, 2.5, 4. ])
    """
    if not isinstance(increasing, bool | np.bool_):
        raise TypeError(f"increasing must be True or False, not {increasing!r}")
    return single(Monotone(checks.count("axis", axis, -64), bool(increasing)))
