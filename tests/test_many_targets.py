"""Ridge and kernel ridge from one decomposition, a λ for each target, and sweeps with no path."""

import copy
import io
import pickle
import tracemalloc
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from matplotlib.figure import Figure
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import PredefinedSplit, TimeSeriesSplit
from support import N, close, normal_equations, problem

import jaxreg as jr
from jaxreg._kernels.backend import KernelBackend
from jaxreg._linear.closed_form import dual
from jaxreg._linear.closed_form.backend import RidgeBackend

FOLDS, LAMS = np.arange(N) % 5, np.array([0.03, 30, 1e-3, 1, 0.2])
WEIGHTS = np.random.default_rng(0).uniform(0.5, 2, N)
RBF = jr.Kernel(gamma=0.05)


def many(features, targets=3, rows=N):
    """Targets from all but noiseless to all noise, so that they choose different λ."""
    rng, X = np.random.default_rng(1), problem(n=rows, p=features)[0]
    noise = np.geomspace(0.1, 30, targets) * rng.normal(size=(rows, targets))
    return X, 3 + X[:, :4] @ rng.normal(size=(4, targets)) + noise


def kernel_ridge(K, Y, lam, weights, fit_intercept=True):
    """(coef, intercept), from the optimality conditions as one linear system."""
    n, border = len(K), np.full((len(K), 1), float(fit_intercept))
    system = np.block([[K + np.diag(lam * weights.sum() / weights), border], [border.T, 0]])
    system[n, n] = not fit_intercept
    solution = np.linalg.solve(system, np.r_[Y, 0 * Y[:1]])
    return solution[:n], solution[n]


@pytest.fixture
def decompositions(monkeypatch):
    """The sizes of the matrices that get decomposed. Nothing may fall back on a slower route."""
    sizes, eigen = [], dual.eigen
    monkeypatch.setattr(dual, "eigen", lambda G, d: sizes.append(len(G)) or eigen(G, d))
    monkeypatch.delattr(RidgeBackend, "_paths")
    monkeypatch.delattr(KernelBackend, "solve")
    return sizes


@pytest.mark.parametrize("kernel", [None, RBF], ids=["wide", "kernel"])
@pytest.mark.parametrize("targets", [3, 60])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(
    "splitter", [PredefinedSplit(FOLDS), TimeSeriesSplit(3, gap=1)], ids=["k", "time"]
)
def test_folds_match_their_own_closed_forms(
    kernel, targets, fit_intercept, splitter, decompositions
):
    X, Y = many(6 if kernel else 70, targets)
    offset, features = 0.3 * X[:, :1], rbf_kernel(X, gamma=0.05) if kernel else X

    def closed_form(lam, rows):
        arguments = (Y - offset)[rows], lam, WEIGHTS[rows], fit_intercept
        if not kernel:
            return normal_equations(X[rows], *arguments)
        coef, (own, intercept) = (
            np.zeros(Y.shape),
            kernel_ridge(features[rows][:, rows], *arguments),
        )
        coef[rows] = own
        return coef, intercept

    def misses(lam, train, test):
        coef, intercept = closed_form(lam, train)
        return (Y - offset - features @ coef - intercept)[test]

    options = {"sample_weight": WEIGHTS, "offset": offset, "fit_intercept": fit_intercept}
    for score, size in (("squared_error", np.square), ("absolute_error", np.abs)):
        cv = jr.cross_validate(
            X, Y, "squared", jr.l2(), LAMS, splitter, score=score, kernel=kernel, **options
        )
        for scores, (train, test) in zip(cv.scores, splitter.split(X), strict=True):
            wanted = [np.average(size(misses(lam, train, test)), 0, WEIGHTS[test]) for lam in LAMS]
            close(scores / wanted, np.ones_like(scores), 1e-9)
    for lam, fit in zip(LAMS, cv.path, strict=True):
        coef, intercept = closed_form(lam, np.arange(N))
        close(fit.coef, coef, 1e-9)
        close(fit.intercept, intercept, 1e-9)
        size = np.sum(coef * (features @ coef if kernel else coef), axis=0)
        close(fit.value, (np.average(misses(lam, ..., ...) ** 2, 0, WEIGHTS) + lam * size) / 2)
    assert len(decompositions) == 2 * (1 if isinstance(splitter, PredefinedSplit) else 4)


