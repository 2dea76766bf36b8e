"""Held-out scores."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxreg import losses
from jaxreg._backend import Job, Paths, PureScore, pieces
from jaxreg._core.arrays import divide, lead, namespace, sqrt
from jaxreg._core.checks import is_traced
from jaxreg._core.processes import over_rows
from jaxreg._data.dataset import Dataset
from jaxreg._data.folds import Split
from jaxreg._native.ordinal import best_cuts
from jaxreg._native.survival import concordances, held_out_deviance
from jaxreg.losses._cox import given_survival
from jaxreg.losses._links import log_odds, predicted_mean
from jaxreg.losses._ordinal import above_cuts
from jaxreg.losses._own import on_rows

_MOST_ROWS = 4096  # read at once
_CACHED = 2**16  # predictions scored at once


_OF_ROWS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "deviance": lambda loss, y, z: loss._deviances(y, z),
    "squared_error": lambda loss, y, z: (y - _predicted(loss, z)) ** 2,
    "absolute_error": lambda loss, y, z: abs(y - _predicted(loss, z)),
    "misclassification": lambda loss, y, z: loss._misclassified(y, log_odds(loss, z)),
}


def _predicted(loss: losses.Loss, z: Any) -> Any:
    """What y is compared with. An ordinal y is the place of its level."""
    return loss._expected_place(z) if isinstance(loss, losses.Ordinal) else loss._means(z)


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
    y = _centred(y[None], shares)
    predicted = _centred(predicted, shares)
    spreads = [sqrt(_mean(values**2, shares)) for values in (y, predicted)]
    return divide(_mean(y * predicted, shares), spreads[0] * spreads[1])


# Of each column of y as a whole.
_OF_COLUMNS: dict[str, Callable[[Any, Any, Any], Any]] = {"r2": _r2, "correlation": _correlation}
_RISING = "accuracy", "auc", "concordance", *_OF_COLUMNS


@dataclasses.dataclass(frozen=True)
class Score:
    name: str
    function: Callable[..., Any] | None = None  # the user's

    @property
    def sign(self) -> int:
        """What makes the score one to minimize."""
        return -1 if self.function is None and self.name in _RISING else 1

    def is_squared_error(self, loss: losses.Loss) -> bool:
        """Whether it follows from the held-out squared error."""
        is_named = self.function is None and self.name in ("deviance", "squared_error", "r2")
        return is_named and type(loss) is losses.Squared

    def of(self, job: Job, paths: Paths) -> np.ndarray:
        """The held-out score of each cell of ``paths``."""
        if paths.score is not None:
            return paths.score
        if paths.squared_error is not None and self.name != "r2":
            return paths.squared_error
        data = job.data
        test = job.splits[paths.split].test
        assert test is not None
        used = data.weights[test] > 0
        test = test[used]
        count = len(paths.cells.residual)
        if not len(test):
            return np.full(paths.cells.residual.shape, np.nan)
        if isinstance(data.loss, losses.Cox) and self == Score("deviance"):
            return _cox_deviance(job, paths)
        columns = paths.target_index(job)
        y = data.y[test, *columns]
        weights = data.entry_weights[test]
        weights = weights if weights.ndim == 1 else weights[:, *columns]
        if paths.squared_error is not None:
            return np.asarray(_explained(paths.squared_error, y, weights / weights.sum()))
        if isinstance(data.loss, losses.Ordinal):
            parts = held_out_log_odds(job, paths, test)
            return np.concatenate([self.of_rows(data, False, y, z, weights) for z in parts])
        offset = data.offset[test, *columns]
        coef, level = paths.cells[:2]
        scores = []
        most = min(count, _CACHED // offset.size + 1) if paths.predictor is not None else count
        for lams in pieces(range(count), job.fitting(6 * offset.size, most)):
            part = slice(lams.start, lams.stop)
            if paths.predictor is None:
                z = product(job, test, paths.centre, coef[part]) + level[part, None]
            else:
                z = paths.predictor[part] if used.all() else paths.predictor[part][:, used]
            scores.append(self.of_rows(data, bool(job.n_targets), y, z + offset, weights))
            job.workers.check()
        return np.concatenate(scores)

    def as_pure(self, loss: losses.Loss) -> PureScore | None:
        """For a program's padded rows; None if it needs exactly a fold's."""
        if self.function is not None or self.name == "auc" or loss._couples_rows:
            return None
        return jax.tree_util.Partial(_named(self.name), loss)

    def of_split(self, data: Dataset, by_target: bool, split: Split, z: Any) -> Any:
        """From the predictors of the split's `scored_rows`, (λ, rows, ...), less their offset."""
        z = z + data.offset[split.scored_rows(data)]
        if isinstance(data.loss, losses.Cox) and self == Score("deviance"):
            train = data.weights * split.repeats
            return held_out_deviance(data.loss, data.y, train, data.weights * split.test_repeats, z)
        z = z[:, split.test] if data.loss._couples_rows else z
        return self.of_rows(data, by_target, data.y[split.test], z, data.entry_weights[split.test])

    def of_arrays(self, loss: losses.Loss, by_target: bool, y: Any, z: Any, weights: Any) -> Any:
        """`of_rows` for the scores that are means. It traces, and skips entries of weight 0."""
        xp = namespace(y, z, weights)
        totals = weights.sum(axis=0)
        if xp is not np or not weights.all():
            z = xp.where(lead(weights, z[0]) > 0, z, 0)
        if self.name in _OF_COLUMNS:
            predicted = _predicted(loss, z) if loss._is_built_in else predicted_mean(loss, z)
            scores = _OF_COLUMNS[self.name](y, predicted, divide(weights, totals))
            has_rows = xp.broadcast_to(totals > 0, scores.shape)
            if by_target:
                return xp.where(has_rows, scores, np.nan)
            return scores.mean(axis=tuple(range(1, scores.ndim)), where=has_rows)
        # A sum over targets counts each by the weight that it holds out, as the folds' mean does.
        shares = weights / (totals if by_target else totals.mean())
        if self.name == "accuracy":  # by its errors, so that having none scores exactly 1
            errors = _mean(_values("misclassification", loss, y, z, weights), shares)
            return xp.maximum(1 - (errors if by_target else errors.reshape(len(z), -1).mean(1)), 0)
        means = _mean(_values(self.name, loss, y, z, weights), shares)
        return means if by_target else means.reshape(len(z), -1).sum(axis=1)

    def of_rows(self, data: Dataset, by_target: bool, y: Any, z: Any, weights: Any) -> Any:
        """Scores of shape (λ,), or (λ, targets) ``by_target``, from ``z`` of (λ, rows, ...).

        ``weights`` has the shape (rows,), or that of ``y``.
        """
        if self == Score("concordance"):
            return concordances(y, weights, z)
        if self.function is None and self.name != "auc":
            with np.errstate(all="ignore"):
                return self.of_arrays(data.loss, by_target, y, z, weights)
        one = (
            functools.partial(_by_user, self.function)
            if self.function
            else functools.partial(_auc, data.loss)
        )
        of_lam = functools.partial(_by_column, one) if by_target else one
        z = z if self.function else log_odds(data.loss, z)
        if is_traced(z):
            return jax.vmap(lambda z: of_lam(y, z, weights))(z)
        z = z.astype(y.dtype, copy=False)
        with jax.enable_x64(True) if y.dtype == np.float64 else contextlib.nullcontext():
            return np.array([of_lam(y, each, weights) for each in z], float)


