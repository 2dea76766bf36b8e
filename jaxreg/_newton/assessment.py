"""Everything that is known at one point of one lane: derivatives, and the certificate."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._core.arrays import divide, epsilon, lead, shrink
from jaxreg._newton.certificate import Magnitudes, optimality
from jaxreg._newton.envelope import Envelope
from jaxreg._newton.hessian import RowCurvature
from jaxreg._newton.lanes import Lane, Model


class Assessment(NamedTuple):
    w: Array
    intercept: Array
    z: Array
    value: Array  # the objective
    size: Array  # the objective with each row's loss taken absolutely: the scale of its rounding
    slopes: Array  # each row's weighted ∂loss/∂z
    rows: RowCurvature
    gradient: Array  # in w, with the intercept eliminated and smooth penalties included
    sizes: Magnitudes
    residual: Array
    kkt: Array
    violation: Array


class PassSums(NamedTuple):
    """What a pass over a file found at a point: Xᵀ times three weighted vectors along the rows."""

    slopes: Array
    curvatures: Array  # with no damping
    weights: Array
    total: Array  # of the curvatures

    def floor(self, rows: RowCurvature) -> Array:
        """What damping has added to each row's curvature."""
        return jnp.maximum(rows.diagonal.sum() - self.total, 0)

    def weighted_columns(self, rows: RowCurvature) -> Array:
        """Xᵀ·rows.diagonal."""
        return self.curvatures + self.floor(rows) * self.weights


def assess(
    model: Model,
    lane: Lane,
    w: Array,
    intercept: Array,
    z: Array,
    damping: Array,
    sums: PassSums | None = None,
) -> Assessment:
    """Expand the loss at ``z``, the linear predictor of ``w`` and ``intercept``.

    ``damping`` times a typical curvature is added to every row's, which may be 0 or negative.
    """
    penalty = lane.penalty
    weights = lead(lane.weights, z)
    eps = epsilon(z)
    *plain, coupling = model.loss._expand(lane.y, z)
    value, slope, curvature = (jnp.where(weights == 0, 0, rows) for rows in plain)
    coupling = coupling and coupling.weighted(lane.weights)
    curvature = jnp.where(jnp.isfinite(curvature), jnp.maximum(curvature, 0), 0)
    loss = lane.mean(value)
    loss_size = lane.mean(jnp.abs(value))
    outputs = z[0].size
    slope_size = jnp.sqrt(lane.mean(slope**2))
    own = curvature
    if coupling is not None:
        own += divide(coupling.diagonal(), weights)
    # A user's outputs may each have units of their own, so each is judged by its own slopes.
    units: Any = 1
    if model.loss.outputs is not None:
        units = divide(jnp.sqrt(outputs * jnp.sum(weights * slope**2, axis=0)), slope_size)
        units = jnp.where(units > 0, units, 1)
    floor = 0 if model.is_quadratic else damping * divide(slope_size**2, loss_size) / outputs
    if isinstance(model.loss, Envelope):
        floor = damping / model.loss.width
    rows = RowCurvature.of(weights * (curvature + floor * units**2), coupling, model.fit_intercept)
    slopes = weights * slope
    smooth, smooth_gradient = jax.value_and_grad(penalty.smooth_value)(w)
    if sums is None:
        gradient = model.design.tdot(rows.balance(slopes))
    else:
        gradient = sums.slopes + sums.weighted_columns(rows) * rows.intercept_step(slopes)
    gradient = gradient / lead(lane.scale, w) + smooth_gradient

    # Rounding in z, which is a sum of terms this large, reaches the slopes through the curvature.
    terms = jnp.sum(lane.norms * jnp.abs(w), axis=0) + jnp.abs(intercept) + jnp.abs(lane.offset)
    rounding = 2 * eps * (2 * slope_size + jnp.sqrt(lane.mean((own * terms / units) ** 2)))
    least = 0 if isinstance(model.loss, Envelope) else lane.least
    excess = loss_size if least is None else jnp.maximum(loss - least, eps * loss_size)
    if isinstance(model.loss, Envelope):  # the gap that counts is the exact problem's
        excess = lane.mean(model.loss.exact(lane.y, z))
    order = 0 if least is None else 2 if model.is_quadratic else 1
    mean_curvature = lane.mean(own / units**2) / outputs + floor
    norms = lane.norms * units
    sizes = Magnitudes(norms, slope_size, rounding, mean_curvature, excess, jnp.int32(order))

    verdict = optimality(penalty, w, gradient, sizes)
    imbalance = model.fit_intercept * divide(
        jnp.abs(shrink(slopes.sum(0) / units, rounding)).max(), slope_size
    )
    penalty_value = penalty.value(w) + smooth
    objective = loss + penalty_value
    finite = jnp.isfinite(objective) & jnp.isfinite(slope_size)
    residual = jnp.where(finite, jnp.maximum(verdict.residual, imbalance), jnp.nan)
    return Assessment(
        w=w,
        intercept=intercept,
        z=z,
        value=objective,
        size=loss_size + jnp.abs(penalty_value),
        slopes=slopes,
        rows=rows,
        gradient=gradient,
        sizes=sizes,
        residual=residual,
        kkt=jnp.maximum(verdict.kkt, imbalance),
        violation=verdict.violation,
    )
