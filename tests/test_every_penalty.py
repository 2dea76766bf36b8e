"""Every convex penalty under every loss on the native engine, against cvxpy."""

import itertools

import cvxpy as cp
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from penalty_cases import centred, lower_positive_part, positive_part, softplus
from support import QUANTILE, N, P, close, cvx_loss, cvx_solve, log_cosh, problem, run_script

import jaxreg as jr

LAM = 0.05
PAIRS, SHIFTED = np.arange(P) // 2, (np.arange(P) + 1) // 2
FIRST, SECOND = (np.diff(np.eye(P), order, axis=0) for order in (1, 2))
WEIGHTS = np.random.default_rng(1).integers(0, 4, N).astype(float)
OFFSET = np.random.default_rng(2).normal(size=N) / 4


def l1(w):
    return cp.sum(cp.abs(w))


def groups(w, ids=PAIRS):
    return sum(cp.norm(w[ids == k], "fro") for k in np.unique(ids))


def falling(size):
    return np.linspace(2, 0.25, size)


# Each has its cost, of the standardized w; and its constraints, of w and of the coefficients c.
BUILT_IN = {
    "net": (jr.elastic_net(0.5), lambda w: l1(w) / 2 + cp.sum_squares(w) / 4, None),
    "box": (jr.l1() + jr.box(-0.2, 0.4), l1, lambda w, c: [c >= -0.2, c <= 0.4]),
    "groups": (jr.group_lasso(PAIRS), groups, None),
    "multi-task": (jr.multi_task(), lambda w: cp.sum(cp.norm(w, axis=1)), None),
    "l1 ball": (jr.l1_ball(0.8), None, lambda w, c: [l1(w) <= 0.8]),
    "l2 ball": (jr.l2_ball(squared_radius=0.25), None, lambda w, c: [cp.norm(w, "fro") <= 0.5]),
    "simplex": (jr.simplex(), None, lambda w, c: [c >= 0, cp.sum(c) == 1]),
    "slope": (None, lambda w: cp.dotsort(cp.abs(w), falling(w.size)), None),
    "total variation": (jr.total_variation(), lambda w: l1(FIRST @ w), None),
    "fused": (jr.total_variation() + jr.l1(), lambda w: l1(FIRST @ w) + l1(w), None),
    "monotone": (jr.monotone(False), None, lambda w, c: [FIRST @ c <= 0]),
    "tikhonov": (jr.tikhonov(FIRST.T @ FIRST), lambda w: cp.sum_squares(FIRST @ w) / 2, None),
    "nuclear": (jr.nuclear_norm(), cp.normNuc, None),
    "trend": (jr.compose(jr.l1(), SECOND), lambda w: l1(SECOND @ w), None),
    "zero sum": (
        jr.l1() + jr.linear_constraint(np.ones(P), 0, 0),
        l1,
        lambda w, c: [cp.sum(c, axis=0) == 0],
    ),
    "overlapping": (
        jr.group_lasso(PAIRS) + jr.group_lasso(SHIFTED),
        lambda w: groups(w) + groups(w, SHIFTED),
        None,
    ),
    "groups in a ball": (
        jr.group_lasso(PAIRS) + jr.l2_ball(radius=0.5),
        groups,
        lambda w, c: [cp.norm(w, "fro") <= 0.5],
    ),
    "two balls": (
        jr.l1_ball(0.8) + jr.l2_ball(radius=0.5),
        None,
        lambda w, c: [l1(w) <= 0.8, cp.norm(w, "fro") <= 0.5],
    ),
}
PENALTIES = BUILT_IN | {
    "own map": (jr.compose(jr.l1(), lambda w: jnp.diff(w, 2, 0)), lambda w: l1(SECOND @ w), None),
    "own smooth": (
        jr.custom_penalty(lambda w: softplus(w) + softplus(-w)),
        lambda w: cp.sum(cp.logistic(w) + cp.logistic(-w)),
        None,
    ),
    "own prox": (
        jr.custom_penalty(positive_part, lower_positive_part),
        lambda w: cp.sum(cp.pos(w)),
        None,
    ),
    "own set": (jr.custom_constraint(centred), None, lambda w, c: [cp.sum(c) == 0]),
}
IN_THE_DATAS_UNITS = "simplex", "own set"
SMOOTH = "squared", "logistic", "poisson", "gamma", "tweedie", "negative_binomial", "huber"
LOSSES = *SMOOTH, "squared_hinge", "multinomial", "cox", "hinge", "absolute", QUANTILE, log_cosh
AS_IN_CVXPY = {"cox": jr.losses.Cox("breslow"), "negative_binomial": jr.losses.NegativeBinomial(1)}


def penalty_of(name, outputs=1):
    return jr.slope(falling(P * outputs)) if name == "slope" else PENALTIES[name][0]


def data_of(loss):
    X, y = problem("poisson" if loss == "negative_binomial" else loss)
    return X, jr.survival(np.exp(-y), np.arange(N) % 4 > 0) if loss == "cox" else y


def mean_loss(loss, z, weights):
    y = problem("poisson" if loss == "negative_binomial" else loss)[1]
    if loss == "cox":
        events = np.flatnonzero(weights * (np.arange(N) % 4 > 0))
        at_risk = [(y <= y[i]) & (weights > 0) for i in events]
        rows = [cp.log_sum_exp(z[rows, 0] + np.log(weights[rows])) for rows in at_risk]
        return weights[events] @ (cp.hstack(rows) - z[events, 0]) / weights.sum()
    z = z if loss == "multinomial" else z[:, 0]
    if loss == "negative_binomial":
        return weights @ (cp.multiply(y + 1, cp.logistic(z)) - cp.multiply(y, z)) / weights.sum()
    return weights @ cvx_loss(loss, y, z) / weights.sum()


