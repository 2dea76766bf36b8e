"""Paths and cross-validation: the problems of problems.py."""

import dataclasses
import functools
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import jaxreg as jr
from benchmarks import floors, problems
from benchmarks.case import CORES, Case, Contender, Timed
from benchmarks.glmnet import glmnet
from benchmarks.problems import JUDGED_TARGETS, Problem


def jaxreg(problem: Problem, tol: float | None, **options: Any) -> Any:
    options |= {"tol": tol, "progress": False, "offset": problem.offset}
    arguments = problem.X, problem.y, problem.loss, jr.elastic_net(problem.l1_ratio), problem.lams
    if problem.folds is None:
        path = jr.path(*arguments, **options)
    else:
        path = jr.cross_validate(*arguments, problem.folds, **options).path
    return path.coef, path.intercept


def lasso_paths(problem: Problem, tol: float | None) -> Any:
    """scikit-learn's ``lasso_path``, on one Gram matrix for all targets where X is tall."""
    from sklearn.linear_model import lasso_path

    Y = problem.y.reshape(len(problem.y), -1)
    x_mean, y_mean = problem.X.mean(axis=0), Y.mean(axis=0)
    X, Y = np.asfortranarray(problem.X - x_mean), np.asfortranarray(Y - y_mean)
    gram, products = (X.T @ X, Y.T @ X) if len(X) > X.shape[1] else (False, [None] * Y.shape[1])

    def solve(y: np.ndarray, Xy: Any) -> np.ndarray:
        options = {"precompute": gram, "Xy": Xy, "check_input": False, "max_iter": 10**5}
        return lasso_path(X, y, alphas=problem.lams, tol=tol or 1e-4, **options)[1]

    with ThreadPoolExecutor(CORES) as pool:
        coef = np.stack(list(pool.map(solve, Y.T, products))).T
    return coef, y_mean - x_mean @ coef


def lasso_cv(problem: Problem, tol: float | None, jobs: int) -> Timed:
    """``LassoCV`` returns no path, so the one that is judged is computed off the clock."""
    from sklearn.linear_model import LassoCV
    from sklearn.model_selection import PredefinedSplit

    start = time.perf_counter()
    if problem.folds is not None:
        options = {"cv": PredefinedSplit(problem.folds), "n_jobs": jobs, "max_iter": 10**5}
        LassoCV(alphas=problem.lams, tol=tol or 1e-4, **options).fit(problem.X, problem.y)
    seconds = time.perf_counter() - start
    return Timed(lasso_paths(problem, tol), seconds)


def ridge_cv(problem: Problem, tol: float | None) -> Timed:
    """``RidgeCV``, by leave-one-out. It too returns no path."""
    from sklearn.linear_model import Ridge, RidgeCV

    X, y, alphas = problem.X, problem.y, len(problem.y) * problem.lams
    start = time.perf_counter()
    RidgeCV(alphas, alpha_per_target=True).fit(X, y)
    seconds = time.perf_counter() - start
    fits = [Ridge(alpha).fit(X, y[:, :JUDGED_TARGETS]) for alpha in alphas]
    return Timed(([fit.coef_.T for fit in fits], [fit.intercept_ for fit in fits]), seconds)


_SKLEARN = ("sklearn.linear_model",)
GLMNET = Contender("glmnet", glmnet)
_LASSO_PATH = Contender("scikit-learn lasso_path", lasso_paths, _SKLEARN)
_LASSO_CV = [
    Contender(f"scikit-learn LassoCV, n_jobs={n}", functools.partial(lasso_cv, jobs=n), _SKLEARN)
    for n in sorted({1, CORES})
]
PEERS = {
    "tall-cv": [*_LASSO_CV, GLMNET],
    "logistic-cv": [GLMNET],
    "many-lasso": [_LASSO_PATH, GLMNET],
    "many-ridge": [Contender("scikit-learn RidgeCV", ridge_cv, _SKLEARN, has_tolerance=False)],
    "wide-cv": [GLMNET],
    "wide-path": [GLMNET, _LASSO_PATH],
    "sparse-path": [GLMNET],
}


def path_alone(problem: Problem) -> Problem:
    y = problem.y[:, :JUDGED_TARGETS] if problem.y.ndim == 2 else problem.y
    return dataclasses.replace(problem, y=y, folds=None)


def with_optimum(problem: Problem) -> Problem:
    """Take as the optimum a path whose duality gap is 10⁴ times below the accuracy asked for."""
    tight = jaxreg(path_alone(problem), 1e-10)
    return dataclasses.replace(problem, optimum=problems.objectives(problem, *tight))


def make(name: str, **draw: Any) -> Problem:
    problem = problems.make(name, **draw)
    return with_optimum(problem) if draw else problem


def case(name: str, make: Any, peers: list[Contender], floor: Any = None) -> Case:
    def error(problem: Problem, output: Any) -> float:
        return problems.excess(problem, *output)

    contenders = Contender("jaxreg", jaxreg), *peers
    return Case(name, make, error, problems.ACCURACY, contenders, path_alone, floor)


CASES = [
    case(name, functools.partial(make, name), peers, floors.of_sweep)
    for name, peers in PEERS.items()
]
