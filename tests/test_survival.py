"""Cox models, against R's survival and glmnet, and against the definitions by brute force."""

import io
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.special import logsumexp
from sklearn.model_selection import StratifiedKFold
from support import close, expected, frame, needs_reference

import jaxreg as jr
from jaxreg._native.library import core
from jaxreg.losses._cox import as_table
from jaxreg.losses._risk_sets import RiskSets

TIES = ["efron", "breslow"]


def simulate(n=90, p=5, seed=0, late=True):
    """Tied times, two strata, some late entries, and weights with zeros."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p)) + 3
    start = rng.integers(0, 6, n) * (rng.random(n) < 0.4 * late)
    time = start + np.ceil(6 * rng.exponential(np.exp(X[:, 1] / 2 - X[:, 0] / 2)))
    y = jr.survival(time, rng.random(n) < 0.7, start, rng.choice(["a", "b"], n))
    return X, y, rng.integers(0, 4, n).astype(float)


X, Y, WEIGHTS = simulate()
FOLDS = np.arange(len(X)) % 3


def terms(y, weights, ties):
    """For each logarithm of the partial likelihood: its time, its weight, and each row's share."""
    for stratum, t in {(row["stratum"], row["time"]) for row in y[y["event"] & (weights > 0)]}:
        at_risk = (y["stratum"] == stratum) & (y["start"] < t) & (t <= y["time"]) & (weights > 0)
        ends = at_risk & y["event"] & (y["time"] == t)
        for k in range(d := ends.sum()):
            shares = weights * (at_risk - (ties == "efron") * ends * k / d)
            yield (stratum, t), weights[ends].sum() / d, shares, ends


def likelihood(y, z, weights, ties):
    """Minus the log partial likelihood, its gradient in z, and its infimum."""
    value, slope, least = -(weights * y["event"]) @ z, -weights * y["event"], 0
    for _, weight, shares, ends in terms(y, weights, ties):
        total = logsumexp(z, b=shares)
        value, least = value + weight * total, least + weight * np.log(shares[ends].sum())
        slope = slope + weight * shares * np.exp(np.where(shares > 0, z - total, 0))
    return value, slope, least


def lasso_violation(X, y, coef, lam, weights, ties, offset=0):
    pull = X.T @ likelihood(y, X @ coef + offset, weights, ties)[1] / weights.sum()
    return np.where(coef != 0, abs(pull + lam * np.sign(coef)), abs(pull) - lam).max() / lam


def concordance(y, z, weights):
    i, j = y[:, None], y
    lives = (j["time"] > i["time"]) | ((j["time"] == i["time"]) & ~j["event"])
    pairs = i["event"] & (i["stratum"] == j["stratum"]) & (j["start"] < i["time"]) & lives
    return np.average(np.sign(z[:, None] - z) + 1, weights=pairs * np.outer(weights, weights)) / 2


@needs_reference
@pytest.mark.parametrize("ties", TIES)
@pytest.mark.parametrize("name", ["gbsg", "heart", "veteran"])
def test_published_data_agree_with_r(name, ties):
    table, known = frame(f"survival/{name}.csv"), expected(f"survival/{name}.json")
    *start, time, event = (table[column] for column in known["response"])
    y = jr.survival(time, event, *start, strata=table.get(known.get("strata")))
    X, loss, coxph = table[known["features"]], jr.losses.Cox(ties), known[ties]["coxph"]
    fit = jr.fit(X, y, loss)
    close(fit.coef, coxph["coef"], 1e-6)
    assert fit.intercept == 0
    assert -len(X) * fit.value == pytest.approx(coxph["loglik"], rel=1e-10)
    assert -loss(y, fit.linear_predictor(X)).sum() == pytest.approx(coxph["loglik"], rel=1e-10)
    assert jr.concordance(y, fit.predict(X)) == pytest.approx(coxph["concordance"], abs=1e-9)
    path = jr.path(X, y, loss, lams=known[ties]["glmnet"]["lams"], standardize=True)
    close(path.coef, known[ties]["glmnet"]["coef"], 2e-4)


