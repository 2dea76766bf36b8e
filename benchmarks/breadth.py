"""Twelve models beyond the elastic net, each beside the library that specializes in it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.special

import jaxreg as jr
from benchmarks import external
from benchmarks.case import OURS, Answer, Case, Contender
from benchmarks.problems import ACCURACY, correlated_design, sparse_design

GROUP_SIZE, QUANTILE, RANK = 10, 0.8, 5
L2_RADIUS, L1_RADIUS = 0.4, 4.0


class Regularizer(NamedTuple):
    """A penalty as jaxreg takes it, and as the judge computes it in NumPy."""

    build: Callable[[int], Any]  # for a count of columns
    value: Callable[[np.ndarray], Any] = lambda w: 0.0
    dual_norm: Callable[[np.ndarray], Any] | None = None  # of the null gradient, for the first λ
    miss: Callable[[np.ndarray], Any] = lambda w: 0.0  # of its constraint


def slope_weights(columns: int) -> np.ndarray:
    """Benjamini and Hochberg's sequence, for a false discovery rate of 0.1."""
    return scipy.special.ndtri(1 - 0.05 * np.arange(1, columns + 1) / columns)


def _ranked(w: np.ndarray) -> np.ndarray:
    return -np.sort(-abs(w))


def _group_norms(w: np.ndarray) -> np.ndarray:
    return np.linalg.norm(w.reshape(-1, GROUP_SIZE), axis=1)