@functools.cache  # a program is cached by the identity of its function
def _named(name: str) -> Callable[[losses.Loss, Array, Array, Array], Array]:
    return lambda loss, y, z, weights: Score(name).of_arrays(loss, False, y, z[None], weights)[0]


def fold_weights(data: Dataset, folds: list[Split], by_target: bool) -> Any:
    """The weight that each fold holds out: (folds,), or (folds, targets) where that differs."""
    weights = data.entry_weights if by_target else data.weights
    return namespace(weights).stack([weights[fold.test].sum(axis=0) for fold in folds])


def read_score(score: Any, data: Dataset, folds: list[Split]) -> Score:
    """Check a ``score`` argument against the loss and the folds."""
    if callable(score):
        function = given_survival(score) if isinstance(data.loss, losses.Cox) else score
        return Score(getattr(score, "__name__", "score"), function)
    name = "deviance" if score is None else score
    loss = data.loss
    is_cox = isinstance(loss, losses.Cox)
    known = ["deviance", "concordance"] if is_cox else [*_OF_ROWS, *_OF_COLUMNS, "accuracy", "auc"]
    if name not in known:
        raise ValueError(
            f"score must be a function score(y, z) or one of {known}, not {score!r}, for {loss}"
        )
    if name in ("misclassification", "accuracy", "auc") and data.classes is None:
        raise ValueError(f"score={name!r} needs a classification loss, not {loss}")
    if loss.outputs is not None and name != "deviance":
        shape = predicted_mean(loss, data.offset[:1]).shape[1:]
        if shape != data.y.shape[1:]:
            raise ValueError(
                f"score={name!r} compares y with {type(loss).__name__}.mean(z), which must then "
                f"have the shape of a row of y, {data.y.shape[1:]}, not {shape}"
            )
    is_known = not is_traced((data.y, data.weights))
    for fold in folds if is_known and name in _RISING else ():
        if lack := _lack(name, data, fold.test):
            raise ValueError(
                f"score={name!r} needs {lack[0]}, but {fold.name} {lack[1]}; use fewer folds"
            )
    return Score(name)


