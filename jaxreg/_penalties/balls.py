"""Norm balls and the simplex, each taken over all the leaves together."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxreg._core.arrays import Layout, divide, epsilon, magnitude, norm, repeat_while, sqrt
from jaxreg._core.checks import number
from jaxreg._core.module import PyTree
from jaxreg._penalties.atom import Block
from jaxreg._penalties.composite import Composite
from jaxreg._penalties.penalty import Penalty, single

_MAX_ROOT_STEPS = 200  # both root searches are monotone, and usually end within ten


def flat(tree: PyTree) -> Array:
    return Layout.of(tree).pack(tree)


class VectorSet(Block):
    """A set of vectors onto which one can project in any diagonal metric."""

    is_constraint = True
    follows = frozenset({"l1", "l2", "weighted l2", "sign"})

    def contains(self, x: Array, slack: float) -> Array:
        raise NotImplementedError

    def project(self, x: Array, steps: Array) -> Array:
        raise NotImplementedError

    def value(self, params: PyTree, strength: Array) -> Array:
        x = flat(params)  # the slack admits what `project` returns, rounding included
        return jnp.where(self.contains(x, epsilon(x) ** (2 / 3)), 0, jnp.inf).astype(x.dtype)

    def prox(self, params: PyTree, steps: PyTree, strength: Array) -> PyTree:
        step = flat(steps)  # a projection depends only on the ratios of the steps
        relative = jnp.where(step.max() > 0, divide(step, step.max()), 1)
        return Layout.of(params).unpack(self.project(flat(params), relative))

    def metric(self, steps: PyTree) -> PyTree:
        return steps


class Ball(VectorSet):
    """{x: size(x) ≤ limit}, for a norm ``size``."""

    @property
    def limit(self) -> Array:
        raise NotImplementedError

    def size(self, x: Array) -> Array:
        raise NotImplementedError

    def dual_size(self, dual: Array) -> Array:
        raise NotImplementedError

    def onto_surface(self, x: Array, steps: Array, limit: Array) -> Array:
        raise NotImplementedError

    def equivalent_strength(self, x: Array, gradient: Array) -> Array:
        raise NotImplementedError

    def times(self, factor: Array) -> Self:
        """The ball whose bound, as the user wrote it, is ``factor`` times this one's."""
        return self._replace(**{k: factor * v for k, v in vars(self).items() if v is not None})

    def contains(self, x: Array, slack: float) -> Array:
        return self.size(x) <= self.limit * (1 + slack)

    def project(self, x: Array, steps: Array) -> Array:
        limit = self.limit
        outside = (self.size(x) > limit) & (limit > 0)
        # Stand-ins keep the unused branch, and so every derivative, finite.
        surface = self.onto_surface(jnp.where(outside, x, 2), steps, jnp.where(outside, limit, 1))
        inside = jnp.where(limit > 0, x, jnp.where(limit == 0, 0, jnp.nan))
        return jnp.where(outside, surface, inside)

    def conjugate(self, dual: PyTree, strength: Array) -> tuple[float, Array]:
        return 1.0, jnp.where(
            jnp.isinf(self.limit), jnp.inf, self.limit * self.dual_size(flat(dual))
        )

    def multiplier(self, params: PyTree, gradient: PyTree) -> Array:
        """The λ whose penalty has the same solution; exactly 0 where the ball is slack."""
        x = flat(params)
        binds = self.size(x) >= self.limit * (1 - epsilon(x) ** 0.5)
        return jnp.where(binds, self.equivalent_strength(x, flat(gradient)), 0)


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

    def onto_surface(self, x: Array, steps: Array, limit: Array) -> Array:
        # The projection is x / (1 + steps·μ). Newton's method on 1/‖·‖ finds μ, in one step
        # when the steps are equal.
        def improve(mu: Array, x: Array, steps: Array, limit: Array) -> Array:
            shrunk = x / (1 + steps * mu)
            unit = shrunk / norm(shrunk)
            return mu + (norm(shrunk) / limit - 1) / jnp.sum(unit**2 * steps / (1 + steps * mu))

        fixed = lax.stop_gradient((x, steps, limit))
        mu, _ = repeat_while(
            lambda mu: norm(fixed[0] / (1 + fixed[1] * mu)) > fixed[2] * (1 + epsilon(x) ** 0.5),
            lambda mu: improve(mu, *fixed),
            jnp.zeros((), x.dtype),
            _MAX_ROOT_STEPS,
        )
        for _ in range(2):  # outside the loop, these carry exact derivatives to third order
            mu = improve(mu, x, steps, limit)
        return x / (1 + steps * mu)

    def equivalent_strength(self, x: Array, gradient: Array) -> Array:
        at_origin = jnp.where(jnp.any(gradient != 0), jnp.inf, 0)
        strength = jnp.maximum(divide(-jnp.sum(gradient * x), jnp.sum(x * x)), 0)
        return jnp.where(jnp.any(x != 0), strength, at_origin)


