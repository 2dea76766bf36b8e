"""The shapes of data for which the native engine arranges X in a way of its own."""

import sys

import numpy as np
import pytest
import scipy.special
from support import close, problem

import jaxreg as jr
from jaxreg._core import workers
from jaxreg._native.library import core

MEANS = {"squared": lambda z: z, "logistic": scipy.special.expit, "poisson": np.exp}


def table(loss, rows=9000):
    """Two factors, one with rare levels, and a number; then y, an offset and weights."""
    rng = np.random.default_rng(0)
    common, rare = rng.integers(5, size=rows), rng.geometric(0.4, rows).clip(max=12) - 1
    X = np.c_[np.eye(5)[common, 1:], rng.normal(size=rows), np.eye(12)[rare, 1:]]
    offset = 0.3 * rng.normal(size=rows)
    z = X @ rng.normal(scale=0.4, size=X.shape[1]) + offset
    draws = {
        "squared": z + rng.normal(size=rows) + 1000,
        "logistic": rng.random(rows) < MEANS["logistic"](z),
        "poisson": rng.poisson(np.exp(z)),
    }
    return X, draws[loss].astype(float), offset, rng.integers(3, size=rows)


def assert_optimal(path, X, y, loss, offset=0, weights=None):
    shares = np.ones(len(y)) / len(y) if weights is None else weights / weights.sum()
    miss = shares * (y - MEANS[loss](path.coef @ X.T + path.intercept[:, None] + offset))
    pull = miss @ X / path.lams[:, None]
    np.testing.assert_allclose(
        pull, np.where(path.coef, np.sign(path.coef), pull.clip(-1, 1)), atol=1e-6
    )
    assert np.abs(miss.sum(axis=1)).max() < 1e-8


@pytest.mark.parametrize("loss", ["logistic", "poisson"])
def test_a_table_of_dummies_keeps_each_row_with_its_y_offset_and_weight(loss):
    X, y, offset, weights = table(loss)
    folds = np.arange(len(y)) % 3
    cv = jr.cross_validate(
        X, y, loss, jr.l1(), 12, folds, lam_ratio=0.01, offset=offset, sample_weight=weights
    )
    assert_optimal(cv.path, X, y, loss, offset, weights)


@pytest.mark.parametrize("loss", [*MEANS, "huber", "absolute", "multinomial"])
def test_held_out_rows_of_a_table_get_their_own_predictions(loss):
    """A lone fit leaves the rows in their order."""
    X, y, offset, weights = table(
        {"multinomial": "poisson"}.get(loss, loss if loss in MEANS else "squared")
    )
    y, offset = (y.clip(max=2), None) if loss == "multinomial" else (y, offset)
    folds, lams = np.arange(len(y)) % 100 // 99, np.geomspace(0.02, 0.001, 6)
    test = folds == 1
    options = {"offset": offset, "sample_weight": weights, "keep": True}
    cv = jr.cross_validate(X, y, loss, jr.elastic_net(0.5), lams, [(~test, test)], **options)
    penalty = lams[-1] * jr.elastic_net(0.5)
    fit = jr.fit(X, y, loss, penalty, offset=offset, sample_weight=weights * ~test)
    wanted = fit.linear_predictor(X, offset)[test]
    close(cv.held_out[-1, test] - wanted.mean(), wanted - wanted.mean(), 1e-6)


def test_rows_that_a_loss_couples_are_never_sorted():
    X, y, _, _ = table("poisson")
    levels = y.clip(max=3).astype(int)
    path = jr.path(X, levels, "ordinal", jr.l1(), np.geomspace(0.02, 0.005, 10))
    close(path.coef[-1], jr.fit(X, levels, "ordinal", 0.005 * jr.l1()).coef)


@pytest.mark.parametrize("loss", MEANS)
@pytest.mark.parametrize("rows", [13, 30])
def test_a_wide_path_is_optimal_on_columns_that_were_never_copied(loss, rows):
    X, y = problem(loss, n=rows, p=1100)
    X[:, 5], X[:, 7], X[:, -1] = 3, 0, X[:, -1] + 1e4
    weights = np.arange(rows) % 4
    path = jr.path(X, y, loss, jr.l1(), 15, lam_ratio=0.05, sample_weight=weights)
    assert not path.coef[0].any()
    assert_optimal(path, X - X.mean(axis=0), y, loss, path.coef @ X.mean(axis=0)[:, None], weights)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("loss", ["squared", "multinomial", "absolute"])
