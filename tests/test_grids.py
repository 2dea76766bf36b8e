"""Automatic grids reach the best λ, and go no further than they must."""

import shutil

import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import load_diabetes
from support import close, normal_equations

import jaxreg as jr
from jaxreg._sweep.tables import Tables

RNG = np.random.default_rng(0)
ROWS = 200
Z, NOISE = RNG.normal(size=(ROWS, 8)), 0.1 * RNG.normal(size=ROWS)
FOLDS = np.arange(ROWS) % 4

# Each with its columns' units, and its coefficients in the units of Z.
CASES = {
    "a wide column sets the top": ([250, 1, 1, 1, 1, 1, 1, 1], [250, 0.5, 0, 0, 0, 0, 0, 0]),
    "a plateau far below the top": ([1e6, 1, 1, 1, 1, 1, 1, 1], [1e6, 0.5, 0, 0, 0, 0, 0, 0]),
    "wide columns of noise turn the score": ([1e5] * 7 + [1], [0] * 7 + [1]),
    "almost no noise": ([1] * 8, [1e5, 1, 0, 0, 0, 0, 0, 0]),
}
X, Y = Z * CASES["wide columns of noise turn the score"][0], Z[:, 7] + NOISE


def least_squares_error(y):
    """Held out, on all the columns. A well chosen λ does about as well, or better."""
    misses = np.empty(ROWS)
    for k in range(4):
        coef, intercept = normal_equations(Z[k != FOLDS], y[k != FOLDS], 0)
        misses[k == FOLDS] = (y - Z @ coef - intercept)[k == FOLDS]
    return np.mean(misses**2)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "penalty",
    [jr.l1(), jr.l2(), jr.elastic_net(0.5), jr.group_lasso(np.arange(8) // 2)],
    ids=["lasso", "ridge", "elastic net", "groups"],
)
def test_the_grid_reaches_the_best_lambda(case, penalty):
    units, coef = CASES[case]
    y = Z @ coef + NOISE
    cv = jr.cross_validate(Z * units, y, penalty=penalty, lams=40, folds=FOLDS)
    assert cv.mean.min() < 1.02 * least_squares_error(y)
    close(np.diff(np.log(cv.lams)), np.full(len(cv.lams) - 1, np.log(cv.lams[1] / cv.lams[0])))


@pytest.mark.parametrize(
    "options",
    [
        {"X": scipy.sparse.csr_array(X)},
        {"penalty": jr.l1(np.r_[np.ones(7), 1e7]), "standardize": True},
        {
            "penalty": jr.group_lasso(np.arange(8), weights=np.r_[np.ones(7), 1e7]),
            "standardize": True,
        },
        {"penalty": jr.elastic_net, "grid": {"l1_ratio": [0.1, 1]}, "relax": [0, 1]},
        {"penalty": jr.mcp()},
        {"X": X / np.r_[np.full(7, 30), 1], "kernel": "linear"},
    ],
    ids=["sparse", "adaptive", "adaptive groups", "grid and relax", "mcp", "kernel"],
)
def test_every_kind_of_sweep_passes_a_plateau(options):
    cv = jr.cross_validate(**{"X": X, "y": Y, "lams": 20, "folds": FOLDS} | options)
    assert cv.mean.min() < 1.02 * least_squares_error(Y)


def test_the_ridge_term_of_an_elastic_net_does_not_hold_back_a_y_in_large_units():
    cv = jr.cross_validate(Z, 1e9 * Y, penalty=jr.elastic_net(0.5), lams=20, folds=FOLDS)
    assert cv.mean.min() < 1.02 * least_squares_error(1e9 * Y)


def test_the_grid_goes_up_where_a_ridge_term_has_more_to_shrink():
    """λmax is that of one narrow column, far below the λ that stills the seven of noise."""
    rows, is_sparse = slice(24), np.arange(8) == 7
    penalty = jr.l1(1.0 * is_sparse) + jr.l2(1.0 * ~is_sparse)
    arguments = X[rows] / 1e3, NOISE[rows], "squared", penalty
    cv = jr.cross_validate(*arguments, 20, FOLDS[rows])
    wanted = jr.cross_validate(*arguments, np.geomspace(1e8, 1e-8, 80), FOLDS[rows])
    assert cv.lams[0] > 1e3 * jr.path(*arguments, 20).lams[0]
    assert cv.mean.min() < 1.02 * wanted.mean.min()


def test_a_longer_grid_gives_what_its_values_would():
    targets, options = np.c_[Y, X[:, 0] + NOISE], {"folds": FOLDS, "keep": True}
    cv = jr.cross_validate(X, targets, lams=12, resamples=jr.Bootstrap(2), **options)
    given = jr.cross_validate(X, targets, lams=cv.lams, resamples=jr.Bootstrap(2), **options)
    assert len(cv.lams) > 12
    close(cv.held_out, given.held_out)
    close(cv.scores[..., 0], given.scores[..., 0])
    close(cv.path.resamples.coef, given.path.resamples.coef)
    lean = jr.cross_validate(X, targets, lams=12, keep_path=False, **options)
    close(lean.best.coef, given.best.coef)


def test_a_longer_grid_resumes_from_its_checkpoint(tmp_path, monkeypatch):
    options = {"lams": 12, "folds": FOLDS, "keep": True, "checkpoint": tmp_path}
    first = jr.cross_validate(X, Y, **options)
    solved, record = [], Tables.record
    monkeypatch.setattr(Tables, "record", lambda *a: solved.append(a[-1].split) or record(*a))
    np.testing.assert_array_equal(jr.cross_validate(X, Y, **options).held_out, first.held_out)
    assert not solved
    for part in tmp_path.glob("after-*"):  # what is left is the folder of a grid that never grew
        shutil.rmtree(part)
    close(jr.cross_validate(X, Y, **options).held_out, first.held_out)
    assert solved


@pytest.mark.parametrize("penalty", [jr.l1(), jr.l2()], ids=str)
def test_the_information_criteria_pass_a_plateau(penalty):
    criteria = jr.information_criteria(X, Y, penalty=penalty, lams=20)
    for fit in criteria.best.values():
        assert np.mean((fit.predict(X) - Y) ** 2) < least_squares_error(Y)
    assert len(jr.information_criteria(Z, Y, penalty=penalty, lams=20).lams) == 20


def test_a_given_ratio_is_obeyed():
    assert len(jr.cross_validate(X, Y, lams=20, lam_ratio=1e-4, folds=FOLDS).lams) == 20


@pytest.mark.parametrize("penalty", [jr.l1(), jr.l2(), jr.elastic_net(0.5)], ids=str)
def test_an_ordinary_grid_keeps_its_length(penalty):
    wide = np.random.default_rng(1).normal(size=(60, 300))
    problems = load_diabetes(return_X_y=True), (Z, Y), (Z, NOISE)
    for X, y in (*problems, (wide, wide[:, 0] + 10 * NOISE[:60])):
        assert len(jr.cross_validate(X, y, penalty=penalty, lams=30, folds=4).lams) == 30


def test_ridge_on_data_with_no_noise_stops_at_an_exact_fit():
    cv = jr.cross_validate(Z, Z[:, 0], penalty=jr.l2(), lams=30, folds=4)
    assert len(cv.lams) == 30
    assert cv.mean.min() < 1e-9


def test_a_score_with_no_best_is_refused():
    with pytest.raises(ValueError, match="no λ is best"):
        jr.cross_validate(Z, Y, lams=3, folds=[(FOLDS > 0, FOLDS == 0)], score=Falling())


class Falling:
    """Each call gives a lower score than the last."""

    calls = 0

    def __call__(self, y, z):
        self.calls += 1
        return -self.calls
