"""The choice of λ from the folds' scores, on NumPy arrays or on JAX's under any transformation."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg._core.arrays import namespace, sqrt


class Choice(NamedTuple):
    mean: Any
    se: Any
    # An index for each grid axis and then for λ: numbers, or arrays with one for each target.
    best: tuple[Any, ...]
    best_1se: tuple[Any, ...]


def choose(scores: Any, weights: Any, strengths: Any, sign: int = 1) -> Choice:
    """Average the folds, and find the best cell and the simplest within a standard error of it.

    Args:
        scores: (fold, grid axes..., λ[, target]). A mean that is NaN is never preferred.
        weights: (fold[, target]), the held-out weights. A fold of weight 0 is left out.
        strengths: (grid axes..., λ), larger for the more regularized. It also breaks ties.
        sign: what makes the score one to minimize.
    """
    xp = namespace(scores, weights, strengths)
    weights = xp.expand_dims(weights, tuple(range(1, 1 + scores.ndim - weights.ndim)))
    shares, kept = weights / weights.sum(axis=0), xp.where(weights > 0, scores, 0)
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):  # scores may be infinite
        mean = (shares * kept).sum(axis=0)
        se = sqrt((shares * (kept - mean) ** 2).sum(axis=0) / ((weights > 0).sum(axis=0) - 1))
    mean, se = mean.astype(scores.dtype), se.astype(scores.dtype)

    shape, by_point = strengths.shape[:-1], xp.asarray(strengths).reshape(-1, strengths.shape[-1])
    badness = xp.where(xp.isnan(mean), np.inf, sign * mean).reshape(*by_point.shape, -1)
    point, targets = badness.min(axis=1).argmin(axis=0), np.arange(badness.shape[-1])
    curves = badness[point, :, targets]

    def simplest_within(margin: Any) -> Any:
        is_close = curves <= (curves.min(axis=1) + margin)[:, None]
        return xp.where(is_close, by_point[point], -np.inf).argmax(axis=1)

    best = simplest_within(0)
    best_1se = simplest_within(xp.nan_to_num(se.reshape(badness.shape)[point, best, targets]))
    each: Any = slice(None) if mean.ndim > strengths.ndim else 0
    place = tuple(index[each] for index in xp.unravel_index(point, shape)) if shape else ()
    return Choice(mean, se, (*place, best[each]), (*place, best_1se[each]))
