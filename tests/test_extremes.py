"""Numbers at the ends of their types, mixed precisions, and damaged sparse matrices."""

import decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO
from support import N, P, close, problem

import jaxreg as jr
import jaxreg.sklearn as models
from jaxreg._core.magnitudes import nan_if_out_of_range
from jaxreg._native.library import core

X, Y = problem()
SINGLE = np.float32(X)
SECONDS = 1.7e9  # float32 rounds it to the nearest 128
CALLS = {
    "least squares": lambda X, y: jr.fit(X, y),
    "standardized": lambda X, y: jr.fit(X, y, penalty=0.02 * jr.l1(), standardize=True),
    "sparse": lambda X, y: jr.fit(scipy.sparse.csr_array(X), y),
    "path": lambda X, y: jr.path(X, y, lams=3),
    "products": lambda X, y: jr.fit(X, y, "huber", method="products"),
}


def solution(X, y):
    return np.linalg.lstsq(np.c_[X, np.ones(len(X))], y - y[0])[0][:-1]


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("unit", [1e-300, 1e-150, 1e160])
def test_units_whose_squares_are_out_of_range_are_refused_by_name(call, unit):
    for column in X[:, 2], np.eye(N)[7] - np.eye(N)[9]:
        held = X.copy()
        held[:, 2] = unit * column
        with pytest.raises(ValueError, match="X is out of range in column 2"):
            call(held, Y)
    with pytest.raises(ValueError, match="y is out of range in column 'v'"):
        call(X, pd.DataFrame({"u": Y, "v": unit * Y}))


@pytest.mark.native_only
@pytest.mark.parametrize("of_X", [1e-69, 1e68])
@pytest.mark.parametrize("of_y", [1e-69, 1e68])
def test_units_at_the_ends_of_the_range_change_no_fit(of_X, of_y):
    close(jr.fit(X * of_X, Y * of_y).coef * of_X / of_y, solution(X, Y))
    path = jr.path(X * of_X, Y * of_y, lams=4)
    close(path.coef * of_X / of_y, jr.path(X, Y, lams=4).coef)


@pytest.mark.slow
def test_a_traced_column_out_of_range_fails_and_is_not_taken_for_a_constant():
    fit = jax.jit(lambda X: jr.fit(X, np.float32(Y), penalty=0 * jr.l1()))
    units = np.ones((2, P), np.float32)
    units[:, 0] = 1e-12, 1e-25
    small, lost = (fit(SINGLE * each) for each in units)
    close(small.coef * units[0], solution(X, Y), 1e-4)
    assert (small.converged, lost.converged) == (True, False)
    marked = jax.jit(lambda X: nan_if_out_of_range(X, np.float32).todense())
    small, lost = (marked(BCOO.fromdense(SINGLE * each)) for each in units)
    np.testing.assert_array_equal(small, SINGLE * units[0])
    assert np.isnan(lost).all()


def test_tiny_entries_and_rows_of_no_weight_are_not_out_of_range():
    held, y, weights = X.copy(), Y.copy(), np.arange(N) > 0
    held[:40, 1], held[:, 2], y[0] = 1e-250, 0, 1e200
    fit = jr.fit(scipy.sparse.csc_array(held), y, sample_weight=weights * 1e300)
    close(fit.coef, solution(held[1:], y[1:]), 1e-6)


def test_the_range_of_float32_binds_only_where_it_is_computed_in():
    y = np.float32(Y)
    close(jr.fit(SINGLE * np.float32(1e-25), y).coef / 1e25, solution(SINGLE, y), 1e-4)
    close(jr.fit(SINGLE, y * np.float32(1e25)).coef / 1e25, solution(SINGLE, y), 1e-4)
    with pytest.raises(ValueError, match=r"X is out of range.*use float64"):
        jr.fit(SINGLE * np.float32(1e-25), y, "huber", method="products")


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"y": np.float32(Y), "sample_weight": np.arange(N) / 7, "offset": 0.5}, np.float32),
        ({"y": np.arange(N), "offset": [1] * N}, np.float32),
        ({"y": 1.0 * (Y > 2), "loss": "logistic", "penalty": jr.l2()}, np.float32),
        ({"y": Y}, np.float64),
        ({"y": np.float32(Y), "offset": Y / 2}, np.float64),
        ({"y": np.arange(N) + 2**30}, np.float64),
        ({"y": Y.tolist()}, np.float64),
    ],
)
def test_a_fit_has_the_precision_of_its_most_precise_part(options, dtype):
    assert jr.fit(SINGLE, **options).coef.dtype == dtype


@pytest.mark.parametrize("kind", [int, bool])
def test_an_X_of_integers_is_fitted_in_float64(kind):
    whole, counts = (X > 0).astype(kind), np.arange(N) % 5
    close(jr.fit(whole, counts).coef, solution(whole, counts))
    assert jr.fit(whole, counts > 1, "logistic").coef.dtype == np.float64


def test_a_float32_X_rounds_neither_y_nor_the_offset():
    wanted = solution(SINGLE, Y)
    close(jr.fit(SINGLE, Y + SECONDS).coef, wanted, 1e-6)
    close(jr.fit(scipy.sparse.csr_array(SINGLE), Y + SECONDS).coef, wanted, 1e-6)
    close(jr.ridge(SINGLE, np.zeros(N, np.float32), 0, offset=-Y - SECONDS).coef, wanted, 1e-6)
    for kind in models.LinearRegression(), models.Ridge(0), models.Lasso(0, tol=1e-9):
        close(kind.fit(SINGLE, Y + SECONDS).coef_, wanted, 1e-6)
        assert kind.fit(SINGLE, Y).coef_.dtype == np.float32  # as scikit-learn's are
    fit = jr.fit(SINGLE, np.float32(Y))
    close(fit.predict(SINGLE, np.full(N, SECONDS)) - SECONDS, fit.predict(SINGLE), 1e-6)


