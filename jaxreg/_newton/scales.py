"""The scales of λ, read off the null model: the fit of only what is not penalized."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreg._core.arrays import divide, epsilon, inverse_curvature
from jaxreg._newton.assessment import Assessment
from jaxreg._newton.lanes import Lane, Model
from jaxreg._newton.method import overwhelming
from jaxreg._penalties.composite import Composite
from jaxreg._penalties.custom import Custom

_BISECTIONS = 72  # on a log scale, enough for the last bit of any float64


@jax.jit
def null_scales(model: Model, lanes: Lane, nulls: Assessment) -> Array:
    """The largest `scales_of` any lane."""

    def of_lane(lane: Lane, null: Assessment) -> Array:
        return scales_of(lane.penalty, null.w, null.gradient, curvatures(model, lane, null))

    return jax.vmap(of_lane)(lanes, nulls).max(axis=0)


def curvatures(model: Model, lane: Lane, null: Assessment) -> Array:
    """About the Hessian's diagonal. A kink has none, so take that of a parabola like it."""
    sizes = null.sizes
    mean: Array = divide(sizes.slope**2, sizes.excess) if model.is_kinked else sizes.curvature
    return mean * lane.norms**2


def scales_of(penalty: Composite, w: Array, gradient: Array, curvature: Array) -> Array:
    """λmax (0 if there is none), and the λ at which a ridge penalty leaves almost no freedom."""
    found = lam_max(penalty, w, gradient, curvature)
    if any(isinstance(block.atom, Custom) for block in penalty.blocks):
        # A user's prox need not give exact zeros, as where it works in a rotated basis.
        strongest = penalty.times(overwhelming(w.dtype))
        limit = strongest.violation(w, gradient, inverse_curvature(curvature))
        rough = lam_max(penalty, w, gradient, curvature, limit, 0.01 * jnp.abs(gradient).max())
        found = jnp.where(found >= 0.9 * rough, found, 1.05 * rough)
    signs = jnp.sign(jnp.cos(jnp.arange(w.size, dtype=w.dtype) ** 2)).reshape(w.shape)
    product = jax.jvp(jax.grad(penalty.smooth_value), (w,), (signs,))[1]
    stiffness = penalty.separable.l2 + jnp.mean(signs * product)
    return jnp.stack([found, 10 * jnp.sum(divide(curvature, stiffness)) / w[0].size])


def lam_max(
    penalty: Composite,
    w: Array,
    gradient: Array,
    curvature: Array,
    limit: ArrayLike = 0.0,
    slack: ArrayLike = 0.0,
) -> Array:
    """The least λ at which every entry that a huge λ pins stays pinned, or 0.

    An entry is pinned while its violation of optimality is within ``slack`` of ``limit``.
    """
    steps = inverse_curvature(curvature)
    top = jnp.asarray(overwhelming(w.dtype), w.dtype)

    def holds(lam: Array) -> Array:
        return jnp.abs(penalty.times(lam).violation(w, gradient, steps) - limit) <= slack

    pinned = holds(top) & holds(top / 1024)

    def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = jnp.sqrt(low * high)
        enough = jnp.all(holds(middle) | ~pinned)
        return jnp.where(enough, low, middle), jnp.where(enough, middle, high)

    low, high = lax.fori_loop(0, _BISECTIONS, halve, (1 / top, top))
    return jnp.where(low == 1 / top, 0, high * (1 + 4 * epsilon(w)))
