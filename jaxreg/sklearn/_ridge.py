"""Least squares and ridge regression."""

from dataclasses import field
from typing import Any, ClassVar, Self

import numpy as np
import scipy.linalg
import scipy.sparse
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.model_selection import check_cv

from jaxreg._analysis.leverage import leverage
from jaxreg._linear.problem import read_lams
from jaxreg._linear.ridge import ridge
from jaxreg._sweep.sweeps import path
from jaxreg.sklearn._base import NONNEGATIVE, RULES, Regressor, Samples, estimator, options
from jaxreg.sklearn._scoring import path_scores, score
from jaxreg.sklearn._solve import (
    Estimate,
    dense_if_small,
    is_small,
    limits,
    net,
    sklearn_warnings,
    solve,
)

_DIRECT = "auto", "svd", "cholesky"
_MOST_DENSE = 2**28  # entries of a sparse X that leave-one-out will make dense


def _ridge_path(rows: Samples, alphas: Any, fit_intercept: bool) -> Estimate:
    lams, (X, y, weights) = np.asarray(alphas) / rows.total, rows
    with sklearn_warnings():
        if scipy.sparse.issparse(X := dense_if_small(X)):
            shared = {"sample_weight": weights, "fit_intercept": fit_intercept}
            result = path(X, y, "squared", net(0), lams, **shared)  # type: ignore[arg-type]
        else:
            result = ridge(X, y, lams, fit_intercept, sample_weight=weights)
    return Estimate.of(result)


def _fit_ridge(model: Any, rows: Samples, alpha: float, is_direct: bool) -> Estimate:
    if is_direct and not model.positive and isinstance(dense_if_small(rows.X), np.ndarray):
        return Estimate(*(values[0] for values in _ridge_path(rows, [alpha], model.fit_intercept)))
    penalty = alpha / rows.total * net(0, model.positive)
    return solve(rows, "squared", penalty, fit_intercept=model.fit_intercept, **limits(model))


@estimator
class LinearRegression(Regressor):
    """Minimizes ‖y − Xw − b‖², with the least ‖w‖ where a dense X lacks full rank."""

    fit_intercept: bool = True
    copy_X: bool = True
    tol: float = 1e-6
    n_jobs: int | None = None
    positive: bool = False

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y, weights = rows = self._read(X, y, sample_weight)
        self.coef_, self.intercept_, *_ = _fit_ridge(self, rows, 0.0, is_direct=True)
        if isinstance(X, np.ndarray) and not self.positive:
            centred = X - self.fit_intercept * np.average(X, 0, weights)
            self.singular_ = scipy.linalg.svdvals(centred * np.sqrt(weights)[:, None])
            least = self.singular_[0] * max(X.shape) * np.finfo(X.dtype).eps
            self.rank_ = int(np.sum(self.singular_ > least))
        return self


@estimator
class Ridge(Regressor):
    """Minimizes ‖y − Xw − b‖² + alpha·‖w‖². ``alpha`` may have an entry for each target."""

    _parameter_constraints: ClassVar[dict[str, Any]] = RULES | {
        "alpha": [NONNEGATIVE, "array-like"],
        "solver": [options(*_DIRECT, "lsqr", "sparse_cg", "sag", "saga", "lbfgs")],
    }
    alpha: Any = field(default=1.0, kw_only=False)
    fit_intercept: bool = True
    copy_X: bool = True
    max_iter: int | None = None
    tol: float = 1e-4
    solver: str = "auto"
    positive: bool = False
    random_state: Any = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        rows, alphas = self._read(X, y, sample_weight), np.ravel(read_lams("alpha", self.alpha))
        Y = rows.y.reshape(len(rows.y), -1)
        if len(alphas) not in (1, Y.shape[1]):
            raise ValueError(f"alpha has {len(alphas)} entries, but y has {Y.shape[1]} targets")
        coef, intercept = np.empty((Y.shape[1], rows.X.shape[1]), Y.dtype), np.empty_like(Y[0])
        self.n_iter_ = np.empty(Y.shape[1], int)
        for alpha in np.unique(alphas):
            own = np.broadcast_to(alphas == alpha, len(coef))
            # Only the factorization finds the least norm among many solutions.
            is_direct = self.solver in _DIRECT or alpha == 0 or is_small(rows.X)
            solved = _fit_ridge(self, rows._replace(y=Y[:, own]), alpha, is_direct)
            coef[own], intercept[own], self.n_iter_[own], _ = solved
        self.coef_ = coef[0] if len(coef) == 1 else coef
        self.intercept_, self.solver_ = intercept.reshape(rows.y.shape[1:])[()], self.solver
        return self


