"""`inference`: Wald standard errors, intervals and p-values.

With H the information and sᵢ the score of row i, the covariance is φ·H⁻¹ for a dispersion φ, or
the sandwich H⁻¹·(Σ sᵢsᵢᵀ)·H⁻¹ (White, 1982), whose scores are corrected for leverage. A quadratic
penalty with the Hessian S makes it φ·(H + S)⁻¹ (Wahba, 1983). A lasso is debiased first.
"""

import dataclasses
from typing import Any, Literal

import numpy as np

from jaxreg import losses
from jaxreg._analysis.debiased import debias, require_debiasable
from jaxreg._analysis.dispersion import (
    check_dispersion,
    dispersion_at,
    known_dispersion,
    why_no_likelihood,
)
from jaxreg._analysis.estimates import Inference, parameter_labels
from jaxreg._analysis.information import (
    expected_information,
    inverse_of,
    of_coupled_rows,
    of_rows,
    pearson_sum,
)
from jaxreg._analysis.observed import Observed
from jaxreg._analysis.prior import in_force, kind_of, needs_reference_levels, prior_precision
from jaxreg._analysis.sandwich import Middle, middle
from jaxreg._analysis.weighting import Weighting, check_weighting
from jaxreg._core import checks
from jaxreg._core.labels import compare_indexes, index_of
from jaxreg._core.resources import require_room
from jaxreg._core.status import Status
from jaxreg._data.dataset import Dataset
from jaxreg._data.frames import encode
from jaxreg._linear.assembly import result_fields
from jaxreg._linear.engines import solve_lone
from jaxreg._linear.problem import TOLERANCES, Settings, check_penalty, match_columns
from jaxreg._linear.results import Fit
from jaxreg._linear.theta import with_theta
from jaxreg._penalties.elementwise import l1
from jaxreg._penalties.penalty import Penalty, as_penalty
from jaxreg._sweep.sweeps import read_concrete


def inference(
    X: Any,
    y: Any = None,
    loss: Any = "squared",
    robust: bool | Literal["HC0"] | None = None,
    *,
    penalty: Penalty | None = None,
    formula: Any = None,
    sample_weight: Any = None,
    weighting: Weighting = None,
    offset: Any = None,
    fit_intercept: bool = True,
    standardize: bool = False,
    groups: Any = None,
    dispersion: Any = None,
    level: float = 0.95,
    tol: Any = None,
    max_steps: int | None = None,
) -> Inference:
    """Fit a model, and give standard errors, confidence intervals and p-values.

    **They do not hold if the columns of X were selected on the same rows,** by a lasso or in any
    other way. Each category loses a reference level, except under a ridge. Arguments that are not
    listed are those of `fit`.

    Args:
        loss: any smooth loss.
        penalty: a quadratic one, such as `smooth` or `l2`, gives the Bayesian covariance. Under
            `l1` the estimates are those of the debiased lasso, and X may have more columns than
            rows. Neither has robust errors.
        robust: use the sandwich (HC2), which stays right if the variance is not the model's. It is
            the default unless the loss is a built-in likelihood, or ``dispersion`` is given.
            ``"HC0"`` leaves out its corrections for small samples, also with ``groups``.
        weighting: what ``sample_weight`` means. A ``"frequency"`` weight counts repeated rows. A
            ``"precision"`` weight, such as an exposure, divides the variance of one row. It must
            be given unless the weights are plainly repeats, or the exposures of rates.
        groups: a label for each row. The errors are then robust to dependence within a group.
        dispersion: a number, or ``"pearson"`` to estimate it. By default it is estimated under the
            squared, Gamma and Tweedie losses, and is 1 under the other likelihoods. Pass 1 if your
            own loss is exactly minus a log-likelihood, for its plain errors.
        level: the coverage of the intervals.

    >>> result = jr.inference(X[:, :3], y)
    >>> print(result.coef.round(1), result.se.round(1), result.p_value.round(2))
    [138.9 -36.1 926.9] [64.3 63.4 63.5] [0.03 0.57 0.  ]
    """
    loss = losses._as_loss(loss)
    level = float(checks.number("level", level))
    _check(loss, robust, level)
    check_dispersion(loss, dispersion)
    check_weighting(weighting)
    penalty = as_penalty(penalty)
    if checks.is_traced(penalty):
        raise TypeError("inference cannot run under jit, grad or vmap")
    kind = kind_of(penalty)
    fit_intercept = fit_intercept or loss._couples_rows
    identifiable = needs_reference_levels(penalty)
    X, y, fit_intercept = encode(
        X, y, formula, fit_intercept, sample_weight, identifiable=identifiable
    )
    data = read_concrete("inference", X, y, loss, sample_weight, offset)
    if data.outputs and not loss._is_joint:
        raise ValueError("inference takes one target; call it once for each column of y")
    penalty = in_force(match_columns(data, penalty))
    is_robust = _is_robust(data, sample_weight, robust, groups, dispersion, kind != "none")
    if groups is not None or not isinstance(dispersion, str | None):
        weighting = "precision"  # both meanings give the same errors
    observed = Observed.of(data, y, sample_weight, weighting, fit_intercept, standardize)
    units = None if groups is None else _clusters(data, groups, observed.rows)
    rows, size = observed.design.shape
    if size > rows and kind == "none":
        raise ValueError(
            f"inference needs more rows than coefficients, but there are {rows} rows and {size} "
            "coefficients; give a penalty, such as lam * jr.l1()"
        )
    require_room("the covariance", 4 * (size * data.n_outputs) ** 2, float, "use fewer columns")
    if kind == "l1":
        require_debiasable(loss)

    settings = Settings(
        fit_intercept=fit_intercept, standardize=standardize, tol=tol, max_steps=max_steps
    )
    data = with_theta(data, penalty, settings)
    fit = fit_on(data, penalty, settings)
    require_minimizer(fit)
    data.boundary.report(
        "inference", fit.status, fit.residual, data.boundary.tolerance(tol, *TOLERANCES)
    )
    if is_robust:
        return _robust(observed, fit, units, robust != "HC0", level)
    known = known_dispersion(loss, dispersion)
    if kind == "l1":
        return _debiased(data, observed, fit, penalty, settings, known, level)
    return model_based(data, observed, fit, penalty, known, level)


