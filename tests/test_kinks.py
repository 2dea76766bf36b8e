"""Hinge, perceptron, absolute and quantile losses."""

import cvxpy as cp
import jax
import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import load_breast_cancer
from support import QUANTILE, N, close, cvx_fit, problem

import jaxreg as jr

WEIGHTS = np.random.default_rng(1).integers(0, 4, N).astype(float)
OFFSET = np.random.default_rng(2).normal(size=N)
FOLDS = np.arange(N) % 3


def net(lam, ratio):
    return lambda w: (lam * (ratio * cp.norm1(w) + (1 - ratio) / 2 * cp.sum_squares(w)), [])


@pytest.mark.parametrize("loss", ["hinge", "perceptron", "absolute", QUANTILE], ids=str)
def test_fits_match_cvxpy(loss):
    X, y = problem(loss)
    for lam, ratio in [(0.05, 0), (0.02, 0.5), (0.03, 1), (1e-5, 1), (0, 0)]:
        for fit_intercept in (True, False):
            options = {"offset": OFFSET, "fit_intercept": fit_intercept}
            value, coef = cvx_fit(X, y, loss, net(lam, ratio), WEIGHTS, **options)
            fit = jr.fit(X, y, loss, lam * jr.elastic_net(ratio), sample_weight=WEIGHTS, **options)
            assert fit.value == pytest.approx(value, rel=1e-8)
            assert fit.steps <= 80
            if ratio < 1 and lam:
                close(fit.coef, coef, 1e-4)


def test_the_residual_bounds_the_excess_objective_at_any_tolerance():
    X, y = problem("hinge")
    best = cvx_fit(X, y, "hinge", net(0.02, 0.5))[0]
    for tol in 10.0 ** -np.arange(1, 7):
        fit = jr.fit(X, y, "hinge", 0.02 * jr.elastic_net(0.5), tol=tol)
        margins = (2 * y - 1) * fit.linear_predictor(X)
        value = np.maximum(1 - margins, 0).mean() + 0.02 * jr.elastic_net(0.5)(fit.coef)
        assert fit.value == pytest.approx(value, rel=1e-12)
        assert -1e-9 <= 1 - best / value <= fit.residual + 1e-9 <= tol + 1e-9


def test_the_fit_of_a_constant_is_the_quantile_even_far_from_zero():
    y = 1e8 + np.random.default_rng(0).permutation(N).astype(float)
    fit = jr.fit(problem()[0], y, QUANTILE, 1e6 * jr.elastic_net(1))
    assert not fit.coef.any()
    assert fit.intercept == pytest.approx(1e8 + 38, abs=1e-6)  # 0.8 · 48 = 38.4 rows lie below


def test_a_wild_outlier_does_not_move_the_median():
    X, y = problem()
    near, far = (
        jr.fit(X, np.r_[top, y[1:]], "absolute", 0 * jr.elastic_net(0)) for top in (99, 1e5)
    )
    close(far.coef, near.coef, 1e-4)


def test_separable_and_exactly_fitted_rows_end_at_zero_loss():
    X, _ = problem()
    for loss, y in [
        ("hinge", X[:, 0] > X[:, 1]),
        ("perceptron", X[:, 0] > 0),
        ("absolute", X[:, 2]),
    ]:
        assert jr.fit(X, y, loss, 0 * jr.elastic_net(0)).value < 1e-12


@pytest.mark.parametrize("loss", ["hinge", QUANTILE], ids=str)
def test_sweeps_match_cvxpy(loss):
    X, y = problem(loss)
    cv = jr.cross_validate(X, y, loss, jr.elastic_net(0.5), 10, FOLDS, lam_ratio=0.01)
    assert not cv.path.coef[0].any()
    assert cv.path.coef[2].any()
    assert cv.path.value[6] == pytest.approx(cvx_fit(X, y, loss, net(cv.lams[6], 0.5))[0], rel=1e-8)
    lone = jr.fit(X, y, loss, cv.lams[6] * jr.elastic_net(0.5), sample_weight=FOLDS > 0)
    held_out = lone.loss(y, lone.linear_predictor(X))[FOLDS == 0]
    assert cv.scores[0, 6] == pytest.approx(float(held_out.mean()), rel=1e-3)


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
def test_wide_separable_rows(loss):
    X, y = problem(loss, n=40, p=150)
    for ratio in (0, 1):
        fit = jr.fit(X, y, loss, 1e-3 * jr.elastic_net(ratio))
        assert fit.value == pytest.approx(cvx_fit(X, y, loss, net(1e-3, ratio))[0], rel=1e-6)


