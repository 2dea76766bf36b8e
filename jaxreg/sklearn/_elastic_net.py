"""The lasso and the elastic net."""

from dataclasses import field
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
from sklearn.model_selection import check_cv

from jaxreg._linear.problem import read_lams
from jaxreg._sweep.sweeps import cross_validate
from jaxreg.sklearn._base import COUNT, POSITIVE, RULES, SHARE, Regressor, Samples, estimator
from jaxreg.sklearn._solve import Estimate, limits, net, sklearn_warnings, solve


@estimator
class _Net(Regressor):
    fit_intercept: bool = True
    copy_X: bool = True
    max_iter: int = 1000
    tol: float = 1e-4
    positive: bool = False
    random_state: Any = None
    selection: str = "cyclic"


@estimator
class _FixedNet(_Net):
    alpha: float = field(default=1.0, kw_only=False)
    precompute: Any = False
    warm_start: bool = False

    def fit(self, X: Any, y: Any, sample_weight: Any = None, check_input: bool = True) -> Self:
        rows = self._read(X, y, sample_weight)
        penalty = self.alpha * net(self.l1_ratio, self.positive)
        options = {"fit_intercept": self.fit_intercept, **limits(self)}
        coef, self.intercept_, steps, gap = solve(
            rows, "squared", penalty, self._warm_coef(), **options
        )
        if rows.y.shape[1:] == (1,):
            coef, steps, gap = coef[0], steps[0], gap[0]
        self.coef_, self.n_iter_, self.dual_gap_ = coef, steps.tolist(), gap
        return self

    @property
    def sparse_coef_(self) -> Any:
        """``coef_`` as a sparse matrix."""
        return scipy.sparse.csr_array(np.atleast_2d(self.coef_))


@estimator
class Lasso(_FixedNet):
    """Minimizes ‖y − Xw − b‖²/2N + alpha·‖w‖₁."""

    l1_ratio: ClassVar[float] = 1.0


@estimator
class ElasticNet(_FixedNet):
    """Minimizes ‖y − Xw − b‖²/2N + alpha·(r·‖w‖₁ + (1 − r)/2·‖w‖²), for r = ``l1_ratio``."""

    l1_ratio: float = 0.5


@estimator
class _ChosenNet(_Net):
    _has_many_targets: ClassVar[bool] = False
    _parameter_constraints: ClassVar[dict[str, Any]] = RULES | {
        "alphas": [COUNT, "array-like"],
        "eps": [POSITIVE],
        "l1_ratio": [SHARE, "array-like"],
    }
    eps: float = 1e-3
    alphas: Any = 100
    precompute: Any = "auto"
    cv: Any = None
    verbose: Any = 0
    n_jobs: int | None = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        X, y, weights = rows = self._read(X, y, sample_weight)
        ratios, folds = np.atleast_1d(self.l1_ratio), list(check_cv(self.cv).split(X, y, groups))
        grids = np.array([self._grid(rows, ratio) for ratio in ratios])
        options = {"sample_weight": weights, "fit_intercept": self.fit_intercept, **limits(self)}
        with sklearn_warnings():
            sweeps = [
                cross_validate(
                    X,
                    y,
                    "squared",
                    net(ratio, self.positive),
                    grid,
                    folds,
                    **options,
                )
                for ratio, grid in zip(ratios, grids, strict=True)
            ]
        errors = np.array([sweep.scores.T for sweep in sweeps])
        i, j = np.unravel_index(np.nanmean(errors, axis=2).argmin(), grids.shape)
        self.coef_, self.intercept_, steps, self.dual_gap_ = Estimate.of(sweeps[i].path[j])
        self.alpha_, self.n_iter_, self.mse_path_ = grids[i, j], int(steps), errors.squeeze()
        self.alphas_ = grids if len(ratios) > 1 and isinstance(self.alphas, Integral) else grids[0]
        if "l1_ratio" in self.get_params():
            self.l1_ratio_ = ratios[i]
        return self

    def _grid(self, rows: Samples, ratio: float) -> Any:
        if not isinstance(self.alphas, Integral):
            return np.sort(np.ravel(read_lams("alphas", self.alphas)))[::-1]
        if ratio == 0:
            raise ValueError("with l1_ratio=0 no alpha zeroes the coefficients, so give alphas")
        shares = rows.weights / rows.total
        correlations = (shares * (rows.y - self.fit_intercept * shares @ rows.y)) @ rows.X
        top = (correlations if self.positive else np.abs(correlations)).max() / ratio
        least, count = np.finfo(float).resolution, int(self.alphas)
        return np.geomspace(top, top * self.eps, count) if top > least else np.full(count, least)


@estimator
class LassoCV(_ChosenNet):
    """`Lasso` at the ``alpha`` with the least cross-validated squared error."""

    l1_ratio: ClassVar[float] = 1.0


@estimator
class ElasticNetCV(_ChosenNet):
    """`ElasticNet` at the best ``alpha``, and the best of one or several ``l1_ratio``."""

    l1_ratio: Any = 0.5