RIDGE = Regularizer(lambda p: jr.l2(), lambda w: np.sum(w**2) / 2)
LASSO = Regularizer(lambda p: jr.l1(), lambda w: abs(w).sum(), lambda g: abs(g).max())
L2_BALL = Regularizer(
    lambda p: jr.l2_ball(radius=L2_RADIUS), miss=lambda w: np.linalg.norm(w) / L2_RADIUS - 1
)
L1_BALL = Regularizer(lambda p: jr.l1_ball(L1_RADIUS), miss=lambda w: abs(w).sum() / L1_RADIUS - 1)
SLOPE = Regularizer(
    lambda p: jr.slope(slope_weights(p)),
    lambda w: _ranked(w) @ slope_weights(len(w)),
    lambda g: np.max(_ranked(g).cumsum() / slope_weights(len(g)).cumsum()),
)
FUSED = LASSO._replace(
    build=lambda p: jr.l1() + jr.total_variation(),
    value=lambda w: abs(w).sum() + abs(np.diff(w)).sum(),
)
ZERO_SUM = LASSO._replace(
    build=lambda p: jr.l1() + jr.linear_constraint(np.ones(p), 0, 0), miss=lambda w: abs(w.sum())
)
NUCLEAR = Regularizer(
    lambda p: jr.nuclear_norm(), lambda w: np.linalg.norm(w, "nuc"), lambda g: np.linalg.norm(g, 2)
)
GROUPS = Regularizer(
    lambda p: jr.group_lasso(np.arange(p) // GROUP_SIZE),
    lambda w: _group_norms(w).sum(),
    lambda g: _group_norms(g).max(),
)

LOSSES = {
    "squared": lambda y, z: (y - z) ** 2 / 2,
    "logistic": lambda y, z: np.logaddexp(0, z) - y * z,
    "squared_hinge": lambda y, z: np.maximum(1 + (1 - 2 * y) * z, 0) ** 2,
    "quantile": lambda y, z: (y - z) * (QUANTILE - (y < z)),
    "multinomial": lambda y, z: np.logaddexp.reduce(z, axis=1) - z[np.arange(len(y)), y],
}


class Model(NamedTuple):
    loss: str
    regularizer: Regularizer
    rows: int
    columns: int
    peer: Contender
    n_lams: int = 1  # a single λ is 1/rows, which is scikit-learn's C = 1
    depth: float = 0.02  # the last λ over the first
    is_text: bool = False
    outputs: int = 1  # classes or targets


class Problem(NamedTuple):
    name: str
    X: Any
    y: np.ndarray
    lams: np.ndarray
    best: Any = None  # the least objective at each λ


def _truth(rng: np.random.Generator, model: Model, columns: int) -> np.ndarray:
    """Runs of neighbouring columns matter, unless the coefficients are a matrix."""
    if model.regularizer is NUCLEAR:
        return rng.normal(size=(columns, RANK)) @ rng.normal(size=(RANK, model.outputs))
    if model.loss == "multinomial":
        return rng.normal(size=(columns, model.outputs))
    runs = np.zeros((columns // GROUP_SIZE, GROUP_SIZE))
    chosen = rng.choice(len(runs), len(runs) // 10 if model.is_text else 5, replace=False)
    runs[chosen] = rng.normal(size=(len(chosen), 1 if model.regularizer is FUSED else GROUP_SIZE))
    return runs.ravel()


def _targets(rng: np.random.Generator, loss: str, signal: np.ndarray) -> np.ndarray:
    if loss == "multinomial":
        return np.argmax(3 * signal + rng.gumbel(size=signal.shape), axis=1)
    if loss in ("logistic", "squared_hinge"):
        return 1.0 * (2 * signal + rng.logistic(size=signal.shape) > 0)
    noise = rng.standard_t(3, signal.shape) if loss == "quantile" else rng.normal(size=signal.shape)
    y = signal + noise / 2
    return y - y.mean(axis=0)  # for the peers that fit no intercept


def draw(name: str, seed: int = 0, rho: float = 0.7, **sizes: int) -> Problem:
    model, rng = MODELS[name]._replace(**sizes), np.random.default_rng(seed)
    shape = model.rows, model.columns
    X = sparse_design(rng, *shape).tocsr() if model.is_text else correlated_design(rng, *shape, rho)
    signal = X @ _truth(rng, model, model.columns)
    y = _targets(rng, model.loss, (signal - signal.mean(axis=0)) / signal.std(axis=0))
    lams = np.array([1 / model.rows])
    if model.regularizer.dual_norm:
        is_quantile = model.loss == "quantile"
        slopes = QUANTILE - (y < np.quantile(y, QUANTILE)) if is_quantile else y - y.mean(axis=0)
        first = model.regularizer.dual_norm(X.T @ slopes / model.rows)
        lams = first * np.geomspace(1, model.depth, model.n_lams)
    return Problem(name, X, y, lams)


def make(name: str, **options: Any) -> Problem:
    problem = draw(name, **options)
    return problem._replace(best=objectives(problem, *jaxreg_fits(problem, 1e-10).output))


def objectives(problem: Problem, coefs: Any, intercepts: Any) -> np.ndarray:
    model, values = MODELS[problem.name], []
    for lam, coef, intercept in zip(problem.lams, coefs, intercepts, strict=True):
        loss = LOSSES[model.loss](problem.y, problem.X @ coef + intercept).sum() / len(problem.y)
        values.append(loss + lam * model.regularizer.value(coef))
    return np.array(values)


def error(problem: Problem, fits: tuple[Any, Any]) -> float:
    """The worst excess objective as a share of that at 0, or the worst miss of a constraint."""
    at_zero = objectives(problem, *map(np.zeros_like, fits))[0]
    misses = map(MODELS[problem.name].regularizer.miss, fits[0])
    return float(max(*(objectives(problem, *fits) - problem.best) / at_zero, *misses))


def jaxreg_fits(problem: Problem, tol: float | None) -> Answer:
    name, X, y, lams, _ = problem
    model = MODELS[name]
    loss = jr.losses.Quantile(QUANTILE) if model.loss == "quantile" else model.loss
    penalty = model.regularizer.build(X.shape[1])
    if len(lams) > 1:
        path = jr.path(X, y, loss, penalty, lams, tol=tol)
        return Answer((path.coef, path.intercept), path)
    fit = jr.fit(X, y, loss, lams[0] * penalty, tol=tol)
    return Answer(([fit.coef], [fit.intercept]), fit)


def jaxopt_ball(problem: Problem, tol: None) -> Answer:
    import jax
    import jaxopt

    def loss(w: Any, X: Any, y: Any) -> Any:
        return LOSSES["squared"](y, X @ w).mean()

    solver = jaxopt.ProjectedGradient(loss, jaxopt.projection.projection_l2_ball)
    with jax.enable_x64(True):
        found = solver.run(np.zeros(problem.X.shape[1]), L2_RADIUS, problem.X, problem.y)
        return Answer(([np.asarray(found.params)], [0.0]))


def cvxpy_zero_sum(problem: Problem, tol: None) -> Answer:
    import cvxpy as cp

    _, X, y, lams, _ = problem
    w, lam = cp.Variable(X.shape[1]), cp.Parameter(nonneg=True)
    objective = cp.sum_squares(y - X @ w) / (2 * len(y)) + lam * cp.norm1(w)
    task, path = cp.Problem(cp.Minimize(objective), [cp.sum(w) == 0]), []
    for lam.value in lams:
        task.solve()
        path.append(w.value)
    return Answer((path, np.zeros(len(lams))))


def sklearn_classifier(problem: Problem, tol: None) -> Answer:
    from sklearn.linear_model import LogisticRegression
    from sklearn.svm import LinearSVC

    is_svm = MODELS[problem.name].loss == "squared_hinge"
    model = LinearSVC() if is_svm else LogisticRegression(max_iter=1000)
    model.fit(problem.X, problem.y)
    return Answer(([model.coef_.T.squeeze()], [model.intercept_.squeeze()]))


def _elsewhere(name: str, function: str, setting: Any = None) -> Contender:
    return Contender(name, functools.partial(external.specialist, function, setting))


_JAXOPT = Contender("jaxopt", jaxopt_ball, ("jaxopt",))
_CVXPY = Contender("cvxpy", cvxpy_zero_sum, ("cvxpy",))
_SKLEARN = Contender("scikit-learn", sklearn_classifier, ("sklearn.linear_model", "sklearn.svm"))
_QUANTREG = Contender("quantreg", functools.partial(external.quantreg, QUANTILE))
_SPGL1 = _elsewhere("SPGL1", "spgl1_ball", L1_RADIUS)
_SORTEDL1 = _elsewhere("sortedl1", "sortedl1_path", slope_weights(5_000))
_ADELIE = _elsewhere("adelie", "adelie_path", GROUP_SIZE)
_SPAMS = _elsewhere("SPAMS", "spams_path")
MODELS = {
    "ball-ridge": Model("squared", L2_BALL, 5_000, 500, _JAXOPT),
    "ball-lasso": Model("squared", L1_BALL, 500, 5_000, _SPGL1),
    "slope-path": Model("squared", SLOPE, 500, 5_000, _SORTEDL1, n_lams=50),
    "fused-path": Model("squared", FUSED, 500, 2_000, _SPAMS, n_lams=30),
    "zero-sum-path": Model("squared", ZERO_SUM, 300, 500, _CVXPY, n_lams=30),
    "nuclear-path": Model("squared", NUCLEAR, 2_000, 200, _SPAMS, n_lams=20, outputs=100),
    "group-path": Model("squared", GROUPS, 2_000, 10_000, _ADELIE, n_lams=50),
    "group-logistic": Model("logistic", GROUPS, 2_000, 2_000, _ADELIE, n_lams=50, depth=0.05),
    "quantile-path": Model("quantile", LASSO, 10_000, 100, _QUANTREG, n_lams=20, depth=0.01),
    "softmax-probe": Model("multinomial", RIDGE, 10_000, 256, _SKLEARN, outputs=50),
    "text-logistic": Model("logistic", RIDGE, 20_000, 50_000, _SKLEARN, is_text=True),
    "text-svm": Model("squared_hinge", RIDGE, 20_000, 50_000, _SKLEARN, is_text=True),
}
CASES = [
    Case(
        name,
        functools.partial(make, name),
        error,
        ACCURACY,
        (Contender(OURS, jaxreg_fits), model.peer),
        is_drawn=True,
    )
    for name, model in MODELS.items()
]
