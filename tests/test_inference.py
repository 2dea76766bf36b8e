"""Standard errors, against statsmodels, R's coxph and closed forms."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats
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


@pytest.mark.parametrize("robust", [False, "HC0"])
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
        ({"robust": "HC0"}, {"cov_type": "HC0"}),
        (
            {"groups": GROUPS, "robust": "HC0"},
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
    agree(jr.inference(X, y, "binomial", "HC0"), model.fit(tol=1e-13, cov_type="HC0"))
    model = sm.GLM(y[:, 0], sm.add_constant(X), sm.families.Poisson())
    agree(jr.inference(X, y[:, 0], "poisson", dispersion="pearson"), model.fit(scale="X2"))
    agree(jr.inference(X, y[:, 0], "poisson", dispersion=2), model.fit(scale=2.0))


@pytest.mark.parametrize("robust", [False, "HC0"])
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
    agree(jr.inference(X, y, probit, dispersion=1), model.fit(disp=0))
    agree(jr.inference(X, y, probit, robust="HC0"), model.fit(disp=0, cov_type="HC0"))
    # Of two equal groups, each has a mean and a logarithm of its variance, with known errors.
    y, is_odd = problem(n=ROWS)[1], np.arange(ROWS) % 2
    errors = np.sqrt([(y[::2].var() + y[1::2].var()) / 60, 4 / 60])
    close(jr.inference(is_odd[:, None], y, Normal(), dispersion=1).se, errors[None], 1e-6)


def test_hubers_sandwich():
    X, y = problem(n=ROWS)
    ours, A = jr.inference(X, y, "huber", robust="HC0"), sm.add_constant(X)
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
    ours = jr.inference(*arguments, robust="HC0", sample_weight=WEIGHTS, groups=GROUPS, **options)
    close(ours.covariance, effects.T @ effects, 1e-6 if ties == "breslow" else 1e-5)


def bell_mccaffrey(A, misses, groups, contrasts):
    """CR2 and its degrees of freedom by their definitions, with matrices of rows by rows."""
    solver = contrasts @ np.linalg.pinv(A)
    residual = np.eye(len(A)) - A @ np.linalg.pinv(A)
    members = np.unique(groups)[:, None] == groups
    correction = np.zeros_like(residual)
    for rows in members:
        values, vectors = np.linalg.eigh(residual[np.ix_(rows, rows)])
        kept = vectors[:, values > 1e-9] / values[values > 1e-9] ** 0.25
        correction[np.ix_(rows, rows)] = kept @ kept.T
    terms = (solver @ correction)[:, None] * members
    spectra = np.linalg.eigvalsh(terms @ residual @ terms.swapaxes(1, 2))
    return np.linalg.norm(terms @ misses, axis=1), spectra.sum(1) ** 2 / (spectra**2).sum(1)


UNEVEN = np.sqrt(np.arange(ROWS)).astype(int)  # groups of 1 to 20 rows


@pytest.mark.parametrize("groups", [None, GROUPS, UNEVEN], ids=["rows", "even", "uneven"])
@pytest.mark.parametrize("name", ["squared", "poisson"])
def test_robust_errors_are_corrected_for_leverage(name, groups, monkeypatch):
    X, y = problem(name, n=ROWS)
    options = {"groups": groups, "sample_weight": WEIGHTS, "weighting": "precision"}
    theirs = sm.GLM(y, sm.add_constant(X), FAMILIES[name][2], var_weights=WEIGHTS).fit(tol=1e-13)
    variance = theirs.family.variance(theirs.mu)
    A = np.sqrt(WEIGHTS * variance)[:, None] * sm.add_constant(X)
    misses = np.sqrt(WEIGHTS / variance) * (y - theirs.mu)
    se, df = bell_mccaffrey(A, misses, np.arange(ROWS) if groups is None else groups, np.eye(7))
    for form in (X, scipy.sparse.csr_array(X)):
        table = jr.inference(form, y, name, True, **options).to_frame(intercept=True)
        close(table["se"], se, 1e-6)
        close(table["upper"], theirs.params + scipy.stats.t.ppf(0.975, df) * se, 1e-6)
        close(table["p_value"], 2 * scipy.stats.t.sf(abs(theirs.params / se), df), 1e-6)
    monkeypatch.setattr("jaxreg._analysis.sandwich._ENTRIES", 100)  # as if the data were large
    large = jr.inference(X, y, name, True, **options)
    close(large.se, se[1:], 1e-6)
    assert np.all((df / 2 < large.df) & (large.df <= df))


def test_robust_errors_of_two_samples_are_welchs():
    y = problem(n=ROWS)[1]
    is_rare = np.arange(ROWS) < 3
    ours = jr.inference(is_rare[:, None], y, robust=True)
    close(ours.statistic, [scipy.stats.ttest_ind(y[:3], y[3:], equal_var=False).statistic])
    close(ours.df[0], ROWS - 4)  # the intercept is the mean of the other rows
    close(ours.se, sm.OLS(y, sm.add_constant(1.0 * is_rare)).fit().HC2_se[1:])


@pytest.mark.parametrize("name", ["squared", "gamma", "multinomial"])
def test_corrected_errors_take_whole_weights_for_repeats(name):
    X, y = problem(name, n=ROWS)
    rows = np.repeat(np.arange(ROWS), WEIGHTS - 1)
    ours = jr.inference(X, y, name, True, sample_weight=WEIGHTS - 1)
    repeated = jr.inference(X[rows], y[rows], name, True)
    close(ours.covariance, repeated.covariance, 1e-6)
    close(ours.df, repeated.df, 1e-6)


def test_corrected_errors_do_not_depend_on_the_reference_class():
    X, y = problem("multinomial", n=ROWS)
    ours = jr.inference(X, y, "multinomial", groups=UNEVEN)
    swapped = jr.inference(X, np.array([1, 0, 2])[y], "multinomial", groups=UNEVEN)
    close(ours.p_value[:, 0], swapped.p_value[:, 0], 1e-6)


def test_intervals_from_few_uneven_groups_cover():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(6), [2, 3, 5, 10, 20, 40])
    covered = 0
    for _ in range(200):
        x, y = rng.normal(size=(2, 6))[:, groups] + [[0], [3]] * rng.normal(size=(2, 80))
        covered += jr.inference(x[:, None], y, groups=groups).p_value[0] > 0.05
    assert 180 <= covered < 200


@pytest.mark.parametrize("robust", [True, "HC0"])
@pytest.mark.parametrize("name", ["squared", "gamma", "cox"])
@pytest.mark.parametrize("groups", [None, GROUPS], ids=["row", "group"])
def test_a_level_that_one_unit_has_gets_no_robust_error(groups, name, robust):
    X, y = problem("gamma", n=ROWS)
    y = jr.survival(y, np.ones(ROWS)) if name == "cox" else y
    is_rare = (np.arange(ROWS) if groups is None else groups) == 7
    ours = jr.inference(np.c_[is_rare, X], y, name, robust, groups=groups, sample_weight=WEIGHTS)
    assert np.isnan([ours.se[0], ours.p_value[0], ours.lower[0]]).all()
    assert "rests on a single row or group" in repr(ours)
    options = {"groups": None if groups is None else groups[~is_rare]}
    rest = jr.inference(
        X[~is_rare], y[~is_rare], name, robust, sample_weight=WEIGHTS[~is_rare], **options
    )
    np.testing.assert_allclose(
        ours.se[1:], rest.se, 1e-6 if groups is None and name != "cox" else 0.2
    )


def test_a_slope_has_a_clustered_error_beside_the_groups_own_levels():
    X, y = problem(n=ROWS)
    A = np.c_[X[:, 0], np.eye(30)[GROUPS]]
    ours = jr.inference(pd.DataFrame({"x": X[:, 0], "g": pd.Categorical(GROUPS)}), y, groups=GROUPS)
    se, df = bell_mccaffrey(
        A, y - ours.fit.intercept - A[:, [0, *range(2, 31)]] @ ours.coef, GROUPS, np.eye(31)[:1]
    )
    close(ours.se[:1], se, 1e-6)
    close(ours.df[1:2], df, 1e-6)
    assert np.isnan(ours.se[1:]).all()


class Doubled(jr.losses.Squared):
    def __call__(self, y, z):
        return (y - z) ** 2


@pytest.mark.parametrize("loss", [Doubled(), lambda y, z: (y - z) ** 2 / 900, jr.losses.Huber(1e3)])
def test_a_loss_of_unknown_scale_gets_robust_errors(loss):
    X, y = problem(n=ROWS)
    ours = jr.inference(X, 30 * y, loss)
    assert ours.method == "robust"
    close(ours.se, sm.OLS(30 * y, sm.add_constant(X)).fit().HC2_se[1:], 1e-6)


def test_the_units_of_amounts_do_not_set_their_poisson_errors():
    X, y = problem("gamma", n=ROWS)
    close(jr.inference(X, 1e4 * y, "poisson").se, jr.inference(X, y, "poisson").se, 1e-6)


@pytest.mark.parametrize("robust", [False, True])
def test_weights_that_count_nothing_need_a_stated_meaning(robust):
    X, y = problem("logistic", n=ROWS)
    for loss in ("squared", "logistic"):
        whole = jr.inference(X, y, loss, robust, sample_weight=WEIGHTS)
        close(jr.inference(X, y, loss, robust, sample_weight=WEIGHTS + 1e-9).se, whole.se)
        for weights in (WEIGHTS + 0.01, WEIGHTS * 1e-9, WEIGHTS * 1e18 / 7):
            with pytest.raises(ValueError, match=r"weighting='precision'.*weighting='frequency'"):
                jr.inference(X, y, loss, robust, sample_weight=weights)


def test_the_sizes_of_groups_are_not_taken_for_repeats():
    X, y = problem(n=ROWS)
    with pytest.raises(ValueError, match=r"many distinct values.*weighting='precision'"):
        jr.inference(X, y, sample_weight=50 * WEIGHTS)
    rows = np.repeat(np.arange(ROWS), 50 * WEIGHTS)  # a table of ratings does hold repeats
    ours = jr.inference(X, y.round(), sample_weight=50 * WEIGHTS)
    agree(ours, sm.OLS(y.round()[rows], sm.add_constant(X[rows])).fit())


def test_weights_need_no_meaning_where_it_changes_nothing():
    X, y = problem(n=ROWS)
    A = sm.add_constant(X)
    known = jr.inference(X, y, sample_weight=WEIGHTS / 7, dispersion=1)
    close(known.covariance, np.linalg.inv(A.T * WEIGHTS / 7 @ A))
    clustered = (jr.inference(X, y, sample_weight=w, groups=GROUPS) for w in (WEIGHTS, WEIGHTS / 7))
    close(*(each.p_value for each in clustered))


@pytest.mark.parametrize("options", [{}, {"robust": True}, {"dispersion": "pearson"}])
@pytest.mark.parametrize("exposure", [7 * WEIGHTS, WEIGHTS / 0.7], ids=["whole", "fractional"])
def test_rates_with_exposures_have_the_errors_of_counts_with_an_offset(exposure, options):
    X, y = problem("poisson", n=ROWS)
    ours = jr.inference(X, y / exposure, "poisson", sample_weight=exposure, **options)
    counts = jr.inference(X, y, "poisson", offset=np.log(exposure), **options)
    close(ours.upper, counts.upper, 1e-6)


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
        ((X, Y, "huber", False), {}, "pass robust=True"),
        ((X, Y, probit, False), {}, "dispersion=1 if it is exactly"),
        ((X, Y, Doubled()), {"dispersion": "pearson"}, "no Pearson residuals"),
        ((GROUPS[:, None] % 2, Y), {"groups": GROUPS % 2}, "no coefficient has a robust error"),
        ((X, Y), {"sample_weight": WEIGHTS / 999, "weighting": "frequency"}, "cannot be estimated"),
        ((X, np.c_[Y, Y]), {}, "one target"),
        ((X, Y), {"sample_weight": WEIGHTS / WEIGHTS.sum()}, "weighting='precision'"),
        ((X, Y), {"weighting": "survey"}, "weighting must be"),
        ((X, Y), {"robust": "HC3"}, "robust must be True, False or"),
        ((X, Y), {"level": 95}, "level must be"),
        ((X, Y), {"groups": GROUPS[1:]}, "a label for each of 120 rows"),
        ((X, Y), {"dispersion": 0}, "dispersion must be"),
        ((X, ENDS, "cox"), {"dispersion": "pearson"}, "no Pearson residuals"),
    ],
)
def test_what_has_no_answer_is_named(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jr.inference(*arguments, **options)
