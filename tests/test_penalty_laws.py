"""Laws that every penalty obeys."""

import itertools
import pickle

import chex
import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from penalty_cases import CONCAVE, CONVEX
from support import P, close, cvx_solve

import jaxreg as jr

ALL = {name: case[0] for name, case in (CONVEX | CONCAVE).items()} | {"k-sparse": jr.k_sparse(2)}
every_penalty = pytest.mark.parametrize("penalty", ALL.values(), ids=ALL)
vectors = st.lists(st.integers(-12, 12), min_size=P, max_size=P).map(lambda v: np.array(v) / 4)
steps = st.sampled_from([0.05, 0.5, 1.0, 2.5])
V = np.array([1.5, -2.0, 0.3, 0.7, -0.1, 2.5])


@pytest.mark.parametrize("name", CONVEX)
@settings(max_examples=12)
@given(v=vectors, step=steps)
def test_prox_and_value_match_cvxpy(name, v, step):
    penalty, definition = CONVEX[name]
    w = cp.Variable(P)
    cost, constraints = definition(w)
    best = cvx_solve(cp.sum_squares(w - v) / 2 + step * cost, constraints)
    x = penalty.prox(v, step)
    assert np.sum((x - v) ** 2) / 2 + step * penalty(x) == pytest.approx(best, abs=1e-7)
    np.testing.assert_allclose(x, w.value, atol=2e-4)


@pytest.mark.parametrize("name", CONVEX)
@settings(max_examples=30)
@given(u=vectors, v=vectors, step=steps)
def test_a_convex_prox_is_firmly_nonexpansive(name, u, v, step):
    moved = ALL[name].prox(u, step) - ALL[name].prox(v, step)
    assert moved @ moved <= moved @ (u - v) + 1e-12


@pytest.mark.parametrize("name", CONCAVE)
@settings(max_examples=30)
@given(v=vectors, step=steps)
def test_a_concave_prox_is_the_global_minimum(name, v, step):
    (penalty, entries), grid = CONCAVE[name], np.linspace(-3, 3, 6001)[:, None]
    x = penalty.prox(v, step)
    assert penalty(x) == pytest.approx(entries(x).sum())
    best = np.min((grid - v) ** 2 / 2 + step * entries(grid), axis=0)
    assert np.all((x - v) ** 2 / 2 + step * entries(x) <= best + 1e-12)


@given(v=vectors)
def test_k_sparse_keeps_the_largest(v):
    x = jr.k_sparse(2).prox(v)
    assert np.count_nonzero(x) <= 2
    assert np.all((x == v) | (x == 0))
    assert x @ x == max(a**2 + b**2 for a, b in itertools.combinations(v, 2))


@every_penalty
def test_a_prox_has_the_jacobian_of_finite_differences(penalty, x64):
    point, nudges = V + np.arange(1, P + 1) / 99, 1e-6 * np.eye(P)
    differences = [penalty.prox(point + d, 0.5) - penalty.prox(point - d, 0.5) for d in nudges]
    jacobian = jax.jit(jax.jacrev(penalty.prox))(point, 0.5)
    np.testing.assert_allclose(jacobian.T, np.array(differences) / 2e-6, atol=1e-7)


@every_penalty
def test_types_follow_the_input(penalty):
    exact = penalty.prox(V, 0.5)
    assert (type(exact), exact.dtype, type(penalty(exact))) == (np.ndarray, np.float64, np.float64)
    with jax.numpy_dtype_promotion("standard"), jax.enable_x64(True):
        single = penalty.prox(jnp.asarray(V, jnp.float32), np.float64(0.5))
        assert isinstance(single, jax.Array)
        assert single.dtype == penalty(single).dtype == np.float32
    close(single, exact, 1e-5)


@every_penalty
def test_vmap_over_points_and_steps(penalty, x64):
    points, sizes = np.stack([V, -V, 0 * V]), np.array([0.5, 2.0, 1.0])
    one_by_one = np.stack([penalty.prox(v, step) for v, step in zip(points, sizes, strict=True)])
    chex.assert_trees_all_close(jax.vmap(penalty.prox)(points, sizes), one_by_one, atol=1e-12)


@every_penalty
def test_derivatives_are_finite_at_zero(penalty, x64):
    def total(w, strength):
        return jnp.sum((strength * penalty).prox(w, 0.5) * V) + (strength * penalty)(w)

    chex.assert_tree_all_finite(jax.jit(jax.grad(total, (0, 1)))(jnp.zeros(P), 1.0))


@every_penalty
def test_pickling(penalty):
    copy = pickle.loads(pickle.dumps(penalty))
    assert repr(copy) == repr(penalty)
    np.testing.assert_array_equal(copy.prox(V, 0.5), penalty.prox(V, 0.5))
