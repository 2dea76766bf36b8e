"""Hyperparameters by descent on the held-out loss."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._analysis.search import descend
from jaxreg._analysis.study import require_curvature
from jaxreg._core import checks
from jaxreg._core.arrays import Layout, lead
from jaxreg._core.boundary import Boundary, warn
from jaxreg._core.labels import Names
from jaxreg._core.module import Module, PyTree, as_pytree, static
from jaxreg._core.resources import require_room
from jaxreg._core.result import Summarized
from jaxreg._data.folds import read_folds
from jaxreg._data.frames import encode
from jaxreg._linear.fit import fit
from jaxreg._linear.problem import (
    TOLERANCES,
    check_penalty,
    independent_targets,
    match_columns,
    step_limit,
)
from jaxreg._linear.results import Fit
from jaxreg._newton.lanes import Model, lanes_of
from jaxreg._newton.single import Method, solve_traced
from jaxreg._penalties.names import match
from jaxreg._penalties.penalty import Penalty, as_penalty
from jaxreg._sweep.sweeps import read_concrete

# How far from its start a hyperparameter may go by default, as a factor. A ridge strength goes with
# the square of the columns' unit, and float32 must still hold the product.
_REACH = 1e18


class Tuning(Summarized):
    """The result of `tune`.

    Attributes:
        params: the best hyperparameters found, shaped like the start.
        mean: their mean held-out deviance. It flatters them, so judge ``best`` on other rows.
        best: the `Fit` on all the rows with them.
        residual: the largest |∂ log mean / ∂ log param| that the bounds do not block.
        converged: whether that is within ``tol``. At a kink of a sparse penalty it need not be.
        history: the mean at the start and after each step.
    """

    params: PyTree
    mean: Any
    best: Fit
    residual: Any
    converged: Any
    history: Any

    def _summary(self) -> dict[str, Any]:
        mean = f"{self.mean:.6g}, from {self.history[0]:.6g} in {len(self.history) - 1} steps"
        return {"params": self.params, "mean": mean, "converged": self.converged}


def tune(
    X: Any,
    y: Any = None,
    loss: Any = "squared",
    *,
    penalty: Callable[[Any], Penalty],
    start: PyTree,
    formula: str | None = None,
    folds: Any = 5,
    bounds: tuple[Any, Any] | None = None,
    tol: float = 1e-4,
    max_steps: int = 200,
    groups: Any = None,
    seed: int = 0,
    sample_weight: Any = None,
    offset: Any = None,
    fit_intercept: bool = True,
    standardize: bool = False,
) -> Tuning:
    """Minimize the mean held-out deviance over the hyperparameters of a penalty.

    L-BFGS descends on their logarithms, with gradients through the fits, to a local minimum.
    If the score is flat at ``start``, it first tries ``start`` times each power of ten in bounds.
    Arguments that are not listed here are those of `cross_validate`.

    Args:
        penalty: a function from the hyperparameters to a penalty, which JAX can trace.
        start: any pytree of positive numbers.
        folds: as in `cross_validate`. For one validation set, give ``[(train, validation)]``.
        bounds: (lower, upper), numbers or pytrees like ``start``; by default 10¹⁸ times either way.
        tol, max_steps: of the descent; see `Tuning`.

    >>> tuning = jr.tune(X, y, penalty=lambda lams: jr.l2(lams), start=np.full(10, 1e-3))
    >>> print(tuning.mean < tuning.history[0], tuning.params.shape)
    True (10,)
    """
    if isinstance(penalty, Penalty) or not callable(penalty):
        raise TypeError("penalty must be a function of the hyperparameters: lambda a: a * jr.l1()")
    X, y, fit_intercept = encode(X, y, formula, fit_intercept, sample_weight)
    data = read_concrete("tune", X, y, loss, sample_weight, offset)
    require_curvature("tune", data.loss)
    data.require_row_weights("tune")
    splits, boundary = read_folds(data, folds, groups, seed), data.boundary
    tol, max_steps = checks.number("tol", tol), checks.count("max_steps", max_steps)
    space = _LogSpace.of(start, bounds, boundary.dtype)
    require_room("the folds' weights", 2 * len(splits) * len(data.y), float, "use fewer folds")
    train = np.stack([split.weights(data) for split in splits])
    test = data.weights * np.stack([split.test_repeats for split in splits])

    with boundary.computing():
        first = match_columns(data, as_penalty(penalty(space.params(space.start))))
        check_penalty(data, boundary.cast(first), standardize)
        n_targets = independent_targets(data, first)
        y_by_lane, offset_by_lane = (v.T if n_targets else v[None] for v in (data.y, data.offset))
        held_out = _HeldOut(
            as_pytree(penalty),
            data.coef_names,
            data.outputs,
            Model.of(data, fit_intercept, standardize),
            Method.of(first, step_limit(None, data.loss)),
            y_by_lane,
            offset_by_lane,
            np.arange(n_targets) if n_targets else None,
            train,
            test / test.sum(),
            boundary.tolerance(None, *TOLERANCES),
        )
        held_out = jax.device_put(boundary.cast(held_out))

        def evaluate(logs: np.ndarray) -> tuple[float, np.ndarray]:
            value, slopes = _value_and_gradient(space.params(logs), held_out)
            return float(value), _flatten(slopes) * np.exp(logs)

        visits = descend(evaluate, space.start, space.lower, space.upper, tol, max_steps)

    last = visits[-1]
    if last.residual > tol and len(visits) > max_steps:
        warn(
            f"tune did not converge (residual {last.residual:.1e}, tol {tol:.1e}): raise max_steps."
        )
    params = space.params(last.point)
    options: dict[str, Any] = {"fit_intercept": fit_intercept, "standardize": standardize}
    best = fit(X, y, loss, penalty(params), sample_weight=sample_weight, offset=offset, **options)
    history = np.array([visit.value for visit in visits], boundary.dtype)
    residual = np.asarray(last.residual, boundary.dtype)
    return boundary.export(Tuning(params, history[-1], best, residual, residual <= tol, history))


def _flatten(tree: PyTree) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]).astype(float)


class _LogSpace(NamedTuple):
    """The logarithms of the hyperparameters, as one vector within bounds."""

    layout: Layout
    dtype: Any
    start: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    @classmethod
    def of(cls, start: PyTree, bounds: tuple[Any, Any] | None, dtype: Any) -> "_LogSpace":
        start = jax.tree.map(functools.partial(checks.strengths, "start"), start)
        if not jax.tree.leaves(start):
            raise ValueError("start holds no numbers")

        def spread(bound: PyTree) -> np.ndarray:
            each = jax.tree.broadcast(bound, start)
            return _flatten(jax.tree.map(lambda b, s: np.broadcast_to(b, s.shape), each, start))

        values = _flatten(start)
        lower, upper = (values / _REACH, values * _REACH) if bounds is None else map(spread, bounds)
        checks.require("start", values, values > 0, "> 0", "entry")
        checks.require("bounds", lower, lower > 0, "> 0", "entry")
        checks.require("start", values, (lower <= values) & (values <= upper), "in bounds", "entry")
        return cls(Layout.of(start), dtype, *np.log([values, lower, upper]))

    def params(self, logs: np.ndarray) -> PyTree:
        values: Any = np.exp(logs).astype(self.dtype)
        layout = self.layout
        return layout.unpack(values.reshape(layout.shapes[0]) if layout.is_lone else values)


class _HeldOut(Module):
    """The mean held-out deviance, as a pure function of the hyperparameters."""

    penalty: Callable[[Any], Penalty]
    names: tuple[Names, Names] = static()  # along the axes of the coefficients
    outputs: tuple[int, ...] = static()
    model: Model
    method: Method
    y: Any  # (independent targets or 1, rows, ...), as is the offset
    offset: Any
    targets: Any
    train: Any  # (folds, rows): weights, as in ``test``
    test: Any
    tol: Any

    def __call__(self, params: PyTree) -> Array:
        model, count = self.model, len(self.y)
        shape = model.design.shape[1], *self.outputs
        matched = match(self.penalty(params), self.names, shape)
        penalty = Boundary(self.tol.dtype, on_host=False, traced=True).cast(matched)

        def fold(weights: tuple[Array, Array]) -> Array:
            train = jnp.broadcast_to(weights[0], (count, len(weights[0])))
            lanes = lanes_of(model, penalty, self.y, self.offset, train, self.targets, False)
            cells, _ = solve_traced(model, lanes, self.method, self.tol)
            z = jax.vmap(lambda coef, level: model.design.dot(coef) + level)(*cells[:2])
            test = lead(weights[1], z[0])
            z = jnp.where(test > 0, z + self.offset, 0)  # a training row must not overflow
            return jnp.sum(test * jax.vmap(model.loss._deviances)(self.y, z)) / count

        return jnp.sum(jax.lax.map(fold, (self.train, self.test)))


_value_and_gradient = jax.jit(jax.value_and_grad(lambda params, held_out: held_out(params)))
