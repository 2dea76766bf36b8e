"""`converged` is a proof, also with outliers, large means and nearly equal columns.

JAXREG_CASES sets the number of seeded cases on each engine. JAXREG_ROUND draws others, and on the
JAX engine it gives each penalty another loss, precision and entry point.
"""

import functools
import os
import warnings

import cvxpy as cp
import jax
import numpy as np
import pytest
from awkward import LOSSES, ORDINARY, PENALTIES, Case

import jaxreg as jr

CASES, ROUND = int(os.environ.get("JAXREG_CASES", 400)), int(os.environ.get("JAXREG_ROUND", 0))
SEEDS = range(ROUND * CASES, (ROUND + 1) * CASES)
STEPS = np.repeat([1.0, -1, 2], 4)


def judge(cases, method):
    """The share of the fits that are certified. None of those may be beaten."""
    certified, wrong = 0, []
    for case in cases:
        fit = case.fit(method)
        certified += bool(fit.converged)
        if fit.converged and (excess := case.excess(fit)) > case.tol:
            wrong.append(f"{case}: a false proof, by {excess:.1e}")
        if not fit.converged and case.kind in ORDINARY:
            wrong.append(f"{case}: {jr.Status(int(fit.status)).name} at {fit.residual:.1e}")
    print(f"{certified} of {len(cases)} fits were certified")
    assert not wrong, "\n".join(wrong)
    return certified / len(cases)


@pytest.mark.native_only
@pytest.mark.parametrize("is_slow", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_no_certified_fit_is_beaten(is_slow):
    """The slow cases call a penalty back on spoiled data, and get only a few steps."""
    cases = [case for case in map(Case, SEEDS) if case.is_slow == is_slow]
    assert judge(cases, "auto") > (0.3 if is_slow else 0.8)


@pytest.mark.slow
@pytest.mark.parametrize(("place", "name"), list(enumerate(PENALTIES)), ids=PENALTIES)
def test_no_fit_that_the_jax_engine_certifies_is_beaten(place, name):
    """A penalty's cases share one program."""
    turn = place + ROUND
    loss = [*LOSSES, "squared", "logistic", "squared", "squared"][turn % 11]
    dtype, entry = [np.float32, np.float64][turn % 2], ["jit", "fit", "path"][turn % 3]
    cases = [Case(seed, name, loss, dtype, entry) for seed in SEEDS[place :: len(PENALTIES)]]
    assert judge(cases, "products") > 0


@pytest.mark.slow
def test_a_long_step_along_a_flat_direction_proves_nothing():
    case = Case(638, "own prox", "squared", np.float32, "fit")
    fit = case.fit("products")
    assert not fit.converged or case.excess(fit) <= case.tol


def steps_in_other_units(unit, dtype):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 12))
    X[:, 0] *= unit
    return X.astype(dtype), (X @ STEPS + 0.3 * rng.normal(size=40)).astype(dtype)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxreg.ConvergenceWarning")
