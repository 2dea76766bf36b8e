"""Hyperparameters by descent on the held-out loss."""

import dataclasses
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
from jaxreg._core.arrays import Layout
from jaxreg._core.boundary import Boundary, warn
from jaxreg._core.labels import Columns, Names
from jaxreg._core.module import Module, PyTree, as_pytree, static
from jaxreg._core.resources import Resources, require_room
from jaxreg._core.result import Summarized
from jaxreg._core.workers import Workers
from jaxreg._data.folds import read_folds
from jaxreg._data.frames import encode
from jaxreg._linear.fit import fit
from jaxreg._linear.problem import Settings, make_job, match_columns
from jaxreg._linear.results import Fit
from jaxreg._linear.scores import Score, fold_weights
from jaxreg._newton.traced import Program, solve_program
from jaxreg._penalties.names import match
from jaxreg._penalties.penalty import Penalty, as_penalty
from jaxreg._sweep.sweeps import read_concrete
from jaxreg._sweep.theta import with_held_theta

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
    settings = Settings(
        fit_intercept=fit_intercept, standardize=standardize, resources=Resources.of().for_jax()
    )

    with boundary.computing(), Workers() as workers:
        first = match_columns(data, as_penalty(penalty(space.params(space.start))))
        data = with_held_theta(data, first, dataclasses.replace(settings, resources=Resources.of()))
        job = make_job(data, [first], settings, workers, splits=splits)
        job = dataclasses.replace(job, score=Score("deviance").as_pure(boundary.cast(data.loss)))
        weights = fold_weights(data, splits, by_target=False)
        held_out = _HeldOutMean(
            penalty=as_pytree(penalty),
            names=data.coef_names,
            shape=(data.X.shape[1], *data.outputs),
            program=Program.of(job, by_gram=False),
            shares=weights / weights.sum(),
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
    best = fit(
        X, y, data.loss, penalty(params), sample_weight=sample_weight, offset=offset, **options
    )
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


class _HeldOutMean(Module):
    """The mean held-out deviance, as a pure function of the hyperparameters."""

    penalty: Callable[[PyTree], Penalty]
    names: tuple[Columns | None, Names] = static()  # along the axes of the coefficients
    shape: tuple[int, ...] = static()
    program: Program  # of the folds
    shares: Array  # of the held-out weight

    def __call__(self, params: PyTree) -> Array:
        matched = match(self.penalty(params), self.names, self.shape)
        penalty = Boundary(self.shares.dtype, on_host=False, traced=True).cast(matched)
        found = solve_program(
            self.program._replace(penalty=penalty), jnp.ones_like(self.shares[:1])
        )
        return jnp.mean(self.shares @ found.scores[:, 0])


_value_and_gradient = jax.jit(jax.value_and_grad(lambda params, held_out: held_out(params)))
