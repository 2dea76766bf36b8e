"""Linear models whose penalty has no exact prox, against cvxpy."""

import pickle

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from support import close, cvx_solve

import jaxreg as jr

ROWS, P = 40, 8
rng = np.random.default_rng(0)
X = rng.normal(size=(ROWS, P)) * np.geomspace(0.5, 4, P) + 1
TRUTH = np.array([1.0, 1, 1, 0, 0, -0.5, -0.5, -0.5])
Y = X @ TRUTH + rng.normal(size=ROWS)
WEIGHTS = rng.integers(0, 4, ROWS).astype(float)
FIRST = np.diff(np.eye(P), axis=0)
SECOND = np.vstack([np.diff(np.eye(P), 2, axis=0), np.zeros(P)])  # one shape, so one program
OVERLAP, OVERLAP_IDS = np.eye(P)[[0, 1, 2, 2, 3, 4, 4, 5, 6, 7]], [0, 0, 0, 1, 1, 1, 2, 2, 2, 2]
LOSSES = {
    "squared": (Y, lambda y, z: cp.square(y - z) / 2),
    "logistic": (np.quantile(Y, 0.4) < Y, lambda y, z: cp.logistic(z) - cp.multiply(y, z)),
    "absolute": (Y, lambda y, z: cp.abs(y - z)),
}
slow = pytest.mark.slow


def generalized(D):
    return jr.compose(jr.l1(), D), lambda w, coef: (cp.norm1(D @ w), [])


def within(A, lower, upper):
    penalty = jr.l1() + jr.linear_constraint(A, lower, upper)
    return penalty, lambda w, coef: (cp.norm1(w), [A @ coef >= lower, A @ coef <= upper])


def overlapping(w, coef):
    return cp.norm(w[:3]) + cp.norm(w[2:5]) + cp.norm(w[4:]), []


FUSED, TREND = generalized(FIRST), generalized(SECOND)
ZERO_SUM = within(np.ones((2, P)), np.zeros(2), np.zeros(2))  # the same constraint twice


def reference(definition, lam, loss="squared", X=X, weights=None, standardize=False, level=1):
    y, rows = LOSSES[loss]
    v = np.full(ROWS, 1 / ROWS) if weights is None else weights / weights.sum()
    scale = np.sqrt(v @ (X - v @ X) ** 2) if standardize else np.ones(P)
    coef, intercept = cp.Variable(P), cp.Variable()
    cost, constraints = definition(cp.multiply(scale, coef), coef)
    best = cvx_solve(v @ rows(1.0 * y, X @ coef + level * intercept) + lam * cost, constraints)
    return best, coef.value, level * intercept.value


def assert_matches(fit, best, coef, intercept):
    assert fit.converged
    assert fit.value == pytest.approx(best, rel=1e-7)
    np.testing.assert_allclose(np.append(fit.coef, fit.intercept), [*coef, intercept], atol=2e-4)


@pytest.mark.parametrize("case", [FUSED, TREND, ZERO_SUM], ids=["fused", "trend", "zero-sum"])
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("level", [0, 1])
def test_fits_match_cvxpy(case, standardize, level):
    options = {"sample_weight": WEIGHTS, "standardize": standardize, "fit_intercept": bool(level)}
    fit = jr.fit(X, Y, penalty=0.3 * case[0], **options)
    assert_matches(fit, *reference(case[1], 0.3, "squared", X, WEIGHTS, standardize, level))


@pytest.mark.both_engines
@pytest.mark.parametrize("loss", ["logistic", "absolute"])
def test_other_losses_match_cvxpy(loss):
    path = jr.path(X, LOSSES[loss][0], loss, FUSED[0], 6, sample_weight=WEIGHTS, lam_ratio=0.05)
    assert path.converged.all()
    assert np.ptp(path.coef[0]) < 1e-7 < np.ptp(path.coef[1])
    best = [reference(FUSED[1], lam, loss, weights=WEIGHTS)[0] for lam in path.lams]
    np.testing.assert_allclose(path.value, best, rtol=1e-7)