class L1Ball(Ball):
    name = "l1_ball"
    selects = True
    radius: Any

    @property
    def limit(self) -> Array:
        return jnp.asarray(self.radius)

    def size(self, x: Array) -> Array:
        return jnp.sum(magnitude(x))

    def dual_size(self, dual: Array) -> Array:
        return jnp.max(jnp.abs(dual))

    def onto_surface(self, x: Array, steps: Array, limit: Array) -> Array:
        return jnp.sign(x) * _onto_simplex(magnitude(x), steps, limit)

    def equivalent_strength(self, x: Array, gradient: Array) -> Array:
        return self.dual_size(gradient)


def _onto_simplex(x: Array, steps: Array, total: Array) -> Array:
    """max(x − steps·μ, 0) with the μ that makes it sum to ``total`` (Michelot's method)."""
    ratio = x / steps
    ratio = ratio - lax.stop_gradient(ratio.max())  # so that a tiny total is not rounded away

    def level(support: Array, ratio: Array, steps: Array, total: Array) -> Array:
        weights = jnp.where(support, steps, 0)
        return (jnp.sum(weights * ratio) - total) / jnp.sum(weights)

    fixed = lax.stop_gradient((ratio, steps, total))

    def prune(support: Array) -> Array:
        return support & ((fixed[0] > level(support, *fixed)) | (fixed[0] == 0))

    everything = jnp.ones(x.shape, bool)
    (_, support), _ = repeat_while(
        lambda pair: jnp.any(pair[0] != pair[1]),
        lambda pair: (pair[1], prune(pair[1])),
        (~everything, everything),
        _MAX_ROOT_STEPS,
    )
    return jnp.where(support, steps * (ratio - level(support, ratio, steps, total)), 0 * total)


def multiplier(penalty: Composite, x: Array, gradient: Array) -> Array | None:
    """The λ equivalent to the penalty's ball: None without one, a vector for several."""
    pull = penalty.separable.violation(x, gradient)
    found = [
        block.atom.multiplier(block.part(x), block.part(pull))
        for block in penalty.blocks
        if isinstance(block.atom, Ball)
    ]
    return jnp.squeeze(jnp.stack(found)) if found else None


def l2_ball(*, radius: Any = None, squared_radius: Any = None) -> Penalty:
    """The constraint ‖w‖ ≤ radius, or ‖w‖² ≤ squared_radius. Give exactly one; 0 and ∞ work.

    >>> jr.l2_ball(squared_radius=1).prox(np.array([3.0, 4.0]))
    array([0.6, 0.8])
    """
    if (radius is None) == (squared_radius is None):
        raise TypeError("l2_ball takes exactly one of radius and squared_radius")
    if radius is None:
        return single(L2Ball(None, number("squared_radius", squared_radius, finite=False)))
    return single(L2Ball(number("radius", radius, finite=False), None))


def l1_ball(radius: Any) -> Penalty:
    """The constraint ‖w‖₁ ≤ radius. A radius of 0 or ∞ works.

    >>> jr.l1_ball(2).prox(np.array([3.0, -2.0, 0.5]))
    array([ 1.5, -0.5,  0. ])
    """
    return single(L1Ball(number("radius", radius, finite=False)))