@pytest.mark.parametrize("ties", TIES)
@pytest.mark.parametrize(
    ("shape", "is_sparse"),
    [((90, 5), False), ((40, 150), False), ((1100, 40), False), ((300, 200), True)],
)
def test_every_fit_of_a_sweep_is_optimal(shape, is_sparse, ties):
    X, y, weights = simulate(*shape)
    X, offset = X * (X > 3.5) if is_sparse else X, np.cos(np.arange(len(X)))
    draws = [np.flatnonzero(np.arange(len(X)) % 5 != k) for k in range(4)]
    options = {"sample_weight": weights, "offset": offset, "resamples": draws, "lam_ratio": 0.02}
    path = jr.path(
        scipy.sparse.csr_array(X) if is_sparse else X, y, jr.losses.Cox(ties), lams=20, **options
    )
    assert not path.coef[0].any()
    assert lasso_violation(X, y, path.coef[0], path.lams[0], weights, ties, offset) > -1e-9
    for draw, coef in zip(draws, path.resamples.coef, strict=True):
        own = weights * np.isin(np.arange(len(X)), draw)
        for k in (5, 19):
            assert lasso_violation(X, y, coef[k], path.lams[k], own, ties, offset) < 1e-6


@pytest.mark.parametrize("ties", TIES)
def test_the_loss_and_its_gradient_in_jax(ties, x64):
    z, loss = 20 * X[:, 0], jr.losses.Cox(ties)
    value, slope = jax.jit(jax.value_and_grad(lambda z: loss(Y, z).sum()))(z)
    wanted = likelihood(Y, z, np.ones(len(z)), ties)
    close(value, wanted[0], 1e-12)
    close(slope, wanted[1], 1e-12)


def test_groups_bounds_and_concave_penalties_are_stationary():
    def pull(fit):
        return X.T @ likelihood(Y, X @ fit.coef, np.ones(len(X)), "efron")[1] / len(X)

    fit = jr.fit(X, Y, "cox", 0.15 * jr.group_lasso([0, 0, 1, 1, 1], weights=[1, 1]))
    close(pull(fit)[:2], -0.15 * fit.coef[:2] / np.linalg.norm(fit.coef[:2]))
    assert not fit.coef[2:].any()
    fit = jr.fit(X, Y, "cox", 0.1 * jr.l2() + jr.nonnegative())
    close(np.minimum(pull(fit), 0), -0.1 * fit.coef)
    fit = jr.fit(X, Y, "cox", 0.1 * jr.mcp())
    used = fit.coef[fit.coef != 0]
    np.testing.assert_allclose(
        pull(fit)[fit.coef != 0], -np.sign(used) * np.maximum(0.1 - abs(used) / 3, 0), atol=1e-8
    )


def test_under_breslows_rule_weights_are_repeats():
    rows, loss = np.repeat(np.arange(len(X)), WEIGHTS.astype(int)), jr.losses.Cox("breslow")
    close(jr.fit(X, Y, loss, sample_weight=WEIGHTS).coef, jr.fit(X[rows], Y[rows], loss).coef)


def test_what_the_strata_absorb_has_no_effect():
    plain = jr.fit(X, Y, "cox").coef
    close(jr.fit(np.c_[X + 1e6, Y["stratum"] == "a", np.ones(90)], Y, "cox").coef[:5], plain)
    close(jr.fit(X, Y, "cox", offset=900 * (Y["stratum"] == "a"), fit_intercept=False).coef, plain)
    close(jr.fit(np.float32(X), Y, "cox").coef, plain, 1e-4)


def test_hazards_may_span_hundreds_of_powers_of_ten():
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 600, (400, 1))
    y = jr.survival(np.log(rng.exponential(size=400)) - X[:, 0], np.ones(400))
    fit = jr.fit(X, y, "cox")
    assert np.ptp(fit.linear_predictor(X)) > 500
    assert abs(X.T @ likelihood(y, X @ fit.coef, np.ones(400), "efron")[1]) < 1e-4


def test_a_monotone_likelihood_has_no_minimizer():
    y = jr.survival(np.argsort(np.argsort(X[:, 0])), np.ones(90))
    spared = np.c_[X, ~Y["event"] & (FOLDS == 0)]
    for X_, y_ in ((spared, Y), (np.c_[X[:, 1], y["time"] > 40], y)):
        with pytest.warns(jr.ConvergenceWarning, match="no minimizer"):
            assert not jr.fit(X_, y_, "cox").converged
        assert jr.fit(X_, y_, "cox", 1e-6 * jr.l2()).converged
    with pytest.warns(jr.ConvergenceWarning):
        assert not jr.fit(X, y, "cox").converged


