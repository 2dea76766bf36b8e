"""The estimate of θ, and scores that can compare two values of it."""

import io
import pickle

import jax
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import statsmodels.api as sm
from scipy.stats import nbinom, poisson
from support import close, compilations

import jaxreg as jr
from jaxreg._sweep.checkpoint import Checkpoint
from jaxreg.losses import NegativeBinomial

NB = "negative_binomial"


def counts(theta=5.0, n=400, p=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    mean = np.exp(1.5 + X[:, :3] @ [0.6, -0.4, 0.2])
    return X, rng.poisson(mean * rng.gamma(theta, 1 / theta, n))


def log_pmf(y, mean, theta):
    return nbinom.logpmf(y, theta, theta / (theta + mean))


X, Y = counts()
WEIGHTED = {"sample_weight": np.arange(400) % 3 + 1, "offset": np.cos(np.arange(400)) / 10}
# Of MASS::glm.nb and glm, with those weights and that offset.
R_THETA = 4.830488040935
R_COEF = 1.53369259333479, 0.58777705325094, -0.42070977346910, 0.16291695373384
R_AIC = {NB: 3803.3617540848, "poisson": 4091.6669147868}


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_the_estimate_is_that_of_mass(form):
    with compilations() as seen:
        fit = jr.fit(form(X), Y, NB, **WEIGHTED)
    assert fit.converged
    assert not seen
    assert fit.loss.theta == pytest.approx(R_THETA, rel=1e-7)
    close(np.r_[fit.intercept, fit.coef], R_COEF, 1e-8)


@pytest.mark.parametrize("theta", [0.05, 1.0, 40.0])
def test_the_estimate_is_that_of_statsmodels(theta):
    X, y = counts(theta, n=1500)
    fit = jr.fit(X, y, NB)
    model = sm.NegativeBinomial(y, sm.add_constant(X))
    peer = model.fit([1.5, 0.6, -0.4, 0.2, 1 / theta], method="newton", disp=False)
    close(np.r_[fit.intercept, fit.coef], peer.params[:-1])
    assert 1 / fit.loss.theta == pytest.approx(peer.params[-1], rel=1e-6)
    assert fit.loss.log_likelihood(y, fit.linear_predictor(X)).sum() == pytest.approx(peer.llf)


def test_under_a_penalty_it_minimizes_the_penalized_likelihood():
    penalty = 0.3 * jr.elastic_net(0.5)

    def profile(log_theta):
        fit = jr.fit(X, Y, NegativeBinomial(np.exp(log_theta)), penalty)
        cost = 0.3 * (abs(fit.coef).sum() / 2 + fit.coef @ fit.coef / 4)
        return cost - log_pmf(Y, fit.predict(X), fit.loss.theta).mean()

    best = scipy.optimize.minimize_scalar(profile, (0, 2), tol=1e-9).x
    assert np.log(jr.fit(X, Y, NB, penalty).loss.theta) == pytest.approx(best, abs=1e-6)


@pytest.mark.parametrize(
    ("kind", "dtype"), [("narrow", "f4"), ("narrow", "f8"), ("constant", "f8"), ("huge", "f8")]
)
def test_no_overdispersion_gives_the_poisson_fit(kind, dtype):
    narrow = np.random.default_rng(0).binomial(12, 1 / (1 + np.exp(-X[:, 0])))
    y = {"narrow": narrow, "constant": np.full(400, 3), "huge": 10**6 + narrow}[kind]
    fit, wanted = (jr.fit(X.astype(dtype), y.astype(dtype), loss) for loss in (NB, "poisson"))
    assert fit.converged
    assert fit.loss.theta == 1e12
    assert "no overdispersion" in repr(fit)
    close(fit.predict(X), wanted.predict(X), 1e-6)
    assert fit.score(X, y, "deviance") == pytest.approx(wanted.score(X, y, "deviance"), abs=1e-5)


@pytest.mark.parametrize("theta", [1e-3, 0.7, 9.9, 10.1, 3e3])
def test_the_likelihood_has_all_its_terms(theta):
    y = np.array([0.0, 1, 2, 9, 50, 4000])
    z = np.linspace(-1, 8, 6)
    found = NegativeBinomial(theta).log_likelihood(y, z)
    np.testing.assert_allclose(found, log_pmf(y, np.exp(z), theta), 1e-10)
    found = NegativeBinomial(1e15).log_likelihood(y, z)
    np.testing.assert_allclose(found, poisson.logpmf(y, np.exp(z)), 1e-9)


def test_criteria_compare_with_the_poisson_loss_as_in_r():
    plain, found = (jr.information_criteria(X, Y, v, lams=[0], **WEIGHTED) for v in ("poisson", NB))
    gain = plain.aic - found.aic + 2 * (found.dim - 4)  # R counts the coefficients
    assert gain[0] == pytest.approx(R_AIC["poisson"] - R_AIC[NB], abs=1e-6)


def test_every_score_prefers_the_true_theta():
    def errors(theta):
        loss = NegativeBinomial(theta)
        criteria = jr.information_criteria(X, Y, loss, lams=[0.01])
        cv = jr.cross_validate(X, Y, loss, lams=[0.01], folds=4, keep=True)
        full = poisson.logpmf(Y, Y) - log_pmf(Y, cv.held_out_mean(), theta)
        assert cv.mean[0] == pytest.approx(2 * full.mean())
        left_out = jr.loo(X, Y, loss, lams=[0.01]).mean
        return np.r_[criteria.aic, criteria.bic, criteria.gcv, left_out, -cv.best.score(X, Y)]

    assert (np.argmin([errors(theta) for theta in (0.1, 1, 5, 50, 1e6)], axis=0) == 2).all()


def test_an_intercept_explains_no_deviance_in_any_target():
    assert jr.fit(X, Y, NB, 1e3 * jr.l1()).score(X, Y) == pytest.approx(0, abs=1e-12)
    both = np.c_[Y, Y[::-1]]
    each = [jr.fit(X, y, NegativeBinomial(3)).score(X, y) for y in both.T]
    close(jr.fit(X, both, NegativeBinomial(3)).score(X, both), each)


def test_a_sweep_of_tall_data_holds_the_unpenalized_estimate():
    cv = jr.cross_validate(X, Y, NB, lams=[1.0, 0.1], folds=3, **WEIGHTED)
    assert cv.path.loss.theta == cv.best.loss.theta == pytest.approx(R_THETA)
    given = jr.path(X, Y, NegativeBinomial(R_THETA), lams=[1.0, 0.1], **WEIGHTED)
    close(cv.path.coef, given.coef)
    assert "held along the path" in repr(cv.path)
    assert "estimated" in repr(cv)
    assert "estimate" not in repr(given)


def test_a_sweep_of_wide_data_follows_neither_the_noise_nor_the_penalty():
    X, y = counts(2.0, n=300, p=400)
    path = jr.path(X, y, NB, lams=5)
    assert path.converged.all()
    assert path.loss.theta == pytest.approx(jr.fit(X[:, :3], y, NB).loss.theta, rel=0.25)
    assert jr.path(X, y, NB, lams=[9.0]).loss.theta == path.loss.theta


def test_an_estimate_is_stored_and_resumed(tmp_path):
    first, again = (jr.path(X, Y, NB, lams=3, checkpoint=tmp_path) for _ in range(2))
    file = io.BytesIO()
    jr.save(file, first)
    file.seek(0)
    for path in (again, jr.load(file), pickle.loads(pickle.dumps(first))):
        assert path.loss.theta == first.loss.theta
        assert repr(path) == repr(first)


def test_an_older_checkpoints_scores_are_not_mixed_with_new_ones(tmp_path, monkeypatch):
    def scores(**options):
        return jr.cross_validate(X, Y, NegativeBinomial(2), lams=[0.1], folds=3, **options).scores

    with monkeypatch.context() as older:
        older.setattr(Checkpoint, "reseal", lambda self, change: None)
        older.setattr(NegativeBinomial, "_least_deviance", lambda self, y: 0)
        assert (scores(checkpoint=tmp_path) < 1).all()
    close(scores(checkpoint=tmp_path), scores())


def test_a_level_with_no_counts_does_not_spoil_a_sweep():
    flagged = np.c_[X, (Y == 0) & (np.arange(400) < 100)]
    path = jr.path(flagged, Y, NB, lams=[0.01])
    assert path.converged.all()
    assert path.loss.theta == pytest.approx(
        jr.fit(X[flagged[:, 3] == 0], Y[flagged[:, 3] == 0], NB).loss.theta
    )


class Own(NegativeBinomial):
    pass


REFUSED = {
    "under jit, grad or vmap": lambda: jax.jit(lambda X: jr.fit(X, Y, NB).coef)(X),
    "cannot be estimated under jit": lambda: jax.vmap(lambda v: jr.path(X, Y, NB, lams=v).coef)(X),
    "several targets": lambda: jr.fit(X, np.c_[Y, Y], NB),
    "whole counts": lambda: jr.cross_validate(X, Y / 3, NB),
    "all 0": lambda: jr.fit(X, 0 * Y, NB),
    "this use of the negative binomial": lambda: jr.fit(X, Y, Own()),
    "with a kernel": lambda: jr.fit(X, Y, NB, jr.l2(), kernel="rbf"),
    "bias_variance cannot estimate": lambda: jr.bias_variance(X, Y, X, Y, loss=NB, lams=[1]),
    "cannot estimate θ; give it": lambda: NegativeBinomial()(1.0, 0.0),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_estimate_theta_says_why(cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        REFUSED[cause]()


@pytest.mark.slow
def test_the_jax_engine_estimates_and_scores_alike():
    native, by_jax = (
        jr.cross_validate(X, Y, NB, lams=[0.1, 0.01], folds=3, method=method)
        for method in ("coordinates", "products")
    )
    assert by_jax.best.loss.theta == pytest.approx(native.best.loss.theta)
    close(by_jax.mean, native.mean)
