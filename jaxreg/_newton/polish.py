"""Newton steps on a penalized quadratic. They finish what ill conditioning makes slow."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._core.arrays import epsilon, inverse_curvature, repeat_while
from jaxreg._newton.hessian import Gram, Hessian
from jaxreg._penalties.composite import Composite
from jaxreg._penalties.separable import Separable


class _FaceState(NamedTuple):
    w: Array
    gradient: Array
    damping: Array
    blocked: Array


def polish_face(hessian: Hessian, form: Separable, w: Array, gradient: Array, cap: int) -> Array:
    """Minimize with the signs, zeros and bounds of ``w`` kept: an active-set method.

    A step that meets a zero or a bound stops there, and the next one has fewer free entries.
    On a singular face the step runs along the null space, until the face is small enough.
    """

    def step(state: _FaceState) -> _FaceState:
        w = state.w
        lower, upper = form.face(w)
        curvature = form.curvature(w)
        free = (lower < upper) & (hessian.diagonal + curvature > 0)
        slope = jnp.where(free, form.violation(w, state.gradient), 0)
        direction = hessian.solve(free, curvature + state.damping * hessian.diagonal, -slope)
        failed = ~jnp.all(jnp.isfinite(direction))
        direction = jnp.where(failed, 0, direction)
        wall = jnp.where(direction > 0, upper, lower)
        reach = jnp.where(direction == 0, jnp.inf, (wall - w) / direction)
        first = jnp.minimum(reach.min(), 1)

        def attempt(length: Array) -> tuple[Array, Array, Array]:
            new = jnp.where(reach <= length, wall, jnp.clip(w + length * direction, lower, upper))
            move = new - w
            change = hessian.dot(move)
            return jnp.sum(move * (slope + (change + curvature * move) / 2)), new, change

        # Longer steps, bent at the walls, can shed many entries at once.
        lengths = jnp.maximum(jnp.stack([first, 4 * first, first**0.5, 0.25, 0.5, 1]), first)
        gains, points, changes = lax.map(attempt, jnp.minimum(lengths, 1))
        best = jnp.argmin(gains)
        better = gains[best] <= 0
        return _FaceState(
            jnp.where(better, points[best], w),
            jnp.where(better, state.gradient + changes[best], state.gradient),
            jnp.where(failed | ~better, 100 * state.damping, state.damping),
            ((failed | ~better) & (state.damping < 1e-3)) | (better & (first < 1)),
        )

    damping = jnp.asarray(4 * epsilon(w), w.dtype)
    start = _FaceState(w, gradient, damping, jnp.array(True))
    return repeat_while(lambda state: state.blocked, step, start, cap)[0].w


def polish_fixed_point(
    gram: Gram, penalty: Composite, w: Array, gradient: Array, stiffness: Array
) -> Array:
    """One semismooth Newton step on w = prox(w − steps·gradient), for any penalty."""
    steps = penalty.metric(inverse_curvature(gram.diagonal)) / stiffness
    unit = jnp.sqrt(steps)  # solving in these units keeps the system well scaled

    def forward(u: Array) -> Array:
        move = unit * u.reshape(w.shape)
        return penalty.prox(w + move - steps * (gradient + gram.dot(move)), steps)

    def miss(u: Array) -> tuple[Array, Array]:
        value = u + ((w - forward(u)) / unit).ravel()
        return value, value

    jacobian, value = jax.jacfwd(miss, has_aux=True)(jnp.zeros(w.size, w.dtype))
    ridge = 16 * epsilon(w) * jnp.eye(w.size, dtype=w.dtype)
    direction = jnp.linalg.solve(jacobian + ridge, -value)
    before = penalty.value(w)

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        length = state[1]
        new = forward(length * direction)
        move = new - w
        gain = jnp.sum(move * (gradient + gram.dot(move) / 2)) + penalty.value(new) - before
        good = gain <= 16 * epsilon(w) * (before + jnp.sum(jnp.abs(gradient * w)))
        return jnp.where(good, new, w), length / 2, good

    start = (w, jnp.ones((), w.dtype), jnp.array(False))
    return repeat_while(lambda state: ~state[2], attempt, start, 30)[0][0]
