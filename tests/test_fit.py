import gc
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
from penalty_cases import CONVEX
from support import N, P, close, compilations, cvx_fit, least_squares, normal_equations, problem

import jaxreg as jr
from jaxreg._linear import problem as settling

X, Y = problem()
WEIGHTS = np.random.default_rng(0).integers(0, 4, N).astype(float)


@pytest.mark.slow
def test_one_problem_five_ways():
    coef, intercept = normal_equations(X, Y, 0.5, WEIGHTS)
    ridge, ball = 0.5 * jr.l2(), jr.l2_ball(squared_radius=coef @ coef)
    sgd = jr.SGD(optax.cosine_decay_schedule(0.05, 6 * 2000), 8, 2000, key=0)
    for penalty, solver, tol, error in [
        (ridge, None, None, 1e-12),
        (ridge, jr.GradientDescent(), None, 1e-7),
        (ridge, jr.LBFGS(), None, 1e-7),
        (ball, jr.ProjectedGradient(), None, 1e-7),
        (ridge, sgd, 1e-3, 3e-3),
    ]:
        fit = jr.fit(X, Y, penalty=penalty, solver=solver, tol=tol, sample_weight=WEIGHTS)
        close(np.r_[fit.coef, fit.intercept], np.r_[coef, intercept], error)
        assert fit.multiplier == (pytest.approx(0.5) if penalty is ball else None)


@pytest.mark.parametrize("name", CONVEX)
def test_every_convex_penalty_matches_cvxpy(name):
    penalty, definition = CONVEX[name]
    value, coef = cvx_fit(X, Y, "squared", definition, WEIGHTS)
    fit = jr.fit(X, Y, penalty=penalty, sample_weight=WEIGHTS)
    assert fit.value == pytest.approx(value, rel=1e-7)
    close(fit.coef, coef, 1e-4)
    assert fit.steps <= (4 if name == "own smooth" else 2)  # only that model is not exact


@pytest.mark.slow
@pytest.mark.parametrize("name", ["l1", "elastic net", "l1 + box", "l2 ball", "l1 ball"])
def test_the_residual_bounds_the_true_excess(name):
    penalty = CONVEX[name][0]
    best = jr.fit(X, Y, penalty=penalty, tol=1e-13).value
    log = jr.fit(X, Y, penalty=penalty, solver=jr.ProximalGradient(), history=True).history
    assert len(log.objective) > 3
    assert np.all(log.objective - best <= log.residual * log.objective + 1e-14)


@pytest.mark.parametrize("ball", [jr.l1_ball, lambda r: jr.l2_ball(radius=r)], ids=["l1", "l2"])
def test_balls_on_columns_in_very_different_units(ball):
    wild = X * 10.0 ** np.arange(-2, 4)
    order, twin = (1, jr.l1()) if ball is jr.l1_ball else (2, jr.l2())
    penalized = jr.fit(wild, Y, penalty=0.01 * twin)
    fit = jr.fit(wild, Y, penalty=ball(np.linalg.norm(penalized.coef, order)))
    close(fit.predict(wild), penalized.predict(wild))
    assert fit.multiplier == pytest.approx(0.01, rel=1e-5)
    assert jr.fit(wild, Y, penalty=ball(np.inf)).multiplier == 0
    assert not jr.fit(wild, Y, penalty=ball(0)).coef.any()


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_standardizing_keeps_coefficients_and_bounds_in_the_datas_units(fit_intercept):
    scale = np.sqrt(np.cov(X.T, aweights=WEIGHTS, ddof=0).diagonal())
    options = {"sample_weight": WEIGHTS, "fit_intercept": fit_intercept}
    fit = jr.fit(X, Y, penalty=0.1 * jr.l1() + jr.box(-0.3, 0.3), standardize=True, **options)
    by_hand = jr.fit(X, Y, penalty=0.1 * jr.l1(scale) + jr.box(-0.3, 0.3), **options)
    close(fit.coef, by_hand.coef)
    assert np.abs(fit.coef).max() == pytest.approx(0.3)
    assert np.abs(fit.coef).max() <= 0.3


def test_constant_columns_and_rows_of_weight_zero_change_nothing():
    odd, y = X.copy(), np.where(WEIGHTS == 0, 1e30, Y)
    odd[:, 4], odd[WEIGHTS == 0] = 0.1, 1e30
    plain = np.where(np.arange(P) == 4, 0, X)
    for penalty in (None, 0.1 * jr.l1()):
        fit = jr.fit(odd, y, penalty=penalty, sample_weight=WEIGHTS, standardize=True)
        clean = jr.fit(plain, Y, penalty=penalty, sample_weight=WEIGHTS, standardize=True)
        close(np.r_[fit.coef, fit.intercept], np.r_[clean.coef, clean.intercept])
        assert fit.coef[4] == 0


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e-12, 1), (1e12, 1), (1, 1e-12), (1e6, 1e12)])
def test_units_do_not_matter(x_unit, y_unit):
    fit = jr.fit(X * x_unit, Y * y_unit, penalty=0.1 * x_unit * y_unit * jr.l1())
    close(fit.coef * x_unit / y_unit, jr.fit(X, Y, penalty=0.1 * jr.l1()).coef)


