"""The proof behind ``converged``, once the steps have ended.

The steps stop on a residual that forgives rounding, since they cannot beat it. That can hide a real
distance where columns are nearly dependent, so the proof forgives none. It is the duality gap as it
stands, or else the Newton decrement dᵀHd, which grows with ill conditioning as the distance does.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxreg._core.arrays import apply_if, divide, epsilon, lead
from jaxreg._newton.assessment import Assessment
from jaxreg._newton.certificate import certify
from jaxreg._newton.hessian import Operator
from jaxreg._newton.lanes import Lane, Model
from jaxreg._penalties.composite import Composite

_MOST_PRODUCTS = 1000


def proved_gap(model: Model, lane: Lane, penalty: Composite, point: Assessment, tol: Array) -> Any:
    """A bound on the objective's distance from the optimum, as a share of the objective."""
    w, sizes, eps = point.w, point.sizes, epsilon(point.w)
    if penalty.blocks and w.size > point.z.size:  # the loss alone is then flat in most directions
        return jnp.zeros((), w.dtype)
    objective = sizes.excess + penalty.cost(w) + penalty.smooth_value(w)
    objective = jnp.maximum(objective, eps * lane.start_size)
    bare = certify(penalty, w, point.gradient, sizes._replace(rounding=0 * sizes.rounding))

    # Rounding in z, and in the intercept that is returned, moves the predictions this far.
    intercept = point.intercept + lane.level - model.centre @ (w / lead(lane.scale, w))
    units = 1 if model.loss.outputs is None else divide(sizes.norms.sum(0), lane.norms.sum(0))
    moved = eps**2 * (jnp.sum((sizes.norms * w) ** 2) + jnp.sum((units * intercept) ** 2) / 16)
    cost = sizes.curvature * moved / 2
    if model.is_kinked:  # only the rows at the kink feel it, but at first order
        cost = jnp.sqrt(moved) * jnp.minimum(jnp.sum(w != 0) / jnp.sum(lane.row_weights > 0), 1)
        cost = jnp.where(sizes.excess <= 64 * eps * lane.start_size, 0, cost)

    def by_newton(gap: Array) -> Array:
        decrement = _decrement(model, lane, penalty, point, bare.violation, tol * objective)
        return jnp.fmin(gap, divide(decrement, objective))

    is_due = (bare.proof > tol) & (point.residual <= tol)
    return jnp.minimum(apply_if(is_due, by_newton, bare.proof), 1) + divide(cost, objective)


def _decrement(
    model: Model, lane: Lane, penalty: Composite, point: Assessment, violation: Array, goal: Array
) -> Array:
    """2·dᵀHd for the Newton step d on the support, by conjugate gradients.

    What they leave is charged as if the curvature there were ε of the diagonal's.
    """
    w, form, eps = point.w, penalty.separable, epsilon(point.w)
    hessian = Operator.of(model.design, point.rows, 1 / lane.scale, penalty, w)
    free = (violation != 0) | (jnp.less(*form.face(w)) & ((w != 0) | (not penalty.blocks)))
    least = eps * hessian.diagonal + form.l2
    step = hessian.iterate(free, least, -violation, eps * goal / 8, _MOST_PRODUCTS)
    change = hessian.dot(step) + form.l2 * step
    left = jnp.where(free, violation + change, 0)
    if not penalty.blocks:
        left = jnp.where(free, left, form.violation(w, point.gradient + change))
    decrement = 2 * jnp.sum(step * change) + jnp.sum(divide(left**2, least))
    if model.loss._pieces(lane.y) is not None:
        return decrement
    # The quadratic model counts only while every row keeps half of its curvature.
    shift = lane.shift(model.design, step)
    dz = shift + point.rows.intercept_step(point.slopes + point.rows.times(shift))
    here, there = (model.loss._expand(lane.y, z).curvature for z in (point.z, point.z + 2 * dz))
    is_lost = (lead(lane.weights, dz) > 0) & (2 * there < here) & (jnp.abs(dz) > eps**0.5)
    return jnp.where((is_lost & (here > 0)).any(), jnp.inf, decrement)
