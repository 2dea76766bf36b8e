"""The generalized linear and quantile estimators, against scikit-learn's."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse
from sklearn import linear_model
from support import N, close, cvx_fit, cvx_solve, problem

import jaxreg.sklearn as models

X, Y = problem("gamma")
WEIGHTS = np.random.default_rng(0).integers(0, 4, N)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("PoissonRegressor", {}),
        ("PoissonRegressor", {"alpha": 0, "fit_intercept": False}),
        ("GammaRegressor", {"alpha": 0.1}),
        *(("TweedieRegressor", {"power": power}) for power in (0, 0.5, 1, 1.3, 2, 3)),
        ("TweedieRegressor", {"power": 0, "link": "log"}),
        ("TweedieRegressor", {"power": 1, "link": "identity", "alpha": 3}),
        ("TweedieRegressor", {"power": -1, "alpha": 30}),
    ],
    ids=str,
)
def test_generalized_models_agree(name, settings):
    theirs = getattr(linear_model, name)(**settings, tol=1e-10, max_iter=1000).fit(X, Y, WEIGHTS)
    for form in (X, scipy.sparse.csr_array(X)):
        ours = getattr(models, name)(**settings, tol=1e-10).fit(form, Y, WEIGHTS)
        close(ours.coef_, theirs.coef_, 1e-5)
        close(ours.predict(form), theirs.predict(X), 1e-5)
        assert ours.score(form, Y, WEIGHTS) == pytest.approx(theirs.score(X, Y, WEIGHTS), 1e-5)
    close(getattr(models, name)(**settings).fit(X, Y, WEIGHTS).coef_, theirs.coef_, 1e-3)


@pytest.mark.parametrize(
    "settings",
    [{"alpha": 0.05}, {"quantile": 0.83, "alpha": 0}, {"alpha": 0.01, "fit_intercept": False}],
    ids=str,
)
def test_quantile_regression_agrees(settings):
    theirs = linear_model.QuantileRegressor(**settings).fit(X, Y, WEIGHTS)
    ours = models.QuantileRegressor(**settings).fit(X, Y, WEIGHTS)
    close(ours.coef_, theirs.coef_, 1e-6)
    close(ours.predict(X), theirs.predict(X), 1e-6)


@pytest.mark.parametrize("family", ["Poisson", "Gamma", "Tweedie", "Quantile"])
def test_the_parameters_are_scikit_learns(family):
    ours, theirs = (getattr(module, f"{family}Regressor")() for module in (models, linear_model))
    newer = {"l1_ratio": 0.0, "solver": "auto"} if family != "Quantile" else {}  # since 1.10
    assert ours.get_params() == theirs.get_params() | newer


def test_an_l1_ratio_mixes_the_penalties():
    def net(w):
        return 0.2 * (0.7 * cp.norm1(w) + 0.15 * cp.sum_squares(w)), []

    model = models.GammaRegressor(alpha=0.2, l1_ratio=0.7, tol=1e-10).fit(X, Y)
    close(model.coef_, cvx_fit(X, Y, "gamma", net)[1], 1e-4)


@pytest.mark.parametrize(
    ("model", "low"),
    [
        (models.PoissonRegressor(), -1),
        (models.GammaRegressor(), 0),
        (models.TweedieRegressor(power=3), 0),
    ],
)
def test_a_target_outside_the_family_is_refused(model, low):
    with pytest.raises(ValueError, match="out of the valid range"):
        model.fit(X, np.r_[low, Y[1:]])


@pytest.mark.parametrize("fit_intercept", [False, True])
def test_the_identity_link_keeps_every_mean_positive(fit_intercept):
    rng = np.random.default_rng(73)
    X = rng.uniform(0.1, 4, (60, 2))
    y = rng.poisson(np.maximum(0, 6 - 2 * X[:, 0]) if fit_intercept else X @ [2, 1])
    w, b = cp.Variable(2), cp.Variable()
    mean = X @ w + fit_intercept * b
    cvx_solve(cp.sum(mean) - y[y > 0] @ cp.log(mean[y > 0]), [mean >= 0])
    options = {"alpha": 0, "fit_intercept": fit_intercept, "tol": 1e-8}
    model = models.TweedieRegressor(power=1, link="identity", **options).fit(X, y)
    close(model.predict(X), mean.value, 1e-4)
    assert model.predict(X).min() > 0


def test_the_identity_link_refuses_columns_that_allow_no_positive_means():
    with pytest.raises(ValueError, match="every mean must be positive"):
        models.TweedieRegressor(power=1, link="identity", fit_intercept=False).fit(
            [[1], [-1]], [1, 2]
        )
