"""The residual behind ``converged`` for linear models: a duality gap and the KKT conditions."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreg._core.arrays import divide, epsilon, shrink
from jaxreg._core.module import Module
from jaxreg._penalties.composite import Composite


class Yardstick(Module):
    """The sizes against which a gradient is judged. Means over rows are weighted."""

    norms: Array  # each coefficient's column: its root mean square
    slope: Array  # the root mean square of ∂loss/∂z
    rounding: Array  # the rounding error of a gradient entry, per unit of ``norms``
    curvature: Array  # the mean of ∂²loss/∂z²
    excess: Array  # the mean loss above its infimum
    # Scaling the dual point by s costs at most (1 − s)^order · excess: 2 for the squared loss,
    # 1 for any convex loss, and 0 where the infimum, and so the gap, is not known.
    order: Array


class Verdict(NamedTuple):
    residual: Array
    kkt: Array
    violation: Array  # each entry's KKT violation beyond rounding


def inverse_curvature(diagonal: Array) -> Array:
    """Per-entry step sizes. An entry with no curvature takes the longest of the others."""
    steps = divide(1, diagonal)
    return jnp.where(steps > 0, steps, jnp.where(steps.max() > 0, steps.max(), 1))


def certify(penalty: Composite, w: Array, gradient: Array, sizes: Yardstick) -> Verdict:
    """The larger of the relative duality gap and the KKT residual, and at least the epsilon.

    The KKT residual is the largest cosine between a column and the rows' slopes that the penalty
    does not account for. It covers what has no usable dual, such as unpenalized coefficients,
    which the gap holds fixed. A violation within rounding error counts as none.
    """
    eps = epsilon(w)
    noise, steps = sizes.rounding * sizes.norms, jnp.ones_like(w)
    if penalty.blocks:
        steps = inverse_curvature(sizes.curvature * sizes.norms**2)
        noise += 8 * eps * jnp.abs(w) / penalty.metric(steps)
    raw = penalty.violation(w, gradient, steps)
    violation = shrink(raw, noise)
    scale = jnp.where(sizes.norms > 0, sizes.norms, sizes.norms.max()) * sizes.slope
    kkt = jnp.max(jnp.where(violation == 0, 0, jnp.abs(violation) / scale))
    gap = _gap(penalty, w, raw - violation - gradient, violation, sizes)
    relative = divide(gap, sizes.excess + penalty.value(w))
    relative = jnp.where((sizes.order > 0) & (kkt > 0), jnp.fmin(relative, 1), 0)
    return Verdict(jnp.maximum(jnp.maximum(kkt, relative), eps), kkt, violation)


def _gap(penalty: Composite, w: Array, dual: Array, violation: Array, sizes: Yardstick) -> Array:
    """The duality gap at the loss's gradient, scaled to be feasible; 0 where none is known."""

    def loss_share(s: Array) -> Array:
        return (1 - s) * jnp.where(sizes.order == 2, 1 - s, 1) * sizes.excess

    if penalty.is_lone_block:
        block = penalty.blocks[0]
        if (known := block.atom.conjugate(dual, block.strength)) is not None:
            s, conjugate = jnp.asarray(known[0], w.dtype), known[1]
            gap = loss_share(s) + block.value(w) + conjugate - s * jnp.sum(dual * w)
            return jnp.where((s > 0) & ~jnp.isinf(conjugate), gap, 0)
    if not penalty.is_elementwise:
        return jnp.zeros((), w.dtype)

    form = penalty.separable
    unbounded = jnp.isinf(jnp.where(dual > 0, form.upper, form.lower))
    beyond = (violation != 0) & (form.l1 > 0) & (jnp.abs(dual) > form.l1)
    fits = jnp.where(beyond, form.l1 / jnp.abs(dual), 1)

    def at(s: Array) -> Array:
        shares = jnp.where((violation == 0) & (s == 1), 0, form.fenchel_young(w, s * dual))
        return loss_share(s) + jnp.sum(shares)

    # Scale as little as is feasible, or as the lasso would: that is better when l2 is tiny.
    return jnp.minimum(at(jnp.min(jnp.where(unbounded & (form.l2 == 0), fits, 1))), at(fits.min()))
