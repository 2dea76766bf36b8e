"""Damped proximal Newton steps on a batch of lanes (Lee, Sun and Saunders, 2014).

A step minimizes gradient·d + ½·d·H·d + Ω(w + d) over a working set, and searches along d.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg import losses
from jaxreg._core.arrays import apply_if, divide, epsilon, lead, select
from jaxreg._core.status import Status, status_of, unfinished
from jaxreg._newton.assessment import Assessment, PassSums, assess
from jaxreg._newton.envelope import Envelope
from jaxreg._newton.hessian import Hessian, Operator
from jaxreg._newton.lanes import Lane, Model
from jaxreg._newton.line_search import between, exact_length, sufficient_length
from jaxreg._newton.quadratic import Quadratic, minimize_quadratic
from jaxreg._newton.shared_hessian import SharedHessian
from jaxreg._newton.sizes import StepPlan, is_stored
from jaxreg._penalties.composite import Composite

_ESCAPES = 4  # long steps in a row, on a flat objective, that show there is no minimizer
_STRETCH = 1e6
_FIRST_DAMPING = 1e-6
_CHEAPLY = 0.1  # the forcing where each product with the Hessian reads X
_ROUGHLY = 1e-2  # the KKT residual at which an envelope may move
_FIRST_WIDTHS = 1.0, 0.1  # of envelopes, as shares of the loss: from a cold start, and a warm one
_MAX_ROUNDS = 25
_MOST_FOR_ZEROS = 100  # steps that may go to making `near_zeros` exact
_FORCING = 0.02  # the share of its residual that a step on a stored Hessian leaves


class Course(NamedTuple):
    """How a lane's steps have gone so far."""

    damping: Array
    steps: Array
    escapes: Array
    going: Array
    envelope: Envelope | None  # which stands in for a loss with a kink


class Iterate(NamedTuple):
    point: Assessment
    course: Course

    def as_start(self) -> "Start":
        envelope = self.course.envelope
        multipliers = envelope.multipliers if envelope else None
        return Start(self.point.w, self.point.intercept, self.course.escapes, multipliers)


class Start(NamedTuple):
    w: Array
    intercept: Array
    escapes: Array
    multipliers: Array | None = None  # of the last envelope


