"""How far to go along a Newton step."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._core.arrays import epsilon, repeat_while
from jaxreg._newton.assessment import Assessment
from jaxreg._newton.lanes import Lane, Model
from jaxreg._penalties.composite import Composite

_MAX_HALVINGS = 60
_BISECTIONS = 18  # of the length's logarithm


def between(penalty: Composite, w: Array, target: Array, length: Array) -> Array:
    form = penalty.separable
    partway = jnp.clip(w + length * (target - w), form.lower, form.upper)
    return jnp.where(length == 1, target, jnp.where(length == 0, w, partway))


def sufficient_length(model: Model, lane: Lane, old: Assessment, target: Array, dz: Array) -> Array:
    """Armijo backtracking. A step that overflows is halved like any other; 0 if none will do."""
    penalty = lane.penalty
    smooth = jnp.sum(jax.grad(penalty.smooth_value)(old.w) * (target - old.w))
    promised = jnp.sum(old.slopes * dz) + smooth + penalty.value(target) - penalty.value(old.w)
    # Rounding in the rows' losses, and in z, must not veto the last steps.
    slack = 64 * epsilon(dz) * old.size + jnp.sum(jnp.abs(old.slopes * old.z)) * 8 * epsilon(dz)

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        length = state[0] / 2
        w = between(penalty, old.w, target, length)
        value = lane.loss(model, old.z + length * dz) + penalty.value(w) + penalty.smooth_value(w)
        enough = value <= old.value + 1e-4 * length * jnp.minimum(promised, 0) + slack
        unseen = (jnp.abs(promised) <= slack) & (value <= old.value + 1e3 * slack)
        return length, (enough | unseen) & jnp.isfinite(value)

    start = (jnp.asarray(2, dz.dtype), jnp.array(False))
    (length, accepted), _ = repeat_while(lambda state: ~state[1], attempt, start, _MAX_HALVINGS)
    return jnp.where(accepted, length, 0)


def exact_length(model: Model, lane: Lane, old: Assessment, target: Array, dz: Array) -> Array:
    """The best length up to 1, by bisection on the slope.

    Under an envelope that is where a row enters its curved part, which halving would skip.
    """
    penalty = lane.penalty
    move = target - old.w

    def slope(length: Array) -> Array:
        rows = lane.mean(model.loss._expand(lane.y, old.z + length * dz).slope * dz)
        w = old.w + length * move
        rest: Array = jax.jvp(lambda w: penalty.cost(w) + penalty.smooth_value(w), (w,), (move,))[1]
        return rows + rest

    def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = jnp.sqrt(low * high)
        rises = slope(middle) > 0
        return jnp.where(rises, low, middle), jnp.where(rises, middle, high)

    one = jnp.ones((), dz.dtype)
    _, length = lax.fori_loop(0, _BISECTIONS, halve, (epsilon(dz) * one, one))
    # Near the end, the slope is rounding noise, and the whole step is right.
    whole = sufficient_length(model, lane, old, target, dz) == 1
    return jnp.where(whole, 1, length)
