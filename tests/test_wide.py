"""The native engine's shortcuts on wide data: dual ascent on sparse X, and a rounded dense X."""

import cvxpy as cp
import numpy as np
import pytest
from scipy.sparse import csr_array
from support import QUANTILE, close, cvx_loss, cvx_solve

import jaxreg as jr

pytestmark = pytest.mark.native_only
ROWS, COLUMNS = 150, 400


def text(loss, seed=0):
    """Counts, with an empty row, an empty column, a constant one and a nearly full one."""
    rng = np.random.default_rng(seed)
    X = rng.poisson(3 / (np.arange(COLUMNS) + 20), (ROWS, COLUMNS)).astype(float)
    X[:, 1], X[:, 2], X[:, 3] = 0, 1, rng.poisson(2, ROWS)
    X[0, 3:] = X[0, 0] = 0
    y = X @ rng.normal(size=COLUMNS) + rng.normal(size=ROWS)
    return X, 1.0 * (y > np.quantile(y, 0.7)) if "hinge" in str(loss) else y


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("loss", ["squared_hinge", "hinge", "huber", QUANTILE], ids=str)
def test_a_ridge_path_on_sparse_text_matches_cvxpy(loss, fit_intercept):
    (X, y), rng, lams = text(loss), np.random.default_rng(1), [1, 0.03, 1e-3]
    weights, offset = rng.integers(0, 4, ROWS), rng.normal(size=ROWS)
    strengths = rng.uniform(0.5, 2, COLUMNS)
    options = {"sample_weight": weights, "offset": offset, "fit_intercept": fit_intercept}
    path = jr.path(csr_array(X), y, loss, jr.l2(strengths), lams, **options)
    assert path.converged.all()
    for k, lam in enumerate(lams):
        w, b = cp.Variable(COLUMNS), cp.Variable()
        rows = cvx_loss(loss, y, X @ w + b + offset)
        objective = weights @ rows / weights.sum() + lam * strengths @ cp.square(w) / 2
        cvx_solve(objective, [] if fit_intercept else [b == 0])
        assert path.value[k] == pytest.approx(objective.value, rel=1e-7)
        close(path.coef[k], w.value, 1e-4)


def test_dual_ascent_leaves_newton_little_to_do():
    X, y = text("hinge")
    steps = [jr.fit(each, y, "squared_hinge", 0.01 * jr.l2()).steps for each in (X, csr_array(X))]
    assert steps[1] <= 2 < steps[0]


@pytest.mark.parametrize("loss", ["squared_hinge", "hinge"])
def test_rows_that_nearly_repeat_are_too_slow_for_dual_ascent_and_still_converge(loss):
    X, y = text(loss)
    X[ROWS // 2 :] = X[: ROWS // 2] * (1 + 1e-3 * np.random.default_rng(2).random(COLUMNS))
    dense, sparse = (jr.fit(each, y, loss, 1e-5 * jr.l2()) for each in (X, csr_array(X)))
    assert sparse.converged
    assert sparse.value == pytest.approx(dense.value, rel=1e-8)


@pytest.mark.parametrize("rows", [300, 1100])
@pytest.mark.parametrize("unit", [1e-60, 1, 1e60])
def test_a_wide_group_path_meets_its_conditions_in_any_units(rows, unit):
    """Its products are in float32, whose range these units leave."""
    rng = np.random.default_rng(3)
    X = rng.normal(size=(rows, 1500)) + rng.normal(size=(rows, 300)).repeat(5, axis=1)
    y = (X[:, :20] @ rng.normal(size=20) + 3 * rng.normal(size=rows)) / unit
    X *= unit
    path = jr.path(X, y, penalty=jr.group_lasso(np.arange(1500) // 5), lams=20, lam_ratio=0.02)
    assert path.converged.all()
    pulls = (y - path.coef @ X.T - path.intercept[:, None]) @ X / rows / path.lams[:, None]
    pulls, groups = pulls.reshape(20, -1, 5), path.coef.reshape(20, -1, 5) * unit**2
    sizes = np.linalg.norm(groups, axis=2)
    assert (sizes[-1] > 0).sum() > 90
    assert np.linalg.norm(pulls, axis=2).max() <= 1 + 1e-6
    close(pulls[sizes > 0], groups[sizes > 0] / sizes[sizes > 0, None], 1e-6)


@pytest.mark.parametrize("shared", [0, 1, 30], ids="shared factor {}".format)
def test_group_sweeps_take_odd_groups_and_give_way_where_groups_are_correlated(shared):
    """The groups are scattered. Some hold dummies or a constant, and one has no penalty."""
    rng, rows, columns = np.random.default_rng(4), 500, 600
    groups, weights = rng.permutation(columns) // 4, rng.uniform(0.5, 2, columns // 4)
    X = (rng.normal(size=(rows, columns)) + shared * rng.normal(size=(rows, 1))) * np.exp(
        rng.normal(size=columns)
    )
    X[:, groups == 1] = np.eye(4)[rng.integers(4, size=rows)]
    X[:, np.argmax(groups == 2)], weights[0] = 7, 0
    y = X[:, groups < 5] @ rng.normal(size=20) + rng.normal(size=rows)
    v, lam = rng.integers(0, 3, rows), 0.01
    penalty = lam * (jr.group_lasso(groups, weights=weights) + 0.1 * jr.l2())
    fit = jr.fit(X, y, penalty=penalty, sample_weight=v, standardize=True)
    assert fit.converged
    centred = X - np.average(X, axis=0, weights=v)
    scale = np.sqrt(np.average(centred**2, axis=0, weights=v)).clip(min=1e-3)
    u = fit.coef * scale
    pulls = (v * (y - fit.predict(X))) @ centred / v.sum() / scale / lam - 0.1 * u
    sizes, limits = np.sqrt(np.bincount(groups, u**2))[groups], weights[groups]
    assert np.all(np.sqrt(np.bincount(groups, pulls**2)) <= weights + 1e-6)
    close(pulls[sizes > 0], (limits * u)[sizes > 0] / sizes[sizes > 0], 1e-6)