@pytest.mark.parametrize(
    ("turn", "name", "loss"),
    [
        pytest.param(k + place, name, loss, id=f"{name}-{getattr(loss, '__name__', loss)}")
        for (k, name), (place, loss) in itertools.product(enumerate(PENALTIES), enumerate(LOSSES))
    ],
)
def test_the_optimum_is_cvxpys(turn, name, loss):
    """The cases take turns at a sparse X, at weights and an offset, and at standardizing."""
    (X, y), outputs = data_of(loss), 3 if loss == "multinomial" else 1
    weights, offset = (WEIGHTS, OFFSET) if turn % 2 else (np.ones(N), np.zeros(N))
    standardize = turn % 3 == 0 and name not in IN_THE_DATAS_UNITS
    fit = jr.fit(
        scipy.sparse.csr_array(X) if turn % 4 < 2 else X,
        y,
        AS_IN_CVXPY.get(loss, loss),
        LAM * penalty_of(name, outputs),
        sample_weight=weights,
        offset=offset,
        standardize=standardize,
    )
    assert fit.converged

    _, cost, constraints = PENALTIES[name]
    coef, level = cp.Variable((P, outputs)), cp.Variable((1, outputs))
    scale = np.sqrt(np.diag(np.cov(X.T, aweights=weights, ddof=0))) if standardize else np.ones(P)
    w = np.diag(scale) @ coef
    z = X @ coef + np.ones((N, 1)) @ level + np.outer(offset, np.ones(outputs))
    objective = mean_loss(loss, z, weights) + (LAM * cost(w) if cost else 0)
    constraints = constraints(w, coef) if constraints else []
    least = cvx_solve(objective, constraints)
    coef.value, level.value = fit.coef.reshape(P, -1), np.reshape(fit.intercept, (1, -1))
    assert objective.value == pytest.approx(least, abs=1e-7)
    assert all(np.max(each.violation()) < 1e-9 for each in constraints)


@pytest.mark.parametrize("name", [name for name, (_, cost, _) in PENALTIES.items() if cost])
@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_each_fold_is_a_fit_of_its_own_rows(name, loss):
    (X, y), folds = data_of(loss), np.arange(N) % 3
    options = {"sample_weight": WEIGHTS, "standardize": True}
    cv = jr.cross_validate(X, y, loss, penalty_of(name), [0.2, LAM], folds, keep=True, **options)
    for fold in range(3):
        options["sample_weight"] = WEIGHTS * (folds != fold)
        fit = jr.fit(X, y, loss, LAM * penalty_of(name), **options)
        close(cv.held_out[1, folds == fold], fit.linear_predictor(X[folds == fold]), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", PENALTIES)
@pytest.mark.parametrize(("loss", "outputs"), [("squared", 1), ("gamma", 1), ("squared", 2)])
def test_the_dimension_is_the_trace_by_finite_differences(name, loss, outputs):
    X, y = problem(loss, n=20)
    y = y if outputs == 1 else np.c_[y, problem(seed=1, n=20)[1] + y / 2]
    options = {"standardize": name not in IN_THE_DATAS_UNITS, "tol": 1e-12}
    arguments = loss, 0.15 * penalty_of(name, outputs)

    def moved(entry, nudge):
        nudged = y + nudge * (np.arange(y.size) == entry).reshape(y.shape)
        return jr.fit(X, nudged, *arguments, **options).predict(X).flat[entry]

    trace = sum(moved(entry, 1e-4) - moved(entry, -1e-4) for entry in range(y.size)) / 2e-4
    found = jr.effective_dim(X, y, *arguments, standardize=options["standardize"])
    assert np.sum(found) == pytest.approx(trace, rel=1e-4)


@pytest.mark.parametrize("name", PENALTIES)
def test_leave_one_out_is_near_its_refits(name):
    (X, y), penalty = problem(), LAM * penalty_of(name)
    misses = [
        y[i] - jr.fit(X, y, penalty=penalty, sample_weight=np.arange(N) != i).predict(X)[i]
        for i in range(N)
    ]
    assert jr.loo(X, y, penalty=penalty).mean == pytest.approx(np.mean(np.square(misses)), 0.01)


def use_every_built_in():
    for name, loss in itertools.product(BUILT_IN, LOSSES[:-1]):
        X, y = data_of(loss)
        penalty = penalty_of(name, 3 if loss == "multinomial" else 1)
        jr.fit(scipy.sparse.csr_array(X), y, loss, LAM * penalty).predict(X)
        if name not in ("monotone", "two balls"):  # which have nothing for λ to scale
            jr.cross_validate(
                X, y, loss, penalty, 3, 3, lam_ratio=0.1, standardize=name != "simplex"
            )
        if loss in (*SMOOTH, "squared_hinge", "multinomial"):
            jr.loo(X, y, loss, LAM * penalty)
    for loss in (*SMOOTH, "multinomial", "cox"):
        jr.inference(*data_of(loss), loss)
        jr.inference(*data_of(loss), loss, robust=True)
    for loss in SMOOTH:
        jr.information_criteria(*data_of(loss), loss, jr.mcp(), 10)
        jr.path(*data_of(loss), loss, jr.k_sparse(1), 3)
        jr.path(*data_of(loss), loss, penalty_of("overlapping"), 3, relax=[0, 1])


@pytest.mark.slow
def test_nothing_that_is_built_in_starts_xla():
    script = """
from jax._src.xla_bridge import backends_are_initialized
from test_every_penalty import use_every_built_in
use_every_built_in()
assert not backends_are_initialized()
"""
    run_script(script)
