"""Linear models by stochastic gradient descent."""

import itertools
from collections.abc import Iterator
from dataclasses import field
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
import scipy.special
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import train_test_split
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets, unique_labels

from jaxreg._core.boundary import warn
from jaxreg._core.resources import require_room
from jaxreg.sklearn._base import (
    COUNT,
    COUNT_OR_ZERO,
    INNER_SHARE,
    NONNEGATIVE,
    POSITIVE,
    RULES,
    SHARE,
    Estimator,
    LabelEstimator,
    Regressor,
    Samples,
    Sparsifiable,
    estimator,
    options,
)
from jaxreg.sklearn._epochs import (
    LOSSES,
    REGRESSION_LOSSES,
    EpochSettings,
    EpochState,
    by_rows,
    run_epoch,
    slope_at,
)
from jaxreg.sklearn._shuffle import draw_seeds, orders
from jaxreg.sklearn._solve import sklearn_warnings

_COPIES = 4  # of the coefficients, at least: those shown, the iterate, its mean and its L1 debt
_RULES = RULES | {
    "average": ["boolean", COUNT_OR_ZERO],
    "epsilon": [NONNEGATIVE],
    "eta0": [POSITIVE],
    "l1_ratio": [SHARE, None],
    "learning_rate": [options("constant", "optimal", "invscaling", "adaptive")],
    "loss": [options(*LOSSES)],
    "max_iter": [COUNT],
    "n_iter_no_change": [COUNT],
    "penalty": [options("l1", "l2", "elasticnet"), None],
    "power_t": [Real],
    "tol": [NONNEGATIVE, None],
    "validation_fraction": [INNER_SHARE],
}


