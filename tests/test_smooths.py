"""Smooth terms, their penalty, and their strengths by REML."""

import io
import json
import pickle

import cvxpy as cp
import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.integrate
import scipy.interpolate
import scipy.optimize
import scipy.special
import scipy.stats
from additive import CASES, SHOWN, STORED, draw
from matplotlib.figure import Figure
from support import close, compilations

import jaxreg as jr

MGCV = json.loads(STORED.read_text())
TABLE, TRUTH = draw("gaussian")
Y = TABLE["y"]


def reml(table=TABLE, y=Y, loss="squared", formula="s(a) + s(b)", **options):
    options = {"penalty": jr.smooth, "score": "reml"} | options
    return jr.tune(table, y, loss, formula=formula, **options)


def smoothed(formula, penalty=None, table=TABLE):
    return jr.fit(table, Y, penalty=penalty or jr.smooth(1e-5), formula=formula)


@pytest.mark.parametrize("name", CASES)
def test_reml_agrees_with_mgcv(name):
    loss, formula, _, _ = CASES[name]
    table, truth = draw(name)
    y = jr.survival(table["y"], table["event"]) if loss == "cox" else table["y"]
    options = {"weighted": {"sample_weight": table["w"]}, "poisson": {"offset": np.log(table["w"])}}
    with compilations() as seen:
        tuning = reml(table, y, loss, formula, **options.get(name, {}))
    assert tuning.converged
    assert not seen
    assert (np.diff(tuning.history) < 1e-5).all()
    # mgcv takes the dispersion and θ from the marginal likelihood too. It stops sooner elsewhere.
    slack = 20 if name in ("gamma", "negative_binomial") else 1
    wanted = MGCV[name]
    z = tuning.best.linear_predictor(table, 0)
    assert z[:SHOWN] == pytest.approx(wanted["z"], abs=5e-4 * slack)
    assert sum(tuning.edf.values()) + (loss != "cox") == pytest.approx(
        wanted["edf"], abs=5e-3 * slack
    )
    assert np.std(z - truth) == pytest.approx(wanted["error"], rel=0.01)
    assert tuning.inference.dispersion == pytest.approx(wanted["dispersion"], rel=1e-3)
    link = {"squared": np.asarray, "logistic": scipy.special.logit}.get(loss, np.log)
    lower, upper = map(link, tuning.inference.interval(table[:SHOWN], offset=0))
    reach = scipy.stats.t.ppf(0.975, tuning.inference.df)
    assert (upper - lower) / (2 * reach) == pytest.approx(wanted["se"], rel=1e-3 * slack)


def test_a_knot_at_every_value_gives_the_smoothing_spline():
    x = np.sort(np.random.default_rng(0).uniform(3, 11, 40))
    y = np.sin(x) + np.random.default_rng(1).normal(0, 0.2, 40)
    fit = jr.fit(pd.DataFrame({"x": x}), y, penalty=jr.smooth(2e-5), formula="s(x, k=40)")
    spline = scipy.interpolate.make_smoothing_spline(x, y, lam=2e-5 * 40 * np.ptp(x) ** 3)
    grid = np.linspace(x[0], x[-1], 100)
    close(fit.predict(pd.DataFrame({"x": grid})), spline(grid), 1e-8)
    for end, beyond in ((x[0], -5.0), (x[-1], 20.0)):
        line = spline(end) + spline(end, 1) * (beyond - end)
        close(fit.predict(pd.DataFrame({"x": [beyond]})), [line], 1e-7)


def test_a_cyclic_smooth_repeats_and_pays_for_its_curvature():
    fit = smoothed("s(a, cyclic=True, lower_bound=-0.5, upper_bound=1)", jr.smooth(1e-4))
    share = np.linspace(0, 1, 20_001)
    curve = fit.predict(pd.DataFrame({"a": 1.5 * share - 0.5}))
    close(fit.predict(pd.DataFrame({"a": 1.5 * share + 2.5})), curve, 1e-10)
    around = np.r_[curve[-2], curve[:-1], curve[0]]
    roughness = np.mean((np.diff(around, 2) * 20_000**2) ** 2)
    penalty = fit.value - np.mean((Y - fit.predict(TABLE)) ** 2) / 2
    assert penalty == pytest.approx(1e-4 * roughness / 2, rel=1e-4)


