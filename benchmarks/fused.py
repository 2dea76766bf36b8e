"""A path of the fused lasso, beside cvxpy."""

import functools
from typing import Any

import numpy as np

import jaxreg as jr
from benchmarks.case import OURS, Answer, Case, Contender
from benchmarks.problems import ACCURACY, correlated_design
from benchmarks.structured import Wide, jaxreg_path

ROWS, FEATURES, RUN = 1_000, 300, 15


def objectives(problem: Wide, coef: np.ndarray) -> np.ndarray:
    losses = np.mean((coef @ problem.X.T - problem.y) ** 2, axis=1) / 2
    return losses + problem.lams * (np.abs(coef).sum(axis=1) + np.abs(np.diff(coef)).sum(axis=1))


def make_fused() -> Wide:
    """Coefficients in runs of 15, a third of which are not 0; 50 λ, down to a thousandth.

    The optimum is cvxpy's at a tight tolerance.
    """
    rng, runs = np.random.default_rng(0), FEATURES // RUN
    X = correlated_design(rng, ROWS, FEATURES)
    signal = X @ np.repeat(rng.normal(size=runs) * (rng.permutation(runs) < runs // 3), RUN)
    y = signal / signal.std() + 0.5 * rng.normal(size=ROWS)
    problem = Wide(X, y, np.abs(X.T @ y).max() / ROWS * np.geomspace(1, 1e-3, 50))
    return problem._replace(best=objectives(problem, cvxpy_path("CLARABEL", problem, 1e-10).output))


def excess(problem: Wide, coef: np.ndarray) -> float:
    return float(np.max(objectives(problem, coef) - problem.best) / (np.mean(problem.y**2) / 2))


def jaxreg_fused(problem: Wide, tol: float | None) -> Answer:
    return jaxreg_path(problem, jr.l1() + jr.total_variation(), tol)


def cvxpy_path(solver: str, problem: Wide, tol: float | None) -> Answer:
    """In its fastest form: on the Gram matrix, with λ as a parameter, and with warm starts."""
    import cvxpy as cp

    X, y, lams, _ = problem
    w, lam = cp.Variable(FEATURES), cp.Parameter(nonneg=True)
    loss = cp.quad_form(w, cp.psd_wrap(X.T @ X / ROWS)) / 2 - (y @ X / ROWS) @ w
    task = cp.Problem(cp.Minimize(loss + lam * (cp.norm1(w) + cp.tv(w))))
    names = (
        ("eps_abs", "eps_rel") if solver == "OSQP" else ("tol_gap_abs", "tol_gap_rel", "tol_feas")
    )
    options: dict[str, Any] = dict.fromkeys(names, tol) if tol else {}
    path = []
    for lam.value in lams:
        task.solve(solver, warm_start=True, **options)
        path.append(w.value)
    return Answer(np.array(path))


_PEERS = (
    Contender(f"cvxpy, {name}", functools.partial(cvxpy_path, name.upper()), ("cvxpy",), digits=4)
    for name in ("Clarabel", "OSQP")
)
CASES = [Case("fused-path", make_fused, excess, ACCURACY, (Contender(OURS, jaxreg_fused), *_PEERS))]