@pytest.mark.parametrize("kernel", [None, RBF], ids=["wide", "kernel"])
@pytest.mark.parametrize(("score", "memory"), [("r2", None), ("correlation", None), ("r2", 30_000)])
def test_float32_keeps_its_digits(kernel, score, memory, decompositions):
    X, Y = (values.astype(np.float32) for values in many(6 if kernel else 70, 60))
    options = {"lams": np.geomspace(1e5, 1e-3, 30), "folds": 16, "score": score, "kernel": kernel}
    single = jr.cross_validate(X, Y + 100, penalty=jr.l2(), memory=memory, **options)
    double = jr.cross_validate(X.astype(float), Y + 100, penalty=jr.l2(), **options)
    assert single.scores.dtype == single.best.coef.dtype == np.float32
    np.testing.assert_allclose(single.mean, double.mean, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "trouble", ["zero weights", "one heavy row", "an outlier", "repeated rows", "standardize"]
)
def test_a_fold_that_the_whole_cannot_serve_is_solved_alone(trouble):
    (X, Y), weights, pairs = many(70), WEIGHTS.copy(), list(PredefinedSplit(FOLDS).split())
    train, test = pairs[0]
    if trouble == "zero weights":
        weights[:2] = 0
    elif trouble == "one heavy row":
        weights[0] = 1e13
    elif trouble == "an outlier":
        X[0, 1], test = 1e9, test[1:]
    elif trouble == "repeated rows":
        test = np.r_[test, test[:2]]
    scale = np.diag(np.cov(X[train].T, aweights=weights[train], ddof=0)) ** 0.5
    scale = scale if trouble == "standardize" else 1
    options = {"sample_weight": weights, "standardize": trouble == "standardize", "tol": 1e-3}
    with pytest.MonkeyPatch.context() as patch:  # the fit on all the rows is not the point here
        patch.setattr("jaxreg._core.boundary.warn", lambda *_: None)
        cv = jr.cross_validate(X, Y, "squared", jr.l2(), LAMS, [(train, test)], **options)
    for lam, scores in zip(LAMS, cv.scores[0], strict=True):
        coef, intercept = normal_equations(X[train] / scale, Y[train], lam, weights[train])
        misses = Y[test] - X[test] / scale @ coef - intercept
        close(scores, np.average(misses**2, 0, weights[test]), 1e-8)


@pytest.mark.filterwarnings("ignore::jaxreg.ConvergenceWarning")
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("kind", ["rbf", "linear", "polynomial"])
def test_kernel_ridge_is_certified_only_within_its_tolerance(kind, dtype, monkeypatch):
    """The duality gap in extended precision, for each λ until the spectrum gives up."""
    monkeypatch.setattr(KernelBackend, "solve", mock.Mock(side_effect=NotImplementedError))
    X, Y = (values.astype(dtype) for values in many(4, 16))
    X, certified = X + dtype(5), 0
    wide, tol = X.astype(np.longdouble), 1e-9 if dtype is np.float64 else 1e-5
    K = wide @ wide.T if kind == "linear" else (wide @ wide.T / 4) ** 3
    K = np.exp(-np.sum((wide[:, None] - wide) ** 2, axis=2) / 256) if kind == "rbf" else K
    kernel = jr.Kernel(kind, gamma=1 / 256 if kind == "rbf" else 1 / 4)
    for lam in (10.0 ** np.arange(6, -16, -0.5)).astype(dtype):
        try:
            fit = jr.fit(X, Y, penalty=lam * jr.l2(), kernel=kernel)
        except NotImplementedError:  # it was left to the other route
            break
        a = fit.coef.astype(np.longdouble)
        miss = Y - fit.intercept.astype(np.longdouble) - K @ a
        value = np.mean(miss**2, axis=0) + lam * np.sum(a * (K @ a), axis=0)
        assert np.all(np.mean((miss - N * lam * a) ** 2, axis=0) <= tol * value)
        certified += fit.converged.all()
    assert 8 <= certified < 44


def test_a_kernel_that_is_not_positive_goes_to_the_other_route():
    X, Y = many(6, 16)
    kernel = jr.Kernel("sigmoid", gamma=0.01)
    fit = jr.fit(X, Y, penalty=jr.l2(), kernel=kernel)
    close(fit.coef, kernel_ridge(kernel(X, X), Y, 1, np.ones(N))[0], 1e-4)
    assert fit.steps.all()


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [None, RBF], ids=["wide", "kernel"])
def test_the_device_gives_the_hosts_answers(kernel, decompositions):
    X, Y = (values.astype(np.float32) for values in many(6 if kernel else 70, 60))
    options = {"penalty": jr.l2(), "lams": LAMS, "folds": 4, "kernel": kernel}
    host = jr.cross_validate(X, Y, **options)
    device = jr.cross_validate(X, Y, method="products", keep_path=False, **options)
    close(device.scores, host.scores, 1e-5)
    close(device.best.predict(X), host.best.predict(X), 1e-5)