def fit_on(data: Dataset, penalty: Penalty, settings: Settings, start: Fit | None = None) -> Fit:
    """One fit of data that has been read, with no warning. A lone first class is the reference."""
    data = dataclasses.replace(data, is_mapped=False)
    coef = None if start is None else np.asarray(start.coef)
    cells, backend = solve_lone(data, penalty, settings, start=coef)
    cells = cells.at(0)
    if data.loss._is_shift_invariant and data.outputs and not penalty._terms:
        coef, level = (values - values[..., :1] for values in cells[:2])
        cells = cells._replace(coef=coef, level=level)
    return data.boundary.export(Fit(**result_fields(data, cells, backend.engine)))


def require_minimizer(fit: Fit) -> None:
    if fit.status in (Status.NO_MINIMIZER, Status.DIVERGED):
        raise ValueError(
            "the fit has no minimizer, and so no standard errors. That happens under separation: "
            "some unpenalized columns tell the classes apart, or pick out rows that have no event "
            "or only zero counts. Drop those columns, or merge their rare levels"
        )


def model_based(
    data: Dataset,
    observed: Observed,
    fit: Fit,
    penalty: Penalty,
    dispersion: float | None,
    level: float,
) -> Inference:
    """φ·(H + S)⁻¹, for a quadratic penalty or none. A ``dispersion`` of None is estimated."""
    loss = fit.loss
    rows = observed.y, observed.predictor(fit), observed.weights
    matrix, sizes = expected_information(loss, observed.design, *rows)
    prior = prior_precision(data, observed, penalty) if penalty._terms else np.zeros_like(matrix)
    inverse = inverse_of(matrix + prior, sizes + prior.diagonal(), labels_by_output(observed, fit))
    dimensions = 1 - np.einsum("ij,ij->i", inverse, prior)
    df = np.inf
    if dispersion is None:
        pearson = pearson_sum(loss, *rows)
        dispersion, df = dispersion_at(loss, pearson, observed.counts.sum(), dimensions.sum())
    outputs = len(matrix) // observed.design.shape[1]
    report = observed.report(outputs)
    return Inference(
        status=fit.status,
        residual=fit.residual,
        fit=fit,
        covariance=dispersion * report @ (report @ inverse).T,
        dispersion=dispersion,
        df=df,
        level=level,
        method="bayesian" if penalty._terms else "plain",
        _has_intercept=observed.has_intercept,
        _dimensions=dimensions.reshape(outputs, -1).T.ravel() if penalty._terms else None,
    )


