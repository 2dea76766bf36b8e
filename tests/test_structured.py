"""Group, low-rank, sorted and nonconvex penalties, in fits and in sweeps."""

import itertools

import cvxpy as cp
import jax
import numpy as np
import pytest
import skglm
from penalty_cases import CONVEX, IDS, Q, mcp, scad
from support import N, P, close, cvx_fit, least_squares, problem

import jaxreg as jr

X, Y = problem()
TARGETS = np.c_[Y, Y + X[:, 3], np.sin(Y)]
FOLDS = np.arange(N) % 3


def test_the_group_prox_has_a_zero_jacobian_on_a_zero_group(x64):
    prox, point = jr.group_lasso([0, 0, 1, 1]).prox, np.array([0.0, 0, 3, 4])
    close(prox(point), [0, 0, 2.4, 3.2], 1e-15)
    wanted = np.zeros((4, 4))
    wanted[2:, 2:] = 0.8 * np.eye(2) + np.outer([3, 4], [3, 4]) / 125
    close(jax.jacrev(prox)(point), wanted, 1e-15)


def test_the_sparse_group_prox_takes_weights_on_entries():
    penalty = jr.l1([0, 1, 1]) + jr.group_lasso([0, 0, 0])
    close(penalty.prox(np.array([3, 0.5, 5])), [2.4, 0, 3.2], 1e-15)


def test_groups_along_an_axis():
    W = TARGETS[:5]
    for axis in (0, 1):
        norms = np.linalg.norm(W, axis=axis, keepdims=True)
        close(jr.group_lasso(axis=axis).prox(W, 3.0), W * np.maximum(1 - 3 / norms, 0))


@pytest.mark.parametrize("shape", [(4, 3), (3, 4)])
def test_the_nuclear_prox_has_derivatives_at_repeated_singular_values(shape, x64):
    prox, point, turn = jr.nuclear_norm().prox, 2 * np.eye(*shape), X[: shape[0], : shape[1]]
    wanted = (prox(point + 1e-6 * turn, 0.5 + 1e-6) - prox(point - 1e-6 * turn, 0.5 - 1e-6)) / 2e-6
    close(jax.jvp(prox, (point, 0.5), (turn, 1.0))[1], wanted)