def _wanted(penalty: Composite, point: Assessment) -> Array:
    """How many features a working set should hold."""

    def features(flags: Array) -> Array:
        return flags.reshape(len(flags), -1).any(axis=1)

    active = features(point.w != 0)
    violators = jnp.sum(features(point.violation != 0) & ~active)
    if not penalty.blocks:  # a block's entries may only help together, so they all come in
        violators = jnp.minimum(violators, 16 + active.sum() // 4)
    return (active.sum() + violators).astype(jnp.int32)


class Trial(NamedTuple):
    """A point that is yet to be assessed, and what is known of the way there."""

    w: Array
    intercept: Array
    z: Array
    course: Course
    before: Array  # the objective where the step began
    drifts: Array | bool = False  # whether it went far, in a direction that may have no end
    is_long: Array | bool = (
        False  # whether it changed some row's z by more than the tolerance allows
    )
    is_whole: Array | bool = False  # whether it ended at its target


def on_line(last: Array, earlier: Array, lams: Array) -> tuple[Array, Array]:
    """A guess at ``lams[2]`` from the solutions at ``lams[:2]``; and how far it goes past them.

    A lasso's path is linear in λ between its kinks, at which a coefficient enters or leaves.
    """
    share = jnp.clip(divide(lams[2] - lams[1], lams[1] - lams[0]), 0, 1)
    guess = last + share * (last - earlier)
    return jnp.where(guess * jnp.sign(last) > 0, guess, 0), share


def extrapolated(lane: Lane, last: Start, earlier: Start, lams: Array) -> tuple[Array, Array]:
    """w and the intercept `on_line`. A nonconvex path stays in its basin."""
    guess, share = on_line(last.w, earlier.w, lams)
    w = lane.penalty.project(guess if lane.penalty.is_convex else last.w)
    return w, last.intercept + share * (last.intercept - earlier.intercept)


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, 0, 0, 0, 0, 0))
def begin(
    model: Model, lane: Lane, last: Start, earlier: Start, lams: Array, shift: Array | None
) -> Trial:
    """Start at the `extrapolated` point. ``shift`` is X times its coefficients, if known."""
    w, intercept = extrapolated(lane, last, earlier, lams)
    z = (lane.shift(model.design, w) if shift is None else shift) + intercept + lane.offset
    # A direction of escape at one λ is one at every smaller λ too.
    course = Course(
        damping=jnp.asarray(_FIRST_DAMPING, w.dtype),
        steps=jnp.int32(0),
        escapes=jnp.where(last.escapes >= _ESCAPES, last.escapes, 0),
        going=jnp.array(True),
        envelope=_first_envelope(model, lane, z, last.multipliers),
    )
    return Trial(w, intercept, z, course, before=jnp.asarray(jnp.inf, w.dtype))


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, 0, 0, None, 0))
def judge(model: Model, lane: Lane, trial: Trial, tol: Array, sums: PassSums | None) -> Iterate:
    """Assess each lane's trial, and say whether it must go on."""
    old = trial.course
    eps = epsilon(trial.w)
    smooth = model.seen_through(old.envelope)
    point = assess(smooth, lane, trial.w, trial.intercept, trial.z, old.damping, sums)
    state = Iterate(point, old)
    exact = exact_point(lane, state)
    aim = tol
    if model.is_kinked:  # a closer solution leaves room in the proof for exact zeros
        aim = jnp.where(
            near_zeros(lane, exact, tol).any() & (state.course.steps < _MOST_FOR_ZEROS),
            tol / 100,
            tol,
        )
    is_open = unfinished(exact.residual, aim)
    if model.is_kinked or model.is_quadratic:  # a minimizer exists
        return Iterate(point, old._replace(going=old.going & is_open))
    # Where there is none, steps in z stay long while the objective goes flat.
    flat = trial.before - point.value < eps ** (2 / 3) * lane.start_size
    escapes = jnp.where((trial.drifts & flat) | (old.escapes >= _ESCAPES), old.escapes + 1, 0)
    # Rows far out on a flat tail hide an error from the residual, but not from the step.
    unsettled = trial.drifts | (trial.is_long & (point.residual > eps))
    going = old.going & jnp.where(escapes >= _ESCAPES, is_open & ~flat, is_open | unsettled)
    return Iterate(point, old._replace(escapes=escapes, going=going))


def status_at(model: Model, lane: Lane, state: Iterate, tol: Array) -> Array:
    """How a lane's steps ended."""
    point = state.point
    has_escaped = state.course.escapes >= _ESCAPES
    status = status_of(point.residual, tol)
    status = jnp.where(
        state.course.going & (not model.is_kinked), jnp.int32(Status.MAX_STEPS), status
    )
    if lane.penalty.separable.taper is not None and model.loss._pieces(lane.y) is None:
        # Where MCP and SCAD are flat, a fit that separates the classes gains by any stretch.
        z = lane.offset + _STRETCH * (point.z - lane.offset)
        gains = lane.loss(model, z) + lane.penalty.value(_STRETCH * point.w) < point.value
        has_escaped |= gains & (status != Status.CONVERGED)
    return jnp.where(has_escaped, jnp.int32(Status.NO_MINIMIZER), status)


def near_zeros(lane: Lane, point: Assessment, tol: Array) -> Array:
    """At a tie, multipliers only near a zero. These are the entries that may be such."""
    is_tiny = lane.norms * jnp.abs(point.w) < 1e3 * tol * point.value
    return is_tiny & (point.w != 0) & (lane.penalty.separable.l1 > 0)


def _first_envelope(
    model: Model, lane: Lane, z: Array, multipliers: Array | None
) -> Envelope | None:
    if not isinstance(model.loss, losses._Kinked):
        return None
    assert multipliers is not None
    size = jnp.maximum(lane.loss(model, z), 1e-3 * lane.start_size)
    cold, warm = _FIRST_WIDTHS
    width = jnp.where(size > 0, size, 1) * jnp.where(multipliers.any(), warm, cold)
    return Envelope(model.loss, multipliers, width.astype(z.dtype), jnp.zeros((), z.dtype))


