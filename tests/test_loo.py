"""Leave-one-out where one Newton step is not enough, against fits without each row."""

import numpy as np
import pytest
import scipy.sparse
from support import N, close, normal_equations, problem

import jaxreg as jr
from jaxreg._analysis.refits import Refits

X, Y = problem()


def left_out(X, y, loss, penalty, **options):
    """Each row's linear predictor from a lone fit on the others."""
    fits = (
        jr.fit(X, y, loss, penalty, sample_weight=np.arange(N) != i, **options) for i in range(N)
    )
    return np.array([fit.linear_predictor(X[[i]])[0] for i, fit in enumerate(fits)])


@pytest.mark.parametrize(
    ("loss", "p", "penalty", "kind"),
    [
        ("squared", 90, jr.l1(), np.asarray),
        ("squared", 90, jr.l1(), scipy.sparse.csr_array),
        ("huber", 90, jr.elastic_net(0.9), np.asarray),
        ("logistic", 90, jr.l1(), np.asarray),
        ("poisson", 90, jr.l2(), np.asarray),
        ("multinomial", 6, jr.l2(), np.asarray),
    ],
    ids=["lasso", "sparse", "huber", "logistic", "poisson", "multinomial"],
)
def test_the_score_is_that_of_real_refits(loss, p, penalty, kind):
    (X, y), lams = problem(loss, p=p), [0.003, 0.3, 0.03]
    deviance = jr.fit(X, y, loss, penalty).loss.deviance
    labels = np.eye(3)[y] if loss == "multinomial" else y
    wanted = [np.sum(deviance(labels, left_out(X, y, loss, lam * penalty))) / N for lam in lams]
    np.testing.assert_allclose(jr.loo(kind(X), y, loss, penalty, lams).mean, wanted, rtol=0.01)


def test_a_row_that_holds_a_coefficient_at_zero_is_refitted():
    """Its wild value hides column 0 from the fit, so its leverage there is small."""
    wild = X.copy()
    wild[0, 0] = 1e3
    y = Y.copy()
    y[0] = jr.fit(X[1:, 1:], Y[1:], penalty=0.1 * jr.l1()).predict(X[:1, 1:])[0]
    y[0] -= np.cov(X[1:, 0], Y[1:])[0, 1] * N / 1e3
    found = jr.loo(wild, y, penalty=0.1 * jr.l1()).linear_predictor
    close(found[0], left_out(wild, y, "squared", 0.1 * jr.l1())[0])


def test_under_a_penalty_a_row_with_its_own_column_has_a_prediction():
    marked = np.c_[X[:, 1:], 100 * (np.arange(N) == 3)]
    found = jr.loo(marked, Y, penalty=0.01 * jr.l1()).linear_predictor
    close(found[3], left_out(marked, Y, "squared", 0.01 * jr.l1())[3])


def test_ridge_refits_nothing(monkeypatch):
    monkeypatch.delattr(Refits, "_solve")
    assert np.isfinite(jr.loo(*problem(p=90), penalty=jr.l2(), lams=[1, 1e-3]).mean).all()


def test_an_automatic_grid_goes_on_past_columns_in_large_units():
    y = X[:, 5] + 0.05 * np.random.default_rng(1).normal(size=N)
    fits = (normal_equations(X, y, 0, 1.0 * (np.arange(N) != i)) for i in range(N))
    error = np.mean([(X[i] @ coef + b - y[i]) ** 2 for i, (coef, b) in enumerate(fits)])
    scaled = X * np.r_[np.full(5, 1e5), 1]
    found = jr.loo(scaled, y, lams=20)
    assert found.mean.min() < 1.02 * error
    close(found.path.coef, jr.path(scaled, y, lams=found.path.lams).coef)
