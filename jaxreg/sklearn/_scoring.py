"""Held-out scores by scikit-learn's scorers."""

import inspect
from typing import Any

import numpy as np
from sklearn.metrics import check_scoring

from jaxreg.sklearn._base import Samples
from jaxreg.sklearn._solve import Solved


def score(shell: Any, scoring: Any, X: Any, y: np.ndarray, weights: Any) -> float:
    """The score of a fitted estimator, weighted if the weights differ."""
    scorer = check_scoring(None if scoring else shell, scoring)
    parameters = inspect.signature(scorer).parameters.values()
    takes = any(p.name == "sample_weight" or p.kind is p.VAR_KEYWORD for p in parameters)
    extra = (
        {"sample_weight": weights} if takes and weights is not None and np.ptp(weights) > 0 else {}
    )
    return float(scorer(shell, X, y, **extra))


def path_scores(shell: Any, scoring: Any, path: Solved, rows: Samples, test: Any) -> list[float]:
    """The score on the ``test`` rows of each fit of a path, which ``shell`` takes on in turn."""
    held_out, scores = [values[test] for values in rows], []
    for shell.coef_, shell.intercept_ in zip(path.coef, path.intercept, strict=True):
        scores.append(score(shell, scoring, *held_out))
    return scores
