"""Kernel machines."""

import pickle
import tracemalloc

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.metrics.pairwise import laplacian_kernel, pairwise_kernels, rbf_kernel
from sklearn.svm import SVC
from support import QUANTILE, N, close, cvx_fit, problem

import jaxreg as jr
from jaxreg._kernels import rbf as gaussians
from jaxreg._kernels.matrix import KernelMatrix

WEIGHTS = np.random.default_rng(1).integers(0, 4, N).astype(float)
FOLDS = np.arange(N) % 3
needs_extended = pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="no long double")


@pytest.fixture(params=["by differences", "by products"])
def either_way(request, monkeypatch):
    if request.param == "by products":
        monkeypatch.setattr(gaussians, "are_short", lambda rows: False)


def cancer():
    X, y = load_breast_cancer(return_X_y=True)
    return (X - X.mean(0)) / X.std(0), y


@pytest.mark.parametrize("kind", ["linear", "polynomial", "rbf", "sigmoid"])
def test_kernels_match_scikit_learn(kind):
    X, options = problem()[0], {"gamma": 0.1, "degree": 2, "coef0": 0.5}
    wanted = pairwise_kernels(X[:5], X, kind, filter_params=True, **options)
    for convert in (np.asarray, scipy.sparse.csc_matrix):
        close(jr.Kernel(kind, **options)(convert(X[:5]), convert(X)), wanted, 1e-12)


def test_the_rbf_kernel_loses_nothing_far_from_the_origin(either_way):
    X = np.round(problem()[0] * 64) / 64
    close(jr.Kernel(gamma=0.1)(X + 1e9, X + 1e9), rbf_kernel(X, gamma=0.1), 1e-12)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(
    "loss", ["squared", "huber", "hinge", "squared_hinge", "absolute", QUANTILE], ids=str
)
def test_every_loss_matches_cvxpy_on_the_kernels_root(loss, fit_intercept):
    X, y = problem(loss)
    offset, root = 0.1 * X[:, 5], np.linalg.cholesky(rbf_kernel(X, gamma=0.1))
    options = {"offset": offset, "fit_intercept": fit_intercept}
    for lam in (0.1, 1e-3):
        ridge = lambda w, lam=lam: (lam / 2 * cp.sum_squares(w), [])  # noqa: E731
        value, w = cvx_fit(root, y, loss, ridge, WEIGHTS, **options)
        kernel = jr.Kernel(gamma=0.1)
        fit = jr.fit(X, y, loss, lam * jr.l2(), sample_weight=WEIGHTS, kernel=kernel, **options)
        assert fit.value == pytest.approx(value, rel=1e-7)
        close(fit.linear_predictor(X, offset=0) - fit.intercept, root @ w, 1e-4)
        assert not fit.coef[WEIGHTS == 0].any()


@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf", "sigmoid", laplacian_kernel])
def test_the_svm_matches_libsvm(kernel):
    X, y = cancer()
    gamma = 0.001 if kernel == "sigmoid" else None  # so small that the problem is nearly convex
    peer = SVC(C=3, kernel=kernel, gamma=gamma or "scale", tol=1e-10).fit(X[:400], y[:400])
    ours = jr.Kernel({"poly": "polynomial"}.get(kernel, kernel), gamma=gamma)
    fit = jr.fit(X[:400], y[:400], "hinge", 1 / 1200 * jr.l2(), kernel=ours)
    close(fit.linear_predictor(X), peer.decision_function(X), 1e-4)
    assert np.flatnonzero(fit.coef).tolist() == sorted(peer.support_)
    assert fit.steps <= 100


def test_many_free_rows_take_few_steps(either_way):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(900, 10))
    y = X[:, 0] * X[:, 1] + rng.normal(size=900) > 0
    peer = SVC(C=100, gamma=0.1, tol=1e-10).fit(X, y)
    assert np.sum(np.abs(peer.dual_coef_) < 100) > 400
    fit = jr.fit(X, y, "hinge", 1 / 90_000 * jr.l2(), kernel=jr.Kernel(gamma=0.1))
    close(fit.linear_predictor(X), peer.decision_function(X), 1e-4)
    assert fit.steps <= 30


def test_kernel_ridge_is_the_closed_form_however_the_kernel_is_held(either_way):
    X, y = problem(n=300)
    Y, K = np.c_[y, y**2], rbf_kernel(X, gamma=0.2)
    wanted, rbf = np.linalg.solve(K + 300 * 0.01 * np.eye(300), Y), jr.Kernel(gamma=0.2)
    for rows, options in [
        (X, {"kernel": rbf}),
        (X, {"kernel": rbf, "memory": 1000}),
        (scipy.sparse.csr_array(X), {"kernel": rbf}),
        (K, {"kernel": "precomputed"}),
    ]:
        fit = jr.fit(rows, Y, penalty=0.01 * jr.l2(), fit_intercept=False, **options)
        close(fit.coef, wanted)
        close(pickle.loads(pickle.dumps(fit)).predict(rows[:7]), K[:7] @ wanted)


