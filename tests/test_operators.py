"""X as a LinearOperator, against cvxpy, closed forms and the same matrix."""

import pickle
import threading
import types

import cvxpy as cp
import jax
import numpy as np
import pytest
import scipy.fft
from penalty_cases import CONCAVE, CONVEX, ORDERED
from scipy.sparse.linalg import LinearOperator, aslinearoperator
from sklearn.model_selection import KFold
from support import QUANTILE, N, P, close, cvx_fit, normal_equations, problem

import jaxreg as jr

pytestmark = pytest.mark.native_only

X, Y = problem()
LASSO = 0.05 * jr.l1()
WEIGHTS = np.random.default_rng(1).integers(0, 4, N).astype(float)
OFFSET = np.random.default_rng(2).normal(size=N) / 4


def operator(matrix, times=None, adjoint=None, dtype=float):
    return LinearOperator(
        matrix.shape, times or matrix.__matmul__, adjoint or matrix.T.__matmul__, dtype=dtype
    )


def sampled_dct(rows, size, calls):
    """Given a matrix, these products would transform the wrong axis."""

    def times(w):
        calls.append(w.shape)
        return scipy.fft.idct(w, norm="ortho")[rows]

    def adjoint(r):
        calls.append(r.shape)
        return scipy.fft.dct(np.bincount(rows, r, size), norm="ortho")

    return LinearOperator((len(rows), size), times, adjoint, dtype=float)


@pytest.mark.parametrize("name", CONVEX | ORDERED)
def test_every_penalty_agrees_with_cvxpy(name):
    penalty, regularizer = (CONVEX | ORDERED)[name]
    fit = jr.fit(operator(X), Y, penalty=penalty, sample_weight=WEIGHTS, offset=OFFSET)
    value, coef = cvx_fit(X, Y, "squared", regularizer, WEIGHTS, OFFSET)
    assert fit.converged
    close(fit.value, value, 1e-8)
    close(fit.coef, coef, 1e-4)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("loss", ["logistic", "poisson", "multinomial", "huber", "hinge", QUANTILE])
def test_losses_agree_with_cvxpy(loss, fit_intercept):
    X, y = problem(loss)
    penalty, regularizer = CONVEX["l1"]
    fit = jr.fit(operator(X), y, loss, penalty, fit_intercept=fit_intercept)
    assert fit.converged
    close(fit.value, cvx_fit(X, y, loss, regularizer, fit_intercept=fit_intercept)[0], 1e-8)


@pytest.mark.parametrize("name", CONCAVE)
def test_concave_penalties_reach_the_matrixs_point(name):
    penalty = 0.2 * CONCAVE[name][0]
    close(jr.fit(operator(X), Y, penalty=penalty).coef, jr.fit(X, Y, penalty=penalty).coef)


def test_a_wide_sum_with_no_prox_agrees_with_cvxpy():
    X, y = problem(n=40, p=100)
    D = np.diff(np.eye(100), 2, axis=0)
    fit = jr.fit(operator(X), y, penalty=0.1 * jr.compose(jr.l1(), D))
    value, _ = cvx_fit(X, y, "squared", lambda w: (0.1 * cp.norm1(D @ w), []))
    assert fit.converged
    close(fit.value, value, 1e-8)


@pytest.mark.parametrize("ratio", [0.05, 1e-6])
def test_compressed_sensing_takes_few_products_of_one_vector(ratio):
    rng = np.random.default_rng(0)
    calls = []
    A = sampled_dct(rng.choice(4096, 1024, replace=False), 4096, calls)
    truth = np.where(rng.random(4096) < 0.015, rng.normal(size=4096), 0)
    y = A @ truth
    lam = ratio * np.abs(A.T @ y).max() / len(y)
    fit = jr.fit(A, y, penalty=lam * jr.l1(), fit_intercept=False)
    slopes = A.T @ (y - fit.predict(A)) / len(y) / lam
    assert fit.converged
    assert np.abs(slopes).max() < 1 + 1e-6
    close(slopes[fit.coef != 0], np.sign(fit.coef[fit.coef != 0]), 1e-6)
    assert len(calls) < 600
    assert set(calls) == {(1024,), (4096,)}


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        ("squared", {"folds": KFold(3), "sample_weight": WEIGHTS, "keep": True}),
        ("squared", {"relax": [0, 1]}),
        ("squared", {"resamples": jr.Bootstrap(2)}),
        ("logistic", {"penalty": jr.elastic_net, "grid": {"l1_ratio": [0.5, 1]}}),
        ("multinomial", {"penalty": jr.multi_task()}),
        ("cox", {}),
    ],
)
def test_cross_validation_is_that_of_the_matrix(loss, options):
    X, y = problem(loss)
    y = jr.survival(np.exp(-y), np.arange(N) % 4 > 0) if loss == "cox" else y
    options = {"lams": [0.2, 0.05, 0.01], "folds": 3} | options
    found, wanted = (jr.cross_validate(each, y, loss, **options) for each in (operator(X), X))
    assert np.all(found.converged)
    close(found.scores, wanted.scores)
    close(found.path.coef, wanted.path.coef)
    close(found.path.linear_predictor(operator(X)), wanted.path.linear_predictor(X))