class _Predictions(RegressorMixin, BaseEstimator):
    """Lets a scorer judge predictions that are already made."""

    def predict(self, X: Any) -> Any:
        return X


@estimator
class RidgeCV(Regressor):
    """`Ridge` at the best of ``alphas``, by exact leave-one-out unless ``cv`` is given."""

    _parameter_constraints: ClassVar[dict[str, Any]] = RULES | {
        "alphas": [NONNEGATIVE, "array-like"],
        "gcv_mode": [options("auto", "svd", "eigen"), None],
    }
    alphas: Any = field(default=(0.1, 1.0, 10.0), kw_only=False)
    fit_intercept: bool = True
    scoring: Any = None
    cv: Any = None
    gcv_mode: str | None = None
    store_cv_results: bool = False
    alpha_per_target: bool = False

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        rows, alphas = self._read(X, y, sample_weight), np.ravel(read_lams("alphas", self.alphas))
        if self.cv is None:
            scores = self._leave_one_out(rows, alphas)
        elif self.store_cv_results or self.alpha_per_target:
            raise ValueError("store_cv_results and alpha_per_target need cv=None")
        else:
            scores = np.mean(self._folds(rows, alphas, groups), axis=0)
        self.alpha_, self.best_score_ = alphas[scores.argmax(axis=0)], scores.max(axis=0)
        best = Ridge(self.alpha_, fit_intercept=self.fit_intercept, tol=1e-9).fit(*rows)
        self.coef_, self.intercept_ = best.coef_, best.intercept_
        return self

    def _folds(self, rows: Samples, alphas: np.ndarray, groups: Any) -> list[list[float]]:
        scores = []
        for train, test in check_cv(self.cv).split(rows.X, rows.y, groups):
            solved = _ridge_path(rows.only(train), alphas, self.fit_intercept)
            scores.append(path_scores(Ridge(), self.scoring, solved, rows, test))
        return scores

    def _leave_one_out(self, rows: Samples, alphas: np.ndarray) -> np.ndarray:
        """Unlike in `jaxreg.loo`, it is ``alpha`` and not λ that stays fixed as a row leaves."""
        X, y, weights = rows
        if not alphas.all():
            raise ValueError("alphas must be > 0 for leave-one-out; or pass cv")
        if scipy.sparse.issparse(X) and X.shape[0] * X.shape[1] > _MOST_DENSE:
            raise ValueError(f"leave-one-out would make X of shape {X.shape} dense; pass cv")
        X = np.asarray(X.toarray() if scipy.sparse.issparse(X) else X, float)
        shares, Y = weights / rows.total, y.reshape(len(y), -1).astype(float)
        curvature = np.full(X.shape[1], np.median(alphas) / rows.total)
        give = leverage(X[:, None], np.ones((len(X), 1, 1)), shares, curvature, self.fit_intercept)
        moves, scores, results = give.moves[:, 0], [], []
        projections = (moves.T * shares) @ Y
        for alpha in alphas:
            gains = give.gains(alpha / np.median(alphas))
            with np.errstate(divide="ignore", invalid="ignore"):  # a lone row has no others
                misses = (Y - (moves * gains) @ projections) / (1 - shares * (moves**2 @ gains))[
                    :, None
                ]
            result = weights[:, None] * misses**2 if self.scoring is None else Y - misses
            scores.append(self._score(result, Y, weights))
            results += [result.reshape(y.shape)] * self.store_cv_results
        if self.store_cv_results:
            self.cv_results_ = np.stack(results, axis=-1)
        return np.array(scores)

    def _score(self, result: np.ndarray, Y: np.ndarray, weights: np.ndarray) -> Any:
        is_apart = self.alpha_per_target and Y.shape[1] > 1
        if self.scoring is None:
            return -result.mean(axis=0 if is_apart else None)
        pairs = zip(result.T, Y.T, strict=True) if is_apart else [(result.squeeze(), Y.squeeze())]
        scores = [score(_Predictions(), self.scoring, z, y, weights) for z, y in pairs]
        return scores if is_apart else scores[0]
