"""The length of a Newton step on the augmented Lagrangian.

A step may end just past a kink, where the curvature jumps by many orders. Finding that takes many
trials, so they use a quadratic model of the loss, and the loss itself only checks the result.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._core.arrays import epsilon, repeat_while, select
from jaxreg._solvers.splitting.lagrangian import Duals

_MOST_TRIALS = 60


class _Bracket(NamedTuple):
    trial: Array
    short: Array
    long: Array
    long_slope: Array
    is_found: Array
    changes: Duals  # at length 1


def model_length(
    rise: Callable[[Array], tuple[Array, Duals]], fall: Array, like: Duals
) -> tuple[Array, Duals]:
    """A length up to 1 at which the slope is near 0, and the multipliers' changes at length 1.

    ``rise(length)`` gives how far the slope has risen from −``fall``, and those changes.
    """

    def narrow(old: _Bracket) -> _Bracket:
        trial, (risen, changes) = old.trial, rise(old.trial)
        slope, changes = risen - fall, select(trial == 1, changes, old.changes)
        is_found = (slope <= 0.1 * fall) & ((slope >= -0.1 * fall) | (trial == 1))
        is_short = is_found | (slope < 0)
        short, long = jnp.where(is_short, trial, old.short), jnp.where(is_short, old.long, trial)
        # Past the last kink the slope is a line, whose root two long trials give.
        root = trial - slope * (old.long - trial) / (old.long_slope - slope)
        is_usable = ~is_short & (root > short) & (root < long)
        middle = jnp.where(short > 0, jnp.sqrt(short * long), long / 4)
        long_slope = jnp.where(is_short, old.long_slope, slope)
        trial = jnp.where(is_usable, root, middle)
        return _Bracket(trial, short, long, long_slope, is_found, changes)

    one = jnp.ones_like(fall)
    start = _Bracket(one, 0 * one, one, one * jnp.nan, ~(fall > 0), like)
    end, _ = repeat_while(lambda each: ~each.is_found, narrow, start, _MOST_TRIALS)
    return end.short, end.changes


def trusted_length(
    loss: Callable[[Array], Array],
    start: tuple[Array, Array, Array],
    move: Array,
    length: Array,
    allowed: Array,
    scale: Array,
) -> Array:
    """Halve ``length`` until the loss's slope rises by no more than is ``allowed``; or give 0.

    ``start`` is x, with the loss and its gradient there. The loss's values are of this ``scale``.
    """
    x, value, gradient = start

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        length = state[0] / 2
        new_value, new_gradient = jax.value_and_grad(loss)(x + length * move)
        excess = new_value - value - length * jnp.sum(gradient * move)
        is_level = jnp.sum((new_gradient - gradient) * move) <= allowed
        return length, is_level & (excess <= length * allowed / 2 + epsilon(x) ** 0.5 * scale)

    (length, is_found), _ = repeat_while(
        lambda state: ~state[1], attempt, (2 * length, jnp.array(False)), _MOST_TRIALS
    )
    return jnp.where(is_found, length, 0)