@pytest.mark.parametrize("penalty", [jr.l1(), jr.group_lasso(np.arange(P) // 2), jr.l1_ball(1)])
def test_the_automatic_grid_is_that_of_the_matrix(penalty):
    found, wanted = (jr.path(each, Y, penalty=penalty, lams=5) for each in (operator(X), X))
    close(found.lams, wanted.lams, 1e-4)
    close(found.coef, wanted.coef, 1e-4)


def test_targets_with_weights_of_their_own():
    y = np.c_[Y, Y[::-1]]
    weights = np.c_[WEIGHTS, WEIGHTS[::-1]]
    fit = jr.fit(operator(X), y, penalty=0.1 * jr.l2(), sample_weight=weights)
    for k in range(2):
        coef, intercept = normal_equations(X, y[:, k], 0.1, weights[:, k])
        close(fit.coef[:, k], coef)
        close(fit.intercept[k], intercept)


def test_wild_units_large_means_and_idle_columns():
    units = 10.0 ** np.arange(-9, 9, 3)
    wild = np.c_[(X + 1000) * units, np.zeros(N), np.full(N, 0.7)]
    fit = jr.fit(operator(wild), Y)
    assert fit.converged
    close(fit.coef[:P] * units, normal_equations(X, Y, 0)[0])
    assert not fit.coef[P:].any()


def test_folds_that_never_see_a_column_fill_it_in():
    """Through a transform and its inverse, such a column is rounding error and not 0."""
    there_and_back = lambda w: scipy.fft.idct(scipy.fft.dct(w))  # noqa: E731
    A = LinearOperator((N, N), there_and_back, there_and_back, dtype=float)
    D = np.diff(np.eye(N), axis=0)
    options = {"penalty": jr.tikhonov(D.T @ D), "lams": [0.1], "folds": 3, "fit_intercept": False}
    found = jr.cross_validate(A, Y, **options)
    assert np.all(found.converged)
    close(found.scores, jr.cross_validate(np.eye(N), Y, **options).scores)


def test_an_operator_in_float32_is_proved_only_to_its_precision():
    single = X.astype(np.float32)
    products = [lambda v, M=M: M @ v.astype(np.float32) for M in (single, single.T)]
    fit = jr.fit(operator(single, *products, np.float32), Y.astype(np.float32), penalty=LASSO)
    assert fit.converged
    assert fit.coef.dtype == np.float32
    close(fit.coef, jr.fit(X, Y, penalty=LASSO).coef, 1e-4)
    assert jr.fit(operator(single), Y, penalty=LASSO, tol=1e-13).converged
    with pytest.warns(jr.ConvergenceWarning, match="precision"):
        fit = jr.fit(operator(single, *products), Y, penalty=LASSO, tol=1e-13)
    assert fit.status == jr.Status.STALLED


def test_separable_classes_have_no_minimizer():
    with pytest.warns(jr.ConvergenceWarning):
        assert jr.fit(operator(X), X[:, 0] > 0, "logistic").status == jr.Status.NO_MINIMIZER


def test_an_operator_may_reuse_its_buffers_and_is_called_from_one_thread():
    threads = set()

    def careless(matrix):
        buffer = np.empty(len(matrix))

        def product(vector):
            threads.add(threading.get_ident())
            np.matmul(matrix, vector, out=buffer)
            vector[:] = np.nan
            return buffer

        return product

    A = types.SimpleNamespace(shape=X.shape, matvec=careless(X), rmatvec=careless(X.T))
    found = jr.cross_validate(A, Y, lams=[0.1, 0.01])
    close(found.scores, jr.cross_validate(X, Y, lams=[0.1, 0.01]).scores)
    assert threads == {threading.get_ident()}
    close(pickle.loads(pickle.dumps(found.best)).predict(A), found.best.predict(X))


@pytest.mark.parametrize("after", [0, 5, 25])
def test_the_operators_own_exception_reaches_the_user(after):
    calls = iter(range(after))

    def times(w):
        if next(calls, None) is None:
            raise KeyError("the scanner is off")
        return X @ w

    with pytest.raises(KeyError, match="scanner"):
        jr.cross_validate(operator(X, times), Y)


def test_a_checkpoint_knows_its_operator(tmp_path):
    first = jr.path(operator(X), Y, lams=3, checkpoint=tmp_path)
    close(jr.path(aslinearoperator(X), Y, lams=3, checkpoint=tmp_path).coef, first.coef, 0)
    with pytest.raises(ValueError, match="X"):
        jr.path(operator(X[::-1]), Y, lams=3, checkpoint=tmp_path)


def test_predicting_needs_no_adjoint():
    fit = jr.fit(X, Y, penalty=LASSO)
    A = LinearOperator(X.shape, X.__matmul__)
    close(fit.predict(A), X @ fit.coef + fit.intercept, 1e-14)
    close(fit.score(A, Y), fit.score(X, Y), 1e-14)


@pytest.mark.parametrize(
    ("A", "error", "words"),
    [
        (LinearOperator(X.shape, X.__matmul__), TypeError, "no adjoint"),
        (types.SimpleNamespace(shape=X.shape, matvec=X.__matmul__), TypeError, "no adjoint"),
        (operator(X, adjoint=np.linalg.pinv(X).__matmul__), ValueError, "not the adjoint"),
        (operator(X, adjoint=lambda r: X.T @ r * (1 + 1e-8)), ValueError, "not the adjoint"),
        (operator(X, adjoint=lambda r: X[1:].T @ r[1:]), ValueError, "not the adjoint"),
        (operator(X, lambda w: X @ w + 1), ValueError, "not linear"),
        (operator(X, lambda w: X @ w * np.nan), ValueError, "matvec .* NaN"),
        (operator(X, adjoint=lambda r: X.T @ r + np.inf), ValueError, "rmatvec .* NaN"),
        (operator(X, lambda w: X @ w + 0j), TypeError, "real, but its matvec returned complex"),
        (aslinearoperator(X + 0j), TypeError, "real, but its dtype is complex"),
        (operator(X * 1e-200), ValueError, "out of range"),
        (operator(X[1:]), ValueError, "rows"),
    ],
)
def test_a_faulty_operator_is_refused(A, error, words):
    with pytest.raises(error, match=words):
        jr.fit(A, Y)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda A: jr.fit(A, Y, standardize=True), "standardize=True needs the columns"),
        (lambda A: jr.path(A, Y, kernel="rbf"), "kernel needs the columns"),
        (lambda A: jr.path(A, Y, penalty=jr.elastic_net(0.5), relax=[0]), "relax .* the columns"),
        (lambda A: jr.fit(A, Y, solver=jr.LBFGS()), "operator.* solver"),
        (lambda A: jr.fit(A, Y, method="products"), "operator.* method='products'"),
        (lambda A: jax.jit(lambda y: jr.fit(A, y).coef)(Y), "operator.* jit"),
        (lambda A: jax.jit(lambda fit: fit.predict(A))(jr.fit(X, Y)), "operator.* jit"),
        (lambda A: jr.fit(X, Y, penalty=jr.l2(), kernel="rbf").predict(A), "needs the columns"),
        (lambda A: jr.ridge(A, Y, 1), "operator, use jr.fit"),
        (lambda A: jr.ridge_lam(A, 2), "ridge_lam needs the columns"),
        (lambda A: jr.loo(A, Y), "loo needs the columns"),
        (lambda A: jr.effective_dim(A, Y), "effective_dim needs the columns"),
        (lambda A: jr.best_subset(A, Y, 2), "best_subset needs the columns"),
        (lambda A: jr.inference(A, Y), "inference needs the columns"),
        (lambda A: jr.bias_variance(A, Y, A, Y), "needs the columns"),
    ],
)
def test_what_needs_more_than_products_is_refused(call, words):
    with pytest.raises(TypeError, match=words):
        call(operator(X))
