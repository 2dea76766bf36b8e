"""When to stop: a duality gap and the KKT conditions, each beyond rounding."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreg._core.arrays import divide, epsilon, inverse_curvature, shrink
from jaxreg._core.module import Module
from jaxreg._penalties.composite import Composite
from jaxreg._penalties.separable import Separable


class Magnitudes(Module):
    """The sizes against which a gradient is judged. Means over rows are weighted."""

    norms: Array  # each coefficient's column: its root mean square
    slope: Array  # the root mean square of ∂loss/∂z
    rounding: Array  # the rounding error of a gradient entry, per unit of ``norms``
    curvature: Array  # the mean of ∂²loss/∂z²
    excess: Array  # the mean loss above its infimum
    # Scaling the dual point by s costs at most (1 − s)^order · excess: 2 for the squared loss,
    # 1 for any convex loss, and 0 where the infimum, and so the gap, is not known.
    order: Array


class Optimality(NamedTuple):
    residual: Array
    kkt: Array
    violation: Array  # each entry's KKT violation beyond rounding
    proof: Array  # the gap, or infinity where that leaves something out


def certify(penalty: Composite, w: Array, gradient: Array, sizes: Magnitudes) -> Optimality:
    """The larger of the relative duality gap and the KKT residual, and at least the epsilon.

    The KKT residual is the largest cosine between a column and the rows' slopes that the penalty
    does not account for. It covers what has no usable dual, such as unpenalized coefficients,
    which the gap holds fixed. A violation within rounding error counts as none.
    """
    eps = epsilon(w)
    noise, steps = sizes.rounding * sizes.norms, jnp.ones_like(w)
    if penalty.blocks:
        steps = inverse_curvature(sizes.curvature * sizes.norms**2)
        noise += 8 * eps * jnp.abs(w) / penalty.safe_steps(steps)
    raw = penalty.violation(w, gradient, steps)
    violation = shrink(raw, noise)
    dual, form = raw - violation - gradient, penalty.separable
    norms = jnp.where(sizes.norms > 0, sizes.norms, 1)

    # How far the dual point must shrink to be feasible, and how far it would for a lasso.
    beyond = (violation != 0) & (form.l1 > 0) & (jnp.abs(dual) > form.l1)
    lasso = jnp.where(beyond, jnp.abs(dual) / form.l1, 0)
    needed = jnp.where(
        jnp.isinf(jnp.where(dual > 0, form.upper, form.lower)) & (form.l2 == 0), lasso, 0
    )
    ratios = jnp.abs(violation) / norms, needed, lasso
    worst, *overshoots = (each.max() for each in ratios)
    kkt = jnp.where(worst == 0, 0, worst / sizes.slope)

    gap = jnp.full_like(kkt, jnp.nan)
    if penalty.is_convex and penalty.is_elementwise:
        scalings = [1 / jnp.maximum(overshoot, 1) for overshoot in overshoots]
        gap = _elementwise_gap(form, w, dual, violation, scalings, sizes)
    elif penalty.is_convex:
        gap = _block_gap(penalty, w, dual, sizes)
    is_known = (sizes.order > 0) & ~jnp.isnan(gap)
    gap = jnp.where(is_known & (kkt > 0), jnp.minimum(gap, 1), 0)
    if penalty.is_elementwise:
        is_known &= ~jnp.any((violation != 0) & (form.l1 == 0) & (form.l2 == 0))
    residual = jnp.maximum(jnp.maximum(kkt, gap), eps)
    return Optimality(residual, kkt, violation, jnp.where(is_known, gap, jnp.inf))


def _loss_share(s: Array, sizes: Magnitudes) -> Array:
    return (1 - s) * jnp.where(sizes.order == 2, 1 - s, 1) * sizes.excess


def _elementwise_gap(
    form: Separable,
    w: Array,
    dual: Array,
    violation: Array,
    scalings: list[Array],
    sizes: Magnitudes,
) -> Any:
    """The relative gap at the best of the ``scalings`` of the dual point."""
    entries = [
        jnp.where((violation == 0) & (s == 1), 0, form.fenchel_young(w, s * dual)) for s in scalings
    ]
    value, *shares = (each.sum() for each in (form.entries(w), *entries))
    gaps = [_loss_share(s, sizes) + share for s, share in zip(scalings, shares, strict=True)]
    return jnp.fmin(divide(jnp.minimum(*gaps), sizes.excess + value), 1)


def _block_gap(penalty: Composite, w: Array, dual: Array, sizes: Magnitudes) -> Array:
    """The relative gap under a lone norm or ball; NaN where none is known."""
    block = penalty.blocks[0] if penalty.is_lone_block else None
    known = block and block.atom.conjugate(dual, block.strength)
    if not (block and known):
        return jnp.full((), jnp.nan, w.dtype)
    s, conjugate, value = jnp.asarray(known[0], w.dtype), known[1], block.value(w)
    gap = _loss_share(s, sizes) + value + conjugate - s * jnp.sum(dual * w)
    return jnp.where((s > 0) & ~jnp.isinf(conjugate), divide(gap, sizes.excess + value), jnp.nan)
