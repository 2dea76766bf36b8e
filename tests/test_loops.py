"""The native pair steps and SGD row loop, against their JAX twins and scikit-learn."""

import signal

import jax
import numpy as np
import pytest
import scipy.sparse
import sklearn.linear_model
import sklearn.svm
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics.pairwise import rbf_kernel

import jaxreg as jr
import jaxreg.sklearn as models
from jaxreg._kernels import matrix, pairs, rbf
from jaxreg._kernels.ascent import DualPoint, ascend
from jaxreg._kernels.dual import Dual
from jaxreg._native.library import core
from jaxreg.sklearn import _epochs, _shuffle
from jaxreg.sklearn._epochs import LOSSES, EpochSettings, EpochState, run_epoch, slope_at

pytestmark = pytest.mark.skipif(core() is None, reason="there is no compiled core")

RNG = np.random.default_rng(0)
N, P = 150, 41
X = (RNG.normal(size=(N, P)) * (RNG.random((N, P)) < 0.1)).astype(np.float32).astype(float)
Y = np.where(X @ RNG.normal(size=P) + 0.3 * RNG.normal(size=N) > 0, 1.0, -1.0)
WEIGHTS, ORDER, START = RNG.integers(0, 3, N) / 2, RNG.permutation(N), RNG.normal(size=P + 1) / 9
PLAIN = EpochSettings(0.1, 0, 0.25, 0, 0, 0.3, 1, np.inf)


def in_jax(function, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        for module in (matrix, pairs, rbf, _epochs, _shuffle):
            patch.setattr(module, "core", lambda: None)
        return function(*arguments)


def epochs(loss, settings, X, order=ORDER, count=3):
    zero = np.zeros(())
    state = EpochState(START, START, np.ones(()), zero, 0 * START, zero)
    for _ in range(count):
        state = run_epoch(loss, settings, state, (X, Y, WEIGHTS), order)
    return state


def layouts():
    for dtype in (np.float64, np.float32):
        yield X.astype(dtype)
        for index in (np.int32, np.int64):
            rows = scipy.sparse.csr_array(X.astype(dtype))
            rows.indices, rows.indptr = rows.indices.astype(index), rows.indptr.astype(index)
            yield rows
    halves = np.repeat(rows.data / 2, 2), np.repeat(rows.indices, 2), 2 * rows.indptr
    yield scipy.sparse.csr_array(halves, X.shape)


def assert_epochs_agree(loss, settings, order=ORDER):
    wanted = in_jax(epochs, loss, settings, X, order)
    for rows in layouts():
        state = epochs(loss, settings, rows, order)
        for name, ours, theirs in zip(state._fields, state, wanted, strict=True):
            assert_allclose(ours, theirs, rtol=1e-9, atol=1e-11, err_msg=name)
        assert_array_equal(state.w == 0, wanted.w == 0)


@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_steps_as_in_jax(loss):
    assert_epochs_agree(loss, PLAIN._replace(l1=0.01, l2=0.05, average_from=1))
    z = np.array([-3, -1, -0.5, 0, 0.5, 0.75, 1, 1.5, 3])  # with every kink
    for y in (-1.0, 1.0):
        slopes = jax.jit(jax.vmap(jax.grad(LOSSES[loss], 1), (None, 0, None)))(y, z, 0.5)
        assert_allclose([slope_at(loss, y, each, 0.5) for each in z], slopes, rtol=1e-6)


@pytest.mark.parametrize("average_from", [1, 200, np.inf])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"l2": 0.1, "has_intercept": 0},
        {"l1": 0.02},  # coefficients vanish between the rows that have them
        {"l1": 0.01, "l2": 3, "power": 0},  # the scale soon gets small
        {"l2": 3, "power": 0},
        {"l1": 0.01, "l2": 20},  # the first steps wipe the coefficients
        {"l1": 0.003, "l2": 0.01, "rate": 100, "delay": 30, "power": 1},
    ],
)
def test_deferred_work_on_sparse_rows_changes_no_iterate(changes, average_from):
    for order in (ORDER, np.tile(ORDER, 4)):
        assert_epochs_agree("hinge", PLAIN._replace(average_from=average_from, **changes), order)