def test_effects_are_centred_and_add_up():
    table = TABLE.set_axis(range(5, 405))
    fit = jr.fit(table, table["y"], penalty=jr.smooth(1e-5), formula="s(c) + te(a, b) + g")
    effects = fit.effects(table)
    assert effects.columns.tolist() == ["s(c)", "te(a, b)", "g"]
    assert effects.index.equals(table.index)
    close(effects.sum(axis=1) + fit.intercept, fit.predict(table), 1e-12)
    assert effects[["s(c)", "te(a, b)"]].mean().abs().max() < 1e-12
    classes = jr.fit(table, table["g"], "multinomial", jr.smooth(), formula="s(a) + b")
    both = classes.effects(table)
    close(both["s(a)"] + both["b"] + classes.intercept, classes.linear_predictor(table), 1e-12)


def test_a_strong_penalty_leaves_a_line_and_units_do_not_matter():
    close(
        smoothed("s(a) + b", jr.smooth(1e12)).predict(TABLE),
        smoothed("a + b", 0 * jr.l2()).predict(TABLE),
        1e-8,
    )
    moved = TABLE.assign(a=1e9 * TABLE["a"] + 3e9, b=1e-12 * TABLE["b"])
    close(reml(moved, 1e6 * Y).best.predict(moved), 1e6 * reml().best.predict(TABLE), 1e-6)


def test_weights_go_by_position_or_by_name():
    formula = "te(b, c) + s(a, by=g) + g"
    wanted = smoothed(formula, jr.smooth([[1e-3, 1], [1e-5, 1e-5, 1e-5]])).coef
    for weights in (
        [1e-3, 1, 1e-5, 1e-5, 1e-5],
        {"s(a, by=g)": 1e-5, "te(b, c)": [1e-3, 1]},
        pd.Series({"s(a, by=g)": 1e-5, "te(b, c)": np.array([1e-3, 1])}),
    ):
        close(smoothed(formula, jr.smooth(weights)).coef, wanted, 1e-10)
    wanted = smoothed("s(a) + s(b)", jr.smooth([1, 1e-4])).coef
    close(smoothed("s(a) + s(b)", jr.smooth({"b": 1e-4})).coef, wanted, 1e-10)
    parts = jr.on(jr.smooth(), columns=["a"]) + 1e-4 * jr.on(jr.smooth(), columns=["s(b)"])
    close(smoothed("s(a) + s(b)", parts).coef, wanted, 1e-10)


@pytest.mark.parametrize(
    "formula",
    [
        "a + s(a)",
        "s(a) + s(b) + te(a, b)",
        "s(a) + s(a, by=g)",
        "s(a, by=g)",
        "s(a, by=w) + w",
        "s(a) * g",
        "s(a) + s(a, by=I(1 * I(b > 4)))",
        "0 + s(a) + s(b)",
        "s(np.log(b), by=C(event))",
    ],
)
def test_terms_that_overlap_are_identified_and_lose_nothing(formula):
    tuning = reml(formula=formula)
    assert tuning.converged
    assert np.isfinite(tuning.inference.se).all()
    design = tuning.best.design_matrix(TABLE)
    if "s(a" in formula and "w" not in formula:
        lines = np.c_[np.ones(400), TABLE["a"]]
        span = np.c_[design, np.ones(400)]
        close(span @ np.linalg.lstsq(span, lines)[0], lines, 1e-8)
    again = jr.fit(TABLE, Y, penalty=jr.smooth(tuning.params), formula=formula)
    close(again.predict(TABLE), tuning.best.predict(TABLE), 1e-8)


def test_a_smooth_can_be_monotone_beside_a_lasso():
    penalty = jr.smooth(1e-7) + jr.on(jr.monotone(), columns=["a"])
    fit = smoothed("s(a) + s(b) + c + w", penalty + jr.on(jr.l1(), columns=["c", "w"]))
    assert fit.converged
    assert (fit.coef[-2:] == 0).all()
    grid = TABLE.loc[[0] * 3000].assign(a=np.linspace(-0.2, 1.2, 3000))
    assert np.diff(fit.predict(grid)).min() > -1e-10
    free = smoothed("s(a) + s(b)", jr.smooth(1e-7))
    assert np.diff(free.predict(grid)).min() < -1e-4

    # The best curve that rises on the grid is hardly better.
    w = cp.Variable(18)
    parts = sum(
        own.parts_among(free._encoding.columns) for own in free._encoding.columns.smooths.values()
    )
    objective = cp.sum_squares(Y.to_numpy() - cp.Variable() - free.design_matrix(TABLE) @ w) / 800
    objective += 1e-7 * parts[0] @ w**2 / 2
    best = cp.Problem(
        cp.Minimize(objective), [np.diff(free.design_matrix(grid[::10]), axis=0) @ w >= 0]
    )
    assert best.solve("CLARABEL") - 1e-6 < fit.value < best.value * 1.002


