"""Losses that are NaN or infinite outside a domain, and objectives with no lower bound."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
from jax.tree_util import Partial
from sklearn.covariance import graphical_lasso
from support import close, cvx_solve

import jaxreg as jr

SIZE = 6
RNG = np.random.default_rng(0)
SAMPLE = RNG.normal(size=(40, SIZE)) @ (np.eye(SIZE) + 0.4 * RNG.normal(size=(SIZE, SIZE)))
COVARIANCE = np.cov(SAMPLE.T)
OFF_DIAGONAL = jr.l1(1 - np.eye(SIZE))
RATES = np.geomspace(3, 30, SIZE)
ONES = np.ones(SIZE)


def gaussian(precision, covariance):
    root = jnp.linalg.cholesky(precision)
    return jnp.sum(covariance * precision) - 2 * jnp.log(jnp.diag(root)).sum()


def by_slogdet(precision, covariance):
    return jnp.sum(covariance * precision) - jnp.linalg.slogdet(precision)[1]


def barrier(outside, w, rates):
    """Least at 1/rates. Outside its domain it is a constant, whose gradient is finite."""
    return jnp.where((w > 0).all(), jnp.sum(rates * w - jnp.log(jnp.abs(w))), outside)


def mixture(w, data):
    """The first entry has a term of each kind; the others have a minimum."""
    linear, logarithm, tail, square = data
    u = w[0]
    own = -linear * u - logarithm * jnp.log(u) + tail / u**0.1 + square * u * u
    return own + jnp.sum(RATES[1:] * (w[1:] - 2) ** 2)


@pytest.mark.parametrize("lam", [0.02, 0.3])
def test_the_graphical_lasso_agrees_with_scikit_learn(lam):
    solution = jr.minimize(gaussian, np.eye(SIZE), COVARIANCE, penalty=lam * OFF_DIAGONAL)
    _, precision = graphical_lasso(COVARIANCE, lam, tol=1e-10, enet_tol=1e-12, max_iter=1000)
    assert solution.converged
    close(solution.params, precision, 1e-5)
    np.testing.assert_array_equal(solution.params == 0, precision == 0)


def test_slogdet_has_no_minimizer_and_ends_soon():
    with pytest.warns(jr.ConvergenceWarning, match="no minimizer.*slogdet") as caught:
        solution = jr.minimize(by_slogdet, np.eye(SIZE), COVARIANCE, penalty=0.02 * OFF_DIAGONAL)
    assert solution.status == jr.Status.NO_MINIMIZER
    assert solution.steps < 500
    assert "max_steps" not in str(caught[0].message)


@pytest.mark.parametrize(
    "solver",
    [
        None,
        jr.LBFGS(),
        pytest.param(jr.ProximalGradient(anderson=0), marks=pytest.mark.slow),
        pytest.param(jr.Optax(optax.lbfgs()), marks=pytest.mark.slow),
    ],
)
def test_steps_out_of_the_domain_are_shortened(solver):
    for outside in (np.nan, np.inf, -np.inf):
        solution = jr.minimize(Partial(barrier, outside), ONES, RATES, solver=solver)
        assert solution.converged
        close(solution.params, 1 / RATES, 1e-6)


def test_a_probe_outside_the_domain_proves_nothing():
    """Its gradient of 0 would pass for a huge curvature, beside which any slope is small."""
    w = np.ones(300)  # too many for the audit to run
    walled = lambda w, start: jnp.where((w <= start).all(), jnp.sum((w - start - 1) ** 2), jnp.nan)  # noqa: E731
    assert jr.optimality_residual(walled, w, w) > 0.1


@pytest.mark.slow
def test_a_solution_on_the_edge_of_the_domain():
    loss = lambda w, slopes: jnp.sum(w**1.5 - slopes * w)  # noqa: E731
    slopes = np.linspace(-1, 2, SIZE)
    solution = jr.minimize(loss, ONES, slopes, penalty=jr.nonnegative())
    assert solution.converged
    close(solution.params, (np.maximum(slopes, 0) / 1.5) ** 2, 1e-6)
    with pytest.warns(jr.ConvergenceWarning):  # with no constraint, every step leaves the domain
        stuck = jr.minimize(loss, 0 * ONES, slopes, max_steps=5)
    assert not stuck.params.any()


@pytest.mark.slow
def test_entropy_on_the_simplex():
    loss = lambda w, scores: jnp.sum(w * jnp.log(w) - scores * w)  # noqa: E731
    solution = jr.minimize(loss, ONES / SIZE, RATES / 5, penalty=jr.simplex())
    assert solution.converged
    close(solution.params, scipy.special.softmax(RATES / 5), 1e-6)


@pytest.mark.slow
def test_a_sum_with_no_prox_keeps_to_the_domain():
    D = np.diff(np.eye(SIZE), 2, axis=0)
    solution = jr.minimize(Partial(barrier, np.nan), ONES, RATES, penalty=jr.compose(jr.l1(), D))
    w = cp.Variable(SIZE)
    assert solution.converged
    close(solution.value, cvx_solve(RATES @ w - cp.sum(cp.log(w)) + cp.norm1(D @ w)))


@pytest.mark.parametrize(
    ("terms", "upper", "max_steps", "status"),
    [
        ((1, 0, 0, 0), np.inf, None, "NO_MINIMIZER"),
        ((0, 1, 0, 0), np.inf, None, "NO_MINIMIZER"),
        ((0, 0, 0, -1), np.inf, None, "NO_MINIMIZER"),
        ((1e3, 0, 0, 0), np.inf, 3, "NO_MINIMIZER"),
        ((1e3, 0, 0, 0), 1e40, 3, "MAX_STEPS"),  # a far bound
        ((1e3, 0, 0, 1e-40), np.inf, 3, "MAX_STEPS"),  # a far minimum
        ((0, 0, 1e6, 0), np.inf, 3, "MAX_STEPS"),  # a slow tail, which is bounded below
        ((1, 0, 0, 0), 1e20, None, "CONVERGED"),
    ],
)
@pytest.mark.filterwarnings("ignore::jaxreg.ConvergenceWarning")
def test_only_an_endless_fall_is_no_minimizer(terms, upper, max_steps, status):
    penalty = jr.box(0.5, upper)
    start = np.r_[1e4, ONES[1:]]  # as if the first entry had begun to run away
    solution = jr.minimize(
        mixture, start, np.array(terms, float), penalty=penalty, max_steps=max_steps
    )
    assert jr.Status(solution.status).name == status


@pytest.mark.slow
def test_each_member_of_a_batch_has_its_own_status():
    solve = lambda terms: jr.minimize(mixture, jnp.ones(SIZE), terms).status  # noqa: E731
    statuses = jax.vmap(solve)(jnp.array([[1.0, 0, 0, 0], [1, 1, 0, 1]]))
    assert statuses.tolist() == [jr.Status.NO_MINIMIZER, jr.Status.CONVERGED]


def test_a_start_outside_the_domain_is_named():
    with pytest.warns(jr.ConvergenceWarning, match="finite at the start"):
        solution = jr.minimize(gaussian, -np.eye(SIZE), COVARIANCE, penalty=0.02 * OFF_DIAGONAL)
    assert solution.status == jr.Status.DIVERGED
