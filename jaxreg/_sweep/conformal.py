"""Intervals for new rows, as wide as the held-out errors of a cross-validation were."""

import numpy as np

from jaxreg import losses
from jaxreg._core.arrays import lead
from jaxreg.losses._regression import LogLink

_SLACK = 1e-9  # by which a sum of weights may miss the share that it should equal


def require_amounts(loss: losses.Loss) -> None:
    if loss._is_classifier or loss._is_joint or loss._couples_rows:
        raise ValueError(f"a conformal interval needs a loss that predicts y itself, not {loss}")


def conformal_interval(
    loss: losses.Loss,
    predicted: np.ndarray,
    held_out: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    level: float,
) -> tuple[np.ndarray, np.ndarray]:
    """``predicted`` ± q·sd, for the ⌈(n + 1)·level⌉-th least q of the n errors |y − held_out|/sd.

    sd is the loss's standard deviation at a prediction. Arrays are (rows,) or (rows, targets).
    """
    errors = abs(y - held_out) / _spread(loss, held_out)
    weights = np.broadcast_to(lead(weights, errors), errors.shape)
    columns = (np.reshape(each, (len(each), -1)).T for each in (errors, weights))
    quantiles = [_quantile(own, shares, level) for own, shares in zip(*columns, strict=True)]
    margin = np.reshape(quantiles, errors.shape[1:]) * _spread(loss, predicted)
    least = 0 if isinstance(loss, LogLink) else -np.inf
    return np.maximum(predicted - margin, least), predicted + margin


def _spread(loss: losses.Loss, mean: np.ndarray) -> np.ndarray:
    """The standard deviation of y, up to a factor."""
    match loss:
        case losses.Poisson():
            return np.asarray(np.sqrt(mean))
        case losses.NegativeBinomial():
            return np.asarray(np.sqrt(mean + mean**2 / np.asarray(loss.theta)))
        case losses.Tweedie():
            return np.asarray(mean ** (float(loss.power) / 2))
        case losses.Gamma():
            return mean
    return np.ones_like(mean)


def _quantile(errors: np.ndarray, weights: np.ndarray, level: float) -> float:
    """The new row has the typical weight, and counts as the largest error."""
    is_known = ~np.isnan(errors) & (weights > 0)
    errors = errors[is_known]
    weights = weights[is_known]
    count = weights.sum() ** 2 / np.square(weights).sum()
    share = level * (count + 1) / count - _SLACK
    if not share <= 1:
        raise ValueError(
            f"{count:.0f} held-out rows support a level of at most {count / (count + 1):.3g}, "
            f"not {level}"
        )
    return float(np.quantile(errors, share, weights=weights, method="inverted_cdf"))
