"""First-order passes over a penalized quadratic. They find which coefficients are non-zero."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._core.arrays import at, divide, inverse_curvature, put, select
from jaxreg._linear.compressed import Compressed
from jaxreg._linear.hessian import Gram, Hessian, Operator, Rounded
from jaxreg._penalties.composite import Composite
from jaxreg._penalties.separable import Separable

Memory = TypeVar("Memory")

# XLA compiles a loop into one kernel only if the arrays that it reads side by side are small.
# On more sparse columns than this, each coordinate would cost some 700 ns more.
_COLUMNS_AT_ONCE = 2048


def _listed(flags: Array) -> tuple[Array, Array]:
    """The indices of the true flags, padded, and their count. Faster than ``jnp.nonzero``."""

    def visit(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        order, count = state
        return put(order, j, count), count + at(flags, j).astype(jnp.int32)

    start = jnp.zeros(len(flags), jnp.int32), jnp.int32(0)
    listed: tuple[Array, Array] = lax.fori_loop(jnp.int32(0), jnp.int32(len(flags)), visit, start)
    return listed


def sparse_product(gram: Gram, w: Array) -> Array:
    """H·w for a vector ``w``, reading only the rows of its non-zero entries."""
    order, count = _listed(w != 0)

    def add(i: Array, total: Array) -> Array:
        return total + at(w, at(order, i)) * at(gram.matrix, at(order, i))

    product: Array = lax.fori_loop(0, count, add, jnp.zeros_like(w))
    return product


def has_coordinates(hessian: Hessian) -> bool:
    """Whether moving one entry is far cheaper than a product with ``hessian``."""
    if isinstance(hessian, Operator):
        is_plain = hessian.diagonal.ndim == 1 and hessian.penalty is None
        return is_plain and isinstance(hessian.design, Compressed)
    return isinstance(hessian, Gram)


def coordinate_descent(
    hessian: Hessian, form: Separable, w: Array, gradient: Array, moving: Array, sweeps: Array
) -> tuple[Array, Array]:
    """Minimize over each ``moving`` entry in turn, ``sweeps`` times. Returns w and its gradient."""
    steps = inverse_curvature(hessian.diagonal)
    plan = jax.tree.map(jnp.ravel, _Plan(form, steps, moving)), sweeps
    if isinstance(hessian, Operator):
        w, slopes = _on_columns(hessian, *plan, w, gradient)
        return w, gradient + hessian.factors * hessian.design.tdot(hessian.rows.balance(slopes))
    if isinstance(hessian, Rounded):
        return _on_rounded(hessian, *plan, w, gradient)
    assert isinstance(hessian, Gram)
    flat, slope = _on_gram(hessian.matrix, *plan, w.ravel(), gradient.ravel())
    return flat.reshape(w.shape), slope.reshape(w.shape)


class _Plan(NamedTuple):
    form: Separable
    steps: Array
    moving: Array

    def sweep(
        self,
        times: Array | int,
        w: Array,
        memory: Memory,
        slope: Callable[[Memory, Array], Array],
        moved: Callable[[Memory, Array, Array], Memory],
    ) -> tuple[Array, Memory]:
        """``slope`` reads entry j's gradient from ``memory``, which ``moved`` keeps current."""
        order, count = _listed(self.moving)

        def once(_: Array, state: tuple[Array, Memory]) -> tuple[Array, Memory]:
            # Each entry moves once per sweep, so its old value can be read from the sweep's start.
            # That lets XLA update the arrays in place, which is up to three times as fast.
            before = state[0]

            def update(i: Array, state: tuple[Array, Memory]) -> tuple[Array, Memory]:
                (w, memory), j = state, at(order, i)
                entry, step = jax.tree.map(lambda values: at(values, j), (self.form, self.steps))
                w = put(w, entry.prox(at(before, j) - step * slope(memory, j), step), j)
                return w, moved(memory, j, at(w, j) - at(before, j))

            after: tuple[Array, Memory] = lax.fori_loop(0, count, update, state)
            return after

        end: tuple[Array, Memory] = lax.fori_loop(0, times, once, (w, memory))
        return end


def _on_gram(
    matrix: Array, plan: _Plan, sweeps: Array, w: Array, gradient: Array
) -> tuple[Array, Array]:
    return plan.sweep(sweeps, w, gradient, at, lambda slopes, j, by: slopes + by * at(matrix, j))


def _on_rounded(
    gram: Rounded, plan: _Plan, sweeps: Array, w: Array, gradient: Array
) -> tuple[Array, Array]:
    """Only the change in the gradient is rounded, so the error shrinks with the moves."""

    def slope(change: Array, j: Array) -> Array:
        return at(gradient, j) + at(gram.outward, j) * at(change, j)

    def moved(change: Array, j: Array, by: Array) -> Array:
        return change + (by * at(gram.inward, j)).astype(change.dtype) * at(gram.cosines, j)

    w, change = plan.sweep(sweeps, w, jnp.zeros_like(gram.cosines[0]), slope, moved)
    return w, gradient + gram.outward * change


class _Slopes(NamedTuple):
    """The change in the rows' slopes, and its sum, which the intercept takes up."""

    rows: Array
    total: Array


def _on_columns(
    hessian: Operator, plan: _Plan, sweeps: Array, w: Array, gradient: Array
) -> tuple[Array, Array]:
    X, rows, size = hessian.design, hessian.rows, min(len(w), _COLUMNS_AT_ONCE)
    assert isinstance(X, Compressed)
    W, *groups = jax.tree.map(
        lambda values: jnp.pad(values, (0, -len(w) % size)).reshape(-1, size),
        (w, plan, X.starts, X.stops, hessian.factors, hessian.column_sums, gradient),
    )

    def visit(memory: _Slopes, group: tuple[Any, ...]) -> tuple[_Slopes, Array]:
        w, plan, starts, stops, factors, sums, gradient = group
        columns = X._replace(starts=starts, stops=stops)

        def slope(memory: _Slopes, j: Array) -> Array:
            change = columns.column_dot(j, memory.rows) - at(sums, j) * rows.inverse * memory.total
            return at(gradient, j) + at(factors, j) * change

        def moved(memory: _Slopes, j: Array, by: Array) -> _Slopes:
            by *= at(factors, j)
            changed = columns.add_column(j, by, memory.rows, rows.diagonal)
            return _Slopes(changed, memory.total + by * at(sums, j))

        w, memory = plan.sweep(1, w, memory, slope, moved)
        return memory, w

    def once(_: Array, state: tuple[_Slopes, Array]) -> tuple[_Slopes, Array]:
        return lax.scan(visit, state[0], (state[1], *groups))

    start = _Slopes(jnp.zeros_like(rows.diagonal), jnp.zeros((), w.dtype))
    slopes, W = lax.fori_loop(0, sweeps, once, (start, W))
    return W.ravel()[: len(w)], slopes.rows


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
