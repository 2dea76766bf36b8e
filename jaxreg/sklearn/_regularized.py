"""Estimators for any loss and penalty of the library."""

from dataclasses import field
from typing import Any, ClassVar, Self

import numpy as np
import scipy.special
from sklearn.utils.metaestimators import available_if

from jaxreg import losses
from jaxreg._penalties.elementwise import l2
from jaxreg._penalties.penalty import Penalty
from jaxreg.losses._links import log_odds, predicted_mean
from jaxreg.sklearn._base import (
    NONNEGATIVE,
    RULES,
    Estimator,
    LabelEstimator,
    Regressor,
    Samples,
    estimator,
    log_probabilities,
)
from jaxreg.sklearn._solve import Estimate, limits, solve


@estimator
class _Regularized(Estimator):
    _parameter_constraints: ClassVar[dict[str, Any]] = RULES | {
        "loss": [str, callable],
        "penalty": [Penalty, None],
        "tol": [NONNEGATIVE, None],
    }
    loss: Any = field(default="squared", kw_only=False)
    penalty: Penalty | None = field(default=None, kw_only=False)
    alpha: float = 0.01
    fit_intercept: bool = True
    standardize: bool = False
    tol: float | None = None
    max_iter: int | None = None
    warm_start: bool = False

    def _solve(self, rows: Samples, loss: Any) -> Estimate:
        penalty = self.alpha * (l2() if self.penalty is None else self.penalty)
        settings = {"fit_intercept": self.fit_intercept, "standardize": self.standardize}
        solved = solve(rows, loss, penalty, self._warm_coef(), **settings, **limits(self))
        self.n_iter_ = int(solved.steps.max())
        return solved


@estimator
class RegularizedRegressor(Regressor, _Regularized):
    """Minimizes mean ``loss`` + ``alpha``·``penalty``, as `jaxreg.fit` does; by default with L2.

    >>> model = RegularizedRegressor("absolute", jr.l1(), alpha=0.012).fit(X, y)
    >>> model.coef_.nonzero()
    (array([2, 3, 6, 8]),)
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        rows = self._read(X, y, sample_weight)
        if losses._as_loss(self.loss)._is_classifier:
            raise ValueError(f"loss={self.loss!r} is for RegularizedClassifier")
        self.coef_, self.intercept_, *_ = self._solve(rows, self.loss)
        return self

    def predict(self, X: Any) -> Any:
        """The predicted mean: the loss's inverse link of ``X @ coef_.T + intercept_``."""
        return predicted_mean(losses._as_loss(self.loss), self._linear_predictor(X))


def _has_probabilities(model: Any) -> bool:
    return isinstance(losses._as_loss(model.loss), losses.Logistic | losses.Multinomial)


@estimator
class RegularizedClassifier(LabelEstimator, _Regularized):
    """Minimizes mean ``loss`` + ``alpha``·``penalty``, as `jaxreg.fit` does; by default with L2.

    With more than two classes, ``"logistic"`` is multinomial, and other losses, its subclasses
    too, set each class against the rest. A function ``loss(y, z)`` sees y as 0 or 1.
    """

    loss: Any = field(default="logistic", kw_only=False)
    class_weight: Any = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        rows, loss = self._read_labels(X, y, sample_weight), losses._as_loss(self.loss)
        if isinstance(loss, losses.Ordinal):
            raise ValueError("RegularizedClassifier has no cuts; for the ordinal loss use jr.fit")
        rows = rows.with_every_class()
        if isinstance(loss, losses.Logistic) and loss._is_built_in and len(self.classes_) > 2:
            loss = losses.Multinomial()
        if not isinstance(loss, losses.Multinomial):
            rows = rows._replace(y=self._one_versus_rest(rows.y))
        coef, intercept, *_ = self._solve(rows, loss)
        self.coef_, self.intercept_ = np.atleast_2d(coef), np.atleast_1d(intercept)
        return self

    def decision_function(self, X: Any) -> Any:
        """Scores of shape (rows, classes), or (rows,) for the second of two classes."""
        z = log_odds(losses._as_loss(self.loss), super().decision_function(X))
        return z[:, 1] - z[:, 0] if z.shape[1:] == (2,) else z

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> Any:
        """Probabilities of shape (rows, classes), under the logistic or multinomial loss."""
        z, loss = self.decision_function(X), losses._as_loss(self.loss)
        if z.ndim == 2 and not (loss._is_built_in or loss._is_joint):  # each against the rest
            z = scipy.special.log_expit(z)
        return np.exp(log_probabilities(z))