@pytest.mark.slow
def test_tall_float32_ridge_on_the_device_needs_no_svd(decompositions):
    X, Y = (values.astype(np.float32) for values in many(500, rows=1000))
    options = {"penalty": jr.l2(), "lams": LAMS, "folds": 4}
    host = jr.cross_validate(X, Y, **options)
    device = jr.cross_validate(jax.device_put(X), Y, method="products", **options)
    assert device.scores.dtype == device.path.coef.dtype == np.float32
    close(device.scores, host.scores, 1e-6)
    close(device.path.coef, host.path.coef, 1e-6)


@pytest.mark.parametrize("features", [6, 70])
@pytest.mark.parametrize("least", [0, 1e-3])
def test_ridge_takes_a_lambda_for_each_target_from_one_decomposition(features, least, monkeypatch):
    (X, Y), lams = many(features, 40), np.r_[least, np.geomspace(1e-3, 10, 39)]
    calls, eigh = [], np.linalg.eigh
    monkeypatch.setattr(np.linalg, "eigh", lambda G: calls.append(G) or eigh(G))
    fit = jr.fit(X, Y, penalty=lams * jr.l2(), sample_weight=WEIGHTS)
    assert len(calls) == 1
    assert not fit.steps.any()
    for t, lam in enumerate(lams):
        coef, intercept = normal_equations(X, Y[:, t], lam or 1e-8, WEIGHTS)
        close(fit.coef[:, t], coef, 1e-9 if lam else 1e-5)
        close(fit.intercept[t], intercept, 1e-9 if lam else 1e-5)


@pytest.mark.parametrize(
    ("loss", "penalty", "options"),
    [
        ("squared", jr.elastic_net(0.5, np.arange(6)) + jr.nonnegative(), {"standardize": True}),
        ("huber", jr.l2(), {}),
        pytest.param("squared", jr.mcp(), {}, marks=pytest.mark.native_only),
        ("squared", 2 * jr.l2(), {"kernel": RBF}),
        ("absolute", jr.l2(), {"kernel": RBF}),
    ],
    ids=str,
)
def test_a_lambda_for_each_target_equals_lone_fits(loss, penalty, options):
    (X, Y), lams = many(6), np.array([0.3, 0.01, 1])
    fit = jr.fit(X, Y, loss, lams * penalty, **options)
    for t, lam in enumerate(lams):
        close(fit.coef[:, t], jr.fit(X, Y[:, t], loss, lam * penalty, **options).coef, 1e-6)


def test_lambdas_are_matched_with_targets_by_name_and_by_count():
    (X, Y), lams = many(6), pd.Series([0.3, 0.01, 1], list("abc"))
    named = jr.fit(X, pd.DataFrame(Y, columns=list("abc")), penalty=lams[::-1] * jr.l2())
    close(named.coef, jr.fit(X, Y, penalty=list(lams) * jr.l2()).coef)
    for y in (Y, Y[:, 0]):
        with pytest.raises(ValueError, match="has 6 values, one for each target.*weights="):
            jr.fit(X, y, penalty=np.ones(6) * jr.l2())
    with pytest.raises(ValueError, match="≥ 0.*entry 1"):
        np.array([1, -1]) * jr.l2()


@pytest.mark.slow
def test_each_targets_lambda_has_its_own_derivative(x64):
    (X, Y), lams = many(6), np.array([0.3, 0.01, 1])
    slopes = jax.jit(jax.grad(lambda lams: jr.fit(X, Y, penalty=lams * jr.l2()).value.sum()))(lams)
    coefs = [normal_equations(X, y, lam)[0] for y, lam in zip(Y.T, lams, strict=True)]
    close(slopes, np.sum(np.square(coefs), axis=1) / 2)


