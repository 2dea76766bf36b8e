"""Generalized linear models, and quantile regression."""

from numbers import Real
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.sparse
from sklearn.metrics import d2_tweedie_score

from jaxreg import losses
from jaxreg._core.module import static
from jaxreg._core.status import Status
from jaxreg._linear.fit import fit
from jaxreg._penalties.elementwise import elastic_net, l1
from jaxreg.sklearn._base import FINITE, INNER_SHARE, RULES, Regressor, Samples, estimator, options
from jaxreg.sklearn._solve import Estimate, limits, sklearn_warnings, solve

_NEWTONS = "cd", "cd-gram", "cg", "cholesky"
_BARRIERS = 1e-2, 1e-4, 1e-6, 1e-8  # as shares of the mean of y


class _Family(losses.Loss):
    """Half the deviance, less a constant, of a variance μ^power. It serves the rarer models."""

    power: float = static()
    is_log: bool = static()

    def __call__(self, y: Any, z: Any) -> Any:
        log_mean = z if self.is_log else jnp.log(z)

        def integral(order: float) -> Any:  # of μ^(order − 1)
            return jnp.expm1(order * log_mean) / order if order else log_mean

        return integral(2 - self.power) - y * integral(1 - self.power)


def _positive_start(X: Any, weights: np.ndarray, size: float) -> np.ndarray:
    """Coefficients whose means are all positive, and average ``size``."""
    used = X[weights > 0]
    rule = {"A_ub": -used, "b_ub": -np.ones(used.shape[0]), "bounds": (None, None)}
    found = scipy.optimize.linprog(np.ravel(used.sum(axis=0)), **rule)
    if not found.success:
        raise ValueError(
            "with link='identity' every mean must be positive, and no coefficients do that for "
            "this X; use fit_intercept=True, or link='log'"
        )
    return np.asarray(found.x * size / np.average(X @ found.x, weights=weights))


