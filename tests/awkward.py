"""Seeded problems with awkward columns, and a judge of their fits in extended precision."""

import dataclasses
import warnings

import cvxpy as cp
import numpy as np
import scipy.linalg
import scipy.sparse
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
KINDS = "plain", "outliers", "means", "times", "units", "repeats"
PENALTIES = "lasso", "net", "ridge", "none", "partly free", "positive", "groups"
GROUPS = np.arange(COLUMNS) // 2


@dataclasses.dataclass
class Case:
    seed: int

    def __post_init__(self):
        rng = np.random.default_rng(self.seed)

        def pick(options):
            return list(options)[rng.integers(len(options))]

        self.loss, self.kind, self.name = pick(LOSSES), pick(KINDS), pick(PENALTIES)
        self.dtype, self.layout = pick([np.float64, np.float64, np.float32]), pick("CFS")
        self.fit_intercept, self.lam = rng.random() < 0.7, 10 ** rng.uniform(-3.5, -1)
        X = rng.normal(size=(ROWS, COLUMNS))
        z = X[:, 0] - X[:, 1] + X[:, 2] / 2
        y = z + rng.normal(size=ROWS)
        if self.loss in ("logistic", "squared_hinge", "hinge"):
            y = 1.0 * (z + 2 * rng.logistic(size=ROWS) > 0)
        y = rng.poisson(np.exp(z / 2)) if self.loss == "poisson" else y
        size = 10 ** rng.uniform(2, 5 if self.dtype == np.float32 else 10)
        if self.kind == "outliers":
            X[y.argmax(), 0] = X[y.argmin(), 1] = size
        X[:, :2] += size * {"means": 1, "times": rng.random((ROWS, 1))}.get(self.kind, 0)
        X *= size ** (rng.uniform(-1, 1, COLUMNS) * (self.kind == "units"))
        X[:, 3] = X[:, 2] if self.kind == "repeats" else X[:, 3]
        self.X, self.y = X.astype(self.dtype), y.astype(self.dtype)
        self.weights = rng.integers(0, 4, ROWS) if rng.random() < 0.3 else np.ones(ROWS)
        self.factors = np.r_[0, 0, np.ones(COLUMNS - 2)] ** (self.name == "partly free")
        self.ratio = {"net": 0.5, "ridge": 0}.get(self.name, 1)
        self.lam = float(self.dtype(self.lam)) * (self.name != "none")

    def __str__(self):
        return f"{self.seed}: {self.loss}, {self.kind}, {self.name}, {self.dtype.__name__}"

    def fit(self, entry="fit", **options):
        penalty = jr.elastic_net(self.ratio, self.factors if self.name == "partly free" else None)
        penalty = jr.group_lasso(GROUPS) if self.name == "groups" else penalty
        penalty += jr.nonnegative() if self.name == "positive" else 0
        X = scipy.sparse.csr_array(self.X) if self.layout == "S" else self.X.copy(self.layout)
        options |= {"sample_weight": self.weights, "fit_intercept": self.fit_intercept}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", jr.ConvergenceWarning)
            if entry == "fit":
                return jr.fit(X, self.y, self.loss, self.lam * penalty, **options)
            lams = self.lam * np.array([10, 3, 1])
            return jr.path(X, self.y, self.loss, penalty, lams, **options)[2]

    def objective(self, coef, intercept):
        """Above the loss's infimum."""
        X, y, w = (np.asarray(v, np.longdouble) for v in (self.X, self.y, coef))
        used = self.weights > 0
        size = self.factors @ (self.ratio * abs(w) + (1 - self.ratio) / 2 * w**2)
        size = np.sqrt(w[::2] ** 2 + w[1::2] ** 2).sum() if self.name == "groups" else size
        with np.errstate(all="ignore"):
            rows = LOSSES[self.loss](y[used], X[used] @ w + intercept)
        return np.average(rows, weights=self.weights[used]) + self.lam * size

    def rival(self):
        """The least objective that cvxpy finds, in variables that undo the ill conditioning."""
        used = self.weights > 0
        A = np.c_[self.X, np.ones(ROWS)][used, : COLUMNS + self.fit_intercept].astype(float)
        typical = A[np.abs(A).max(axis=1) <= 50 * np.median(np.abs(A).max(axis=1))]
        R = np.linalg.qr(np.r_[typical, 1e-2 * np.eye(A.shape[1])], mode="r")
        basis = scipy.linalg.solve_triangular(R, np.eye(len(R)))
        u = cp.Variable(len(R))
        w, z = basis[:COLUMNS] @ u, (A.astype(np.longdouble) @ basis).astype(float) @ u
        size = self.factors @ (self.ratio * cp.abs(w) + (1 - self.ratio) / 2 * cp.square(w))
        if self.name == "groups":
            size = sum(cp.norm2(w[j : j + 2]) for j in range(0, COLUMNS, 2))
        rows = cvx_loss(self.loss, self.y[used].astype(float), z)
        goal = cp.Minimize(self.weights[used] @ rows / self.weights.sum() + self.lam * size)
        try:
            tight = {"tol_gap_abs": 1e-12, "tol_gap_rel": 1e-12, "tol_feas": 1e-12}
            cp.Problem(goal, [w >= 0] * (self.name == "positive")).solve(cp.CLARABEL, **tight)
        except cp.SolverError:
            return np.inf
        if u.value is None:
            return np.inf
        x = basis.astype(np.longdouble) @ u.value
        coef = np.maximum(x[:COLUMNS], 0) if self.name == "positive" else x[:COLUMNS]
        return self.objective(coef, x[COLUMNS:].sum())

    def excess(self, fit):
        """How far a fit is above the rival, as a share of its objective."""
        value = self.objective(fit.coef, fit.intercept)
        return float((value - self.rival()) / max(value, np.finfo(self.dtype).eps))

    @property
    def tol(self):
        return 1e-9 if self.dtype == np.float64 else 1e-5
