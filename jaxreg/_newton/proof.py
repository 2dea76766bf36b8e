"""The proof behind ``converged``, once the steps have ended: a duality gap.

The steps stop on a residual that forgives rounding, since they cannot beat it. That can hide a real
distance where columns are nearly dependent or differ in their units, so the proof forgives none.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreg._backend import Cells
from jaxreg._core.arrays import apply_if, divide, epsilon, inverse_curvature, lead
from jaxreg._core.precise import rounded_size
from jaxreg._core.status import Status
from jaxreg._newton.assessment import Assessment, assess
from jaxreg._newton.certificate import first_order_gap
from jaxreg._newton.duality import SecondOrder, duality_gap
from jaxreg._newton.envelope import Envelope
from jaxreg._newton.hessian import Operator
from jaxreg._newton.lanes import Lane, Model
from jaxreg._penalties.bounded import multiplier
from jaxreg._solvers.splitting.lagrangian import Duals


class Proof(NamedTuple):
    share: Array  # of the objective, by which that may exceed its least value
    step: Array  # the Newton step in w that was needed for it, or 0
    shift: Array  # and that step's change in z


def judged(status: Array, residual: Array, gap: Array, tol: Array) -> tuple[Array, Array]:
    """The status and the residual, once a solver's claim to have converged has met the gap."""
    has_ended = status == Status.CONVERGED
    residual = jnp.where(has_ended, jnp.maximum(residual, gap), residual)
    return jnp.where(has_ended & ~(residual <= tol), jnp.int32(Status.STALLED), status), residual


def cells_at(
    model: Model, lane: Lane, point: Assessment, status: Array, steps: Array, tol: Array
) -> Cells:
    """One lane's result, in the data's units. It has converged only if that can be proved."""
    gap = proved_gap(model, lane, point, tol, status == Status.CONVERGED).share
    status, residual = judged(status, point.residual, gap, tol)
    return Cells(
        coef=point.w / lead(lane.scale, point.w),
        level=point.intercept + lane.level,
        value=point.value,
        residual=residual,
        status=status,
        steps=steps,
        multiplier=multiplier(lane.penalty, point.w, point.gradient),
    )


def proved_gap(
    model: Model,
    lane: Lane,
    point: Assessment,
    tol: Array,
    is_wanted: Array,
    multipliers: Duals | None = None,
) -> Proof:
    """The gap of first order if that meets ``tol``; else, if ``is_wanted``, that of second order.

    A loss with a kink comes as its `Envelope`. A penalty that splits needs its ``multipliers``.
    """
    penalty = lane.penalty
    w = point.w
    sizes = point.sizes
    eps = epsilon(point.w)
    objective = sizes.excess + penalty.cost(w) + penalty.smooth_value(w)
    objective = jnp.maximum(objective, eps * lane.start_size)
    fixed = divide(_rows_gap(model, lane, point, objective), objective)

    def by_newton(quick: Proof) -> Proof:
        gap, step, shift = _second_order(model, lane, point, objective, multipliers)
        return Proof(jnp.fmin(quick.share, divide(gap, objective)), step, shift)

    share = first_order_gap(penalty, w, point.gradient, eps * sizes.slope * sizes.norms, sizes)
    quick = Proof(share, jnp.zeros_like(w), jnp.zeros_like(point.z))
    proof = apply_if(is_wanted & (share + fixed > tol), by_newton, quick)
    return proof._replace(share=jnp.minimum(proof.share + fixed, 1))


def assess_exactly(model: Model, lane: Lane, w: Array, intercept: Array, z: Array) -> Assessment:
    """With no damping, and none of the residual's work on blocks."""
    bare = lane._replace(penalty=lane.penalty.without_blocks())
    return assess(model, bare, w, intercept, z, damping=jnp.zeros((), z.dtype))


