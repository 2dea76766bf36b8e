"""What a subclass of a built-in loss overrides is used, or the subclass is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special
from sklearn.metrics import roc_auc_score
from support import N, P, close, problem

import jaxreg as jr
from jaxreg._native.adapter import loss_of
from jaxreg.sklearn import RegularizedClassifier

X, Y = problem()
HIGH, KINDS = np.median(Y) < Y, np.arange(N) % 3
RIDGE = 0.1 * jr.l2()


class Relative(jr.losses.Squared):
    """It is not a function of y − z, as its parent is."""

    def __call__(self, y, z):
        return (y - z) ** 2 / (1 + y**2) / 2


class CLogLog(jr.losses.Logistic):
    def __call__(self, y, z):
        return (1 - y) * jnp.exp(z) - y * jnp.log(self.mean(z))

    def mean(self, z):
        return -jnp.expm1(-jnp.exp(z))


class Reversed(jr.losses.Multinomial):
    """Written for one row, with no axis named."""

    def __call__(self, y, z):
        return -jnp.sum(y * jnp.log(self.mean(z)))

    def mean(self, z):
        return jnp.exp(-z) / jnp.sum(jnp.exp(-z))


def test_a_new_formula_is_fitted_and_scored_as_it_is_written():
    offset, root = 2 * X[:, 0] ** 2, (1 + Y**2) ** -0.5
    wanted = np.linalg.lstsq(root[:, None] * np.c_[X, np.ones(N)], root * (Y - offset))[0]
    fit = jr.fit(X, Y, Relative(), offset=offset)
    close(np.r_[fit.coef, fit.intercept], wanted, 1e-6)
    misses = root * (Y - fit.predict(X, offset))
    close(fit.score(X, Y, "deviance", offset=offset), np.mean(misses**2) / 2)


def test_a_new_link_gives_the_probabilities_the_labels_and_their_scores():
    def objective(w):
        rate = np.exp(X @ w[:P] + w[P])
        return np.mean(np.where(HIGH, -np.log(-np.expm1(-rate)), rate)) + 0.05 * w[:P] @ w[:P]

    w = scipy.optimize.minimize(objective, np.zeros(P + 1), tol=1e-10).x
    new = np.linspace(-3, 3, 101)[:, None] * w[:P]
    chances = -np.expm1(-np.exp(new @ w[:P] + w[P]))
    assert ((chances > 0.5) & (new @ w[:P] + w[P] < 0)).any()
    fit = jr.fit(X, HIGH, CLogLog(), RIDGE)
    for model in fit, RegularizedClassifier(CLogLog(), alpha=0.1).fit(X, HIGH):
        close(model.predict_proba(new), np.c_[1 - chances, chances], 1e-5)
        np.testing.assert_array_equal(model.predict(new), chances > 0.5)
        assert model.score(new, chances > 0.5) == 1


def test_an_estimator_sets_each_class_against_the_rest_under_a_new_link():
    model = RegularizedClassifier(CLogLog(), alpha=0.1).fit(X, KINDS)
    fits = [jr.fit(X, k == KINDS, CLogLog(), RIDGE) for k in range(3)]
    chances = np.column_stack([fit.predict_proba(X)[:, 1] for fit in fits])
    close(model.predict_proba(X), chances / chances.sum(axis=1, keepdims=True), 1e-6)


def test_a_multinomial_subclass_sees_one_row_at_a_time():
    fit, plain = (jr.fit(X, KINDS, loss, RIDGE) for loss in (Reversed(), "multinomial"))
    chances = scipy.special.softmax(plain.linear_predictor(X), axis=1)
    close(fit.coef, -plain.coef, 1e-6)
    close(fit.predict_proba(X), chances, 1e-6)
    np.testing.assert_array_equal(fit.predict(X), chances.argmax(axis=1))
    close(fit.score(X, KINDS, "auc"), roc_auc_score(KINDS, chances, multi_class="ovr"))


def test_a_solver_that_would_ignore_a_subclass_refuses_it():
    class Smoothed(jr.losses.Absolute):
        def __call__(self, y, z):
            return jnp.sqrt(1 + super().__call__(y, z) ** 2)

    class Ranked(jr.losses.Cox):
        def __call__(self, y, z):
            return z**2

    close(Smoothed()(1.0, 1.75), 1.25)
    with pytest.raises(ValueError, match=r"with a kernel, loss must be.*not Relative"):
        jr.fit(X, Y, Relative(), RIDGE, kernel="linear")
    for y, loss in (Y, Smoothed()), (jr.survival(np.exp(Y), HIGH), Ranked()):
        with pytest.raises(TypeError, match="would ignore what a subclass overrides"):
            jr.fit(X, y, loss)


def test_the_core_takes_no_unknown_loss_for_a_known_one():
    class Unknown(jr.losses.Loss):
        _built_in_as = "unknown"

    with pytest.raises(NotImplementedError, match="no twin"):
        loss_of(Unknown(), Y)


def test_a_loss_may_call_back_with_each_row():
    seen = set()

    def loss(y, z):
        jax.debug.callback(lambda y: seen.add(round(float(y), 3)), y)
        return (y - z) ** 2

    close(jr.fit(X, Y, loss, fit_intercept=False).coef, np.linalg.lstsq(X, Y)[0], 1e-6)
    jax.effects_barrier()
    assert seen == {round(y, 3) for y in Y.tolist()}
