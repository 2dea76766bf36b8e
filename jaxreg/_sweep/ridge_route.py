"""Ridge sweeps: one eigendecomposition per fold serves every λ and every target."""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._core.arrays import divide, epsilon, sqrt
from jaxreg._core.status import Status, status_of
from jaxreg._linear.driver import Cells
from jaxreg._linear.lanes import column_scale
from jaxreg._linear.moments import Mean, Products
from jaxreg._linear.system import HeldOut, System, unless_cancelled
from jaxreg._penalties.penalty import Penalty
from jaxreg._sweep.gram_route import GramRoute, as_block
from jaxreg._sweep.route import Block, NullModel, Route, Task, padded, pieces

_MOST_TARGETS = 512


class _Spectrum(NamedTuple):
    """G·V ≈ V·diag(values) for the Gram matrix G, and bounds on how well that holds."""

    V: Array
    values: Array
    norms: Array  # of the columns of X
    defect: Array  # of each eigenvector beyond rounding, per unit of ``norms``


class RidgeRoute(Route):
    """Targets whose certificate fails, on ill-conditioned data, are handed to ``fallback``."""

    def __init__(self, fallback: Route) -> None:
        super().__init__(fallback.sweep, fallback.n_lams)
        self._fallback = fallback

    def tasks(self) -> list[Task]:
        sweep, n_splits = self.sweep, len(self.sweep.splits)
        # Each share of the targets repeats the decomposition, so only large ones are worth it.
        share = max(-(-len(sweep.targets) // -(-sweep.shares // n_splits)), _MOST_TARGETS)
        return [
            Task(range(s, s + 1), t) for s in range(n_splits) for t in pieces(sweep.targets, share)
        ]

    def null_models(self, penalty: Penalty) -> Iterable[NullModel]:
        return self._fallback.null_models(penalty)

    def solve(self, task: Task, penalty: Penalty, lams: np.ndarray) -> Iterator[Block]:
        sweep, split, boundary = self.sweep, task.splits[0], self.sweep.data.boundary
        system, spectrum = self._decompose(split)
        strengths = boundary.cast(lams * sum(term.strength for term in penalty._terms))
        most = sweep.fitting(3 * len(lams) * len(system.scale), _MOST_TARGETS)
        chunks = pieces(task.targets, most)
        for targets in chunks:
            index = padded(targets, len(chunks[0]))
            solve = functools.partial(_solve, system, spectrum, index, strengths, sweep.tol)
            needs_coef = system.test is None or sweep.splits[split].test is None
            cells, error = solve(needs_coef)
            if not needs_coef and np.isnan(np.asarray(error)).any():
                cells, error = solve(True)
            if np.any(np.asarray(cells.status) == Status.MAX_STEPS):
                yield from self._fallback.solve(task._replace(targets=targets), penalty, lams)
            else:
                sweep.workers.advance(len(lams) * len(targets))
                yield as_block(sweep, split, targets, cells, system.centre, error)

    def _decompose(self, split: int) -> tuple[System, _Spectrum]:
        sweep, data = self.sweep, self.sweep.data
        decomposed: tuple[System, _Spectrum]
        if isinstance(self._fallback, GramRoute):
            decomposed = _from_gram(self._fallback.system(split))
        else:
            Y = (data.y - data.offset).reshape(len(data.y), -1)
            arrays = data.boundary.as_floats((data.X, Y, sweep.splits[split].weights(data)))
            flags = np.bool_(sweep.fit_intercept), np.bool_(sweep.standardize)
            decomposed = _from_rows(*arrays, *flags)
        return decomposed


def _allowance(V: Array) -> float:
    """The relative rounding error of a sound decomposition."""
    return float(8 * epsilon(V) * len(V) ** 0.5)


def _spectrum(V: Array, values: Array, GV: Array, norms: Array) -> _Spectrum:
    defect = jnp.max(divide(jnp.abs(GV - V * values), norms[:, None]), axis=0)
    rounding = _allowance(V) * (norms @ jnp.abs(V))
    return _Spectrum(V, values, norms, jnp.maximum(defect - rounding, 0))


def _significant(values: Array) -> Array:
    return values > _allowance(values) / 2 * values.max()


@jax.jit
def _from_gram(system: System) -> tuple[System, _Spectrum]:
    """The spectrum, and the system with its held-out rows in the basis of eigenvectors."""
    G = system.train.xx
    values, V = jnp.linalg.eigh(G)
    norms = sqrt(jnp.diagonal(G))
    V = jnp.where(_significant(values) & (norms[:, None] > 0), V, 0)
    test = system.test and system.test.in_basis(V / system.scale[:, None])
    return system._replace(test=test), _spectrum(V, jnp.maximum(values, 0), G @ V, norms)


@jax.jit
def _from_rows(
    X: Array, Y: Array, weights: Array, fit_intercept: Array, standardize: Array
) -> tuple[System, _Spectrum]:
    """For a wide X, through the rows' inner products: nothing of size features² is formed."""
    x, y, root = (
        Mean.of(X, weights),
        Mean.of(Y, weights).times(fit_intercept),
        jnp.sqrt(weights)[:, None],
    )
    variance = weights @ x.remove(X) ** 2
    scale, x = column_scale(variance, variance > 0, standardize), x.times(fit_intercept)
    A, B = x.remove(X) * root / scale, y.remove(Y) * root
    values, U = jnp.linalg.eigh(A @ A.T)
    V = A.T @ jnp.where(_significant(values), divide(U, sqrt(values)), 0)
    train = Products(jnp.zeros((0, 0), X.dtype), B.T @ A, jnp.sum(B**2, axis=0))
    system = System(train, None, scale, x.pivot, x.rest / scale, y.pivot + y.rest)
    norms = sqrt(jnp.sum(A**2, axis=0))
    return system, _spectrum(V, jnp.maximum(values, 0), A.T @ (A @ V), norms)


@functools.partial(jax.jit, static_argnames="needs_coef")
def _solve(
    system: System, spectrum: _Spectrum, targets: Array, lams: Array, tol: Array, needs_coef: bool
) -> tuple[Cells, Array | None]:
    system, (V, values, norms, defect) = system.of_targets(targets), spectrum
    (_, yx, yy), eps = system.train, epsilon(V)
    projected = yx @ V
    missed = jnp.max(divide(jnp.abs(yx - projected @ V.T), norms), axis=1)
    missed = jnp.maximum(missed - _allowance(V) * sqrt(yy), 0)

    # In the basis V a solution is projected·gains, so a sum over its entries is one product.
    gains, squares = divide(1, values + lams[:, None]), (projected**2).T
    value = jnp.maximum((yy - gains @ squares) / 2, eps * yy)
    slope = sqrt(jnp.maximum(2 * value - lams[:, None] * (gains**2 @ squares), eps * yy))
    # Entry j of the gradient is at most normsⱼ·bound, which bounds the gap, ‖gradient‖²/2λ.
    bound = (gains * defect) @ jnp.abs(projected).T + missed
    gap = divide(bound**2 * jnp.sum(norms**2), 2 * lams[:, None] * value)
    residual = jnp.maximum(jnp.maximum(divide(bound, slope), gap), eps)
    status = status_of(residual, tol)
    cells = Cells(None, None, value, residual, status, jnp.zeros_like(status))
    if not needs_coef:
        assert system.test is not None
        return cells, _squared_errors(system.test, projected, values, gains)
    unscaled, columns = V / system.scale[:, None], lax.optimization_barrier(projected.T)
    coef = lax.map(lambda gain: unscaled @ (gain[:, None] * columns), gains)
    return cells._replace(
        coef=coef, level=system.level - (gains * (system.rest @ V)) @ columns
    ), None


def _squared_errors(test: HeldOut, projected: Array, values: Array, gains: Array) -> Array:
    """`HeldOut.squared_error` of projected·gains, at the cost of three λ however many there are.

    The gains are gᵢ = 1/(valuesᵢ + λ). So gᵢgⱼ = (gᵢ − gⱼ)/(valuesⱼ − valuesᵢ), or, for values that
    are nearly equal, (gᵢ² + gⱼ²)/2. Either way, the sum over j no longer depends on λ.
    """
    xx, yx, yy = test.products
    apart = values - values[:, None]
    is_near = jnp.abs(apart) <= epsilon(values) ** 0.4 * jnp.maximum(values, values[:, None])
    near, far = jnp.where(is_near, xx, 0), jnp.where(is_near, 0, divide(xx, apart))

    def total(gains: Array, factors: Array) -> Array:
        return gains @ (projected * factors).T

    quadratic, size = total(gains**2, projected @ near), jnp.abs(projected) @ jnp.abs(far)
    error = yy + quadratic + 2 * total(gains, projected @ far.T - yx)
    error += (test.dy - (gains * test.dx) @ projected.T) ** 2
    return unless_cancelled(
        error, yy + jnp.abs(quadratic) + total(gains, jnp.sign(projected) * size)
    )