def _rows_gap(model: Model, lane: Lane, point: Assessment, objective: Array) -> Array:
    """What the rounding of z and of the returned intercept costs, and an envelope's own gap."""
    w = point.w
    sizes = point.sizes
    eps = epsilon(point.w)
    coef = w / lead(lane.scale, w)
    intercept = rounded_size(point.intercept + lane.level - model.centre @ coef, model.centre, coef)
    units = 1 if model.loss.outputs is None else divide(sizes.norms.sum(0), lane.norms.sum(0))
    moved = eps**2 * (jnp.sum((sizes.norms * w) ** 2) + jnp.sum((units * intercept) ** 2) / 4)
    if not isinstance(model.loss, Envelope):
        return sizes.curvature * moved / 2
    # Only the rows at the kink feel it, but at first order.
    at_kink = jnp.minimum(jnp.sum(w != 0) / jnp.sum(lane.row_weights > 0), 1)
    gap = jnp.maximum(lane.mean(model.loss.row_gaps(lane.y, point.z)), jnp.sqrt(moved) * at_kink)
    return jnp.where(objective <= 64 * eps * lane.start_size, 0, gap)  # an exact fit


def _second_order(
    model: Model,
    lane: Lane,
    point: Assessment,
    objective: Array,
    multipliers: Duals | None,
) -> tuple[Array, Array, Array]:
    """The `duality_gap`, and its step in w and in z. The intercept follows w to its best."""
    penalty = lane.penalty
    w = point.w
    point = assess_exactly(model, lane, w, point.intercept, point.z)
    hessian = Operator.of(model.design, point.rows, 1 / lane.scale, penalty, w)
    at = SecondOrder(w, point.gradient, hessian.dot, inverse_curvature(hessian.diagonal), objective)
    convex = penalty._replace(separable=penalty.separable.tangent(w))
    if penalty.is_elementwise:  # even with no term, it pins the columns that are constant
        convex = convex._replace(has_prox_part=True)
    gap, step = duality_gap(convex, at, multipliers)
    shift = lane.shift(model.design, step)
    shift += point.rows.intercept_step(point.slopes + point.rows.times(shift))
    gap -= 2 * jnp.sum(point.slopes * point.rows.intercept_step(point.slopes))
    return gap + _model_error(model, lane, point, shift), step, shift


def _model_error(model: Model, lane: Lane, point: Assessment, shift: Array) -> Array:
    """What it costs that the loss is not quadratic as far as ``shift``."""
    loss = model.loss
    z = point.z
    if loss._couples_rows:  # each share of a risk set is multiplied by 1 + shift − its mean there
        shifts = jnp.where(lane.weights > 0, shift, shift[lane.weights.argmax()])
        return jnp.where(jnp.ptp(shifts) < 1, 0, jnp.inf).astype(z.dtype)
    here = loss._expand(lane.y, z)
    pieces = (loss.exact if isinstance(loss, Envelope) else loss)._pieces(lane.y)
    if pieces is not None:  # slopes beyond their range are clipped, which tilts the gradient
        slopes = here.slope + here.curvature * shift
        _, lower, upper, _, tube = pieces
        if tube is not None:  # the range ends at 0, where the conjugate has a kink
            is_plain = (tube == 0) | (here.slope == 0)
            lower = jnp.where(is_plain | (here.slope < 0), lower, 0)
            upper = jnp.where(is_plain | (here.slope > 0), upper, 0)
        beyond = jnp.abs(slopes - jnp.clip(slopes, lower, upper))
        return lane.mean(beyond) * (jnp.sqrt(lane.mean(z**2)) + (0 if tube is None else 2 * tube))
    there = loss._expand(lane.y, z + 2 * shift).curvature
    is_lost = (2 * there < here.curvature) & (jnp.abs(shift) > epsilon(z) ** 0.5)
    is_lost &= (lead(lane.weights, z) > 0) & (here.curvature > 0)
    return jnp.where(is_lost.any(), jnp.inf, 0).astype(z.dtype)
