"""`converged` is a proof, also with outliers, large means and nearly equal columns.

JAXREG_CASES sets the number of seeded cases.
"""

import os
import warnings

import numpy as np
import pytest
from awkward import Case

import jaxreg as jr

CASES = int(os.environ.get("JAXREG_CASES", 400))
ENTRIES = "fit", "path"


def judge(cases, **options):
    """The share of the fits that are certified. None of those may be beaten."""
    certified = 0
    for case in cases:
        fit = case.fit(ENTRIES[case.seed % 2], **options)
        assert fit.converged or case.kind not in ("plain", "repeats"), str(case)
        assert not fit.converged or case.excess(fit) <= case.tol, str(case)
        certified += fit.converged
    return certified / len(cases)


@pytest.mark.native_only
def test_no_certified_fit_is_beaten():
    share = judge([Case(seed) for seed in range(CASES)])
    print(f"{share:.1%} of {CASES} fits were certified")
    assert share > 0.9


@pytest.mark.compiles_long
@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_no_fit_that_the_jax_engine_certifies_is_beaten(loss):
    cases = (Case(seed) for seed in range(5 * CASES))
    alike = [c for c in cases if c.loss == loss and c.layout != "S" and c.name in ("lasso", "none")]
    assert judge(alike, method="products") > 0.6


@pytest.mark.native_only
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_start_and_end_times_are_solved(fit_intercept):
    """Their difference is all that matters, and it is a billionth of each."""
    rng = np.random.default_rng(0)
    start, length = 1.7e9 + rng.integers(0, 3 * 10**8, 200), rng.integers(0, 8, 200) / 2
    y = length + rng.normal(size=200)
    options = {"fit_intercept": fit_intercept}
    wanted = jr.ridge(np.c_[start, length], y, 0, **options).predict(np.c_[start, length])
    X = np.c_[start, start + length]
    for fit in (
        jr.fit(X, y, penalty=1e-12 * jr.l1(), **options),
        jr.path(X, y, lams=[1, 0], **options)[1],
    ):
        np.testing.assert_allclose(fit.predict(X), wanted, atol=1e-4)


@pytest.mark.parametrize("unit", [1, 1e9])
def test_ridge_with_a_timestamp_and_all_dummies(unit):
    rng = np.random.default_rng(50)
    seconds, other, level = (
        rng.integers(0, 3 * 10**7, 120),
        rng.normal(size=120),
        np.arange(120) % 3,
    )
    X = np.c_[(1.7e9 + seconds) * unit, other, np.eye(3)[level]]
    y, spread = 2e-7 * seconds + other + (level == 1) + rng.normal(size=120) / 10, X.std(axis=0)
    Z = (X - X.mean(axis=0)) / spread
    wanted = np.linalg.solve(Z.T @ Z / 120 + np.diag(1e-3 / spread**2), Z.T @ y / 120) / spread
    for fit in jr.ridge(X, y, 1e-3), jr.fit(X, y, penalty=1e-3 * jr.l2()):
        np.testing.assert_allclose(fit.coef, wanted, rtol=1e-6)


def test_float32_cannot_hold_an_intercept_that_is_too_large():
    rng = np.random.default_rng(0)
    X = (1e6 + rng.normal(size=(60, 8))).astype(np.float32)
    y = 30.3 * (X[:, 0] - 1e6) + rng.normal(size=60) / 100
    for penalty in jr.l1() / 1e3, jr.l2() / 1e6:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", jr.ConvergenceWarning)
            assert jr.fit(X, y, penalty=penalty).status == jr.Status.STALLED
