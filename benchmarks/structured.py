"""A path of MCP, and a gradient through a lasso."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg as jr
from benchmarks.case import OURS, Answer, Case, Contender
from benchmarks.optimizers import Regression, distance, least_squares, regression_data
from benchmarks.problems import ACCURACY, correlated_design

GAMMA = 3.0  # of MCP


class Wide(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    lams: np.ndarray


def make_mcp() -> Wide:
    """1,000 × 5,000, where 50 columns matter; 50 λ down to λmax/20."""
    rng = np.random.default_rng(0)
    X = correlated_design(rng, 1_000, 5_000)
    matters = rng.permutation(5_000) < 50
    signal = X @ (rng.normal(size=5_000) * matters)
    y = signal / signal.std() + 0.5 * rng.normal(size=1_000)
    return Wide(X, y, np.abs(X.T @ y).max() / len(y) * np.geomspace(1, 0.05, 50))


def mcp_shortfall(problem: Wide, coef: np.ndarray) -> float:
    """How far a path is from stationary, as a share of the null model's objective.

    MCP is not convex, so two correct solvers may end in different local minima, and neither's
    objective can judge the other. Each is judged at its own answer: by what the best move of one
    coefficient alone would gain, summed over the coefficients, at the worst λ. The columns have
    unit variance and γ > 1, so each move has a closed form, and only stationary points score 0.
    """
    X, y, lams = problem.X, problem.y, problem.lams[:, None]
    unpenalized = coef + (y - coef @ X.T) @ X / len(y)

    def cost(w: np.ndarray) -> np.ndarray:
        size = np.minimum(np.abs(w), GAMMA * lams)
        return (w - unpenalized) ** 2 / 2 + lams * size - size**2 / (2 * GAMMA)

    size = np.abs(unpenalized)
    best = np.sign(unpenalized) * np.clip((size - lams) / (1 - 1 / GAMMA), 0, size)
    return float((cost(coef) - cost(best)).sum(axis=1).max() / (np.mean(y**2) / 2))


def jaxreg_mcp(problem: Wide, tol: float | None) -> Answer:
    X, y, lams = problem
    path = jr.path(X, y, "squared", jr.mcp(GAMMA), lams, fit_intercept=False, tol=tol)
    return Answer(path.coef, path)


def skglm_mcp(problem: Wide, tol: float | None) -> Answer:
    from skglm import MCPRegression

    X, y, lams = problem
    model = MCPRegression(gamma=GAMMA, tol=tol or 1e-4, fit_intercept=False)
    return Answer(model.path(X, y, lams)[1].T)


def halves(X: Any, y: Any) -> tuple[Any, Any]:
    """The training rows, and the validation rows."""
    half = len(y) // 2
    return (X[:half], y[:half]), (X[half:], y[half:])


def make_hypergradient() -> Regression:
    """A validation loss's gradient in each feature's lasso strength, with its closed form."""
    from sklearn.linear_model import Lasso

    X, y = regression_data(4_000, 500)
    (A, b), (V, v) = halves(X, y)
    lam = 0.02 * np.abs(A.T @ b).max() / len(b)
    w = Lasso(lam, fit_intercept=False, tol=1e-14, max_iter=10**5).fit(A, b).coef_
    free, gradient = w != 0, np.zeros_like(w)
    pull = V[:, free].T @ (V @ w - v) / len(v)
    gradient[free] = -np.sign(w[free]) * np.linalg.solve(A[:, free].T @ A[:, free] / len(b), pull)
    return Regression(X, y, np.full(len(w), lam), gradient)


def jaxreg_solve(lams: Any, data: Any, tol: Any) -> Any:
    start = jnp.zeros_like(lams)
    return jr.minimize(least_squares, start, data, penalty=jr.l1(lams), tol=tol).params


def jaxopt_solve(lams: Any, data: Any, tol: Any) -> Any:
    import jaxopt

    # The fastest of its backward solvers. The default one has a fixed tolerance that is too loose.
    backward = functools.partial(jaxopt.linear_solve.solve_gmres, tol=tol)
    solver = jaxopt.ProximalGradient(
        least_squares, jaxopt.prox.prox_lasso, maxiter=10**5, tol=tol, implicit_diff_solve=backward
    )
    return solver.run(jnp.zeros_like(lams), lams, data).params


@functools.partial(jax.jit, static_argnames=("solve", "tol"))
@jax.grad
def _hypergradient(lams: Any, X: Any, y: Any, solve: Any, tol: float) -> Any:
    training, validation = halves(X, y)
    return least_squares(solve(lams, training, tol), validation)


def hypergradient(solve: Any, problem: Regression, tol: float | None) -> Answer:
    with jax.enable_x64(True):
        gradient = _hypergradient(problem.settings, *problem[:2], solve=solve, tol=tol)
        return Answer(np.asarray(gradient))


_SKGLM = Contender("skglm", skglm_mcp, ("skglm",), digits=4, compiles=True)
CASES = [
    Case(
        "mcp-path",
        make_mcp,
        mcp_shortfall,
        ACCURACY,
        (Contender(OURS, jaxreg_mcp), _SKGLM),
    ),
    Case(
        "hypergradient",
        make_hypergradient,
        distance,
        1e-4,
        (
            Contender(OURS, functools.partial(hypergradient, jaxreg_solve)),
            Contender("jaxopt", functools.partial(hypergradient, jaxopt_solve), ("jaxopt",)),
        ),
    ),
]
