"""The prox of a smooth penalty. Solvers never need it: they add such a penalty to the loss."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._core.arrays import epsilon, norm, repeat_while
from jaxreg._penalties.composite import Composite

_MOST_ENTRIES = 4096
_MAX_STEPS = 100


def smooth_prox(penalty: Composite, point: Array, step: Array) -> Array:
    """By damped Newton steps on a dense Hessian; NaN if they fail."""
    if point.size > _MOST_ENTRIES:
        raise ValueError(
            f"the prox of {penalty.smooth[0].atom.name} takes at most {_MOST_ENTRIES} entries, "
            f"not {point.size}; jr.minimize and jr.fit have no such limit"
        )
    start, eps = point.ravel(), epsilon(point)

    def miss(x: Array) -> Array:
        gradient = jax.grad(lambda x: penalty.smooth_value(x) + penalty.cost(x))(
            x.reshape(point.shape)
        )
        return x - start + step * jnp.ravel(gradient)

    def improve(state: tuple[Array, Array]) -> tuple[Array, Array]:
        x = state[0]
        move = jnp.linalg.solve(jax.jacfwd(miss)(x), miss(x))
        lengths = 0.5 ** jnp.arange(30, dtype=x.dtype)
        misses = jax.vmap(lambda length: norm(miss(x - length * move)))(lengths)
        return x - lengths[jnp.nanargmin(misses)] * move, norm(move)

    def unsettled(state: tuple[Array, Array]) -> Array:
        return state[1] > math.pow(eps, 0.6) * (norm(state[0]) + norm(start))

    def solve(_: object, x: Array) -> Array:
        end, _ = repeat_while(unsettled, improve, (x, jnp.array(jnp.inf, x.dtype)), _MAX_STEPS)
        return jnp.where(unsettled(end), jnp.nan, end[0])

    x: Array = lax.custom_root(
        miss, start, solve, lambda g, b: jnp.linalg.solve(jax.jacfwd(g)(b), b)
    )
    return x.reshape(point.shape)