@pytest.mark.parametrize(
    ("name", "loss", "y"),
    [
        ("weighted groups + l2 + sign", "squared", Y),
        ("sparse groups", "logistic", problem("logistic")[1]),
        ("groups", "multinomial", problem("multinomial")[1]),
        ("multi-task", "squared", TARGETS),
        ("nuclear", "squared", TARGETS),
        ("slope", "squared", Y),
        ("tikhonov", "squared", Y),
        ("own prox", "squared", Y),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore:the score is still improving")  # the grid is short on purpose
def test_sweeps_match_cvxpy_and_start_at_lambda_max(name, loss, y):
    penalty, definition = CONVEX[name]
    cv = jr.cross_validate(X, y, loss, penalty, 12, FOLDS, lam_ratio=0.01)

    def scaled(lam):
        return lambda w: (lam * definition(w)[0], definition(w)[1])

    assert cv.path.value[6] == pytest.approx(cvx_fit(X, y, loss, scaled(cv.lams[6]))[0], rel=1e-7)
    if loss == "squared":
        coef = cvx_fit(X[FOLDS > 0], y[FOLDS > 0], loss, scaled(cv.lams[6]))[1]
        miss = y - X @ coef - (y - X @ coef)[FOLDS > 0].mean(axis=0)
        assert cv.scores[0, 6] == pytest.approx(np.sum(miss[FOLDS == 0] ** 2) / (N / 3), rel=1e-3)
    if name == "tikhonov":
        return
    below = jr.path(X, y, loss, penalty, 0.999 * cv.lams[:1], resamples=[np.arange(N)] * 3)
    penalized = (IDS != "c") if "weighted" in name else (Q > 0) | (name != "multi-task")
    least = 0 if name == "own prox" else None  # which leaves negative coefficients free
    assert not np.clip(cv.path.coef[0][penalized], least, None).any()
    if "weighted" not in name:  # there, the ridge term moves the free group along with λ
        assert np.clip(below.coef[0][penalized], least, None).any()


def test_a_wide_group_path_meets_its_kkt_conditions():
    X, y = problem(n=60, p=900)
    ids = np.random.default_rng(0).integers(0, 200, 900)  # scattered, and of uneven sizes
    sizes = np.bincount(ids)
    path = jr.path(X, y, penalty=jr.group_lasso(ids, weights="sqrt_size"), lams=15)
    for lam, fit in zip(path.lams, path, strict=True):
        pull = X.T @ (y - fit.predict(X)) / len(y) / lam / np.sqrt(sizes[ids])
        norms = np.sqrt(np.bincount(ids, fit.coef**2))[ids]
        np.testing.assert_allclose((pull * norms), fit.coef, atol=1e-6)
        assert np.bincount(ids, pull**2).max() <= 1 + 1e-6
    assert not path.coef[0].any()
    assert path.coef[1].any()


@pytest.mark.parametrize("shape", [(200, 30), (60, 400)], ids=["tall", "wide"])
@pytest.mark.parametrize("name", ["mcp", "scad"])
def test_concave_penalties_do_as_well_as_skglm(name, shape, monkeypatch):
    monkeypatch.setattr(skglm.penalties.separable, "bool_", bool)  # it runs uncompiled here
    X, y = problem(n=shape[0], p=shape[1])
    X, y = (X - X.mean(0)) / X.std(0), y - y.mean()
    ours, theirs, entries = {
        "mcp": (jr.mcp(3), skglm.penalties.MCPenalty, mcp),
        "scad": (jr.scad(3), skglm.penalties.SCAD, scad),
    }[name]
    path = jr.path(X, y, penalty=ours, lams=20, lam_ratio=0.1)
    assert path.lams[0] == pytest.approx(np.abs(X.T @ y).max() / len(y))
    solver = skglm.solvers.AndersonCD(fit_intercept=False, tol=1e-10, ws_strategy="fixpoint")
    for lam, warm in list(zip(path.lams, path, strict=True))[1::3]:
        peer = skglm.GeneralizedLinearEstimator(penalty=theirs(lam, 3.0), solver=solver).fit(X, y)
        cold = jr.fit(X, y, penalty=lam * ours)
        *values, best = (
            np.mean((y - X @ w) ** 2) / 2 + entries(w, lam, 3).sum()
            for w in (warm.coef, cold.coef, peer.coef_)
        )
        assert values == pytest.approx([warm.value, cold.value])
        assert max(values) <= best + 1e-9


def test_k_sparse_is_least_squares_on_the_features_that_it_keeps():
    cv = jr.cross_validate(X, Y, penalty=jr.k_sparse(1), folds=FOLDS)
    np.testing.assert_array_equal(np.count_nonzero(cv.path.coef, axis=1), np.arange(1, P + 1))
    for fit in (*cv.path, jr.fit(X, Y, penalty=jr.k_sparse(3))):
        close(fit.coef[fit.coef != 0], jr.ridge(X * (fit.coef != 0), Y, 0).coef[fit.coef != 0])
    solution = jr.minimize(least_squares, np.zeros(P), (np.eye(P), Y[:P]), penalty=jr.k_sparse(2))
    best = min(np.sum(np.square(rest)) for rest in itertools.combinations(Y[:P], P - 2))
    assert solution.value == pytest.approx(best / P / 2)


def test_a_simplex_is_swept_by_its_total():
    path = jr.path(X, Y, penalty=jr.simplex(), lams=[0.5, 2.0])
    for total, fit in zip(path.lams, path, strict=True):
        value, _ = cvx_fit(X, Y, "squared", lambda w, t=total: (0, [w >= 0, cp.sum(w) == t]))
        assert fit.value == pytest.approx(value, rel=1e-7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jr.group_lasso(), "exactly one of groups and axis"),
        (lambda: jr.group_lasso(IDS, weights={"a": 1}), "no entry for group 'b', 'c'"),
        (lambda: jr.group_lasso([0, np.nan]), "groups must be free of missing values"),
        (lambda: jr.fit(X, Y, penalty=jr.group_lasso([0, 1])), "groups has 2 ids"),
        (lambda: jr.fit(X, Y, penalty=jr.mcp() + jr.scad()), "no exact prox"),
        (lambda: jr.fit(X, Y, penalty=jr.simplex(), standardize=True), "would not meet simplex"),
        (lambda: jr.slope([1, 2]), "non-increasing"),
        (lambda: jr.scad(2), "gamma must be > 2"),
        (lambda: jr.tikhonov([[1, 2], [2, 1]]), "positive semidefinite"),
        (lambda: jr.tikhonov([[1, 1], [0, 1]]), "symmetric"),
        (lambda: jr.custom_penalty(abs)(Y), "must be a scalar"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_separable_classes_have_no_minimizer_where_mcp_is_flat():
    with pytest.warns(jr.ConvergenceWarning, match="no minimizer"):
        path = jr.path(X, X[:, 0] > X[:, 1], "logistic", jr.mcp(), 10)
    assert path.status[-1] == jr.Status.NO_MINIMIZER


def test_unpenalized_multinomial_coefficients_sum_to_zero():
    X, y = problem("multinomial")
    coef = jr.fit(X, y, "multinomial", 0.01 * jr.l1([0, 0, 1, 1, 1, 1])).coef
    assert np.abs(coef[:2].sum(axis=1)).max() < 1e-12 < np.abs(coef[:2]).min()
