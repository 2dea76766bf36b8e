"""The L2 and L1 balls."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._core.arrays import (
    Layout,
    divide,
    epsilon,
    flat,
    magnitude,
    norm,
    repeat_while,
    rescaling,
    sqrt,
)
from jaxreg._core.checks import number
from jaxreg._core.module import PyTree
from jaxreg._penalties.atom import read_axes
from jaxreg._penalties.bounded import MAX_ROOT_STEPS, Ball, Bounded
from jaxreg._penalties.face import Face, holding, members, stacked
from jaxreg._penalties.groups import GroupsByAxis
from jaxreg._penalties.penalty import Penalty, single
from jaxreg._penalties.simplex import onto_simplex


class L2Ball(Ball):
    name = "l2_ball"
    radius: Any
    squared_radius: Any

    @property
    def limit(self) -> Array:
        if self.radius is not None:
            return jnp.asarray(self.radius)
        return jnp.where(self.squared_radius >= 0, sqrt(self.squared_radius), jnp.nan)

    def size(self, x: Array) -> Array:
        return norm(x)

    def dual_size(self, dual: Array) -> Array:
        return norm(dual)

    def even_prox(self, params: PyTree, step: Array, strength: Array) -> PyTree:
        x, limit = flat(params), self.limit
        factor = rescaling(jnp.max(jnp.abs(x), initial=0))
        squares = jnp.sum(jnp.square(factor * x))
        is_outside = (sqrt(squares) / factor > limit) & (limit > 0)
        # Stand-ins keep the unused branch, and so every derivative, finite.
        direction = factor * jnp.where(is_outside, x, 0) / sqrt(jnp.where(is_outside, squares, 1))
        surface = jnp.where(is_outside, limit, 1) * direction
        return Layout.of(params).unpack(jnp.where(is_outside, surface, self.if_inside(x)))

    def contains(self, x: Array, slack: float) -> Array:
        # In the limit's units, a square that overflows or vanishes does not change the answer.
        limit = self.limit.astype(x.dtype)
        factor = rescaling(limit)
        length: Array = sqrt(jnp.sum(jnp.square(factor * x)))
        return length <= factor * limit * (1 + slack)

    def onto_surface(self, x: Array, steps: Array, limit: Array) -> Array:
        # The projection is limit·u / (c + steps·μ), for u = x/‖x‖ and c = limit/‖x‖: in these
        # terms nothing overflows. Newton's method on 1/‖·‖ finds μ, from below.
        def improve(mu: Array, u: Array, c: Array, steps: Array) -> Array:
            shrunk = u / (c + steps * mu)
            length = norm(shrunk)
            return mu + (length - 1) / jnp.sum((shrunk / length) ** 2 * steps / (c + steps * mu))

        factor = rescaling(jnp.max(jnp.abs(x)))
        length: Array = sqrt(jnp.sum(jnp.square(factor * x)))
        u, c = factor * x / length, factor * limit / length
        fixed = lax.stop_gradient((u, c, steps))
        mu, _ = repeat_while(
            lambda mu: norm(fixed[0] / (fixed[1] + fixed[2] * mu)) > 1 + epsilon(x) ** 0.5,
            lambda mu: improve(mu, *fixed),
            ((1 - fixed[1]) / fixed[2].max()).astype(x.dtype),
            MAX_ROOT_STEPS,
        )
        for _ in range(2):  # outside the loop, these carry exact derivatives to third order
            mu = improve(mu, u, c, steps)
        return limit * (u / (c + steps * mu))

    def equivalent_strength(self, x: Array, gradient: Array) -> Array:
        at_origin = jnp.where(jnp.any(gradient != 0), jnp.inf, 0)
        length = norm(x)
        strength = jnp.maximum(divide(-jnp.sum(gradient * divide(x, length)), length), 0)
        return jnp.where(jnp.any(x != 0), strength, at_origin)

    def share_used(self, x: np.ndarray) -> float:
        squares = np.vdot(x, x)
        return float(
            squares / self.squared_radius if self.radius is None else squares**0.5 / self.radius
        )

    def face(self, x: np.ndarray, slack: np.ndarray, shape: tuple[int, ...]) -> Face:
        return self.face_of_slices(np.zeros(len(x), int), x, slack)

    def face_of_slices(self, slices: np.ndarray, x: np.ndarray, slack: np.ndarray) -> Face:
        """With a ball for each slice, given each entry's."""
        radius = math.sqrt(self.squared_radius) if self.radius is None else self.radius
        sums = members(slices, slices.max() + 1)
        binds = np.sqrt(sums @ (abs(x) + slack) ** 2) >= radius
        return Face(
            holding(np.full(len(x), radius == 0)), spheres=sums[binds] if binds.any() else None
        )

    def bound_on_core(self, core: Any, is_swept: bool) -> Any:
        if self.radius is None:
            return core.Bound(math.sqrt(self.squared_radius), 0.5 * is_swept)
        return core.Bound(float(self.radius), 1.0 * is_swept)

    def on_core(self, core: Any, shape: tuple[int, ...], is_swept: bool) -> Any:
        return core.L2Balls(np.zeros(math.prod(shape), int), self.bound_on_core(core, is_swept))


