"""Newton's method on a batch of lanes, at one λ, from the solutions at the two before it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._backend import Cells
from jaxreg._core.arrays import Numbers, divide, epsilon, lead, namespace, repeat_while, select
from jaxreg._core.status import Status
from jaxreg._newton import steps
from jaxreg._newton.assessment import Assessment
from jaxreg._newton.lane_problem import LaneLoss
from jaxreg._newton.lanes import Lane, Model, at_lams
from jaxreg._newton.method import Method, Solved, Stage, overwhelming
from jaxreg._newton.passes import Passes
from jaxreg._newton.proof import cells_at
from jaxreg._newton.scales import null_scales
from jaxreg._newton.shared_hessian import SharedHessian, renewed, reviewed
from jaxreg._newton.sizes import StepPlan
from jaxreg._newton.steps import Iterate, Start

_APPROACH = 20  # geometric steps from λmax to the first λ
_ROUGH = 1e-4  # the tolerance on the way


class WarmStart(NamedTuple):
    """What one λ hands on to the next."""

    last: Start
    earlier: Start
    lams: Array  # (lanes, 2): those of ``earlier`` and ``last``
    is_first: (
        Array | np.bool_
    )  # whether they are only a start, and say nothing of the path's direction
    shared: SharedHessian | None


class Newton(Method):
    def begin(self, coef: Array | None, lam: Numbers) -> WarmStart:
        warm: WarmStart = _begin(self.model, self.lanes, coef)
        return warm

    def lead_in(self, lam: Numbers) -> list[Stage]:
        """The null model, from which λmax itself gives exact zeros; and maybe a way down from it.

        MCP and SCAD have their best minima on that way, and wide fits with a kink stay sparse.
        """
        if not self.control.has_null_model:
            return []
        rows, features = self.model.design.shape
        is_wide_and_kinked = self.model.is_kinked and features >= rows
        if self.lanes.penalty.separable.taper is None and not is_wide_and_kinked:
            return [self._null_stage()]
        lams = _approach(self.model, self.lanes, lam)
        return [self._null_stage(), *(Stage(v, self.control.tol + _ROUGH, np.True_) for v in lams)]

    def solve(self, warm: WarmStart, stage: Stage) -> tuple[WarmStart, Solved]:
        lanes = at_lams(self.lanes, stage.lam)
        state, shared = self._descend(lanes, warm, stage)
        following, cells = _conclude(self.model, lanes, state, warm._replace(shared=shared), stage)
        return following, Solved(cells)

    def scales(self) -> tuple[float, float]:
        lam_max, stiff = np.asarray(null_scales(self.model, self.lanes, self.null_model()))
        return lam_max, stiff

    def null_model(self) -> Assessment:
        """The fit of only what is not penalized."""
        stage = self._null_stage()
        lanes = at_lams(self.lanes, stage.lam)
        return self._descend(lanes, self.begin(None, stage.lam), stage)[0].point

    def _null_stage(self) -> Stage:
        """λmax is read off the null model, so that is solved nearly to rounding."""
        tol = self.control.tol
        lam = np.full(len(self.lanes.scale), overwhelming(tol.dtype), tol.dtype)
        return Stage(lam, namespace(tol).minimum(tol, 64 * epsilon(tol)), np.True_)

    def _descend(
        self, lanes: Lane, warm: WarmStart, stage: Stage
    ) -> tuple[Iterate, SharedHessian | None]:
        model = self.model
        lams, shared = _resumed(warm, stage.lam)
        if not StepPlan.of(model, lanes).by_passes:
            found: tuple[Iterate, SharedHessian | None] = _descend(
                model,
                lanes,
                warm.last,
                warm.earlier,
                shared,
                lams,
                stage.tol,
                self.control.max_steps,
            )
            return found
        passes = Passes(model, lanes, self.check)  # only the host can read a file
        state, shared = passes.begin(warm.last, warm.earlier, shared, lams, stage.tol)
        while np.any(state.course.going) and np.max(state.course.steps) < self.control.max_steps:
            state, shared = _step(model, lanes, state, shared, stage.tol, passes)
        return state, shared


@jax.jit
def _begin(model: Model, lanes: Lane, coef: Array | None) -> WarmStart:
    def start_of(lane: Lane, coef: Array | None) -> Start:
        """Its intercept keeps the mean prediction of the null model."""
        multipliers = jnp.zeros_like(lane.y) if model.is_kinked else None
        if coef is None:
            return Start(jnp.zeros_like(lane.norms), lane.start, jnp.int32(0), multipliers)
        w, intercept = LaneLoss(model, lane).split(lane.origin(coef))
        return Start(w, intercept, jnp.int32(0), multipliers)

    start = jax.vmap(start_of)(lanes, coef)
    shared = SharedHessian.empty(lanes.scale[0]) if StepPlan.of(model, lanes).may_share else None
    lams = jnp.zeros((len(lanes.scale), 2), lanes.scale.dtype)
    return WarmStart(start, start, lams, jnp.array(True), shared)


@jax.jit
def _approach(model: Model, lanes: Lane, lam: Array) -> list[Array]:
    """Each lane's geometric sequence, from near its λmax to just above ``lam``."""

    def ratio_of(lane: Lane) -> Array:
        gradient = LaneLoss(model, lane).assess(lane.origin()).gradient
        return jnp.maximum(divide(jnp.abs(gradient), lane.penalty.separable.l1).max(), 1)

    ratio = jax.vmap(ratio_of)(at_lams(lanes, lam))
    return [lam * ratio ** (1 - k / _APPROACH) for k in range(1, _APPROACH)]


