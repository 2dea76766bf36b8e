"""What ``sample_weight`` means. A fit needs only its ratios, but errors and criteria need more."""

from typing import Any, Literal, TypeAlias

import numpy as np

from jaxreg import losses
from jaxreg._core import checks
from jaxreg._data.dataset import Dataset

Weighting: TypeAlias = Literal["frequency", "precision"] | None

_OF_COUNTS = losses.Logistic, losses.Multinomial, losses.Poisson, losses.NegativeBinomial
_ROUNDING = 1e-4  # by which a count may miss a whole number, in float32 too
_MOST_REPEATS = 10  # on average, that are believed of a y whose rows otherwise differ


def check_weighting(weighting: object) -> None:
    if weighting not in (None, "frequency", "precision"):
        raise ValueError(f"weighting must be 'frequency' or 'precision', not {weighting!r}")


def likelihood_weights(data: Dataset, y: Any, sample_weight: Any) -> np.ndarray:
    """The rows' weights on the scale that they were given in, times any binomial trials."""
    weights = _given(data, sample_weight).astype(float)
    if isinstance(data.loss, losses.Binomial):
        weights *= np.asarray(checks.numeric("y", y), float).sum(axis=1)
    return weights


def observations(data: Dataset, sample_weight: Any, weighting: Weighting) -> np.ndarray:
    """How many observations each row stands for.

    Unless ``weighting`` says, whole weights are repeats, and those of rates or proportions are
    exposures or trials. Any others are refused, so that no small change turns one into the other.
    So are many repeats of a continuous y, which are likelier to be the sizes of groups.
    """
    given = _given(data, sample_weight)
    if weighting is None and sample_weight is not None:
        used = data.weights > 0
        weights = given[used]
        y = data.y[used]
        if _has_rates(data) and (_are_whole(weights) or _are_whole(weights * y.T)):
            weighting = "precision"
        elif doubt := _why_not_repeats(data.loss, y, weights):
            raise ValueError(
                f"sample_weight {doubt}, so say what it means. Pass "
                "weighting='precision' if each row is one observation whose variance the weight "
                "divides (for sampling weights, ask inference for robust=True too), or "
                "weighting='frequency' if it counts repeats of the row"
            )
    counts = np.ones(len(given)) if weighting == "precision" else given.astype(float)
    return np.where(data.weights > 0, counts, 0)


def may_be_repeats(data: Dataset, sample_weight: Any) -> bool:
    return _are_whole(_given(data, sample_weight)[data.weights > 0])


def has_unit_dispersion(data: Dataset, sample_weight: Any) -> bool:
    """Whether the loss is the likelihood of counts or labels. Rates need their exposures."""
    return _is_of_counts(data.loss) and (sample_weight is not None or not _has_rates(data))


def _why_not_repeats(loss: losses.Loss, y: np.ndarray, weights: np.ndarray) -> str | None:
    if not _are_whole(weights):
        return "is not whole numbers"
    are_many = weights.mean() > _MOST_REPEATS and not _is_of_counts(loss)
    if are_many and 2 * len(np.unique(y, axis=0)) > len(y):
        return f"would repeat each of many distinct values of y about {weights.mean():.0f} times"
    return None


def _is_of_counts(loss: losses.Loss) -> bool:
    return loss._is_built_in and isinstance(loss, _OF_COUNTS)


def _has_rates(data: Dataset) -> bool:
    """Whether the loss is one of counts or labels, and y holds fractions instead."""
    if isinstance(data.loss, losses.Binomial) or not _is_of_counts(data.loss):
        return False
    return not _are_whole(data.y[data.weights > 0])


def _given(data: Dataset, sample_weight: Any) -> np.ndarray:
    if sample_weight is None:
        return np.ones(len(data.y))
    given = np.asarray(checks.numeric("sample_weight", sample_weight))
    return given.reshape(len(given), -1)[:, 0]  # any other columns are in proportion


def _are_whole(values: np.ndarray) -> bool:
    """For values ≥ 0. Tiny ones are not 0, and huge floats are whole only for want of digits."""
    if values.dtype.kind != "f":
        return True
    is_near = abs(values - values.round()) <= _ROUNDING * np.minimum(values, 1)
    return bool(is_near.all() and np.spacing(values.max()) < 0.5)
