"""The simplex."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._core.arrays import flat, repeat_while, rescaling
from jaxreg._core.checks import number
from jaxreg._core.module import PyTree
from jaxreg._penalties.bounded import MAX_ROOT_STEPS, Bounded
from jaxreg._penalties.face import Face, holding, stacked
from jaxreg._penalties.penalty import Penalty, single


class Simplex(Bounded):
    name = "simplex"
    keeps_units = True
    follows = frozenset({"l2", "weighted l2"})
    total: Any

    @property
    def limit(self) -> Array:
        return jnp.asarray(self.total)

    def size(self, x: Array) -> Array:
        return jnp.sum(x)

    def contains(self, x: Array, slack: float) -> Array:
        return jnp.all(x >= 0) & (jnp.abs(jnp.sum(x) - self.limit) <= slack * self.limit)

    def project(self, x: Array, steps: Array) -> Array:
        return onto_simplex(x, steps, jnp.where(self.total >= 0, self.total, jnp.nan))

    def share_used(self, x: np.ndarray) -> float:
        return float(x.sum() / self.total)

    def face(self, x: np.ndarray, slack: np.ndarray, shape: tuple[int, ...]) -> Face:
        return Face(stacked(holding(x <= slack), np.ones((1, len(x)))))

    def on_core(self, core: Any, shape: tuple[int, ...], is_swept: bool) -> Any:
        return core.Simplex(math.prod(shape), core.Bound(float(self.total), 1.0 * is_swept))

    def conjugate(self, dual: PyTree, strength: Array) -> tuple[float, Array]:
        return 1.0, self.total * jnp.max(flat(dual))


def onto_simplex(x: Array, steps: Array, total: Array) -> Array:
    """max(x − steps·μ, 0) with the μ that makes it sum to ``total`` (Michelot's method)."""
    ratio = x / steps
    ratio = ratio - lax.stop_gradient(ratio.max())  # so that a tiny total is not rounded away
    # Entries this far below the largest end at 0. Raising them keeps the sums from overflowing.
    factor = rescaling(jnp.asarray(total, x.dtype))
    total = factor * total
    floor = lax.stop_gradient(-2 * total / steps.min() - jnp.finfo(x.dtype).tiny)
    ratio = jnp.where(factor * ratio < floor, floor, factor * ratio)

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
        MAX_ROOT_STEPS,
    )
    shares = steps * (ratio - level(support, ratio, steps, total))
    return jnp.where(support, shares / factor, 0 * total)


def simplex(total: Any = 1.0) -> Penalty:
    """The constraint w ≥ 0 and Σw = ``total``, as for mixture or portfolio weights.

    >>> jr.simplex().prox(np.array([1.0, 0.5, -1.0]))
    array([0.75, 0.25, 0.  ])
    """
    return single(Simplex(number("total", total)))