@pytest.mark.parametrize("ties", TIES)
def test_so_many_columns_that_they_order_the_events_have_no_minimizer(ties):
    rng = np.random.default_rng(0)
    X, time = rng.normal(size=(100, 90)), rng.permutation(100) // (1 + (ties == "efron"))
    y = jr.survival(time, rng.random(100) < 0.7)
    with pytest.warns(jr.ConvergenceWarning, match="no minimizer"):
        assert jr.fit(X, y, jr.losses.Cox(ties)).status == jr.Status.NO_MINIMIZER
    assert jr.fit(X[:, :30], y, jr.losses.Cox(ties)).converged


@pytest.mark.parametrize("ties", TIES)
def test_held_out_scores(ties):
    def deviance(z, weights):
        value, _, least = likelihood(Y, z, weights, ties)
        return 2 * (value - least)

    arguments, offset = (X, Y, jr.losses.Cox(ties), jr.l1(), [1, 0.05]), X[:, 4] > 3
    options = {"sample_weight": WEIGHTS, "offset": offset}
    cv = jr.cross_validate(*arguments, FOLDS, **options)
    ranked = jr.cross_validate(*arguments, FOLDS, score="concordance", **options)
    for fold, k in np.ndindex(3, 2):
        train, test = WEIGHTS * (fold != FOLDS), WEIGHTS * (fold == FOLDS)
        z = X @ jr.path(*arguments, sample_weight=train, offset=offset).coef[k] + offset
        gain = deviance(z, WEIGHTS) - deviance(z, train)
        assert cv.scores[fold, k] == pytest.approx(gain / test.sum(), rel=1e-7)
        assert ranked.scores[fold, k] == pytest.approx(concordance(Y, z, test), rel=1e-12)
    assert ranked.lam_min == ranked.lams[ranked.mean.argmax()]

    def discordance(y, z, sample_weight):
        return 1 - concordance(y, z, sample_weight)

    close(jr.cross_validate(*arguments, FOLDS, score=discordance, **options).mean, 1 - ranked.mean)


@pytest.mark.parametrize("ties", TIES)
def test_survival_curves(ties):
    fit = jr.fit(X, Y, jr.losses.Cox(ties), 0.02 * jr.l1(), sample_weight=WEIGHTS)
    risks, times, strata = fit.predict(X), np.array([0, 1, 4.5, 1e3]), ["b", "a", "b"]
    wanted = np.zeros((3, 4))
    for (stratum, t), weight, shares, _ in terms(Y, WEIGHTS, ties):
        wanted += (
            np.outer(risks[:3] * (np.array(strata) == stratum), t <= times)
            * weight
            / (shares @ risks)
        )
    curves = jr.survival_curves(fit, X, Y, X[:3], times=times, strata=strata, sample_weight=WEIGHTS)
    close(curves.hazard, wanted, 1e-12)
    close(curves.survival, np.exp(-wanted), 1e-12)
    fit = jr.fit(X, Y, "cox")
    assert jr.survival_curves(fit, X, Y).survival.shape == (90, len(set(Y["time"][Y["event"]])))
    doubled = jr.survival_curves(fit, X, Y, new_offset=np.log(2))
    close(doubled.hazard, 2 * jr.survival_curves(fit, X, Y).hazard)
    for strata, message in ((None, "give strata"), ("c", "lacks: 'c'"), (["a"] * 2, "each of 3")):
        with pytest.raises(ValueError, match=message):
            jr.survival_curves(fit, X, Y, X[:3], strata=strata)


def reloaded(result):
    jr.save(file := io.BytesIO(), result)
    return jr.load(io.BytesIO(file.getvalue()))


def test_curves_need_the_fits_weights_and_offset():
    cv = jr.cross_validate(X, Y, "cox", lams=[0.1], folds=FOLDS, sample_weight=WEIGHTS)
    for fit in (cv.best, cv.path[0], reloaded(cv.best)):
        with pytest.raises(ValueError, match="fitted with weights"):
            jr.survival_curves(fit, X, Y)
    fit = jr.fit(X, Y, "cox", offset=FOLDS, sample_weight=np.full(90, 0.5))
    with pytest.raises(ValueError, match="fitted with an offset"):
        jr.survival_curves(fit, X, Y)
    options = {"offset": FOLDS, "strata": Y["stratum"]}
    with pytest.raises(ValueError, match="new_offset=0"):
        jr.survival_curves(fit, X, Y, X, **options)
    given = jr.survival_curves(fit, X, Y, X, new_offset=FOLDS, **options)
    close(given.hazard, jr.survival_curves(fit, X, Y, offset=FOLDS).hazard)


