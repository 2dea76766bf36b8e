"""The scales of λ, read off the null model: the fit of only what is not penalized."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._core.arrays import divide, epsilon, inverse_curvature
from jaxreg._newton.assessment import Assessment
from jaxreg._newton.driver import overwhelming
from jaxreg._newton.lanes import Lane
from jaxreg._penalties.composite import Composite
from jaxreg._penalties.custom import Custom

_BISECTIONS = 72  # on a log scale, enough for the last bit of any float64


@functools.partial(jax.jit, static_argnames="is_kinked")
def null_scales(lanes: Lane, nulls: Assessment, is_kinked: bool) -> Array:
    """The largest `scales_of` any lane."""

    def one(lane: Lane, null: Assessment) -> Array:
        sizes = null.sizes  # a kink has no curvature, so take that of a parabola like it
        bend = divide(sizes.slope**2, sizes.excess) if is_kinked else sizes.curvature
        return scales_of(lane.penalty, null.w, null.gradient, bend * lane.norms**2)

    return jax.vmap(one)(lanes, nulls).max(axis=0)


def scales_of(penalty: Composite, w: Array, gradient: Array, curvature: Array) -> Array:
    """λmax (0 if there is none), and the λ at which a ridge penalty leaves almost no freedom.

    Last comes λmax as the first release found it, on which its checkpoints resume.
    """
    steps, top = inverse_curvature(curvature), jnp.asarray(overwhelming(w.dtype), w.dtype)

    def lam_max(limit: Array | float, slack: Array | float) -> Array:
        def holds(lam: Array) -> Array:
            return jnp.abs(penalty.times(lam).violation(w, gradient, steps) - limit) <= slack

        # λmax is the least λ at which every entry that a huge λ pins stays pinned.
        pinned = holds(top) & holds(top / 1024)

        def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bracket
            middle = jnp.sqrt(low * high)
            enough = jnp.all(holds(middle) | ~pinned)
            return jnp.where(enough, low, middle), jnp.where(enough, middle, high)

        low, high = lax.fori_loop(0, _BISECTIONS, halve, (1 / top, top))
        return jnp.where(low == 1 / top, 0, high * (1 + 4 * epsilon(w)))

    found = exact = lam_max(0.0, 0.0)
    if any(isinstance(block.atom, Custom) for block in penalty.blocks):
        # A user's prox need not give exact zeros, as where it works in a rotated basis.
        limit = penalty.times(top).violation(w, gradient, steps)
        rough = lam_max(limit, 0.01 * jnp.abs(gradient).max())
        found = jnp.where(exact >= 0.9 * rough, exact, 1.05 * rough)
    signs = jnp.sign(jnp.cos(jnp.arange(w.size, dtype=w.dtype) ** 2)).reshape(w.shape)
    bend = jax.jvp(jax.grad(penalty.smooth_value), (w,), (signs,))[1]
    stiffness = penalty.separable.l2 + jnp.mean(signs * bend)
    return jnp.stack([found, 10 * jnp.sum(divide(curvature, stiffness)) / w[0].size, exact])