@estimator
class _Generalized(Regressor):
    _has_many_targets: ClassVar[bool] = False
    _parameter_constraints: ClassVar[dict[str, Any]] = RULES | {
        "link": [options("auto", "identity", "log")],
        "power": [FINITE],
        "solver": [options("auto", "lbfgs", *(f"newton-{name}" for name in _NEWTONS))],
    }
    alpha: float = 1.0
    l1_ratio: float = 0.0
    fit_intercept: bool = True
    solver: str = "auto"
    max_iter: int = 100
    tol: float = 1e-4
    warm_start: bool = False
    verbose: Any = 0

    @property
    def _is_log(self) -> bool:
        return bool(self.link == "log" or (self.link == "auto" and self.power > 0))

    @property
    def _loss(self) -> losses.Loss:
        power = float(self.power)
        if self._is_log and 1 < power < 2:
            return losses.Tweedie(power)
        usual = {(0, False): losses.Squared, (1, True): losses.Poisson, (2, True): losses.Gamma}
        kind = usual.get((power, self._is_log))  # type: ignore[arg-type]
        return kind() if kind else _Family(power, self._is_log)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        rows = self._read(X, y, sample_weight)
        if (self.power > 0 and rows.y.min() < 0) or (self.power >= 2 and rows.y.min() <= 0):
            raise ValueError(
                f"Some value(s) of y are out of the valid range of the loss: {type(self).__name__} "
                f"with power {self.power:g} needs y {'>' if self.power >= 2 else '≥'} 0"
            )
        if self._is_log or self.power == 0:
            settings = {"fit_intercept": self.fit_intercept, **limits(self)}
            penalty = self.alpha * elastic_net(self.l1_ratio)
            solved = solve(rows, self._loss, penalty, self._warm_coef(), **settings)
        else:
            solved = self._solve_for_positive_means(rows)
        self.coef_, self.intercept_, self.n_iter_ = *solved[:2], int(solved.steps)
        return self

    def _solve_for_positive_means(self, rows: Samples) -> Estimate:
        """Under the identity link, the best fit may have means of 0, at rows where y is 0.

        A small y in their place is a barrier, which shrinks as in an interior point method.
        """
        features, dtype = rows.X.shape[1], rows.X.dtype
        X, y = rows.X.astype(float), rows.y.astype(float)
        size = np.average(abs(y), weights=rows.weights) or 1.0
        if self.fit_intercept:
            stack = scipy.sparse.hstack if scipy.sparse.issparse(X) else np.hstack
            X, coef = stack([X, np.ones((len(y), 1))]), np.append(np.zeros(features), size)
        else:
            coef = _positive_start(X, rows.weights, size)
        penalty = self.alpha * elastic_net(self.l1_ratio, weights=np.arange(len(coef)) < features)
        options = {"sample_weight": rows.weights, "fit_intercept": False, **limits(self)}
        steps = 0
        for barrier in _BARRIERS if self.power > 0 and not y.all() else [0]:
            with sklearn_warnings():
                result = fit(
                    X,
                    np.where(y == 0, barrier * size, y),
                    self._loss,
                    penalty,
                    start=coef,
                    **options,
                )
            coef, steps = result.coef, steps + result.steps
            if result.status in (Status.DIVERGED, Status.STALLED):
                raise ValueError(
                    f"with link='identity' and power={self.power:g} every mean must be positive, "
                    "and the best fit lies beyond that; use link='log'"
                )
        coef = coef.astype(dtype)
        return Estimate(coef[:features], coef[features:].sum(), steps, Estimate.of(result).gap)

    def predict(self, X: Any) -> Any:
        """The predicted mean."""
        z = self._linear_predictor(X)
        return np.exp(z) if self._is_log else z

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """D², the share of the deviance that the model explains."""
        if not 0 < self.power < 1:
            mean = self.predict(X)
            return float(d2_tweedie_score(y, mean, sample_weight=sample_weight, power=self.power))
        y, up, down = np.asarray(y, float), 2 - self.power, 1 - self.power  # which that one refuses
        own, null = (
            np.average(y**up / up / down - y * mean**down / down + mean**up / up, 0, sample_weight)
            for mean in (self.predict(X), np.average(y, 0, sample_weight))
        )
        return float(1 - own / null)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = isinstance(self.power, Real) and float(self.power) > 0
        return tags


@estimator
class PoissonRegressor(_Generalized):
    """Minimizes half the mean Poisson deviance + alpha·`jaxreg.elastic_net`, under the log link.

    >>> print(PoissonRegressor(alpha=0.1).fit(X, y).predict(X[:2]).round())
    [190.  89.]
    """

    power: ClassVar[float] = 1.0
    link: ClassVar[str] = "log"


@estimator
class GammaRegressor(_Generalized):
    """`PoissonRegressor`, with the Gamma deviance."""

    power: ClassVar[float] = 2.0
    link: ClassVar[str] = "log"


@estimator
class TweedieRegressor(_Generalized):
    """`PoissonRegressor`, with the deviance of a variance μ^``power``.

    ``link="auto"`` is the identity for a power ≤ 0, and the logarithm for any other.
    """

    power: float = 0.0
    link: str = "auto"


@estimator
class QuantileRegressor(Regressor):
    """Minimizes the mean pinball loss of ``quantile`` + alpha·‖w‖₁."""

    _has_many_targets: ClassVar[bool] = False
    _parameter_constraints: ClassVar[dict[str, Any]] = RULES | {
        "quantile": [INNER_SHARE],
        "solver": [options("highs", "highs-ds", "highs-ipm", "interior-point", "revised simplex")],
        "solver_options": [dict, None],
    }
    quantile: float = 0.5
    alpha: float = 1.0
    fit_intercept: bool = True
    solver: str = "highs"
    solver_options: Any = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        rows, loss = self._read(X, y, sample_weight), losses.Quantile(self.quantile)
        settings = {"max_steps": (self.solver_options or {}).get("maxiter")}
        solved = solve(rows, loss, self.alpha * l1(), fit_intercept=self.fit_intercept, **settings)
        self.coef_, self.intercept_, self.n_iter_ = *solved[:2], int(solved.steps)
        return self
