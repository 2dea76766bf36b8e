"""Derivatives through `minimize`, `fit` and `ridge`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penalty_cases import FALLING, IDS, Q
from sklearn.datasets import load_breast_cancer
from support import N, P, close, least_squares, problem

import jaxreg as jr

X, Y = problem()
C = np.array([2, -1, 0.1, 0])
DIAGONAL = 2 * np.eye(4), 2 * C


def by_minimize(penalty, X, y):
    return jr.minimize(least_squares, jnp.zeros_like(X[0]), (X, y), penalty=penalty).params


def by_fit(penalty, X, y):
    return jr.fit(X, y, penalty=penalty, fit_intercept=False).coef


def check_derivatives(function, *point, second=False):
    """Reverse mode against finite differences in each argument; then forward over reverse."""
    rng = np.random.default_rng(0)
    turns = [x * rng.normal(size=np.shape(x)) for x in point]
    evaluate = jax.value_and_grad(function, tuple(range(len(point))))
    both = jax.jit(
        lambda *x: jax.jvp(evaluate, x, tuple(turns)) if second else (evaluate(*x), None)
    )

    def difference(moves):
        up, down = (
            both(*(x + s * d for x, d in zip(point, moves, strict=True)))[0] for s in (1e-5, -1e-5)
        )
        return jax.tree.map(lambda a, b: (a - b) / 2e-5, up, down)

    (_, gradients), forward = both(*point)
    for k, (gradient, turn) in enumerate(zip(gradients, turns, strict=True)):
        wanted, _ = difference([d * (j == k) for j, d in enumerate(turns)])
        assert np.sum(gradient * turn) == pytest.approx(float(wanted), rel=1e-5)
    if second:
        jax.tree.map(lambda a, b: close(a, b, 1e-5), forward, difference(turns))


@pytest.mark.slow
@pytest.mark.parametrize(
    "solve",
    [
        lambda lam: by_minimize(lam * jr.l2(), *DIAGONAL),
        lambda lam: by_fit(lam * jr.l2(), *DIAGONAL),
        lambda lam: jr.ridge(*DIAGONAL, lam, fit_intercept=False).coef,
    ],
    ids=["minimize", "fit", "ridge"],
)
def test_second_derivatives_of_ridge(solve, x64):
    close(jax.jit(jax.jacrev(jax.jacrev(solve)))(0.5), 2 * C / 1.5**3)


@pytest.mark.slow
@pytest.mark.parametrize("solve", [by_minimize, by_fit])
def test_float32_gradients_scale_with_the_outer_loss(solve):
    def outer(lam, scale):
        return scale * solve(lam * jr.l1(), *map(np.float32, DIAGONAL))

    scales = np.float32([1, 1e-20, 0])
    slopes = jax.jit(jax.vmap(jax.jacrev(outer), (None, 0)))(np.float32(0.5), scales)
    np.testing.assert_allclose(slopes, np.outer(scales, [-1, 1, 0, 0]), rtol=1e-5)


@pytest.mark.parametrize(
    ("penalty", "strength"),
    [
        (lambda a: jr.l1(a), 0.3 * Q + 0.1),
        pytest.param(lambda a: a * jr.sparse_group_lasso(IDS), 0.4, marks=pytest.mark.slow),
        pytest.param(lambda a: jr.l2_ball(squared_radius=a), 0.5, marks=pytest.mark.slow),
        pytest.param(jr.l1_ball, 1.2, marks=pytest.mark.slow),
        pytest.param(
            lambda a: jr.slope(a),
            0.1 * FALLING - np.arange(P) / 999,
            marks=pytest.mark.slow,
        ),
        pytest.param(lambda a: a * jr.mcp(8), 0.3, marks=pytest.mark.slow),
    ],
    ids=["l1", "groups", "l2 ball", "l1 ball", "slope", "mcp"],
)
def test_minimize_in_the_penalty_the_data_and_a_closure(penalty, strength, x64):
    def outer(strength, X, y):
        def loss(params, X):
            return least_squares(params["w"], (X, y - params["b"]))

        start, chosen = {"w": jnp.zeros(P), "b": 0.0}, jr.on(penalty(strength), {"w": 1, "b": 0})
        solution = jr.minimize(loss, start, X, penalty=chosen, tol=1e-13)
        return jnp.sum(jnp.sin(solution.params["w"] + 1)) + solution.params["b"] + solution.value

    check_derivatives(outer, strength, X, Y, second=True)


@pytest.mark.parametrize(
    ("loss", "penalty", "second"),
    [
        ("squared", lambda a: a * jr.l1() + jr.box(-1, 10 * a), True),
        pytest.param("poisson", lambda a: a * jr.group_lasso(IDS), False, marks=pytest.mark.slow),
        pytest.param(
            "multinomial", lambda a: a * jr.elastic_net(0.5), False, marks=pytest.mark.slow
        ),
    ],
    ids=["squared", "poisson", "multinomial"],
)
def test_fit_in_every_input(loss, penalty, second, x64, rng):
    X, y = problem(loss)

    def outer(lam, X, weights, offset, *targets):
        (targets,) = targets or [np.eye(3)[y]]
        options = {"sample_weight": weights, "offset": offset, "standardize": True, "tol": 1e-13}
        fit = jr.fit(X, targets, loss, penalty(lam), **options)
        return jnp.sum(jnp.sin(fit.linear_predictor(X[:5], offset=0))) + fit.value

    offset = 0.1 * rng.normal(size=(N, 3) if loss == "multinomial" else N)
    point = 0.05, X, rng.uniform(0.5, 2, N), offset, *([] if loss == "multinomial" else [y])
    check_derivatives(outer, *point, second=second)


@pytest.mark.parametrize("p", [6, 70], ids=["tall", "wide"])
def test_ridge_in_every_input(p, x64, rng):
    def outer(lams, X, y, weights):
        path = jr.ridge(X, y, lams, sample_weight=weights)
        return jnp.sum(jnp.sin(path.coef)) + jnp.sum(path.intercept + path.value)

    X, y = problem(p=p)
    check_derivatives(outer, np.array([0.1, 2]), X, np.c_[y, y**2], rng.random(N), second=True)


@pytest.mark.slow
@pytest.mark.parametrize("ratio", [0.0, 0.5])
def test_an_ill_conditioned_hypergradient_matches_the_closed_form(ratio, x64):
    X, y = load_breast_cancer(return_X_y=True)  # unscaled: its Hessian's condition number is 1e10

    def outer(lam):
        fit = jr.fit(X, y, "logistic", lam * jr.elastic_net(ratio))
        return jnp.sum(fit.coef**2) / 2, fit

    slope, fit = jax.grad(outer, has_aux=True)(1e-4)
    free, chance = np.asarray(fit.coef != 0), np.asarray(fit.predict_proba(X))
    A, w = np.c_[X[:, free], np.ones(len(y))], np.r_[fit.coef[free], 0]
    ridge = np.diag(1e-4 * (1 - ratio) * (w != 0))
    hessian = A.T * chance.prod(axis=1) @ A / len(y) + ridge
    wanted = -w @ np.linalg.solve(hessian, ratio * np.sign(w) + (1 - ratio) * w)
    assert slope == pytest.approx(wanted, rel=1e-6)


def test_a_failed_solve_or_a_singular_system_gives_nan(x64):
    @jax.jit
    @jax.grad
    def slope(shift, X, max_steps):
        def loss(w, _):
            return least_squares(w, (X, Y + shift))

        return jr.minimize(loss, jnp.zeros(P), max_steps=max_steps).params[0]

    close(slope(0.0, X, 10_000), np.linalg.pinv(X)[0].sum())
    assert np.isnan(slope(0.0, X, 2))
    assert np.isnan(slope(0.0, X[:, [0, 0, 1, 2, 3, 4]], 10_000))  # only w₀ + w₁ is determined


@pytest.mark.slow
def test_the_memory_of_a_gradient_does_not_grow_with_the_steps(x64):
    def memory(max_steps):
        def outer(lam):
            options = {"penalty": lam * jr.l1(), "max_steps": max_steps}
            return jr.minimize(least_squares, jnp.zeros(P), (X, Y), **options).params.sum()

        return jax.jit(jax.grad(outer)).lower(0.1).compile().memory_analysis().temp_size_in_bytes

    assert memory(10**6) == memory(10)


def test_a_second_derivative_through_a_scan_is_never_wrong(x64):
    def coef(lam):
        return jr.ridge(2 * jnp.eye(4), jnp.ones(4), lam, fit_intercept=False).coef

    second = jax.jit(jax.grad(jax.grad(lambda lam: jax.lax.map(coef, jnp.full(2, lam)).sum())))(0.5)
    assert np.isclose(second, 8 / 1.5**3) or (np.isnan(second) and jax.__version_info__ < (0, 12))