def _lack(name: str, data: Dataset, test: Any) -> tuple[str, str] | None:
    """What a score needs of the held-out rows, and how these fall short; None if they do not."""
    weights = data.entry_weights[test]
    counts = np.count_nonzero(weights, axis=0)
    if name in _OF_COLUMNS and np.any(counts == 1):
        return "two held-out rows or more", "has one"
    if name == "auc":
        y = data.y[test]
        if isinstance(data.loss, losses.Ordinal):
            y = y[:, None] > np.arange(data.y.max())
        has_both = [(lead(weights > 0, y) & side).any(axis=0) for side in (y > 0, y < 1)]
        if not np.all(np.logical_and(*has_both) | (counts == 0)):
            return "every class in the held-out rows", "lacks one"
    is_ranked = name == "concordance" and counts
    if is_ranked and np.isnan(concordances(data.y[test], weights, np.zeros((1, len(test))))[0]):
        return "a held-out event that another held-out row outlives", "has none"
    return None


def _cox_deviance(job: Job, paths: Paths) -> np.ndarray:
    split = job.splits[paths.split]
    coef = paths.cells.coef
    parts = []
    for lams in pieces(range(len(coef)), job.fitting(3 * len(job.data.y), len(coef))):
        z = product(job, split.scored_rows(job.data), paths.centre, coef[lams.start : lams.stop])
        parts.append(Score("deviance").of_split(job.data, False, split, z))
    return np.concatenate(parts)


def scored_shape(data: Dataset) -> tuple[int, ...]:
    """The shape of the z that scores get, on all the rows. An ordinal loss has one for each cut."""
    cuts = (len(data.classes or ()) - 1,) if isinstance(data.loss, losses.Ordinal) else ()
    return *data.offset.shape, *cuts


def held_out_log_odds(job: Job, paths: Paths, test: np.ndarray) -> Iterator[np.ndarray]:
    """(some λ, rows, cuts): of an ordinal fold's held-out rows, under that fold's own cuts."""
    data = job.data
    coef = paths.cells.coef
    weights = job.splits[paths.split].weights(data)
    entries = 3 * len(data.y) + 8 * len(test) * scored_shape(data)[1]
    for lams in pieces(range(len(coef)), job.fitting(entries, len(coef))):
        z = product(job, np.arange(len(data.y)), None, coef[lams.start : lams.stop]) + data.offset
        yield above_cuts(z[:, test], best_cuts(data.y, weights, z))
        job.workers.check()


def product(job: Job, rows: np.ndarray, centre: Any, coef: np.ndarray) -> np.ndarray:
    """(X[rows] − centre)·coef, of shape (λ, rows, ...)."""
    X = job.data.X
    columns = np.moveaxis(coef, 1, 0)
    used = np.flatnonzero(coef.any(axis=(0, *range(2, coef.ndim))))
    flat = columns[used].reshape(len(used), columns[0].size)
    centre = np.zeros(len(used)) if centre is None else centre[used]

    def dense(X: np.ndarray, rows: np.ndarray) -> np.ndarray:
        z = np.empty((len(rows), flat.shape[1]), coef.dtype)
        for part in pieces(range(len(rows)), job.fitting(3 * X.shape[1], _MOST_ROWS)):
            own = rows[part.start : part.stop]
            block = X[np.ix_(own, used)] if 4 * len(used) < X.shape[1] else X[own][:, used]
            block = block.astype(coef.dtype, copy=False)
            z[part.start : part.stop] = (block - centre) @ flat
        return z

    def sparse(X: Any, rows: np.ndarray) -> Any:
        wide = flat.astype(np.float64)  # since the two terms may cancel
        return (X[rows][:, used] @ wide - centre @ wide).astype(coef.dtype)

    z: np.ndarray = over_rows(X, rows, dense if job.data.is_dense else sparse)
    return np.moveaxis(z.reshape(len(rows), *columns.shape[1:]), 0, 1)


