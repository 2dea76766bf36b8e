"""The KKT conditions, and the duality gap that takes no step: when to stop, and a quick proof."""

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


def optimality(penalty: Composite, w: Array, gradient: Array, sizes: Magnitudes) -> Optimality:
    """The larger of the relative duality gap and the KKT residual, and at least the epsilon.

    The KKT residual is the largest cosine between a column and the rows' slopes that the penalty
    does not account for. It covers what has no usable dual, such as unpenalized coefficients,
    which the gap holds fixed. No step can beat rounding, so a violation within it counts as none.
    """
    eps = epsilon(w)
    noise = sizes.rounding * sizes.norms
    steps = jnp.ones_like(w)
    if penalty.blocks:
        steps = inverse_curvature(sizes.curvature * sizes.norms**2)
        noise += 8 * eps * jnp.abs(w) / penalty.safe_steps(steps)
    raw = penalty.violation(w, gradient, steps)
    violation = shrink(raw, noise)
    worst = jnp.max(jnp.abs(violation) / jnp.where(sizes.norms > 0, sizes.norms, 1))
    kkt = jnp.where(worst == 0, 0, worst / sizes.slope)
    gap = _scaled_gap(penalty, w, raw - violation - gradient, violation, sizes)
    if penalty.blocks:  # a guess at the gap brings the steps near enough for the proof to find it
        guess = divide(jnp.sum(jnp.abs(violation * w)), sizes.excess + penalty.cost(w))
        gap = jnp.where(jnp.isnan(gap), guess, gap)
    gap = jnp.where(jnp.isnan(gap) | (kkt == 0), 0, jnp.minimum(gap, 1))
    return Optimality(jnp.maximum(jnp.maximum(kkt, gap), eps), kkt, violation)


def first_order_gap(
    penalty: Composite, w: Array, gradient: Array, error: Array, sizes: Magnitudes
) -> Array:
    """The relative gap at the rows' slopes, shrunk until they are a dual point; else infinity.

    Each entry of the ``gradient`` may be off by ``error``, which is counted against it.
    """
    form = penalty.separable
    worst = gradient + jnp.where(gradient < 0, -error, error)
    violation = form.violation(w, worst)
    gap = _scaled_gap(penalty, w, -worst, violation, sizes)
    if penalty.is_elementwise:  # no shrinking makes up for a slope that nothing holds back
        gap = jnp.where(jnp.any((violation != 0) & (form.l1 == 0) & (form.l2 == 0)), jnp.inf, gap)
    return jnp.where(jnp.isnan(gap), jnp.inf, jnp.abs(gap))


def _scaled_gap(
    penalty: Composite, w: Array, dual: Array, violation: Array, sizes: Magnitudes
) -> Array:
    """The relative gap at a multiple of ``dual``; NaN where none is known."""
    gap = jnp.full((), jnp.nan, w.dtype)
    if penalty.is_convex and penalty.is_elementwise:
        gap = _elementwise_gap(penalty.separable, w, dual, violation, sizes)
    elif penalty.is_convex:
        gap = _block_gap(penalty, w, dual, sizes)
    return jnp.where(sizes.order > 0, gap, jnp.nan)


def _loss_share(s: Array, sizes: Magnitudes) -> Array:
    return (1 - s) * jnp.where(sizes.order == 2, 1 - s, 1) * sizes.excess


def _elementwise_gap(
    form: Separable, w: Array, dual: Array, violation: Array, sizes: Magnitudes
) -> Any:
    """The relative gap at the better of two scalings of the dual point."""
    # How far it must shrink to be feasible, and how far it would for a lasso.
    beyond = (violation != 0) & (form.l1 > 0) & (jnp.abs(dual) > form.l1)
    lasso = jnp.where(beyond, jnp.abs(dual) / form.l1, 0)
    is_open = jnp.isinf(jnp.where(dual > 0, form.upper, form.lower)) & (form.l2 == 0)
    scalings = [1 / jnp.maximum(each.max(), 1) for each in (jnp.where(is_open, lasso, 0), lasso)]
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
    s = jnp.asarray(known[0], w.dtype)
    conjugate = known[1]
    value = block.value(w)
    gap = _loss_share(s, sizes) + value + conjugate - s * jnp.sum(dual * w)
    return jnp.where((s > 0) & ~jnp.isinf(conjugate), divide(gap, sizes.excess + value), jnp.nan)
