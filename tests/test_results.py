"""What a fit or a path tells its reader: tables, summaries, scores, and the fit at a given λ."""

import xml.etree.ElementTree

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.linear_model import PoissonRegressor
from support import N, P, close, log_cosh, problem

import jaxreg as jr

X, Y = problem()
NAMES = ["<b>&", "$a$", 3, ("t", 1), "line\nbreak", "long " * 20 + "end"]
FRAME = pd.DataFrame(X, columns=pd.Index(NAMES, dtype=object))
TARGETS = pd.DataFrame({"v": Y, "<u>": X[:, 4] - Y**2 / 9})
LABELS = np.array(["no", "yes"])[problem("logistic")[1].astype(int)]
KINDS = np.array(["x", "y", "z"])[problem("multinomial")[1]]
COUNTS, WEIGHTS, LASSO = problem("poisson")[1], np.arange(N) % 3, 0.02 * jr.l1()
GRID = {"penalty": jr.elastic_net, "grid": {"l1_ratio": [1, 0.5]}, "lams": 4}


def test_a_fit_has_a_row_for_each_coefficient():
    fit = jr.fit(FRAME, Y, penalty=LASSO)
    assert fit.to_frame().to_dict() == {"coef": dict(zip(NAMES, fit.coef, strict=True))}
    assert fit.to_frame(intercept=True)["coef"].tolist() == [fit.intercept, *fit.coef]
    assert jr.fit(X, Y).to_frame().index.tolist() == [f"x{j}" for j in range(P)]
    assert jr.fit(X, Y, penalty=jr.l2(), kernel="rbf").to_frame().index.tolist() == [*range(N)]
    kinds = jr.fit(pd.DataFrame({"a": X[:, 0], "k": KINDS}), Y, formula="a + k")
    assert kinds.to_frame()["term"].to_dict() == {"a": "a", "k[y]": "k", "k[z]": "k"}


def test_classes_and_targets_come_after_the_features():
    fit = jr.fit(X, KINDS, "multinomial", LASSO)
    table = fit.to_frame(intercept=True)["coef"]
    assert table.index.names == ["feature", "class"]
    assert (table["x1", "y"], table["intercept", "z"]) == (fit.coef[1, 1], fit.intercept[2])
    close(table.unstack(), np.vstack([fit.intercept, fit.coef]), 0)


def test_the_axes_of_a_path_come_first():
    path = jr.path(X, TARGETS, **GRID, resamples=jr.Bootstrap(3))
    table = path.to_frame(intercept=True)
    assert table.index.names == ["l1_ratio", "lam", "feature", "target"]
    cell = table.loc[0.5, path.lams[1, 2], "x4", "<u>"]
    assert cell.tolist() == [path.coef[1, 2, 4, 1], path.selection_frequency[1, 2, 4, 1]]
    assert table.loc[(1, path.lams[0, 3], "intercept", "v"), "coef"] == path.intercept[0, 3, 0]
    refits = path.resamples.to_frame()["coef"]
    assert refits[2, 0.5, path.lams[1, 3], "x0", "v"] == path.resamples.coef[2, 1, 3, 0, 0]


def test_at_gives_the_solved_fit_or_says_that_it_interpolated():
    path = jr.path(X, Y, lams=[0.011, 0.5, 0.01])
    assert repr(path.at(0.5)) == repr(path[1])
    between = path.at(0.0104)  # the lasso's path is a line until its support changes
    close(between.predict(X), jr.fit(X, Y, penalty=0.0104 * jr.l1()).predict(X))
    assert (between.converged, between.status) == (False, jr.Status.INTERPOLATED)
    assert "interpolated" in repr(between)
    for lam in 0.6, 0.001:
        with pytest.raises(ValueError, match="within the path's range, 0.01 to 0.5"):
            path.at(lam)
    with pytest.raises(ValueError, match="one λ"):
        path.at([0.1, 0.2])
    rounded = jr.path(np.float32(X), np.float32(Y), lams=[0.3, 0.1]).at(0.1)
    assert (rounded.converged, rounded.coef.dtype) == (True, np.float32)


