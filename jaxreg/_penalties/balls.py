"""The L2 and L1 balls."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxreg._core.arrays import divide, epsilon, magnitude, norm, repeat_while, rescaling, sqrt
from jaxreg._core.checks import number
from jaxreg._penalties.bounded import MAX_ROOT_STEPS, Ball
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

    def onto_surface(self, x: Array, steps: Array, limit: Array) -> Array:
        # The projection is limit·u / (c + steps·μ), for u = x/‖x‖ and c = limit/‖x‖: in these
        # terms nothing overflows. Newton's method on 1/‖·‖ finds μ, from below.
        def improve(mu: Array, u: Array, c: Array, steps: Array) -> Array:
            shrunk = u / (c + steps * mu)
            length = norm(shrunk)
            return mu + (length - 1) / jnp.sum((shrunk / length) ** 2 * steps / (c + steps * mu))

        factor = rescaling(jnp.max(jnp.abs(x)))
        length = norm(factor * x)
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