def test_wide_data_gives_the_same_sweep_by_rows_and_by_columns(loss, dtype):
    X, y = problem(loss, n=30, p=600)
    X = (X * np.geomspace(0.1, 10, 600)).astype(dtype)
    found, wanted = (
        jr.cross_validate(A, y, loss, jr.l1(), 6, 3, lam_ratio=0.3, standardize=True)
        for A in (X, np.asfortranarray(X))
    )
    tol = 1e-6 if found.scores.dtype == np.float64 else 1e-3
    close(found.lams, wanted.lams, tol)
    close(found.path.value, wanted.path.value, tol)


def test_a_wide_design_keeps_its_source_alive():
    X = np.ones((10, 1000))
    references = sys.getrefcount(X)
    design = core().Dense(X, None, None, 1)
    assert sys.getrefcount(X) > references
    del design
    assert sys.getrefcount(X) == references


@pytest.mark.parametrize("rho", [0, 0.9999])
@pytest.mark.parametrize("shape", [(3000, 30), (60, 200)], ids=str)
def test_a_folds_score_is_right_to_six_digits(shape, rho):
    rng = np.random.default_rng(1)
    X = rho**0.5 * rng.normal(size=(shape[0], 1)) + (1 - rho) ** 0.5 * rng.normal(size=shape)
    y = (X[:, :10].sum(axis=1) / 4 + rng.logistic(size=len(X)) > 0).astype(float)
    arguments = (
        X,
        y,
        "logistic",
        jr.elastic_net(0.1),
        np.geomspace(0.1, 1e-4, 20),
        np.arange(len(y)) % 10,
    )
    found, wanted = (jr.cross_validate(*arguments, tol=tol) for tol in (None, 1e-12))
    np.testing.assert_allclose(found.scores, wanted.scores, rtol=1e-6)
    close(found.path.coef, wanted.path.coef, 1e-6)


@pytest.mark.parametrize("cores", [1, 2, 5])
def test_threads_that_share_the_rows_give_an_optimal_and_repeatable_sweep(cores, monkeypatch):
    monkeypatch.setattr(workers, "_cores", lambda: cores)
    X, y = problem("logistic", n=20_011, p=140)
    folds, lams = np.arange(len(y)) % 4, np.geomspace(0.05, 0.002, 5)
    cv, again = (
        jr.cross_validate(X, y, "logistic", jr.l1(), lams, folds, keep=True) for _ in range(2)
    )
    np.testing.assert_array_equal(cv.held_out, again.held_out)
    assert_optimal(cv.path, X, y, "logistic")
    lone = jr.path(X[folds != 3], y[folds != 3], "logistic", jr.l1(), lams)
    assert_optimal(lone, X[folds != 3], y[folds != 3], "logistic")
    close(cv.held_out[:, folds == 3], lone.linear_predictor(X[folds == 3]), 1e-6)


@pytest.mark.parametrize("order", ["falling", "rising", "mixed"])
@pytest.mark.parametrize("shape", [(40, 1000), (200, 10)], ids=str)
def test_each_target_and_lam_lands_in_its_own_place(shape, order):
    X, y = problem(n=shape[0], p=shape[1])
    Y, lams = np.c_[y, X[:, 2] - y], np.geomspace(1, 0.05, 17)
    lams = {"falling": lams, "rising": lams[::-1], "mixed": np.roll(lams, 5)}[order]
    both = jr.path(X, Y, penalty=jr.l1(), lams=lams)
    for k in range(2):
        one = jr.path(X, Y[:, k], penalty=jr.l1(), lams=lams)
        assert_optimal(one, X, Y[:, k], "squared")
        close(both.coef[..., k], one.coef)


@pytest.mark.parametrize("loss", ["logistic", "poisson", "gamma", jr.losses.Tweedie(1.3)], ids=str)
def test_the_cores_deviance_is_that_of_the_held_out_predictions(loss):
    X, y, offset, weights = table("logistic" if loss == "logistic" else "poisson")
    y, folds = y + 0.5 * (loss == "gamma"), np.arange(len(y)) % 4
    arguments = X, y, loss, jr.l1(), np.geomspace(0.05, 0.002, 5), folds
    options = {"offset": offset, "sample_weight": weights * (folds > 0), "tol": 1e-13}
    found, kept = (jr.cross_validate(*arguments, keep=keep, **options) for keep in (False, True))
    assert np.isnan(found.scores[0]).all()
    close(found.scores[1:], kept.scores[1:], 1e-12)
