import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from scipy.stats import nbinom
from sklearn import metrics
from support import N, close, log_cosh, problem

import jaxreg as jr


def test_logistic_derivatives_at_zero():
    slope = jax.grad(jr.losses.Logistic(), 1)
    assert (slope(1.0, 0.0), jax.grad(slope, 1)(1.0, 0.0)) == (-0.5, 0.25)


@pytest.mark.parametrize(
    ("loss", "power"),
    [
        (jr.losses.Squared(), 0),
        (jr.losses.Poisson(), 1),
        (jr.losses.Tweedie(1.3), 1.3),
        (jr.losses.Gamma(), 2),
    ],
    ids=str,
)
def test_deviance_matches_scikit_learn(loss, power, x64):
    y, z = jnp.array([0.0 if power < 2 else 0.1, 1.0, 7.5]), jnp.array([0.3, -1.0, 2.0])
    wanted = metrics.mean_tweedie_deviance(y, loss.mean(z), power=power)
    assert loss.deviance(y, z).mean() == pytest.approx(wanted, rel=1e-12)


def test_binary_labels_of_any_type():
    X, y = problem("logistic")
    plain = jr.fit(X, y, "logistic", 0.02 * jr.l1())
    z = X @ plain.coef + plain.intercept
    for labels in (
        np.array(["no", "yes"]),
        np.array([-1, 1]),
        np.array([False, True]),
        np.array([2.5, 7.0]),
    ):
        for hold in (np.asarray, list, pd.Categorical):
            fit = jr.fit(X, hold(labels[y.astype(int)]), "logistic", 0.02 * jr.l1())
            np.testing.assert_array_equal(fit.classes, labels)
            np.testing.assert_array_equal(fit.predict(X), labels[(z > 0) * 1])
            close(fit.predict_proba(X), np.c_[expit(-z), expit(z)], 1e-12)


def test_proportions_with_weights_equal_their_trials():
    X, _ = problem()
    wins = np.random.default_rng(0).integers(0, 4, N)
    grouped = jr.fit(X, wins / 3, "logistic", 0.01 * jr.l1())
    trials = jr.fit(
        np.r_[X, X],
        np.repeat([1, 0], N),
        "logistic",
        0.01 * jr.l1(),
        sample_weight=np.r_[wins, 3 - wins],
    )
    close(grouped.coef, trials.coef)


def test_multinomial_has_a_column_for_each_class():
    X, y = problem("multinomial")
    names = np.array(["ant", "bee", "cat"])
    fit = jr.fit(X, names[y], "multinomial", 0.02 * jr.l1())
    z = X @ fit.coef + fit.intercept
    assert fit.coef.shape == (6, 3)
    assert fit.intercept.sum() == pytest.approx(0, abs=1e-12)
    close(fit.predict_proba(X), softmax(z, axis=1), 1e-12)
    np.testing.assert_array_equal(fit.predict(X), names[z.argmax(1)])
    close(jr.fit(X, np.eye(3)[y], "multinomial", 0.02 * jr.l1()).coef, fit.coef)


@pytest.mark.parametrize("loss", ["logistic", "multinomial"])
def test_separable_classes_have_no_minimizer(loss):
    X, _ = problem()
    y = np.digitize(X[:, 0], np.quantile(X[:, 0], [0.5] if loss == "logistic" else [0.3, 0.6]))
    with pytest.warns(jr.ConvergenceWarning, match="no minimizer exists.*separable"):
        assert jr.fit(X, y, loss).status == jr.Status.NO_MINIMIZER
    assert jr.fit(X, y, loss, 1e-10 * jr.l2()).converged


@pytest.mark.parametrize("loss", ["logistic", "poisson"])
def test_one_free_column_that_marks_only_zeros_has_no_minimizer(loss):
    X, y = problem(loss)
    X[:, 5] = (y == 0) & (np.arange(N) % 3 == 0)
    with pytest.warns(jr.ConvergenceWarning, match="no minimizer"):
        assert not jr.fit(X, y, loss, 0.05 * jr.l1([1, 1, 1, 1, 1, 0])).converged
    assert jr.fit(X, y, loss, 0.05 * jr.l1([0, 1, 1, 1, 1, 1])).converged