ENTRY = np.random.default_rng(1).uniform(40, 80, 90).round(1)
CLOCKS = {
    "ages": lambda t: (ENTRY + t / 10) - ENTRY,
    "years": lambda t: (1950 + ENTRY + t / 365) - (1950 + ENTRY),
    "tiny units": lambda t: ((ENTRY + t / 10) - ENTRY) * 1e-20,
    "large units": lambda t: ((ENTRY + t / 10) - ENTRY) * np.pi * 1e7,
    "around zero": lambda t: (ENTRY + t / 10) - 0.3 - ENTRY,
    "float32": lambda t: np.float32(ENTRY + t / 10) - np.float32(ENTRY),
    "seconds": lambda t: 1.7e9 + t,
    "milliseconds": lambda t: 1.7e9 + t / 1e3 + 1e7 * (t > 9),
    "microseconds": lambda t: 1.7e9 + t / 1e6,
    "whole microseconds": lambda t: 1.7e15 + t + 1e14 * (t > 9),
    "powers of ten": lambda t: 10.0 ** (t - 40),
}


@pytest.mark.parametrize("name", CLOCKS)
def test_times_tie_if_only_rounding_parts_them(name):
    y = jr.survival(CLOCKS[name](Y["time"]), Y["event"], CLOCKS[name](Y["start"]), Y["stratum"])
    z = X[:, 0] - X[:, 1]
    close(jr.losses.Cox()(y, z).sum(), likelihood(Y, z, np.ones(90), "efron")[0], 1e-12)
    assert jr.concordance(y, z) == pytest.approx(concordance(Y, z, np.ones(90)), 1e-12)
    fit = jr.fit(X, y, "cox")
    close(fit.coef, jr.fit(X, Y, "cox").coef)
    curves = jr.survival_curves(fit, X, y, times=CLOCKS[name](Y["time"]))
    close(curves.hazard, jr.survival_curves(fit, X, Y, times=Y["time"]).hazard)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_continuous_times_stay_apart(dtype):
    time = np.unique(np.random.default_rng(0).exponential(size=3000).astype(dtype))
    assert len(np.unique(as_table(jr.survival(time, time > 0))[:, 0])) == len(time)


@pytest.mark.parametrize(
    ("dtype", "form"),
    [(float, np.asarray), (np.float32, np.asarray), (float, scipy.sparse.csc_array)],
)
@pytest.mark.parametrize("origin", [-1e4, 1e4])
def test_hazards_stay_in_range_if_a_column_is_far_from_zero(origin, dtype, form):
    near = X.round(2)
    far = form((near + origin * np.eye(5)[0]).astype(dtype))
    wanted = np.exp(
        (near - WEIGHTS @ near / WEIGHTS.sum()) @ jr.fit(near, Y, "cox", sample_weight=WEIGHTS).coef
    )
    cv = jr.cross_validate(far, Y, "cox", lams=[1, 0], folds=FOLDS, sample_weight=WEIGHTS)
    for fit in (jr.fit(far, Y, "cox", sample_weight=WEIGHTS), reloaded(cv).path[1]):
        close(fit.predict(far), wanted, 1e-8 if dtype is float else 2e-3)
        close(fit.predict(far[:1]), fit.predict(far)[:1], 1e-8 if dtype is float else 2e-3)
        with pytest.raises(ValueError, match="linear_predictor gives"):
            fit.predict(near)
    assert jr.inference(far, Y, "cox").intercept == 0


def test_the_response_keeps_its_index():
    table = pd.DataFrame(X, [f"p{k}" for k in range(90)]).assign(time=Y["time"], event=Y["event"])
    y = jr.survival(table.pop("time"), table.pop("event"))
    order = np.argsort(X[:, 0])
    mixed = table.iloc[order]
    fit = jr.fit(mixed, y[order], "cox")
    close(fit.coef, jr.fit(X, jr.survival(Y["time"], Y["event"]), "cox").coef)
    for call in (
        lambda: jr.fit(mixed, y, "cox"),
        lambda: jr.inference(mixed, y, "cox"),
        lambda: fit.score(mixed, y),
        lambda: jr.concordance(y, mixed[0]),
        lambda: jr.survival_curves(fit, mixed, y),
        lambda: jr.survival_curves(fit, table, y, mixed, strata=0 * table[0]),
    ):
        with pytest.raises(ValueError, match="different indexes"):
            call()