@pytest.mark.parametrize(
    ("penalty", "cost"),
    [
        (jr.total_variation(), cp.tv),
        (
            jr.group_lasso(np.arange(12) // 4),
            lambda w: sum(cp.norm2(w[j : j + 4]) for j in (0, 4, 8)),
        ),
    ],
    ids=["total variation", "groups"],
)
def test_one_step_size_does_not_hide_the_columns_in_small_units(penalty, cost):
    solve = jax.jit(lambda X, y: jr.fit(X, y, penalty=0.01 * penalty))
    for unit in 1, 30, 1e3, 1e4:
        X, y = steps_in_other_units(unit, np.float32)
        fit, w = solve(X, y), cp.Variable(12)
        X, y = (v - v.mean(axis=0, dtype=float) for v in (X, y))
        objective = cp.sum_squares(X @ w - y) / 80 + 0.01 * cost(w)
        least = cp.Problem(cp.Minimize(objective)).solve(cp.CLARABEL)
        w.value = np.asarray(fit.coef, float)
        assert fit.converged or unit > 1
        assert not fit.converged or objective.value <= (1 + 1e-5) * least


@pytest.mark.filterwarnings("ignore::jaxreg.ConvergenceWarning")
def test_a_cox_model_has_the_gap():
    time, event = np.random.default_rng(1).permutation(40) + 1, np.arange(40) % 3 > 0
    y = jr.survival(time, event)
    for unit in 1, 1e2, 1e4, 1e9:
        X, _ = steps_in_other_units(unit, np.float64)
        fit, u = jr.fit(X, y, "cox", 0.01 * jr.total_variation()), cp.Variable(12)
        z = (X / X.std(axis=0)) @ u
        loss = sum(cp.log_sum_exp(z[time >= time[i]]) - z[i] for i in np.flatnonzero(event))
        objective = loss / 40 + 0.01 * cp.tv(u / X.std(axis=0))
        cp.Problem(cp.Minimize(objective)).solve(cp.CLARABEL)
        least, u.value = objective.value, fit.coef * X.std(axis=0)
        assert fit.converged or unit > 1
        assert not fit.converged or objective.value <= (1 + 1e-9) * least


@pytest.mark.native_only
@pytest.mark.parametrize("loss", ["poisson", "logistic"])
@pytest.mark.parametrize("seed", range(10))
def test_no_lam_of_a_constrained_path_hides_that_there_is_no_minimizer(seed, loss):
    """The first band has no events, and only the last column is penalized."""
    rng = np.random.default_rng(seed)
    band, x = rng.integers(0, 4, 200), rng.normal(size=200)
    y = rng.poisson(np.exp(0.3 * x + 0.2 * band)) * (band > 0)
    X, y = np.c_[np.eye(4)[band, 1:], x], y if loss == "poisson" else y > 0
    rising = jr.linear_constraint(np.eye(3, 4) - np.eye(3, 4, k=-1), 0, np.inf)
    with pytest.warns(jr.ConvergenceWarning, match="no minimizer"):
        path = jr.path(X, y, loss, rising + jr.l1([0, 0, 0, 1]), np.geomspace(1, 1e-3, 8))
    assert (path.status == jr.Status.NO_MINIMIZER).all()


def test_a_constraint_does_not_hide_that_there_is_no_minimizer():
    """The first band has no claims, and the order lets its rate fall for ever."""
    rng = np.random.default_rng(63)
    band = rng.integers(0, 4, 200)
    X, claims = np.eye(4)[band, 1:], rng.poisson(np.exp(0.2 * band))
    rising = jr.linear_constraint(np.eye(3) - np.eye(3, k=-1), 0, np.inf)
    assert jr.fit(X, claims, "poisson", rising).converged
    with pytest.warns(jr.ConvergenceWarning, match="no minimizer"):
        assert jr.fit(X, claims * (band > 0), "poisson", rising).status == jr.Status.NO_MINIMIZER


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
    y = np.float32(30.3 * (X[:, 0] - 1e6) + rng.normal(size=60) / 100)
    for penalty in jr.l1() / 1e3, jr.l2() / 1e6:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", jr.ConvergenceWarning)
            assert jr.fit(X, y, penalty=penalty).status == jr.Status.STALLED


def last_of_path(X, y, **options):
    path = jr.path(X, y, lams=np.float32([0.1, 0.03, 0.01]), **options)
    return path.coef[-1], path.intercept[-1], path.value[-1], path.converged[-1]


def of_fit(fit):
    return fit.coef, fit.intercept, fit.value, fit.converged


ENTRIES = {
    "ball": jax.jit(lambda X, y: of_fit(jr.fit(X, y, penalty=jr.l2_ball(radius=1)))),
    "callback": jax.jit(
        lambda X, y: of_fit(jr.fit(X, y, penalty=0.01 * jr.l1(), method="coordinates"))
    ),
    "ridge": jax.jit(lambda X, y: of_fit(jr.ridge(X, y, 0.01))),
    "ridge path": jax.jit(functools.partial(last_of_path, penalty=jr.l2())),
    "traced path": jax.jit(last_of_path),
    "path by products": functools.partial(last_of_path, method="products"),
}


@pytest.mark.slow
@pytest.mark.native_only
@pytest.mark.filterwarnings("ignore::jaxreg.ConvergenceWarning")
@pytest.mark.parametrize("entry", ENTRIES)
def test_the_proof_counts_the_rounding_of_a_float32_intercept_under_large_means(entry):
    proved = 0
    for seed in range(60):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(40, 12))
        y = np.float32(X[:, 0] + (-1) ** seed * X[:, 1] + rng.normal(size=40))
        X = np.float32(X + 10 ** rng.uniform(3.5, 5.7) * (np.arange(12) < 2))
        coef, intercept, value, converged = jax.device_get(ENTRIES[entry](X, y))
        # The best intercept for these coefficients would gain this much.
        gain = np.mean(y - X.astype(float) @ coef - intercept) ** 2 / 2
        assert not converged or gain <= 1e-5 * value
        proved += converged
    assert proved >= 20
