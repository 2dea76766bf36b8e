"""`inference`: Wald standard errors, intervals and p-values of an unpenalized fit.

With H the information and sᵢ the score of row i, the covariance is φ·H⁻¹ for a dispersion φ, or
the sandwich H⁻¹·(Σ sᵢsᵢᵀ)·H⁻¹ (White, 1982), whose scores are corrected for leverage.
"""

import dataclasses
from typing import Any, Literal

import numpy as np
import scipy.sparse
import scipy.special

from jaxreg import losses
from jaxreg._analysis.information import Matrix, has_pearson_residuals, of_cox, of_rows
from jaxreg._analysis.sandwich import Middle, middle
from jaxreg._analysis.weighting import (
    Weighting,
    check_weighting,
    has_unit_dispersion,
    likelihood_weights,
    observations,
)
from jaxreg._core import checks
from jaxreg._core.labels import compare_indexes, index_of
from jaxreg._core.module import static
from jaxreg._core.resources import require_room
from jaxreg._core.result import Certified, Table
from jaxreg._core.status import Status
from jaxreg._data.dataset import Dataset
from jaxreg._data.frames import encode
from jaxreg._designs.centring import less_centre
from jaxreg._linear.assembly import result_fields
from jaxreg._linear.engines import solve_lone
from jaxreg._linear.problem import Settings
from jaxreg._linear.results import Fit
from jaxreg._linear.tables import data_frame, feature_labels
from jaxreg._linear.theta import with_theta
from jaxreg._penalties.penalty import Penalty
from jaxreg._sweep.sweeps import read_concrete
from jaxreg.losses._base import Likelihood

_SHOWN = 40  # rows of a summary


class Inference(Certified):
    """The result of `inference`.

    The properties are shaped like ``coef``, and leave out the intercept. Under the multinomial loss
    they have a column for each class but the first, with which the others are compared.
    A robust error is NaN if the estimate rests on a single row or group, which is fitted exactly.

    Attributes:
        fit: the unpenalized `Fit`.
        covariance: of the estimates, in the order of ``to_frame(intercept=True)``.
        dispersion: the φ that scales the plain covariance; None where the errors are robust.
        df: the degrees of freedom of Student's t; infinite where the normal distribution is used.
            Robust errors have one for each row of ``covariance``.
        level: the coverage of the intervals.
        method: ``"plain"``, ``"robust"`` or ``"clustered"``.
    """

    fit: Fit
    covariance: Any
    dispersion: Any
    df: Any
    level: Any
    method: str = static()
    _has_intercept: bool = static()

    @property
    def coef(self) -> Any:
        """The estimates: (features,), or (features, outputs)."""
        return self._of_features("coef")

    @property
    def se(self) -> Any:
        """Their standard errors."""
        return self._of_features("se")

    @property
    def statistic(self) -> Any:
        """``coef / se``."""
        return self._of_features("statistic")

    @property
    def p_value(self) -> Any:
        """Of the two-sided test that a coefficient is 0."""
        return self._of_features("p_value")

    @property
    def lower(self) -> Any:
        """The lower end of each confidence interval."""
        return self._of_features("lower")

    @property
    def upper(self) -> Any:
        """The upper end of each confidence interval."""
        return self._of_features("upper")

    @property
    def intercept(self) -> Any:
        """The estimate of the intercept; 0 if the model has none."""
        estimate = _compared(self.fit, self.fit.intercept)
        return (estimate if self._has_intercept else np.zeros_like(estimate))[()]

    @property
    def intercept_se(self) -> Any:
        """Its standard error; NaN if the model has none."""
        return self._columns()["se"][0] if self._has_intercept else self.intercept * np.nan

    def to_frame(self, intercept: bool = False) -> Any:
        """A pandas frame with a row for each coefficient, and first for the ``intercept`` if asked.

        Its columns are ``coef``, ``se``, ``statistic``, ``p_value``, ``lower`` and ``upper``.
        """
        first, axes = (
            int(self._has_intercept and not intercept),
            _axes(self.fit, self._has_intercept),
        )
        columns = {name: values[first:] for name, values in self._columns().items()}
        return data_frame(axes | {"feature": axes["feature"][first:]}, columns)

    def _of_features(self, name: str) -> Any:
        return self._columns()[name][int(self._has_intercept) :]

    def _columns(self) -> dict[str, Any]:
        coef = _compared(self.fit, self.fit.coef)
        coef = np.concatenate([[self.intercept], coef]) if self._has_intercept else coef
        se, tail = np.sqrt(self.covariance.diagonal()).reshape(coef.shape), (1 - self.level) / 2
        with np.errstate(all="ignore"):  # a perfect fit has no error
            statistic = coef / se
        if np.isfinite(self.df).any():
            df = np.broadcast_to(self.df, coef.size).reshape(coef.shape)
            p = scipy.special.stdtr(df, -abs(statistic))
            margin = -scipy.special.stdtrit(df, tail) * se
        else:
            p, margin = scipy.special.ndtr(-abs(statistic)), -scipy.special.ndtri(tail) * se
        found = {"coef": coef, "se": se, "statistic": statistic, "p_value": 2 * p}
        return found | {"lower": coef - margin, "upper": coef + margin}

    def _summary(self) -> dict[str, Any]:
        labels, columns = _labels(self.fit, self._has_intercept), self._columns()
        numbers = np.reshape(list(columns.values()), (len(columns), -1)).T[:_SHOWN]
        rows = [
            [label, *(f"{v:.{digits}g}" for v, digits in zip(row, (5, 4, 3, 2, 4, 4), strict=True))]
            for label, row in zip(labels, numbers, strict=False)
        ]
        header = "", "coef", "se", "t" if np.isfinite(self.df).any() else "z", "p", "lower", "upper"
        caption = f"with {100 * self.level:g}% intervals"
        if self.fit.loss._is_shift_invariant and self.fit._classes:
            caption += f", against class {self.fit._classes[0]}"
        if np.isnan(columns["se"]).any():
            caption += "; nan where an estimate rests on a single row or group"
        if len(labels) > _SHOWN:
            caption += f"; the first {_SHOWN} of {len(labels)}, and to_frame() has them all"
        dispersion = None if self.dispersion == 1 else self.dispersion
        described = {"loss": self.fit.loss, "errors": self.method, "dispersion": dispersion}
        return described | {"coef": Table(header, rows, caption)}