@jax.jit
def _resumed(warm: WarmStart, lam: Array) -> tuple[Array, SharedHessian | None]:
    """The last two λ and this one; and the shared Hessian, which gets another chance at each."""
    lams = jnp.where(warm.is_first, lam[:, None], jnp.c_[warm.lams, lam])
    return lams, warm.shared and warm.shared._replace(is_in_use=jnp.array(True))


@jax.jit
def _descend(
    model: Model,
    lanes: Lane,
    last: Start,
    earlier: Start,
    shared: SharedHessian | None,
    lams: Array,
    tol: Array,
    max_steps: Array,
) -> tuple[Iterate, SharedHessian | None]:
    state = steps.judge(
        model, lanes, steps.begin(model, lanes, last, earlier, lams, None), tol, None
    )
    return repeat_while(
        lambda pair: pair[0].course.going.any(),
        lambda pair: _step(model, lanes, pair[0], pair[1], tol),
        (state, shared),
        max_steps,
    )[0]


def _step(
    model: Model,
    lanes: Lane,
    state: Iterate,
    shared: SharedHessian | None,
    tol: Array,
    passes: Passes | None = None,
) -> tuple[Iterate, SharedHessian | None]:
    if shared and not passes:
        shared = renewed(model, lanes, state.point, shared)
    targets = steps.propose(model, lanes, state, shared, tol)
    following = shared and shared._replace(is_fresh=np.False_)
    if passes:
        new, following = passes.advance(state, targets, following, tol)
    else:
        trial = steps.advance(model, lanes, state, targets, tol, None)
        new = steps.judge(model, lanes, trial, tol, None)
    if model.is_kinked:
        new = steps.move_envelopes(model, lanes, new)
    if shared and len(targets) > 1:
        following = reviewed(shared, following, state.course.going, state.point.kkt, new.point.kkt)
    return new, following


@jax.jit
def _conclude(
    model: Model, lanes: Lane, state: Iterate, warm: WarmStart, stage: Stage
) -> tuple[WarmStart, Cells]:
    def cells_of(lane: Lane, state: Iterate) -> Cells:
        point = steps.exact_point(lane, state)
        status = steps.status_at(model, lane, state._replace(point=point), stage.tol)
        status = jnp.where(stage.is_lead_in, jnp.int32(Status.MAX_STEPS), status)
        smooth = model.seen_through(state.course.envelope)
        cells = cells_at(smooth, lane, point, status, state.course.steps, stage.tol)
        return _with_exact_zeros(model, lane, point, cells, stage.tol) if model.is_kinked else cells

    solution = state.as_start()
    is_new = jnp.any(stage.lam != warm.lams[:, 1])  # a repeat only improves the last
    following = WarmStart(
        last=solution,
        earlier=select(warm.is_first, solution, select(is_new, warm.last, warm.earlier)),
        lams=jnp.where(warm.is_first | is_new, _resumed(warm, stage.lam)[0][:, 1:], warm.lams),
        is_first=stage.is_lead_in,
        shared=warm.shared,
    )
    return following, jax.vmap(cells_of)(lanes, state)


def _with_exact_zeros(
    model: Model, lane: Lane, point: Assessment, cells: Cells, tol: Array
) -> Cells:
    """``cells`` with its `near_zeros` made exact, if the proof still holds."""
    w = jnp.where(steps.near_zeros(lane, point, tol), 0, point.w)
    z = point.z + lane.shift(model.design, w - point.w)
    value = lane.loss(model, z) + lane.penalty.value(w) + lane.penalty.smooth_value(w)
    residual = cells.residual + jnp.maximum(value / point.value - 1, 0)
    clean = cells._replace(coef=w / lead(lane.scale, w), value=value, residual=residual)
    return select((cells.status == Status.CONVERGED) & (residual <= tol), clean, cells)
