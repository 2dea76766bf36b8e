"""Seeded problems with awkward columns, and a judge of their fits in extended precision."""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import cvxpy as cp
import jax
import numpy as np
import scipy.linalg
import scipy.sparse
from penalty_cases import centred, lower_positive_part, positive_part, softplus
from support import QUANTILE, cvx_loss

import jaxreg as jr

ROWS, COLUMNS = 60, 8
LOSSES = {
    "squared": lambda y, z: (y - z) ** 2 / 2,
    "logistic": lambda y, z: np.logaddexp(0, (1 - 2 * y) * z),
    "poisson": lambda y, z: np.exp(z) - y * z + y * np.log(np.maximum(y, 1)) - y,
    "huber": lambda y, z: np.where(abs(y - z) < 1, (y - z) ** 2 / 2, abs(y - z) - 0.5),
    "squared_hinge": lambda y, z: np.maximum(1 - (2 * y - 1) * z, 0) ** 2,
    "hinge": lambda y, z: np.maximum(1 - (2 * y - 1) * z, 0),
    QUANTILE: lambda y, z: np.maximum(0.8 * (y - z), 0.2 * (z - y)),
}
ORDINARY = "plain", "repeats"
KINDS = *ORDINARY, "outliers", "means", "times", "units", "one unit", "few rows", "correlated"
GROUPS, SHIFTED = np.arange(COLUMNS) // 2, (np.arange(COLUMNS) + 1) // 2
FACTORS, FALLING = np.r_[0, 0, np.ones(COLUMNS - 2)], np.linspace(2, 0.25, COLUMNS)
FIRST, SECOND = (np.diff(np.eye(COLUMNS), order, axis=0) for order in (1, 2))


class Definition(NamedTuple):
    """A penalty beside its cost and its constraints in cvxpy, and a map into its set."""

    penalty: jr.Penalty
    cost: Callable = lambda w: cp.Constant(0)
    constraints: Callable = lambda w: []
    repair: Callable = lambda w: w
    outputs: tuple = ()
    touching: Callable | None = (
        None  # for a nonconvex one, (coef, λ) ↦ a convex one that touches it
    )


def groups(w, ids=GROUPS):
    return sum(cp.norm2(w[ids == k]) for k in np.unique(ids))


def ball(penalty, order):
    def repair(w):
        return w / max((abs(w) ** order).sum() ** (1 / order), 1)

    return Definition(penalty, constraints=lambda w: [cp.norm(w, order) <= 1], repair=repair)


def concave(penalty, slope):
    """slope(|w|/λ) is its derivative, which is 0 from 4 on."""

    def touching(coef, lam):
        ratios = abs(coef) / lam
        grid = np.linspace(0, np.minimum(ratios, 4), 200)
        level = lam * np.trapezoid(slope(grid), grid, axis=0).sum() - slope(ratios) @ abs(coef)
        return Definition(penalty, lambda w: slope(ratios) @ cp.abs(w) + level)

    return Definition(penalty, touching=touching)


def on_support(coef, lam):
    assert np.count_nonzero(coef) <= 3
    is_used = coef != 0
    return Definition(None, constraints=lambda w: [w[~is_used] == 0], repair=is_used.__mul__)


def onto_simplex(w):
    return np.maximum(w, 0) / np.maximum(w, 0).sum()