@jax.jit
def propose(
    model: Model, lanes: Lane, state: Iterate, shared: SharedHessian | None, tol: Array
) -> Array:
    """Minimize each lane's quadratic model over its most promising features.

    Their number is the first capacity that holds those that the lane wants, or the last.
    """
    design = model.design
    capacities = StepPlan.of(model, lanes).capacities

    def solve(lane: Lane, point: Assessment, capacity: int, is_due: Array, _: Array) -> Array:
        penalty = lane.penalty
        columns = design
        w = point.w
        gradient = point.gradient
        sizes = point.sizes
        scale = lane.scale
        if is_partial := capacity < len(w):
            features = lax.top_k(_promise(penalty, point), capacity)[1]
            penalty = penalty.restrict(features)
            columns = design.take(features)
            w = w[features]
            gradient = gradient[features]
            scale = scale[features]
            sizes = sizes._replace(norms=sizes.norms[features])

        def own() -> Operator:
            return Operator.of(columns, point.rows, 1 / scale, penalty, w)

        hessian: Hessian
        if not (stored := is_stored(design, capacity, w[0].size)):
            hessian = own()
        elif shared is None:
            hessian = own().as_gram()
        else:
            rescaled = shared.gram.rescale(1 / scale)
            hessian = apply_if(~shared.is_in_use, lambda _: own().as_gram(), rescaled)
        # The residual is infinite where every slope is 0.
        rough = ((0 if model.is_quadratic else _FORCING) if stored else _CHEAPLY) * jnp.minimum(
            point.residual, 1
        )
        goal = jnp.maximum(rough, jnp.where(point.residual > tol, tol / 3, 0))
        quadratic = Quadratic(hessian, w, gradient, sizes)
        w = minimize_quadratic(quadratic, penalty, goal, _MAX_ROUNDS * is_due).w
        return jnp.zeros_like(point.w).at[features].set(w) if is_partial else w

    def if_going(item: tuple[Lane, Iterate]) -> Array:
        lane, state = item
        target = state.point.w
        is_left = state.course.going
        for capacity in capacities:
            is_due = is_left & (
                (_wanted(lane.penalty, state.point) <= capacity) | (capacity == capacities[-1])
            )
            within = functools.partial(solve, lane, state.point, capacity, is_due)
            target = apply_if(is_due, within, target)
            is_left = is_left & ~is_due
        return target

    # On a CPU the lanes take turns, so that each stops as soon as it is done.
    items = lanes, state
    targets: Array = (
        jax.vmap(if_going)(items)
        if model.by_products or model.is_streamed
        else lax.map(if_going, items)
    )
    return targets


def _promise(penalty: Composite, point: Assessment) -> Array:
    """Rank the features: non-zero ones, then violators, then those closest to violating."""
    scale = point.sizes.norms * point.sizes.slope
    l1 = penalty.separable.l1
    closeness = jnp.minimum(divide(jnp.abs(point.gradient), jnp.where(l1 > 0, l1, scale)), 1) - 1
    rank = jnp.where(point.violation != 0, divide(jnp.abs(point.violation), scale), closeness)
    rank = jnp.where(point.w != 0, jnp.inf, rank)
    return rank.reshape(len(rank), -1).max(axis=1).astype(jnp.float32)  # top_k is fast in float32


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, 0, 0, 0, None, 0))
def advance(
    model: Model, lane: Lane, state: Iterate, target: Array, tol: Array, shift: Array | None
) -> Trial:
    """Move each lane toward its target as far as the objective allows.

    ``shift`` is X times the whole step in the coefficients, if known.
    """
    old = state.point
    penalty = lane.penalty
    going = state.course.going
    shift = lane.shift(model.design, target - old.w) if shift is None else shift
    lift = jnp.where(going, old.rows.intercept_step(old.slopes + old.rows.times(shift)), 0)
    dz = shift + lift
    search = exact_length if model.is_kinked else sufficient_length
    length = search(model.seen_through(state.course.envelope), lane, old, target, dz)
    z = jnp.where(length > 0, old.z + length * dz, old.z)

    def largest(values: Array) -> Array:
        return jnp.max(jnp.where(lead(lane.weights, values) > 0, jnp.abs(values), 0))

    drifts = is_long = jnp.array(False)
    if not (model.is_kinked or model.is_quadratic):
        can_escape = _has_free_entries(penalty) | (largest(shift) < 1e-3 * jnp.abs(lift).max())
        drifts = can_escape & (length * largest(dz) > jnp.maximum(0.3, 1e-3 * largest(z)))
        is_long = length * largest(dz) > 10 * jnp.sqrt(tol)
    damping = jnp.where(
        going, _next_damping(model, state.course.damping, length), state.course.damping
    )
    return Trial(
        w=between(penalty, old.w, target, length),
        intercept=jnp.where(length > 0, old.intercept + length * lift, old.intercept),
        z=z,
        course=state.course._replace(damping=damping, steps=state.course.steps + going),
        before=old.value,
        drifts=drifts,
        is_long=is_long,
        is_whole=(length == 1) | ~going,
    )