@pytest.mark.parametrize("convert", [np.asfortranarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("options", [{}, {"loss": "log_loss", "average": 40}])
def test_sgd_takes_scikit_learns_steps(convert, options):
    options = options | {"alpha": 0.01, "random_state": 1, "max_iter": 5, "tol": None}
    ours = models.SGDClassifier(**options).fit(convert(X), Y)
    theirs = sklearn.linear_model.SGDClassifier(**options).fit(X, Y)
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-10)
    assert_allclose(ours.intercept_, theirs.intercept_, atol=1e-10)


@pytest.mark.parametrize(("rows", "seed"), [(1, 5), (2, 0), (1000, 2**31 - 2)])
def test_the_shuffles_agree(rows, seed):
    assert_array_equal(next(_shuffle.orders(rows, seed)), next(in_jax(_shuffle.orders, rows, seed)))


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("penalty", ["l2", "elasticnet"])
def test_an_overflow_is_reported(convert, penalty):
    with pytest.raises(ValueError, match="overflowed"):
        models.SGDRegressor(penalty=penalty, random_state=0).fit(convert(X * 1e305), Y)


def test_a_signal_stops_an_epoch_midway():
    state, order = np.zeros((3, 20_001)), np.zeros(10**6, int)
    epoch = core().SgdEpoch("hinge", PLAIN, state, 1, 0, Y[:1], Y[:1], order)
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
    try:
        with pytest.raises(KeyboardInterrupt):
            epoch.on_dense(np.ones((1, 20_000)))
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    assert not state[1].any()  # the last step would have set the mean


@pytest.mark.parametrize(
    ("part", "index", "value"),
    [("indices", 3, P), ("indices", 3, -1), ("indptr", 5, 10**6), ("indptr", 0, -4)],
)
def test_a_corrupt_sparse_matrix_raises(part, index, value):
    rows = scipy.sparse.csr_array(X)
    getattr(rows, part)[index] = value
    with pytest.raises(ValueError, match="X has a"):
        epochs("hinge", PLAIN, rows)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("cubic", PLAIN, X), "unknown"),
        (("hinge", PLAIN._replace(l2=np.nan), X), "negative"),
        (("hinge", PLAIN, X[:-1]), "weights"),
        (("hinge", PLAIN, X[:, 1:].copy()), "state"),
        (("hinge", PLAIN, X, np.array([N])), "order"),
        (("hinge", PLAIN, X, np.array([-1])), "order"),
    ],
)
def test_an_epoch_refuses_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        epochs(*arguments)


def svm_dual(has_intercept=True, ridge=0.0):
    bounds = np.minimum(3 * Y * WEIGHTS, 0), np.maximum(3 * Y * WEIGHTS, 0)
    return Dual(Y, np.full(N, ridge), *bounds, WEIGHTS / WEIGHTS.sum(), has_intercept)


@pytest.mark.parametrize("ridge", [0.0, 0.3])
@pytest.mark.parametrize("has_intercept", [True, False])
def test_pair_steps_alone_reach_the_optimum_as_in_jax(has_intercept, ridge):
    dual, K = svm_dual(has_intercept, ridge), rbf_kernel(X, gamma=0.2)

    def solve(memory):
        a, held = np.zeros(N), matrix.KernelMatrix(jr.Kernel(gamma=0.2), X, memory, is_shared=False)
        for _ in range(6):
            a, _ = pairs.improve_pairs(dual, held, a, dual.gradient(a, held.times(a)), 256)
        assert dual.certify(a, K @ a, held.root, dual.noise(a, held.root)).residual < 1e-10
        return K @ a

    wanted = in_jax(solve, 2**20)
    for memory in (2**20, 1):
        assert_allclose(solve(memory), wanted, atol=1e-9)


def test_the_ascent_matches_libsvm():
    held = matrix.KernelMatrix(jr.Kernel(gamma=0.2), X, 2**20, is_shared=False)
    start = DualPoint(*np.zeros((2, N)))
    end, verdict, _ = ascend(svm_dual(), held, start, 1e-9, 100, 2**20, lambda: None, X.dtype)
    peer = sklearn.svm.SVC(C=3, gamma=0.2, tol=1e-10).fit(X, Y, WEIGHTS)
    assert_allclose(end.fitted + verdict.intercept, peer.decision_function(X), atol=1e-5)


@pytest.mark.parametrize(
    ("kernel", "rows", "columns", "vectors"),
    [
        ((3, 2), [0], [0], (5, 2)),
        ((3, 3), [3], [0], (5, 2)),
        ((3, 3), [0], [-1], (5, 2)),
        ((3, 3), [0, 1], [0], (5, 2)),
        ((3, 3), [0, 1], [0, 1], (5, 1)),
        ((3, 3), [0], [0], (4, 2)),
    ],
)
def test_pair_steps_refuse_bad_shapes(kernel, rows, columns, vectors):
    arrays = np.ones(kernel), np.array(rows), np.array(columns), np.ones(vectors)
    with pytest.raises(ValueError, match=r"square|range|slot"):
        core().ascend_pairs(*arrays, 0.1, 10)


@pytest.mark.parametrize(("rows", "count", "width"), [([3], 1, 3), ([0], 2, 3), ([0], 1, 2)])
def test_a_sum_of_rows_refuses_bad_shapes(rows, count, width):
    with pytest.raises(ValueError, match=r"range|fit"):
        core().add_rows(np.eye(3), np.array(rows), np.ones(count), np.zeros(width))


@pytest.mark.parametrize(("features", "terms", "sums"), [(3, 4, 5), (2, 3, 5), (2, 4, 4)])
def test_gaussians_refuse_bad_shapes(features, terms, sums):
    A, B = np.ones((4, features)), np.ones((5, 2))
    with pytest.raises(ValueError, match="wrong shape"):
        core().gaussians(A, B, 1, np.empty((terms, sums)), 1)
    with pytest.raises(ValueError, match="wrong shape"):
        core().sum_gaussians(A, B, 1, np.ones(terms), np.empty(sums), 1)


def test_pair_steps_end_whatever_the_numbers():
    rng, numbers = np.random.default_rng(0), [0, 1, -1, 2, 1e308, np.inf, -np.inf, np.nan]
    for size in rng.integers(0, 12, 500):
        kernel, vectors = rng.choice(numbers, (size, size)), rng.choice(numbers, (5, size))
        assert core().ascend_pairs(kernel, *[np.arange(size)] * 2, vectors, 0.1, 50) <= 50