@estimator
class _Stochastic(Sparsifiable, Estimator):
    _parameter_constraints: ClassVar[dict[str, Any]] = _RULES
    penalty: str | None = "l2"
    alpha: float = 1e-4
    l1_ratio: Any = 0.15
    fit_intercept: bool = True
    max_iter: int = 1000
    tol: float | None = 1e-3
    shuffle: bool = True
    verbose: Any = 0
    random_state: Any = None
    eta0: float = 0.01
    early_stopping: bool = False
    validation_fraction: float = 0.1
    n_iter_no_change: int = 5
    warm_start: bool = False

    def _settings(self) -> EpochSettings:
        ratio = {"l1": 1, "elasticnet": self.l1_ratio}.get(str(self.penalty), 0)
        if ratio is None:
            raise ValueError("penalty='elasticnet' needs an l1_ratio")
        schedule = self.eta0, 0.0, self.power_t * (self.learning_rate == "invscaling")
        if self.learning_rate == "optimal":  # Bottou's: the first step suits a typical weight
            if self.alpha == 0:
                raise ValueError("alpha must be > 0 with learning_rate='optimal'")
            typical = self.alpha**-0.25
            first = typical / max(1, slope_at(self.loss, 1.0, -typical, self.epsilon))
            schedule = 1 / self.alpha, 1 / (first * self.alpha) - 1, 1
        alpha = self.alpha * (self.penalty is not None)
        strengths, start = (alpha * ratio, alpha * (1 - ratio)), float(self.average) or np.inf
        return EpochSettings(*schedule, *strengths, self.epsilon, self.fit_intercept, start)

    def _read_more(self, X: Any, y: Any, sample_weight: Any) -> Samples:
        if self.early_stopping:
            raise ValueError("early_stopping should be False with partial_fit")
        return self._read(X, y, sample_weight, reset=not hasattr(self, "t_"))

    def _restart(self, count: int, coef: Any, intercept: Any) -> None:
        """Begin ``count`` models at the given values, else the last fit's if warm, else 0."""
        if (warm := self._warm_coef()) is not None:
            coef = warm if coef is None else coef
            intercept = self.intercept_ if intercept is None else intercept
        size = count * self.n_features_in_
        remedy = "drop the columns that are empty or rare"
        require_room(f"{size:,} coefficients and their copies", _COPIES * size, float, remedy)
        start = np.zeros((count, self.n_features_in_ + 1))
        for name, given, part in (
            ("coef", coef, start[:, :-1]),
            ("intercept", intercept, start[:, -1]),
        ):
            if given is not None:
                if np.size(given) != part.size:
                    raise ValueError(
                        f"{name}_init must have shape {part.shape}, not {np.shape(given)}"
                    )
                part[...] = np.reshape(given, part.shape)
        self._iterates, self.t_ = start, 1.0
        self._publish(start, np.dtype(float))

    def _publish(self, values: np.ndarray, dtype: Any) -> None:
        coef, self.intercept_ = values[:, :-1].astype(dtype), values[:, -1].astype(dtype)
        self.coef_ = coef[0] if isinstance(self, Regressor) else coef

    def _train(self, problems: list[Samples], strata: Any, is_partial: bool) -> Self:
        """Carry on each of the models, on its own targets and weights."""
        held_out = np.zeros(len(problems[0].y), bool)
        if self.early_stopping:
            options = {"test_size": self.validation_fraction, "random_state": self.random_state}
            held_out[train_test_split(np.arange(len(held_out)), stratify=strata, **options)[1]] = 1
            if not problems[0].weights[held_out].any():
                raise ValueError("the validation rows all have weight 0; change random_state")
        seeds = draw_seeds(self.random_state, len(problems), strata is not None)
        coef = self.coef_.toarray() if scipy.sparse.issparse(self.coef_) else self.coef_
        shown, zero = np.c_[np.atleast_2d(coef), self.intercept_].astype(float), np.zeros(())
        X, ends, counts = by_rows(problems[0].X), [], []
        for rows, seed, w, mean in zip(
            problems, seeds, self._iterates if self.average else shown, shown, strict=True
        ):
            state = EpochState(w, mean, np.array(self.t_), zero, np.zeros_like(w), zero)
            epochs = orders(len(held_out), seed if self.shuffle else None)
            epochs = itertools.islice(epochs, 1 if is_partial else self.max_iter)
            rows = Samples(X, *(np.require(part, float, ["C", "A"]) for part in rows[1:]))
            state, count = self._descend(state, rows, held_out, epochs)
            ends.append(state)
            counts.append(count)
        self.n_iter_ = max(counts)
        self.t_ += self.n_iter_ * len(problems[0].y)
        self._iterates = np.array([end.w for end in ends])
        is_averaged = 0 < self.average < self.t_
        self._publish(
            np.array([end.mean for end in ends]) if is_averaged else self._iterates,
            problems[0].y.dtype if isinstance(self, Regressor) else problems[0].X.dtype,
        )
        if not is_partial and self.tol is not None and self.n_iter_ == self.max_iter:
            with sklearn_warnings():
                warn("Maximum number of iteration reached before convergence; raise max_iter.")
        return self

    def _descend(
        self, state: EpochState, rows: Samples, held_out: np.ndarray, epochs: Iterator[np.ndarray]
    ) -> tuple[EpochState, int]:
        settings, best, stale = self._settings(), np.inf, 0
        X, y, weights = (values[held_out] for values in rows) if held_out.any() else rows
        for epoch, order in enumerate(epochs, 1):
            state = run_epoch(self.loss, settings, state, rows, order[~held_out[order]])
            if not np.isfinite(state.w).all():
                raise ValueError(f"the weights overflowed in epoch {epoch}; scale X, or lower eta0")
            badness = state.objective / len(order)
            if held_out.any():
                z = X @ state.w[:-1] + state.w[-1]
                judge, guess = (
                    (r2_score, z)
                    if isinstance(self, Regressor)
                    else (accuracy_score, 2 * (z > 0) - 1)
                )
                badness = -judge(y, guess, sample_weight=weights)
            stale = stale + 1 if self.tol is not None and badness > best - self.tol else 0
            best = min(best, badness)
            if stale >= self.n_iter_no_change:
                if self.learning_rate != "adaptive" or settings.rate <= 1e-6:
                    break
                settings, stale = settings._replace(rate=settings.rate / 5), 0
        return state, epoch