def _values(name: str, loss: losses.Loss, y: Any, z: Any, weights: Any) -> Any:
    """Each row's score, with the axes (λ, rows, ...). Only a user's own code needs JAX."""
    is_on_host = namespace(y, z, weights) is np
    if loss._is_built_in:
        return _OF_ROWS[name](jax.tree.map(np.asarray, loss) if is_on_host else loss, y, z)
    y = namespace(y).broadcast_to(y, (len(z), *y.shape))
    if is_on_host:
        shape = z.shape[:2] if loss._is_joint else z.shape
        flat = (v.reshape(-1, *v.shape[len(shape) :]).T for v in (y, z))
        values = on_rows(functools.partial(_compiled, name), loss, *flat).reshape(shape)
    else:
        values = _OF_ROWS[name](loss, y, z)
    return namespace(values).where(lead(weights, values[0]) > 0, values, 0)


@functools.partial(jax.jit, static_argnames="name")
def _compiled(name: str, loss: losses.Loss, y: Array, z: Array) -> Any:
    return _OF_ROWS[name](loss, y.T, z.T).reshape(z.shape[-1], -1).sum(axis=1)


def _by_column(score: Callable[..., Any], y: Any, z: Any, weights: Any) -> Any:
    """Each column's score; on the host, of its rows of positive weight, and NaN if it has none."""
    if is_traced(z):
        return jax.vmap(score, (1, 1, 1 if weights.ndim == 2 else None))(y, z, weights)
    columns = zip(y.T, z.T, np.broadcast_to(lead(weights, y), y.shape).T, strict=True)
    return np.array(
        [score(y[v > 0], z[v > 0], v[v > 0]) if v.any() else np.nan for y, z, v in columns]
    )


def _auc(loss: Any, y: Any, z: Any, weights: Any) -> Any:
    """The chance that a positive row outranks a negative one; over columns, the mean of that."""
    xp = namespace(z)
    if y.ndim < z.ndim:  # an ordinal y, which is above each cut or not
        y = y[:, None] > np.arange(z.shape[1])
    if y.ndim == 2:
        return xp.nanmean(_by_column(functools.partial(_auc, loss), y, loss._ranking(z), weights))
    order = xp.argsort(z)
    positive = weights * y
    below = xp.concatenate([xp.zeros(1), xp.cumsum(xp.asarray(weights * (1 - y))[order])])
    beaten = sum(below[xp.searchsorted(z[order], z, side)] for side in ("left", "right"))
    return positive @ beaten / (2 * positive.sum() * below[-1])  # a tie counts half


def _by_user(function: Callable[..., Any], y: Any, z: Any, weights: Any) -> Any:
    xp = namespace(z)
    is_weighted = is_traced(weights) or np.ptp(weights) > 0
    if is_weighted and "sample_weight" in inspect.signature(function).parameters:
        return xp.reshape(xp.asarray(function(y, z, sample_weight=weights)), ())
    values = xp.asarray(function(y, z))
    if values.shape[: weights.ndim] == weights.shape:
        shares = lead(weights, values) / weights.sum(axis=0).mean()
        return xp.sum(shares * xp.where(shares > 0, values, 0))
    if is_traced(weights) and not values.ndim:  # whether they are equal is not known yet
        return xp.where(xp.ptp(weights) > 0, np.nan, values)
    if values.ndim or is_weighted:
        each = "row" if weights.ndim == 1 else "row and target"
        raise ValueError(
            f"score(y, z) must return one value per {each}, or one number; with sample weights, a "
            "score that returns one number must take a sample_weight argument"
        )
    return values
