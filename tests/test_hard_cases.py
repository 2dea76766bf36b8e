"""Small inputs of the kinds that break other libraries, against 60-digit answers."""

import json
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import jaxreg as jr

FILES = sorted((Path(__file__).parent / "hard_cases").glob("*.json"))
CASES = {file.stem: json.loads(file.read_text()) for file in FILES}
PRODUCTS = pytest.param("products", marks=pytest.mark.slow)
LOSSES = {
    "squared": lambda y, z: (y - z) ** 2 / 2,
    "logistic": lambda y, z: np.logaddexp(0, z) - y * z,
    "hinge": lambda y, z: np.maximum(0, 1 - (2 * y - 1) * z),
    "poisson": lambda y, z: np.exp(z) - y * z,
}


@pytest.mark.parametrize("how", ["fit", "path", "sparse", PRODUCTS])
@pytest.mark.parametrize("name", CASES)
def test_hard_case(name, how):
    case = CASES[name]
    X, y = (np.array(case[key], case.get("dtype", "float64")) for key in "Xy")
    ratio, factors = case["l1_ratio"], case.get("penalty_factor", np.ones(X.shape[1]))
    penalty = jr.elastic_net(ratio, case.get("penalty_factor"))
    penalty += jr.nonnegative() if case.get("positive") else 0
    options = {
        key: case[key] for key in ("sample_weight", "offset", "fit_intercept") if key in case
    }
    if how in ("path", "products"):
        options["method"] = "products" if how == "products" else "auto"
        fit = jr.path(X, y, case["loss"], penalty, [case["lam"]], **options)[0]
    else:
        rows = scipy.sparse.csr_array(X) if how == "sparse" else X
        fit = jr.fit(rows, y, case["loss"], case["lam"] * penalty, **options)
    assert fit.converged
    assert fit.coef.dtype == X.dtype

    coef, weights = fit.coef.astype(float), np.array(case.get("sample_weight", np.ones(len(y))))
    z = X.astype(float) @ coef + float(fit.intercept) + case.get("offset", 0)
    size = np.dot(factors, ratio * np.abs(coef) + (1 - ratio) / 2 * coef**2)
    value = np.average(LOSSES[case["loss"]](y, z), weights=weights) + case["lam"] * size
    value_tol, z_tol = (1e-4, 1e-2) if X.dtype == np.float32 else (1e-6, 1e-3)
    best, best_z = case["expected"]["objective"], np.array(case["expected"]["linear_predictor"])
    assert abs(value - best) <= value_tol * (abs(best) or 1)
    assert np.abs(z - best_z)[weights > 0].max() <= z_tol * np.abs(best_z[weights > 0]).max()
