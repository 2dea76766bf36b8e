"""Proportional odds."""

import io
import pickle

import cvxpy as cp
import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from scipy.special import expit, logit
from sklearn.metrics import log_loss, roc_auc_score
from statsmodels.miscmodels.ordinal_model import OrderedModel
from support import close, compilations, cvx_solve

import jaxreg as jr
from jaxreg.sklearn import RegularizedClassifier

NAMES = ["none", "mild", "bad", "awful"]  # in no alphabetical order


def ratings(n=120, p=6, levels=4, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p)) + 0.4 * rng.normal(size=(n, 1))
    latent = X[:, :3] @ [1.5, -1.0, 0.5] + rng.logistic(size=n)
    y = np.digitize(latent, np.quantile(latent, np.linspace(0, 1, levels + 1)[1:-1] ** 0.8))
    return X * rng.uniform(0.5, 2, p) + rng.normal(size=p), y


X, Y = ratings()
WEIGHTS, OFFSET, FOLDS = np.arange(120) % 3, np.cos(np.arange(120)), np.arange(120) % 4
WEIGHTED = {"sample_weight": WEIGHTS, "offset": OFFSET}
# Of MASS::polr, with those weights and that offset.
R_COEF = 0.68329649, -2.17830886, 0.66076564, -0.06882394, 0.41636424, 0.16026437
R_CUTS = -2.19833071, -0.73932082, 0.68141336


def chances(z, cuts):
    return np.diff(expit(np.r_[-np.inf, cuts, np.inf] - z[:, None]))


@pytest.mark.parametrize("levels", [2, 4, 11])
def test_the_fit_is_that_of_statsmodels(levels):
    X, y = ratings(levels=levels)
    model = OrderedModel(y, X, distr="logit")
    peer = model.fit(method="bfgs", gtol=1e-8, maxiter=500, disp=False)
    with compilations() as seen:
        fit = jr.fit(X, y, "ordinal")
        found = fit.predict_proba(X)
    assert fit.converged
    assert not seen
    close(fit.coef, peer.params[:6], 1e-6)
    close(fit.cuts, model.transform_threshold_params(peer.params)[1:-1], 1e-6)
    close(found, peer.predict(), 1e-6)
    close(found, chances(X @ fit.coef, fit.cuts), 1e-13)
    assert fit.value == pytest.approx(-peer.llf / 120, rel=1e-11)
    np.testing.assert_array_equal(fit.predict(X), found.argmax(axis=1))


def test_weights_and_an_offset_are_those_of_mass():
    fit = jr.fit(X, Y, "ordinal", **WEIGHTED)
    close(fit.coef, R_COEF, 1e-6)
    close(fit.cuts, R_CUTS, 1e-6)


def test_two_levels_are_the_logistic_loss():
    ordinal, logistic = (jr.path(X, Y > 1, loss, lams=8) for loss in ("ordinal", "logistic"))
    close(ordinal.lams, logistic.lams)
    close(ordinal.coef, logistic.coef)
    close(ordinal.cuts[:, 0], -logistic.intercept)
    close(ordinal.predict_proba(X), logistic.predict_proba(X))


PENALTIES = {
    "l1": (0.03 * jr.l1(), lambda w: (0.03 * cp.norm1(w), [])),
    "l2": (0.03 * jr.l2(), lambda w: (0.015 * cp.sum_squares(w), [])),
    "nonnegative": (jr.nonnegative(), lambda w: (0, [w >= 0])),
    "groups": (
        0.05 * jr.group_lasso([0, 0, 0, 1, 1, 1], weights=np.ones(2)),
        lambda w: (0.05 * (cp.norm2(w[:3]) + cp.norm2(w[3:])), []),
    ),
    "ball": (jr.l1_ball(1.0), lambda w: (0, [cp.norm1(w) <= 1])),
    "fused": (0.03 * jr.total_variation(), lambda w: (0.03 * cp.norm1(cp.diff(w)), [])),
    "split": (0.03 * jr.compose(jr.l1(), np.tri(6)), lambda w: (0.03 * cp.norm1(cp.cumsum(w)), [])),
}


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("name", PENALTIES)
def test_the_optimum_is_cvxpys(name, form):
    penalty, regularizer = PENALTIES[name]
    fit = jr.fit(form(X), Y, "ordinal", penalty, **WEIGHTED)
    w, cuts = cp.Variable(6), cp.Variable(3)
    z = X @ w + OFFSET
    total = -np.bincount(Y, WEIGHTS)[1:3] @ cp.log(1 - cp.exp(-cp.diff(cuts)))
    for k in range(3):
        total += (WEIGHTS * (k == Y)) @ cp.logistic(z - cuts[k])
        total += (WEIGHTS * (k + 1 == Y)) @ cp.logistic(cuts[k] - z)
    cost, constraints = regularizer(w)
    objective = total / WEIGHTS.sum() + cost
    least = cvx_solve(objective, constraints)
    w.value, cuts.value = fit.coef, fit.cuts
    assert fit.converged
    assert fit.value == pytest.approx(objective.value, rel=1e-12)
    assert fit.value == pytest.approx(least, abs=1e-8)


