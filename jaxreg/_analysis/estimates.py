"""The result of `inference`: estimates with their covariance."""

import itertools
from typing import Any, Literal

import numpy as np
import scipy.sparse
import scipy.special

from jaxreg._analysis.information import Matrix
from jaxreg._analysis.intervals import (
    critical_value,
    mean_interval,
    prediction_interval,
    predictor_covariances,
)
from jaxreg._core import checks
from jaxreg._core.boundary import Boundary
from jaxreg._core.labels import compare_indexes, index_of, places_by_label
from jaxreg._core.module import static
from jaxreg._core.result import Certified, Table
from jaxreg._linear.results import Fit
from jaxreg._linear.tables import data_frame, feature_labels

_SHOWN = 40  # rows of a summary


class Inference(Certified):
    """The result of `inference`.

    The properties are shaped like ``coef``, and leave out the intercept. Under the multinomial loss
    they have a column for each class but the first, with which the others are compared.
    A robust error is NaN if the estimate rests on a single row or group, which is fitted exactly.

    Attributes:
        fit: the `Fit`. Under L1 it is the lasso, and only ``coef`` and ``intercept`` are debiased.
        covariance: of the estimates, in the order of ``to_frame(intercept=True)``.
        dispersion: the φ that scales the plain covariance; None where the errors are robust.
        df: the degrees of freedom of Student's t; infinite where the normal distribution is used.
            Robust errors have one for each row of ``covariance``.
        level: the coverage of the intervals.
        method: ``"plain"``, ``"robust"``, ``"clustered"``, ``"bayesian"`` or ``"debiased"``.
    """

    fit: Fit
    covariance: Any
    dispersion: Any
    df: Any
    level: Any
    method: str = static()
    _has_intercept: bool = static()
    # For each row of ``covariance``, where they are not the fit's, and not 1.
    _estimates: Any = None
    _dimensions: Any = None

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
        estimates = self._all_estimates()
        return (estimates[0] if self._has_intercept else np.zeros_like(estimates[0]))[()]

    @property
    def intercept_se(self) -> Any:
        """Its standard error; NaN if the model has none."""
        return self._columns()["se"][0] if self._has_intercept else self.intercept * np.nan

    @property
    def edf(self) -> dict[Any, float]:
        """Each term's effective degrees of freedom. A smooth that is a straight line has 1."""
        shape = self._all_estimates().shape
        dimensions = np.ones(shape) if self._dimensions is None else self._dimensions.reshape(shape)
        dimensions = np.asarray(dimensions)[int(self._has_intercept) :]
        places = places_by_label(feature_labels(self.fit.terms, len(dimensions)))
        return {term: float(dimensions[own].sum()) for term, own in places.items()}

    def interval(
        self,
        X: Any,
        kind: Literal["mean", "prediction"] = "mean",
        *,
        offset: Any = None,
        sample_weight: Any = None,
    ) -> tuple[Any, Any]:
        """The lower and upper ends of an interval for each row of X, whose coverage is ``level``.

        Args:
            kind: ``"mean"`` for what `Fit.predict` estimates, or for a classifier its
                probability: that of the second of two classes, or a column for each of more.
                ``"prediction"`` is for a new y, and adds the model's noise.
            offset: as in `Fit.predict`.
            sample_weight: the precisions of the new y, which divide their variance.

        >>> result = jr.inference(X, y)
        >>> print(np.round([result.interval(X[:1]), result.interval(X[:1], "prediction")]).ravel())
        [192. 220.  99. 313.]
        """
        if kind not in ("mean", "prediction"):
            raise ValueError(f"kind must be 'mean' or 'prediction', not {kind!r}")
        fit = self.fit
        if fit.cuts is not None:
            raise ValueError("an ordinal model's cuts have no errors here, so it has no intervals")
        predictor = fit.linear_predictor(X, offset)
        design = self._design(X)
        z = np.asarray(predictor, float)
        if self._estimates is not None:
            z = z + design @ (self._all_estimates() - self._fitted())
        covariances = predictor_covariances(design, np.asarray(self.covariance, float))
        level = float(self.level)
        df = float(np.nanmin(self.df))
        if kind == "mean":
            ends = mean_interval(fit.loss, z, covariances, critical_value(level, df))
        else:
            noise = self._noise(X, len(z), sample_weight)
            ends = prediction_interval(fit.loss, z, covariances[:, 0, 0], noise, level, df)
        boundary = Boundary.of(predictor)
        return boundary.export(boundary.cast(ends))

    def _noise(self, X: Any, rows: int, sample_weight: Any) -> Any:
        if self.dispersion is None:
            raise ValueError(
                "robust errors assume nothing about the noise, so they give no interval for a new "
                "y; use the interval of cross_validate"
            )
        compare_indexes({"X": index_of(X), "sample_weight": index_of(sample_weight)})
        weights = checks.strengths("sample_weight", 1 if sample_weight is None else sample_weight)
        if weights.shape not in ((), (rows,)):
            raise ValueError(f"sample_weight must have the shape {(rows,)}, not {weights.shape}")
        checks.require("sample_weight", weights, weights > 0, "> 0")
        return float(self.dispersion) / np.asarray(weights, float)

    def _design(self, X: Any) -> Matrix:
        matrix = self.fit.design_matrix(X)
        ones = np.ones((matrix.shape[0], int(self._has_intercept)))
        if scipy.sparse.issparse(matrix):
            return scipy.sparse.hstack([ones, matrix], "csr")
        return np.hstack([ones, matrix])

    def _effect_margins(self, X: Matrix, places: list[int], output: int) -> np.ndarray:
        """Half the interval of the effect of the coefficients at ``places``, in rows of them."""
        outputs = len(self.covariance) // (len(self.fit.coef) + self._has_intercept)
        own = (np.array(places) + self._has_intercept) * outputs + output
        variances = predictor_covariances(X, np.asarray(self.covariance, float)[np.ix_(own, own)])
        df = np.broadcast_to(self.df, len(self.covariance))[own].min()
        return np.asarray(critical_value(float(self.level), df) * np.sqrt(variances.ravel()))

    def _fitted(self) -> np.ndarray:
        coef = _compared(self.fit, self.fit.coef)
        intercept = _compared(self.fit, self.fit.intercept)
        return np.concatenate([[intercept], coef]) if self._has_intercept else coef

    def _all_estimates(self) -> np.ndarray:
        return self._fitted() if self._estimates is None else np.asarray(self._estimates)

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
        coef = self._all_estimates()
        se = np.sqrt(self.covariance.diagonal()).reshape(coef.shape)
        df = np.broadcast_to(self.df, coef.size).reshape(coef.shape)
        with np.errstate(all="ignore"):  # a perfect fit has no error
            statistic = coef / se
        is_student = np.isfinite(df).any()
        tail = -abs(statistic)
        p = scipy.special.stdtr(df, tail) if is_student else scipy.special.ndtr(tail)
        margin = critical_value(self.level, df) * se
        found = {"coef": coef, "se": se, "statistic": statistic, "p_value": 2 * p}
        return found | {"lower": coef - margin, "upper": coef + margin}

    def _summary(self) -> dict[str, Any]:
        columns = self._columns()
        encoding = self.fit._encoding
        smooths = encoding.columns.smooths if encoding else {}
        terms = [None] * self._has_intercept + feature_labels(self.fit.terms, len(self.coef))
        outputs = columns["coef"][0].size
        is_listed = np.repeat([term not in smooths for term in terms], outputs)
        labels = list(
            itertools.compress(parameter_labels(self.fit, self._has_intercept), is_listed)
        )
        numbers = np.reshape(list(columns.values()), (len(columns), -1)).T[is_listed][:_SHOWN]
        rows = [
            [label, *(f"{v:.{digits}g}" for v, digits in zip(row, (5, 4, 3, 2, 4, 4), strict=True))]
            for label, row in zip(labels, numbers, strict=False)
        ]
        header = "", "coef", "se", "t" if np.isfinite(self.df).any() else "z", "p", "lower", "upper"
        caption = f"with {100 * self.level:g}% intervals"
        if self.fit.loss._is_shift_invariant and self.fit._has_outputs and self.fit._classes:
            caption += f", against class {self.fit._classes[0]}"
        if np.isnan(columns["se"]).any():
            caption += "; nan where an estimate rests on a single row or group"
        if len(labels) > _SHOWN:
            caption += f"; the first {_SHOWN} of {len(labels)}, and to_frame() has them all"
        dispersion = None if self.dispersion == 1 else self.dispersion
        described = {"loss": self.fit.loss, "errors": self.method, "dispersion": dispersion}
        edf = [[term, f"{value:.2f}"] for term, value in self.edf.items() if term in smooths]
        smooth = Table(["", "edf"], edf) if edf else None
        return described | {"coef": Table(header, rows, caption), "smooths": smooth}


def _compared(fit: Fit, values: Any) -> Any:
    """Against the reference class."""
    values = np.asarray(values, float)
    has_reference = fit.loss._is_shift_invariant and fit._has_outputs
    return values[..., 1:] - values[..., :1] if has_reference else values


def _axes(fit: Fit, has_intercept: bool) -> dict[str, list[Any]]:
    features = ["intercept"] * has_intercept + feature_labels(fit.feature_names, len(fit.coef))
    if not fit._has_outputs:
        return {"feature": features}
    if fit._classes:
        return {"feature": features, "class": list(fit._classes[1:])}
    return {"feature": features, "output": list(range(fit.coef.shape[1]))}


def parameter_labels(fit: Fit, has_intercept: bool) -> list[Any]:
    """Of each parameter, by feature and then by output."""
    features, *rest = _axes(fit, has_intercept).values()
    return [f"{name}, {output}" for name in features for output in rest[0]] if rest else features
