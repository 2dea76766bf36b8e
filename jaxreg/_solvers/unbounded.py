"""The evidence that an objective falls without bound.

Iterates that run away point along a ray. The objective is followed on it to the end of the
floating-point range, and must never level off. So a logarithm counts, and a logistic tail does not.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreg._core.arrays import epsilon

_STRIDE = 16  # each trial is so many times as far out as the last
_LEAST_SHARE = 0.99  # of the last fall, that the next must reach
_SMALL = 0.01  # of the largest entry; a smaller one is taken to have settled


class _Ray(NamedTuple):
    factor: Array
    height: Array
    fall: Array  # to that height; NaN once the objective has levelled off


def has_run_away(last: Array, x: Array, height: Array) -> Array:
    """Whether x grew far faster since the ``last`` than a solver's steps do near a minimum."""
    before = jnp.abs(last).max()
    after = jnp.abs(x).max()
    has_grown: Array = (before > 0) & (after * epsilon(x) ** 0.5 > before)
    return has_grown | _is_at_end(after, height)


def falls_forever(
    objective: Callable[[Array], Array], x: Array, height: Array, is_due: Array
) -> Array:
    """Whether ``objective``, which has this ``height`` at x, falls without bound beyond x.

    It is False, at no cost, unless the question ``is_due``.
    """
    size = jnp.abs(x).max()

    def go_on(ray: _Ray) -> _Ray:
        factor = _STRIDE * ray.factor
        height = objective(jnp.where(jnp.abs(x) > _SMALL * size, factor * x, x))
        fall = ray.height - height
        return _Ray(factor, height, jnp.where(fall > _LEAST_SHARE * ray.fall, fall, jnp.nan))

    def is_open(ray: _Ray) -> Array:
        return (ray.fall == 0) | ((ray.fall > 0) & ~_is_at_end(ray.factor * size, ray.height))

    start = _Ray(jnp.ones_like(size), height, jnp.where(is_due, 0 * height, jnp.nan))
    return lax.while_loop(is_open, go_on, start).fall > 0


def _is_at_end(size: Array, height: Array) -> Array:
    """Whether squares would soon overflow."""
    largest = float(jnp.finfo(size.dtype).max)
    return jnp.logical_or(size > largest**0.4, height < -(largest**0.75))