PENALTIES = {
    "lasso": Definition(jr.l1(), cp.norm1),
    "net": Definition(jr.elastic_net(0.5), lambda w: cp.norm1(w) / 2 + cp.sum_squares(w) / 4),
    "ridge": Definition(jr.l2(), lambda w: cp.sum_squares(w) / 2),
    "none": Definition(0 * jr.l1()),
    "partly free": Definition(jr.l1(FACTORS), lambda w: FACTORS @ cp.abs(w)),
    "positive": Definition(
        jr.l1() + jr.nonnegative(), cp.norm1, lambda w: [w >= 0], lambda w: np.maximum(w, 0)
    ),
    "box": Definition(
        jr.box(-0.5, 0.5),
        constraints=lambda w: [cp.abs(w) <= 0.5],
        repair=lambda w: w.clip(-0.5, 0.5),
    ),
    "groups": Definition(jr.group_lasso(GROUPS), groups),
    "sparse groups": Definition(
        jr.sparse_group_lasso(GROUPS), lambda w: (groups(w) + cp.norm1(w)) / 2
    ),
    "multi-task": Definition(jr.multi_task(), lambda w: cp.sum(cp.norm(w, axis=1)), outputs=(2,)),
    "mcp": concave(jr.mcp(3), lambda ratio: np.maximum(1 - ratio / 3, 0)),
    "scad": concave(jr.scad(3.7), lambda ratio: np.clip((3.7 - ratio) / 2.7, 0, 1)),
    "slope": Definition(jr.slope(FALLING), lambda w: cp.dotsort(cp.abs(w), FALLING)),
    "total variation": Definition(jr.total_variation(), cp.tv),
    "fused": Definition(jr.total_variation() + jr.l1(), lambda w: cp.tv(w) + cp.norm1(w)),
    "nuclear": Definition(jr.nuclear_norm(), cp.normNuc, outputs=(2,)),
    "tikhonov": Definition(jr.tikhonov(FIRST.T @ FIRST), lambda w: cp.sum_squares(FIRST @ w) / 2),
    "l1 ball": ball(jr.l1_ball(1), 1),
    "l2 ball": ball(jr.l2_ball(radius=1), 2),
    "simplex": Definition(
        jr.simplex(), constraints=lambda w: [w >= 0, cp.sum(w) == 1], repair=onto_simplex
    ),
    "k sparse": Definition(jr.k_sparse(3), touching=on_support),
    "own smooth": Definition(jr.custom_penalty(softplus), lambda w: cp.sum(cp.logistic(w))),
    "own prox": Definition(
        jr.custom_penalty(positive_part, lower_positive_part), lambda w: cp.sum(cp.pos(w))
    ),
    "own set": Definition(
        jr.custom_constraint(centred), constraints=lambda w: [cp.sum(w) == 0], repair=centred
    ),
    "monotone": Definition(
        jr.monotone(), constraints=lambda w: [cp.diff(w) >= 0], repair=np.maximum.accumulate
    ),
    "trend": Definition(jr.compose(jr.l1(), SECOND), lambda w: cp.norm1(SECOND @ w)),
    "zero sum": Definition(
        jr.l1() + jr.linear_constraint(np.ones(COLUMNS), 0, 0),
        cp.norm1,
        lambda w: [cp.sum(w) == 0],
        centred,
    ),
    "overlapping": Definition(
        jr.group_lasso(GROUPS) + jr.group_lasso(SHIFTED), lambda w: groups(w) + groups(w, SHIFTED)
    ),
}

SETS = (
    "none",
    "box",
    "l1 ball",
    "l2 ball",
    "simplex",
    "k sparse",
    "own set",
    "monotone",
)  # with no λ
# The core calls Python for these, so a fit that uses up the default budget takes most of a minute.
CALLED_BACK = "nuclear", "own smooth", "own prox", "own set"


def budget(loss):
    """On the JAX engine, a fit that takes more steps than these takes long and then fails."""
    return 300 if loss in ("hinge", QUANTILE) else 30


@functools.partial(jax.jit, static_argnames="loss")
def traced_fit(X, y, loss, penalty, weights):
    return jr.fit(X, y, loss, penalty, sample_weight=weights, max_steps=budget(loss))


