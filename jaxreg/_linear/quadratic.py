"""The kernel under every linear model: minimize a quadratic plus a penalty, with a certificate."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreg._core.arrays import apply_if, divide, epsilon, repeat_while, totals
from jaxreg._core.module import Module
from jaxreg._core.status import unfinished
from jaxreg._linear.certificate import Yardstick, certify
from jaxreg._linear.descent import (
    accelerated_descent,
    coordinate_descent,
    has_coordinates,
    sparse_product,
)
from jaxreg._linear.hessian import Gram, Hessian, Rounded
from jaxreg._linear.polish import polish_face, polish_fixed_point
from jaxreg._penalties.composite import Composite

_SWEEPS = (4, 4, 6, 9, 14, 20, 30, 45, 70)  # of coordinate descent, in the rounds before a polish
_POLISH_COST = 60  # in full sweeps; a polish is due once descent has spent as much
_LARGEST_FIXED_POINT = 512


class Quadratic(Module):
    """gradient·d + ½·d·H·d, for d = w − anchor. ``sizes`` describes the loss at the anchor."""

    hessian: Hessian
    anchor: Array
    gradient: Array
    sizes: Yardstick

    def gradient_at(self, w: Array) -> Array:
        return self.gradient + self.hessian.dot(w - self.anchor)

    def sizes_at(self, w: Array, gradient: Array) -> Yardstick:
        move, sizes, eps = w - self.anchor, self.sizes, epsilon(w)
        change, reach = totals(move * (self.gradient + gradient) / 2, sizes.norms * jnp.abs(move))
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


class _State(NamedTuple):
    w: Array
    gradient: Array
    residual: Array
    excess: Array
    stiffness: Array
    spent: Array  # on descent, as a share of what a polish costs
    rounds: Array


def minimize_quadratic(
    quadratic: Quadratic,
    penalty: Composite,
    w: Array,
    gradient: Array,
    tol: Array,
    max_rounds: Array | int,
    by_products: bool,
) -> tuple[Minimum, Array]:
    """From ``w``, alternate first-order passes with Newton steps until the certificate holds.

    The passes are coordinate descent for an elementwise penalty on a stored or sparse Hessian.
    Otherwise, or ``by_products``, they are FISTA, which ``vmap`` turns into matrix products.
    Returns the minimum, and the quadratic's gradient there.
    """
    hessian, form = quadratic.hessian, penalty.separable
    is_stored = isinstance(hessian, Gram)

    def descend(state: _State) -> _State:
        w, gradient, done = state.w, state.gradient, state.rounds
        if has_coordinates(hessian) and not (penalty.blocks or by_products):
            noise = quadratic.sizes.rounding * quadratic.sizes.norms
            moving = (w != 0) | (jnp.abs(form.violation(w, gradient)) > noise)
            sweeps = jnp.array(_SWEEPS, jnp.int32)[jnp.where(state.spent < 1, done, 0)]
            w, gradient = coordinate_descent(hessian, form, w, gradient, moving, sweeps)
            if isinstance(hessian, Rounded):  # the certificate needs the exact gradient
                gradient = quadratic.gradient + sparse_product(hessian, w - quadratic.anchor)
            spent = state.spent + (sweeps * moving.sum()).astype(w.dtype) / (_POLISH_COST * w.size)
            return state._replace(w=w, gradient=gradient, spent=spent + (done + 1 >= len(_SWEEPS)))
        count = 4 << jnp.minimum(done, 7 if penalty.blocks else 2)
        w, gradient, stiffness = accelerated_descent(
            hessian, penalty, w, gradient, state.stiffness, count
        )
        spent = state.spent + (0.25 if penalty.blocks else 1)
        return state._replace(w=w, gradient=gradient, stiffness=stiffness, spent=spent)

    def polish(w: Array, gradient: Array, stiffness: Array) -> tuple[Array, Array]:
        if not penalty.blocks:
            w = polish_face(hessian, form, w, gradient, w.size + 8 if is_stored else 2)
        elif isinstance(hessian, Gram) and w.size <= _LARGEST_FIXED_POINT:
            w = polish_fixed_point(hessian, penalty, w, quadratic.gradient_at(w), stiffness)
        return w, quadratic.gradient_at(w)

    def advance(state: _State) -> _State:
        state = descend(state)
        w, gradient = apply_if(
            state.spent >= 1, lambda at: polish(*at, state.stiffness), (state.w, state.gradient)
        )
        sizes = quadratic.sizes_at(w, gradient)
        residual = certify(penalty, w, gradient, sizes).residual
        return _State(
            w, gradient, residual, sizes.excess, state.stiffness, state.spent, state.rounds + 1
        )

    one = jnp.ones((), w.dtype)
    start = _State(w, gradient, one * jnp.inf, one, one, 0 * one, jnp.int32(0))
    end, _ = repeat_while(lambda state: unfinished(state.residual, tol), advance, start, max_rounds)
    return Minimum(end.w, end.residual, end.excess, end.rounds), end.gradient


def extrapolate(penalty: Composite, w: Array, earlier: Array, lams: Array) -> Array:
    """A start for ``lams[2]`` from the solutions ``earlier`` and ``w`` at ``lams[:2]``.

    A lasso's path is linear in λ between its kinks, so this is often the solution itself.
    """
    return admissible(penalty, w, w + continuation(lams) * (w - earlier))


def admissible(penalty: Composite, w: Array, guess: Array) -> Array:
    """``guess``, kept feasible and to the signs of ``w``. A nonconvex path stays in w's basin."""
    return penalty.project(jnp.where(guess * jnp.sign(w) > 0, guess, 0) if penalty.is_convex else w)


def continuation(lams: Array) -> Array:
    """How far to carry on the last move, as a share of it."""
    return jnp.clip(divide(lams[2] - lams[1], lams[1] - lams[0]), 0, 1)