def test_sparse_and_float32_rows_of_unscaled_data():
    X, y = load_breast_cancer(return_X_y=True)
    value, penalty = cvx_fit(X, y, "hinge", net(0.01, 0))[0], 0.01 * jr.l2()
    assert jr.fit(scipy.sparse.csr_array(X), y, "hinge", penalty).value == pytest.approx(value)
    single = jr.fit(X.astype(np.float32), y, "hinge", penalty)
    assert single.coef.dtype == np.float32
    assert single.value == pytest.approx(value, rel=1e-4)


@pytest.mark.slow
def test_it_traces_and_its_derivative_is_nan_rather_than_wrong(x64):
    X, y = problem()
    coef, slope = jax.jvp(lambda lam: jr.fit(X, y, "absolute", lam * jr.l2()).coef, (0.1,), (1.0,))
    close(coef, cvx_fit(X, y, "absolute", net(0.1, 0))[1], 1e-4)
    assert np.isnan(slope).all()


def test_what_needs_a_smooth_loss_says_so():
    X, y = problem()
    with pytest.raises(ValueError, match="kink"):
        jr.fit(X, y, "absolute", solver=jr.LBFGS())
    with pytest.raises(ValueError, match="kink"):
        jr.loo(X, y, "absolute")
    with pytest.raises(ValueError, match="quantile must be strictly between"):
        jr.losses.Quantile(1)


def test_a_fit_can_start_from_another():
    X, y = problem("logistic")
    cold = jr.fit(X, y, "logistic", 0.01 * jr.l1(), standardize=True)
    warm = jr.fit(X, y, "logistic", 0.01 * jr.l1(), standardize=True, start=cold.coef)
    close(warm.coef, cold.coef)
    assert warm.steps < cold.steps
    with pytest.raises(ValueError, match="start must have the shape"):
        jr.fit(X, y, start=np.zeros(2))


@pytest.mark.parametrize("seed", range(12))
def test_tied_counts_leave_exact_zeros(seed):
    rng = np.random.default_rng(seed)
    X = np.c_[np.eye(4)[rng.integers(0, 4, N)], rng.integers(0, 5, (N, 2))]
    y = rng.poisson(0.3 + 0.5 * X[:, 1] + 0.2 * X[:, -1]).astype(float)
    for loss, target in (QUANTILE, y), ("hinge", 1.0 * (y > 1)):
        for lam in 0.02, 0.05, 0.2:
            fit = jr.fit(X, target, loss, lam * jr.elastic_net(1))
            assert fit.value == pytest.approx(cvx_fit(X, target, loss, net(lam, 1))[0], rel=1e-8)
            assert np.all((fit.coef == 0) | (np.abs(fit.coef) > 1e-6))


@pytest.mark.native_only
@pytest.mark.parametrize("seed", range(6))
def test_a_median_of_indicators_on_the_simplex(seed):
    X, y = problem(seed=seed, n=40, p=9)
    X = 1.0 * (X.mean(axis=0) < X)
    fit = jr.fit(X, y, "absolute", jr.simplex())
    least, _ = cvx_fit(X, y, "absolute", lambda w: (0, [w >= 0, cp.sum(w) == 1]))
    assert fit.converged
    assert fit.value == pytest.approx(least, 1e-8)


@pytest.mark.native_only
def test_a_median_under_a_group_lasso_on_wide_data():
    X, y = problem(n=50, p=100)
    fit = jr.fit(X, y, "absolute", 0.04 * jr.group_lasso(np.arange(100) // 2))
    least, _ = cvx_fit(
        X,
        y,
        "absolute",
        lambda w: (0.04 * cp.sum(cp.norm(cp.reshape(w, (50, 2), "C"), axis=1)), []),
    )
    assert fit.converged
    assert fit.value == pytest.approx(least, 1e-8)