def laplace(X, y, loss, penalty, ridge):
    """Minus the log marginal likelihood, with the Hessian by autodiff."""
    fit = jr.fit(X, y, loss, penalty, fit_intercept=False)
    rows = len(X)
    labels = np.eye(3)[y]

    def total(coef):
        return -(labels * jax.nn.log_softmax(X @ coef.reshape(fit.coef.shape))).sum()

    with jax.enable_x64(True):
        hessian = np.asarray(jax.jit(jax.hessian(total))(fit.coef.ravel()))
    ridge = rows * np.repeat(ridge, 3)
    return (
        rows * fit.value
        + (np.linalg.slogdet(hessian + np.diag(ridge))[1] - np.log(ridge).sum()) / 2
    )


def test_reml_is_the_minimum_of_the_laplace_criterion_for_many_classes():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 4))
    y = np.argmax(X @ rng.normal(size=(4, 3)) + rng.gumbel(size=(60, 3)), axis=1)
    options = {"start": 1.0, "score": "reml", "fit_intercept": False, "tol": 1e-7}
    tuning = jr.tune(X, y, "multinomial", penalty=lambda lam: lam * jr.l2(), **options)
    below, above = (
        laplace(X, y, "multinomial", lam * jr.l2(), np.full(4, lam))
        for lam in tuning.params * np.exp([-1e-3, 1e-3])
    )
    assert abs(above - below) / 2e-3 < 1e-4


def test_a_ridge_on_levels_is_a_random_effect():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"school": np.repeat([f"s{k}" for k in range(80)], 5)})
    y = np.repeat(rng.normal(0, 2, 80), 5) + rng.normal(size=400)
    tuning = jr.tune(table, y, penalty=lambda lam: lam * jr.l2(), start=1.0, score="reml", tol=1e-8)
    within = y.reshape(80, 5).var(axis=1, ddof=1).mean()  # in a balanced design, REML is ANOVA
    between = y.reshape(80, 5).mean(axis=1).var(ddof=1) - within / 5
    assert 400 * tuning.params == pytest.approx(within / between, rel=1e-6)
    assert tuning.inference.dispersion == pytest.approx(within, rel=1e-6)


def test_whole_weights_are_repeats_and_a_weight_of_zero_is_no_row():
    weights = np.random.default_rng(0).integers(0, 4, 400)
    spoilt = TABLE.assign(a=TABLE["a"].where(weights > 0, 1e6))
    repeated = TABLE.loc[TABLE.index.repeat(weights)]
    first, second = reml(spoilt, sample_weight=weights), reml(repeated, repeated["y"])
    close(first.best.predict(TABLE), second.best.predict(TABLE), 1e-5)
    close(first.inference.interval(TABLE), second.inference.interval(TABLE), 1e-5)


def test_trials_equal_their_rows_and_an_own_loss_equals_its_twin():
    table = pd.DataFrame({"x": np.linspace(0, 1, 30)})
    wins = np.random.default_rng(0).binomial(6, scipy.special.expit(2 * np.sin(6 * table["x"])))
    rows = table.loc[table.index.repeat(6)].reset_index()
    labels = np.ravel(np.arange(6) < wins[:, None]) * 1.0
    wanted = reml(rows, labels, "logistic", "s(x)").params["s(x)"]
    counts = reml(table, np.c_[wins, 6 - wins], "binomial", "s(x)")
    assert counts.params["s(x)"] == pytest.approx(wanted, rel=1e-3)
    own = reml(rows, labels, lambda y, z: jax.nn.softplus(z) - y * z, "s(x)", dispersion=1)
    assert own.params["s(x)"] == pytest.approx(wanted, rel=1e-3)


@pytest.mark.parametrize("y", [np.ones(400), 3 * TABLE["a"] + 1], ids=["constant", "line"])
def test_an_exact_fit_ends_as_a_line(y):
    tuning = reml(y=y)
    close(tuning.best.predict(TABLE), y, 1e-9)
    assert tuning.converged