def test_an_ill_conditioned_lasso_meets_its_kkt_conditions():
    powers = np.linspace(0, 1, N)[:, None] ** np.arange(1, P + 1)
    fit = jr.fit(powers, Y, penalty=1e-6 * jr.l1())
    pull = powers.T @ (Y - fit.predict(powers)) / N
    close(pull[fit.coef != 0], 1e-6 * np.sign(fit.coef[fit.coef != 0]), 1e-5)
    assert np.abs(pull).max() <= 1e-6 * (1 + 1e-5)


@pytest.mark.slow
def test_sgd_takes_the_textbook_steps_on_dense_and_sparse_rows():
    thin, solver = X * (X > 1), jr.SGD(0.01, 5, 2)
    wanted = jr.minimize(
        least_squares, np.zeros(P), (thin, Y), penalty=jr.l2(), solver=solver, tol=0
    )
    for rows in (thin, scipy.sparse.csr_array(thin)):
        close(
            jr.fit(rows, Y, penalty=jr.l2(), solver=solver, tol=0, fit_intercept=False).coef,
            wanted.params,
            1e-12,
        )


def test_jit_and_vmap_report_through_the_status(x64):
    X, y = problem("logistic")
    run = jax.jit(
        jax.vmap(lambda X, y, lam: jr.fit(X, y, "logistic", lam * jr.l1()), (None, None, 0))
    )
    batch = run(X, y, jnp.array([0.05, 0.01, -1.0]))
    assert batch.status.tolist() == [jr.Status.CONVERGED] * 2 + [jr.Status.DIVERGED]
    close(batch.coef[:2], [jr.fit(X, y, "logistic", lam * jr.l1()).coef for lam in (0.05, 0.01)])


def test_jax_arrays_give_jax_arrays():
    fit = jr.fit(jnp.asarray(X), jnp.asarray(Y), penalty=0.1 * jr.l1())
    assert all(isinstance(v, jax.Array) for v in (fit.coef, fit.intercept, fit.predict(X)))
    close(fit.coef, jr.fit(X, Y, penalty=0.1 * jr.l1()).coef, 1e-4)


def test_a_spent_budget_is_reported():
    with pytest.warns(jr.ConvergenceWarning, match="budget"):
        assert not jr.fit(*problem("logistic"), "logistic", 0.01 * jr.l1(), max_steps=1).converged


def test_fifty_lambdas_compile_once():
    jr.fit(X, Y, penalty=0.01 * jr.l1(), method="products")
    with compilations() as seen:
        for lam in [1, np.float32(0.3), *np.geomspace(1e-3, 5, 48)]:
            jr.fit(X, Y, penalty=lam * jr.l1(), tol=1e-9 * lam, method="products")
    assert not seen


def test_a_fit_does_not_depend_on_the_penalties_that_came_before():
    classes = np.digitize(Y, np.quantile(Y, [0.3, 0.6]))
    tables = [
        (X, Y),
        (X[:, 1:], Y),
        (X.astype(np.float32), Y.astype(np.float32)),
        (X, np.c_[Y, -Y, Y / 2]),
        (X, classes, "multinomial"),
    ]
    penalties = [0.1 * jr.l1(), 0.2 * jr.l1(), 0.1 * jr.l2(), 0.1 * jr.l1(np.float64(2))]
    penalties += [
        0.1 * jr.elastic_net(0.5),
        0.1 * jr.mcp(3.0),
        0.1 * jr.mcp(9.0),
        0.1 * jr.scad(9.0),
    ]
    calls = [(table, penalty) for table in tables for penalty in penalties]
    in_turn = [jr.fit(*table, penalty=penalty).coef for table, penalty in calls * 2]
    for (table, penalty), coef in zip(calls * 2, in_turn, strict=True):
        settling._settled.clear()
        np.testing.assert_array_equal(coef, jr.fit(*table, penalty=penalty).coef, strict=True)


def test_a_loop_of_fits_leaves_little_behind():
    jr.fit(X, Y, penalty=jr.l1())
    gc.collect()
    gc.disable()
    try:
        for lam in np.geomspace(1e-3, 1, 2 * settling._MOST_SETTLED):
            jr.fit(X, Y, penalty=lam * jr.l1())
        assert gc.collect() < settling._MOST_SETTLED  # so no fit makes a reference cycle
    finally:
        gc.enable()
    assert 0 < len(settling._settled) <= settling._MOST_SETTLED


def test_column_names_are_kept_printed_and_checked():
    table = pd.DataFrame(X, columns=["age", "<b>", "c", "d", "e", 5])
    fit = pickle.loads(pickle.dumps(jr.fit(table, pd.Series(Y), penalty=0.1 * jr.l1())))
    assert fit.feature_names == tuple(table.columns)
    assert f"<b>  {fit.coef[1]: .6g}" in repr(fit)
    close(fit.predict(table), X @ fit.coef + fit.intercept, 1e-14)
    close(fit.predict(table[["c", "<b>", "age", "d", "e", 5]]), fit.predict(table), 1e-14)
    with pytest.raises(ValueError, match="lacks columns that the model uses: 'age'.*'years'"):
        fit.predict(table.rename(columns={"age": "years"}))
    with pytest.raises(ValueError, match="X has 5 columns"):
        fit.predict(X[:, 1:])
