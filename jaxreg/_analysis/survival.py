"""What a fitted Cox model says: how well it ranks, and who survives how long."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg import losses
from jaxreg._core import checks
from jaxreg._core.labels import compare_indexes, index_of
from jaxreg._data.frames import new_rows
from jaxreg._data.response import read_array, read_response
from jaxreg._linear.results import Fit
from jaxreg._native.survival import concordances
from jaxreg.losses._risk_sets import RiskSets
from jaxreg.losses._times import without_rounding


class SurvivalCurves(NamedTuple):
    """The result of `survival_curves`.

    Attributes:
        times: (times,).
        survival: (new rows, times): the probability of no event up to and including each time.
        hazard: the cumulative hazard, which is −log(survival).
    """

    times: np.ndarray
    survival: np.ndarray
    hazard: np.ndarray


def concordance(y: Any, z: Any, sample_weight: Any = None) -> Any:
    """Harrell's C: how often an event has a higher risk than a row that outlives it.

    Pairs lie within a stratum, and count by the product of their weights. A tie in ``z`` counts
    half, so chance gives 0.5. With no pair to compare, the result is NaN.

    Args:
        y: from `survival`.
        z: risks or linear predictors, of shape (..., rows), as a `Fit` or a `Path` predicts them.

    >>> print(jr.concordance(jr.survival([1, 2, 3], [1, 1, 0]), [0.9, 0.1, 0.1]).round(3))
    0.833
    """
    compare_indexes(_indexes(y=y, z=z if np.ndim(z) == 1 else None, sample_weight=sample_weight))
    z = np.atleast_1d(read_array("z", z))
    table, weights = _read(y, sample_weight, z.shape[-1], "z")
    return concordances(table, weights, z.reshape(-1, len(table))).reshape(z.shape[:-1])[()]


def survival_curves(
    fit: Fit,
    X: Any,
    y: Any,
    new: Any = None,
    *,
    times: Any = None,
    strata: Any = None,
    sample_weight: Any = None,
    offset: Any = None,
    new_offset: Any = None,
) -> SurvivalCurves:
    """The survival exp(−H(t)·eᶻ) of ``new`` rows, whose covariates stay as they are.

    The baseline hazard H is estimated from the training data, by the fit's rule for ties. It rises
    only at the times of events, and stays level after the last.

    Args:
        fit: of a Cox model, such as ``cv.best``.
        X, y, sample_weight, offset: the training data. If the fit had weights or an offset, they
            must be given again.
        new: rows like those of X; by default X itself.
        times: where to evaluate the curves; by default, at every time of an event.
        strata: for a stratified model, the stratum of each new row.
        new_offset: the offset of each new row, if the model has one.

    >>> X, y = [[0], [1], [0], [1]], jr.survival([2, 1, 4, 3], [1, 1, 0, 1])
    >>> curves = jr.survival_curves(jr.fit(X, y, "cox"), X, y, [[0], [1]], times=[0, 2])
    >>> curves.survival.round(2)
    array([[1. , 0.7],
           [1. , 0.4]])
    """
    if not (isinstance(fit, Fit) and isinstance(fit.loss, losses.Cox)):
        raise TypeError("fit must be one Fit of a Cox model, such as cv.best or path[i]")
    if fit._has_weights and sample_weight is None:
        raise ValueError(
            "this model was fitted with weights, which its baseline hazard needs too. Pass them "
            "as sample_weight, or pass ones to leave them out"
        )
    if new is not None and new_offset is None and (fit._has_offset or np.any(offset)):
        raise ValueError(
            "the training rows have an offset, so the new rows need one too. Pass it as "
            "new_offset, or new_offset=0 to leave it out"
        )
    compare_indexes(_indexes(X=X, y=y, sample_weight=sample_weight))
    rows = {"X": X} if new is None else {"new": new}
    compare_indexes(_indexes(**rows, strata=strata, new_offset=new_offset))
    if new is not None:  # so the rows of weight 0 need no prediction
        X = new_rows(X, fit.feature_names, fit._encoding, sample_weight)
    z = np.asarray(fit.linear_predictor(X, offset), float)
    table, weights = _read(y, sample_weight, len(z), "X")
    if new is None:
        strata = y["stratum"] if strata is None else strata
    new_z = z
    if new is not None or new_offset is not None:
        new_z = np.asarray(fit.linear_predictor(X if new is None else new, new_offset), float)
    codes = _codes(strata, np.unique(y["stratum"]), len(new_z))
    used = weights > 0
    sets = RiskSets.of(table[used])
    steps = fit.loss._likelihood(table[used]).log_hazards(z[used], weights[used])
    times = np.unique(sets.times) if times is None else np.atleast_1d(read_array("times", times))
    if times.ndim != 1:
        raise ValueError(f"times must be a sequence of numbers, not of shape {times.shape}")
    event_times, asked = without_rounding(sets.times, times.astype(float))
    logs = np.empty((len(new_z), len(times)))
    for code in np.unique(codes):
        own = slice(*np.searchsorted(sets.strata, [code, code + 1]))
        baseline = np.logaddexp.accumulate(np.append(-np.inf, steps[own]))
        logs[codes == code] = baseline[np.searchsorted(event_times[own], asked, side="right")]
    with np.errstate(over="ignore"):
        hazard = np.exp(logs + new_z[:, None])
    return SurvivalCurves(times, np.exp(-hazard), hazard)


def _indexes(**arguments: object) -> dict[str, object]:
    return {name: index_of(values) for name, values in arguments.items()}


def _read(y: Any, sample_weight: Any, rows: int, other: str) -> tuple[np.ndarray, np.ndarray]:
    if np.ndim(y) and len(y) != rows:
        raise ValueError(f"y has {len(y)} rows, but {other} has {rows}")
    response, weights = read_response(y, sample_weight, losses.Cox(), rows, float)
    return response.y, weights


def _codes(strata: Any, known: np.ndarray, rows: int) -> np.ndarray:
    """The number of each new row's stratum."""
    if strata is None:
        if len(known) > 1:
            raise ValueError(
                "the model is stratified, so give strata, with a label for each new row"
            )
        return np.zeros(rows, int)
    _, labels, codes = checks.labels("strata", strata)
    places = {label: place for place, label in enumerate(checks.labels("strata", known)[1])}
    if unknown := [label for label in labels if label not in places]:
        raise ValueError(f"strata has labels that y lacks: {checks.listing(unknown)}")
    if codes.shape not in ((), (rows,)):
        raise ValueError(f"strata must have a label for each of {rows} rows, not {codes.shape}")
    return np.broadcast_to(np.array([places[label] for label in labels])[codes], rows)
