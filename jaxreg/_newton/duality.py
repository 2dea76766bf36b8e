"""The duality gap of f(x) + Σᵢ hᵢ(Dᵢx), for any convex hᵢ that have a prox.

A penalty's part of the gap is its conjugate, and its prox gives that: for z = prox(v, t), the
point y = (v − z)/t is a subgradient at z, so h*(y) = y·z − h(z). The loss's part is its slopes
after a step d. Together they make a dual point if

    ∇f(x) + H·d + Σ Dᵢᵀyᵢ = 0,

and the gap there is at most 2·dᵀHd + Σ [hᵢ(Dᵢx) + hᵢ*(yᵢ) − yᵢ·Dᵢx]. Newton's method solves that
equation for d, with v moving by D·d.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._core.arrays import divide, epsilon, inverse_curvature, repeat_while, scatter, select
from jaxreg._penalties.composite import Composite, Piece
from jaxreg._solvers.implicit import Linear
from jaxreg._solvers.splitting.krylov import conjugate_gradients
from jaxreg._solvers.splitting.lagrangian import Duals, Lagrangian, probes, times

_MOST_STEPS = 8
_MOST_PRODUCTS = 1000  # for one step
_ROUNDING_MARGIN = 16  # the equation is met within this many rounding errors
_LAST_REDUCTION = 1e-2


class SecondOrder(NamedTuple):
    """The loss and the smooth penalties, to second order."""

    x: Array
    gradient: Array
    hessian: Linear
    steps: Array  # about the inverse of the Hessian's diagonal
    objective: Array  # of the whole problem, above the loss's infimum


class Gap(NamedTuple):
    """``size`` holds only if the loss keeps half of its curvature along ``step``."""

    size: Array  # infinite if no dual point was found
    step: Array


class _DualPoint(NamedTuple):
    step: Array  # d
    change: Array  # H·d
    share: Array  # the penalties' part of the gap
    miss: Array  # what is left of the equation
    last: Array  # the step that would remove it
    last_curvature: Array
    is_met: Array


def duality_gap(penalty: Composite, at: SecondOrder, multipliers: Duals | None = None) -> Gap:
    """``multipliers`` are a guess at the yᵢ. A penalty that has an exact prox needs none."""
    x = at.x
    eps = epsilon(at.x)
    pieces = penalty.pieces()
    lagrangian = Lagrangian.over(pieces, penalty.smooth_value, x)
    images = lagrangian.images(x)
    multipliers = (-at.gradient,) * len(pieces) if multipliers is None else multipliers
    steps = _prox_steps(lagrangian, at, multipliers)
    offsets = times(steps, multipliers)
    least = eps / at.steps

    def squared(slope: Array) -> Array:
        return jnp.sum(at.steps * slope**2)

    rounding = 2 * eps**2 * x.size * at.objective
    rounding += squared(_penalty_rounding(lagrangian, x, multipliers, steps))
    allowed = _ROUNDING_MARGIN**2 * rounding

    def respond(step: Array) -> tuple[Array, tuple[Duals, Duals]]:
        moved = jax.tree.map(jnp.add, offsets, lagrangian.forward(step))
        found = lagrangian.respond(images, moved, steps)
        return lagrangian.backward(found[0]), found

    def improve(old: _DualPoint) -> _DualPoint:
        slope, stiffness, (duals, points) = jax.linearize(respond, old.step, has_aux=True)
        miss = at.gradient + old.change + slope
        is_met = squared(miss) <= allowed
        # Solving below the rounding would step far along any flat direction, so that is left last.
        goal = jnp.where(is_met, _LAST_REDUCTION, jnp.sqrt(allowed / squared(miss)) / 2)

        def curvature(move: Array) -> Array:
            return jnp.add(at.hessian(move), stiffness(move)) + least * move

        move, _ = conjugate_gradients(curvature, at.steps.__mul__, -miss, goal, _MOST_PRODUCTS)
        change = at.hessian(move)
        second_order = jnp.sum(move * (change + stiffness(move)))
        step, change = select(is_met, old[:2], (old.step + move, old.change + change))
        share = _fenchel_young(pieces, images, points, duals, x)
        return _DualPoint(step, change, share, miss, move, second_order, is_met)

    zeros = jnp.zeros_like(x)
    zero = jnp.zeros((), x.dtype)
    start = _DualPoint(zeros, zeros, zero, zeros, zeros, zero, jnp.array(False))
    end, _ = repeat_while(lambda search: ~search.is_met, improve, start, _MOST_STEPS)
    # After a long step along a flat direction, dᵀHd is all rounding, and may even be negative.
    energy = jnp.abs(jnp.sum(end.step * end.change)) + eps * jnp.sum(end.step**2 / at.steps)
    size = 2 * energy + end.share + rounding + _unmet(at, end)
    return Gap(jnp.where(end.is_met & (size < jnp.inf), size, jnp.inf), end.step + end.last)


def _unmet(at: SecondOrder, end: _DualPoint) -> Array:
    """What the last slope may be worth. It is as small as rounding, but a valley can be long.

    Where columns repeat each other the valley is flat, and is taken to be as long as x.
    """
    eps = epsilon(at.x)
    move = end.last
    is_flat = end.last_curvature <= eps**1.4 * jnp.sum(move**2 / at.steps)
    along_flat = eps * jnp.sum(jnp.abs(move * at.x) / at.steps)
    along_curved = divide(jnp.sum(end.miss * move), end.last_curvature) * jnp.sum(end.miss * move)
    return jnp.where(is_flat, along_flat, along_curved)


def _fenchel_young(
    pieces: tuple[Piece, ...], images: Duals, points: Duals, duals: Duals, like: Array
) -> Array:
    """Σ h(image) + h*(y) − y·image. A constraint counts 0, even if it is missed by a little."""
    total = jnp.zeros((), like.dtype)
    for piece, image, z, y in zip(pieces, images, points, duals, strict=True):
        cost = piece.penalty.cost(image)
        rise = jnp.where(cost < jnp.inf, cost - piece.penalty.cost(z), 0)
        total += jnp.abs(rise - jnp.sum(y * (image - z)))
    return total


def _prox_steps(lagrangian: Lagrangian, at: SecondOrder, multipliers: Duals) -> Duals:
    """The steps t. Any would give a bound, but v = image + t·y must hold the digits of both terms.

    A prox that couples entries may have one step for all. That of the column in the largest units
    would round the others' y away.
    """
    spread = jax.vmap(lagrangian.forward)(jnp.sqrt(at.steps) * probes(at.x))
    steps = []
    parts = zip(lagrangian.pieces, lagrangian.images(at.x), multipliers, spread, strict=True)
    for piece, image, y, each in parts:
        step = inverse_curvature(divide(1, jnp.mean(each**2, axis=0)))
        if not piece.penalty.is_convex:  # a longer step may leave a local minimum
            steps.append(piece.penalty.safe_steps(step))
            continue
        if piece.penalty.blocks:
            slope = jnp.abs(y).max() + jnp.sqrt(at.objective / step.max())
            step = jnp.maximum(step, divide(jnp.abs(image).max(), slope))
        steps.append(piece.penalty.metric(step))
    return tuple(steps)


def _penalty_rounding(lagrangian: Lagrangian, x: Array, multipliers: Duals, steps: Duals) -> Array:
    """A sample of the rounding error in the penalties' slopes."""
    errors = []
    parts = zip(lagrangian.pieces, lagrangian.images(x), multipliers, steps, strict=True)
    for piece, image, y, step in parts:
        size = jnp.abs(y) + jnp.abs(image) / step * bool(piece.penalty.blocks)
        errors.append(size * scatter(y, 1))
    smooth = lagrangian.expand(x)[2](x * scatter(x, 2))
    error: Array = epsilon(x) * (lagrangian.backward(tuple(errors)) + smooth)
    return error
