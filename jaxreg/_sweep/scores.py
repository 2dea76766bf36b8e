"""Held-out scores."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxreg import losses
from jaxreg._backend import Job, Paths, pieces
from jaxreg._core.arrays import divide, lead, namespace, sqrt
from jaxreg._core.boundary import EXACT
from jaxreg._core.callbacks import by_blocks
from jaxreg._core.checks import is_traced
from jaxreg._core.processes import over_rows
from jaxreg._data.dataset import Dataset
from jaxreg._data.folds import Split
from jaxreg._linear.results import predicted_mean

_MOST_ROWS = 4096  # read at once
_CACHED = 2**16  # predictions scored at once


def _misclassified(loss: losses.Loss, y: Any, z: Any) -> Any:
    xp = namespace(z)
    if isinstance(loss, losses.Multinomial):
        return 1 - xp.take_along_axis(xp.broadcast_to(y, z.shape), z.argmax(-1, keepdims=True), -1)
    return xp.where(z > 0, 1 - y, y)


_OF_ROWS: dict[str, Callable[[losses.Loss, Any, Any], Any]] = {
    "deviance": lambda loss, y, z: loss.deviance(y, z),
    "squared_error": lambda loss, y, z: (y - loss.mean(z)) ** 2,
    "absolute_error": lambda loss, y, z: abs(y - loss.mean(z)),
    "misclassification": _misclassified,
}


def _centred(values: Any, shares: Any) -> Any:
    """(λ, rows, ...) less its mean over the rows. A constant gives exact zeros."""
    xp = namespace(values, shares)
    pivot = lead(shares, values[0]).argmax(axis=0, keepdims=True)
    values = values - xp.take_along_axis(values, pivot[None], axis=1)
    return values - _mean(values, shares)[:, None]


def _mean(values: Any, shares: Any) -> Any:
    """The mean of (λ, rows, ...) over the rows, whose ``shares`` sum to 1."""
    shares = lead(shares, values[0])
    if namespace(values, shares) is np:  # einsum makes no copy
        return np.einsum("i...,li...->l...", shares, values)
    return (shares * values).sum(axis=1)


def _explained(error: Any, y: Any, shares: Any) -> Any:
    """R² from the mean squared error. A constant y gives 1 if it is met exactly, and else 0."""
    variance = _mean(_centred(y[None], shares) ** 2, shares)
    xp = namespace(error, variance)
    return xp.where(variance > 0, 1 - divide(error, variance), (error == 0) + 0 * error)


def _r2(y: Any, predicted: Any, shares: Any) -> Any:
    return _explained(_mean((y - predicted) ** 2, shares), y, shares)


def _correlation(y: Any, predicted: Any, shares: Any) -> Any:
    """Pearson's, and 0 where either side is constant."""
    y, predicted = _centred(y[None], shares), _centred(predicted, shares)
    spreads = [sqrt(_mean(values**2, shares)) for values in (y, predicted)]
    return divide(_mean(y * predicted, shares), spreads[0] * spreads[1])


# Of each column of y as a whole. Higher is better.
_OF_COLUMNS: dict[str, Callable[[Any, Any, Any], Any]] = {"r2": _r2, "correlation": _correlation}


