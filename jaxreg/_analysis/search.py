"""The space of hyperparameters, and descent there on a costly function that may have kinks."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.optimize

from jaxreg._core import checks
from jaxreg._core.arrays import Layout
from jaxreg._core.module import PyTree

_MOST_DECADES = 18  # a bound may be infinite
# How far from its start a hyperparameter may go by default, as a factor. A ridge strength goes with
# the square of the columns' unit, and float32 must still hold the product.
_REACH = 1e18


def flatten(tree: PyTree) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]).astype(float)


class LogSpace(NamedTuple):
    """The logarithms of the hyperparameters, as one vector within bounds."""

    layout: Layout
    dtype: Any
    start: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    @classmethod
    def of(cls, start: PyTree, bounds: tuple[Any, Any] | None, dtype: Any) -> "LogSpace":
        start = jax.tree.map(functools.partial(checks.strengths, "start"), start)
        if not jax.tree.leaves(start):
            raise ValueError("start holds no numbers")

        def spread(bound: PyTree) -> np.ndarray:
            each = jax.tree.broadcast(bound, start)
            return flatten(jax.tree.map(lambda b, s: np.broadcast_to(b, s.shape), each, start))

        values = flatten(start)
        lower, upper = (values / _REACH, values * _REACH) if bounds is None else map(spread, bounds)
        checks.require("start", values, values > 0, "> 0", "entry")
        checks.require("bounds", lower, lower > 0, "> 0", "entry")
        checks.require("start", values, (lower <= values) & (values <= upper), "in bounds", "entry")
        return cls(Layout.of(start), dtype, *np.log([values, lower, upper]))

    def params(self, logs: np.ndarray) -> PyTree:
        values: Any = np.exp(logs).astype(self.dtype)
        layout = self.layout
        return layout.unpack(values.reshape(layout.shapes[0]) if layout.is_lone else values)


class Visit(NamedTuple):
    point: np.ndarray
    value: float
    residual: float  # the largest slope that the bounds do not block, relative to the value


def descend(
    evaluate: Callable[[np.ndarray], tuple[float, np.ndarray]],
    start: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    tol: float,
    max_steps: int,
) -> list[Visit]:
    """The start and the steps of L-BFGS-B, until the residual is within ``tol`` or none helps.

    Points are logarithms. A flat start may be a plateau, so its multiples are tried first.
    """
    known: dict[bytes, tuple[float, np.ndarray]] = {}

    def remembered(point: np.ndarray) -> tuple[float, np.ndarray]:
        if (key := point.tobytes()) not in known:
            known[key] = evaluate(point)
        return known[key]

    def visit(point: np.ndarray) -> Visit:
        value, slopes = remembered(point)
        blocked = np.where(slopes > 0, point <= lower, point >= upper)
        steepest = np.abs(np.where(blocked, 0, slopes)).max()
        return Visit(point.copy(), value, steepest / (abs(value) or 1))

    visits = [visit(start)]
    if not np.isfinite(visits[0].value + visits[0].residual):
        raise ValueError("at start, a fit or its derivative failed; penalize more there")
    if visits[0].residual <= tol:
        others = [visit(point) for point in _decades(start, lower, upper)]
        sound = [each for each in others if np.isfinite(each.value + each.residual)]
        best = min(visits + sound, key=lambda each: each.value)
        if best.value < visits[0].value - tol * abs(visits[0].value):
            visits.append(best)
    if visits[-1].residual <= tol or len(visits) > max_steps:
        return visits
    start = visits[-1].point
    # In this unit the first step has about length 1, however flat the function is there.
    unit = np.linalg.norm(remembered(start)[1])

    def scaled(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, slopes = remembered(point)
        if np.isfinite(value + slopes.sum()):
            return value / unit, slopes / unit
        return visits[0].value / unit + 1, 0 * point  # worse than the start, so the search retreats

    def record(point: np.ndarray) -> None:
        if (new := visit(point)).value <= visits[-1].value and np.isfinite(new.residual):
            visits.append(new)
        if visits[-1].residual <= tol:
            raise StopIteration

    bounds, options = (
        scipy.optimize.Bounds(lower, upper),
        {"maxiter": max_steps + 1 - len(visits), "gtol": 0, "ftol": 0},
    )
    scipy.optimize.minimize(
        scaled, start, jac=True, method="L-BFGS-B", bounds=bounds, callback=record, options=options
    )
    return visits


def _decades(start: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """``start`` plus each multiple of log 10, until every entry is at its bound."""
    ends = np.array([np.min(lower - start), np.max(upper - start)]) / np.log(10)
    least, most = np.clip(ends, -_MOST_DECADES, _MOST_DECADES)
    shifts = np.log(10) * np.arange(np.floor(least), np.ceil(most) + 1)
    return np.asarray(np.clip(start + shifts[:, None], lower, upper))