@pytest.mark.both_engines
def test_a_sweep_with_any_engine_is_optimal_and_scored():
    """With ``--engine=jax`` this is an install with no core."""
    units, penalty = np.array([1, 1e3, 1, 1e-2, 1]), jr.l1([1, 1, 0, 1, 1])
    options = {"lams": 4, "folds": FOLDS, "lam_ratio": 0.1, "sample_weight": WEIGHTS}
    cv = jr.cross_validate(X * units, Y, "cox", penalty, standardize=True, keep=True, **options)
    spreads = np.sqrt(np.cov(X.T, fweights=WEIGHTS.astype(int), bias=True).diagonal())
    for lam, coef in zip(cv.lams, cv.path.coef * units, strict=True):
        pull = X.T @ likelihood(Y, X @ coef, WEIGHTS, "efron")[1] / WEIGHTS.sum() / spreads
        limits = lam * np.array([1, 1, 0, 1, 1])
        assert np.where(coef, abs(pull + limits * np.sign(coef)), abs(pull) - limits).max() < 1e-8
        assert abs(pull).max() == pytest.approx(lam)
    assert np.count_nonzero(abs(cv.path.coef[0]) > 1e-9) == 1
    train, test = WEIGHTS * (FOLDS != 0), WEIGHTS * (FOLDS == 0)
    fit = jr.fit(X, Y, "cox", cv.lams[2] * penalty, sample_weight=train, standardize=True)
    z = fit.linear_predictor(X)
    (whole, _, least), (part, _, less) = (likelihood(Y, z, v, "efron") for v in (WEIGHTS, train))
    assert cv.scores[0, 2] == pytest.approx(2 * (whole - least - part + less) / test.sum())
    close(cv.held_out[2, FOLDS == 0], z[FOLDS == 0], 1e-6)
    assert jr.concordance(Y, z.round(1), test) == pytest.approx(concordance(Y, z.round(1), test))
    with pytest.warns(jr.ConvergenceWarning, match="no minimizer"):
        assert not jr.fit(np.c_[X[:, 1:], ~Y["event"] & (FOLDS == 0)], Y, "cox").converged


@pytest.mark.slow
def test_penalties_and_solvers_that_the_core_lacks():
    options = {"sample_weight": WEIGHTS, "standardize": True}
    lasso = jr.fit(X, Y, "cox", 0.05 * jr.l1(), sample_weight=WEIGHTS)
    ball = jr.fit(X, Y, "cox", jr.l1_ball(abs(lasso.coef).sum()), sample_weight=WEIGHTS)
    close(ball.coef, lasso.coef, 1e-6)
    assert ball.multiplier == pytest.approx(0.05)
    penalty = 0.05 * jr.l1() + jr.box(-0.1, 1)
    fit = jr.fit(X, Y, "cox", penalty, solver=jr.ProximalGradient(), history=True, **options)
    plain = jr.fit(X, Y, "cox", penalty, **options)
    close(fit.coef, plain.coef, 1e-6)
    assert fit.coef.min() == pytest.approx(-0.1)
    assert fit.history.objective[-1] == pytest.approx(plain.value)


@pytest.mark.slow
def test_fits_and_sweeps_are_traced(x64):
    def size(lam, X):
        fit = jr.fit(X, Y, "cox", lam * jr.l1(), sample_weight=WEIGHTS, standardize=True)
        return (fit.coef**2).sum()

    value, (by_lam, by_X) = jax.jit(jax.value_and_grad(size, (0, 1)))(0.03, X)
    h, move = 1e-4, np.cos(X)
    assert value == pytest.approx(size(0.03, X))
    assert by_lam == pytest.approx((size(0.03 + h, X) - size(0.03 - h, X)) / (2 * h), 1e-4)
    change = size(0.03, X + h * move) - size(0.03, X - h * move)
    assert (by_X * move).sum() == pytest.approx(change / (2 * h), 1e-4)

    def scores(X):
        return jr.cross_validate(X, Y, "cox", lams=[0.01, 0.1], folds=FOLDS).scores

    close(jax.jit(scores)(X), scores(X))


