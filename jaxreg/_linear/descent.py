"""First-order passes over a penalized quadratic. They find which coefficients are non-zero."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._core.arrays import divide, inverse_curvature, select
from jaxreg._linear.hessian import Gram, Hessian
from jaxreg._penalties.composite import Composite
from jaxreg._penalties.separable import Separable


def _at(array: Array, index: Array) -> Array:
    row: Array = lax.dynamic_index_in_dim(array, index, 0, False, allow_negative_indices=False)
    return row


def _put(array: Array, value: Array, index: Array) -> Array:
    array = lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)
    return array


def _listed(flags: Array) -> tuple[Array, Array]:
    """The indices of the true flags, padded, and their count. Faster than ``jnp.nonzero``."""

    def visit(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        order, count = state
        return _put(order, j, count), count + _at(flags, j).astype(jnp.int32)

    start = jnp.zeros(len(flags), jnp.int32), jnp.int32(0)
    listed: tuple[Array, Array] = lax.fori_loop(jnp.int32(0), jnp.int32(len(flags)), visit, start)
    return listed


def sparse_product(gram: Gram, w: Array) -> Array:
    """H·w for a vector ``w``, reading only the rows of its non-zero entries."""
    order, count = _listed(w != 0)

    def add(i: Array, total: Array) -> Array:
        return total + _at(w, _at(order, i)) * _at(gram.matrix, _at(order, i))

    product: Array = lax.fori_loop(0, count, add, jnp.zeros_like(w))
    return product


def coordinate_descent(
    gram: Gram, form: Separable, w: Array, gradient: Array, moving: Array, sweeps: Array
) -> tuple[Array, Array, Array]:
    """Minimize over each ``moving`` entry in turn, ``sweeps`` times.

    Returns w, its gradient, and the number of visits to entries.
    """
    form = jax.tree.map(jnp.ravel, form)
    steps = inverse_curvature(gram.diagonal).ravel()
    order, count = _listed(moving.ravel())

    def sweep(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        # Each entry moves once per sweep, so its old value can be read from the sweep's start.
        # That lets XLA update both arrays in place, which is up to three times as fast.
        before = state[0]

        def update(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            (w, gradient), j = state, _at(order, i)
            entry, step = jax.tree.map(lambda values: _at(values, j), (form, steps))
            w = _put(w, entry.prox(_at(before, j) - step * _at(gradient, j), step), j)
            return w, gradient + (_at(w, j) - _at(before, j)) * _at(gram.matrix, j)

        after: tuple[Array, Array] = lax.fori_loop(0, count, update, state)
        return after

    flat, slope = lax.fori_loop(0, sweeps, sweep, (w.ravel(), gradient.ravel()))
    return flat.reshape(w.shape), slope.reshape(w.shape), sweeps * count


class _Momentum(NamedTuple):
    w: Array
    gradient: Array
    ahead: Array
    ahead_gradient: Array
    age: Array


def accelerated_descent(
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
