"""argminₓ ½‖x − v‖² + Σᵢ max(lower·dᵢ, upper·dᵢ), for the differences dᵢ = xᵢ₊₁ − xᵢ.

The running sums u of x − v form a string that is pulled taut between ``lower`` and ``upper``
(Davies and Kovac, 2001). x is constant between the knots where the string touches a bound, and the
point of a straight piece that lies furthest beyond a bound is always such a knot. So each round
splits all the pieces at once, as quickhull does. That is exact, and usually takes about log n
rounds of array operations.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreg._core.arrays import epsilon, repeat_while


class _String(NamedTuple):
    sides: Array  # after each entry: 1 or −1 at a knot on the upper or the lower bound, else 0
    rest: Array  # v − x, with the knots' terms; centring it anew each round removes its rounding
    quiet_rounds: Array


def taut_string(values: Array, lower: ArrayLike, upper: ArrayLike, axis: int) -> Array:
    """The minimizer along ``axis``, for scalars lower ≤ 0 ≤ upper, one of which may be infinite."""
    lines = jnp.moveaxis(values, axis, -1)
    if lines.shape[-1] < 2:
        return values
    bounds = jnp.asarray(lower, values.dtype), jnp.asarray(upper, values.dtype)
    sides = _knots(*lax.stop_gradient((lines, *bounds)))
    levels = _means(lines + _knot_terms(sides, *bounds), _pieces(sides))
    return jnp.moveaxis(jnp.where(bounds[0] <= bounds[1], levels, jnp.nan), -1, axis)


def _knots(lines: Array, lower: Array, upper: Array) -> Array:
    length = lines.shape[-1]
    is_inner = jnp.arange(length) < length - 1

    def split(string: _String) -> _String:
        pieces = _pieces(string.sides)
        shift = _means(string.rest, pieces)
        rest = string.rest - shift
        sums = -jnp.cumsum(rest, axis=-1)
        beyond = jnp.stack([sums - upper, lower - sums], axis=-1)
        beyond = jnp.where(((string.sides == 0) & is_inner)[..., None], beyond, 0)
        furthest = jax.ops.segment_max(beyond.reshape(-1, 2), pieces.ravel(), pieces.size, True)
        rounding = 2 * epsilon(lines) * (jnp.abs(shift).sum(-1, keepdims=True) + jnp.abs(lines))
        touches = (beyond == furthest[pieces]) & (beyond > rounding[..., None])
        new = touches[..., 0].astype(jnp.int8) - touches[..., 1]
        quiet_rounds = jnp.where(touches.any(), 0, string.quiet_rounds + 1)
        return _String(string.sides + new, rest + _knot_terms(new, lower, upper), quiet_rounds)

    # No entry moves by more than the width between the bounds, so a larger jump stays one.
    jumps = jnp.roll(lines, -1, axis=-1) - lines
    is_sure = is_inner & (jnp.abs(jumps) >= 2 * (upper - lower))
    sides = jnp.where(is_sure, jnp.where(jumps < 0, -1, 1), 0).astype(jnp.int8)
    start = _String(sides, lines + _knot_terms(sides, lower, upper), jnp.int32(0))
    return repeat_while(lambda string: string.quiet_rounds < 2, split, start, 2 * length)[0].sides


def _knot_terms(sides: Array, lower: Array, upper: Array) -> Array:
    """What the knots add to the entries on either side of them."""
    sums = jnp.where(sides > 0, upper, jnp.where(sides < 0, lower, 0))
    return sums - jnp.roll(sums, 1, axis=-1)


def _pieces(sides: Array) -> Array:
    """Each entry's piece, numbered through all the lines."""
    ends = (sides != 0).astype(jnp.int32)
    firsts = jnp.arange(0, sides.size, sides.shape[-1], dtype=jnp.int32)
    return firsts.reshape(*sides.shape[:-1], 1) + jnp.cumsum(ends, axis=-1, dtype=jnp.int32) - ends


def _means(values: Array, pieces: Array) -> Array:
    """The mean of each entry's piece."""
    both = jnp.stack([values.ravel(), jnp.ones(values.size, values.dtype)], axis=1)
    totals = jax.ops.segment_sum(both, pieces.ravel(), values.size, True)[pieces]
    return totals[..., 0] / totals[..., 1]
