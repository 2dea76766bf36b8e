"""`minimize` on sums with no exact prox, against cvxpy."""

import pickle
import warnings

import cvxpy as cp
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from jax.experimental.sparse import BCOO
from support import cvx_solve

import jaxreg as jr

ROWS, P, RULES = 24, 10, 4
slow = pytest.mark.slow


def squared(w, data):
    return jnp.mean((data[0] @ w - data[1]) ** 2) / 2


def distance(w, target):
    return jnp.sum((w - target) ** 2) / 2


class Case:
    """mean squared loss + ‖D·w‖₁, with lower ≤ A·w ≤ upper and |w| ≤ bound. All have one shape."""

    def __init__(self, kind, seed):
        self.draw = draw = np.random.default_rng(seed)
        self.X, self.A = draw.normal(size=(ROWS, P)), draw.normal(size=(RULES, P))
        self.D, self.bound, point = 0.2 * draw.normal(size=(P, P)), np.inf, draw.normal(size=P)
        width = np.array([0, 0, 0.5, np.inf])
        if kind == "redundant constraints":
            self.A[1], self.A[2] = 3 * self.A[0], -self.A[0]
        elif kind == "nearly parallel constraints":
            self.A[1] = self.A[0] + 10 ** draw.uniform(-5, -2) * self.A[1]
        elif kind == "D of low rank":
            self.D = self.D[:, :3] @ self.D[:3]
            self.D[0] = 0
        elif kind == "differences":
            self.D = np.linalg.matrix_power(np.eye(P) - np.eye(P, k=1), 1 + seed % 4)
        elif kind == "X of low rank":
            self.X = self.X[:, :4] @ self.X[:4]
        elif kind == "collinear X":
            self.X = self.X[:, :1] + 10 ** draw.uniform(-4, -1) * self.X
            self.D *= 1e-3
        elif kind == "a weak penalty":
            self.D *= 10 ** draw.uniform(-9, -4)
        elif kind == "a strong penalty":
            self.D *= 10 ** draw.uniform(1, 5)
        elif kind == "tight bounds":
            self.bound = np.abs(point).max()
        self.y = self.X @ draw.normal(size=P) + draw.normal(size=ROWS)
        self.lower, self.upper = self.A @ point - np.minimum(width, 0.1), self.A @ point + width

    def objective(self, w):
        return np.mean((self.X @ w - self.y) ** 2) / 2 + np.abs(self.D @ w).sum()

    def violation(self, w):
        return max(*(self.lower - self.A @ w), *(self.A @ w - self.upper), *(abs(w) - self.bound))

    def best(self):
        w = cp.Variable(P)
        # In an orthogonal basis of the two equations, which the reference needs for its digits.
        rows = scipy.linalg.orth(self.A[:2].T, 1e-12).T
        point = np.linalg.lstsq(self.A[:2], self.lower[:2], 1e-12)[0]
        rules = [rows @ (w - point) == 0, self.A[2:] @ w >= self.lower[2:]]
        rules += [self.A[2] @ w <= self.upper[2]]
        rules += [cp.abs(w) <= self.bound] if self.bound < np.inf else []
        loss = cp.sum_squares(self.X @ w - self.y) / (2 * ROWS)
        return cvx_solve(loss + cp.norm1(self.D @ w), rules)

    def solve(self, spread=0, dtype=float):
        """In random units, whose powers of ten have this ``spread``; and w in the first units."""
        columns, rows, rules, unit = (
            2.0 ** np.round(3.3 * self.draw.uniform(-spread, spread, n)) for n in (P, P, RULES, ())
        )
        bounds = (unit * rules * ends for ends in (self.lower, self.upper))
        penalty = (
            jr.compose(jr.l1(unit / rows), rows[:, None] * self.D * columns)
            + jr.linear_constraint(rules[:, None] * self.A * columns, *bounds)
            + jr.box(-self.bound * unit / columns, self.bound * unit / columns)
        )
        data = (self.X * columns).astype(dtype), (self.y * unit).astype(dtype)
        with warnings.catch_warnings(action="ignore", category=jr.ConvergenceWarning):
            found = jr.minimize(squared, np.zeros(P, dtype), data, penalty=penalty)
        return found, found.params * columns / unit


