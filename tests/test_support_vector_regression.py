"""The losses with a tube: linear, with kernels, and as scikit-learn's estimators."""

import io
import pickle

import cvxpy as cp
import jax
import numpy as np
import pytest
import scipy.sparse
import sklearn.svm
from sklearn.metrics.pairwise import rbf_kernel
from support import N, P, close, compilations, cvx_solve, problem

import jaxreg as jr
import jaxreg.sklearn as models
from jaxreg.losses import EpsilonInsensitive, SquaredEpsilonInsensitive

X, Y = problem()
WEIGHTS, OFFSET = np.arange(N) % 3, np.cos(np.arange(N))
LOSSES = {1: EpsilonInsensitive(0.4), 2: SquaredEpsilonInsensitive(0.4)}  # by their power
PENALTIES = {
    "l2": (jr.l2(), lambda w: cp.sum_squares(w) / 2),
    "l1": (jr.l1(), cp.norm1),
    "groups": (
        jr.group_lasso([0, 0, 1, 1, 2, 2], weights=np.ones(3)),
        lambda w: sum(cp.norm2(w[k : k + 2]) for k in (0, 2, 4)),
    ),
    "fused": (jr.total_variation(), lambda w: cp.norm1(cp.diff(w))),
    "split": (jr.compose(jr.l1(), np.tri(P)), lambda w: cp.norm1(cp.cumsum(w))),
}


def least(power, cost, X=X, y=Y - OFFSET, weights=WEIGHTS):
    w, b = cp.Variable(X.shape[1]), cp.Variable()
    rows = cp.pos(cp.abs(y - X @ w - b) - 0.4) ** power
    return cvx_solve(weights @ rows / weights.sum() + 0.05 * cost(w))


def check_optimum(power, name, form=np.asarray, **options):
    penalty, cost = PENALTIES[name]
    options |= {"sample_weight": WEIGHTS, "offset": OFFSET}
    fit = jr.fit(form(X), Y, LOSSES[power], 0.05 * penalty, **options)
    rows = np.maximum(abs(Y - fit.predict(X, OFFSET)) - 0.4, 0) ** power
    assert fit.converged
    assert fit.value == pytest.approx(
        np.average(rows, weights=WEIGHTS) + 0.05 * cost(fit.coef).value
    )
    assert fit.value == pytest.approx(least(power, cost), abs=1e-8)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("name", PENALTIES)
@pytest.mark.parametrize("power", LOSSES)
def test_the_optimum_is_cvxpys(power, name, form):
    with compilations() as seen:
        check_optimum(power, name, form)
    assert not seen


@pytest.mark.slow
@pytest.mark.parametrize(("power", "name"), [(1, "l1"), (2, "l1"), (1, "split")])
def test_the_jax_engine_finds_it_too(power, name):
    check_optimum(power, name, method="products")


@pytest.mark.parametrize("power", LOSSES)
@pytest.mark.parametrize("shape", ["tall", "wide", "wide and sparse"])
def test_each_quick_route_reaches_the_optimum(shape, power):
    X, y = problem(n=3000, p=3) if shape == "tall" else problem(n=60, p=90)
    if shape == "wide and sparse":
        X = 9 * scipy.sparse.random_array((400, 3000), density=0.003, random_state=0, format="csr")
        y = problem(n=400)[1]
    fit = jr.fit(X, y, LOSSES[power], 0.05 * jr.l2())
    assert fit.converged
    assert fit.value == pytest.approx(least(power, PENALTIES["l2"][1], X, y, np.ones(len(y))))


@pytest.mark.parametrize("kernel", [None, "rbf"])
def test_no_tube_is_the_absolute_loss_and_a_wide_one_holds_every_row(kernel):
    none, absolute, wide = (
        jr.fit(X, Y, loss, 0.05 * jr.l2(), kernel=kernel)
        for loss in (EpsilonInsensitive(0), "absolute", EpsilonInsensitive(np.ptp(Y) * 0.51))
    )
    close(none.coef, absolute.coef)
    assert wide.converged
    assert wide.value == pytest.approx(0, abs=1e-15)
    assert abs(Y - wide.intercept).max() <= wide.loss.epsilon * (1 + 1e-9)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("power", LOSSES)
