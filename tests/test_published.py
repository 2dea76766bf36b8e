"""Certified and published results, and glmnet's."""

import numpy as np
import pytest
from support import close, expected, frame, needs_reference

import jaxreg as jr

pytestmark = needs_reference
NIST = ["norris", "pontius", "noint1", "noint2", "filip", "longley"]
GLMNET = [
    "gaussian_lasso",
    "gaussian_enet",
    "gaussian_enet_unstandardized",
    "gaussian_weighted_lasso",
    "binomial_lasso",
    "binomial_enet_unstandardized",
    "multinomial_lasso",
    "poisson_offset_lasso",
]


@pytest.mark.parametrize("name", NIST + [f"wampler{k}" for k in range(1, 6)])
def test_nist_within_a_digit_of_centred_scaled_qr(name):
    case = expected("nist/expected.json")["sets"][name]
    table = frame(f"nist/{case['file']}").astype(float)
    y, X = table.pop("y"), table.to_numpy()
    X = X if name == "longley" else X ** np.arange(1, case["polynomial_degree"] + 1)
    fit = jr.ridge(X, y, 0, case["intercept"])
    found = np.r_[fit.intercept, fit.coef] if case["intercept"] else fit.coef
    error = np.abs(found / case["certified"]["coef"] - 1).max()
    assert error <= 10 ** (1 - case["measured_lre"]["centred_scaled_qr"])


def test_the_prostate_table():
    known, table = expected("prostate/expected.json"), frame("prostate/prostate.csv")
    Z = table[known["features"]].apply(lambda column: (column - column.mean()) / column.std())
    Z, y = Z[table.train == 1], table.lpsa[table.train == 1]
    fits = {
        "least_squares": jr.ridge(Z, y, 0),
        "ridge": jr.ridge(Z, y - y.mean(), 0.36084226, fit_intercept=False),
        "lasso": jr.fit(Z, y, penalty=0.20904535 * jr.l1(), standardize=True),
    }
    for column, fit in fits.items():
        np.testing.assert_allclose(fit.coef, known["published"][column]["coef"], atol=5e-4)
        intercept = y.mean() if column == "ridge" else fit.intercept
        assert round(intercept, 3) == known["published"][column]["intercept"]


def test_the_diabetes_entry_order():
    known, X = (
        expected("diabetes/expected.json")["published"],
        frame("diabetes/diabetes_standardized.csv"),
    )
    y = X.pop("y")
    path = jr.path(X, y, lams=1000)
    assert (np.argsort((path.coef != 0).argmax(axis=0)) + 1).tolist() == known["entry_order"]
    ball = jr.fit(X, y, penalty=jr.l1_ball(1000))
    assert (np.flatnonzero(ball.coef) + 1).tolist() == known["support_at_t_1000"]
    assert ball.multiplier == pytest.approx(0.58592381)


@pytest.mark.parametrize("name", GLMNET)
def test_glmnet_paths_and_cross_validation(name):
    case = expected(f"glmnet/{name}.json")
    table, glmnet, plain = frame(f"glmnet/{case['data']}"), case["glmnet"], case["plain"]
    X, y = table[case["features"]], table[case["response"]]
    options = {
        "loss": {"gaussian": "squared", "binomial": "logistic"}.get(case["family"], case["family"]),
        "penalty": jr.elastic_net(plain["r"], plain["penalty_factor"]),
        "sample_weight": table[case["weights"]] if case["weights"] else None,
        "offset": np.log(table.holders) if case["offset"] else None,
        "standardize": case["standardize"],
    }
    cv = jr.cross_validate(X, y, lams=plain["lam"], folds=case["foldid"], **options)
    coef = np.moveaxis(cv.path.coef, 1, -1) * plain["x_scale"]
    # glmnet itself is good to 4 to 7 digits; its solutions after Newton refinement are exact.
    for source, tol in ((glmnet, 1e-4), (plain["refined"], 1e-6)):
        close(coef, np.multiply(source["coef"], plain["x_scale"]), tol)
        close(cv.path.intercept, source["intercept"], tol)
    np.testing.assert_allclose(cv.path.value, plain["refined"]["objective"], rtol=1e-10)
    np.testing.assert_allclose(cv.mean, plain["refined"]["cv_mean"], rtol=1e-7)
    np.testing.assert_allclose(cv.se, plain["refined"]["cv_se"], rtol=1e-6)
    np.testing.assert_allclose(cv.mean, glmnet["cvm"], rtol=1e-3)  # it rescales y, and clips p
    assert (cv.lam_min, cv.lam_1se) == (
        plain["lam"][glmnet["index_min"]],
        plain["lam"][glmnet["index_1se"]],
    )
    ratio = plain["lam"][-1] / plain["lam"][0]
    np.testing.assert_allclose(
        jr.path(X, y, lams=len(cv.lams), lam_ratio=ratio, **options).lams, plain["lam"], rtol=1e-7
    )