@pytest.mark.parametrize("start", [1e-14, 1e10])
def test_a_start_on_a_plateau_is_left(start):
    tuning = reml(start=[start, start])
    assert isinstance(tuning.params, list)
    close(tuning.best.predict(TABLE), reml().best.predict(TABLE), 1e-5)


def test_reml_settles_where_its_expansion_misleads():
    """With few rows of a skewed variable, the expansion's least point is far from the true one."""
    for seed in range(12):
        rng = np.random.default_rng(seed)
        table = pd.DataFrame({"a": rng.standard_cauchy(60), "b": rng.lognormal(0, 2, 60)})
        y = rng.gamma(0.5, np.exp(2 * np.sin(8 * table["a"].rank(pct=True))))
        assert reml(table, y, "gamma").converged


def test_bounds_hold_and_standardizing_is_counted():
    bounded = reml(bounds=(1e-2, 1.0))
    assert bounded.converged
    assert bounded.params["s(a)"] == pytest.approx(1e-2)
    tuning = reml(standardize=True)
    assert tuning.converged
    again = jr.fit(
        TABLE, Y, penalty=jr.smooth(tuning.params), formula="s(a) + s(b)", standardize=True
    )
    close(tuning.best.coef, again.coef, 1e-8)


def test_the_model_is_stored_as_data():
    tuning = reml(pl.from_pandas(TABLE), Y.to_numpy(), formula="s(a, by=g) + s(b) + te(b, c)")
    jr.save(file := io.BytesIO(), tuning)
    for copy in (jr.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(tuning))):
        assert np.array_equal(copy.inference.interval(TABLE), tuning.inference.interval(TABLE))
        assert copy.edf == tuning.edf
        assert copy.best._encoding == tuning.best._encoding
        close(smoothed(copy.best.formula, jr.smooth(copy.params)).coef, tuning.best.coef, 1e-7)
    assert "te(b, c)[" not in repr(tuning.inference)


def test_a_stored_model_always_loads():
    """Never write this file again: it stands for the ones that users hold."""
    formula = "s(a, by=g) + s(b) + te(b, c, cyclic=[False, True])"
    loaded = jr.load(STORED.parent / "stored/version-3-smooths.npz")
    fresh = reml(formula=formula).inference
    close(loaded.inference.interval(TABLE), fresh.interval(TABLE), 1e-4)
    close(list(loaded.edf.values()), list(fresh.edf.values()), 1e-3)


def test_a_sweep_and_a_callers_own_s():
    cv = jr.cross_validate(TABLE, Y, penalty=jr.smooth(), formula="s(a) + s(b)", lams=20)
    assert np.std(cv.predict(TABLE) - TRUTH) < 1.3 * MGCV["gaussian"]["error"]

    def s(x):
        return x**2

    close(jr.fit(TABLE, Y, formula="s(a)").design_matrix(TABLE).ravel(), s(TABLE["a"]), 1e-15)


