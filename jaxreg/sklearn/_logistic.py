"""Logistic regression, for two classes or more."""

from numbers import Integral
from typing import Any, ClassVar, Self

import jax
import numpy as np
import scipy.sparse
from sklearn.model_selection import check_cv

from jaxreg._linear.problem import read_lams
from jaxreg._sweep.sweeps import path
from jaxreg.sklearn._base import (
    COUNT,
    COUNT_OR_ZERO,
    POSITIVE,
    POSITIVE_OR_INFINITE,
    RULES,
    SHARE,
    LabelEstimator,
    Samples,
    Sparsifiable,
    estimator,
    log_probabilities,
    options,
)
from jaxreg.sklearn._scoring import knowing_classes, path_scores, score
from jaxreg.sklearn._solve import (
    Estimate,
    limits,
    net,
    sklearn_warnings,
    solve,
    warn_of_no_steps,
)

_SOLVERS = (
    "auto",
    "lbfgs",
    "liblinear",
    "newton-cg",
    "newton-cholesky",
    "newton-cd",
    "newton-cd-gram",
    "sag",
    "saga",
)
_UNSET = options("deprecated", "warn")  # scikit-learn's own marks for a default


def _is_set(value: Any) -> bool:
    return value is not None and not isinstance(value, str)


def _stack(trees: Any) -> Any:
    return jax.tree.map(lambda *values: np.stack(values), *trees)


@estimator
class _Logistic(Sparsifiable, LabelEstimator):
    _parameter_constraints: ClassVar[dict[str, Any]] = RULES | {
        "alphas": [COUNT, "array-like"],
        "C": [POSITIVE_OR_INFINITE, None, _UNSET],
        "Cs": [COUNT, "array-like", None, _UNSET],
        "dual": ["boolean", _UNSET],
        "intercept_scaling": [POSITIVE, _UNSET],
        "l1_ratio": [SHARE, None],
        "l1_ratios": ["array-like", None, _UNSET],
        "penalty": [options("l1", "l2", "elasticnet"), None, _UNSET],
        "solver": [options(*_SOLVERS)],
        "use_legacy_attributes": ["boolean", _UNSET],
    }
    penalty: str | None = "deprecated"
    dual: Any = False
    tol: float = 1e-4
    fit_intercept: bool = True
    intercept_scaling: Any = 1.0
    class_weight: Any = None
    random_state: Any = None
    solver: str = "auto"
    max_iter: int = 100
    verbose: Any = 0
    n_jobs: int | None = None

    def _ratios(self, given: Any) -> np.ndarray:
        """The shares of L1, which the older ``penalty`` overrides."""
        if self.penalty == "elasticnet" and not _is_set(given):
            raise ValueError("penalty='elasticnet' needs an L1 ratio")
        ratios = {"l1": 1, "l2": 0}.get(self.penalty or "l2", given if _is_set(given) else 0)
        return np.atleast_1d(ratios).astype(float)

    @property
    def _ones(self) -> float:
        """The value of a column that stands for liblinear's penalized intercept; else 0."""
        scaling = self.intercept_scaling if _is_set(self.intercept_scaling) else 1.0
        return float(scaling * (self.solver == "liblinear" and self.fit_intercept))

    def _problem(self, rows: Samples) -> tuple[Samples, str, dict[str, Any]]:
        """The rows, the loss and the options to solve with."""
        is_binary, X = len(self.classes_) == 2, rows.X
        if self.solver == "liblinear" and not is_binary:
            raise ValueError("solver='liblinear' takes two classes only; use another solver")
        if self._ones:
            parts = [X, np.full((X.shape[0], 1), self._ones, X.dtype)]
            X = scipy.sparse.hstack(parts, "csr") if scipy.sparse.issparse(X) else np.hstack(parts)
        settings = {"fit_intercept": self.fit_intercept and not self._ones, **limits(self)}
        loss = "logistic" if is_binary else "multinomial"
        return rows._replace(X=X).with_every_class(), loss, settings

    def _by_class(self, solved: Estimate) -> Estimate:
        """With an axis of classes, of one for two classes, and the intercept in its place."""
        coef, intercept = solved.coef, solved.intercept
        if self._ones:
            coef, intercept = coef[..., :-1], self._ones * coef[..., -1]
        if len(self.classes_) == 2:
            coef, intercept = coef[..., None, :], np.asarray(intercept)[..., None]
        return solved._replace(coef=coef, intercept=intercept)

    def _fit_at(self, rows: Samples, alpha: float, ratio: float, start: Any = None) -> Any:
        rows, loss, settings = self._problem(rows)
        if start is not None and self._ones:
            start = np.c_[start, self.intercept_ / self._ones]
        solved = solve(rows, loss, alpha / rows.total * net(ratio), start, **settings)
        self.coef_, self.intercept_, steps, _ = self._by_class(solved)
        return steps

    def predict_log_proba(self, X: Any) -> Any:
        """The logarithm of `predict_proba`."""
        return log_probabilities(self.decision_function(X))

    def predict_proba(self, X: Any) -> Any:
        """Probabilities of shape (rows, classes)."""
        return np.exp(self.predict_log_proba(X))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = self.solver != "liblinear"
        return tags


