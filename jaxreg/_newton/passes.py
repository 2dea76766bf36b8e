"""Newton steps on a file, at one pass each.

A step needs X·d for its line search, and then Xᵀ·slopes and the Hessian where it lands. Most
steps are taken whole, so one pass finds all three on that guess. A shorter one takes a second pass.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._core.arrays import divide
from jaxreg._designs.streamed import Streamed
from jaxreg._newton import steps
from jaxreg._newton.assessment import Assessment, PassSums
from jaxreg._newton.hessian import Gram
from jaxreg._newton.lanes import Lane, Model
from jaxreg._newton.shared_hessian import SharedHessian
from jaxreg._newton.steps import Iterate, Start, Trial
from jaxreg.losses import Loss


class Passes:
    """`steps.begin` and `steps.advance`, each with its `steps.judge`, for a `Streamed` design."""

    def __init__(self, model: Model, lanes: Lane, check: Callable[[], None]) -> None:
        self._model = model
        self._lanes = jax.device_put(lanes)
        self._check = check
        self._sums: PassSums  # of the last point
        self._squares: Array | None  # Xᵀ·diag(the lanes' mean curvature)·X there, if it was due

    def begin(
        self, last: Start, earlier: Start, shared: SharedHessian | None, lams: Array, tol: Array
    ) -> tuple[Iterate, SharedHessian | None]:
        model = self._model
        lanes = self._lanes
        z, coef = _start(lanes, last, earlier, lams)
        shift = self._read(z, coef, shared)
        return self._judge(steps.begin(model, lanes, last, earlier, lams, shift), shared, tol)

    def advance(
        self, state: Iterate, targets: Array, shared: SharedHessian | None, tol: Array
    ) -> tuple[Iterate, SharedHessian | None]:
        model = self._model
        lanes = self._lanes
        z, coef = _whole_step(lanes, state, self._sums, targets)
        shift = self._read(z, coef, shared)
        trial = steps.advance(model, lanes, state, targets, tol, shift)
        if not np.all(trial.is_whole):
            self._read(trial.z, np.zeros(targets.shape, targets.dtype), shared)
        return self._judge(trial, shared, tol)

    def _judge(
        self, trial: Trial, shared: SharedHessian | None, tol: Array
    ) -> tuple[Iterate, SharedHessian | None]:
        model = self._model
        lanes = self._lanes
        state = steps.judge(model, lanes, trial, tol, self._sums)
        if self._squares is not None:
            gram = _hessian(model, lanes, state.point, self._sums, self._squares)
            shared = SharedHessian(gram, is_stale=np.False_, is_fresh=np.True_, is_in_use=np.True_)
        return state, shared

    def _read(self, z: Array, coef: Any, shared: SharedHessian | None) -> Array:
        """Find the sums at the point z + X·coef, and return X·coef."""
        design = self._model.design
        n_lanes, features = coef.shape
        assert isinstance(design, Streamed)
        zeros: Any = functools.partial(jnp.zeros, dtype=coef.dtype)
        # A lone lane's shared Hessian is its own Hessian, which is always renewed.
        is_due = shared is not None and (n_lanes == 1 or bool(shared.is_stale & shared.is_in_use))
        sums = PassSums(zeros(coef.shape), zeros(coef.shape), zeros(coef.shape), zeros(n_lanes))
        totals = sums, zeros((features, features)) if is_due else None
        shift: Array = zeros(z.shape)
        rows = self._lanes.y, self._lanes.weights, z
        for first, n_seen, block in design.blocks():
            self._check()
            block = jax.device_put(block)  # while the device still works on the one before
            jax.block_until_ready(totals)
            place = np.int32(first), np.int32(n_seen)
            shift, totals = _visit(shift, totals, self._model.loss, block, *place, rows, coef)
        self._sums, self._squares = totals
        return shift


@jax.jit
@jax.vmap
def _start(lane: Lane, last: Start, earlier: Start, lams: Array) -> tuple[Array, Array]:
    w, intercept = steps.extrapolated(lane, last, earlier, lams)
    return intercept + lane.offset, w / lane.scale


@jax.jit
@jax.vmap
def _whole_step(lane: Lane, state: Iterate, sums: PassSums, target: Array) -> tuple[Array, Array]:
    """z with the intercept's step taken, and the step in the coefficients."""
    old = state.point
    coef = (target - old.w) / lane.scale
    lift = old.rows.intercept_step(old.slopes) - old.rows.inverse * (
        sums.weighted_columns(old.rows) @ coef
    )
    return old.z + jnp.where(state.course.going, lift, 0), coef


@functools.partial(jax.jit, donate_argnames="shift")
def _visit(
    shift: Array,
    totals: tuple[PassSums, Array | None],
    loss: Loss,
    block: Array,
    first: Array,
    n_seen: Array,
    rows: tuple[Array, Array, Array],
    coef: Array,
) -> tuple[Array, tuple[PassSums, Array | None]]:
    """Add a block's rows to the totals, but for the first ``n_seen``, which the last block had."""
    y, weights, z = (lax.dynamic_slice_in_dim(v, first, len(block), axis=1) for v in rows)
    weights = jnp.where(jnp.arange(len(block)) >= n_seen, weights, 0)
    moved = coef @ block.T
    _, slope, curvature, _ = jax.vmap(loss._expand)(y, z + moved)
    curvature = jnp.where(jnp.isfinite(curvature), jnp.maximum(curvature, 0), 0)
    slopes, curvatures = (weights * jnp.where(weights == 0, 0, v) for v in (slope, curvature))
    found = jnp.stack([slopes, curvatures, weights]) @ block
    sums = PassSums(found[0], found[1], found[2], curvatures.sum(axis=1))
    squares = None if totals[1] is None else (block.T * curvatures.mean(axis=0)) @ block
    shift = lax.dynamic_update_slice_in_dim(shift, moved, first, axis=1)
    return shift, jax.tree.map(jnp.add, totals, (sums, squares))


@jax.jit
def _hessian(model: Model, lanes: Lane, point: Assessment, sums: PassSums, squares: Array) -> Gram:
    """The lanes' mean Hessian. Its damping is known only after the pass, so that is diagonal."""
    columns = sums.curvatures.mean(axis=0)
    total = sums.total.mean()
    floor = jax.vmap(PassSums.floor)(sums, point.rows)
    damping = jnp.mean(floor[:, None] * (lanes.norms * lanes.scale) ** 2, axis=0)
    centring = model.fit_intercept * divide(jnp.outer(columns, columns), total)
    return Gram.of(squares - centring + jnp.diag(damping), columns.shape)