SWEEPS = {
    "tall ridge": (6, {"penalty": jr.l2()}),
    "wide ridge": (70, {"penalty": lambda a: a * jr.l2(), "grid": {"a": [1, 3]}}),
    "ridge by QR": (70, {"penalty": jr.l2(), "lams": [1, 0, 100]}),
    "kernel ridge": (6, {"kernel": RBF}),
    "kernel": (6, {"kernel": RBF, "loss": "absolute"}),
    "gram": (6, {"penalty": jr.elastic_net, "grid": {"l1_ratio": [0.1, 1]}}),
    "rows": (6, {"loss": "huber"}),
    "mcp": (6, {"penalty": jr.mcp()}),
    "coupled targets": (6, {"penalty": jr.l1_ball(10)}),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * name.startswith("coupled")) for name in SWEEPS],
)
def test_without_the_path_the_choices_are_the_same(name):
    features, options = SWEEPS[name]
    (X, Y), options = many(features), {"lams": LAMS, "folds": FOLDS} | options
    whole = jr.cross_validate(X, Y, **options)
    lean = jr.cross_validate(X, Y, keep_path=False, **options)
    for field in ("lams", "scores", "se", "lam_min", "lam_1se"):
        close(getattr(lean, field), getattr(whole, field))
    np.testing.assert_equal(lean.best_params, whole.best_params)
    for fit, wanted in ((lean.best, whole.best), (lean.best_1se, whole.best_1se)):
        assert np.all(fit.converged)
        for field in ("coef", "intercept", "value", *["multiplier"] * name.startswith("coupled")):
            close(getattr(fit, field), getattr(wanted, field), 1e-6)


@pytest.mark.parametrize("loss", ["squared", "multinomial"])
def test_one_problem_without_its_path(loss):
    X, y = problem(loss)
    X = scipy.sparse.csr_array(X)
    whole, lean = (jr.cross_validate(X, y, loss, None, LAMS, 3, keep_path=k) for k in (True, False))
    close(lean.best.linear_predictor(X), whole.best.linear_predictor(X))
    close(lean.best_1se.linear_predictor(X), whole.best_1se.linear_predictor(X))
    assert repr(lean).splitlines()[:-1] == repr(whole).splitlines()[:-1]


@pytest.mark.parametrize(
    "penalty", [jr.l2(), pytest.param(jr.l1(), marks=pytest.mark.native_only)], ids=repr
)
def test_the_path_is_never_held(penalty):
    (X, Y), lams = many(1000, 100, 20), np.geomspace(100, 10, 50)
    tracemalloc.start()
    jr.cross_validate(X, Y, penalty=penalty, lams=lams, folds=2, keep_path=False, memory=2**22)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 1000 * 100 * len(lams) / 4


def test_a_result_without_its_path_is_stored_and_plotted_and_says_what_it_lacks():
    X, Y = many(6)
    Y, file = pd.DataFrame(Y, columns=list("abc")), io.BytesIO()
    options = {"penalty": jr.elastic_net, "grid": {"l1_ratio": [0.1, 1]}, "lams": LAMS}
    cv = jr.cross_validate(X, Y, keep_path=False, **options)
    jr.save(file, cv)
    stored = jr.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(cv)), copy.deepcopy(cv)
    for each in stored:
        assert repr(each) == repr(cv)
        close(each.best_1se.predict(X), cv.best_1se.predict(X), 0)
    wanted = jr.cross_validate(X, Y, **options).to_xarray()["mean"].sel(target="b", l1_ratio=1)
    assert cv.to_xarray()["mean"].sel(target="b", l1_ratio=1).equals(wanted)
    assert jr.plot.cross_validation(cv, Figure().subplots(), target=0).lines
    for use in (lambda: cv.path.predict(X), lambda: cv.path[0, 0], lambda: jr.plot.path(cv)):
        with pytest.raises((AttributeError, TypeError), match="keep_path=True"):
            use()
    with pytest.raises(ValueError, match="resamples.*keep_path=True"):
        jr.cross_validate(X, Y, keep_path=False, resamples=jr.Bootstrap(2))


@pytest.mark.parametrize("loss", ["squared", "huber"])
@pytest.mark.parametrize("first", [True, False])
def test_one_checkpoint_serves_with_and_without_the_path(tmp_path, first, loss):
    (X, Y), options = many(6), {"loss": loss, "lams": LAMS, "folds": FOLDS, "checkpoint": tmp_path}
    before = jr.cross_validate(X, Y, keep_path=first, **options)
    max(tmp_path.glob("chunk-*")).unlink()
    after = jr.cross_validate(X, Y, keep_path=not first, **options)
    close(after.scores, before.scores)
    close(after.best.coef, before.best.coef, 1e-6)


def test_a_path_too_large_to_hold_is_refused_with_the_remedy():
    X, Y = np.ones((4, 10**5)), np.ones((4, 10**4))
    with pytest.raises(MemoryError, match="keep_path=False"):
        jr.cross_validate(X, Y, penalty=jr.l2(), lams=1000, folds=2)
