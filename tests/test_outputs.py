"""A user's loss with several outputs."""

import io
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
from matplotlib.figure import Figure
from support import close

import jaxreg as jr

N, P = 120, 5
rng = np.random.default_rng(0)
X = rng.normal(size=(N, P)) + 1
Y = 3 + X[:, 0] - X[:, 1] + np.exp(X[:, 2] / 2 - 1) * rng.normal(size=N)
LABELS = (X[:, :3] + rng.gumbel(size=(N, 3))).argmax(axis=1)
WEIGHTS = rng.integers(0, 4, N)
FOLDS = np.arange(N) % 3
METHODS = ["coordinates", pytest.param("products", marks=pytest.mark.slow)]


class Normal(jr.losses.Loss):
    outputs = 2

    def __call__(self, y, z):
        mean, log_variance = z
        return (log_variance + (y - mean) ** 2 * jnp.exp(-log_variance)) / 2

    def mean(self, z):
        return z[0]


class Softmax(jr.losses.Loss):
    outputs = 3

    def __call__(self, y, z):
        return jax.nn.logsumexp(z) - z[y.astype(int)]


class Interval(jr.losses.Loss):
    """y holds a value and its precision."""

    outputs = 1

    def __call__(self, y, z):
        return y[1] * (y[0] - z[0]) ** 2 / 2


def normal_by_scipy(X, y, lam, weights):
    """The lasso of `Normal`, by L-BFGS-B on the positive and negative parts: (coef, intercept)."""
    v = weights / weights.sum()

    def parts(x):
        return (x[: 2 * P] - x[2 * P : -2]).reshape(P, 2), x[-2:]

    def objective(x):
        mean, s = (X @ parts(x)[0] + parts(x)[1]).T
        pull = (y - mean) * np.exp(-s)
        slopes = v[:, None] * np.c_[-pull, (1 - (y - mean) * pull) / 2]
        g = (X.T @ slopes).ravel()
        value = v @ (s + (y - mean) * pull) / 2 + lam * x[:-2].sum()
        return value, np.r_[lam + g, lam - g, slopes.sum(axis=0)]

    start, bounds = np.r_[np.zeros(4 * P), y.mean(), 0], [(0, None)] * 4 * P + [(None, None)] * 2
    options = {"ftol": 0, "gtol": 1e-11}
    return parts(
        scipy.optimize.minimize(objective, start, jac=True, bounds=bounds, options=options).x
    )