@pytest.mark.slow
def test_held_out_tuning_needs_no_start_and_tells_data_sets_apart():
    for table in (TABLE, TABLE.assign(b=np.exp(TABLE["b"] / 3))):
        tuning = reml(table, score="deviance")
        at_best = jr.cross_validate(
            table, Y, penalty=jr.smooth(tuning.params), lams=[1], folds=5, formula="s(a) + s(b)"
        )
        assert tuning.mean == pytest.approx(at_best.mean[0], rel=1e-7)
        assert tuning.mean < tuning.history[0]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("s(event)", "has only 2. Use it with no smooth"),
        ("s(np.floor(5 * a))", "k=10 needs as many distinct values.* Give k=5 or less"),
        ("s(a, k=2)", "k must be"),
        ("s(a, k=4.5)", "k must be"),
        ("s(a, k=10**6)", "at most 2,000"),
        ("s(g)", "must hold numbers"),
        ("s(a, b)", "write te"),
        ("s(a, 5)", "options by name"),
        ("te(a)", "write s"),
        ("te(a, b, k=[4, 4, 4])", "one for each variable"),
        ("s(a, df=4)", "but no df"),
        ("s(a, cyclic='yes')", "True or False"),
        ("s(a, lower_bound=0)", "need cyclic=True"),
        ("s(a, cyclic=True, lower_bound=2)", "must be below"),
        ("s(a, by=I(b > 4))", r"by=C\(I\(b > 4\)\) for a curve for each"),
        ("s(a, by=h)", "no such column"),
        ("s(np.log(a - 0.5))", "NaN or infinite"),
        ("s(a.rank())", "Make anything else a column"),
        ("I(2 * s(a))", "whole factor"),
        ("a + b", "needs a smooth term"),
    ],
)
def test_a_bad_smooth_is_refused(formula, message):
    with pytest.raises((ValueError, TypeError), match=message):
        smoothed(formula)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: smoothed("s(a) + b", jr.smooth([1, 2])), "2 entries"),
        (lambda: smoothed("s(a) + b", jr.smooth({"b": 2})), "must name smooth terms"),
        (lambda: smoothed("te(a, b)", jr.smooth([[1, 2, 3]])), "one strength, or 2"),
        (lambda: jr.smooth([-1.0]), "weights"),
        (lambda: jr.smooth()(np.ones(3)), "terms of a formula"),
        (lambda: smoothed("s(a) + b", jr.smooth() + jr.monotone()), "choose them with jr.on"),
        (lambda: smoothed("te(a, b)", jr.on(jr.monotone(), columns=["te(a, b)"])), "its shape"),
        (lambda: smoothed("s(a, cyclic=True)", jr.monotone()), "cyclic"),
        (lambda: smoothed("s(a)").predict(TABLE.assign(a=np.nan)), "'a'"),
        (lambda: reml(formula="a"), "needs a start"),
        (lambda: reml(score="gcv"), "'deviance' or 'reml'"),
        (lambda: reml(folds=3), "leave out folds"),
        (lambda: reml(loss="huber"), "no likelihood"),
        (lambda: reml(loss="quantile"), "kink"),
        (lambda: reml(y=np.c_[Y, Y]), "one target"),
        (lambda: reml(y=np.exp(Y), loss="poisson"), "dispersion='pearson'"),
        (lambda: reml(y=TABLE["a"] > 0.5, loss="logistic"), "separation"),
        (lambda: reml(penalty=lambda w: jr.smooth(w) + jr.l1()), "but not l1"),
        (lambda: reml(penalty=lambda a: jr.smooth(a**2), start=1.0), "only multiplies"),
        (lambda: reml(TABLE.assign(d=2 * TABLE["b"]), formula="s(a) + b + d"), "collinear"),
    ],
)
def test_what_has_no_meaning_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_each_term_is_drawn_with_its_band():
    table = TABLE.assign(g=TABLE["g"].map({"x": "_x", "y": r"$\y$", "z": "z"}))
    tuning = reml(table, formula="s(c) + s(a, by=g) + g + te(b, w)")
    figure = Figure()
    curve, curves, levels, surface = jr.plot.effects(tuning, table, figure.subplots(2, 2))
    figure.savefig(io.BytesIO())
    order = np.argsort(table["c"])
    effect = tuning.best.effects(table)["s(c)"].to_numpy()[order]
    close(curve.lines[0].get_xydata(), np.c_[table["c"][order], effect], 1e-12)
    design = tuning.best.design_matrix(table)[order, :9]
    se = np.sqrt(np.sum(design @ tuning.inference.covariance[1:10, 1:10] * design, axis=1))
    band = curve.collections[0].get_paths()[0].vertices[:, 1]
    assert band.max() == pytest.approx(
        np.max(effect + scipy.stats.t.ppf(0.975, tuning.inference.df) * se)
    )
    assert [text.get_text() for text in curves.get_legend().get_texts()] == [r"$\y$", "_x", "z"]
    assert len(levels.get_xticklabels()) == 3
    assert (surface.get_xlabel(), surface.get_ylabel()) == ("b", "w")
    (bare,) = jr.plot.effects(tuning.best, table, Figure().subplots(), terms=["s(c)"])
    assert not bare.collections


def test_each_class_is_drawn_against_the_first():
    result = jr.inference(TABLE, TABLE["g"], "multinomial", penalty=jr.smooth(1e-4), formula="s(a)")
    effects = result.fit.effects(TABLE)["s(a)"].iloc[np.argsort(TABLE["a"])]
    for label in "xyz":
        (ax,) = jr.plot.effects(result, TABLE, Figure().subplots(), target=label)
        assert ax.lines[0].get_ydata() == pytest.approx(effects[label] - effects["x"], abs=1e-12)
