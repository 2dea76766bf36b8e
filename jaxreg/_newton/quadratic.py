"""Minimize gradient·d + ½·d·H·d + Ω(w + d), with a certificate, by products with H alone.

FISTA (Beck and Teboulle, 2009) finds the zeros, and Newton steps on the rest finish.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreg._core.arrays import apply_if, divide, epsilon, inverse_curvature, repeat_while, select
from jaxreg._core.module import Module
from jaxreg._core.status import unfinished
from jaxreg._newton.certificate import Magnitudes, optimality
from jaxreg._newton.hessian import Gram, Hessian
from jaxreg._newton.polish import polish_face, polish_fixed_point
from jaxreg._penalties.composite import Composite

_LARGEST_FIXED_POINT = 512
_STEADY_STEPS = 16  # between certificates, and between restarts of the momentum
_STEADY_GAIN = 0.7  # the share of the residual that so many steps may leave, on average


class Quadratic(Module):
    """gradient·d + ½·d·H·d, for d = w − anchor. ``sizes`` describes the loss at the anchor."""

    hessian: Hessian
    anchor: Array
    gradient: Array
    sizes: Magnitudes

    def gradient_at(self, w: Array) -> Array:
        return self.gradient + self.hessian.dot(w - self.anchor)

    def sizes_at(self, w: Array, gradient: Array) -> Magnitudes:
        move = w - self.anchor
        sizes = self.sizes
        eps = epsilon(w)
        change = jnp.sum(move * (self.gradient + gradient)) / 2
        reach = jnp.sum(sizes.norms * jnp.abs(move))
        is_exact = sizes.order == 2  # the loss is this quadratic
        excess = jnp.maximum(sizes.excess + jnp.where(is_exact, change, 0), eps * sizes.excess)
        return sizes._replace(
            excess=excess,
            slope=jnp.where(is_exact, jnp.sqrt(2 * excess), sizes.slope),
            rounding=sizes.rounding + 2 * eps * sizes.curvature * reach,
        )


class Minimum(NamedTuple):
    w: Array
    residual: Array
    excess: Array
    rounds: Array


class _Round(NamedTuple):
    w: Array
    gradient: Array
    residual: Array
    excess: Array
    stiffness: Array
    rounds: Array


def minimize_quadratic(
    quadratic: Quadratic,
    penalty: Composite,
    tol: Array,
    max_rounds: Array | int,
    start: Array | None = None,
) -> Minimum:
    """From ``start`` or the anchor, alternate FISTA with Newton steps until it is certified."""
    hessian = quadratic.hessian
    form = penalty.separable
    is_stored = isinstance(hessian, Gram)

    def polish(w: Array, gradient: Array, stiffness: Array) -> tuple[Array, Array]:
        if not penalty.blocks:
            w = polish_face(hessian, form, w, gradient, w.size + 8 if is_stored else 2)
        elif isinstance(hessian, Gram) and w.size <= _LARGEST_FIXED_POINT:
            w = polish_fixed_point(hessian, penalty, w, quadratic.gradient_at(w), stiffness)
        return w, quadratic.gradient_at(w)

    def advance(state: _Round) -> _Round:
        count = 4 << jnp.minimum(state.rounds, 7 if penalty.blocks else 2)
        w, gradient, stiffness = _accelerated_descent(
            hessian, penalty, state.w, state.gradient, state.stiffness, count
        )
        is_due = state.rounds >= 3 if penalty.blocks else True
        w, gradient = apply_if(is_due, lambda at: polish(*at, stiffness), (w, gradient))
        sizes = quadratic.sizes_at(w, gradient)
        residual = optimality(penalty, w, gradient, sizes).residual
        return _Round(w, gradient, residual, sizes.excess, stiffness, state.rounds + 1)

    one = jnp.ones((), quadratic.anchor.dtype)
    at = (
        (quadratic.anchor, quadratic.gradient)
        if start is None
        else (start, quadratic.gradient_at(start))
    )
    first = _Round(*at, one * jnp.inf, one, one, jnp.int32(0))
    end, _ = repeat_while(lambda state: unfinished(state.residual, tol), advance, first, max_rounds)
    return Minimum(end.w, end.residual, end.excess, end.rounds)


def minimize_steadily(
    quadratic: Quadratic,
    penalty: Composite,
    tol: Array,
    max_rounds: Array,
    start: Array,
    step: Array,
) -> Minimum:
    """`minimize_quadratic` for a large batch of convex problems, which all wait for the last.

    FISTA at a fixed ``step``, in the Hessian's diagonal metric, has no branch and reads few arrays.
    It goes first, for as long as it gains quickly.
    """
    steps = step * inverse_curvature(quadratic.hessian.diagonal)

    def descend(k: Array, points: tuple[Array, Array]) -> tuple[Array, Array]:
        old, ahead = points
        w = penalty.prox(ahead - steps * quadratic.gradient_at(ahead), steps)
        return w, w + (k + 1) / (k + 4).astype(w.dtype) * (w - old)

    def advance(state: Minimum) -> Minimum:
        w, _ = lax.fori_loop(
            0, _STEADY_STEPS, lambda k, at: descend(jnp.int32(k), at), (state.w,) * 2
        )
        gradient = quadratic.gradient_at(w)
        sizes = quadratic.sizes_at(w, gradient)
        residual = optimality(penalty, w, gradient, sizes).residual
        return Minimum(w, residual, sizes.excess, state.rounds + 1)

    def is_gaining(state: Minimum) -> Array:
        return unfinished(state.residual, tol) & (state.residual <= _STEADY_GAIN**state.rounds)

    def finish(state: Minimum) -> Minimum:
        end = minimize_quadratic(quadratic, penalty, tol, max_rounds - state.rounds, state.w)
        return end._replace(rounds=end.rounds + state.rounds)

    one = jnp.ones((), start.dtype)
    end, _ = repeat_while(
        is_gaining, advance, Minimum(start, one, one, jnp.int32(0)), max_rounds // 2
    )
    return apply_if((end.rounds == 0) | unfinished(end.residual, tol), finish, end)


class _Momentum(NamedTuple):
    w: Array
    gradient: Array
    ahead: Array
    ahead_gradient: Array
    age: Array


def _accelerated_descent(
    hessian: Hessian, penalty: Composite, w: Array, gradient: Array, stiffness: Array, count: Array
) -> tuple[Array, Array, Array]:
    """FISTA with restarts in the Hessian's diagonal metric, at one product per step.

    ``stiffness`` estimates the largest eigenvalue in that metric. It is returned, corrected,
    after w and its gradient.
    """
    metric = penalty.metric(inverse_curvature(hessian.diagonal))

    def step(_: Array, carry: tuple[_Momentum, Array]) -> tuple[_Momentum, Array]:
        old, stiffness = carry
        steps = metric / stiffness
        w = penalty.prox(old.ahead - steps * old.ahead_gradient, steps)
        move = w - old.ahead
        change = hessian.dot(move)
        felt = divide(jnp.sum(move * change), jnp.sum(move**2 / metric))
        gradient = old.ahead_gradient + change
        age = jnp.where(jnp.sum(move * (w - old.w) / metric) < 0, 0, old.age + 1)
        push = age / (age + 3)
        ahead = w + push * (w - old.w), gradient + push * (gradient - old.gradient)
        safe = felt <= stiffness
        state = select(safe, _Momentum(w, gradient, *ahead, age), old)
        if not penalty.is_convex:  # momentum must not carry it into a worse basin
            rise = jnp.sum((w - old.w) * (gradient + old.gradient)) / 2
            worse = (old.age > 0) & (rise + penalty.cost(w) - penalty.cost(old.w) > 0)
            state = select(worse, _Momentum(*old[:2], *old[:2], 0 * age), state)
        return state, jnp.where(safe, stiffness, 1.25 * felt)

    start = _Momentum(w, gradient, w, gradient, jnp.zeros((), w.dtype))
    end, stiffness = lax.fori_loop(0, count, step, (start, stiffness))
    return end.w, end.gradient, stiffness