@pytest.mark.parametrize("tol", [1e-1, 1e-3, 1e-5])
@pytest.mark.parametrize("lam", [0, 0.01])
def test_the_residual_bounds_the_distance_from_the_optimum(lam, tol):
    rough, exact = (jr.fit(X, Y, "ordinal", lam * jr.l1(), tol=each) for each in (tol, 1e-12))
    assert rough.value - exact.value <= rough.residual * rough.value <= tol * rough.value


@pytest.mark.parametrize("shape", [(1500, 5, 7), (60, 300, 3), (400, 8, 100)], ids=str)
def test_every_resample_of_a_path_is_optimal(shape):
    X, y = ratings(*shape)
    rows = np.arange(len(y))
    draws = [np.r_[rows, rows[k::3]] for k in range(3)]
    path = jr.path(X, y, "ordinal", lams=8, lam_ratio=0.01, resamples=draws)
    assert not path.coef[0].any()
    close(path.cuts[0], logit(np.bincount(y).cumsum()[:-1] / len(y)))
    assert path.resamples.converged.all()
    for r, k in np.ndindex(3, 8):
        fit, A, level = path.resamples[r, k], X[draws[r]], y[draws[r]]
        ends = np.r_[-np.inf, fit.cuts, np.inf]
        low, high = (expit(ends[level + side] - A @ fit.coef) for side in (0, 1))
        pull = (low + high - 1) @ A / len(A) / path.lams[k]
        wanted = np.where(fit.coef, np.sign(fit.coef), pull.clip(-1, 1))
        np.testing.assert_allclose(pull, wanted, atol=1e-6)
        lifts, drops = (np.bincount(level, end * (1 - end) / (high - low)) for end in (high, low))
        close(lifts[:-1], drops[1:], 1e-9)


def test_separated_levels_have_no_minimizer_unless_they_are_penalized():
    y = np.digitize(X[:, 0], np.quantile(X[:, 0], [0.3, 0.6]))
    with pytest.warns(jr.ConvergenceWarning):
        assert jr.fit(X, y, "ordinal").status == jr.Status.NO_MINIMIZER
    fit = jr.fit(X, y, "ordinal", 1e-7 * jr.l2())
    assert fit.converged
    np.testing.assert_array_equal(fit.predict(X), y)


def test_a_level_of_hardly_any_weight_leaves_the_logistic_fit():
    fit = jr.fit(X, Y.clip(0, 2), "ordinal", sample_weight=np.where(Y == 1, 1e-12, 1))
    logistic = jr.fit(X, Y > 1, "logistic", sample_weight=Y != 1)
    assert fit.converged
    assert fit.cuts[0] < fit.cuts[1]
    close(fit.coef, logistic.coef)
    close(fit.cuts, [-logistic.intercept] * 2)


@pytest.mark.parametrize("spread", [30, 3000, 1e6])
def test_the_cuts_are_found_however_far_apart_the_rows_lie(spread):
    offset = spread * (OFFSET + Y)
    fit = jr.fit(X, Y, "ordinal", jr.box(0, 0), offset=offset)
    nudges = np.r_[np.zeros((1, 3)), 0.01 * np.eye(3), -0.01 * np.eye(3)]
    values = fit.loss(Y, offset[:, None] - (fit.cuts + nudges)[:, None]).mean(axis=1)
    assert fit.value == pytest.approx(values[0], rel=1e-10)
    assert values[0] <= values.min() * (1 + 1e-14)