@estimator
class SGDRegressor(Regressor, _Stochastic):
    """Minimizes mean ``loss`` + ``alpha``·``penalty`` one row at a time, with no certificate."""

    _has_many_targets: ClassVar[bool] = False
    _parameter_constraints: ClassVar[dict[str, Any]] = _RULES | {
        "loss": [options(*REGRESSION_LOSSES)]
    }
    loss: str = field(default="squared_error", kw_only=False)
    epsilon: float = 0.1
    learning_rate: str = "invscaling"
    power_t: float = 0.25
    average: Any = False

    def fit(
        self,
        X: Any,
        y: Any,
        coef_init: Any = None,
        intercept_init: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        rows = self._read(X, y, sample_weight)
        self._restart(1, coef_init, intercept_init)
        return self._train([rows], None, is_partial=False)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One more epoch, on these rows."""
        rows = self._read_more(X, y, sample_weight)
        if not hasattr(self, "t_"):
            self._restart(1, None, None)
        return self._train([rows], None, is_partial=True)


@estimator
class _StochasticClassifier(LabelEstimator, _Stochastic):
    class_weight: Any = None
    n_jobs: int | None = None

    def fit(
        self,
        X: Any,
        y: Any,
        coef_init: Any = None,
        intercept_init: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        rows = self._read(X, y, sample_weight)
        check_classification_targets(rows.y)
        self.classes_ = np.unique(rows.y)
        problems = self._problems(rows)
        self._restart(len(problems), coef_init, intercept_init)
        return self._train(problems, rows.y, is_partial=False)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """One more epoch, on these rows. The first call needs all the ``classes``."""
        rows = self._read_more(X, y, sample_weight)
        if self.class_weight == "balanced":
            raise ValueError("class_weight='balanced' needs all the rows; give partial_fit a dict")
        if classes is not None:
            given = unique_labels(classes)
            if not np.array_equal(given, getattr(self, "classes_", given)):
                raise ValueError(
                    f"classes must be those of the last call, {self.classes_}, not {given}"
                )
            self.classes_ = given
        elif not hasattr(self, "classes_"):
            raise ValueError("classes must be passed on the first call to partial_fit")
        problems = self._problems(rows)
        if not hasattr(self, "t_"):
            self._restart(len(problems), None, None)
        return self._train(problems, rows.y, is_partial=True)

    def _problems(self, rows: Samples) -> list[Samples]:
        """Against the rest, only a class's own rows take its weight."""
        self._require_classes()
        factors = self._class_weights(rows.y, None)  # it refuses labels that are not in classes_
        codes = np.searchsorted(self.classes_, rows.y)
        targets = self._one_versus_rest(codes).reshape(len(codes), -1).T
        weighted = rows.weights * factors[codes]
        return [
            Samples(
                rows.X,
                2.0 * target - 1,
                np.where(target | (len(targets) == 1), weighted, rows.weights),
            )
            for target in targets
        ]


def _has_probabilities(model: Any) -> bool:
    return model.loss in ("log_loss", "modified_huber")


@estimator
class SGDClassifier(_StochasticClassifier):
    """`SGDRegressor`'s method for labels, with each class against the rest."""

    loss: str = field(default="hinge", kw_only=False)
    epsilon: float = 0.1
    learning_rate: str = "optimal"
    power_t: float = 0.5
    average: Any = False

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> Any:
        """Probabilities of shape (rows, classes), under the log or the modified Huber loss."""
        z = self.decision_function(X)
        z = np.c_[-z, z] if z.ndim == 1 else z
        odds = scipy.special.expit(z) if self.loss == "log_loss" else np.clip(z, -1, 1) + 1
        odds[~odds.any(axis=1)] = 1
        return odds / odds.sum(axis=1, keepdims=True)

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> Any:
        """The logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))


@estimator
class Perceptron(_StochasticClassifier):
    """The perceptron: w ← w + eta0·y·x at each mistake."""

    loss: ClassVar[str] = "perceptron"
    learning_rate: ClassVar[str] = "constant"
    epsilon: ClassVar[float] = 0.0
    power_t: ClassVar[float] = 0.0
    average: ClassVar[bool] = False
    penalty: str | None = None
    eta0: float = 1.0
    random_state: Any = 0
