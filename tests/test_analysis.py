"""Degrees of freedom, information criteria, leave-one-out and tuning."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from penalty_cases import DIFFERENCES, IDS, Q
from sklearn.linear_model import LassoLarsIC
from support import N, P, close, normal_equations, problem

import jaxreg as jr

RNG = np.random.default_rng(0)
X, Y = problem()
WEIGHTS, OFFSET = RNG.integers(0, 4, N).astype(float), RNG.normal(size=N) / 4
FOLDS = np.arange(N) % 3


@pytest.mark.parametrize("p", [6, 90], ids=["tall", "wide"])
def test_the_dimension_of_ridge_and_its_inverse(p):
    (X, y), lams = problem(p=p), np.array([10, 0.3, 1e-3])
    squares = np.linalg.svdvals(X - X.mean(0)) ** 2
    wanted = 1 + np.sum(squares / (squares + N * lams[:, None]), axis=1)
    close(jr.effective_dim(X, y, penalty=jr.l2(), lams=lams), wanted)
    close(jr.ridge_lam(X, wanted), lams)
    assert jr.ridge_lam(X, min(p + 1, N)) == 0
    with pytest.raises(ValueError, match="the rank of the design"):
        jr.ridge_lam(X, p + 2)


def test_the_dimension_of_the_lasso_counts_its_non_zeros():
    targets = np.c_[Y, Y[::-1]]
    counts = np.count_nonzero(jr.path(X, targets, lams=20).coef, axis=1)
    close(jr.effective_dim(X, targets, lams=20), counts + 1)
    sparse, penalty = scipy.sparse.csr_array(X), 0.3 * jr.l1()
    wanted = np.count_nonzero(jr.fit(X, Y, penalty=penalty, fit_intercept=False).coef)
    close(jr.effective_dim(sparse, Y, penalty=penalty, fit_intercept=False), wanted)


@pytest.mark.parametrize(
    ("loss", "penalty"),
    [
        ("squared", 0.3 * jr.elastic_net(0.5) + jr.box(-0.3, 2)),
        ("squared", 0.3 * jr.group_lasso(IDS)),
        ("squared", jr.l2_ball(radius=0.5)),
        ("squared", 0.3 * jr.mcp(5)),
        ("gamma", 0.1 * jr.elastic_net(0.5)),
        ("huber", 0.1 * jr.elastic_net(0.5)),
    ],
    ids=["elastic net", "groups", "ball", "mcp", "gamma", "huber"],
)
def test_the_dimension_is_the_trace_by_finite_differences(loss, penalty):
    X, y = problem(loss)
    options = {"sample_weight": WEIGHTS, "offset": OFFSET, "standardize": True, "tol": 1e-13}

    def moved(i, nudge):
        nudged = y + nudge * (np.arange(N) == i)
        return jr.fit(X, nudged, loss, penalty, **options).predict(X, OFFSET)[i]

    trace = sum(moved(i, 1e-5) - moved(i, -1e-5) for i in range(N)) / 2e-5
    assert jr.effective_dim(X, y, loss, penalty, **options) == pytest.approx(trace, rel=1e-6)


def test_the_dimension_of_a_multinomial_fit_counts_its_free_parameters():
    X, y = problem("multinomial")
    assert jr.effective_dim(X, y, "multinomial") == pytest.approx(2 * (P + 1))


def test_information_criteria():
    peer = LassoLarsIC("bic").fit(X, Y)
    criteria = jr.information_criteria(X, Y, lams=1.001 * peer.alphas_[:-1])
    error = np.mean((criteria.path.predict(X) - Y) ** 2, axis=1)
    dim = 1 + np.count_nonzero(criteria.path.coef, axis=1)
    close(criteria.gcv, error / (1 - dim / N) ** 2)
    close(criteria.aic, N * np.log(error) + 2 * dim)
    close(criteria.bic, N * np.log(error) + np.log(N) * dim)
    np.testing.assert_array_equal(criteria.best["bic"].coef != 0, peer.coef_ != 0)
    assert f"{criteria.lam_min['gcv']:.6g}" in repr(criteria)


@pytest.mark.parametrize("decimals", [0, 3])
def test_rates_with_exposures_have_the_criteria_of_counts_with_an_offset(decimals):
    X, rng = problem()[0], np.random.default_rng(0)
    exposure, lams = rng.uniform(20, 200, N).round(decimals), np.geomspace(1, 1e-2, 4)
    counts = rng.poisson(exposure * np.exp(0.1 * X[:, 0] - 2))
    wanted = jr.information_criteria(X, counts, "poisson", lams=lams, offset=np.log(exposure))
    found = jr.information_criteria(
        X, counts / exposure, "poisson", lams=lams / exposure.mean(), sample_weight=exposure
    )
    close(found.aic, wanted.aic, 1e-6)
    close(found.bic, wanted.bic, 1e-6)


def test_criteria_take_the_weights_as_they_are_meant():
    def bic(X, y, weights=None, **options):
        return jr.information_criteria(X, y, lams=[0.5, 0.1], sample_weight=weights, **options).bic

    rows = np.repeat(np.arange(N), WEIGHTS.astype(int))
    close(bic(X, Y, WEIGHTS), bic(X[rows], Y[rows]))
    close(bic(X, Y, WEIGHTS * (1 + 1e-9)), bic(X[rows], Y[rows]))
    with pytest.raises(ValueError, match="weighting='precision'"):
        bic(X, Y, WEIGHTS * 1.01)
    path = jr.path(X, Y, lams=[0.5, 0.1], sample_weight=WEIGHTS)
    error = np.average((path.predict(X) - Y) ** 2, axis=1, weights=WEIGHTS)
    n = np.count_nonzero(WEIGHTS)
    wanted = n * np.log(error) + np.log(n) * (1 + np.count_nonzero(path.coef, axis=1))
    for scale in (100, 0.37):
        close(bic(X, Y, scale * WEIGHTS, weighting="precision"), wanted)


@pytest.mark.parametrize(
    ("loss", "penalty"),
    [("squared", jr.l1()), ("squared", jr.mcp()), ("squared", jr.l2()), ("logistic", jr.l1())],
    ids=["lasso", "mcp", "ridge", "logistic"],
)
def test_no_criterion_chooses_to_interpolate_noise(loss, penalty):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 90))
    y = rng.normal(size=1000) if loss == "squared" else rng.random(1000) < 0.5
    criteria = jr.information_criteria(X[:N], y[:N], loss, penalty, np.geomspace(10, 1e-3, 25))
    explained = criteria.path.score(X[N:], y[N:], "deviance_explained")
    for name, fit in criteria.best.items():
        assert explained[-1] < -0.5 < -0.3 < fit.score(X[N:], y[N:], "deviance_explained")
        assert getattr(criteria, name)[-1] == np.inf


def test_criteria_keep_a_large_model_that_is_true():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(N, 40))
    criteria = jr.information_criteria(X, X.sum(axis=1) + 0.1 * rng.normal(size=N), lams=20)
    for fit in criteria.best.values():
        close(fit.coef, np.ones(40), 0.15)


def test_aic_holds_for_a_saturated_table_of_large_counts():
    counts = np.array([100, 400, 250, 900])
    criteria = jr.information_criteria(np.eye(4)[:, 1:], counts, "poisson", lams=[1e3, 1e-6])
    close(criteria.aic, [2 * counts @ np.log(counts / counts.mean()) + 2, 8])


@pytest.mark.parametrize(
    ("p", "penalty"),
    [(6, jr.l2(Q)), (6, jr.tikhonov(DIFFERENCES.T @ DIFFERENCES)), (90, jr.l2())],
    ids=["weighted", "tikhonov", "wide"],
)
def test_leave_one_out_is_exact_for_ridge(p, penalty):
    (X, y), lams = problem(p=p), [3.0, 0.01]
    matrix = {"l2()": np.eye(p)}.get(repr(penalty), np.diag(Q))
    matrix = DIFFERENCES.T @ DIFFERENCES if "tikhonov" in repr(penalty) else matrix

    def left_out(i, lam):
        v = WEIGHTS * (np.arange(N) != i)
        A = np.c_[X, np.ones(N)]
        hessian = A.T * v @ A / v.sum() + lam * np.pad(matrix, (0, 1))
        return A[i] @ np.linalg.solve(hessian, A.T * v @ (y - OFFSET) / v.sum()) + OFFSET[i]

    z = np.array([[left_out(i, lam) for i in range(N)] for lam in lams])
    errors = np.average((z - y) ** 2, axis=1, weights=WEIGHTS)
    options = {"sample_weight": WEIGHTS, "offset": OFFSET}
    along = jr.loo(X, y, penalty=penalty, lams=lams, **options)
    close(along.mean, errors)
    assert along.lam_min == lams[errors.argmin()]
    close(jr.loo(X, y, penalty=lams[1] * penalty, **options).linear_predictor, z[1])


@pytest.mark.parametrize(
    ("loss", "penalty"),
    [("squared", jr.l1()), ("logistic", jr.l2()), ("multinomial", jr.l2())],
    ids=["lasso", "logistic", "multinomial"],
)
def test_approximate_leave_one_out_is_near_brute_force(loss, penalty):
    (X, y), lams = problem(loss), [0.2, 0.05]
    exact = jr.cross_validate(X, y, loss, penalty, lams, folds=np.arange(N)).mean
    fits = jr.path(X, y, loss, penalty, lams)
    optimism = exact - jr.cross_validate(X, y, loss, penalty, lams, [(np.arange(N),) * 2]).mean
    found = jr.loo(X, y, loss, penalty, lams)
    assert np.all(np.abs(found.mean - exact) < 0.15 * optimism)
    close(found.path.coef, fits.coef)


def test_a_row_that_the_fit_interpolates_has_no_leave_one_out_prediction():
    result = jr.loo(np.c_[X[:, 1:], np.arange(N) == 3], Y)
    np.testing.assert_array_equal(np.flatnonzero(np.isnan(result.linear_predictor)), [3])
    assert np.isnan(result.mean)


def test_tuning_finds_the_minimum_of_the_cross_validation_curve():
    Y = X[:, 0] + 3 * np.random.default_rng(1).normal(size=N)

    def held_out(log_lam):
        misses = []
        for k in range(3):
            rows = np.flatnonzero(k != FOLDS)
            coef, intercept = normal_equations(
                X[rows], (Y - OFFSET)[rows], np.exp(log_lam), WEIGHTS[rows]
            )
            misses.append((WEIGHTS * (Y - OFFSET - X @ coef - intercept) ** 2)[k == FOLDS].sum())
        return sum(misses) / WEIGHTS.sum()

    def ridge(params):
        return params["lam"] * jr.l2()

    def tune(start=5.0, **options):
        shared = {"folds": FOLDS, "sample_weight": WEIGHTS, "offset": OFFSET, "tol": 1e-7}
        return jr.tune(X, Y, penalty=ridge, start={"lam": start}, **shared, **options)

    best, tuning = scipy.optimize.minimize_scalar(held_out, bounds=(-9, 2)), tune()
    assert tuning.converged
    assert tuning.mean == pytest.approx(best.fun, rel=1e-9)
    assert tuning.params["lam"] == pytest.approx(np.exp(best.x), rel=1e-3)
    assert np.all(np.diff(tuning.history) <= 0)
    close(tuning.best.coef, normal_equations(X, Y - OFFSET, tuning.params["lam"], WEIGHTS)[0])

    # Far from the best λ the score is flat, but the descent must not end there.
    for start in (1e-12, 1e12):
        assert tune(start).mean == pytest.approx(best.fun, rel=1e-9)

    bounded = tune(bounds=(3, 10))
    assert bounded.converged
    assert bounded.params["lam"] == pytest.approx(3)
    with pytest.warns(jr.ConvergenceWarning, match="raise max_steps"):
        assert not tune(max_steps=1).converged
    with pytest.raises(ValueError, match="start must be in bounds"):
        tune(bounds=(0.1, 1))


@pytest.mark.slow
def test_tuning_a_sparse_classifier_for_several_targets():
    X, y = problem("logistic")
    targets, rows = np.c_[y, problem("logistic", seed=1)[1]], [(FOLDS > 0, FOLDS == 0)]
    tuning = jr.tune(X, targets, "logistic", penalty=jr.l1, start=np.full(P, 0.03), folds=rows)
    cv = jr.cross_validate(X, targets, "logistic", jr.l1(tuning.params), [1.0], rows)
    assert tuning.mean == pytest.approx(cv.mean.mean())
    assert tuning.mean < tuning.history[0]
