"""Held-out scores by scikit-learn's scorers."""

import copy
import inspect
from typing import Any

import numpy as np
from sklearn.metrics import check_scoring

from jaxreg.sklearn._base import Samples
from jaxreg.sklearn._solve import Estimate


def score(shell: Any, scoring: Any, X: Any, y: np.ndarray, weights: Any) -> float:
    """The score of a fitted estimator, weighted if the weights differ."""
    scorer = check_scoring(None if scoring else shell, scoring)
    parameters = inspect.signature(scorer).parameters.values()
    takes = any(p.name == "sample_weight" or p.kind is p.VAR_KEYWORD for p in parameters)
    extra = (
        {"sample_weight": weights} if takes and weights is not None and np.ptp(weights) > 0 else {}
    )
    return float(scorer(shell, X, y, **extra))


def knowing_classes(scoring: Any, classes: np.ndarray) -> Any:
    """A scorer whose metric is told the classes, since held-out rows may lack some."""
    scorer = check_scoring(None, scoring)
    if not hasattr(scorer, "_score_func"):
        return scorer
    takes = inspect.signature(scorer._score_func).parameters
    if "labels" not in takes:
        return scorer
    positive = {"pos_label": classes[1]} if len(classes) == 2 and "pos_label" in takes else {}
    scorer = copy.copy(scorer)
    scorer._kwargs = {"labels": classes, **positive, **scorer._kwargs}
    return scorer


def path_scores(shell: Any, scoring: Any, path: Estimate, rows: Samples, test: Any) -> list[float]:
    """The score on the ``test`` rows of each fit of a path, which ``shell`` takes on in turn."""
    held_out, scores = [values[test] for values in rows], []
    for shell.coef_, shell.intercept_ in zip(path.coef, path.intercept, strict=True):
        scores.append(score(shell, scoring, *held_out))
    return scores
