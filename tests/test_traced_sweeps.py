"""`path` and `cross_validate` under jit, vmap and grad."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import N, close, normal_equations, problem

import jaxreg as jr

X, Y = problem()
LAMS, FOLDS = np.array([0.1, 0.5, 0.01]), np.arange(N) % 5
WEIGHTS = np.random.default_rng(0).uniform(0.5, 2, N)
TARGETS = np.c_[Y, np.random.default_rng(1).normal(size=N)]


def same(traced, eager):
    for field in ("scores", "mean", "se", "lams", "lam_min", "lam_1se"):
        close(getattr(traced, field), getattr(eager, field), 1e-6)
    for fit in ("best", "best_1se"):
        close(getattr(traced, fit).coef, getattr(eager, fit).coef, 1e-6)
        close(getattr(traced, fit).intercept, getattr(eager, fit).intercept, 1e-6)
    assert traced.converged.all()


def test_a_cross_validation_of_ridge_and_its_derivatives_match_the_closed_form(x64):
    def by_hand(X, lams, weights):
        scores = np.zeros(len(lams))
        for i, k in np.ndindex(len(lams), 5):
            train = k != FOLDS
            Z = X / np.diag(np.cov(X[train].T, aweights=weights[train], ddof=0)) ** 0.5
            coef, intercept = normal_equations(Z[train], Y[train], lams[i], weights[train])
            scores[i] += weights[~train] @ (Y - Z @ coef - intercept)[~train] ** 2
        return scores.min() / weights.sum()

    def least_error(X, lams, weights):
        options = {"sample_weight": weights, "standardize": True}
        cv = jr.cross_validate(X, Y, "squared", jr.l2(), lams, FOLDS, **options)
        return cv.mean.min(), cv

    point, rng = (X, LAMS, WEIGHTS), np.random.default_rng(0)
    slopes, cv = jax.jit(jax.grad(least_error, (0, 1, 2), has_aux=True))(*point)
    same(cv, least_error(*point)[1])
    close(cv.mean.min(), by_hand(*point))
    for i, slope in enumerate(slopes):
        step = 1e-6 * rng.normal(size=slope.shape)
        ends = [by_hand(*point[:i], point[i] + sign * step, *point[i + 1 :]) for sign in (1, -1)]
        close(np.sum(slope * step), (ends[0] - ends[1]) / 2, 1e-5)


@pytest.mark.slow
def test_a_grid_with_targets_comes_out_of_jit_whole(x64):
    def run(X, y):
        def penalty(ratio, factor):
            return factor * jr.elastic_net(ratio)

        grid = {"ratio": [0.1, 1.0], "factor": [2.0]}
        return jr.cross_validate(X, y, "squared", penalty, LAMS, 5, grid=grid, score="r2")

    traced, eager = jax.jit(run)(X, TARGETS), run(X, TARGETS)
    same(traced, eager)
    close(traced.path.coef, eager.path.coef, 1e-6)
    close(traced.best_params["ratio"], eager.best_params["ratio"])
    assert traced.to_xarray().scores.dims == ("fold", "ratio", "factor", "lam", "target")
    assert list(traced.path.grid) == ["ratio", "factor"]
    assert repr(traced).startswith("CrossValidation")


def test_a_longer_grid_makes_no_longer_program():
    def count_products(n_points):
        def run(X):
            grid = {"factor": np.geomspace(1, 10, n_points)}
            return jr.path(X, Y, penalty=lambda factor: factor * jr.l2(), lams=LAMS, grid=grid).coef

        return str(jax.make_jaxpr(run)(X)).count("dot_general")

    assert count_products(2) == count_products(9)


@pytest.mark.slow
def test_wide_ridge_sets_aside_no_square_of_its_features():
    X, y = np.ones((20, 5000), "f"), np.ones(20, "f")
    program = jax.jit(lambda X: jr.ridge(X, y, 1.0).coef).lower(X).compile()
    assert program.memory_analysis().temp_size_in_bytes < 20 * X.nbytes


@pytest.mark.slow
def test_a_lasso_path_is_mapped_and_has_the_slope_of_its_support(x64):
    def coefs(y, factor):
        return jr.path(X, y, lams=factor * LAMS, resamples=jr.Bootstrap(2)).coef

    def with_slopes(y):
        return jax.jvp(lambda factor: coefs(y, factor), (1.0,), (1.0,))

    gram = np.cov(X.T, ddof=0)
    for y, path, slopes in zip(TARGETS.T, *jax.jit(jax.vmap(with_slopes))(TARGETS.T), strict=True):
        close(path, coefs(y, 1.0))
        for lam, coef, slope in zip(LAMS, np.asarray(path), slopes, strict=True):
            used, wanted = coef != 0, np.zeros(len(coef))
            wanted[used] = -lam * np.linalg.solve(gram[used][:, used], np.sign(coef[used]))
            np.testing.assert_allclose(slope, wanted, atol=1e-8)


@pytest.mark.slow
def test_a_classifier_is_scored_in_every_way(x64):
    X, y = problem("logistic")

    def run(X, y):
        scores = "auc", lambda y, z: jnp.mean(jnp.abs(y - jax.nn.sigmoid(z)))
        options = {"lams": LAMS / 4, "folds": FOLDS, "keep_path": False}
        return [jr.cross_validate(X, y, "logistic", score=score, **options) for score in scores]

    for traced, eager in zip(jax.jit(run)(X, y), run(X, y), strict=True):
        same(traced, eager)
        assert not hasattr(traced.path, "coef")


@pytest.mark.slow
def test_arrays_on_a_device_give_arrays_there(x64):
    wanted = jr.cross_validate(X, Y, lams=LAMS, folds=FOLDS)
    cv = jr.cross_validate(
        jnp.asarray(X), jnp.asarray(Y), lams=LAMS, folds=FOLDS, method="products"
    )
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(cv))
    same(cv, wanted)
    with pytest.raises(ValueError, match="NaN"):
        jr.path(jnp.asarray(X).at[3, 1].set(jnp.nan), Y, lams=LAMS, method="products")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lams": 5}, "values of λ, not a count"),
        ({"kernel": "rbf"}, "kernel=None"),
        ({"checkpoint": "unused"}, "checkpoint=None"),
        ({"penalty": lambda name: getattr(jr, name)(), "grid": {"name": ["l1"]}}, "of numbers"),
    ],
)
def test_what_cannot_be_traced_is_named(options, message):
    with pytest.raises(TypeError, match=message):
        jax.eval_shape(lambda X: jr.path(X, Y, **{"lams": LAMS} | options), X)


def test_folds_cannot_be_traced():
    with pytest.raises(TypeError, match="folds.*cannot be traced"):
        jax.eval_shape(lambda folds: jr.cross_validate(X, Y, lams=LAMS, folds=folds), FOLDS)


def test_a_fit_by_the_native_engine_is_not_exported(x64):
    @jax.jit
    def solve(lam, y):
        return jr.fit(X, y, penalty=lam * jr.l1(), method="coordinates").coef

    with pytest.raises(ValueError, match="exported program cannot call method='coordinates'"):
        jax.export.export(solve)(0.1, TARGETS)
