import jax
import numpy as np
import pytest
import scipy.sparse
from support import close, normal_equations, problem

import jaxreg as jr


@pytest.mark.parametrize("shape", [(48, 6), (8, 30)], ids=["tall", "wide"])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_many_lambdas_and_targets_with_weights(shape, fit_intercept, rng):
    X, Y, weights = rng.normal(2, size=shape), rng.normal(size=(shape[0], 9)), rng.random(shape[0])
    lams = [0.01, 10.0, 0.5]
    path = jr.ridge(X, Y, lams, fit_intercept, sample_weight=weights, offset=X[:, 0])
    assert path.converged.shape == (3, 9)
    assert path.converged.all()
    for lam, fit in zip(lams, path, strict=True):
        coef, intercept = normal_equations(X, Y - X[:, :1], lam, weights, fit_intercept)
        close(fit.coef, coef, 1e-11)
        close(fit.intercept, intercept, 1e-11)
        misses = np.average((fit.predict(X, X[:, 0]) - Y) ** 2, axis=0, weights=weights)
        close(fit.value, misses / 2 + lam * np.sum(coef**2, axis=0) / 2, 1e-11)


@pytest.mark.parametrize("shape", [(48, 6), (8, 30)], ids=["tall", "wide"])
def test_least_squares_has_the_least_norm(shape, rng):
    X, y = rng.normal(size=shape) * rng.uniform(0.1, 10, shape[1]), rng.normal(size=shape[0])
    X[:, 1], X[:, 2], X[:, 3] = 3 * X[:, 0], 7.0, X[:, 4] + X[:, 5]
    wanted = np.linalg.pinv(X - X.mean(0), rcond=1e-12) @ (y - y.mean())
    close(jr.ridge(X, y, 0).coef, wanted, 1e-10)
    close(jr.fit(X, y).coef, wanted, 1e-10)


@pytest.mark.parametrize("lam", [0, 1e-3])
def test_columns_in_wildly_different_units(lam, rng):
    for _ in range(30):
        Z, y = rng.normal(size=(200, 40)), rng.normal(size=200)
        units = 10.0 ** rng.uniform(-6, 6, 40)
        wanted = np.linalg.solve(Z.T @ Z + 200 * lam * np.diag(units**-2), Z.T @ y)
        close(jr.ridge(Z * units, y, lam, False).coef * units, wanted, 1e-13)


def test_float32_with_large_means():
    X, y = problem()
    X, y = np.float32(X + 2e4), np.float32(y)
    fit = jr.ridge(X, y, 0.1)
    assert fit.coef.dtype == fit.intercept.dtype == np.float32
    close(fit.coef, normal_equations(X.astype(float), y, 0.1)[0], 1e-5)


def test_jit_and_vmap(x64):
    X, y = problem()
    coef = jax.jit(jax.vmap(lambda X, lam: jr.ridge(X, y, lam).coef, (None, 0)))(
        X, np.array([0.0, 2.0])
    )
    close(coef, [normal_equations(X, y, lam)[0] for lam in (0, 2)], 1e-12)


def test_bad_input():
    X, y = problem()
    with pytest.raises(ValueError, match="lam must be.*entry 1"):
        jr.ridge(X, y, [1, -1])
    with pytest.raises(TypeError, match="jr.fit"):
        jr.ridge(scipy.sparse.csr_array(X), y, 1)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_a_vanishing_lambda_gives_the_least_norm(fit_intercept):
    X, y = problem(n=20, p=60)
    wanted = np.linalg.pinv(X - fit_intercept * X.mean(0), 1e-12) @ y
    close(jr.ridge(X, y, 2e-18, fit_intercept).coef, wanted, 1e-10)
