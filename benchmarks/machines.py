"""Support vector classifiers: a cross-validated grid of C, and one fit."""

import functools
from typing import Any, NamedTuple

import numpy as np

import jaxreg as jr
from benchmarks.case import CORES, OURS, Answer, Case, Contender
from benchmarks.problems import ACCURACY, correlated_design

KERNEL_ACCURACY = 1e-4  # SVC keeps its kernel in float32, and reaches 1e-6 at no tolerance


class Labelled(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    Cs: np.ndarray  # rising
    folds: np.ndarray | None
    gamma: float | None  # of an RBF kernel; None for LinearSVC, which here has no intercept
    best: Any = None  # the objective at each C


def make(has_kernel: bool, is_grid: bool) -> Labelled:
    """3,000 × 20 with a curved boundary, or 20,000 × 100 with a flat one; 10 C and 5 folds."""
    rng, (rows, features) = np.random.default_rng(0), (3_000, 20) if has_kernel else (20_000, 100)
    X = correlated_design(rng, rows, features)
    signal = X @ rng.normal(size=features) + 3 * has_kernel * X[:, 0] * X[:, -1]
    y = (4 * signal / signal.std() + rng.logistic(size=rows) > 0).astype(int)
    Cs = (
        (np.geomspace(0.1, 100, 10) if has_kernel else np.geomspace(1e-4, 10, 10))
        if is_grid
        else np.ones(1)
    )
    problem = Labelled(X, y, Cs, None, 1 / features if has_kernel else None)
    # The certificate proves these values; a peer that disagreed would fail, or get below them.
    best = objectives(problem, ours(problem, 1e-11).output)
    return problem._replace(folds=np.arange(rows) % 5 if is_grid else None, best=best)


def objectives(problem: Labelled, output: Any) -> np.ndarray:
    from sklearn.metrics.pairwise import rbf_kernel

    coef, intercept = map(np.asarray, output)
    z = coef @ (rbf_kernel(problem.X, gamma=problem.gamma) if problem.gamma else problem.X.T)
    hinge = np.maximum(1 - (2 * problem.y - 1) * (z + intercept[:, None]), 0)
    loss, size = (hinge, coef * z) if problem.gamma else (hinge**2, coef**2)
    return loss.mean(axis=1) + size.sum(axis=1) / (2 * len(problem.y) * problem.Cs)


def excess(problem: Labelled, output: Any) -> float:
    """As a share of the objective at 0, which is 1."""
    return float(np.abs(objectives(problem, output) - problem.best).max())


def ours(problem: Labelled, tol: float | None) -> Answer:
    X, y, Cs, folds, gamma, _ = problem
    loss, lams = "hinge" if gamma else "squared_hinge", 1 / (len(y) * Cs)
    options = {"kernel": jr.Kernel(gamma=gamma)} if gamma else {"fit_intercept": False}
    if len(Cs) == 1:
        fit = jr.fit(X, y, loss, lams[0] * jr.l2(), tol=tol, **options)
        return Answer(([fit.coef], [fit.intercept]), fit)
    if folds is None:
        result = path = jr.path(X, y, loss, jr.l2(), lams, tol=tol, **options)
    else:
        options["score"] = "misclassification"
        result = jr.cross_validate(X, y, loss, jr.l2(), lams, folds, tol=tol, **options)
        path = result.path
    return Answer((path.coef, path.intercept), result)


def theirs(problem: Labelled, tol: float | None) -> Answer:
    """``GridSearchCV`` keeps no path, so the one that is judged is the rehearsal's."""
    from joblib import parallel_config
    from sklearn.model_selection import GridSearchCV, PredefinedSplit
    from sklearn.svm import SVC, LinearSVC

    X, y, Cs, folds, gamma, _ = problem
    model = SVC(gamma=gamma) if gamma else LinearSVC(fit_intercept=False)
    model.set_params(tol=tol or model.tol)
    if folds is not None:
        with parallel_config("threading"):  # both solvers release the interpreter's lock
            GridSearchCV(model, {"C": Cs}, cv=PredefinedSplit(folds), n_jobs=CORES).fit(X, y)
        return Answer(None)
    coef, intercept = np.zeros((len(Cs), X.shape[0 if gamma else 1])), np.zeros(len(Cs))
    for i, C in enumerate(Cs):
        model.set_params(C=C).fit(X, y)
        if gamma:
            coef[i, model.support_], intercept[i] = model.dual_coef_[0], model.intercept_[0]
        else:
            coef[i] = model.coef_[0]
    return Answer((coef, intercept))


CASES = [
    Case(
        name + "-cv" * is_grid,
        functools.partial(make, name == "svc", is_grid),
        excess,
        KERNEL_ACCURACY if name == "svc" else ACCURACY,
        (
            Contender(OURS, ours),
            Contender(
                f"scikit-learn {'GridSearchCV' if is_grid else peer}", theirs, ("sklearn.svm",)
            ),
        ),
        lambda problem: problem._replace(folds=None),
    )
    for name, peer in (("svc", "SVC"), ("linear-svc", "LinearSVC"))
    for is_grid in (True, False)
]