def _robust(
    observed: Observed, fit: Fit, clusters: np.ndarray | None, corrects: bool, level: float
) -> Inference:
    loss = fit.loss
    arrays = observed.design, observed.y, observed.predictor(fit), observed.weights
    found = (of_coupled_rows if loss._couples_rows else of_rows)(loss, *arrays)
    inverse = inverse_of(found.matrix, found.sizes, labels_by_output(observed, fit))
    outputs = len(inverse) // observed.design.shape[1]
    report = observed.report(outputs)
    units = np.arange(len(observed.y)) if clusters is None else clusters
    counts = observed.counts if clusters is None else np.ones(clusters.max() + 1)
    summed = middle(found, units, counts, report, corrects)
    return Inference(
        status=fit.status,
        residual=fit.residual,
        fit=fit,
        covariance=_sandwich(report @ inverse, summed, observed.has_intercept * outputs),
        dispersion=None,
        df=np.where(summed.is_unknown, np.nan, summed.df) if corrects else np.inf,
        level=level,
        method="robust" if clusters is None else "clustered",
        _has_intercept=observed.has_intercept,
    )


def _debiased(
    data: Dataset,
    observed: Observed,
    fit: Fit,
    penalty: Penalty,
    settings: Settings,
    known: float | None,
    level: float,
) -> Inference:
    strengths = check_penalty(data, penalty, settings.standardize).separable.l1

    def refit(is_free: np.ndarray) -> Fit:
        return fit_on(data, l1(np.where(is_free, 0, strengths)), settings, fit)

    def dispersion(pearson: float, size: int) -> tuple[float, float]:
        count = observed.counts.sum()
        return (known, np.inf) if known else dispersion_at(data.loss, pearson, count, size)

    found = debias(observed, fit, refit, dispersion, labels_by_output(observed, fit))
    report = observed.report(1)
    factor = report @ found.factor.T
    return Inference(
        status=fit.status,
        residual=fit.residual,
        fit=fit,
        covariance=factor @ factor.T,
        dispersion=found.dispersion,
        df=found.df,
        level=level,
        method="debiased",
        _has_intercept=observed.has_intercept,
        _estimates=report @ found.parameters,
    )


def labels_by_output(observed: Observed, fit: Fit) -> list[Any]:
    """Of the parameters, by output and then by feature."""
    labels = parameter_labels(fit, observed.has_intercept)
    outputs = len(labels) // observed.design.shape[1]
    return [label for k in range(outputs) for label in labels[k::outputs]]


def _check(loss: losses.Loss, robust: object, level: float) -> None:
    if isinstance(loss, losses._Kinked):
        raise ValueError(
            f"inference needs a smooth loss, but {loss} has a kink; bootstrap it with "
            "jr.path(..., lams=[0], resamples=jr.Bootstrap())"
        )
    if not (isinstance(robust, int | np.bool_ | str | None) and robust in (None, 0, 1, "HC0")):
        raise TypeError(f"robust must be True, False or 'HC0', not {robust!r}")
    if not 0 < level < 1:
        raise ValueError(f"level must be strictly between 0 and 1, not {level}")


def _is_robust(
    data: Dataset,
    sample_weight: Any,
    robust: object,
    groups: object,
    dispersion: object,
    is_penalized: bool,
) -> bool:
    """If that is asked for, or if the loss is no likelihood of a known scale."""
    if robust or groups is not None:
        if is_penalized:
            raise ValueError(
                "there are no robust errors under a penalty; leave out robust and groups"
            )
        if dispersion is not None:
            raise ValueError("robust errors do not depend on the dispersion, so leave it out")
        return True
    doubt = why_no_likelihood(data, sample_weight, dispersion)
    if doubt and is_penalized:
        raise ValueError(f"errors under a penalty need a likelihood, and {doubt}")
    if doubt and (robust is not None or dispersion is not None):
        raise ValueError(f"plain errors need a likelihood, and {doubt}; or else pass robust=True")
    return bool(doubt)


def _clusters(data: Dataset, groups: Any, used: np.ndarray) -> np.ndarray:
    """The number of each used row's group."""
    compare_indexes(data.indexes | {"groups": index_of(groups)})
    codes = checks.labels("groups", groups)[2]
    if codes.shape != (len(data.y),):
        raise ValueError(
            f"groups must have a label for each of {len(data.y)} rows, not {codes.shape}"
        )
    if not np.ptp(codes[used]):
        raise ValueError("groups must have two labels or more")
    return np.asarray(np.unique(codes[used], return_inverse=True)[1])


def _sandwich(bread: np.ndarray, summed: Middle, intercepts: int) -> np.ndarray:
    """The covariance, with NaN for each estimate whose variance the scores cannot show."""
    if summed.is_unknown[intercepts:].all():
        raise ValueError(
            "no coefficient has a robust error, since each rests on a single row or group that is "
            "fitted exactly, as a level is if only one has it. Merge rare levels, use smaller "
            "groups, or use plain errors"
        )
    covariance = bread @ summed.matrix @ bread.T
    covariance[summed.is_unknown] = covariance[:, summed.is_unknown] = np.nan
    return np.asarray(covariance)
