"""The compiled core: its layouts, its guards, and how it behaves in a process."""

import _thread
import os
import signal
import threading

import numpy as np
import pytest
import scipy.sparse
import scipy.special
from awkward import Case
from support import N, P, close, compilations, log_cosh, problem, run_script

import jaxreg as jr
from jaxreg._core.workers import Workers
from jaxreg._native.library import core

X, Y = problem()
LOSSES = [*jr.losses._NAMED.keys() - {"perceptron", "binomial", "cox", "ordinal"}]
MEANS = {"squared": lambda z: z, "logistic": scipy.special.expit, "poisson": np.exp}


def test_the_core_was_built():
    assert core().__name__.endswith(os.environ.get("JAXREG_CORE", ""))


@pytest.mark.parametrize("loss", sorted(LOSSES))
def test_each_loss_has_the_value_of_its_formula(loss):
    X, y = problem("poisson" if loss == "negative_binomial" else loss)
    weights, offset = np.arange(N) % 3, np.cos(np.arange(N))
    fit = jr.fit(X, y, loss, 0.02 * jr.l1(), sample_weight=weights, offset=offset)
    rows = fit.loss(np.eye(3)[y] if loss == "multinomial" else y, fit.linear_predictor(X, offset))
    wanted = np.average(rows, weights=weights) + 0.02 * np.abs(fit.coef).sum()
    assert fit.value == pytest.approx(wanted, rel=1e-13)


@pytest.mark.parametrize("loss", MEANS)
@pytest.mark.parametrize(
    "shape", [(3, 1), (17, 5), (33, 70), (1025, 3), (1100, 66), (2600, 130), (90, 700)], ids=str
)
def test_every_fold_is_optimal_at_any_shape(shape, loss):
    """The shapes leave remainders in every vector, tile and panel."""
    X, y = problem(loss, n=shape[0], p=max(shape[1], 3))
    X, rows = X[:, : shape[1]], np.arange(shape[0])
    y[:3] = 0, 1, 1
    draws = [np.r_[0, 1, rows[2:][rows[2:] % 7 != k]] for k in range(7)]
    path = jr.path(X, y, loss, jr.l1(), 20, lam_ratio=0.02, resamples=draws)
    for draw, coef, intercept in zip(
        draws, path.resamples.coef, path.resamples.intercept, strict=True
    ):
        miss = y[draw] - MEANS[loss](coef @ X[draw].T + intercept[:, None])
        pull = miss @ X[draw] / len(draw) / path.lams[:, None]
        np.testing.assert_allclose(pull, np.where(coef, np.sign(coef), pull.clip(-1, 1)), atol=1e-6)
        assert np.abs(miss.mean(axis=1)).max() < 1e-8


LAYOUTS = {
    "fortran": np.asfortranarray,
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "big-endian": lambda X: X.astype(">f8"),
    "unaligned": lambda X: np.frombuffer(b"." + X.tobytes(), offset=1).reshape(X.shape),
    "in records": lambda X: np.rec.fromarrays([X, X > 0])["f0"],
    "integers": lambda X: X.astype(np.int16),
    "csc": scipy.sparse.csc_matrix,
    "csr": scipy.sparse.csr_array,
    "csc with long indices": lambda X: with_long_indices(scipy.sparse.csc_array(X)),
}


def with_long_indices(X):
    X.indices, X.indptr = X.indices.astype(np.int64), X.indptr.astype(np.int64)
    return X


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_path(layout):
    X, y = problem("logistic", p=70)
    X = np.round(X * (np.abs(X) > 1))
    wanted, found = (jr.path(A, y, "logistic", lams=8) for A in (X, LAYOUTS[layout](X)))
    close(found.lams, wanted.lams)
    close(found.linear_predictor(X), wanted.linear_predictor(X), 1e-6)


