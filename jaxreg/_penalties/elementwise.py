"""L1, L2, the elastic net, and bounds."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxreg._core.arrays import namespace
from jaxreg._core.checks import is_traced, number, require, strengths
from jaxreg._core.labels import axis_names
from jaxreg._core.module import PyTree
from jaxreg._penalties.atom import Elementwise, PerEntry, Spread, Term
from jaxreg._penalties.penalty import Penalty, single
from jaxreg._penalties.separable import Separable


def penalty_weights(weights: PyTree) -> PerEntry | None:
    """Check a ``weights`` argument."""
    if weights is None:
        return None
    given = PerEntry.of("weights", weights)
    return given._replace(values=jax.tree.map(lambda v: strengths("weights", v), given.values))


class L1(Elementwise):
    name = "l1"
    weights: PerEntry | None

    @property
    def trait(self) -> str:
        return "l1"

    def add_to(self, form: Separable, strength: Array, spread: Spread) -> Separable:
        return form._replace(l1=form.l1 + strength * spread(self.weights, 0))


class L2(Elementwise):
    name = "l2"
    is_smooth = is_quadratic = True
    weights: PerEntry | None

    @property
    def trait(self) -> str:
        return "l2" if self.weights is None else "weighted l2"

    def add_to(self, form: Separable, strength: Array, spread: Spread) -> Separable:
        return form._replace(l2=form.l2 + strength * spread(self.weights, 0))


class Box(Elementwise):
    name = "box"
    is_constraint = keeps_units = True
    lower: PerEntry
    upper: PerEntry

    @property
    def trait(self) -> str:
        return "box"

    def add_to(self, form: Separable, strength: Array, spread: Spread) -> Separable:
        xp = namespace(form.lower)
        lower = xp.maximum(form.lower, spread(self.lower, -np.inf))
        upper = xp.minimum(form.upper, spread(self.upper, np.inf))
        # An empty set must fail, not clip.
        empty = xp.where(lower <= upper, 0, np.nan).astype(lower.dtype)
        return form._replace(
            l1=form.l1 + empty, l2=form.l2 + empty, lower=lower + empty, upper=upper + empty
        )


class Nonnegative(Box):
    name = "nonnegative"

    @property
    def trait(self) -> str:
        return "sign"

    def __repr__(self) -> str:
        return "nonnegative()"


def l1(weights: PyTree = None) -> Penalty:
    """The lasso penalty Σⱼ weightsⱼ·|wⱼ|.

    ``weights`` is an array that matches the leading axes of the parameters, or a pytree of such
    arrays and scalars. A weight of 0 leaves an entry free. Weights are never rescaled.

    >>> jr.l1().prox(np.array([3.0, -0.5]), 1.0)
    array([2., 0.])
    """
    return single(L1(penalty_weights(weights)))


def l2(weights: PyTree = None) -> Penalty:
    """The ridge penalty ½·Σⱼ weightsⱼ·wⱼ², with ``weights`` as in `l1`.

    >>> print(jr.l2(weights=[1, 0])(np.array([3.0, 4.0])))
    4.5
    """
    return single(L2(penalty_weights(weights)))


def elastic_net(l1_ratio: Any, weights: PyTree = None) -> Penalty:
    """Σⱼ weightsⱼ·(r·|wⱼ| + (1 − r)/2·wⱼ²), for r = ``l1_ratio`` in [0, 1].

    >>> jr.elastic_net(0.5).prox(np.array([2.0, 0.25]), 1.0)
    array([1., 0.])
    """
    ratio = number("l1_ratio", l1_ratio, most=1)
    return l1(weights).__mul__(ratio) + l2(weights).__mul__(1 - ratio)


def box(lower: PyTree = None, upper: PyTree = None) -> Penalty:
    """The constraint lower ≤ w ≤ upper. Bounds are shaped as `l1`'s weights; None is no bound.

    >>> jr.box(-1, [1, 2]).prox(np.array([-5.0, 5.0]))
    array([-1.,  2.])
    """
    low = PerEntry.of("lower", -np.inf if lower is None else lower)
    high = PerEntry.of("upper", np.inf if upper is None else upper)
    lows, highs = jax.tree.leaves(low), jax.tree.leaves(high)
    for leaf in lows:
        require("lower", leaf, leaf < np.inf, "a number below infinity", "entry")
    for leaf in highs:
        require("upper", leaf, leaf > -np.inf, "a number above -infinity", "entry")
    alike = len({jax.tree.structure(low.values), jax.tree.structure(high.values)}) == 1
    alike &= axis_names(lower) == axis_names(upper) or np.isscalar(lower) or np.isscalar(upper)
    if not is_traced((low, high)):
        pairs = zip(lows, highs, strict=True) if alike else ()
        for a, b in pairs:
            if a.shape == b.shape or () in (a.shape, b.shape):
                require("lower", a, a <= b, "at most upper", "entry")
    return single(Box(low, high))


def nonnegative() -> Penalty:
    """The constraint w ≥ 0.

    >>> jr.nonnegative().prox(np.array([-1.0, 2.0]))
    array([0., 2.])
    """
    return single(Nonnegative(PerEntry.of("lower", 0.0), PerEntry.of("upper", np.inf)))


def is_plain_ridge(penalty: Penalty) -> bool:
    """Whether the penalty is λ·½‖w‖² for some λ ≥ 0, terms of strength 0 aside."""
    return all(map(_is_ridge_or_idle, penalty._terms))


def _is_ridge_or_idle(term: Term) -> bool:
    if isinstance(term.atom, L2) and term.atom.weights is None and not term.masks:
        return True
    return not (is_traced(term.strength) or term.strength or term.atom.is_constraint)