def test_a_kernel_machine_is_the_linear_fit_on_the_kernels_root(power, fit_intercept):
    options = {"sample_weight": WEIGHTS, "offset": OFFSET, "fit_intercept": fit_intercept}
    kernel = jr.Kernel("rbf", gamma=0.1)
    root = np.linalg.cholesky(rbf_kernel(X, gamma=0.1))
    arguments = Y, LOSSES[power], jr.l2(), [1, 0.03, 1e-4]
    machines = jr.path(X, *arguments, kernel=kernel, **options)
    linear = jr.path(root, *arguments, **options)
    assert machines.converged.all()
    close(machines.value, linear.value)
    close(machines.coef @ root, linear.coef, 1e-5)
    inside = abs(Y - machines.predict(X, OFFSET)) < 0.4 - 1e-6
    assert inside.any()
    assert not machines.coef[inside].any()


@pytest.mark.parametrize("kernel", [None, "rbf"])
def test_cross_validation_scores_each_folds_own_fit_and_is_stored(kernel):
    kernel = kernel and jr.Kernel(kernel, gamma=0.1)
    ids = np.arange(N) % 3
    cv = jr.cross_validate(X, Y, LOSSES[1], jr.l2(), 6, ids, kernel=kernel)
    assert cv.converged.all()
    for k in range(3):
        own = jr.fit(X[ids != k], Y[ids != k], LOSSES[1], cv.lam_min * jr.l2(), kernel=kernel)
        misses = np.maximum(abs(Y - own.predict(X)) - 0.4, 0)
        assert cv.scores[k, cv.mean.argmin()] == pytest.approx(misses[ids == k].mean())
    file = io.BytesIO()
    jr.save(file, cv)
    file.seek(0)
    for copy in (jr.load(file), pickle.loads(pickle.dumps(cv))):
        assert copy.best.loss.epsilon == 0.4
        np.testing.assert_array_equal(copy.predict(X), cv.predict(X))


def test_a_lasso_path_begins_at_zero():
    path = jr.path(X, Y, LOSSES[1], lams=8)
    assert path.converged.all()
    assert not path.coef[0].any()
    assert path.coef[1].any()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kernel": "linear", "epsilon": 0.7},
        {"kernel": "poly", "degree": 2, "coef0": 1, "C": 3},
        {"kernel": "precomputed", "C": 20},
        {"gamma": "auto", "epsilon": 0},
        {"epsilon": 50},
    ],
    ids=str,
)
def test_svr_is_scikit_learns(options):
    A = rbf_kernel(X) if options.get("kernel") == "precomputed" else X
    ours, theirs = (
        module.SVR(tol=1e-10, **options).fit(A, Y, WEIGHTS + 1) for module in (models, sklearn.svm)
    )
    close(ours.predict(A), theirs.predict(A), 1e-4)  # libsvm keeps its kernel in float32
    for name in (name for name in vars(theirs) if name[-1] == "_" != name[0] and name != "n_iter_"):
        found, wanted = getattr(ours, name), getattr(theirs, name)
        assert np.shape(found) == np.shape(wanted), name
        np.testing.assert_allclose(found, wanted, atol=1e-3, err_msg=name)
    np.testing.assert_array_equal(ours.n_support_, theirs.n_support_)
    assert hasattr(ours, "coef_") == hasattr(theirs, "coef_")


@pytest.mark.parametrize("loss", ["epsilon_insensitive", "squared_epsilon_insensitive"])
def test_linear_svr_is_scikit_learns(loss):
    options = {"epsilon": 0.3, "C": 0.2, "loss": loss, "tol": 1e-10, "fit_intercept": False}
    ours, theirs = (
        module.LinearSVR(**options, max_iter=10**6, random_state=0).fit(X, Y, WEIGHTS + 1)
        for module in (models, sklearn.svm)
    )
    close(ours.coef_, theirs.coef_, 1e-6)
    assert ours.intercept_ == theirs.intercept_


def test_linear_svr_has_the_free_intercept_of_svr():
    ours = models.LinearSVR(epsilon=0.1, tol=1e-10).fit(X, Y + 100)
    theirs = sklearn.svm.SVR(kernel="linear", tol=1e-10).fit(X, Y + 100)
    close(ours.coef_, theirs.coef_[0], 1e-5)
    close(ours.intercept_, theirs.intercept_)


def test_the_slope_is_zero_within_the_tube():
    slopes = jax.vmap(jax.grad(LOSSES[1], 1), (None, 0))(1.0, np.float32([0, 0.7, 1, 1.3, 2]))
    np.testing.assert_array_equal(slopes, [-1, 0, 0, 0, 1])


@pytest.mark.parametrize("kind", [EpsilonInsensitive, SquaredEpsilonInsensitive])
def test_a_negative_epsilon_is_refused(kind):
    with pytest.raises(ValueError, match="epsilon must be ≥ 0"):
        kind(-1)