def test_a_jax_array_rounds_no_other_argument_in_silence():
    fit = jr.fit(X + SECONDS, Y)
    predicted = fit.predict(X + SECONDS, jnp.zeros(N))
    assert isinstance(predicted, jax.Array)
    close(predicted, jr.fit(X, Y).predict(X), 1e-4)
    with pytest.raises(ValueError, match="round away the differences between the rows of y"):
        jr.fit(jnp.asarray(X), Y + SECONDS)


@pytest.mark.parametrize("dtype", [np.longdouble, np.float16, jnp.bfloat16, ">f8", np.int8, object])
def test_any_type_of_number_serves_every_argument(dtype):
    counts = np.random.default_rng(0).integers(1, 120, (N, 3)).astype(float)

    def answers(dtype):
        y, weights, factors = (
            v.astype(dtype) for v in (counts[:, :2], counts[:, 2], counts[:P, 0])
        )
        penalty, offset = 1e-4 * jr.l1(factors), np.round(X[:, 0]).astype(dtype)
        fit = jr.fit(X, y, "binomial", penalty, sample_weight=weights, offset=offset)
        machine = models.LinearSVC().fit(X, np.arange(N) % 3, weights)
        return np.r_[
            fit.coef, fit.score(X, y, sample_weight=weights, offset=offset), *machine.coef_
        ]

    close(answers(dtype), answers(float))


@pytest.mark.parametrize("kind", [np.longdouble, decimal.Decimal])
def test_proportions_of_any_type_are_not_labels(kind):
    shares = np.where(Y > 2, 0.75, 0.25)
    fit = jr.fit(X, np.array([kind(share) for share in shares]), "logistic")
    close(X.T @ fit.predict_proba(X)[:, 1], X.T @ shares)


def damaged_copies(dense):
    for form, field, place, value in [
        ("csr", "indices", 3, 10**9),
        ("csr", "indices", 3, -1),
        ("csr", "indptr", 2, 10**9),
        ("csr", "indptr", -1, 0),
        ("csc", "indices", 3, len(dense)),
        ("csc", "indptr", 0, -(10**9)),
        ("bsr", "indptr", 2, 10**9),
        ("coo", "row", 3, 10**9),
        ("coo", "col", 3, -1),
        ("lil", "rows", 0, [10**9] * dense.shape[1]),
        ("lil", "data", 0, [1.0] * 999),
    ]:
        matrix = scipy.sparse.coo_array(dense).asformat(form)
        getattr(matrix, field)[place] = value
        yield matrix
    for form in "csr", "csc", "bsr", "coo", "dia":
        matrix = scipy.sparse.coo_array(dense).asformat(form)
        matrix.data = matrix.data[:2]
        yield matrix


@pytest.mark.parametrize(
    "call",
    [
        lambda matrix: jr.fit(matrix, Y, penalty=jr.l1()),
        lambda matrix: jr.fit(X, matrix),
        lambda matrix: jr.fit(X, X, offset=matrix),
        lambda matrix: jr.fit(X, Y).predict(matrix),
        jr.tikhonov,
        lambda matrix: jr.compose(jr.l1(), matrix),
        lambda matrix: jr.Kernel("linear")(X, matrix),
        lambda matrix: jr.features.Polynomial(2).fit_transform(matrix),
        lambda matrix: models.SGDRegressor().partial_fit(matrix, Y),
        lambda matrix: models.Ridge().fit(X, matrix),
        lambda matrix: models.Lasso().fit(X, Y).predict(matrix),
        lambda matrix: models.SVC(kernel=np.inner).fit(matrix, Y > 2),
    ],
)
def test_damaged_sparse_matrices_are_refused_before_scipy_reads_them(call):
    for matrix in damaged_copies(X):
        with pytest.raises(ValueError, match=r"indices of the sparse \w+ are damaged"):
            call(matrix)


@pytest.mark.parametrize("form", ["csr", "csc", "bsr", "coo", "dia", "lil", "dok"])
def test_every_sparse_format_is_read(form):
    dense = X * (X > 0)
    for kind in scipy.sparse.coo_array, scipy.sparse.coo_matrix:
        close(jr.fit(kind(dense).asformat(form), Y).coef, solution(dense, Y), 1e-6)


@pytest.mark.native_only
def test_a_sparse_X_too_wide_for_the_memory_is_refused_with_the_reason(monkeypatch):
    monkeypatch.setattr("jaxreg._core.resources.usable_memory", lambda: 2**23)
    wide = scipy.sparse.eye_array(N, 2**16, format="csr")
    with pytest.raises(MemoryError, match=r"65,536 coefficients would take.*drop the columns"):
        jr.fit(wide, Y, penalty=jr.l1())
    wider = scipy.sparse.eye_array(N, 2**20, format="csr")
    for call in jr.path, models.SGDRegressor().fit:
        with pytest.raises(MemoryError, match=r"would take.*columns"):
            call(wider, Y)


@pytest.mark.native_only
def test_the_core_says_why_it_ran_out_of_memory(monkeypatch):
    def exhausted(*_):
        raise MemoryError("std::bad_alloc")

    monkeypatch.setattr(core(), "solve_rows", exhausted)
    with pytest.raises(MemoryError, match=f"{P} coefficients ran out of.*drop the columns"):
        jr.fit(scipy.sparse.csr_array(X), Y, penalty=jr.l1())