class Case:
    """What is not given is drawn from the seed."""

    def __init__(self, seed, name=None, loss=None, dtype=None, entry=None):
        rng = np.random.default_rng(seed)

        def pick(options):
            return list(options)[rng.integers(len(options))]

        self.seed, self.kind, self.layout = seed, pick(KINDS), "C" if name else pick("CFS")
        self.name, self.loss = name or pick(PENALTIES), loss or pick(LOSSES)
        self.dtype = dtype or pick([np.float64, np.float64, np.float32])
        self.entry, self.definition = entry or pick(["fit", "path"]), PENALTIES[self.name]
        self.fit_intercept = rng.random() < 0.7 or self.entry == "jit"
        self.lam = float(self.dtype(10 ** rng.uniform(-3.5, -1)))
        self.weights = rng.integers(0, 4, ROWS) * 1.0 if rng.random() < 0.3 else np.ones(ROWS)
        X = rng.normal(size=(ROWS, COLUMNS))
        y = self._targets(rng, X[:, 0] - X[:, 1] + X[:, 2] / 2)
        self._spoil(rng, X, y.reshape(ROWS, -1)[:, 0])
        self.X, self.y = X.astype(self.dtype), y.astype(self.dtype)

    def _targets(self, rng, z):
        z = np.broadcast_to(z, (*self.definition.outputs, ROWS)).T
        if self.loss in ("logistic", "squared_hinge", "hinge"):
            y = 1.0 * (z + 2 * rng.logistic(size=z.shape) > 0)
            y[0], y[1] = 0, 1  # so that a few rows have both classes
            return y
        return rng.poisson(np.exp(z / 2)) if self.loss == "poisson" else rng.normal(z)

    def _spoil(self, rng, X, y):
        size = 10 ** rng.uniform(2, 5 if self.dtype == np.float32 else 10)
        match self.kind:
            case "repeats":
                X[:, 3] = X[:, 2]
            case "outliers":
                X[y.argmax(), 0] = X[y.argmin(), 1] = size
            case "means":
                X[:, :2] += size
            case "times":
                X[:, :2] += size * rng.random((ROWS, 1))
            case "units":
                X *= size ** rng.uniform(-1, 1, COLUMNS)
            case "one unit":
                X[:, rng.integers(COLUMNS)] *= size ** rng.choice([-1, 1])
            case "few rows":  # fewer than the columns
                self.weights = 1.0 * (np.arange(ROWS) < 6)
            case "correlated":
                X += size**0.5 * rng.normal(size=(ROWS, 1))
                X[0] *= 100

    @property
    def is_slow(self):
        return self.name in CALLED_BACK and self.kind not in ORDINARY

    def __str__(self):
        choices = self.loss, self.kind, self.name, self.dtype.__name__, self.entry
        return f"{self.seed}: {', '.join(map(str, choices))}"

    def fit(self, method="auto"):
        penalty = self.definition.penalty
        if self.entry == "jit":
            with jax.enable_x64(self.dtype == np.float64):
                fit = traced_fit(self.X, self.y, self.loss, self.lam * penalty, self.weights)
                return jax.device_get(fit)
        X = scipy.sparse.csr_array(self.X) if self.layout == "S" else self.X.copy(self.layout)
        weights = self.weights.astype(self.dtype)
        options = {"sample_weight": weights, "fit_intercept": self.fit_intercept, "method": method}
        options["max_steps"] = budget(self.loss) if method == "products" else None
        if method != "products" and self.is_slow:
            options["max_steps"] = 8
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", jr.ConvergenceWarning)
            if self.entry == "fit" or self.name in SETS:
                return jr.fit(X, self.y, self.loss, self.lam * penalty, **options)
            lams = self.lam * np.array([10, 3, 1])
            return jr.path(X, self.y, self.loss, penalty, lams, **options)[2]

    def objective(self, coef, intercept):
        """Above the loss's infimum."""
        X, y, w = (np.asarray(v, np.longdouble) for v in (self.X, self.y, coef))
        used = self.weights > 0
        with np.errstate(all="ignore"):
            rows = LOSSES[self.loss](y[used], X[used] @ w + intercept).reshape(used.sum(), -1)
        cost = self.definition.cost(cp.Constant(w.astype(float))).value
        return np.average(rows.sum(axis=1), weights=self.weights[used]) + self.lam * cost

    def rival(self):
        """The least objective that cvxpy finds, in variables that undo the ill conditioning."""
        used, definition = self.weights > 0, self.definition
        A = np.c_[self.X, np.ones(ROWS)][used, : COLUMNS + self.fit_intercept].astype(float)
        typical = A[np.abs(A).max(axis=1) <= 50 * np.median(np.abs(A).max(axis=1))]
        R = np.linalg.qr(np.r_[typical, 1e-2 * np.eye(A.shape[1])], mode="r")
        basis = scipy.linalg.solve_triangular(R, np.eye(len(R)))
        u = cp.Variable((len(R), *definition.outputs))
        w, z = basis[:COLUMNS] @ u, (A.astype(np.longdouble) @ basis).astype(float) @ u
        rows = cvx_loss(self.loss, self.y[used].astype(float), z)
        loss = cp.sum(self.weights[used] @ rows) / self.weights.sum()
        goal = cp.Minimize(loss + self.lam * definition.cost(w))
        try:
            tight = {"tol_gap_abs": 1e-12, "tol_gap_rel": 1e-12, "tol_feas": 1e-12}
            cp.Problem(goal, definition.constraints(w)).solve(cp.CLARABEL, **tight)
        except cp.SolverError:
            return np.inf
        if u.value is None:
            return np.inf
        x = basis.astype(np.longdouble) @ u.value
        return self.objective(definition.repair(x[:COLUMNS]), x[COLUMNS:].sum(axis=0))

    def excess(self, fit):
        """How far a fit is above the rival, or outside its set, as a share of its size."""
        coef = np.asarray(fit.coef, float)
        if self.definition.touching:
            self.definition = self.definition.touching(coef, self.lam)
        value = self.objective(coef, fit.intercept)
        eps = np.finfo(self.dtype).eps
        above = (value - self.rival()) / max(value, eps)
        # A row on its kink pays for the rounding of z in full, so an exact fit's J is not quite 0.
        if self.loss in ("hinge", QUANTILE) and value <= 64 * eps * self.objective(0 * coef, 0):
            above = 0
        outside = np.abs(self.definition.repair(coef) - coef).max() / max(
            np.abs(coef).max(), 1e-300
        )
        return float(max(above, outside))

    @property
    def tol(self):
        return 1e-9 if self.dtype == np.float64 else 1e-5
