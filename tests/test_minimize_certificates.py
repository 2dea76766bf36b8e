"""`minimize` says `converged` of right answers, and only of those."""

import cvxpy as cp
import jax.numpy as jnp
import numpy as np
import pytest
from penalty_cases import CONVEX, DIFFERENCES, ORDERED
from support import N, P, close, cvx_solve, least_squares, problem

import jaxreg as jr

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::jaxreg.ConvergenceWarning")

BENDS = np.diff(DIFFERENCES, axis=0)
PENALTIES = (CONVEX | ORDERED) | {
    "trend": (0.1 * jr.compose(jr.l1(), BENDS), lambda w: (0.1 * cp.norm1(BENDS @ w), [])),
}
KINDS = "plain", "large column", "small column", "units", "means", "outlier", "twins", "no noise"


def draw(seed, dtype):
    """A kind of awkwardness, and least-squares data that has it."""
    (X, y), rng, kind = problem(seed=seed), np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    size, column = 10 ** rng.uniform(2, 5 if dtype == np.float32 else 9), rng.integers(P)
    match kind:
        case "large column":
            X[:, column] *= size
        case "small column":
            X[:, column] /= size
        case "units":
            X *= size ** rng.uniform(-0.5, 0.5, P)
        case "means":
            X[:, :2] += size
        case "outlier":
            X[0] *= size
        case "twins":
            X[:, 1] = X[:, 0] + X[:, 1] / size
        case "no noise":
            y = size * X @ rng.normal(size=P)
    return kind, X.astype(dtype), y.astype(dtype)


def judge(X, y, definition, found):
    """How far ``found`` is outside the constraints, and above cvxpy's point, as shares."""
    X, y = X.astype(float), y.astype(float)
    unit = np.abs(y).max()
    basis = unit * np.linalg.inv(np.linalg.qr(np.r_[X, np.eye(P)], mode="r"))
    u = cp.Variable(P)
    cost, constraints = definition(basis @ u)
    try:
        cvx_solve(cp.sum_squares(X @ basis @ u - y) / (2 * N) + cost, constraints)
    except cp.SolverError:
        return 0, 0

    def measure(w):
        cost, constraints = definition(cp.Constant(w))
        outside = max((np.max(each.violation()) for each in constraints), default=0)
        value = np.mean((X.astype(np.longdouble) @ w - y) ** 2) / 2 + getattr(cost, "value", cost)
        return outside / max(np.abs(w).max(), 1e-300), float(value)

    outside, ours = measure(found.astype(float))
    if u.value is None:
        return outside, 0
    its_outside, best = measure(basis @ u.value)
    return outside, (ours - best) / ours if its_outside < 1e-10 else 0


def faults(name, dtype, seeds):
    (penalty, definition), tol = PENALTIES[name], 1e-5 if dtype == np.float32 else 1e-8
    for seed in seeds:
        kind, X, y = draw(seed, dtype)
        found = jr.minimize(least_squares, np.zeros(P, dtype), (X, y), penalty=penalty)
        if found.converged:
            outside, above = judge(X, y, definition, found.params)
            if max(outside, above) > 10 * tol:
                yield f"{seed}, {kind}: {outside:.1e} outside, {above:.1e} above"
        elif kind == "plain":
            yield f"{seed}, {kind}: {found!r}"


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, np.float64) for name in ("l1", "groups", "slope", "l1 ball", "simplex")),
        *(pytest.param(name, np.float64, marks=slow) for name in ("total variation", "trend")),
        *(pytest.param(name, np.float32, marks=slow) for name in ("groups", "total variation")),
    ],
)
def test_no_awkward_problem_gets_a_false_certificate(name, dtype):
    assert not list(faults(name, dtype, range(32)))


def masked(W, data):
    Y, seen = data
    return jnp.sum((seen * (W - Y)) ** 2) / 2


@pytest.mark.parametrize("seed", range(8))
def test_matrix_completion_converges_to_soft_impute(seed):
    rng = np.random.default_rng(seed)
    Y = rng.normal(size=(15, 2)) @ rng.normal(size=(2, 12)) + 0.1 * rng.normal(size=(15, 12))
    seen, right = rng.random(Y.shape) < 0.5, np.zeros_like(Y)
    seen[0] &= seed % 2 == 1  # the loss may ignore a whole row
    for _ in range(1000):
        U, s, Vt = np.linalg.svd(np.where(seen, Y, right), full_matrices=False)
        right = U * np.maximum(s - 2, 0) @ Vt
    found = jr.minimize(masked, np.zeros_like(Y), (Y, seen), penalty=2 * jr.nuclear_norm())
    assert found.converged
    close(found.params, right, 1e-5)