@pytest.mark.parametrize("seed", range(10_000, 10_060))
def test_awkward_columns_end_with_a_finite_answer(seed):
    case = Case(seed)
    fit = case.fit()
    assert case.objective(fit.coef, fit.intercept) <= case.objective(0 * fit.coef, 0) + 1e-3
    assert fit.converged or case.kind not in ("plain", "repeats")


@pytest.mark.parametrize(
    "penalty",
    [jr.mcp(), jr.scad() + jr.l2(), jr.sparse_group_lasso(np.arange(300) // 4), jr.multi_task()],
    ids=["mcp", "scad", "groups", "multi-task"],
)
@pytest.mark.parametrize("loss", ["squared", "multinomial"])
def test_a_sweep_is_stationary_and_compiles_nothing(loss, penalty):
    X, y = problem(loss, n=200, p=300)
    with compilations() as seen:
        cv = jr.cross_validate(X, y, loss, penalty, 4, 3, lam_ratio=0.7)
        fit, mean = cv.path[-1], cv.path[-1].predict_proba if loss != "squared" else None
        miss = mean(X) - np.eye(3)[y] if mean else fit.predict(X) - y
        assert repr(cv) and repr(fit)  # noqa: PT018
    assert not seen
    assert fit.coef.any()
    moved = (cv.lams[-1] * penalty).prox(fit.coef - 0.01 * X.T @ miss / len(y), 0.01)
    close(moved, fit.coef, 1e-8)


def test_a_users_loss_compiles_once_for_all_shapes():
    jr.cross_validate(X, Y, log_cosh, lams=3, folds=3)
    with compilations() as seen:
        for rows, columns in (20, 4), (9000, 3):
            A, y = problem(n=rows, p=columns)
            fit = jr.cross_validate(A, y, log_cosh, lams=[0.01], folds=3).best
            pull = A.T @ np.tanh(y - fit.predict(A)) / rows
            close(pull[fit.coef != 0], 0.01 * np.sign(fit.coef[fit.coef != 0]), 1e-6)
    assert not seen


def test_an_error_in_a_users_loss_reaches_the_caller():
    def broken(y, z):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        jr.cross_validate(X, Y, broken)


@pytest.mark.parametrize("value", [1e69, 1e-69])
@pytest.mark.parametrize("loss", ["squared", "logistic", "hinge"])
def test_extreme_units_give_the_answer(loss, value):
    X, y = problem(loss)
    fit = jr.fit(X * value, y, loss, 0.05 * value * jr.l1())
    assert fit.value == pytest.approx(jr.fit(X, y, loss, 0.05 * jr.l1()).value)


@pytest.mark.parametrize("value", [1e150, 1e200, 1e308, 1e-200, 5e-324])
@pytest.mark.parametrize("loss", ["squared", "logistic", "hinge"])
def test_units_whose_squares_are_out_of_range_are_refused(loss, value):
    X, y = problem(loss)
    with pytest.raises(ValueError, match="column 0.*units"):
        jr.fit(np.c_[np.sign(X[:, 0]) * value, X], y, loss, 0.05 * jr.l1())


def test_damaged_sparse_indices_are_refused():
    for kind in scipy.sparse.csc_array, scipy.sparse.csr_array:
        damaged = kind(X)
        damaged.indices[5] = 10**6
        with pytest.raises(ValueError, match="ind"):
            jr.fit(damaged, Y, penalty=jr.l1())
    for starts, rows in ([0, 3], [0, 1]), ([0, 2], [0, 9]), ([1, 0], [0, 1]), ([], []):
        with pytest.raises(ValueError, match="damaged|no rows"):
            core().Sparse(4, np.array(starts, int), np.int32(rows), np.ones(len(rows)), None)


@pytest.mark.parametrize(
    "change",
    [
        {"y": np.ones((1, N - 1))},
        {"offset": np.ones((2, N))},
        {"weights": np.ones((2, 1, N))},
        {"weights": np.ones((1, 2, N))},
        {"outputs": 2},
        {"least": np.ones((2, N))},
        {"intercepts": np.ones(2)},
        {"form": (np.ones((4, P + 1)), None, None)},
        {"form": (np.ones((4, P)), np.arange(P), np.ones(2))},
        {"start": np.ones(P + 1)},
        {"results": (np.ones((2, 6)), None, None, None)},
        {"results": (np.ones((1, 6)), None, np.array([N]), np.ones((1, 1, 1)))},
    ],
    ids=lambda change: next(iter(change)),
)
def test_the_core_checks_every_shape(change):
    arguments = {
        "X": core().Dense(X, None, None, 1),
        "loss": core().Logistic(),
        "outputs": 1,
        "y": np.ones((1, N)),
        "offset": None,
        "least": None,
        "weights": np.ones((1, 1, N)),
        "form": (np.ones((4, P)), None, None),
        "start": None,
        "intercepts": None,
        "fit_intercept": True,
        "standardize": False,
        "request": core().Request(np.ones(1), 1e-9, 10, False, None, None),
        "results": (np.ones((1, 6)), None, None, None),
    } | change
    form, request, results = map(arguments.pop, ("form", "request", "results"))
    with pytest.raises(ValueError, match="wrong shape"):
        core().solve_rows(core().RowData(**arguments), form, request, [core().Results(*results)])


@pytest.mark.parametrize("resamples", [None, jr.Bootstrap(3)], ids=["alone", "in threads"])
def test_ctrl_c_stops_a_path_midway(resamples, monkeypatch, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    solved, advance, first = [], Workers.advance, threading.Lock()

    def watched(workers, cells):
        solved.append(cells)
        if first.acquire(blocking=False):
            _thread.interrupt_main()
        advance(workers, cells)

    monkeypatch.setattr(Workers, "advance", watched)
    X, y = problem("logistic", n=3000, p=20)
    with pytest.raises(KeyboardInterrupt):
        jr.path(X, y, "logistic", jr.mcp(), 100_000, resamples=resamples)
    assert sum(solved) < 50_000


def test_native_work_starts_no_xla_and_survives_a_fork():
    run_script("""
import multiprocessing, sys, jax, numpy as np, pytest, jaxreg as jr
from jax._src.xla_bridge import backends_are_initialized
from jaxreg.sklearn import SVC, LogisticRegression, SGDClassifier
from support import log_cosh, problem
X, y = problem("logistic")

def native(_):
    for model in SVC(), LogisticRegression(), SGDClassifier():
        model.fit(X, y).predict(X)
    jr.ridge(X, y, [0, 1]), jr.cross_validate(X, y, penalty=jr.l2())
    penalty = jr.sparse_group_lasso([0, 0, 1, 1, 2, 2]) + jr.nonnegative()
    cv = jr.cross_validate(X, y, "logistic", penalty, 5, score="misclassification")
    return repr(cv), cv.best.predict_proba(X).sum()

def compiled(k):
    return jr.fit(X, y, log_cosh) if k else jr.fit(X, y, penalty=jr.l1(), method="products")

wanted = native(0)
assert not backends_are_initialized()
jax.numpy.ones(3).sum().block_until_ready()
if sys.platform == "linux":
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(native, [0]).get(200) == wanted
        for k in 0, 1:
            with pytest.raises(RuntimeError, match="spawn"):
                pool.apply_async(compiled, [k]).get(200)
""")


def test_rows_that_round_alike_do_not_stall_a_sparse_path():
    rng, rows = np.random.default_rng(0), 100_000
    has = rng.random(rows) < 0.05
    labels = rng.random(rows) < 0.3 + 0.4 * has
    path = jr.path(scipy.sparse.csc_array(has[:, None] * 1.0), labels, "logistic", lams=30)
    assert path.converged.all()
    chances = 1 / (1 + np.exp(-path.intercept - path.coef[:, 0]))
    close(chances[1:], labels[has].mean() - path.lams[1:] / has.mean(), 1e-8)