def test_far_columns_and_offsets_only_move_the_cuts():
    near = jr.fit(X, Y, "ordinal")
    far = jr.fit(X + 1e4, Y, "ordinal", offset=np.full(120, -1e3))
    close(far.coef, near.coef)
    close(far.cuts, near.cuts + 1e4 * far.coef.sum() - 1e3, 1e-10)
    single = jr.fit(X.astype(np.float32), Y, "ordinal").predict_proba(X.astype(np.float32))
    assert single.dtype == np.float32
    close(single, near.predict_proba(X), 1e-4)


LABELS = np.array(NAMES)[Y]
ORDERED = {
    "categorical": lambda: pd.Categorical(LABELS, NAMES, ordered=True),
    "series": lambda: pd.Series(pd.Categorical(LABELS, NAMES, ordered=True)),
    "enum": lambda: pl.Series(LABELS, dtype=pl.Enum(NAMES)),
    "arrow": lambda: pa.chunked_array([pa.DictionaryArray.from_arrays(Y, NAMES, ordered=True)]),
    "falling numbers": lambda: pd.Categorical(-Y, [0, -1, -2, -3], ordered=True),
    "intervals": lambda: pd.cut(Y, [-1, 0, 1, 2, 3]),
    "numbers": lambda: Y**3 / 10,
}


@pytest.mark.parametrize("kind", ORDERED)
def test_the_order_comes_from_the_type_of_y(kind):
    y = ORDERED[kind]()
    fit, plain = jr.fit(X, y, "ordinal"), jr.fit(X, Y, "ordinal")
    close(fit.predict_proba(X), plain.predict_proba(X), 1e-12)
    np.testing.assert_array_equal(fit.predict(X), fit.classes[plain.predict(X)])
    assert fit.score(X, y) == plain.score(X, Y) == pytest.approx(np.mean(plain.predict(X) == Y))


def test_the_order_outlives_a_missing_y_of_no_weight():
    y = pd.Categorical(np.where(WEIGHTS, LABELS, None), NAMES, ordered=True)
    fit = jr.fit(X, y, "ordinal", **WEIGHTED)
    assert list(fit.classes) == NAMES
    close(fit.coef, R_COEF, 1e-6)


def test_class_weights_are_weights_of_rows():
    found = jr.fit(X, Y, "ordinal", class_weight="balanced")
    close(found.cuts, jr.fit(X, Y, "ordinal", sample_weight=1 / np.bincount(Y)[Y]).cuts)


def auc(y, chances, v):
    above = 1 - chances.cumsum(axis=1)
    return np.mean([roc_auc_score(y > k, above[:, k], sample_weight=v) for k in range(3)])


def above_first(y, z):
    return (y > 0) * z[:, 0]


SCORES = {
    "deviance": lambda y, p, v: 2 * log_loss(y, p, sample_weight=v),
    "accuracy": lambda y, p, v: np.average(p.argmax(axis=1) == y, weights=v),
    "absolute_error": lambda y, p, v: np.average(abs(p @ np.arange(4) - y), weights=v),
    "r2": lambda y, p, v: (
        1 - v @ (p @ np.arange(4) - y) ** 2 / v.sum() / np.cov(y, aweights=v, ddof=0)
    ),
    "auc": auc,
    above_first: lambda y, p, v: np.average((y > 0) * -logit(p[:, 0]), weights=v),
}


@pytest.mark.parametrize("score", SCORES)
def test_a_fold_is_scored_under_its_own_cuts(score):
    cv = jr.cross_validate(
        X, Y, "ordinal", lams=[0.1, 0.01], folds=FOLDS, score=score, keep=True, **WEIGHTED
    )
    for k in range(4):
        own = k == FOLDS
        path = jr.path(X, Y, "ordinal", lams=cv.lams, sample_weight=WEIGHTS * ~own, offset=OFFSET)
        found = path.predict_proba(X[own], OFFSET[own])
        wanted = [SCORES[score](Y[own], each, WEIGHTS[own]) for each in found]
        close(cv.scores[k], wanted)
        close(path.score(X, Y, score, sample_weight=WEIGHTS * own, offset=OFFSET), wanted)
        close(cv.held_out_mean()[own], found[list(cv.lams).index(cv.lam_min)])


