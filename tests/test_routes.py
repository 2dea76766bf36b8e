"""The native engine's quick routes for larger data, against the optimality conditions.

Sparse folds share the lanes of a vector, a table of categories gets its Hessian from its rows, and
steps on tall dense data are corrected by rough products. JAXREG_CASES draws more cases.
"""

import os

import numpy as np
import pytest
import scipy.sparse
from scipy.special import expit

import jaxreg as jr

pytestmark = pytest.mark.native_only

CASES = int(os.environ.get("JAXREG_CASES", 400)) // 20
MEANS = {"squared": lambda z: z, "logistic": expit, "poisson": np.exp}


def text(rng):
    popularity = 1 / (np.arange(500) + 10)
    columns = rng.choice(500, 400 * 12, p=popularity / popularity.sum())
    return scipy.sparse.coo_array((np.ones(4800), (np.arange(4800) // 12, columns))).toarray()


def categories(rng):
    factors = [np.eye(count)[rng.integers(0, count, 3000)] for count in (150, 12, 2)]
    return np.column_stack([rng.normal(size=(3000, 2)), *factors])


def tall(rng):
    X = rng.normal(size=(1500, 12)) + rng.normal(size=(1500, 1))
    return np.column_stack([X, X[:, 0] * X[:, 1], rng.random(1500) < 0.02])


def spoiled(X, kind, rng):
    if kind == "units":
        return X * 10.0 ** rng.integers(-3, 4, X.shape[1])
    if kind == "outliers":
        return X * np.where(rng.random(X.shape) < 0.002, 100, 1)
    if kind == "twins":
        return np.column_stack([X[:, 0], X[:, 1] * (1 + 1e-5 * rng.normal(size=len(X))), X])
    if kind == "large mean":
        return np.column_stack([1e4 + rng.normal(size=len(X)), X])
    return X


class Case:
    def __init__(self, design, seed):
        rng = np.random.default_rng(seed)
        X = design(rng)
        signal = X[:, :40] @ rng.normal(size=X[0, :40].size)
        signal = (signal - signal.mean()) / signal.std()
        self.loss = list(MEANS)[seed % 3]
        self.y = {
            "squared": signal + rng.normal(size=len(X)),
            "logistic": 1.0 * (2 * signal + rng.logistic(size=len(X)) > 0),
            "poisson": rng.poisson(np.exp(np.clip(signal, -3, 3))),
        }[self.loss]
        kind = ["plain", "units", "outliers", "twins", "large mean"][seed % 5]
        self.X = spoiled(X, kind, rng)
        self.given = self.X if design is tall else scipy.sparse.csr_array(self.X)
        self.scale = self.X.std(axis=0) + (self.X.std(axis=0) == 0)
        self.l1 = self.scale * rng.choice([1, 1, 0.5, 0])
        self.l2 = self.scale**2 * (1 - self.l1 / self.scale)
        self.lower, self.upper = [(-np.inf, np.inf), (0, np.inf), (-0.3, 0.2)][seed // 5 % 4 % 3]
        self.penalty = jr.l1(self.l1) + jr.l2(self.l2) + jr.box(self.lower, self.upper)
        self.weights = rng.integers(0, 3, len(X)) if seed % 2 else np.ones(len(X))
        self.fit_intercept = seed % 7 != 6
        self.lams = np.geomspace(0.2, 0.004, 16)
        self.folds = np.arange(len(X)) % 7

    def cross_validate(self):
        options = {"sample_weight": self.weights, "fit_intercept": self.fit_intercept, "keep": True}
        arguments = self.given, self.y, self.loss, self.penalty, self.lams, self.folds
        return jr.cross_validate(*arguments, **options)

    def path(self, weights):
        options = {"sample_weight": weights, "fit_intercept": self.fit_intercept}
        return jr.path(self.given, self.y, self.loss, self.penalty, self.lams, **options)

    def violation(self, path, weights):
        """The largest, as a cosine between a column and the rows' slopes."""
        shares, w, lams = weights / weights.sum(), path.coef, self.lams[:, None]
        z = np.where(shares > 0, w @ self.X.T + path.intercept[:, None], 0)
        slopes = MEANS[self.loss](z) - self.y
        gradient = (shares * slopes) @ self.X + lams * self.l2 * w
        ahead = np.where(w < self.upper, gradient + lams * np.where(w < 0, -self.l1, self.l1), 0)
        behind = np.where(w > self.lower, gradient + lams * np.where(w > 0, self.l1, -self.l1), 0)
        sizes = np.maximum(-ahead, behind) / (np.sqrt(shares @ self.X**2) + 1e-300)
        of_intercept = self.fit_intercept * np.abs(slopes @ shares)
        return np.max(np.maximum(sizes.max(axis=1), of_intercept) / np.sqrt(slopes**2 @ shares))


@pytest.mark.parametrize("seed", range(CASES))
@pytest.mark.parametrize("design", [text, categories, tall])
def test_folds_together_and_alone_meet_the_optimality_conditions(design, seed):
    case = Case(design, seed)
    cv = case.cross_validate()
    assert cv.converged.all()
    assert case.violation(cv.path, case.weights) < 3e-9

    held_out = case.folds == 2
    weights = case.weights * ~held_out
    alone = case.path(weights)
    assert case.violation(alone, weights) < 3e-9
    z = alone.coef @ case.X[held_out].T + alone.intercept[:, None]
    if case.l2.any() or (design is tall and seed % 5 != 3):  # or else z need not be unique
        np.testing.assert_allclose(cv.held_out[:, held_out], z, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("seed", [23, 173, 1463, 2528, 2558])
def test_an_old_hessian_of_nearly_equal_columns_stalls_no_fold(seed):
    assert Case(tall, seed).cross_validate().converged.all()


@pytest.mark.parametrize("design", [text, categories, tall])
def test_a_group_with_no_events_has_no_minimizer(design):
    case = Case(design, 5)
    group = np.arange(len(case.y)) % 20 == 0
    X = np.column_stack([group, case.X])
    X = X if design is tall else scipy.sparse.csr_array(X)
    penalty = jr.l1(np.r_[0, case.scale])
    with pytest.warns(jr.ConvergenceWarning, match="no minimizer"):
        cv = jr.cross_validate(X, case.y * ~group, "poisson", penalty, [0.02, 0.01], case.folds)
    assert (cv.status == jr.Status.NO_MINIMIZER).all()
