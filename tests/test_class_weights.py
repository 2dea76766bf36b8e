"""``class_weight`` and ``score="accuracy"``."""

import jax
import numpy as np
import pandas as pd
import pytest
from support import N, close, problem

import jaxreg as jr

WEIGHTS = np.random.default_rng(0).integers(1, 4, N).astype(float)
FOLDS = np.arange(N) % 3
NAMES = np.array(["cat", "ant", "bee"])


@pytest.mark.parametrize("loss", ["logistic", "multinomial"])
@pytest.mark.parametrize(
    "class_weight", ["balanced", {"ant": 4}, pd.Series({"cat": 0.5, "ant": 2})]
)
def test_class_weights_multiply_the_rows_weights(loss, class_weight):
    X, codes = problem(loss)
    y = NAMES[codes.astype(int)]
    fit = jr.fit(X, y, loss, sample_weight=WEIGHTS, class_weight=class_weight)
    if isinstance(class_weight, str):
        factors = 1 / pd.Series(WEIGHTS).groupby(y).transform("sum").to_numpy()
    else:
        factors = np.array([class_weight.get(label, 1) for label in y])
    close(fit.coef, jr.fit(X, y, loss, sample_weight=WEIGHTS * factors).coef)


def test_counts_are_weighted_as_the_rows_that_they_stand_for():
    X, counts = problem()[0], np.random.default_rng(0).integers(0, 5, (N, 2))
    fit = jr.fit(X, counts, "binomial", class_weight={1: 3})
    close(fit.coef, jr.fit(X, counts * [3, 1], "binomial").coef)


def test_each_target_is_balanced_by_itself():
    X, y = problem("logistic")
    Y = np.c_[y, np.arange(N) % 5 == 0]
    fit = jr.fit(X, Y, "logistic", 0.1 * jr.l2(), class_weight="balanced")
    for k, column in enumerate(Y.T):
        weights = 1 / np.where(column, column.sum(), N - column.sum())
        close(
            fit.coef[:, k], jr.fit(X, column, "logistic", 0.1 * jr.l2(), sample_weight=weights).coef
        )


def test_sweeps_weigh_their_fits_and_their_scores():
    X, y = problem("logistic")
    arguments = X, y, "logistic", jr.l1(), [0.1, 0.01]
    by_class, by_row = {"class_weight": {1: 3}}, {"sample_weight": 1 + 2 * y}
    close(jr.path(*arguments, **by_class).coef, jr.path(*arguments, **by_row).coef)
    for sweep in (
        lambda **options: jr.cross_validate(*arguments, FOLDS, **options),
        lambda **options: jr.loo(*arguments, **options),
    ):
        close(sweep(**by_class).mean, sweep(**by_row).mean)


@pytest.mark.slow
def test_class_weights_can_be_traced(x64):
    X, y = problem("logistic")
    solve = jax.jit(lambda y, k: jr.fit(X, y, "logistic", class_weight={1: k}).coef)
    close(solve(y, 3.0), jr.fit(X, y, "logistic", sample_weight=1 + 2 * y).coef)


@pytest.mark.parametrize(
    ("loss", "class_weight", "message"),
    [
        ("squared", "balanced", "needs a classification loss"),
        ("logistic", "Balanced", "'balanced' or a mapping"),
        ("logistic", [1, 2], "'balanced' or a mapping"),
        ("logistic", {"yes": 2}, "names 'yes', but the classes are"),
        ("logistic", {1: 0}, r"class_weight\[1.0\] must be"),
        ("logistic", {1: np.nan}, r"class_weight\[1.0\] must be"),
    ],
)
def test_bad_class_weights_are_named(loss, class_weight, message):
    with pytest.raises(ValueError, match=message):
        jr.fit(*problem("logistic"), loss, class_weight=class_weight)


@pytest.mark.parametrize("loss", ["logistic", "multinomial"])
def test_accuracy_is_maximized(loss):
    X, y = problem(loss)
    lams = [30, 0.3, 0.003]
    cv = jr.cross_validate(X, y, loss, jr.l2(), lams, FOLDS, score="accuracy")
    hits = [
        jr.path(X[k != FOLDS], y[k != FOLDS], loss, jr.l2(), lams).predict(X[k == FOLDS])
        == y[k == FOLDS]
        for k in range(3)
    ]
    wanted = np.mean(hits, axis=(0, 2))
    close(cv.mean, wanted)
    assert cv.lam_min == lams[np.argmax(wanted)]


def test_the_accuracy_of_coupled_targets_is_their_mean():
    X, y = problem("logistic")
    arguments = X, np.c_[y, X[:, 0] > X[:, 1]], "logistic", jr.multi_task(), [0.1, 0.01], FOLDS
    errors = jr.cross_validate(*arguments, score="misclassification").mean
    close(jr.cross_validate(*arguments, score="accuracy").mean, 1 - errors / 2)
