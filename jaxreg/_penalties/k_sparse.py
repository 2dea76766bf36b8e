"""A limit on the number of non-zeros."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._core import checks
from jaxreg._core.checks import number
from jaxreg._penalties.bounded import Bounded
from jaxreg._penalties.face import Face, holding
from jaxreg._penalties.penalty import Penalty, single


class KSparse(Bounded):
    name = "k_sparse"
    is_convex = False
    k: Any

    @property
    def limit(self) -> Array:
        return jnp.floor(self.k + 1e-3)  # a sweep multiplies k, and may round it down

    def size(self, x: Array) -> Array:
        return jnp.count_nonzero(x)

    def contains(self, x: Array, slack: float) -> Array:
        return self.size(x) <= self.limit

    def project(self, x: Array, steps: Array) -> Array:
        worth = lax.stop_gradient(jnp.abs(x) / jnp.sqrt(steps)).ravel()
        ranks = jnp.argsort(jnp.argsort(-worth)).reshape(x.shape)
        return jnp.where((ranks < self.limit) | jnp.isnan(x), x, 0)

    def on_core(self, core: Any, shape: tuple[int, ...], is_swept: bool) -> Any:
        return core.KSparse(math.prod(shape), core.Bound(float(self.k), 1.0 * is_swept))

    def face(self, x: np.ndarray, slack: np.ndarray, shape: tuple[int, ...]) -> Face:
        return Face(holding(x == 0))

    def selects(self, ndim: int) -> bool:
        return True


def k_sparse(k: Any) -> Penalty:
    """The constraint that at most ``k`` entries are non-zero.

    It is not convex: a fit is the best on the features that it keeps, which need not be the
    best ``k`` features.

    >>> jr.k_sparse(2).prox(np.array([3.0, -0.5, -4.0]))
    array([ 3.,  0., -4.])
    """
    return single(KSparse(number("k", k if checks.is_traced(k) else checks.count("k", k, 0))))