@estimator
class LogisticRegression(_Logistic):
    """Minimizes Σ log loss + alpha·(r·‖w‖₁ + (1 − r)/2·‖w‖²), for r = ``l1_ratio``.

    Give either ``alpha`` or ``C`` = 1/alpha.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = _Logistic._parameter_constraints | {
        "max_iter": [COUNT_OR_ZERO, None]
    }
    alpha: float = 1.0
    C: Any = None
    l1_ratio: float | None = 0.0
    warm_start: bool = False

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        rows = self._read_labels(X, y, sample_weight)
        if _is_set(self.C) and self.alpha != 1:
            raise ValueError("give alpha or C, not both: C is 1/alpha")
        alpha = 0 if self.penalty is None else 1 / self.C if _is_set(self.C) else self.alpha
        ratio, start = self._ratios(self.l1_ratio)[0], self._warm_coef()
        steps = 0
        if self.max_iter != 0:
            steps = self._fit_at(rows, alpha, ratio, start)
        else:
            warn_of_no_steps()
            if start is None:
                self._zero_model(rows)
        self.n_iter_ = np.array([steps])
        return self


@estimator
class LogisticRegressionCV(_Logistic):
    """`LogisticRegression` at the best of ``alphas`` (or ``Cs``) and ``l1_ratios``.

    ``scores_`` and ``n_iter_`` have the axes (fold, L1 ratio, alpha).
    """

    alphas: Any = 10
    Cs: Any = None
    l1_ratios: Any = (0.0,)
    cv: Any = None
    scoring: Any = None
    refit: bool = True
    use_legacy_attributes: Any = False

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        rows = self._read_labels(X, y, sample_weight)
        if self.use_legacy_attributes is True or self.penalty is None:
            raise ValueError("use_legacy_attributes=True and penalty=None are not supported")
        self.alphas_, self.l1_ratios_ = self._grid(), self._ratios(self.l1_ratios)
        folds = check_cv(self.cv, rows.y, classifier=True).split(rows.X, rows.y, groups)
        results = _stack(
            _stack(self._fold(rows, ratio, *fold) for ratio in self.l1_ratios_) for fold in folds
        )
        (coef, intercept, self.n_iter_, _), self.scores_ = results
        both = np.concatenate([coef, intercept[..., None]], axis=-1)
        self.coefs_paths_ = both if self.fit_intercept else coef
        scores = self.scores_.reshape(len(coef), -1)
        best = scores.sum(axis=0).argmax() if self.refit else scores.argmax(axis=1)
        i, j = np.unravel_index(best, self.scores_.shape[1:])
        self.alpha_, self.l1_ratio_ = (
            float(self.alphas_[j].mean()),
            float(self.l1_ratios_[i].mean()),
        )
        with np.errstate(divide="ignore"):
            self.Cs_ = 1 / self.alphas_
        self.C_ = float(self.Cs_[j].mean())
        if self.refit:
            self._fit_at(rows, self.alpha_, self.l1_ratio_)
        else:
            chosen = both[np.arange(len(both)), i, j].mean(axis=0)
            self.coef_, self.intercept_ = chosen[:, :-1], chosen[:, -1]
        return self

    def _grid(self) -> Any:
        if _is_set(self.Cs) and not np.array_equal(self.alphas, 10):
            raise ValueError("give alphas or Cs, not both: C is 1/alpha")
        given = self.Cs if _is_set(self.Cs) else self.alphas
        if isinstance(given, Integral):
            return np.logspace(4, -4, int(given))
        return np.ravel(read_lams("alphas", 1 / np.asarray(given) if _is_set(self.Cs) else given))

    def _fold(
        self, rows: Samples, ratio: float, train: Any, test: Any
    ) -> tuple[Estimate, np.ndarray]:
        own, loss, settings = self._problem(rows.only(train))
        (X, y, weights), lams = own, self.alphas_ / own.total
        with sklearn_warnings():
            fits = path(X, y, loss, net(ratio), lams, sample_weight=weights, **settings)
        solved, shell = self._by_class(Estimate.of(fits)), LogisticRegression()
        shell.classes_, labelled = self.classes_, rows._replace(y=self.classes_[rows.y])
        scorer = knowing_classes(self._scoring, self.classes_)
        return solved, np.array(path_scores(shell, scorer, solved, labelled, test))

    @property
    def _scoring(self) -> Any:
        return "accuracy" if self.scoring in (None, "warn") else self.scoring

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The score by ``scoring``."""
        return score(self, self._scoring, X, y, sample_weight)