def test_at_takes_the_other_axes_by_name_and_a_point_for_each_target():
    cv = jr.cross_validate(X, TARGETS, **GRID, folds=3)
    path = cv.path
    close(path.at(cv.lam_min, **cv.best_params).coef, cv.best.coef, 0)
    mixed = path.at([path.lams[1, 1], path.lams[1, 1:3].mean()], l1_ratio=0.5)
    close(mixed.coef, np.c_[path.coef[1, 1, :, 0], path.coef[1, 1:3, :, 1].mean(axis=0)], 1e-14)
    assert mixed.converged.tolist() == [True, False]
    for point, message in [
        ({}, "give l1_ratio="),
        ({"l1_ratio": 2}, "one of 1, 0.5"),
        ({"a": 1}, "no axis 'a'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            path.at(0.1, **point)


def test_scores_of_regression():
    fit, weights = jr.fit(X, TARGETS, penalty=LASSO), {"sample_weight": WEIGHTS}
    each = {"multioutput": "raw_values", **weights}
    wanted = metrics.r2_score(TARGETS, fit.predict(X), **each)
    close(fit.score(X, TARGETS[["<u>", "v"]], **weights), wanted)
    close(fit.score(X, TARGETS, "deviance_explained", **weights), wanted)
    close(
        fit.score(X, TARGETS, "deviance", **weights),
        metrics.mean_squared_error(TARGETS, fit.predict(X), **each),
    )
    path = jr.path(X, Y, **GRID)
    close(path.score(X, Y)[1, 2], metrics.r2_score(Y, path[1, 2].predict(X)))
    close(path[1, 2].score(jnp.asarray(X), Y), path.score(X, Y)[1, 2], 1e-5)
    own = fit._replace(loss=jr.losses._as_loss(log_cosh))
    close(own.score(X, TARGETS, **weights), wanted, 1e-6)
    with pytest.raises(ValueError, match="y has shape"):
        fit.score(X, Y)


def test_the_deviance_explained_is_against_an_intercept_and_the_offset():
    fit = jr.fit(X, COUNTS, "poisson", 0.1 * jr.l2())
    close(
        fit.score(X, COUNTS), PoissonRegressor(alpha=0.1, tol=1e-10).fit(X, COUNTS).score(X, COUNTS)
    )
    years = 1 + WEIGHTS
    means = fit.predict(X) * years, years * COUNTS.sum() / years.sum()
    own, null = (metrics.mean_poisson_deviance(COUNTS, mean) for mean in means)
    close(fit.score(X, COUNTS, offset=np.log(years)), 1 - own / null)
    median = jr.fit(X, Y, jr.losses.Quantile(0.8), LASSO)
    close(median.score(X, Y), metrics.d2_pinball_score(Y, median.predict(X), alpha=0.8), 1e-6)


@pytest.mark.parametrize(("loss", "y"), [("logistic", LABELS), ("multinomial", KINDS)])
def test_scores_of_classifiers_use_the_classes_that_were_fitted(loss, y):
    fit = jr.fit(X, y, loss, LASSO)
    for rows in slice(None), y == fit.classes[-1]:
        close(fit.score(X[rows], y[rows]), np.mean(fit.predict(X[rows]) == y[rows]))
        loss = metrics.log_loss(y[rows], fit.predict_proba(X[rows]), labels=fit.classes)
        close(fit.score(X[rows], y[rows], "deviance"), 2 * loss)
    auc = metrics.roc_auc_score(y[:, None] == fit.classes, fit.predict_proba(X))
    close(fit.score(X, y, "auc"), auc)
    with pytest.raises(ValueError, match="labels that the model lacks: 'other'"):
        fit.score(X[:1], ["other"])


@pytest.mark.native_only
def test_a_cox_model_is_scored_by_its_concordance():
    y = jr.survival(np.exp(-Y), WEIGHTS > 0)
    fit = jr.fit(X, y, "cox", LASSO)
    z = fit.linear_predictor(X)
    close(fit.score(X, y), jr.concordance(y, z))
    at_risk = Y[:, None] >= Y  # no times are tied, so the saturated likelihood is 1
    log_likelihood = (WEIGHTS > 0) @ (z - np.log(at_risk @ np.exp(z)))
    close(fit.score(X, y, "deviance"), -2 * log_likelihood / N)


@pytest.mark.parametrize(
    "make",
    [
        lambda: jr.fit(FRAME, TARGETS, penalty=LASSO),
        lambda: jr.path(FRAME, Y, lams=20),
        lambda: jr.cross_validate(FRAME, TARGETS, **GRID, folds=3),
    ],
)
def test_a_summary_is_well_formed_html_with_the_words_of_the_terminal(make):
    result = make()
    page = xml.etree.ElementTree.fromstring(result._repr_html_().replace("<br>", "\n"))
    assert {each.tag for each in page.iter()} <= {"div", "b", "table", "tr", "th", "td"}
    assert len(page.findall(".//b")) == 1
    words = {word for word in repr(result).split() if "…" not in word and "\\" not in word}
    assert words <= set(" ".join(page.itertext()).split())


def test_a_summary_names_its_rows_and_columns():
    fit = jr.fit(FRAME, TARGETS, penalty=LASSO)
    lines = [line.split() for line in repr(fit).splitlines()]
    assert ["v", "<u>"] in lines
    assert ["line\\nbreak", *(f"{v:.6g}" for v in fit.coef[4])] in lines
    assert max(map(len, repr(fit).splitlines())) < 100
