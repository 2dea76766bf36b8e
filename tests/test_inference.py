"""Standard errors, against statsmodels, R's coxph and closed forms."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from statsmodels.formula.api import glm
from support import close, expected, frame, needs_reference, problem

import jaxreg as jr

ROWS = 120
WEIGHTS = np.random.default_rng(0).integers(1, 4, ROWS)
GROUPS = np.arange(ROWS) % 30
LOG = sm.families.links.Log()
FAMILIES = {
    "squared": ("squared", "squared", sm.families.Gaussian()),
    "logistic": ("logistic", "logistic", sm.families.Binomial()),
    "poisson": ("poisson", "poisson", sm.families.Poisson()),
    "gamma": ("gamma", "gamma", sm.families.Gamma(LOG)),
    "tweedie": ("poisson", jr.losses.Tweedie(1.3), sm.families.Tweedie(LOG, 1.3)),
    "negative": ("poisson", jr.losses.NegativeBinomial(2), sm.families.NegativeBinomial(alpha=0.5)),
}


def agree(ours, theirs, tol=1e-6):
    table = ours.to_frame(intercept=True)
    found = (
        theirs.params,
        theirs.bse,
        theirs.tvalues,
        theirs.pvalues,
        *np.array(theirs.conf_int()).T,
    )
    for name, values in zip(table, found, strict=True):
        close(table[name], values, tol)
    close(ours.covariance, theirs.cov_params(), tol)


@pytest.mark.parametrize("robust", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_weights_are_repeated_rows(name, robust):
    kind, loss, family = FAMILIES[name]
    X, y = problem(kind, n=ROWS)
    offset, weights = np.cos(X[:, 0]) / 3, WEIGHTS - 1
    rows = np.repeat(np.arange(ROWS), weights)
    model = sm.GLM(y[rows], sm.add_constant(X[rows]), family, offset=offset[rows])
    options = {"cov_type": "HC0"} if robust else {"use_t": name == "squared"}
    theirs = model.fit(tol=1e-13, tol_criterion="params", **options)
    for form in (X, scipy.sparse.csr_array(X)):
        ours = jr.inference(form, y, loss, robust, sample_weight=weights, offset=offset)
        agree(ours, theirs)
    close(ours.se, theirs.bse[1:], 1e-6)
    close(ours.intercept_se, theirs.bse[0], 1e-6)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"robust": True}, {"cov_type": "HC0"}),
        (
            {"groups": GROUPS},
            {"cov_type": "cluster", "cov_kwds": {"groups": GROUPS, "use_correction": False}},
        ),
    ],
)
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_weights_are_precisions(ours, theirs, fit_intercept):
    X, y = problem(n=ROWS)
    options = {
        "sample_weight": WEIGHTS / 7,
        "weighting": "precision",
        "fit_intercept": fit_intercept,
    }
    model = sm.WLS(y, sm.add_constant(X) if fit_intercept else X, WEIGHTS)
    agree(jr.inference(X, y, **options, **ours), model.fit(**theirs))


def test_counts_of_successes_and_overdispersion():
    X, _ = problem(n=ROWS)
    rng = np.random.default_rng(1)
    y = np.c_[rng.poisson(np.exp(X[:, 0] / 3)), 1 + rng.poisson(2, ROWS)]
    model = sm.GLM(y, sm.add_constant(X), sm.families.Binomial())
    agree(jr.inference(X, y, "binomial"), model.fit(tol=1e-13))
    agree(jr.inference(X, y, "binomial", True), model.fit(tol=1e-13, cov_type="HC0"))
    model = sm.GLM(y[:, 0], sm.add_constant(X), sm.families.Poisson())
    agree(jr.inference(X, y[:, 0], "poisson", dispersion="pearson"), model.fit(scale="X2"))
    agree(jr.inference(X, y[:, 0], "poisson", dispersion=2), model.fit(scale=2.0))


@pytest.mark.parametrize("robust", [False, True])
def test_classes_are_compared_with_the_first(robust):
    X, y = problem("multinomial", n=ROWS)
    ours = jr.inference(X, np.array(list("abc"))[y], "multinomial", robust, level=0.9)
    theirs = sm.MNLogit(y, sm.add_constant(X)).fit(
        disp=0, cov_type="HC0" if robust else "nonrobust"
    )
    close(ours.coef, theirs.params[1:], 1e-6)
    close(ours.p_value, theirs.pvalues[1:], 1e-6)
    close(ours.intercept_se, theirs.bse[0], 1e-6)
    close(ours.to_frame().loc[("x1", "c"), "upper"], theirs.conf_int(0.1)[1, 2, 1], 1e-6)
    close(ours.fit.predict_proba(X), theirs.predict(), 1e-6)
    assert "against class a" in repr(ours)


def probit(y, z):
    return -jax.scipy.stats.norm.logcdf((2 * y - 1) * z)


class Normal(jr.losses.Loss):
    outputs = 2

    def __call__(self, y, z):
        return (z[1] + (y - z[0]) ** 2 * jnp.exp(-z[1])) / 2


def test_a_users_own_likelihood():
    X, y = problem("logistic", n=ROWS)
    model = sm.Probit(y, sm.add_constant(X))
    agree(jr.inference(X, y, probit), model.fit(disp=0))
    agree(jr.inference(X, y, probit, robust=True), model.fit(disp=0, cov_type="HC0"))
    # Of two equal groups, each has a mean and a logarithm of its variance, with known errors.
    y, is_odd = problem(n=ROWS)[1], np.arange(ROWS) % 2
    errors = np.sqrt([(y[::2].var() + y[1::2].var()) / 60, 4 / 60])
    close(jr.inference(is_odd[:, None], y, Normal()).se, errors[None], 1e-6)


def test_hubers_sandwich():
    X, y = problem(n=ROWS)
    ours, A = jr.inference(X, y, "huber", robust=True), sm.add_constant(X)
    misses = y - ours.fit.predict(X)
    influence = np.linalg.solve((A.T * (abs(misses) < 1)) @ A, A.T * misses.clip(-1, 1))
    close(ours.covariance, influence @ influence.T)


def test_a_category_loses_its_first_level():
    X, y = problem("poisson", n=ROWS)
    table = pd.DataFrame({"area": np.array(list("cab"))[GROUPS % 3], "x": X[:, 0], "y": y})
    theirs = glm("y ~ area + x", table, family=sm.families.Poisson()).fit(tol=1e-13)
    plain = jr.inference(table[["area", "x"]], y, "poisson")
    assert list(plain.to_frame().index) == ["area[b]", "area[c]", "x"]
    agree(plain, theirs)
    jr.save(file := io.BytesIO(), plain)
    agree(jr.load(io.BytesIO(file.getvalue())), theirs)
    close(plain.fit.predict(table), theirs.predict(), 1e-6)
    agree(jr.inference(table, loss="poisson", formula="y ~ area + x"), theirs)


@needs_reference
@pytest.mark.parametrize("ties", ["efron", "breslow"])
@pytest.mark.parametrize("name", ["gbsg", "heart", "veteran"])
def test_cox_models_agree_with_r(name, ties):
    table, known = frame(f"survival/{name}.csv"), expected(f"survival/{name}.json")
    *start, time, event = (table[column] for column in known["response"])
    y = jr.survival(time, event, *start, strata=table.get(known.get("strata")))
    ours = jr.inference(table[known["features"]], y, jr.losses.Cox(ties))
    np.testing.assert_allclose(ours.se, known[ties]["coxph"]["se"], 1e-6)


@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_robust_cox_errors_add_up_the_effect_of_each_rows_weight(ties):
    """That is the infinitesimal jackknife, as coxph has it."""
    (X, _), rng = problem(n=ROWS, p=4), np.random.default_rng(2)
    start = rng.integers(0, 4, ROWS)
    y = jr.survival(start + rng.integers(1, 6, ROWS), rng.random(ROWS) < 0.7, start, GROUPS % 2)
    arguments, options = (X + 1e4, y, jr.losses.Cox(ties)), {"offset": X[:, 0] ** 2 / 9}

    def coef(change):
        return jr.fit(*arguments, sample_weight=WEIGHTS * (1 + change), tol=1e-12, **options).coef

    effects = (
        np.array([coef(h) - coef(-h) for h in 1e-4 * (np.arange(30)[:, None] == GROUPS)]) / 2e-4
    )
    ours = jr.inference(*arguments, sample_weight=WEIGHTS, groups=GROUPS, **options)
    close(ours.covariance, effects.T @ effects, 1e-6 if ties == "breslow" else 1e-5)


def test_large_means_lose_no_digits():
    X, y = problem(n=ROWS)
    close(jr.inference(X + 1e8, y).se, jr.inference(X, y).se, 1e-6)


X, Y = problem("logistic", n=ROWS)
ENDS = jr.survival(np.arange(ROWS), Y, strata=GROUPS % 2)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((np.c_[X, X[:, 1] - 2 * X[:, 3]], Y), {}, "'x6' is collinear with 'x1', 'x3'"),
        ((np.c_[X, np.zeros(ROWS)], Y, "logistic"), {}, "'x6' has no effect"),
        ((np.c_[X, Y * 0 + 0.1], Y, "logistic"), {}, "'x6' (has no effect|is collinear with 'int)"),
        ((np.c_[X, GROUPS % 2], ENDS, "cox"), {}, "'x6' has no effect"),
        ((X, X[:, 0] > 0, "logistic"), {}, "separation"),
        ((np.c_[X, (Y == 0) & (GROUPS < 3)], Y, "logistic"), {}, "separation"),
        ((np.c_[X, (Y == 0) & (GROUPS < 3)], Y, "poisson"), {}, "separation"),
        ((np.c_[X, (Y == 0) & (GROUPS < 3)], ENDS, "cox"), {}, "separation"),
        ((X[:5], Y[:5]), {}, "more rows than coefficients"),
        ((X, Y, "quantile", True), {}, "has a kink"),
        ((X, Y, "huber"), {}, "pass robust=True"),
        ((X, np.c_[Y, Y]), {}, "one target"),
        ((X, Y), {"sample_weight": WEIGHTS / WEIGHTS.sum()}, "weighting='precision'"),
        ((X, Y), {"weighting": "survey"}, "weighting must be"),
        ((X, Y), {"robust": "HC3"}, "robust must be True"),
        ((X, Y), {"level": 95}, "level must be"),
        ((X, Y), {"groups": GROUPS[1:]}, "a label for each of 120 rows"),
        ((X, Y), {"dispersion": 0}, "dispersion must be"),
        ((X, ENDS, "cox"), {"dispersion": "pearson"}, "no Pearson residuals"),
    ],
)
def test_what_has_no_answer_is_named(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jr.inference(*arguments, **options)
