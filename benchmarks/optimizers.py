"""`minimize`: a grid of SGD runs, one lasso, and SVRG on a tall logistic problem."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg as jr
from benchmarks.case import CORES, OURS, Answer, Case, Contender
from benchmarks.problems import ACCURACY, correlated_design

EPOCHS = 3


class Regression(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    settings: Any  # λ, or rows of (λ, η)
    answer: np.ndarray


def least_squares(w: Any, data: Any) -> Any:
    X, y = data
    return jnp.mean((X @ w - y) ** 2) / 2


def regression_data(
    rows: int, features: int, seed: int = 0, rho: float = 0.7
) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    X = correlated_design(rng, rows, features, rho)
    signal = X @ (rng.normal(size=features) * (rng.random(features) < 0.1))
    return X, signal / signal.std() + 0.5 * rng.normal(size=rows)


def make_sgd_grid(**draw: Any) -> Regression:
    """The answer is the same updates in NumPy, row by row."""
    X, y = regression_data(100_000, 100, **draw)
    grid = np.meshgrid(np.geomspace(1e-5, 1e-1, 8), np.geomspace(1e-5, 1e-3, 8))
    lams, rates = (axis.ravel() for axis in grid)
    W = np.zeros((X.shape[1], len(lams)))
    for _ in range(EPOCHS):
        for x, target in zip(X, y, strict=True):
            W = (1 - rates * lams) * W + np.outer(x, rates * (target - x @ W))
    return Regression(X, y, np.c_[lams, rates], W.T)


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, None))
def _sgd(setting: Any, data: Any) -> Any:
    solver, start = jr.SGD(setting[1], epochs=EPOCHS), jnp.zeros(data[0].shape[1])
    penalty = setting[0] * jr.l2()
    return jr.minimize(least_squares, start, data, penalty=penalty, solver=solver, tol=0).params


def jaxreg_sgd(problem: Regression, tol: float | None) -> Answer:
    def solve(settings: np.ndarray) -> np.ndarray:
        with jax.enable_x64(True):
            return np.asarray(_sgd(settings, data))

    with jax.enable_x64(True), ThreadPoolExecutor(CORES) as pool:
        data = jax.device_put((problem.X, problem.y))
        parts = pool.map(solve, np.array_split(problem.settings, CORES))
        return Answer(np.concatenate(list(parts)))


def sklearn_sgd(problem: Regression, tol: float | None) -> Answer:
    from sklearn.linear_model import SGDRegressor

    def solve(setting: np.ndarray) -> np.ndarray:
        model = SGDRegressor(alpha=setting[0], eta0=setting[1], learning_rate="constant")
        model.set_params(max_iter=EPOCHS, tol=None, shuffle=False, fit_intercept=False)
        return model.fit(problem.X, problem.y).coef_

    with ThreadPoolExecutor(CORES) as pool:
        return Answer(np.array(list(pool.map(solve, problem.settings))))


def distance(problem: Regression, output: np.ndarray) -> float:
    return float(np.abs(output - problem.answer).max() / np.abs(problem.answer).max())


def make_lasso(rows: int = 2_000, features: int = 1_000, **draw: Any) -> Regression:
    from sklearn.linear_model import Lasso

    X, y = regression_data(rows, features, **draw)
    lam = 0.01 * np.abs(X.T @ y).max() / len(y)
    return Regression(X, y, lam, Lasso(lam, fit_intercept=False, tol=1e-13).fit(X, y).coef_)


def lasso_excess(problem: Regression, output: np.ndarray) -> float:
    X, y, lam, best = problem
    values = [np.mean((X @ w - y) ** 2) / 2 + lam * np.abs(w).sum() for w in (output, best)]
    return float((values[0] - values[1]) / (np.mean(y**2) / 2))


def jaxreg_lasso(problem: Regression, tol: float | None) -> Answer:
    X, y, lam, _ = problem
    start = np.zeros(X.shape[1])
    solution = jr.minimize(least_squares, start, (X, y), penalty=lam * jr.l1(), tol=tol)
    return Answer(solution.params, solution)


@jax.jit
def _jaxopt_lasso(data: Any, lam: Any, tol: Any) -> Any:
    import jaxopt

    solver = jaxopt.ProximalGradient(least_squares, jaxopt.prox.prox_lasso, maxiter=10**5, tol=tol)
    return solver.run(jnp.zeros(data[0].shape[1]), lam, data).params


def jaxopt_lasso(problem: Regression, tol: float | None) -> Answer:
    with jax.enable_x64(True):
        return Answer(np.asarray(_jaxopt_lasso(problem[:2], problem.settings, tol or 1e-3)))


def logistic(w: Any, data: Any) -> Any:
    X, y = data
    z = X @ w
    return jnp.mean(jnp.logaddexp(0, z) - y * z)


def _sklearn_logistic(problem: Regression, **settings: Any) -> np.ndarray:
    from sklearn.linear_model import LogisticRegression

    X, y, lam, _ = problem
    model = LogisticRegression(fit_intercept=False, max_iter=10_000, random_state=0, **settings)
    strength = {"alpha": len(y) * lam} if "alpha" in model.get_params() else {"C": 1 / len(y) / lam}
    return model.set_params(**strength).fit(X, y).coef_[0]


def make_tall_logistic(**draw: Any) -> Regression:
    """The answer is that of Newton's method."""
    X, signal = regression_data(100_000, 100, **draw)
    y = (2 * signal + np.random.default_rng(1).logistic(size=len(X)) > 0).astype(float)
    problem = Regression(X, y, 1e-4, np.zeros(0))
    return problem._replace(answer=_sklearn_logistic(problem, solver="newton-cholesky", tol=1e-12))


def logistic_excess(problem: Regression, output: np.ndarray) -> float:
    X, y, lam, best = problem
    values = [
        np.mean(np.logaddexp(0, X @ w) - y * (X @ w)) + lam * w @ w / 2 for w in (output, best)
    ]
    return float((values[0] - values[1]) / np.log(2))


def jaxreg_svrg(problem: Regression, tol: float | None) -> Answer:
    X, y, lam, _ = problem
    options = {"penalty": lam * jr.l2(), "solver": jr.SVRG(), "tol": tol}
    solution = jr.minimize(logistic, np.zeros(X.shape[1]), (X, y), **options)
    return Answer(solution.params, solution)


def sklearn_saga(problem: Regression, tol: float | None) -> Answer:
    return Answer(_sklearn_logistic(problem, solver="saga", tol=tol or 1e-4))


CASES = [
    Case(
        "svrg",
        make_tall_logistic,
        logistic_excess,
        ACCURACY,
        (
            Contender(OURS, jaxreg_svrg),
            Contender("scikit-learn SAGA", sklearn_saga, ("sklearn.linear_model",)),
        ),
        is_drawn=True,
    ),
    Case(
        "sgd-grid",
        make_sgd_grid,
        distance,
        1e-6,
        (
            Contender(OURS, jaxreg_sgd, digits=None),
            Contender("scikit-learn SGDRegressor", sklearn_sgd, ("sklearn.linear_model",), None),
        ),
        is_drawn=True,
    ),
    Case(
        "minimize",
        make_lasso,
        lasso_excess,
        ACCURACY,
        (
            Contender(OURS, jaxreg_lasso),
            Contender("jaxopt ProximalGradient", jaxopt_lasso, ("jaxopt",)),
        ),
        is_drawn=True,
    ),
]
