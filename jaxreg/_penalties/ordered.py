"""Total variation and monotonicity: penalties on the differences between neighbours."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._core import checks
from jaxreg._core.arrays import divide, epsilon, flat, is_complex, magnitude, sqrt
from jaxreg._core.module import Module, PyTree, static
from jaxreg._penalties.atom import Block, Term, least, read_axes
from jaxreg._penalties.face import Face, differences
from jaxreg._penalties.groups import GroupsByAxis
from jaxreg._penalties.maps import Composed, Function
from jaxreg._penalties.penalty import Penalty, single
from jaxreg._penalties.taut_string import taut_string


class Ordered(Block):
    """A sum over the neighbours along one axis of each leaf."""

    leads = True
    axis: int = static()

    def _axis(self, leaf: Array | np.ndarray) -> int:
        return _axis_of(self.name, self.axis, leaf)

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

    def by_differences(self) -> "Variation":
        return Variation.along((self.axis,))


class Gradient(Module):
    """Each entry's forward differences along some axes. One past an edge is 0.

    They lie on a new first axis, and the parts of a complex entry on a new last one.
    """

    axes: tuple[int, ...] = static()

    def __call__(self, params: PyTree) -> PyTree:
        def gradient(leaf: Array) -> Array:
            axes = [_axis_of("total_variation", axis, leaf) for axis in self.axes]
            if len(set(axes)) < len(axes):
                raise ValueError(f"axis must not repeat an axis, but is {self.axes}")
            parts = flat(leaf) if is_complex(leaf) else leaf[..., None]
            edges = [[(0, int(k == axis)) for k in range(parts.ndim)] for axis in axes]
            return jnp.stack(list(map(jnp.pad, (jnp.diff(parts, axis=k) for k in axes), edges)))

        return jax.tree.map(gradient, params)


class Lengths(GroupsByAxis):
    """The sum of the L2 norms in a `Gradient`, written out: XLA is slow to reduce a short axis."""

    def reduce(self, how: str, leaf: Array) -> Array:
        combine = {"sum": jnp.add, "min": jnp.minimum}[how]
        parts = functools.reduce(combine, jnp.unstack(leaf, axis=-1))
        return functools.reduce(combine, jnp.unstack(parts))

    def norms(self, leaf: Array) -> tuple[Array, Array]:
        return sqrt(self.reduce("sum", jnp.square(leaf))), jnp.ones((), leaf.dtype)

    def shrink(self, leaf: Array, steps: Array, strength: Array) -> Array:
        threshold, (lengths, _) = steps[0, ..., 0] * strength, self.norms(leaf)
        is_zero = (lengths <= threshold) & (threshold != 0)
        return leaf * jnp.where(is_zero, 0, 1 - divide(threshold, lengths))[..., None]


class Variation(Composed):
    """Total variation, as a norm of the `Gradient`."""

    name = "total_variation"

    @classmethod
    def along(cls, axes: tuple[int, ...]) -> "Variation":
        return cls(Term(1.0, Lengths(None, (0, -1))), Function("axis", Gradient(axes)))

    def __repr__(self) -> str:
        return f"total_variation(axis={vars(self.map)['function'].axes}, isotropic=True)"


def _axis_of(name: str, axis: int, leaf: Array | np.ndarray) -> int:
    if not -leaf.ndim <= axis < leaf.ndim:
        raise ValueError(
            f"{name} has axis={axis}, but some parameters have {leaf.ndim} axes; choose the leaves "
            "with jr.on"
        )
    return axis % leaf.ndim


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


def total_variation(axis: Any = 0, *, isotropic: bool = False) -> Penalty:
    """Σᵢ |wᵢ₊₁ − wᵢ| along ``axis`` of each leaf, which makes w constant in pieces.

    With `l1` added it is the fused lasso. Several axes give the sum of their total variations, as
    for an image. If ``isotropic``, each entry counts the L2 norm of its differences along those
    axes instead, which favours no direction of an edge. A difference past the last entry is 0.

    There is an exact prox only for real numbers and one axis. `PrimalDual` solves the rest.

    >>> jr.total_variation().prox(np.array([1.0, 2.0, 6.0, 5.0]), 2.0)
    array([2.5, 2.5, 4.5, 4.5])
    >>> print(jr.total_variation(axis=(0, 1), isotropic=True)(np.array([[0, 3], [4, 4]])))
    6.0
    """
    if not isinstance(isotropic, bool | np.bool_):
        raise TypeError(f"isotropic must be True or False, not {isotropic!r}")
    axes = read_axes(axis)
    if isotropic and len(axes) > 1:
        return single(Variation.along(axes))
    return sum((single(TotalVariation(each)) for each in axes), Penalty())


def monotone(increasing: bool = True, *, axis: int = 0) -> Penalty:
    """The constraint that w never falls along ``axis``, or never rises if not ``increasing``.

    Its prox is isotonic regression.

    >>> jr.monotone().prox(np.array([1.0, 3.0, 2.0, 4.0]))
    array([1. , 2.5, 2.5, 4. ])
    """
    if not isinstance(increasing, bool | np.bool_):
        raise TypeError(f"increasing must be True or False, not {increasing!r}")
    return single(Monotone(checks.count("axis", axis, -64), bool(increasing)))
