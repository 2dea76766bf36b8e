"""The kernel under every linear model: minimize a quadratic plus a penalty, with a certificate."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreg._core.arrays import divide, epsilon, repeat_while
from jaxreg._core.module import Module
from jaxreg._core.status import unfinished
from jaxreg._linear.certificate import Yardstick, certify
from jaxreg._linear.descent import accelerated_descent, coordinate_descent
from jaxreg._linear.hessian import Gram, Hessian
from jaxreg._linear.polish import polish_face, polish_fixed_point
from jaxreg._penalties.composite import Composite

# A factorization costs some forty sweeps, so that many are tried before the first.
_SWEEPS = (2, 2, 3, 4, 6, 9, 14, 3)
_LARGEST_FIXED_POINT = 512


class Quadratic(Module):
    """gradient·d + ½·d·H·d, for d = w − anchor. ``sizes`` describes the loss at the anchor."""

    hessian: Hessian
    anchor: Array
    gradient: Array
    sizes: Yardstick

    def at(self, w: Array) -> tuple[Array, Yardstick]:
        """The gradient at ``w``, and the sizes there."""
        move, sizes, eps = w - self.anchor, self.sizes, epsilon(w)
        gradient = self.gradient + self.hessian.dot(move)
        excess = sizes.excess + jnp.sum(move * (self.gradient + gradient)) / 2
        excess = jnp.where(sizes.order == 2, jnp.maximum(excess, eps * sizes.excess), sizes.excess)
        return gradient, sizes._replace(
            excess=excess,
            slope=jnp.where(sizes.order == 2, jnp.sqrt(2 * excess), sizes.slope),
            rounding=sizes.rounding
            + 2 * eps * sizes.curvature * jnp.sum(sizes.norms * jnp.abs(move)),
        )


class Minimum(NamedTuple):
    w: Array
    residual: Array
    excess: Array
    rounds: Array


class _State(NamedTuple):
    w: Array
    gradient: Array
    moving: Array
    residual: Array
    excess: Array
    stiffness: Array
    rounds: Array


def minimize_quadratic(
    quadratic: Quadratic, penalty: Composite, start: Array, tol: Array, max_rounds: Array | int
) -> Minimum:
    """Alternate first-order passes with Newton steps until the certificate holds.

    The passes are coordinate descent for an elementwise penalty on a stored Hessian, and FISTA
    otherwise. Round 0 only checks the start, so a solution is returned untouched.
    """
    hessian, form = quadratic.hessian, penalty.separable

    def descend(state: _State) -> tuple[Array, Array]:
        w, gradient, done = state.w, state.gradient, state.rounds
        if isinstance(hessian, Gram) and not penalty.blocks:
            sweeps = jnp.array(_SWEEPS, jnp.int32)[jnp.minimum(done, len(_SWEEPS) - 1)]
            w = coordinate_descent(hessian, form, w, gradient, state.moving, sweeps)
            return w, state.stiffness
        count = 4 << jnp.minimum(done, 7 if penalty.blocks else 2)
        return accelerated_descent(hessian, penalty, w, gradient, state.stiffness, count)

    def polish(w: Array, stiffness: Array) -> Array:
        gradient = quadratic.at(w)[0]
        if not penalty.blocks:
            return polish_face(hessian, form, w, gradient, w.size + 8 if is_stored else 2)
        if isinstance(hessian, Gram) and w.size <= _LARGEST_FIXED_POINT:
            return polish_fixed_point(hessian, penalty, w, gradient, stiffness)
        return w

    is_stored = isinstance(hessian, Gram)
    patience = 3 if penalty.blocks else len(_SWEEPS) - 2 if is_stored else 0

    def advance(state: _State) -> _State:
        w, stiffness = lax.cond(state.rounds < 0, lambda s: (s.w, s.stiffness), descend, state)
        w = lax.cond(state.rounds >= patience, polish, lambda w, _: w, w, stiffness)
        gradient, sizes = quadratic.at(w)
        verdict = certify(penalty, w, gradient, sizes)
        moving = (w != 0) | (verdict.violation != 0)
        return _State(
            w, gradient, moving, verdict.residual, sizes.excess, stiffness, state.rounds + 1
        )

    one = jnp.ones((), start.dtype)
    state = _State(start, start, start != 0, one * jnp.inf, one, one, jnp.int32(-1))
    state, _ = repeat_while(
        lambda state: (state.rounds < 0) | unfinished(state.residual, tol),
        advance,
        state,
        max_rounds + 1,
    )
    return Minimum(state.w, state.residual, state.excess, state.rounds)


def extrapolate(penalty: Composite, w: Array, earlier: Array, lams: Array) -> Array:
    """A start for ``lams[2]`` from the solutions ``earlier`` and ``w`` at ``lams[:2]``.

    A lasso's path is linear in λ between its kinks, so this is often the solution itself.
    """
    if not all(block.atom.is_convex for block in penalty.blocks):
        return penalty.project(w)
    guess = w + continuation(lams) * (w - earlier)
    return penalty.project(jnp.where(guess * jnp.sign(w) > 0, guess, 0))


def continuation(lams: Array) -> Array:
    """How far to carry on the last move, as a share of it."""
    return jnp.clip(divide(lams[2] - lams[1], lams[1] - lams[0]), 0, 1)
