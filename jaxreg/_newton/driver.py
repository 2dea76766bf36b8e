"""Runs Newton steps along a sequence of λ, choosing working sets and Hessians as it goes."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._backend import Cells
from jaxreg._core.arrays import bucket, lead, namespace, repeat_while, select
from jaxreg._core.boundary import under_transformation
from jaxreg._core.status import Status
from jaxreg._newton import steps as newton
from jaxreg._newton.assessment import Assessment
from jaxreg._newton.lanes import Lane, Model
from jaxreg._newton.loan import Loan, renewed, reviewed
from jaxreg._newton.passes import Passes
from jaxreg._newton.plan import SMALLEST_WORKING_SET, Plan, fixed_capacities, is_stored, outputs_of
from jaxreg._newton.proof import judged, proved_gap
from jaxreg._newton.steps import Iterate, Start
from jaxreg._penalties.bounded import multiplier
from jaxreg._penalties.composite import Composite
from jaxreg._penalties.penalty import Penalty


def overwhelming(dtype: Any) -> float:
    """A λ that sends every penalized coefficient to 0, yet overflows nothing."""
    return math.pow(np.finfo(dtype).max, 0.4)


def null_tolerance(tol: Any) -> Any:
    """λmax is read off the null model, so that is solved nearly to rounding."""
    return namespace(tol).minimum(tol, 64 * np.finfo(tol.dtype).eps)


def has_null_model(penalty: Penalty) -> bool:
    """Whether a large λ may zero coefficients exactly."""
    return any(not (term.atom.is_smooth or term.atom.is_constraint) for term in penalty._terms)


class Trail(NamedTuple):
    """What one λ hands on to the next."""

    last: Start
    earlier: Start
    lams: Any  # of ``earlier`` and ``last``
    is_first: Any  # whether they are only a start, and say nothing of the path's direction
    loan: Loan | None

    @classmethod
    def of(cls, model: Model, lanes: Lane, start: Start | None = None) -> "Trail":
        dtype, (n_lanes, features) = lanes.scale.dtype, lanes.scale.shape
        zeros: Any = functools.partial(np.zeros, dtype=dtype)
        if start is None:
            start = Start(zeros(lanes.norms.shape), lanes.start, zeros(n_lanes, dtype=np.int32))
        if model.is_kinked and start.multipliers is None:
            start = start._replace(multipliers=zeros(lanes.y.shape))
        loan = Loan.empty(features, dtype) if Plan.of(model, lanes).may_share else None
        return cls(start, start, zeros(2), np.True_, loan)


class Driver:
    """Solves a batch of lanes at one λ after another, each from the last two solutions.

    On an accelerator or under a JAX transformation, the steps are one compiled loop, and the
    working sets have fixed sizes. Otherwise it looks at each step's outcome, to keep them small.
    """

    def __init__(
        self,
        model: Model,
        lanes: Lane,
        max_steps: Any,
        check: Callable[[], None] = lambda: None,
        trail: Trail | None = None,
    ) -> None:
        self._model, self._lanes, self._max_steps, self._check = model, lanes, max_steps, check
        self._capacity = SMALLEST_WORKING_SET
        self._plan = Plan.of(model, lanes)
        self._passes = Passes(model, lanes, check) if self._plan.by_passes else None
        self.trail = trail or Trail.of(model, lanes)

    def fit_null_model(self, tol: Any) -> Iterate:
        """Fit only what is unpenalized. From there, λmax itself gives exact zeros."""
        state = self.solve(overwhelming(self._lanes.scale.dtype), null_tolerance(tol))
        self.trail = self.trail._replace(is_first=np.True_)
        return state

    def solve(self, lam: Any, tol: Any) -> Iterate:
        model, lanes = self._model, self._lanes
        last, earlier, known, is_first, loan = self.trail
        xp = namespace(lam, known)
        lam = xp.asarray(lam, lanes.scale.dtype)
        lams = xp.where(is_first, lam, xp.append(known, lam))
        loan = loan and loan._replace(is_open=np.True_)
        if self._passes:
            state, loan = self._passes.begin(last, earlier, loan, lams, tol)
        else:
            trial = newton.begin(model, lanes, last, earlier, lams, None)
            state = newton.judge(model, lanes, trial, lam, tol, None)
        if under_transformation() or model.stays_on_device:
            state, loan = _settle(model, lanes, state, loan, lam, tol, self._max_steps)
        else:
            state, loan = self._iterate(state, loan, lam, tol)
        solution, is_new = state.as_start(), lam != known[1]  # a repeat only improves the last
        earlier = _either(is_first, solution, _either(is_new, last, earlier))
        known = xp.where(is_first | is_new, lams[1:], known)
        self.trail = Trail(solution, earlier, known, np.False_, loan)
        return state

    def _iterate(
        self, state: Iterate, loan: Loan | None, lam: Any, tol: Any
    ) -> tuple[Iterate, Loan | None]:
        model, lanes = self._model, self._lanes
        features = model.design.shape[1]
        for _ in range(self._max_steps):
            self._check()
            going, capacity = np.asarray(state.going), features
            if not going.any():
                break
            if self._plan.screens:
                wanted = bucket(int(np.asarray(state.wanted)[going].max()))
                self._capacity = min(max(self._capacity, wanted), features)
                if is_stored(model.design, self._capacity, outputs_of(lanes)):
                    capacity = self._capacity
            state, loan = _step(model, lanes, state, loan, lam, tol, (capacity,), self._passes)
        return state, loan

    def cells(self, state: Iterate, tol: Any) -> Cells:
        """The results at the λ that was solved last."""
        cells: Cells = _finish(self._model, self._lanes, state, self.trail.lams[1], tol)
        return cells


def _either(flag: Any, chosen: Start, otherwise: Start) -> Start:
    if isinstance(flag, jax.Array):
        return select(flag, chosen, otherwise)
    return chosen if flag else otherwise


def _step(
    model: Model,
    lanes: Lane,
    state: Iterate,
    loan: Loan | None,
    lam: Any,
    tol: Any,
    capacities: tuple[int, ...],
    passes: Passes | None = None,
) -> tuple[Iterate, Loan | None]:
    if loan and not passes:
        loan = renewed(model, lanes, state.point, loan)
    forcing = lanes.scale.dtype.type(0.0 if model.is_quadratic else 0.02)
    settings = capacities, model.by_products or model.is_streamed
    targets = newton.propose(model.design, lanes, state, loan, lam, tol, forcing, *settings)
    following = loan and loan._replace(is_fresh=np.False_)
    if passes:
        new, following = passes.advance(state, targets, following, lam, tol)
    else:
        trial = newton.advance(model, lanes, state, targets, lam, tol, None)
        new = newton.judge(model, lanes, trial, lam, tol, None)
    if model.is_kinked:
        new = newton.move_envelopes(model, lanes, new, lam)
    if loan and len(targets) > 1:
        following = reviewed(loan, following, state.going, state.point.kkt, new.point.kkt)
    return new, following


@jax.jit
def _settle(
    model: Model,
    lanes: Lane,
    state: Iterate,
    loan: Loan | None,
    lam: Array,
    tol: Array,
    max_steps: Array,
) -> tuple[Iterate, Loan | None]:
    capacities = fixed_capacities(model.design, outputs_of(lanes))
    capacities = capacities if Plan.of(model, lanes).screens else capacities[-1:]

    def step(pair: tuple[Iterate, Loan | None]) -> tuple[Iterate, Loan | None]:
        return _step(model, lanes, *pair, lam, tol, capacities)

    return repeat_while(lambda pair: pair[0].going.any(), step, (state, loan), max_steps)[0]


@jax.jit
def _finish(model: Model, lanes: Lane, state: Iterate, lam: Array, tol: Array) -> Cells:
    def one(lane: Lane, state: Iterate) -> Cells:
        point, penalty = newton.exact_point(lane, lam, state), lane.penalty_at(lam)
        status = newton.status_at(model, lane, penalty, state._replace(point=point), tol)
        smooth = model.seen_through(state.envelope)
        cells = cells_at(smooth, lane, penalty, point, status, state.steps, tol)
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
    gap = proved_gap(model, lane, penalty, point, tol, status == Status.CONVERGED).share
    status, residual = judged(status, point.residual, gap, tol)
    coef, level = point.w / lead(lane.scale, point.w), point.intercept + lane.level
    equivalent = multiplier(penalty, point.w, point.gradient)
    return Cells(coef, level, point.value, residual, status, steps, equivalent)
