"""Runs Newton steps along a sequence of λ, choosing working sets and Hessians as it goes."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._backend import Cells
from jaxreg._core.arrays import bucket, lead, repeat_while, select
from jaxreg._core.boundary import under_transformation
from jaxreg._core.status import Status, status_of
from jaxreg._newton import steps as newton
from jaxreg._newton.assessment import Assessment
from jaxreg._newton.hessian import Gram
from jaxreg._newton.lanes import Lane, Model
from jaxreg._newton.proof import proved_gap
from jaxreg._newton.steps import Iterate, Start
from jaxreg._penalties.bounded import multiplier
from jaxreg._penalties.composite import Composite
from jaxreg._penalties.penalty import Penalty

_SMALLEST_WORKING_SET = 64


def overwhelming(dtype: Any) -> float:
    """A λ that sends every penalized coefficient to 0, yet overflows nothing."""
    return math.pow(np.finfo(dtype).max, 0.4)


def null_tolerance(tol: Any) -> Any:
    """λmax is read off the null model, so that is solved nearly to rounding."""
    return np.minimum(tol, 64 * np.finfo(tol.dtype).eps)


def has_null_model(penalty: Penalty) -> bool:
    """Whether a large λ may zero coefficients exactly."""
    return any(not (term.atom.is_smooth or term.atom.is_constraint) for term in penalty._terms)


class Driver:
    """Solves a batch of lanes at one λ after another, each from the last two solutions.

    It looks at each step's outcome to size the working sets and to share Hessians. Inside a JAX
    transformation sizes must be fixed, so all the features are used, in one compiled loop. The same
    loop spares an accelerator those trips to the host, where it needs no working set.
    """

    def __init__(
        self,
        model: Model,
        lanes: Lane,
        max_steps: int,
        check: Callable[[], None] = lambda: None,
        start: Start | None = None,
    ) -> None:
        self._max_steps, self._check = max_steps, check
        self._dtype = lanes.scale.dtype
        if start is None:
            zeros = np.zeros(lanes.norms.shape, self._dtype)
            start = Start(zeros, lanes.start, np.zeros(len(zeros), np.int32))  # type: ignore[arg-type]
        if model.is_kinked and start.multipliers is None:
            start = start._replace(multipliers=np.zeros(lanes.y.shape, self._dtype))  # type: ignore[arg-type]
        self._last = self._earlier = start
        self._lams = [0.0, 0.0]
        self._is_first = True
        self._capacity = _SMALLEST_WORKING_SET
        self._model, self._lanes = model, lanes
        self._shared: Gram | None = None
        n_lanes, self._features = lanes.scale.shape
        rows, outputs = model.design.shape[0], math.prod(lanes.norms.shape[2:])
        is_narrow = self._features <= 128 or self._features * outputs <= min(rows, 512)
        self._screens = lanes.penalty.selects and not is_narrow and not under_transformation()
        self._capacity = self._capacity if self._screens else self._features
        self._may_share = (
            n_lanes > 1
            and lanes.norms.ndim == 2
            and not (lanes.penalty.smooth or model.is_kinked)
            and rows >= (1 if model.is_quadratic else 8) * self._features
            and model.design.affords_gram(self._features, 1)
            and not (self._screens or under_transformation())
        )

    def fit_null_model(self, tol: Any) -> Iterate:
        """Fit only what is unpenalized. From there, λmax itself gives exact zeros."""
        state = self.solve(overwhelming(self._dtype), null_tolerance(tol))
        self._is_first = True
        return state

    def path(self, lams: np.ndarray, tol: Any, from_null: bool) -> Iterator[Cells]:
        """The results at each λ, on the host."""
        if from_null:
            self.fit_null_model(tol)
        for lam in lams:
            yield jax.tree.map(np.asarray, self.cells(self.solve(lam, tol), tol))

    def solve(self, lam: float, tol: Any) -> Iterate:
        lams = np.array([lam] * 3 if self._is_first else [*self._lams, lam], self._dtype)
        trial = newton.begin(self._model, self._lanes, self._last, self._earlier, lams)
        state: Iterate = newton.judge(self._model, self._lanes, trial, lams[2], tol)
        if under_transformation() or (self._model.by_products and not self._screens):
            state = _settle(self._model, self._lanes, state, lams[2], tol, self._max_steps)
        else:
            state = self._iterate(state, lams[2], tol)
        solution = state.as_start()
        if self._is_first:
            self._earlier, self._lams = solution, [lam, lam]
        elif lam != self._lams[1]:  # a repeat only improves the last solution
            self._earlier, self._lams = self._last, [self._lams[1], lam]
        self._last, self._is_first = solution, False
        return state

    def _iterate(self, state: Iterate, lam: Any, tol: Any) -> Iterate:
        model, sharing = self._model, self._may_share
        for _ in range(self._max_steps):
            self._check()
            going = np.asarray(state.going)
            if not going.any():
                break
            if self._screens:
                wanted = bucket(int(np.asarray(state.wanted)[going].max()))
                self._capacity = min(max(self._capacity, wanted), self._features)
            is_fresh = sharing and self._shared is None
            if is_fresh:
                self._shared = newton.shared_gram(model, self._lanes, state.point)
            shared, old = self._shared if sharing else None, state
            state = _step(model, self._lanes, state, lam, tol, shared, self._capacity)
            if sharing:
                # A borrowed Hessian is kept while it cuts the error sharply, across λ too. If even
                # a fresh one does not halve it, the lanes use their own for the rest of this λ.
                before, after = (np.asarray(each.point.kkt)[going] for each in (old, state))
                if np.any(after > 0.15 * before):
                    self._shared, sharing = None, not (is_fresh and np.any(after > 0.5 * before))
        return state

    def cells(self, state: Iterate, tol: Any) -> Cells:
        """The results at the λ that was solved last."""
        lam = np.asarray(self._lams[-1], self._dtype)
        cells: Cells = _finish(self._model, self._lanes, state, lam, tol)
        return cells


def _step(
    model: Model,
    lanes: Lane,
    state: Iterate,
    lam: Any,
    tol: Any,
    shared: Gram | None,
    capacity: int,
) -> Iterate:
    rows, features = model.design.shape
    stored = model.design.affords_gram(capacity, math.prod(lanes.norms.shape[2:]))
    stored &= capacity <= max(4 * rows, 256)  # never a large matrix of low rank
    # How far to solve the model: as far as it can be trusted, or as is cheap.
    forcing = lanes.scale.dtype.type(0.1 if not stored else 0.0 if model.is_quadratic else 0.02)
    settings = capacity if stored else features, stored, model.by_products
    targets = newton.propose(model.design, lanes, state, lam, tol, forcing, shared, *settings)
    trial = newton.advance(model, lanes, state, targets, lam, tol)
    new: Iterate = newton.judge(model, lanes, trial, lam, tol)
    if model.is_kinked:
        new = newton.move_envelopes(model, lanes, new, lam)
    return new


@jax.jit
def _settle(
    model: Model, lanes: Lane, state: Iterate, lam: Array, tol: Array, max_steps: Array
) -> Iterate:
    def step(state: Iterate) -> Iterate:
        return _step(model, lanes, state, lam, tol, None, model.design.shape[1])

    return repeat_while(lambda state: state.going.any(), step, state, max_steps)[0]


@jax.jit
def _finish(model: Model, lanes: Lane, state: Iterate, lam: Array, tol: Array) -> Cells:
    def one(lane: Lane, state: Iterate) -> Cells:
        point = newton.exact_point(lane, lam, state)
        status = status_of(point.residual, tol)
        status = jnp.where(state.going & (not model.is_kinked), jnp.int32(Status.MAX_STEPS), status)
        penalty, has_escaped = lane.penalty_at(lam), state.escapes >= newton.ESCAPES
        if penalty.separable.taper is not None and model.loss._pieces(lane.y) is None:
            # Where MCP and SCAD are flat, a fit that separates the classes gains by any stretch.
            z = lane.offset + 1e6 * (point.z - lane.offset)
            has_escaped |= (lane.loss(model, z) + penalty.value(1e6 * point.w) < point.value) & (
                status != Status.CONVERGED
            )
        status = jnp.where(has_escaped, jnp.int32(Status.NO_MINIMIZER), status)
        cells = cells_at(model, lane, penalty, point, status, state.steps, tol)
        return _without_dust(model, lane, penalty, point, cells, tol) if model.is_kinked else cells

    return jax.vmap(one)(lanes, state)


def _without_dust(
    model: Model, lane: Lane, penalty: Composite, point: Assessment, cells: Cells, tol: Array
) -> Cells:
    """``cells`` with exact zeros in place of dust, if the proof still holds."""
    w = jnp.where(newton.dust(lane, penalty, point, tol), 0, point.w)
    z = point.z + lane.shift(model.design, w - point.w)
    value = lane.loss(model, z) + penalty.value(w) + penalty.smooth_value(w)
    residual = cells.residual + jnp.maximum(value / point.value - 1, 0)
    clean = cells._replace(coef=w / lead(lane.scale, w), value=value, residual=residual)
    return select((cells.status == Status.CONVERGED) & (residual <= tol), clean, cells)


def cells_at(
    model: Model,
    lane: Lane,
    penalty: Composite,
    point: Assessment,
    status: Array,
    steps: Array,
    tol: Array,
) -> Cells:
    """One lane's result, in the data's units. It has converged only if that can be proved."""
    has_ended, gap = status == Status.CONVERGED, proved_gap(model, lane, penalty, point, tol)
    residual = jnp.where(has_ended, jnp.maximum(point.residual, gap), point.residual)
    status = jnp.where(has_ended & ~(residual <= tol), jnp.int32(Status.STALLED), status)
    coef, level = point.w / lead(lane.scale, point.w), point.intercept + lane.level
    equivalent = multiplier(penalty, point.w, point.gradient)
    return Cells(coef, level, point.value, residual, status, steps, equivalent)
