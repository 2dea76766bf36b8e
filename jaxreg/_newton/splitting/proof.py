"""The verdict on a split lane: its duality gap, or a direction that shows it has no minimizer."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg import losses
from jaxreg._core.arrays import divide, epsilon, lead, scatter
from jaxreg._core.status import Status
from jaxreg._newton.assessment import Assessment
from jaxreg._newton.envelope import Envelope
from jaxreg._newton.lane_problem import LaneLoss
from jaxreg._newton.lanes import Lane, Model
from jaxreg._newton.proof import Proof, assess_exactly, judged, proved_gap
from jaxreg._penalties.composite import Composite
from jaxreg._solvers.loop import Outcome

_FAR = 1e3  # times the size of the coefficients
_SLIGHT = 1e-3  # of the penalty's rise in an arbitrary direction


def verdict(model: Model, lane: Lane, outcome: Outcome, tol: Array) -> tuple[Array, Array]:
    """The status and the residual of what `PrimalDual` found."""
    status = outcome.status
    multipliers = outcome.point.multipliers
    w, intercept = LaneLoss(model, lane).split(outcome.point.x)
    z = lane.predictor(model.design, w, intercept)
    can_escape = not model.is_quadratic and model.loss._pieces(lane.y) is None
    if isinstance(model.loss, losses._Kinked):
        model = model.seen_through(_envelope(model.loss, lane, multipliers[-1]))
        multipliers = multipliers[:-1]
    point = assess_exactly(model, lane, w, intercept, z)
    is_sound = (status != Status.DIVERGED) & (status != Status.INFEASIBLE)
    is_wanted = is_sound if can_escape else status == Status.CONVERGED
    proof = proved_gap(model, lane, point, tol, is_wanted, multipliers)
    status, residual = judged(status, outcome.residual, proof.share, tol)
    if can_escape:
        escapes = _escapes(model, lane, point, proof)
        status = jnp.where(escapes, jnp.int32(Status.NO_MINIMIZER), status)
    return status, residual


def _envelope(loss: losses._Kinked, lane: Lane, multipliers: Array) -> Envelope:
    """The envelope whose slopes the ``multipliers`` of the kink give."""
    _, lower, upper, _, tube = loss._pieces(lane.y)
    multipliers = multipliers if tube is None else multipliers.sum(axis=-1)
    slopes = (lower + upper) / 2 + divide(multipliers, lead(lane.weights, multipliers))
    width = jnp.where(lane.start_size > 0, lane.start_size, 1)
    return Envelope(loss, slopes.astype(width.dtype), width, jnp.zeros_like(width))


def _escapes(model: Model, lane: Lane, point: Assessment, proof: Proof) -> Array:
    """Whether a long stride along the proof's step raises neither the loss nor the penalty."""

    def largest(values: Array) -> Array:
        return jnp.max(jnp.where(lead(lane.weights, values) > 0, jnp.abs(values), 0))

    eps = epsilon(point.z)
    length = largest(proof.shift)
    stride = divide(largest(point.z) + 1, length) * proof.shift
    rise = lane.loss(model, point.z + stride) - lane.loss(model, point.z)
    # Where columns repeat each other, a step may change w and leave z to its rounding.
    moves: Array = length > eps**0.5 * jnp.sum(lane.norms * jnp.abs(proof.step))
    is_level: Array = rise <= eps**0.5 * lane.start_size
    return moves & is_level & _recedes(lane.penalty, point.w, proof.step)


def _recedes(penalty: Composite, w: Array, direction: Array) -> Array:
    """Whether every term stays level, and every constraint met, far along ``direction``."""

    def heights(x: Array) -> Array:
        found = [term.value(x) for term in penalty.smooth]
        for piece in penalty.pieces():
            image = piece.image(x)
            found += [
                piece.penalty.cost(image),
                jnp.abs(piece.penalty.project(image) - image).sum(),
            ]
        return jnp.array(found, x.dtype)

    reach = _FAR * jnp.abs(w).max()
    along = divide(direction, jnp.abs(direction).max())
    across = scatter(w, 1)
    moves = jnp.stack([0 * w, along, across, -across])
    here, far, left, right = jax.vmap(heights)(w + reach * moves)
    return jnp.all(far - here <= _SLIGHT * (left + right))
