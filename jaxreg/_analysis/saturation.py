"""Where the information criteria stop holding.

They add to the training deviance a charge that is right while the rows far outnumber the degrees of
freedom. As a fit comes to interpolate the rows, or to separate the classes, the deviance falls to 0
whatever y is, and the charge does not keep up. Only held-out rows can tell that from a good fit.
"""

from typing import Any

import numpy as np

from jaxreg._data.dataset import Dataset
from jaxreg._sweep.selection import CrossValidation

_EVIDENCE = 5  # observations for each degree of freedom, with which the criteria need no check
_LEAST_DEVIANCE = 2 / 3  # of the held-out one, which least squares reaches at about that many
_MOST_FOLDS = 50


def may_saturate(dim: np.ndarray, evidence: np.ndarray) -> np.ndarray:
    """Whether each target's path, with ``dim`` of shape (λ[, target]), needs to be checked."""
    return np.asarray(_EVIDENCE * np.nanmax(dim, axis=0) > evidence)


def informative_rows(y: np.ndarray, counts: np.ndarray) -> float:
    """The observations whose y is not the commonest one. Repeats of a row add little."""
    kinds = np.unique(y.reshape(len(y), -1), axis=0, return_inverse=True)[1].ravel()
    rare = counts.sum() - np.bincount(kinds, counts).max()
    return float(min(rare, _EVIDENCE * np.count_nonzero(counts) / 2))


def events(data: Dataset, y: np.ndarray, weights: np.ndarray) -> float:
    """The sum of the counts in y; for labels, the trials outside the commonest class."""
    totals = np.ravel(weights @ y)
    if not data.loss._is_classifier:
        return float(totals.sum())
    totals = totals if data.loss._is_joint else np.append(totals, weights @ (1 - y))
    return float(totals.sum() - totals.max())


def fold_count(rows: int, columns: int) -> int:
    """Ten, or more if the folds would otherwise take most of the rows that the columns spare."""
    wanted = 4 * rows // (rows - columns) if columns < rows else 0
    return min(max(wanted, 10), rows, _MOST_FOLDS)


def is_saturated(deviance: np.ndarray, cv: CrossValidation, floor: Any) -> np.ndarray:
    """Whether a fit is closer than cross-validation supports, and far closer than any predicts.

    The support ends at ``lam_1se``, since on noise the held-out deviance is flat, and may be least
    anywhere. ``floor`` is the deviance of a perfect fit.
    """
    place = np.equal.outer(np.asarray(cv.lams), np.asarray(cv.lam_1se)).argmax(0, keepdims=True)
    supported = np.take_along_axis(deviance, place, axis=0)
    held_out = np.fmin.reduce(np.asarray(cv.mean))
    return np.asarray(deviance < np.fmin(supported, floor + _LEAST_DEVIANCE * (held_out - floor)))