KINDS = [
    "plain",
    "redundant constraints",
    "nearly parallel constraints",
    "D of low rank",
    "differences",
    "X of low rank",
    "collinear X",
    "a weak penalty",
    "a strong penalty",
    "tight bounds",
]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_hard_problems_match_cvxpy_in_any_units(kind, seed):
    case = Case(kind, seed)
    best = case.best()
    for spread in (0, 6):
        found, w = case.solve(spread)
        assert found.converged
        assert case.objective(w) == pytest.approx(best, rel=1e-7)
        assert case.violation(w) < 1e-6


@slow
@pytest.mark.parametrize("kind", [kind for kind in KINDS if "parallel" not in kind])
def test_float32_claims_only_what_it_reached(kind):
    cases = [Case(kind, seed) for seed in range(4)]
    ends = [case.solve(3, np.float32) for case in cases]
    assert sum(found.converged for found, _ in ends) >= 3
    for case, (found, w) in zip(cases, ends, strict=True):
        assert found.params.dtype == np.float32
        assert found.status != jr.Status.DIVERGED
        assert not found.converged or case.objective(w) == pytest.approx(case.best(), rel=1e-4)


@pytest.mark.parametrize("gap", [1, 1e-2, 1e-4, 1e-6])
@pytest.mark.parametrize("seed", range(3))
def test_a_set_that_is_barely_empty_is_told_from_one_that_is_barely_not(gap, seed):
    twice = Case("redundant constraints", seed)
    twice.lower[1] = twice.upper[1] = twice.lower[1] + gap
    assert twice.solve(4)[0].status == jr.Status.INFEASIBLE

    corner = Case("tight bounds", seed)
    corner.A[:3] = corner.lower[:3] = corner.upper[:3] = 0
    reach = np.abs(corner.A[3]).sum() * corner.bound
    for shift, status in ((gap, jr.Status.INFEASIBLE), (-gap, jr.Status.CONVERGED)):
        corner.lower[3] = reach + shift
        assert corner.solve(4)[0].status == status


@slow
def test_an_image_is_denoised_within_its_bounds():
    image = np.add.outer(np.arange(24) > 9, np.arange(24) > 14) + 0.0
    image += 0.3 * np.random.default_rng(0).normal(size=image.shape)
    penalty = 0.2 * jr.total_variation(axis=(0, 1)) + jr.box(0, 1)
    found, w = jr.minimize(distance, image, image, penalty=penalty), cp.Variable(image.shape)
    variation = sum(cp.sum(cp.abs(cp.diff(w, axis=axis))) for axis in (0, 1))
    best = cvx_solve(cp.sum_squares(w - image) / 2 + 0.2 * variation, [w >= 0, w <= 1])
    assert found.converged
    assert found.value == pytest.approx(best, rel=1e-7)
    assert 0 <= found.params.min() < found.params.max() <= 1


@slow
def test_a_long_trend_is_filtered_along_a_path():
    signal = np.sin(np.arange(800) / 80) + 0.2 * np.random.default_rng(0).normal(size=800)
    penalty, lams = jr.compose(jr.l1(), lambda w: jnp.diff(w, 2)), [1e3, 10, 0.1]
    path = jr.minimize_path(distance, np.zeros(800), signal, penalty=penalty, lams=lams)
    w = cp.Variable(800)
    best = [cvx_solve(cp.sum_squares(w - signal) / 2 + k * cp.norm1(cp.diff(w, 2))) for k in lams]
    assert path.converged.all()
    np.testing.assert_allclose(path.value, best, rtol=1e-7)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array, BCOO.fromdense])
def test_a_matrix_may_come_in_any_form(form):
    penalty = jr.compose(jr.l1([1, 2]), form(np.array([[1, -1, 0], [0, 1, -1]])))
    assert pickle.loads(pickle.dumps(penalty))(np.array([1.0, 4.0, 2.0])) == 7


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jr.compose(jr.mcp(), np.eye(3)), "convex"),
        (lambda: jr.compose(jr.l1(), np.full((3, 3), np.nan)), "D has NaN"),
        (lambda: jr.compose(jr.l1(), np.eye(4)), "D has 4 columns"),
        (lambda: jr.compose(jr.l1(), jnp.square), "must be a linear function"),
        (lambda: jr.linear_constraint(np.ones(3)), "lower, upper or both"),
        (lambda: jr.linear_constraint(np.ones(3), 1, 0), "at most upper"),
        (lambda: jr.linear_constraint(np.ones((2, 3)), [0, 0, 0]), "A has 2 rows"),
        (lambda: jr.total_variation(axis=1), "axis=1"),
        (lambda: jr.monotone("yes"), "True or False"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()(np.ones(3))
