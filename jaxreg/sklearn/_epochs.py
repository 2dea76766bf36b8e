"""One epoch of scikit-learn's stochastic updates, which carry their state from call to call."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from jaxreg import losses
from jaxreg._native.library import core

_CHUNK = 2**17  # entries of X in one compiled call, whose shape so depends on the features alone
_STEEPEST = 1e12


def _outside(y: Array, z: Array, epsilon: Array) -> Array:
    beyond: Array = jax.nn.relu(jnp.abs(y - z) - epsilon)
    return beyond


# Functions of y, z and epsilon. A classifier's y is −1 or 1.
REGRESSION_LOSSES: dict[str, Callable[[Any, Any, Any], Array]] = {
    "squared_error": lambda y, z, _: losses.Squared()(y, z),
    "huber": lambda y, z, epsilon: losses.Huber()._replace(delta=epsilon)(y, z),
    "epsilon_insensitive": _outside,
    "squared_epsilon_insensitive": lambda *row: _outside(*row) ** 2,
}
LOSSES: dict[str, Callable[[Any, Any, Any], Array]] = {
    **REGRESSION_LOSSES,
    "hinge": lambda y, z, _: losses.Hinge()(y, z),
    "perceptron": lambda y, z, _: losses.Perceptron()(y, z),
    "squared_hinge": lambda y, z, _: losses.SquaredHinge()(y, z),
    "log_loss": lambda y, z, _: losses.Logistic()((y + 1) / 2, z),
    "modified_huber": lambda y, z, _: jnp.where(
        y * z < -1, -4 * y * z, losses.SquaredHinge()(y, z)
    ),
}


class EpochSettings(NamedTuple):
    """The step of update t is rate / (delay + t)^power."""

    rate: float
    delay: float
    power: float
    l1: float
    l2: float
    epsilon: float
    has_intercept: float
    average_from: float  # the first update in the mean


class EpochState(NamedTuple):
    """Arrays hold the coefficients, then the intercept."""

    w: Any
    mean: Any
    t: Any
    owed: Any  # the L1 shrinkage that each coefficient should have had
    paid: Any  # and, with its sign, what it has had
    objective: Any  # summed over the rows, each before its update


def slope_at(loss: str, y: float, z: float, epsilon: float) -> float:
    if core():
        return float(core().sgd_slope(loss, y, z, epsilon))
    with jax.enable_x64(True):
        return float(jax.grad(LOSSES[loss], 1)(y, z, epsilon))


def by_rows(X: Any) -> Any:
    """X laid out as an epoch reads it. It is copied only if it must be."""
    if not scipy.sparse.issparse(X):
        return np.require(X, requirements=["C", "A"])
    parts = (np.require(part, requirements=["C", "A"]) for part in (X.data, X.indices, X.indptr))
    return scipy.sparse.csr_array(tuple(parts), X.shape)


def run_epoch(
    loss: str, settings: EpochSettings, state: EpochState, data: tuple[Any, ...], order: np.ndarray
) -> EpochState:
    """Update on the rows ``order`` of ``data``, which holds `by_rows` X, y and the weights."""
    return (_run_native if core() else _run_jax)(loss, settings, state, data, order)


def _run_native(
    loss: str, settings: EpochSettings, state: EpochState, data: tuple[Any, ...], order: np.ndarray
) -> EpochState:
    (X, y, weights), arrays = data, np.array([state.w, state.mean, state.paid], float)
    numbers, t, owed = np.array(settings, float).tolist(), float(state.t), float(state.owed)
    epoch = core().SgdEpoch(loss, numbers, arrays, t, owed, y, weights, order)
    if scipy.sparse.issparse(X):
        owed, objective = epoch.on_sparse(X.data, X.indices, X.indptr, X.shape[1])
    else:
        owed, objective = epoch.on_dense(X)
    w, mean, paid = arrays
    return EpochState(w, mean, t + len(order), owed, paid, objective)


def _run_jax(
    loss: str, settings: EpochSettings, state: EpochState, data: tuple[Any, ...], order: np.ndarray
) -> EpochState:
    X, y, weights = data
    size, state = int(np.clip(_CHUNK // X.shape[1], 1, 512)), state._replace(objective=np.zeros(()))
    with jax.enable_x64(True):
        for first in range(0, len(order), size):
            rows, chunk = order[first : first + size], np.zeros((size, X.shape[1] + 3))
            part = X[rows].toarray() if scipy.sparse.issparse(X) else X[rows]
            chunk[: len(rows)] = np.column_stack([part, np.ones(len(rows)), y[rows], weights[rows]])
            state = _update(loss, np.array(settings, float), state, chunk, len(rows))
    return EpochState(*map(np.asarray, state))


@functools.partial(jax.jit, static_argnames="loss")
def _update(loss: str, numbers: Any, state: EpochState, chunk: Array, count: Array) -> EpochState:
    rate, delay, power, l1, l2, epsilon, has_intercept, average_from = numbers
    penalized = jnp.arange(len(state.w)) < len(state.w) - 1

    def step(i: Array, state: EpochState) -> EpochState:
        w, mean, t, owed, paid, objective = state
        x, y, weight = chunk[i, :-2], chunk[i, -2], chunk[i, -1]
        eta = rate / (delay + t) ** power
        value, slope = jax.value_and_grad(LOSSES[loss], 1)(y, x @ w, epsilon)
        objective += value + jnp.sum(penalized * (l1 * jnp.abs(w) + l2 / 2 * w**2))
        move = -eta * weight * jnp.clip(slope, -_STEEPEST, _STEEPEST) * x
        w = jnp.where(penalized, jnp.maximum(1 - eta * l2, 0) * w + move, w + has_intercept * move)
        mean = jnp.where(t > average_from, mean + (w - mean) / (t - average_from + 1), w)
        # Shrinking by what is still owed, rather than by η·l1, keeps zeros through the noise.
        owed += eta * l1
        sign = jnp.sign(w)
        shrunk = jnp.where(penalized, sign * jnp.maximum(sign * w - owed - sign * paid, 0) + 0.0, w)
        return EpochState(shrunk, mean, t + 1, owed, paid + shrunk - w, objective)

    end: EpochState = jax.lax.fori_loop(0, count, step, state)
    return end
