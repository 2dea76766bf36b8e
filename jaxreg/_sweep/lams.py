"""The automatic λ grid."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._core.arrays import divide, epsilon, inverse_curvature
from jaxreg._linear.dataset import Dataset
from jaxreg._linear.driver import overwhelming
from jaxreg._linear.machine import ridge_strength
from jaxreg._penalties.balls import L1Ball, L2Ball
from jaxreg._penalties.bounded import Bounded
from jaxreg._penalties.elementwise import l1, l2, nonnegative
from jaxreg._penalties.k_sparse import KSparse
from jaxreg._penalties.penalty import Penalty
from jaxreg._penalties.simplex import Simplex
from jaxreg._sweep.kernel_route import KernelRoute
from jaxreg._sweep.newton_route import NewtonRoute
from jaxreg._sweep.route import NullModel, Route, Task

_BISECTIONS = 72  # on a log scale, enough for the last bit of any float64


def automatic_lams(route: Route, penalty: Penalty, count: int, ratio: float | None) -> np.ndarray:
    """A geometric grid from λmax down to ``ratio`` times it.

    A penalty with no λmax starts where its ridge part leaves a tenth of a degree of freedom.
    """
    if isinstance(route, KernelRoute):
        top = route.machine.largest_lam() / ridge_strength(penalty)
        return top * np.geomspace(1, ratio or 1e-7, count)
    scales = [np.asarray(_scales(null)) for null in route.null_models(penalty)]
    lam_max, stiff = np.max(scales, axis=0)
    rows, features = route.sweep.data.X.shape
    depth = (1e-4 if rows > features else 1e-2) if lam_max else (1e-7 if rows > features else 1e-6)
    return float(lam_max or stiff or 1) * np.geomspace(1, ratio or depth, count)


def _bounded(penalty: Penalty) -> Bounded:
    return next(term.atom for term in penalty._terms if isinstance(term.atom, Bounded))


def most_bounds(data: Dataset, penalty: Penalty) -> int:
    """How many distinct bounds an automatic grid can have: only counts of non-zeros run out."""
    rows, features = data.X.shape
    counts = min(features, max(rows // 2, 1)) * data.y[0].size
    return int(counts) if isinstance(_bounded(penalty), KSparse) else sys.maxsize


def automatic_bounds(route: Route, penalty: Penalty, count: int, ratio: float | None) -> np.ndarray:
    """Rising factors of a set's bound, up to where the equivalent penalty's grid would end."""
    assert isinstance(route, NewtonRoute)
    bounded = _bounded(penalty)
    if isinstance(bounded, KSparse):
        return np.arange(1, count + 1) / max(float(bounded.k), 1)
    others = Penalty(tuple(term for term in penalty._terms if term.atom is not bounded))
    twin = {L2Ball: l2(), L1Ball: l1(), Simplex: l1() + nonnegative()}[type(bounded)]
    twin = route.sweep.data.boundary.cast(twin + others)
    driver = route.driver(*route.problem(Task(range(1), range(1)), twin))
    for lam in automatic_lams(route, twin, 8, None):
        w = driver.solve(lam, route.sweep.tol).point.w[0]
    power = 2 if getattr(bounded, "squared_radius", None) is not None else 1
    last = float(bounded.size(w) / bounded.limit) ** power
    return (last or 1) * np.geomspace(ratio or 1e-2**power, 1, count)


@jax.jit
def _scales(null: NullModel) -> Array:
    """λmax (0 if there is none), and the λ at which a ridge penalty leaves almost no freedom."""

    def one(null: NullModel) -> Array:
        penalty, w, gradient, curvature = null
        steps, top = inverse_curvature(curvature), jnp.asarray(overwhelming(w.dtype), w.dtype)

        def holds(lam: Array) -> Array:
            return penalty.times(lam).violation(w, gradient, steps) == 0

        # λmax is the least λ at which every entry that a huge λ pins stays pinned.
        pinned = holds(top) & holds(top / 1024)

        def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bracket
            middle = jnp.sqrt(low * high)
            enough = jnp.all(holds(middle) | ~pinned)
            return jnp.where(enough, low, middle), jnp.where(enough, middle, high)

        low, high = lax.fori_loop(0, _BISECTIONS, halve, (1 / top, top))
        lam_max = jnp.where(low == 1 / top, 0, high * (1 + 4 * epsilon(w)))
        signs = jnp.sign(jnp.cos(jnp.arange(w.size, dtype=w.dtype) ** 2)).reshape(w.shape)
        bend = jax.jvp(jax.grad(penalty.smooth_value), (w,), (signs,))[1]
        stiffness = penalty.separable.l2 + jnp.mean(signs * bend)
        return jnp.stack([lam_max, 10 * jnp.sum(divide(curvature, stiffness)) / w[0].size])

    return jax.vmap(one)(null).max(axis=0)
