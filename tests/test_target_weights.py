"""Sample weights that differ by target, and missing targets."""

import cvxpy as cp
import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from support import N, P, close, cvx_solve, normal_equations, problem

import jaxreg as jr

rng = np.random.default_rng(1)
X = problem()[0]
Y = X[:, :3] @ rng.normal(size=(3, 3)) + rng.normal(size=(N, 3)) + [0, 10, -5]
W = rng.integers(0, 4, (N, 3)).astype(float)
GAPS = np.where(W > 0, Y, np.nan)
FOLDS = np.arange(N) % 4
METHODS = ["coordinates", pytest.param("products", marks=pytest.mark.slow)]


def each_alone(call, y):
    """call(rows, y, weights) for each target, on its rows of positive weight."""
    return [call(W[:, t] > 0, y[W[:, t] > 0, t], W[W[:, t] > 0, t]) for t in range(3)]


@pytest.mark.parametrize(
    "options",
    [
        {"penalty": 0.1 * jr.l1(), "standardize": True},
        {"penalty": 0.1 * jr.l2()},
        {"penalty": 0.1 * jr.l1(), "loss": "absolute"},
        {"penalty": 0.02 * jr.l1(), "loss": "logistic"},
        pytest.param({"penalty": 0.1 * jr.l1(), "method": "products"}, marks=pytest.mark.slow),
    ],
    ids=["lasso", "ridge", "kink", "logistic", "jax"],
)
def test_independent_targets_are_separate_fits(options):
    y = (
        np.where(W > 0, np.median(Y, axis=0) < Y, np.nan)
        if "logistic" in options.values()
        else GAPS
    )
    alone = options | {"method": "coordinates"}
    wanted = each_alone(lambda rows, y, v: jr.fit(X[rows], y, sample_weight=v, **alone), y)
    fit = jr.fit(X, y, sample_weight=W, **options)
    close(fit.value, [each.value for each in wanted])
    close(fit.coef.T, [each.coef for each in wanted], 1e-6)


def test_ridge_sparse_data_and_kernels():
    wanted = np.array([normal_equations(X, Y[:, t], 0.3, W[:, t])[0] for t in range(3)]).T
    close(jr.ridge(X, GAPS, [1, 0.3], sample_weight=W).coef[1], wanted)
    close(
        jr.fit(scipy.sparse.csr_array(X), GAPS, penalty=0.3 * jr.l2(), sample_weight=W).coef, wanted
    )
    path = jr.path(X, GAPS, lams=np.geomspace(3, 0.3, 20), sample_weight=W, kernel="linear")
    close(X.T @ path.coef[-1], wanted, 1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_a_penalty_that_couples_the_targets(method):
    w, b = cp.Variable((P, 3)), cp.Variable((1, 3))
    misses = cp.square(X @ w + np.ones((N, 1)) @ b - Y)
    value = cvx_solve(
        cp.sum(cp.multiply(W / W.sum(0), misses)) / 2 + 0.3 * cp.sum(cp.norm(w, 2, 1))
    )
    fit = jr.fit(X, GAPS, penalty=0.3 * jr.multi_task(), sample_weight=W, method=method)
    assert fit.value == pytest.approx(value, rel=1e-8)
    close(fit.coef, w.value, 1e-4)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "score", ["deviance", "r2", lambda y, z: abs(y - z)], ids=["", "r2", "own"]
)
def test_each_target_is_scored_on_its_own_rows(score, method):
    weights = W.copy()
    weights[FOLDS == 0, 1] = 0  # a fold that holds out nothing of one target
    options = {"lams": [1, 0.3, 0.03], "folds": FOLDS, "score": score}
    cv = jr.cross_validate(X, GAPS, sample_weight=weights, method=method, **options)
    for t in range(3):
        alone = jr.cross_validate(X, Y[:, t], sample_weight=weights[:, t], **options)
        close(np.c_[cv.mean[:, t], cv.se[:, t]], np.c_[alone.mean, alone.se])
        assert (cv.lam_min[t], cv.lam_1se[t]) == (alone.lam_min, alone.lam_1se)


def test_coupled_targets_pool_their_held_out_errors():
    options = {"penalty": jr.multi_task(), "lams": [0.3]}
    cv, errors = (
        jr.cross_validate(X, GAPS, folds=FOLDS, sample_weight=W, **options),
        np.empty_like(Y),
    )
    for test in (fold == FOLDS for fold in range(4)):
        path = jr.path(X, Y, sample_weight=W * ~test[:, None], **options)
        errors[test] = (path.predict(X[test])[0] - Y[test]) ** 2
    close(cv.mean, [np.average(errors, axis=0, weights=W).sum()])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["coordinates", "products", "ridge"])
def test_under_jit(method, x64):
    @jax.jit
    def solve(y, weights):
        if method == "ridge":
            return jr.ridge(X, y, 0.3, sample_weight=weights)
        return jr.fit(X, y, penalty=0.3 * jr.l2(), sample_weight=weights, method=method)

    close(solve(GAPS, W).coef.T, [normal_equations(X, Y[:, t], 0.3, W[:, t])[0] for t in range(3)])
    assert not solve(GAPS, W + 1).converged.any()


def test_missing_entries_of_any_kind():
    wanted = jr.fit(X, Y, penalty=jr.l2(), sample_weight=W).coef
    frame = pd.DataFrame(GAPS, columns=list("abc"))
    for y, weights in (
        (np.ma.masked_invalid(GAPS), W),
        (frame.astype("Float64"), pd.DataFrame(W, columns=list("abc"))[["c", "a", "b"]]),
    ):
        close(jr.fit(X, y, penalty=jr.l2(), sample_weight=weights).coef, wanted)
    labels = [None if v == 0 else "ab"[int(y > 0)] for y, v in zip(Y[:, 0], W[:, 0], strict=True)]
    fit = jr.fit(X, labels, "logistic", jr.l2(), sample_weight=W[:, 0])
    close(fit.coef, jr.fit(X, Y[:, 0] > 0, "logistic", jr.l2(), sample_weight=W[:, 0]).coef)


@pytest.mark.parametrize(
    ("y", "weights", "message"),
    [
        (GAPS, None, "missing values.*sample_weight of 0"),
        (GAPS, W + np.eye(3)[1], "in column 1, first.*sample_weight of 0"),
        (np.ma.masked_array(Y, W == 0), W + np.eye(3)[1], "in column 1, first.*sample_weight of 0"),
        (Y, W * [1, 0, 1], "positive entry in column 1"),
        (Y, W[:, :2], r"or \(48, 3\) as y has"),
        (Y, W * np.c_[np.ones((N, 2)), FOLDS == 1], "column 2 of y has no entry.*fold 1"),
    ],
)
def test_bad_weights_are_named(y, weights, message):
    with pytest.raises(ValueError, match=message):
        jr.cross_validate(X, y, folds=FOLDS, sample_weight=weights)


def test_a_checkpoint_tells_the_weights_apart(tmp_path):
    jr.path(X, Y, lams=3, sample_weight=W, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="other sample_weight"):
        jr.path(X, Y, lams=3, sample_weight=W[:, [1, 0, 2]], checkpoint=tmp_path)