def edges(image):
    """Its last differences are x − x, which XLA may round to something other than 0."""
    down = jnp.diff(image, axis=0, append=image[-1:])
    return jnp.stack([down, jnp.diff(image, axis=1, append=image[:, -1:])])


@slow
@pytest.mark.parametrize("tol", [1e-3, 1e-7])
def test_isotropic_total_variation_matches_cvxpy(tol):
    rng = np.random.default_rng(0)
    image = (np.hypot(*np.mgrid[-4:4, -4:4]) < 3) + 0.1 * rng.normal(size=(8, 8))
    seen, penalty = rng.random(image.shape) < 0.7, jr.compose(jr.group_lasso(axis=0), edges)
    found = jr.minimize(masked, seen * image, (image, seen), penalty=0.1 * penalty, tol=tol)
    W, step = cp.Variable(image.shape), np.diff(np.eye(8), axis=0, append=np.eye(8)[-1:])
    pairs = cp.vstack([cp.vec(step @ W, "C"), cp.vec(W @ step.T, "C")])
    misfit = cp.sum_squares(cp.multiply(seen, W - image)) / 2
    assert found.converged
    assert found.value == pytest.approx(
        cvx_solve(misfit + 0.1 * cp.sum(cp.norm(pairs, axis=0))), rel=10 * tol
    )


def nearest(target, rows, lower, upper, dtype, start=(0, 0, 0)):
    """The point nearest to ``target`` with lower ≤ rows @ w ≤ upper."""
    penalty = jr.linear_constraint(*(np.array(each, float) for each in (rows, lower, upper)))
    data = np.array(target, dtype), np.ones(3, dtype)
    return jr.minimize(masked, np.array(start, dtype), data, penalty=penalty)


PRECISIONS = [(np.float64, 1e14), pytest.param(np.float32, 1e6, marks=slow)]


@pytest.mark.parametrize(("dtype", "largest"), PRECISIONS)
def test_a_constraint_is_judged_in_its_own_units(dtype, largest):
    twice = [[1, 0, 0], [1, 0, 0]]
    for size in np.geomspace(1, largest, 8):
        target = [0.5, 2 * size, 3 * size]
        impossible = nearest(target, twice, [1, -np.inf], [np.inf, 0], dtype)
        assert impossible.status == jr.Status.INFEASIBLE, size
        for lower, upper, right in (1, 2, 1), (-1, 0, 0):
            found = nearest(target, twice, [lower, -np.inf], [np.inf, upper], dtype)
            assert found.converged or size > largest**0.25
            assert not found.converged or found.params[0] == pytest.approx(right, abs=1e-4)


@pytest.mark.parametrize(("dtype", "largest"), PRECISIONS)
@pytest.mark.parametrize("start", [(0, 0, 0), (3, -1, 2)])
@pytest.mark.parametrize(
    ("target", "right"),
    [
        ([3, 2, 1], [2, 2, 2]),
        ([1, 0, -1], [0, 0, 0]),
        ([1, -1, 5], [0, 0, 5]),
        ([1, 2, 3], [1, 2, 3]),
        ([0, 0, 1], [0, 0, 1]),
        ([0, 0, 0], [0, 0, 0]),
    ],
)
def test_constraints_whose_terms_vanish_still_converge(target, right, start, dtype, largest):
    found = nearest(target, np.diff(np.eye(3), axis=0), [0, 0], [np.inf] * 2, dtype, start)
    assert found.converged
    np.testing.assert_allclose(found.params, right, atol=1e-4 if dtype == np.float32 else 1e-7)


def test_a_stationary_point_above_the_start_does_not_pass():
    def wells(w, _):  # a step of 1 leaps from the deep well to the plateau
        return jnp.sum(1 - jnp.exp(-100 * jnp.minimum(w**2, 1)))

    found = jr.minimize(wells, np.array([0.05]), solver=jr.GradientDescent(1.0))
    assert found.value == pytest.approx(1)
    assert found.status == jr.Status.STALLED