@pytest.mark.parametrize("ties", TIES)
def test_the_twins_of_the_cores_sums(ties):
    table, z = as_table(Y), np.array([X[:, 0].round(), 30 * X[:, 1]])
    twin, weights = jr.losses.Cox(ties)._likelihood(table), WEIGHTS / WEIGHTS[WEIGHTS > 0].mean()
    for each, ranked in zip(z, RiskSets.of(table).concordance(weights, z), strict=True):
        value, _, least = likelihood(Y, each, weights, ties)
        assert twin.value(each, weights) == pytest.approx(value, 1e-12)
        assert twin.deviance(each, weights) == pytest.approx(2 * (value - least), 1e-12)
        assert ranked == pytest.approx(concordance(Y, each, weights), 1e-12)


def test_relaxed_fits_and_held_out_predictors():
    cv = jr.cross_validate(X, Y, "cox", lams=[0.1], folds=FOLDS, relax=[0, 1], keep=True)
    used = cv.path.coef[1, 0] != 0
    assert 0 < used.sum() < 5
    close(cv.path.coef[0, 0, used], jr.fit(X[:, used], Y, "cox").coef)
    fit = jr.fit(X[FOLDS > 0], Y[FOLDS > 0], "cox", 0.1 * jr.l1())
    close(cv.held_out[1, 0, FOLDS == 0], X[FOLDS == 0] @ fit.coef)


def test_results_are_stored_and_resumed(tmp_path):
    frame, loss = pd.DataFrame(X, columns=list("abcde")), jr.losses.Cox("breslow")
    options = {"lams": 8, "folds": StratifiedKFold(3), "checkpoint": tmp_path}
    cv = jr.cross_validate(frame, Y, loss, **options)
    jr.save(file := io.BytesIO(), cv)
    for copy in (
        jr.load(io.BytesIO(file.getvalue())),
        pickle.loads(pickle.dumps(cv)),
        jr.cross_validate(frame, Y, loss, **options),
    ):
        assert copy.best.loss.ties == "breslow"
        np.testing.assert_array_equal(copy.best.predict(frame), cv.best.predict(frame))
    with pytest.raises(ValueError, match="other loss"):
        jr.cross_validate(frame, Y, "cox", **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jr.survival([1, 2], [1, 2]), "event must be 1.*row 1 is 2"),
        (lambda: jr.survival([1, np.nan], [1, 1]), "time must be free of NaN"),
        (lambda: jr.survival([1, 2], [1, 1], [0, 2]), "start must be before time.*row 1"),
        (lambda: jr.survival([1, 2], [1, 1], strata=["a"]), r"strata must have shape \(2,\)"),
        (lambda: jr.survival([1, 2], [1, 1], strata=["a", None]), "strata must be free of missing"),
        (lambda: jr.concordance(jr.survival([0.1 + 0.2], [1], [0.3]), [0]), "more than rounding"),
        (lambda: jr.losses.Cox("exact"), "ties must be"),
        (lambda: jr.fit(X, Y), "needs loss='cox'"),
        (lambda: jr.fit(X, X[:, :2], "cox"), "needs a y from jr.survival"),
        (lambda: jr.fit(X, Y[1:], "cox"), "y has 89 rows"),
        (lambda: jr.fit(X, Y, "cox", sample_weight=~Y["event"]), "no event"),
        (lambda: jr.cross_validate(X, Y, "cox", folds=Y["event"]), "no event in the training rows"),
        (lambda: jr.cross_validate(X, Y, "cox", score="r2"), "concordance"),
        (lambda: jr.cross_validate(X, Y, "cox", folds=90, score="concordance"), "fewer folds"),
        (lambda: jr.fit(X, Y, "cox", jr.l2(), kernel="rbf"), "with a kernel, loss must be"),
        (lambda: jr.loo(X, Y, "cox"), "use cross_validate"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "sets",
    [([0], [2], [0], [0]), ([0], [1], [1], [0]), ([-1], [0], [0], [0]), ([0], [0], [1], [3])],
)
def test_the_core_checks_its_risk_sets(sets):
    with pytest.raises(ValueError, match="wrong shape or values"):
        core().Cox(*map(np.array, sets), True)