def test_the_deviance_explained_is_mcfaddens_also_on_rows_that_lack_a_level():
    fit = jr.fit(X, Y, "ordinal")
    for rows in (Y >= 0, Y != 1):
        shares = np.bincount(Y[rows]) / rows.sum()
        ratio = np.log(fit.predict_proba(X)[rows, Y[rows]]).sum() / np.log(shares[Y[rows]]).sum()
        assert fit.score(X[rows], Y[rows], "deviance_explained") == pytest.approx(1 - ratio)


def test_relaxed_and_unkept_fits_have_their_own_cuts():
    cv = jr.cross_validate(X, Y, "ordinal", lams=[0.15], folds=3, relax=[0], keep_path=False)
    assert 0 < np.count_nonzero(cv.best.coef) < 6
    close(cv.best.cuts, jr.fit(X[:, cv.best.coef != 0], Y, "ordinal").cuts)


def test_results_are_stored_resumed_and_shown(tmp_path):
    y = ORDERED["series"]()
    options = {"lams": 5, "folds": 3, "keep": True, "score": above_first, "lam_ratio": 0.1}
    cv, again = (jr.cross_validate(X, y, "ordinal", **options, checkpoint=tmp_path) for _ in "12")
    file = io.BytesIO()
    jr.save(file, cv)
    file.seek(0)
    for copy in (again, jr.load(file), pickle.loads(pickle.dumps(cv))):
        np.testing.assert_array_equal(copy.path.predict_proba(X), cv.path.predict_proba(X))
        np.testing.assert_array_equal(copy.predict(X), cv.predict(X))
        np.testing.assert_array_equal(copy.held_out_mean(), cv.held_out_mean())
    assert "cuts" in repr(cv.best)
    assert cv.path.to_frame(intercept=True).coef[cv.lams[2], "mild|bad"] == cv.path.cuts[2, 1]
    close(cv.to_xarray().cuts, cv.path.cuts)
    close(cv.path.at(cv.lams[:2].mean()).cuts, cv.path.cuts[:2].mean(axis=0))


REFUSED = {
    "needs a y with an order": lambda: jr.fit(X, LABELS, "ordinal"),
    "'awful', 'bad'.* have none": lambda: jr.fit(X, pd.Categorical(LABELS, NAMES), "ordinal"),
    "empty category.*'worst'": lambda: jr.fit(
        X, pd.Categorical(LABELS, [*NAMES, "worst"], ordered=True), "ordinal"
    ),
    "class 3 of y is missing": lambda: jr.fit(X, Y, "ordinal", sample_weight=Y < 3),
    "class 3 .* fold 3": lambda: jr.cross_validate(
        X, Y, "ordinal", folds=np.where(Y == 3, 3, FOLDS)
    ),
    "two classes": lambda: jr.fit(X, 0 * Y, "ordinal"),
    "120 distinct numbers": lambda: jr.fit(X, X[:, 0], "ordinal"),
    "takes one y": lambda: jr.fit(X, np.c_[Y, Y], "ordinal"),
    "labels that the model lacks": lambda: jr.fit(X, Y > 1, "ordinal").score(X, Y / 4),
    "with a kernel.*not Ordinal": lambda: jr.fit(X, Y, "ordinal", jr.l2(), kernel="rbf"),
    "loo does not take Ordinal": lambda: jr.loo(X, Y, "ordinal"),
    "has no cuts": lambda: RegularizedClassifier("ordinal").fit(X, Y),
    "ordinal.*method='products'": lambda: jr.path(X, Y, "ordinal", method="products"),
    "ordinal.*a solver": lambda: jr.fit(X, Y, "ordinal", solver=jr.ProximalGradient()),
    "ordinal.*tune": lambda: jr.tune(X, Y, "ordinal", penalty=lambda a: a * jr.l2(), start=1.0),
    "ordinal.*under jit": lambda: jax.jit(lambda X: jr.fit(X, Y, "ordinal").coef)(X),
    "ordinal.*grad or vmap": lambda: jax.vmap(lambda y: jr.fit(X, y, "ordinal").coef)(Y[None]),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_its_cause(cause):
    with pytest.raises(ValueError, match=cause):
        REFUSED[cause]()
