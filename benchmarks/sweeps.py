"""Paths and cross-validation: the problems of problems.py."""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import jaxreg as jr
from benchmarks import problems
from benchmarks.case import CORES, OURS, Answer, Case, Contender
from benchmarks.external import glmnet
from benchmarks.problems import JUDGED_TARGETS, Problem


def jaxreg(problem: Problem, tol: float | None, **options: Any) -> Answer:
    options |= {"tol": tol, "offset": problem.offset}
    ratio = problem.l1_ratio
    penalty = jr.l1() if ratio == 1 else jr.l2() if ratio == 0 else jr.elastic_net(ratio)
    arguments = problem.X, problem.y, problem.loss, penalty, problem.lams
    if problem.folds is None:
        result = path = jr.path(*arguments, **options)
    else:
        result = jr.cross_validate(*arguments, problem.folds, **options)
        path = result.path
    return Answer((path.coef, path.intercept), result)


def lasso_paths(problem: Problem, tol: float | None) -> Answer:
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
    return Answer((coef, y_mean - x_mean @ coef))


def lasso_cv(problem: Problem, tol: float | None, jobs: int) -> Answer:
    """``LassoCV`` returns no path, so the one that is judged is the rehearsal's."""
    from sklearn.linear_model import LassoCV
    from sklearn.model_selection import PredefinedSplit

    if problem.folds is None:
        return lasso_paths(problem, tol)
    options = {"cv": PredefinedSplit(problem.folds), "n_jobs": jobs, "max_iter": 10**5}
    LassoCV(alphas=problem.lams, tol=tol or 1e-4, **options).fit(problem.X, problem.y)
    return Answer(None)


def ridge_cv(problem: Problem, tol: float | None) -> Answer:
    """``RidgeCV``, by leave-one-out. It too returns no path."""
    from sklearn.linear_model import Ridge, RidgeCV

    X, y, alphas = problem.X, problem.y, len(problem.y) * problem.lams
    if problem.folds is None:
        fits = [Ridge(alpha).fit(X, y) for alpha in alphas]
        return Answer(([fit.coef_.T for fit in fits], [fit.intercept_ for fit in fits]))
    RidgeCV(alphas, alpha_per_target=True).fit(X, y)
    return Answer(None)


_SKLEARN = ("sklearn.linear_model",)
GLMNET = Contender("glmnet", glmnet, digits=7)
_LASSO_PATH = Contender("scikit-learn lasso_path", lasso_paths, _SKLEARN)
_LASSO_CV = [
    Contender(f"scikit-learn LassoCV, n_jobs={n}", functools.partial(lasso_cv, jobs=n), _SKLEARN)
    for n in sorted({1, CORES})
]
PEERS = {
    "tall-cv": [*_LASSO_CV, GLMNET],
    "logistic-cv": [GLMNET],
    "many-lasso": [_LASSO_PATH, GLMNET],
    "many-ridge": [Contender("scikit-learn RidgeCV", ridge_cv, _SKLEARN, digits=None)],
    "wide-cv": [GLMNET],
    "wide-path": [GLMNET, _LASSO_PATH],
    "sparse-path": [GLMNET],
}


def path_alone(problem: Problem) -> Problem:
    y = problem.y[:, :JUDGED_TARGETS] if problem.y.ndim == 2 else problem.y
    return dataclasses.replace(problem, y=y, folds=None)


def with_optimum(problem: Problem) -> Problem:
    """Take as the optimum a path whose duality gap is 10⁴ times below the accuracy asked for."""
    tight = jaxreg(path_alone(problem), 1e-10).output
    return dataclasses.replace(problem, optimum=problems.objectives(problem, *tight))


def make(name: str, **draw: Any) -> Problem:
    problem = problems.make(name, **draw)
    return with_optimum(problem) if draw else problem


def case(name: str, make: Any, peers: list[Contender], is_drawn: bool = False) -> Case:
    def error(problem: Problem, output: Any) -> float:
        return problems.excess(problem, *output)

    contenders = Contender(OURS, jaxreg), *peers
    return Case(name, make, error, problems.ACCURACY, contenders, path_alone, is_drawn)


CASES = [
    case(name, functools.partial(make, name), peers, is_drawn=True) for name, peers in PEERS.items()
]