def test_counts_that_are_all_zero_have_no_minimizer():
    with pytest.warns(jr.ConvergenceWarning, match="no minimizer"):
        assert not jr.fit(problem()[0], np.zeros(N), "poisson", jr.l1()).converged


def test_a_separating_margin_minimizes_the_squared_hinge():
    X, _ = problem()
    assert jr.fit(X, X[:, 0] > X[:, 1], "squared_hinge").value < 1e-20


def test_float32_logistic_with_far_rows():
    X = np.float32([[-200], [-1], [1], [2], [300]])
    fit = jr.fit(X, [0, 1, 0, 1, 1], "logistic", 0.1 * jr.l2(), fit_intercept=False)
    assert fit.coef[0] == pytest.approx(0.0393467, rel=1e-4)


def test_huge_counts_and_offsets_do_not_overflow():
    X, y = problem("poisson")
    plain = jr.fit(X, y, "poisson", 0.05 * jr.l1())
    close(jr.fit(X, 1e12 * y, "poisson", 0.05e12 * jr.l1()).coef, plain.coef)
    shifted = jr.fit(X, y, "poisson", 0.05 * jr.l1(), offset=np.full(N, 900.0))
    close(np.r_[shifted.coef, shifted.intercept + 900], np.r_[plain.coef, plain.intercept])


@pytest.mark.parametrize("loss", ["huber", log_cosh], ids=["huber", "log_cosh"])
def test_a_loss_that_is_flat_almost_everywhere(loss):
    X, y = problem()
    fit = jr.fit(X, 1e4 * y, loss, 0.01 * jr.l1())
    miss = 1e4 * y - fit.predict(X)
    pull = X.T @ (np.clip(miss, -1, 1) if loss == "huber" else np.tanh(miss)) / N
    close(pull[fit.coef != 0], 0.01 * np.sign(fit.coef[fit.coef != 0]), 1e-5)


def test_a_users_loss_that_overflows_is_reported():
    X, y = problem()
    with pytest.warns(jr.ConvergenceWarning, match="overflow"):
        assert not jr.fit(X, 1e4 * y, lambda y, z: jnp.log(jnp.cosh(y - z)), jr.l1()).converged


def test_a_nonconvex_loss_ends_at_a_stationary_point():
    X, y = problem()
    fit = jr.fit(X, y, lambda y, z: jnp.log1p((y - z) ** 2), 0.01 * jr.l2())
    miss = y - fit.predict(X)
    close(X.T @ (2 * miss / (1 + miss**2)) / N, 0.01 * fit.coef, 1e-5)


@pytest.mark.parametrize("theta", [0.3, 1e4])
def test_the_negative_binomial_maximizes_its_likelihood(theta):
    X, y = problem("poisson")
    fit = jr.fit(X, y, jr.losses.NegativeBinomial(theta), 0.1 * jr.l2(), offset=X[:, 0] / 2)
    mean = fit.predict(X, X[:, 0] / 2)
    close(X.T @ ((y - mean) / (1 + mean / theta)) / N, 0.1 * fit.coef)
    best, found = (nbinom.logpmf(y, theta, theta / (theta + mu)) for mu in (y, mean))
    close(fit.loss.deviance(y, np.log(mean)), 2 * (best - found), 1e-9)


def test_binomial_counts_equal_their_trials():
    X, _ = problem()
    counts, folds = np.random.default_rng(0).integers(0, 4, (N, 2)), np.arange(N) % 3
    assert not counts.sum(axis=1).all()
    weights, rows = 1 + folds, np.r_[np.arange(N), np.arange(N)]
    options = {"lams": [0.05, 0.01], "score": "auc", "standardize": True}
    frame = pd.DataFrame(counts, columns=["won", "lost"])
    grouped = jr.cross_validate(X, frame, "binomial", folds=folds, sample_weight=weights, **options)
    options |= {"folds": folds[rows], "sample_weight": (counts.T * weights).ravel()}
    trials = jr.cross_validate(X[rows], np.repeat([1, 0], N), "logistic", **options)
    close(grouped.path.coef, trials.path.coef)
    close(grouped.scores, trials.scores)
    close(grouped.best.predict(X), trials.best.predict_proba(X)[:, 1])
    for y, message in ((counts[:, 0], r"shape \(rows, 2\)"), (counts - 1, "counts ≥ 0")):
        with pytest.raises(ValueError, match=message):
            jr.fit(X, y, "binomial")
