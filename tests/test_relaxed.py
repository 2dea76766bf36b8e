"""Relaxed fits, against refits by NumPy and cvxpy."""

import io

import cvxpy as cp
import jax
import numpy as np
import pytest
import scipy.sparse
from support import QUANTILE, N, close, cvx_fit, log_cosh, normal_equations, problem

import jaxreg as jr

MIXES = [0, 0.25, 1]
FOLDS = np.arange(N) % 3
WEIGHTS = np.random.default_rng(0).integers(0, 4, N).astype(float)
OVERLAPPING = jr.group_lasso(np.arange(6) // 2) + jr.group_lasso(np.arange(1, 7) // 2)


def least_squares_on(support, X, y, weights=None):
    coef = np.zeros(X.shape[1])
    coef[support], intercept = normal_equations(X[:, support], y, 0, weights)
    return coef, intercept


@pytest.mark.parametrize(
    ("shape", "kind", "method"),
    [
        ((N, 6), np.asarray, "auto"),
        ((N, 200), np.asarray, "auto"),
        ((N, 200), scipy.sparse.csr_array, "auto"),
        pytest.param((N, 6), np.asarray, "products", marks=pytest.mark.slow),
    ],
)
def test_the_mix_of_a_lasso_and_least_squares(shape, kind, method):
    X, y = problem("squared", 0, *shape)
    offset, options = X[:, 4] ** 2, {"sample_weight": WEIGHTS, "standardize": True}
    options |= {"offset": offset, "lams": 8, "lam_ratio": 0.2, "method": method}
    plain, path = jr.path(kind(X), y, **options), jr.path(kind(X), y, relax=MIXES, **options)
    assert path.axes == ("relax", "lam")
    assert path.converged.all()
    close(path.lams, np.tile(plain.lams, (3, 1)), 1e-12)
    for k, fit in enumerate(plain):
        coef, intercept = least_squares_on(fit.coef != 0, X, y - offset, WEIGHTS)
        for i, mix in enumerate(MIXES):
            close(path[i, k].coef, mix * fit.coef + (1 - mix) * coef)
            close(path[i, k].intercept, mix * fit.intercept + (1 - mix) * intercept)


@pytest.mark.parametrize(
    "loss", ["logistic", "poisson", "gamma", "huber", "hinge", "multinomial", QUANTILE, log_cosh]
)
def test_a_refit_minimizes_the_loss_on_the_support_within_the_bounds(loss):
    X, y = problem(loss)
    penalty = jr.elastic_net(0.9) + jr.box(-0.3, 5)
    path = jr.path(X, y, loss, penalty, [0.4, 0.08], relax=[1, 0], sample_weight=WEIGHTS)
    assert path.converged.all()
    assert (path.coef[0] == 0).any()
    for k in range(2):
        zeros = path.coef[0, k] == 0

        def within(w, zeros=zeros):
            return 0, [w >= np.where(zeros, 0, -0.3), w <= np.where(zeros, 0, 5)]

        value, coef = cvx_fit(X, y, loss, within, WEIGHTS)
        assert path.value[1, k] == pytest.approx(value, rel=1e-7)
        assert not path.coef[1, k][zeros].any()
        if loss not in ("hinge", "multinomial", QUANTILE):  # whose minimizers may not be unique
            np.testing.assert_allclose(path.coef[1, k], coef, atol=1e-4)


@pytest.mark.parametrize("penalty", [jr.l1(), jr.multi_task(), jr.mcp()])
def test_several_targets(penalty):
    X, y = problem()
    Y, weights = np.c_[y, X[:, 5] + np.cos(y)], np.c_[WEIGHTS, WEIGHTS[::-1]]
    path = jr.path(X, Y, "squared", penalty, [0.6, 0.2], relax=[1, 0], sample_weight=weights)
    assert path.converged.all()
    for k, t in np.ndindex(2, 2):
        coef, intercept = least_squares_on(path.coef[0, k, :, t] != 0, X, Y[:, t], weights[:, t])
        close(path.coef[1, k, :, t], coef)
        close(path.intercept[1, k, t], intercept)


def shortest_with_predictions_of(fit, X, support, scales=1.0, lower=-1e3):
    """By cvxpy, on the rows that have weight."""
    w, b, used = cp.Variable(X.shape[1]), cp.Variable(), WEIGHTS > 0
    same = [X[used] @ w + b == fit.linear_predictor(X[used]), w[~support] == 0, w >= lower]
    cp.Problem(cp.Minimize(cp.sum_squares(cp.multiply(scales, w))), same).solve("CLARABEL")
    return w.value


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("lower", [-1e3, -0.03])
def test_a_refit_on_more_columns_than_rows_is_the_shortest(kind, standardize, lower):
    X, y = problem("squared", 0, N, 200)
    X, used = X * np.geomspace(0.5, 2, 200), WEIGHTS > 0
    penalty = jr.elastic_net(0.05) + jr.box(lower, np.inf)
    options = {"sample_weight": WEIGHTS, "standardize": standardize, "relax": [1, 0]}
    path = jr.path(kind(X), y, "squared", penalty, [0.05], **options)
    fit, refit = path[0, 0], path[1, 0]
    assert refit.converged
    assert np.count_nonzero(fit.coef) > used.sum()
    close(refit.predict(X[used]), y[used], 1e-4)
    assert np.isclose(refit.coef, lower).any() == (lower > -1)
    scales = np.sqrt(np.cov(X.T, aweights=WEIGHTS, ddof=0).diagonal()) if standardize else 1.0
    close(refit.coef, shortest_with_predictions_of(refit, X, fit.coef != 0, scales, lower), 1e-4)


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("loss", ["squared", "poisson", "multinomial"])
def test_the_refit_of_all_the_levels_of_a_category_has_the_sum_0(kind, loss):
    X, y = problem(loss)
    X, groups = np.c_[np.eye(2)[np.arange(N) % 2], X[:, :1]], [0, 0, 1]
    penalty = jr.elastic_net(0.01) if loss == "multinomial" else jr.group_lasso(groups)
    refit = jr.path(kind(X), y, loss, penalty, [1e-3], relax=[0])[0, 0]
    assert refit.coef.all()
    close(refit.coef[0], -refit.coef[1])
    close(refit.predict(X), jr.fit(X[:, 1:], y, loss).predict(X[:, 1:]), 1e-4)


def test_columns_that_are_only_nearly_collinear_keep_their_minimizer():
    X, y = problem()
    near = np.c_[X[:, 0], X[:, 0] + 1e-6 * X[:, 1]]
    refit = jr.path(near, y, penalty=jr.elastic_net(0.1), lams=[0.01], relax=[0])[0, 0]
    coef, intercept = normal_equations(X[:, :2], y, 0)
    close(refit.predict(near), X[:, :2] @ coef + intercept, 1e-4)


def test_overlapping_groups_are_refitted_on_their_support():
    X, y = problem()
    path = jr.path(X, y, penalty=OVERLAPPING, lams=30, relax=[0, 1])
    for refit, fit in zip(*path.coef, strict=True):
        close(refit + 1, least_squares_on(abs(fit) > 1e-7, X, y)[0] + 1)
    assert len(set(np.count_nonzero(path.coef[1], axis=1))) > 2


def test_a_refit_keeps_the_constraints():
    X, y = problem()
    path = jr.path(
        X,
        y,
        penalty=jr.l1() + jr.linear_constraint(np.ones(6), 0, 0),
        lams=[0.3, 0.1],
        relax=[0, 1],
    )
    for refit, fit in zip(*path.coef, strict=True):
        assert 0 < np.count_nonzero(fit) < 6
        wanted = cvx_fit(
            X, y, "squared", lambda w, fit=fit: (0, [w[fit == 0] == 0, cp.sum(w) == 0])
        )
        close(refit, wanted[1], 1e-6)


def test_cross_validation_chooses_the_mix():
    X, y = problem("squared", 0, N, 200)
    y += 2 * X[:, 7]
    lams, ratios = [0.3, 1.0, 0.6], [0.9, 1]
    options = {"grid": {"l1_ratio": ratios}, "relax": MIXES}
    cv = jr.cross_validate(X, y, "squared", jr.elastic_net, lams, FOLDS, keep=True, **options)
    assert cv.path.axes == ("relax", "l1_ratio", "lam")
    z = np.empty((3, 2, 3, N))
    for fold, j, k in np.ndindex(3, 2, 3):
        train, test = fold != FOLDS, fold == FOLDS
        fit = jr.fit(X[train], y[train], penalty=lams[k] * jr.elastic_net(ratios[j]))
        coef, intercept = least_squares_on(fit.coef != 0, X[train], y[train])
        for i, mix in enumerate(MIXES):
            z[i, j, k, test] = mix * fit.predict(X[test]) + (1 - mix) * (X[test] @ coef + intercept)
    errors = ((z - y) ** 2).mean(axis=-1)
    close(cv.held_out, z)
    close(cv.mean, errors)
    i, j, k = np.unravel_index(errors.argmin(), errors.shape)
    assert cv.best_params == {"relax": MIXES[i], "l1_ratio": ratios[j]}
    assert MIXES[i] < 1
    close(cv.best.coef, cv.path.coef[i, j, k])
    lean = jr.cross_validate(
        X, y, "squared", jr.elastic_net, lams, FOLDS, keep_path=False, **options
    )
    close(lean.best.coef, cv.best.coef)
    close(lean.best_1se.coef, cv.best_1se.coef)


def test_a_refit_with_no_minimizer_says_so_and_is_never_chosen():
    X, y = problem("logistic", 0, N, 200)
    y = X[:, 0] - X[:, 1] > np.median(X[:, 0] - X[:, 1])
    with pytest.warns(jr.ConvergenceWarning, match="refit has no minimizer") as caught:
        cv = jr.cross_validate(X, y, "logistic", lams=8, folds=FOLDS, relax=MIXES, score="auc")
    assert len(caught) == 1
    assert cv.path.converged[2].all()
    assert cv.path.converged[:, 0].all()
    assert (cv.path.status[:2, -1] == jr.Status.NO_MINIMIZER).all()
    table = cv.to_frame()
    assert table["converged"][table["chosen"] != ""].all()


def test_it_is_stored_and_resumed(tmp_path):
    X, y = problem("poisson")
    options = {"lams": [0.3, 0.1], "folds": FOLDS, "checkpoint": tmp_path, "keep": True}
    cv = jr.cross_validate(X, y, "poisson", relax=MIXES, **options)
    next(tmp_path.glob("chunk-*")).unlink()
    jr.save(file := io.BytesIO(), cv)
    again = jr.cross_validate(X, y, "poisson", relax=MIXES, **options)
    for copy in (again, jr.load(io.BytesIO(file.getvalue()))):
        close(copy.held_out, cv.held_out)
        close(copy.path.coef, cv.path.coef)
        assert copy.best_params == cv.best_params
    for change in ({"relax": None}, {"relax": [0, 0.5, 1]}, {"keep": False}):
        with pytest.raises(ValueError, match=f"other {next(iter(change))}"):
            jr.cross_validate(X, y, "poisson", **options | {"relax": MIXES} | change)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"relax": [0, 2]}, "relax must be between 0 and 1"),
        ({"relax": [-1]}, "relax must be"),
        ({"relax": []}, "relax must be a number or a sequence"),
        ({"relax": True}, "values of γ"),
        ({"relax": 0, "kernel": "rbf"}, "with a kernel"),
        ({"relax": 0, "penalty": jr.l1_ball(1.0)}, "the same fit"),
        ({"relax": 0, "penalty": jr.l1() + jr.k_sparse(2)}, "not convex"),
        ({"relax": 0, "penalty": OVERLAPPING, "method": "products"}, "exact zeros"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jr.path(*problem(), **options)


def test_it_cannot_be_traced():
    X, y = problem()
    with pytest.raises(TypeError, match="needs relax=None"):
        jax.jit(lambda X: jr.path(X, y, lams=[1.0], relax=[0]).coef)(X)
