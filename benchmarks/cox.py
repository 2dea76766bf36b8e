"""Cross-validated lassos of Cox models, with Breslow's rule for ties, on simulated times."""

import functools
from typing import Any

import numpy as np

import jaxreg as jr
from benchmarks import sweeps
from benchmarks.case import OURS, Answer, Case, Contender
from benchmarks.problems import ACCURACY, Problem, correlated_design

#         rows, columns, true non-zeros, last/first λ
SHAPES = {"cox-wide": (300, 10_000, 20, 5e-2), "cox-tall": (10_000, 100, 20, 1e-3)}


def jaxreg(problem: Problem, tol: float | None) -> Answer:
    y, loss = jr.survival(*problem.y.T), jr.losses.Cox("breslow")
    arguments = problem.X, y, loss, jr.l1(), problem.lams
    if problem.folds is None:
        result = path = jr.path(*arguments, tol=tol)
    else:
        result = jr.cross_validate(*arguments, problem.folds, tol=tol)
        path = result.path
    return Answer((path.coef, path.intercept), result)


def objectives(problem: Problem, coef: np.ndarray) -> np.ndarray:
    """At each λ, with the mean loss counted from that of a model which ranks perfectly."""
    order = np.argsort(-problem.y[:, 0])
    (time, event), coef = problem.y[order].T, np.reshape(coef, (len(problem.lams), -1))
    z = problem.X[order] @ coef.T
    logs = np.logaddexp.accumulate(z)[np.searchsorted(-time, -time, side="right") - 1]
    ties = np.unique(time[event > 0], return_counts=True)[1]
    loss = (event @ (logs - z) - ties @ np.log(ties)) / len(z)
    return loss + problem.lams * np.abs(coef).sum(axis=1)


def make(name: str, seed: int = 0, rho: float = 0.7) -> Problem:
    """50 λ and 10 folds. Times are whole days, so that some tie, and about a third are censored."""
    rows, columns, support, depth = SHAPES[name]
    rng = np.random.default_rng(seed)
    X = correlated_design(rng, rows, columns, rho)
    signal = X[:, rng.choice(columns, support, replace=False)] @ rng.standard_normal(support)
    ends, losses = rng.exponential(np.exp(-signal / signal.std())), rng.exponential(2, rows)
    y = np.c_[np.ceil(1000 * np.minimum(ends, losses)), ends <= losses]
    first = jr.path(X, jr.survival(*y.T), jr.losses.Cox("breslow"), lams=1).lams[0]
    problem = Problem(name, X, y, "cox", 1.0, first * np.geomspace(1, depth, 50), None)
    optimum = objectives(problem, jaxreg(problem, 1e-10).output[0])
    return Problem(name, X, y, "cox", 1.0, problem.lams, np.arange(rows) % 10, None, optimum)


def error(problem: Problem, output: Any) -> float:
    return float((objectives(problem, output[0]) - problem.optimum).max() / problem.optimum[0])


_CONTENDERS = Contender(OURS, jaxreg), sweeps.GLMNET
CASES = [
    Case(name, functools.partial(make, name), error, ACCURACY, _CONTENDERS, sweeps.path_alone, True)
    for name in SHAPES
]