def test_past_the_budget_the_matrix_is_never_formed():
    X, y = problem("hinge", n=3000, p=40)
    stored = jr.fit(X, y, "hinge", 1e-3 * jr.l2(), kernel="rbf")
    tracemalloc.start()
    blocked = jr.fit(X, y, "hinge", 1e-3 * jr.l2(), kernel="rbf", memory=2**22)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 3000**2 / 4
    close(blocked.linear_predictor(X), stored.linear_predictor(X), 1e-6)


@pytest.mark.native_only
def test_a_fit_on_short_rows_stores_none():
    X, y = problem("hinge", n=3000)
    tracemalloc.start()
    fit = jr.fit(X, y, "hinge", 1e-3 * jr.l2(), kernel=jr.Kernel(gamma=0.1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 3000**2 / 4
    peer = SVC(C=1 / 3, gamma=0.1, tol=1e-10).fit(X, y)
    close(fit.linear_predictor(X), peer.decision_function(X), 1e-4)


@needs_extended
@pytest.mark.native_only
@pytest.mark.parametrize("shape", [(1, 1, 1), (33, 31, 3), (0, 5, 2), (5, 0, 2), (900, 1001, 6)])
def test_short_rows_match_extended_precision_on_any_count_of_cores(shape, rng, monkeypatch):
    A, B = (rng.normal(size=(rows, shape[2])) for rows in shape[:2])
    coef, found = rng.normal(size=len(B)), []
    for cores in (1, 3):
        monkeypatch.setattr(gaussians, "usable_cores", lambda cores=cores: cores)
        found.append([jr.Kernel(gamma=0.05)(A, B), gaussians.times(A, B, 0.05, coef)])
    np.testing.assert_equal(*found)
    K = np.exp(-0.05 * sum((np.longdouble(A[:, [k]]) - B[:, k]) ** 2 for k in range(shape[2])))
    assert np.all(np.abs(found[0][0] - K) <= 2 * np.finfo(float).eps)
    assert np.all(np.abs(found[0][1] - K @ coef) <= np.finfo(float).eps * np.abs(coef).sum())


@pytest.mark.parametrize("shape", [(4, 1), (4, 3), (2,)])
def test_a_kernel_refuses_rows_of_other_features(shape):
    with pytest.raises(ValueError, match="same features"):
        jr.Kernel(gamma=1)(np.ones(shape), np.ones((3, 2)))


def test_a_fit_computes_few_rows_beside_its_support_vectors(monkeypatch):
    X = np.random.default_rng(0).normal(size=(4000, 2))
    y, entries, decay = X[:, 0] > 0, [], gaussians._decay
    X[:, 0] += 2 * y
    monkeypatch.setattr(gaussians, "are_short", lambda rows: False)
    monkeypatch.setattr(gaussians, "_decay", lambda x: entries.append(x.size) or decay(x))
    fit = jr.fit(X, y, "hinge", 1 / 4000 * jr.l2(), kernel=jr.Kernel(gamma=0.5))
    assert np.count_nonzero(fit.coef) * 4000 <= sum(entries) < 4000**2 / 3
    close(fit.linear_predictor(X), SVC(gamma=0.5, tol=1e-10).fit(X, y).decision_function(X), 1e-4)


def test_rows_do_not_depend_on_the_order_in_which_folds_ask_for_them(either_way):
    X, every = problem(n=301)[0], np.arange(301)
    first, second = (KernelMatrix(jr.Kernel(gamma=0.1), X, 2**20, is_shared=True) for _ in range(2))
    for rows in np.split(np.random.default_rng(0).permutation(301), [1, 8, 130]):
        second.among(rows)
    np.testing.assert_array_equal(first.among(every), second.among(every))
    close(first.among(every), rbf_kernel(X, gamma=0.1), 1e-12)


def test_a_sweep_shares_one_matrix_and_equals_lone_fits():
    (X, y), entries = problem("hinge"), []

    def kernel(A, B):
        entries.append(len(A) * len(B))
        return rbf_kernel(A, B, gamma=0.1)

    cv = jr.cross_validate(X, y, "hinge", lams=8, folds=FOLDS, kernel=kernel)
    assert sum(entries) == N**2
    assert cv.to_xarray()["coef"].dims == ("lam", "row")
    for i, lam in enumerate(cv.lams):
        whole = jr.fit(X, y, "hinge", lam * jr.l2(), kernel=kernel)
        close(cv.path.predict(X)[i], whole.predict(X))
        part = jr.fit(X[FOLDS > 0], y[FOLDS > 0], "hinge", lam * jr.l2(), kernel=kernel)
        losses = np.maximum(1 - (2 * y - 1) * part.linear_predictor(X), 0)
        assert cv.scores[0, i] == pytest.approx(losses[FOLDS == 0].mean(), rel=1e-6)


def test_targets_get_their_own_lambda_and_weights_equal_repeats():
    X, y = problem()
    Y, repeats = np.c_[y, X[:, 0] ** 2], np.repeat(np.arange(N), WEIGHTS.astype(int))
    cv = jr.cross_validate(X, Y, lams=8, folds=FOLDS, kernel="rbf", sample_weight=WEIGHTS)
    for t, lam in enumerate(cv.lam_min):
        lone = jr.fit(X[repeats], Y[repeats, t], penalty=lam * jr.l2(), kernel="rbf")
        close(cv.best.predict(X)[:, t], lone.predict(X))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"penalty": jr.l1()}, "penalty must be"),
        ({"penalty": None}, "penalty must be"),
        ({"loss": "logistic"}, "loss must be"),
        ({"standardize": True}, "standardize"),
        ({"kernel": "cubic"}, "kernel must be"),
        ({"kernel": "precomputed"}, "square"),
        ({"kernel": lambda A, B: A[:, :1] + 0 * B[:, 0]}, "symmetric"),
        ({"kernel": lambda A, B: np.ones(3)}, "must have shape"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        jr.fit(*problem("hinge"), **{"penalty": jr.l2(), "kernel": "rbf"} | options)


def test_a_spent_budget_warns():
    with pytest.warns(jr.ConvergenceWarning, match="step budget"):
        jr.fit(*cancer(), "hinge", 1e-3 * jr.l2(), kernel="rbf", max_steps=1)


def hard_fit(seed, trouble):
    """A fit of random settings, and its relative duality gap in extended precision."""
    rng, n, wide = np.random.default_rng(seed), 40, np.longdouble
    loss = ["hinge", "squared", "absolute", "squared_hinge"][seed % 4]
    kind, dtype = rng.choice(["rbf", "linear", "polynomial"]), float
    X, lam, size = rng.normal(size=(n, 3)), 10 ** rng.uniform(-3, 0), 10 ** rng.uniform(1, 8)
    y = X[:, 0] + rng.choice([0, 0.5]) * rng.normal(size=n)
    if trouble == "outlier":
        X[:2] += size
    elif trouble == "mean":
        X, y = (X + size, y) if "hinge" in loss or rng.random() < 0.5 else (X, y + 100 * size)
    elif trouble == "twins":
        X[::2], lam = X[1::2] + rng.normal(size=(n // 2, 3)) / size, lam / 1000
    elif trouble == "tiny":
        lam /= 1000 * size
    elif trouble == "float32":
        lam, dtype = lam / size**0.5, np.float32
    X, y = X.astype(dtype), (np.sign(y) if "hinge" in loss else y).astype(dtype)
    rows = scipy.sparse.csr_array(X) if rng.random() < 0.3 else X
    kernel, tol = jr.Kernel(kind, gamma=0.25, coef0=1), 1e-9 if dtype is float else 1e-5
    lam = float(dtype(lam))
    fit = jr.fit(rows, y, loss, lam * jr.l2(), kernel=kernel, tol=tol, max_steps=200)
    X, y, a = X.astype(wide), y.astype(wide), fit.coef.astype(wide)
    K = X @ X.T if kind == "linear" else (X @ X.T / 4 + 1) ** 3
    K = np.exp(-np.sum((X[:, None] - X) ** 2, axis=2) / 4) if kind == "rbf" else K
    miss, slope = (y - wide(fit.intercept)) - K @ a, n * lam * a
    short = np.maximum(y * miss, 0)
    losses, conjugates = {
        "hinge": (short, 0),
        "squared": (miss**2 / 2, slope**2 / 2),
        "absolute": (np.abs(miss), 0),
        "squared_hinge": (short**2, slope**2 / 4),
    }[loss]
    gap = np.mean(losses + conjugates - slope * miss)
    return fit, gap / (losses.mean() + lam * (a @ K @ a) / 2), tol


@needs_extended
@pytest.mark.filterwarnings("ignore::jaxreg.ConvergenceWarning")
@pytest.mark.parametrize("trouble", ["none", "outlier", "mean", "twins", "tiny", "float32"])
def test_a_certificate_holds_in_extended_precision(trouble, either_way):
    certified = 0
    for seed in range(24):
        fit, gap, tol = hard_fit(seed, trouble)
        assert not fit.converged or gap <= tol, seed
        certified += fit.converged
    assert certified >= (24 if trouble == "none" else 4)


def test_a_wide_margin_is_certified_at_a_tiny_lambda(either_way):
    X = problem()[0]
    fit = jr.fit(X, X[:, 0] > 0, "hinge", 1e-12 * jr.l2(), kernel="rbf")
    assert fit.converged
    assert 1 <= np.min(np.sign(X[:, 0]) * fit.linear_predictor(X)) < 1 + 1e-9


def test_rows_far_from_the_rest_keep_their_rbf_kernel(either_way):
    X = np.round(problem()[0] * 64) / 64
    wanted = rbf_kernel(X[:3], gamma=0.1)
    X[:3] += 1e9
    for A in (X, scipy.sparse.csr_array(X)):
        close(jr.Kernel(gamma=0.1)(A, X)[:3, :3], wanted, 1e-12)
        close(jr.Kernel(gamma=0.1)(A, A)[:3, :3], wanted, 1e-12)


@needs_extended
def test_the_default_grid_is_certified_where_float64_cannot_prove_it():
    X, y = load_diabetes(return_X_y=True)
    assert jr.path(X, y, "absolute", jr.l2(), 4, kernel="rbf").converged.all()
