"""Intervals for the mean of y and for a new y, from a linear predictor and its covariance."""

from typing import Any

import numpy as np
import scipy.special

from jaxreg import losses
from jaxreg._analysis.information import Matrix, row_covariances
from jaxreg.losses._links import predicted_mean

_MOST_ROUNDING = 1e-2  # as a share of a variance


def critical_value(level: float, df: Any) -> Any:
    """The standard errors in half of an interval: from Student's t, or else the normal."""
    share = (1 + level) / 2
    return scipy.special.stdtrit(df, share) if np.isfinite(df).any() else scipy.special.ndtri(share)


def predictor_covariances(design: Matrix, covariance: np.ndarray) -> np.ndarray:
    """(rows, outputs, outputs), for estimates that are ordered by column, then by output.

    A row is NaN only if it uses an estimate whose variance is.
    """
    size = design.shape[1]
    outputs = len(covariance) // size
    order = np.arange(len(covariance)).reshape(size, outputs).T.ravel()
    found = row_covariances(design, np.nan_to_num(covariance)[np.ix_(order, order)])
    errors = abs(design) @ np.sqrt(covariance.diagonal()).reshape(size, outputs).clip(0, 1e300)
    is_unknown = abs(design) @ np.isnan(covariance.diagonal()).reshape(size, outputs).any(axis=1)
    rounding = np.finfo(float).eps * np.nan_to_num(errors) ** 2
    if (rounding > _MOST_ROUNDING * found.diagonal(axis1=1, axis2=2)).any():
        raise ValueError(
            "rounding would spoil the intervals, since some columns have means far larger than "
            "their spreads, or are nearly collinear; centre them, and fit again"
        )
    return np.where(is_unknown[:, None, None] > 0, np.nan, found)


def mean_interval(
    loss: losses.Loss, z: np.ndarray, covariances: np.ndarray, reach: float
) -> tuple[np.ndarray, np.ndarray]:
    """The inverse link at z ± ``reach`` standard errors. Each of many classes uses its log-odds."""
    if isinstance(loss, losses.Multinomial):
        return _chance_intervals(z, covariances, reach)
    if loss._is_joint:
        raise ValueError(f"{loss} has several outputs for a row, so its mean has no interval")
    margin = reach * np.sqrt(covariances[:, 0, 0])
    first, second = (predicted_mean(loss, end) for end in (z - margin, z + margin))
    return np.minimum(first, second), np.maximum(first, second)


def _chance_intervals(
    z: np.ndarray, covariances: np.ndarray, reach: float
) -> tuple[np.ndarray, np.ndarray]:
    own = np.eye(z.shape[1])
    rivals = np.where(own, -np.inf, z[:, None])  # (rows, class, the other classes)
    odds = z - scipy.special.logsumexp(rivals, axis=2)
    slopes = (own - scipy.special.softmax(rivals, axis=2))[..., 1:]  # the first is the reference
    margin = reach * np.sqrt(np.sum(slopes @ covariances * slopes, axis=2))
    return scipy.special.expit(odds - margin), scipy.special.expit(odds + margin)


def prediction_interval(
    loss: losses.Loss, z: np.ndarray, variance: np.ndarray, noise: Any, level: float, df: float
) -> tuple[np.ndarray, np.ndarray]:
    """For a new y, where z has this ``variance``, and ``noise`` is the dispersion over the weight.

    Under a log link, y gets the member of its family that has its mean and its whole variance.
    """
    kinds = losses.Squared, losses.Poisson, losses.NegativeBinomial, losses.Gamma
    if not (loss._is_built_in and isinstance(loss, kinds)):
        remedy = "use kind='mean'" if loss._is_classifier else "use the interval of cross_validate"
        raise ValueError(
            "kind='prediction' needs the squared, Poisson, negative binomial or Gamma loss, not "
            f"{loss}; {remedy}"
        )
    if isinstance(loss, losses.Squared):
        margin = critical_value(level, df) * np.sqrt(variance + noise)
        return z - margin, z + margin
    from scipy import stats  # which takes longer to import than a fit takes

    tails = (1 + level * np.array([[-1], [1]])) / 2
    mean = np.exp(z + variance / 2)
    if isinstance(loss, losses.Gamma):
        spread = np.expm1(variance) + np.exp(variance) * noise  # the variance over the squared mean
        lower, upper = stats.gamma.ppf(tails, 1 / spread, scale=mean * spread)
        return lower, upper
    spread = np.expm1(variance) + np.exp(variance) * noise / getattr(loss, "theta", np.inf)
    excess = np.maximum(noise - 1 + spread * mean, 1e-8)  # of the variance over the mean, past 1
    lower, upper = stats.nbinom.ppf(tails, mean / excess, 1 / (1 + excess))
    return lower, upper
