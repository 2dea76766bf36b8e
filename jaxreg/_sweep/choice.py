"""The choice of λ from the folds' scores, on NumPy arrays or on JAX's under any transformation."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg._core.arrays import namespace, sqrt

_ROUNDING = 1e-4  # in float32, of degrees of freedom that should be 0


class Choice(NamedTuple):
    mean: Any
    se: Any
    # An index for each grid axis and then for λ: numbers, or arrays with one for each target.
    best: tuple[Any, ...]
    best_1se: tuple[Any, ...]


def fold_mean(values: Any, weights: Any) -> Any:
    """The weighted mean over the first axis. A fold of weight 0 is left out, whatever it holds."""
    xp = namespace(values, weights)
    weights = xp.expand_dims(weights, tuple(range(1, 1 + values.ndim - weights.ndim)))
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):  # scores may be infinite
        return (weights / weights.sum(axis=0) * xp.where(weights > 0, values, 0)).sum(axis=0)


def choose(scores: Any, weights: Any, overlap: Any, strengths: Any, sign: int = 1) -> Choice:
    """Average the folds, and find the best cell and the simplest within a standard error of it.

    Args:
        scores: (fold, grid axes..., λ[, target]). A mean that is NaN is never preferred.
        weights: (fold[, target]), the held-out weights. A fold of weight 0 is left out.
        overlap: how many folds hold out each row. K folds that are repeated count as K.
        strengths: (grid axes..., λ), larger for the more regularized. It also breaks ties.
        sign: what makes the score one to minimize.
    """
    xp = namespace(scores, weights, strengths)
    mean = fold_mean(scores, weights)
    freedom = (weights > 0).sum(axis=0) / overlap - 1
    freedom = xp.where(freedom > _ROUNDING, freedom, np.nan)  # else they all hold out the same
    with np.errstate(invalid="ignore", over="ignore"):
        deviations = xp.where(xp.isnan(scores) & ~xp.isnan(mean), 0, scores - mean)
        se = sqrt(fold_mean(deviations**2, weights) / freedom)
    mean = mean.astype(scores.dtype)
    se = se.astype(scores.dtype)

    shape = strengths.shape[:-1]
    by_point = xp.asarray(strengths).reshape(-1, strengths.shape[-1])
    badness = xp.where(xp.isnan(mean), np.inf, sign * mean).reshape(*by_point.shape, -1)
    point = badness.min(axis=1).argmin(axis=0)
    targets = np.arange(badness.shape[-1])
    curves = badness[point, :, targets]

    def simplest_within(margin: Any) -> Any:
        is_close = curves <= (curves.min(axis=1) + margin)[:, None]
        return xp.where(is_close, by_point[point], -np.inf).argmax(axis=1)

    best = simplest_within(0)
    best_1se = simplest_within(xp.nan_to_num(se.reshape(badness.shape)[point, best, targets]))
    each: Any = slice(None) if mean.ndim > strengths.ndim else 0
    place = tuple(index[each] for index in xp.unravel_index(point, shape)) if shape else ()
    return Choice(mean, se, (*place, best[each]), (*place, best_1se[each]))