class _Slices(GroupsByAxis):
    name = "l2_ball"


class L2Balls(Bounded):
    """A ball for each slice along some axes."""

    name = "l2_ball"
    follows = _Slices.follows
    ball: L2Ball
    slices: _Slices

    @property
    def limit(self) -> Array:
        return self.ball.limit

    def times(self, factor: Array) -> Self:
        return self._replace(ball=self.ball.times(factor))

    def share_used(self, x: np.ndarray) -> float:
        squares = np.bincount(self.slices.membership(x.shape)[0], np.ravel(x) ** 2)
        return self.ball.share_used(np.sqrt(squares.max()))

    def size(self, x: PyTree) -> Array:
        return jnp.stack([self.slices.dual_norm(leaf) for leaf in jax.tree.leaves(x)]).max()

    def value(self, params: PyTree, strength: Array) -> Array:
        holds = self.size(params) <= self.limit * (1 + epsilon(strength) ** (2 / 3))
        return jnp.where(holds, 0, jnp.inf).astype(strength.dtype)

    def prox(self, params: PyTree, steps: PyTree, strength: Array) -> PyTree:
        def project(leaf: Array) -> Array:
            norms, limit = self.slices.spread(self.slices.norms(leaf)[0], leaf), self.limit
            is_inside, factors = (norms <= limit) & (limit > 0), rescaling(norms)
            reach = jnp.where(is_inside, 0, jnp.where(limit >= 0, limit, jnp.nan))
            return jnp.where(is_inside, leaf, reach * divide(factors * leaf, factors * norms))

        return jax.tree.map(project, params)

    def metric(self, steps: PyTree) -> PyTree:
        return self.slices.metric(steps)

    def on_core(self, core: Any, shape: tuple[int, ...], is_swept: bool) -> Any:
        slices, _ = self.slices.membership(shape)
        return core.L2Balls(slices, self.ball.bound_on_core(core, is_swept))

    def face(self, x: np.ndarray, slack: np.ndarray, shape: tuple[int, ...]) -> Face:
        return self.ball.face_of_slices(self.slices.membership(shape)[0], x, slack)

    def __repr__(self) -> str:
        return f"{repr(self.ball)[:-1]}, axis={self.slices.axis})"


class L1Ball(Ball):
    name = "l1_ball"
    radius: Any

    @property
    def limit(self) -> Array:
        return jnp.asarray(self.radius)

    def size(self, x: Array) -> Array:
        return jnp.sum(magnitude(x))

    def dual_size(self, dual: Array) -> Array:
        return jnp.max(jnp.abs(dual))

    def selects(self, ndim: int) -> bool:
        return True

    def onto_surface(self, x: Array, steps: Array, limit: Array) -> Array:
        return jnp.sign(x) * onto_simplex(magnitude(x), steps, limit)

    def equivalent_strength(self, x: Array, gradient: Array) -> Array:
        return self.dual_size(gradient)

    def share_used(self, x: np.ndarray) -> float:
        return float(abs(x).sum() / self.radius)

    def face(self, x: np.ndarray, slack: np.ndarray, shape: tuple[int, ...]) -> Face:
        binds = np.sum(abs(x) + slack) >= self.radius
        is_zero = binds & (abs(x) <= slack)
        return Face(stacked(holding(is_zero), binds * np.sign(x)[None]))

    def on_core(self, core: Any, shape: tuple[int, ...], is_swept: bool) -> Any:
        return core.L1Ball(math.prod(shape), core.Bound(float(self.radius), 1.0 * is_swept))


def l2_ball(*, radius: Any = None, squared_radius: Any = None, axis: Any = None) -> Penalty:
    """The constraint ‖w‖ ≤ radius, or ‖w‖² ≤ squared_radius. Give exactly one; 0 and ∞ work.

    With ``axis``, each norm along that axis or those axes of each leaf is bounded by itself, as in
    ``np.linalg.norm``. That is the max-norm constraint on a network's units.

    >>> jr.l2_ball(squared_radius=1).prox(np.array([3.0, 4.0]))
    array([0.6, 0.8])
    >>> jr.l2_ball(radius=1, axis=0).prox(np.array([[3.0, 0.3], [4.0, 0.4]]))
    array([[0.6, 0.3],
           [0.8, 0.4]])
    """
    if (radius is None) == (squared_radius is None):
        raise TypeError("l2_ball takes exactly one of radius and squared_radius")
    if radius is None:
        ball = L2Ball(None, number("squared_radius", squared_radius, finite=False))
    else:
        ball = L2Ball(number("radius", radius, finite=False), None)
    return single(ball if axis is None else L2Balls(ball, _Slices(None, read_axes(axis))))


def l1_ball(radius: Any) -> Penalty:
    """The constraint ‖w‖₁ ≤ radius. A radius of 0 or ∞ works.

    >>> jr.l1_ball(2).prox(np.array([3.0, -2.0, 0.5]))
    array([ 1.5, -0.5,  0. ])
    """
    return single(L1Ball(number("radius", radius, finite=False)))