@pytest.mark.both_engines
def test_overlapping_groups_on_sparse_rows_have_exact_zeros():
    sparse = np.where(np.abs(X) > 1, X, 0)
    penalty = jr.compose(jr.group_lasso(OVERLAP_IDS), scipy.sparse.csr_array(OVERLAP))
    path = jr.path(scipy.sparse.csr_array(sparse), Y, penalty=penalty, lams=8, lam_ratio=0.05)
    for lam, fit in zip(path.lams, path, strict=True):
        best, coef, intercept = reference(overlapping, lam, X=sparse)
        assert_matches(fit, best, coef, intercept)
        assert (fit.coef[np.abs(coef) < 1e-9] == 0).all()
    assert not path.coef[0].any()
    assert 0 < np.count_nonzero(path.coef[1]) < P


@pytest.mark.parametrize("case", [FUSED, TREND, ZERO_SUM], ids=["fused", "trend", "zero-sum"])
def test_the_default_grid_starts_where_the_penalty_is_zero(case):
    path = jr.path(X, Y, penalty=case[0], lams=5)
    centred, y = X - X.mean(axis=0), Y - Y.mean()
    if case is ZERO_SUM:  # the multiplier centres the gradient's range
        expected = np.ptp(centred.T @ y / ROWS) / 2
    else:
        D = FIRST if case is FUSED else SECOND[:-1]
        free = centred @ scipy.linalg.null_space(D)
        rest = y - free @ np.linalg.lstsq(free, y)[0]
        expected = np.abs(np.linalg.lstsq(D.T, centred.T @ rest / ROWS)[0]).max()
    assert expected <= path.lams[0] <= 1.001 * expected
    for lam, fit in zip(path.lams, path, strict=True):
        assert_matches(fit, *reference(case[1], lam))


def test_cross_validation_scores_the_fits_of_its_folds(tmp_path):
    folds, lams = np.arange(ROWS) % 3, [1.0, 0.1]
    arguments = X, Y, "squared", FUSED[0], lams
    cv = jr.cross_validate(*arguments, folds=folds, checkpoint=tmp_path / "run")
    errors = np.zeros((len(lams), ROWS))
    for (k, lam), fold in ((pair, fold) for pair in enumerate(lams) for fold in range(3)):
        _, coef, intercept = reference(FUSED[1], lam, weights=1.0 * (folds != fold))
        errors[k, folds == fold] = np.square(Y - X @ coef - intercept)[folds == fold]
    np.testing.assert_allclose(cv.mean, errors.mean(axis=1), rtol=1e-5)

    jr.save(tmp_path / "cv.npz", cv)
    resumed = jr.cross_validate(*arguments, folds=folds, checkpoint=tmp_path / "run")
    for copy in (resumed, jr.load(tmp_path / "cv.npz"), pickle.loads(pickle.dumps(cv))):
        np.testing.assert_array_equal(copy.path.coef, cv.path.coef)
    with pytest.raises(ValueError, match="penalty"):
        jr.cross_validate(X, Y, "squared", TREND[0], lams, folds=folds, checkpoint=tmp_path / "run")


@pytest.mark.parametrize("gap", [1.0, 1e-3, 1e-6])
def test_constraints_that_contradict_each_other_are_reported(gap):
    ends = np.array([0, gap])
    with pytest.warns(jr.ConvergenceWarning, match="contradict"):
        fit = jr.fit(X, Y, penalty=0.1 * within(np.ones((2, P)), ends, ends)[0])
    assert fit.status == jr.Status.INFEASIBLE


@pytest.mark.parametrize("seed", range(12))
def test_units_do_not_matter(seed):
    """Columns, rows of D and y in any units give the same fit, or else do not claim to."""
    draw = np.random.default_rng(seed)
    columns, unit = 10 ** draw.uniform(-5, 5, P), 10 ** draw.uniform(-6, 6)
    rows = 10 ** draw.uniform(-6, 6, (2, 1))
    A = draw.normal(size=(2, P))
    best, coef, _ = reference(within(A, np.array([-0.1, 1]), np.array([0.1, 1]))[1], 0.3)
    bounds = (unit * rows[:, 0] * ends for ends in ([-0.1, 1], [0.1, 1]))
    penalty = 0.3 * unit * jr.l1(columns) + jr.linear_constraint(rows * A * columns, *bounds)
    fit = jr.fit(X * columns, Y * unit, penalty=penalty)
    assert fit.converged
    assert fit.value / unit**2 == pytest.approx(best, rel=1e-7)
    np.testing.assert_allclose(fit.coef * columns / unit, coef, atol=1e-5)


