"""Products whose terms cancel, in more than the working precision."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._core.arrays import namespace


def _extra_bits(dtype: Any, terms: int) -> int:
    """How many leading bits of two factors give a sum of so many products with no rounding."""
    return (int(np.finfo(dtype).nmant) - terms.bit_length()) // 2


def subtract_product(Y: Any, X: Any, W: Any) -> Any:
    """Y − X·W, with `_extra_bits` more where the two cancel.

    The leading bits of X and W multiply without rounding, and the rest is small.
    """
    xp = namespace(X, W)
    bits = _extra_bits(X.dtype, X.shape[1])

    def unit(values: Any) -> Any:
        return xp.ldexp(xp.ones_like(values[0]), xp.frexp(abs(values).max(axis=0))[1])

    def leading(values: Any, unit: Any) -> Any:
        return xp.round(values / unit * 2.0**bits) / 2.0**bits * unit

    X, W = X / unit(X), W * unit(X)[:, None]
    X_head, W_head = leading(X, 1.0), leading(W, unit(W))
    exact = X_head @ W_head
    head = Y - exact if xp is np else jax.lax.optimization_barrier(Y - exact)
    # What that subtraction lost (Knuth's two-sum), so that the result is rounded only once.
    taken = head - Y
    lost = (Y - (head - taken)) - (exact + taken)
    return head + (lost - (X_head @ (W - W_head) + (X - X_head) @ W))


def uncentred(level: Any, centre: Any, coef: Any, axis: int) -> jax.Array:
    """level − centre·coef in JAX, where the features of ``coef`` are on ``axis``."""
    columns = jnp.moveaxis(coef, axis, 0)
    levels = jnp.broadcast_to(level, columns.shape[1:])
    matrices = levels.reshape(1, -1), jnp.asarray(centre)[None], columns.reshape(len(centre), -1)
    return jnp.reshape(subtract_product(*matrices), levels.shape)


def rounded_size(intercept: Any, centre: Any, coef: Any) -> Any:
    """An ``intercept`` that these functions give is off by at most ε/2 times this size."""
    xp = namespace(intercept, coef)
    leading_bit = xp.ldexp(abs(xp.sign(intercept)), xp.frexp(intercept)[1] - 1)
    return leading_bit + abs(centre) @ abs(coef) / 2.0 ** _extra_bits(coef.dtype, len(centre))
