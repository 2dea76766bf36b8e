"""A group-lasso path, and a gradient through a lasso."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg as jr
from benchmarks.case import Case, Contender
from benchmarks.optimizers import Regression, distance, least_squares, regression_data
from benchmarks.problems import ACCURACY, correlated_design

GROUP_SIZE = 5


class Grouped(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    lams: np.ndarray
    best: Any = None  # the objective at each λ


def group_norms(values: np.ndarray) -> np.ndarray:
    return np.linalg.norm(values.reshape(*values.shape[:-1], -1, GROUP_SIZE), axis=-1)


def group_objectives(problem: Grouped, coef: np.ndarray) -> np.ndarray:
    losses = np.mean((coef @ problem.X.T - problem.y) ** 2, axis=1) / 2
    return losses + problem.lams * group_norms(coef).sum(axis=1)


def make_groups() -> Grouped:
    """1,000 × 5,000 in groups of 5, of which 20 matter; 50 λ down to λmax/20."""
    rng = np.random.default_rng(0)
    X = correlated_design(rng, 1_000, 5_000)
    matters = np.repeat(rng.permutation(1_000) < 20, GROUP_SIZE)
    signal = X @ (rng.normal(size=5_000) * matters)
    y = signal / signal.std() + 0.5 * rng.normal(size=1_000)
    lams = group_norms(X.T @ y).max() / len(y) * np.geomspace(1, 0.05, 50)
    problem = Grouped(X, y, lams)
    return problem._replace(best=group_objectives(problem, skglm_groups(problem, 1e-10)))


def group_excess(problem: Grouped, coef: np.ndarray) -> float:
    return float(np.max(group_objectives(problem, coef) - problem.best) / problem.best[0])


def jaxreg_groups(problem: Grouped, tol: float | None) -> np.ndarray:
    X, y, lams, _ = problem
    penalty = jr.group_lasso(np.arange(X.shape[1]) // GROUP_SIZE)
    return jr.path(
        X, y, "squared", penalty, lams, fit_intercept=False, tol=tol, progress=False
    ).coef


def skglm_groups(problem: Grouped, tol: float | None) -> np.ndarray:
    from skglm import GroupLasso

    X = np.asfortranarray(problem.X)
    model = GroupLasso(GROUP_SIZE, tol=tol or 1e-4, fit_intercept=False, warm_start=True)
    return np.array(
        [model.set_params(alpha=a).fit(X, problem.y).coef_.copy() for a in problem.lams]
    )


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


def hypergradient(solve: Any, problem: Regression, tol: float | None) -> np.ndarray:
    with jax.enable_x64(True):
        return np.asarray(_hypergradient(problem.settings, *problem[:2], solve=solve, tol=tol))


CASES = [
    Case(
        "group-path",
        make_groups,
        group_excess,
        ACCURACY,
        (Contender("jaxreg", jaxreg_groups), Contender("skglm", skglm_groups, ("skglm",))),
    ),
    Case(
        "hypergradient",
        make_hypergradient,
        distance,
        1e-4,
        (
            Contender("jaxreg", functools.partial(hypergradient, jaxreg_solve)),
            Contender("jaxopt", functools.partial(hypergradient, jaxopt_solve), ("jaxopt",)),
        ),
    ),
]