@pytest.mark.both_engines
def test_separable_classes_do_not_converge():
    with pytest.warns(jr.ConvergenceWarning):
        fit = jr.fit(X, X.sum(axis=1) > 8, "logistic", FUSED[0], sample_weight=WEIGHTS + 1)
    assert not fit.converged


@pytest.mark.both_engines
def test_a_monotone_fit_is_monotone_in_the_units_of_the_data():
    penalty = 0.1 * jr.elastic_net(0.5) + jr.monotone(increasing=False)
    fit = jr.fit(X, Y, penalty=penalty, standardize=True)

    def definition(w, coef):
        return cp.norm1(w) / 2 + cp.sum_squares(w) / 4, [cp.diff(coef) <= 0]

    assert_matches(fit, *reference(definition, 0.1, standardize=True))
    assert np.diff(fit.coef).max() < 1e-15


@slow
def test_a_traced_fit_has_the_derivatives_of_finite_differences(x64):
    def total(lam, y, bound):
        penalty = lam * FUSED[0] + jr.linear_constraint(np.ones(P), bound, bound)
        fit = jr.fit(X, y, penalty=penalty, standardize=True)
        return fit.coef @ np.cos(np.arange(P)) + fit.intercept + fit.value

    point, nudge = (0.3, Y, 0.5), (1e-5, 1e-5 * np.sin(np.arange(ROWS)), 2e-5)
    both = jax.jit(jax.value_and_grad(total, (0, 1, 2)))
    ends = [both(*(v + s * d for v, d in zip(point, nudge, strict=True)))[0] for s in (1, -1)]
    change = sum(np.sum(g * d) for g, d in zip(both(*point)[1], nudge, strict=True))
    assert float(change) == pytest.approx(float(ends[0] - ends[1]) / 2, rel=1e-3)


@slow
def test_a_traced_cross_validation_maps_over_targets(x64):
    def scores(y):
        return jr.cross_validate(X, y, penalty=FUSED[0], lams=[0.1, 1.0], folds=3).mean

    targets = np.stack([Y, Y[::-1]])
    close(jax.jit(jax.vmap(scores))(jnp.asarray(targets)), np.array([*map(scores, targets)]), 1e-6)


@slow
def test_the_solver_may_be_named_and_given_a_start():
    fit = jr.fit(X, Y, penalty=0.3 * FUSED[0], solver=jr.PrimalDual(), start=TRUTH, history=True)
    assert_matches(fit, *reference(FUSED[1], 0.3))
    assert fit.history.objective[-1] == pytest.approx(fit.value)
    assert fit.history.norm[0] > 0.9 * np.linalg.norm(TRUTH)


def test_a_solver_that_needs_a_prox_is_refused():
    with pytest.raises(ValueError, match="PrimalDual"):
        jr.fit(X, Y, penalty=FUSED[0], solver=jr.ProximalGradient())


@pytest.mark.filterwarnings("ignore::jaxreg.ConvergenceWarning")
def test_fourth_differences_of_many_entries_reach_the_cubic():
    t = np.linspace(-1, 1, 600)
    y = np.sin(3 * t) + 0.2 * np.random.default_rng(0).normal(size=len(t))
    cubic = np.polyval(np.polyfit(t, y, 3), t)
    lam_max = abs((y - cubic).cumsum().cumsum().cumsum().cumsum()).max() / len(t)
    penalty = 2 * lam_max * jr.compose(jr.l1(), np.diff(np.eye(len(t)), 4, axis=0))
    fit = jr.fit(scipy.sparse.eye_array(len(t)), y, penalty=penalty, fit_intercept=False)
    close(fit.coef, cubic, 1e-5)
    assert fit.status != jr.Status.MAX_STEPS