@pytest.mark.parametrize("method", METHODS)
def test_a_mean_and_a_variance(method):
    fit = jr.fit(X, Y, Normal(), 0.03 * jr.l1(), sample_weight=WEIGHTS, method=method)
    coef, intercept = normal_by_scipy(X, Y, 0.03, WEIGHTS)
    close(fit.coef, coef, 1e-6)
    close(fit.intercept, intercept, 1e-6)
    np.testing.assert_array_equal(fit.coef == 0, coef == 0)
    close(fit.linear_predictor(X), X @ fit.coef + fit.intercept)
    close(fit.predict(X), X @ fit.coef[:, 0] + fit.intercept[0])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_the_outputs_may_differ_in_their_units(unit, method):
    weights = np.tile([1 / unit, 1], (P, 1))
    fit = jr.fit(X, unit * Y, Normal(), 0.03 * jr.l1(weights), method=method)
    close(fit.coef / [unit, 1], normal_by_scipy(X, Y, 0.03, np.ones(N))[0], 1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_a_variance_that_can_vanish_never_converges(method):
    wide = np.c_[X[:, :2], np.eye(N)[:, :3]]  # each of the last columns fits its row exactly
    for X_, y in ((wide, Y), (X, X[:, 0])):
        with pytest.warns(jr.ConvergenceWarning):
            assert not jr.fit(X_, y, Normal(), method=method).converged


@pytest.mark.parametrize("method", METHODS)
def test_a_softmax_of_ones_own_is_the_multinomial(method):
    for penalty in (0.02 * jr.elastic_net(0.5), 0.03 * jr.multi_task()):
        own = jr.fit(X, LABELS, Softmax(), penalty, method=method)
        close(own.coef, jr.fit(X, LABELS, "multinomial", penalty).coef)
    with pytest.warns(jr.ConvergenceWarning):
        assert not jr.fit(X, X[:, :3].argmax(axis=1), Softmax(), method=method).converged


def test_sparse_data_and_a_whole_path():
    sparse = scipy.sparse.csr_array(X * (X > 1))
    own = jr.path(sparse, LABELS, Softmax(), jr.elastic_net(0.9), 30)
    built_in = jr.path(sparse.toarray(), LABELS, "multinomial", jr.elastic_net(0.9), 30)
    close(own.lams, built_in.lams)
    close(own.coef, built_in.coef, 1e-6)


def test_a_y_of_several_columns():
    fit = jr.fit(X, pd.DataFrame({"y": Y, "precision": WEIGHTS}), Interval, 0.1 * jr.l1())
    wanted = jr.fit(X, Y, penalty=0.1 / WEIGHTS.mean() * jr.l1(), sample_weight=WEIGHTS)
    close(fit.coef, wanted.coef[:, None])
    assert fit.target_names is None


def test_a_symmetric_loss_does_not_end_on_its_saddle():
    class Mixture(jr.losses.Loss):
        outputs = 2

        def __call__(self, y, z):
            return -jax.nn.logsumexp(-((y - z) ** 2) / 2)

    y = 6 * (np.arange(N) % 2) + X[:, 0] / 10
    close(np.sort(jr.fit(X, y, Mixture(), 10 * jr.l1()).intercept), [0.1, 6.1], 0.01)


@pytest.mark.parametrize("method", METHODS)
def test_cross_validation(method):
    lams, offset = [0.2, 0.03], np.c_[X[:, 4], np.zeros(N)]
    options = {"sample_weight": WEIGHTS, "offset": offset, "method": method}
    cv = jr.cross_validate(X, Y + X[:, 4], Normal(), jr.l1(), lams, FOLDS, **options)
    errors = jr.cross_validate(
        X, Y + X[:, 4], Normal(), jr.l1(), lams, FOLDS, score="squared_error", **options
    )
    for fold, k in np.ndindex(3, 2):
        coef, intercept = normal_by_scipy(X, Y, lams[k], WEIGHTS * (fold != FOLDS))
        (mean, s), v = (X @ coef + intercept).T, WEIGHTS * (fold == FOLDS)
        wanted = np.average(s + (Y - mean) ** 2 * np.exp(-s), weights=v) / 2
        assert cv.scores[fold, k] == pytest.approx(wanted, abs=1e-5)
        assert errors.scores[fold, k] == pytest.approx(np.average((Y - mean) ** 2, 0, v), abs=1e-5)
    assert cv.best.coef.shape == (P, 2)


def test_results_are_drawn_stored_and_resumed(tmp_path):
    cv = jr.cross_validate(X, Y, Normal(), lams=12, folds=FOLDS, checkpoint=tmp_path)
    assert not cv.path.coef[0].any()
    assert cv.path.coef[1].any()
    assert cv.path.predict(X).shape == (12, N)
    assert cv.path.to_xarray().coef.dims == ("lam", "feature", "output")
    assert jr.plot.path(cv, Figure().subplots(), target=1).lines
    assert jr.plot.cross_validation(cv, Figure().subplots()).lines
    jr.save(file := io.BytesIO(), cv)
    for copy in (
        jr.load(io.BytesIO(file.getvalue()), loss=Normal),
        pickle.loads(pickle.dumps(cv)),
        jr.cross_validate(X, Y, Normal(), lams=12, folds=FOLDS, checkpoint=tmp_path),
    ):
        np.testing.assert_array_equal(copy.best.predict(X), cv.best.predict(X))
        assert repr(copy.best) == repr(cv.best)


@pytest.mark.slow
def test_fit_under_jit_grad_and_vmap(x64):
    def total(lam):
        return jr.fit(X, Y, Normal(), lam * jr.l2()).coef.sum()

    lams = jnp.array([0.05, 0.5])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(total)))(lams)
    close(values, [total(float(lam)) for lam in lams])
    close(
        slopes, [(total(float(lam) + 1e-5) - total(float(lam) - 1e-5)) / 2e-5 for lam in lams], 1e-4
    )


def mistaken(call, outputs=2):
    return type(
        "Mine", (jr.losses.Loss,), {"__call__": lambda _, y, z: call(y, z), "outputs": outputs}
    )


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (mistaken(lambda y, z: (y - z) ** 2), r"Mine\(y, z\) must return one number.*\(2,\)"),
        (mistaken(lambda y, z: (y - z[0]) ** 2 + z[1] * z[2]), "Mine.*outputs = 2.*index 2"),
        (mistaken(lambda y, z: y[1] * z.sum()), r"Mine.*y has shape \(\)"),
        (mistaken(Normal(), 3), "Mine.*outputs = 3.*unpack"),
        (mistaken(lambda y, z: (y - z[0]) ** 2 + z[1] ** 2, 3), r"does not depend on z\[2\]"),
        (mistaken(Normal(), None), "Mine.*set outputs"),
        (lambda y, z: (y - z[0]) ** 2, "set outputs"),
        (mistaken(Normal(), 0), "Mine.outputs must be at least 1"),
        (mistaken(lambda y, z: jnp.stack([y, z]), None), "must return one number"),
    ],
)
def test_a_mistake_in_a_loss_is_named(loss, message):
    with pytest.raises(ValueError, match=message):
        jr.fit(X, Y, loss)


def test_what_does_not_suit_several_outputs_is_refused():
    with pytest.raises(ValueError, match=r"Softmax.mean\(z\)"):
        jr.cross_validate(X, LABELS, Softmax(), score="r2")
    with pytest.raises(ValueError, match=r"sample_weight must have shape \(rows,\)"):
        jr.fit(X, Y, Normal(), sample_weight=np.ones((N, 2)))
    with pytest.raises(ValueError, match="use cross_validate"):
        jr.loo(X, Y, Normal())


@pytest.mark.parametrize("base", [jr.losses.Logistic, jr.losses.Multinomial])
def test_a_subclass_of_a_built_in_loss_is_fitted_by_its_own_formula(base):
    class Doubled(base):
        def __call__(self, y, z):
            return 2 * super().__call__(y, z)

    y = LABELS if base is jr.losses.Multinomial else LABELS > 0
    own = jr.fit(X, y, Doubled(), 0.1 * jr.l2())
    close(own.coef, jr.fit(X, y, base(), 0.05 * jr.l2()).coef)