@dataclasses.dataclass(frozen=True)
class Score:
    name: str
    function: Callable[..., Any] | None = None  # the user's

    @property
    def sign(self) -> int:
        """What makes the score one to minimize."""
        return -1 if self.function is None and self.name in ("auc", *_OF_COLUMNS) else 1

    def is_squared_error(self, loss: losses.Loss) -> bool:
        """Whether it follows from the held-out squared error."""
        is_named = self.function is None and self.name in ("deviance", "squared_error", "r2")
        return is_named and type(loss) is losses.Squared

    def of(self, job: Job, paths: Paths) -> np.ndarray:
        """The held-out score of each cell of ``paths``."""
        if paths.squared_error is not None and self.name != "r2":
            return paths.squared_error
        data, test = job.data, job.splits[paths.split].test
        assert test is not None
        used = data.weights[test] > 0
        test, count = test[used], len(paths.cells.residual)
        if not len(test):
            return np.full(paths.cells.residual.shape, np.nan)
        columns = (paths.columns(job),) if job.n_targets else ()
        y, weights = data.y[test, *columns], data.weights[test]
        if paths.squared_error is not None:
            return np.asarray(_explained(paths.squared_error, y, weights / weights.sum()))
        offset, (coef, level) = data.offset[test, *columns], paths.cells[:2]
        parts = []
        most = min(count, _CACHED // y.size + 1) if paths.predictor is not None else count
        for lams in pieces(range(count), job.fitting(6 * y.size, most)):
            part = slice(lams.start, lams.stop)
            if paths.predictor is None:
                z = _product(job, test, paths.centre, coef[part]) + level[part, None]
            else:
                z = paths.predictor[part] if used.all() else paths.predictor[part][:, used]
            parts.append(self.of_rows(data, bool(job.n_targets), y, z + offset, weights))
            job.workers.check()
        return np.concatenate(parts)

    def of_arrays(self, loss: losses.Loss, by_target: bool, y: Any, z: Any, weights: Any) -> Any:
        """`of_rows` for a named score but the AUC. It traces, and skips rows of weight 0."""
        xp, shares = namespace(y, z, weights), weights / weights.sum(axis=0)
        if xp is not np or not weights.all():
            z = xp.where(lead(weights, z[0]) > 0, z, 0)
        if self.name in _OF_COLUMNS:
            scores = _OF_COLUMNS[self.name](y, predicted_mean(loss, z), shares)
            return scores if by_target else scores.reshape(len(z), -1).mean(axis=1)
        means = _mean(_values(self.name, loss, y, z), shares)
        return means if by_target else means.reshape(len(z), -1).sum(axis=1)

    def of_rows(self, data: Dataset, by_target: bool, y: Any, z: Any, weights: Any) -> Any:
        """Scores of shape (λ,), or (λ, targets) ``by_target``, from ``z`` of (λ, rows, ...)."""
        if self.function is None and self.name != "auc":
            with np.errstate(all="ignore"):
                return np.asarray(self.of_arrays(data.loss, by_target, y, z, weights))
        one = (
            functools.partial(_by_user, self.function)
            if self.function
            else functools.partial(_auc, data.loss)
        )
        if is_traced(z):
            each = jax.vmap(one, (1, 1, None)) if by_target else one
            return jax.vmap(lambda z: each(jax.numpy.asarray(y), z, weights))(z)
        z = z.astype(y.dtype, copy=False)
        with jax.enable_x64(True) if y.dtype == np.float64 else contextlib.nullcontext():
            if not by_target:
                return np.array([one(y, each, weights) for each in z], float)
            pairs = (zip(y.T, each.T, strict=True) for each in z)
            return np.array([[one(*pair, weights) for pair in each] for each in pairs], float)


def read_score(score: Any, data: Dataset, folds: list[Split]) -> Score:
    """Check a ``score`` argument against the loss and the folds."""
    if callable(score):
        return Score(getattr(score, "__name__", "score"), score)
    name = "deviance" if score is None else score
    if name not in (known := [*_OF_ROWS, *_OF_COLUMNS, "auc"]):
        raise ValueError(f"score must be a function score(y, z) or one of {known}, not {score!r}")
    if name in ("misclassification", "auc") and data.classes is None:
        raise ValueError(f"score={name!r} needs a classification loss, not {data.loss}")
    for fold in folds if name in _OF_COLUMNS and not is_traced(data.weights) else ():
        if np.count_nonzero(data.weights[fold.test]) == 1:
            raise ValueError(
                f"score={name!r} needs two held-out rows or more, but {fold.name} has one; "
                "use fewer folds"
            )
    for fold in folds if name == "auc" and not is_traced((data.y, data.weights)) else ():
        y = data.y[fold.test][data.weights[fold.test] > 0]
        if len(y) and not np.all((y > 0).any(0) & (y < 1).any(0)):
            raise ValueError(
                f"score='auc' needs every class in the held-out rows, but {fold.name} lacks one; "
                "use fewer folds"
            )
    return Score(name)


def _product(job: Job, rows: np.ndarray, centre: Any, coef: np.ndarray) -> np.ndarray:
    """(X[rows] − centre)·coef, of shape (λ, rows, ...)."""
    X, columns = job.data.X, np.moveaxis(coef, 1, 0)
    used = np.flatnonzero(coef.any(axis=(0, *range(2, coef.ndim))))
    flat, centre = (
        columns[used].reshape(len(used), columns[0].size),
        np.zeros(len(used)) if centre is None else centre[used],
    )

    def dense(X: np.ndarray, rows: np.ndarray) -> np.ndarray:
        z = np.empty((len(rows), flat.shape[1]), coef.dtype)
        for part in pieces(range(len(rows)), job.fitting(3 * X.shape[1], _MOST_ROWS)):
            block = X[rows[part.start : part.stop]][:, used].astype(coef.dtype, copy=False)
            z[part.start : part.stop] = (block - centre) @ flat
        return z

    if job.data.is_dense:
        z: np.ndarray = over_rows(X, rows, dense)
    else:  # in float64, since the two terms may cancel
        wide = flat.astype(np.float64)
        z = (X[rows][:, used] @ wide - centre @ wide).astype(coef.dtype)
    return np.moveaxis(z.reshape(len(rows), *columns.shape[1:]), 0, 1)


def _values(name: str, loss: losses.Loss, y: np.ndarray, z: np.ndarray) -> Any:
    """Each row's score, shaped like ``z``. Only the code of a user's loss runs in JAX."""
    if namespace(y, z) is not np:
        return _OF_ROWS[name](loss, y, z)
    if loss._is_built_in:
        return _OF_ROWS[name](jax.tree.map(np.asarray, loss), y, z)
    if isinstance(loss, losses.Multinomial):
        with EXACT.computing():
            return np.asarray(_compiled(name, loss, np.broadcast_to(y, z.shape), z))
    flat = np.broadcast_to(y, z.shape).ravel(), z.ravel()
    return by_blocks(functools.partial(_compiled, name), loss, *flat).reshape(z.shape)


@functools.partial(jax.jit, static_argnames="name")
def _compiled(name: str, loss: losses.Loss, y: Array, z: Array) -> Any:
    return _OF_ROWS[name](loss, y, z)


def _auc(loss: losses.Loss, y: Any, z: Any, weights: Any) -> Any:
    """The chance that a positive row outranks a negative one; over columns, the mean of that."""
    xp = namespace(z)
    if y.ndim == 2:
        if isinstance(loss, losses.Multinomial):
            z = z - functools.reduce(xp.logaddexp, z.T)[:, None]
        return xp.stack([_auc(loss, *pair, weights) for pair in zip(y.T, z.T, strict=True)]).mean()
    order, positive = xp.argsort(z), weights * y
    below = xp.concatenate([xp.zeros(1), xp.cumsum((weights * (1 - y))[order])])
    beaten = sum(below[xp.searchsorted(z[order], z, side)] for side in ("left", "right"))
    return positive @ beaten / (2 * positive.sum() * below[-1])  # a tie counts half


def _by_user(function: Callable[..., Any], y: Any, z: Any, weights: Any) -> Any:
    xp, is_weighted = namespace(z), is_traced(weights) or np.ptp(weights) > 0
    if is_weighted and "sample_weight" in inspect.signature(function).parameters:
        return xp.reshape(xp.asarray(function(y, z, sample_weight=weights)), ())
    values = xp.asarray(function(y, z))
    if values.shape[:1] == y.shape[:1]:
        return xp.average(values.reshape(len(y), -1).sum(axis=1), weights=weights)
    if values.ndim or is_weighted:
        raise ValueError(
            "score(y, z) must return one value per row, or one number; with sample weights, a "
            "score that returns one number must take a sample_weight argument"
        )
    return values