def _next_damping(model: Model, damping: Array, length: Array) -> Array:
    if model.is_kinked:  # steps that end early, at a kink, are no sign of a poor model
        harder = jnp.where(length < 1e-3, jnp.minimum(10 * damping, 1e-2), damping)
    else:
        harder = jnp.clip(10 * damping / jnp.maximum(length, 1e-6), 1e-4, 1e12)
    return jnp.where(length == 1, jnp.maximum(0.03 * damping, epsilon(length)), harder)


@jax.jit
def move_envelopes(model: Model, lanes: Lane, state: Iterate) -> Iterate:
    """Move each lane's envelope, once that is nearly minimized."""

    def one(lane: Lane, state: Iterate) -> Iterate:
        old = state.point
        envelope = state.course.envelope
        assert envelope is not None
        slack = _exact(lane, envelope, old)[1]
        due = state.course.going & (old.kkt <= jnp.minimum(slack, _ROUGHLY))
        scale = lane.mean(jnp.abs(old.z))
        envelope = select(due, envelope.moved(lane.y, old.z, slack, scale), envelope)
        smooth = model.seen_through(envelope)
        point = assess(smooth, lane, old.w, old.intercept, old.z, state.course.damping)
        return Iterate(point, state.course._replace(envelope=envelope))

    return jax.vmap(one)(lanes, state)


def exact_point(lane: Lane, state: Iterate) -> Assessment:
    """A lane's point, with the value and the residual of its own loss rather than an envelope's."""
    if state.course.envelope is None:
        return state.point
    value, slack = _exact(lane, state.course.envelope, state.point)
    return state.point._replace(value=value, residual=state.point.residual + slack)


def _exact(lane: Lane, envelope: Envelope, point: Assessment) -> tuple[Array, Array]:
    """The exact objective, and the share of its relative duality gap that is due to the rows."""
    w = point.w
    z = point.z
    value = point.sizes.excess + lane.penalty.value(w) + lane.penalty.smooth_value(w)
    terms = jnp.sum(lane.norms * jnp.abs(w)) + lane.mean(jnp.abs(z))
    at_kink = point.sizes.curvature * envelope.width  # only those rows feel the rounding of z
    noise = epsilon(z) * terms * jnp.where(value > 64 * epsilon(z) * lane.start_size, at_kink, 4)
    gap = lane.mean(envelope.row_gaps(lane.y, z)) - noise
    return value, divide(jnp.maximum(gap, 0), value)


def _has_free_entries(penalty: Composite) -> Array:
    """Whether some coefficient can grow at no cost."""
    form = penalty.separable
    far = jnp.full_like(form.l1, jnp.finfo(form.l1.dtype).max ** 0.25)
    free = (form.sparse_slope(jnp.inf) == 0) & (form.l2 == 0) & jnp.isinf(form.upper - form.lower)
    for term in penalty.blocks + penalty.smooth:
        value, slope = jax.value_and_grad(term.value)(far)
        free &= (slope == 0) & (jnp.isfinite(value) | (not term.atom.is_convex))
    return free.any()
