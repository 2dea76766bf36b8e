"""Kernel ridge over many targets, each with its own cross-validated λ."""

from typing import Any, NamedTuple

import numpy as np

import jaxreg as jr
from benchmarks.case import OURS, Answer, Case, Contender
from benchmarks.problems import ACCURACY, correlated_design


class Targets(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    lams: np.ndarray
    folds: np.ndarray
    gamma: float  # of an RBF kernel; there is no intercept


def make(rows: int = 600, features: int = 50, targets: int = 200) -> Targets:
    """Smooth targets under more and more noise, with 20 λ and 5 folds."""
    rng = np.random.default_rng(0)
    X = correlated_design(rng, rows, features)
    signal = np.sin(X @ rng.normal(size=(features, targets)) / features**0.5)
    y = signal + np.geomspace(0.1, 3, targets) * rng.normal(size=signal.shape)
    return Targets(X, y, np.geomspace(1, 1e-6, 20), np.arange(rows) % 5, 1 / (2 * features))


def excess(problem: Targets, output: Any) -> float:
    """The largest duality gap, each target at its chosen λ, as a share of the objective at 0."""
    from sklearn.metrics.pairwise import rbf_kernel

    coef, lams = output
    miss = problem.y - rbf_kernel(problem.X, gamma=problem.gamma) @ coef - len(coef) * lams * coef
    return float(np.max((miss**2).sum(axis=0) / (problem.y**2).sum(axis=0)))


def ours(problem: Targets, tol: float | None) -> Answer:
    X, y, lams, folds, gamma = problem
    options = {"kernel": jr.Kernel(gamma=gamma), "fit_intercept": False, "keep_path": False}
    cv = jr.cross_validate(X, y, lams=lams, folds=folds, tol=tol, **options)
    return Answer((cv.best.coef, cv.lam_min), cv._replace(path=cv.best))  # all that is left of it


def theirs(problem: Targets, tol: float | None) -> Answer:
    from himalaya.kernel_ridge import KernelRidgeCV
    from sklearn.model_selection import PredefinedSplit

    X, y, lams, folds, gamma = problem
    options = {"kernel": "rbf", "kernel_params": {"gamma": gamma}, "cv": PredefinedSplit(folds)}
    model = KernelRidgeCV(len(y) * lams, **options).fit(X, y)
    return Answer((model.dual_coef_, model.best_alphas_ / len(y)))


_HIMALAYA = Contender("himalaya KernelRidgeCV", theirs, ("himalaya.kernel_ridge",), digits=None)
CASES = [Case("kernel-ridge", make, excess, ACCURACY, (Contender(OURS, ours), _HIMALAYA))]