def inference(
    X: Any,
    y: Any = None,
    loss: Any = "squared",
    robust: bool | Literal["HC0"] | None = None,
    *,
    formula: Any = None,
    sample_weight: Any = None,
    weighting: Weighting = None,
    offset: Any = None,
    fit_intercept: bool = True,
    groups: Any = None,
    dispersion: Any = None,
    level: float = 0.95,
    tol: Any = None,
    max_steps: int | None = None,
) -> Inference:
    """Fit with no penalty, and give standard errors, confidence intervals and p-values.

    **They do not hold if the columns were selected on the same rows,** by a lasso or in any other
    way. Each category loses a reference level. Arguments that are not listed are those of `fit`.

    Args:
        loss: any smooth loss.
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
    _check(loss, robust, dispersion, level)
    check_weighting(weighting)
    X, y, fit_intercept = encode(
        X, y, formula, fit_intercept or loss._couples_rows, sample_weight, identifiable=True
    )
    data = read_concrete("inference", X, y, loss, sample_weight, offset)
    if data.outputs and not loss._is_joint:
        raise ValueError("inference takes one target; call it once for each column of y")
    method = _method(data, sample_weight, robust, groups, dispersion)
    if groups is not None or not isinstance(dispersion, str | None):
        weighting = "precision"  # both meanings give the same errors
    used = np.flatnonzero(data.weights)
    weights = likelihood_weights(data, y, sample_weight)[used]
    counts = observations(data, sample_weight, weighting)[used]
    units = np.arange(len(used))
    if groups is not None:
        units = _clusters(data, groups, used)
        counts = np.ones(units.max() + 1)
    has_intercept = bool(fit_intercept) and not loss._couples_rows
    size = data.X.shape[1] + has_intercept
    if size > len(used):
        raise ValueError(
            f"inference needs more rows than coefficients, but there are {len(used)} rows and "
            f"{size} coefficients"
        )
    require_room("the covariance", 4 * (size * data.n_outputs) ** 2, float, "use fewer columns")

    data = with_theta(data, Penalty(), Settings(fit_intercept=fit_intercept))
    loss = data.loss
    fit = _unpenalized(data, fit_intercept, tol, max_steps)
    X = data.X[used].astype(float)
    z = X @ np.asarray(fit.coef, float) + np.asarray(fit.intercept) + data.offset[used]
    A, centre = _centred(X, weights, fit_intercept, has_intercept)
    y = np.asarray(data.y[used], float)
    if isinstance(loss, losses.Cox):
        found = of_cox(loss, A, y, z, weights)
    else:
        found = of_rows(loss, A, y, z, weights, is_expected=method == "plain")
    labels = _labels(fit, has_intercept)
    outputs = len(found.matrix) // size
    inverse = found.inverse([label for k in range(outputs) for label in labels[k::outputs]])
    report = _report(centre, has_intercept, outputs)

    df: float | np.ndarray
    if method == "plain":
        dispersion, df = _dispersion(loss, dispersion, found.pearson, counts.sum(), size)
        covariance = dispersion * report @ (report @ inverse).T
    else:
        corrects = robust != "HC0"
        summed = middle(found, units, counts, report, corrects)
        covariance = _sandwich(report @ inverse, summed, has_intercept * outputs)
        df = np.where(summed.is_unknown, np.nan, summed.df) if corrects else np.inf
    return Inference(
        fit.status, fit.residual, fit, covariance, dispersion, df, level, method, has_intercept
    )


def _check(loss: losses.Loss, robust: object, dispersion: object, level: float) -> None:
    if isinstance(loss, losses._Kinked):
        raise ValueError(
            f"inference needs a smooth loss, but {loss} has a kink; bootstrap it with "
            "jr.path(..., lams=[0], resamples=jr.Bootstrap())"
        )
    if not (isinstance(robust, int | np.bool_ | str | None) and robust in (None, 0, 1, "HC0")):
        raise TypeError(f"robust must be True, False or 'HC0', not {robust!r}")
    if not 0 < level < 1:
        raise ValueError(f"level must be strictly between 0 and 1, not {level}")
    if not isinstance(dispersion, str):
        checks.number("dispersion", 1 if dispersion is None else dispersion, positive=True)
    elif dispersion != "pearson":
        raise ValueError(f"dispersion must be a number or 'pearson', not {dispersion!r}")
    elif not has_pearson_residuals(loss):
        raise ValueError(f"{loss} has no Pearson residuals; pass robust=True instead")


def _method(
    data: Dataset, sample_weight: Any, robust: object, groups: object, dispersion: object
) -> str:
    """Plain errors, unless others are asked for, or the loss is no likelihood of a known scale."""
    if robust or groups is not None:
        if dispersion is not None:
            raise ValueError("robust errors do not depend on the dispersion, so leave it out")
        return "robust" if groups is None else "clustered"
    loss = data.loss
    if loss._is_built_in and not isinstance(loss, Likelihood | losses.Cox):
        if robust is None and dispersion is None:
            return "robust"
        raise ValueError(f"{loss} is no likelihood, so it has no plain errors; pass robust=True")
    is_scaled = (
        _is_dispersed(loss) or loss._couples_rows or has_unit_dispersion(data, sample_weight)
    )
    if is_scaled or dispersion is not None:
        return "plain"
    if robust is None:
        return "robust"
    raise ValueError(
        f"plain errors need a likelihood, and {loss} need not be one for this y. Pass "
        "dispersion=1 if it is exactly minus the log-likelihood, or else robust=True"
    )


def _is_dispersed(loss: losses.Loss) -> bool:
    return loss._is_built_in and isinstance(loss, losses.Squared | losses.Gamma | losses.Tweedie)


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


def _dispersion(
    loss: losses.Loss, given: Any, pearson: float, count: float, size: int
) -> tuple[float, float]:
    """φ, and the degrees of freedom of the tests."""
    if given != "pearson" and not (given is None and _is_dispersed(loss)):
        return 1.0 if given is None else float(given), np.inf
    if count <= size:
        raise ValueError(
            f"the dispersion cannot be estimated from {count:g} observations and {size} "
            "coefficients. If sample_weight does not count rows, pass weighting='precision'"
        )
    spare = float(count - size)
    return pearson / spare, spare if isinstance(loss, losses.Squared) else np.inf


def _report(centre: np.ndarray, has_intercept: bool, outputs: int) -> Matrix:
    """The map from the parameters to the estimates, which are ordered by feature, then output."""
    size = len(centre) + has_intercept
    block = scipy.sparse.eye_array(size, format="lil")
    if has_intercept:  # it is that of the centred columns, less centre·w
        block[0, 1:] = -centre
    order = np.arange(outputs * size).reshape(outputs, size).T.ravel()
    return scipy.sparse.csr_array(scipy.sparse.block_diag([block] * outputs))[order]


def _sandwich(bread: np.ndarray, summed: Middle, intercepts: int) -> np.ndarray:
    """The covariance, with NaN for each estimate whose variance the scores cannot show."""
    if summed.is_unknown[intercepts:].all():
        raise ValueError(
            "no coefficient has a robust error, since each rests on a single row or group that is "
            "fitted exactly, as a level is if only one has it. Merge rare levels, use smaller "
            "groups, or use plain errors"
        )
    covariance = bread @ summed.matrix @ bread.T
    return np.asarray(np.where(summed.is_unknown | summed.is_unknown[:, None], np.nan, covariance))


def _unpenalized(data: Dataset, fit_intercept: bool, tol: Any, max_steps: int | None) -> Fit:
    data = dataclasses.replace(data, is_mapped=False)
    settings = Settings(fit_intercept=fit_intercept, tol=tol, max_steps=max_steps)
    cells, backend = solve_lone(data, Penalty(), settings)
    cells = cells.at(0)
    if cells.status in (Status.NO_MINIMIZER, Status.DIVERGED):
        raise ValueError(
            "the unpenalized fit has no minimizer, and so no standard errors. That happens under "
            "separation: some columns tell the classes apart, or pick out rows that have no event "
            "or only zero counts. Drop those columns, or merge their rare levels"
        )
    data.boundary.report("inference", cells.status, cells.residual, backend.job.tol)
    if data.loss._is_shift_invariant and data.outputs:  # the first class becomes the reference
        coef, level = (values - values[..., :1] for values in cells[:2])
        cells = cells._replace(coef=coef, level=level)
    return data.boundary.export(Fit(**result_fields(data, cells, backend.engine)))


def _centred(X: Any, weights: Any, centres: bool, has_intercept: bool) -> tuple[Any, np.ndarray]:
    """The design, with its large means taken off; and those. They belong to well-filled columns."""
    means = weights @ X / weights.sum()
    centre = np.where(centres & (2 * means**2 > weights @ X**2 / weights.sum()), means, 0)
    ones = np.ones((X.shape[0], int(has_intercept)))
    if not scipy.sparse.issparse(X):
        return np.hstack([ones, X - centre]), centre
    parts = scipy.sparse.csr_array(ones), less_centre(X.tocsr(), centre)
    return scipy.sparse.hstack(parts, format="csr"), centre


def _compared(fit: Fit, values: Any) -> Any:
    """Without the reference class."""
    values = np.asarray(values, float)
    return values[..., 1:] if fit.loss._is_shift_invariant and fit._has_outputs else values


def _axes(fit: Fit, has_intercept: bool) -> dict[str, list[Any]]:
    features = ["intercept"] * has_intercept + feature_labels(fit.feature_names, len(fit.coef))
    if not fit._has_outputs:
        return {"feature": features}
    if fit._classes:
        return {"feature": features, "class": list(fit._classes[1:])}
    return {"feature": features, "output": list(range(fit.coef.shape[1]))}


def _labels(fit: Fit, has_intercept: bool) -> list[Any]:
    """Of each parameter, by feature and then by output."""
    features, *rest = _axes(fit, has_intercept).values()
    return [f"{name}, {output}" for name in features for output in rest[0]] if rest else features
